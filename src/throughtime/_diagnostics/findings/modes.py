"""Modules in the wrong one of training and eval mode."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from ..observe import names
from ..observe.check import Check
from ..observe.graph import Backward
from ..observe.ops import CELLS, RECURRENT, Op, recurrence
from ..observe.origins import Mark
from ..observe.run import Action, Run, Update
from ..observe.sites import Line, Site
from ..observe.tensors import WeakTable
from ..observe.weights import Weight


@dataclass
class _Norm:
    """A BatchNorm layer that may be frozen. `start` is its first running mean, and `drift` how far that has moved."""

    name: str
    line: Line
    why: str
    parameters: list[Weight]  # those of the block around it that could be trained
    start: list[float]
    frozen: bool
    calls: int = 0
    drift: float = 0.0


class FrozenBatchNorm(Check):
    """A BatchNorm layer's running statistics change although its weights are never trained."""

    ops = frozenset({"batch_norm"})

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.layers: WeakTable[_Norm | bool] = WeakTable()
        self.suspects: list[_Norm] = []

    def on_op(self, op: Op) -> None:
        mean = op.kwargs.get("running_mean", op.args[1] if len(op.args) > 1 else None)
        if mean is None or not op.kwargs.get("training") or not op.kwargs.get("momentum") or op.site.opaque:
            return
        norm = self.layers.get(mean)
        if norm is None:
            norm = self._examine(op, mean) or False
            self.layers.set(mean, norm)
            if isinstance(norm, _Norm) and len(self.suspects) < 1000:
                self.suspects.append(norm)
        if isinstance(norm, _Norm):
            norm.calls += 1
            if norm.calls & (norm.calls - 1) == 0:  # at powers of two
                norm.drift = max(abs(now - then) for now, then in zip(mean.tolist(), norm.start, strict=True))

    def _examine(self, op: Op, mean: torch.Tensor) -> _Norm | None:
        run, modules = self.run, self.run.modules()
        if not modules:
            return None
        layer = modules[0]
        # A normalising layer is frozen if its own weights are; one that has none, if the block around it is.
        block = next((module for module in modules if next(module.parameters(), None) is not None), None)
        if block is None:
            return None
        parameters = list(block.parameters())
        around = next((module for module in modules[1:2] if isinstance(module, nn.Sequential)), block)
        frozen = [found for parameter in parameters if (found := run.frozen.get(parameter))]
        if frozen and any(parameter.requires_grad for parameter in around.parameters()) and op.origin.weights:
            return None  # only its scale and shift are fixed, in a block that learns
        if op.graph and any(
            (weight := run.weights.table.get(p)) and weight.optimizers and p.requires_grad for p in parameters
        ):
            return None  # it is meant to learn, even if this loss does not use it
        switched = run.modes.get(layer)
        if switched and switched[1] > max((tick for _, tick in frozen), default=0):
            line, why = switched[0].line, "This train() call puts the frozen layers into training mode too."
        elif frozen:
            line, why = frozen[0][0].line, "Freezing the weights, as this line does, does not freeze the statistics."
        else:
            line, why = op.site.caller, "Neither no_grad nor leaving a layer out of the optimizer prevents that."
        weights = [run.weights.of(parameter) for parameter in parameters]
        return _Norm(
            run.full_name(layer), line, why, weights, mean.tolist(), not any(p.requires_grad for p in parameters)
        )

    def on_end(self) -> None:
        moved = [
            norm
            for norm in self.suspects
            if norm.calls > 1 and not any(weight.written or weight.gradients for weight in norm.parameters)
        ]
        if moved and self.run.updates:
            norm = moved[0]
            message = (
                f"BatchNorm runs in training mode in {names.listed(norm.name for norm in moved)}, whose weights are "
                "never trained. So the output depends on the batch, and the running statistics changed in each of "
                f"{norm.calls} calls (one mean moved by {norm.drift:.3g} or more). {norm.why}"
            )
            fix = "Call .eval() on the frozen module, again after every train() of its parent, or wrap it in tt.Frozen."
            # If it was not frozen outright and the run was cut short, its first update may have been yet to come.
            sure = norm.frozen or self.run.ending not in ("stopped", "interrupted")
            self.report("frozen-batchnorm", "warning" if sure else "note", norm.line, message, fix)


@dataclass(frozen=True, eq=False)
class _NoDropout(Mark):
    """The value went through a dropout that was off because of an `eval()` at `site`. `weights` are its model's."""

    name: str
    rate: float
    weights: int


class DropoutOff(Check):
    """A module is trained while in eval mode."""

    ops = (RECURRENT - CELLS) | {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.marks: dict[tuple[Site, Site | None], _NoDropout | None] = {}
        self.pending: dict[_NoDropout, int] = {}

    def on_op(self, op: Op) -> None:
        if op.name in RECURRENT:
            call = recurrence(op)
            rate, training = call.dropout, call.training
        else:
            rate, training = op.kwargs.get("p", 0), op.kwargs.get("training", True)
        if training or not rate or not torch.is_grad_enabled():
            return
        key = op.site, self.run.last_mode
        if key not in self.marks:
            self.marks[key] = self._examine(op, rate)
        if (mark := self.marks[key]) and (origin := self.run.lineage.of(op.outputs[0], op.site)):
            origin.mark(mark)

    def _examine(self, op: Op, rate: float) -> _NoDropout | None:
        run, modules = self.run, self.run.modules()
        if not modules or modules[0].training:
            return None
        # The module that eval() was called on is the outermost one in eval mode, whether or not it is being called.
        switched = run.modes.get(modules[0])
        owners = [module for module in modules if not module.training]
        if switched:
            owners += [
                value
                for _, value in names.visible(run.frames()[::-1])
                if issubclass(type(value), nn.Module)
                and (mode := run.modes.get(value))
                and mode[0].line == switched[0].line
                if not value.training and any(module is modules[0] for module in value.modules())
            ]
        weights = 0
        # A layer that was put back in training mode, to adapt it alone, is not trained in eval mode.
        for layer in (layer for owner in owners for layer in owner.modules() if not layer.training):
            for parameter in layer.parameters(recurse=False):
                weights |= run.weights.of(parameter).bit if parameter.requires_grad else 0
        name = run.full_name(modules[0])
        return _NoDropout(switched[0] if switched else op.site, name, rate, weights) if weights else None

    def on_backward_done(self, backward: Backward) -> None:
        for mark in backward.loss.marked(_NoDropout) if backward.accumulates else ():
            self.pending[mark] = mark.weights & backward.weights

    def on_gradient(self, weight: Weight, action: Action, site: Site) -> None:
        if action == "clear":
            self.pending = {mark: weights & ~weight.bit for mark, weights in self.pending.items()}

    def on_update(self, update: Update) -> None:
        for mark in [mark for mark, weights in self.pending.items() if weights & update.weights]:
            del self.pending[mark]
            message = (
                "The model is still in eval mode when training continues after this line. From update "
                f"{self.run.updates + 1} on, the dropout of `{mark.name}` (p={mark.rate:g}) was off while the weights "
                "were being updated."
            )
            fix = "Call .train() when the evaluation is over. To train without dropout, set its rate to 0."
            self.report("dropout-off", "warning", mark.site.line, message, fix)
