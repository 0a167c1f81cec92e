"""The kernels in float32 against a naive autograd loop in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from throughtime._engines import cpu, torch_tape

from .cases import assert_near, check, flat, make

kinds = pytest.mark.parametrize("kind", ["LSTM", "GRU"])


@settings(max_examples=120)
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
        (2, 17, 33, 9, 31, None),  # enough rows to sum the weights' gradients as their transposes
    ],
)
def test_sizes_at_the_edges_of_blocks(kind, layers, inputs, hidden, batch, steps, window):
    check(make(kind, layers, inputs, hidden, batch, steps, extras=batch > 1, seed=1), window=window)


@kinds
def test_a_tape_so_long_that_it_is_written_past_the_caches(kind):
    case = make(kind, 2, 3, 37, 101, 95, extras=True, seed=1)
    assert case.run()[2].numel() > 2**22
    check(case)


def test_a_freed_tape_is_used_again_and_a_live_one_never():
    shape = make("LSTM", 1, 1, 32, 1, 1).shape
    first = cpu.new_tape(shape, 8, 1000)
    address, part = first.data_ptr(), first[5:].detach()
    del first
    second = cpu.new_tape(shape, 8, 1000)
    assert second.data_ptr() != address
    del part
    assert cpu.new_tape(shape, 8, 900).data_ptr() == address


def test_more_lags_than_a_block_has_rows():
    check(make("LSTM", 1, 2, 5, 2, 70), outputs=36, window=34)


@kinds
def test_a_window_one_step_longer_differs(kind):
    case = make(kind, 2, 3, 8, 2, 12)
    y, _, tape = case.run()
    short, long = (cpu.backward(case.shape, case.weights, tape, 2, y, None, window) for window in (5, 6))
    assert (short.dweights[1] - long.dweights[1]).abs().max() > 1e-3


@kinds
@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("window", [None, 3])
def test_threads_share_out_the_rows(kind, openmp, window, threads, monkeypatch):
    case = make(kind, 2, 5, 19, 11, 8, extras=True, seed=1)
    threads(1)
    alone = case.run()
    threads(3)
    monkeypatch.setattr(cpu, "_forked", not openmp)
    check(case, window=window)
    y, state, tape = case.run()
    torch.testing.assert_close((y, state, tape), alone)
    again, new_state, new_tape = case.run()
    assert all(map(torch.equal, [y, *state, tape], [again, *new_state, new_tape]))
    runs = [flat(cpu.backward(case.shape, case.weights, tape, 11, y, state, window)) for _ in range(4)]
    assert all(all(map(torch.equal, runs[0], run)) for run in runs[1:])


@kinds
@pytest.mark.parametrize("window", [None, 4])
def test_stored_activations_meet_new_weights_as_in_the_plain_engine(kind, window):
    case = make(kind, 3, 4, 10, 3, 9, extras=True, seed=2)
    y, state, tape = case.run()
    theirs = torch.empty_like(tape)
    torch_tape.forward(*vars(case).values(), theirs)
    weights = [weight + 0.1 * torch.randn_like(weight) for weight in case.weights]
    expected = flat(torch_tape.backward(case.shape, weights, theirs, 3, y, state, window))
    ours = flat(cpu.backward(case.shape, weights, tape, 3, y, state, window))
    assert_near(ours, expected)
    assert_near(flat(torch_tape.backward(case.shape, weights, tape, 3, y, state, window)), expected)
    assert_near(flat(cpu.backward(case.shape, weights, theirs, 3, y, state, window)), expected)


@kinds
def test_a_tape_can_be_written_in_pieces(kind):
    case = make(kind, 2, 3, 7, 2, 10)
    y, _, whole = case.run()
    tape, state = cpu.new_tape(case.shape, 2, 12).fill_(7), case.state
    for start, stop in (0, 1), (1, 6), (6, 10):
        piece = tape[1 + start : 1 + stop]
        _, state = cpu.forward(case.shape, case.weights, case.x[start:stop], state, None, None, None, None, piece)
    assert_near([tape[1:11]], [whole])
    assert (tape[0] == 7).all() and (tape[11] == 7).all()
    assert torch.equal(y, cpu.forward(*vars(case).values(), None)[0])


@kinds
def test_gradients_that_are_not_needed_are_left_out(kind):
    case = make(kind, 2, 3, 7, 2, 6)
    y, state, tape = case.run()
    args = case.shape, case.weights, tape, 2, y, state
    full, no_dx, no_dweights = (
        cpu.backward(*args),
        cpu.backward(*args, None, False),
        cpu.backward(*args, None, True, False),
    )
    assert no_dx.dx is None and all(map(torch.equal, no_dx.dweights, full.dweights))
    assert no_dweights.dweights is None and torch.equal(no_dweights.dx, full.dx)
