"""Runs single steps under ``no_grad`` with no masks, at little more than the cost of their arithmetic.

A general call spends several times as long as a small step on building and checking its layers. A `Stepper` does that
once, for `generate` and for calls with ``rows=``.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._engines.choice import INSISTING
from .._engines.prepared import Prepared
from .._interface.layer import Layer, States
from .._interface.rows import widened
from .._layers.builtin.catalog import is_hooked, weights_of
from .._layers.builtin.own_forward import call_module
from .._layers.builtin.stock import Stock
from .._layers.chain import Chain
from .._layers.compiled.layer import ProgramLayer
from .._layers.custom.loops import CellLoop
from .._layers.custom.stateless import Stateless
from .._layers.framewise import Framewise
from .._layers.residual import ResidualLayer
from .._layers.wrappers import Cell, Multistep
from .._nest import Dims, Nest, copied, tree_map
from .._torch_private import children_of
from .arguments import BLANK
from .shortcut import is_dense, same_tensors
from .unbatched import with_axis, without_axis

_BATCH_DIM = 2  # of a stock stack's packed state


class Stepper:
    """The stages of a layer, ready to step. Each stage keeps its state in its own layout, which `pack` produces."""

    def __init__(self, layer: Layer) -> None:
        self.modules, self.device = tuple(layer.modules), layer.device
        self.stages = [_stage(stage) for stage in (layer.stages if type(layer) is Chain else [layer])]
        self.layout: list[Any] = [(len(stage.layer.modules), stage.layout) for stage in self.stages]
        self.steady: bool = all(stage.steady for stage in self.stages)

    def holds(self, modules: tuple[nn.Module, ...]) -> bool:
        """Whether this stepper can still run `modules`, in a call with no context. They may have changed since."""
        return modules == self.modules and all([stage.holds() for stage in self.stages])  # noqa: C419

    def pack(self, state: States, batch: int) -> list[Any]:
        supply = iter(state)
        return [stage.pack([next(supply) for _ in stage.layer.modules], batch) for stage in self.stages]

    def unpack(self, packed: list[Any]) -> States:
        """The state in the user's layout, as views of the packed state."""
        return [own for stage, each in zip(self.stages, packed, strict=True) for own in stage.unpack(each)]

    def batch_dims(self) -> list[Dims]:
        """The batch axes of the packed state."""
        return [stage.batch_dims() for stage in self.stages]

    def step(self, x_t: Nest, packed: list[Any]) -> Nest:
        """Returns the output, and replaces the entries of `packed` with the next state."""
        for index, stage in enumerate(self.stages):
            x_t, packed[index] = stage.step(x_t, packed[index])
        return x_t


class _Stage:
    """A stage for any layer, which calls the layer's `run`. The subclasses are faster for their kinds of layer."""

    layout: Any = None  # stages with the same layers and layout pack alike
    steady = False  # whether its state is known to keep its form

    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    def holds(self) -> bool:
        """`Cell` and `Multistep` look at their modules anew in every call, so they never go out of date."""
        return all(
            type(each) is Multistep or (type(each) is Cell and not each.takes_context) for each in self.layer.modules
        )

    def pack(self, state: States, batch: int) -> Any:
        return state

    def unpack(self, packed: Any) -> States:
        return packed

    def batch_dims(self) -> Dims:
        return list(self.layer.batch_dims)

    def step(self, x_t: Nest, packed: Any) -> tuple[Nest, Any]:
        y, state = self.layer.run(with_axis(x_t), packed, BLANK)
        return without_axis(y), state if self.layer.owns_state else copied(state)


class _Cells(_Stage):
    """Cells without ``compile=True``."""

    def step(self, x_t: Nest, packed: Any) -> tuple[Nest, Any]:
        y_t, state = self.layer.step(x_t, packed, _going_on)
        return y_t, copied(state)


class _Residual(_Stage):
    """A `Residual`, whose layers have a stepper of their own."""

    layer: ResidualLayer

    def __init__(self, layer: ResidualLayer) -> None:
        super().__init__(layer)
        self.inner = Stepper(layer.inner)
        self.layout, self.steady = self.inner.layout, self.inner.steady

    def holds(self) -> bool:
        layers: Any = children_of(self.layer.modules[0])["layers"]
        inner = tuple(children_of(layers).values()) if self.layer.many else (layers,)
        return not is_hooked(self.layer.modules[0]) and self.inner.holds(inner)

    def pack(self, state: States, batch: int) -> Any:
        return self.inner.pack(self.layer.inner_state(state), batch)

    def unpack(self, packed: Any) -> States:
        return self.layer.outer_state(self.inner.unpack(packed))

    def batch_dims(self) -> Dims:
        return self.inner.batch_dims()

    def step(self, x_t: Nest, packed: Any) -> tuple[Nest, Any]:
        packed, own = list(packed), x_t if isinstance(self.inner.stages[0], _Torch) else tree_map(Tensor.clone, x_t)
        return tree_map(torch.add, self.inner.step(own, packed), x_t), packed


