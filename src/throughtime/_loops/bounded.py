"""Runs the steps of a loop within a memory limit, as `unroll` does those of a cell.

A piece of the steps leaves its outputs in parts, one for each turn that ran as written and for each run of a program.
Its backward pass starts only from the parts that the loss uses, as that of the plain loop does.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd.attach import Cotangents, Gradients
from .._autograd.capture_mode import CaptureMode
from .._autograd.graph import Graph
from .._interface.layer import States, frames_of, steps_of
from .._interface.masks import Masks
from .._ir.program import Failed
from .._memory.bounded import Budget
from .._memory.budget import least_memory, plan, require
from .._memory.grid import Grid
from .._memory.job import Job, Piece
from .._memory.recompute import checkpointed
from .._nest import Nest, leaves
from .._scan.attributes import Place, read, write
from .._scan.cache import Refusal
from .._scan.carrying import carried_places
from .._scan.search import Outcome, Ready, Search, Seen
from .._scan.under_autograd import UnderAutograd
from .step import as_needed

# Steps in a piece below which a program saves nothing, if each piece must watch a step and if not.
_SHORT_WATCHED_PIECE, _SHORT_PIECE = 24, 3
_LEAST = "a few turns and a few checkpoints"


class Limit(NamedTuple):
    """That of a whole loop, and the share of it that one stretch may use."""

    memory: int
    share: Fraction
    first: int  # the number of the first turn that this share is for


class _InParts(UnderAutograd):
    """The steps of one piece."""

    def report(self, refusal: Refusal) -> None:
        """The loop has a report of its own."""

    def as_written(self, steps: int) -> Outcome:
        if steps == 1:
            return super().as_written(1)
        (cell,), (state,), parts = self.cells, self.state, []
        for x_t in frames_of(self._inputs(steps)):
            y_t, state = cell(x_t, state)
            parts.append([each[None] for each in y_t])
        return Outcome(steps, parts, [state])


class _PartsGraph(NamedTuple):
    """A piece's graph that takes the cotangents of its joined outputs."""

    graph: Graph
    parts: list[range]  # the steps of each
    unused: Sequence[set[int]]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.graph, name)

    def pull(self, cotangents: Cotangents, into: Gradients, retain: bool) -> Cotangents:
        first, pairs = self.parts[0].start, [*zip(cotangents, self.unused, strict=False)]
        dy = [
            None if whole is None or unused.issuperset(part) else whole[part.start - first : part.stop - first]
            for part in self.parts
            for whole, unused in pairs
        ]
        return self.graph.pull([*dy, *cotangents[len(pairs) :]], into, retain)


@dataclass(frozen=True)
class _Job(Job):
    unused: Sequence[set[int]] = ()

    def run(self, steps: slice, state: Nest, watch: CaptureMode) -> Piece:
        piece, count = super().run(steps, state, watch), len(self.unused)
        tensors, parts, stop = leaves(piece.y), [], steps.start
        for each in tensors[::count]:
            parts.append(range(stop, stop := stop + len(each)))
        graph: Any = _PartsGraph(piece.graph, parts, self.unused)
        with torch.enable_grad():  # so that the result says which outputs need a gradient
            return piece._replace(y=[torch.cat(tensors[at::count]) for at in range(count)], graph=graph)


def run_bounded(
    call: UnderAutograd,
    x: list[Tensor],
    state: States,
    found: Ready | Refusal,
    limit: Limit,
    others: int,
    branches: bool,
) -> tuple[Nest, States, list[Place], str]:
    """The output, the last state, the places that hold more of it, and the reason if no program was used.

    The `others` turns that run as written keep their activations, which count against the limit. If the step
    `branches` on its data, a later one may give a gradient to a tensor that has none so far.
    """
    search, unused, steps, memory = call.search, call.unused, steps_of(x), int(limit.memory * limit.share)
    alike = search.pure and not branches  # so that the program of one step holds for all
    places = [] if alike else carried_places(search.plain, x, state)
    state = [*read(places), *state]
    fresh = Search(search.plain, search.form, search.settings, None, Masks(), False, False, Seen())

    def job_with(ready: Ready | None) -> Job:
        advance = partial(_advance, fresh, places, unused, ready, alike)
        return _Job(advance, x, state, Grid((steps,)), call.cells, x[0].device, "a call with memory=", unused=unused)

    cost, checkpoint = Budget(memory).measure(job := job_with(None))
    reserved, reason = others * cost.step, found.reason if isinstance(found, Refusal) else ""
    if isinstance(found, Ready):
        own, _ = Budget(memory).measure(compiled := job_with(found))
        if own.most_steps(memory - reserved) >= min(steps, _SHORT_PIECE if alike else _SHORT_WATCHED_PIECE):
            job, cost = compiled, own
        else:
            reason = "so few turns fit in the memory limit at once that a kernel would be slower"
    cost = replace(cost, fixed=cost.fixed + reserved)
    require(limit.memory, math.ceil(least_memory(steps, cost, checkpoint) / limit.share), _LEAST)
    y, after = checkpointed(job, plan(steps, cost, checkpoint, memory, _LEAST))
    write(places, after if branches else as_needed(after, state))
    return y, after[len(places) :], places, reason


def _advance(
    search: Search,
    places: Sequence[Place],
    unused: Sequence[set[int]],
    ready: Ready | None,
    alike: bool,
    steps: slice,
    x: Nest,
    state: States,
) -> tuple[Nest, States]:
    write(places, state)
    call = _InParts(replace(search, x=x, masks=Masks(offset=steps.start), seen=Seen()), state[len(places) :])
    call.unused = unused
    if ready is not None and not alike:
        call.run()
    elif ready is not None:
        with suppress(Failed):
            if outcome := call.by_program(ready, call.count):
                call.take_over(outcome)
    if call.t < call.count:
        call.take_over(call.as_written(call.count - call.t))
    return call.outputs, [*read(places), *call.state]
