"""Weights that are meant to learn, but that the loss's gradient cannot reach."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from ..observe import names, source
from ..observe.check import Check
from ..observe.graph import Backward
from ..observe.ops import LEAVING_TORCH, Op
from ..observe.origins import Cut
from ..observe.run import Run
from ..observe.sites import Line
from ..observe.weights import Weight
from ..report import Severity

_REWRAPPING = frozenset({"tensor", "as_tensor", "from_numpy", "new_tensor", "nn.Parameter", "Variable"})
_CONSEQUENCES = (
    "evaluation-holds-graph",
    "gradient-discarded",
    "frozen-batchnorm",
    "state-cut-every-step",
    "weight-unused",
)


def describe_cut(cut: Cut) -> tuple[str, str]:
    """The start of a message that says what a cut does, and the fix for it."""
    what = names.quoted(source.detached_expression(cut.line), "the value")
    if cut.how == "no_grad":
        fix = "Run this code with gradients enabled. To freeze some weights, call requires_grad_(False) on them."
        return "This line disables gradients", fix
    if cut.how == "autograd.grad":
        return "This line computes a gradient that cannot itself be differentiated", "Pass create_graph=True."
    if cut.how in _REWRAPPING | LEAVING_TORCH:
        fix = (
            "Keep the value in the graph: use torch.stack, torch.cat or .to() instead of NumPy, .item() or a tensor "
            "constructor."
        )
        return f"This line makes a copy of {what} that is not part of the graph", fix
    if cut.how in ("detach", "detach_", "data", "set data"):
        return f"This line detaches {what} from the graph", "Use the tensor itself, without .detach() or .data."
    fix = f"Compute the loss from the values that go into `{cut.how}`, such as the logits."
    return f"This line calls `{cut.how}`, which is not differentiable", fix


class CutPath(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.feeding: dict[Line, Cut] = {}  # cuts from which a value has reached a loss
        self.leaving: dict[Line, Cut] = {}  # values that left torch during this forward pass
        self.returned: dict[Line, Cut] = {}  # those of `leaving` after which a value came back from outside torch
        self.penalised = 0  # weights that get a gradient from a penalty on their size
        self.informed = 0  # weights that get a gradient from the data
        self.marks: object = None  # the last ones looked at; most operations share theirs
        self.computed_on: set[Line] = set()  # cuts whose value is the input of a layer that learns

    def on_op(self, op: Op) -> None:
        if op.origin.own_weights and op.origin.marks is not self.marks:
            self.marks = op.origin.marks
            self.computed_on.update(cut.line for cut in op.origin.marked(Cut))
        if op.name in LEAVING_TORCH:
            cut, _ = self.run.lineage.left_torch.get(op.site, (None, 0))
            if cut and cut.passes == self.run.iteration - 1 and cut.made > self.run.last_backward:
                self._keep(self.leaving, cut)
        elif self.leaving and op.graph and not op.site.opaque:
            # A value from outside torch has no origin, or that of a constructor.
            for tensor, known in zip(op.inputs, op.sources, strict=True):
                made_since = known is not None and known.op in _REWRAPPING and not known.marks
                if (made_since or known is None) and not self._is_weight(tensor):
                    for cut in self.leaving.values():
                        self._keep(self.returned, cut)

    def _is_weight(self, tensor: object) -> bool:
        weight = self.run.weights.table.get(tensor)
        return weight is not None and weight.persistent

    @staticmethod
    def _keep(cuts: dict[Line, Cut], cut: Cut) -> None:
        known = cuts.get(cut.line)
        cuts[cut.line] = replace(cut, weights=cut.weights | known.weights) if known else cut

    def on_backward(self, backward: Backward) -> None:
        # An input that requires grad, such as a collocation point, is data all the same.
        inputs = sum(weight.bit for weight in self.run.weights.among(backward.loss.weights) if not weight.persistent)
        for origin in backward.fresh:
            alone = origin.weights_only or (origin.scalar and origin.op in ("add", "add_", "sub"))
            if alone and not origin.own_weights & inputs:
                self.penalised |= origin.own_weights
            else:
                self.informed |= origin.weights if origin.op == "unseen" else origin.own_weights
        for cut in backward.loss.marked(Cut):
            self._keep(self.feeding, cut)
        if not any(self._is_weight(leaf) for leaf in backward.leaves):
            for cut in self.leaving.values():
                self._keep(self.returned, cut)

    def on_backward_done(self, backward: Backward) -> None:
        self.leaving.clear()

    def on_backward_error(self, backward: Backward, error: Exception) -> None:
        if all(root.requires_grad for root in backward.roots):
            return
        cuts = list(backward.loss.marked(Cut)) or list(self.leaving.values())
        evidence = (
            f"In iteration {self.run.iteration}, the loss that is backpropagated at {backward.site.line} therefore "
            "does not require grad"
        )
        if cuts:
            cut = max(cuts, key=lambda cut: (cut.weights.bit_count(), cut.tick))
            what, fix = describe_cut(cut)
            message = f"{what}. {evidence}, and {self.run.weights.listed(cut.weights)} cannot learn."
            self.report("gradient-cut", "error", cut.line, message, fix, _CONSEQUENCES)
        elif self.run.frozen:
            line = max(self.run.frozen.values(), key=lambda frozen: frozen[1])[0].line
            message = f"This line freezes every weight that the loss depends on. {evidence}."
            self.report("gradient-cut", "error", line, message, "Keep requires_grad=True on the weights to be trained.")

    def on_end(self) -> None:
        weights, starved = self.run.weights, 0
        for weight in weights.all:
            only_penalised = weight.bit & self.penalised & ~self.informed and math.prod(weight.shape) > 1
            if (
                (only_penalised or not weight.gradients)
                and not weight.written
                and any(optimizer.steps for optimizer in weight.optimizers)
            ):
                starved |= weight.bit
        # Take the cut that explains the most weights first. Of several on one path, take the one nearest to the loss.
        for cuts in (self.feeding, self.returned):
            for cut in sorted(cuts.values(), key=lambda cut: (-(cut.weights & starved).bit_count(), -cut.tick)):
                if behind := cut.weights & starved:
                    starved &= ~behind
                    what, fix = describe_cut(cut)
                    message = (
                        f"{what}, so the gradient of the loss does not reach {weights.listed(behind)}. An optimizer "
                        f"holds these weights, but in {self.run.updates} updates they got no gradient from the data."
                    )
                    fix += " If these weights are not meant to learn, leave them out of the optimizer."
                    severity: Severity = "note" if self._deliberate(cut, list(weights.among(behind))) else "warning"
                    self.report("gradient-cut", severity, cut.line, message, fix, _CONSEQUENCES)

    def _deliberate(self, cut: Cut, starved: list[Weight]) -> bool:
        """Whether the weights look like a fixed backbone in eval mode, or like a target network for trained ones."""
        trained = [weight for weight in self.run.weights.all if weight.trained and weight not in starved]
        if all(weight.evaluating for weight in starved) and not all(weight.evaluating for weight in trained):
            return True
        unmatched = Counter(weight.shape for weight in starved) - Counter(weight.shape for weight in trained)
        return not unmatched and cut.line in self.feeding and cut.line not in self.computed_on
