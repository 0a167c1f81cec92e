"""What every renderer of a program shares: which values go on the tape, and which need not wait for the step before.

The tape is ``[time, batch, width]``. A step's row holds its entering state, its input, its noise, its two flags, and
the values of the forward pass that the backward pass reads. No such value is ever computed again from a weight.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from .program import CHEAP, REARRANGING, Program, needed_for

LINE = 16  # floats in a cache line, and in the widest vector


@dataclass(frozen=True, eq=False)
class Schedule:
    program: Program
    forward: tuple[int, ...]  # the nodes of the forward pass, in order
    ahead: frozenset[int]  # those that do not depend on the state, and so can be computed for many steps at once
    columns: dict[int, int]  # where on the tape each node is that is kept there
    state: int  # more columns of the tape
    x: int
    noise: int
    start: int
    real: int
    width: int
    backward: tuple[int, ...]  # the nodes that the backward pass computes, in order
    varying: frozenset[int]  # those that depend on the cotangents
    deferred: frozenset[int]  # those that are linear and serve only dx: they can take many steps and lanes at once
    gathered: tuple[int, ...]  # the varying nodes whose sums over the lanes make the deferred nodes and the sums
    forward_operands: tuple[int, ...]
    backward_operands: tuple[int, ...]


@functools.lru_cache(256)
def schedule_of(program: Program) -> Schedule:
    nodes = program.nodes
    ends = [end for end in (program.dx, program.dstate) if end is not None]
    summed = [arg for each in program.sums for arg in each.args]
    wanted = {*ends, *summed, *(arg for node in nodes[program.boundary :] for arg in node.args)}
    saved = _saved(program, sorted(index for index in wanted if index < program.boundary))
    saved = saved if program.saved is None else list(program.saved)
    forward = needed_for(nodes, [program.y, program.after, *saved])

    sizes = {"state": program.state, "x": program.inputs, "noise": program.noise, "start": 1, "real": 1}
    widths: dict[Any, int] = {**sizes, **{index: nodes[index].width for index in saved}}
    # Wide values start a cache line, as does a product, which is written in whole vectors.
    lined = {key for key, width in widths.items() if width > LINE // 2 or (key in saved and nodes[key].op == "product")}
    places, at = {}, 0
    for key in sorted(widths, key=lambda key: key not in lined):
        places[key], at = at, at + (whole_lines(widths[key]) if key in lined else widths[key])
    columns = {index: places[index] for index in saved}
    for index, node in enumerate(nodes):
        if node.op in sizes:
            columns[index] = places[node.op] + (node.detail or 0)

    backward = needed_for(nodes, [*ends, *summed], columns)
    varying = program.depending_on("dy", "dstate")
    deferred = _deferred(program, varying, summed)
    gathered = {*summed, *ends[:1], *(arg for index in deferred for arg in nodes[index].args)} - deferred
    used = [{each for index in part if (each := nodes[index].operand) is not None} for part in (forward, backward)]
    return Schedule(
        program,
        tuple(forward),
        frozenset(forward) - program.depending_on("state"),
        columns,
        **{name: places[name] for name in sizes},
        width=whole_lines(at),
        backward=tuple(backward),
        varying=frozenset(varying),
        deferred=frozenset(deferred),
        gathered=tuple(sorted(gathered & varying)),
        forward_operands=tuple(sorted(used[0])),
        backward_operands=tuple(sorted(used[1])),
    )


def whole_lines(count: int) -> int:
    return -(-count // LINE) * LINE


def _saved(program: Program, wanted: list[int]) -> list[int]:
    """The forward nodes to keep, so that the `wanted` ones follow from them in a few cheap operations."""
    nodes, saved = program.nodes, set[int]()

    def is_weight(index: int) -> bool:
        node = nodes[index]
        if node.op == "operand":
            return program.operands[node.detail].kind != "number"
        return node.op in REARRANGING and any(map(is_weight, node.args))

    def at_hand(index: int, depth: int = 3) -> bool:
        node = nodes[index]
        if index in saved or not node.args:
            return True
        if node.op in ("slice", "cat") or (node.op == "repeat" and node.detail == node.width):
            return all(at_hand(arg, depth) for arg in node.args)
        return (
            node.op in CHEAP and depth > 0 and all(not is_weight(arg) and at_hand(arg, depth - 1) for arg in node.args)
        )

    def keep(index: int) -> None:
        if at_hand(index):
            return
        if nodes[index].op in ("cat", "repeat", "gather"):
            for arg in nodes[index].args:
                keep(arg)
        else:
            saved.add(index)

    for index in wanted:
        keep(index)
    return sorted(saved)


def _deferred(program: Program, varying: set[int], summed: list[int]) -> set[int]:
    nodes = program.nodes
    if program.dx is None or program.dstate is None:
        return set()
    in_loop, found = set(needed_for(nodes, [program.dstate, *summed])), set[int]()
    for index in reversed(needed_for(nodes, [program.dx])):
        node = nodes[index]
        linear = node.op in ("product", "add", "slice", "cat") and all(arg in varying for arg in node.args)
        if linear and index not in in_loop:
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

    def open_at(self, step: int) -> range:
        return range(max(step, self.lowest), min(self.steps, step + self.window))
