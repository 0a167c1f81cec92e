"""Parameters that get gradients, but that nothing updates."""

from __future__ import annotations

from ..observe import names
from ..observe.check import Check
from ..observe.graph import Backward
from ..observe.run import Action, Run, Update
from ..observe.sites import Line, Site
from ..observe.weights import Weight


class NoOptimizer(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.last: Update | None = None
        self.alongside = 0  # weights that held a gradient during an update
        self.reached = 0  # weights that a backward pass has given a gradient
        self.fleeting = 0  # those made for this one pass, which may be gone before the update
        self.inputs = 0  # loose parameters whose gradient the script reads, such as a perturbation
        # The shapes of weights whose gradient was assigned by hand, and did not come from a backward pass.
        self.handed: set[tuple[int, ...]] = set()

    def on_backward_done(self, backward: Backward) -> None:
        if not backward.accumulates:
            return
        for weight in self.run.weights.among(backward.weights & ~self.reached if self.last else 0):
            tensor = weight.tensor()
            # A parameter of zeros that is made anew for each batch is just an initial state.
            if weight.created and weight.created[1] >= self.run.last_backward and tensor is not None and tensor.any():
                self.fleeting |= weight.bit
        self.reached |= backward.weights

    def on_gradient(self, weight: Weight, action: Action, site: Site) -> None:
        made = weight.created[0] if action == "read" and weight.created else None
        if made and made.by_user and not made.line.in_module and made.line.function != "__init__":
            self.inputs |= weight.bit

    def on_update(self, update: Update) -> None:
        self.last = update
        self.alongside |= self.fleeting
        self.fleeting = 0
        for weight in self.run.weights.all:
            if weight.persistent and not weight.optimizers and weight.grad is not None:
                self.alongside |= weight.bit
        unreached = self.run.weights.among(update.weights & ~self.reached)
        self.handed.update(weight.shape for weight in unreached if weight.grad is not None)

    def on_end(self) -> None:
        if self.last is None:
            return
        groups: dict[tuple[Line, str, str], list[Weight]] = {}
        for weight in self.run.weights.among(self.alongside & ~self.inputs):
            # A working copy, as in meta-learning, passes its gradients on to the weights that are trained.
            if weight.gradients and not (weight.optimizers or weight.written or weight.shape in self.handed):
                groups.setdefault(self._cause(weight, self.last), []).append(weight)
        for (line, why, fix), weights in groups.items():
            message = (
                f"No optimizer holds {names.listed(weight.name for weight in weights)}. These weights got gradients, "
                f"but did not change in {self.run.updates} updates. {why}"
            )
            fixed = all(weight.evaluating and not weight.hidden for weight in weights) and self._others_train()
            self.report("no-optimizer", "note" if fixed else "warning", line, message.strip(), fix, ["weight-unused"])

    def _others_train(self) -> bool:
        """Whether the trained weights are in training mode. Eval mode then marks the others as frozen."""
        return any(weight.trained and not weight.evaluating for weight in self.run.weights.all)

    def _cause(self, weight: Weight, update: Update) -> tuple[Line, str, str]:
        optimizer = update.optimizer
        otherwise = (optimizer and optimizer.line) or update.site.line
        if weight.hidden:
            attribute, line = weight.hidden
            why = f"`{attribute}` is a plain attribute, so parameters() does not list what it holds."
            fix = "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList for a container, and nn.Parameter for a tensor."
            return line or (weight.created[0].line if weight.created else otherwise), why, fix
        if optimizer and weight.created and weight.created[1] > optimizer.tick:
            site = weight.created[0]
            made = next((line for line in reversed(site.lines) if line.function != "__init__"), site.line)
            why = "They are created here, after the optimizer."
            return made, why, "Create the layer once, before you create the optimizer."
        if weight.created and weight.name.startswith("a "):
            fix = (
                "Store the nn.Parameter itself on the module. Call .to() and the like before you wrap the tensor, "
                "because afterwards they return a plain tensor."
            )
            return weight.created[0].line, "The parameter is created here, but no module keeps it.", fix
        fix = "Pass them to the optimizer. If they are meant to stay fixed, call requires_grad_(False) on them."
        return otherwise, "", fix
