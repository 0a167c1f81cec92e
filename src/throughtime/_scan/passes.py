"""The forward and the backward pass of a compiled step, outside autograd.

They pack the user's tensors into the flat vectors that an engine takes, and unpack its results.
"""

import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd.attach import Cotangents, Gradients
from .._autograd.replay import without_autocast
from .._backends.programs import ProgramEngine
from .._backends.replay.nodes import Operands
from .._ir.binding import Tensors
from .._ir.schedule import Lanes
from .._ir.step import CompiledStep
from .._nest import Nest, leaves, refill, tree_map
from .._record.listing import Listing
from .._torch_private import any_autocast

_AS_IT_IS = nullcontext()
_HALVES = (torch.float16, torch.bfloat16)


class Bound(NamedTuple):
    """A compiled step, together with the engine, the tensors and the numbers of one call."""

    step: CompiledStep
    engine: ProgramEngine
    outside: Sequence[Tensor]
    numbers: Sequence[float]
    listings: Sequence[Listing] = ()  # those with backward code of the user's, which must not change before it runs
    spare: int = 0  # how many of the last steps that pass its checks are left for the caller to run as written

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


def widened_dtype(dtype: torch.dtype) -> torch.dtype:
    """What `widened_to_float` makes of it."""
    return torch.float32 if dtype in _HALVES and any_autocast() else dtype


def widened_to_float(nest: Nest) -> Nest:
    """The tensors in float32, if autocast may have lowered their precision."""
    return tree_map(lambda leaf: leaf.float() if leaf.dtype in _HALVES else leaf, nest) if any_autocast() else nest


def with_dtypes(nest: Nest, like: Nest) -> Nest:
    return refill(nest, [ours.to(theirs.dtype) for ours, theirs in zip(leaves(nest), leaves(like), strict=True)])


def operands_of(bound: Bound) -> tuple[Operands, Tensors]:
    """The operands of the forward pass, and the tensors that they were taken from."""
    with _precisely(bound.engine, bound.step):
        return bound.step.binding.forward(bound.outside, bound.numbers)


def taped_of(bound: Bound, tensors: Tensors, context: Nest = None) -> Taped:
    """For steps that are yet to run, from the `tensors` that `operands_of` gave. It has no tape."""
    binding = bound.step.binding
    current, sources = bound.of_roots(binding.current), bound.of_roots(binding.sources)
    return Taped(
        bound.step, bound.engine, binding.like, current, binding.keep(tensors), bound.numbers, sources, context
    )


def forward(
    bound: Bound,
    operands: Operands,
    x: Sequence[Tensor],
    state: Sequence[Tensor | None],
    starts: Tensor | None,
    real: Tensor | None,
    tape: Tensor | None,
) -> tuple[int, list[Any], list[Any]]:
    """How many steps passed the program's checks, the tensors of their output, and those of the state after them.

    Activations go to `tape`, which a program with checks needs. It may raise `Failed`.
    """
    step, engine = bound.step, bound.engine
    binding, steps, batch = step.binding, x[0].shape[0], step.binding.batch
    like, columns = binding.like, binding.schedule.program.noise
    noise = torch.rand(steps, batch, columns, dtype=like.dtype, device=like.device) if columns else None
    given = step.x.pack(x, (steps, batch), like), step.state.pack(state, (batch,), like)
    with _precisely(engine, step):
        y, after = engine.forward(binding.schedule, operands, *given, starts, real, noise, tape)
    if step.checks is None:
        return steps, step.y.unpack(y), step.state.unpack(after)
    assert tape is not None
    done = step.checks.passed(y[..., -step.y.widths[-1] :], real, bound.numbers) - bound.spare
    if done <= 0:
        return 0, [], []
    if done < steps:
        after = tape[done].narrow(1, binding.schedule.state, after.shape[1]).clone()
    return done, step.y.unpack(y[:done])[:-1], step.state.unpack(after)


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
    lanes, no_dstate = Lanes.of(steps, outputs, window, linear), tuple([each is None for each in dstate])
    flight = like.new_zeros(lanes.slots, batch, program.state)
    if not all(no_dstate):
        flight[(steps - 1) % lanes.slots] = step.state.pack(dstate, (batch,), like)
    dx = (like.new_zeros if lanes.earliest else like.new_empty)(steps, batch, program.inputs) if need_dx else None
    found, no_dstate = move_back(parts, steps, lanes, dy, flight, no_dstate, dx, into)
    if not need_dstate:
        return found, [None] * len(step.state.widths)
    if lanes.earliest:
        entering = like.new_zeros(batch, program.state)
    else:
        entering = flight[0] if lanes.slots == 1 else flight.roll(-lanes.lowest, 0)[: len(lanes.open_at(0))].sum(0)
    return found, step.state.gradients(entering, no_dstate)


def move_back(
    parts: Sequence[Taped],
    stop: int,
    lanes: Lanes,
    dy: Cotangents,
    flight: Tensor,
    no_dstate: tuple[bool, ...],
    dx: Tensor | None,
    into: Gradients,
) -> tuple[Cotangents, tuple[bool, ...]]:
    """Move the `flight` back through `parts`, which end before the step `stop`, as does `dx`.

    `no_dstate` flags the tensors of the state that have no gradient after these steps. Returns the gradients in `dx`,
    and those flags for the state before the steps.
    """
    step, batch = parts[-1].step, parts[-1].tape.shape[1]
    dy = [*dy, *[None] * (len(step.y.widths) - len(dy))]  # probes have no gradient
    above = step.y.pack(dy, (lanes.outputs, batch), step.binding.like) if lanes.outputs else None
    no_dy, skipped = tuple([each is None for each in dy]), 0 if dx is None else stop - dx.shape[0]
    no_dx = [True] * len(step.x.widths)
    for step, engine, tape, current, kept, numbers, sources, _ in reversed(parts):
        binding, first = step.binding, max(stop - tape.shape[0], lanes.earliest)
        if first >= stop:
            break
        with _precisely(engine, step):
            operands, tensors = binding.backward(current, kept, numbers)
            reached = tape if stop - first == tape.shape[0] else tape[first - stop :]
            own_dx = dx if dx is None or stop - first == dx.shape[0] else dx[first - skipped : stop - skipped]
            depth = min(stop - first, lanes.window)
            schedule, unreached, learning, no_dstate, missed = binding.reached(no_dy, no_dstate, depth)
            no_dx = [*map(operator.and_, no_dx, missed)]
            sums = list(engine.backward(schedule, operands, reached, first, lanes, above, flight, own_dx))
            for index in unreached:
                sums[index] = torch.zeros_like(sums[index])
            for source, learns, gradient in zip(sources, learning, binding.gradients(sums, tensors), strict=True):
                if learns and source is not None and source.requires_grad:
                    into.add(source, gradient)
        stop = first
    return [None] * len(no_dx) if dx is None else step.x.gradients(dx, no_dx), no_dstate


def whole_dx(found: Sequence[tuple[int, Cotangents]], steps: int) -> Cotangents:
    """The gradient of each tensor of the input over all steps, from gradients that begin at given steps."""
    wholes: dict[int, Tensor] = {}
    for first, parts in found:
        for index, part in enumerate(parts):
            if part is not None:
                if index not in wholes:
                    wholes[index] = torch.zeros((steps, *part.shape[1:]), dtype=part.dtype, device=part.device)
                wholes[index][first : first + len(part)] += part
    return [wholes.get(index) for index in range(max((len(parts) for _, parts in found), default=0))]
