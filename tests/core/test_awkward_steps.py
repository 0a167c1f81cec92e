"""Steps that a fast path could get wrong: a backward pass that is not linear, Python state, rows that mix."""

import functools
import itertools
import math
import random

import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn

import throughtime as tt
from throughtime._scan.trace import ProgramTrace

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def by_value(g):
    return g.clamp(-0.3, 0.3)


def by_norm(g):
    return g / g.norm()


def hooked(rule, z):
    if z.requires_grad:
        z.register_hook(rule)
    return z


class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rule, z):
        ctx.rule, ctx.scale, ctx.left = rule, torch.full((), 2.0), [3.0]
        return z.clone()

    @staticmethod
    def backward(ctx, dy):
        return None, ctx.rule(dy) if ctx.rule else dy * ctx.scale.mul_(2) / ctx.left.pop()


def node_hook(z):
    z = z * 1
    if z.requires_grad:
        z.grad_fn.register_prehook(lambda given: (by_value(given[0]),))
    return z


def module_hook():
    module = nn.Tanh()
    module.register_full_backward_hook(lambda _, found, given: (by_value(found[0]),))
    return module


BACKWARDS = {
    "hook by value": functools.partial(hooked, by_value),
    "hook by norm": functools.partial(hooked, by_norm),
    "function by value": functools.partial(Through.apply, by_value),
    "function by norm": functools.partial(Through.apply, by_norm),
    "read in Python": functools.partial(hooked, lambda g: g / max(1, g.norm().item())),
    "divides by the rows": functools.partial(Through.apply, lambda g: g / len(g)),
    "centres the rows": functools.partial(Through.apply, lambda g: g - 0.5 * g.mean(0)),
    "branches on its data": lambda z: hooked(lambda g: by_value(g) if z.detach().max() > 1.2 else g, z * 1),
    "node hook": node_hook,
    "module hook": module_hook(),
    "writes to what it saved": zoo.Scribbling.apply,
    "uses up ctx": functools.partial(Through.apply, None),
}


def leaky(odd, place="result"):
    """A step, its weights, and the same as a layer."""
    mix = nn.Linear(6, 3).double()

    def step(x_t, h):
        x_t, h = odd(x_t) if place == "input" else x_t, odd(h) if place == "state" else h
        h = 0.8 * h + mix(torch.cat([x_t, h], 1)).tanh()
        h = odd(h) if place == "result" else h
        return h.sin(), h

    def steps(x, h):
        outputs = []
        for x_t in x:
            y, h = step(x_t, h)
            outputs.append(y)
        return torch.stack(outputs), h

    layer = (tt.Multistep if place == "state" else tt.Cell)(steps if place == "state" else step, init=torch.ones_like)
    return steps, list(mix.parameters()), layer


def each_output(steps, x, dy, window, inputs):
    """The sum of the outputs' own backward passes, each through its window, run anew."""
    totals = [0] * len(inputs)
    for t in range(len(x)):
        first, h = max(0, t + 1 - window), torch.ones_like(x[0])
        h = steps(x[:first], h)[1].detach() if first else h
        found = torch.autograd.grad(steps(x[first : t + 1], h)[0][-1], inputs, dy[t])
        totals = [a + b for a, b in zip(totals, found, strict=True)]
    return totals


def series(steps=9, batch=2):
    return torch.randn(steps, batch, 3).double().requires_grad_(), torch.randn(steps, batch, 3).double()


@pytest.mark.parametrize("place", ["result", "state", "input"])
@pytest.mark.parametrize("name", BACKWARDS)
def test_under_sliding_each_output_has_its_own_backward_pass(name, place):
    (steps, weights, layer), (x, dy) = leaky(BACKWARDS[name], place), series()
    expected = each_output(steps, x, dy, 4, [x, *weights])
    for calls in [9], [1, 5, 1, 2]:
        rnn = tt.Stateful(layer, window=tt.Sliding(4))
        oracle.close(list(torch.autograd.grad(torch.cat([*map(rnn, x.split(calls))]), [x, *weights], dy)), expected)


