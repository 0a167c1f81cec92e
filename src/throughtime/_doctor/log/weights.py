"""The weights and modules of a run, with the lines that made them and last changed them."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..._torch_private import MODULE_PARTS, WEIGHT_COPIES
from . import names, source
from .calls import UNSEEN, Call, Weight, mask_of
from .tensors import WeakTable, norms, shape_of

_CROWDED = 4096  # with more weights than this, a new one takes over the bit of one that has been freed


class Weights:
    """The records of all the weights of a run. `created` and `switched` also know modules and loaders."""

    def __init__(self) -> None:
        self.all: list[Weight] = []
        self.table: WeakTable[Weight] = WeakTable()
        self.created: WeakTable[Call] = WeakTable()
        self.switched: WeakTable[Call] = WeakTable()

    def of(self, tensor: torch.Tensor) -> Weight:
        """The record of a leaf, made on first sight."""
        weight = self.table.get(tensor)
        if weight is None:
            freed = (i for i, old in enumerate(self.all) if old.tensor() is None)
            index = next(freed, len(self.all)) if len(self.all) > _CROWDED else len(self.all)
            shape, made = shape_of(tensor), self.created.get(tensor) or UNSEEN
            # A parameter of zeros that a forward method makes for each batch is just an initial state.
            blank = made.site.by_user and made.site.line.in_module and shape and not tensor.any()
            persistent = isinstance(tensor, nn.Parameter) and not blank
            name = f"a tensor of shape {list(shape)}"
            weight = Weight(weakref.ref(tensor), 1 << index, persistent, name, shape, made)
            weight.set = made if made.site.by_user else UNSEEN
            self.all[index : index + 1] = [weight]
            self.table.set(tensor, weight)
        return weight

    def among(self, mask: int) -> Iterator[Weight]:
        """The weights whose bits are set in `mask`."""
        while mask:
            lowest = mask & -mask
            yield self.all[lowest.bit_length() - 1]
            mask ^= lowest

    def where(self, test: Callable[[Weight], object]) -> int:
        """The set of the weights that pass a test."""
        return mask_of(filter(test, self.all))

    def holding(self, mask: int) -> int:
        """Those of some weights that have a gradient other than zero."""
        return mask_of(each for each in self.among(mask) if each.grad is not None and norms([each.grad]) != [0])

    def mirrored(self, mask: int) -> bool:
        """Whether each of some weights has a trained one of the same shape, as those of a target network do."""
        trained = Counter(weight.shape for weight in self.all if weight.trained and not weight.bit & mask)
        return not Counter(weight.shape for weight in self.among(mask)) - trained

    def listed(self, mask: int) -> str:
        """The names of the weights in `mask`, for a message."""
        return names.listed(weight.name for weight in self.among(mask))

    def name(self, visible: Iterable[tuple[str, Any]]) -> None:
        """Take the names of the weights from what the script's frames hold, nearest first."""
        found = list(visible)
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

    def _find_hidden(self, name: str, module: nn.Module) -> None:
        for key, value in vars(module).items():
            plain = key not in MODULE_PARTS and not key.startswith(WEIGHT_COPIES)
            if not (plain and type(value) in (list, tuple, dict, torch.Tensor)):
                continue
            for path, item in names.walk([(f"{name}.{key}", value)]):
                weight = self.table.get(item)
                if weight and not any(item is parameter for parameter in module.parameters()):
                    weight.hidden = key, source.assignment(key, source.last_line(type(module).__init__))
                    weight.name, weight.persistent = path, True

    def release(self, *tensors: torch.Tensor) -> None:
        """Drop the weak references to some weights, or to all of them."""
        for weight in filter(None, map(self.table.get, tensors or self.table.keys())):
            weight.tensor = lambda: None
