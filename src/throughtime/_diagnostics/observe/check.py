"""`Check`, the base class of all checks, with a method for each event of a run."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import nn

from ..report import SEVERITIES, Finding, Severity
from . import source
from .graph import Backward
from .ops import Op
from .run import Action, Crash, Run, StreamEvent, Update
from .sites import Line, Site
from .weights import Weight

# Codes of findings that many other faults cause as a side effect, for use as `explains`.
VANISHING = ("gradient-fades-over-lags", "gradient-fades-over-updates", "units-saturated")
VANISHING_OR_EXPLODING = (*VANISHING, "gradient-explodes")


@dataclass(frozen=True)
class Cause:
    """A fault that a check has found, and the line to report. `Check.add` turns it into a `Finding`.

    Attributes:
        other: If the fault is a mismatch between two lines, the less likely line and a sentence on what happens there.
        sure: Whether it is a warning and not just a note. A fault that has stopped the run is an error either way.
    """

    code: str
    line: Line
    message: str
    fix: str
    other: tuple[Line, str] | None = None
    sure: bool = True


def _finding(cause: Cause, severity: Severity) -> Finding:
    # Capitalise a plain first word, but not a variable's or a file's name.
    message = re.sub(r"^[a-z]+ ", lambda word: word[0].capitalize(), cause.message)
    line = cause.line
    return Finding(cause.code, severity, line.file, line.number, message, cause.fix, source.text(line))


class Check:
    """Looks for one kind of fault. A subclass overrides the events that it needs, and calls `report`.

    A check keeps no tensor, node, frame or module, and what it keeps must not grow with the length of the run.

    Attributes:
        ops: The names of the operations that `on_op` wants; all of them if empty.
    """

    ops: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, run: Run) -> None:
        self.run = run
        self.findings: dict[tuple[str, Line], Finding] = {}
        self._if_fatal: tuple[tuple[object, ...], Cause] | None = None

    def subscribe(self) -> None:
        """Listen to the run for each event that the subclass overrides."""
        self.run.listen("on_crash", self._report_fatal)
        for event, default in vars(Check).items():
            if event.startswith("on_") and getattr(type(self), event) is not default:
                for key in self.ops if event == "on_op" and self.ops else [event]:
                    self.run.listen(key, getattr(self, event))

    def report(
        self, code: str, severity: Severity, line: Line, message: str, fix: str, explains: Iterable[str] = ()
    ) -> None:
        """Add a finding, unless one with this code and line is there already.

        `explains` lists the codes of findings that this fault would cause as a side effect. The report leaves them out.
        """
        self.add(Cause(code, line, message, fix), severity, explains)

    def add(self, cause: Cause, severity: Severity | None = None, explains: Iterable[str] = ()) -> None:
        """Like `report`, for a `Cause`. If the cause has a second line, that gets a note of its own."""
        known, severity = self.findings.get((cause.code, cause.line)), severity or ("warning" if cause.sure else "note")
        if known is None or SEVERITIES.index(severity) < SEVERITIES.index(known.severity):
            found = replace(_finding(cause, severity), explains=frozenset(explains))
            if cause.other and cause.other[0] != cause.line:
                message = f"{cause.other[1]} This line is involved in the finding at {cause.line}."
                fix = f"If {cause.line} is right as it is, make the change here instead."
                found = replace(found, beside=_finding(Cause(cause.code, cause.other[0], message, fix), "note"))
            self.findings[cause.code, cause.line] = found

    def report_if_fatal(self, error: Exception, cause: Cause) -> None:
        """Report `cause` as an error, but only if `error` goes on to end the run. The script may still catch it."""
        self._if_fatal = error.args, cause

    def _report_fatal(self, crash: Crash) -> None:
        if self._if_fatal and self._if_fatal[0] == crash.error.args:
            self.add(self._if_fatal[1], "error")

    def on_op(self, op: Op) -> None:
        """A torch function has returned."""

    def on_op_error(self, op: Op, error: Exception) -> None:
        """A torch function has raised. The script may yet catch the error."""

    def on_backward(self, backward: Backward) -> None:
        """A backward pass is about to run."""

    def on_backward_done(self, backward: Backward) -> None:
        """A backward pass has run. The origins in its graph are not yet marked as backpropagated."""

    def on_backward_error(self, backward: Backward, error: Exception) -> None:
        """A backward pass has raised."""

    def on_gradient(self, weight: Weight, action: Action, site: Site) -> None:
        """Code outside an optimizer's step has touched a weight's `.grad`."""

    def on_empty_clip(self, site: Site) -> None:
        """One of torch's clipping functions was called, and had no gradient to clip."""

    def on_update(self, update: Update) -> None:
        """Weights are about to change."""

    def on_updated(self, update: Update, parameters: list[torch.Tensor]) -> None:
        """An optimizer has changed its parameters."""

    def on_closure(self, evaluation: int) -> None:
        """An optimizer is about to call its closure for the `evaluation`-th time in a step.

        This is called with 0 after every step, whether or not it had a closure.
        """

    def on_stream(self, rnn: nn.Module, event: StreamEvent, site: Site) -> None:
        """A `Stateful` is about to be called, with or without starts, or its call has returned."""

    def on_crash(self, crash: Crash) -> None:
        """An exception has ended the run."""

    def on_end(self) -> None:
        """The run is over, for whatever reason."""
