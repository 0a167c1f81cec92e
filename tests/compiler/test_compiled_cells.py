"""What compile=True promises beside the gradients that the contract suite holds."""

import array
import copy
import itertools
import pickle
import sys
import types
from dataclasses import dataclass

import cells
import oracle
import pytest
import snntorch
import torch
import torch.nn.functional as F
from ncps.torch import CfCCell
from torch import nn

import throughtime as tt
from throughtime._backends.cpu.kernel import MOST_KERNELS, kernel_of
from throughtime._interface.layer import Use
from throughtime._ir.schedule import Lanes
from throughtime._layers.build import build
from throughtime._scan import cache

WINDOWS = [None, tt.Overlap(3), tt.Sliding(4)]
GAIN = 1.0


def both(module, *args, **named):
    return [tt.Cell(module, *args, **named, compile=flag) for flag in (True, False)]


def gradients(y, inputs):
    return y, torch.autograd.grad((y * torch.arange(y.numel()).view_as(y).cos()).sum(), list(inputs), allow_unused=True)


def alike(layers, x, inputs, **options):
    assert tt.explain(layers[0], x).layers[0].engine == "fused kernel", tt.explain(layers[0], x)
    oracle.close(*(gradients(tt.unroll(layer, x, **options)[0], inputs) for layer in layers))


@pytest.fixture
def recordings(monkeypatch):
    made, compile_step = [], cache.compile_step
    monkeypatch.setattr(cache, "_compilations", type(cache._compilations)())
    monkeypatch.setattr(cache, "compile_step", lambda *args: (made.append(1), compile_step(*args))[1])
    return made


@pytest.mark.parametrize("window", WINDOWS[1:], ids=str)
@pytest.mark.parametrize("name", ["norm lstm", "spiking", "wide", "neighbours", "beside stock"])
@pytest.mark.parametrize("every", [1, 3])
def test_updates_inside_a_window_give_the_weights_of_the_uncompiled_cell(name, window, every):
    x, found = torch.randn(12, 2, 3), []
    for flag in True, False:
        torch.manual_seed(1)
        rnn = tt.Stateful(cells.make(flag)[name](), window=window)
        optimizer = torch.optim.SGD(rnn.parameters(), 0.05)
        for index, piece in enumerate(x.split(every)):
            optimizer.zero_grad()
            rnn(piece).sin().mean().backward()
            optimizer.step()
            if flag and index == 2:
                tt.restore(rnn, tt.snapshot(rnn))
        found.append(list(rnn.parameters()))
    oracle.close(*found, 2e-5)


def test_shipped_cells():
    into, neuron, cfc = nn.Linear(3, 7), snntorch.Leaky(0.9, learn_beta=True, threshold=0.4), CfCCell(3, 5)
    x, times = torch.randn(20, 4, 3), torch.rand(20, 4, 1)
    layers = both(lambda x_t, v: neuron(into(x_t), v), init=cells.zeros(7))
    tt.explain(layers[0], x)
    copy.deepcopy(neuron)  # which fails if the trial left its tensors there
    alike(layers, x, [*into.parameters(), neuron.beta])
    alike(
        both(lambda given, h: cfc(given[0], h, given[1]), init=lambda given: cells.zeros(5)(given[0])),
        (x, times),
        [*cfc.parameters()],
    )


@pytest.mark.parametrize("window", [None, tt.Sliding(3)], ids=str)
@pytest.mark.parametrize("batch", [1, 4])
def test_closures_tokens_nests_and_tied_weights(window, batch, recordings):
    table, mix, source = nn.Embedding(9, 4), nn.Linear(4, 4), torch.randn(batch, 5, 4, requires_grad=True)
    unused, memory = nn.Parameter(torch.ones(1)), None

    def step(given, state):
        query = mix(state["h"] + table(given["token"])) + given["extra"]
        read = (F.softmax(memory @ query[..., None], 1) * mix(memory)).sum(1)
        h = 0.8 * state["h"] + read.tanh()
        return F.linear(h, table.weight), {"h": h}

    layers = both(step, init=lambda given: {"h": memory.mean(1)})
    x = {"token": torch.randint(9, (7, batch)), "extra": torch.randn(7, batch, 4, requires_grad=True)}
    for _ in range(2):
        found = []
        for layer in layers:
            memory = source.tanh()
            y = tt.unroll(layer, x, window=window, backend="fused" if layer.compiled else "auto")[0]
            found.append(gradients(y, [source, x["extra"], table.weight, *mix.parameters(), unused]))
        oracle.close(*found)
        assert found[0][1][-1] is None
    assert len(recordings) == 1 + (window is not None)  # under Sliding, the uncompiled cell is replayed
    with pytest.raises(IndexError, match="out of range"):
        tt.unroll(layers[0], {**x, "token": x["token"] + 9})


