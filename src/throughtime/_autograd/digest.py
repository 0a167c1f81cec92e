"""Summaries of a few numbers, which tell whether tensors are the same as before without keeping a copy."""

import ctypes
import functools
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._nest import Nest, is_inexact, leaves, stored_values
from .._torch_private import DisableTorchFunction
from .devices import TF32_EPS, uses_tf32

SIZE = 3


def digest(nest: Nest, device: torch.device | str = "cpu") -> Tensor:
    """Three numbers for an approximate comparison: the sum, a sum weighted by position, and a scale for both.

    The plain sum alone would miss a permutation, and any change of a softmax. NaN and inf count as zero.
    """
    total = torch.zeros(SIZE, dtype=torch.float32, device=device)
    for leaf in leaves(nest):
        values = stored_values(leaf.detach())
        values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).float()
        weighted = values = torch.atleast_1d(values.nan_to_num(0, 0, 0))
        plain = values.sum()
        while weighted.ndim:
            weighted = weighted.mul_(_weights(weighted.shape[-1], weighted.ndim, values.device)).sum(-1)
        total += torch.stack([plain, weighted, values.abs_().sum()]).to(device)
    return total


def checksum(tensor: Tensor) -> Tensor:
    """Numbers that are exactly the same for as long as `tensor` is. They lie on its device.

    On the CPU this is a CRC of its bytes. Elsewhere that would need a copy, so it is the sum and the norm.
    """
    with DisableTorchFunction():
        values = stored_values(tensor.detach())
        if values.layout is not torch.strided or values.is_meta or values.is_nested:
            return torch.zeros(0, device="cpu")
        if values.is_cpu and type(tensor) in (Tensor, nn.Parameter) and not values.is_quantized:
            return torch.tensor(_crc(values), device="cpu")
    values = values.dequantize() if values.is_quantized else values
    found = [values.sum(), torch.linalg.vector_norm(values)] if is_inexact(values) else [values.sum()]
    return torch.stack(found).nan_to_num()


def _crc(tensor: Tensor) -> int:
    """This reads by address, as ``numpy()`` would forbid resizing the storage afterwards, which FSDP does."""
    seed = zlib.crc32(repr((tensor.shape, tensor.dtype)).encode())
    if not tensor.numel() or not tensor.untyped_storage().nbytes():
        return seed
    if not tensor.is_contiguous():  # in the order of memory, with one entry for each expanded axis
        axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        seed = zlib.crc32(bytes(axes), seed)
        tensor = tensor[tuple(slice(None if step else 1) for step in tensor.stride())].permute(axes).contiguous()
    return zlib.crc32((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), seed)


def differs(ours: Tensor, theirs: Tensor, count: int) -> Tensor:
    """Whether two digests of `count` values are further apart than rounding explains."""
    tolerance = 1e-5
    if uses_tf32(ours.device):
        # Errors partly cancel in a sum. So does the effect of another dropout mask, which must still show.
        tolerance = max(tolerance, 2 * TF32_EPS / max(count, 1) ** 0.25)
    return ((ours - theirs).abs() > tolerance * theirs[-1]).any()


def noise(like: Tensor) -> Tensor:
    """Irregular values that depend on the shape alone, and use no generator."""
    return _irregular(like.numel(), 0, like.device).view(like.shape).to(like.dtype)


def _irregular(count: int, seed: int, device: torch.device) -> Tensor:
    """Between 0.5 and 1.5."""
    index = torch.arange(seed + 1, seed + 1 + count, device=device)
    return (index * index * 40503 % 65521).float() / 65521 + 0.5


_weights = functools.lru_cache(32)(_irregular)


def agree(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Whether two evaluations differ by no more than rounding."""
    if [leaf.shape for leaf in ours] != [leaf.shape for leaf in theirs]:
        return False
    for a, b in zip(ours, theirs, strict=True):
        coarse = a.dtype is torch.float32 and (uses_tf32(a.device) or uses_tf32(b.device))
        b = b.to(a.device, a.dtype)
        if not a.numel():
            continue
        if not is_inexact(a):
            if not torch.equal(a, b):
                return False
            continue
        tolerance = 8 * TF32_EPS if coarse else min(64 * torch.finfo(a.dtype).eps, 0.02)
        size = b.abs().nan_to_num(0, 0, 0).max().item()
        if not torch.allclose(a, b, tolerance, tolerance * size, equal_nan=True):
            return False
    return True
