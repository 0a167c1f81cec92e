"""The kernels in float32 against a naive autograd loop in float64."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from throughtime._layers import fused, plain
from throughtime._layers.engine import Shape


@dataclass
class Case:
    shape: Shape
    weights: list
    x: torch.Tensor
    state: tuple
    starts: torch.Tensor | None
    real: torch.Tensor | None
    initial: tuple | None
    noise: torch.Tensor | None

    def run(self, all_states=False):
        steps, batch, _ = self.x.shape
        tape = fused.new_tape(self.shape, batch, steps).fill_(torch.nan)
        return *fused.forward(*vars(self).values(), tape, all_states), tape


def make(kind, layers, inputs, hidden, batch, steps, bias=True, extras=False, seed=0):
    torch.manual_seed(seed)
    module = getattr(torch.nn, kind)(inputs, hidden, layers, bias=bias)
    weights = [weight.detach() for weight in module.parameters()]
    for b_ih in weights[2::4] if bias else ():
        b_ih[hidden : 2 * hidden] += 2  # remember, so that a wrong window shows
    parts = 2 if kind == "LSTM" else 1
    x = torch.randn(steps, batch, inputs)
    state = tuple(torch.randn(layers, batch, hidden) for _ in range(parts))
    starts = real = initial = noise = None
    if extras:
        real = torch.rand(steps, batch) < 0.8
        starts = (torch.rand(steps, batch) < 0.15) & real
        x[~real] = torch.nan
        initial = tuple(torch.randn(layers, 1, hidden) for _ in range(parts)) if seed % 3 else None
        noise = (torch.rand(steps, layers - 1, batch, hidden) < 0.7) / 0.7
    return Case(Shape(kind, layers, inputs, hidden, bias), weights, x, state, starts, real, initial, noise)


def naive_step(case, weights, x, state, initial, t):
    count = len(weights) // case.shape.layers
    real = torch.ones(x.shape[1], 1, dtype=torch.bool) if case.real is None else case.real[t, :, None]
    if case.starts is not None:
        state = [torch.where(case.starts[t, :, None], new, old) for new, old in zip(initial, state, strict=True)]
    value, layers = torch.where(real, x[t], 0), []
    for layer in range(case.shape.layers):
        if layer and case.noise is not None:
            value = value * case.noise[t, layer - 1]
        own = weights[layer * count : (layer + 1) * count]
        if case.shape.kind == "LSTM":
            layers.append(torch.lstm_cell(value, (state[0][layer], state[1][layer]), *own))
        else:
            layers.append((torch.gru_cell(value, state[0][layer], *own),))
        value = layers[-1][0]
    new = [torch.stack(part) for part in zip(*layers, strict=True)]
    return torch.where(real, value, 0), [torch.where(real, a, b) for a, b in zip(new, state, strict=True)]


def naive(case, dy, dstate, window):
    """Outputs, every step's state, and the gradients of x, state, initial state and weights."""

    def leaves(tensors):
        return [tensor.double().requires_grad_() for tensor in tensors]

    (x,), state, weights = leaves([case.x]), leaves(case.state), leaves(case.weights)
    initial = leaves(case.initial or [torch.zeros_like(part[:, :1]) for part in case.state])
    steps, ys, states = len(x), [], [state]
    for t in range(steps):
        y, new = naive_step(case, weights, x, states[-1], initial, t)
        ys.append(y)
        states.append(new)
    loss = 0
    for t in range(steps):
        y, new = ys[t], states[t + 1]
        if window is not None and t >= window:
            new = [part.detach() for part in states[t + 1 - window]]
            for s in range(t + 1 - window, t + 1):
                y, new = naive_step(case, weights, x, new, initial, s)
        if dy is not None and t >= steps - len(dy):
            loss = loss + (y * dy[t - steps].nan_to_num()).sum()
        for part, cotangent in zip(new, dstate or (), strict=False):
            if cotangent is not None and (cotangent.dim() == 4 or t == steps - 1):
                loss = loss + (part * (cotangent[t] if cotangent.dim() == 4 else cotangent)).sum()
    gradients = torch.autograd.grad(loss, [x, *state, *initial, *weights], materialize_grads=True)
    return torch.stack(ys), [torch.stack(part) for part in zip(*states[1:], strict=True)], gradients


def flat(pulled):
    return [pulled.dx, *pulled.dstate, *pulled.dinitial, *pulled.dweights]


def assert_near(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        scale = max(theirs.abs().max().item(), 0.1)
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=1e-5 * scale)


def check(case, outputs=None, window=None, all_states=False, skip=None):
    steps, batch, _ = case.x.shape
    y, state, tape = case.run(all_states)
    assert tape.isfinite().all()
    dy = torch.randn_like(y)
    if case.real is not None:
        dy[~case.real] = torch.nan
    dy = None if outputs == 0 else dy[-(outputs or steps) :]
    dstate = [None if part == skip else torch.randn_like(each) for part, each in enumerate(state)]
    before = tape.clone()
    pulled = fused.backward(case.shape, case.weights, tape, batch, dy, dstate, window)
    assert torch.equal(tape, before)
    true_y, states, gradients = naive(case, dy, dstate, window)
    assert_near([y, *state], [true_y, *(part if all_states else part[-1] for part in states)])
    assert_near(flat(pulled), gradients)
    if case.real is not None:
        assert not y[~case.real].any() and not pulled.dx[~case.real].any()


