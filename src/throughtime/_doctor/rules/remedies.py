"""The remedies that a verdict may advise, and how one is chosen: it has to improve a measure of the symptom."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

from ..log.calls import UNSEEN, Call, mask_of
from ..trace.blame import blame
from ..trace.replay import Abandoned
from ..trace.training import Remedy, Result, Training, unscaled
from .cause import Cause

LOWER, HIGHER = (0.1, 0.01), (1e2, 1e3, 1e4)  # factors on the learning rate


class Symptom(NamedTuple):
    """How to measure what is wrong after a replayed training, and what may be the reason."""

    badness: Callable[[Result], float]
    share: float  # a remedy helps if it brings the badness below this share of what it is without one
    weights: int  # those that may have been initialised badly
    rates: tuple[float, ...] = ()
    clip: bool = False
    call: Call = UNSEEN  # one that may be better left out
    shows: float = 0.0  # with less badness than this, the replay does not show the symptom and proves nothing
    at_most: float = math.inf  # a remedy also has to bring the badness below this


def _remedies(training: Training, symptom: Symptom) -> Iterator[Remedy]:
    log, updater, call = training.log, training.updater, symptom.call
    suspects = (weight for weight in log.weights.among(symptom.weights) if weight.set and len(weight.shape) > 1)
    for line in dict.fromkeys(weight.set.site.line for weight in suspects):
        mask = mask_of(weight for weight in log.weights.all if weight.set.site.line == line)
        advice = f"Start {log.weights.listed(mask)} from small random values around zero, as torch's own layers do."
        yield Remedy(line, advice, redraw=mask)
    if symptom.clip:
        yield Remedy(updater.step.line, "Clip the gradients before this step, with nn.utils.clip_grad_norm_.", clip=1.0)
    with suppress(Abandoned):
        replay = training.replay(0)
        for value, size in [item for item in unscaled(replay).items() if blame(log, item[0])][:1]:
            advice = f"Standardise the data: the {'inputs' if value in replay.inputs else 'targets'} reach {size:.3g}."
            yield Remedy(blame(log, value), advice, scale=True)
    if any(value.dtype == torch.bool for value in call.operands):
        yield Remedy(call.line, f"Invert the mask of this `{call.name}`.", invert=call.site)
    if call and call.inputs[0].shape == call.outputs[0].shape and not call.custom:
        yield Remedy(call.layer or call.line, f"Leave out this `{call.name}`.", skip=call.site)
    line, rate = updater.line or updater.step.line, updater.first_rate
    for factor in symptom.rates:
        target = f" to {rate * factor:.2g}" if rate else ""
        yield Remedy(line, f"{'Lower' if factor < 1 else 'Raise'} the learning rate{target}.", rate=factor)
    if (decay := max((options.get("weight_decay") or 0 for _, options in updater.groups), default=0)) > 0.01:
        yield Remedy(line, f"Lower the weight decay, which is {decay:g}.", decay=0.0)


def advised(training: Training, cause: Cause, symptom: Symptom) -> Cause:
    """Move a cause to the line of the first remedy that helps. One that was tried in vain is never advised."""
    remedies = list(_remedies(training, symptom))
    untried = [remedy for remedy in remedies if not remedy.redraw]  # only an experiment can show weights to be wrong
    with suppress(Abandoned):
        testable = [each for each in remedies if each.scale or each.redraw or each.skip or training.repeatable()]
        before = symptom.badness(training.run()) if testable else 0.0
        for remedy in testable if before > symptom.shows else ():
            if symptom.badness(training.run(remedy)) < min(symptom.share * before, symptom.at_most):
                fix = f"{remedy.advice} That helped on a replayed batch."
                other = cause.other if remedy.line == cause.line else cause.line
                return cause._replace(line=remedy.line, fix=fix, other=other, sure=True)
            untried = [each for each in untried if each is not remedy]
    if untried and cause.sure:
        return cause._replace(line=untried[0].line, fix=f"{untried[0].advice} This could not be tried on a replay.")
    return cause
