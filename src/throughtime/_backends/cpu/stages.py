"""Cuts a program into stages at its products and calls, and decides which values get a place in memory.

A value with no place is computed where it is used, inside the loops of the job that uses it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._ir.program import CHEAP, MAPS, Program, columns_for, needed_for
from ..._ir.schedule import LINE, Schedule, whole_lines
from .loops import Job, Merged, Place, Space, Unviewable, resolved, tasks_of

_ON_THE_STACK = 2**13  # columns of a stage's own values. More of them go to the frame
_DEEPEST = 64  # operations in a chain that are computed where they are used

Time = tuple[int, int]  # a section, and a turn in it. Each turn runs its products and calls, and then generated code
_NEVER = 3, 0


class Code(NamedTuple):
    merged: Merged
    local: int  # the columns that it takes on the stack


class Product(NamedTuple):
    node: int
    out_at: int
    in_at: int


class Called(NamedTuple):
    """A call. Its arguments and results lie in the frame, except for an operand that it takes as it is."""

    node: int
    inputs: list[int | None]
    results: dict[int, int]  # the column of each node that is one of its results


class Summed(NamedTuple):
    """A sum of the kind ``call``, from pending rows into the totals."""

    position: int
    inputs: list[int | None]
    at: int


Stage = Code | Product | list[Called] | list[Summed]


class Memory:
    """Hands out places in one space, in whole cache lines."""

    def __init__(self, space: Space, used: int = 0) -> None:
        self.space, self.used = space, used
        self._lent: dict[int, dict[Place, Time]] = defaultdict(dict)  # by width: when each place is last read

    def take(self, width: int) -> Place:
        self.used += whole_lines(width)
        return Place(self.space, self.used - whole_lines(width))

    def lend(self, width: int, first: Time, last: Time) -> Place:
        """A place for so long. One that has been used before is likely to be in the cache."""
        lent = self._lent[whole_lines(width)]
        place = next((place for place, until in lent.items() if until < first), None) or self.take(width)
        lent[place] = last
        return place

    @property
    def pitch(self) -> int:
        """An odd number of cache lines, to spread rows over the cache's sets."""
        return self.used | LINE


