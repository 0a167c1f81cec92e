"""Summarises a long series of numbers in constant memory."""

from __future__ import annotations

from collections import deque
from statistics import median

_KEPT = 5


class Trend:
    """The start and the end of a series, as medians of a few values, so that one odd batch does not count."""

    def __init__(self) -> None:
        self.count = 0
        self.early: list[float] = []
        self.late: deque[float] = deque(maxlen=_KEPT)

    def add(self, value: float) -> None:
        self.count += 1
        self.late.append(value)
        if len(self.early) < _KEPT:
            self.early.append(value)

    @property
    def start(self) -> float:
        return median(self.early)

    @property
    def end(self) -> float:
        return median(self.late)

    def __str__(self) -> str:
        return f"from {self.start:.3g} to {self.end:.3g}"
