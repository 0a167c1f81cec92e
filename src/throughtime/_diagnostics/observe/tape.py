"""The torch calls of the last two iterations, each linked to the calls that made its arguments."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..._torch_private import version_of
from .origins import Mark, Origin
from .sites import Line, Site
from .tensors import WeakTable, shape_of
from .weights import Weight, Weights

_CALLS = 20_000  # the most calls in one generation of the tape
_BYTES = 1 << 29  # the most memory that a forward pass may need if it is to be replayed
_LARGEST = 1 << 24  # the most bytes in a tensor that is copied; a larger one is taken to be the data set, not the batch
_PLAIN = frozenset({int, float, bool, str, type(None), type(...), torch.dtype, torch.layout, torch.memory_format})
_ITEMS = 1024  # the most items in a list or array argument that is kept
# These take only a shape, a dtype or a device from their tensor argument.
SHAPED_LIKE = frozenset(
    {f"{kind}_like" for kind in ("zeros", "ones", "empty", "full", "rand", "randn", "randint")}
    | {f"new_{kind}" for kind in ("zeros", "ones", "empty", "full")}
    | {"new"}
)
# These read the elements of their first argument only.
FIRST_ONLY = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})


@dataclass(eq=False, slots=True)
class Value:
    """Stands for a tensor on the tape. A write to the tensor gives it a new `Value`.

    Attributes:
        learned: Whether it is computed from a parameter, with or without a graph.
        graph: Whether it requires grad.
        call: The call that made it, as its output number `index`. It is None for a parameter, or if no call was seen.
        parameter: Whether it is a parameter. Then `weight` is its record, and `made` the line that constructed its
            layer.
        span: Its smallest and largest element, if those were read.
        data: A copy of the tensor for the experiments, if a replay cannot compute it again.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    learned: bool
    graph: bool
    call: Call | None = None
    index: int = 0
    parameter: bool = False
    weight: Weight | None = None
    made: Line | None = None
    span: tuple[float, float] | None = None
    version: int = -1
    data: torch.Tensor | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False, slots=True)
class Call:
    """One torch call, with a `Value` in place of each tensor. Its arguments are dropped after two iterations.

    Attributes:
        writes: Whether it changes a tensor in place.
        gradients: Whether gradients were enabled.
        number: Its position among all the calls of the run.
        marks: The marks of its outputs' origin.
    """

    func: Any
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site
    inputs: list[Value]
    outputs: list[Value]
    writes: bool
    gradients: bool
    iteration: int
    number: int
    marks: dict[Hashable, Mark] | None = None

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)

    @property
    def operands(self) -> list[Value]:
        """The inputs whose elements it reads, and not just their shape or type."""
        return [] if self.name in SHAPED_LIKE else self.inputs[:1] if self.name in FIRST_ONLY else self.inputs

    @property
    def weights(self) -> list[Value]:
        return [value for value in self.operands if value.parameter]

    @property
    def layer(self) -> Line | None:
        """The line that constructed the layer which makes this call, if there is one."""
        return next((value.made for value in self.operands if value.made), self.site.layer)

    @property
    def line(self) -> Line:
        """The user's line for this call. In a Sequential, that is the one that made the layer."""
        return ("container.py" in self.site.torch_files and self.layer) or self.site.getitem_line or self.site.line


class Unknown:
    """Stands for an argument that was not kept."""


