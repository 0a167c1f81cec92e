"""The forward and the backward pass of a compiled step, outside autograd.

They pack the user's tensors into the flat vectors that an engine takes, and unpack its results.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._autograd.attach import Cotangents, Gradients
from ..._autograd.replay import without_autocast
from ..._compiler.binding import Tensors
from ..._compiler.render_torch import Operands
from ..._compiler.schedule import Lanes
from ..._compiler.step import Compilation, CompiledStep
from ..._engines.programs import ProgramEngine
from ..._nest import Nest

_AS_IT_IS = nullcontext()


class Bound(NamedTuple):
    """A compiled step, together with the engine, the weights and the masks of one call."""

    step: CompiledStep
    engine: ProgramEngine
    outside: Sequence[Tensor]
    starts: Tensor | None  # uint8
    real: Tensor | None
    compilation: Compilation

    def of_roots(self, roots: Sequence[int]) -> list[Tensor]:
        """The user's tensors that stand for these roots of the recording."""
        outside, position = self.outside, self.step.binding.position
        return [outside[position[root]] for root in roots]


class Taped(NamedTuple):
    """Steps that ran with one program and one set of operands."""

    step: CompiledStep
    engine: ProgramEngine
    tape: Tensor
    current: Sequence[Tensor]  # the weights, which the backward pass reads as they are by then
    kept: Sequence[Tensor]  # the other tensors that it reads, with the values that the forward pass saw
    numbers: Sequence[float]
    sources: Sequence[Tensor | None]  # the tensors that get a gradient, with None for one that no longer does
    context: Nest = None  # the call's context, which is needed if the steps must be run again


def _precisely(engine: ProgramEngine, step: CompiledStep) -> AbstractContextManager[Any]:
    """A block without autocast, if any torch operation will compute in it."""
    return without_autocast(step.binding.device) if engine.uses_torch or step.binding.computes else _AS_IT_IS


def operands_of(bound: Bound) -> tuple[Operands, Tensors]:
    """The operands of the forward pass, and the tensors that they were taken from."""
    with _precisely(bound.engine, bound.step):
        return bound.step.binding.forward(bound.outside)


def forward(
    bound: Bound, operands: Operands, x: Sequence[Tensor], state: Sequence[Tensor | None], tape: Tensor | None
) -> tuple[list[Any], list[Any]]:
    """Returns the tensors of the output and those of the last state. Activations go to `tape`, if there is one."""
    step, engine, _, starts, real, _ = bound
    binding, (steps, batch) = step.binding, x[0].shape[:2]
    like, columns = binding.like, binding.schedule.program.noise
    noise = torch.rand(steps, batch, columns, dtype=like.dtype, device=like.device) if columns else None
    given = step.x.pack(x, (steps, batch), like), step.state.pack(state, (batch,), like)
    with _precisely(engine, step):
        y, after = engine.forward(binding.schedule, operands, *given, starts, real, noise, tape)
    return step.y.unpack(y), step.state.unpack(after)


def backward(
    parts: Sequence[Taped],
    dy: Cotangents,
    dstate: Cotangents,
    window: int | None,
    need_dx: bool,
    into: Gradients,
    need_dstate: bool = True,
) -> tuple[Cotangents, Cotangents]:
    """Does what `Trace.pull` does, through consecutive `parts`. All layers' state tensors are in one list."""
    step, batch = parts[-1].step, parts[-1].tape.shape[1]
    program, like = step.binding.schedule.program, step.binding.like
    steps, outputs, linear = 0, 0, True
    for part in parts:
        steps, linear = steps + part.tape.shape[0], linear and part.step.binding.schedule.program.linear
    for given in dy:
        outputs = outputs if given is None else given.shape[0]
    lanes, stop = Lanes.of(steps, outputs, window, linear), steps
    above = step.y.pack(dy, (outputs, batch), like) if outputs else None
    no_dy = tuple([each is None for each in dy] or [True] * len(step.y.widths))
    no_dstate = tuple([each is None for each in dstate])
    flight = like.new_zeros(lanes.slots, batch, program.state)
    if not all(no_dstate):
        flight[(steps - 1) % lanes.slots] = step.state.pack(dstate, (batch,), like)
    dx = (like.new_zeros if lanes.earliest else like.new_empty)(steps, batch, program.inputs) if need_dx else None
    for step, engine, tape, current, kept, numbers, sources, _ in reversed(parts):
        binding, first = step.binding, max(stop - tape.shape[0], lanes.earliest)
        if first >= stop:
            break
        with _precisely(engine, step):
            operands, tensors = binding.backward(current, kept, numbers)
            reached = tape if stop - first == tape.shape[0] else tape[first - stop :]
            own_dx = None if dx is None else dx if stop - first == steps else dx[first:stop]
            schedule, unreached, learning, no_dstate = binding.reached(
                no_dy, no_dstate, (step.y.widths, step.state.widths)
            )
            sums = list(engine.backward(schedule, operands, reached, first, lanes, above, flight, own_dx))
            for index in unreached:
                sums[index] = torch.zeros_like(sums[index])
            for source, learns, gradient in zip(sources, learning, binding.gradients(sums, tensors), strict=True):
                if learns and source is not None and source.requires_grad:
                    into.add(source, gradient)
        stop = first
    found = [None] * len(step.x.widths) if dx is None else step.x.unpack(dx, True)
    if not need_dstate:
        return found, [None] * len(step.state.widths)
    if lanes.earliest:
        entering = like.new_zeros(batch, program.state)
    else:
        entering = flight[0] if lanes.slots == 1 else flight.roll(-lanes.lowest, 0)[: len(lanes.open_at(0))].sum(0)
    pairs = zip(step.state.unpack(entering, True), no_dstate, strict=True)
    return found, [None if unreached else gradient for gradient, unreached in pairs]
