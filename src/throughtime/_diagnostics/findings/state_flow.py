"""A recurrent state that carries no gradient, or no information, from one step to the next."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from ..observe import names, source
from ..observe.check import Check
from ..observe.graph import Backward
from ..observe.ops import DETACHING, FACTORIES, RECURRENT, Op, recurrence
from ..observe.origins import Cut, Origin
from ..observe.run import Run
from ..observe.sites import Line, Site
from ..report import Severity
from .cut_path import describe_cut

_STEPS = 3
# What a state that is cut, dropped or mixed up causes as a side effect.
STATE_CONSEQUENCES = ("gradient-fades-over-lags", "evaluation-holds-graph", "weight-unused", "steps-ignored")


@dataclass
class _Slot:
    """One tensor of a layer's state, at one site.

    Attributes:
        layer: The bit of the layer's first weight, and the tensor's position in the state.
        cuts: How many calls in this iteration got it detached from the previous step.
        blanks: How many calls in this iteration got a new tensor, or the same one as the call before.
    """

    layer: tuple[int, int]
    iteration: int = 0
    cuts: int = 0
    blanks: int = 0
    cuts_ever: int = 0
    tick: int = -1
    calls: int = 0
    cut: Cut | None = None
    longest_cuts: int = 0
    longest_blanks: int = 0
    blank_line: Line | None = None
    name: str | None = None


class StateFlow(Check):
    """Follows the state argument of torch's layers and cells, when they are called one step at a time."""

    ops = RECURRENT

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.slots: dict[tuple[Site, tuple[int, int]], _Slot] = {}
        self.carried: set[tuple[int, int]] = set()  # state tensors that have arrived with their graph, as they should
        self.remembers: set[tuple[int, int]] = set()  # those that have arrived with the right value, but detached

    def on_op(self, op: Op) -> None:
        call = recurrence(op)
        weight = self.run.weights.table.get(call.weight)
        if not op.graph or weight is None:
            return
        for index, tensor in enumerate(call.state):
            layer = weight.bit, index
            if layer in self.carried:
                continue
            known = op.source(tensor)
            if call.steps > 1 or op.site.opaque or (known and known.weights & weight.bit):
                self.carried.add(layer)
                continue
            slot = self.slots.setdefault((op.site, layer), _Slot(layer))
            if slot.iteration != self.run.iteration:
                slot.iteration, slot.cuts, slot.blanks = self.run.iteration, 0, 0
            slot.calls += 1
            cuts = [cut for cut in known.marked(Cut) if cut.weights & weight.bit] if known else []
            cuts = cuts or self._through_numpy(tensor, known, weight.bit)
            tick = known.tick if known else -id(tensor)
            if cuts and (tick != slot.tick or not known):
                self.remembers.add(layer)
                slot.cut, slot.cuts_ever = max(cuts, key=lambda cut: cut.tick), slot.cuts_ever + 1
                # Several states from before the last backward pass belong to parallel agents, not to successive steps.
                slot.cuts = slot.cuts + 1 if slot.cut.made > self.run.last_backward else max(slot.cuts, 1)
                slot.longest_cuts = max(slot.longest_cuts, slot.cuts)
            elif tick == slot.tick or (known and known.op in FACTORIES):
                slot.blanks += 1
                if slot.blanks == _STEPS and slot.blank_line is None:
                    remade = known if tick != slot.tick else None
                    slot.blank_line = restart_line(self.run, op.site, tensor, remade)
                    slot.name = self.run.name(tensor)
                slot.longest_blanks = max(slot.longest_blanks, slot.blanks)
            slot.tick = tick

    def _through_numpy(self, state: torch.Tensor, known: Origin | None, bit: int) -> list[Cut]:
        """If the state has just come from outside torch, the cuts at which this layer's outputs left torch."""
        if known and (known.marks or known.op not in ("tensor", "as_tensor", "from_numpy")):
            return []
        left = (cut for cut, _ in self.run.lineage.left_torch.values())
        return [
            cut for cut in left if cut.weights & bit and cut.shape == state.shape and cut.made > self.run.last_backward
        ]

    def on_end(self) -> None:
        for (site, layer), slot in self.slots.items():
            if layer in self.carried or not site.reached:
                continue
            weight = self.run.weights.listed(layer[0])
            if slot.cut and slot.cut.site.gradient_forwarded:
                continue
            if slot.cut and slot.longest_cuts >= _STEPS - 1:
                _report_cut(self, slot.cut, slot.longest_cuts, weight)
            elif slot.cut and slot.cuts_ever >= _STEPS:
                message = (
                    f"The state of the layer with {weight} is detached after every time step, and each step has its "
                    "own backward pass. No gradient flows back in time, so the layer can only learn from the current "
                    "step."
                )
                fix = (
                    "If that is not intended, detach the state only every few steps, or use tt.Stateful with "
                    "window=tt.Sliding(k)."
                )
                self.report("state-cut-every-step", "note", slot.cut.line, message, fix)
            elif slot.blank_line and layer not in self.remembers:
                given = f"`{slot.name}`, which does not come from the previous step" if slot.name else "a new state"
                message = (
                    f"The layer with {weight} is called at {site.line} for {slot.longest_blanks} or more time steps in "
                    f"a row, each time with {given}. So it remembers nothing from one step to the next."
                )
                fix = (
                    "Initialise the state once per sequence, and pass each step the state that the previous one "
                    "returned."
                )
                self.report("state-not-passed", "warning", slot.blank_line, message, fix, STATE_CONSEQUENCES)


