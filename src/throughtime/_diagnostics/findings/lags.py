"""A model that does not learn, and whose gradient dies out on its way back through time."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from ..observe.check import Check
from ..observe.graph import Backward
from ..observe.ops import CELLS, RECURRENT, Op, recurrence
from ..observe.run import Run
from ..observe.sites import Line, Site
from ..observe.trend import Trend

_LEAST_STEPS = 16
_LEAST_UPDATES = 50  # a loss that has not fallen means nothing before this many updates
_FADED = 1e-4


@dataclass
class _Layer:
    line: Line
    iteration: int = 0
    norms: dict[int, float] = field(default_factory=dict)  # by step, in the last iteration that was measured
    calls: int = 0


class FadesOverLags(Check):
    """Measures the gradient at each step in the iterations 1, 4, 16, and so on."""

    ops = RECURRENT | {"tanh"}

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.layers: dict[tuple[Site, int], _Layer] = {}
        self.loss = Trend()
        self.due = 1
        self.hooks: list[Any] = []

    def on_op(self, op: Op) -> None:
        if self.run.iteration < self.due or not op.graph or op.site.opaque or len(self.hooks) > 5000:
            return
        call = recurrence(op) if op.name in RECURRENT else None
        layer = self.layers.get(key := (op.site, op.origin.own_weights))
        if layer is None:
            layer = self.layers[key] = _Layer(
                self.run.construction_line(call.weight, op.site) if call else op.site.line
            )
        if layer.iteration != self.run.iteration:
            layer.iteration, layer.calls, layer.norms = self.run.iteration, 0, {}
        if call is None or op.name in CELLS or call.steps == 1:
            step, layer.calls = layer.calls, layer.calls + 1
            self._hook(op.outputs[0], lambda gradient: layer.norms.update({step: gradient.float().norm().item()}))
        elif call.time is not None and call.steps >= _LEAST_STEPS and not layer.calls:
            layer.calls = 1
            self._probe(op, call.time, layer)

    def _hook(self, output: torch.Tensor, receive: Any) -> None:
        index, node = output.output_nr, output.grad_fn

        def hook(gradients: tuple[torch.Tensor | None, ...]) -> None:
            if (gradient := gradients[index]) is not None:
                receive(gradient.detach())

        if node is not None:
            self.hooks.append(node.register_prehook(hook))

    def _probe(self, op: Op, time: int, layer: _Layer) -> None:
        """Measure each step's gradient for a layer that runs a whole sequence in one call.

        Its steps are not visible in the graph, so this runs one row of the batch again, detached and without dropout.
        """
        x, state, weights, biases, depth, _, _, bidirectional, batch_first = op.args
        if bidirectional or x.is_meta:
            return
        row = x.detach().narrow(1 - time, 0, 1).clone().requires_grad_()
        states = [s.detach()[:, :1].contiguous() for s in (state if isinstance(state, tuple | list) else [state])]
        start, fixed = states if op.name == "lstm" else states[0], [weight.detach() for weight in weights]
        # Neither a checkpoint around the call nor autocast's cache may notice this.
        unhooked = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach(), lambda saved: saved)
        with unhooked, torch.autocast(x.device.type, enabled=False):
            y = getattr(torch, op.name)(
                row.to(fixed[0].dtype), start, fixed, biases, depth, 0.0, True, False, batch_first
            )[0]
            (gradient,) = torch.autograd.grad(y.select(time, -1).sum(), row)
        norms = dict(enumerate(gradient.movedim(time, 0).flatten(1).float().norm(dim=1).tolist()))
        layer.norms = norms

        def receive(gradient: torch.Tensor) -> None:
            if gradient.dim() == 3 and gradient.narrow(time, 0, len(norms) // 2).any():
                layer.norms = {}  # the early steps have losses of their own

        self._hook(op.outputs[0], receive)

    def on_backward_done(self, backward: Backward) -> None:
        if backward.accumulates and (loss := backward.loss_value()) is not None:
            self.loss.add(loss)
        if self.run.iteration >= self.due and not backward.create_graph:
            self.due *= 4
            self._unhook()

    def _unhook(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def on_end(self) -> None:
        self._unhook()
        if min(self.loss.count, self.run.updates) < _LEAST_UPDATES or self.loss.end < 0.6 * self.loss.start:
            return
        for layer in self.layers.values():
            norms = [layer.norms[step] for step in sorted(layer.norms)]
            if len(norms) >= _LEAST_STEPS and norms[0] < _FADED * norms[-1]:
                reach = sum(norm > _FADED * max(norms) for norm in norms)
                message = (
                    f"The gradient vanishes on its way back through time. In iteration {layer.iteration}, its norm was "
                    f"{norms[-1]:.3g} at the last of {len(norms)} steps and {norms[0]:.3g} at the first. Only {reach} "
                    f"steps get more than {_FADED:g} times the largest norm. In {self.run.updates} updates the loss "
                    f"went {self.loss}. If the task depends on the early steps, this may be why the model does not "
                    "learn."
                )
                fix = (
                    "Use gated units that remember from the start, such as an LSTM whose forget gate has a high "
                    "initial bias. Or add a loss at earlier steps. tt.gradient_flow shows how fast the gradient "
                    "vanishes in each layer."
                )
                self.report("gradient-fades-over-lags", "note", layer.line, message, fix)
                return
