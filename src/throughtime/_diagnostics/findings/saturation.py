"""Gradients that fade from one update to the next as the units saturate."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from ..observe.check import Cause, Check
from ..observe.graph import Backward
from ..observe.ops import RECURRENT, Op, recurrence
from ..observe.run import Run, Update
from ..observe.sites import Line, Site
from ..observe.trend import Trend
from ..observe.weights import gradient_norm
from ..trace.calls import JOINS, MOVES, source_of

_SLOWER = "Lower the learning rate, and check that the units can reach the range of the targets."
_CONSEQUENCES = ("gradient-fades-over-lags", "weight-unused")


@dataclass
class _Units:
    """The activation function or recurrent layer at one site.

    Attributes:
        share: The fraction of its outputs that were saturated at the last look. `saturated` follows it over the run.
    """

    line: Line
    op: str
    weights: int
    iteration: int = 0
    calls: int = 0
    before: int = 0  # the calls in the iteration before
    recurrent: bool = False
    share: float = 0.0
    largest_input: float = 0.0
    width: int = 0
    input_norm: float = 0.0  # of one step of one row
    source: Line | None = None  # of the input
    saturated: Trend = field(default_factory=Trend)


class Saturation(Check):
    ops = (RECURRENT - {"rnn_relu", "rnn_relu_cell"}) | {"tanh", "sigmoid"}

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.units: dict[Site, _Units] = {}
        self.loss, self.norm = Trend(), Trend()
        self.optimizer: Line | None = None
        self.outside: Line | None = None  # where an outside gradient is given; its norm then stands for the loss

    def on_op(self, op: Op) -> None:
        if not op.graph or op.site.opaque:
            return
        units = self.units.get(op.site)
        if units is None:
            units = self.units[op.site] = _Units(op.site.line, op.name, op.origin.weights)
        if units.iteration != self.run.iteration:
            if units.calls:
                units.saturated.add(units.share)
            units.iteration, units.calls, units.before = self.run.iteration, 0, units.calls
        units.calls += 1
        # Late steps saturate first, so look at a late one: the last call whose number is likely to be a power of two.
        if units.calls & (units.calls - 1) or 2 * units.calls <= units.before:
            return
        if op.outputs[0].is_meta or not op.outputs[0].numel():
            return
        y = op.outputs[0].detach().float()
        if op.name == "sigmoid":
            y = 2 * y - 1
        pinned = y.abs() > 0.99
        # A saturated LSTM also puts out 0 (a closed output gate) and tanh(1) (a cell that was written once). But
        # outputs that are all small are no sign of saturation.
        if op.name.startswith("lstm") and y.abs().max() > 0.7:
            pinned |= (y.abs() < 1e-3) | ((y.abs() - math.tanh(1)).abs() < 2e-3)
        units.recurrent |= op.name in RECURRENT or bool(op.origin.reused_weights)
        units.share = pinned.float().mean().item()
        if units.saturated.count == 0 and op.name in RECURRENT:
            x = recurrence(op).x.detach().float()
            units.largest_input, units.width, units.input_norm = (
                x.abs().max().item(),
                x.shape[-1],
                x.norm(dim=-1).mean().item(),
            )
            made = source_of(op.call.inputs[0], MOVES | JOINS).call if op.call else None
            units.source = made.line if made else None

    def on_backward(self, backward: Backward) -> None:
        push = backward.loss_value() if backward.outside is None else backward.outside
        if backward.accumulates and push is not None:
            self.loss.add(push)
            self.outside = backward.site.line if backward.outside is not None else None

    def on_update(self, update: Update) -> None:
        self.optimizer = (update.optimizer and update.optimizer.line) or update.site.line
        behind = 0
        for units in self.units.values():
            behind |= units.weights if units.saturated.count < 5 or units.share > 0.5 else 0
        norm = gradient_norm(self.run.weights.among(update.weights & (-1 if self.outside else behind)))
        if norm is not None:
            self.norm.add(norm)

    def on_end(self) -> None:
        loss, norm = self.loss, self.norm
        if norm.count < 8 or loss.count < 8 or not loss.early[0] > 0 or not self.optimizer:
            return
        # A model that has solved its task saturates too, but its loss falls as far as its gradient does.
        left = loss.end / (min(loss.early[0], loss.start) if loss.start > 0 else loss.early[0])  # the loss's share
        dead = left > 0.01 and norm.end <= 1e-3 * norm.early[0] * min(left, 1)
        dead |= self.outside is not None and left > 0.3 and norm.end <= 1e-2 * max(norm.early)
        start = max(norm.early) if dead else norm.early[0]
        push = "The norm of the outside gradient" if self.outside else "The loss"
        figures = (
            f"Over {self.run.updates} updates, the norm of the weights' gradient went from {start:.3g} to "
            f"{norm.end:.3g}. {push} went from {loss.early[0]:.3g} to {loss.end:.3g}."
        )
        reached = [units for site, units in self.units.items() if site.reached and units.saturated.count >= 8]
        for units in sorted(reached, key=lambda units: -units.saturated.end):
            share = units.saturated
            flooded = share.early[0] > 0.6 and units.largest_input > 30 and left > 0.05
            if (share.end >= 0.8 and left > 0.5) or (share.end >= 0.5 and (flooded or dead)) or (dead and self.outside):
                cause = self._explain(units, self.optimizer, figures, dead)
                sure = cause.sure and (dead or flooded or share.end > 0.95 or left > 0.8)
                self.add(cause, "warning" if sure else "note", _CONSEQUENCES)
                return
        if dead and self.outside:
            message = (
                "The gradient that you compute outside autograd stays large, but less and less of it reaches the "
                f"weights. {figures}"
            )
            self.report("gradient-fades-over-updates", "warning", self.outside, message, _SLOWER, _CONSEQUENCES)

    def _explain(self, units: _Units, optimizer: Line, figures: str, dead: bool) -> Cause:
        share, norm = units.saturated, self.norm
        code = "gradient-fades-over-updates" if dead or norm.end < 0.5 * norm.early[0] else "units-saturated"
        if share.end >= 0.2:
            pinned = (
                f"{share.end:.0%} of the outputs of `{units.op}` at {units.line} are stuck at the limits of their range"
            )
            figures = f"{pinned}, where the derivative is almost zero. {figures}"
        figures += " The length of the sequences is not the cause, so a longer window will not help."
        wide = units.width >= 1000 and units.input_norm > 10
        scaling = (
            f"Scale the inputs down. Each step has {units.width} input features, with a norm of "
            f"{units.input_norm:.3g}, so even small weights saturate the gates. Standardise the features, and divide "
            "them by the square root of their number."
        )
        if share.early[0] > 0.6:
            large = units.largest_input > 10
            scale = f" Their input reaches {units.largest_input:.3g}." if large else ""
            message = f"The units are saturated from the first iteration on.{scale} {figures}"
            fix = scaling if wide else "Standardise the inputs, and check the scale of the initial weights."
            other = (units.source, "The input is made here.") if units.source and large else None
            sure = dead or (units.recurrent and units.op != "sigmoid") or norm.end < 1e-6
            return Cause(code, units.line, message, fix, other, sure)
        message = f"The units saturate as training goes on. {figures}"
        sure = dead or (units.recurrent and norm.end < 0.1 * norm.early[0])
        if wide:
            other = self.outside or optimizer, "The updates come from here."
            return Cause(code, units.line, message, f"{scaling} {_SLOWER}", other, sure)
        return Cause(code, optimizer, message, _SLOWER, None, sure)
