"""Runs a call piece by piece, keeps one piece's activations at a time, and recomputes the rest in the backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._autograd.attach import Cotangents, Gradients, attach, unique
from .._autograd.capture_mode import CaptureMode, outside
from .._autograd.graph import Graph, as_leaf, capture
from .._autograd.meter import Trial
from .._autograd.replay import ModuleContext, RngAndBuffers, reseed
from .._compiler.trial import python_restored
from .._nest import Nest, leaves, nbytes, refill, tree_map
from .._torch_private import DisableTorchFunction, tensor_hooks_of, version_of
from .budget import Cost, Plan, piece
from .check import RecomputeCheck
from .cost import piece_cost
from .grid import Grid, Joined, Scattered
from .python_replay import PythonReplay, Values, with_state
from .schedule import Sweep, sweeps

Advance = Callable[[slice, Nest, Nest], tuple[Nest, Nest]]  # (steps, their input, state) -> (output, state)

HEADER_BYTES = 1024  # what a checkpoint's Python and tensor objects take, beside their data


class Piece(NamedTuple):
    """Some steps that have run."""

    x: Nest
    y: Nest
    state: Nest  # after the steps
    graph: Graph
    hooks: list[list[Callable[[Tensor], Any]]]  # those that the steps put on each tensor of their incoming state

    def sources(self) -> list[Tensor]:
        return [source for source, _ in self.graph.sources]


def _take_hooks(state: Tensor) -> list[Callable[[Tensor], Any]]:
    """Remove and return the hooks on a piece's copy of its incoming state.

    They belong on the original, in the piece before. If that is an output too, they must see its gradient as well.
    """
    with DisableTorchFunction():
        if not (table := tensor_hooks_of(state)) or version_of(state):
            return []
    hooks = list(table.values())
    table.clear()
    return hooks


def first_piece_watch(index: int) -> CaptureMode:
    """A capture mode for a piece of the forward pass. That of the first collects the layers' checks."""
    watch = CaptureMode(lasting=False)
    watch.piece_checks = None if index else []
    return watch


def run_piece_checks(watch: CaptureMode, graph: Graph) -> None:
    """Only a hook or a custom Function can make a backward pass depend on how a call is cut into pieces."""
    for check in (watch.piece_checks or ()) if graph.hooked or graph.functions else ():
        check()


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
        watch.moves_hooks = True
        (y, state), graph = capture(lambda *args: self.advance(steps, *args), (x, state), watch)
        # The first piece has no piece before it, so its hooks stay where they are.
        hooks = [_take_hooks(leaf) for leaf in watch.arguments[len(leaves(x)) :]] if steps.start else []
        return Piece(x, y, state, graph, hooks)

    def measure(self, lasting: bool = False) -> tuple[Cost, int]:
        """The cost of a piece and the bytes of a checkpoint, from a trial of two steps whose effects are undone."""
        steps = min(2, self.grid.count)
        setting, meter = ModuleContext(self.modules, self.device), Trial(lasting)
        with python_restored(*with_state(self.modules), tallies=False) as python, setting.again():
            if python.iterates:
                raise ValueError(
                    f"A layer of {self.what} takes values from an iterator, which cannot be rewound to recompute its "
                    "steps. Pass those values as an input, or run without memory=."
                )
            before = setting.moment()
            _, _, state, graph, _ = self.run(slice(0, steps), self.state, meter)
            checkpoint = nbytes(state) + setting.moment(before).bytes_beyond(before)
        cost = piece_cost(graph, meter, steps)
        # The trial cannot tell a fixed need from a step's, so a piece of one step is taken to need as much as two.
        return replace(cost, fixed=cost.fixed + (steps - 1) * cost.step), checkpoint + HEADER_BYTES * bool(checkpoint)


