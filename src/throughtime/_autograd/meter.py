"""Capture modes that measure what a captured function computes and keeps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .._nest import leaves
from .._torch_private import base_of
from .capture_mode import CaptureMode, address
from .devices import FUSED_RNNS, fused_weights


class HalfPrecisionMode(CaptureMode):
    """A capture mode that finds out whether anything is computed in float16."""

    half = False

    def call(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        self.saw_made(result)
        return result

    def saw_made(self, result: Any) -> None:
        self.half |= any(tensor.dtype is torch.float16 for tensor in leaves(result))

    def saw_saved(self, tensor: Tensor) -> None:
        self.half |= tensor.dtype is torch.float16  # compiled code shows nothing but its saved tensors


class Meter(HalfPrecisionMode):
    """A capture mode that also measures the memory that the graph keeps, and the largest tensor that is made."""

    def __init__(self, lasting: bool = False) -> None:
        super().__init__(lasting)
        self.largest = 0
        self._held = 0
        self._kept: dict[int, int] = {}
        self._weights: Sequence[Tensor] = ()  # of the fused recurrent call in progress
        self._packed: dict[tuple[int, ...], set[int]] = {}  # the copies that such calls keep of each set of weights
        self._fresh: set[int] = set()
        self._older = {0}
        self._pins: dict[int, StorageWeakRef] = {}

    def _address(self, tensor: Tensor) -> int:
        """The tensor's storage id. A weak reference keeps later storages from reusing it, and still frees the data."""
        key = address(tensor)
        if key and key not in self._pins:
            self._pins[key] = StorageWeakRef(tensor.untyped_storage())
        return key

    @property
    def kept(self) -> int:
        """The bytes that the graph keeps, apart from `packed`."""
        return self._held + sum(self._kept.values()) - self.packed

    @property
    def packed(self) -> int:
        """The bytes of the copies that cuDNN has made of weights that are not one block of memory.

        Such a copy is made once for each call, not for each step. Weights that were copied several times count under
        `kept` instead, and so do those of a lasting graph, which covers a single step.
        """
        return 0 if self.lasting else sum(self._kept[min(keys)] for keys in self._packed.values() if len(keys) == 1)

    def call(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        self._older |= {self._address(tensor) for tensor in leaves([args, kwargs])} - self._fresh
        self._weights = fused_weights(args) if func in FUSED_RNNS else ()
        try:
            return super().call(func, args, kwargs)
        finally:
            self._weights = ()

    def saw_made(self, result: Any) -> None:
        super().saw_made(result)
        for tensor in leaves(result):
            if (key := self._address(tensor)) not in self._older:
                self._fresh.add(key)
                self.largest = max(self.largest, tensor.untyped_storage().nbytes())

    def saw_held(self, size: int) -> None:
        self._held += size

    def saw_saved(self, tensor: Tensor) -> None:
        super().saw_saved(tensor)
        base = tensor if base_of(tensor) is None else base_of(tensor)
        if not isinstance(base, torch.nn.Parameter) and (key := self._address(tensor)) not in self._older:
            self._kept[key] = tensor.untyped_storage().nbytes()
            flat = tensor.ndim == 1 and tensor.is_floating_point()
            if flat and self._weights and len(tensor) >= sum(weight.numel() for weight in self._weights):
                own = tuple(id(weight) for weight in self._weights if isinstance(weight, torch.nn.Parameter))
                self._packed.setdefault(own, set()).add(key)


class Trial(Meter):
    """A meter for a run that is never pulled. It makes no stand-ins, so the function caches ordinary tensors."""

    private = False

    def stand_in(self, value: Any) -> Any:
        return value
