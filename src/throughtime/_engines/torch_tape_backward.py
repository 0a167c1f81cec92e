"""The backward pass of `torch_tape`."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._interface.masks import Masks, steps_with
from .engine import Pulled, Shape, State
from .tape_columns import Columns, Weights, by_layer, stacked, views


class _Flags(NamedTuple):
    """A tape's flags, and the steps that may have a sequence start or padding. Only those are masked."""

    new: Tensor
    live: Tensor
    starting: Collection[int]
    padded: Collection[int]

    def crossed(self, at: int | slice, before: list[Tensor], after: list[Tensor]) -> list[Tensor]:
        """The state's gradient before the steps `at`: zero at a sequence start, and unchanged across padding."""
        if at in self.starting if isinstance(at, int) else self.starting:
            before = [part.masked_fill(self.new[at], 0) for part in before]
        if at in self.padded if isinstance(at, int) else self.padded:
            before = [torch.where(self.live[at], *pair) for pair in zip(before, after, strict=True)]
        return before

    def of_real_steps(self, tensor: Tensor) -> Tensor:
        return torch.where(self.live, tensor, 0) if self.padded else tensor


class _Slopes:
    """One layer's derivatives at each step of a tape, which do not depend on the weights."""

    def __init__(self, shape: Shape, w: Weights, kept: Columns) -> None:
        self.kind, self.w, self.kept = shape.kind, w, kept
        if self.kind == "LSTM":
            i, f, g, o = kept.gates.chunk(4, -1)
            di, df, _, do = torch.addcmul(kept.gates, kept.gates, kept.gates, value=-1).chunk(4, -1)
            squashed = torch.addcmul(f * kept.c, i, g).tanh_()
            self.carry, self.unprojected = f, o * squashed
            self.h_to_c = torch.addcmul(o, self.unprojected, squashed, value=-1)
            slopes = [g * di, kept.c * df, torch.addcmul(i, i * g, g, value=-1), squashed * do]
        elif self.kind == "GRU":
            r, z, n, from_h = kept.gates.chunk(4, -1)
            to_n = (1 - z) * (1 - n * n)
            self.carry = z
            slopes = [to_n * from_h * r * (1 - r), (kept.h - n) * z * (1 - z), to_n * r, to_n]
        else:
            slopes = [1 - kept.gates * kept.gates if self.kind == "RNN_TANH" else (kept.gates > 0).to(kept.h.dtype)]
        self.slopes = torch.cat(slopes, -1)

    def back(self, at: int | slice, dstate: list[Tensor], dy: Tensor | None) -> list[Tensor]:
        """Go back through each of the steps `at`. Return the gradients of the gates, output and entering state."""
        dh = dout = dstate[0] if dy is None else dstate[0] + dy
        if self.w.hr is not None:
            dh = dh @ self.w.hr
        if self.kind == "LSTM":
            dc = torch.addcmul(dstate[1], dh, self.h_to_c[at])
            dgates = torch.cat([dc, dc, dc, dh], -1).mul_(self.slopes[at])
            return [dgates, dout, dgates @ self.w.hh, dc * self.carry[at]]
        if self.kind == "GRU":
            dgates = (self.slopes[at].unflatten(-1, (4, dh.shape[-1])) * dh.unsqueeze(-2)).flatten(-2)
            return [dgates, dout, (dgates[..., : len(self.w.hh)] @ self.w.hh).addcmul_(dh, self.carry[at])]
        dgates = dh * self.slopes[at]
        return [dgates, dout, dgates @ self.w.hh]

    def wanted(self, starts: bool) -> list[int]:
        """Which of the results of `back` the gradients are made from."""
        return [0] + [1] * (self.w.hr is not None) + ([2, 3] if self.kind == "LSTM" else [2]) * starts

    def to_input(self, dgates: Tensor) -> Tensor:
        """The gradient of ``x @ w_ih.T``."""
        size = dgates.shape[-1] // 4
        return torch.cat([dgates[..., : 2 * size], dgates[..., 3 * size :]], -1) if self.kind == "GRU" else dgates

    def dweights(self, dgates: Tensor, dout: Tensor | None) -> list[Tensor]:
        to_x, to_h = self.to_input(dgates).flatten(0, 1), dgates[..., : len(self.w.hh)].flatten(0, 1)
        found = [to_x.T @ self.kept.x.flatten(0, 1), to_h.T @ self.kept.h.flatten(0, 1)]
        if self.w.bias_ih is not None:
            found += [to_x.sum(0), to_h.sum(0)]
        return found if dout is None else [*found, dout.flatten(0, 1).T @ self.unprojected.flatten(0, 1)]


_Sums = list[dict[int, Tensor]]  # for each layer, the wanted results of `_Slopes.back` at every step


