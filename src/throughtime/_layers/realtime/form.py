"""Lays out a state's gradient as one real vector for each row of the batch, in the order that a program uses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._autograd.attach import Cotangents
from ..._interface.layer import Layer, States
from ..._nest import axes_of, is_inexact, leaves, stored_values


def reals(tensor: Tensor) -> Tensor:
    """The tensor as a dense and real one. A complex tensor gets a last axis for its two parts."""
    tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def real_size(tensor: Tensor) -> int:
    return tensor.numel() * (1 + tensor.is_complex())


def precise(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the derivative for a weight of this dtype: real, and at least float32."""
    return torch.promote_types(dtype.to_real(), torch.float32)


def shaped_as(flat: Tensor, like: Tensor) -> Tensor:
    """The inverse of ``reals(like).flatten()``."""
    if like.is_complex():
        flat = torch.view_as_complex(flat.reshape(-1, 2).clone())
    return flat.reshape(like.shape).to(like.dtype)


def is_zero(tensor: Tensor | None) -> bool:
    """Whether a gradient is zero. NaN counts as zero here, because it comes from a zero times a NaN activation."""
    return tensor is None or not bool((stored_values(tensor).abs() > 0).any())


class Part(NamedTuple):
    """One tensor of a state."""

    like: Tensor  # zeros for one row
    dim: int | None  # its batch axis, or None if all rows share it

    @property
    def width(self) -> int:
        return 0 if self.dim is None else real_size(self.like)


class Form:
    """The tensors of each layer's state. Those with a batch axis lie end to end in a vector of `width` numbers."""

    def __init__(self, layers: Sequence[Sequence[Part]], batch: int) -> None:
        self.layers, self.batch = layers, batch
        self.parts = [part for own in layers for part in own]
        self.widths = [part.width for part in self.parts]
        self.width = sum(self.widths)

    @classmethod
    def of(cls, layer: Layer, state: States, batch: int) -> "Form":
        def part(leaf: Tensor, dim: int | None) -> Part:
            if dim is None or leaf.shape[dim : dim + 1] != (batch,):
                return Part(leaf.new_zeros(leaf.shape), None)
            return Part(leaf.new_zeros(leaf.shape[:dim] + leaf.shape[dim + 1 :]), dim)

        pairs = zip(state, layer.batch_dims, strict=True)
        return cls([[*map(part, leaves(own), axes_of(dims, own))] for own, dims in pairs], batch)

    def shapes(self) -> list[list[int]]:
        """The shape of each tensor for one row."""
        return [list(part.like.shape) for part in self.parts]

    def packed(self, cotangents: Sequence[Cotangents], like: Tensor) -> Tensor:
        """The cotangents as ``[batch, width]``, with the dtype and device of `like`. Missing ones count as zeros."""
        out, at = like.new_zeros(self.batch, self.width), 0
        for own, given in zip(self.layers, cotangents or [()] * len(self.layers), strict=True):
            for part, tensor in zip(own, given or [None] * len(own), strict=True):
                if tensor is not None and part.dim is not None:
                    out[:, at : at + part.width] = reals(tensor).movedim(part.dim, 0).reshape(self.batch, part.width)
                at += part.width
        return out

    def seed(self, row: int, column: int) -> list[Cotangents]:
        """The cotangents that are 1 at one element of one row."""
        found: list[Tensor | None] = []
        for part in self.parts:
            found.append(None)
            if 0 <= column < part.width and part.dim is not None and is_inexact(part.like):
                rows = part.like.new_zeros(self.batch, *part.like.shape)
                reals(rows).view(self.batch, -1)[row, column] = 1
                found[-1] = rows.movedim(0, part.dim)
            column -= part.width
        return self._by_layer(found)

    def probe(self, batched: bool) -> list[Cotangents]:
        """Non-zero cotangents for all tensors with a batch axis, or all without, to find what those depend on."""
        found: list[Tensor | None] = []
        for like, dim in self.parts:
            found.append(None)
            if is_inexact(like) and (dim is not None) is batched:
                ramp = torch.linspace(1, 2, like.numel(), device=like.device).view(like.shape).to(like.dtype)
                found[-1] = ramp if dim is None else torch.stack([ramp] * self.batch, dim)
        return self._by_layer(found)

    def _by_layer(self, flat: Cotangents) -> list[Cotangents]:
        supply = iter(flat)
        return [[next(supply) for _ in own] for own in self.layers]
