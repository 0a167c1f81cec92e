"""The first NaN or infinity that reaches the loss or an update."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..observe import names
from ..observe.check import Cause, Check
from ..observe.graph import Backward
from ..observe.ops import Op, name_set
from ..observe.origins import Mark, Origin
from ..observe.run import Crash, Run, Update
from ..observe.sites import Site
from ..report import Severity
from ..trace import lengths, numbers

_CODE = "not-finite"
# These only move values, or return uninitialised memory.
_UNCHECKED = name_set(
    "view view_as reshape transpose permute t T mT squeeze unsqueeze expand expand_as chunk split unbind narrow "
    "flatten detach data empty empty_like new_empty new resize_"
)
_FILLING = frozenset({"masked_fill", "masked_fill_", "full", "full_like", "fill_", "__setitem__", "where", "tensor"})
# The graph nodes whose derivative can be infinite or NaN for finite values.
_STEEP = ("Sqrt", "Rsqrt", "Pow", "Log", "Div", "Reciprocal", "Acos", "Asin", "Atan", "Std", "Exp", "Xlogy", "Linalg")


@dataclass(frozen=True, eq=False)
class _NotFinite(Mark):
    """The value holds a NaN or an infinity.

    Attributes:
        kind: ``"mask"`` for an infinity and ``"gap"`` for a NaN that the script wrote on purpose, ``"data"`` if it came
            with the data, and ``"computed"`` if an operation produced it.
    """

    kind: str
    cause: Cause
    iteration: int
    tick: int

    @property
    def given(self) -> bool:
        """Whether the script wrote the value on purpose. The fault then lies in how the value is used."""
        return self.kind in ("mask", "gap")

    @property
    def key(self) -> Hashable:
        return _NotFinite

    def merge(self, other: _NotFinite) -> _NotFinite:
        return min(self, other, key=lambda mark: (mark.given, mark.tick))


def span(tensor: torch.Tensor) -> tuple[float, float] | None:
    """The smallest and largest element of a floating-point tensor, or None if its elements cannot be read."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        return None
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.element_size() == 1 or not tensor.numel():
        return None
    low, high = tensor.detach().aminmax()
    return low.item(), high.item()


def finite(tensor: torch.Tensor) -> bool:
    return all(map(math.isfinite, span(tensor) or ()))


