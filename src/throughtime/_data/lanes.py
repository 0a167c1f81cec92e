"""Which steps of which sequence go into which lane: integer logic, with no tensor in sight."""

import heapq
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np


class Run(NamedTuple):
    """The steps `begin:end` of one sequence."""

    sequence: int
    begin: int
    end: int

    @property
    def steps(self) -> int:
        return self.end - self.begin


class Lane:
    """Runs laid end to end. The state starts afresh with each of them."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.offsets = [0, *accumulate(run.steps for run in runs)]
        self.steps = self.offsets[-1]

    def between(self, begin: int, end: int) -> Iterator[tuple[int, Run, bool]]:
        """Yield what fills the lane's steps `begin:end`: its offset from `begin`, its source, and if it is a start."""
        index = bisect_right(self.offsets, begin) - 1
        while index < len(self.runs) and self.offsets[index] < end:
            run, offset = self.runs[index], self.offsets[index]
            skipped = max(begin - offset, 0)
            part = Run(run.sequence, run.begin + skipped, min(run.end, run.begin + end - offset))
            yield offset + skipped - begin, part, skipped == 0
            index += 1


def pack(lengths: Sequence[int], count: int, rng: np.random.Generator | None = None) -> list[Lane]:
    """Spread sequences of these `lengths` over `count` lanes, in random order if `rng` is given.

    The longest run goes to the shortest lane (Graham's rule: the longest lane is within 4/3 of the best possible).
    Shuffling breaks ties and orders the lanes and their runs, so the lanes' lengths are the same in every epoch.
    """
    runs = _cut(lengths, count)
    order = list(range(len(runs))) if rng is None else rng.permutation(len(runs)).tolist()
    runs = [runs[index] for index in order]
    members: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, lane) for lane in range(count)]
    for index in sorted(range(len(runs)), key=lambda index: -runs[index].steps):
        load, lane = loads[0]
        heapq.heapreplace(loads, (load + runs[index].steps, lane))
        members[lane].append(index)
    members.sort(key=lambda lane: min(lane, default=len(runs)))
    return [Lane([runs[index] for index in sorted(lane)]) for lane in members]


def _cut(lengths: Sequence[int], count: int) -> list[Run]:
    """Make `count` runs or more, if there are that many steps. A cut loses context, so none is made without need."""
    pieces = {sequence: 1 for sequence, length in enumerate(lengths) if length}
    longest = [(-float(lengths[sequence]), sequence) for sequence in pieces]
    heapq.heapify(longest)
    for _ in range(min(count, sum(lengths)) - len(pieces)):
        sequence = longest[0][1]
        pieces[sequence] += 1
        heapq.heapreplace(longest, (-lengths[sequence] / pieces[sequence], sequence))
    return [
        Run(sequence, begin, end)
        for sequence, n in pieces.items()
        for begin, end in pairwise(-(-lengths[sequence] * i // n) for i in range(n + 1))
    ]
