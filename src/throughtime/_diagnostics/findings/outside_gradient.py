"""A gradient computed outside autograd, and passed to backward(), that keeps growing or feeds only the last step."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..observe import names
from ..observe.graph import Backward
from ..observe.ops import Op
from ..observe.origins import Cut, Mark
from ..observe.run import Check, Run
from ..observe.sites import Site
from ..observe.trend import Trend


@dataclass(frozen=True, eq=False)
class _Summed(Mark):
    """A detached sequence of outputs, made at `source`, was summed along one axis to this shape."""

    shape: tuple[int, ...]
    source: Site


@dataclass
class _Injection:
    gradient: str
    output: str
    norm: Trend = field(default_factory=Trend)
    rises: int = 0
    last_step_only: int = 0
    final_row_only: int = 0


class OutsideGradient(Check):
    ops = frozenset({"sum", "mean"})

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.injections: dict[Site, _Injection] = {}

    def on_op(self, op: Op) -> None:
        if not op.graph and op.inputs[0].dim() == op.outputs[0].dim() + 1:
            for cut in op.origin.marked(Cut):
                if cut.shape == tuple(op.inputs[0].shape):
                    op.origin.mark(_Summed(op.site, tuple(op.outputs[0].shape), cut.source))

    def on_backward(self, backward: Backward) -> None:
        if (
            not backward.accumulates
            or len(backward.gradients) != 1
            or len(backward.roots) != 1
            or backward.site.managed
        ):
            return
        root, gradient, run = backward.roots[0], backward.gradients[0], self.run
        seen = self.injections.get(backward.site)
        if seen is None:
            what = names.quoted(run.name(gradient), "the gradient"), names.quoted(run.name(root), "the output")
            seen = self.injections[backward.site] = _Injection(*what)
        norm = gradient.detach().float().norm().item()
        seen.rises += bool(seen.norm.count and norm > seen.norm.late[-1])
        seen.norm.add(norm)
        origin = run.lineage.of(gradient, backward.site)
        if origin and backward.loss.looped:
            shape, sites = tuple(root.shape), {made.site for made in backward.fresh}
            steps = any(cut.pooled and cut.shape == shape and cut.source in sites for cut in origin.marked(Cut))
            summed = any(mark.shape == shape and mark.source in sites for mark in origin.marked(_Summed))
            seen.last_step_only += steps or (summed and backward.loss.op in ("__getitem__", "select"))
        if backward.loss.looped and gradient.dim() == 3 and len(gradient) > 2:
            seen.final_row_only += bool(gradient[-1].any() and not gradient[:-1].any())

    def on_end(self) -> None:
        for site, seen in self.injections.items():
            count, faults, fixes = seen.norm.count, [], []
            if count >= 6 and seen.norm.late[-1] > 4 * seen.norm.early[0] and seen.norm.end > 1.3 * seen.norm.start:
                if seen.rises >= 0.75 * (count - 1) or (count >= 20 and seen.norm.end > 5 * seen.norm.start):
                    faults.append(f"keeps growing: its norm went {seen.norm} in {count} backward passes")
                    fixes.append(
                        "Compute it from the current sequence alone: empty whatever collects it after each update."
                    )
            if seen.last_step_only > count / 2:
                faults.append(f"is gathered from all the steps, but given only to {seen.output}, the output of one")
                fixes.append(
                    "Give each step's output its own gradient: stack the outputs, and use tt.inject or backward()."
                )
            if faults:
                message = (
                    f"The outside gradient, {seen.gradient}, {', and '.join(faults)}. That drives the units into "
                    "saturation, so the weights' gradient fades over updates; it is not a matter of long lags."
                )
                explains = ("gradient-fades-over-updates", "gradient-fades-over-lags", "gradient-explodes")
                self.report("outside-gradient", "warning", site.line, message, " ".join(fixes), explains)
            elif seen.final_row_only == count:
                message = f"The outside gradient, {seen.gradient}, is zero for every step but the last, in all {count} passes."
                self.report(
                    "outside-gradient", "note", site.line, message, "If every output matters, fill in every step."
                )
