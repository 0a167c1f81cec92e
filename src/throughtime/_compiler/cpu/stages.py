"""Cuts a program into stages at its products, and decides which values get a place in memory.

A value with no place is computed where it is used, inside the loop of the job that uses it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..program import CHEAP, PRIMITIVES, Node, needed_for
from ..schedule import LINE, Schedule, whole_lines

Space = Literal["frame", "tape", "pending", "totals", "local"]  # "local" lasts for one row of one stage


class Place(NamedTuple):
    """Where a value lies in memory: `at` floats into one of the spaces."""

    space: Space
    at: int
    roomy: bool = True  # whether whole vectors may be written to it

    def plus(self, offset: int, roomy: bool = False) -> "Place":
        return Place(self.space, self.at + offset, roomy and self.roomy)


class Job(NamedTuple):
    """One thing to do with a node's value and a place.

    ``compute`` evaluates the node into its own place. The others copy its value elsewhere: ``set`` stores it, ``add``
    adds it, ``lanes`` sums it over the lanes, and ``once`` stores it for the first lane only.
    """

    how: Literal["compute", "set", "add", "lanes", "once"]
    node: int
    place: Place


class Product(NamedTuple):
    node: int
    out_at: int
    in_at: int


Stage = list[Job] | Product


class Memory:
    """Hands out places in one space, in whole cache lines."""

    def __init__(self, space: Space, used: int = 0) -> None:
        self.space, self.used = space, used

    def take(self, width: int) -> Place:
        self.used += whole_lines(width)
        return Place(self.space, self.used - whole_lines(width))

    @property
    def pitch(self) -> int:
        """An odd number of cache lines, to spread rows over the cache's sets, with one to spare for whole loads."""
        return (self.used + LINE) | LINE


@dataclass
class Pass:
    """Nodes that run on the same frames, in one or more sections."""

    nodes: Sequence[Node]
    frame: Memory
    places: dict[int, Place]  # what is there beforehand, and then all that has a place
    local: Memory = field(default_factory=lambda: Memory("local"))
    sections: list[list[Stage]] = field(default_factory=list)

    def place_of(self, index: int) -> Place | None:
        node = self.nodes[index]
        if index not in self.places and node.op == "slice" and (whole := self.place_of(node.args[0])) is not None:
            return whole.plus(node.detail)
        return self.places.get(index)

    def lay_out(
        self,
        order: Sequence[int],
        results: Sequence[int],
        targets: dict[int, Place],
        extras: Sequence[Job] = (),
        section_of: Callable[[int], int] = lambda _: 0,
    ) -> list[int]:
        """Plan the nodes of `order`. Those in `targets` go there. Returns where in the frame each of `results` is."""
        nodes = self.nodes
        operands = [nodes[index].args[0] for index in order if nodes[index].op == "product"]
        framed = {_whole(nodes, index) for index in (*results, *operands)}
        placed = self._placed(order, {*framed, *targets}, [job.node for job in extras])
        # Even times are those of generated code, and odd ones those of products.
        time: dict[int, tuple[int, int]] = defaultdict(lambda: (0, 0))
        for index in order:
            section, level = max([(section_of(index), 0), *(time[arg] for arg in nodes[index].args)])
            time[index] = section, level + 2 * (nodes[index].op == "product")
        work = [*((index, nodes[index].args) for index in placed), *((job.node, (job.node,)) for job in extras)]
        crossing = {read for user, args in work for read in self._reads(args, placed) if time[read] != time[user]}
        for index in placed:
            shared = index in framed or index in crossing or nodes[index].op == "product"
            self.places[index] = targets.get(index) or (self.frame if shared else self.local).take(nodes[index].width)
        stages: dict[tuple[int, int], list[Job | Product]] = defaultdict(list)
        copies: dict[int, Place] = {}

        def in_frame(index: int) -> int:
            """A value that lies on the tape is copied."""
            if (place := self.place_of(index)) is not None and place.space == "frame":
                return place.at
            if index not in copies:
                copies[index] = self.frame.take(nodes[index].width)
                stages[time[index]].append(Job("set", index, copies[index]))
            return copies[index].at

        for index in placed:
            section, level = time[index]
            if nodes[index].op == "product":
                stages[section, level - 1].append(Product(index, self.places[index].at, in_frame(nodes[index].args[0])))
            else:
                stages[section, level].append(Job("compute", index, self.places[index]))
        for job in extras:
            stages[time[job.node]].append(job)
        found = [in_frame(index) for index in results]
        self.sections = [[], []]
        for (section, level), each in sorted(stages.items()):
            self.sections[section] += each if level % 2 else [each]  # type: ignore[arg-type, list-item]
        return found

    def _placed(self, order: Sequence[int], required: set[int], used: Iterable[int]) -> list[int]:
        """The nodes that need a place, or that would be computed more than once without one."""
        nodes, found = self.nodes, []
        demand = Counter[int]()
        for index in used:
            demand[index] += nodes[index].width
        for index in reversed(order):
            op, args, width, detail = nodes[index]
            if op in ("literal", "operand") and index not in required:
                continue
            loose = op in PRIMITIVES or op == "slice" or (op == "repeat" and detail == width)
            if (
                index in required
                or not loose
                or (op in PRIMITIVES and demand[index] > width * (1 + self._trivial(index)))
            ):
                found.append(index)
                demand[index] = width
            required |= {_whole(nodes, args[0])} if op == "gather" else set()
            for arg in args:
                demand[arg] += demand[index] if loose else nodes[arg].width
        return found[::-1]

    def _trivial(self, index: int) -> bool:
        """Whether computing it twice costs no more than storing it and loading it twice."""
        args = (_whole(self.nodes, arg) for arg in self.nodes[index].args)
        return self.nodes[index].op in CHEAP and all(arg in self.places or not self.nodes[arg].args for arg in args)

    def _reads(self, args: Iterable[int], placed: Sequence[int]) -> set[int]:
        """The placed nodes that evaluating `args` loads."""
        inlined = needed_for(self.nodes, args, [*placed, *self.places])
        return {*args, *(arg for index in inlined for arg in self.nodes[index].args)}.intersection(placed)


