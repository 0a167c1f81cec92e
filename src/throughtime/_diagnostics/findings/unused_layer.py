"""A layer that an optimizer holds, but that is never called or whose result is never used."""

from __future__ import annotations

from ..observe.check import Cause, Check
from ..observe.graph import Backward
from ..observe.ops import RECURRENT, Op
from ..observe.origins import Cut
from ..observe.run import Run, Update
from ..observe.sites import Line, Site
from ..observe.weights import Weight
from ..trace.calls import ancestors

_CODE = "weight-unused"
_FIX = "If the layer is not needed, remove it."


class UnusedLayer(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.seen: set[tuple[Site, int, bool]] = set()
        self.uses: dict[int, list[Site]] = {}  # by the bit of each weight that is used, the sites that build a graph
        self.after: dict[Site, Line] = {}  # for a layer whose result is dropped, the line where the model goes on
        self.excused = 0  # weights that are frozen, or that reach a loss across a cut

    def on_op(self, op: Op) -> None:
        call = op.call
        if (
            call is None
            or op.written
            or (op.site, op.origin.own_weights, op.graph) in self.seen
            or len(self.seen) > 10_000
        ):
            return
        self.seen.add((op.site, op.origin.own_weights, op.graph))
        for weight in (value.weight for value in call.weights if len(call.weights) < len(call.inputs)):
            if weight:
                self.uses.setdefault(weight.bit, []).extend([op.site] if op.graph else [])

    def on_backward(self, backward: Backward) -> None:
        for cut in backward.loss.marked(Cut):
            self.excused |= cut.weights
        if self.run.tape.keeping:
            self._follow(backward)

    def _follow(self, backward: Backward) -> None:
        """For each layer whose result is dropped, find the next one of its kind whose result reaches the loss."""
        tape = self.run.tape
        live = set(ancestors(map(tape.value, backward.roots)))
        waiting: dict[bool, set[Site]] = {False: set(), True: set()}
        for call in tape.calls:
            if call.weights and call in live:
                self.after.update(dict.fromkeys(waiting[call.name in RECURRENT], call.line))
                waiting[call.name in RECURRENT].clear()
            elif call.weights and call.gradients:
                waiting[call.name in RECURRENT].add(call.site)

    def on_update(self, update: Update) -> None:
        if update.optimizer and update.optimizer.steps < 2:
            held = ((weight, weight.tensor()) for weight in self.run.weights.among(update.weights))
            self.excused |= sum(weight.bit for weight, tensor in held if tensor is None or not tensor.requires_grad)

    def on_end(self) -> None:
        if self.run.ending != "finished" or self.run.iteration < 2:  # the script may have used the layer later on
            return
        for weight in self.run.weights.all:
            idle = not (weight.gradients or weight.written or weight.bit & self.excused) and len(weight.shape) > 1
            if not (idle and weight.created and any(optimizer.steps > 1 for optimizer in weight.optimizers)):
                continue
            evidence = f"An optimizer holds `{weight.name}`, but it got no gradient in {self.run.updates} updates."
            if weight.bit not in self.uses:
                self.add(self._never_called(weight, weight.created[0].line, f"{evidence} Its layer is never called."))
            elif sites := self.uses[weight.bit]:
                message, after = f"{evidence} The result of this line never reaches the loss.", self.after.get(sites[0])
                other = (after, "The forward pass continues here without that result.") if after else None
                self.add(Cause(_CODE, sites[0].line, message, f"Use the result. {_FIX}", other, sure=False))

    def _never_called(self, weight: Weight, made: Line, message: str) -> Cause:
        """Look for a layer of the same shape that is called twice, or that was made in the same list."""
        every = self.run.weights.all
        index = every.index(weight)
        for twin in [*reversed(every[:index]), *every[index + 1 :]]:
            sites = [site for site in self.uses.get(twin.bit, ()) if site.reached]
            if twin.shape != weight.shape or not twin.created or not sites:
                continue
            again = [line for site in sites[1:] if (line := site.apart_from(sites[0])[0]).in_module]
            if again or twin.created[0].line == made:
                message += f" The layer with `{twin.name}`, which has the same shape, is called here in its place."
                first = sites[0].apart_from(sites[-1])[0] if again else sites[0].line
                other = (first, "That layer is also called here.") if again else (made, "The layers are made here.")
                fix = f"Call the layer with `{weight.name}` where you meant to. {_FIX}"
                return Cause(_CODE, again[-1] if again else first, message, fix, other, sure=bool(again))
        return Cause(_CODE, made, message, _FIX, sure=False)
