"""Parameters that get gradients, but that nothing updates."""

from __future__ import annotations

from ..observe import names
from ..observe.run import Check, Run, Update
from ..observe.sites import Line
from ..observe.weights import Weight


class NoOptimizer(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.last: Update | None = None
        self.alongside = 0  # weights that held a gradient during an update

    def on_update(self, update: Update) -> None:
        self.last = update
        for weight in self.run.weights.all:
            if weight.lasting and not weight.trainers and weight.grad is not None:
                self.alongside |= weight.bit

    def on_end(self) -> None:
        if self.last is None:
            return
        groups: dict[tuple[Line, str, str], list[Weight]] = {}
        for weight in self.run.weights.among(self.alongside):
            if weight.gradients and not (weight.trainers or weight.written):
                groups.setdefault(self._cause(weight, self.last), []).append(weight)
        for (line, why, fix), weights in groups.items():
            message = (
                f"{names.listed(weight.name for weight in weights)} got gradients, but no optimizer holds them, so "
                f"they did not change in {self.run.updates} updates. {why}"
            )
            fixed = all(weight.evaluating and not weight.hidden for weight in weights) and self._others_train()
            self.report("no-optimizer", "note" if fixed else "warning", line, message.strip(), fix)

    def _others_train(self) -> bool:
        """Whether eval mode sets the weights apart from those that are trained."""
        return any(weight.trained and not weight.evaluating for weight in self.run.weights.all)

    def _cause(self, weight: Weight, update: Update) -> tuple[Line, str, str]:
        trainer = update.trainer
        otherwise = (trainer and trainer.line) or update.site.line
        if weight.hidden:
            attribute, line = weight.hidden
            why = f"`{attribute}` is a plain attribute, so parameters() does not list what it holds."
            fix = "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList for a container, and nn.Parameter for a tensor."
            return line or (weight.created[0].line if weight.created else otherwise), why, fix
        if trainer and weight.created and weight.created[1] > trainer.tick:
            site = weight.created[0]
            made = next((line for line in reversed(site.lines) if line.function != "__init__"), site.line)
            return made, "They are made here, after the optimizer.", "Make the layer once, before the optimizer."
        if weight.created and weight.name.startswith("a "):
            fix = "Store the nn.Parameter itself on the module: convert the tensor before it is wrapped, not after."
            return weight.created[0].line, "The parameter is made here, but no module keeps it.", fix
        fix = "Give them to the optimizer. If they are meant to stay fixed, say so with requires_grad_(False)."
        return otherwise, "", fix