def _whole(nodes: Sequence[Node], index: int) -> int:
    return nodes[index].args[0] if nodes[index].op == "slice" else index


class Layout:
    """The passes of a program, and the places that the time loop must know."""

    def __init__(self, schedule: Schedule) -> None:
        program, nodes = schedule.program, schedule.program.nodes
        self.schedule = schedule
        on_tape = {index: Place("frame", at, nodes[index].width > LINE // 2) for index, at in schedule.columns.items()}
        saved = {index: place for index, place in on_tape.items() if nodes[index].args}
        self.forward = Pass(
            nodes, Memory("frame", schedule.width), {i: on_tape[i] for i in on_tape.keys() - saved.keys()}
        )
        order = [index for index in schedule.forward if index not in self.forward.places]
        ends = program.y, program.after
        self.y_at, self.after_at = self.forward.lay_out(order, ends, saved, (), lambda i: i not in schedule.ahead)

        self.backward = Pass(nodes, Memory("frame"), {i: Place("tape", at) for i, at in schedule.columns.items()})
        self.deferred = Pass(nodes, Memory("frame"), {})  # its frames are the pending rows
        self.dy_at, self.dstate_at = (self.backward.frame.take(width).at for width in (program.outputs, program.state))
        self.before_at = self.dx_at = 0
        self.totals = Memory("totals")
        self.total_at = {
            i: self.totals.take(each.width).at for i, each in enumerate(program.sums) if each.kind == "total"
        }
        if program.dx is not None and program.dstate is not None:
            self._lay_out_backward(program.dx, program.dstate)

    def _lay_out_backward(self, dx: int, dstate: int) -> None:
        schedule, backward, deferred = self.schedule, self.backward, self.deferred
        nodes, sums = schedule.program.nodes, schedule.program.sums
        given = {"dy": self.dy_at, "dstate": self.dstate_at}
        backward.places |= {i: Place("frame", given[node.op]) for i, node in enumerate(nodes) if node.op in given}
        waiting = {dx, *(arg for i in schedule.deferred for arg in nodes[i].args)} - schedule.deferred
        waiting |= {arg for each in sums if each.kind != "total" for arg in each.args}
        deferred.places = {index: deferred.frame.take(nodes[index].width) for index in sorted(waiting)}
        extras = [Job("add", sums[i].args[0], Place("totals", at)) for i, at in self.total_at.items()]
        for index, place in deferred.places.items():
            extras.append(Job("lanes" if index in schedule.varying else "once", index, Place("pending", place.at)))
        order = needed_for(nodes, [dstate, *(job.node for job in extras)], backward.places)
        (self.before_at,) = backward.lay_out(order, [dstate], {}, extras)
        (self.dx_at,) = deferred.lay_out(sorted(schedule.deferred), [dx], {})
