"""Mistakes that would give a wrong result raise an error and change nothing. What can be right is right."""

import contextlib
import copy

import oracle
import pytest
import torch
import zoo
from torch import nn

import throughtime as tt

WINDOWS = [tt.Overlap(8), tt.Sliding(8), tt.RealTime()]
LAYERS = {
    "built-in": lambda gru: gru,
    "cell": lambda gru: tt.Cell(gru, lambda h: h),
    "compiled": lambda gru: tt.Cell(gru, lambda h: h, compile=True),
}


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(("steps", "frozen"), [(1, False), (5, False), (5, True)])
def test_a_weight_that_changes_before_its_calls_backward_pass(kind, window, steps, frozen):
    gru, x = nn.GRUCell(3, 4), torch.randn(steps, 2, 3)
    gru.weight_hh.requires_grad_(not frozen)
    rnn = tt.Stateful(LAYERS[kind](gru), window=window)
    for _ in range(2):  # between segments it may change
        rnn(x).sum().backward()
        torch.optim.SGD(gru.parameters(), 0.1).step()
    y, _ = rnn(x), gru.zero_grad()
    with torch.no_grad():
        gru.weight_hh.mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert gru.weight_ih.grad is None


def test_an_embedding_that_rescales_its_own_weight_is_no_change():
    layers, ids = [nn.Embedding(5, 3, max_norm=0.5), nn.GRU(3, 4)], torch.randint(5, (6, 2))
    rnn = tt.Stateful(layers, window=tt.Sliding(9))
    found = torch.cat([rnn(piece) for piece in ids.split(2)]), layers[1](layers[0](ids))[0]
    oracle.close(*(oracle.gradients(y.sum(), list(rnn.parameters())) for y in found), 1e-4)


WAYS_ON = {
    "reset": lambda rnn: rnn.reset(),
    "each row reset": lambda rnn: (rnn.reset([0]), rnn.reset([1])),
    "assigned": lambda rnn: setattr(rnn, "state", rnn.state),
    "written to": lambda rnn: rnn.state.zero_(),
    "restored": lambda rnn: tt.restore(rnn, tt.snapshot(rnn)),
}


@pytest.mark.parametrize("way_on", WAYS_ON)
@pytest.mark.parametrize("kind", LAYERS)
def test_training_on_from_the_state_that_validation_left(kind, way_on):
    gru, x = nn.GRUCell(3, 4), torch.randn(4, 2, 3)
    rnn = tt.Stateful(LAYERS[kind](gru))
    rnn(x).sum().backward()
    with torch.no_grad():
        gru.eval()
        rnn(5 * x)
        gru.train()
    rnn.reset([0])
    before = rnn.state.clone()
    for call in lambda: rnn(x), lambda: rnn.step(x[0]):
        with pytest.raises(RuntimeError, match="eval mode"):
            call()
    assert torch.equal(rnn.state, before)
    WAYS_ON[way_on](rnn)
    assert rnn(x).requires_grad and rnn(x).requires_grad


def test_validation_in_a_block_of_its_own_and_a_burn_in_are_no_mistakes():
    gru, x = nn.GRU(3, 4), torch.randn(9, 2, 3)
    rnn = tt.Stateful(gru)
    with torch.no_grad():
        rnn(x[:4])
        for block in tt.fresh, tt.branch:
            with block(rnn):
                rnn.eval()(5 * x)
        rnn.train()
    oracle.close(rnn(x[4:]), gru(x)[0][4:])


def test_a_two_dimensional_input_to_a_cell_is_ambiguous():
    cell, x = nn.GRUCell(3, 4), torch.randn(5, 3)
    rnn, learner = tt.Stateful(cell), tt.OnlineLearner(cell, nn.Linear(4, 3), window=2)
    for call in rnn, learner.predict, lambda x: tt.unroll(cell, x), lambda x: tt.explain(cell, x):
        with pytest.raises(ValueError, match="batched=False"):
            call(x)
    assert rnn.state is None and not learner.steps
    expected = tt.unroll(cell, x[:, None])[0][:, 0]
    oracle.close(tt.unroll(cell, x, batched=False)[0], expected)
    oracle.close(torch.cat([rnn.step(x[0])[None], rnn(x[1:])]), expected)


