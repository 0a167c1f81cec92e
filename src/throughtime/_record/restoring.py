"""Blocks in which the user's code runs, and after which what it has changed is as before.

A `PythonState` saves attributes, closures and globals. A `ModuleContext` saves what belongs to torch: generators, modes
and buffers. To undo writes to any other tensor, the operations must be watched, which `trial.unnoticed` does.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._autograd.parts import Borrower
from .._autograd.replay import ModuleContext
from .._torch_private import DisableTorchFunction, parametrize_cache, set_parametrize_cache
from .python_state import PythonState


@contextmanager
def restored(
    modules: Sequence[nn.Module], device: torch.device, *, search_stateless: bool = True
) -> Iterator[tuple[PythonState, ModuleContext]]:
    """A block for extra steps of `modules`, after which their Python state, buffers and generators are as before."""
    with python_restored(*(modules if search_stateless else with_state(modules))) as python:
        settings = ModuleContext(modules, device)
        with settings.again():
            yield python, settings


def with_state(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules that are not declared stateless. The others may be large networks, which are slow to search."""
    return [module for module in modules if not (isinstance(module, Borrower) and module.stateless)]


@contextmanager
def python_restored(*roots: Any, thorough: bool = False) -> Iterator[PythonState]:
    """A block after which the Python state that `roots` reach is as before. Lazy modules stay initialised."""
    state = PythonState(*roots, thorough=thorough)
    lazy, cached = state.is_lazy(), parametrize_cache()
    undo, drawn = [_undoing(each) for each in state.opaque], {each: each.get_state() for each in state.torch_generators}
    try:
        yield state
    finally:
        for generator, before in drawn.items():
            generator.set_state(before)
        if cached[0]:
            set_parametrize_cache(*cached)
        if not lazy:
            state.restore()
        for each in undo if state.changes() else ():
            each()


def _undoing(held: Any) -> Callable[[], Any]:
    """A function that puts an array or a random generator back to what it is now."""
    if isinstance(held, np.ndarray):
        return partial(np.copyto, held, held.copy()) if held.flags.writeable else tuple
    if isinstance(held, np.random.Generator):
        return partial(setattr, held.bit_generator, "state", held.bit_generator.state)
    if isinstance(held, np.random.RandomState):
        return partial(held.set_state, held.get_state())
    return partial(held.setstate, held.getstate())


def saved_values(python: PythonState) -> Callable[[], None]:
    """A function that gives the tensors that need no gradient their present values back.

    It compares values, because BatchNorm writes to its statistics without giving them a new version.
    """
    with DisableTorchFunction():
        plain = [each for each in python.tensors if type(each) is Tensor and not each.requires_grad]
        saved = [(each, each.clone()) for each in plain if each.layout is torch.strided and not each.is_inference()]

    def restore() -> None:
        for tensor, before in saved:
            if tensor.requires_grad:
                tensor.detach_()
            if not tensor.is_meta and not torch.equal(tensor, before):
                tensor.data.copy_(before)

    return restore


@contextmanager
def undone_on_error(*roots: Any) -> Iterator[None]:
    """A block after which, if it raises an error, the Python state and the buffers that `roots` reach are as before."""
    python = PythonState(*roots)
    restore_values = saved_values(python)
    try:
        yield
    except Exception:
        python.restore()
        restore_values()
        raise
