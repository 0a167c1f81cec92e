"""A loss compares its prediction with a target of another shape."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

from ..observe import names
from ..observe.check import Check
from ..observe.graph import Backward
from ..observe.ops import Op
from ..observe.origins import Mark
from ..observe.run import Run
from ..observe.sites import Site
from ..observe.tensors import shape_of
from ..report import Severity

_LOSSES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss"})
# If a broadcast result goes into one of these, which pick or weigh its pairs, then all the pairs were intended.
_CHOOSING = frozenset({"softmax", "log_softmax", "logsumexp", "cross_entropy", "linear", "matmul", "triu", "tril"})
_NEAREST = frozenset({"min", "max", "amin", "amax", "topk", "sort", "diag", "diagonal"})
_DENSITIES = frozenset({"normal.py", "laplace.py", "studentT.py", "cauchy.py"})  # they subtract their location
_FIX = (
    "Give both tensors the same shape, with squeeze(-1) or unsqueeze(-1). If you do want every pair, make that "
    "explicit with expand_as."
)


@dataclass(frozen=True, eq=False)
class _Broadcast(Mark):
    """The value compares every prediction with every target. It is reported if it reaches a backward pass."""

    message: str
    sure: bool
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class _Table(Mark):
    """``[n, 1]`` and ``[n]`` were broadcast to ``[n, n]``. That is a fault only if the result is used as a target."""

    crosses_cuts: ClassVar[bool] = True
    shape: tuple[int, ...]


class LossBroadcasts(Check):
    ops = _LOSSES | _CHOOSING | _NEAREST | {"add", "sub", "mul", "unsqueeze", "__getitem__"}

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.marks: dict[Site, _Broadcast] = {}
        self.widening: set[Site] = set()  # operations that add an axis
        self.intended: set[Site] = set()
        self.tables = False  # whether any `_Table` mark has been made

    def on_op(self, op: Op) -> None:
        if op.name in ("unsqueeze", "__getitem__"):
            if op.outputs and op.outputs[0].dim() > op.inputs[0].dim():
                self.widening.add(op.site)
        elif op.name in _NEAREST and (len(op.inputs) > 1 or op.outputs[0].numel() == 1):
            return  # an elementwise min or max, or a single number for a log
        elif op.name in _CHOOSING or op.name in _NEAREST:
            for mark in op.sources[0].marked(_Broadcast) if self.marks and op.sources[0] else ():
                if mark.shape == shape_of(op.inputs[0]) and not op.origin.own_weights:
                    self.intended.add(mark.site)
        elif len(op.inputs) > 1 and not op.inputs[0].is_nested:
            a, b = op.inputs[:2]
            if a.shape != b.shape:
                density = op.site.torch_files & _DENSITIES and "mixture_same_family.py" not in op.site.torch_files
                if min(a.numel(), b.numel()) > 1 and (op.site.by_user or op.name in _LOSSES or density):
                    self._compare(op, a, b)
            elif self.tables and (table := self._table(op, shape_of(a))):
                self.intended.add(table.site)  # the other operand has that shape too, so it was intended

    def _compare(self, op: Op, a: torch.Tensor, b: torch.Tensor) -> None:
        rank = max(a.dim(), b.dim())
        shape = tuple(map(max, *((1,) * (rank - side.dim()) + shape_of(side) for side in (a, b))))
        if math.prod(shape) == min(a.numel(), b.numel()):
            return
        compares = op.graph and op.name != "add" and a.requires_grad != b.requires_grad and not op.origin.own_weights
        table, widened = self._table(op, shape), False
        if op.name not in _LOSSES and not (table and compares and op.name == "sub"):
            # Outside a loss function, suspect only a last axis of size 1 that this very line did not add.
            longer, shorter = (a, b) if a.dim() > b.dim() else (b, a)
            known = op.source(longer)
            widened = known is not None and known.site in self.widening
            if longer.shape != (*shorter.shape, 1) or (known and widened and known.site.line == op.site.line):
                return
            if not compares:
                op.origin.mark(_Table(op.site, shape))
                self.tables = True
                return
        if not op.graph:
            return
        site = table.site if table else op.site
        if site not in self.marks:
            first, second = names.quoted(self.run.name(a), "one operand"), names.quoted(self.run.name(b), "the other")
            shapes = f"{first} has shape {list(a.shape)} and {second} has shape {list(b.shape)}"
            if table:
                shapes = (
                    f"this line broadcasts {[*shape[:-2], shape[-1], 1]} with {[*shape[:-2], shape[-1]]}. So at "
                    f"{op.site.line}, {shapes}"
                )
            message = (
                f"In iteration {self.run.iteration}, {shapes}. They are broadcast to {math.prod(shape)} pairs, so "
                "predictions are compared with the targets of other samples."
            )
            self.marks[site] = _Broadcast(site, message, not widened, shape)
        op.origin.mark(self.marks[site])

    @staticmethod
    def _table(op: Op, shape: tuple[int, ...]) -> _Table | None:
        """The earlier broadcast from which exactly one of the two operands has its shape, if there is one."""
        sides = [known.marked(_Table) if known else [] for known in op.sources[:2]]
        for tensor, own, other in zip(op.inputs, sides, sides[::-1], strict=False):
            if shape_of(tensor) == shape and not other:
                return next((table for table in own if table.shape == shape), None)
        return None

    def on_backward(self, backward: Backward) -> None:
        for mark in backward.loss.marked(_Broadcast):
            if mark.site not in self.intended:
                severity: Severity = "warning" if mark.sure else "note"
                self.report(
                    "loss-broadcasts", severity, mark.site.line, mark.message, _FIX, ["gradient-fades-over-lags"]
                )
