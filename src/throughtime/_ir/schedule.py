"""What every backend shares: which values go on the tape, and which need not wait for the step before.

The tape is ``[time, batch, width]``. A step's row holds its entering state, its input, its two flags, and the values of
the forward pass that the backward pass reads. No such value is ever computed again from a weight.
"""

import functools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from .program import CHEAP, REARRANGING, Program, downstream, is_integer, needed_for

LINE = 16  # columns in a cache line of float32, and in the widest vector


@dataclass(frozen=True, eq=False)
class Schedule:
    program: Program
    forward: tuple[int, ...]  # the nodes of the forward pass, in order
    ahead: frozenset[int]  # those that do not depend on the state, and so can be computed for many steps at once
    behind: frozenset[int]  # products and calls on which no state depends, with what follows from them: likewise
    saved: tuple[int, ...]  # those that are computed and kept on the tape
    columns: dict[int, int]  # where on the tape they are, and the nodes that the step is given
    state: int  # more columns of the tape
    x: int
    start: int
    real: int
    width: int
    backward: tuple[int, ...]  # the nodes that the backward pass computes, in order
    varying: frozenset[int]  # those that depend on the cotangents
    deferred: frozenset[int]  # those that are linear and serve only dx: they can take many steps and lanes at once
    gathered: tuple[int, ...]  # the nodes from whose sums over the lanes the deferred nodes and dx follow
    forward_operands: tuple[int, ...]
    backward_operands: tuple[int, ...]

    @functools.cached_property
    def elements(self) -> int:
        """Of all values of one row at one step."""
        return sum(node.size for node in self.program.nodes if node.op not in ("view", "operand"))

    @functools.cached_property
    def integer_columns(self) -> list[int]:
        """Those of the tape that hold the bits of integers."""
        program = self.program
        places = [
            *self.columns.items(),
            *((index, self.state + at) for index, at in program.side_by_side(program.after)),
        ]
        held = [range(at, at + program.width(index)) for index, at in places if is_integer(program.nodes[index].dtype)]
        return sorted({column for columns in held for column in columns})


_schedules = WeakValueDictionary[Program, Schedule]()


def schedule_of(program: Program) -> Schedule:
    """The same object for equal programs, for as long as anything uses it. Their steps can then share a tape."""
    return _schedules.get(program) or _schedules.setdefault(program, _scheduled(program))


