"""Checks and converts what users pass in: inputs, masks, lengths and rows."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._nest import Nest, describe, leaves


def leading_shape(x: Nest, axes: int, name: str, layout: str) -> tuple[int, ...]:
    """The first `axes` sizes, which all tensors of `x` must share."""
    tensors = leaves(x)
    if not tensors:
        raise TypeError(f"{name} must be a tensor, or tuples, lists or dicts of tensors, but got {type(x).__name__}.")
    shape = tuple(tensors[0].shape[:axes])
    if len(shape) < axes or any(tensor.shape[:axes] != shape for tensor in tensors[1:]):
        raise ValueError(f"Every tensor of {name} must be {layout}, with the same sizes there, but got {describe(x)}.")
    return shape


def as_mask(value: Any, shape: tuple[int, ...], name: str, layout: str) -> Tensor:
    """A new bool tensor on the CPU, from bools or from zeros and ones."""
    mask = torch.as_tensor(value, device="cpu").detach()
    if mask.shape != shape:
        raise ValueError(f"{name} must be {layout}, here {list(shape)}, but got shape {list(mask.shape)}.")
    if mask.dtype is torch.bool:
        return mask.clone()
    ones = mask == 1
    if not (valid := ones | (mask == 0)).all():
        raise ValueError(f"{name} must hold only bools, or zeros and ones, but has {mask[~valid][0].item()}.")
    return ones


def as_lengths(value: Any, steps: int, batch: int) -> Tensor:
    lengths = torch.as_tensor(value, device="cpu").detach()
    if lengths.shape != (batch,) or lengths.dtype is torch.bool:
        raise ValueError(
            f"lengths must hold a number of steps for each of the {batch} rows, "
            f"but got {lengths.dtype} of shape {list(lengths.shape)}."
        )
    whole = lengths.long()
    if (wrong := (whole != lengths) | (whole < 0) | (whole > steps)).any():
        raise ValueError(
            f"lengths must be whole numbers from 0 to {steps}, the steps of this call, but has "
            f"{lengths[wrong][0].item()}. For a chunk of longer sequences, pass (lengths - done).clamp(0, {steps})."
        )
    return whole


def as_rows(value: Any, batch: int, open_ended: bool = False) -> Tensor:
    """Indices from a slice, indices, or a mask of bools, bytes or floats. `open_ended` drops rows past the end."""
    if isinstance(value, slice):
        return torch.arange(batch, device="cpu")[value]
    rows = torch.as_tensor(value, device="cpu")
    if rows.numel() and (rows.dtype in (torch.bool, torch.uint8) or rows.is_floating_point()):
        size = max(batch, rows.numel()) if open_ended else batch
        return as_mask(rows, (size,), "A mask of rows", "[batch]")[:batch].nonzero()[:, 0]
    if rows.ndim > 1:
        raise ValueError(f"rows must be a list of indices or a [batch] mask, but got shape {list(rows.shape)}.")
    rows = rows.reshape(-1).long()
    rows = rows[rows < batch] if open_ended else rows
    if (wrong := (rows < -batch) | (rows >= batch)).any():
        raise IndexError(f"Row {rows[wrong][0].item()} is out of range for a batch of {batch}.")
    return rows % max(batch, 1)


def as_ids(value: Any, batch: int, repeats: bool = False) -> list[int]:
    """The streams that the `batch` rows of an input belong to, from their numbers or from a bool mask."""
    ids = value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple | range) else value
    if type(ids) is not list or not ids or set(map(type, ids)) != {int}:
        given = np.atleast_1d(ids)
        if given.ndim > 1 or (given.size and given.dtype.kind not in "biu"):
            raise TypeError(f"rows must be a whole number for each row of the input, or a bool mask, not {value!r}.")
        ids = (np.flatnonzero(given) if given.dtype.kind == "b" else given).tolist()
    if len(ids) != batch or not batch:
        raise ValueError(f"rows names {len(ids)} streams, but the input has {batch} rows. Pass one row for each.")
    if min(ids) < 0:
        raise ValueError(f"Streams are numbered from 0, but rows has {min(ids)}.")
    if not repeats and len(set(ids)) < batch:
        twice = next(row for row, count in Counter(ids).items() if count > 1)
        raise ValueError(f"rows has {twice} more than once. Pass two steps of one stream in two separate calls.")
    return ids
