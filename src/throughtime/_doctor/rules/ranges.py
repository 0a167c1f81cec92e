"""Values should stay in their domain: that of the loss which gets them, or that on which the model was trained."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ..log import names
from ..log.calls import Call, Value
from ..log.functions import DROPOUTS, MOVES, REGRESSING, name_set
from ..log.records import Crash, Log
from ..trace.axes import axis_history, described
from ..trace.blame import blame
from ..trace.replay import Abandoned, Replay, Tensors, harm
from ..trace.training import Remedy, Training
from ..trace.values import before_distribution, source_of
from .cause import Cause


class _Domain(NamedTuple):
    """The ranges of a function's input and of its targets. Class indices are checked by torch itself."""

    scores: tuple[float, float]
    targets: tuple[float, float]
    other_loss: str = ""  # what to use for raw scores instead


_CODE = "loss-input"
_ANY, _PROBABILITIES, _LOGARITHMS, _POSITIVE = (-math.inf, math.inf), (0.0, 1.0), (-math.inf, 0.0), (0.0, math.inf)
_DOMAINS = {
    "binary_cross_entropy": _Domain(_PROBABILITIES, _PROBABILITIES, "Use BCEWithLogitsLoss, which takes raw scores."),
    "binary_cross_entropy_with_logits": _Domain(_ANY, _PROBABILITIES),
    "multilabel_soft_margin_loss": _Domain(_ANY, _PROBABILITIES),
    "cross_entropy": _Domain(_ANY, _PROBABILITIES),
    "nll_loss": _Domain(_LOGARITHMS, _ANY, "Use CrossEntropyLoss, or apply log_softmax to the scores first."),
    "ctc_loss": _Domain(_LOGARITHMS, _ANY),
    "kl_div": _Domain(_LOGARITHMS, _PROBABILITIES),
    "poisson_nll_loss": _Domain(_ANY, _POSITIVE),
    "multinomial": _Domain(_POSITIVE, _ANY, "Apply softmax to the scores first."),
}
_RANGES = {"sigmoid": (0, 1), "softmax": (0, 1), "tanh": (-1, 1), "relu": _POSITIVE, "log_softmax": _LOGARITHMS}
_LOGITS = name_set("cross_entropy binary_cross_entropy_with_logits gumbel_softmax log_softmax logsumexp")
_FAR = 5  # inputs in evaluation are out of range if they lie this many widths of the training range beyond it


def _span(*values: Value) -> tuple[float, float]:
    return min(value.span[0] for value in values), max(value.span[1] for value in values)


def _range(*values: Value) -> str:
    return "from {:.3g} to {:.3g}".format(*_span(*values))


def _outside(value: Value, domain: tuple[float, float]) -> bool:
    return value.floating and (value.span[0] < domain[0] - 1e-2 or value.span[1] > domain[1] + 1e-2)


def _producer(value: Value) -> Call:
    """The call that computed what a loss is given, before it was rearranged or gathered from the steps."""
    call = source_of(value, MOVES | DROPOUTS | {"stack"}).call
    while call.name in ("__setitem__", "cat") and call.inputs and call.inputs[-1].learned:
        call = source_of(call.inputs[-1], MOVES | DROPOUTS | {"stack"}).call
    return call


def loss_inputs(log: Log) -> Iterator[Cause]:
    done = set()
    for call in (call for recorded in log.passes() for call in recorded.fresh if call.site not in done):
        known = call.name in _DOMAINS or call.name in _LOGITS | REGRESSING
        if known and call.inputs[0].shape and (made := _producer(call.inputs[0])):
            for cause in [*_activation(log, call, made), *_domain(log, call, made)][:1]:
                done.add(call.site)
                yield cause


def _domain(log: Log, call: Call, made: Call) -> Iterator[Cause]:
    """An argument lies outside the range that the function allows."""
    (x, *targets), domain = call.inputs, _DOMAINS.get(call.name, _Domain(_ANY, _ANY))
    chosen, reduced = call.layer or call.site.line, call.kwargs.get("reduction") != "none"
    if _outside(x, domain.scores):
        squashed = made.name in ("softmax", "sigmoid")
        message = (
            f"`{call.name}` at {call.site.line} expects {'log-' * (domain.scores is _LOGARITHMS)}probabilities, but it "
            f"gets {'probabilities' if squashed else 'raw scores'} that range {_range(x)}."
        )
        sure = reduced or call.name != "nll_loss" or bool(call.layer)  # otherwise it may only pick out scores
        if domain.other_loss and not squashed:
            yield Cause(_CODE, chosen, message, domain.other_loss, made.line, sure)
        yield Cause(_CODE, made.line, message, "Apply log_softmax to the raw scores.", chosen, sure)
    if targets and _outside(targets[0], domain.targets) and not call.kwargs.get("log_target"):
        message = (
            f"The targets of `{call.name}` at {call.site.line} must lie between {domain.targets[0]:g} and "
            f"{domain.targets[1]:g}, but they range {_range(targets[0])}. The loss then has no lower bound."
        )
        fix = "Use the labels 0 and 1, or probabilities. Class indices need an integer dtype, and no axis of classes."
        # Entries that are to be masked out of an unreduced loss may hold anything.
        yield Cause(_CODE, blame(log, targets[0]), message, fix, chosen, reduced)


