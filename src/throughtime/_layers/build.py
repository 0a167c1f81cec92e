"""Turns the user's modules into a `Layer`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .._autograd.parts import is_hooked
from .._backends.choice import BACKENDS, INSISTING
from .._eager.loops import CellLoop, MultistepLayer
from .._eager.state_checks import is_plain
from .._eager.stateless import Stateless
from .._interface.layer import Layer, Settings, States, moved
from .._modules.builtin.catalog import Module, shape_of, weights_of
from .._modules.framewise import Framewise
from .._modules.kinds import Layers as Layers
from .._modules.kinds import Residual, opened, refuse_own_forward
from .._modules.kinds import listed as listed
from .._modules.wrappers import Cell, Multistep
from .._nest import Nest, as_tensors, describe, leaves
from .._scan.layer import ProgramLayer
from .builtin.bidirectional import Bidirectional
from .builtin.own_forward import OwnForwardLayer, as_cell
from .builtin.stock import Stock
from .chain import Chain
from .wiring import Skip, inner_states

FEW_STEPS = 12  # for fewer steps, a Python loop is faster than setting up a program
_WITH_LAYOUT = (nn.RNNBase, Framewise, Multistep)


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, but got {backend!r}.")


def layout_of(modules: Sequence[nn.Module], batch_first: bool | None) -> bool:
    """Whether tensors are batch first. The layers' own flags and the call's must agree."""
    flags: dict[bool, str] = {}
    for module in modules:
        if isinstance(module, Cell):
            continue
        for part in opened([module]):
            flag = part.batch_first if isinstance(part, _WITH_LAYOUT) else None
            if flag is not None and (not isinstance(part, Multistep) or (flag and batch_first is None)):
                flags[bool(flag)] = type(part).__name__
    if batch_first is not None:
        flags.setdefault(bool(batch_first), "the call")
    if len(flags) > 1:
        raise ValueError(
            f"batch_first is True for {flags[True]} but False for {flags[False]}. Give all of them the same flag."
        )
    return True in flags


def runs_as_written(backend: str, steps: int, windowed: bool) -> bool:
    """Whether a call is too short to gain from compiling, so that ``compile=True`` has no effect on it."""
    return steps < FEW_STEPS and backend == "auto" and not windowed


def build(
    modules: Sequence[nn.Module], initial: States, backend: str, steps: int, context: Nest = None, windowed: bool = True
) -> Layer:
    """The layers as one `Layer`, for a call of `steps` steps.

    `context` is the user's argument. If the cells take one and it is missing, the layer can do everything except run
    steps. `windowed` says that a window may record the steps.
    """
    stages = _stages(modules, initial, backend, steps, windowed)
    if backend in INSISTING:
        _check_kernels(list(_innermost(stages)), backend)
    layer = stages[0] if len(stages) == 1 else Chain(stages)
    return layer if context is None else with_context(layer, context)


def with_context(layer: Layer, context: Nest) -> Layer:
    """The layer for a call with the user's `context`, which this checks."""
    if not any(isinstance(module, Cell) and module.takes_context for module in opened(layer.modules)):
        raise ValueError("Got context=, but no layer takes it. Wrap the cell in tt.Cell(module, context=True).")
    context = as_tensors(context, math.inf)
    if not leaves(context) or not is_plain(context):
        raise TypeError(
            f"context must be a tensor or a nest of tensors (tuples, lists or dicts), each [batch, ...], but got "
            f"{describe(context)}."
        )
    return layer.with_context(moved(context, layer.device))


