"""Follows the lines of the user's code that a step runs.

A side effect, such as appending to a list, runs no torch operation. It is the lines that show when one is switched on.
"""

import dis
import gc
import logging
import sys
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType
from typing import Any

from .._torch_private import NODE_HOOKING
from .python_walk import is_library
from .user_frames import LIBRARIES

Path = list[tuple[CodeType, list[int]]]  # each call of a function of the user's, with the lines that it ran

_MUTATING = [
    "add",
    "append",
    "appendleft",
    "clear",
    "discard",
    "extend",
    "insert",
    "pop",
    "popleft",
    "remove",
    "rotate",
    "setattr",
    "setdefault",
    "update",
]

LOGGING = logging.Logger.handle.__code__  # runs only for a message whose level is enabled
_not_users: set[str] = set()  # the files of torch, of this library and of Python's own modules


class Following:
    """A block in which the user's lines are added to `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __enter__(self) -> None:
        path = self.path

        def enter(frame: FrameType, _event: str, _arg: Any) -> Any:
            if frame.f_code.co_filename in _not_users or not is_users_frame(frame):
                if (code := frame.f_code) is LOGGING or (code is NODE_HOOKING and not _is_ours(frame.f_back)):
                    path.append((code, []))
                return None
            lines: list[int] = []
            path.append((frame.f_code, lines))
            return lambda frame, event, _: lines.append(frame.f_lineno) if event == "line" else None

        self._tracer, self._collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # the finalizers that it runs are no part of the step
        sys.settrace(enter)

    def __exit__(self, *_: Any) -> None:
        sys.settrace(self._tracer)
        if self._collects:
            gc.enable()


def _is_ours(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__", "").startswith(__name__.partition(".")[0] + ".")


def is_users_frame(frame: FrameType) -> bool:
    file, home = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    if not (file.startswith(LIBRARIES) or is_library(home) or home.startswith("namedtuple_")):
        return True
    if file != "<string>":  # all generated code has that name
        _not_users.add(file)
    return False


def as_key(path: Path) -> tuple[Any, ...]:
    return tuple([(code, *lines) for code, lines in path])


def line_naming(paths: Iterable[Path], *names: str) -> str:
    """The first line that ran and that uses one of the names, as "file:number". An empty string if there is none."""
    for code, lines in (call for path in paths for call in path):
        if found := _lines_naming(code, names).intersection(lines):
            return f"{code.co_filename}:{min(found)}"
    return ""


def _lines_naming(code: CodeType, names: Sequence[str]) -> set[Any]:
    if set(names).isdisjoint(code.co_names):
        return set()
    uses = (step for step in dis.get_instructions(code) if step.opcode in dis.hasname and step.argval in names)
    return {step.positions.lineno for step in uses if step.positions is not None}


def assigning_lines(paths: Iterable[Path], callbacks: Sequence[str]) -> frozenset[str]:
    """The lines that ran and that may change something outside their function, each as "file:number".

    `callbacks` name functions that have no lines to follow.
    """
    calls = [(code, _assigning(code, callbacks).intersection(lines)) for path in paths for code, lines in path]
    return frozenset(f"{code.co_filename}:{line}" for code, lines in calls for line in lines)


def _assigning(code: CodeType, callbacks: Sequence[str]) -> set[Any]:
    if code.co_name == "__init__" or code.co_varnames[:1] == ("ctx",):  # they fill in an object that is new
        return set()
    steps = (step for step in dis.get_instructions(code) if step.opname.startswith(("STORE_", "DELETE_")))
    own = [step for step in steps if "FAST" not in step.opname]
    outer = [step for step in own if "DEREF" not in step.opname or step.argval in code.co_freevars]
    return {step.positions.lineno for step in outer if step.positions} | _lines_naming(code, [*_MUTATING, *callbacks])


def parting_line(ours: Path, theirs: Path) -> str:
    """The last line that two paths have in common before they part. An empty string if they do not."""
    for (code, lines), (_, others) in zip(ours, theirs, strict=False):
        for before, line, other in zip(lines, lines[1:], others[1:], strict=False):
            if line != other:
                return f"{code.co_filename}:{before}"
    return ""
