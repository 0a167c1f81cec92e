"""A `Stateful` with no window is cut after every single step."""

from __future__ import annotations

from ..._recurrence.stateful import Stateful
from ..._recurrence.stream import Stream
from ..observe.check import Check
from ..observe.graph import Backward
from ..observe.run import Run

_UPDATES = 3


class NoWindow(Check):
    """This is only a note, because a gradient through one step may be intended. It looks at the first iterations."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.single: dict[int, int] = {}  # for each module's id, how many segments of one step have ended

    def on_backward_done(self, backward: Backward) -> None:
        if self.run.iteration > 2 * _UPDATES:
            return
        made = self.run.weights.created.keys()
        for rnn in [each for each in made if isinstance(each, Stateful)]:
            stream = rnn._stream
            if rnn.window or not isinstance(stream, Stream) or not (stream.segment and stream.segment.reached):
                continue
            count = self.single[id(rnn)] = self.single.get(id(rnn), 0) + 1 if stream.carry.age == 1 else -2 * _UPDATES
            if count == _UPDATES:
                message = (
                    f"`{self.run.full_name(rnn)}` has no window, so each backward pass detaches its state. The "
                    f"backward() at {backward.site.line} has come after a single time step {count} times in a row, so "
                    "no gradient flows back in time."
                )
                fix = (
                    "To update at every step, pass window=tt.Sliding(k), which backpropagates through the last k "
                    "steps. Otherwise run more steps before each backward()."
                )
                self.report(
                    "state-cut-every-step", "note", self.run.construction_line(rnn, backward.site), message, fix
                )