@pytest.mark.parametrize("name", ["hook by norm", "uses up ctx"])
def test_and_so_under_a_memory_bound_and_in_a_stateless_layer_below(name):
    (steps, weights, layer), (x, dy) = leaky(BACKWARDS[name]), series()
    run = lambda memory: tt.unroll(layer, x, window=tt.Sliding(3), memory=memory)[0]  # noqa: E731
    found = torch.autograd.grad(run(oracle.least_memory(run)), [x, *weights], dy)
    oracle.close(list(found), each_output(steps, x, dy, 3, [x, *weights]))

    steps, weights, _ = leaky(BACKWARDS[name], "input")
    plain = leaky(torch.clone)
    for ours, theirs in zip(plain[1], weights, strict=True):
        ours.data.copy_(theirs)
    y = tt.unroll([tt.Framewise(BACKWARDS[name]), plain[2]], x, window=tt.Sliding(3))[0]
    oracle.close(list(torch.autograd.grad(y, [x, *plain[1]], dy)), each_output(steps, x, dy, 3, [x, *weights]))


def test_a_hook_that_is_added_in_mid_stream_meets_a_batched_history():
    rules = [torch.clone]
    (_, weights, layer), (x, dy), found = leaky(lambda z: rules[0](z)), series(12), []
    for every in 1, 6:
        rules[0], rnn = torch.clone, tt.Stateful(layer, window=tt.Sliding(5))
        outputs = [*map(rnn, x[:6].split(every))]
        rules[0] = BACKWARDS["hook by value"]
        found.append(torch.autograd.grad(torch.cat([*outputs, *map(rnn, x[6:].split(every))]), [x, *weights], dy))
    oracle.close(*found)


def test_outputs_that_the_loss_ignores_have_no_backward_pass():
    (steps, weights, layer), (x, _) = leaky(BACKWARDS["hook by norm"]), series()
    found = oracle.gradients(tt.unroll(layer, x, window=tt.Sliding(9))[0][5].sum(), weights)
    oracle.close(found, oracle.gradients(steps(x[:6], torch.ones_like(x[0]))[0][5].sum(), weights))


def test_a_hook_that_moves_to_another_tensor_between_calls():
    mix, (x, dy) = nn.Linear(6, 3).double(), series(16)
    for which in 0, 1, 0:

        def step(x_t, h, which=which):
            both = mix(torch.cat([x_t, h], 1)).tanh(), h.sin()
            hooked(lambda g: g / 2, both[which])
            return both[0] + both[1]

        found = []
        for compiled in True, False:
            y = tt.unroll(tt.Cell(step, lambda h: h, init=torch.ones_like, compile=compiled), x)[0]
            found.append(torch.autograd.grad(y, [x, *mix.parameters()], dy))
        oracle.close(*found)


def test_noise_in_a_backward_pass_is_drawn_for_each_output():
    def noisy(g):
        zoo.SEEN(len(g))
        return g + torch.randn_like(g)

    (_, _, layer), (x, dy) = leaky(functools.partial(hooked, noisy)), series()
    before = torch.get_rng_state()
    y = tt.unroll(layer, x, window=tt.Sliding(3))[0]
    assert torch.equal(torch.get_rng_state(), before)
    zoo.seen()
    y.backward(dy)
    assert zoo.seen() == [2] * (1 + 2 + 7 * 3)


@pytest.mark.parametrize("name", ["writes to what it saved", "uses up ctx"])
def test_a_history_is_pulled_again_under_overlap_and_online(name):
    plain = {"uses up ctx": functools.partial(Through.apply, lambda g: g * 4 / 3)}.get(name, torch.tanh)
    (x, dy), found = series(), []
    for odd in BACKWARDS[name], plain:
        torch.manual_seed(0)
        _, weights, layer = leaky(odd)
        rnn = tt.Stateful(layer, window=tt.Overlap(5))
        found.append([torch.autograd.grad(rnn(piece.detach()), weights, dy[:3]) for piece in x.split(3)])
        optimizer = torch.optim.SGD([*weights, *(head := nn.Linear(3, 3).double()).parameters()], 0.1)
        found[-1].append(tt.OnlineLearner(layer, head, window=4, optimizer=optimizer).learn(x, dy))
    oracle.close(*found)


