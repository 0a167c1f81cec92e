"""Follows changes of the weights, by optimizers and by hand, and counts them."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.optim import Optimizer

from . import source
from .ops import Op
from .run import Run, Update
from .sites import Line, Site
from .tensors import WeakTable
from .weights import OptimizerRecord, Weight


class StepLimitReached(BaseException):
    """Ends a run that has made `steps` updates. A script's `except Exception` does not catch it."""


class Updates:
    """Counts the updates of a run, and stops the run when their number reaches the limit.

    Attributes:
        stepping: How many calls of `step()` are running. It is 0 while their closure runs.
        pending: The weights that have got a gradient since they last changed.
        touched: The weights changed by hand since the last update. If no update follows, that was not training but, for
            example, the loading of a checkpoint.
    """

    def __init__(self, run: Run, limit: int | None) -> None:
        self.run, self.limit = run, limit
        self.stepping = 0
        self.pending = self.touched = 0
        self.current: Update | None = None
        self._records: WeakTable[OptimizerRecord] = WeakTable()

    def stop_if_due(self) -> None:
        """Stop if the limit is reached. This is called before new training work, so the last iteration can finish."""
        if self.limit is not None and self.run.updates >= self.limit:
            raise StepLimitReached

    def register(self, optimizer: Optimizer, made: Site | None = None) -> OptimizerRecord:
        """The record of an optimizer, brought up to date with the weights that it holds."""
        run = self.run
        record = self._records.get(optimizer)
        if record is None:
            line = made.line if made else self._find(optimizer)
            record = OptimizerRecord(type(optimizer).__name__, line, run.lineage.tick)
            self._records.set(optimizer, record)
            run.optimizers = [*run.optimizers[-63:], record]
        for parameter in _parameters(optimizer):
            weight = run.weights.of(parameter)
            if not record.weights & weight.bit:
                record.weights |= weight.bit
                weight.persistent, weight.optimizers = True, [*weight.optimizers[-3:], record]
        return record

    def _find(self, optimizer: Optimizer) -> Line | None:
        """The line of an optimizer that was made before the watching began."""
        name = (self.run.name(optimizer) or "").rpartition(".")[2]
        return source.last_assignment(name, self.run.frames())

    def begin(self, optimizer: Optimizer, site: Site | None = None) -> None:
        """The gradients are complete, and the optimizer is about to use them."""
        if getattr(optimizer, "found_inf", 0):  # a GradScaler tells a fused optimizer to skip the step
            return
        record = self.register(optimizer)
        for weight in self.run.weights.among(record.weights):
            # Reentrant checkpoints hide their weights from the graph.
            weight.gradients = weight.gradients or int(weight.grad is not None)
        self.current = Update(site or self.run.sites.at(sys._getframe(1)), record, record.weights)
        self.run.notify("on_update", self.current)

    def end(self, optimizer: Optimizer) -> None:
        update, self.current = self.current, None
        if update is not None and update.optimizer is not None:
            update.optimizer.steps += 1
            self.run.updates += 1
            self.pending &= ~update.weights
            for weight in self.run.weights.among(self.touched):
                weight.written = True
            self.touched = 0
            self.run.notify("on_updated", update, _parameters(optimizer))

    def written(self, weight: Weight, op: Op) -> None:
        """Record that a weight was changed by hand. In a run with no optimizer, that counts as an update."""
        run = self.run
        copied = op.name == "copy_" and any(known and known.alias not in (None, weight) for known in op.sources)
        if op.name == "set data" and "module.py" in op.site.torch_files:  # Module.to()
            return
        if run.iteration > 1:
            self.touched |= weight.bit
        weight.written |= copied or (run.iteration > 1 and not run.optimizers)
        if weight.bit & self.pending and not run.optimizers:
            run.notify("on_update", Update(op.site, None, self.pending))
            run.updates += 1
            self.pending = 0


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
