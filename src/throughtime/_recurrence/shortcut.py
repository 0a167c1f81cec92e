"""A fast path for repeated single steps of small built-in layers, under ``no_grad`` or `Sliding`.

In serving and online learning, the bookkeeping of a general call costs many times as much as the step. A shortcut holds
the stream in a form that skips the bookkeeping, for as long as nothing that the last general call relied on has
changed.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd.attach import Cotangents, Gradients, attach_own
from .._autograd.capture_mode import watching
from .._engines.prepared import Prepared
from .._interface.layer import Layer
from .._layers.builtin.catalog import is_hooked, weights_of
from .._layers.builtin.stock import Stock
from .._layers.builtin.stock_trace import StockTrace
from .._nest import needs_gradient
from .._torch_private import backward_pass_id, traced, transformed
from .stream import Segment, Stream
from .windows.sliding import Sliding
from .windows.window import Carry, Window

_FLOAT = torch.float32


class _Given(NamedTuple):
    """What all steps of a shortcut share."""

    layer: Stock
    prepared: Prepared
    batch: int
    reach: int | None  # None under no_grad
    signature: tuple[Any, ...]
    tables: list[tuple[Any, list[Tensor]]]  # each module, with its weights


class Shortcut(NamedTuple):
    given: _Given
    state: Tensor  # in the layout that `Prepared` uses
    history: StockTrace | None
    segment: Segment | None
    age: int
    calls: int
    past: Any

    @staticmethod
    def of(stream: Stream, layer: Layer, window: Window) -> "Shortcut | None":
        """A shortcut for the stream that a general call of one step has just left, or None if none would apply."""
        carry, batch, training = stream.carry, stream.batch or 1, torch.is_grad_enabled()
        if (
            type(layer) is not Stock
            or stream.pending is not None
            or any(getattr(m, "dropout", 0) for m in layer.modules)
        ):
            return None
        if training and (type(window) is not Sliding or stream.unsettled or carry.origin or carry.inputs):
            return None
        shape, weights, reach = layer.stack.shape, layer.stack.weights, window.reach if training else None
        if (training and needs_gradient(layer.initial)) or len(set(map(id, weights))) < len(weights):
            return None
        engine = layer.stack.engine(batch, training)
        if engine is None or not engine.prepares_steps or not Prepared.suits(shape, batch, reach or 1):
            return None
        if not all(weight.is_contiguous() for weight in weights):
            return None
        tables = [(module, weights_of(module) or []) for module in layer.modules]
        given = _Given(layer, Prepared(shape, weights, batch), batch, reach, stream.signature, tables)
        history: Any = carry.history
        state = torch.stack(layer.join(carry.state, batch))
        return Shortcut(given, state, history, stream.segment, carry.age, stream.calls, stream.past)

    def stream(self) -> Stream:
        """The same state and history as an ordinary `Stream`."""
        given = self.given
        with torch.inference_mode(False), torch.enable_grad():
            state = given.layer.returned(tuple(part.clone() for part in self.state))
        carry = Carry(state, self.history, self.age)
        return Stream(carry, given.batch, None, 0, None, given.signature, self.segment, self.calls, self.past)

    def step(
        self, modules: Sequence[Any], x: Any, axes: tuple[int, ...], cuts: bool
    ) -> "tuple[Tensor, Shortcut] | None":
        """The output and the next shortcut, or None if the step must take the general path.

        `axes` are the sizes that `x` must have before its features, and `cuts` is the ``auto_detach`` of the
        `Stateful`.
        """
        layer, prepared, batch, reach, _, tables = given = self.given
        shape = layer.stack.shape
        if type(x) is not Tensor or not is_dense(x, (*axes, shape.inputs)):
            return None
        if torch.is_grad_enabled() is (reach is None) or x.requires_grad or elsewhere() or len(modules) != len(tables):
            return None
        for module, (known, weights) in zip(modules, tables):  # noqa: B905
            if (
                module is not known
                or is_hooked(known)
                or not same_tensors(weights_of(known), weights)
                or known.__dict__.get("dropout")
            ):
                return None
        if not prepared.current():
            return None
        y = x.new_empty(*axes, shape.hidden)
        if reach is None:
            return y, Shortcut(given, prepared.forward(x, self.state, y, None, 0), None, None, 0, 0, None)

        segment, age, calls, past = self[3:]
        if segment is None or segment.reached:
            segment, age, calls, past = Segment(), 0, 0, self.history
        trace = StockTrace.extended(layer, self.history, 1, batch, reach)
        after = prepared.forward(x, self.state, y, trace.buffer.tape, trace.stop - 1)

        def pull(cotangents: Cotangents) -> Cotangents:
            dy, dstate = cotangents
            if dstate is None and type(dy) is Tensor and _readable(dy) and prepared.current():
                return prepared.backward(trace.buffer.tape, trace.start, trace.steps, dy)
            into, dy = Gradients(), None if dy is None else dy.reshape(1, batch, -1)
            trace.pull([dy], () if dstate is None else layer.part(dstate.unbind()), reach + 1, False, into)
            return into.of(prepared.weights)

        y, after = attach_own((y, after), prepared.weights, pull, "a window", segment if cuts else None)
        return y, Shortcut(
            given, after, trace.kept(reach) if reach else None, segment, age + 1, calls + y.requires_grad, past
        )


def elsewhere() -> bool:
    """Whether the call is made in a backward pass, a capture, a trace, a ``torch.func`` transform or autocast.

    Only the general path handles these.
    """
    nested = backward_pass_id() != -1 or watching() is not None or traced()
    return nested or transformed() or torch.is_autocast_enabled("cpu")


def same_tensors(ours: list[Tensor] | None, theirs: list[Tensor]) -> bool:
    return ours is not None and len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))


def is_dense(x: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether a kernel may read `x` at its address."""
    if x.shape != shape or x.dtype is not _FLOAT or not x.is_cpu:
        return False
    return x.is_contiguous() and not x.is_neg() and x.data_ptr() > 4 * x.storage_offset()


def _readable(dy: Tensor) -> bool:
    return dy.is_contiguous() and not dy.is_neg() and dy.data_ptr() > 0
