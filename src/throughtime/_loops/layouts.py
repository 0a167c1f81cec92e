"""The order in which a tensor's axes lie in memory. A program's results are contiguous, and a turn's may not be.

It shows in which views of a tensor are possible, and operations hand it on to their results.
"""

import torch
from torch import Tensor

Layout = tuple[int, ...] | None  # the strides of a dense tensor with that order. None for the usual one


def layout_of(tensor: Tensor) -> Layout:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_contiguous():
        return None
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and stride]
    return None if strides == sorted(strides, reverse=True) else torch.empty_like(tensor, device="meta").stride()


def laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor, or a copy with this layout. If it has one more axis than that, the layout is that of each part."""
    if layout_of(tensor) == layout:
        return tensor
    if layout is None:
        return tensor.contiguous()
    strides = layout if len(layout) == tensor.ndim else (tensor.numel() // len(tensor), *layout)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