@pytest.mark.parametrize(
    "masks", [{"starts": torch.eye(6, 2).roll(2, 0)}, {"lengths": [6, 3]}], ids=["starts", "lengths"]
)
def test_a_state_whose_batch_could_be_on_either_axis(masks):
    gru, x = nn.GRU(3, 4, 2), torch.randn(6, 2, 3)

    def step(x_t, h):
        y, h = gru(x_t[None], h)
        return y[0], h

    for make in lambda **named: tt.Multistep(gru.forward, **named), lambda **named: tt.Cell(step, **named):
        with pytest.raises(ValueError, match="batch_dim=0 or batch_dim=1"):
            tt.unroll(copy.deepcopy(make()), x, **masks)
        oracle.close(tt.unroll(make(batch_dim=1), x, **masks), tt.unroll(gru, x, **masks))
        oracle.close(tt.unroll(make(), x), gru(x))
        with pytest.raises(ValueError, match="batch_dim=0 or batch_dim=1"):
            tt.select_state(make(), gru(x)[1], [1, 0])
        with pytest.raises(ValueError, match="batch_dim=0 or batch_dim=1"), torch.no_grad():
            tt.Stateful(make()).step(x[0], rows=[1, 0])


class Relative(nn.Module):
    def __init__(self, counts=False):
        super().__init__()
        self.mix, self.counts, self.trace = nn.Linear(3, 3), counts, 0

    def forward(self, x_t, h):
        if h is None:
            self.origin, self.trace, h, self.age = self.mix(x_t), 0, 0, 0
        self.trace, self.age = 0.5 * self.trace + x_t, self.age + self.counts
        h = (0.5 * h + self.trace - self.origin).tanh() / (1 + self.age)
        return h, h