@dataclass
class Pass:
    """Nodes that run on the same frames, in one or more sections."""

    program: Program
    frame: Memory
    places: dict[int, Place]  # what is there beforehand, and then all that has a place
    sections: list[list[Stage]] = field(default_factory=lambda: [[], [], []])

    def place_of(self, index: int) -> Place | None:
        node = self.program.nodes[index]
        if index not in self.places and node.is_stretch and (whole := self.place_of(node.args[0])) is not None:
            return whole.plus(node.detail.offset * columns_for(node.dtype, self.program.dtype))
        return self.places.get(index)

    def _holder(self, index: int) -> int:
        """The node that holds this one's elements side by side."""
        node = self.program.nodes[index]
        return self._holder(node.args[0]) if node.is_stretch and index not in self.places else index

    def lay_out(
        self,
        order: Sequence[int],
        results: Sequence[Sequence[int]],
        targets: dict[int, Place],
        extras: Sequence[Job] = (),
        section_of: Callable[[int], int] = lambda _: 0,
    ) -> list[int]:
        """Plan the nodes of `order`. Those in `targets` go there.

        The nodes of each of `results` end up side by side in the frame. Returns where.
        """
        program, nodes, targets, jobs = self.program, self.program.nodes, dict(targets), list(extras)
        found = [self._side_by_side(ends, order, targets, jobs) if len(ends) != 1 else -1 for ends in results]
        heavy = [index for index in order if nodes[index].op in ("product", "call")]
        given = [arg for index in heavy for arg in nodes[index].args if not program.is_argument(arg)]
        framed = {self._holder(index) for index in (*given, *(ends[0] for ends in results if len(ends) == 1))}
        placed = self._placed(order, {*framed, *targets}, jobs)

        time = self._times(order, section_of)
        # Each piece of a ``cat`` is written as soon as it is ready.
        parts: list[tuple[int, int | None, Time, tuple[int, ...]]] = []
        for index in placed:
            op, args = nodes[index][:2]
            pieces = [(index, piece, time[arg], (arg,)) for piece, arg in enumerate(args) if op == "cat"]
            parts += pieces or [(index, None, time[index], args)]
        framed |= {index for index, _, when, _ in parts if when != time[index]}
        born = {index: when for index, _, when, _ in sorted(parts, key=lambda part: part[2])[::-1]}
        last: dict[int, Time] = {}
        for when, args in sorted([*(part[2:] for part in parts), *((time[job.node], (job.node,)) for job in jobs)]):
            last |= dict.fromkeys(self._reads(args, placed), when)
        framed |= {index for index, when in last.items() if when != time[index]}
        last |= dict.fromkeys(self._reads([ends[0] for ends in results if len(ends) == 1], placed), _NEVER)
        stacks: dict[Time, Memory] = defaultdict(lambda: Memory("local"))
        for index in sorted(placed, key=born.__getitem__):
            own, width = stacks[time[index]], program.width(index)
            if index in targets:
                self.places[index] = targets[index]
            elif index in framed or nodes[index].op in ("product", "result") or own.used + width > _ON_THE_STACK:
                # A call reads the frames of padding too, and must not find another value's bits there.
                until = _NEVER if program.calls else last.get(index, time[index])
                self.places[index] = self.frame.lend(width, born[index], until)
            else:
                self.places[index] = own.take(width)

        code: dict[Time, list[Job]] = defaultdict(list)
        for index, piece, when, _ in parts:
            if nodes[index].op not in ("product", "result"):
                code[when].append(Job("compute", index, self.places[index], piece))
        copies: dict[int, Place] = {}

        def in_frame(index: int) -> int:
            """A value that lies elsewhere is copied."""
            if (place := self.place_of(index)) is not None and place.space == "frame":
                return place.at
            if index not in copies:
                copies[index] = self.frame.take(program.width(index))
                jobs.append(Job("set", index, copies[index]))
            return copies[index].at

        between: dict[Time, list[Product | Called]] = defaultdict(list)
        for index in heavy:
            inputs = [None if program.is_argument(arg) else in_frame(arg) for arg in nodes[index].args]
            made = {each: self.places[each].at for each in placed if nodes[each][:2] == ("result", (index,))}
            step = Called(index, inputs, made) if nodes[index].op == "call" else None
            between[time[index]].append(step or Product(index, self.places[index].at, inputs[0] or 0))
        found = [in_frame(ends[0]) if len(ends) == 1 else at for ends, at in zip(results, found, strict=True)]
        for job in jobs:
            code[time[job.node]].append(job)
        for when in sorted({*code, *between}):
            stages, calls = self.sections[when[0]], [each for each in between[when] if isinstance(each, Called)]
            stages += [each for each in between[when] if isinstance(each, Product)]
            stages += [calls] if calls else []
            stages += [Code(Merged(nodes, self.places, code[when]), stacks[when].used)] if code[when] else []
        return found

    def _times(self, order: Sequence[int], section_of: Callable[[int], int]) -> list[Time]:
        """When each node is computed: as late as delays nothing else, so that values wait as little as they can."""
        nodes = self.program.nodes
        time = [(section_of(index), 0) for index in range(len(nodes))]
        turns = {index: int(nodes[index].op in ("product", "call")) for index in order}

        def after_arguments() -> None:
            for index in order:
                section, turn = max([(time[index][0], 0), *(time[arg] for arg in nodes[index].args)])
                time[index] = max(time[index], (section, turn + turns[index]))

        after_arguments()
        due: dict[int, Time] = {}
        for index in reversed(order):
            op, args = nodes[index][:2]
            if op not in ("call", "result") and index in due and due[index][0] == time[index][0]:
                time[index] = due[index]
            for arg in args if op != "cat" or index in due else ():  # the pieces of a result need not meet
                due[arg] = min(due.get(arg, _NEVER), (time[index][0], time[index][1] - turns[index]))
        after_arguments()
        return time

    def _side_by_side(
        self, ends: Sequence[int], order: Sequence[int], targets: dict[int, Place], jobs: list[Job]
    ) -> int:
        """Find room for these nodes. Each is computed there if it has no other place, and copied there if it has."""
        program, nodes = self.program, self.program.nodes
        room = self.frame.take(sum(map(program.width, ends)))
        for index, at in program.side_by_side(ends):
            base = self._holder(index) if nodes[self._holder(index)].size == nodes[index].size else index
            if base in order and base not in targets and nodes[base].args and nodes[base].op != "product":
                targets[base] = room.plus(at)
            else:
                jobs.append(Job("set", index, room.plus(at)))
        return room.at

    def _placed(self, order: Sequence[int], required: set[int], jobs: Sequence[Job]) -> list[int]:
        """The nodes that need a place, or that would be computed more than once without one."""
        nodes, nowhere = self.program.nodes, Place("frame", 0)
        while True:
            found = self._in_demand(order, set(required), [job.node for job in jobs])
            placed = {*found, *self.places}
            own = [Job("compute", index, nowhere) for index in found if nodes[index].op not in ("product", "result")]
            try:
                for task in (task for job in (*own, *jobs) for task in tasks_of(nodes, job)):
                    resolved(nodes, placed, task)
            except Unviewable as view:
                required = {*required, view.index}
            else:
                return found

    def _in_demand(self, order: Sequence[int], required: set[int], used: Iterable[int]) -> list[int]:
        nodes, found, demand, depth = self.program.nodes, [], Counter[int](), Counter[int]()
        for index in used:
            demand[index] += nodes[index].size
        for index in reversed(order):
            (op, args), size = nodes[index][:2], nodes[index].size
            if not args and op != "call":
                continue
            loose = op in (*MAPS, "view", "take")
            repeated = op != "view" and demand[index] > size * (1 + self._trivial(index))
            if index in required or not loose or repeated or (depth[index] > _DEEPEST and op != "view"):
                found += [index] * (op != "call")
                demand[index], depth[index] = size, 0
            if op == "take":
                required.add(args[0])
            for arg in args:
                demand[arg] += demand[index] if loose else nodes[arg].size
                depth[arg] = max(depth[arg], depth[index] + 1)
        return found[::-1]

    def _trivial(self, index: int) -> bool:
        """Whether computing it twice costs no more than storing it and loading it twice."""
        nodes = self.program.nodes
        args = (nodes[arg].args[0] if nodes[arg].op == "view" else arg for arg in nodes[index].args)
        return nodes[index].op in CHEAP and all(arg in self.places or not nodes[arg].args for arg in args)

    def _reads(self, args: Iterable[int], placed: Sequence[int]) -> set[int]:
        """The placed nodes that evaluating `args` loads."""
        nodes = self.program.nodes
        inlined = needed_for(nodes, args, [*placed, *self.places])
        return {*args, *(arg for index in inlined for arg in nodes[index].args)}.intersection(placed)


