"""Finds all the Python state that a function can reach: attributes, closures and globals, and what they hold.

The walk reads code and runs none. It follows an attribute only if some code on the way names it, or could name anything
through ``getattr``, so a training loop's own counters and logs are left out.
"""

import array
import contextvars
import dis
import functools
import logging
import random
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterator, Mapping
from enum import Enum
from itertools import chain, pairwise
from numbers import Number
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._torch_private import MODULE_HOOKS, MODULE_PARTS, global_module_hooks

ABSENT: Any = object()

_MOST_OBJECTS, _MOST_BYTES = 20_000, 2**20
_THOROUGH = 100  # how many times as much a walk may visit if it is made once, and not at every call
_LIBRARIES = {"torch", "numpy", __name__.partition(".")[0], *sys.stdlib_module_names} - {"__main__"}
VALUES = (NoneType, Number, str, bytes, Enum, range, torch.dtype, torch.device, torch.Size, np.generic)
_IGNORED = (*VALUES, logging.Logger, torch.Generator, CodeType)
ANY_NAME = {"getattr", "setattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
_ANY_PART = {"children", "modules", "parameters", "buffers", "get_submodule", "get_parameter", "get_buffer"}
_ANY_PART |= {*MODULE_PARTS, *(f"named_{name}" for name in _ANY_PART)}
_ANY_NAME_OR_PART = ANY_NAME | _ANY_PART
_STORING = {"setattr", "register_buffer", "append", "appendleft", "insert", "extend", "update"}
_CALLED_BY_TORCH = {"forward", "backward", "setup_context", "training"}
_NEVER_CALLED = {
    "__init__",
    "__post_init__",
    "__repr__",
    "__str__",
    "__getstate__",
    "__setstate__",
    "__init_subclass__",
    # From Python 3.14, these close over the class's own dict, to which `copy` and `pickle` add a cache.
    "__annotate__",
    "__annotate_func__",
}


class Slot(NamedTuple):
    """A named place that was found, with the value that it held."""

    get: Callable[[str, Any], Any]
    name: str
    value: Any
    owner: Any
    table: Any  # the dict that holds it, if it is no attribute of a class, a closure or an object with slots


def views(held: Any) -> tuple[Any, ...]:
    """Live views of a container's contents. A subclass of dict is read without running its own methods."""
    return (dict.keys(held), dict.values(held)) if isinstance(held, dict) else (held,)


def _is_alive(proxy: Any) -> bool:
    try:
        return bool(proxy.__class__)
    except ReferenceError:
        return False


def is_library(name: Any) -> bool:
    return isinstance(name, str) and name.partition(".")[0] in _LIBRARIES


@functools.lru_cache(4096)
def names_in(code: CodeType) -> frozenset[str]:
    names = {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}
    return frozenset(names.union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))))


@functools.lru_cache(4096)
def names_read(code: CodeType) -> frozenset[str]:
    """The names that are loaded, other than for an augmented assignment to an attribute."""
    pairs = pairwise(dis.get_instructions(code))
    loads = [
        step.argval
        for before, step in pairs
        if step.opname.startswith("LOAD_") and (before.opname, step.opname) != ("COPY", "LOAD_ATTR")
    ]
    inner = [names_read(value) for value in loads if isinstance(value, CodeType)]
    return frozenset({value for value in loads if isinstance(value, str)}.union(*inner))


