"""An exception or Ctrl-C inside a user's cell or loss leaves the stream, and torch, as they were."""

import signal

import oracle
import pytest
import torch
import zoo
from ecosystem.modes import SEGMENTS, Model, check, every_mode, every_mode_with, inputs, learning, some_starts, stateful
from torch import nn

import throughtime as tt


def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, before)


FAULTS = {KeyboardInterrupt: ctrl_c, ZeroDivisionError: lambda: 1 / 0}


class Fuse:
    """A forward hook that counts calls, and from a chosen one on fails."""

    def __init__(self, module):
        self.calls, self.at, self.kind = 0, None, None
        module.register_forward_hook(self)

    def __call__(self, *_):
        self.calls += 1
        if self.at is not None and self.calls >= self.at:
            FAULTS[self.kind]()

    def blow(self, run, at, kind):
        self.calls, self.at, self.kind = 0, at, kind
        before = torch_settings()
        with pytest.raises(kind):
            run()
        self.at = None
        assert torch_settings() == before


def torch_settings():
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    modes = torch._C._len_torch_function_stack(), torch._C._is_torch_function_enabled()
    return torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), hooks, modes


def prepared(window, bounded):
    layers, x, starts = nn.ModuleList([zoo.make("lstm"), tt.Cell(zoo.Gated(4).double())]), inputs(), some_starts()
    return stateful(layers, window, bounded, x, starts), Fuse(layers[1].module), x, starts


@every_mode_with("is_open", False, True)
def test_a_fault_in_a_cell(is_open, window, bounded):
    (rnn, fuse, x, starts), (first, second) = prepared(window, bounded), SEGMENTS
    y = rnn(x[first], starts=starts[first])
    if not is_open:
        y.sum().backward()
    before = tt.snapshot(rnn)
    for at, kind in zip((1, 4, 7), (ZeroDivisionError, KeyboardInterrupt, ZeroDivisionError), strict=True):
        fuse.blow(lambda: rnn(x[second], starts=starts[second]), at, kind)
        assert tt.snapshot(rnn)["checksum"] == before["checksum"]

    def both(x, starts):
        return torch.cat([y, rnn(x[second], starts=starts[second])])

    check(rnn, x, starts, call=both if is_open else rnn, segments=[slice(0, 14) if is_open else second])


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("window", [None, tt.Overlap(3), tt.Sliding(3)], ids=str)
def test_a_fault_while_steps_are_recomputed(window, kind):
    rnn, fuse, x, starts = prepared(window, True)
    # Recomputed steps see Python state as the forward pass left it, so this hook is armed beforehand.
    in_backward = lambda: torch._C._current_graph_task_id() != -1  # noqa: E731
    hook = rnn.layers[1].module.register_forward_hook(lambda *_: FAULTS[kind]() if in_backward() else None)
    loss = rnn(x[:7], starts=starts[:7]).sum()
    torch.manual_seed(5)
    random = torch.get_rng_state()
    fuse.blow(loss.backward, None, kind)
    hook.remove()
    assert torch.equal(torch.get_rng_state(), random)
    check(rnn, x, starts, segments=SEGMENTS[1:])


@every_mode
def test_a_fault_in_a_loss_can_be_tried_again(window, bounded):
    x, target = inputs(), inputs(frame=(2,))
    model = Model(stateful(zoo.make("lstm"), window, bounded, x))
    fuse = Fuse(model.head)
    for at, kind in zip(SEGMENTS, FAULTS, strict=True):
        y = model.rnn(x[at]).tanh()

        def loss(y=y, at=at):
            return tt.framewise_loss(model.errors, y, target[at], reduction="sum", chunk_size=4)

        fuse.blow(loss, 3, kind)
        assert all(weight.grad is None for weight in model.parameters())
        oracle.close(oracle.gradients(loss(), learning(model)), model.expected(x, target, at))