class Adjustable(cells.Spiking):
    def __init__(self):
        super().__init__()
        self.options, self.drop = {"leak": 0.3}, nn.Dropout(1.0).eval()
        self.register_buffer("scale", torch.tensor(1.5))

    def forward(self, x_t, v):
        y, v = super().forward(self.drop(x_t) * GAIN, v)
        return y * self.scale * (3 if self.scale > 2 else 1), v * (1 - self.options["leak"])


def test_the_next_call_follows_every_change(recordings, monkeypatch):
    module, x = Adjustable(), torch.randn(6, 2, 3)
    layers = both(module)
    for change in [
        lambda: None,
        lambda: setattr(module, "slope", 9.0),
        lambda: module.options.update(leak=0.1),
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
        lambda: module.scale.fill_(2.5),
        lambda: setattr(module.decay, "data", torch.randn(12)[::2]),
        lambda: setattr(module.into, "weight", nn.Parameter(torch.randn(6, 3))),
        lambda: module.into.register_forward_hook(lambda *args: args[2].sin()),
        lambda: module.first.requires_grad_(False),
        module.train,
    ]:
        change()
        alike(layers, x, [weight for weight in module.parameters() if weight.requires_grad])
    before = len(recordings)
    for _ in range(3):
        tt.unroll(layers[0], x)
    assert len(recordings) == before


def test_an_annealed_number_compiles_no_kernel_and_old_steps_keep_theirs():
    module, x = cells.Spiking(), torch.randn(8, 2, 3)
    streams, made = [tt.Stateful(layer, window=tt.Sliding(4)) for layer in both(module)], []
    for t, x_t in enumerate(x):
        module.slope = 3.1 + t
        oracle.close(*(gradients(rnn.step(x_t), module.parameters()) for rnn in streams))
        tt.restore(streams[0], tt.snapshot(streams[0]))
        made.append(kernel_of.cache_info().misses)
    assert made[2] == made[-1]
    assert kernel_of.cache_info().maxsize == MOST_KERNELS


def clipped(h, hook):
    if h.requires_grad:
        h.register_hook(hook)
    return h


def binarised(h):
    h.data = h.data.sign()
    return h


LEFT_TO_TORCH = {
    "assigns to .data": lambda h, w: binarised(h * w),
    "generator of its own": lambda h, w: h * w + torch.rand(h.shape, generator=torch.Generator()),
    "seeds a random generator": lambda h, w: h * w + torch.rand(h.shape, generator=torch.manual_seed(0)),
    "size of a tensor depends on its data": lambda h, w: h * w + h[h > 0].sum(),
}


@pytest.mark.parametrize("reason", LEFT_TO_TORCH)
def test_what_cannot_be_recorded_runs_as_torch_operations_and_is_named(reason):
    w, x, found = nn.Parameter(torch.randn(3)), torch.randn(6, 2, 3), []
    layers = both(lambda x_t, h: LEFT_TO_TORCH[reason](0.9 * h + x_t, w), lambda h: h, init=torch.zeros_like)
    with pytest.warns(UserWarning, match=reason):
        for layer, window in itertools.product(layers, [None, tt.Sliding(3)]):
            torch.manual_seed(1)
            found.append(gradients(tt.unroll(layer, x, window=window)[0], [w]))
    oracle.close(found[:2], found[2:])
    assert tt.explain(layers[0], x).layers[0].engine == ("Python loop" if "seeds" in reason else "torch operations")
    with pytest.raises(ValueError, match=reason):
        tt.unroll(layers[0], x, backend="fused")


