"""Follows the changes of the weights, by optimizers and by hand, and notes a few numbers for each."""

import math
from typing import Any

from torch.optim import Optimizer

from . import names, source
from .calls import Call, Weight, mask_of
from .functions import RANDOM
from .records import Log, Spoiled, Step, Updater
from .sites import Line, Site
from .tensors import WeakTable, norms


class StepLimitReached(BaseException):
    """Ends a run that has made `steps` updates. A script's `except Exception` does not catch it."""


class Updates:
    """Counts the updates of a run, and stops the run when their number reaches the limit."""

    def __init__(self, log: Log, limit: int | None) -> None:
        self.log, self.limit = log, limit
        self.stepping = 0  # how many calls of `step()` are running. It is 0 while their closure runs
        self.closure = 0  # which call of an optimizer's closure is running
        self.pending = 0  # the weights that have got a gradient since they last changed
        self.last: Spoiled | None = None  # the latest backward pass, as it is logged if it turns out not to be finite
        self.loss = 0.0  # of that pass
        self._touched = 0  # changed by hand; if no update follows, that was not training but loading a checkpoint
        self._records: WeakTable[Updater] = WeakTable()
        self._by_hand: Updater | None = None
        self._current: Updater | None = None
        self._fingerprint = 0.0

    def stop_if_due(self) -> None:
        """Stop if the limit is reached. This is called before new training work, so the last iteration can finish."""
        if self.limit is not None and self.log.updates >= self.limit:
            raise StepLimitReached

    def register(self, optimizer: Optimizer, made: Site | None = None) -> Updater:
        """The record of an optimizer, brought up to date with the weights that it holds."""
        log, updater = self.log, self._records.get(optimizer)
        if updater is None:
            updater = Updater(type(optimizer), made.line if made else self._made_earlier(optimizer), log.tape.tick)
            self._records.set(optimizer, updater)
            log.updaters.append(updater)
        if made or not updater.steps:
            updater.groups = [
                (mask_of(map(log.weights.of, group["params"])), {key: group[key] for key in group if key != "params"})
                for group in optimizer.param_groups
            ]
            for weight in (weight for mask, _ in updater.groups for weight in log.weights.among(mask)):
                updater.weights |= weight.bit
                weight.persistent = weight.held = True
        return updater

    def _made_earlier(self, optimizer: Optimizer) -> Line:
        """The line that assigns an optimizer which was made before the watching began."""
        return source.assignment(names.name_of(optimizer, self.log.sites) or "", *self.log.sites.here().lines)

    def begin(self, optimizer: Optimizer, site: Site) -> None:
        """The gradients are complete, and the optimizer is about to use them."""
        if not getattr(optimizer, "found_inf", 0):  # a GradScaler tells a fused optimizer to skip the step
            self._current = updater = self.register(optimizer)
            updater.step, updater.rate = self.log.tape.mark(site, "step"), float(optimizer.param_groups[0].get("lr", 0))
            updater.live += updater.rate >= 1e-3 * updater.first_rate
            self._measure(updater)
            self.log.note("step", site, updater.weights)

    def end(self) -> None:
        updater, self._current = self._current, None
        if updater is None:
            return
        self._count(updater)
        for weight in self.log.weights.among(self._touched):
            weight.written = True
        self._touched = 0
        for weight in self.log.weights.among(updater.weights if self.log.stretch or updater.steps == 1 else 0):
            weight.stepped = True
            if (tensor := weight.tensor()) is not None:
                self.log.tape.note_write(tensor, updater.step)

    def _measure(self, updater: Updater) -> None:
        log = self.log
        found = [(weight, grad) for weight in log.weights.among(updater.weights) if (grad := weight.grad) is not None]
        sizes = norms(grad for _, grad in found)
        for (weight, _), size in zip(found, sizes, strict=True):
            weight.gradients, weight.moving = weight.gradients + 1, weight.moving or size != 0
        step = Step(log.updates + 1, self.loss, {w.bit: size for (w, _), size in zip(found, sizes, strict=True)})
        if not updater.steps:
            updater.size = self._size(updater)
        if math.isfinite(total := math.hypot(*sizes)) and math.isfinite(self.loss):
            updater.early += [step] if len(updater.early) < 5 else []
            updater.late.append(step)
            updater.peak = step if total >= updater.peak.norm() else updater.peak
        elif found and self.last and not (log.spoiled and log.spoiled.updater):
            log.spoiled = self.last._replace(updater=updater, update=step.number, size=self._size(updater))

    def _size(self, updater: Updater) -> float:
        held = (weight.tensor() for weight in self.log.weights.among(updater.weights))
        return math.hypot(*norms(tensor.detach() for tensor in held if tensor is not None))

    def written(self, weight: Weight, call: Call) -> None:
        """Note that a weight was changed by hand. In a run with no optimizer, that counts as an update."""
        log, site = self.log, call.site
        if call.name == "set data" and "module.py" in site.torch_files:  # Module.to()
            return
        constructing = site.lines == weight.created.site.lines
        if (not weight.gradients or call.name in RANDOM) and not constructing:
            weight.set = log.tape.mark(site)
        alone = not any(updater.kind for updater in log.updaters)
        copied = call.name == "copy_" and any(value.alias not in (None, weight) for value in call.inputs)
        self._touched |= weight.bit if log.iteration > 1 else 0
        weight.written |= copied or (log.iteration > 1 and alone and bool(weight.gradients))
        if weight.bit & self.pending and alone:
            if self._by_hand is None:
                log.updaters.append(by_hand := Updater(None, site.line))
                self._by_hand = by_hand
            self._by_hand.weights |= self.pending
            self._by_hand.step = call
            self.log.note("step", site, self.pending)
            self._measure(self._by_hand)
            self._count(self._by_hand)

    def _count(self, updater: Updater) -> None:
        updater.steps += 1
        self.log.updates += 1
        self.pending &= ~updater.weights

    def catch_up(self, measure: bool) -> None:
        """Count an update by hand that was made while the doctor rested, if the weights have changed since."""
        if (updater := self._by_hand) is not None:
            before, self._fingerprint = self._fingerprint, self._size(updater)
            if self.pending and before != self._fingerprint:
                self._count(updater)
            if measure:
                self._measure(updater)

    def schedule(self, scheduler: Any, site: Site) -> None:
        if updater := self._records.get(getattr(scheduler, "optimizer", None)):
            updater.scheduled = self.log.tape.mark(site)
