"""The experiment for `weight-unused`: finds where the effect of a weight whose gradient is always zero is lost."""

from collections.abc import Iterator
from contextlib import suppress

import torch

from ...log.calls import Value, latest
from ...log.functions import PIECEWISE_CONSTANT, SOFTMAXES, is_loss
from ...log.records import Log
from ...trace.axes import axis_meaning, described, single_indices
from ...trace.blame import blame
from ...trace.replay import Abandoned, Replay, replay_of
from ...trace.values import last_layout, layer_of
from ..cause import Cause

_CODE = "weight-unused"
_BLOCKING = frozenset({"mul", "mul_", "relu", "relu_", "clamp", "where", "masked_fill"})


def no_effect(log: Log) -> Iterator[Cause]:
    """Explain the weights whose gradient was zero in every update."""
    # A bias before a normalisation or a softmax has no effect either, and does no harm.
    still = log.weights.where(lambda w: w.stepped and w.gradients > 1 and not w.moving and len(w.shape) > 1)
    for loop in (loop for loop in log.loops if loop.weights & still):
        with suppress(Abandoned):
            replay = replay_of(log, loop, 0)
            weights = [value for value in replay.given if value.weight and value.behind & still and replay.complete]
            for weight in weights[-4:]:  # the later layers lie nearer to the cause
                if cause := next(_where_effect_is_lost(log, replay, weight), None):
                    evidence = f"The gradient of {log.weights.listed(weight.behind)} was zero in every update."
                    yield cause._replace(message=f"{evidence} {cause.message}")


def _where_effect_is_lost(log: Log, replay: Replay, weight: Value) -> Iterator[Cause]:
    """Change a weight a little, and explain the last call that the change reaches."""
    if call := latest(c for c in replay.calls if c.custom and c.gain == 0 and c.outputs[0].reach & weight.behind):
        message = f"The backward pass of `{call.name}` gets a gradient here, and returns zero."
        fix = "Return a gradient from its backward(). For a step function, use a smooth surrogate that is wide enough."
        yield Cause("gradient-cut", call.line, message, fix)
    effects = replay.trial({weight: torch.ones(weight.shape, dtype=torch.bool, device="cpu")})
    if not (call := replay.last_reached(effects, replay.roots)) or effects.keys() & replay.roots:
        return
    x, layer = call.inputs[0], layer_of(call)
    if call.name in PIECEWISE_CONSTANT:
        fix = f"Remove it, or let the gradient pass straight through: `x + (x.{call.name.rstrip('_')}() - x).detach()`."
        yield Cause("gradient-cut", call.line, f"The `{call.name}` in this line has a derivative of zero.", fix)
    if weight in call.inputs:
        if layer and layer.time is not None and layer.stepwise and replay.repeats[call.site] < 3:
            message = (
                f"The layer at {call.site.line} only ever runs one step, from zeros: its input is {list(x.shape)}."
            )
            fix = f"Put the steps of a sequence along axis {layer.time}, or carry the state from call to call."
            yield Cause(_CODE, (last_layout(x) or call).line, message, fix, call.layer, x.shape[1 - layer.time] > 1)
        return
    if (call.name in SOFTMAXES and 1 in x.shape) or (is_loss(call.name) and x.shape[1:2] == (1,)):
        message = f"This `{call.name}` normalises over an axis of size 1 in {described(x)}, which gives a constant."
        fix = "Set dim to the axis of the steps or the classes. For two classes and one score, use BCEWithLogitsLoss."
        yield Cause(_CODE, call.line, message, fix, call.layer or blame(log, weight))
    for dim, index in single_indices(call).items():
        fix = "The state of the top layer is h[-1]. If the layer is bidirectional, concatenate h[-2] and h[-1]."
        if axis_meaning(x, dim) == "layers × directions":
            yield Cause(_CODE, call.line, f"This line uses only entry {index} of the final state {described(x)}.", fix)
        if (axis_meaning(x, dim), index, axis_meaning(x, -1)) == ("time", -1, "units × 2 directions"):
            message = "This line takes the last step, where the backward direction has read only that one step."
            yield Cause(_CODE, call.line, message, fix, sure=False)
    for zeros in (value for value in call.weights if value.rank > 1 and not replay.base[value].any()):
        message = f"The weights that `{call.name}` uses here are all zero, so no gradient flows back through it."
        yield Cause(_CODE, blame(log, zeros), message, "Initialise the weights with random values.", call.line)
    if call.name in _BLOCKING:  # otherwise the units are saturated, or the change is too small to measure
        message = f"A change in it gets as far as the `{call.name}` in this line, but does not affect its result."
        yield Cause(_CODE, call.line, message, "Check what this line lets through.", sure=False)