@pytest.mark.parametrize("options", [{}, {"chunk_size": 4}, {"chunk_size": 4, "reduction": "sum"}], ids=str)
@pytest.mark.parametrize("name", [name for name in BACKWARDS if "rows" not in name and "branches" not in name])
def test_framewise_loss_has_the_plain_losses_backward_pass(name, options):
    net, (x, target), mask = nn.Linear(3, 3).double(), series(), torch.rand(9, 2) < 0.8
    fn = lambda frames, wanted: (BACKWARDS[name](net(frames)) - wanted).square()  # noqa: E731
    plain = getattr(fn(x[mask], target[mask]), options.get("reduction", "mean"))()
    if "norm" in name or name == "read in Python":
        options = options | {"chunk_size": 18}  # these need all frames in one chunk
    ours = tt.framewise_loss(fn, x, target, mask=mask, **options)
    oracle.close(*([loss, oracle.gradients(20 * loss, [x, *net.parameters()])] for loss in (ours, plain)))


def test_framewise_loss_keeps_to_its_pieces_unless_frames_mix_in_the_backward_pass():
    x, _ = series(40)

    def loss(name, **bound):
        def losses(frames):
            hollow = frames.untyped_storage().nbytes() == frames.element_size()  # as in a trial
            zoo.SEEN(0 if hollow else len(frames))
            return BACKWARDS[name](frames.tanh())

        zoo.seen()
        tt.framewise_loss(losses, x, **bound).backward()
        return max(zoo.seen())

    assert loss("hook by value", chunk_size=4) == 4
    assert loss("hook by norm") == 80
    for bound in {"chunk_size": 4}, {"memory": 2000}:
        with pytest.raises(ValueError, match="all frames at once"):
            loss("hook by norm", **bound)


def test_a_tally_that_no_step_reads_counts_each_step_once():
    class Tallying(zoo.Gated):
        calls = 0

        def forward(self, x_t, state):
            self.calls += 1
            return super().forward(x_t, state)

    rnn = tt.Stateful(tt.Cell(cell := Tallying()), window=tt.Sliding(9))
    rnn(torch.randn(9, 2, 3))
    assert cell.calls == 9


CLOCK = 0


def clocks():
    """Functions that give another number at every call, each with its state in another place."""
    global CLOCK
    CLOCK, count, log, array, holder = 0, 0, [], np.zeros(1), nn.Module()
    ticks, draws, holder.t, tensor = itertools.count(), random.Random(0), 0, torch.zeros(())

    def in_a_closure():
        nonlocal count
        return (count := count + 1)

    def in_a_global():
        global CLOCK
        return (CLOCK := CLOCK + 1)

    def in_an_attribute(owner):
        owner.t += 1
        return owner.t

    return {
        "closure": in_a_closure,
        "global": in_a_global,
        "partial": functools.partial(in_an_attribute, holder),
        "list": lambda: log.append(None) or len(log),
        "array": lambda: np.add(array, 1, out=array)[0],
        "iterator": lambda: next(ticks),
        "generator": draws.random,
        "tensor": lambda: tensor.add_(1).item(),
    }


@pytest.mark.parametrize("name", clocks())
@pytest.mark.parametrize("window", [tt.Sliding(12), tt.Overlap(12)], ids=str)
def test_python_state_sees_each_step_once(name, window):
    (x, dy), found = series(12), []
    for ours in True, False:
        torch.manual_seed(0)
        steps, weights, layer = leaky(lambda z, clock=clocks()[name]: z * math.cos(clock()))  # noqa: B008
        rnn = tt.Stateful(layer, window=window)
        y = torch.cat([*map(rnn, x.split(6))]) if ours else steps(x, torch.ones_like(x[0]))[0]
        found.append([y, torch.autograd.grad(y, weights, dy)])
    oracle.close(*found)


