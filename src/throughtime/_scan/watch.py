"""Watches one step of a call: it runs as written, and each call of a user's function in it is listed."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from .._autograd.capture_mode import under_foreign_hooks
from .._autograd.graph import autocast_uncached
from .._autograd.state_copies import count_hooks, move_hooks, note_origins
from .._nest import Nest, leaves, tree_map
from .._record.draws import Draws
from .._record.listing import Call, Calls, Listing, dense_copy
from .._record.observer import current
from .._record.python_state import Move, PythonState
from .._record.trial import identity_hooks, uncompiled
from .._torch_private import DisableTorchFunction, any_autocast, mode_count, without_function_modes

Listings = dict[Call, Listing]
_NOTHING = nullcontext()


@contextmanager
def watching_with(watch: Callable[..., Nest] | None) -> Iterator[None]:
    """A block in which ``watch(layer, fn, *args)`` makes each call of a user's function."""
    outer, current.watch = current.watch, watch
    try:
        yield
    finally:
        current.watch = outer


class _Alone(threading.local):
    active = False


_alone = _Alone()


def is_alone() -> bool:
    """Whether the steps in progress must run as written, so that no layer inside them may use a program."""
    return _alone.active


class alone:
    """A block in which every layer and loop runs as written. `watch` is as for `watching_with`."""

    def __init__(self, watch: Callable[..., Nest] | None = None) -> None:
        self._watch = watch

    def __enter__(self) -> None:
        self._outer = _alone.active, current.watch
        _alone.active, current.watch = True, self._watch

    def __exit__(self, *_: Any) -> None:
        _alone.active, current.watch = self._outer


def unseen() -> AbstractContextManager[None]:
    """A block for our own bookkeeping, which the mode of a capture must not take for the work of a step."""
    return without_function_modes() if mode_count() else _NOTHING


class Watch:
    """One watched step. Until `keep` is called, its only traces are those that it has left in the user's objects.

    With `draws_aside`, its random numbers are not taken from torch's generator before then either. Given `roots`, it
    compares what they reach before and after the step. A caller that has just looked at that passes its `PythonState`.
    """

    def __init__(self, draws_aside: bool, roots: Sequence[Any] | PythonState = ()) -> None:
        self.listings: Listings = {}
        self._python = roots if isinstance(roots, PythonState) else PythonState(*roots) if roots else None
        self._calls, self._draws = Calls(), Draws() if draws_aside else None

    def call(self, layer: Any, fn: Callable[..., Nest], *args: Nest) -> Nest:
        copies = tree_map(dense_copy, args)  # the function may write to them, and a program may run the step again
        with DisableTorchFunction():
            given = [note_origins(copy, None) for copy in leaves(copies)]
        hooks = count_hooks(given)
        # Foreign hooks are no part of the step, and a checkpoint's would run its function again.
        hooked, casts = under_foreign_hooks() and identity_hooks(), any_autocast() and autocast_uncached()
        with watching_with(None), uncompiled(), casts or _NOTHING, hooked or _NOTHING:
            listing = self.listings[self._calls.of(layer, args)] = Listing(fn, copies, self._draws)
        listing.args = args
        move_hooks(given, hooks)
        return listing.result

    def moves(self, in_place: bool = False) -> dict[Any, Move] | None:
        """The places that the step has changed. None if they were not compared.

        With `in_place`, those count too whose tensor it has written to, unless that is a weight.
        """
        written = [each for listing in self.listings.values() for each in listing.written] if in_place else []
        with DisableTorchFunction():
            written = [each for each in written if not (each.is_leaf and each.requires_grad)]
        return None if self._python is None else self._python.moves(written)

    def keep(self) -> None:
        if self._draws is not None:
            self._draws.commit()
