"""Turns torch calls into `Call`s and tensors into `Value`s, each linked to the call that made it."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._autograd.walk import upstream
from ..._torch_private import PACK, AccumulateGrad, function_of, version_of
from .calls import UNSEEN, Call, Unknown, Value, union
from .functions import ALIASING, FIRST_ONLY, INDEXING, JOINS, LAYOUT, SHAPED_LIKE, STEEP, is_loss
from .sites import Line, Site
from .tensors import WeakTable, is_plain, shape_of, span_of, storage_of
from .weights import Weights

_BYTES = 1 << 29  # the most memory that a forward pass may need if it is to be replayed
_LARGEST = 1 << 24  # the most bytes in a tensor that is copied; a larger one is taken to be the data set, not the batch
_SMALL = 1 << 14  # the most elements in a target or an index whose `Value` keeps a copy
_ITEMS = 1024  # the most items in a list or array argument that is kept
_PLAIN = frozenset(
    {int, float, bool, str, type(None), type(...), range, torch.dtype, torch.layout, torch.memory_format}
)
_COUNTING = INDEXING | {PACK}  # they take indices or lengths
_BOUNDED = {"sigmoid": (0.0, 1.0), "tanh": (-1.0, 1.0)}
_UNINITIALISED = frozenset({"empty", "empty_like", "new_empty", "new", "resize_"})


class Life:
    """Only graph nodes hold this, so a weak reference to it tells whether one of them is still alive."""


class Anchor(NamedTuple):
    """Ties a graph node to its `Value`. All the nodes of one call share their `life`."""

    value: Value
    life: Life


class Tape:
    """Makes the records of calls."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.values: WeakTable[Value] = WeakTable()
        self.writes: WeakTable[dict[Line, Call]] = WeakTable()  # for each storage, the latest from each line, in order
        self.calls: list[Call] = []  # since the last backward pass
        self.kept: dict[Value, torch.Tensor] | None = {}  # what a replay of them needs, if that is being kept
        self.tick, self.iteration = 0, 1
        self.block: Site | None = None  # where gradients were last turned off
        self.autocasts: list[Call] = []  # the open autocast blocks, outermost first
        self.hidden: Site | None = None  # the last site inside throughtime, whose calls are not recorded
        self.listener: Callable[[Call, Life], None] = lambda call, life: None  # is told of each finished call
        self._bytes = 0

    def mark(self, site: Site, name: str = "", *inputs: Value) -> Call:
        """Make up a call for something that is no torch call, or that was not seen."""
        self.tick += 1
        return Call(name, site, self.iteration, self.tick, inputs=list(inputs), operands=list(inputs))

    def anchor(self, node: Any) -> Anchor | None:
        return None if node is None else node.metadata.get(id(self))

    def value(self, tensor: torch.Tensor, site: Site) -> Value:
        """The `Value` for a tensor's present contents. If no call was seen to make them, one is made up at `site`."""
        value = self.values.get(tensor)
        if value is not None and value.weight is not None and tensor.is_leaf:
            value.graph, value.shape, value.dtype = tensor.requires_grad, shape_of(tensor), tensor.dtype
            value.reach = value.behind if value.graph else 0
            return value
        if value is None or value.version != _version(tensor) or (self.writes and self._write_after(value, tensor)):
            value = self._adopt(tensor, value, site)
        elif tensor.requires_grad and not value.graph and not tensor.is_leaf:
            value = self._unseen(tensor, value, site)
        if (tensor.requires_grad and not value.graph) or isinstance(tensor, nn.Parameter):
            value.graph = tensor.requires_grad
            # A value that was detached and then set to require grad is no weight.
            if not value.behind or self.weights.table.get(tensor):
                value.weight = value.alias = self.weights.of(tensor)
                if value.call.site.by_user and not value.weight.set:
                    value.weight.set = value.call
                value.behind, value.pure = value.weight.bit, value.weight.persistent
                value.reach = value.behind if value.graph else 0
        return value

    def _write_after(self, value: Value, tensor: torch.Tensor) -> Call | None:
        """The last write to a tensor's storage, if that went through another tensor and came after `value` was made."""
        writes = self.writes.get(storage_of(tensor))
        last = next(reversed(writes.values())) if writes else UNSEEN
        return last if last.func and 0 < value.call.number < last.number else None

    def _adopt(self, tensor: torch.Tensor, old: Value | None, site: Site) -> Value:
        if old and (write := self._write_after(old, tensor)):
            through_data = write.graph and not tensor.requires_grad
            call = self.mark(write.site, "data" if through_data else write.name, old, *write.outputs[:1])
            return self.end(call, [tensor])[0]
        if tensor.grad_fn is not None:
            return self._unseen(tensor, None, site)
        return self.blank(tensor)

    def blank(self, tensor: torch.Tensor) -> Value:
        """A new `Value` for a tensor, which says nothing of where it came from."""
        value = Value(shape_of(tensor), tensor.dtype, False, _version(tensor))
        value.span = (0.0, 0.0) if isinstance(tensor, nn.Parameter) else span_of(tensor)
        self.values.set(tensor, value)
        return value

    def _unseen(self, tensor: torch.Tensor, inner: Value | None, site: Site) -> Value:
        """Make up the call behind a graph that was built out of sight: by a custom Function, or by compiled code."""
        top, inputs, nodes = tensor.grad_fn, [], []
        for node in upstream([top], stop=self.anchor, nearest_first=True):
            if type(node) is AccumulateGrad:
                inputs.append(self.value(node.variable, site))
            elif anchor := self.anchor(node):
                inputs.append(anchor.value)
            else:
                nodes.append(node)
        if inner and inner.call.site.opaque and (function := function_of(top)):
            call = self.mark(inner.call.site.outside or site, function.__name__, *inputs, inner)
            call.custom = True
        else:
            known = None if nodes else inputs[0].call
            call = self.mark(known.site if known else self.hidden or site, "unseen", *inputs)
        (value,) = self.end(call, [tensor])
        if inner and call.custom:  # a reentrant checkpoint trains weights that are not among its inputs
            value.reach |= inner.behind & ~union(each.behind for each in inputs)
        for node in nodes[1:]:
            node.metadata[id(self)] = self.anchor(top)
        return value

    def begin(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site) -> Call:
        """Note a call's arguments, before it can change them."""
        call = Call(name, site, self.iteration, 0, func)
        call.args = tuple([self._note(item, call) for item in args])
        if kwargs:
            call.kwargs = {key: self._note(item, call) for key, item in kwargs.items()}
        if name in SHAPED_LIKE:
            call.operands = []
        else:
            call.operands = call.inputs[:1] if name in FIRST_ONLY else call.inputs[name == "new_tensor" :]
        call.number = self.tick = self.tick + 1
        if not torch.is_grad_enabled():
            call.gradients, call.block = False, self.block
        if self.autocasts and torch.is_autocast_cache_enabled():
            call.autocast = self.autocasts[0]
        return call

    def _note(self, item: Any, call: Call) -> Any:
        kind = type(item)
        if kind in _PLAIN:
            return item
        if isinstance(item, torch.Tensor):
            value = self.value(item, call.site)
            self._keep(value, item, call)
            call.inputs.append(value)
            return value
        if isinstance(item, tuple | list) and (len(item) <= _ITEMS or isinstance(item[0], torch.Tensor)):
            items = [self._note(each, call) for each in item]
            return items if kind is list else tuple(items)
        if kind is slice:
            return slice(*(self._note(each, call) for each in (item.start, item.stop, item.step)))
        if kind is torch.device:
            return torch.device("cpu")
        if kind.__module__ == "numpy" and item.size <= _ITEMS:
            return item.item() if item.ndim == 0 else copy.copy(item)
        return Unknown

    def _keep(self, value: Value, tensor: torch.Tensor, call: Call) -> None:
        """Copy what a replay could not compute again, and the small arguments whose elements the rules read."""
        if is_loss(call.name) or (call.name in _COUNTING and call.inputs and not value.dtype.is_floating_point):
            value.span = span_of(tensor)
            if call.inputs:
                self.copy(value, tensor)
        made = value.call
        computable = value.behind and made.iteration == self.iteration and (made.func or made.custom)
        if self.kept is None or (computable and not value.weight) or not is_plain(tensor):
            return
        if value.parameter:
            self.kept[value] = tensor.detach()
        elif value not in self.kept and tensor.nbytes <= _LARGEST:
            self.kept[value] = tensor.detach().clone()
            self._spend(tensor)

    def copy(self, value: Value, tensor: torch.Tensor) -> None:
        if value.size <= _SMALL and is_plain(tensor):
            value.data = tensor.detach().to("cpu", copy=True)

    def _spend(self, tensor: torch.Tensor) -> None:
        self._bytes += tensor.numel() * tensor.element_size()
        if self._bytes > _BYTES:
            self.kept = None

    def end(self, call: Call, outputs: list[torch.Tensor]) -> list[Value]:
        """Give a call its outputs, and put it on the tape."""
        reach = behind = 0
        pure = bool(call.operands and call.func)  # what was not seen may also have read data
        for value in call.operands:
            reach, behind, pure = reach | value.reach, behind | value.behind, pure and value.pure
            call.own |= value.reach if value.pure or value.weight else 0
        call.graph = call.gradients and any(tensor.grad_fn is not None for tensor in outputs)
        if not call.graph:
            call.lost, call.own = 0 if call.site.opaque else reach, 0
        life = Life()
        for index, tensor in enumerate(outputs):
            graph = tensor.requires_grad and not tensor.is_leaf
            value = Value(shape_of(tensor), tensor.dtype, graph, _version(tensor), call, index, 0, behind, pure)
            value.reach, value.span = reach if graph else 0, _span(call, tensor)
            if call.name in ALIASING and not graph and call.inputs:
                value.alias, value.is_gradient = call.inputs[0].alias, call.inputs[0].is_gradient
            call.outputs.append(value)
            self.values.set(tensor, value)
            if graph and call.graph:
                self._tie(tensor.grad_fn, Anchor(value, life), call)
            if behind and self.kept is not None:
                self._spend(tensor)
        self.calls.append(call)
        self.listener(call, life)
        return call.outputs

    def _tie(self, node: Any, anchor: Anchor, call: Call) -> None:
        if node.metadata.setdefault(id(self), anchor) is not anchor:
            return

        def measure(given: tuple[torch.Tensor | None, ...], received: tuple[torch.Tensor | None, ...]) -> None:
            before = _largest(received)
            if 0 < before < math.inf:
                call.gain = _largest(given) / before

        if call.custom or call.name in STEEP:
            node.register_hook(measure)

    def note_write(self, tensor: torch.Tensor, call: Call) -> None:
        """Note that a tensor's storage was changed in place."""
        if (storage := storage_of(tensor)) is not None:
            earlier, line = self.writes.get(storage) or {}, call.line
            earlier.pop(line, None)
            self.writes.set(storage, earlier | {line: call})

    def turn(self, keep: bool) -> None:
        """Start anew on the calls of an iteration. `keep` says whether it should be possible to replay them."""
        self.calls, self.kept, self._bytes, self.hidden = [], {} if keep else None, 0, None


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


def _span(call: Call, tensor: torch.Tensor) -> tuple[float, float]:
    """Bounds on the elements of a result. If the call only moves finite elements, those of its operands will do."""
    given = call.operands[:1] if call.name in LAYOUT else call.operands
    if call.name in _UNINITIALISED or (call.name == "__setitem__" and call.args[2:] == (0,)):
        return given[0].span if given else (0.0, 0.0)  # memory that was never written may hold anything
    moves = call.name in LAYOUT or call.name in JOINS or (call.name == "__setitem__" and call.args[-1:] == (given[-1],))
    if call.name in _BOUNDED and given[0].finite and not given[0].weight:
        return _BOUNDED[call.name]
    if moves and given and all(value.finite and not value.weight for value in given):
        return min(value.span[0] for value in given), max(value.span[1] for value in given)
    return span_of(tensor)


def _largest(gradients: tuple[torch.Tensor | None, ...]) -> float:
    """The largest magnitude in some gradients, or infinity if one is not finite."""
    ends = [end for gradient in gradients if gradient is not None for end in span_of(gradient)]
    return max(map(abs, ends), default=0.0) if all(map(math.isfinite, ends)) else math.inf