@pytest.mark.filterwarnings("ignore:A Cell with compile=True")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_start_in_one_row_changes_stored_tensors_in_that_row_only(compiled):
    cell, x, starts = Relative(), torch.randn(14, 2, 3, requires_grad=True), torch.zeros(14, 2, dtype=torch.bool)
    starts[5, 1] = True
    y = tt.unroll(tt.Cell(cell, compile=compiled), x, starts=starts)[0]
    alone = [tt.unroll(tt.Cell(cell), piece)[0] for piece in (x[:, :1], x[:5, 1:], x[5:, 1:])]
    found = y, torch.cat([alone[0], torch.cat(alone[1:])], 1)
    oracle.close(*([each, oracle.gradients(each.square().sum(), [x, *cell.parameters()])] for each in found), 1e-4)
    with pytest.raises(ValueError, match="sets age when its state is None"):
        tt.unroll(tt.Cell(Relative(counts=True), compile=compiled), x, starts=starts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sizes", [[5, 3], [1] * 8, [2, 1, 1, 4]], ids=str)
@pytest.mark.parametrize("sets", ["after each call", "once"])
@pytest.mark.parametrize("kind", LAYERS)
def test_sliding_counts_steps_across_a_state_that_is_set_in_mid_segment(kind, sets, sizes, dtype):
    gru, gate, (x, dy) = nn.GRUCell(4, 4).to(dtype), nn.Linear(4, 4).to(dtype), torch.randn(2, 8, 2, 4, dtype=dtype)
    ends = torch.tensor(sizes).cumsum(0).tolist()
    changes = ends[-2:-1] if sets == "once" else ends
    wanted = [*gru.parameters(), *gate.parameters(), *[x.requires_grad_()] * (dtype is torch.float64)]
    if dtype is torch.float32:
        x = x.detach()  # so that single steps take their own path
    rnn, outputs, expected = tt.Stateful(LAYERS[kind](gru), window=tt.Sliding(3)), [], 0
    for end, piece in zip(ends, x.split(sizes), strict=True):
        outputs.append(rnn(piece))
        if end in changes:
            rnn.state = rnn.state + gate(rnn.state)
    for last in range(8):
        h = torch.zeros(2, 4, dtype=dtype)
        for t in range(last + 1):
            h = h.detach() if t == last - 2 else h
            h = gru(x[t], h + gate(h) if t in changes else h)
        expected = expected + (h * dy[last]).sum()
    oracle.close(oracle.gradients((torch.cat(outputs) * dy).sum(), wanted), oracle.gradients(expected, wanted))


@pytest.mark.parametrize("cause", ["clipping", "chunks before", "chunks after"])
def test_where_sliding_cannot_count_across_a_state_that_is_set(cause):
    gru, x = nn.GRUCell(3, 4), torch.randn(40, 2, 3)

    def clipped(x_t, h):
        (h := gru(x_t, h)).register_hook(lambda g: g.clamp(-1, 1))
        return h, h

    layer = tt.Cell(clipped) if cause == "clipping" else gru
    least = oracle.least_memory(lambda memory: tt.Stateful(layer, window=tt.Sliding(3), memory=memory)(x))
    rnn = tt.Stateful(layer, window=tt.Sliding(3), memory=least if cause == "chunks before" else None)
    rnn(x)
    rnn.state, rnn.memory = 0.5 * rnn.state, 3 * least // 2 if cause == "chunks after" else None
    with pytest.raises(RuntimeError, match="would go back too far"):
        rnn(x)
    encoder = tt.Stateful(nn.GRUCell(3, 4), window=tt.Sliding(3))
    encoder(x)
    rnn.state = encoder.state
    assert all(each.any() for each in oracle.gradients(rnn(x)[0].sum(), [encoder.layers.weight_ih]))


def test_a_weight_that_is_unfrozen_under_real_time():
    gru, x = nn.GRUCell(3, 4), torch.randn(6, 2, 3)
    rnn = tt.Stateful(gru, window=tt.RealTime())
    gru.weight_ih.requires_grad_(False)
    rnn(x[:3]).sum().backward()
    gru.weight_ih.requires_grad_(True)
    with pytest.raises(ValueError, match="unfrozen"):
        rnn(x[3:])
    rnn.state = state = rnn.state
    oracle.close(*(oracle.gradients(y.sum(), [gru.weight_ih]) for y in (rnn(x[3:]), tt.unroll(gru, x[3:], state)[0])))


def test_sliding_runs_no_step_again_with_a_mask_that_a_later_sequence_has_stored():
    class Masked(nn.Module):
        def forward(self, x_t, h):
            if h is None:
                self.mask, h = 0.5 + (x_t > 0), 0
            h = (0.9 * h + x_t).tanh() * self.mask
            return h, h

    x, starts, found = torch.randn(12, 2, 3, requires_grad=True), torch.zeros(12, 2, dtype=torch.bool), []
    starts[2] = starts[8] = True
    for sizes in [2, 10], 1:
        rnn = tt.Stateful(tt.Cell(Masked()), window=tt.Sliding(3))
        y = torch.cat([rnn(*piece) for piece in zip(x.split(sizes), starts.split(sizes), strict=True)])
        found.append(oracle.gradients(y.square().sum(), [x]))
    oracle.close(*found)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.gain, self.t = nn.Linear(3, 3).double(), nn.Parameter(torch.ones(3).double()), 0

    def forward(self, x_t, h):
        self.t += 1
        h = self.mix(x_t + (0 if h is None else h)).add(self.t).sin() * self.gain
        return h, h


@pytest.mark.parametrize("window", [tt.Overlap(5), tt.Sliding(6)], ids=str)
def test_freezing_a_weight_keeps_the_stored_steps_and_thawing_it_says_that_they_lack_something(window):
    cell, plain, x = Counting(), Counting(), torch.randn(7, 2, 3).double()
    plain.load_state_dict(cell.state_dict())
    rnn = tt.Stateful(tt.Cell(cell), window=window)
    rnn(x[:5]).sum().backward()
    cell.gain.requires_grad_(False)
    found = oracle.gradients(rnn.step(x[5]).sum(), [cell.mix.weight])
    oracle.close(found, oracle.gradients(tt.unroll(tt.Cell(plain), x[:6])[0][-1].sum(), [plain.mix.weight]))
    cell.gain.requires_grad_(True)
    with pytest.raises(ValueError, match="cannot be rebuilt"):
        rnn.step(x[6])
    assert cell.t == 6


class Derived(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.raw = nn.Parameter(torch.randn(3, 3, dtype=dtype))

    def forward(self, x_t, h):
        return (x_t + 0.8 * h + h @ self.weight).tanh()


@pytest.mark.parametrize("window", [tt.Overlap(20), tt.Sliding(20)], ids=str)
@pytest.mark.parametrize(("compiled", "dtype"), [(False, torch.float64), (True, torch.float32)])
def test_a_weight_that_is_assigned_before_each_call_learns_from_earlier_segments(compiled, dtype, window):
    cell, x = Derived(dtype), torch.randn(3, 5, 2, 3, dtype=dtype)
    masks = (torch.rand(3, 3, 3) < 0.7).to(dtype)
    rnn = tt.Stateful(tt.Cell(cell, lambda h: h, init=torch.zeros_like, compile=compiled), window=window)

    def assign(mask):
        cell.weight = cell.raw.tanh() * mask
        cell.weight.register_hook(lambda g: g.clamp(-2, 2))

    for count in 1, 2, 3:
        assign(masks[count - 1])
        found, h = oracle.gradients(rnn(x[count - 1]).sum(), [cell.raw]), torch.zeros_like(x[0, 0])
        for piece, mask in zip(x[:count], masks, strict=False):
            assign(mask)
            outputs = [h := cell(x_t, h) for x_t in piece]
        oracle.close(found, oracle.gradients(sum(outputs).sum(), [cell.raw]))
    tt.restore(rnn, tt.snapshot(rnn))
    cell.weight = cell.raw.tanh()
    with pytest.raises(ValueError, match="computed before the call"):
        rnn(x[0])


@pytest.mark.parametrize("window", [tt.Overlap(3), tt.RealTime()], ids=str)
def test_an_assigned_weight_that_a_window_cannot_follow(window):
    cell, x = Derived(torch.float32), torch.randn(4, 2, 3)
    rnn = tt.Stateful(tt.Cell(cell, lambda h: h, init=torch.zeros_like), window=window)
    with pytest.raises((RuntimeError, ValueError), match="parametrize"):
        for _ in range(2):
            (doubled := cell.raw * 2).register_hook(lambda g: g.clamp(-1, 1))
            cell.weight = doubled + 1
            rnn(x).sum().backward()


class Delayed(nn.Module):
    """Its input reaches the output only through two attributes."""

    spike = zoo.Surrogate.apply

    def __init__(self):
        super().__init__()
        self.into, self.mix = nn.Linear(3, 3).double(), nn.Linear(3, 3).double()
        self.near = self.far = torch.zeros(2, 3).double()

    def forward(self, x_t, h):
        h = (self.far + self.mix(torch.zeros_like(x_t) if h is None else h)).tanh()
        self.far, self.near = 0.5 * (self.far + self.near), 0.5 * self.near + self.spike(self.into(x_t))
        return h, h


@pytest.mark.parametrize("way", [*WINDOWS, "memory", "learner"], ids=str)
def test_an_uncompiled_cell_may_keep_a_state_in_attributes(way):
    cell, x, h, outputs = Delayed(), torch.randn(8, 2, 3).double(), None, []
    plain = copy.deepcopy(cell)
    for x_t in x:
        outputs.append(h := plain(x_t, h)[0])
    expected = oracle.gradients(h.square().mean(), list(plain.parameters()))
    if way == "learner":
        labels = torch.full_like(x, torch.nan).index_fill(0, torch.tensor(7), 0)
        tt.OnlineLearner(tt.Cell(cell), nn.Identity(), window=8, optimizer="sgd", lr=1.0, clip=None).learn(x, labels)
        found = [old - new for old, new in zip(plain.parameters(), cell.parameters(), strict=True)]
    elif way == "memory":
        least = oracle.least_memory(lambda memory: tt.unroll(tt.Cell(cell), x, memory=memory))
        found = oracle.gradients(
            tt.unroll(tt.Cell(cell), x, memory=least)[0][-1].square().mean(), list(cell.parameters())
        )
    else:
        rnn = tt.Stateful(tt.Cell(cell), window=way)
        assert tt.explain(rnn, x).layers[0].engine == "Python loop"
        rnn(x[:5]).sum().backward()
        found = oracle.gradients(rnn(x[5:])[-1].square().mean(), list(cell.parameters()))
    oracle.close(found, expected)


def test_a_state_in_attributes_that_is_not_found_is_refused_also_by_autograd_grad():
    cell = Delayed()
    layer = tt.Multistep(lambda x, h: tt.unroll(tt.Cell(cell), x, h))
    y = tt.Stateful(layer, window=tt.Overlap(8))(torch.randn(8, 2, 3).double())
    with pytest.raises(RuntimeError, match="kept outside"):
        torch.autograd.grad(y[-1].sum(), cell.mix.weight)


def test_a_cell_that_returns_the_attribute_in_which_it_keeps_a_second_state():
    class Spiking(nn.Module):
        spikes = torch.zeros(2, 3)

        def forward(self, x_t, h):
            self.spikes = (x_t + self.spikes + (0 if h is None else h)).tanh()
            return self.spikes, self.spikes

    x, plain, h = torch.randn(4, 2, 3), Spiking(), None
    oracle.close(tt.unroll(tt.Cell(Spiking()), x)[0], torch.stack([h := plain(x_t, h)[0] for x_t in x]))


class Alternating(nn.Module):
    def __init__(self):
        super().__init__()
        self.now, self.next, self.calls = nn.Linear(3, 3).double(), nn.Linear(3, 3).double(), 0

    def forward(self, x_t, h):
        h = self.now(x_t if h is None else x_t + h).tanh()
        self.now, self.next = self.next, self.now
        self.calls += 1
        return h, h


@pytest.mark.parametrize("window", [None, tt.Overlap(2), tt.Sliding(3)], ids=str)
def test_a_memory_limit_leaves_swapped_submodules_and_an_unread_counter_as_the_loop_does(window):
    x, cells, found = torch.randn(41, 2, 3).double(), [Alternating()], []
    cells.append(copy.deepcopy(cells[0]))
    least = oracle.least_memory(lambda memory: tt.Stateful(tt.Cell(Alternating()), window=window, memory=memory)(x))
    for cell, memory in zip(cells, [None, least], strict=True):
        weights = list(cell.parameters())
        y = tt.Stateful(tt.Cell(cell), window=window, memory=memory)(x)
        found.append([y, oracle.gradients(y.square().sum(), weights)])
        assert cell.calls == 41 and cell.next.weight is weights[0]
    oracle.close(*found)


def test_a_late_label_does_not_update_the_statistics_of_the_head_again():
    head, (x, y) = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)), torch.randn(2, 5, 6, 3)
    learner = tt.OnlineLearner(nn.GRU(3, 4), head, window=2)
    learner.predict(x)
    before = copy.deepcopy(head)
    learner.update(y)
    oracle.close(list(head.buffers()), list(before.buffers()))
    assert not torch.equal(head[0].weight, before[0].weight)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRUCell])
