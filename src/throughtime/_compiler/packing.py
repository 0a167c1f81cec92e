"""A nest of tensors as one vector for each row, which is how a program takes and gives it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._nest import Nest, leaves, refill, tree_map

_split_copy: Any = torch.split_with_sizes_copy  # torch's type stub wrongly says that it returns None


class Packing:
    """Packs and unpacks tensors of one form. They may have a leading time axis.

    `nest` is an example from one step, whose i-th tensor has its batch on axis ``dims[i]``.
    """

    def __init__(self, nest: Nest, dims: Sequence[int] | None = None) -> None:
        tensors = leaves(nest)
        self.form = tree_map(lambda leaf: torch.empty(leaf.shape, dtype=leaf.dtype, device="meta"), nest)
        self.dims = [0] * len(tensors) if dims is None else list(dims)
        self.shapes = [
            (*leaf.shape[:dim], *leaf.shape[dim + 1 :]) for leaf, dim in zip(tensors, self.dims, strict=True)
        ]
        self.dtypes, self.widths = [leaf.dtype for leaf in tensors], [math.prod(shape) for shape in self.shapes]

    def pack(self, tensors: Sequence[Tensor | None], leading: tuple[int, ...], like: Tensor) -> Tensor:
        """``[*leading, width]``, with the dtype and device of `like`. None stands for zeros. It may share memory."""
        if tensors[0] is None and all(tensor is None for tensor in tensors):
            return like.new_zeros((*leading, sum(self.widths)))
        parts = []
        for tensor, dim, width in zip(tensors, self.dims, self.widths, strict=True):
            if tensor is None:
                parts.append(like.new_zeros(*leading, width))
                continue
            if dim or tensor.shape != (*leading, width):
                tensor = tensor.movedim(dim, 0).reshape(*leading, width)
            parts.append(tensor if tensor.dtype is like.dtype else tensor.to(like.dtype))
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def unpack(self, packed: Tensor, floats_only: bool = False) -> list[Tensor | None]:
        """Contiguous tensors that share no memory with each other. `floats_only` is for gradients."""
        found: list[Tensor | None] = []
        parts = (packed,) if len(self.widths) == 1 else _split_copy(packed, self.widths, -1)
        for part, dim, shape, dtype in zip(parts, self.dims, self.shapes, self.dtypes, strict=True):
            if floats_only and not dtype.is_floating_point:
                found.append(None)
            elif not dim and len(shape) == 1 and dtype is part.dtype:
                found.append(part)
            else:
                part = part.view((*part.shape[:-1], *shape))
                found.append(
                    (part.movedim(0, dim) if dim else part).to(dtype, copy=True, memory_format=torch.contiguous_format)
                )
        return found

    def nest(self, tensors: Sequence[Tensor | None]) -> Nest:
        return refill(self.form, tensors)