def _scheduled(program: Program) -> Schedule:
    nodes, summed = program.nodes, [arg for each in program.sums for arg in each.args]
    ends = [*program.dx, *program.dstate, *summed]
    saved = _saved(program, ends) if program.saved is None else program.saved
    forward = needed_for(nodes, [*program.y, *program.after, *saved, *program.faults])
    drawing = [index for index in forward if nodes[index].op == "call" and nodes[index].detail.draw]
    in_turn = downstream(nodes, [*drawing, *(index for index in forward if nodes[index].op == "state")])
    feeding = set(needed_for(nodes, [*program.after, *drawing]))
    heavy = [index for index in in_turn.intersection(forward) - feeding if nodes[index].op in ("product", "call")]

    sizes = {"state": program.state, "x": program.inputs, "start": 1, "real": 1}
    widths: dict[Any, int] = {**sizes, **{index: program.width(index) for index in saved}}
    # Wide values start a cache line, as does a product, which is written in whole vectors.
    lined = {key for key, width in widths.items() if width > LINE // 2 or (key in saved and nodes[key].op == "product")}
    places, at = {}, 0
    for key in sorted(widths, key=lambda key: key not in lined):
        places[key], at = at, at + (whole_lines(widths[key]) if key in lined else widths[key])
    columns = {index: places[index] for index in saved}
    columns |= {index: places[node.op] + node.detail for index, node in enumerate(nodes) if node.op in sizes}

    backward, varying = needed_for(nodes, ends, columns), program.depending_on("dy", "dstate")
    deferred = _deferred(program, varying, summed)
    used = [{each for index in part if (each := nodes[index].operand) is not None} for part in (forward, backward)]
    return Schedule(
        program=program,
        forward=tuple(forward),
        ahead=frozenset(forward) - in_turn,
        behind=frozenset(downstream(nodes, heavy).intersection(forward)),
        saved=saved,
        columns=columns,
        **{name: places[name] for name in sizes},
        width=whole_lines(at),
        backward=tuple(backward),
        varying=frozenset(varying),
        deferred=frozenset(deferred),
        gathered=tuple(sorted({*program.dx, *(arg for index in deferred for arg in nodes[index].args)} - deferred)),
        forward_operands=tuple(sorted(used[0])),
        backward_operands=tuple(sorted(used[1])),
    )


def whole_lines(count: int) -> int:
    return -(-count // LINE) * LINE


def _saved(program: Program, ends: Collection[int]) -> tuple[int, ...]:
    """The forward nodes to keep, so that those that `ends` need follow from them in a few cheap operations."""
    nodes, saved, forward = program.nodes, set[int](), set(range(program.boundary))
    for index, node in enumerate(nodes):
        if node.op == "view" and node.args[0] in forward:
            forward.add(index)
    wanted = forward & {*ends, *(arg for index in needed_for(nodes, ends, forward) for arg in nodes[index].args)}
    viewed: dict[int, int] = defaultdict(int)  # how many of a node's elements are wanted
    for index in wanted:
        viewed[nodes[index].args[0] if nodes[index].op == "view" else index] += nodes[index].size

    def is_weight(index: int) -> bool:
        node = nodes[index]
        if node.op == "operand":
            return program.operands[node.detail].kind != "number"
        return node.op in (*REARRANGING, "cast") and any(map(is_weight, node.args))

    def at_hand(index: int, depth: int = 3) -> bool:
        op, args = nodes[index][:2]
        if index in saved or (not args and op not in ("noise", "call")):
            return True
        if op in REARRANGING:
            return all(at_hand(arg, depth) for arg in args)
        depth -= op != "cast"
        return op in CHEAP and depth >= 0 and all(not is_weight(arg) and at_hand(arg, depth) for arg in args)

    def keep(index: int) -> None:
        op, args, _, _, detail = nodes[index]
        if at_hand(index):
            return
        if op == "cat" or (op == "view" and not (0 < viewed[args[0]] < nodes[args[0]].size and all(detail.strides))):
            for arg in args:
                keep(arg)
        else:
            saved.add(index)

    for index in sorted(wanted, key=lambda index: nodes[index].args[0] if nodes[index].op == "view" else index):
        keep(index)
    return tuple(sorted(saved))


def _deferred(program: Program, varying: set[int], summed: list[int]) -> set[int]:
    nodes = program.nodes
    in_loop, found, terms = set(needed_for(nodes, [*program.dstate, *summed])), set[int](), set[int]()
    for index in reversed(needed_for(nodes, program.dx)):
        node = nodes[index]
        linear = node.op in ("product", "add", *REARRANGING) and all(arg in varying for arg in node.args)
        if node.op == "sum" and index in varying and nodes[node.args[0]].op == "mul":  # a product, written out
            linear = any(map(program.is_shared, nodes[node.args[0]].args))
            terms.update(node.args if linear else ())
        if (linear or index in terms) and index not in in_loop:
            found.add(index)
        else:
            in_loop.update(node.args)
    return found


class Lanes(NamedTuple):
    """Which cotangents are in flight at each step of a backward pass.

    Under a sliding window, each output's cotangent goes back in a lane of its own, numbered by the output's step. Lanes
    whose windows reach the first step never close, and if the backward pass is linear they share one lane.
    Lane ``i`` is kept in slot ``i % slots`` of the flight, ``[slots, batch, state]``.
    """

    steps: int
    outputs: int  # how many of the last steps have a cotangent of their own
    window: int
    lowest: int  # the number of the first lane
    slots: int  # how many lanes are open at once
    earliest: int  # the first step that any lane reaches

    @classmethod
    def of(cls, steps: int, outputs: int, window: int | None, linear: bool) -> "Lanes":
        reach = steps if window is None else min(window, steps)
        lowest = max(steps - max(outputs, 1), reach - 1 if linear or window is None else 0)
        return cls(steps, outputs, reach, lowest, min(reach, steps - lowest), max(0, lowest - reach + 1))

    @property
    def single(self) -> bool:
        """Whether all cotangents share one lane, so that every step is treated alike."""
        return self.lowest == self.steps - 1

    def open_at(self, step: int) -> range:
        return range(max(step, self.lowest), min(self.steps, step + self.window))