def test_a_global_hook_acts_on_built_in_layers_from_the_step_at_which_it_is_registered(kind):
    layers, x = [kind(3, 4), nn.Linear(4, 2)], torch.randn(4, 2, 3)
    rnn, state = tt.Stateful(layers), [None, None]

    def doubled(module, args):
        return (2 * args[0], *args[1:]) if module in layers else None

    with torch.no_grad():
        for x_t in x[:2]:
            rnn.step(x_t)
            state = oracle.step(layers, x_t, state)[1]
        with nn.modules.module.register_module_forward_pre_hook(doubled):
            oracle.close(rnn.step(x[2]), oracle.step(layers, x[2], state)[0])
            oracle.close(tt.unroll(layers, x[2:], state)[0][0], oracle.step(layers, x[2], state)[0])
            assert tt.Step(tt.Residual(nn.GRU(3, 3))).start(x[0])[0].shape == (1, 2, 3)


def test_a_global_hook_acts_in_an_online_learner():
    lstm, head, x = nn.LSTM(3, 4), nn.Linear(4, 3), torch.randn(4, 2, 3)
    with nn.modules.module.register_module_forward_hook(lambda module, _, y: 2 * y if module is head else None):
        oracle.close(tt.OnlineLearner(lstm, head, window=2, lr=1e-12).learn(x, x), head(lstm(x)[0]))


