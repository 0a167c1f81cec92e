"""Finds all the Python state that a function can reach: attributes, closures and globals, and what they hold.

The walk reads code and runs none. It follows an attribute only if some code on the way names it, or could name anything
through ``getattr``, so a training loop's own counters and logs are left out.
"""

import array
import contextvars
import dis
import functools
import io
import logging
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence, Set
from contextlib import ContextDecorator, suppress
from enum import Enum
from itertools import chain, pairwise, repeat
from numbers import Number
from operator import itemgetter
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._torch_private import MODULE_HOOKS, MODULE_PARTS, global_module_hooks

ABSENT: Any = object()

_MOST_OBJECTS, _MOST_BYTES = 20_000, 2**20
_THOROUGH = 100  # how many times as much a walk may visit if it is made once, and not at every call
_LIBRARIES = {"torch", "numpy", __name__.partition(".")[0], *sys.stdlib_module_names} - {"__main__"}
VALUES = (NoneType, Number, str, bytes, Enum, range, torch.dtype, torch.device, torch.Size, np.generic)
_IGNORED = (*VALUES, logging.Logger, CodeType)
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


class Table:
    """Named places: the entries of the dict `live`, or else the attributes of `owner`.

    `held` has the places that were followed, each with the value that it had then.
    """

    __slots__ = "get", "held", "live", "owner"

    def __init__(self, owner: Any, live: Mapping[str, Any] | None) -> None:
        self.owner, self.live, self.held = owner, live, dict[str, Any]()
        self.get: Callable[[str, Any], Any] = functools.partial(getattr, owner) if live is None else live.get

    def put(self, name: str, value: Any) -> None:
        if isinstance(self.live, dict):
            self.live.pop(name, None) if value is ABSENT else self.live.update({name: value})
        else:
            delattr(self.owner, name) if value is ABSENT else setattr(self.owner, name, value)


def _is_installed(file: Any) -> bool:
    return isinstance(file, str) and "-packages" in file


def _is_a_packages(kind: type) -> bool:
    """Only named methods of such a class are followed. Those that build or load a model lead through all its code."""
    return _is_installed(getattr(sys.modules.get(kind.__module__), "__file__", None))


def _is_output(stream: Any) -> bool:
    return isinstance(stream, io.IOBase) and (stream.closed or stream.writable())


def views(held: Any) -> tuple[Any, ...]:
    """Live views of a container's contents. A subclass of dict is read without running its own methods."""
    return (dict.keys(held), dict.values(held)) if isinstance(held, dict) else (held,)


def is_library(name: Any) -> bool:
    return isinstance(name, str) and name.partition(".")[0] in _LIBRARIES


