"""A snapshot of the Python state that a function can reach, to tell later what has changed and to undo it."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from types import BuiltinFunctionType
from typing import Any, NamedTuple

from torch import nn

from .._torch_private import backward_hooks_of, backward_pre_hooks_of
from .python_walk import ABSENT, ANY_NAME, VALUES, Table, Walk, is_library, names_read, stores, views

# What a wrapper notes on itself.
OUR_NOTES = {"_search", "_places", "_answers", "_checked", "declares_batch", "init_reads_input"}


class Change(NamedTuple):
    what: str
    old: Any
    new: Any


class Move(NamedTuple):
    """A place that holds something else now."""

    put: Callable[[Any], None]
    old: Any
    new: Any
    get: Callable[[], Any]
    what: str


class PythonState:
    """What `roots` can reach, as it is now.

    Attributes:
        modules, tensors, codes: Those that were found.
        opaque, torch_generators: The arrays and random generators that were found, which `restore` leaves alone.
        complete: False if something was too large or is hidden in compiled code, so that a change could go unseen.
        iterates: Whether the code may advance an iterator that it can reach, which shows no change.
    """

    def __init__(self, *roots: Any, thorough: bool = False) -> None:
        self.roots, self._walk = roots, (walk := Walk(roots, thorough))
        self.modules, self.tensors, self.complete = walk.modules, walk.tensors, walk.complete
        self.opaque, self.codes, self.torch_generators = walk.opaque, walk.codes, walk.torch_generators
        self.iterates = walk.iterators and not walk.names.isdisjoint(("next", "__next__", "send"))
        self._copies = {id(held): _copy(held) for held in walk.containers if held}
        self._names = [*map(tuple, walk.sized)]
        # The same, flat, for `_is_same`.
        self._getters, self._followed, self._objects = list[Any](), list[str](), list[Any]()
        for table in walk.tables.values():
            self._getters += repeat(table.get, len(table.held))
            self._followed += table.held
            self._objects += table.held.values()
        self._views = [view for held in walk.containers if held for view in views(held)]
        self._objects += chain.from_iterable(self._views)
        self._sized = [*walk.containers, *walk.sized]
        self._lengths = [*map(len, self._sized)]

    def _is_same(self) -> bool:
        now = chain(map(operator.call, self._getters, self._followed, repeat(ABSENT)), *self._views)
        return [*map(len, self._sized)] == self._lengths and all(map(operator.is_, now, self._objects))

    def holds(self) -> bool:
        """Whether every place still holds the same object. This quick check ignores random generators."""
        return self._is_same() and all(read() == value for _, read, value in self._walk.probes)

    def changes(self) -> list[Change]:
        """What differs now, with each entry of a container on its own. The values of tensors are not compared."""
        found = []
        for key, (_, old, new, _, what) in self.moves().items():
            whole = isinstance(key, tuple) or isinstance(old, set) or len(old) != len(new)
            pairs = [(old, new)] if whole else zip(chain(*views(old)), chain(*views(new)), strict=True)
            found += [Change(what, a, b) for a, b in pairs if not is_same(a, b)]
        return found + [Change(what, None, None) for what in self.probed()]

    def probed(self) -> list[str]:
        """The names of what has changed and is no place: random generators, arrays and context variables."""
        return [what for what, read, value in (*self._walk.probes, *self._walk.generators) if read() != value]

    def is_lazy(self) -> bool:
        """Whether a weight has no values yet. The step that draws them must not be undone."""
        return any(map(nn.parameter.is_lazy, self.tensors))

    def is_tally(self, name: Any, value: Any) -> bool:
        """Whether `name` is a count that the code only adds to, as in ``self.calls += 1``, so that no step reads it."""
        owners = [table.owner for table in self._walk.tables.values() if name in table.held]
        kinds = [owner if isinstance(owner, type) else type(owner) for owner in owners]
        if type(value) is not int or not owners or not self.complete:
            return False
        if any(
            is_library(base.__module__) for kind in kinds for base in kind.__mro__ if base not in (nn.Module, object)
        ):
            return False
        return all(names_read(code).isdisjoint((name, *ANY_NAME)) for code in self.codes)

    def moves(self, written: Sequence[Any] = ()) -> dict[Any, Move]:
        """The attributes, closures, globals and containers that have changed, each under a key of its own.

        A place that still holds one of the `written` tensors counts too. Its move has the same `old` and `new`.
        """
        found: dict[Any, Move] = {}
        if not written and self._names == [*map(tuple, self._walk.sized)] and self._is_same():
            return found
        for live, names in zip(self._walk.sized, self._names, strict=True):
            for name in live.keys() - names - OUR_NOTES:
                found[id(live), name] = _move(Table(None, live), name, ABSENT)
        for key, table in self._walk.tables.items():
            for name, old in table.held.items():
                if (now := table.get(name, ABSENT)) is not old or (written and id(now) in map(id, written)):
                    found[key, name] = _move(table, name, old)
        for held in self._walk.containers:
            if (held or id(held) in self._copies) and _differs(held, old := self._copies.get(id(held))):
                put, get = functools.partial(_fill, held), functools.partial(_copy, held)
                found[id(held)] = Move(put, old or type(get())(), get(), get, f"a {type(held).__name__}")
        return found

    def has_backward_code(self) -> bool:
        """Whether the code may set a gradient hook, or call a custom Function or a module that has backward hooks."""
        hooked = any(backward_hooks_of(each) or backward_pre_hooks_of(each) for each in self.modules)
        hooked = hooked or not self._walk.names.isdisjoint(("register_hook", "register_prehook"))
        return hooked or not self.complete or any(code.co_name == "backward" for code in self.codes)

    def may_store(self) -> bool:
        """Whether the code may assign to an attribute, a closure variable, a global or a container."""
        return any(stores(code) for code in self.codes if code.co_name != "__init__")

    def callbacks(self) -> list[str]:
        """The names under which Python's own functions are stored, such as the ``append`` of a list."""
        found = (
            pair for pair in zip(self._followed, self._objects, strict=False) if type(pair[1]) is BuiltinFunctionType
        )
        return [name for name, function in found if function.__module__ in (None, "builtins")]

    def reaches(self, keys: Iterable[Any]) -> bool:
        """Whether the places with these keys of `moves` were found, or could be added to a table that was."""
        holders = {*map(id, self._sized), *self._walk.tables}
        return all((key[0] if isinstance(key, tuple) else key) in holders for key in keys)

    def read_moves(self) -> dict[Any, Move]:
        """The `moves` that a step may read: all but the counters for which `is_tally` holds."""
        moves = self.moves().items()
        return {key: move for key, move in moves if not (isinstance(key, tuple) and self.is_tally(key[1], move.new))}

    def restore(self) -> None:
        """Undo the changes to attributes, closures, globals and containers."""
        for move in self.moves().values():
            move.put(move.old)


def _move(table: Table, name: str, old: Any) -> Move:
    put, get = functools.partial(table.put, name), functools.partial(table.get, name, ABSENT)
    return Move(put, old, get(), get, "a closure variable" if name == "cell_contents" else name)


def _differs(held: Any, old: Any) -> bool:
    if old is None or len(held) != len(old):
        return True
    return held != old if isinstance(held, set) else not all(map(operator.is_, chain(*views(old)), chain(*views(held))))


def _fill(held: Any, contents: Any) -> None:
    held.clear()
    held.update(contents) if isinstance(held, dict | set) else held.extend(contents)


def _copy(held: Any) -> Any:
    return dict(dict.items(held)) if isinstance(held, dict) else set(held) if isinstance(held, set) else list(held)


def is_same(a: Any, b: Any) -> bool:
    """Whether they are one object or equal values, also within tuples and lists."""
    if type(a) in (tuple, list) and type(b) is type(a) and a is not b:
        return len(a) == len(b) and all(map(is_same, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, VALUES) and bool(a == b))
