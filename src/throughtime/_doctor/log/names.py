"""Finds the names under which the user's code holds an object. No property or other user code is run."""

import inspect
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, TypeGuard

import torch
from torch import nn

from ..._torch_private import MODULE_CALL, MODULE_PARTS, WEIGHT_COPIES
from . import source
from .sites import Line, Sites

_OPAQUE = (type, ModuleType, FunctionType, FrameType, str, bytes, int, float, type(None), torch.optim.Optimizer)
_ITEMS = 64


def variables(frame: FrameType) -> dict[str, Any]:
    """A frame's local variables."""
    live = frame.f_locals
    copy = dict(live)
    # Before Python 3.13, reading f_locals leaves a snapshot on the frame that would keep the values alive.
    # Three references are the frame's, ours and the argument's: the user has not asked for locals().
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(live) <= 3:
        live.clear()
    return copy


def attributes(value: object) -> dict[str, Any]:
    """An object's stored attributes; for a module, its submodules, parameters and buffers too."""
    kind = type(value)
    if issubclass(kind, _OPAQUE) or kind.__module__.startswith("throughtime._doctor"):
        return {}
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        found = {}
    for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
        if isinstance(slot, MemberDescriptorType) and hasattr(value, name):
            found[name] = slot.__get__(value)
    if issubclass(kind, nn.Module):
        registered = [found.pop(key, {}) for key in MODULE_PARTS]
        found = {name: item for name, item in found.items() if not name.startswith(WEIGHT_COPIES)}
        for group in registered:
            found.update(group)
    return found


def children(value: Any) -> Iterator[tuple[str, Any]]:
    """The items or attributes of an object, each with its suffix, such as ``[0]`` or ``.h``. At most 64 items."""
    kind = type(value)
    if issubclass(kind, dict):
        for key, item in itertools.islice(dict.items(value), _ITEMS):
            yield f"[{key!r}]" if isinstance(key, str | int) else "[...]", item
    elif issubclass(kind, list | tuple | deque):
        fields = getattr(kind, "_fields", None)
        for index, item in enumerate(itertools.islice(value, _ITEMS)):
            yield f".{fields[index]}" if fields else f"[{index}]", item
    elif not issubclass(kind, torch.Tensor):
        for name, item in attributes(value).items():
            yield f"[{name}]" if str(name).isdigit() else f".{name}", item


def walk(roots: Iterable[tuple[str, Any]], *, modules: bool = True) -> Iterator[tuple[str, Any]]:
    """Every object that can be reached from some named ones, with its name, nearest first.

    A tensor is given once for each of its names. With `modules=False`, the walk does not enter modules.
    """
    todo = deque((name, value, 0) for name, value in roots)
    seen: set[int] = set()
    for _ in range(20_000):
        if not todo:
            return
        name, value, depth = todo.popleft()
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            yield name, value
        elif id(value) not in seen and not issubclass(kind, _OPAQUE[:-1]):
            seen.add(id(value))
            yield name, value
            if depth < 8 and (modules or not issubclass(kind, nn.Module)):
                todo.extend((name + suffix, item, depth + 1) for suffix, item in children(value))


def in_scopes(scopes: Iterable[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Everything within reach of some tables of variables."""
    return walk(item for scope in scopes for item in list(scope.items()) if not item[0].startswith(("__", ".", "@")))


def in_reach(sites: Sites) -> Iterator[tuple[str, Any]]:
    """Every named object that the user's running frames reach, and then the user's modules that a framework holds."""
    frames = sites.running()[::-1]
    yield from in_scopes([*map(variables, frames), *(frame.f_globals for frame in frames)])
    for frame in sites.frames():
        held = variables(frame).values() if sites.owner(frame) == "other" else ()
        for module in (value for value in held if issubclass(type(value), nn.Module)):
            if (constructor := source.last_line(type(module).__init__)) and sites.owner(constructor.file) == "user":
                yield from walk([("self", module)])


def running_modules(sites: Sites) -> list[nn.Module]:
    """The modules whose calls are running, innermost first."""
    calls = (frame for frame in sites.frames() if frame.f_code.co_name == MODULE_CALL)
    return [module for frame in calls if isinstance(module := variables(frame).get("self"), nn.Module)]


def name_of(value: object, sites: Sites) -> str | None:
    """The shortest expression that gives an object in the user's running code."""
    return next((name for name, found in in_reach(sites) if found is value), None)


def operands(frame: FrameType, number: int) -> Iterator[tuple[str, Any]]:
    """The named objects that the statement at a line reads, and the items of those that are containers."""
    scope = {**frame.f_globals, **variables(frame)}
    roots = []
    for parts in source.operands(Line(frame.f_code.co_filename, number)):
        found = scope.get(parts[0])
        for part in parts[1:]:
            found = dict(children(found)).get(f".{part}")
        if parts != ["self"]:
            roots.append((".".join(parts), found))
    return walk(roots, modules=False)


def handed(value: object, frames: list[tuple[FrameType, int]]) -> tuple[Line, str | None]:
    """The outermost of some frames' lines that reads an object, and its name there. Failing that, the innermost."""
    for frame, number in frames:
        if name := next((name for name, found in operands(frame, number) if found is value), None):
            return Line(frame.f_code.co_filename, number), name
    return Line(frames[-1][0].f_code.co_filename, frames[-1][1]), None


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Like `isinstance`, but never reads `__class__`, which would make a lazy proxy load its object."""
    return issubclass(type(value), torch.Tensor)


def quoted(name: str | None, otherwise: str) -> str:
    """A name in backticks for a message, or the words `otherwise` if no name was found."""
    return f"`{name}`" if name else otherwise


def listed(names: Iterable[str]) -> str:
    """Up to three names for a message, and a count of the rest. A description such as "a tensor" gets no backticks."""
    shown = [name if name.startswith("a ") else f"`{name}`" for name in dict.fromkeys(names)]
    if len(shown) > 3:
        shown[3:] = [f"{len(shown) - 3} more"]
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))
