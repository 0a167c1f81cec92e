"""Decide which steps of which sequence go into which lane. A lane is everything that one row of the batch gets.

This file works with lengths and indices alone, so it can be tested without tensors.
"""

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
    """The runs that one row of the batch gets in an epoch, end to end. The row's state is reset before each run."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.offsets = [0, *accumulate(run.steps for run in runs)]
        self.steps = self.offsets[-1]

    def between(self, begin: int, end: int) -> Iterator[tuple[int, Run, bool]]:
        """Yield the parts of runs that fill the lane's steps `begin:end`.

        Each part comes as its offset from `begin`, the steps that it holds, and whether it is the beginning of its run.
        """
        index = bisect_right(self.offsets, begin) - 1
        while index < len(self.runs) and self.offsets[index] < end:
            run, offset = self.runs[index], self.offsets[index]
            skipped = max(begin - offset, 0)
            part = Run(run.sequence, run.begin + skipped, min(run.end, run.begin + end - offset))
            yield offset + skipped - begin, part, skipped == 0
            index += 1


def pack(lengths: Sequence[int], count: int, rng: np.random.Generator | None = None) -> list[Lane]:
    """Spread sequences of these `lengths` over `count` lanes, in random order if `rng` is given.

    The longest remaining run always goes to the shortest lane. This is Graham's rule, which keeps the longest lane
    within 4/3 of the best possible length. Shuffling only breaks ties and reorders the lanes and the runs within them,
    so the lanes have the same lengths in every epoch.
    """
    runs = _make_runs(lengths, count)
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


def _make_runs(lengths: Sequence[int], count: int) -> list[Run]:
    """Make a run of each sequence, and cut the longest ones until there are `count` runs, if there are that many steps.

    The model loses its context at every cut, so no more cuts are made than it takes to fill every lane.
    """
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
