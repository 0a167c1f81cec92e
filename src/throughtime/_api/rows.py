"""`last` and `select_state`, which pick from the rows of outputs and states."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from .._eager.state_checks import check_axis
from .._interface.inputs import as_lengths, as_rows, leading_shape
from .._interface.layer import Layer, States
from .._interface.masks import select
from .._layers.build import Layers, build, listed
from .._layers.wiring import inner_states
from .._modules.kinds import Residual
from .._modules.wrappers import Recurrent
from .._nest import Nest, axes_of, describe, leaves, tree_map
from .arguments import flipped, states_of
from .kept import kept_in_last_call


@overload
def last(y: Tensor, lengths: Any = None, *, batch_first: bool = False) -> Tensor: ...
@overload
def last(y: Nest, lengths: Any = None, *, batch_first: bool = False) -> Nest: ...
def last(y: Nest, lengths: Any = None, *, batch_first: bool = False) -> Nest:
    """Picks each sequence's output at its last real step, for example to classify padded sequences.

    Examples:
        >>> tt.last(torch.arange(6.0).view(3, 2), [3, 1])
        tensor([4., 1.])

    Args:
        y: Outputs, ``[time, batch, ...]``, as a tensor or as nested tuples, lists or dicts of tensors.
        lengths: For each row of the batch, how many steps are real. None means all of them.
        batch_first: Whether `y` is ``[batch, time, ...]``.

    Returns:
        ``[batch, ...]``. A row of length 0 gives zeros.
    """
    sizes = leading_shape(y, 2, "y", "[batch, time, ...]" if batch_first else "[time, batch, ...]")
    y, (steps, batch) = (flipped(y), sizes[::-1]) if batch_first else (y, sizes)
    if lengths is None:
        return tree_map(lambda leaf: leaf[-1], y)
    lengths = as_lengths(lengths, steps, batch)
    at = ((lengths - 1).clamp(min=0), torch.arange(batch, device="cpu"))
    return select(lengths > 0, tree_map(lambda leaf: leaf[at], y), None, 0)


def select_state(layers: Layers, state: Nest, rows: Any) -> Nest:
    """Picks, reorders or repeats rows of the batch in a state, for example in a beam search.

    Layers have their batch on different axes of their state, and this finds the right one for each. Gradients flow
    through it. A cell that keeps a part of its state in an attribute raises an error.

    Examples:
        >>> gru = nn.GRU(1, 8, num_layers=2)
        >>> state = tt.unroll(gru, torch.randn(5, 4, 1))[1]
        >>> tt.select_state(gru, state, [3, 0, 0]).shape
        torch.Size([2, 3, 8])

    Args:
        layers: The layers that the state belongs to. For a `Stateful`, pass ``rnn.layers``.
        state: Their state. None is returned as it is.
        rows: The rows to keep, as indices, a slice or a bool mask. Indices may repeat.
    """
    modules, many = listed(layers)
    states = states_of(state, modules, many, "state")
    layer = build(modules, [None] * len(modules), "auto", 1)
    if (batch := batch_size(layer, states, "state")) is None:
        return state
    chosen = as_rows(rows, batch)
    check_axes(layer, states, batch)
    if kept_in_last_call(layer).places:
        raise ValueError(
            "A layer keeps a part of its state in an attribute, which would not follow the selected rows. Return that "
            "tensor in the layer's state, or index the state and the attribute yourself."
        )

    def pick(dim: int, leaf: Tensor) -> Tensor:
        if leaf.ndim <= dim:
            return leaf  # such as a step counter that all rows share
        if leaf.shape[dim] != batch:
            raise ValueError(f"Expected a batch of {batch} on axis {dim} of every tensor of {describe(state)}.")
        return leaf.index_select(dim, chosen.to(leaf.device))

    picked = layer.map_rows(pick, states)
    return picked if many else picked[0]


def check_axes(layer: Layer, state: States, batch: int, x: Nest = None, outputs: Sequence[torch.Size] = ()) -> None:
    """Raise an error if the state of a wrapped layer leaves its batch axis in doubt."""
    for module, own, first in zip(layer.modules, state, layer.initial, strict=True):
        if isinstance(module, Residual):
            inner, many = listed(module.layers)
            initial, states = (inner_states(each, len(inner), many) for each in (first, own))
            check_axes(build(inner, initial, "auto", 1), states, batch, x, outputs)
        elif isinstance(module, Recurrent) and first is None:
            check_axis(module, own, batch, outputs, x, 1)


def batch_size(layer: Layer, state: States, name: str) -> int | None:
    """The batch size of a state, after checking the state's form. None if none of its tensors has a batch axis."""
    pairs = zip(leaves(state), axes_of(list(layer.batch_dims), list(state)), strict=True)
    sizes = (leaf.shape[dim] for leaf, dim in pairs if dim is not None and leaf.ndim > dim)
    batch = next(sizes, None)
    layer.check_state(state, batch or 1, name)
    return batch
