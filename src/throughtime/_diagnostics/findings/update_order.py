"""`zero_grad()`, `backward()` and `step()` are in the wrong order, or one of them is missing."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import torch

from ..observe.check import VANISHING_OR_EXPLODING, Check
from ..observe.graph import Backward
from ..observe.ops import Op
from ..observe.run import Action, Run, Update
from ..observe.sites import Site
from ..observe.weights import Weight
from ..report import Severity


def _holds_gradient(weight: Weight) -> bool:
    grad = weight.grad
    return grad is not None and (grad.layout != torch.strided or bool(grad.any()))


class NeverZeroed(Check):
    """A step uses gradients that the previous step has used already."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.used = 0  # weights whose gradient a step has used, and that nobody has cleared since
        self.added: dict[int, Site] = {}  # by a weight's bit, the backward pass that added to its used gradient
        self.cleared: dict[int, Site] = {}  # by a weight's bit, where its gradient was last zeroed
        self.repeats: Counter[Site] = Counter()
        self.found: list[tuple[int, Site, str]] = []

    def on_gradient(self, weight: Weight, action: Action, site: Site) -> None:
        if action == "clear" or (action in ("write", "scale") and weight.bit not in self.added):
            self.used &= ~weight.bit
        if action == "clear":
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
            self.found.append((first, self.added[first], message))
        self.added = {bit: site for bit, site in self.added.items() if not bit & update.weights}
        self.used |= sum(w.bit for w in weights.among(update.weights) if w.persistent or update.optimizer is None)

    def on_end(self) -> None:
        for bit, backward, message in self.found:
            line, fix = backward.line, "Call optimizer.zero_grad() once per update, before backward()."
            rare = self.cleared.get(bit)
            if (
                rare
                and rare.line not in backward.lines
                and rare.line.function in {line.function for line in backward.lines}
            ):
                line, fix = (
                    rare.line,
                    "Move this line into the loop that calls step(), so that it runs once per update.",
                )
            self.report("never-zeroed", "warning", line, message, fix, VANISHING_OR_EXPLODING)


@dataclass
class _Passes:
    """The backward passes at one site."""

    weights: int = 0
    pending: int = 0  # weights whose gradient from here no step has used yet, and nothing has looked at
    count: int = 0
    lost: int = 0  # how many of them had their gradients zeroed unused
    wiper: Site | None = None  # where that last happened
    lost_at: int = -1  # how many updates there had been by then
    gaps: int = 0  # in how many of the intervals between updates it happened
    steps: Counter[Site] = field(default_factory=Counter)  # the later updates of its weights


