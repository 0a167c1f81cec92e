"""A gradient that is computed outside autograd should not keep growing, and each step should get its own."""

from collections import Counter
from collections.abc import Iterator

from ..log.calls import Value, ancestors
from ..log.functions import name_set
from ..log.records import Log, Loop, Pass
from ..trace.values import left_torch, looped
from .cause import Cause

_LIKELIHOODS = name_set("log log_softmax logsumexp cross_entropy binary_cross_entropy_with_logits")
_GIVEN = "The gradient that you compute outside autograd"


def outside_gradients(log: Log) -> Iterator[Cause]:
    for loop in log.loops:
        passes = [(each, *each.given) for each in log.passes() if each.site is loop.site and each.given]
        graph = passes[0][0].graph if passes else []
        # The factor of a log-probability is a reward, which is meant to grow.
        rewards = any(call.name in _LIKELIHOODS or "normal.py" in call.site.torch_files for call in graph)
        if not passes or (loop.implied and rewards):
            continue
        line = passes[0][2].line
        # If a pass goes through an old graph, each step may be getting a pass of its own.
        whole = [
            (each, given) for each, given, _ in passes if looped(each.graph) and len(each.fresh) == len(each.graph)
        ]
        faults = [f"keeps growing: its norm went {loop.outside} in {loop.outside.count} passes"] if _grows(loop) else []
        if 2 * sum(_gathered(*each) for each in whole) > len(passes):
            faults.append("is based on the outputs of all the time steps, but is given to only one of them")
        if faults:
            effect = "That can saturate the units, and a longer window will not help."
            yield Cause("outside-gradient", line, f"{_GIVEN} {'. It also '.join(faults)}. {effect}")
        elif not loop.implied and 2 * sum(_all_left(*each) for each in whole) > len(passes):
            message = f"The outputs of all the steps go to NumPy or Python. {_GIVEN} is given to only one of them."
            yield Cause("outside-gradient", line, message, sure=False)
        elif not loop.implied and len(whole) == len(passes) and all(_last_row_only(given) for _, given in whole):
            yield Cause("outside-gradient", line, f"{_GIVEN} is zero for every step but the last.", sure=False)


def _grows(loop: Loop) -> bool:
    norm, steps = loop.outside, loop.outside.count - 1
    if norm.count < 6 or norm.late[-1] <= 4 * norm.early[0] or norm.end <= 1.3 * norm.start:
        return False
    if loop.implied:
        return steps >= 12 and norm.rises >= 0.9 * steps
    return norm.rises >= 0.75 * steps or (steps >= 20 and norm.end > 10 * norm.start)


def _gathered(recorded: Pass, gradient: Value) -> bool:
    """Whether a gradient that has the shape of one step was computed from the outputs of all."""
    calls = ancestors([gradient], lambda call: call.iteration == recorded.iteration and not call.graph)
    cut = [call.operands[0] for call in calls if call.lost and call.operands[0].call]
    if max(Counter(x.call.site for x in set(cut) if x.shape == gradient.shape).values(), default=0) > 1:
        return True
    sums = (call for call in calls if call.name in ("sum", "mean") and call.outputs[0].shape == gradient.shape)
    shapes = {x.shape for x in cut if x.rank == gradient.rank + 1 and x.size > gradient.size}
    return any(call.inputs[0].shape in shapes for call in sums)


def _all_left(recorded: Pass, gradient: Value) -> bool:
    made = recorded.roots[0].call
    outputs = [x for cut in left_torch(recorded) if (x := cut.operands[0]).shape == gradient.shape]
    return len(recorded.roots) == 1 and sum(bool(made) and x.call.site is made.site for x in outputs) > 1


def _last_row_only(gradient: Value) -> bool:
    data = gradient.data
    return data is not None and data.dim() == 3 and len(data) > 2 and bool(data[-1].any() and not data[:-1].any())