@pytest.mark.parametrize("window", [None, tt.Sliding(3), tt.Sliding(50)], ids=str)
@pytest.mark.parametrize("hook", [lambda g: g.clamp(-0.4, 0.4), lambda g: g / g.norm(dim=1, keepdim=True).clamp(min=1)])
def test_a_cell_that_clips_its_gradient_gives_each_output_its_own_backward_pass(window, hook):
    mix, x = nn.Linear(3, 3), torch.randn(9, 2, 3, requires_grad=True)
    layers = both(lambda x_t, h: clipped(0.9 * h + mix(x_t + h).tanh(), hook), lambda h: h, init=torch.zeros_like)
    alike(layers, x, [x, *mix.parameters()], window=window)


def test_the_state_may_be_a_dataclass_that_has_never_been_copied():
    @dataclass
    class Total:
        value: torch.Tensor

    def step(x_t, state):
        state = Total(x_t if state is None else state.value + x_t)
        return state.value, state

    x = torch.randn(5, 2, 3)
    torch.testing.assert_close(tt.unroll(tt.Cell(step, compile=True), x)[0], x.cumsum(0))


def test_what_a_first_step_sets_up_stays():
    class Variational(nn.Module):
        def __init__(self):
            super().__init__()
            self.mask, self.lazy = None, nn.LazyLinear(40)

        def forward(self, x_t, h):
            if self.mask is None:
                self.mask = torch.bernoulli(torch.full((len(x_t), 40), 0.5))
            return self.mask * self.lazy(x_t), h

    module, x = Variational(), torch.randn(5, 2, 3)
    y = tt.unroll(tt.Cell(module, init=torch.zeros_like, compile=True), x, backend="fused")[0]
    oracle.close(y, module.mask * module.lazy(x))


def test_draws_are_replayed_under_a_bound():
    gru, x = nn.GRUCell(3, 20), torch.randn(300, 4, 3)
    layer = tt.Cell(lambda x_t, h: gru(F.dropout(x_t), h) + 0.1 * torch.randn(4, 20), lambda h: h, compile=True)
    found = []
    for memory in None, "100kB":
        torch.manual_seed(1)
        found.append(gradients(tt.unroll(layer, x, memory=memory, backend="fused")[0], gru.parameters()))
    oracle.close(*found)


def test_second_derivatives_are_right_for_stock_layers_and_refused_for_cells():
    rnn, x = nn.RNN(3, 4, 2), torch.randn(9, 2, 3, requires_grad=True)

    def twice(y, module):
        return torch.autograd.grad(
            torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum(), [*module.parameters()]
        )

    first, state = tt.unroll(rnn, x, backend="fused")
    oracle.close(
        twice(first + tt.unroll(rnn, x, state, backend="fused")[0], rnn), twice(rnn(torch.cat([x, x]))[0], rnn)
    )
    cell = tt.Cell(cells.MinGRU(), compile=True)
    with pytest.raises(RuntimeError, match="Second derivatives"):
        twice(tt.unroll(cell, x)[0], cell)


def test_a_weight_that_changes_before_the_backward_pass_is_an_error():
    cell = tt.Cell(cells.NormLSTM(), compile=True)
    y = tt.unroll(cell, torch.randn(9, 2, 3))[0]
    with torch.no_grad():
        cell.module.hh.weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_only_some_layers_have_a_state():
    x, modules, state = torch.randn(7, 2, 3), (cells.MinGRU(size=4), cells.MinGRU(4, 4)), torch.randn(2, 4)
    starts = torch.tensor([[1, 0], [0, 0], [0, 1], *[[0, 0]] * 4])
    layers = list(zip(*map(both, modules), strict=True))
    oracle.close(
        *(gradients(tt.unroll(each, x, [state, None], starts=starts)[0], modules[0].parameters()) for each in layers)
    )


