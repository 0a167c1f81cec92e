"""Zeroing, backward, clipping and the step, in the wrong order or missing."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import torch

from ..observe import source
from ..observe.graph import Backward
from ..observe.run import Action, Check, Run, Update
from ..observe.sites import Site
from ..observe.weights import Weight

_HEALTH = ("gradient-explodes", "gradient-fades-over-updates", "gradient-fades-over-lags", "not-finite")


def _holds_gradient(weight: Weight) -> bool:
    grad = weight.grad
    return grad is not None and (grad.layout != torch.strided or bool(grad.any()))


class NeverZeroed(Check):
    """A step uses gradients that the previous step has used already."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.used = 0  # weights whose gradient a step has used, and that nobody has cleared since
        self.added: dict[int, Site] = {}
        self.cleared: dict[int, Site] = {}
        self.repeats: Counter[Site] = Counter()

    def on_gradient(self, weight: Weight, action: Action, site: Site) -> None:
        if action in ("clear", "write") and (action == "clear" or weight.bit not in self.added):
            self.used &= ~weight.bit
            self.added.pop(weight.bit, None)
            self.cleared[weight.bit] = site

    def on_backward(self, backward: Backward) -> None:
        for weight in self.run.weights.among(self.used & backward.weights if backward.accumulates else 0):
            if _holds_gradient(weight):
                self.added[weight.bit] = backward.site
            else:
                self.used &= ~weight.bit
                self.added.pop(weight.bit, None)

    def on_update(self, update: Update) -> None:
        weights = self.run.weights
        dirty = sum(bit for bit in self.added if bit & update.weights)
        self.repeats[update.site] += bool(dirty)
        if dirty and self.repeats[update.site] == 2:
            first = dirty & -dirty
            message = (
                f"The gradients of {weights.listed(dirty)} are not zeroed between updates. Update "
                f"{self.run.updates + 1} at {update.site.line} uses the sum of the new gradient and the earlier ones."
            )
            line, fix = self.added[first].line, "Call optimizer.zero_grad() once per update, before backward()."
            if (rare := self.cleared.get(first)) and source.in_loop(rare.line):
                line, fix = rare.line, "Move this into the loop that steps, so that it runs once per update."
            self.report("never-zeroed", "warning", line, message, fix, _HEALTH)
        self.added = {bit: site for bit, site in self.added.items() if not bit & update.weights}
        self.used |= sum(w.bit for w in weights.among(update.weights) if w.lasting or update.trainer is None)


@dataclass
class _Pending:
    """The gradients from one site that no step has used yet."""

    weights: int
    read: bool = False


class GradientDiscarded(Check):
    """All that a backward pass computed is zeroed before any step uses it."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.pending: dict[Site, _Pending] = {}
        self.passes: Counter[Site] = Counter()
        self.lost: Counter[tuple[Site, Site]] = Counter()
        self.names: dict[Site, int] = {}
        self.wiped: dict[int, Site] = {}  # weights whose fresh gradient was zeroed, since their last step
        self.fresh = 0
        self.empty_steps: Counter[tuple[Site, Site]] = Counter()

    def on_backward_done(self, backward: Backward) -> None:
        if not backward.accumulates:
            return
        weights = list(self.run.weights.among(backward.weights))
        held = sum(weight.bit for weight in weights if weight.trainers)
        self.fresh |= held
        self.passes[backward.site] += 1
        # A pass that also gives an input its gradient may be there for that alone.
        if held and len(backward.leaves) <= sum(weight.lasting for weight in weights):
            self.pending[backward.site] = _Pending(held)
            self.names[backward.site] = held

    def on_gradient(self, weight: Weight, action: Action, site: Site) -> None:
        if action == "clear" and self.fresh & weight.bit:
            self.fresh &= ~weight.bit
            self.wiped[weight.bit] = site
        for origin, pending in list(self.pending.items()):
            if pending.weights & weight.bit:
                pending.read |= action == "read"
                if action == "clear":
                    pending.weights &= ~weight.bit
                    if not pending.weights:
                        del self.pending[origin]
                        self.lost[origin, site] += not pending.read

    def on_update(self, update: Update) -> None:
        self.pending = {site: left for site, left in self.pending.items() if not left.weights & update.weights}
        wiped = [site for bit, site in self.wiped.items() if bit & update.weights]
        self.wiped = {bit: site for bit, site in self.wiped.items() if not bit & update.weights}
        weights = self.run.weights
        if wiped and not self.fresh & update.weights and not any(map(_holds_gradient, weights.among(update.weights))):
            self.empty_steps[update.site, wiped[0]] += 1
            count = self.empty_steps[update.site, wiped[0]]
            if update.trainer and count > update.trainer.steps / 2:
                message = (
                    f"This zeroes the gradients after backward() and before the step at {update.site.line}, which "
                    f"finds none. {weights.listed(update.weights)} learn nothing."
                )
                fix = "Use the order zero_grad(), backward(), step()."
                self.report("gradient-discarded", "warning", wiped[0].line, message, fix, _HEALTH)
        self.fresh &= ~update.weights

    def on_end(self) -> None:
        for (origin, site), count in self.lost.items():
            if count < 2 or count < 0.4 * self.passes[origin]:
                continue
            weights = self.run.weights
            message = (
                f"This zeroes gradients that no step has used: {count} of the {self.passes[origin]} backward passes "
                f"at {origin.line} were lost to {weights.listed(self.names[origin])}."
            )
            if any(weight.trained for weight in weights.among(self.names[origin])) or self.findings:
                line, fix = site.line, "Zero the gradients only after a step, not between the passes that it sums."
            else:
                line, fix = origin.line, "Call optimizer.step() after this backward pass."
                message = f"No step follows this. At {site.line}: {message[0].lower()}{message[1:]}"
            self.report("gradient-discarded", "warning", line, message, fix, _HEALTH)


class ClipMisplaced(Check):
    """Gradients are clipped where it changes nothing."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.fresh = 0
        self.stepped = 0
        self.effective = 0
        self.clips: dict[Site, tuple[int, bool]] = {}

    def on_backward_done(self, backward: Backward) -> None:
        if backward.accumulates:
            self.fresh |= backward.weights

    def on_update(self, update: Update) -> None:
        self.fresh &= ~update.weights
        self.stepped |= update.weights

    def on_gradient(self, weight: Weight, action: Action, site: Site) -> None:
        if action == "clear":
            self.stepped &= ~weight.bit
        elif action == "write":
            self.fresh |= weight.bit
        elif action == "clip":
            self.effective |= self.fresh & weight.bit
            self.clips[site] = self.clips.get(site, (0, False))[0] | weight.bit, bool(self.stepped & weight.bit)

    def on_end(self) -> None:
        for site, (weights, after_step) in self.clips.items():
            learning = sum(weight.bit for weight in self.run.weights.among(weights) if weight.gradients)
            if learning and not weights & self.effective and self.run.updates:
                when = "after the step has used them" if after_step else "before backward() has computed them"
                message = (
                    f"The gradients of {self.run.weights.listed(learning)} are clipped {when}. All "
                    f"{self.run.updates} updates were made with unclipped gradients."
                )
                self.report(
                    "clip-misplaced", "warning", site.line, message, "Clip between backward() and step().", _HEALTH
                )