@pytest.mark.parametrize("way", ["last", "all states", "memory", "two calls"])
@pytest.mark.parametrize("window", [tt.Sliding(3), tt.RealTime()], ids=str)
@pytest.mark.parametrize("kind", LAYERS)
def test_the_state_that_unroll_returns_under_a_window_has_a_gradient(kind, window, way):
    gru, x, h = nn.GRUCell(3, 4).double(), torch.randn(8, 2, 3).double(), None
    for t, x_t in enumerate(x):
        h = gru(x_t, h.detach() if t == 5 and window == tt.Sliding(3) else h)

    def run(x, state=None, **options):
        return tt.unroll(layer, x, state, window=window, **options)[1]

    layer = LAYERS[kind](gru)
    found = {
        "last": lambda: run(x),
        "all states": lambda: run(x, all_states=True)[-1],
        "memory": lambda: run(x, memory=oracle.least_memory(lambda memory: run(x, memory=memory))),
        "two calls": lambda: run(x[6:], run(x[:6])),
    }[way]()
    oracle.close(*(oracle.gradients(each.square().sum(), list(gru.parameters())) for each in (found, h)))


def attention(x):
    return nn.functional.scaled_dot_product_attention(x, x, x)


AROUND_A_GRU = {
    "looks ahead": lambda gru, x, h: gru(x - x.flip(0).cumsum(0).flip(0), h),
    "forgets its past": lambda gru, x, h: gru(nn.functional.dropout(x, 0.5, gru.training) + x.cumsum(0), h),
    "centres in time": lambda gru, x, h: gru(x - x.mean(0), h),
    "counts its steps": lambda gru, x, h: gru(x + torch.arange(len(x))[:, None, None], h),
    "attends ahead": lambda gru, x, h: gru(attention(x.transpose(0, 1)[:, None])[:, 0].transpose(0, 1), h),
    "centres in training": lambda gru, x, h: gru(x - gru.training * x.mean(0), h),
    "locks its dropout": lambda gru, x, h: gru(x * torch.rand_like(x[0]), h),
}


