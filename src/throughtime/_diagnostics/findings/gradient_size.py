"""Gradients that explode, or that fade from one update to the next as the units saturate."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from ..observe.graph import Backward
from ..observe.ops import RECURRENT, Op, Recurrence
from ..observe.run import Check, Run, Update
from ..observe.sites import Line, Site
from ..observe.trend import Trend
from ..observe.weights import Weight


def _norm(weights: list[Weight]) -> float | None:
    gradients = [grad for weight in weights if (grad := weight.grad) is not None and grad.layout == torch.strided]
    norms = [float(norm) for norm in torch._foreach_norm([g.detach() for g in gradients])] if gradients else []
    return math.hypot(*norms) if norms else None


class Explosion(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.first: dict[Site, tuple[float, float]] = {}
        self.loss = math.nan
        self.looped = 0
        self.records: dict[Site, tuple[float, int]] = {}  # the highest loss, and how often it has doubled

    def on_backward(self, backward: Backward) -> None:
        if backward.accumulates:
            scalar = len(backward.roots) == 1 and backward.roots[0].numel() == 1 and not backward.roots[0].is_meta
            self.loss, self.looped = abs(backward.roots[0].item()) if scalar else math.nan, backward.loss.looped

    def on_update(self, update: Update) -> None:
        weights = list(self.run.weights.among(update.weights))
        norm = None if self.findings or not math.isfinite(self.loss) else _norm(weights)
        if not norm or math.isnan(norm):
            return
        usual, usual_loss = self.first.setdefault(update.site, (norm, self.loss))
        if update.trainer and update.trainer.steps < 2 and norm < 100 * usual:  # the very first may be unusually small
            self.first[update.site] = max(usual, norm), max(usual_loss, self.loss)
        record, doublings = self.records.get(update.site, (self.loss, 0))
        if self.loss >= 2 * record or update.site not in self.records:
            self.records[update.site] = record, doublings = self.loss, doublings + 1
        # A single leap, to a size that is not absurd, is more likely in the data: the first reward, for instance.
        diverges = norm > 1e3 * usual and self.loss > 100 * usual_loss and norm > (100 if doublings > 3 else 1e6)
        through_time = bool(self.looped) and norm > 1e5 * max(self.loss, 1)
        if not (diverges or through_time):
            return
        largest = max(weights, key=lambda weight: _norm([weight]) or 0)
        message = (
            f"The gradient's norm is {norm:.3g} at update {self.run.updates + 1}, most of it in `{largest.name}`. "
        )
        if diverges:
            message += f"It began at {usual:.3g}, and the loss has gone from {usual_loss:.3g} to {self.loss:.3g}."
        else:
            message += f"The loss is only {self.loss:.3g}: the recurrence multiplies the gradient at each step back."
        fix = "Clip the gradients before this step (nn.utils.clip_grad_norm_), or lower the learning rate."
        self.report(
            "gradient-explodes",
            "warning",
            update.site.line,
            message,
            fix,
            ("not-finite", "gradient-fades-over-updates"),
        )


@dataclass
class _Units:
    line: Line
    op: str
    weights: int
    iteration: int = 0
    calls: int = 0
    before: int = 0  # the calls in the iteration before
    recurrent: bool = False
    share: float = 0.0
    largest_input: float = 0.0
    saturated: Trend = field(default_factory=Trend)


class Saturation(Check):
    ops = (RECURRENT - {"rnn_relu", "rnn_relu_cell"}) | {"tanh", "sigmoid"}

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.units: dict[Site, _Units] = {}
        self.loss, self.norm = Trend(), Trend()
        self.optimizer: Line | None = None

    def on_op(self, op: Op) -> None:
        if not op.graph or op.site.managed:
            return
        units = self.units.get(op.site)
        if units is None:
            units = self.units[op.site] = _Units(op.site.line, op.name, op.origin.weights)
        if units.iteration != self.run.iteration:
            if units.calls:
                units.saturated.add(units.share)
            units.iteration, units.calls, units.before = self.run.iteration, 0, units.calls
        units.calls += 1
        # Late steps saturate first. Look at a call numbered by a power of two, the last that is likely to come.
        if units.calls & (units.calls - 1) or 2 * units.calls <= units.before:
            return
        if op.outputs[0].is_meta or not op.outputs[0].numel():
            return
        y = op.outputs[0].detach().float()
        if op.name == "sigmoid":
            y = 2 * y - 1
        pinned = y.abs() > 0.99
        # In an LSTM a closed output gate gives 0, and a single write to the cell tanh(1). All small is no sign of it.
        if op.name.startswith("lstm") and y.abs().max() > 0.7:
            pinned |= (y.abs() < 1e-3) | ((y.abs() - math.tanh(1)).abs() < 2e-3)
        units.recurrent |= op.name in RECURRENT or bool(op.origin.looped)
        units.share = pinned.float().mean().item()
        if units.saturated.count == 0 and op.name in RECURRENT:
            units.largest_input = Recurrence.of(op).x.detach().abs().max().item()

    def on_backward(self, backward: Backward) -> None:
        if backward.accumulates and len(backward.roots) == 1 and not backward.roots[0].is_meta:
            given = backward.gradients or (backward.roots if backward.roots[0].numel() == 1 else [])
            if given:
                self.loss.add(given[0].detach().float().norm().item())

    def on_update(self, update: Update) -> None:
        self.optimizer = (update.trainer and update.trainer.line) or update.site.line
        behind = 0
        for units in self.units.values():
            behind |= units.weights if units.saturated.count < 5 or units.share > 0.5 else 0
        norm = _norm(list(self.run.weights.among(update.weights & behind)))
        if norm is not None:
            self.norm.add(norm)

    def on_end(self) -> None:
        if (
            self.norm.count < 8
            or self.loss.count < 8
            or not self.loss.end > 0.5 * self.loss.start
            or not self.optimizer
        ):
            return
        for site, units in self.units.items():
            share = units.saturated
            if not site.reached or share.count < 8 or share.end < 0.8:
                continue
            figures = (
                f"{share.end:.0%} of the outputs of `{units.op}` at {units.line} are pinned at their limits, where the "
                f"derivative is zero. Over {self.run.updates} updates the gradient's norm went {self.norm} and the "
                f"loss {self.loss}. This is a matter of updates, not of lags: a longer window will not help."
            )
            if share.early[0] > 0.6:
                scale = f" Its input reaches {units.largest_input:.3g}." if units.largest_input > 10 else ""
                sure, line = (units.recurrent and units.op != "sigmoid") or self.norm.end < 1e-6, units.line
                message = f"The units are saturated from the first iteration on.{scale} {figures}"
                fix = "Standardise the inputs, and check the scale of the initial weights."
            else:
                sure, line = self.norm.end < 0.1 * self.norm.early[0], self.optimizer
                message = f"The units saturate as training goes on. {figures}"
                fix = (
                    "Lower the learning rate, and check that the targets lie within the range that the units can reach."
                )
            sure = sure and (share.end > 0.95 or self.loss.end > 0.8 * self.loss.start)
            explains = ("gradient-fades-over-lags",)
            self.report("gradient-fades-over-updates", "warning" if sure else "note", line, message, fix, explains)
            return