@pytest.mark.parametrize("threads", [1, 3])
def test_long_wide_calls_on_several_threads(threads):
    module, x, before = cells.NormLSTM(40, 70), torch.randn(70, 75, 40, requires_grad=True), torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        found = [gradients(tt.unroll(layer, x)[0], [x, *module.parameters()]) for layer in both(module)]
    finally:
        torch.set_num_threads(before)
    for ours, expected in zip(*map(oracle.tensors, found), strict=True):
        assert (ours - expected).norm() < 1e-4 * expected.norm()


def test_copies_leave_their_programs_behind():
    rnn, x = tt.Stateful(tt.Cell(cells.NormLSTM(), compile=True), window=tt.Sliding(4)), torch.randn(9, 2, 3)
    rnn(x).sum().backward()
    copies = copy.deepcopy(rnn), pickle.loads(pickle.dumps(rnn))
    expected = gradients(rnn(x), rnn.parameters())
    for each in copies:
        oracle.close(gradients(each(x), each.parameters()), expected)


def test_explain_names_each_layers_engine_and_moves_nothing():
    layers = [tt.Framewise(nn.Dropout()), nn.LSTM(3, 4), nn.RNN(4, 4), tt.Cell(cells.MinGRU(4, 4))]
    rnn, x = tt.Stateful(layers), torch.randn(30, 2, 3)
    rnn(x)
    state, random_state = oracle.each(torch.clone, rnn.state), torch.get_rng_state()
    found = tt.explain(rnn, x)
    assert [each.engine for each in found.layers] == ["torch operations", "fused kernel", "fused kernel", "Python loop"]
    assert "compile=True" in str(found).splitlines()[-1]
    assert torch.equal(random_state, torch.get_rng_state())
    oracle.close(rnn.state, state)
    unlike = tt.explain([nn.LSTM(3, 4), nn.GRU(4, 2)], x, window=tt.Sliding(3))
    assert {each.reason for each in unlike.layers} == {"2 layers are compiled into one time loop"}
    assert "bfloat16" in tt.explain(nn.RNN(3, 4).bfloat16(), x.bfloat16()).layers[0].reason
    slid = tt.explain(layers[-1], torch.randn(30, 2, 4), window=tt.Sliding(3)).layers[0]
    assert slid.engine == "torch operations" and "replayed" in slid.reason


ONLINE = {
    "norm lstm": True,
    "min gru": True,
    "torch's cell": True,
    "beside stock": True,
    "spiking": False,  # its decay is derived from a weight, which each update changes
}


@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.parametrize("batch", [1, 3])
def test_the_online_learner_runs_programs_in_its_compiled_loop(name, batch):
    x, y, starts, found = torch.randn(30, batch, 3), torch.randn(30, batch, 2), torch.rand(30, batch) < 0.1, []
    x[7, 0], y[9, 0] = torch.nan, torch.nan
    for flag in True, False:
        torch.manual_seed(1)
        layers = cells.make(flag)[name]()
        head = nn.Linear(tt.unroll(layers, x[:1])[0].shape[2], 2)
        learner = tt.OnlineLearner(layers, head, window=4, optimizer="sgd", lr=0.05, clip=1.0)
        predictions = [learner.learn(x[:12], y[:12], starts[:12]), learner.predict(x[12:16])]
        learner.update(y[12:14])
        learner.load_state_dict(learner.state_dict())
        learner.update(y[14:16])
        predictions.append(learner.learn(x[16:], y[16:], starts[16:]))
        assert learner.compiled is (flag and ONLINE[name])
        weights = [*nn.ModuleList([*oracle.as_list(layers), head]).parameters()]
        found.append([torch.cat(predictions).nan_to_num(7), weights])
    oracle.close(*found, 5e-5)


def test_the_online_learner_follows_a_change_between_calls():
    x, found = torch.randn(24, 2, 3), []
    for flag in True, False:
        torch.manual_seed(1)
        into, neuron, gain = nn.Linear(3, 4), snntorch.Leaky(0.9), [1.5]
        cell = tt.Cell(lambda x_t, v: neuron(gain[0] * into(x_t), v), init=cells.zeros(4), compile=flag)  # noqa: B023
        head = nn.Linear(4, 3)
        optimizer = torch.optim.SGD([*into.parameters(), *head.parameters()], 0.1)
        learner = tt.OnlineLearner(cell, head, window=3, optimizer=optimizer)
        for piece, (beta, gain[0]) in zip(x.split(8), [(0.9, 1.5), (0.5, 1.5), (0.5, 3.0)], strict=True):
            neuron.beta.fill_(beta)
            learner.learn(piece, piece)
        found.append(list(into.parameters()))
    oracle.close(*found, 5e-5)