@pytest.mark.parametrize("way", ["starts", "lengths", "memory", *WINDOWS], ids=str)
@pytest.mark.parametrize("habit", AROUND_A_GRU)
def test_a_multistep_that_cannot_be_split_runs_only_whole(habit, way):
    gru, x, act = nn.GRU(3, 4), torch.randn(30, 2, 3), AROUND_A_GRU[habit]
    layer = tt.Multistep(lambda x, h: act(gru, x, h), batch_dim=1)
    rnn = tt.Stateful(layer, window=way if isinstance(way, tt.Window) else None)
    rnn.memory = 20_000 if way == "memory" else None
    masks = {"starts": {"starts": (torch.arange(60) == 7).view(30, 2)}, "lengths": {"lengths": [30, 4]}}.get(way, {})
    with pytest.raises(ValueError, match="once for a whole call" if habit == "locks its dropout" else "split in time"):
        rnn(x, **masks)
    assert rnn.state is None and gru.training
    random, y = torch.get_rng_state(), tt.unroll(layer, x)
    torch.set_rng_state(random)
    oracle.close(y, act(gru, x, None))


def test_the_trial_of_a_multistep_allows_dropout_at_each_step_and_draws_nothing():
    def dropped(x, total):
        y = (x * (torch.rand_like(x) < 0.5)).cumsum(0) + total
        return y, y[-1]

    x, random = torch.randn(6, 2, 3), torch.get_rng_state()
    y = tt.unroll(tt.Multistep(dropped, init=torch.zeros_like), x, lengths=[6, 2])[0]
    torch.set_rng_state(random)
    oracle.close(y[:, 0], dropped(x, 0)[0][:, 0])


def test_weight_dropout_draws_what_the_module_would_in_a_call_that_is_split():
    lstm, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    nn.utils.parametrize.register_parametrization(lstm, "weight_hh_l0", nn.Dropout(0.5))
    rnn, random = tt.Stateful(lstm, window=tt.Overlap(9)), torch.get_rng_state()
    found = rnn(x), torch.rand(3)
    torch.set_rng_state(random)
    oracle.close(found, (lstm(x)[0], torch.rand(3)))


