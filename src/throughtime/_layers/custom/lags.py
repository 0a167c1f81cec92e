"""The backward pass of `Sliding` through blocks: it moves the cotangents of all outputs back together, lag by lag."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._autograd.attach import Cotangents, Gradients, add
from ..._interface.layer import Layer, States
from ..._nest import axes_of, leaves
from .block import Block


@dataclass(slots=True)
class OneStep(Block):
    """A view of one step of a block that holds many, for a trace that must be pulled step by step."""

    whole: Any = None
    index: int = 0
    dims: Sequence[int] = ()

    @classmethod
    def all_of(cls, block: Block, layer: Layer) -> list[Block]:
        same = block.graph, 1, block.x, block.state, block.masks, block.y, block.after, block.summable
        dims = state_axes(layer, block.after)
        return (
            [block] if block.steps == 1 else [cls(*same, whole=block, index=t, dims=dims) for t in range(block.steps)]
        )

    def pull(
        self, dy: Cotangents, dstate: Cotangents, into: Gradients | None, need_dx: bool
    ) -> tuple[Cotangents, Cotangents]:
        steps, t = self.whole.steps, self.index

        def among_zeros(part: Tensor | None, dim: int) -> Tensor | None:
            return (
                part
                if part is None
                else torch.cat([part if i == t else torch.zeros_like(part) for i in range(steps)], dim)
            )

        dx, before = self.whole.pull(
            [among_zeros(part, 0) for part in dy], list(map(among_zeros, dstate, self.dims)), into, need_dx
        )
        return [None if part is None else part[t : t + 1] for part in dx], rows_of_steps(
            before, list(self.dims), steps, t, t + 1
        )


def sweep(
    layer: Layer, blocks: Sequence[Block], ends: list[int], dy: Cotangents, last: Cotangents, outputs: int, window: int
) -> dict[int, Cotangents]:
    """For each block, the cotangents of the states after its steps, summed over all outputs whose window holds them.

    Every output's cotangent moves back one step at the same time, and this is done ``window - 1`` times. Because a pull
    is linear, one more pull with these sums then gives the gradients of the inputs and weights.
    """
    total, end = ends[-1], len(blocks) - 1
    dims = [state_axes(layer, block.after) for block in blocks]
    flight = {end: _joined_steps([None] * len(last), last, dims[end], blocks[end].steps)}
    totals = dict(flight)
    for lag in range(1, min(window, total)):
        entering: dict[int, Cotangents] = {}
        for i in _overlapping(ends, total - max(outputs, 1) - lag + 1, total - lag + 1):
            own = share_of(dy, total - outputs, ends[i] - blocks[i].steps, ends[i]) if lag == 1 else ()
            entering[i] = blocks[i].pull(own, flight.get(i, ()), None, False)[1]
        flight = {}
        for i in _overlapping(ends, total - max(outputs, 1) - lag, total - lag):
            nothing = [None] * len(dims[i])
            inner = (
                rows_of_steps(entering.get(i, nothing), dims[i], blocks[i].steps, 1, None)
                if blocks[i].steps > 1
                else nothing
            )
            outer = rows_of_steps(entering[i + 1], dims[i], blocks[i + 1].steps, 0, 1) if i + 1 in entering else nothing
            flight[i] = _joined_steps(inner, outer, dims[i], blocks[i].steps)
            totals[i] = list(map(add, totals.get(i, nothing), flight[i]))
    return totals


def _overlapping(ends: list[int], start: int, stop: int) -> range:
    return range(bisect_right(ends, max(start, 0)), bisect_left(ends, stop) + 1)


def state_axes(layer: Layer, state: States) -> list[int]:
    """The batch axis of each tensor. One without a batch counts as 0: steps with such a state are never batched."""
    return [axis or 0 for axis in axes_of(list(layer.batch_dims), list(state))]


def flattened(dstate: Sequence[Cotangents], like: States) -> Cotangents:
    return [part for own in dstate for part in own] or [None] * len(leaves(like))


def rows_of_steps(parts: Cotangents, dims: list[int], steps: int, start: int, stop: int | None) -> Cotangents:
    """From tensors that hold `steps` steps as rows, the rows of the steps from `start` to `stop`."""
    if steps == 1:
        return parts
    count = (steps if stop is None else stop) - start
    return [
        None if part is None else part.narrow(dim, part.shape[dim] // steps * start, part.shape[dim] // steps * count)
        for part, dim in zip(parts, dims, strict=True)
    ]


def _joined_steps(inner: Cotangents, outer: Cotangents, dims: list[int], steps: int) -> Cotangents:
    """Join the rows of all steps but the last (`inner`) with those of the last (`outer`). None stands for zeros."""
    if steps == 1:
        return outer
    found: list[Tensor | None] = []
    for most, last, dim in zip(inner, outer, dims, strict=True):
        if most is None and last is not None:
            most = torch.zeros_like(last).repeat_interleave(steps - 1, dim)
        elif last is None and most is not None:
            last = torch.zeros_like(most.narrow(dim, 0, most.shape[dim] // (steps - 1)))
        found.append(None if most is None or last is None else torch.cat([most, last], dim))
    return found


def share_of(dy: Cotangents, first: int, start: int, stop: int) -> Cotangents:
    """The steps from `start` to `stop` of the cotangents `dy`, which begin at step `first`."""
    if stop <= first:
        return ()
    parts = [None if given is None else given[max(0, start - first) : stop - first] for given in dy]
    return [None if part is None else padded(part, stop - start) for part in parts]


def padded(tensor: Tensor, steps: int) -> Tensor:
    """`tensor` with zeros in front, so that it has `steps` steps."""
    missing = steps - len(tensor)
    return torch.cat([tensor.new_zeros(missing, *tensor.shape[1:]), tensor]) if missing else tensor
