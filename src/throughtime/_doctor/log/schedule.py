"""Decides in which iterations every call is recorded. Recording a call costs more than a small layer does."""

from collections import Counter
from collections.abc import Hashable

from .records import Log, Pass, Stretch

_OPENING = 4  # iterations that are recorded when a training loop begins
_CHEAP, _LONG_OPENING = 600, 12  # an opening goes on up to 12 iterations if it has few calls, or graphs pile up
_UPDATES, _ACCUMULATED = 3, 40  # and up to 40 until it has seen three updates
_CALLS = 20_000  # the most calls that are recorded in one iteration
_UNTRAINED = 300  # after the opening, calls without gradients get this many, and twice those of a training iteration
_REASONS = 256


class Schedule:
    """Records the opening of each training loop, and one iteration after anything that may lead to other code.

    Such a reason is a change of mode, a `no_grad` block, a new epoch or an epoch's last batch. It counts the first
    two times that it comes up at a site, and then the 4th, the 16th and so on. For each reason the log keeps the
    first two stretches and the latest, so its size does not grow with the length of the run.
    """

    def __init__(self, log: Log) -> None:
        self.log = log
        self.left = 0  # how many more backward passes the stretch includes
        self._counts: Counter[Hashable] = Counter()
        self._opened: tuple[int, int, int] | None = None  # the iteration, update and tick at which an opening began
        self._paused: Stretch | None = None
        self._untrained = self._allowance = 0
        self.open("start")

    def due(self, reason: Hashable) -> bool:
        """Count a reason to record, and return whether this is one of the times at which it is followed."""
        if reason not in self._counts and len(self._counts) >= _REASONS:
            return False
        count = self._counts[reason] = self._counts[reason] + 1
        return count <= 2 or (count & (count - 1) == 0 and count.bit_length() % 2 == 1)

    def wake(self, reason: Hashable) -> None:
        """Record up to the next backward pass, and the update after it."""
        self.resume()
        if self.log.stretch is None:
            self.log.stretch = Stretch()
            self.log.tape.turn(keep=False)
        self.log.stretches[reason, min(self._counts[reason], 3)] = self.log.stretch
        self.left, self._untrained = max(self.left, 1), 0

    def open(self, reason: Hashable) -> None:
        """Record the first iterations of a training loop."""
        tape = self.log.tape
        self.wake(reason)
        self._opened, self.left = (tape.iteration, self.log.updates, tape.tick), _OPENING
        if not tape.calls:
            tape.turn(keep=True)

    def admits(self, gradients: bool) -> bool:
        """Count a call, and return whether it is recorded."""
        self._untrained += not gradients and self._opened is None
        if self._untrained > _UNTRAINED + self._allowance:
            self.rest()
        elif len(self.log.tape.calls) >= _CALLS:
            self.log.stretch, self._paused = None, self.log.stretch
            self.log.tape.turn(keep=False)
        return self.log.stretch is not None

    def resume(self) -> None:
        """Go on with a stretch that had too many calls. Its backward pass still shows which weights they used."""
        self.log.stretch, self._paused = self.log.stretch or self._paused, None

    def passed(self, recorded: Pass | None) -> None:
        """A backward pass has ended its iteration."""
        log, tape = self.log, self.log.tape
        self.left = max(self.left - 1, 0)
        if recorded:
            self._allowance = 2 * len(recorded.graph)
        passes = tape.iteration - self._opened[0] if self._opened else 0
        if self._opened and not self.left:
            worth_it = tape.tick - self._opened[2] < _CHEAP or any(pile.kept.rises for pile in log.piles.values())
            early = log.updates - self._opened[1] < _UPDATES
            self.left = int((worth_it and passes < _LONG_OPENING) or (early and passes < _ACCUMULATED))
            self._opened = self._opened if self.left else None
        if self.due("time") and tape.iteration > _LONG_OPENING:
            self.wake("time")
        tape.turn(keep=self._opened is not None and passes < 3)

    def rest(self) -> None:
        self.log.stretch, self._opened, self.left = None, None, 0
        self.log.tape.turn(keep=False)
