"""A number that depends on the turn. It knows its value in this turn, and the formula for all the others."""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import repeat
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor

# ``(function, *formulas)``, or ``(None, type, value)`` for a constant, or `TURN_NUMBER`. Equal ones give equal values.
Formula = tuple[Any, ...]
TURN_NUMBER: Formula = ()

_BINARY = {"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv", "Mod": "mod"}
_BINARY |= {"Pow": "pow", "MatMult": "matmul", "LShift": "lshift", "RShift": "rshift"}
_BINARY |= {"BitAnd": "and", "BitOr": "or", "BitXor": "xor"}
_OTHERS = {"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge", "USub": "neg", "UAdd": "pos"}
_OTHERS |= {"Invert": "invert", "Not": "not"}

# By the names of their nodes in `ast`, with "=" after that for an augmented assignment.
OPERATORS: dict[str, Callable[..., Any]] = {
    **{node: getattr(operator, f"__{name}__", operator.not_) for node, name in (_BINARY | _OTHERS).items()},
    **{f"{node}=": getattr(operator, f"__i{name}__") for node, name in _BINARY.items()},
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "In": lambda item, held: item in held,
    "NotIn": lambda item, held: item not in held,
}
_SCALARS = {int, float, bool, str, type(None)}
_PURE = {id(each) for each in (*vars(math).values(), abs, bool, float, int, max, min, pow, round)}


class Index:
    __slots__ = "formula", "value"

    def __init__(self, value: Any, formula: Formula) -> None:
        self.value, self.formula = value, formula


def value_of(value: Any) -> Any:
    """The value in this turn, also within a subscript's tuples and slices."""
    if type(value) is Index:
        return value.value
    if type(value) is tuple:
        return tuple(map(value_of, value))
    if type(value) is slice:
        return slice(*map(value_of, (value.start, value.stop, value.step)))
    return value


def is_pure(function: Any) -> bool:
    return id(function) in _PURE


def is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS or isinstance(value, Number)


def formula_of(value: Any) -> Formula | None:
    """None for a value that could change unseen, or that is not made of numbers."""
    if type(value) is Index:
        return value.formula
    if type(value) in (tuple, list, set, frozenset):
        return (None, tuple, tuple(value)) if all(map(is_scalar, value)) else None
    return (None, type(value), value) if is_scalar(value) or type(value) is range else None


def applied(function: Callable[..., Any], operands: Sequence[Any]) -> Index | None:
    """The result of a pure function, if it is a number that follows from the turn alone."""
    formulas = [*map(formula_of, operands)]
    if None in formulas:
        return None
    value = function(*[each.value if type(each) is Index else each for each in operands])
    return Index(value, (function, *formulas)) if is_scalar(value) else None


def values_over(formula: Formula, turns: range) -> Sequence[Any]:
    """The values in these turns, up to the first in which there is an error. Evenly spaced ones may be a range."""
    if formula == TURN_NUMBER:
        return turns
    if formula[0] is None:
        return [formula[2]] * len(turns)
    function, *parts = formula
    operands = [repeat(each[2]) if each and each[0] is None else values_over(each, turns) for each in parts]
    if _keeps_spacing(function, parts, operands):
        moving = next(each for each in operands if type(each) is range)
        first, second = map(function, *(each[:2] if each is moving else each for each in operands))
        if first != second:
            return range(first, first + (second - first) * len(moving), second - first)
    found: list[Any] = []
    with suppress(ArithmeticError, LookupError, TypeError, ValueError):
        found.extend(map(function, *operands))
    return found


def _keeps_spacing(function: Any, parts: Sequence[Formula], operands: Sequence[Any]) -> bool:
    """Whether it is a linear function of one range of at least two values."""
    ranges = [each for each in operands if type(each) is range and len(each) > 1]
    fixed = [each for each in parts if each and each[0] is None]
    if len(operands) != 2 or len(ranges) != 1 or len(fixed) != 1:
        return False
    if function is operator.getitem and fixed[0][1] is range:
        return all(0 <= end < len(fixed[0][2]) for end in (ranges[0][0], ranges[0][-1]))
    return fixed[0][1] is int and function in (operator.add, operator.sub, operator.mul)


def leading(flags: Sequence[bool]) -> int:
    """How many are true before the first that is not."""
    return flags.index(False) if False in flags else len(flags)


class Key(NamedTuple):
    """A subscript of which one part moves with the turns: an index, or a slice of a fixed width."""

    before: tuple[Any, ...]
    start: Formula
    stop: Formula | None  # of a slice
    after: tuple[Any, ...]

    def covered(self, positions: Sequence[Any]) -> Sequence[int]:
        """The indices at some positions, each of which is a range if the key has a slice."""
        return positions if self.stop is None else [each for span in positions for each in span]

    @staticmethod
    def of(key: Any) -> "Key | None":
        if type(key) is Index and type(key.value) is int:
            return Key((), key.formula, None, ())
        parts = key if type(key) is tuple else (key,)
        moving = [at for at, part in enumerate(parts) if not _is_basic(part)]
        if len(moving) != 1:
            return None
        before, part, after = parts[: moving[0]], parts[moving[0]], parts[moving[0] + 1 :]
        if type(part) is Index and type(part.value) is int:
            return Key(before, part.formula, None, after)
        if type(part) is slice and type(part.start) is type(part.stop) is Index and part.step is None:
            return Key(before, part.start.formula, part.stop.formula, after)
        return None


def turn_first(key: Any) -> tuple[Any, Any] | None:
    """Splits ``x[rows, t, tags]`` into ``x[:, t][rows, tags]``, which is how torch reads it. None for other keys."""
    parts = key if type(key) is tuple else ()
    at = next((at for at, part in enumerate(parts) if type(part) is Index and type(part.value) is int), None)
    if at is None or not all(map(_takes_one_axis, parts[:at])):
        return None
    return (*[slice(None)] * at, parts[at]), (*parts[:at], *parts[at + 1 :])


def _takes_one_axis(part: Any) -> bool:
    return type(part) in (int, slice, range) or (type(part) is Tensor and part.dtype is torch.int64)


def _is_basic(part: Any) -> bool:
    if type(part) is slice:
        return all(each is None or type(each) is int for each in (part.start, part.stop, part.step))
    return part is None or part is Ellipsis or type(part) is int
