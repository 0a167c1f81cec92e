"""Follows a NaN or an infinity back from the call that produced it, to bad data or to a value that grew too large."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from ..observe import names, source
from ..observe.check import Cause
from ..observe.run import Run
from ..observe.sites import Line
from ..observe.tape import Call, Value
from .calls import JOINS, MOVES, before_distribution, layer_of, source_of
from .dtypes import creation_line

_CODE = "not-finite"
_LARGE = 1e4
_ARITHMETIC = frozenset({"add", "sub", "mul", "pow", "square", "neg", "sum", "mean", "__pow__", "__rsub__", "abs"})
_DIVIDING = frozenset({"div", "div_", "__rdiv__", "reciprocal", "true_divide"})
RANGE_FIX = (
    "Keep the argument in range: clamp it, add a small epsilon, or use a stable form such as log_softmax. Masking the "
    "result afterwards does not help: 0 times NaN is NaN."
)


def _span(value: Value) -> tuple[float, float]:
    """The smallest and largest element of a value, or of the value that it was taken from."""
    known = value.span or source_of(value).span
    return known or (0.0, 0.0)


def _size(value: Value) -> float:
    return max(map(abs, _span(value)))


def in_data(run: Run, value: Value, user: Line) -> Cause:
    """Explain a NaN or an infinity that came in with the data, and that the line `user` reads."""
    while value.call and value.call.name in MOVES | JOINS | _ARITHMETIC | _DIVIDING and value.call.operands:
        given = value.call.operands
        value = next((each for each in given if each.span and not math.isfinite(sum(each.span))), given[0])
    frames = run.frames()
    line = creation_line(run, value, frames) or user
    message = "The data in this line contains NaN or infinity."
    fix = "Fill or drop the missing values before they are scaled or used, and check for a division by zero."
    return Cause(_CODE, line, message, fix, _before_torch(run, line) or (user, "The data is used here."))


def masked_late(line: Line, data: Cause) -> Cause:
    """Explain missing values that are masked out of the loss, but only after `line` has computed with them."""
    message = (
        "This line combines the model's output with missing values (NaN), which are masked only afterwards. That keeps "
        "them out of the loss but not out of the gradient, because 0 times NaN is NaN."
    )
    fix = "Mask or fill the missing values before this line."
    return Cause(_CODE, line, message, fix, (data.line, "The missing values come from here."))


def _before_torch(run: Run, line: Line) -> tuple[Line, str] | None:
    """The earliest line of the script that sets a list, array or table which holds NaN or infinity."""
    found = []
    for frame in run.frames():
        for name, held in names.variables(frame).items():
            if _has_gaps(held) and (lines := source.assignments(frame.f_code.co_filename, name)):
                clean = [each for each in lines if each.number <= frame.f_lineno]
                found += [(clean[-1], name)] if clean and clean[-1] != line else []
    if not found:
        return None
    first, name = min(found, key=lambda item: item[0].number)
    return first, f"`{name}`, which is set here, already contains NaN or infinity."


def _has_gaps(held: object) -> bool:
    kind = type(held)
    if kind is list:
        return any(type(item) is float and not math.isfinite(item) for item in held[:100_000])  # type: ignore[index]
    if kind.__module__.partition(".")[0] == "pandas" and kind.__name__ in ("DataFrame", "Series"):
        return bool(held.isna().to_numpy().any())  # type: ignore[attr-defined]
    if kind is np.ndarray and isinstance(held, np.ndarray):
        return held.dtype.kind == "f" and not np.isfinite(held).all()
    return False


def out_of_range(call: Call, kind: str) -> Cause:
    """Explain a call that gave `kind`, such as "NaN", although its inputs were finite."""
    given = [value for value in call.operands if value.dtype.is_floating_point and not value.parameter]
    spans = " and ".join("{:.3g} to {:.3g}".format(*_span(value)) for value in given[:2])
    failure = f"`{call.name}` at {call.site.line} gives {kind} for finite inputs" + (f" ({spans})." if spans else ".")
    here = call.line, f"`{call.name}` gives {kind} here."
    if not given:
        return Cause(_CODE, call.line, failure, RANGE_FIX)
    largest = max(given, key=_size)
    if _size(largest) > _LARGE and (cause := _grown(largest, failure, here)):
        return cause
    argument = given[-1] if call.name in _DIVIDING else given[0]
    made = source_of(before_distribution(argument), MOVES | _ARITHMETIC).call
    if made is None or made.line == call.line:
        return Cause(_CODE, call.line, failure, RANGE_FIX)
    if made.name == "exp" and made.inputs and call.name != "exp":
        return _exponential(made, failure, here)
    if not call.site.by_user and not call.weights:  # the call is torch's own, so its argument is what can change
        return Cause(_CODE, made.line, f"{failure} Its argument is made here.", RANGE_FIX, here)
    return Cause(_CODE, call.line, failure, RANGE_FIX, (made.line, f"Its argument is made here, by `{made.name}`."))


def _exponential(call: Call, failure: str, here: tuple[Line, str]) -> Cause:
    low, high = _span(call.inputs[0])
    message = f"Nothing limits the argument of this `exp`, which ranges from {low:.3g} to {high:.3g}. So {failure}"
    return Cause(_CODE, call.line, message, "Clamp the argument, or use softplus plus a small constant instead.", here)


def _grown(value: Value, failure: str, here: tuple[Line, str]) -> Cause | None:
    """Follow large values back to the call at which they became large, and explain that call."""
    path: list[Call] = []
    while (call := value.call) and len(path) < 5000:
        path.append(call)
        earlier = [each for each in call.operands if not each.parameter and each.dtype.is_floating_point]
        if not earlier or _size(largest := max(earlier, key=_size)) < _LARGE:
            break
        value = largest
    computing = [call for call in path if call.name not in MOVES]
    if not computing:
        return None
    first, counts = computing[-1], Counter(call.site for call in computing)
    if first.name == "exp" and first.inputs:
        return _exponential(first, failure, here)
    if step := next((call for call in computing if counts[call.site] > 2 or layer_of(call)), None):
        message = f"Nothing limits the state that is computed here, and it grows from step to step. So {failure}"
        fix = "Limit the state with tanh or gates, or initialise the recurrent weights with smaller values."
        return Cause(_CODE, (step.layer if layer_of(step) else None) or step.line, message, fix, here)
    if not value.learned:
        message = f"The data that is made here reaches {_size(value):.3g}. So {failure}"
        fix = "Scale the data. If a huge number stands for a missing value, replace it."
        return Cause(_CODE, path[-1].line, message, fix, here)
    if first.name in _DIVIDING and first.inputs and max(map(_size, first.inputs)) < _LARGE:
        return out_of_range(first, "huge values")
    return None