@pytest.mark.parametrize("masks", [{"lengths": [4, 2]}, {"starts": (torch.arange(8) == 4).view(4, 2)}], ids=str)
@pytest.mark.parametrize("gradients", [True, False])
def test_a_cell_that_centres_over_the_batch_cannot_have_idle_rows(masks, gradients):
    gru, x = nn.GRUCell(3, 4), torch.randn(4, 2, 3)
    rnn = tt.Stateful(tt.Cell(lambda x_t, h: gru(x_t - x_t.mean(0), h), lambda h: h))
    with torch.set_grad_enabled(gradients), pytest.raises(ValueError, match="mixes the rows"):
        rnn(x, **masks)
    oracle.close(rnn(x), tt.unroll(gru, x - x.mean(1, keepdim=True))[0])


def test_a_cell_that_mixes_rows_only_for_large_values_cannot_be_padded():
    cell = tt.Cell(lambda x_t, h: (x_t + h) / (x_t + h).norm().div(9).clamp(min=1), lambda h: h, init=torch.zeros_like)
    with pytest.raises(ValueError, match="mixes the rows"):
        tt.unroll(cell, torch.ones(20, 2, 3), lengths=[20, 1])


@pytest.mark.parametrize("first", [0.0, None])
def test_a_framewise_whose_module_keeps_a_potential_that_begins_as_no_tensor(first):
    class Neuron(nn.Linear):
        def forward(self, frames):
            self.potential = super().forward(frames) + (0 if self.potential is None else 0.5 * self.potential)
            return self.potential.tanh()

    neuron, x, found = Neuron(3, 4), torch.randn(6, 2, 3), []
    layer = tt.Framewise(neuron)
    for run in layer, layer, lambda x: torch.stack([neuron(x_t) for x_t in x]):
        neuron.potential = first
        y = torch.cat([run(x[:3]), run(x[3:])])
        found.append([y, *oracle.gradients(y.sum(), [neuron.weight])])
    oracle.close(found[:2], [found[2]] * 2)


class Echoing(nn.GRUCell):
    def forward(self, x_t, h):
        h = super().forward(x_t, h) + (0 if h is None else self.echo)
        self.echo = 0.5 * h
        return h, h


