"""Records an extra evaluation of the user's code, and undoes whatever that evaluation changed."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from .._autograd.capture_mode import address
from .._autograd.graph import autocast_uncached
from .._autograd.replay import random_state, set_random_state
from .._nest import Nest, needs_gradient
from .._torch_private import (
    OwnSavedTensorHooks,
    compiler_loaded,
    without_dispatch_modes,
    without_function_modes,
    without_node,
)
from .draws import Draws, device_of_draw, moves_a_generator
from .linearity import why_not_linear, why_not_repeatable
from .purity import why_opaque
from .python_state import PythonState
from .recording import Recorder, Recording, record_step
from .restoring import python_restored
from .user_frames import users_line

_lock, _stance, _users = threading.Lock(), ExitStack(), [0]


@contextmanager
def uncompiled() -> Iterator[None]:
    """In this block, compiled modules run as they were written, so that a recording sees their operations."""
    with _lock:  # the stance belongs to the whole process
        if not _users[0] and compiler_loaded():
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _users[0] += 1
    try:
        yield
    finally:
        with _lock:
            _users[0] -= 1
            if not _users[0]:
                _stance.close()


class Irreversible(Exception):
    """Stops a trial before it does something that could not be undone."""


class _Undoing(Recorder):
    """Leaves torch's generators as they are."""

    def __init__(self) -> None:
        super().__init__()
        self._draws = Draws()

    def overwrites(self, name: str, args: Sequence[Any]) -> None:
        if torch.is_grad_enabled() and needs_gradient(list(args)):  # the tensor's graph would keep the operation
            raise Irreversible(f"it writes to a tensor outside its state: {name} at {users_line()}")

    def execute(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if moves_a_generator(func, device := device_of_draw(args, kwargs)):
            self.undo.append(partial(set_random_state, random_state(device), device))
        return self._draws.run(func, args, kwargs)


@contextmanager
def unnoticed(*roots: Any, thorough: bool = False) -> Iterator[tuple[Recorder, PythonState]]:
    """Gives a recorder, and the state that `roots` reach. On leaving, that and all that it saw change are restored."""
    recorder = _Undoing()
    with python_restored(*roots, thorough=thorough) as python, uncompiled():
        data = [(tensor, tensor.data) for tensor in python.tensors if address(tensor)]
        try:
            yield recorder, python
        finally:
            recorder.undo_writes()
            for tensor, before in data:
                if address(tensor) != address(before):
                    tensor.data = before


@contextmanager
def apart() -> Iterator[None]:
    """A block in which the caller's torch modes, saved-tensor hooks and cached casts have no effect."""
    with without_function_modes(), without_dispatch_modes(), identity_hooks(), autocast_uncached():
        yield


def identity_hooks() -> Any:
    return OwnSavedTensorHooks(without_node, lambda tensor: tensor)


@contextmanager
def rehearsing(roots: Sequence[Any]) -> Iterator[bool]:
    """A block for real steps that are then undone. It gives False if they could not be, and so must not run."""
    with unnoticed(*roots, thorough=True) as (recorder, python):
        lazy = python.is_lazy()  # a weight's first values must stay
        with nullcontext() if lazy else recorder.operations(backward=False):
            yield not python.iterates


def judge_backward(fn: Callable[..., Nest], args: Sequence[Nest]) -> tuple[str | None, Recording | None]:
    """Check whether the backward pass of ``fn(*args)`` is linear and can be repeated.

    Returns the reason if it is not, or None, and the recording.
    """
    if PythonState(fn).iterates:
        return "it advances an iterator, which a trial could not take back", None
    between: list[PythonState] = []

    def forward(*given: Nest) -> Nest:
        result = fn(*given)
        between.append(PythonState(fn))
        return result

    with unnoticed(fn) as (recorder, _):
        try:
            recording = record_step(forward, args, recorder)[1]
        except Irreversible as error:
            return str(error), None
        reason = "its backward pass changes Python state" if between[0].changes() else None
    data = recording.derived(ref.root for ref in recording.inputs)
    if any(read.backward and any(ref.root in data for ref in read.refs) for read in recording.reads):
        reason = reason or "its backward pass branches on its data"
    return reason or why_opaque(recording) or why_not_linear(recording) or why_not_repeatable(recording), recording