class HandwrittenStateCut(Check):
    """Finds a state that is detached at every step of a hand-written cell, by following `Cut.chain`."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.chains: dict[Site, tuple[Cut, int, bool]] = {}
        self.calls: Counter[Site] = Counter()  # of operations on weights, in this forward pass

    def on_op(self, op: Op) -> None:
        if op.origin.own_weights:
            self.calls[op.site] += 1

    def on_backward_done(self, backward: Backward) -> None:
        loss, calls, self.calls = backward.loss, self.calls, Counter()
        for cut in loss.marked(Cut):
            by_hand = cut.site.by_user and cut.how in DETACHING | {"set data", "tensor", "Variable", "nn.Parameter"}
            if by_hand and cut.chain >= _STEPS - 1 and cut.passes == self.run.iteration - 1:
                trained = cut.weights & loss.weights
                if not trained or trained & loss.reused_weights or not cut.shape:
                    continue
                # An actor may store its states for other code to learn from.
                if not any(calls[origin.site] > 1 or origin.op == "unseen" for origin in backward.fresh):
                    continue
                # After a burn-in, the last steps do keep their history.
                steps = [(origin.tick, node) for node, origin in backward.nodes if origin.site is cut.source]
                if not steps or self.run.lineage.one_step(max(steps, key=lambda step: step[0])[1]):
                    self.chains[cut.site] = cut, trained, self._scored(backward, cut.source) < 2

    def _scored(self, backward: Backward, site: Site) -> int:
        """How many values from a site reach the loss without passing a layer.

        Such values are predictions and not hidden states, so it may be deliberate that they are fed back detached.
        """
        todo: list[Any] = [root.grad_fn for root in backward.roots if root.grad_fn]
        seen, found = {None, *todo}, set()
        while todo:
            node = todo.pop()
            origin = node.metadata.get(self.run.lineage.key)
            if origin and origin.site is site:
                found.add(origin)
            elif not (origin and origin.own_weights):
                parents = {parent for parent, _ in node.next_functions} - seen
                seen |= parents
                todo += parents
        return len(found)

    def on_end(self) -> None:
        for site, (cut, trained, hidden) in self.chains.items():
            if not site.gradient_forwarded:
                _report_cut(self, cut, cut.chain + 1, self.run.weights.listed(trained), "warning" if hidden else "note")


def _report_cut(check: Check, cut: Cut, steps: int, weights: str, severity: Severity = "warning") -> None:
    message = (
        f"{describe_cut(cut)[0]}. It does so at every time step ({steps} times in a row before one backward pass). The "
        f"value of the state is passed on, but no gradient flows back in time, so {weights} cannot learn to remember."
    )
    fix = "Pass the state from step to step as it is. Detach it only once per update."
    check.report("state-cut-every-step", severity, cut.line, message, fix, STATE_CONSEQUENCES)


def restart_line(run: Run, site: Site, state: object, remade: Origin | None) -> Line:
    """The line that makes a new state at each step, or else the call that should pass the old one."""
    depth, frames = len(site.lines) - 1, run.frames()
    while depth and not source.in_loop(site.lines[depth]) and _left_to_caller(frames[depth], site.lines[depth], state):
        depth -= 1
    made = remade.site.lines if remade and remade.site.by_user else ()
    return made[depth] if len(made) > depth and made[:depth] == site.lines[:depth] else site.lines[depth]


def _left_to_caller(frame: FrameType, line: Line, state: object) -> bool:
    """Whether a function's caller chose the state: it is an argument, or the line passes on one that is None."""
    code, found = frame.f_code, names.variables(frame)
    arguments = [(name, found.get(name)) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    handed = any(value is None and [name] in source.operands(line) for name, value in arguments)
    return handed or any(value is state for _, value in names.walk(arguments, modules=False))