class NotFinite(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.cause: _NotFinite | None = None  # of the gradients that are waiting for an update
        self.in_loss = 0  # the weights behind a loss that is not finite
        self.first: _NotFinite | None = None
        self.latest: _NotFinite | None = None
        self.hooks: list[Any] = []
        self.explained: dict[Site, tuple[str, Cause]] = {}
        self.done = False

    def on_op(self, op: Op) -> None:
        if self.done or op.name in _UNCHECKED or not op.outputs or op.site.opaque:
            return
        origin = op.origin
        known = origin.marks.get(_NotFinite)
        # For a write into a buffer, look only at what is written. Look at a slice only if its source is marked.
        if op.name == "__getitem__" and known is None:
            return
        written = op.name == "__setitem__" and known is None
        spans = [span(tensor) for tensor in (op.inputs[1:] if written else op.outputs[:1])]
        if op.call and op.call.outputs and not written:
            op.call.outputs[0].span = spans[0]
        if all(math.isfinite(each[0]) and math.isfinite(each[1]) for each in spans if each):
            if known:
                origin.marks = {key: mark for key, mark in origin.marks.items() if key is not _NotFinite}
        elif not isinstance(known, _NotFinite) or (op.graph and self._takes_over(known, op)):
            self.latest = self._examine(op, known if isinstance(known, _NotFinite) else None)
            origin.mark(self.latest)

    @staticmethod
    def _takes_over(known: _NotFinite, op: Op) -> bool:
        """A deliberate infinity, as in an attention mask, is harmless until it becomes NaN."""
        return (known.kind == "mask" and bool(op.outputs[0].isnan().any())) or known.kind == "gap"

    def _examine(self, op: Op, known: _NotFinite | None) -> _NotFinite:
        if op.site not in self.explained:
            self.explained[op.site] = self._explain(op, known)
        return _NotFinite(op.site, *self.explained[op.site], self.run.iteration, op.origin.tick)

    def _explain(self, op: Op, known: _NotFinite | None) -> tuple[str, Cause]:
        nan, call, line = bool(op.outputs[0].isnan().any()), op.call, op.site.line
        what = "NaN" if nan else "infinity"
        inputs = [tensor for tensor in op.inputs if not any(tensor is target for target in op.written)]
        bad = [tensor for tensor in inputs if not finite(tensor)]
        if known:
            masked = known.kind == "mask" and "softmax" in op.name
            why = "every entry of a row is masked" if masked else "its input contains NaN or infinity"
            other = known.cause.line, "The value that is not finite is written here."
            fix = "Replace those input values before this line. Masking the result does not help: 0 times NaN is NaN."
            if masked:
                fix = "Leave at least one entry of each row unmasked, or mask with a large negative number, not -inf."
            return "computed", Cause(_CODE, line, f"`{op.name}` gives {what} because {why}.", fix, other)
        if op.name in _FILLING and not bad and not (nan and op.name == "tensor"):
            message = f"`{op.name}` writes a value here that is not finite."
            return "gap" if nan else "mask", Cause(_CODE, line, message, numbers.RANGE_FIX)
        if call is None or any(isinstance(tensor, torch.nn.Parameter) for tensor in bad):
            return "computed", Cause(
                _CODE, line, f"The weights that `{op.name}` uses are not finite.", "Lower the learning rate."
            )
        if bad or not inputs:
            value = call.inputs[next(i for i, x in enumerate(op.inputs) if x is bad[0])] if bad else call.outputs[0]
            return "data", numbers.in_data(self.run, value, line)
        return "computed", (op.name == "ctc_loss" and lengths.ctc(op, call)) or numbers.out_of_range(call, what)

    def on_backward(self, backward: Backward) -> None:
        if self.done:
            return
        bad, self.in_loss = backward.loss.marks.get(_NotFinite), 0
        if isinstance(bad, _NotFinite) and not all(map(finite, backward.roots)):
            self.cause, self.first, self.in_loss = bad, self.first or bad, backward.weights
            return
        # A NaN that is masked out of the loss still comes back through the derivative of what made it.
        suspects = backward.fresh if self.latest else []
        masked = [(origin, mark) for origin in suspects for mark in origin.marked(_NotFinite) if not mark.given]
        self.cause = None
        for origin, mark in sorted(masked, key=lambda item: item[0].tick)[:1]:
            self.cause = (
                replace(mark, cause=numbers.masked_late(origin.site.line, mark.cause)) if mark.kind == "data" else mark
            )
        for node, origin in backward.nodes:
            if type(node).__name__.startswith(_STEEP):
                self.hooks.append(node.register_hook(self._watch(origin)))

    def _watch(self, origin: Origin) -> Any:
        def hook(given: tuple[torch.Tensor | None, ...], received: tuple[torch.Tensor | None, ...]) -> None:
            if self.cause is None and not _all_finite(given) and _all_finite(received):
                message = (
                    f"The result of `{origin.op}` is finite, but its derivative is not, as happens with sqrt at 0."
                )
                cause = Cause(_CODE, origin.site.line, message, numbers.RANGE_FIX)
                self.cause = _NotFinite(origin.site, "computed", cause, self.run.iteration, origin.tick)

        return hook

    def on_backward_done(self, backward: Backward) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def on_backward_error(self, backward: Backward, error: Exception) -> None:
        self.on_backward_done(backward)

    def on_update(self, update: Update) -> None:
        # Overflow that a GradScaler catches never gets here, since it skips the step.
        if self.done or self.cause is None:
            return
        spoiled = [w for w in self.run.weights.among(update.weights) if w.grad is not None and not finite(w.grad)]
        if spoiled:
            listed = names.listed(weight.name for weight in spoiled)
            effect = f"Update {self.run.updates + 1} then spread it to {listed}."
            self._report(self.cause, "warning", effect)
        elif self.in_loss & update.weights:
            effect = f"It reached the loss that update {self.run.updates + 1} was computed from."
            self._report(self.cause, "warning", effect)

    def on_crash(self, crash: Crash) -> None:
        cause = self.cause or self.latest
        recent = cause is not None and not cause.given and cause.iteration >= self.run.iteration - 1
        about = any(word in str(crash.error).lower() for word in ("nan", "finite", "invalid values", "between 0 and 1"))
        if cause and recent and about and not self.done:
            self._report(cause, "error", f"The script then failed at {crash.site.line}.")

    def on_end(self) -> None:
        if self.first and not self.done:
            self._report(self.first, "note", "It reached the loss, but no update used it.")

    def _report(self, bad: _NotFinite, severity: Severity, effect: str) -> None:
        self.done = True
        message = f"{bad.cause.message} The NaN or infinity first appeared in iteration {bad.iteration}. {effect}"
        self.add(replace(bad.cause, message=message), severity, ("gradient-fades-over-lags", "weight-unused"))


def _all_finite(gradients: tuple[torch.Tensor | None, ...]) -> bool:
    return all(gradient is None or finite(gradient) for gradient in gradients)