class Layout:
    """The passes of a program, and the places that the time loop must know."""

    def __init__(self, schedule: Schedule) -> None:
        program, nodes = schedule.program, schedule.program.nodes
        self.schedule, frame = schedule, Memory("frame", schedule.width)
        self.noise_at = frame.take(program.noise).at
        places = {index: Place("frame", at) for index, at in schedule.columns.items()}
        saved = {index: Place("tape", places.pop(index).at) for index in schedule.saved}
        noise = [index for index, node in enumerate(nodes) if node.op == "noise"]
        places |= {index: Place("frame", self.noise_at + nodes[index].detail) for index in noise}
        self.forward = Pass(program, frame, places)
        copied = [index for index in saved if nodes[index].op in ("noise", "product", "result")]
        extras = [Job("set", index, saved.pop(index)) for index in copied]
        extras += [Job("flag", index, Place("totals", 0)) for index in program.faults]
        self.y_at, self.after_at = self.forward.lay_out(
            [index for index in schedule.forward if index not in places],
            (program.y, program.after),
            saved,
            extras,
            lambda index: 0 if index in schedule.ahead else 2 if index in schedule.behind else 1,
        )

        self.backward = Pass(program, Memory("frame"), {i: Place("tape", at) for i, at in schedule.columns.items()})
        self.deferred = Pass(program, Memory("frame"), {})  # its frames are the pending rows
        self.dy_at, self.dstate_at = (self.backward.frame.take(width).at for width in (program.outputs, program.state))
        self.before_at = self.dx_at = 0
        self.totals, self.row_sums = Memory("totals"), Memory("row sums")
        spaces = {"total": self.totals, "rows": self.row_sums}
        self.sums = {i: spaces[each.kind].take(each.size) for i, each in enumerate(program.sums) if each.kind in spaces}
        self.added = self.totals.used  # by generated code. Calls add to the sums that follow
        self.sums |= {i: self.totals.take(each.size) for i, each in enumerate(program.sums) if each.kind == "call"}
        self.settling: list[Stage] = []
        if program.dstate:
            self._lay_out_backward()

    def _lay_out_backward(self) -> None:
        schedule, backward, deferred = self.schedule, self.backward, self.deferred
        program, nodes, sums = schedule.program, schedule.program.nodes, schedule.program.sums
        given = {"dy": self.dy_at, "dstate": self.dstate_at}
        backward.places |= {i: Place("frame", given[n.op] + n.detail) for i, n in enumerate(nodes) if n.op in given}
        direct = [i for i, each in enumerate(sums) if each.kind in ("total", "rows")]
        waiting = {index for index in schedule.gathered if index in program.dx or not program.is_shared(index)}
        waiting = {index for index in waiting if nodes[index].op != "literal"}
        waiting |= {arg for i, each in enumerate(sums) if i not in direct for arg in each.args}
        waiting = {index for index in waiting if not program.is_argument(index)}
        deferred.places = {index: deferred.frame.take(program.width(index)) for index in sorted(waiting)}
        extras = [Job("add", sums[i].args[0], self.sums[i]) for i in direct]
        for index, place in deferred.places.items():
            extras.append(Job("lanes" if index in schedule.varying else "once", index, Place("pending", place.at)))
        order = needed_for(nodes, [*program.dstate, *(job.node for job in extras)], backward.places)
        (self.before_at,) = backward.lay_out(order, [program.dstate], {}, extras)
        calls = [
            Summed(i, [deferred.places[arg].at if arg in waiting else None for arg in each.args], self.sums[i].at)
            for i, each in enumerate(sums)
            if each.kind == "call"
        ]
        self.settling = [calls] if calls else []
        (self.dx_at,) = deferred.lay_out(needed_for(nodes, program.dx, deferred.places), [program.dx], {})
