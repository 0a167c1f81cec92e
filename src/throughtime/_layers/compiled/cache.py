"""Finds the compilation that a call needs, and makes it if there is none or the user's objects have changed."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..._compiler.starts import shapes_of
from ..._compiler.step import Compilation, Source, Variant
from ..._interface.layer import Begin, Layer, States, StepForm
from ..._nest import Nest, tree_map

_MOST = 16  # compilations for each cell: one for each batch size, mode and so on
_MOST_STOCK = 64
_of_stock: dict[Hashable, Compilation] = {}  # they hold no tensor of the user's, so all models can share them


def compilation(layer: Layer, form: StepForm, variant: Variant, x: Nest, state: States) -> Compilation:
    """A program with sequence starts is preferred to a new one without, if starts cost it nothing."""
    cache = form.cells[0].__dict__.setdefault("_compilations", {}) if form.cells else _of_stock
    given: Any = (x.shape[1:], x.dtype, x.device) if isinstance(x, Tensor) else repr(tree_map(_described, x))
    declared = [(each.requires_grad or variant.thawed, each.dtype, each.shape, each.stride()) for each in form.tensors]
    tied = len(set(map(id, form.tensors))) < len(declared) and [
        *map([*map(id, form.tensors)].index, map(id, form.tensors))
    ]
    key = form.key, given, torch.is_grad_enabled(), *declared, *(tied or ())
    for each in (variant,) if variant.starts else (variant._replace(starts=True), variant):
        found = cache.get((each, key))
        if found is None or (each is not variant and found.step is not None and not found.step.neutral):
            continue
        if (
            all(own is None or shapes_of(own) == known for own, known in zip(state, found.forms, strict=True))
            and found.holds()
        ):
            return found
    step = functools.partial(_with_state, layer) if variant.all_states else layer.step
    source = Source(step, layer.batch_dims, form.tensors, form.cells)
    made = Compilation(source, variant, tree_map(lambda leaf: leaf[0], x), state)
    cache.pop((variant, key), None)
    for old in list(cache)[: 1 - (_MOST if form.cells else _MOST_STOCK)]:
        cache.pop(old, None)
    cache[variant, key] = made
    return made


def _with_state(layer: Layer, x_t: Nest, state: States, begin: Begin) -> tuple[Nest, States]:
    y_t, after = layer.step(x_t, state, begin)
    return (y_t, layer.map_rows(lambda dim, leaf: leaf.movedim(dim, 0) if leaf.ndim > dim else leaf, after)), after


def _described(leaf: Tensor) -> tuple[Any, ...]:
    return leaf.shape[1:], leaf.dtype, leaf.device