def _by_steps(stack: list[_Slopes], flags: _Flags, dy: Tensor | None, dstate: list[Tensor]) -> tuple[_Sums, State]:
    """Plain BPTT, layer by layer, so that one product hands the gradients of all steps to the layer below."""
    steps, sums, first = len(flags.new), _Sums(), list[list[Tensor]]()
    for layer, own in reversed(list(enumerate(stack))):
        flight, above = [part[layer] for part in dstate], [] if dy is None else list(dy.unbind())
        series: dict[int, list[Tensor]] = {index: [] for index in own.wanted(bool(flags.starting))}
        for t in reversed(range(steps)):
            found = own.back(t, flight, above.pop() if above else None)
            for index, each in series.items():
                each.append(found[index])
            flight = flags.crossed(t, found[2:], flight)
        sums.insert(0, {index: stacked(each[::-1]) for index, each in series.items()})
        sums[0] |= {index: flags.of_real_steps(total) for index, total in sums[0].items() if index < 2}
        first.insert(0, flight)
        if layer:
            dy = (own.to_input(sums[0][0]) @ own.w.ih).mul_(own.kept.noise)
    return sums, tuple(map(torch.stack, zip(*first, strict=True)))


def _by_lags(
    stack: list[_Slopes], flags: _Flags, dy: Tensor | None, dstate: list[Tensor], window: int
) -> tuple[_Sums, State]:
    """A sliding window: the gradients of all outputs, each at its own step, go back one step together."""
    steps, lanes = len(flags.new), 1 if dy is None else max(1, len(dy))
    padded = [F.pad(part[:, None], (0, 0, 0, 0, lanes - 1, 0)) for part in dstate]
    flights = [[part[layer] for part in padded] for layer in range(len(stack))]
    sums: _Sums = [{} for _ in stack]
    first = tuple(map(torch.zeros_like, dstate))
    for lag in range(window):
        at, above = slice(steps - lag - len(flights[0][0]), steps - lag), None if lag else dy
        for layer, own in reversed(list(enumerate(stack))):
            found = own.back(at, flights[layer], above)
            for index in own.wanted(bool(flags.starting)):
                if not lag:
                    sums[layer][index] = found[index].new_zeros(steps, *found[index].shape[1:])
                sums[layer][index][at].add_(found[index])
            flights[layer] = flags.crossed(at, found[2:], flights[layer])
            if layer:
                above = (own.to_input(found[0]) @ own.w.ih).mul_(own.kept.noise[at])
        if at.start == 0:
            for total, parts in zip(first, zip(*flights, strict=True), strict=True):
                total.add_(torch.stack([part[0] for part in parts]))
            flights = [[part[1:] for part in flight] for flight in flights]
    return [{i: flags.of_real_steps(total) if i < 2 else total for i, total in own.items()} for own in sums], first


def backward(
    shape: Shape,
    weights: Sequence[Tensor],
    tape: Tensor,
    batch: int,
    dy: Tensor | None,
    dstate: Sequence[Tensor | None] | None,
    window: int | None = None,
    need_dx: bool = True,
    need_dweights: bool = True,
    masks: Masks | None = None,
) -> Pulled:
    """`masks` are those of the forward pass.

    Without them, every step on an accelerator is masked, because reading the tape's flags would wait for the device.
    """
    new, live = (tape[..., :2] != 0).split(1, -1)
    if masks is None and tape.is_cpu:
        masks = Masks(new[..., 0], live[..., 0])
    flags = _Flags(new, live, range(len(tape)), range(len(tape)))
    if masks is not None:
        flags = _Flags(new, live, steps_with(masks.starts, True), steps_with(masks.real, False))
    stack = [_Slopes(shape, w, kept) for w, kept in zip(by_layer(shape, weights), views(shape, tape)[2], strict=True)]
    sizes = [shape.projection or shape.hidden] + [shape.hidden] * (shape.kind == "LSTM")
    given = [
        tape.new_zeros(shape.layers, batch, size) if part is None else part.to(tape.dtype)
        for size, part in zip(sizes, [*(dstate or ()), None, None], strict=False)
    ]
    if window is None or window >= len(tape):
        sums, dfirst = _by_steps(stack, flags, dy, given)
    else:
        sums, dfirst = _by_lags(stack, flags, dy, given, window)
    dinitial = [
        torch.stack([torch.where(new, own[2 + i], 0).sum((0, 1)) for own in sums])[:, None]
        if flags.starting
        else tape.new_zeros(shape.layers, 1, size)
        for i, size in enumerate(sizes)
    ]
    dx = stack[0].to_input(sums[0][0]) @ stack[0].w.ih if need_dx else None
    pairs = zip(stack, sums, strict=True)
    dweights = [each for layer, own in pairs for each in layer.dweights(own[0], own.get(1))] if need_dweights else None
    return Pulled(dx, dfirst, tuple(dinitial), dweights)
