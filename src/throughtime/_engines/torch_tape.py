"""The `Engine` in torch operations: it runs windows over built-in layers in any dtype, on any device.

On an accelerator each operation is a launch, so the time loops hold only what depends on the step before.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd.devices import upload
from .._interface.masks import steps_with
from .engine import Engine, Shape, State
from .tape_columns import Weights, by_layer, stacked, views
from .tape_columns import width as width
from .torch_tape_backward import backward


def _step(shape: Shape, w: Weights, from_x: Tensor, state: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Return the next state of one layer, and turn `from_x` into the gates in place.

    One block of the tape's gates cannot be left in `from_x`, and is returned too: an LSTM's ``g``, or a GRU's
    ``W_hn h + b_hn``.
    """
    size = shape.hidden
    if shape.kind == "GRU":
        from_h = F.linear(state[0], w.hh, w.bias_hh)
        r, z = from_x[:, : 2 * size].add_(from_h[:, : 2 * size]).sigmoid_().chunk(2, 1)
        n = from_x[:, 2 * size :].addcmul_(r, from_h[:, 2 * size :]).tanh_()
        return [torch.lerp(n, state[0], z)], from_h[:, 2 * size :]
    total = from_x.addmm_(state[0], w.hh.T)
    if shape.kind != "LSTM":
        return [total.tanh_() if shape.kind == "RNN_TANH" else total.relu_()], total
    i, f, g, o = total.chunk(4, 1)
    g = g.tanh()
    total.sigmoid_()
    c = (f * state[1]).addcmul_(i, g)
    h = c.tanh().mul_(o)
    return [h if w.hr is None else F.linear(h, w.hr), c], g


def forward(
    shape: Shape,
    weights: Sequence[Tensor],
    x: Tensor,
    state: State,
    starts: Tensor | None,
    real: Tensor | None,
    initial: State | None,
    noise: Tensor | None,
    tape: Tensor | None,
    all_states: bool = False,
) -> tuple[Tensor, State]:
    assert tape is not None and not all_states
    new, live = (None if mask is None else upload(mask, x.device)[..., None] for mask in (starts, real))
    start_flags, real_flags, columns = views(shape, tape)
    start_flags[:], real_flags[:] = 0 if new is None else new, 1 if live is None else live
    starting, padded, size, last = steps_with(starts, True), steps_with(real, False), shape.hidden, []
    for layer, (w, kept) in enumerate(zip(by_layer(shape, weights), columns, strict=True)):
        if layer and noise is not None:
            x = x * kept.noise.copy_(noise[:, layer - 1])
        elif layer:
            kept.noise.fill_(1)
        bias = w.bias_ih if w.bias_ih is None or w.bias_hh is None or shape.kind == "GRU" else w.bias_ih + w.bias_hh
        gates = F.linear(kept.x.copy_(x).flatten(0, 1), w.ih, bias).unflatten(0, x.shape[:2])
        start: list[Any] = [0] * len(state) if initial is None else [part[layer] for part in initial]
        carried, entering, outputs, blocks = [part[layer] for part in state], [], [], []
        for t, from_x in enumerate(gates.unbind()):
            if new is not None and t in starting:
                carried = [torch.where(new[t], *pair) for pair in zip(start, carried, strict=True)]
            after, block = _step(shape, w, from_x, carried)
            entering.append(carried)
            outputs.append(after[0])
            blocks.append(block)
            if live is not None and t in padded:
                after = [torch.where(live[t], *pair) for pair in zip(after, carried, strict=True)]
            carried = after
        for column, parts in zip((kept.h, kept.c), zip(*entering, strict=True), strict=False):
            column.copy_(stacked(parts))
        kept.gates[..., : gates.shape[-1]] = gates
        if shape.kind in ("LSTM", "GRU"):
            kept.gates.narrow(-1, size * (2 if shape.kind == "LSTM" else 3), size).copy_(stacked(blocks))
        x = torch.stack(outputs)
        last.append(carried)
    if live is not None:  # rows never mix, so whatever the padding held has stayed in it
        tape[..., 2:].masked_fill_(padding := ~live, 0)
        x.masked_fill_(padding, 0)
    return x, tuple(torch.stack(parts) for parts in zip(*last, strict=True))


ENGINE = Engine(forward, backward, uses_torch=True, needs_tape=True, gives_all_states=False, prepares_steps=False)