@pytest.mark.parametrize("name", ["closure", "global", "partial", "list"])
@pytest.mark.parametrize("window", [None, tt.Sliding(3)], ids=str)
def test_python_state_is_rewound_under_a_memory_bound(name, window):
    (x, dy), found = series(12), []
    for bounded in True, False:
        torch.manual_seed(0)
        clock = clocks()[name]
        _, weights, layer = leaky(lambda z, clock=clock: z * math.cos(clock()))
        run = lambda memory, layer=layer: tt.unroll(layer, x, window=window, memory=memory)[0]  # noqa: E731
        y = run(oracle.least_memory(run) if bounded else None)
        found.append([y, torch.autograd.grad(y, weights, dy), torch.tensor(clock())])
    oracle.close(*found)


def test_an_iterator_is_refused_under_a_memory_bound_before_it_moves():
    clock = clocks()["iterator"]
    with pytest.raises(ValueError, match="iterator"):
        tt.unroll(leaky(lambda z: z + clock())[2], series()[0], memory="1MiB")
    assert clock() == 0


def batched():
    conv, norm, table, gru = nn.Conv1d(1, 2, 3, padding=1), nn.LayerNorm(3), nn.Embedding(2, 3), nn.GRUCell(3, 3)
    lstm, running, start = nn.LSTM(3, 3), nn.BatchNorm1d(3).eval(), nn.Parameter(torch.randn(3).double())
    nn.ModuleList([conv, norm, table, gru, lstm, running]).double()
    return {
        "convolution": lambda z: F.max_pool1d(conv(z[:, None]).flatten(1)[:, None], 2)[:, 0],
        "normalisations": lambda z: running(norm(z)) + F.normalize(z, dim=1) + F.group_norm(z, 1),
        "attention": lambda z: (z[:, :, None] @ z[:, None]).softmax(-1).bmm(z[..., None]).squeeze(2),
        "lookups": lambda z: table(z.argmax(1) % 2) + z[:, [2, 0, 1]] + z.gather(1, z.argsort(1)),
        "transposed": lambda z: (gru.weight_hh[:3] @ z.T).cumsum(0).T,
        "stock": lambda z: gru(z, z) + lstm(z[None])[0][0],
        "repeated": lambda z: z * start.repeat(len(z), 1) + gru(torch.zeros_like(z), start.expand_as(z)),
        "surrogate": zoo.Surrogate.apply,
        "scaling hook": lambda z: hooked(lambda g: g / 2, z * 1),
    }


MIXING = {
    "softmax": lambda z: z.softmax(0),
    "first row": lambda z: z + z[0],
    "flip": lambda z: z + z.flip(0),
    "reshape": lambda z: z.T.reshape(z.shape),
    "pairs": lambda z: (z @ z.T).tanh() @ z,
    "row numbers": lambda z: z + torch.arange(len(z))[:, None],
    "count of rows": lambda z: z / len(z),
    "count as a tensor": lambda z: z / torch.tensor(len(z)),
    "branch on the count": lambda z: z.sin() if len(z) > 4 else z.cos(),
    "count of positives": lambda z: z * len(z[z > 0]),
    "through NumPy": lambda z: z + torch.from_numpy(z.detach().numpy().mean(0)),
}


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", [*batched(), *MIXING])
def test_under_sliding_an_uncompiled_cell_is_replayed(name, batch):
    odd = MIXING.get(name) or batched()[name]
    (steps, weights, layer), (x, dy) = leaky(odd), series(9, batch)
    rnn = tt.Stateful(layer, window=tt.Sliding(9))
    y = rnn(x)
    assert isinstance(rnn._stream.carry.history, ProgramTrace) or name in ("count of positives", "through NumPy")
    oracle.close(list(torch.autograd.grad(y, [x, *weights], dy)), each_output(steps, x, dy, 9, [x, *weights]))


def running_sum(x_t, h):
    h = torch.zeros_like(x_t) if h is None else h
    h += 0.5 * x_t
    return h, h


@pytest.mark.parametrize("options", [{}, {"window": tt.Overlap(2)}, {"window": tt.Sliding(9)}, {"memory": "1MiB"}])
@pytest.mark.parametrize(("compiled", "dtype"), [(False, torch.float64), (True, torch.float64), (True, torch.float32)])
def test_an_output_keeps_its_value_when_the_next_step_updates_the_state_in_place(options, compiled, dtype):
    x, dy = torch.randn(6, 2, 3, dtype=dtype, requires_grad=True), torch.randn(6, 2, 3, dtype=dtype)
    y, expected = tt.Stateful(tt.Cell(running_sum, compile=compiled), **options)(x), 0.5 * x.cumsum(0)
    torch.testing.assert_close((y, torch.autograd.grad(y, x, dy)), (expected, torch.autograd.grad(expected, x, dy)))


