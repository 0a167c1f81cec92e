"""A loss gets the wrong one of logits, probabilities and log-probabilities, or targets that the model cannot reach."""

from __future__ import annotations

import math
import re
from collections import Counter

from torch import Tensor

from ..observe import names
from ..observe.check import VANISHING_OR_EXPLODING, Cause, Check
from ..observe.ops import Op
from ..observe.run import Crash, Run
from ..observe.sites import Site
from ..observe.tape import Call, Value
from ..trace import lengths
from ..trace.axes import described
from ..trace.calls import DROPOUTS, MOVES, before_distribution, other_line, source_of

_LOGITS = frozenset({"cross_entropy", "binary_cross_entropy_with_logits", "gumbel_softmax", "log_softmax", "logsumexp"})
_LOG_PROBABILITIES = frozenset({"nll_loss", "ctc_loss", "kl_div"})
_REGRESSING = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
_RANGES = {"sigmoid": (0, 1), "softmax": (0, 1), "tanh": (-1, 1), "relu": (0, math.inf), "log_softmax": (-math.inf, 0)}
_LOOKS, _CTC_LOOKS = 3, 20  # how many calls are examined at each site
_CODE = "loss-input"


def _producer(value: Value) -> Call | None:
    """The call that computed what a loss is given, before it was rearranged or gathered from the steps."""
    while True:
        call = source_of(value, MOVES | DROPOUTS | {"stack"}).call
        if not (call and call.name in ("__setitem__", "cat") and call.inputs and call.inputs[-1].learned):
            return call
        value = call.inputs[-1]


def _span(tensor: Tensor) -> str:
    return f"from {tensor.min():.3g} to {tensor.max():.3g}"


class LossInput(Check):
    ops = _LOGITS | _LOG_PROBABILITIES | _REGRESSING

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.looks: Counter[Site] = Counter()
        self.found: dict[Site, Cause] = {}

    def on_op(self, op: Op) -> None:
        call, x = op.call, op.inputs[0]
        if call is None or not op.graph or x.is_meta or not x.dim() or op.site in self.found:
            return
        self.looks[op.site] += 1
        cause = None
        if self.looks[op.site] <= _LOOKS and (made := _producer(call.inputs[0])) and made.outputs:
            tests = (_in_range,) if op.name in _REGRESSING else (_logits, _normalised, _log_probabilities)
            cause = next(filter(None, (test(op, call, made) for test in tests)), None)
        if cause is None and op.name == "ctc_loss" and self.looks[op.site] <= _CTC_LOOKS:
            cause = lengths.ctc(op, call)
        if cause:
            self.found[op.site] = cause

    def on_op_error(self, op: Op, error: Exception) -> None:
        if op.call is None or op.name not in ("binary_cross_entropy", "multinomial"):
            return
        fixes = ["Use BCEWithLogitsLoss, which takes raw scores.", "Use the labels 0 and 1."]
        fixes, high = (["Apply softmax to the scores first."], math.inf) if op.name == "multinomial" else (fixes, 1)
        for tensor, value, fix, what in zip(op.inputs, op.call.inputs, fixes, ("input", "target"), strict=False):
            if tensor.numel() and tensor.isfinite().all() and (tensor.min() < 0 or tensor.max() > high):
                message = (
                    f"The {what} of `{op.name}` at {op.site.line} must be probabilities, but its values range "
                    f"{_span(tensor)}."
                )
                other = other_line(_producer(value), "The values are made here.")
                self.report_if_fatal(error, Cause(_CODE, op.call.layer or op.site.line, message, fix, other))
                return

    def on_crash(self, crash: Crash) -> None:
        """Explain the error of a torch distribution whose parameter is finite, but out of range."""
        refusal = re.match(r"Expected parameter (\w+) .* of distribution (\w+)", str(crash.error), re.DOTALL)
        value = names.variables(crash.frames[-1][0]).get("value") if refusal and crash.frames else None
        if not (refusal and names.is_tensor(value) and value.isfinite().all()):
            return
        here, made = crash.site.line, before_distribution(self.run.tape.value(value)).call
        message = (
            f"{refusal[2]} at {here} gets values {_span(value)} for `{refusal[1]}`, and not all of them are allowed."
        )
        if refusal[1] == "probs" or made is None:
            fix = "If these are raw scores, pass them as logits= instead."
            cause = Cause(_CODE, here, message, fix, other_line(made, "The values are made here."))
        else:
            fix = "Keep it positive, for example with softplus plus a small constant."
            cause = Cause(_CODE, made.line, message, fix, (here, "The values are used here."))
        self.add(cause, "error")

    def on_end(self) -> None:
        for site, cause in self.found.items():
            if site.reached:
                self.add(cause, explains=(*VANISHING_OR_EXPLODING, "not-finite", "samples-mixed"))