def _activation(log: Log, call: Call, made: Call) -> Iterator[Cause]:
    """The last activation does not suit the loss: it squashes logits, misses the targets or takes the wrong axis."""
    if made.name not in _RANGES or not made.inputs:
        return
    x, last = call.inputs[0], bool(_producer(made.inputs[0]).weights)  # and not part of a cell
    loss = "Categorical(logits=...)" if call.name == "logsumexp" else call.name
    gets = f"`{loss}` at {call.site.line} gets the result of the `{made.name}` in this line"
    if call.name in _LOGITS and (call.name != "logsumexp" or "categorical.py" in call.site.torch_files):
        fix, other = f"Pass the scores from before `{made.name}`.", call.layer or call.site.line
        if made.name == "softmax" or (made.name == "sigmoid" and call.name != "log_softmax"):
            message = f"{gets}, but expects logits. Normalised twice, they can never express a confident prediction."
            yield Cause(_CODE, made.line, message, fix, made.layer if made.layer != made.line and made.layer else other)
        if made.name in ("relu", "tanh") and "entropy" in call.name and last:
            message = f"{gets}. It expects logits, and that limits their range."
            yield Cause(_CODE, made.line, message, fix, sure=_better_without(log, made))
    if call.name in REGRESSING and last and call.inputs[1:] and (target := call.inputs[1].data) is not None:
        low, high = _RANGES[made.name]
        if (outside := float(((target < low - 0.1) | (target > high + 0.1)).float().mean())) > 0.2:
            message = f"{gets}. But the targets range {_range(call.inputs[1])}, so {outside:.0%} are out of reach."
            fix = "Remove the activation, or scale the targets into its range."
            yield Cause(_CODE, made.line, message, fix, sure=outside > 0.6 or _better_without(log, made))
    if made.name == "log_softmax" and call.name in ("cross_entropy", "nll_loss", "ctc_loss"):
        result, dim = made.outputs[0], made.argument(1, "dim")
        dim = int(result.rank not in (1, 3)) if dim is None else dim % result.rank  # torch's old default
        if dict(axis_history(x, -1 if call.name == "ctc_loss" else min(1, x.rank - 1))).get(result, dim) != dim:
            message = f"{gets}, which normalises another axis of {described(result)} than that of the classes."
            yield Cause(_CODE, made.line, message, "Give it the axis of the classes, usually dim=-1.", made.layer)


def _better_without(log: Log, activation: Call) -> bool:
    """Whether the trained weights, or a short training, give a clearly lower loss without an activation."""
    for loop in (loop for loop in log.loops if loop.weights & activation.outputs[0].reach):
        with suppress(Abandoned):
            training = Training(log, loop)
            replay, tried = training.replay(-1, trained=True), training.run(Remedy(skip=activation.site))
            without = replay.loss(replay.run({}, skip=activation.site))
            return without < 0.8 * replay.loss() or tried.loss < 0.8 * training.run().loss
    return False


def domain_crash(log: Log, crash: Crash) -> Iterator[Cause]:
    """Explain the error of a function or a distribution whose argument is finite, but out of range."""
    call, here = crash.call, crash.site.line
    if call.name in ("binary_cross_entropy", "multinomial") and all(x.finite for x in call.inputs):
        yield from _domain(log, call, _producer(call.inputs[0]))
    refusal = re.match(r"Expected parameter (\w+) .* of distribution (\w+)", str(crash.error), re.DOTALL)
    tensor = names.variables(crash.frames[-1][0]).get("value") if refusal and crash.frames else None
    if refusal and names.is_tensor(tensor) and (value := log.tape.value(tensor, crash.site)).finite:
        made = before_distribution(value).call.line
        message = f"{refusal[2]} at {here} gets values {_range(value)} for `{refusal[1]}`, and not all are allowed."
        if refusal[1] == "probs":
            yield Cause(_CODE, here, message, "If these are raw scores, pass them as logits= instead.", made)
        yield Cause(_CODE, made, message, "Keep it positive, for example with softplus plus a small constant.", here)


def input_ranges(log: Log) -> Iterator[Cause]:
    """Compare what goes into each layer in evaluation with what went into it in training."""
    trained: dict[Value, list[Value]] = {}
    evaluated: dict[object, list[Call]] = {}
    for call in (call for call in log.calls() if call.weights):
        x, weight = call.operands[0], call.weights[0]
        if not x.learned and x.floating and x.finite and not x.constant:
            if call.site.reached and call.spent:
                trained.setdefault(weight, []).append(x)
            elif weight in trained and (not call.gradients or (weight.weight and weight.weight.evaluating)):
                evaluated.setdefault((call.site, weight), []).append(call)
    for calls in evaluated.values():
        yield from _shift(log, calls[-1], trained[calls[-1].weights[0]], [call.operands[0] for call in calls])


def _shift(log: Log, call: Call, seen: list[Value], new: list[Value]) -> Iterator[Cause]:
    (low, high), (start, end), weight = _span(*seen), _span(*new), call.weights[0]

    def moved(replay: Replay) -> Tensors:
        """A training batch in the range of evaluation."""
        inputs = {each.operands[0] for each in replay.calls if weight in each.operands} & replay.given.keys()
        return {x: (replay.given[x] - low) * (end - start) / (high - low) + start for x in inputs}

    narrow = sum(each.size for each in new) >= 64 and 10 * _FAR * (end - start) < high - low
    if narrow or max(low - start, end - high) > _FAR * (high - low):
        message = f"The inputs at {call.line} range {_range(*seen)} in training, but {_range(*new)} in evaluation."
        line, sure = blame(log, new[-1]) or call.site.caller, harm(log, moved, weight.behind) > 0.5
        yield Cause("input-range", line, message, "", blame(log, seen[0]), sure)
