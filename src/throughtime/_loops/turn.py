"""One run of the rewritten copy of a loop's body, with a note of all that it does with the index and its outputs.

Without a `Script`, a turn does everything for real. With one, it is the step of a cell: it takes ready inputs in place
of ``x[t]``, and holds its outputs back. If it then strays from the script, it goes on for real, so that its result is
right in any case. A turn that is only a trial raises `Strayed` instead.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from .._autograd.capture_mode import address
from .._autograd.parts import is_hooked
from .._interface.layer import take
from .._nest import Nest, leaves
from .._record.effects import at_line
from .._record.python_walk import ABSENT
from .._record.user_frames import users_line
from .._torch_private import DisableTorchFunction, global_module_hooks, has_address, own_call_of, version_of
from .functions import original_code
from .index import OPERATORS, TURN_NUMBER, Index, Key, applied, is_pure, turn_first, value_of, values_over
from .iterables import Column, Elements
from .rewriting import Pattern, Site, with_index
from .series import Entries, Numbers, Slices
from .turn_code import TURN

_EXACT = {"Add", "Sub", "Mult", "Div", "Eq", "NotEq", "Lt", "LtE", "Gt", "GtE"}  # also for a tensor of integers
_WITH_FLOATS = _EXACT | {"Pow", "Mod", "FloorDiv"}
_DTYPES = (torch.float32, torch.float64, torch.int64, torch.bool)
_AS_NUMBER = "it needs its index as a Python number"


class Strayed(RuntimeError):
    """A step did something that the script does not have."""


class Event(NamedTuple):
    kind: Literal["branch", "input", "append", "store", "recall"]
    signature: tuple[Any, ...]  # equal for turns that do the same, each at its own position
    held: Any = None  # the list or tensor of outputs
    detail: Any = None  # the index of a branch, the series of an input, or the key
    value: Any = None  # what is written; a branch's line; the version of an input; the length of a list that is read


class Cue(NamedTuple):
    """What a step does at one event."""

    kind: str
    signature: tuple[Any, ...]
    held: int  # the id of the list or tensor of outputs
    answer: Any  # the number of an input, the form of a slot, or for a recall the number of an output and the lag


class Script(NamedTuple):
    cues: Sequence[Cue]
    inputs: Sequence[Nest]
    recent: Sequence[Sequence[Nest]]  # for each output, its values in the last few turns
    number: Tensor | None  # of the turn, in each row, if a trial may read other inputs. Reading it rules out a program


def version(tensor: Tensor) -> int:
    with DisableTorchFunction():
        return 0 if tensor.is_inference() else version_of(tensor)


@dataclass(slots=True)
class _Source:
    """Stands for `held` in ``held[key]``."""

    turn: "Turn"
    held: Any

    def __getitem__(self, key: Any) -> Any:
        return self.turn.read(self.held, key)


@dataclass(slots=True)
class _Collector:
    """Stands for a list or a tensor of outputs. A trial does not have the real one."""

    turn: "Turn"
    name: tuple[Any, ...]
    held: Any

    def __getitem__(self, key: Any) -> Any:
        return self.turn.recall(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.turn.store(self, key, value)


class Turn:
    """The methods that begin with ``as_`` and ``do_`` are those that the rewritten code calls.

    Attributes:
        events: Without a script, what the turn has done.
        obstacle: Why no step can do that, or where the turn has strayed.
        variables: Those of the body when it ended, even by an error.
        arguments, containers: For a step, the tensors that it was given, and the lists and dicts that held them.
        taken: The inputs that it has really read.
        outputs: With a script, what the turn would have appended and stored.
        appended: What it has really appended, each with its list.
        reversible: Whether taking that back is enough to run the turn again. It writes the same slots then.
    """

    is_unbound = staticmethod(partial(operator.is_, ABSENT))

    def __init__(self, site: Site, trial: bool = False) -> None:
        self.site, self.trial = site, trial
        self.script: Script | None = None
        self.arguments: list[Tensor] = []
        self.containers: list[tuple[Any, list[Any]]] = []
        self.events: list[Event] = []
        self.obstacle, self.over_layers = "", False
        self.variables: dict[str, Any] | None = None
        self.taken: list[Nest] = []
        self.outputs: list[Nest] = []
        self.appended: list[tuple[list[Any], Nest]] = []
        self.reversible = True
        self.forms: dict[int, tuple[Tensor, tuple[Any, ...]]] = {}  # by id. A watched turn gets the last turn's
        self.element: Any = None
        self._held_back: list[tuple[Any, Any]] = []  # for each output: where it goes, and its key
        self._position, self._learns = 0, torch.is_grad_enabled()

    @property
    def branches(self) -> bool:
        return any(event.kind == "branch" for event in self.events)

    def run(self, body: Callable[..., None], values: dict[str, Any], elements: Elements, number: int) -> None:
        self.element = self._element(elements, self.site.pattern, Index(number, TURN_NUMBER))
        body(*[values[name] for name in self.site.given], self)
        if self.script is not None and self._due(self.script, "end") < len(self.script.cues):
            self.stray("its turns differ, in the loop", self.site.line)

    def _element(self, elements: Elements, pattern: Pattern | None, number: Index) -> Any:
        if isinstance(elements, Column):
            first = elements.backwards_from
            found = self.read(elements.held, number if first is None else applied(operator.sub, (first, number)))
            return found if isinstance(pattern, str) else self.as_plain(found)
        patterns = pattern if isinstance(pattern, tuple) and len(pattern) == len(elements.each) else None
        each = zip(elements.each, patterns or [None] * len(elements.each), strict=True)
        return tuple([self._element(part, own, number) for part, own in each])

    def stray(self, reason: str = "its turns differ", line: str = "") -> None:
        """Note that no step can stand for this turn. From here on it runs for real."""
        self.obstacle = self.obstacle or at_line(reason, line or users_line())
        if self.trial:
            raise Strayed(self.obstacle)
        self.script = None
        self.release(self.outputs)

    def release(self, outputs: Sequence[Nest]) -> None:
        """Append and store these values in place of the outputs that were held back."""
        for (held, key), value in zip(self._held_back, outputs, strict=True):
            self._append(held, value) if key is ABSENT else operator.setitem(held, key, value)
        self._held_back, self.outputs = [], []

    def _cue(self, event: Event) -> Cue | None:
        """What the script has for the event. None if it must be done for real."""
        if self.script is None:
            self.events.append(event)
            return None
        cues, at = self.script.cues, self._due(self.script, event.kind)
        if at < len(cues) and cues[at].signature == event.signature and (self.trial or cues[at].held == id(event.held)):
            self._position = at + 1
            return cues[at]
        if event.kind != "input" or self.script.number is None:
            self.stray()
        return None

    def _due(self, script: Script, kind: str) -> int:
        """The position of the cue for the next event. A trial that has its number may have left out inputs."""
        if kind == "input" or script.number is None:
            return self._position
        later = enumerate(script.cues[self._position :], self._position)
        return next((at for at, cue in later if cue.kind != "input"), len(script.cues))

    def _in_this_turn(self, values_of: Callable[[range], Sequence[Any]]) -> Sequence[Any]:
        """For a trial that has its number. Its indices hold the values of the watched turn."""
        assert self.script is not None and self.script.number is not None
        number = int(self.script.number[0])
        if not (values := values_of(range(number, number + 1))):
            self.stray("a turn has an index that is out of range")
        return values

    def _input(self, series: Any, signature: tuple[Any, ...], written: int = 0) -> Nest:
        """The step's input for this series, or None."""
        cue = self._cue(Event("input", signature, None, series, written))
        if self.script is None:
            return None
        if cue is None:
            return take(series.at(self._in_this_turn(series.positions)), 0)
        return self.script.inputs[cue.answer]

    def do_leave(self) -> None:
        found = sys._getframe(1).f_locals
        self.variables = {name: each.value if type(each) is Index else each for name, each in found.items()}
        del self.variables[TURN]
        self.element = None

    def as_plain(self, value: Any) -> Any:
        if type(value) is not Index:
            return value
        if self.script is not None and self.script.number is not None:
            return self._in_this_turn(partial(values_over, value.formula))[0]
        self.stray(_AS_NUMBER)
        return value.value

    def as_condition(self, value: Any) -> Any:
        if type(value) is not Index:
            return value
        self._cue(Event("branch", (value.formula, bool(value.value)), None, value, users_line()))
        return value.value

    def as_source(self, held: Any) -> _Source:
        return _Source(self, held)

    def read(self, held: Any, key: Any) -> Any:
        if type(key) is not Index and not _has_index(key):
            return held[key]
        found, plain = Key.of(key), value_of(key)
        if found is None and isinstance(held, Tensor) and (parts := turn_first(key)) is not None:
            return self.read(self.read(held, parts[0]), parts[1])
        if found is not None and isinstance(held, Tensor) and (form := self._form(held)) is not None:
            series, written = Slices(held, found, self._learns and not torch.is_grad_enabled()), version(held)
            given = self._input(series, (form, written, found, series.detached), written)
            return self._taken(held[plain]) if given is None else given
        entry = held[plain] if type(held) in (list, tuple, range) and type(key) is Index else ABSENT
        if found is not None and entry is not ABSENT:
            if isinstance(entry, Tensor) or (type(entry) in (tuple, list, dict) and leaves(entry)):
                given = self._input(Entries(held, found), (id(held), found), sum(map(version, leaves(entry))))
                return self._taken(entry) if given is None else given
            if (number := applied(operator.getitem, (held, key))) is not None:
                return number
        self.over_layers |= isinstance(held, nn.Module) or isinstance(entry, nn.Module)
        self.stray(f"it takes a part of a {type(held).__name__} that no step can get as an input")
        return held[plain]

    def _taken(self, value: Nest) -> Nest:
        self.taken.append(value)
        return value

    def _form(self, tensor: Tensor) -> tuple[Any, ...] | None:
        """Equal for views of the same elements, as ``x.transpose(0, 1)`` makes them anew in each turn."""
        if (known := self.forms.get(id(tensor))) is not None:
            return known[1]
        with DisableTorchFunction():
            if not has_address(tensor) or tensor.is_nested:
                return None
            place = address(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
            form = *place, tensor.is_conj(), tensor.is_neg(), tensor.requires_grad
        if self.script is None:
            self.forms[id(tensor)] = tensor, form
        return form

    def do_operator(self, name: str, *operands: Any) -> Any:
        first, last = operands[0], operands[-1]
        if type(first) is not Index and type(last) is not Index:
            if name in ("Is", "IsNot") and isinstance(first, Tensor) and isinstance(last, Tensor):
                self.stray("it compares the identities of tensors")
            return OPERATORS[name](*operands)
        function = OPERATORS[name.rstrip("=") if type(first) is Index else name]
        index, other = (first, last) if type(first) is Index else (last, first)
        if name in ("Is", "IsNot"):
            if other is None and (test := applied(function, operands)) is not None:
                return self.as_condition(test)
        elif isinstance(other, Tensor):
            if (dtype := _common_dtype(name.rstrip("="), other, index.value)) is not None:
                shape = (*other.shape[:1], *[1] * (other.ndim - 1))  # a number for each row keeps the rows apart
                number = self._number(index, shape, dtype, other.device)
                number = index.value if number is None else number
                return function(number, other) if index is first else function(other, number)
        elif isinstance(first, Index | int | float) or "=" not in name:  # a list on the left would be changed in place
            result = applied(function, operands)
            if result is not None:
                return result
        return function(*map(self.as_plain, operands))

    def _number(self, index: Index, shape: Sequence[Any], dtype: torch.dtype, device: Any) -> Tensor | None:
        series = Numbers(index.formula, type(index.value), tuple(shape), dtype, torch.device(device))
        return self._input(series, series)

    def do_call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if Index not in map(type, args) and not (kwargs and Index in map(type, kwargs.values())):
            return function(*args, **kwargs)
        if is_pure(function) and not kwargs and (result := applied(function, args)) is not None:
            return result
        if isinstance(function, BuiltinFunctionType) and Index not in map(type, kwargs.values()):
            if (result := self._torch_call(function, args, kwargs)) is not None:
                return result
        elif (callee := _taking_index(function, args, kwargs)) is not None:
            return callee(*args, **kwargs, **{TURN: self})
        return function(*map(self.as_plain, args), **{name: self.as_plain(each) for name, each in kwargs.items()})

    def _torch_call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of those functions of torch that may get an index. None for the others."""
        given = (function.__self__, *args) if isinstance(function.__self__, Tensor) else args
        if not kwargs and (key := _key_for(function.__name__, *given)) is not None:
            return self.read(given[0], key)
        *first, index = given
        if type(index) is not Index or Index in map(type, first):
            return None
        fills = function is torch.full and len(first) == 1 and isinstance(first[0], tuple | list)
        if (fills or (function in (torch.tensor, torch.as_tensor) and not first)) and kwargs.keys() <= {
            "dtype",
            "device",
        }:
            own = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}.get(type(index.value))
            dtype = kwargs.get("dtype") or own
            if own is not None and (dtype is own or dtype in _DTYPES[:2]):
                device = kwargs.get("device") or torch.get_default_device()
                number = self._number(index, tuple(first[0]) if fills else (), dtype, device)
                return function(*first, index.value, **kwargs) if number is None else number.clone()
        return None

    def as_collector(self, number: int, held: Any, *keys: Any) -> _Collector:
        supply = iter(keys)
        for name in () if self.trial else self.site.paths[number]:
            held = held[next(supply)] if name is None else getattr(held, name)
        plain = all(type(key) in (int, str) for key in keys)
        if not (plain and (self.trial or type(held) is list or (isinstance(held, Tensor) and self._form(held)))):
            self.stray(f"it collects its outputs in a {type(held).__name__}")
        return _Collector(self, (number, *keys), None if self.trial else held)

    def do_append(self, into: _Collector, single: bool, *entries: Any) -> None:
        if not self.trial and type(into.held) is not list:
            self.stray()
            self.reversible = False
            into.held.append(*entries) if single else into.held.extend(list(entries))
            return
        for entry in entries:
            if self._cue(Event("append", ("append", into.name), into.held, None, entry)) is None:
                self._append(into.held, entry)
            else:
                self._hold_back(into, ABSENT, entry)

    def _append(self, held: list[Any], entry: Nest) -> None:
        held.append(entry)
        self.appended.append((held, entry))

    def _hold_back(self, into: _Collector, key: Any, value: Nest) -> None:
        self.outputs.append(value)
        self._held_back.append((into.held, key))

    def store(self, into: _Collector, key: Any, value: Any) -> None:
        found, cue = Key.of(key), None
        if found is None or torch.is_grad_enabled() != self._learns:
            self.stray("it writes to its outputs in a way that no step can")
        else:
            cue = self._cue(Event("store", ("store", into.name, found), into.held, (found, value_of(key)), value))
        if cue is None:
            into.held[value_of(key)], self.reversible = value, False
        else:
            self._hold_back(into, value_of(key), value if cue.answer is None else _as_slot(value, *cue.answer))

    def recall(self, into: _Collector, key: Any) -> Any:
        found, cue = key if type(key) is int and key < 0 else Key.of(key), None
        if found is None or torch.is_grad_enabled() != self._learns:
            self.stray("it reads its earlier outputs")
        else:
            length = len(into.held) if type(into.held) is list else 0
            cue = self._cue(Event("recall", ("recall", into.name, found), into.held, (found, value_of(key)), length))
        if cue is None or self.script is None:
            self.reversible = False  # what it gets may be written to
            return into.held[value_of(key)]
        output, lag = cue.answer
        return self.script.recent[output][-lag] if lag else self.outputs[output]


def _has_index(key: Any) -> bool:
    if type(key) is slice:
        return Index in (type(key.start), type(key.stop), type(key.step))
    return any(map(_has_index, key)) if type(key) is tuple else type(key) is Index


def _key_for(name: str, tensor: Any, axis: Any = None, start: Any = None, *length: Any) -> tuple[Any, ...] | None:
    """The subscript that does what a call of ``select`` or ``narrow`` with these arguments does."""
    if not (isinstance(tensor, Tensor) and type(axis) is int and -tensor.ndim <= axis < tensor.ndim):
        return None
    if type(start) is not Index or type(start.value) is not int:
        return None
    before = [slice(None)] * (axis % tensor.ndim)
    if name == "narrow" and [*map(type, length)] == [int] and 0 <= start.value <= tensor.shape[axis] - length[0]:
        return (*before, slice(start, applied(operator.add, (start, *length)))) if length[0] > 0 else None
    return (*before, start) if name == "select" and not length else None


def _common_dtype(name: str, tensor: Tensor, number: Any) -> torch.dtype | None:
    """The dtype in which a tensor gives the same result as this number. None if there is none."""
    if type(number) not in (bool, int, float) or tensor.dtype not in _DTYPES or not has_address(tensor):
        return None
    if tensor.is_floating_point():
        return tensor.dtype if name in _WITH_FLOATS else None
    if name not in _EXACT or type(number) is bool or (name == "Sub" and tensor.dtype is torch.bool):
        return None
    return torch.int64 if type(number) is int else torch.get_default_dtype()


def _as_slot(value: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """What a slot of this form holds after `value` is assigned to it."""
    if isinstance(value, Tensor) and (value.shape, value.dtype, value.device) == (shape, dtype, device):
        return value.clone()
    slot = torch.zeros(shape, dtype=dtype, device=device)
    slot[...] = value
    return slot


def _taking_index(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """A function, a method or a module of the user's, rewritten for the arguments that are an index."""
    if isinstance(function, nn.Module):
        called = own_call_of(function) or type(function).__call__
        if called is not nn.Module.__call__ or is_hooked(function) or any(global_module_hooks()):
            return None
        function = MethodType(type(function).forward, function)
    bound = (function.__self__,) if type(function) is MethodType else ()
    function = function.__func__ if bound else function
    if type(function) is not FunctionType:
        return None
    code = original_code(function)
    names = [*code.co_varnames[len(bound) : code.co_argcount], *[""] * len(args)]
    moving = {name for name, each in (*zip(names, args, strict=False), *kwargs.items()) if type(each) is Index}
    named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if not moving.issubset(named) or (made := with_index(code, frozenset(moving))) is None:
        return None
    copy = FunctionType(made, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return MethodType(copy, *bound) if bound else copy
