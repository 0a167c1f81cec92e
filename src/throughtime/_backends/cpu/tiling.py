"""Chooses which loop of a nest runs in the lanes of vectors, and how much of the nest one turn of its body takes."""

import math
from typing import NamedTuple

from .loops import Nest

MOST_SKIP = 4  # the largest stride at which loading a stretch and shuffling it beats loading element by element
_ACROSS_LANES = 6  # instructions that add up the lanes of a vector
_LONG_BODY = 160  # instructions of a turn from which a longer one gains nothing
_FUNCTIONS_TOGETHER = 4  # times as many, if it has a sigmoid or the like: one long chain, which no processor sees past


class Tiling(NamedTuple):
    vector: int | None  # the loop that runs in the lanes
    steps: tuple[int, ...]  # for each loop, how many of its iterations a turn takes


def _access_cost(stride: int, lanes: int, stores: bool) -> float:
    if stride in (0, 1, -1):
        return 1 + (stride < 0)
    return 1.5 * lanes if stores or not 0 < stride <= MOST_SKIP else 2 * stride


def tiling_of(nest: Nest, lanes: int, registers: int) -> Tiling:
    """For a processor with so many `lanes` in each of its vector `registers`."""
    sizes = nest.sizes
    if not sizes:
        return Tiling(None, ())
    loads = [access.strides for _, access in {read for own in nest.tasks for read in own.reads} if access is not None]
    stores = [own.target.strides for own in nest.tasks if not own.reduces]
    totals = [own.target.strides for own in nest.tasks if own.reduces]
    arithmetic, results = (
        sum(own.cost + own.reduces for own in nest.tasks),
        1 / math.prod(sizes[i] for i in nest.reduced),
    )

    def turn_cost(axis: int) -> float:
        used = min(lanes, sizes[axis])
        moved = [
            _access_cost(each[axis], used, writes) for writes, own in ((False, loads), (True, stores)) for each in own
        ]
        return arithmetic + sum(moved)

    def element_cost(axis: int) -> float:
        vectors = -(-sizes[axis] // lanes) / sizes[axis]
        ends = [
            _ACROSS_LANES if axis in nest.reduced else vectors * _access_cost(own[axis], lanes, True) for own in totals
        ]
        return vectors * turn_cost(axis) + results * sum(ends)

    vector = min(reversed(range(len(sizes))), key=element_cost)
    scattered = any(abs(each[vector]) > 1 for each in (*loads, *stores))
    # Independent chains keep the processor busy. Each reduction needs a register for each.
    body = _LONG_BODY * (_FUNCTIONS_TOGETHER if any(own.functions for own in nest.tasks) else 1)
    chains = int(min(registers // 2 // max(1, len(totals)), max(1, body // turn_cost(vector))))
    others = [axis for axis in range(len(sizes)) if axis != vector and axis not in nest.reduced] if totals else []
    other = max(
        others, key=lambda axis: (sum(not own[axis] and bool(own[vector]) for own in loads), sizes[axis]), default=None
    )
    most = 1 if scattered else chains if other is None else (1 if vector in nest.reduced else 2)
    ways = 1 << max(0, min(most, chains, 4 + 4 * bool(totals), -(-sizes[vector] // lanes)).bit_length() - 1)
    steps = [1] * len(sizes)
    steps[vector] = ways * lanes
    if other is not None:
        taken = ways if sizes[vector] >= 2 * ways * lanes or vector in nest.reduced else -(-sizes[vector] // lanes)
        room = max(1, min(chains // taken, sizes[other]))
        steps[other] = next((step for step in range(room, room // 2, -1) if sizes[other] % step == 0), room)
    return Tiling(vector, tuple(steps))
