"""What is remembered about a user's cell between calls. None of it says what the cell will do in the next call."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from torch import nn

from .._record.effects import quoted
from .._record.user_frames import warn_user

_MOST_IN_A_ROW = 8  # calls that each make a new program, after which one is made only when it is needed twice
_MOST_KEYS = 1024


class Notes:
    def __init__(self) -> None:
        self.compiled = False  # whether a program has run the cell
        self.assigns: bool | None = None  # whether a step of it has been seen to assign outside its functions
        self._warned: set[str] = set()
        self._in_a_row = 0
        self._asked: set[int] = set()

    def may_compile(self, key: Hashable) -> bool:
        """Whether a new program is worth making. It is not for a step that is another one at every call."""
        if self._in_a_row < _MOST_IN_A_ROW or hash(key) in self._asked:
            return True
        if len(self._asked) == _MOST_KEYS:
            self._asked.clear()
        self._asked.add(hash(key))
        return False

    def ran(self, with_new_program: bool) -> None:
        """Note a call that a program has run."""
        self.compiled, self._in_a_row = True, self._in_a_row + 1 if with_new_program else 0

    def is_new(self, reason: str) -> bool:
        new = reason not in self._warned
        self._warned.add(reason)
        return new


_notes: "weakref.WeakKeyDictionary[Any, Notes]" = weakref.WeakKeyDictionary()


def notes_of(cell: Any) -> Notes:
    """The notes go with the user's module if there is one, because its `Cell` may be made anew for each call."""
    module = getattr(cell.module, "__self__", cell.module)
    owner = module if isinstance(module, nn.Module) and type(module).__hash__ is not None else cell
    return _notes.get(owner) or _notes.setdefault(owner, Notes())


def warn_once(cells: Sequence[Any], reason: str) -> None:
    if all([notes_of(cell).is_new(reason) for cell in cells]):  # noqa: C419
        warn_user(f"A Cell with compile=True runs as written, at the speed of a plain loop, because {quoted(reason)}")