def checkpointed(job: Job, plan: Plan) -> tuple[Nest, Nest]:
    """Run all the job's steps in the pieces of `plan`, and return the output and the last state."""
    if torch.is_grad_enabled():
        return _Run(job, plan).forward()
    y, state = Joined(job.grid), job.state
    for index in range(-(-job.grid.count // plan.length)):
        steps = piece(index, job.grid.count, plan.length)
        part, state = job.advance(steps, job.grid.take(job.x, steps, job.device), state)
        y.write(steps, part)
    return y.nest, state


class _Run:
    """One call in pieces, with its checkpoints. It lives until the graph of its result is freed."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self.job, self.plan = job, plan
        self.steps = job.grid.count
        self.pieces = -(-self.steps // plan.length)
        self.witness = RecomputeCheck(self.pieces, job.device, job.what)
        self.checkpoints: dict[int, tuple[Nest, RngAndBuffers, Values]] = {}
        self.python = PythonReplay(job.modules)
        self.last: Piece | None = None  # the last piece, kept from the forward pass

    def span(self, index: int) -> slice:
        return piece(index, self.steps, self.plan.length)

    def forward(self) -> tuple[Nest, Nest]:
        job, state = self.job, self.job.state
        self.setting = ModuleContext(job.modules, job.device)
        keep = next(sweeps(self.pieces, self.plan.slots)).keep | {0}
        y, moment = Joined(job.grid), None
        self.sources: list[Tensor] = []
        used: set[int] = set()
        for index in range(self.pieces):
            if index in keep:
                moment = self.keep(index, state, moment)
            self.last, watch = None, first_piece_watch(index)
            self.last = job.run(self.span(index), state, watch)
            run_piece_checks(watch, self.last.graph)
            state = self.last.state
            y.write(self.span(index), self.last.y)
            self.witness.note(self.last.x, (self.last.y, state), self.last.sources())
            self.sources = unique([*self.sources, *self.last.sources()])
            used |= watch.used
        assert self.last is not None
        self.last = self.last._replace(x=None, y=None, state=None)
        self.setting = ModuleContext(job.modules, job.device)  # with what the layers have set on themselves by now
        self.python.seal()
        self.outputs = len(leaves(y.nest))
        inputs = leaves((job.x, job.state))
        constants = self.setting.not_rewound(self.python.constants(used))
        self.witness.seal(inputs, self.sources, [*constants, *leaves((job.context, job.initial))])
        result = (y.nest, state)
        return refill(result, attach(leaves(result), [*inputs, *self.sources], self.backward, job.what))

    def keep(self, index: int, state: Nest, earlier: RngAndBuffers | None) -> RngAndBuffers:
        """Store a checkpoint of the `state` before piece `index`."""
        moment = self.setting.moment(earlier)
        # A state may be a view of a whole piece's output, which a checkpoint must not hold on to.
        self.checkpoints[index] = (
            tree_map(lambda t: as_leaf(t.detach().clone(), t.requires_grad), state),
            moment,
            self.python.values(),
        )
        return moment

    def backward(self, cotangents: Cotangents) -> Cotangents:
        self.witness.check_unchanged()
        dy, dstate = cotangents[: self.outputs], cotangents[self.outputs :]
        inputs, into = leaves(self.job.x), Gradients(own=True)
        grid = self.job.grid
        dx = Scattered(grid, inputs)
        hooks: list[list[Callable[[Tensor], Any]]] = []  # from the piece after the one in hand
        with self.python.again(), self.setting.again(), outside(self.sources):
            for sweep in sweeps(self.pieces, self.plan.slots):
                steps = self.span(sweep.target)
                (graph, earlier), self.last = (self.last or self.recompute(sweep))[-2:], None
                for index, own in enumerate(hooks, len(dy)):
                    for hook in own:
                        graph.outputs[index].register_hook(hook)
                hooks = earlier
                given = chain((None if whole is None else whole[grid.at(steps, whole.device)] for whole in dy), dstate)
                found = graph.pull(list(given), into, retain=False)
                del graph
                for i in range(len(inputs)):
                    dx.add(i, steps, found[i])
                dstate = found[len(inputs) :]
                if sweep.target:
                    self.checkpoints.pop(sweep.target, None)
        self.witness.conclude()
        return [*dx.wholes, *dstate, *into.of(self.sources)]

    def recompute(self, sweep: Sweep) -> Piece:
        """Run from the sweep's checkpoint through its target piece, storing the checkpoints that it asks for."""
        state, moment, values = self.checkpoints[sweep.start]
        # Gradients are on for every piece, because kernels may round differently without them.
        with self.python.as_in_forward(), torch.enable_grad():
            self.python.rewind(values)
            self.setting.rewind(moment)
            for index in range(sweep.start, sweep.target):
                state = self.job.run(self.span(index), state, CaptureMode(lasting=False)).state
                if index + 1 in sweep.keep:
                    moment = self.keep(index + 1, state, moment)
            found = self.job.run(self.span(sweep.target), state, CaptureMode(lasting=False))
        self.witness.compare(sweep.target, found.x, (found.y, found.state), found.sources())
        return found
