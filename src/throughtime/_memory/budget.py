"""Parses memory limits, and works out how many steps fit in one. There are no tensors here."""

import math
import re
from dataclasses import dataclass
from numbers import Integral, Real

from .schedule import evaluations

DEFAULT = 128 * 2**20

_UNITS = {"": 1, "b": 1}
_UNITS |= {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)}
_UNITS |= {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}


def parse_memory(memory: int | float | str | None) -> int | None:
    """A memory limit in bytes, from a number or from text such as ``"256MiB"``."""
    if memory is None:
        return None
    if isinstance(memory, bool) or not isinstance(memory, str | Real):
        raise TypeError(f"memory must be a number of bytes or text such as '256MiB', but got {memory!r}.")
    size = math.nan if isinstance(memory, str) else float(memory)
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", str(memory).lower())
    if isinstance(memory, str) and match and match[2] in _UNITS:
        size = float(match[1]) * _UNITS[match[2]]
    if not 1 <= size < math.inf:
        raise ValueError(
            f"memory must be a positive size, but got {memory!r}. "
            "Give bytes, or text such as '256MiB' (units: B, kB, MB, GB, TB, KiB, MiB, GiB, TiB)."
        )
    return int(size)


def parse_count(name: str, count: int, least: int = 1) -> int:
    """`count` as an int, after checking that it is a whole number of at least `least`."""
    if isinstance(count, bool) or not isinstance(count, Integral):
        raise TypeError(f"{name} must be a whole number, but got {count!r}.")
    if count < least:
        raise ValueError(f"{name} must be at least {least}, but got {count}.")
    return int(count)


@dataclass(frozen=True)
class Cost:
    """The bytes that a piece of ``n`` steps needs: ``fixed + n * step + (n - 1) * bookkeeping``.

    `bookkeeping` is what autograd's own objects take for each step. The first step is not charged for it, so it
    shortens pieces but never raises the smallest limit that is accepted.
    """

    fixed: int
    step: int
    bookkeeping: int = 0
    per_call: int = 0  # the part of `fixed` that each further call of the layer within a piece needs again

    def of(self, steps: int) -> int:
        return self.fixed + steps * self.step + (steps - 1) * self.bookkeeping

    def most_steps(self, memory: int) -> int:
        """The length of the longest piece that fits in `memory`, or zero."""
        return max(0, (memory - self.fixed + self.bookkeeping) // max(1, self.step + self.bookkeeping))


@dataclass(frozen=True)
class Plan:
    """Pieces of `length` steps, with at most `slots` checkpoints alive."""

    length: int
    slots: int


def require(memory: int, least: int, reason: str) -> None:
    """Raise an error if the limit `memory` is below `least`. `reason` says what those bytes are needed for."""
    if memory < least:
        raise ValueError(
            f"The memory limit is too small: this call needs at least {least} bytes, for {reason}. "
            f"Pass memory={least} or more (it was {memory}), or use a smaller batch."
        )


def _fewest_checkpoints(steps: int) -> int:
    """Fewer would fit too, but the time would grow as a power of the length."""
    return (steps - 1).bit_length()


def least_memory(steps: int, cost: Cost, checkpoint: int) -> int:
    return min(cost.of(steps), cost.of(1) + _fewest_checkpoints(steps) * checkpoint)


def plan(steps: int, cost: Cost, checkpoint: int, memory: int, reason: str) -> Plan:
    """The way of splitting `steps` that recomputes least within `memory`. One checkpoint takes `checkpoint` bytes."""
    if cost.of(steps) <= memory:
        return Plan(steps, 1)
    require(memory, least_memory(steps, cost, checkpoint), reason)
    longest = cost.most_steps(memory - _fewest_checkpoints(steps) * checkpoint)
    leanest = math.isqrt(steps * checkpoint // max(1, cost.step + cost.bookkeeping))
    lengths = {int(longest * 0.8**i) for i in range(64)} | {1, leanest, leanest + 1}
    plans = [
        Plan(n, (memory - cost.of(n)) // checkpoint if checkpoint else steps) for n in lengths if 1 <= n <= longest
    ]

    def effort(option: Plan) -> tuple[float, int]:
        pieces = -(-steps // option.length)
        once = option.slots >= pieces - 1
        return (0.0 if once else evaluations(pieces, option.slots) / pieces, -option.length)

    return min(plans, key=effort)


def piece(index: int, steps: int, length: int) -> slice:
    """The steps of piece `index`. The short piece comes first, because the last piece is never recomputed."""
    start = index * length - (-steps % length)
    return slice(max(start, 0), start + length)
