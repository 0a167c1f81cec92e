"""A loss compares its prediction with a target of another shape."""

from __future__ import annotations

from dataclasses import dataclass

from ..observe import names
from ..observe.graph import Backward
from ..observe.ops import Op
from ..observe.origins import Mark
from ..observe.run import Check, Run
from ..observe.sites import Site

_LOSSES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss"})


@dataclass(frozen=True, eq=False)
class _Broadcast(Mark):
    message: str
    sure: bool


class LossBroadcasts(Check):
    ops = _LOSSES | {"sub", "mul", "unsqueeze", "__getitem__"}

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.marks: dict[Site, _Broadcast] = {}
        self.widening: set[Site] = set()  # operations that add an axis

    def on_op(self, op: Op) -> None:
        if op.name in ("unsqueeze", "__getitem__"):
            if op.outputs and op.outputs[0].dim() > op.inputs[0].dim():
                self.widening.add(op.site)
            return
        if not op.graph or len(op.inputs) < 2 or op.inputs[0].is_nested or op.inputs[0].shape == op.inputs[1].shape:
            return
        a, b = op.inputs[:2]
        pairs = 1
        for sizes in zip([*a.shape[::-1], *[1] * b.dim()], [*b.shape[::-1], *[1] * a.dim()], strict=True):
            pairs *= max(sizes)
        if pairs == min(a.numel(), b.numel()) or min(a.numel(), b.numel()) == 1:
            return
        widened = False
        if op.name not in _LOSSES:
            # By hand, only a trailing axis of size 1 that was not put there for this purpose is suspect.
            longer, shorter = (a, b) if a.dim() > b.dim() else (b, a)
            known = op.source(longer)
            widened = known is not None and known.site in self.widening
            on_purpose = known is not None and widened and known.site.line == op.site.line
            weighted = op.origin.direct or not op.site.direct
            if longer.shape != (*shorter.shape, 1) or on_purpose or weighted or a.requires_grad == b.requires_grad:
                return
        if op.site not in self.marks:
            first, second = names.quoted(self.run.name(a), "one side"), names.quoted(self.run.name(b), "the other side")
            message = (
                f"In iteration {self.run.iteration}, {first} has shape {list(a.shape)} and {second} {list(b.shape)}. "
                f"They are broadcast to {pairs} pairs, so predictions meet targets that are not theirs."
            )
            self.marks[op.site] = _Broadcast(op.site, message, not widened)
        op.origin.mark(self.marks[op.site])

    def on_backward(self, backward: Backward) -> None:
        for mark in backward.loss.marked(_Broadcast):
            fix = (
                "Give both the same shape, with squeeze(-1) or unsqueeze(-1); if it is intended, say so with expand_as."
            )
            self.report(
                "loss-broadcasts",
                "warning" if mark.sure else "note",
                mark.site.line,
                mark.message,
                fix,
                ("gradient-fades-over-lags",),
            )
