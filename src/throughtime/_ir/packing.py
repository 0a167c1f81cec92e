"""Tensors side by side in one buffer with a vector for each row, which is how a program takes and gives them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._nest import Nest, is_inexact, leaves, refill, tree_map
from .program import columns_for, is_integer

_split_copy: Any = torch.split_with_sizes_copy  # torch's type stub wrongly says that it returns None


def as_columns(tensor: Tensor, leading: Sequence[int], real: torch.dtype) -> Tensor:
    """``[*leading, columns]`` in the dtype `real`. It may share memory."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if is_integer(tensor.dtype):
        return tensor.long().reshape(-1, 1).clone(memory_format=torch.contiguous_format).view(real).view(*leading, -1)
    tensor = tensor.reshape(*leading, -1)
    return tensor if tensor.dtype is real else tensor.to(real)


def from_columns(columns: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The inverse: ``[*leading, *shape]``."""
    leading = columns.shape[:-1]
    if is_integer(dtype):
        columns = columns.clone(memory_format=torch.contiguous_format).view(-1).view(torch.int64)
    elif dtype.is_complex:
        columns = torch.view_as_complex(columns.to(dtype.to_real(), copy=True).reshape(-1, 2))
    return columns.view(*leading, *shape).to(dtype)


class Packing:
    """Packs and unpacks tensors of one form. They may have a leading time axis.

    `nest` is an example from one step, whose i-th tensor has its batch on axis ``dims[i]``. If the tensors are `whole`,
    the buffer has one row, which holds all their elements.
    """

    def __init__(self, nest: Nest, real: torch.dtype, whole: bool, dims: Sequence[int] | None = None) -> None:
        tensors = leaves(nest)
        self.form = tree_map(lambda leaf: torch.empty(leaf.shape, dtype=leaf.dtype, device="meta"), nest)
        self.real, self.whole, self.dims = real, whole, [0] * len(tensors) if dims is None else list(dims)
        self._moves = [0] * len(tensors) if whole else self.dims
        self.shapes = [
            tuple(leaf.shape) if whole else (*leaf.shape[:dim], *leaf.shape[dim + 1 :])
            for leaf, dim in zip(tensors, self.dims, strict=True)
        ]
        self.dtypes = [leaf.dtype for leaf in tensors]
        self._each = list(zip(self._moves, self.shapes, self.dtypes, map(is_inexact, tensors), strict=True))
        pairs = zip(self.shapes, self.dtypes, strict=True)
        self.widths = [math.prod(shape) * columns_for(dtype, real) for shape, dtype in pairs]

    def pack(self, tensors: Sequence[Tensor | None], leading: tuple[int, ...], like: Tensor) -> Tensor:
        """``[*leading, width]``, with the dtype and device of `like`. None stands for zeros. It may share memory."""
        if tensors[0] is None and all(tensor is None for tensor in tensors):
            return like.new_zeros((*leading, sum(self.widths)))
        parts, rows = [], len(leading) - 1
        for tensor, dim, width in zip(tensors, self._moves, self.widths, strict=True):
            if tensor is None:
                tensor = like.new_zeros(*leading, width)
            elif dim or tensor.dtype is not self.real or tensor.shape != (*leading, width):
                tensor = as_columns(tensor.movedim(rows + dim, rows) if dim else tensor, leading, self.real)
            parts.append(tensor)
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def unpack(self, packed: Tensor, gradients: bool = False) -> list[Tensor | None]:
        """Contiguous tensors that share no memory with each other. Among `gradients`, an integer or a flag has None."""
        found: list[Tensor | None] = []
        parts, rows = (packed,) if len(self.widths) == 1 else _split_copy(packed, self.widths, -1), packed.ndim - 2
        for part, (dim, shape, dtype, inexact) in zip(parts, self._each, strict=True):
            if gradients and not inexact:
                found.append(None)
            elif not dim and len(shape) == 1 and dtype is self.real and not self.whole:
                found.append(part)
            # Autograd does not let the user write to a view that a Function returns, so the others are detached.
            elif dtype is self.real and not self.whole and math.prod(shape[:dim]) == 1:  # nothing moves
                found.append(part.view(*part.shape[:rows], *shape[:dim], part.shape[rows], *shape[dim:]).detach())
            else:
                part = from_columns(part, shape, dtype)
                part = part.squeeze(rows) if self.whole else part.movedim(rows, rows + dim).contiguous()
                found.append(part.detach())
        return found

    def gradients(self, packed: Tensor, absent: Sequence[bool]) -> list[Tensor | None]:
        """As `unpack`, with None for the `absent` ones."""
        return [None if flag else each for each, flag in zip(self.unpack(packed, True), absent, strict=True)]

    def nest(self, tensors: Sequence[Tensor | None]) -> Nest:
        return refill(self.form, tensors)

    def is_like(self, other: "Packing") -> bool:
        names = "real", "whole", "dims", "shapes", "dtypes"
        return all(getattr(self, name) == getattr(other, name) for name in names)