@pytest.fixture
def threads(monkeypatch):
    """Sets the number of threads, and makes any work worth them."""
    before = torch.get_num_threads()
    monkeypatch.setattr(fused, "_TASK", 1)
    yield torch.set_num_threads
    torch.set_num_threads(before)


kinds = pytest.mark.parametrize("kind", ["LSTM", "GRU"])


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_stack_masks_and_window(data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    kind, steps, all_states = ["LSTM", "GRU"][draw(0, 1)], draw(1, 10), draw(0, 4) == 4
    case = make(
        kind, draw(1, 3), draw(1, 20), draw(1, 36), draw(1, 9), steps, draw(0, 3) < 3, draw(0, 2) > 0, draw(0, 99)
    )
    outputs = draw(0, steps)
    check(
        case, outputs, None if all_states else draw(0, steps + 1) or None, all_states, draw(0, 3) if outputs else None
    )


@kinds
@pytest.mark.parametrize(
    ("layers", "inputs", "hidden", "batch", "steps", "window"),
    [
        (1, 1, 1, 1, 1, None),
        (2, 70, 67, 1, 3, None),  # too few rows to pack the weights
        (4, 1, 25, 32, 9, None),
        (2, 150, 131, 15, 6, None),  # several panels, and every height of tile
        (2, 8, 48, 71, 5, 2),  # several blocks of rows
        (1, 3, 16, 1, 150, None),  # the pending rows are settled more than once
        (2, 3, 9, 5, 30, 4),  # the lags drift to the end of their room
        (1, 2, 5, 2, 40, 1),
    ],
)
def test_sizes_at_the_edges_of_blocks(kind, layers, inputs, hidden, batch, steps, window):
    check(make(kind, layers, inputs, hidden, batch, steps, extras=batch > 1, seed=1), window=window)


def test_more_lags_than_a_block_has_rows():
    check(make("LSTM", 1, 2, 5, 2, 70), outputs=36, window=34)


@kinds
def test_a_window_one_step_longer_differs(kind):
    case = make(kind, 2, 3, 8, 2, 12)
    y, _, tape = case.run()
    short, long = (fused.backward(case.shape, case.weights, tape, 2, y, None, window) for window in (5, 6))
    assert (short.dweights[1] - long.dweights[1]).abs().max() > 1e-3


@kinds
@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("window", [None, 3])
def test_threads_share_out_the_rows(kind, openmp, window, threads, monkeypatch):
    case = make(kind, 2, 5, 19, 11, 8, extras=True, seed=1)
    threads(1)
    y, state, tape = case.run()
    threads(3)
    monkeypatch.setattr(fused, "_forked", not openmp)
    check(case, window=window)
    again, new_state, new_tape = case.run()
    assert all(map(torch.equal, [y, *state, tape], [again, *new_state, new_tape]))
    runs = [flat(fused.backward(case.shape, case.weights, tape, 11, y, state, window)) for _ in range(4)]
    assert all(all(map(torch.equal, runs[0], run)) for run in runs[1:])


@kinds
@pytest.mark.parametrize("window", [None, 4])
def test_stored_activations_meet_new_weights_as_in_the_plain_engine(kind, window):
    case = make(kind, 3, 4, 10, 3, 9, extras=True, seed=2)
    y, state, tape = case.run()
    theirs = torch.empty(plain.new_tape(case.shape, 3, 9).shape)
    plain.forward(*vars(case).values(), theirs)
    weights = [weight + 0.1 * torch.randn_like(weight) for weight in case.weights]
    expected = flat(plain.backward(case.shape, weights, theirs, 3, y, state, window))
    ours = flat(fused.backward(case.shape, weights, tape, 3, y, state, window))
    assert_near(ours, expected)

    portable = fused.to_portable(case.shape, tape, 3)
    back = fused.from_portable(case.shape, portable)
    assert all(map(torch.equal, ours, flat(fused.backward(case.shape, weights, back, 3, y, state, window))))
    lent = plain.from_portable(case.shape, portable)
    assert_near(flat(plain.backward(case.shape, weights, lent, 3, y, state, window)), expected)
    borrowed = fused.from_portable(case.shape, plain.to_portable(case.shape, theirs, 3))
    assert_near(flat(fused.backward(case.shape, weights, borrowed, 3, y, state, window)), expected)


@kinds
def test_a_tape_can_be_written_in_pieces(kind):
    case = make(kind, 2, 3, 7, 2, 10)
    y, _, whole = case.run()
    tape, state = fused.new_tape(case.shape, 2, 12).fill_(7), case.state
    for start, stop in (0, 1), (1, 6), (6, 10):
        piece = tape[1 + start : 1 + stop]
        _, state = fused.forward(case.shape, case.weights, case.x[start:stop], state, None, None, None, None, piece)
    assert_near([tape[1:11]], [whole])
    assert (tape[0] == 7).all() and (tape[11] == 7).all()
    assert torch.equal(y, fused.forward(*vars(case).values(), None)[0])


@kinds
def test_gradients_that_are_not_needed_are_left_out(kind):
    case = make(kind, 2, 3, 7, 2, 6)
    y, state, tape = case.run()
    args = case.shape, case.weights, tape, 2, y, state
    full, no_dx, no_dweights = (
        fused.backward(*args),
        fused.backward(*args, None, False),
        fused.backward(*args, None, True, False),
    )
    assert no_dx.dx is None and all(map(torch.equal, no_dx.dweights, full.dweights))
    assert no_dweights.dweights is None and torch.equal(no_dweights.dx, full.dx)
