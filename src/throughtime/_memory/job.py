"""A call that can be run in pieces: how to run one piece on a private graph, and how to measure its cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._autograd.capture_mode import CaptureMode
from .._autograd.graph import Graph, capture
from .._autograd.meter import Trial
from .._autograd.replay import reseed
from .._autograd.state_copies import Mailbox
from .._nest import Nest, nbytes
from .._record.restoring import restored
from .budget import Cost
from .cost import piece_cost
from .grid import Grid

Advance = Callable[[slice, Nest, Nest], tuple[Nest, Nest]]  # (steps, their input, state) -> (output, state)
HEADER_BYTES = 1024  # what a checkpoint's Python and tensor objects take, beside their data


class Piece(NamedTuple):
    """Some steps that have run."""

    x: Nest
    y: Nest
    state: Nest  # after the steps
    graph: Graph
    mailbox: Mailbox  # for the hooks that belong to the piece before

    def sources(self) -> list[Tensor]:
        return [source for source, _ in self.graph.sources]


@dataclass(frozen=True)
class Job:
    """The steps or frames to run.

    `x` may be on another device or in a file: one piece at a time is moved to `device`.
    """

    advance: Advance
    x: Nest
    state: Nest
    grid: Grid
    modules: Sequence[nn.Module]
    device: torch.device
    what: str  # what error messages call this job
    context: Nest = None  # what `advance` gives every step; its size changes the cost
    initial: Nest = None  # the state that `advance` gives a row at a sequence start

    def run(self, steps: slice, state: Nest, watch: CaptureMode) -> "Piece":
        """Run some steps on a private graph."""
        x = self.grid.take(self.x, steps, self.device)
        reseed(self.device)  # any piece may become a checkpoint
        mailbox = Mailbox()
        (y, state), graph = capture(lambda x, state: self.advance(steps, x, mailbox.at(state)), (x, state), watch)
        return Piece(x, y, state, graph, mailbox)

    def measure(self, lasting: bool = False) -> tuple[Cost, int]:
        """The cost of a piece and the bytes of a checkpoint, from a trial of two steps whose effects are undone."""
        steps = min(2, self.grid.count)
        meter = Trial(lasting)
        with restored(self.modules, self.device, search_stateless=False) as (python, settings):
            if python.iterates:
                raise ValueError(
                    f"A layer of {self.what} takes values from an iterator, which cannot be rewound to recompute its "
                    "steps. Pass those values as an input, or run without memory=."
                )
            before = settings.moment()
            _, _, state, graph, _ = self.run(slice(0, steps), self.state, meter)
            checkpoint = nbytes(state) + settings.moment(before).bytes_beyond(before)
            checkpoint += nbytes([each.get_state() for each in python.torch_generators])
        cost = piece_cost(graph, meter, steps)
        # The trial cannot tell a fixed need from a step's, so a piece of one step is taken to need as much as two.
        return replace(cost, fixed=cost.fixed + (steps - 1) * cost.step), checkpoint + HEADER_BYTES * bool(checkpoint)
