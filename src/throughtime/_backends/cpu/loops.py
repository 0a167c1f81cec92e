"""Turns the jobs of a stage into nests of loops, as few as it can, so that values pass between them in registers.

A job goes over the elements of one node. It begins as a single loop, which is split wherever a view that it reads needs
more than one stride. Every value in the nest then has an *access*: its offset, and its stride along each loop.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal, NamedTuple

from ..._ir.program import CHEAP, Node, Strided
from ..._ir.strides import Axis, composed, dense_strides, extent

_FUNCTION_COST = 14  # of a sigmoid or the like, in instructions
_WHOLE_VECTORS = 8  # a job joins a nest that is finer than its own only if the innermost loop is a multiple of this

Space = Literal["frame", "tape", "pending", "totals", "row sums", "local"]  # "local" lasts for one row of one stage


class Place(NamedTuple):
    """Where a value lies in memory: `at` columns into one of the spaces."""

    space: Space
    at: int

    def plus(self, columns: int) -> "Place":
        return Place(self.space, self.at + columns)


class Job(NamedTuple):
    """One thing to do with a node's value and a place.

    ``compute`` evaluates the node into its own place. The others copy its value elsewhere: ``set`` stores it, ``add``
    adds it, ``lanes`` sums it over the lanes, ``once`` stores it for the first lane only, and ``flag`` stores it if it
    is not zero and the row is no padding.
    """

    how: Literal["compute", "set", "add", "lanes", "once", "flag"]
    node: int
    place: Place
    piece: int | None = None  # if set, the only argument of a ``cat`` to compute


class Task(NamedTuple):
    """What a nest does with each element of `node`: what a `Job` does, or a ``sum`` or a ``max``."""

    how: str
    node: int
    place: Place
    target: tuple[Axis, ...]  # where its elements go in the place. A reduction has axes with no stride
    offset: int = 0
    makes: int | None = None  # the node whose place it writes


class Resolved(NamedTuple):
    """A task in a nest of loops of these `sizes`."""

    task: Task
    sizes: tuple[int, ...]
    target: Strided
    reads: set[tuple[int, Strided | None]]  # the nodes that it loads. A table that it indexes has None
    cost: int  # about the instructions for one vector, without loads and stores
    functions: int  # how many of its operations are not cheap

    @property
    def reduces(self) -> bool:
        return self.task.how in ("sum", "max")


class Unviewable(Exception):
    """No strides along these loops describe the view `index`, so it needs a place of its own."""

    def __init__(self, index: int) -> None:
        self.index = index


class _Split(Exception):
    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes = sizes


def tasks_of(nodes: Sequence[Node], job: Job) -> list[Task]:
    op, args, _, _, detail = node = nodes[job.node]
    if job.how != "compute":
        return [Task(job.how, job.node, job.place, ((node.size, 1),))]
    if op in ("sum", "max"):
        shape, kept = nodes[args[0]].shape, iter(dense_strides(node.shape))
        target = tuple([(size, 0 if axis in detail else next(kept)) for axis, size in enumerate(shape)])
        return [Task(op, args[0], job.place, target, 0, job.node)]
    if op != "cat":
        return [Task("compute", job.node, job.place, ((node.size, 1),), 0, job.node)]
    tasks, at = [], 0
    for piece in args:
        width = nodes[piece].size // detail
        tasks.append(Task("set", piece, job.place, ((detail, node.size // detail), (width, 1)), at, job.node))
        at += width
    return tasks if job.piece is None else [tasks[job.piece]]


@functools.lru_cache(4096)
def _through(sizes: tuple[int, ...], access: Strided, axes: tuple[Axis, ...], offset: int) -> Strided | _Split | None:
    if (found := composed(list(zip(sizes, access.strides, strict=True)), access.offset, axes)) is None:
        return None
    if any(len(factors) > 1 for factors in found[0]):
        return _Split(tuple([size for size, _ in chain(*found[0])]))
    return Strided(tuple([factors[0][1] for factors in found[0]]), found[1] + offset)


def through(nodes: Sequence[Node], index: int, sizes: tuple[int, ...], access: Strided) -> Strided:
    """The access to the argument of a ``view``, or to the table of a ``take``, from that to the node."""
    op, _, shape, _, detail = nodes[index]
    found = _through(
        sizes, access, tuple(zip(shape, detail.strides, strict=True)), detail.offset if op == "view" else 0
    )
    if not isinstance(found, Strided):
        raise Unviewable(index) if found is None else _Split(found.sizes)
    return found


def whole(sizes: Sequence[int]) -> Strided:
    return Strided(dense_strides(sizes), 0)


def resolved(
    nodes: Sequence[Node], placed: Container[int], task: Task, sizes: tuple[int, ...] | None = None
) -> Resolved:
    """In the coarsest loops that refine `sizes`, or a single loop."""
    sizes = tuple([size for size in (sizes or (nodes[task.node].size,)) if size > 1])
    while True:
        try:
            return _resolved_in(nodes, placed, task, sizes)
        except _Split as finer:
            sizes = finer.sizes


def _resolved_in(nodes: Sequence[Node], placed: Container[int], task: Task, sizes: tuple[int, ...]) -> Resolved:
    target = _through(sizes, whole(sizes), task.target, task.offset)
    if not isinstance(target, Strided):
        raise Unviewable(task.node) if target is None else _Split(target.sizes)
    reads, seen, todo = set[tuple[int, Strided | None]](), set(), [(task.node, whole(sizes))]
    cheap = functions = 0
    while todo:
        index, access = use = todo.pop()
        op, args = nodes[index][:2]
        if use in seen:
            continue
        seen.add(use)
        if op == "operand" or (index in placed and (task.how, task.node) != ("compute", index)):
            reads.add(use)
        elif op == "view":
            todo.append((args[0], through(nodes, index, sizes, access)))
        elif op == "take":
            reads |= {(args[0], None), (index, through(nodes, index, sizes, access))}
            todo.append((args[1], access))
        else:
            todo += [(arg, access) for arg in args]
            cheap, functions = cheap + (op in CHEAP), functions + bool(args and op not in CHEAP)
    return Resolved(task, sizes, target, reads, cheap + _FUNCTION_COST * functions, functions)


@dataclass
class Nest:
    """Tasks that take the same elements in turn."""

    sizes: tuple[int, ...]
    once: bool  # whether it is for the first lane alone
    reduced: tuple[int, ...] = ()  # the loops that its reductions go over
    tasks: list[Resolved] = field(default_factory=list)


class Merged:
    """The `nests` of a stage, and the nodes that must be `stored` because a later nest reads them."""

    def __init__(self, nodes: Sequence[Node], placed: Container[int], jobs: Sequence[Job]) -> None:
        self.nodes, self.placed = nodes, placed
        self.nests: list[Nest] = []
        self.stored: set[int] = set()
        self._written: dict[int, list[tuple[int, Resolved]]] = defaultdict(list)  # by node: each nest that writes to it
        for task in (task for job in jobs for task in tasks_of(nodes, job)):
            self._add(resolved(nodes, placed, task))

    def _writers(self, own: Resolved) -> list[tuple[int, int, bool]]:
        """Each node that the task reads, a nest that writes those elements, and whether it does so in step with it."""
        found = []
        for node, access in own.reads:
            for position, writer in self._written[node]:
                low, high = extent(zip(writer.sizes, writer.target.strides, strict=True), writer.target.offset)
                first, last = (
                    (low, high)
                    if access is None
                    else extent(zip(own.sizes, access.strides, strict=True), access.offset)
                )
                if first <= high and low <= last and node != own.task.makes:
                    found.append(
                        (node, position, (writer.sizes, writer.target, writer.reduces) == (own.sizes, access, False))
                    )
        return found

    def _fitted(self, own: Resolved, position: int) -> Resolved | None:
        """The task as a part of this nest, or None if it cannot be one."""
        nest = self.nests[position]
        if nest.once != (own.task.how == "once") or math.prod(nest.sizes) != math.prod(own.sizes):
            return None
        if nest.sizes != own.sizes:
            try:
                own = resolved(self.nodes, self.placed, own.task, nest.sizes)
            except Unviewable:
                return None
            if own.sizes != nest.sizes or nest.sizes[-1] % _WHOLE_VECTORS:
                return None
        if own.reduces and nest.reduced not in ((), _reduced_loops(own)):
            return None
        return (
            own if all(at < position or (at == position and in_step) for _, at, in_step in self._writers(own)) else None
        )

    def _add(self, own: Resolved) -> None:
        """Put it into the first nest in which all that it reads is ready."""
        earliest = max((position for _, position, _ in self._writers(own)), default=0)
        for position in range(earliest, len(self.nests)):
            if (fitted := self._fitted(own, position)) is not None:
                own = fitted
                break
        else:
            position = len(self.nests)
            self.nests.append(Nest(own.sizes, own.task.how == "once"))
        nest = self.nests[position]
        nest.tasks.append(own)
        nest.reduced = _reduced_loops(own) if own.reduces else nest.reduced
        self.stored.update(node for node, at, _ in self._writers(own) if at != position)
        if own.task.makes is not None:
            self._written[own.task.makes].append((position, own))


def _reduced_loops(own: Resolved) -> tuple[int, ...]:
    return tuple([axis for axis, stride in enumerate(own.target.strides) if not stride])
