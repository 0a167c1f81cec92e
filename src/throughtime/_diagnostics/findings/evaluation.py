"""Evaluation is not repeatable: its result depends on dropout, a random initial state or an earlier call's state."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ..observe import source
from ..observe.check import Cause, Check
from ..observe.ops import RECURRENT, Op, Recurrence
from ..observe.run import Run
from ..observe.sites import Line, Site
from ..observe.tape import Call, Value
from ..trace.calls import DROPOUTS, MOVES, RANDOM, ancestors, is_loss, layer_of, source_of

_CODE = "evaluation-random"
_EFFECT = "so the same input gives a different result in each call"
_LOOKS = 3  # how many calls are examined at each site, after each call of train() or eval()


class Evaluation(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.looks: Counter[tuple[Site, bool]] = Counter()
        self.mode: object = None
        self.training: dict[Site, Cause] = {}  # dropout that ran without gradients in training mode
        self.inputs: dict[int, tuple[object, ...]] = {}  # for each layer in eval mode, the digest of its last input

    def on_op(self, op: Op) -> None:
        call, noisy = op.call, op.name in DROPOUTS or op.name in RECURRENT
        if call is None or not (noisy or (self.training and not call.gradients and _scores(call))):
            return
        if self.mode is not self.run.last_mode:
            self.mode, self.looks, self.inputs = self.run.last_mode, Counter(), {}
        self.looks[op.site, call.gradients] += 1
        if self.looks[op.site, call.gradients] > _LOOKS:
            return
        if not noisy:
            self._score(call)
        elif (modules := self.run.modules()) and (layer := layer_of(call)):
            evaluating = not all(module.training for module in modules)
            self._start(call, layer, evaluating)
            if evaluating and not layer.stepwise:
                self._repeat(op, call, layer)
            if layer.layers > 1 and layer.dropout and layer.training:
                self._dropout(call)
        elif modules and call.argument(1, "p", 0) and call.argument(2, "training", call.kwargs.get("train", True)):
            self._dropout(call)

    def _start(self, call: Call, layer: Recurrence[Value], evaluating: bool) -> None:
        for state in layer.state:
            made = source_of(state, MOVES | {"mul"}).call
            if made and made.name in RANDOM and made.iteration == call.iteration:
                sure = evaluating and made.site.line.in_module
                if sure or call.iteration > 1:
                    message = f"The layer at {call.site.line} starts from a state that is drawn at random here"
                    fix = "Start from zeros, or from a learned nn.Parameter."
                    self.add(Cause(_CODE, made.line, f"{message}, {_EFFECT}.", fix, sure=sure))

    def _repeat(self, op: Op, call: Call, layer: Recurrence[Value]) -> None:
        """Report a layer that gets the same input twice in eval mode, with its state carried between the calls."""
        if op.inputs[0].is_meta:
            return
        x, key = op.inputs[0].detach().cpu().double(), id(layer.weight)
        digest = (x.shape, float(x.sum()), float(x.square().sum())) if x.std() > 0 else ()
        earlier = layer_of(source_of(layer.state[0]).call)
        kept = earlier and earlier.weight is layer.weight and call.site.line.in_module
        if kept and digest and self.inputs.get(key) == digest and source.assigns_attribute(call.site.line):
            message = f"In eval mode, this layer starts from the state that the previous call left, {_EFFECT}."
            self.add(Cause("state-not-reset", call.line, message, "Start each sequence from a new state."))
        self.inputs[key] = digest

    def _dropout(self, call: Call) -> None:
        """Examine a call that applies dropout, to see whether it should have been off."""
        run, site, modules = self.run, call.site, self.run.modules()
        evaluating = not all(module.training for module in modules)
        if "module.py" not in site.torch_files and source.mentions(site.line, "dropout"):
            forgotten = not source.mentions(site.line, "train")
            if forgotten or evaluating:
                message = f"This dropout call does not follow the module's mode. It stays on after eval(), {_EFFECT}."
                fix = "Pass training=self.training, or use an nn.Dropout attribute."
                self.add(Cause(_CODE, site.line, message, fix, sure=forgotten and evaluating))
                return
        if evaluating and site.layer and site.layer.in_module:
            message = f"This dropout module is created anew in each call. eval() does not reach it, {_EFFECT}."
            self.add(Cause(_CODE, site.layer, message, "Create it once, in __init__."))
        elif not evaluating and not call.gradients and run.updates:
            switched = run.modes.get(modules[0])  # a train() after the last update may be meant as Monte Carlo dropout
            message = f"The model is evaluated in training mode: the dropout of `{run.full_name(modules[0])}` is on"
            fix = "Call .eval() before evaluating, and .train() afterwards. no_grad() does not turn dropout off."
            block: Line = run.lineage.no_grad_line(site)
            sure = not (switched and switched[1] > run.last_backward)
            self.training[site] = Cause(_CODE, block, message, fix, (site.caller, "The model is called here."), sure)

    def _score(self, call: Call) -> None:
        for earlier in ancestors(call.inputs, lambda value: value.call is not None and not value.call.gradients):
            if cause := self.training.get(earlier.site):
                self.add(replace(cause, message=f"{cause.message}, so the score at {call.site.line} is noisy."))
                return


def _scores(call: Call) -> bool:
    """Whether a call computes a loss, or compares predictions with labels."""
    compares = call.name in ("eq", "__eq__") and len(call.inputs) == 2 and all(x.size > 1 for x in call.inputs)
    return compares or is_loss(call.name)