def _stages(
    modules: Sequence[nn.Module], initial: States, backend: str, steps: int, windowed: bool, shared: bool = False
) -> list[Layer]:
    """`shared` says that in a plain loop, something else would read the input too."""
    compiles = not runs_as_written(backend, steps, windowed)
    stages: list[Layer] = []
    for index, module in enumerate(modules):
        stage = _stage(module, initial[index], backend, steps, windowed)
        if stages and (merged := _merged(stages[-1], stage, compiles)) is not None:
            stages[-1] = merged
        else:
            stages.append(stage)
    for index, stage in enumerate(stages):
        if isinstance(stage, CellLoop | Stateless):
            stage.above_cell = shared
        last = stage.modules[-1]
        shared = isinstance(last, Cell | nn.RNNCellBase) or (shared and isinstance(last, nn.Identity | nn.Dropout))
        if type(stage) is CellLoop:
            programmed = compiles and stage.cells[0].compiled
        else:
            programmed = type(stage) is Stock and (backend in INSISTING or not _trains_one_step(steps, windowed))
        if programmed:
            stages[index] = ProgramLayer(stage, Settings(backend, steps))
    return stages


def _innermost(stages: Sequence[Layer]) -> Iterator[Layer]:
    for stage in stages:
        yield from _innermost(stage.stages) if isinstance(stage, Chain) else (stage,)


def _stage(module: Any, start: Any, backend: str, steps: int, windowed: bool) -> Layer:
    if isinstance(module, Cell):
        return CellLoop([module], [module], [start], [module.batch_dim])
    if isinstance(module, Residual):
        refuse_own_forward(module)
        inner, many = listed(module.layers)
        stages = _stages(inner, inner_states(start, len(inner), many), backend, steps, windowed, shared=True)
        return Chain(stages, Skip(module, start, stages, many))
    if not isinstance(module, Module):
        return MultistepLayer(module, module, start, steps) if isinstance(module, Multistep) else Stateless(module)
    if isinstance(module, nn.RNNBase) and module.bidirectional:
        return Bidirectional(module, start, backend)
    weights = weights_of(module)
    if weights is not None and not is_hooked(module):
        shape = shape_of(module)
        return Stock([module], [start], shape, weights, [shape.layers])
    return (
        OwnForwardLayer(module, start, steps)
        if isinstance(module, nn.RNNBase)
        else CellLoop([module], [as_cell(module)], [start], [0])
    )


def _merged(below: Layer, above: Layer, compiles: bool) -> Layer | None:
    modules: Any = [*below.modules, *above.modules]
    initial = below.initial + above.initial
    if isinstance(below, CellLoop) and isinstance(above, CellLoop):
        if compiles and (below.cells[0].compiled or above.cells[0].compiled):
            return None
        return CellLoop(modules, [*below.cells, *above.cells], initial, [*below.batch_dims, *above.batch_dims])
    if not isinstance(below, Stock) or not isinstance(above, Stock):
        return None
    alike = above.shape._replace(layers=below.shape.layers, inputs=below.shape.inputs) == below.shape
    fits = above.shape.inputs == below.shape.state[0]
    together = (below.weights[0].dtype, below.device) == (above.weights[0].dtype, above.device)
    if not (alike and fits and together) or any(getattr(module, "dropout", 0) for module in modules):
        return None
    shape = below.shape._replace(layers=below.shape.layers + above.shape.layers)
    return Stock(modules, initial, shape, [*below.weights, *above.weights], [*below.counts, *above.counts])


def _trains_one_step(steps: int, windowed: bool) -> bool:
    """Whether torch's own cells are the fastest way to run built-in layers."""
    return steps == 1 and not windowed and torch.is_grad_enabled()


def _check_kernels(stages: Sequence[Layer], backend: str) -> None:
    """The user asked for kernels. Raise an error if no layer can use them, or if a built-in layer cannot."""
    stock = [module for stage in stages for module in stage.modules if isinstance(module, Module)]
    compiled = any(isinstance(stage, ProgramLayer) for stage in stages)
    if not (stock or compiled) or any(is_hooked(module) or weights_of(module) is None for module in stock):
        raise ValueError(
            f"The {backend} kernels cannot run here: they run only nn.LSTM, nn.GRU, nn.RNN and their cells, without "
            'hooks or parametrizations, and cells with compile=True. Use backend="auto".'
        )
