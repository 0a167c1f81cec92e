"""Nests of tensors: tuples, named tuples, lists and dicts, on torch's pytree.

Leaves that are not tensors (``None``, numbers) belong to the nest's structure and pass through untouched.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Nest = Any


class Spec(NamedTuple):
    """A nest without its tensors."""

    tree: pytree.TreeSpec | None  # None for a bare tensor
    constants: tuple[tuple[int, Any], ...]  # (position, value) of each leaf that is no tensor


_BARE = Spec(None, ())


def flatten(nest: Nest) -> tuple[list[Tensor], Spec]:
    """The tensors of a nest, in order, and what `unflatten` needs to rebuild it."""
    if isinstance(nest, Tensor):
        return [nest], _BARE
    flat, tree = pytree.tree_flatten(nest)
    constants = tuple((i, leaf) for i, leaf in enumerate(flat) if not isinstance(leaf, Tensor))
    return [leaf for leaf in flat if isinstance(leaf, Tensor)], Spec(tree, constants)


def unflatten(tensors: Iterable[Any], spec: Spec) -> Nest:
    """The inverse of `flatten`."""
    flat = list(tensors)
    if spec.tree is None:
        return flat[0]
    for position, value in spec.constants:
        flat.insert(position, value)
    return pytree.tree_unflatten(flat, spec.tree)


def leaves(nest: Nest) -> list[Tensor]:
    """The tensors of a nest, in order."""
    # The common containers skip pytree, whose cost is that of a small cell's whole step.
    if isinstance(nest, Tensor):
        return [nest]
    if type(nest) in (tuple, list):
        return [leaf for child in nest for leaf in leaves(child)]
    return [] if nest is None else flatten(nest)[0]


def tree_map(fn: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Apply `fn` to each tensor of `nest`, along with whatever stands at the same place in `others`."""
    if isinstance(nest, Tensor):
        return fn(nest, *others)
    if nest is None:
        return None
    kind = type(nest)
    if kind in (tuple, list):
        if not others:
            return kind([tree_map(fn, child) for child in nest])
        if all(isinstance(other, tuple | list) and len(other) == len(nest) for other in others):
            return kind([tree_map(fn, *children) for children in zip(nest, *others, strict=True)])
    elif issubclass(kind, tuple) and hasattr(kind, "_fields") and all(isinstance(other, tuple) for other in others):
        return kind(*[tree_map(fn, *children) for children in zip(nest, *others, strict=True)])
    return pytree.tree_map(lambda leaf, *rest: fn(leaf, *rest) if isinstance(leaf, Tensor) else leaf, nest, *others)


def refill(nest: Nest, tensors: Iterable[Any]) -> Nest:
    """A nest of the same form, holding `tensors` in order."""
    supply = iter(tensors)
    return tree_map(lambda _: next(supply), nest)


def gather(fn: Callable[[tuple[Tensor, ...]], Tensor], nests: Sequence[Nest]) -> Nest:
    """Join nests of one form, leaf by leaf, with `torch.stack`, `torch.cat` or the like."""
    return tree_map(lambda *parts: fn(parts), *nests)


def describe(nest: Nest) -> str:
    """The form and shapes of a nest, for error messages."""
    return str(tree_map(lambda leaf: list(leaf.shape), nest))


def nbytes(nest: Nest) -> int:
    """The bytes that dense copies of the nest's tensors would take."""
    return sum(leaf.numel() * leaf.element_size() for leaf in leaves(nest))


def detached(nest: Nest) -> Nest:
    return tree_map(Tensor.detach, nest)


def copied(nest: Nest) -> Nest:
    """A copy with its own memory and no graph."""
    return tree_map(lambda leaf: leaf.detach().clone(), nest)


def needs_gradient(nest: Nest) -> bool:
    return any(leaf.requires_grad for leaf in leaves(nest))


def as_tensors(nest: Nest) -> Nest:
    """The nest with its NumPy arrays as tensors over the same memory, so that a memory map stays on disk."""
    if isinstance(nest, Tensor):
        return nest
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
        return pytree.tree_map_only(
            np.ndarray, lambda a: torch.from_numpy(a if min(a.strides, default=0) >= 0 else a.copy()), nest
        )
