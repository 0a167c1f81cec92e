"""Refuses a step that is not the same pure function each time, and finds the user's line that makes it so."""

import linecache
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from .python_state import Change, PythonState
from .python_walk import ABSENT
from .recording import Recording, is_users


def refusal(what: str, line: str) -> ValueError:
    path, _, number = line.rpartition(":")
    code = linecache.getline(path, int(number)).strip() if number.isdigit() else ""
    return ValueError(
        f"compile=True needs a step that is the same pure function each time, but this one {what}"
        + (f":\n  {line}\n    {code}\n" if line else ". ")
        + "Put whatever changes from step to step into the state, use torch.where in place of `if`, and draw random "
        "numbers with torch. Or remove compile=True."
    )


def refuse_reads(recording: Recording) -> None:
    given = (index for index, root in enumerate(recording.roots) if root.kind == "given")
    drawn = (ref.root for op in recording.ops if op.draws for ref in op.results)
    data = recording.derived([*given, *drawn])
    for read in recording.reads:
        if not read.validates and any(ref.root in data for ref in read.refs):
            raise refusal("branches on its data, or reads it into Python", read.line)


def _is_harmless(change: Change, settling: bool) -> bool:
    """A tensor stored on a module is harmless. While `settling`, in the first step, so is filling an empty place."""
    if change.on_module and isinstance(change.new, Tensor):
        return True
    grown = (
        isinstance(change.new, dict) and len(change.new) > len(change.old) if isinstance(change.old, dict) else False
    )
    return settling and change.old is not change.new and (change.old is None or change.old is ABSENT or grown)


def refuse_changes(state: PythonState, run: Callable[[], Any], settling: bool) -> list[Change]:
    """Raise an error if the step changed Python state that a later step could read. Returns the other changes."""
    changes = state.changes()
    for change in changes:
        if not _is_harmless(change, settling):
            does = "draws from" if "generator" in change.what else "changes"
            what = change.what if " " in change.what else repr(change.what)
            raise refusal(f"{does} {what}", line_of(state, run, change.what))
    if state.iterates and settling and (line := line_of(state, run, None)):
        raise refusal("advances an iterator", line)
    return changes


def line_of(state: PythonState, run: Callable[[], Any], what: str | None) -> str:
    """The line of the user's code that changes `what`, found by running the step again under a tracer.

    If `what` is None, it is the first line that may take an item from an iterator.
    """
    state.restore()
    state, lines, found = PythonState(*state.roots), [""], []

    def follow(frame: Any, event: str, _: Any) -> Any:
        if not is_users(frame):
            return None
        if what is not None and any(change.what == what for change in state.changes()):
            found.append(lines[-1])
        if event == "line":
            lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            code = linecache.getline(frame.f_code.co_filename, frame.f_lineno) or " ".join(frame.f_code.co_names) + "("
            found.extend(lines[-1:] * (what is None and ("next(" in code or "send(" in code)))
        return follow

    before = sys.gettrace()
    sys.settrace(follow)
    try:
        with suppress(Exception):
            run()
    finally:
        sys.settrace(before)
    return found[0] if found else ""
