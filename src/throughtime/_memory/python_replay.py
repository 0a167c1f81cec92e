"""Lets recomputed steps see the attributes, closures and globals that they saw in the forward pass.

Two things can have changed these. The steps themselves may keep Python state, such as a counter or a
``torch.Generator``: that is rewound to where each piece found it. And the user may rebind a variable before calling
``backward()``: the old value is put back while steps are recomputed, but not while gradients flow, so that hooks see
the new one as they do in plain autograd.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._record.python_state import ABSENT, Move, PythonState
from .._record.restoring import with_state
from .._torch_private import version_of

Values = dict[Any, Any]  # the value of each place that has changed since the first step


class PythonReplay:
    """The Python state of one call. Create it before the first step, and call `seal` after the last."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        stateful = with_state(modules)
        self._start = PythonState(*stateful)
        self._all = self._start if len(stateful) == len(modules) else PythonState(*modules)
        self._lazy = self._start.is_lazy()
        self._moves: dict[Any, Move] = {}  # the places that the steps change
        self._generators = self._drawn(self._all.torch_generators)
        self._versions = [_version(tensor) for tensor in self._all.tensors]
        self._arrays = [(each, each.copy()) for each in self._all.opaque if isinstance(each, np.ndarray)]

    def values(self) -> Values:
        """The present state, without the graphs of the tensors in it."""
        moves = self._start.moves().items()
        found = {key: move.new.detach() if isinstance(move.new, Tensor) else move.new for key, move in moves}
        return found | self._drawn(self._generators)

    @staticmethod
    def _drawn(generators: Iterable[torch.Generator]) -> Values:
        return {each: each.get_state() for each in generators}

    def note(self) -> None:
        """Note the places that have changed by the end of a piece. A later piece may put the first value back.

        A tensor that the steps have derived from weights and cached is not rewound.
        """
        for key, move in ({} if self._lazy else self._start.moves()).items():
            self._moves[key] = move._replace(new=None)
            if _has_graph(move.new):
                del self._moves[key]

    def seal(self) -> None:
        """End the forward pass."""
        self.note()
        self._generators = {each: old for each, old in self._generators.items() if not each.get_state().equal(old)}
        self._written = {*self._all.moves(), *self._moves}
        self._arrays = [(each, old) for each, old in self._arrays if each.tobytes() == old.tobytes()]

    def constants(self, used: Collection[int]) -> list[Tensor]:
        """The tensors with an id in `used` that the steps can reach and have not written to."""
        pairs = zip(self._all.tensors, self._versions, strict=True)
        return [tensor for tensor, version in pairs if id(tensor) in used and _version(tensor) == version]

    def rewind(self, values: Values) -> None:
        """Set the steps' own state to what `values` gave. An empty dict stands for the start of the call."""
        for key, move in self._moves.items():
            move.put(values.get(key, move.old))
        for generator, first in self._generators.items():
            generator.set_state(values.get(generator, first))

    @contextmanager
    def again(self) -> Iterator[None]:
        """A block for the whole backward pass, after which the steps' own state is as it is now."""
        present = {key: move.new for key, move in self._start.moves().items()} if self._moves else {}
        present |= self._drawn(self._generators)
        self._rebound = {key for key, move in self._all.moves().items() if move.old is not ABSENT} - self._written
        try:
            yield
        finally:
            self.rewind(present)

    @contextmanager
    def as_in_forward(self) -> Iterator[None]:
        """A block inside `again`, in which what the user has changed since the forward pass has its old value."""
        with ExitStack() as stack:
            for key, move in self._all.moves().items() if self._rebound else ():
                if key in self._rebound:
                    stack.callback(move.put, move.new)
                    move.put(move.old)
            for array, old in self._arrays:
                if array.flags.writeable and array.shape == old.shape and array.tobytes() != old.tobytes():
                    stack.callback(np.copyto, array, array.copy())
                    np.copyto(array, old)
            yield


def _version(tensor: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) or tensor.is_inference() else version_of(tensor)


def _has_graph(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None