class Tape:
    """The record of recent calls. It holds no graph, and holds tensors only while `keeping` is true.

    Attributes:
        calls: The calls since the last backward pass.
        keep_until: The last iteration whose tensors are kept for experiments.
        keeping: Whether every tensor that is needed to replay `calls` has been kept.
    """

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.values: WeakTable[Value] = WeakTable()
        self.calls: list[Call] = []
        self.keep_until = 3
        self.keeping = True
        self._older: list[Call] | None = None
        self._kept: list[Value] = []
        self._bytes = self._count = 0
        self._iteration = 1

    def value(self, tensor: torch.Tensor) -> Value:
        """The `Value` that stands for a tensor's present contents."""
        value = self.values.get(tensor)
        if value is None:
            value = Value(shape_of(tensor), tensor.dtype, tensor.requires_grad, tensor.requires_grad)
            weight = self.weights.table.get(tensor)
            if isinstance(tensor, nn.Parameter) or (weight and weight.persistent):
                created = self.weights.created.get(tensor)
                value.parameter = value.learned = True
                value.made = created[0].line if created else None
            self.values.set(tensor, value)
        if value.parameter:
            value.weight, value.graph = value.weight or self.weights.table.get(tensor), tensor.requires_grad
        return value

    def begin(
        self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site, writes: bool
    ) -> Call:
        """Note a call's arguments, before it can change them."""
        inputs: list[Value] = []
        args = tuple([self._note(item, inputs) for item in args])
        kwargs = {key: self._note(item, inputs) for key, item in kwargs.items()} if kwargs else kwargs
        self._count += 1
        gradients = torch.is_grad_enabled()
        return Call(func, name, args, kwargs, site, inputs, [], writes, gradients, self._iteration, self._count)

    def _note(self, item: Any, inputs: list[Value]) -> Any:
        kind = type(item)
        if kind in _PLAIN:
            return item
        if isinstance(item, torch.Tensor):
            inputs.append(self._keep(item) if self.keeping else self.value(item))
            return inputs[-1]
        if isinstance(item, tuple | list) and (len(item) <= _ITEMS or isinstance(item[0], torch.Tensor)):
            items = [self._note(each, inputs) for each in item]
            return items if kind is list else tuple(items)
        if kind is slice:
            return slice(*(self._note(each, inputs) for each in (item.start, item.stop, item.step)))
        if kind is torch.device:
            return torch.device("cpu")
        if kind.__module__ == "numpy" and item.size <= _ITEMS:
            return item.item() if item.ndim == 0 else copy.copy(item) if self.keeping else Unknown
        return item if kind is range else Unknown

    def _keep(self, tensor: torch.Tensor) -> Value:
        value = self.value(tensor)
        if value.version >= 0 and value.version != version_of(tensor):  # written to through a view, or out of sight
            self.values.discard(tensor)
            value = self.value(tensor)
        computable = value.learned and value.call and value.call.iteration == self._iteration and value.call.inputs
        plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
        if value.data is None and not computable and plain and (value.parameter or tensor.nbytes <= _LARGEST):
            value.data = tensor.detach() if value.parameter else tensor.detach().clone()
            self._kept.append(value)
            self._bytes += tensor.nbytes
        return value

    def end(self, call: Call | None, outputs: list[torch.Tensor], origin: Origin) -> None:
        """Give a call its outputs."""
        if call is None:
            for tensor in outputs:
                self.values.discard(tensor)
            return
        learned = any(value.learned for value in call.operands)
        call.marks = origin.marks
        for index, tensor in enumerate(outputs):
            value = Value(shape_of(tensor), tensor.dtype, learned, tensor.requires_grad, call, index)
            call.outputs.append(value)
            if isinstance(tensor, nn.Parameter):
                self.values.discard(tensor)
                continue
            self.values.set(tensor, value)
            if self.keeping:
                value.version = -1 if tensor.is_inference() else version_of(tensor)
                self._bytes += value.size * tensor.element_size() if learned else 0
        self.calls.append(call)
        if self._bytes > _BYTES:
            self._release()
        if len(self.calls) >= _CALLS:
            self.turn(self._iteration)

    def turn(self, iteration: int) -> None:
        """Start a new generation of calls, and drop the arguments of the one before last.

        The first generation is never dropped, because it holds the calls that prepared the data.
        """
        self._release()
        for call in self._older or ():
            call.args, call.kwargs, call.inputs, call.outputs, call.marks = (), {}, [], [], None
        self._older, self.calls = [] if self._older is None else self.calls, []
        self._iteration, self.keeping = iteration, iteration <= self.keep_until

    def _release(self) -> None:
        while self._kept:
            self._kept.pop().data = None
        self.keeping, self._bytes = False, 0

    def close(self) -> None:
        self._release()
        self.values.clear()
        self.calls, self._older = [], []
