"""Training needs training mode, and evaluation and frozen layers need eval mode. Evaluation should be repeatable."""

from collections import Counter
from collections.abc import Iterator

from ..log import source
from ..log.calls import Call, Scope, Value, ancestors, first, latest, mask_of, union
from ..log.functions import DROPOUTS, MOVES, RANDOM, is_loss
from ..log.records import Log, Pass
from ..trace.blame import block_line
from ..trace.replay import Replay, Tensors, harm
from ..trace.values import feeding, layer_of, origin, source_of
from .cause import Cause

_CODE = "evaluation-random"
_EFFECT = "so the same input gives a different result in each call"
_HARM = 0.05  # a change in the predictions by this share of their spread counts


def _dropout(call: Call) -> tuple[float, bool]:
    """The rate of a call's dropout, and whether it is on."""
    if layer := layer_of(call):
        return layer.dropout if layer.layers > 1 else 0, layer.training
    if call.name in DROPOUTS:
        return call.argument(1, "p", 0), call.argument(2, "training", call.kwargs.get("train", True))
    return 0, False


def frozen_batchnorm(log: Log) -> Iterator[Cause]:
    """Find BatchNorm layers whose running statistics change although their weights are never trained."""
    found: dict[int, list[tuple[Call, Scope]]] = {}
    for call in log.calls() if log.updates else ():
        moves = call.name == "batch_norm" and call.kwargs.get("training") and call.kwargs.get("momentum")
        if (scope := call.scope) and moves and call.argument(1, "running_mean") and scope.weights:
            affine_fixed = scope.learning and call.graph and any(weight.frozen for weight in scope.weights)
            meant_to_learn = call.own and any(weight.held for weight in scope.weights)
            if not (affine_fixed or meant_to_learn or any(w.written or w.gradients for w in scope.weights)):
                found.setdefault(mask_of(scope.weights), []).append((call, scope))
    for call, scope in [calls[0] for calls in found.values() if len(calls) > 1][:1]:
        frozen = latest(weight.frozen for weight in scope.weights)
        message = (
            f"The weights {log.weights.listed(union(found))} are never trained, but their BatchNorm runs in training "
            "mode. Freezing weights does not freeze its statistics, and train() reaches every submodule."
        )
        # A target network may be refreshed while the doctor rests. In a run cut short, an update may be yet to come.
        target = log.weights.mirrored(log.weights.where(lambda weight: weight.persistent and not weight.trained))
        sure = not target and (bool(frozen) or log.ending not in ("stopped", "interrupted"))
        yield Cause("frozen-batchnorm", latest([frozen, scope.switched]).line or call.site.caller, message, sure=sure)


def dropout_off(log: Log) -> Iterator[Cause]:
    """Find weights that are updated from a pass in which their module was in eval mode, with its dropout off."""
    for stretch in log.recorded():
        for recorded in (e for e in stretch.events if isinstance(e, Pass) and e.evaluating and e.action == "backward"):
            later = (e for e in stretch.events if e.iteration > recorded.iteration and e.weights & recorded.evaluating)
            stepped = next((event.action for event in later if event.action in ("step", "clear")), None) == "step"
            for call in feeding(recorded) if stepped else ():
                rate, on = _dropout(call)
                if rate and not on and call.gradients and (scope := call.scope) and not scope.training:
                    message = f"Training continues in eval mode after this line, with the dropout (p={rate:g}) off."
                    yield Cause("dropout-off", (scope.switched or call).site.line, message)
                    return


