"""What all benchmarks share: timing contenders in turn, and the rows of a table."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable

COLUMNS = ("work", "ours", "peer", "ratio")


def in_turn(
    *contenders: Callable[[], object], seconds: float = 1.0, rounds: int = 5, rest: bool = False
) -> list[float]:
    """The median seconds per call of each contender.

    They take turns, so that a noisy machine slows all alike: for about `seconds` in all, and at least `rounds` turns
    each. Two calls come first and are not counted. A turn repeats a short call for about 10 ms. With `rest`, each turn
    waits for the idle threads of the one before to stop spinning, and then makes a call that is not counted.
    """
    repeats = []
    for contender in contenders:
        contender()
        repeats.append(max(1, int(0.01 / _time(contender, 1))))
    times: list[list[float]] = [[] for _ in contenders]
    gc.collect()
    end = time.perf_counter() + seconds
    while len(times[0]) < rounds or time.perf_counter() < end:
        for contender, count, taken in zip(contenders, repeats, times, strict=True):
            if rest:
                time.sleep(0.02)
                contender()
            taken.append(_time(contender, count))
    return [statistics.median(taken) for taken in times]


def _time(contender: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        contender()
    return max(time.perf_counter() - start, 1e-9) / count


def duration(seconds: float) -> str:
    """Three digits and a unit."""
    for unit, size in (("µs", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"


def speedup(work: str, ours: float, peer: float, name: str) -> dict[str, str]:
    """The row that compares our seconds with those of the peer called `name`."""
    return {
        "work": work,
        "ours": duration(ours),
        "peer": f"{name} {duration(peer)}",
        "ratio": f"{peer / ours:.{2 if peer < 10 * ours else 1 if peer < 100 * ours else 0}f}×",
    }


def show(rows: Iterable[dict[str, str]]) -> None:
    """Print a Markdown table, each row as it arrives."""
    print("| " + " | ".join(column.capitalize() for column in COLUMNS) + " |")
    print("|---" * len(COLUMNS) + "|")
    for row in rows:
        print("| " + " | ".join(row[column] for column in COLUMNS) + " |", flush=True)