class GradientDiscarded(Check):
    """All that a backward pass computed is zeroed before any step uses it."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.passes: dict[Site, _Passes] = {}
        self.wiped: dict[int, Site] = {}  # weights whose fresh gradient was zeroed, since their last step
        self.fresh = 0
        self.empty_steps: Counter[tuple[Site, Site]] = Counter()
        self.last: Site | None = None
        self.early: set[Site] = set()  # steps that came before the first backward pass

    def on_backward_done(self, backward: Backward) -> None:
        if not backward.accumulates:
            return
        weights = list(self.run.weights.among(backward.weights))
        held = sum(weight.bit for weight in weights if weight.optimizers)
        self.fresh |= held
        passes = self.passes.setdefault(backward.site, _Passes())
        passes.count += 1
        # A pass that also gives an input its gradient may be there for that alone.
        if held and len(backward.leaves) <= sum(weight.persistent for weight in weights):
            passes.weights = passes.pending = held

    def on_gradient(self, weight: Weight, action: Action, site: Site) -> None:
        if action == "clear" and self.fresh & weight.bit:
            self.fresh &= ~weight.bit
            self.wiped[weight.bit] = site
        for passes in self.passes.values():
            if not passes.pending & weight.bit or action == "clip":
                continue
            # Code that reads a gradient before zeroing it, as a GradScaler does, may have a reason to drop it.
            passes.pending = passes.pending & ~weight.bit if action == "clear" else 0
            if action == "clear" and not passes.pending:
                passes.gaps += passes.lost_at != self.run.updates
                passes.lost, passes.wiper, passes.lost_at = passes.lost + 1, site, self.run.updates

    def on_update(self, update: Update) -> None:
        for passes in self.passes.values():
            passes.pending = 0 if passes.pending & update.weights else passes.pending
            if passes.weights & update.weights:
                passes.steps[update.site] += 1
        self.last = update.site
        if self.run.iteration == 1:
            self.early.add(update.site)
        wiped = [site for bit, site in self.wiped.items() if bit & update.weights]
        self.wiped = {bit: site for bit, site in self.wiped.items() if not bit & update.weights}
        weights = self.run.weights
        if wiped and not self.fresh & update.weights and not any(map(_holds_gradient, weights.among(update.weights))):
            self.empty_steps[update.site, wiped[0]] += 1
            if update.optimizer and self.empty_steps[update.site, wiped[0]] > update.optimizer.steps / 2:
                line = update.site.line if update.site in self.early else wiped[0].apart_from(update.site)[0]
                message = (
                    f"The gradients are zeroed at {wiped[0].line}, after backward() and before the step at "
                    f"{update.site.line}. So the step has no gradients to use, and {weights.listed(update.weights)} "
                    "cannot learn."
                )
                fix = "Use the order zero_grad(), backward(), step()."
                self.report("gradient-discarded", "warning", line, message, fix, VANISHING_OR_EXPLODING)
        self.fresh &= ~update.weights

    def on_end(self) -> None:
        for site, passes in self.passes.items() if not self.findings else ():
            if passes.wiper is None or passes.lost < max(2, 0.4 * passes.count):
                continue
            weights = self.run.weights
            message = (
                f"The gradients are zeroed at {passes.wiper.line} before any step has used them. So {passes.lost} of "
                f"the {passes.count} backward passes at {site.line} had no effect on {weights.listed(passes.weights)}."
            )
            if not any(weight.trained for weight in weights.among(passes.weights)):
                fix = "Call optimizer.step() after this backward pass."
                self.report("gradient-discarded", "warning", site.line, message, fix, VANISHING_OR_EXPLODING)
            elif passes.lost < passes.count or passes.gaps > 1:  # otherwise a warm-up, or a study of the trained model
                # Skipped steps and a trial pass for each new model lose passes too, but not ahead of every step.
                steps = passes.count - passes.lost or min(passes.steps.values(), default=0)
                regular = passes.gaps >= 0.75 * steps
                fix = (
                    "Zero the gradients only after a step, not between the backward passes that the step should add up."
                )
                self.report("gradient-discarded", "warning" if regular else "note", passes.wiper.line, message, fix)
        if self.last and not self.findings:
            self._report_idle(self.last)

    def _report_idle(self, step: Site) -> None:
        weights = self.run.weights
        idle = [w for w in weights.all if w.gradients > 2 and w.optimizers and not w.trained and not w.evaluating]
        if idle:
            made = idle[0].optimizers[-1].line
            message = (
                f"{weights.listed(sum(weight.bit for weight in idle))} got gradients in {idle[0].gradients} backward "
                f"passes, but their optimizer{f', made at {made},' if made else ''} never stepped."
            )
            severity: Severity = "warning" if self.run.ending == "finished" else "note"  # it may have stepped later
            self.report("gradient-discarded", severity, step.line, message, "Call step() on that optimizer too.")


class BackwardMissing(Check):
    """Forward passes and steps take turns, and no backward pass ever runs."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.used = 0  # weights that a graph was built on since the last update
        self.empty: Counter[Site] = Counter()

    def on_op(self, op: Op) -> None:
        self.used |= op.origin.own_weights

    def on_update(self, update: Update) -> None:
        # An optimizer of the user's own may need no gradients.
        stock = update.optimizer is not None and hasattr(torch.optim, update.optimizer.name)
        if stock and self.run.iteration == 1 and self.used & update.weights:
            self.empty[update.site] += all(weight.grad is None for weight in self.run.weights.among(update.weights))
        self.used = 0

    def on_end(self) -> None:
        for site, count in self.empty.most_common(1) if self.run.iteration == 1 else ():
            if count > 1:
                message = (
                    f"This step followed a forward pass {count} times, but never had gradients to use, because "
                    "backward() never ran."
                )
                fix = "Call loss.backward() before the step."
                self.report("gradient-discarded", "warning", site.line, message, fix, ["evaluation-holds-graph"])
