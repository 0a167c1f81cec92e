"""The kernels together with the products that they leave to torch, against the naive loop in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import throughtime as tt
from throughtime._engines import cpu, large_weights, spare

from .cases import assert_near, check, flat, make

kinds = pytest.mark.parametrize("kind", ["LSTM", "GRU"])


def count_as_large(patch, entries):
    for name, value in {"LARGE": entries, "FORWARD_WORK": 0, "BACKWARD_WORK": 0}.items():
        patch.setattr(large_weights, name, value)
    patch.setattr(large_weights, "affordable", lambda *_: True)


@settings(max_examples=40)
@given(st.data())
def test_any_stack_masks_and_window(data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    kind, inputs, hidden, steps = ["LSTM", "GRU"][draw(0, 1)], draw(1, 20), draw(1, 20), draw(1, 8)
    case = make(kind, draw(1, 3), inputs, hidden, draw(1, 5), steps, draw(0, 3) < 3, draw(0, 2) > 0, draw(0, 99))
    with pytest.MonkeyPatch.context() as patch:  # the weights of the inputs, or of the state, or all
        count_as_large(patch, len(case.weights[0]) * [inputs, hidden][draw(0, 1)])
        check(case, draw(0, steps), draw(0, steps + 1) or None)


@kinds
@pytest.mark.parametrize(
    ("layers", "inputs", "hidden", "batch", "steps", "window"),
    [(2, 1101, 33, 1, 9, None), (1, 1101, 33, 23, 4, 3), (2, 5, 187, 1, 7, None), (2, 203, 187, 37, 3, None)],
)
def test_real_sizes(kind, layers, inputs, hidden, batch, steps, window, threads):
    threads(2)
    check(make(kind, layers, inputs, hidden, batch, steps, extras=True, seed=1), window=window)


@pytest.mark.parametrize(("inputs", "steps", "layers"), [(8, 180, 2), (8, 400, 0), (600, 400, 1)])
def test_a_long_call_needs_less_extra_memory_than_its_tape(inputs, steps, layers, monkeypatch):
    made, new_dgates = [], large_weights.new_dgates
    monkeypatch.setattr(large_weights, "new_dgates", lambda *args: made.append(new_dgates(*args)) or made[-1])
    case = make("GRU", 2, inputs, 190, 1, steps)
    y, _, tape = case.run()
    cpu.backward(case.shape, case.weights, tape, 1, y, None)
    assert sum(len(each) for each in made) == layers
    assert steps <= 190 or sum(each.numel() for each in made) < tape.numel()


@kinds
def test_nan_in_a_padded_state_or_before_the_window_reaches_no_gradient(kind, monkeypatch):
    count_as_large(monkeypatch, 1)
    case = make(kind, 2, 3, 11, 2, 6)
    case.real = torch.tensor([[True, False]] * 6)
    for part in case.state:
        part[:, 1] = torch.nan
    y, _, tape = case.run()
    tape[:2, :, 2:] = torch.nan
    assert all(each.isfinite().all() for each in flat(cpu.backward(case.shape, case.weights, tape, 2, y[-2:], None, 3)))


@kinds
@pytest.mark.filterwarnings("ignore:.*requires grad")  # the inputs of earlier calls get no gradient
@pytest.mark.parametrize(
    "options", [{}, {"memory": "1MiB"}, {"window": tt.Sliding(3)}, {"window": tt.Overlap(3)}], ids=str
)
def test_a_stream_whose_weights_change_agrees_with_torch(kind, options, monkeypatch):
    count_as_large(monkeypatch, 1)
    monkeypatch.setattr(cpu, "_HUGE", 1)  # so the gradients lie in memory that is kept and used again
    monkeypatch.setattr(spare, "LARGE", 1)

    def train(backend):
        torch.manual_seed(0)
        module, found = getattr(nn, kind)(37, 13, 2, batch_first=True), []
        rnn = tt.Stateful(module, backend=backend, batch_first=True, **options)
        for _ in range(3):
            x, starts = torch.randn(3, 60, 37), torch.rand(3, 60) < 0.1
            x[2, 50:] = torch.nan
            with torch.autocast("cpu", enabled=backend == "fused"):  # which the kernels ignore
                y = rnn(x.requires_grad_(), starts=starts, lengths=[60, 60, 50])
            found += [y, *torch.autograd.grad(y.square().mean(), [x, *module.parameters()])]
            for weight in module.parameters():
                weight.data.add_(torch.randn_like(weight), alpha=0.05)
        return found

    assert_near(train("fused"), train("torch"))