def test_weights_with_equal_gradients_do_not_share_their_memory():
    rnn, x, found = nn.RNN(3, 4), torch.randn(9, 2, 3), []
    for run in lambda: tt.unroll(rnn, x, backend="fused"), lambda: rnn(x):
        rnn.zero_grad()
        for _ in range(2):
            run()[0].sum().backward()
        found.append([weight.grad for weight in rnn.parameters()])
    oracle.close(*found)


def test_a_kernel_checks_every_shape_before_it_touches_memory():
    layer, x = build([tt.Cell(cells.NormLSTM(), compile=True)], [None], "fused", 4), torch.randn(4, 2, 3)
    bound, starts = layer.rehearse(x, [None], Use.RUN).bound, torch.zeros(4, 2, 1, dtype=torch.bool)
    schedule, operands = bound.step.binding.schedule, bound.step.binding.forward(bound.outside, bound.numbers)[0]
    good = [schedule, operands, x, torch.zeros(2, 10), None, None, None, torch.empty(4, 2, schedule.width)]
    assert bound.engine.forward(*good)[0].shape == (4, 2, 5)
    freed = torch.zeros(2, 10)
    freed.untyped_storage().resize_(0)
    for position, bad in [
        (1, [each if each is None or each.ndim == 1 else each[1:] for each in operands]),
        (1, [each if each is None else each.double() for each in operands]),
        (2, x[..., :2]),
        (3, torch.zeros(1, 10)),
        (3, freed),
        (4, starts[1:]),
        (5, torch.ones(4, 3, dtype=torch.bool)),
        (7, good[7][1:]),
    ]:
        with pytest.raises(ValueError, match="The fused kernels"):
            bound.engine.forward(*good[:position], bad, *good[position + 1 :])
    operands, lanes = (
        bound.step.binding.backward(bound.of_roots(bound.step.binding.current), [], bound.numbers)[0],
        Lanes.of(4, 4, 2, True),
    )
    good = [schedule, operands, good[7], 0, lanes, torch.ones(4, 2, 5), torch.zeros(2, 2, 10), torch.empty(4, 2, 3)]
    assert len(bound.engine.backward(*good)) == len(schedule.program.sums)
    for position, bad in [(3, 1), (5, good[5][1:]), (6, good[6][1:]), (7, good[7][1:])]:
        with pytest.raises(ValueError, match="kernel"):
            bound.engine.backward(*good[:position], bad, *good[position + 1 :])


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_what_the_loss_does_not_use_gets_no_gradient_and_spoils_none(window, backend):
    mix, head, tally, x = nn.Linear(3, 3), nn.Linear(3, 1), nn.Linear(3, 1), torch.randn(9, 2, 3)

    def step(x_t, state):
        h = mix(x_t + state[0]).tanh()
        size = (h * (h > 2)).square().sum(1, True).sqrt()  # its slope is infinite
        return (h, head(h) + size), (h, state[1] + tally(h) + size)

    found = []
    for layer in both(step, init=lambda x_t: (0 * x_t, 0 * x_t[:, :1])):
        rnn = tt.Stateful(layer, window=window, backend=backend if layer.compiled else "auto")
        weights = [mix.weight, head.weight, tally.weight]
        layer.parts = nn.ModuleList([mix, head, tally])
        found.append([gradients(rnn(piece)[0], weights) for piece in x.split(5)])
    assert found[0][1][1][1:] == (None, None)
    oracle.close(*found)


