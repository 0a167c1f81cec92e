"""The state that a `Stateful` carries through training is changed by validation, or by an optimizer's closure."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from ..observe.check import Cause, Check
from ..observe.ops import Op
from ..observe.run import Run, StreamEvent
from ..observe.sites import Line, Site
from ..observe.tensors import WeakTable
from ..trace.calls import is_loss

_FRESH = (
    "Validate inside `with tt.fresh(model):`. That starts from the initial state, and restores the training state "
    "afterwards."
)


@dataclass
class _Last:
    """The last call of one Stateful.

    Attributes:
        stream: The stream object that the call left. After ordinary training this is only its id, because the object
            holds a graph.
        evaluating: Whether it ran in eval mode.
        closure: Which call of an optimizer's closure it was part of, or 0.
        block: The line that turned gradients off.
        inherited: Whether it started from the state that training left, directly or through calls like itself.
        scored: Whether a loss has since been computed without gradients.
    """

    site: Site
    stream: object
    training: bool
    evaluating: bool
    closure: int
    block: Line
    inherited: bool
    scored: bool = False


class StreamMoved(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.last: WeakTable[_Last] = WeakTable()
        self.closure = 0
        self.inherited = False

    def on_closure(self, evaluation: int) -> None:
        self.closure = evaluation
        for last in self.last.values() if not evaluation else ():
            if last.closure and last.training:
                last.stream, last.closure = id(last.stream), 0

    def on_op(self, op: Op) -> None:
        if self.last and not torch.is_grad_enabled() and is_loss(op.name):
            for last in self.last.values():
                last.scored = True

    def on_stream(self, rnn: nn.Module, event: StreamEvent, site: Site) -> None:
        last, stream = self.last.get(rnn), vars(rnn).get("_stream")
        training = torch.is_grad_enabled() and rnn.training
        if event == "return":
            block = site.caller if torch.is_grad_enabled() else self.run.lineage.no_grad_line(site)
            kept = id(stream) if training and not self.closure else stream
            self.last.set(rnn, _Last(site, kept, training, not rnn.training, self.closure, block, self.inherited))
            return
        goes_on = event == "call" and last is not None and id(stream) == _identity(last.stream)
        self.inherited = goes_on and last is not None and (last.training or last.inherited)
        if last is None or not training:
            return
        if goes_on and 0 < last.closure < self.closure:
            message = (
                "The optimizer calls its closure several times in one step, and each call advances the state of "
                f"`{self.run.full_name(rnn)}`. So the same input starts from a different state each time."
            )
            fix = (
                "Run the closure's forward pass inside `with tt.branch(model):`. After the step, run the input once "
                "more to advance the state."
            )
            self.report("stream-moved", "warning", site.caller, message, fix)
        elif not last.training and self.run.updates and _validates(last, goes_on):
            effect = f"Training at {site.caller} then continues from the state that validation left."
            effect = effect if goes_on else "It also starts from the state that training left."
            message = (
                f"This validation changes the state that `{self.run.full_name(rnn)}` carries between calls. {effect}"
            )
            other = last.block, "The validation begins here."
            self.add(Cause("stream-moved", last.site.caller, message, _FRESH, other, sure=goes_on))

    def on_end(self) -> None:
        self.last.clear()


def _validates(last: _Last, goes_on: bool) -> bool:
    """Whether the last call was validation. Calls from the initial state that reach no loss are a burn-in instead."""
    return (last.scored and goes_on) or (last.inherited and (last.scored or last.evaluating))


def _identity(stream: object) -> int:
    return stream if isinstance(stream, int) else id(stream)
