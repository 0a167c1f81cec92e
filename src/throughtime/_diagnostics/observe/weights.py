"""The trainable tensors of a run, and their optimizers. Sets of weights are bit masks."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch import nn

from ..._torch_private import MODULE_PARTS, WEIGHT_COPIES, foreach_norm
from . import names, source
from .sites import Line, Site
from .tensors import WeakTable, shape_of


@dataclass(eq=False)
class OptimizerRecord:
    """An optimizer: where and at which tick it was made, which weights it holds, and how often it has stepped."""

    name: str
    line: Line | None
    tick: int = 0
    weights: int = 0
    steps: int = 0


@dataclass(eq=False)
class Weight:
    """The record of a leaf tensor that requires grad.

    Attributes:
        tensor: Returns the tensor, or None once it has been freed.
        persistent: Whether it is a parameter, a module's attribute or held by an optimizer, and not just an input.
        gradients: How many calls of `backward()` gave it a gradient.
        written: Whether the script trains it without an optimizer, or copies another weight into it.
        hidden: If `parameters()` misses it because it is in a plain attribute, that attribute's name and line.
        evaluating: Whether its module was in eval mode when its name was looked up, at a backward pass.
        created: The site and the tick at which it was made.
    """

    tensor: Callable[[], torch.Tensor | None]
    bit: int
    persistent: bool
    name: str
    shape: tuple[int, ...]
    named: bool = False
    gradients: int = 0
    written: bool = False
    optimizers: list[OptimizerRecord] = field(default_factory=list)
    hidden: tuple[str, Line | None] | None = None
    evaluating: bool = False
    created: tuple[Site, int] | None = None

    def forget(self) -> None:
        self.tensor = lambda: None

    @property
    def grad(self) -> torch.Tensor | None:
        tensor = self.tensor()
        return None if tensor is None else tensor.grad

    @property
    def trained(self) -> bool:
        return bool(self.written or (self.gradients and any(optimizer.steps for optimizer in self.optimizers)))


def norm(tensors: Iterable[torch.Tensor | None]) -> float | None:
    """The norm of all the dense tensors together, if there are any."""
    dense = [t.detach() for t in tensors if t is not None and t.layout == torch.strided and not t.is_meta]
    return math.hypot(*map(float, foreach_norm(dense))) if dense else None


def gradient_norm(weights: Iterable[Weight]) -> float | None:
    return norm(weight.grad for weight in weights)


class Weights:
    """The records of all the weights of a run."""

    def __init__(self) -> None:
        self.all: list[Weight] = []
        self.table: WeakTable[Weight] = WeakTable()
        # Where, and at which tick, each parameter and module was made.
        self.created: WeakTable[tuple[Site, int]] = WeakTable()
        self._searches = 0

    def of(self, tensor: torch.Tensor) -> Weight:
        """The record of a leaf, made on first sight."""
        weight = self.table.get(tensor)
        if weight is None:
            # Reuse the bit of an input that has been freed. Reuse those of freed parameters only if there are very
            # many.
            crowded = len(self.all) > 4096
            dead = (i for i, old in enumerate(self.all) if old.tensor() is None and (crowded or not old.persistent))
            index = next(dead, len(self.all))
            shape = shape_of(tensor)
            name = f"a tensor of shape {list(shape)}"
            weight = Weight(weakref.ref(tensor), 1 << index, isinstance(tensor, nn.Parameter), name, shape)
            weight.created = self.created.get(tensor)
            self.all[index : index + 1] = [weight]
            self.table.set(tensor, weight)
        return weight

    def among(self, mask: int) -> Iterator[Weight]:
        """The weights whose bits are set in `mask`."""
        while mask:
            lowest = mask & -mask
            yield self.all[lowest.bit_length() - 1]
            mask ^= lowest

    def listed(self, mask: int) -> str:
        """The names of the weights in `mask`, for a message."""
        return names.listed(weight.name for weight in self.among(mask))

    def name(self, frames: list[FrameType]) -> None:
        """Look up the names of new weights, while the frames that hold them exist."""
        new = [weight for weight in self.all if not weight.named and weight.tensor() is not None]
        if not new or self._searches >= 12:
            return
        self._searches += 1
        found = list(names.visible(frames))
        for name, value in reversed(found):
            if weight := self.table.get(value):
                weight.name = name
        modules = [(name, value) for name, value in found if issubclass(type(value), nn.Module)]
        for name, module in reversed(modules):
            for key, parameter in module.named_parameters(recurse=False):
                if weight := self.table.get(parameter):
                    weight.name, weight.evaluating = f"{name}.{key}", not module.training
        for name, module in modules:
            self._find_hidden(name, module)
        for weight in new:
            weight.named = True

    def _find_hidden(self, name: str, module: nn.Module) -> None:
        file = getattr(getattr(type(module).__init__, "__code__", None), "co_filename", "")
        for key, value in vars(module).items():
            if key in MODULE_PARTS or key.startswith(WEIGHT_COPIES):
                continue
            if not issubclass(type(value), list | tuple | dict | torch.Tensor):
                continue
            for path, item in names.walk([(f"{name}.{key}", value)]):
                weight = self.table.get(item)
                if weight and not any(item is parameter for parameter in module.parameters()):
                    weight.hidden = key, next(iter(source.assignments(file, key)), None)
                    weight.name, weight.persistent = path, True
