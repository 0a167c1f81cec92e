"""Finding tensors among arguments, reading their layout safely, and keeping notes on them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar, Generic, TypeVar

import torch

from ..._torch_private import has_storage

V = TypeVar("V")
_SEQUENCES = (list, tuple)


def tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among some values and the lists and tuples in them."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES) and value and not isinstance(value[0], float):
            found += tensors(value)
    return found


def storage_of(tensor: torch.Tensor) -> object:
    """A tensor's storage, which all its views share, or None if it has none."""
    return tensor.untyped_storage() if has_storage(tensor) else None


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """A tensor's shape, or ``()`` for a nested tensor or a lazy parameter, which have none."""
    return () if tensor.is_nested or torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


class WeakTable(Generic[V]):
    """A dictionary with weak keys that are compared by identity, because `==` on tensors compares their elements."""

    _all: ClassVar[weakref.WeakSet[WeakTable[Any]]] = weakref.WeakSet()

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], V]] = {}
        self._all.add(self)

    def __del__(self) -> None:
        self._entries.clear()  # the entries' callbacks refer to the dict, so it would live on until a collection

    @classmethod
    def discard_everywhere(cls, *keys: object) -> None:
        """Remove some keys from every table, and with them the tables' weak references to the keys."""
        for table in list(cls._all):
            for key in keys:
                table.discard(key)

    def get(self, key: object) -> V | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry else None

    def set(self, key: object, value: V) -> None:
        # The callback is dict.pop(id, reference): it runs no Python code, so Ctrl-C is never lost in it.
        self._entries[id(key)] = weakref.ref(key, functools.partial(self._entries.pop, id(key))), value

    def discard(self, key: object) -> None:
        self._entries.pop(id(key), None)

    def keys(self) -> list[Any]:
        return [key for reference, _ in list(self._entries.values()) if (key := reference()) is not None]

    def values(self) -> list[V]:
        return [value for _, value in list(self._entries.values())]

    def __bool__(self) -> bool:
        return bool(self._entries)

    def clear(self) -> None:
        self._entries.clear()
