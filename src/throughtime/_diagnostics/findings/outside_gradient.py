"""A gradient computed outside autograd that keeps growing, or that feeds only the last step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..observe import names
from ..observe.check import VANISHING_OR_EXPLODING, Check
from ..observe.graph import Backward
from ..observe.ops import Op
from ..observe.origins import Cut, Mark, Origin
from ..observe.run import Run
from ..observe.sites import Site
from ..observe.trend import Trend

_EACH_STEP = (
    "Give each step's output its own gradient: stack the outputs, and pass them to tt.inject with a gradient of the "
    "same shape."
)
_REDUCING = ("SumBackward", "MeanBackward", "NegBackward", "DivBackward")
_LIKELIHOODS = frozenset({"log", "log_softmax", "logsumexp", "cross_entropy", "binary_cross_entropy_with_logits"})


@dataclass(frozen=True, eq=False)
class _Summed(Mark):
    """A detached sequence of `steps` outputs, made at `source`, was summed along one axis to this shape."""

    shape: tuple[int, ...]
    steps: int
    source: Site


@dataclass
class _Injection:
    """The outside gradients that were given at one site.

    Attributes:
        implied: They are constant factors in the loss, as in ``(y * g).sum()``, and so may just be loss weights.
        rises: How many of them had a larger norm than the one before.
        last_step_only: How many were computed from all the steps, but given to one.
        all_left: How many were given to one step, after the outputs of all had been converted to NumPy or Python.
        final_row_only: How many were zero at every step but the last.
    """

    name: str
    implied: bool
    norm: Trend = field(default_factory=Trend)
    rises: int = 0
    last_step_only: int = 0
    all_left: int = 0
    final_row_only: int = 0

    @property
    def grows(self) -> bool:
        norm, steps = self.norm, self.norm.count - 1
        if norm.count < 6 or norm.late[-1] <= 4 * norm.early[0] or norm.end <= 1.3 * norm.start:
            return False
        if self.implied:
            return steps >= 12 and self.rises >= 0.9 * steps
        return self.rises >= 0.75 * steps or (steps >= 20 and norm.end > 10 * norm.start)


class OutsideGradient(Check):
    ops = frozenset({"sum", "mean"})

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.injections: dict[Site, _Injection] = {}

    def on_op(self, op: Op) -> None:
        if not op.graph and op.inputs[0].dim() == op.outputs[0].dim() + 1 and op.outputs[0].numel():
            for cut in op.origin.marked(Cut):
                if cut.shape == tuple(op.inputs[0].shape):
                    steps = op.inputs[0].numel() // op.outputs[0].numel()
                    op.origin.mark(_Summed(op.site, tuple(op.outputs[0].shape), steps, cut.source))

    def _given(self, backward: Backward) -> Iterator[tuple[Site, torch.Tensor, Origin, bool]]:
        """Each outside gradient with its site, the origin of the output that gets it, and whether it is implied."""
        key = self.run.lineage.key
        if len(backward.gradients) == len(backward.roots):
            root, gradient = backward.roots[-1], backward.gradients[-1]
            yield backward.site, gradient, self.run.lineage.peek(root) or backward.loss, False
            return
        for origin, gradient in backward.injected():
            yield origin.site, gradient, origin, False
        top: Any = backward.roots[0].grad_fn
        while top is not None and top.name().startswith(_REDUCING):
            top = top.next_functions[0][0]
        made = top.metadata.get(key) if top is not None and top.name() == "MulBackward0" else None
        if made and not made.backpropagated and not made.site.opaque and not any(map(_is_likelihood, backward.fresh)):
            factor, output = _constant_factor(top)
            if factor is not None and factor.numel() > 1:
                yield made.site, factor, output.metadata.get(key) or made, True

    def on_backward(self, backward: Backward) -> None:
        if not backward.accumulates or backward.site.opaque:
            return
        for site, gradient, output, implied in self._given(backward):
            seen = self.injections.get(site)
            if seen is None:
                name = names.quoted(self.run.name(gradient), "in this line")
                seen = self.injections[site] = _Injection(name, implied)
            norm = gradient.detach().float().norm().item()
            seen.rises += bool(seen.norm.count and norm > seen.norm.late[-1])
            seen.norm.add(norm)
            if output.reused_weights and not backward.stale:  # or else each step may be getting a pass of its own
                seen.all_left += not implied and any(
                    cut.source is output.site and cut.shape == gradient.shape and cut.made > self.run.last_backward
                    for cut, count in self.run.lineage.left_torch.values()
                    if count > 1 and len(backward.roots) == 1
                )
                seen.last_step_only += self._gathered(gradient, output, backward)
                if gradient.dim() == 3 and len(gradient) > 2 and not implied:
                    seen.final_row_only += bool(gradient[-1].any() and not gradient[:-1].any())

    def _gathered(self, gradient: torch.Tensor, output: Origin, backward: Backward) -> bool:
        """Whether a gradient that has the shape of one step was computed from the outputs of all."""
        origin = self.run.lineage.table.get(gradient)
        if origin is None:
            return False
        shape, sites = tuple(gradient.shape), {made.site for made in backward.fresh}
        if any(cut.pooled and cut.shape == shape and cut.source in sites for cut in origin.marked(Cut)):
            return True
        repeats = sum(made.site is output.site for made in backward.fresh)
        return any(
            mark.shape == shape
            and mark.steps > 1
            and (mark.steps == repeats or (mark.source in sites and output.op in ("__getitem__", "select")))
            for mark in origin.marked(_Summed)
        )

    def on_end(self) -> None:
        for site, seen in self.injections.items():
            count, faults, fixes = seen.norm.count, [], []
            if seen.grows:
                faults.append(f"keeps growing: its norm went {seen.norm} in {count} backward passes")
                fixes.append(
                    "Compute it from the current sequence alone. If a list or a sum collects it, empty that at each "
                    "update."
                )
            if seen.last_step_only > count / 2:
                faults.append("is based on the outputs of all the time steps, but is given to only one of them")
                fixes.append(_EACH_STEP)
            given = f"gradient {seen.name}, which you compute outside autograd,"
            if faults:
                message = (
                    f"The {given} {'. It also '.join(faults)}. That can saturate the units, so that the gradient of "
                    "the weights shrinks from update to update. A longer window will not help."
                )
                self.report("outside-gradient", "warning", site.line, message, " ".join(fixes), VANISHING_OR_EXPLODING)
            elif seen.all_left > count / 2:
                message = (
                    f"The outputs of all the time steps are converted to NumPy or Python values, but the {given} is "
                    "given to only one of them."
                )
                self.report("outside-gradient", "note", site.line, message, _EACH_STEP)
            elif seen.final_row_only == count:
                message = f"In all {count} backward passes, the {given} is zero for every step but the last."
                fix = "If the output of every step matters, fill in the gradient of every step."
                self.report("outside-gradient", "note", site.line, message, fix)


def _is_likelihood(origin: Origin) -> bool:
    """Whether an operation computes a log-probability. Its factor is then a reward, which is meant to grow."""
    return origin.op in _LIKELIHOODS or "normal.py" in origin.site.torch_files


def _constant_factor(node: Any) -> tuple[torch.Tensor | None, Any]:
    """Of a product's two factors, the one that has no graph, and the node of the other."""
    (left, _), (right, _) = node.next_functions
    name = "other" if right is None else "self"
    if (left is None) == (right is None) or getattr(node, f"_raw_saved_{name}").unpack_hook:
        return None, None
    try:
        return getattr(node, f"_saved_{name}"), left or right
    except RuntimeError:  # written to since: the backward pass will say so
        return None, None