@functools.lru_cache(4096)
def stores(code: CodeType) -> bool:
    """Whether it assigns outside its own variables, other than by ``+= 1``, or names a function that does."""
    assigns, counts = False, False
    for before, step in pairwise(each for each in dis.get_instructions(code) if each.opname != "SWAP"):
        outside = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        assigns |= not counts and (outside or step.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR"))
        counts = step.argrepr in ("+=", "-=") and before.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return assigns or not _STORING.isdisjoint(code.co_names) or any(map(stores, inner))


@functools.lru_cache(4096)
def _imports(code: CodeType, name: str) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    own = any(each.opname == "IMPORT_NAME" and each.argval == name for each in dis.get_instructions(code))
    return own or any(_imports(each, name) for each in inner)


class Walk:
    """Visits everything that `roots` reach. Its attributes list what was found.

    The caller may name some `idle` code, which it knows will not run.
    """

    def __init__(self, roots: tuple[Any, ...], thorough: bool, idle: Container[CodeType] = ()) -> None:
        self._room, self._idle = _THOROUGH if thorough else 1, idle
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.opaque: list[Any] = []
        self.codes: list[CodeType] = []
        self.slots: list[Slot] = []
        self.containers: list[Any] = []
        self.sized: list[tuple[dict[str, Any], Any]] = []  # tables in which a new name counts as a change
        self.probes: list[tuple[str, Callable[[], Any], Any]] = []
        self.generators: list[tuple[str, Callable[[], Any], Any]] = []
        self.names, self.complete, self.iterators = set(_CALLED_BY_TORCH), True, False
        self._named: list[tuple[Any, Mapping[str, Any], set[str], set[str]]] = []  # tables that are followed by name
        self._seen: dict[int, Any] = {}
        self._classes: set[type] = set()
        self._watched: set[tuple[int, str]] = set()
        self._todo = [*roots, *global_module_hooks()]
        names, tables = 0, 0  # how many were known when the tables were last followed
        while self._todo:
            while self._todo:
                self._visit(self._todo.pop())
            first, names, tables = tables if names == len(self.names) else 0, len(self.names), len(self._named)
            for owner, table, done, wildcards in self._named[first:]:
                if not table:
                    continue
                wanted = table.keys() if wildcards & self.names else table.keys() & self.names
                for name in sorted(wanted - done, key=str):
                    done.add(name)
                    self._watch(owner, table, name)
        for owner, table, _, _ in self._named:  # an instance may come to hide an attribute of its class
            if not isinstance(owner, type | ModuleType) and table is vars(owner):
                self.sized.append((table, owner))

    def _watch(self, owner: Any, table: Mapping[str, Any] | None, name: str) -> None:
        own = table if isinstance(table, dict) else None
        key = (id(owner if own is None else own), name)
        if key not in self._watched:
            self._watched.add(key)
            get = functools.partial(getattr, owner) if table is None else table.get
            self.slots.append(Slot(get, name, value := get(name, ABSENT), owner, own))
            kind: Any = type(value)
            if not _is_ignored(kind):
                self._todo.append(value)

    def _visit(self, value: Any) -> None:
        kind: Any = type(value)
        if id(value) in self._seen or value is ABSENT or _is_ignored(kind):
            return
        self._seen[id(value)] = value
        if kind in weakref.ProxyTypes and not _is_alive(value):
            return
        if kind in _PLAIN_CONTAINERS and not value and not getattr(value, "__dict__", None):
            self.containers.append(value)  # as most of a module's tables of hooks are
            return
        size = len(value) if isinstance(value, tuple | list | dict | set | deque) else 0
        if len(self._seen) + size > _MOST_OBJECTS * self._room:
            self.complete = False
        elif isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, nn.Module) and not isinstance(value, _WITH_CONTENTS):
            self._instance(value)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, MethodType | BuiltinFunctionType):
            owner = value.__self__
            self._todo += getattr(value, "__func__", None), None if isinstance(owner, ModuleType) else owner
        elif isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] not in _LIBRARIES or value.__name__ in _WITH_STATE:
                self._named.append((value, vars(value), set(), set()))
        elif isinstance(value, type):
            self._class(value)
            self._todo += [vars(kind).get("__init__") for kind in value.__mro__ if not is_library(kind.__module__)]
        elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            if isinstance(value, random.SystemRandom):
                self.generators.append(("the system's random generator", object, None))
            else:
                self.opaque.append(value)
                read = functools.partial(_generator_state, value)
                self.generators.append(("Python's or NumPy's random generator", read, read()))
        else:
            self._contents(value)
            if kind not in (list, dict, tuple):
                self._instance(value)

    def _function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():
            if cell > EMPTY_CELL:  # which does not compare the contents
                self._watch(cell, None, "cell_contents")
        if not is_library(function.__globals__.get("__name__")) and function.__code__ not in self._idle:
            names = names_in(function.__code__)
            self.names |= names
            self.codes.append(function.__code__)
            self._todo += [
                sys.modules[name] for name in names & sys.modules.keys() if _imports(function.__code__, name)
            ]
            for name in sorted(names & function.__globals__.keys()):
                self._watch(None, function.__globals__, name)
            self._todo += function.__defaults__, function.__kwdefaults__, function.__dict__

    def _class(self, kind: type) -> None:
        for base in _users_bases(kind):
            if base not in self._classes:
                self._classes.add(base)
                table = vars(base)
                special = {name for name in table if name.startswith("__")}
                self._named.append((base, table, special, {"getattr"}))
                for name in sorted(special - _NEVER_CALLED):
                    if isinstance(table[name], FunctionType):
                        self._watch(base, table, name)

    def _contents(self, value: Any) -> None:
        if isinstance(value, list | dict | set | deque):
            self.containers.append(value)
            self._todo += chain(*views(value))
        elif isinstance(value, tuple | frozenset):
            self._todo += value
        elif isinstance(value, functools.partial):
            self._todo += value.func, value.args, value.keywords
        elif isinstance(value, staticmethod | classmethod | property):
            self._todo.append(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, weakref.ref):
            self._todo.append(value())
        elif isinstance(value, contextvars.ContextVar):
            self.probes.append((value.name, lambda: id(value.get(ABSENT)), id(value.get(ABSENT))))
            self._todo.append(value.get(ABSENT))
        elif isinstance(value, np.ndarray):
            if value.nbytes > _MOST_BYTES * self._room or value.dtype.hasobject:
                self.complete = False
            else:
                self.opaque.append(plain := np.asarray(value))  # a subclass may have methods of its own
                self.probes.append(("a NumPy array", plain.tobytes, plain.tobytes()))
        elif isinstance(value, array.array | bytearray | memoryview):
            self.probes.append(("an array", functools.partial(bytes, value), bytes(value)))
        elif isinstance(value, Iterator):
            self.iterators = True

    def _instance(self, value: Any) -> None:
        kind: Any = type(value)
        self._class(kind)
        slots, library, ours = _traits(kind)
        for name in slots:
            self._watch(value, None, name)
        table = getattr(value, "__dict__", None)
        if isinstance(value, torch.jit.ScriptModule):
            self.complete = False
            self.modules += value.modules()
            self.tensors += *value.parameters(), *value.buffers()
        if not isinstance(table, dict) or isinstance(value, torch.jit.ScriptModule):
            return
        # We do not read a library's code, so it may use any attribute. Our own modules keep their streams private.
        skipped = {name for name in table if name.startswith("_")} if ours else set()
        if isinstance(value, nn.Module):
            self.modules.append(value)
            skipped |= _MODULE_TABLES & table.keys()
            for hooks in map(table.__getitem__, MODULE_HOOKS):
                (self._todo if hooks else self.containers).append(hooks)
            for name in MODULE_PARTS:
                self._named.append((value, table[name], set(), {"forward"} if library else _ANY_NAME_OR_PART))
                self.sized.append((table[name], value))
        self._named.append((value, table, skipped, {"forward"} if library else ANY_NAME))


@functools.lru_cache(1024)
def _is_ignored(kind: type) -> bool:
    return issubclass(kind, _IGNORED)


@functools.lru_cache(1024)
def _users_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not is_library(base.__module__)]


@functools.lru_cache(1024)
def _traits(kind: type) -> tuple[list[str], bool, bool]:
    """The slots of a class, whether it has code of a library, and whether it has code of ours."""
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if not name.startswith("__")]
    bases = [base.__module__ for base in kind.__mro__ if base not in (nn.Module, object) and vars(base).keys() - _BARE]
    library = any(is_library(name) and name not in ("abc", "typing") for name in bases)
    return slots, library, any(name.startswith(__name__.partition(".")[0] + ".") for name in bases)


_PLAIN_CONTAINERS = {list, dict, set, OrderedDict}
_WITH_CONTENTS = list, dict, set, deque, tuple, Iterator
EMPTY_CELL: Any = CellType()
_WITH_STATE = ("random", "numpy", "numpy.random", "os")
_BARE = {"__module__", "__doc__", "__dict__", "__weakref__", "__slots__"}
_MODULE_TABLES = vars(nn.Module()).keys() - {"training"}


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    return [np.asarray(part).tobytes() for part in generator.get_state()]