@pytest.mark.parametrize("window", [None, tt.Overlap(9)])
@pytest.mark.parametrize("init", [None, torch.zeros_like])
@pytest.mark.parametrize("lengths", [None, [6, 4], [1, 6]])
def test_starts_and_padding_do_not_hide_that_a_cell_updates_its_state_in_place(window, init, lengths):
    def copying(x_t, h):
        return running_sum(x_t, None if h is None else h.clone())

    x, dy = torch.randn(8, 2, 3, dtype=torch.float64, requires_grad=True), torch.randn(6, 2, 3, dtype=torch.float64)
    for steps, rows in itertools.product([[0], [1], [2], [0, 1], [1, 3], [1, 2, 3]], [0, slice(None)]):
        starts, found = torch.zeros(6, 2, dtype=torch.bool), []
        starts[steps, rows] = True
        for step in (running_sum, copying):
            rnn = tt.Stateful(tt.Cell(step, init=init), window=window)
            rnn(x[:2])
            y = rnn(x[2:], starts=starts, lengths=lengths)
            found.append((y, torch.autograd.grad(y, x, dy)))
        torch.testing.assert_close(*found)


def test_a_cell_that_overwrites_an_earlier_output_only_now_and_then_raises_an_error():
    def step(x_t, h):
        if h is not None and x_t.sum() < 0:
            h.zero_()
        h = x_t + (0 if h is None else h)
        return h, h

    with pytest.raises(RuntimeError, match="overwritten the output of an earlier step"):
        tt.unroll(tt.Cell(step), torch.tensor([1.0, 1, 1, -1, 1]).view(5, 1, 1))


def test_a_value_that_the_step_overwrites_leaves_its_backward_pass_linear():
    into, x = nn.Linear(3, 4), torch.randn(5, 2, 3)

    def step(x_t, h):
        u = into(x_t) * (1 if h is None else h) + 1
        v = u.sin()
        v[:, 0:4] = u
        return (v.tanh(),) * 2

    gradients = [
        torch.autograd.grad(tt.Stateful(tt.Cell(step, compile=flag), window=window)(x).sum(), into.weight)
        for flag, window in ((True, tt.RealTime()), (False, None))
    ]
    torch.testing.assert_close(*gradients)


HOOKS = {
    "constant": lambda g: g.clone().fill_(0.5),
    "shift": lambda g: torch.fill(torch.zeros_like(g), 0.5) + g,
    "clip": lambda g: g.clamp(-0.4, 0.4),
    "clip by norm": lambda g: g / g.norm(dim=1, keepdim=True).clamp(min=1),
}


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("from_zeros", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", HOOKS)
def test_a_gradient_that_a_hook_adds_counts_once_for_each_backward_pass(name, compiled, from_zeros, window):
    into, x = nn.Linear(3, 3), torch.randn(6, 2, 3, requires_grad=True)

    def step(x_t, h):
        h = torch.zeros_like(x_t) if h is None and from_zeros else h
        h = into(x_t) if h is None else into(x_t) + 0.9 * h
        if h.requires_grad:
            h.register_hook(HOOKS[name])
        return h, h

    def outputs(inputs, h=None):
        return torch.stack([h := step(x_t, h)[0] for x_t in inputs])

    wanted, cell = [x, *into.parameters()], tt.Cell(step, compile=compiled)
    losses = [outputs(x)] if window is None else [outputs(x[max(0, t - 1) : t + 1])[-1] for t in range(len(x))]
    expected = [sum(each) for each in zip(*(torch.autograd.grad(loss.sum(), wanted) for loss in losses), strict=True)]
    y = tt.unroll(cell, x, window=window and tt.Sliding(window))[0]
    torch.testing.assert_close(list(torch.autograd.grad(y.sum(), wanted)), expected)
    if compiled and name.startswith("clip"):
        assert tt.explain(cell, x).layers[0].engine == "fused kernel"
