"""Hooks and custom Functions in a cell act as they do in a plain loop over each sequence alone."""

import copy

import oracle
import pytest
import torch
from torch import nn

import throughtime as tt

pytestmark = pytest.mark.filterwarnings("ignore:A Cell with compile=True")
STEPS, BATCH = 14, 3


class Penalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 0.5 * ctx.saved_tensors[0]


class Cell(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.mix = habit, nn.Linear(4, 4).double()

    def forward(self, x_t, h):
        if h is not None and h.requires_grad and self.habit in ("clips", "halves"):
            h.register_hook((lambda g: g.clamp(-0.3, 0.3)) if self.habit == "clips" else lambda g: 0.5 * g)
        h = self.mix(x_t).tanh() if h is None else 0.9 * h + self.mix(x_t + h).tanh()
        if self.habit == "shifts" and h.requires_grad:
            h.register_hook(lambda g: g + 0.25)
        h = Penalty.apply(h) if self.habit == "penalty" else h
        return h.sin(), h


def loop(cell, x, h=None):
    outputs = []
    for x_t in x:
        y_t, h = cell(x_t, h)
        outputs.append(y_t)
    return torch.stack(outputs), h


def data():
    return torch.randn(2, STEPS, BATCH, 4, dtype=torch.float64)


def each_sequence(cell, x, dy, starts, real, init):
    total = 0
    for row in range(BATCH):
        steps = real[:, row].nonzero()[:, 0]
        for own in steps.tensor_split(starts[steps, row].nonzero()[:, 0]):
            if len(own):
                inputs = x[own, row, None]
                total = total + (loop(cell, inputs, init and init(inputs[0]))[0] * dy[own, row, None]).sum()
    return oracle.gradients(total, list(cell.parameters()))


WRAPPED = {
    "cell": lambda cell, init: tt.Cell(cell, init=init),
    "compiled": lambda cell, init: tt.Cell(cell, init=init, compile=True),
    "multistep": lambda cell, init: tt.Multistep(lambda x, h: loop(cell, x, h), init=init),
    "in a list": lambda cell, init: [nn.Identity(), tt.Cell(cell, init=init), nn.Identity()],
}


@pytest.mark.parametrize("init", [None, torch.ones_like])
@pytest.mark.parametrize("way", ["whole", "overlap", "short overlap", "memory"])
@pytest.mark.parametrize("kind", WRAPPED)
@pytest.mark.parametrize("habit", ["penalty", "shifts", "clips"])
def test_padding_and_starts_in_several_calls(habit, kind, way, init):
    cell, (x, dy), starts = Cell(habit), data(), torch.zeros(STEPS, BATCH, dtype=torch.bool)
    starts[1, 0] = starts[4, 0] = starts[9, 1] = True
    lengths = torch.tensor([[7, 4, 0], [7, 5, 3]])
    real = torch.cat([torch.arange(7)[:, None] < each for each in lengths])

    def run(memory=None):
        window = {"overlap": tt.Overlap(20), "short overlap": tt.Overlap(2)}.get(way)
        rnn = tt.Stateful(WRAPPED[kind](cell, init), window=window, memory=memory)
        return torch.cat([rnn(*call) for call in zip(x.split(7), starts.split(7), lengths, strict=True)])

    y = run(2 * oracle.least_memory(run) if way == "memory" else None)
    found = oracle.gradients((y * dy).sum(), list(cell.parameters()))
    oracle.close(found, each_sequence(cell, x, dy, starts, real, init))


def test_a_penalty_in_a_program_and_in_the_steps_around_it():
    cell, (x, dy), starts = Cell("penalty").float(), data().float(), torch.zeros(STEPS, BATCH, dtype=torch.bool)
    starts[1, 0], lengths = True, torch.tensor([STEPS, 1, 0])
    y = tt.unroll(tt.Cell(cell, init=torch.ones_like, compile=True), x, starts=starts, lengths=lengths)[0]
    expected = each_sequence(cell, x, dy, starts, torch.arange(STEPS)[:, None] < lengths, torch.ones_like)
    oracle.close(oracle.gradients((y * dy).sum(), list(cell.parameters())), expected)


def test_a_cell_that_closes_over_rows_may_clip_but_not_add_a_gradient():
    (x, _), lengths, bias = data(), [STEPS, 2, 5], torch.randn(BATCH, 4, dtype=torch.float64)

    def run(cell):
        def step(x_t, h):
            return cell(x_t + bias[torch.arange(len(x_t))], h)

        return tt.unroll(tt.Cell(step), x, lengths=lengths)[0]

    with pytest.raises(ValueError, match="adds a gradient of its own"):
        run(Cell("penalty"))
    cell, real = Cell("clips"), torch.arange(STEPS)[:, None] < torch.tensor(lengths)
    expected = each_sequence(cell, x + bias, torch.ones_like(x), torch.zeros_like(real), real, None)
    oracle.close(oracle.gradients(run(cell).sum(), list(cell.parameters())), expected)


def test_a_penalty_gets_the_context_of_its_rows():
    cell, (x, dy), context = Cell("penalty"), data(), torch.randn(BATCH, 4, dtype=torch.float64)
    real = torch.arange(STEPS)[:, None] < torch.tensor([2, STEPS, 5])
    layer = tt.Cell(lambda x_t, h, context: cell(x_t + context, h), context=True)
    y = tt.unroll(layer, x, lengths=real.sum(0), context=context)[0]
    expected = each_sequence(cell, x + context, dy, torch.zeros_like(real), real, None)
    oracle.close(oracle.gradients((y * dy).sum(), list(cell.parameters())), expected)


@pytest.mark.parametrize("window", [None, tt.Overlap(STEPS), tt.Overlap(2), tt.Sliding(STEPS), tt.RealTime()], ids=str)
@pytest.mark.parametrize("steps", [1, 3, STEPS])
@pytest.mark.parametrize("kind", WRAPPED)
@pytest.mark.parametrize("habit", ["clips", "halves"])
def test_a_hook_on_the_incoming_state_sees_the_output_before(habit, kind, steps, window):
    cell, (x, dy) = Cell(habit), data()
    rnn, weights = tt.Stateful(WRAPPED[kind](cell, None), window=window), list(cell.parameters())
    if isinstance(window, tt.RealTime) and habit == "clips":
        with pytest.raises(ValueError, match="linear"):
            [rnn(piece) for piece in x.split(steps)]
        return
    y = torch.cat([rnn(piece) for piece in x.split(steps)])
    if isinstance(window, tt.Sliding):  # each output has a loop of its own
        plain = torch.stack([loop(cell, x[: t + 1])[0][-1] for t in range(STEPS)])
    else:
        plain = loop(cell, x)[0]
    oracle.close(*(oracle.gradients((each * dy).sum(), weights) for each in (y, plain)))


@pytest.mark.parametrize("window", [tt.Overlap(4), tt.Sliding(5)], ids=str)
def test_such_a_hook_acts_in_the_history_and_in_a_copy_of_it(window):
    cell, (x, dy) = Cell("clips"), data()
    rnn = tt.Stateful(tt.Cell(cell), window=window)
    rnn(x[:-1]).sum().backward()
    y = loop(cell, x[-5:], loop(cell, x[:-5])[1].detach())[0]
    expected = oracle.gradients((y[-1] * dy[-1]).sum(), list(cell.parameters()))
    for each in copy.deepcopy(rnn), rnn:
        oracle.close(oracle.gradients((each.step(x[-1]) * dy[-1]).sum(), list(each.parameters())), expected)


@pytest.mark.parametrize("memory", [None, "least"])
def test_such_a_hook_acts_in_the_derivative_that_real_time_carries(memory):
    cell, (x, dy) = Cell("halves"), data()

    def run(memory):
        rnn = tt.Stateful(tt.Cell(cell), window=tt.RealTime(), memory=memory)
        rnn(x[:7]).sum().backward()
        return rnn(x[7:])

    found = run(memory and 2 * oracle.least_memory(run)), loop(cell, x)[0][7:]
    oracle.close(*(oracle.gradients((y * dy[7:]).sum(), list(cell.parameters())) for y in found))


@pytest.mark.parametrize("ends", ["starts", "lengths", "reset", "learner"])
@pytest.mark.parametrize("kind", WRAPPED)
def test_sliding_refuses_a_penalty_where_a_sequence_ends_inside_its_window(kind, ends):
    (x, _), starts, layers = data(), torch.zeros(STEPS, BATCH, dtype=torch.bool), WRAPPED[kind](Cell("penalty"), None)
    starts[0] = True
    rnn = tt.Stateful(layers, window=tt.Sliding(3))
    rnn(x, starts=starts)  # nothing comes before these starts
    rnn.reset([1] if ends == "reset" else [])
    before, starts = rnn.state, starts.roll(5, 0)
    with pytest.raises(ValueError, match="sequences that have ended"):
        if ends == "learner":
            tt.OnlineLearner(layers, nn.Linear(4, 4).double(), window=3).learn(x, x, starts=starts)
        rnn(x, starts=starts if ends == "starts" else None, lengths=[STEPS, 2, 5] if ends == "lengths" else None)
    oracle.close(rnn.state, before)


@pytest.mark.parametrize("below", ["cell", "padded", "built-in", "compiled"])
@pytest.mark.parametrize("cloned", [False, True])
def test_a_hook_on_the_input_from_another_cell_acts_as_in_the_loop_or_is_refused(cloned, below):
    def upper(x_t, h):
        x_t = x_t.clone() if cloned else x_t
        if x_t.requires_grad:
            x_t.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return 2 * x_t, None

    gru, (x, dy) = nn.GRUCell(4, 4).double(), data()
    lower = gru if below == "built-in" else tt.Cell(gru, lambda h: h, compile=below == "compiled")
    layers, lengths = [lower, tt.Cell(upper)], torch.tensor([STEPS, 2 if below == "padded" else STEPS, STEPS])
    if below != "cell" and not cloned:
        with pytest.raises(ValueError, match="hook on its input"):
            tt.unroll(layers, x, lengths=lengths)
        return
    expected = oracle.loss(layers, x, dy, slice(0, STEPS), real=torch.arange(STEPS)[:, None] < lengths)[0]
    found = (tt.unroll(layers, x, lengths=lengths)[0] * dy).sum()
    oracle.close(*(oracle.gradients(total, list(gru.parameters())) for total in (found, expected)))


@pytest.mark.parametrize("place", ["first", "above a cell", "above an identity", "in a residual"])
@pytest.mark.parametrize("cloned", [False, True])
def test_a_hook_on_the_input_of_a_framewise_acts_as_in_the_loop_or_is_refused(cloned, place):
    def doubled(frames):
        frames = frames.clone() if cloned else frames
        if frames.requires_grad:
            frames.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return 2 * frames

    gru, top, (x, dy) = nn.GRUCell(4, 4).double(), tt.Framewise(doubled), data()
    layers = {
        "first": [top, gru],
        "above a cell": [gru, top],
        "above an identity": [gru, nn.Identity(), top],
        "in a residual": [tt.Residual(top), gru],
    }[place]
    x.requires_grad_()
    if place != "first" and not cloned:
        with pytest.raises(ValueError, match="hook on its input"):
            tt.unroll(layers, x)
        return
    found = (tt.unroll(layers, x)[0] * dy).sum(), oracle.loss(layers, x, dy, slice(0, STEPS))[0]
    oracle.close(*(oracle.gradients(total, [x, *gru.parameters()]) for total in found))