class _Frames(_Stage):
    """A stateless module."""

    layer: Stateless
    steady = True

    def holds(self) -> bool:
        module = self.layer.modules[0]
        if not isinstance(module, Framewise):
            return True
        if module.module is not self.layer.module:
            return False
        return type(module) is Framewise and not (is_hooked(module) or module.chunk_size or module.memory)

    def step(self, x_t: Nest, packed: Any) -> tuple[Nest, Any]:
        return self.layer.module(x_t), packed


class _Torch(_Stage):
    """Built-in layers, called through their own ``forward``."""

    layer: Stock
    steady = True

    def __init__(self, layer: Stock) -> None:
        super().__init__(layer)
        self.tables = [(module, weights_of(module) or []) for module in layer.modules]

    def holds(self) -> bool:
        for module, weights in self.tables:
            if is_hooked(module) or not same_tensors(weights_of(module), weights):
                return False
            if module.training and module.__dict__.get("dropout"):
                return False
        return True

    def pack(self, state: States, batch: int) -> Any:
        each = zip(state, self.layer.initial, self.layer.batch_dims, strict=True)
        return [widened(start, batch, dim) if own is None else own for own, start, dim in each]

    def step(self, x_t: Nest, packed: Any) -> tuple[Nest, Any]:
        layer, after = self.layer, []
        like = layer.stack.weights[0]
        fits = type(x_t) is Tensor and x_t.shape[1:] == (layer.stack.shape.inputs,) and x_t.dtype is like.dtype
        if not fits or torch.is_autocast_enabled(like.device.type):
            return super().step(x_t, packed)
        for module, own in zip(layer.modules, packed):  # noqa: B905
            if isinstance(module, nn.RNNBase):
                y, own = call_module(module, x_t[None], own)
                x_t = y[0]
            else:
                own = module.forward(x_t, own)
                x_t = own[0] if type(own) is tuple else own
            after.append(own)
        return x_t.clone(), after  # what follows may write to it


class _Kernel(_Torch):
    """A stack of built-in layers on the CPU kernels. Its state is packed in the layout that `Prepared` uses."""

    layout = "stacked"

    def __init__(self, layer: Stock) -> None:
        super().__init__(layer)
        self.prepared: dict[int, Prepared | None] = {}  # by batch size

    def pack(self, state: States, batch: int) -> Tensor:
        return torch.stack(self.layer.join(super().pack(state, batch), batch))

    def unpack(self, packed: Tensor) -> States:
        return self.layer.returned(packed.unbind())

    def batch_dims(self) -> Dims:
        return _BATCH_DIM

    def step(self, x_t: Nest, packed: Tensor) -> tuple[Nest, Tensor]:
        batch, shape = packed.shape[_BATCH_DIM], self.layer.stack.shape
        if type(x_t) is Tensor and packed.dtype is torch.float32 and not torch.is_autocast_enabled("cpu"):
            x_t, prepared = x_t.contiguous(), self.prepared.get(batch)
            if batch not in self.prepared or (prepared is not None and not prepared.current()):
                prepared = self.prepared[batch] = self._prepare(batch)
            if prepared is not None and is_dense(x_t, (batch, shape.inputs)) and packed.is_cpu:
                y_t = x_t.new_empty(batch, shape.hidden)
                return y_t, prepared.forward(x_t, packed, y_t, None, 0)
        y_t, state = _Stage.step(self, x_t, self.unpack(packed))
        return y_t, self.pack(state, batch)

    def _prepare(self, batch: int) -> Prepared | None:
        stack = self.layer.stack
        engine = stack.engine(batch, False)
        if engine is None or not engine.prepares_steps or not Prepared.suits(stack.shape, batch, 1):
            return None
        dense = all(weight.is_contiguous() for weight in stack.weights)
        return Prepared(stack.shape, stack.weights, batch) if dense else None


def _stage(layer: Layer) -> _Stage:
    insists = layer.settings is not None and layer.settings.backend in INSISTING
    if type(layer) is ProgramLayer and type(layer.plain) is Stock and not insists:
        layer = layer.plain  # a program is not worth its setup for a single step
    if type(layer) is Stock and not layer.dropout:
        if layer.stack.backend != "torch" and not layer.stack.obstacle():
            return _Kernel(layer)
        if not insists:
            return _Torch(layer)
    if type(layer) is ResidualLayer:
        return _Residual(layer)
    if type(layer) is Stateless and (frames := _Frames(layer)).holds():
        return frames
    return _Cells(layer) if type(layer) is CellLoop else _Stage(layer)


def _going_on(step: Any, first: Any, x_t: Nest, state: Nest, dim: Any) -> tuple[Nest, Nest]:
    """A `Begin` for steps at which no row starts anew."""
    return step(x_t, first(x_t) if state is None else state)
