"""Follows a NaN or an infinity back to bad data, to a value that grew too large, or to the call that gave it."""

import math
from collections import Counter
from collections.abc import Iterator

from ..log.calls import Call, Value, ancestors, first
from ..log.functions import DIVIDING, MOVES, STEEP, name_set
from ..log.records import Crash, Log, Spoiled
from ..trace.blame import blame
from ..trace.values import before_distribution, layer_of, origin, source_of
from .cause import Cause
from .lengths import ctc

_CODE = "not-finite"
_LARGE = 1e4
_ARITHMETIC = name_set("add sub mul pow square neg sum mean __pow__ __rsub__ abs")
_FILLING = name_set("masked_fill masked_fill_ full full_like fill_ __setitem__ where")


def _is_nan(value: Value) -> bool:
    return math.isnan(value.span[0])


def not_finite(log: Log) -> Iterator[Cause]:
    if spoiled := log.spoiled:
        cause = next(_spoilers(log, spoiled))
        effect = f"Update {spoiled.update} then used it." if spoiled.updater else "No update used it."
        message = f"{cause.message} The NaN or infinity first appeared in iteration {spoiled.iteration}. {effect}"
        yield cause._replace(message=message, sure=cause.sure and spoiled.updater is not None)


def not_finite_crash(log: Log, crash: Crash) -> Iterator[Cause]:
    if any(word in str(crash.error).lower() for word in ("nan", "finite", "invalid values", "between 0 and 1")):
        recent = [x for call in log.tape.calls for x in call.outputs if _is_nan(x)]
        for cause in _spoilers(log, log.spoiled) if log.spoiled else _sources(log, recent[-1]) if recent else ():
            yield cause._replace(message=f"{cause.message} The script then failed at {crash.site.line}.")


def _spoilers(log: Log, spoiled: Spoiled) -> Iterator[Cause]:
    """What may have spoiled the first loss or gradient that was not finite, the likeliest first."""
    roots, graph = (spoiled.recorded.roots, spoiled.recorded.graph) if spoiled.recorded else ([], [])
    yield from (cause for root in roots if not root.finite for cause in _sources(log, root))
    # A NaN that is masked out of the loss still comes back through the derivative of what made it.
    for call in (call for call in graph if _is_nan(call.outputs[0])):
        if not origin(call.outputs[0], _is_nan)[-1].learned:
            message = "This line combines the model's output with missing values, which are masked only afterwards."
            fix = "Mask or fill them before this line. Otherwise they reach the gradient, because 0 times NaN is NaN."
            yield Cause(_CODE, call.site.line, message, fix, blame(log, call.outputs[0], _is_nan))
        yield from _sources(log, call.outputs[0])
    for call in (call for call in reversed(graph) if call.gain == math.inf):
        yield Cause(_CODE, call.site.line, f"The result of `{call.name}` is finite, but its derivative is not.")
    # That iteration was not recorded, but the loop's latest recorded pass runs the same lines.
    calls = ancestors(spoiled.loop.latest.roots) if spoiled.loop.latest else []
    data = (x for call in calls if call.name in MOVES for x in call.operands if not x.learned and not x.finite)
    yield from (cause for x in data if x.call.name not in _FILLING for cause in _sources(log, x))
    steep = [call for call in calls if call.graph and call.name in STEEP and not _is_gentle(call)]
    named = [call for call in steep if call.name.strip("_") in spoiled.node.lower()]
    for call in sorted(named or steep, key=lambda call: min(map(abs, call.operands[-1].span))):
        message = f"`{call.name}` is the likeliest cause: its argument came nearest to where it has no finite result."
        yield Cause(_CODE, call.line, message)
    yield Cause(_CODE, spoiled.loop.line, "A loss or a gradient is not finite.", "Check the data of that iteration.")


def _is_gentle(call: Call) -> bool:
    """Whether a call divides by a constant, or raises to a whole power."""
    return len(call.inputs) == 1 and (call.name in ("div", "div_") or call.args[1:] in ((2,), (3,)))


def _sources(log: Log, value: Value) -> Iterator[Cause]:
    """Explain the first call that let a NaN or an infinity into a value."""
    failed = origin(value, _is_nan)[-1] if _is_nan(value) else value
    start = origin(failed, lambda each: not each.finite)[-1]
    call = start.call
    if call.name in _FILLING or (call.name == "tensor" and not _is_nan(start) and _is_nan(failed)):
        # The script wrote it on purpose. An infinity, as in an attention mask, is harmless until it becomes NaN.
        user = first(x.call for x in reversed(origin(value, _is_nan)) if x.graph and x is not start) or call
        fix = "Replace those values before this line. In attention, leave at least one entry of each row unmasked."
        message = f"`{user.name}` gets the NaN or infinity that {call.line} writes."
        yield Cause(_CODE, user.line, message, fix, call.line)
    if not call.operands:
        fix = "Fill or drop the missing values before they are scaled or used, and check for a division by zero."
        message = "The data in this line contains NaN or infinity."
        yield Cause(_CODE, blame(log, start), message, fix, value.call.line)
    yield from ctc(call) if call.name == "ctc_loss" else ()
    yield from _out_of_range(call, "NaN" if _is_nan(start) else "infinity")


def _out_of_range(call: Call, kind: str) -> Iterator[Cause]:
    """Explain a call that gave `kind` although its inputs were finite. They may have become extreme before."""
    given = [value for value in call.operands if value.floating and not value.parameter]
    spans = " and ".join("{:.3g} to {:.3g}".format(*value.span) for value in given[:2])
    failure = f"`{call.name}` at {call.site.line} gives {kind} for finite inputs" + (f" ({spans})." if spans else ".")
    large = [value for value in given if value.magnitude > _LARGE]
    path = origin(large[0], lambda x: x.magnitude > _LARGE and x.floating) if large else []
    computing = [value.call for value in path if value.call.name not in MOVES and value.call.operands]
    argument = given[-1:] if call.name in DIVIDING else given[:1]
    made = first(source_of(before_distribution(value), MOVES | _ARITHMETIC).call for value in argument)
    for exp in (each for each in (*computing[-1:], made) if each.name == "exp" != call.name):
        message = f"Nothing limits the argument of this `exp`, which reaches {exp.inputs[0].magnitude:.3g} in size."
        yield Cause(_CODE, exp.line, f"{message} So {failure}", "Clamp it, or use softplus plus a constant.", call.line)
    counts = Counter(each.site for each in computing)
    if step := first(each for each in computing if counts[each.site] > 2 or layer_of(each)):
        message = f"Nothing limits the state that is computed here, and it grows from step to step. So {failure}"
        fix = "Limit the state with tanh or gates, or initialise the recurrent weights with smaller values."
        yield Cause(_CODE, step.layer if layer_of(step) else step.line, message, fix, call.line)
    if path and not path[-1].learned:
        message = f"The data that is made here reaches {path[-1].magnitude:.3g}. So {failure}"
        yield Cause(_CODE, path[-1].call.line, message, "Scale it, and replace codes for missing values.", call.line)
    for division in (each for each in computing[-1:] if each.name in DIVIDING):
        yield Cause(_CODE, division.line, f"This line divides by almost zero. So {failure}", "", call.line)
    if not call.site.by_user and not call.weights:  # the call is torch's own, so its argument is what can change
        yield Cause(_CODE, made.line, f"{failure} Its argument is made here.", "", call.line)
    yield Cause(_CODE, call.line, failure, "", made.line)
