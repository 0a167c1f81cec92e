"""`Run`, which holds what is known about a watched run, and the descriptions of its events."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

import torch
from torch import nn

from ..._torch_private import MODULE_CALL
from . import names
from .lineage import Lineage
from .sites import Line, Site, Sites
from .tape import Tape
from .tensors import WeakTable
from .weights import OptimizerRecord, Weights

Action = Literal["clear", "clip", "scale", "write", "read"]
StreamEvent = Literal["call", "call with starts", "return"]


@dataclass(frozen=True)
class Update:
    """A change of the weights in the bit mask `weights`: by an optimizer, or by hand if `optimizer` is None."""

    site: Site
    optimizer: OptimizerRecord | None
    weights: int


@dataclass(frozen=True)
class Crash:
    """An exception has ended the run. `frames` are those of its traceback, outermost first."""

    error: BaseException
    site: Site
    frames: list[tuple[FrameType, int]]


@dataclass(frozen=True)
class Loader:
    """What is known about a DataLoader, or about indexing that picks a batch at random.

    Attributes:
        line: The line that made it.
        getitem_line: The last line of its data set's `__getitem__`, if the user wrote that method.
    """

    line: Line | None
    shuffled: bool
    getitem_line: Line | None = None


class Run:
    """What is known about the watched run. All checks share it, and it passes events on to them."""

    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.weights = Weights()
        self.lineage = Lineage(self.weights)
        self.tape = Tape(self.weights)
        self.loaders: dict[Line, Loader] = {}  # by the line that iterates over them
        self.optimizers: list[OptimizerRecord] = []
        self.updates = 0
        self.ending = "running"  # as in the report
        self.autocast: Line | None = None  # the outermost open autocast block
        self.modes: WeakTable[tuple[Site, int]] = WeakTable()  # the last train() or eval() called on a module
        self.last_mode: Site | None = None  # the last train() or eval() called on any module
        self.frozen: WeakTable[tuple[Site, int]] = WeakTable()  # where, and at which tick, parameters were frozen
        self.last_backward = 0  # the tick at which the last backward pass ended
        self.faults: list[str] = []  # tracebacks of the doctor's own exceptions
        self.experimenting = False
        self._listeners: dict[str, list[Any]] = {}

    @property
    def iteration(self) -> int:
        return self.lineage.iteration

    def frames(self) -> list[FrameType]:
        """The running frames of user code, outermost first."""
        frames = self.sites.frames(sys._getframe(1))
        return [frame for frame in frames if self.sites.owner(frame.f_code.co_filename) == "user"][::-1]

    def visible(self) -> Iterator[tuple[str, Any]]:
        """Every named object that the user's frames reach, and then the user's modules that only a framework holds."""
        yield from names.visible(self.frames()[::-1])
        held = (value for frame in self.sites.frames(sys._getframe(1)) for value in names.variables(frame).values())
        yield from names.walk(("self", value) for value in held if self._is_users_module(type(value)))

    def _is_users_module(self, kind: type) -> bool:
        code = getattr(kind.__init__, "__code__", None) if issubclass(kind, nn.Module) else None
        return code is not None and self.sites.owner(code.co_filename) == "user"

    def name(self, value: object) -> str | None:
        return names.name_of(value, self.frames()[::-1])

    def full_name(self, module: nn.Module) -> str:
        """A module's name as seen from the outermost frame, where it is not just `self`."""
        return names.name_of(module, self.frames()[:1]) or self.name(module) or type(module).__name__

    def modules(self) -> list[nn.Module]:
        """The modules whose calls are running, innermost first."""
        calls = (frame for frame in self.sites.frames(sys._getframe(1)) if frame.f_code.co_name == MODULE_CALL)
        return [module for frame in calls if isinstance(module := names.variables(frame).get("self"), nn.Module)]

    def construction_line(self, layer: torch.Tensor | nn.Module, otherwise: Site) -> Line:
        """The line that constructed a layer, given it or one of its parameters."""
        created = self.weights.created.get(layer)
        return (created[0] if created else otherwise).line

    def look_up(self, site: Site) -> None:
        """Fill in `site.layer` and `site.getitem_line`. This needs the site's frames, so it must be running now."""
        layers = self.modules() if "module.py" in site.torch_files else []
        made = self.weights.created.get(layers[0]) if layers else None
        loader = self.loaders.get(site.line) if "collate.py" in site.torch_files else None
        site.layer, site.getitem_line, site.looked_up = (
            made[0].line if made else None,
            loader.getitem_line if loader else None,
            True,
        )

    def listen(self, event: str, listener: Callable[..., None]) -> None:
        self._listeners.setdefault(event, []).append(listener)

    def notify(self, event: str, *details: Any) -> None:
        """Pass an event to the checks that listen for it. An exception in a check is recorded, and not raised."""
        for listener in self._listeners.get(event, ()):
            try:
                listener(*details)
            except Exception:
                self.note_fault()

    def close(self) -> None:
        """Let go of the user's frame and of every weak reference to the user's objects."""
        self.sites.base = None
        self._listeners.clear()
        self.tape.close()
        for weight in self.weights.all:
            weight.forget()
        for table in (self.weights.table, self.weights.created, self.lineage.table, self.modes, self.frozen):
            table.clear()

    def note_fault(self) -> None:
        if len(self.faults) < 5:
            self.faults.append(traceback.format_exc())