def _logits(op: Op, call: Call, made: Call) -> Cause | None:
    """Probabilities are given where logits belong."""
    if op.name not in _LOGITS or (op.name == "logsumexp" and "categorical.py" not in op.site.torch_files):
        return None
    loss = "Categorical(logits=...)" if op.name == "logsumexp" else op.name
    gets = f"`{loss}` at {op.site.line} expects logits, but it gets the result of the `{made.name}` in this line"
    fix = f"Pass the scores from before `{made.name}`."
    if made.name == "softmax" or (made.name == "sigmoid" and op.name != "log_softmax"):
        other = call.layer or op.site.line, "The loss is chosen here."
        other = (made.layer, "The activation is made here.") if made.layer and made.layer != made.line else other
        effect = "Those are already probabilities. Normalised twice, they can never express a confident prediction."
        return Cause(_CODE, made.line, f"{gets}. {effect}", fix, other)
    if made.name in ("relu", "tanh") and "entropy" in op.name and made.inputs and _after_a_layer(made):
        return Cause(_CODE, made.line, f"{gets}, which limits their range.", fix, sure=False)
    return None


def _normalised(op: Op, call: Call, made: Call) -> Cause | None:
    """Log-probabilities are normalised, but not over the classes."""
    if made.name != "log_softmax" or op.name not in ("cross_entropy", "nll_loss", "ctc_loss"):
        return None
    x = op.inputs[0].detach().float()
    dim = -1 if op.name == "ctc_loss" else min(1, x.dim() - 1)
    # Some classes may have been picked, and steps that were never filled in are zeros.
    if x.shape[dim] not in made.outputs[0].shape or not x.any(dim).all() or (x.exp().sum(dim) - 1).abs().max() < 0.02:
        return None
    message = (
        f"The probabilities that `{op.name}` gets at {op.site.line} do not sum to 1 over the classes. This "
        f"`log_softmax` normalises another axis of {described(made.outputs[0])}."
    )
    other = (made.layer, "The axis is chosen here.") if made.layer else (op.site.line, "The loss is computed here.")
    return Cause(_CODE, made.line, message, "Give log_softmax the axis of the classes, usually dim=-1.", other)


def _log_probabilities(op: Op, call: Call, made: Call) -> Cause | None:
    """Raw scores or probabilities are given where log-probabilities belong, or the other way round."""
    x = op.inputs[0].detach()
    if op.name in _LOG_PROBABILITIES and x.max() > 1e-2:
        squashed = made.name in ("softmax", "sigmoid")
        message = (
            f"`{op.name}` at {op.site.line} expects log-probabilities, which are never above 0, but it gets "
            f"{'probabilities' if squashed else 'raw scores'} that range {_span(x)}."
        )
        fix = f"Use log_softmax instead of {made.name}." if squashed else "Apply log_softmax to the scores first."
        ends = [(made.line, "The values are made here."), (call.layer or op.site.line, "The loss is chosen here.")]
        if op.name == "nll_loss" and not squashed:
            ends, fix = ends[::-1], "Use CrossEntropyLoss, or apply log_softmax to the scores first."
        gathers = op.name == "nll_loss" and op.kwargs.get("reduction") == "none" and not call.layer
        return Cause(_CODE, ends[0][0], message, fix, ends[1], sure=not gathers)
    if op.name == "kl_div" and not op.kwargs.get("log_target") and op.inputs[1].min() < -1e-3:
        message = f"The target of `kl_div` must be probabilities, but its values range {_span(op.inputs[1])}."
        other = other_line(_producer(call.inputs[1]), "The target is made here.")
        fix = "Apply softmax to the target. If it holds log-probabilities, pass log_target=True."
        return Cause(_CODE, op.site.line, message, fix, other)
    return None


def _after_a_layer(activation: Call) -> bool:
    """Whether an activation is the model's last, and not part of a cell."""
    before = _producer(activation.inputs[0])
    return before is not None and bool(before.weights)


def _in_range(op: Op, call: Call, made: Call) -> Cause | None:
    """The last activation cannot reach the targets."""
    if made.name not in _RANGES or len(op.inputs) < 2 or not made.inputs or not _after_a_layer(made):
        return None
    (low, high), target = _RANGES[made.name], op.inputs[1].detach()
    outside = float(((target < low - 0.1) | (target > high + 0.1)).float().mean())
    if not outside > 0.3:
        return None
    message = (
        f"This `{made.name}` keeps the predictions between {low:g} and {high:g}, but the targets at {op.site.line} "
        f"range {_span(target)}. So {outside:.0%} of the targets are out of reach."
    )
    fix = "Remove the activation, or scale the targets into its range."
    return Cause(_CODE, made.line, message, fix, sure=outside > 0.6)
