"""A tensor shares its memory with a NumPy array that changes before the backward pass. PyTorch raises no error."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch

from ..observe import names
from ..observe.check import Check
from ..observe.graph import Backward, saved
from ..observe.ops import Op
from ..observe.origins import Origin
from ..observe.run import Run
from ..observe.sites import Line, Site
from ..observe.tensors import storage_of

_ITERATIONS = 2  # each site is watched for this many iterations
_LARGEST = 1 << 18  # the most elements in a tensor that is watched


@dataclass(frozen=True)
class _Read:
    """The part of some borrowed memory that an operation read, and a hash of what it held."""

    line: Line
    name: str | None
    address: int
    layout: tuple[tuple[int, ...], tuple[int, ...], int]
    digest: int


class SharedArray(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.reads: weakref.WeakKeyDictionary[Origin, _Read] = weakref.WeakKeyDictionary()
        self.first: dict[Site, int] = {}
        self.names: dict[Site, str | None] = {}
        self.changed: list[tuple[_Read, Origin]] = []

    def on_op(self, op: Op) -> None:
        if not op.graph or self.run.iteration >= self.first.setdefault(op.site, self.run.iteration) + _ITERATIONS:
            return
        for tensor, known in zip(op.inputs, op.sources, strict=True):
            if not tensor.requires_grad and (address := _borrowed(tensor)) and tensor.numel() <= _LARGEST:
                if op.site not in self.names:
                    self.names[op.site] = self.run.name(tensor)
                layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
                line = known.site.line if known and known.site.by_user else op.site.caller
                self.reads[op.origin] = _Read(line, self.names[op.site], address, layout, _digest(tensor))
                return

    def on_backward(self, backward: Backward) -> None:
        self.changed = [
            (read, origin)
            for node, origin in (backward.nodes if self.reads else ())
            if (read := self.reads.get(origin))
            for _, tensors in saved(node)
            for tensor in tensors
            if _borrowed(tensor) == read.address and _digest(tensor.as_strided(*read.layout)) != read.digest
        ]

    def on_backward_done(self, backward: Backward) -> None:
        """Report only now. If torch itself had changed the tensor, the backward pass would have raised an error."""
        for read, origin in self.changed[:1]:
            message = (
                f"{names.quoted(read.name, 'a tensor in this line')} shares its memory with a NumPy array. The array "
                f"changed after `{origin.op}` at {origin.site.line} saved the tensor for the backward pass in "
                f"iteration {self.run.iteration}. Autograd cannot see that, so it computes a wrong gradient from the "
                "new values."
            )
            fix = "Use torch.tensor(array), which makes a copy. torch.from_numpy and torch.as_tensor do not."
            self.report("in-place-write", "warning", read.line, message, fix)
        self.changed = []


def _borrowed(tensor: torch.Tensor) -> int:
    """The address of a tensor's memory, if torch does not own it and so cannot resize it; otherwise 0."""
    storage = storage_of(tensor) if tensor.is_cpu and type(tensor) is torch.Tensor and not tensor.is_nested else None
    return storage.data_ptr() if isinstance(storage, torch.UntypedStorage) and not storage.resizable() else 0


def _digest(tensor: torch.Tensor) -> int:
    # A copy, since numpy() stops a storage from ever being resized.
    return hash(tensor.to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True).numpy().tobytes())
