"""A term of the loss reaches no weight, so it trains nothing."""

from __future__ import annotations

from collections.abc import Iterator

from ..observe.check import Cause, Check
from ..observe.graph import Backward
from ..observe.ops import DETACHING, LEAVING_TORCH
from ..observe.origins import Cut
from ..observe.run import Run
from ..observe.sites import Line
from ..observe.tape import Call, Value
from ..report import Severity
from ..trace.calls import ancestors, is_loss
from .cut_path import describe_cut

_SUMS = frozenset({"add", "add_", "sub", "sub_", "rsub", "__rsub__"})
_SCALINGS = frozenset({"mul", "mul_", "div", "div_", "neg", "mean", "sum"})
_CUTS = DETACHING | {"tensor", "as_tensor", "new_tensor", "nn.Parameter", "Variable", "autograd.grad", "no_grad"}


class LossTerms(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.last_pass = 0  # the tick of the last call of backward()
        self.found: dict[Line, tuple[Cause, Severity]] = {}

    def on_backward(self, backward: Backward) -> None:
        tape = self.run.tape
        if not backward.accumulates or self.run.iteration > tape.keep_until:
            return
        roots = [tape.value(root) for root in backward.roots]
        for term, added in _constants(roots):
            if result := self._explain(term, added):
                self.found.setdefault(result[0].line, result)
        self._overwritten(roots)

    def on_backward_done(self, backward: Backward) -> None:
        if backward.accumulates:
            self.last_pass = self.run.lineage.tick

    def _explain(self, term: Value | float, added: Call) -> tuple[Cause, Severity] | None:
        effect = (
            f"So a term that {added.line} adds to the loss is a constant. It changes the value of the loss, but gives "
            "no gradient to"
        )
        here = added.line, "The term is added here."
        if not isinstance(term, Value):
            taken = [call for call in self.run.tape.calls if call.name in LEAVING_TORCH and call.inputs[0].graph]
            if not any(call.site.line == added.site.line and call.inputs[0].size == 1 for call in taken):
                return None
            message = f"This line turns a tensor into a Python number, which has no graph. {effect} any weight."
            return Cause("gradient-cut", added.line, message, "Add the tensor itself, without .item()."), "warning"
        calls = ancestors([term], lambda value: value.call is not None and value.call.iteration >= added.iteration - 1)
        marks = [mark for mark in ((term.call and term.call.marks) or {}).values() if isinstance(mark, Cut)]
        cuts = [cut for cut in marks if cut.made > self.last_pass and (term.learned or cut.how == "autograd.grad")]
        cut = max(cuts, key=lambda cut: cut.tick, default=None)
        weights = self.run.weights
        trained = sum(weight.bit for weight in weights.among(cut.weights) if weight.optimizers) if cut else 0
        loss = term.call is not None and is_loss(term.call.name)
        # Comparisons and counts have no derivative to lose, unless a loss is computed from them.
        if cut and trained and (cut.how in _CUTS or loss):
            what, fix = describe_cut(cut)
            cause = Cause("gradient-cut", cut.line, f"{what}. {effect} {weights.listed(trained)}.", fix, here)
            # A term that is subtracted, or detached only once it is complete, may just adjust a number for a log.
            late = term.call is not None and term.call.name in DETACHING
            return cause, "note" if late or "sub" in added.name else "warning"
        if loss and calls and not term.learned and term.call:
            message = f"Neither argument of this loss comes from the model. {effect} any weight."
            return Cause("gradient-cut", term.call.line, message, "Pass it the model's prediction.", here), "note"
        return None

    def _overwritten(self, roots: list[Value]) -> None:
        """Find a loss that is computed at every step, of which only the last one reaches backward()."""
        live = set(ancestors(roots))
        losses = [call for call in self.run.tape.calls if is_loss(call.name) and call.outputs and call.outputs[0].graph]
        same = [call for call in losses if call.site is losses[-1].site]
        if len(same) > 2 and [call for call in same if call in live] == same[-1:]:
            shared = live & set(ancestors(same[0].inputs[:1]))
            if any(call.weights for call in shared) and self.run.iteration == 1:
                message = f"This loss is computed {len(same)} times before backward(), and only the last one is used."
                fix = "If every one should count, add them up: `loss = loss + ...`."
                cause = Cause("gradient-cut", same[0].site.line, message, fix)
                self.found.setdefault(cause.line, (cause, "note"))

    def on_end(self) -> None:
        for cause, severity in self.found.values():
            self.add(cause, severity)


def _constants(roots: list[Value]) -> Iterator[tuple[Value | float, Call]]:
    """Follow the loss back through sums and constant factors, to the terms that have no graph."""
    todo, seen = [root for root in roots if root.size == 1], set(roots)
    while todo:
        call = todo.pop().call
        if call is None or not call.site.by_user:
            continue
        learning = [value for value in call.inputs if value.graph]
        if call.name in _SUMS:
            for term in call.args[:2]:
                if isinstance(term, float) or (isinstance(term, Value) and not term.graph):
                    yield _unscaled(term), call
        if call.name in _SUMS or (call.name in _SCALINGS and len(learning) == 1):
            todo += [value for value in learning if value not in seen and value.size == 1]
            seen.update(learning)


def _unscaled(term: Value | float) -> Value | float:
    while isinstance(term, Value) and term.call and term.call.name in ("mul", "div") and len(term.call.inputs) == 1:
        term = term.call.inputs[0]
    return term