@functools.lru_cache(4096)
def names_in(code: CodeType) -> frozenset[str]:
    names = {*filter(str.isidentifier, code.co_names)}  # the others are a tool's, as in pytest's rewritten assertions
    names.update(value for value in code.co_consts if isinstance(value, str))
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
def _imports(code: CodeType) -> list[str]:
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _imports(each)]
    return [each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"] + inner


class Walk:
    """Visits everything that `roots` reach. Its attributes list what was found.

    The caller may name some `idle` code, which it knows will not run.
    """

    def __init__(self, roots: tuple[Any, ...], thorough: bool, idle: Container[CodeType] = ()) -> None:
        self._room, self._idle = _THOROUGH if thorough else 1, idle
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.opaque: list[Any] = []
        self.torch_generators: list[torch.Generator] = []
        self.codes: list[CodeType] = []
        self.tables: dict[int, Table] = {}  # by the id of the dict, or else of the owner
        self.containers: list[Any] = []
        self.sized: list[dict[str, Any]] = []  # dicts in which a new name counts as a change
        self.probes: list[tuple[str, Callable[[], Any], Any]] = []
        self.generators: list[tuple[str, Callable[[], Any], Any]] = []
        self.names, self.complete, self.iterators = set(_CALLED_BY_TORCH), True, False
        # The globals of installed packages are visited last. The iterators behind them are none of the user's.
        self._in_packages, self._postponed = False, list[Any]()
        # The tables that are followed by name, each with the names to leave out, and those that stand for all others.
        self._named: list[tuple[Table, Any, Set[str], Set[str]]] = []
        self._classes: set[type] = set()
        self._todo = todo = [*roots, *global_module_hooks()]
        self._seen = seen = {id(ABSENT): ABSENT}
        names, tables = 0, 0  # how many were known when the tables were last followed
        while todo:
            while todo:
                value = todo.pop()
                if (visit := _visitor(type(value))) and id(value) not in seen and self._has_room(1):  # type: ignore[arg-type]
                    seen[id(value)] = value
                    visit(self, value)
            first, names, tables = tables if names == len(self.names) else 0, len(self.names), len(self._named)
            for table, keys, skipped, wildcards in self._named[first:]:
                wanted = keys & self.names if self.names.isdisjoint(wildcards) else {*keys}
                if wanted := wanted.difference(table.held, skipped):
                    self._watch(table, sorted(wanted, key=str))
            if not todo:
                todo += self._postponed
                self._in_packages, self._postponed = True, []

    def _has_room(self, count: int) -> bool:
        fits = len(self._seen) + count <= _MOST_OBJECTS * self._room
        self.complete &= fits
        return fits

    def _table(self, owner: Any, live: Mapping[str, Any] | None = None) -> Table:
        key = id(live if isinstance(live, dict) else owner)
        return self.tables.get(key) or self.tables.setdefault(key, Table(owner, live))

    def _watch(self, table: Table, names: Sequence[str]) -> None:
        values = [*map(table.get, names, repeat(ABSENT))]
        table.held.update(zip(names, values, strict=True))
        theirs = type(table.live) is dict and _is_installed(table.live.get("__file__"))
        (self._postponed if theirs else self._todo).extend(values)

    def _follow(self, owner: Any, live: Mapping[str, Any], skipped: Set[str], wildcards: Set[str]) -> Table:
        self._named.append((table := self._table(owner, live), live.keys(), skipped, wildcards))
        return table

    def _tensor(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)

    def _proxy(self, proxy: Any) -> None:
        with suppress(ReferenceError):
            if visit := _visitor(proxy.__class__):
                visit(self, proxy)

    def _other(self, value: Any) -> None:
        if isinstance(value, MethodType | BuiltinFunctionType):
            owner = value.__self__
            self._todo += getattr(value, "__func__", None), None if isinstance(owner, ModuleType) else owner
        elif isinstance(value, ModuleType):
            if value.__name__ in _WITH_STATE or not is_library(value.__name__):
                self._follow(value, vars(value), _NO_NAMES, _NO_NAMES)
        elif isinstance(value, type):
            self._class(value)
            self._todo += [vars(kind).get("__init__") for kind in _users_bases(value) if not _is_a_packages(kind)]
        elif isinstance(value, torch.jit.ScriptModule):
            self.complete = False
            self.modules += value.modules()
            self.tensors += *value.parameters(), *value.buffers()
        elif isinstance(value, ContextDecorator) and type(value).__module__ == "contextlib":
            self._todo += (each for each in vars(value).values() if not isinstance(each, Iterator))  # it starts anew
        elif isinstance(value, torch.Generator):
            self.torch_generators.append(value)
        elif isinstance(value, random.SystemRandom):
            self.generators.append(("the system's random generator", object, None))
        elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            self.opaque.append(value)
            read = functools.partial(_generator_state, value)
            self.generators.append(("Python's or NumPy's random generator", read, read()))
        else:
            self._contents(value)
            self._instance(value)

    def _function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():
            if cell > EMPTY_CELL:  # which does not compare the contents
                self._watch(self._table(cell), ["cell_contents"])
        code, scope = function.__code__, function.__globals__
        if not is_library(scope.get("__name__")) and code not in self._idle:
            self.names |= (names := names_in(code))
            self.codes.append(code)
            self._todo += map(sys.modules.get, _imports(code))
            self._watch(self._table(None, scope), sorted(scope.keys() & names))
            self._todo += function.__defaults__, function.__kwdefaults__, function.__dict__

    def _class(self, kind: type) -> None:
        for base in _users_bases(kind):
            if base not in self._classes:
                self._classes.add(base)
                special = {name for name in vars(base) if name.startswith("__")}
                called = [name for name in special - _NEVER_CALLED if isinstance(vars(base)[name], FunctionType)]
                wildcards = _NO_NAMES if _is_a_packages(base) else {"getattr"}
                self._watch(self._follow(base, vars(base), special, wildcards), sorted(called))

    def _container(self, value: Any) -> None:
        if self._has_room(len(value)):
            if not isinstance(value, tuple | frozenset):
                self.containers.append(value)
            self._todo += chain(*views(value)) if value else ()

    def _contents(self, value: Any) -> None:
        if isinstance(value, list | dict | set | deque | tuple | frozenset):
            self._container(value)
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
        elif isinstance(value, Iterator) and not _is_output(value):
            self.iterators |= not self._in_packages

    def _instance(self, value: Any) -> None:
        kind: Any = type(value)
        self._class(kind)
        slots, library, ours = _traits(kind)
        if slots:
            self._watch(self._table(value), slots)
        if not isinstance(own := getattr(value, "__dict__", None), dict):
            return
        # We do not read a library's code, so it may use any attribute. Our own objects keep their streams private.
        skipped = {name for name in own if name.startswith("_")} if ours else _NO_NAMES
        if isinstance(value, nn.Module):
            self.modules.append(value)
            skipped = skipped | _MODULE_TABLES if ours else _MODULE_TABLES
            for hooks in _hooks_in(own):
                (self._todo if hooks else self.containers).append(hooks)
            self.sized += (parts := _parts_in(own))
            for each in filter(None, parts):
                self._follow(value, each, _NO_NAMES, _CALLED_BY_TORCH if library else _ANY_NAME_OR_PART)
        self._follow(value, own, skipped, _CALLED_BY_TORCH if library else ANY_NAME)
        self.sized.append(own)  # an instance may come to hide an attribute of its class


@functools.lru_cache(1024)
def _visitor(kind: type) -> Callable[[Walk, Any], None] | None:
    if issubclass(kind, Tensor):
        return Walk._tensor
    if issubclass(kind, nn.Module) and not issubclass(kind, (*_WITH_CONTENTS, torch.jit.ScriptModule)):
        return Walk._instance
    if kind in (list, dict, tuple, set):
        return Walk._container
    if kind in weakref.ProxyTypes:
        return Walk._proxy
    return Walk._function if kind is FunctionType else None if issubclass(kind, _IGNORED) else Walk._other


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


_NO_NAMES = frozenset[str]()
_hooks_in, _parts_in = itemgetter(*MODULE_HOOKS), itemgetter(*MODULE_PARTS)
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
