"""Merges the jobs of a stage into as few loops as it can, so that values pass from job to job in registers."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..program import CHEAP
from ..schedule import whole_lines
from .stages import Job, Pass, Place

_OWN_LOOP = ("gather", "lookup", "positions")
_FUNCTION_COST = 12  # of a sigmoid or the like, in instructions


class Task(NamedTuple):
    """What a loop does with each vector of `node`: what a `Job` does, or a ``sum`` or ``max`` over the columns."""

    how: Literal["compute", "set", "add", "lanes", "once", "sum", "max"]
    node: int
    place: Place
    makes: int | None = None  # the node whose place it writes
    at: int = 0  # from this column on


@dataclass
class Loop:
    """Tasks that take the same columns in turn. The last, partial vector must come first: see `_tasks`."""

    width: int
    once: bool  # whether it is for the first lane alone
    tasks: list[Task] = field(default_factory=list)
    scalars: list[int] = field(default_factory=list)  # the nodes of width 1 that it reads
    cost: int = 0  # about the instructions for one vector


class Merged:
    """The `steps` of a stage, and the nodes that must be `stored` because a later step reads them."""

    def __init__(self, owner: Pass, jobs: list[Job], lanes: int) -> None:
        self.owner, self.nodes, self._lanes = owner, owner.nodes, lanes
        self.steps: list[Loop | Job] = []
        self.stored: set[int] = set()
        self._written: dict[int, list[tuple[int, range, bool]]] = defaultdict(list)  # step, columns, in a register
        for job in jobs:
            if (tasks := self._tasks(job)) is None:
                for arg in self.nodes[job.node].args:
                    self.stored.update(node for node, _ in self._reads(arg)[0])
                self._written[job.node].append((len(self.steps), range(self.nodes[job.node].width), False))
                self.steps.append(job)
                continue
            earliest = 0
            for task in tasks:
                step = self._add(task, earliest)
                earliest = step if earliest or self.nodes[task.node].width % lanes else 0

    def _tasks(self, job: Job) -> list[Task] | None:
        """None for a job that needs a loop of its own.

        The last vector of a piece of a ``cat`` may spill into the room of the next pieces, which are written later.
        """
        op, args, width, detail = self.nodes[job.node]
        if job.how != "compute":
            return [Task(job.how, job.node, job.place)]
        if op in _OWN_LOOP or (op in ("sum", "max") and width > 1) or (op == "repeat" and detail != width):
            return None
        if op in ("sum", "max"):
            return [Task("sum" if op == "sum" else "max", args[0], job.place, job.node)]
        if op != "cat":
            return [Task("compute", job.node, job.place, job.node)]
        tasks, at = [], 0
        for piece in args:
            size = self.nodes[piece].width
            fits = at + -(-size // self._lanes) * self._lanes <= whole_lines(width)
            tasks.append(Task("set", piece, job.place.plus(at, fits), job.node, at))
            at += size
        return tasks

    def _add(self, task: Task, earliest: int) -> int:
        """Put it into the first loop of its width in which all that it reads is ready."""
        width, once = self.nodes[task.node].width, task.how == "once"
        reads, scalars, cost = self._reads(task.node, task.how == "compute")
        needed = [
            (node, step, in_register and columns == range(at, at + width) if at is not None else False)
            for node, at in reads
            for step, columns, in_register in self._written[node]
            if at is None or (at < columns.stop and columns.start < at + width)
        ]
        earliest = max([earliest, *(step + (not forwarded) for _, step, forwarded in needed)])
        for index in range(earliest, len(self.steps) + 1):
            if index == len(self.steps):
                self.steps.append(Loop(width, once))
            if isinstance(loop := self.steps[index], Loop) and (loop.width, loop.once) == (width, once):
                break
        assert isinstance(loop, Loop)
        loop.tasks.append(task)
        loop.scalars += scalars
        loop.cost += cost + 1
        self.stored.update(node for node, step, _ in needed if step != index)
        if task.makes is not None:
            reduces = task.how in ("sum", "max")
            self._written[task.makes].append((index, range(task.at, task.at + (1 if reduces else width)), not reduces))
        return index

    def _reads(self, top: int, computes: bool = False) -> tuple[set[tuple[int, int | None]], list[int], int]:
        """What evaluating a node takes: the placed nodes that it loads, the nodes of width 1, and its cost.

        A placed node comes with the column at which the loop starts in it, or None if a single column is read.
        """
        reads, scalars, cost, seen = set(), [], 0, set()
        todo: list[tuple[int, int | None]] = [(top, 0)]
        while todo:
            index, at = todo.pop()
            op, args, width, detail = self.nodes[index]
            if width == 1 and at is not None:
                at = None
                scalars += [] if computes and index == top else [index]
            if (index, at) in seen:
                continue
            seen.add((index, at))
            if index in self.owner.places and not (computes and index == top):
                reads.add((index, at))
            elif op == "slice":
                todo.append((args[0], None if at is None else at + detail))
            else:
                todo += [(arg, at) for arg in args]
                cost += 0 if at is None else 1 if op in CHEAP or not args else _FUNCTION_COST
        return reads, scalars, cost
