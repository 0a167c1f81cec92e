"""Runs the experiments on the first passes of each training loop, within a time limit."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch

from ..experiments.batch import find_samples, find_sequences
from ..experiments.other_samples import check_other_samples
from ..experiments.padding import check_padding
from ..experiments.replay import Abandoned, Replay
from ..experiments.steps import check_steps
from ..experiments.target_leak import check_target_leak
from ..experiments.weights import where_effect_is_lost
from ..observe.check import VANISHING, Cause, Check
from ..observe.graph import Backward
from ..observe.run import Run
from ..observe.sites import Site
from ..observe.weights import gradient_norm

SECONDS = 10.0  # of the watched thread's processor time, for all experiments of a run
_LOOPS, _PASSES = 6, 2  # how many training loops are examined, and how many passes of each
_EXPLAINS = {
    "axes-swapped": (*VANISHING, "loss-broadcasts", "padding-read", "steps-ignored", "weight-unused", "samples-mixed"),
    "steps-ignored": (*VANISHING, "weight-unused"),
    "gradient-cut": VANISHING,
}


class RunExperiments(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        # How often each training loop has been replayed. The site of its backward() and its weights identify a loop.
        self.passes: Counter[tuple[Site, int]] = Counter()
        self.left = SECONDS
        self.replay: Replay | None = None
        self.causes: dict[tuple[Site, int], dict[str, Cause]] = {}  # for each loop, one of each code
        self.moving = 0  # weights that have had a gradient other than zero
        self.lost: dict[int, Cause] = {}  # for the others, where their effect ends

    def on_backward(self, backward: Backward) -> None:
        tape, loop = self.run.tape, (backward.site, backward.weights & self._persistent(backward))
        if not backward.accumulates or backward.site.opaque or self.left <= 0:
            return
        if loop not in self.passes and len(self.passes) < _LOOPS:
            self.passes[loop], tape.keep_until = 0, self.run.iteration + 3
        if not tape.keeping or self.passes.get(loop, _PASSES) >= _PASSES:
            return
        self.passes[loop] += 1
        with self._experiment() as deadline:
            self.replay = replay = Replay([tape.value(root) for root in backward.roots], tape.calls, deadline)
            if all(replay.base[root].isfinite().all() for root in replay.roots if root in replay.base):
                self._examine(replay, loop)

    def _persistent(self, backward: Backward) -> int:
        return sum(weight.bit for weight in self.run.weights.among(backward.weights) if weight.persistent)

    @contextmanager
    def _experiment(self) -> Iterator[float]:
        """Time an experiment, give it its deadline, and restore the script's random state afterwards."""
        start, state = time.thread_time(), torch.get_rng_state()
        self.run.experimenting = True
        try:
            with suppress(Abandoned), torch.no_grad(), torch.autocast("cpu", enabled=False):
                yield start + self.left
        finally:
            torch.set_rng_state(state)
            self.run.experimenting = False
            self.left -= time.thread_time() - start

    def _examine(self, replay: Replay, loop: tuple[Site, int]) -> None:
        found, attempt = find_sequences(replay)[:3], self.passes[loop] - 1
        batch, causes = find_samples(self.run, replay, found, attempt), self.causes.setdefault(loop, {})
        if batch and batch.streaming:  # the first pass could not show that a state is carried
            causes.pop("axes-swapped", None)

        def first(experiment: Iterator[Cause]) -> bool:
            """Record the first cause that an experiment finds, and return whether that cause is sure."""
            with suppress(Abandoned):
                for cause in experiment:
                    if cause.code not in causes or cause.sure > causes[cause.code].sure:
                        causes[cause.code] = cause
                    return cause.sure
            return False

        if not first(check_other_samples(replay, found, batch)):  # the other experiments need the axes to be right
            for each in found:
                first(check_padding(replay, each))
                first(check_target_leak(replay, each))
                if not attempt:
                    first(check_steps(replay, each))

    def on_backward_done(self, backward: Backward) -> None:
        replay, self.replay, still = self.replay, None, 0
        for weight in self.run.weights.among(backward.weights & ~self.moving if backward.accumulates else 0):
            # A bias before a normalisation or a softmax has no effect either, and does no harm.
            if len(weight.shape) < 2 or (weight.grad is not None and gradient_norm([weight]) != 0):
                self.moving |= weight.bit
            elif weight.grad is not None and weight.bit not in self.lost:
                still |= weight.bit
        if replay is None or not replay.complete:
            return
        values = {value.weight.bit: value for value in replay.base if value.weight and value.weight.bit & still}
        for bit in sorted(values)[-4:]:  # the later layers lie nearer to the cause
            with self._experiment():
                if cause := where_effect_is_lost(replay, values[bit]):
                    self.lost[bit] = cause

    def on_backward_error(self, backward: Backward, error: Exception) -> None:
        self.replay = None

    def on_end(self) -> None:
        found = [cause for causes in self.causes.values() for cause in causes.values()]
        for cause in self.lost.values():
            bits = sum(bit for bit, other in self.lost.items() if other.line == cause.line) & ~self.moving
            if idle := [
                weight for weight in self.run.weights.among(bits) if weight.optimizers and weight.gradients > 1
            ]:
                names = self.run.weights.listed(sum(weight.bit for weight in idle))
                evidence = f"The gradient of {names} was zero in all {idle[0].gradients} backward passes."
                found.append(replace(cause, message=f"{evidence} {cause.message}"))
        for cause in found:
            self.add(cause, explains=_EXPLAINS.get(cause.code, ()))
