"""Gradients that explode, over updates or on their way back through time."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..observe.check import Check
from ..observe.graph import Backward
from ..observe.run import Run, Update
from ..observe.sites import Site
from ..observe.weights import Weight, gradient_norm, norm


@dataclass
class _Start:
    """The gradient norm, loss and weight norm of the first updates at one site.

    Attributes:
        record: The loss at its last doubling. `doublings` counts how often it has doubled.
    """

    gradient: float
    loss: float
    weights: float
    record: float
    doublings: int = 0


class Explosion(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.starts: dict[Site, _Start] = {}
        self.loss = 0.0
        self.looped = 0

    def on_backward(self, backward: Backward) -> None:
        if backward.accumulates:
            self.loss, self.looped = abs(backward.loss_value() or 0.0), backward.loss.reused_weights

    def on_update(self, update: Update) -> None:
        weights = list(self.run.weights.among(update.weights))
        size = None if self.findings else gradient_norm(weights)
        if not size:
            return
        if math.isfinite(size) and math.isfinite(self.loss):
            evidence = self._growth(update, weights, size)
        else:
            evidence = self._overflow(update, weights)
        if evidence:
            largest = max(weights, key=lambda weight: gradient_norm([weight]) or 0)
            where = f", and the largest part is that of `{largest.name}`" if math.isfinite(size) else ""
            message = f"At update {self.run.updates + 1}, the norm of the gradient is {size:.3g}{where}. {evidence}"
            fix = "Clip the gradients before this step (nn.utils.clip_grad_norm_), or lower the learning rate."
            consequences = ("not-finite", "gradient-fades-over-updates", "units-saturated")
            self.report("gradient-explodes", "warning", update.site.line, message, fix, consequences)

    def _growth(self, update: Update, weights: list[Weight], size: float) -> str | None:
        loss, start = self.loss, self.starts.get(update.site)
        if start is None:
            start = self.starts[update.site] = _Start(size, loss, _size(weights), loss)
        if update.optimizer and update.optimizer.steps < 2 and size < 100 * start.gradient:  # the first may be small
            start.gradient, start.loss = max(start.gradient, size), max(start.loss, loss)
        if loss > 2 * start.record:
            start.record, start.doublings = loss, start.doublings + 1
        # One jump to a moderate size is more likely caused by the data, for example by the first reward.
        if loss and size > max(1e3 * start.gradient, 100 if start.doublings > 2 else 1e6) and loss > 100 * start.loss:
            return (
                f"The norm began at {start.gradient:.3g}, and the loss has grown from {start.loss:.3g} to {loss:.3g}."
            )
        # Large targets make the gradient large too, but the loss larger still.
        if self.looped and loss and size > min(1e5 * max(loss, 1), max(1e7, loss)):
            return f"That is larger than the loss, {loss:.3g}: the recurrence amplifies the gradient at each time step."
        return None

    def _overflow(self, update: Update, weights: list[Weight]) -> str | None:
        start, now = self.starts.get(update.site), _size(weights)
        factor = 10 if self.run.updates < 10 else 100  # weights may well grow tenfold in a long, healthy run
        if start and start.weights and factor * start.weights < now < math.inf:
            return f"The earlier updates increased the norm of the weights from {start.weights:.3g} to {now:.3g}."
        return None


def _size(weights: list[Weight]) -> float:
    return norm(weight.tensor() for weight in weights) or 0.0