def random_evaluation(log: Log) -> Iterator[Cause]:
    """Find what makes evaluation differ from call to call: a random or a kept state, or dropout that stays on."""
    calls = [(call, call.scope) for call in log.calls() if call.scope]
    for call, scope in {(call.site, scope, call.gradients): (call, scope) for call, scope in calls}.values():
        for state in layer.state if (layer := layer_of(call)) else ():
            made = source_of(state, MOVES | {"mul"}).call
            if made.name in RANDOM and made.iteration == call.iteration:
                yield from _random_start(log, call, scope, made)
        if all(_dropout(call)):
            yield from _dropout_on(log, call, scope)
    for call in (call for call, scope in calls if scope.evaluating and call.site.line.in_module):
        layer = layer_of(call)
        before = layer and layer_of(source_of(layer.state[0]).call)
        if layer and before and before.weight is layer.weight and not layer.stepwise:
            x = _model_input(layer.x)
            if x is _model_input(before.x) and not x.constant and source.assigns_attribute(call.site.line):
                message = f"In eval mode, this layer starts from the state that the previous call left, {_EFFECT}."
                yield Cause("state-not-reset", call.line, message)


def _model_input(value: Value) -> Value:
    start = origin(value, lambda each: each.call.site.line.in_module)[-1]
    return start.call.operands[0] if start.call.site.line.in_module and start.call.operands else start


def _random_start(log: Log, call: Call, scope: Scope, made: Call) -> Iterator[Cause]:
    def zeros(replay: Replay) -> Tensors:
        return {x: 0 * tensor for x, tensor in replay.given.items() if source_of(x).call.line == made.line}

    sure = scope.evaluating and made.site.line.in_module
    sure = sure or ((scope.evaluating or not call.gradients) and harm(log, zeros) > _HARM)
    if sure or call.iteration > 1:
        message = f"The layer at {call.site.line} starts from a state that is drawn at random here, {_EFFECT}."
        yield Cause(_CODE, made.line, message, "Start from zeros, or from a learned nn.Parameter.", sure=sure)


def _dropout_on(log: Log, call: Call, scope: Scope) -> Iterator[Cause]:
    site, forgotten = call.site, not source.mentions(call.site.line, "train")
    functional = "module.py" not in site.torch_files and source.mentions(site.line, "dropout")
    if functional and (forgotten or scope.evaluating):
        message = f"This dropout call does not follow the module's mode. It stays on after eval(), {_EFFECT}."
        fix = "Pass training=self.training, or use an nn.Dropout attribute."
        yield Cause(_CODE, site.line, message, fix, sure=forgotten and scope.evaluating)
    elif scope.evaluating and site.layer.in_module:
        message = f"This dropout module is created anew in each call. eval() does not reach it, {_EFFECT}."
        yield Cause(_CODE, site.layer, message, "Create it once, in __init__.")
    elif not scope.evaluating and not call.gradients and call.iteration > 1:
        scores = {each.site: each for each in log.calls() if not each.gradients and _scores(each)}.values()
        before = {score: ancestors(score.inputs, lambda each: not each.gradients) for score in scores}
        if not (score := first(score for score in scores if any(each.site is site for each in before[score]))):
            return
        message = f"The model is evaluated in training mode, so dropout makes the score at {score.site.line} noisy."
        if scope.switched.number < latest(c for c in log.calls() if c.spent and c.number < call.number).number:
            yield Cause(_CODE, block_line(call.block, site), message, "", site.caller)
            return
        # Monte Carlo dropout also calls train() before it evaluates, but runs the same input several times.
        runs = Counter((c.site, source_of(x)) for c in before[score] if c.weights for x in c.operands if not x.learned)
        change = 0.0 if max(runs.values(), default=0) > 1 else harm(log, lambda _: {}, dropout=True)
        message += f" On a replayed batch it moves the predictions by {change:.0%} of their spread." if change else ""
        fix = "Remove this call of train(), unless the dropout is meant to stay on."
        yield Cause(_CODE, scope.switched.line, message, fix, site.caller, sure=change > _HARM)


def _scores(call: Call) -> bool:
    """Whether a call computes a loss, or compares predictions with labels."""
    compares = call.name in ("eq", "__eq__") and len(call.inputs) == 2 and all(x.size > 1 for x in call.inputs)
    return compares or is_loss(call.name)
