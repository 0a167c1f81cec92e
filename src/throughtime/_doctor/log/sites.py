"""Where in the user's code something happened."""

from __future__ import annotations

import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Literal

import torch

from ..._record.user_frames import LIBRARIES
from ..._torch_private import MODULE_CALL
from ..notebook import place

Owner = Literal["user", "torch", "throughtime", "doctor", "other"]

_OWNERS: tuple[Owner, ...] = "doctor", "torch", "throughtime"
_FOLDERS = dict(zip((os.path.dirname(__file__) + os.sep, *LIBRARIES), _OWNERS, strict=True))
_INSTALLED = [*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), site.getusersitepackages()]
_OTHERS = "<frozen", "<eval_with_key", "<decorator", *(folder + os.sep for folder in _INSTALLED)


@dataclass(frozen=True)
class Line:
    """One line of the user's code. `in_module` is true if it runs inside the call of an `nn.Module`."""

    file: str
    number: int
    function: str = field(default="", compare=False)
    in_module: bool = field(default=False, compare=False)

    def __bool__(self) -> bool:
        return bool(self.file)

    def __str__(self) -> str:
        return place(self.file, self.number, os.path.basename(self.file))


NOWHERE = Line("", 0)


@dataclass(eq=False)
class Site:
    """The call stack at which something happened.

    Stacks that differ only inside frameworks share one object, so `a is b` means that the same code ran again.
    """

    lines: tuple[Line, ...]  # the user's frames, outermost first
    torch_files: frozenset[str]  # the names of those between the user's innermost frame and the operation
    by_user: bool  # whether the user's own code made the call, and not a library on its behalf
    hidden: bool  # whether it is inside throughtime, which manages its own graphs. Such calls are not recorded
    loader: Line = NOWHERE  # the line that asks a DataLoader for a batch, if the call helps to make that batch
    outside: Site | None = None  # if the call is inside a custom autograd Function, the site that applies it
    layer: Line = NOWHERE  # if one of torch's modules makes the call, the line that constructed that module
    getitem_line: Line = NOWHERE  # if a DataLoader is collating items here, the line that returns them
    looked_up: bool = False  # whether those two have been filled in
    reached: bool = False  # whether a backward pass has gone through something that was made here
    gradient_forwarded: bool = False  # whether the script read the gradient of what it detached here, to pass it on

    @property
    def opaque(self) -> bool:
        """Whether the call is part of something that has a backward pass of its own."""
        return self.hidden or self.outside is not None

    @property
    def line(self) -> Line:
        """The innermost line."""
        return self.lines[-1]

    @property
    def caller(self) -> Line:
        """The innermost line that is not inside a module's `forward`."""
        return next((line for line in reversed(self.lines) if not line.in_module), self.line)

    def apart_from(self, other: Site) -> tuple[Line, ...]:
        """The lines from the first one at which the two stacks differ, inwards."""
        for depth, line in enumerate(self.lines):
            if depth >= len(other.lines) or line != other.lines[depth]:
                return self.lines[depth:]
        return self.lines[-1:]


class Sites:
    """Turns Python frames into `Site`s. Frames outside `base`, where the watching began, are ignored."""

    def __init__(self, base: FrameType, script: str | None) -> None:
        self.base: FrameType | None = base
        self.globals: dict[str, dict[str, Any]] = {}  # of each of the user's files
        self._script = script
        self._start = Line(script, 1) if script else Line(base.f_code.co_filename, base.f_lineno)
        self._known: dict[tuple[int, ...], tuple[Site, list[CodeType]]] = {}
        self._shared: dict[Hashable, Site] = {}
        self._owners: dict[str | None, Owner] = {script: "user"}

    def owner(self, code: FrameType | str) -> Owner:
        """Whose code a frame or a file is."""
        file = code if isinstance(code, str) else code.f_code.co_filename
        if file not in self._owners:
            other: Owner = "other" if file.startswith(_OTHERS) or f"{os.sep}site-packages{os.sep}" in file else "user"
            self._owners[file] = next((owner for folder, owner in _FOLDERS.items() if file.startswith(folder)), other)
        return self._owners[file]

    def frames(self, frame: FrameType | None = None) -> Iterator[FrameType]:
        """The watched frames, innermost first. By default they begin with the caller's."""
        frame = frame or sys._getframe(1)
        while frame is not None and not (frame is self.base and self._script):
            yield frame
            frame = None if frame is self.base else frame.f_back

    def running(self) -> list[FrameType]:
        """The running frames of user code, outermost first."""
        return [frame for frame in self.frames() if self.owner(frame) == "user"][::-1]

    def here(self) -> Site:
        """The site at which the script is now."""
        key: list[int] = []
        start = frame = sys._getframe(1).f_back  # the caller is one of ours
        base = self.base
        while frame is not None:
            key += (id(frame.f_code), frame.f_lasti)
            frame = None if frame is base else frame.f_back
        known = self._known.get(tuple(key))
        if known is None:
            if len(self._known) > 50_000:  # recursion over trees never stops making new stacks
                self._known.clear()
                self._shared.clear()
            frames = list(self.frames(start))
            # The code objects are kept so that their ids are not given to others.
            known = self._known[tuple(key)] = self._share(frames), [f.f_code for f in frames]
        return known[0]

    def _share(self, frames: list[FrameType]) -> Site:
        """The site of some frames. It is the same object for all routes that a framework takes to the same user code.

        Lightning, for one, takes different routes in different iterations.
        """
        site = self.build((frame, frame.f_lineno) for frame in reversed(frames))
        applying = [index for index, frame in enumerate(frames) if _applies_function(frame.f_code)]
        site.outside = self._share(frames[applying[-1] + 1 :]) if applying else None
        places, inside_torch = [], True
        for frame in frames:
            owner = self.owner(frame)
            if owner == "user" or (inside_torch and owner != "doctor"):
                places.append((id(frame.f_code), frame.f_lasti))
            inside_torch &= owner in ("torch", "doctor")
        return self._shared.setdefault((*places, site.hidden, site.opaque), site)

    def build(self, frames: Iterable[tuple[FrameType, int]]) -> Site:
        """The site of frames and their line numbers, outermost first."""
        lines: list[Line] = []
        torch_files: set[str] = set()
        in_module = hidden = by_user = False
        loader = NOWHERE
        for frame, number in frames:
            code = frame.f_code
            owner = self.owner(frame)
            if owner == "user":
                lines.append(Line(code.co_filename, number, code.co_name, in_module))
                torch_files.clear()
                self.globals[code.co_filename] = frame.f_globals
            elif owner == "torch":
                name = os.path.basename(code.co_filename)
                torch_files.add(name)
                loader = loader or (lines[-1] if name == "dataloader.py" and lines else NOWHERE)
                in_module |= code.co_name == MODULE_CALL
            hidden |= owner == "throughtime"
            if owner != "doctor":
                by_user = owner == "user"
        return Site(tuple(lines or [self._start]), frozenset(torch_files), by_user, hidden, loader)


def _applies_function(code: CodeType) -> bool:
    """Whether it is the ``forward`` of a custom Function, or torch's Python around it, which newer versions lack."""
    if code.co_name == "forward":
        return code in _forwards(torch.autograd.Function)
    return code.co_name == "apply" and code.co_filename == torch.autograd.function.__file__


def _forwards(kind: Any) -> Iterator[CodeType | None]:
    for each in kind.__subclasses__():
        yield getattr(inspect.unwrap(each.forward), "__code__", None)
        yield from _forwards(each)
