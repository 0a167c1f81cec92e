"""Turns the user's modules into a `Layer`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import nn

from .._engines.choice import BACKENDS, INSISTING, all_stock_as_programs
from .._engines.stack import Stack
from .._interface.layer import Layer, Settings, States, moved
from .._nest import Nest, as_tensors, describe, leaves
from .builtin.bidirectional import Bidirectional
from .builtin.catalog import Module, is_hooked, shape_of, weights_of
from .builtin.own_forward import OwnForwardLayer, as_cell
from .builtin.stock import Stock
from .chain import chained
from .compiled.layer import ProgramLayer
from .custom.loops import CellLoop, MultistepLayer
from .custom.state_checks import is_plain
from .custom.stateless import Stateless
from .framewise import Framewise
from .kinds import Layers as Layers
from .kinds import Residual, opened, refuse_own_forward
from .kinds import listed as listed
from .residual import ResidualLayer, inner_states
from .wrappers import Cell, Multistep


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, but got {backend!r}.")


def layout_of(modules: Sequence[nn.Module], batch_first: bool | None) -> bool:
    """Whether tensors are batch first. The layers' own flags and the call's must agree."""
    flags = {
        bool(module.batch_first): type(module).__name__
        for module in opened(modules)
        if (isinstance(module, nn.RNNBase | Framewise) and module.batch_first is not None)
        or (isinstance(module, Multistep) and module.batch_first and batch_first is None)
    }
    if batch_first is not None:
        flags.setdefault(bool(batch_first), "the call")
    if len(flags) > 1:
        raise ValueError(
            f"batch_first is True for {flags[True]} but False for {flags[False]}. Give all of them the same flag."
        )
    return next(iter(flags), False)


def build(modules: Sequence[nn.Module], initial: States, backend: str, steps: int, context: Nest = None) -> Layer:
    """The layers as one `Layer`, for a call of `steps` steps.

    `context` is the user's argument. If the cells take one and it is missing, the layer can do everything except run
    steps.
    """
    stages = _stages(modules, initial, backend, steps)
    if backend in INSISTING:
        _check_kernels(list(_innermost(stages)), backend)
    layer = cast(Layer, chained(stages))
    return layer if context is None else layer.with_context(_checked(context, modules, layer.device))


def _checked(context: Nest, modules: Sequence[nn.Module], device: torch.device | None) -> Nest:
    if not any(isinstance(module, Cell) and module.takes_context for module in opened(modules)):
        raise ValueError("Got context=, but no layer takes it. Wrap the cell in tt.Cell(module, context=True).")
    context = as_tensors(context, math.inf)
    if not leaves(context) or not is_plain(context):
        raise TypeError(
            f"context must be a tensor or a nest of tensors (tuples, lists or dicts), each [batch, ...], but got "
            f"{describe(context)}."
        )
    return moved(context, device)


def _stages(modules: Sequence[nn.Module], initial: States, backend: str, steps: int) -> list[Layer]:
    stages: list[Layer] = []
    for module, start in zip(modules, initial, strict=True):
        stage = _stage(module, start, backend, steps)
        merged = _merged(stages[-1], stage) if stages else None
        stages[len(stages) - (merged is not None) :] = [merged or stage]
    return [
        _programmed(stage, Settings(backend, steps)) if _needs_program(stage, backend) else stage for stage in stages
    ]


def _innermost(stages: Sequence[Layer]) -> Iterator[Layer]:
    for stage in stages:
        yield from _innermost(stage.stages) if isinstance(stage, ResidualLayer) else (stage,)


def _stage(module: Any, start: Any, backend: str, steps: int) -> Layer:
    if not isinstance(module, Module):
        if isinstance(module, Residual):
            refuse_own_forward(module)
            inner, many = listed(module.layers)
            stages = _stages(inner, inner_states(start, len(inner), many), backend, steps)
            return ResidualLayer(module, start, stages, many)
        if isinstance(module, Cell):
            return CellLoop([module], [module], [start])
        return MultistepLayer(module, module, start) if isinstance(module, Multistep) else Stateless(module)
    if isinstance(module, nn.RNNBase) and module.bidirectional:
        return Bidirectional(module, start, backend)
    weights = weights_of(module)
    if weights is not None and not is_hooked(module):
        return Stock([module], [start], Stack(shape_of(module), weights, backend, steps))
    return (
        OwnForwardLayer(module, start)
        if isinstance(module, nn.RNNBase)
        else CellLoop([module], [as_cell(module)], [start])
    )


def _merged(below: Layer, above: Layer) -> Layer | None:
    modules: Any = [*below.modules, *above.modules]
    initial = below.initial + above.initial
    if isinstance(below, CellLoop) and isinstance(above, CellLoop):
        if below.cells[0].compiled or above.cells[0].compiled:
            return None
        return CellLoop(modules, [*below.cells, *above.cells], initial)
    if not isinstance(below, Stock) or not isinstance(above, Stock):
        return None
    low, high = below.stack, above.stack
    alike = high.shape._replace(layers=low.shape.layers, inputs=low.shape.inputs) == low.shape
    fits = high.shape.inputs == (low.shape.projection or low.shape.hidden)
    together = (low.weights[0].dtype, below.device) == (high.weights[0].dtype, above.device)
    if not (alike and fits and together) or any(getattr(module, "dropout", 0) for module in modules):
        return None
    shape = low.shape._replace(layers=low.shape.layers + high.shape.layers)
    return Stock(modules, initial, Stack(shape, [*low.weights, *high.weights], low.backend, low.steps))


def _needs_program(stage: Layer, backend: str) -> bool:
    """Whether the stage is a cell with ``compile=True``, or a built-in layer that no hand-written kernel runs."""
    if isinstance(stage, Stock):
        return (
            stage.stack.shape.kind not in ("LSTM", "GRU")
            or stage.stack.shape.projection > 0
            or all_stock_as_programs(backend)
        )
    return isinstance(stage, CellLoop) and stage.cells[0].compiled


def _programmed(stage: Layer, settings: Settings) -> Layer:
    if isinstance(stage, Stock):
        stage.stack.backend = "torch"  # for the calls that the program leaves to it
    return ProgramLayer(stage, settings)


def _check_kernels(stages: Sequence[Layer], backend: str) -> None:
    """The user asked for kernels. Raise an error if no layer can use them, or if a built-in layer cannot."""
    stock = [module for stage in stages for module in stage.modules if isinstance(module, Module)]
    compiled = any(isinstance(stage, ProgramLayer) for stage in stages)
    if not (stock or compiled) or any(is_hooked(module) or weights_of(module) is None for module in stock):
        raise ValueError(
            f"The {backend} kernels cannot run here: they run only nn.LSTM, nn.GRU, nn.RNN and their cells, without "
            'hooks or parametrizations, and cells with compile=True. Use backend="auto".'
        )
    if all_stock_as_programs(backend) and any(isinstance(stage, Bidirectional) for stage in stages):
        raise ValueError(f'The {backend} kernels cannot run here: a layer is bidirectional. Use backend="auto".')
    for stage in stages:
        if isinstance(stage, Stock):
            stage.stack.engine(1, False)
