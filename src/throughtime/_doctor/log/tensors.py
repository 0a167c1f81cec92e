"""Finding tensors among arguments and in graphs, reading them safely, and keeping notes on them."""

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch

from ..._torch_private import foreach_norm, has_storage, raw_saved

V = TypeVar("V")
_SEQUENCES = (list, tuple)
_ORDERED = {torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64}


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


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is dense, and has elements that can be read."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and not tensor.is_meta and not tensor.is_nested


def span_of(tensor: torch.Tensor) -> tuple[float, float]:
    """A tensor's smallest and largest element, or zeros if it has none that can be read and ordered."""
    if not (tensor.dtype in _ORDERED and is_plain(tensor) and tensor.numel()):
        return 0.0, 0.0
    low, high = tensor.detach().aminmax()
    return low.item(), high.item()


def norms(tensors: Iterable[torch.Tensor]) -> list[float]:
    """The norm of each tensor. One whose elements cannot be read counts as 1."""
    given = [tensor if is_plain(tensor) else torch.ones(()) for tensor in tensors]
    return [size.item() for size in foreach_norm(given)] if given else []


def saved(node: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that a node saved for the backward pass, each with the attribute that unpacks it.

    Reading that attribute raises an error if the tensor was changed in place. Reading the tensor given here does not.
    """
    for attribute, unpacking in raw_saved(node).items():
        try:
            raw = getattr(node, attribute)
            items = list(raw) if isinstance(raw, tuple | list) else [raw]
            packed = any(item.unpack_hook for item in items)  # unpacking a checkpoint would run the model
            found = [] if packed else [item.data for item in items if item.data is not None]
        except RuntimeError:  # freed by an earlier pass
            continue
        yield from ((unpacking, tensor) for tensor in found)


class WeakTable(Generic[V]):
    """A dictionary with weak keys that are compared by identity, because `==` on tensors compares their elements."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], V]] = {}

    def __del__(self) -> None:
        self._entries.clear()  # the entries' callbacks refer to the dict, so it would live on until a collection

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

    def __bool__(self) -> bool:
        return bool(self._entries)

    def clear(self) -> None:
        self._entries.clear()