@pytest.mark.parametrize("aside", ["fresh", "branch", "generate", "restored", "resumed"])
@pytest.mark.parametrize("window", [None, tt.Overlap(8)], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_state_in_an_attribute_is_set_aside_and_saved_with_the_rest(compiled, window, aside):
    cell, x = Echoing(3, 3), torch.randn(8, 2, 3)
    spare = copy.deepcopy(cell)
    expected = tt.unroll(tt.Cell(cell), x)[0][4:]
    rnn = tt.Stateful(tt.Cell(cell, compile=compiled), window=window)
    rnn(x[:4])
    if aside == "generate":
        rnn.generate(x[0], 3)
    elif aside in ("fresh", "branch"):
        with getattr(tt, aside)(rnn), torch.no_grad():
            rnn(x)
    else:
        saved, _ = tt.snapshot(rnn), rnn(x)
        rnn = rnn if aside == "restored" else tt.Stateful(tt.Cell(spare, compile=compiled), window=window)
        tt.restore(rnn, saved)
    oracle.close(rnn(x[4:]), expected)


def test_streams_cannot_share_a_state_in_an_attribute():
    rnn = tt.Stateful(tt.Cell(Echoing(3, 3)))
    with torch.no_grad(), pytest.raises(ValueError, match="all streams would share"):
        rnn.step(torch.randn(2, 3), rows=[0, 5])
    assert rnn.state is None


def test_a_row_with_a_state_in_an_attribute_cannot_go_on_after_padding():
    layer, x, starts = tt.Cell(Echoing(3, 3)), torch.randn(6, 2, 3), [[0, 1], [0, 0]]
    expected = torch.cat([tt.unroll(layer, x[:, :1])[0][4:], tt.unroll(layer, x[4:, 1:])[0]], 1)
    rnn = tt.Stateful(layer)
    rnn(x[:2], lengths=[2, 1])
    rnn(x[2:4], lengths=[2, 0])
    with pytest.raises(ValueError, match="cannot go on after padding"):
        rnn(x[4:])
    oracle.close(rnn(x[4:], starts=starts), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_cell_that_only_stores_its_state_may_be_served_and_padded(compiled):
    class Storing(nn.GRUCell):
        def forward(self, x_t, h):
            self.last = super().forward(x_t, h)
            return self.last, self.last

    rnn, x = tt.Stateful(tt.Cell(Storing(3, 3), compile=compiled)), torch.randn(4, 2, 3)
    with torch.no_grad():
        rnn(x[:3], lengths=[2, 1])
        rnn(x[1:2, 1:], rows=[1])
        oracle.close(rnn(x[2:]), tt.unroll(rnn.layers, x)[0][2:])
    oracle.close(tt.select_state(rnn.layers, rnn.state, [1, 0]), rnn.state.flip(0))


@pytest.mark.parametrize("way", ["stateful", "unroll", "wrapped anew", "context"])
def test_rows_cannot_be_selected_from_a_state_that_is_partly_in_an_attribute(way):
    cell, x = Echoing(3, 3), torch.randn(4, 2, 3)
    layer = tt.Cell(lambda x_t, h, context: cell(x_t + context, h), context=True) if way == "context" else tt.Cell(cell)
    if way == "stateful":
        (rnn := tt.Stateful(layer))(x)
        state = rnn.eval().state
    else:
        state = tt.unroll(layer, x, context=x[0] if way == "context" else None)[1]
    before = cell.echo
    with pytest.raises(ValueError, match="would not follow"):
        tt.select_state(tt.Cell(cell) if way == "wrapped anew" else layer, state, [1, 0])
    assert cell.echo is before


class Normalised(nn.Module):
    """A scan whose weight takes one step of a power iteration in each call, or at each step."""

    def __init__(self, how):
        super().__init__()
        self.how, self.mix = how, nn.Linear(3, 3).double()
        self.u = nn.Parameter(torch.randn(3).double(), requires_grad=False)
        if how != "through .data":
            nn.utils.parametrizations.spectral_norm(self.mix)
            for _ in range(200):
                _ = self.mix.weight  # the iteration comes to rest

    def forward(self, x, h):
        if self.how == "through .data":
            self.u.data = nn.functional.normalize(self.mix.weight.data @ self.u.data, dim=0)
        weight, outputs = None if self.how == "each step" else self.mix.weight * self.u, []
        for x_t in nn.functional.dropout(x, 0.5 * (self.how == "with dropout")):
            outputs.append(h := (x_t + h @ (self.mix.weight if weight is None else weight)).tanh())
        return torch.stack(outputs), h


@pytest.mark.parametrize("way", ["lengths", "memory", tt.Overlap(9), tt.Sliding(40)], ids=str)
@pytest.mark.parametrize("how", ["each call", "with dropout", "through .data", "each step", "cached"])
def test_spectral_norm_in_a_multistep_iterates_as_often_as_in_one_call_or_is_refused(how, way):
    module, x = Normalised(how), torch.randn(30, 2, 3).double()
    if how in ("each step", "cached"):
        module.mix.parametrizations.weight.original.data.normal_()
    plain, window = copy.deepcopy(module), way if isinstance(way, tt.Window) else None
    rnn = tt.Stateful(tt.Multistep(module, init=torch.zeros_like), window=window)
    rnn.memory, lengths = 60_000 if way == "memory" else None, [30, 4] if way == "lengths" else None
    if how not in ("each step", "cached"):
        with pytest.raises(ValueError, match="as spectral norm does"):
            rnn(x, lengths=lengths)
    else:
        with nn.utils.parametrize.cached() if how == "cached" else contextlib.nullcontext():
            ours = rnn(x, lengths=lengths)[:, 0], module
        with nn.utils.parametrize.cached() if how == "cached" else contextlib.nullcontext():
            theirs = plain(x, torch.zeros_like(x[0]))[0][:, 0], plain
        weights = [own.mix.parametrizations.weight.original for own in (module, plain)]
        oracle.close(*([y, oracle.gradients(y.sum(), [w])] for (y, _), w in zip((ours, theirs), weights, strict=True)))
    oracle.close(module.state_dict(), plain.state_dict())