def test_changes_that_hide_in_an_import_an_array_or_a_global_hook(monkeypatch):
    mix, gains, x = nn.Linear(3, 3), array.array("d", [1.5]), torch.randn(4, 2, 3)
    monkeypatch.setitem(sys.modules, "settings_of_a_cell", settings := types.ModuleType("settings_of_a_cell"))
    settings.gain = 1.5

    def step(x_t, h):
        import settings_of_a_cell

        return mix(x_t + h).tanh() * gains[0] * settings_of_a_cell.gain

    layers = both(step, lambda h: h, init=torch.zeros_like)
    for gains[0], settings.gain in (1.5, 1.5), (0.3, 1.5), (0.3, 0.7):
        alike(layers, x, [mix.weight])
    with nn.modules.module.register_module_forward_hook(lambda module, _, y: y.sin() if module is mix else None):
        alike(layers, x, [mix.weight])


def test_counting_frequencies_mixes_the_rows_of_an_uncompiled_cell_too():
    table, ids, found = nn.Embedding(3, 4, scale_grad_by_freq=True), torch.randint(3, (12, 3)), []
    for size in 12, 1:
        cell = tt.Cell(lambda x_t, h: (table(x_t) + h).tanh(), lambda h: h, init=lambda i: torch.zeros(len(i), 4))
        rnn = tt.Stateful(nn.ModuleList([cell]), window=tt.Sliding(3))
        cell.table = table
        found.append(torch.autograd.grad(sum(rnn(piece).sum() for piece in ids.split(size)), table.weight))
    oracle.close(*found)


@pytest.mark.filterwarnings("ignore:A Cell with compile=True")
@pytest.mark.parametrize("window", [tt.Sliding(9), tt.RealTime()], ids=str)
def test_a_cached_parametrization_is_reached_through_the_history(window):
    layer, x = cells.make()["wide"](), torch.randn(4, 2, 3)
    rnn = tt.Stateful(layer, window=window)
    for piece in x.split(2):
        with nn.utils.parametrize.cached():
            y = rnn(piece)
        found = gradients(y, layer.parameters())
    oracle.close(
        found, gradients(tt.unroll(tt.Cell(layer.module, layer.output, init=layer.init), x)[0][2:], layer.parameters())
    )


class Delayed(nn.Module):
    """Its weight reaches an output only two steps later."""

    def __init__(self):
        super().__init__()
        self.gain, self.rate = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.tensor(0.4))

    def forward(self, x_t, state):
        early, late = state
        return self.gain * late, (early + self.rate * (x_t - early), 1 * early)


@pytest.mark.parametrize("way", [tt.Sliding(2), tt.Sliding(4), tt.Overlap(3), "learner"], ids=str)
def test_a_weight_has_no_gradient_until_it_reaches_an_output(way):
    (x, y), found = torch.randn(2, 8, 3, 1), []
    for compiled in False, True:
        torch.manual_seed(0)
        cell, head = tt.Cell(Delayed(), init=lambda x_t: (0 * x_t,) * 2, compile=compiled), nn.Linear(1, 1)
        optimizer = torch.optim.AdamW(weights := [*cell.parameters(), *head.parameters()], 0.05, weight_decay=1)
        if way == "learner":
            tt.OnlineLearner(cell, head, window=4, optimizer=optimizer).learn(x, y)
        else:
            rnn = tt.Stateful(cell, window=way)
            for x_t, y_t in zip(x, y, strict=True):
                optimizer.zero_grad()
                (head(rnn.step(x_t)) - y_t).square().mean().backward()
                optimizer.step()
        found.append(weights)
    torch.testing.assert_close(*found)


class Ignoring(torch.autograd.Function):
    """Its gradient does not depend on the one that it gets."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, _):
        return ctx.saved_tensors[0].cos()


@pytest.mark.parametrize("window", [None, tt.Sliding(3)], ids=str)
def test_a_gradient_that_ignores_its_cotangent_reaches_the_input_and_the_first_state(window):
    x, first, weight = (torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((9, 2, 3), (1, 3), 3))

    def step(x_t, h):
        return (weight * Ignoring.apply(h) + Ignoring.apply(x_t)).tanh()

    found = []
    for compiled in False, True:
        y, _ = tt.unroll(tt.Cell(step, lambda h: h, compile=compiled), x, initial_state=first, window=window)
        found.append(torch.autograd.grad(y.sum(), [x, first, weight]))
    torch.testing.assert_close(*found)
