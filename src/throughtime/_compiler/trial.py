"""Records an extra evaluation of the user's code, and undoes whatever that evaluation changed."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from .._autograd.replay import random_state, set_random_state
from .._nest import Nest, leaves
from .._torch_private import compiler_loaded
from .linearity import why_not_linear, why_not_repeatable
from .purity import why_opaque
from .python_state import PythonState
from .recording import Recorder, Recording, record_step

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


@contextmanager
def python_restored(*roots: Any, tallies: bool = True) -> Iterator[PythonState]:
    """A block after which the Python state that `roots` reach is as before. Lazy modules stay initialised."""
    state = PythonState(*roots)
    lazy = any(nn.parameter.is_lazy(tensor) for tensor in state.tensors)
    undo = [_undoing(each) for each in state.opaque]
    try:
        yield state
    finally:
        if not lazy:
            state.restore(tallies)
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


class _Undoing(Recorder):
    """Can take back the random draws that it has seen."""

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            device = kwargs.get("device") or next((leaf.device for leaf in leaves(list(args))), torch.device("cpu"))
            self.undo.append(partial(set_random_state, random_state(device), device))
        return super().run(func, args, kwargs)


@contextmanager
def unnoticed(*roots: Any) -> Iterator[Recorder]:
    """Gives a recorder. On leaving, what it saw change and all that `roots` reach are restored."""
    recorder = _Undoing()
    with python_restored(*roots), uncompiled():
        try:
            yield recorder
        finally:
            recorder.undo_writes()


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

    with unnoticed(fn) as recorder:
        recording = record_step(forward, args, recorder)[1]
        reason = "its backward pass changes Python state" if between[0].changes() else None
    data = recording.derived(ref.root for ref in recording.inputs)
    if any(read.backward and any(ref.root in data for ref in read.refs) for read in recording.reads):
        reason = reason or "its backward pass branches on its data"
    return reason or why_opaque(recording) or why_not_linear(recording) or why_not_repeatable(recording), recording
