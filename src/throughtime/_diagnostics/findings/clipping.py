"""Gradients are clipped at a point in the loop where clipping has no effect."""

from __future__ import annotations

from ..observe.check import VANISHING_OR_EXPLODING, Check
from ..observe.graph import Backward
from ..observe.run import Action, Run, Update
from ..observe.sites import Site
from ..observe.weights import Weight


class ClipMisplaced(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.fresh = 0  # weights with a gradient that no step has used yet
        self.stepped = 0  # weights with a gradient that a step has used, and that has not been zeroed since
        self.effective = 0  # weights whose gradient was clipped in time at least once
        self.step: Site | None = None
        # Used gradients that were scaled by hand. That is clipping if they are then zeroed, and momentum otherwise.
        self.scaled: dict[int, Site] = {}
        self.clips: dict[Site, tuple[int, bool]] = {}  # the weights clipped at a site, and whether after the step
        self.empty: Site | None = None  # a clipping that was given no gradients

    def on_empty_clip(self, site: Site) -> None:
        self.empty = site

    def on_backward_done(self, backward: Backward) -> None:
        if backward.accumulates:
            hidden = any(node.name() == "CheckpointFunctionBackward" for node, _ in backward.nodes)
            self.fresh |= -1 if hidden else backward.weights
            self.scaled.clear()

    def on_update(self, update: Update) -> None:
        self.fresh &= ~update.weights
        self.stepped |= update.weights
        self.step = update.site

    def on_gradient(self, weight: Weight, action: Action, site: Site) -> None:
        if action == "clear":
            if scaling := self.scaled.pop(weight.bit, None):
                self._note(weight, scaling)
            self.stepped &= ~weight.bit
        elif action == "write":
            self.fresh |= weight.bit
        elif action == "scale" and weight.bit & self.stepped & ~self.fresh:
            self.scaled[weight.bit] = site
        elif action == "clip":
            self.effective |= self.fresh & weight.bit
            self._note(weight, site)

    def _note(self, weight: Weight, site: Site) -> None:
        self.clips[site] = self.clips.get(site, (0, False))[0] | weight.bit, bool(self.stepped & weight.bit)

    def on_end(self) -> None:
        if self.empty and not self.clips and self.run.updates > 1 and self.run.iteration > 1:
            message = (
                f"This clipping is given no weights that have a gradient, so all {self.run.updates} updates were made "
                "with unclipped gradients."
            )
            fix = (
                "Call model.parameters() again here, or keep the parameters in a list. An iterator is empty once the "
                "optimizer has read it."
            )
            self.report("clip-misplaced", "warning", self.empty.line, message, fix, VANISHING_OR_EXPLODING)
        for site, (weights, after_step) in self.clips.items():
            learning = sum(weight.bit for weight in self.run.weights.among(weights) if weight.gradients)
            if learning and not weights & self.effective and self.step:
                when = "after the step has used them" if after_step else "after they are zeroed and before backward()"
                message = (
                    f"The gradients of {self.run.weights.listed(learning)} are clipped {when}. All "
                    f"{self.run.updates} updates were made with unclipped gradients."
                )
                line, fix = site.apart_from(self.step)[0], "Clip the gradients after backward() and before step()."
                self.report("clip-misplaced", "warning", line, message, fix, VANISHING_OR_EXPLODING)
