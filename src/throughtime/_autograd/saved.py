"""How a private graph keeps the tensors that its backward pass needs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_private import base_of, buffers_of, version_of, without_node
from .capture_mode import address
from .parts import parts_of

KEEPING = "throughtime_keeping"  # on a buffer that we copy for ourselves, which is no operation of the step


class Saved:
    """A tensor that is saved for a backward pass.

    Saved-tensor hooks turn off autograd's check for in-place writes, so this class has its own.
    """

    __slots__ = ("tensor", "version", "weight", "weight_layout")

    def __init__(self, tensor: Tensor, weight: Tensor | None = None) -> None:
        self.tensor = without_node(tensor)
        self.version = version_of(self.tensor)
        self.weight = weight  # set if the tensor is a weight or a view of one, to be read as it is when pulled
        if weight is not None:
            self.weight_layout = (address(weight), weight.stride(), weight.storage_offset())

    def put(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, version_of(tensor)

    def get(self) -> Tensor:
        tensor, weight = self.tensor, self.weight
        if weight is None:
            if version_of(tensor) != self.version:
                raise RuntimeError(
                    f"A tensor of shape {list(tensor.shape)} that is needed for gradient computation has been modified "
                    "by an inplace operation. Write to a clone, and step the optimizer only after backward."
                )
            return tensor
        storage, stride, offset = self.weight_layout
        if (address(weight), weight.storage_offset()) == (storage, offset):
            return tensor
        # `weight.data = ...` has moved the weight, and left this view on the old values.
        moved = torch.empty_strided(weight.shape, stride, dtype=weight.dtype, device=weight.device).copy_(weight)
        return moved.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - offset)


class SavedTensorPolicy:
    """How a lasting graph saves tensors: weights by reference, so that it follows updates, and buffers as copies."""

    def __init__(self, modules: Sequence[nn.Module] = ()) -> None:
        parts = parts_of(modules)
        self._weights = {address(weight) for weight in parts.weights()}
        self._buffers = {address(b) for part in parts.modules for _, b in buffers_of(part).items() if b is not None}
        self._copies: dict[tuple[Any, ...], Tensor] = {}

    def save(self, tensor: Tensor) -> Saved:
        base = tensor if base_of(tensor) is None else base_of(tensor)
        if isinstance(base, nn.Parameter) or (base.is_leaf and base.requires_grad):
            return Saved(tensor, base)
        storage = address(tensor)
        if storage and storage in self._weights:
            return Saved(tensor, tensor.detach())
        if storage and storage in self._buffers and tensor.grad_fn is None:  # DDP rewrites them at every call
            key = (storage, tensor.storage_offset(), tensor.shape, tensor.stride(), version_of(tensor))
            if key not in self._copies:
                vars(original := tensor.detach())[KEEPING] = True
                self._copies[key] = original.clone()
            return Saved(self._copies[key])
        return Saved(tensor)
