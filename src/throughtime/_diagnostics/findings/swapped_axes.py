"""Time and batch axes that have changed places."""

from __future__ import annotations

from dataclasses import dataclass

from ..observe.graph import Backward
from ..observe.ops import CELLS, RECURRENT, Op, Recurrence
from ..observe.origins import Cut, Mark
from ..observe.run import Check, Run
from ..observe.sites import Line, Site

SWAP_FIX = "Give the layer batch_first={}, or swap the first two axes of its input with transpose(0, 1)."


@dataclass(frozen=True, eq=False)
class _Swapped(Mark):
    line: Line
    evidence: str
    fix: str
    by_loader: bool = False


@dataclass(frozen=True, eq=False)
class _Batched(Mark):
    """A DataLoader stacked samples into this shape."""

    shape: tuple[int, ...]


class AxesSwapped(Check):
    """Swapped axes raise nothing, but the code around the layer can contradict it."""

    ops = (RECURRENT - CELLS) | {"__getitem__", "stack", "view", "reshape"}

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.layers: dict[Site, tuple[int, tuple[int, ...], Line]] = {}
        self.reshapes: dict[Site, tuple[int, ...]] = {}
        self.streams: set[Site] = set()  # layers that carry their state on: a loader may be cutting time into windows
        self.found: dict[Site, _Swapped] = {}

    def on_op(self, op: Op) -> None:
        if op.site.managed or not op.outputs or op.outputs[0].is_nested:
            return
        shape = tuple(op.outputs[0].shape)
        if op.name in RECURRENT:
            self._layer(op, shape)
        elif op.name == "stack":
            if "collate.py" in op.site.through and len(shape) > 1:
                op.origin.mark(_Batched(op.site, shape))
        elif op.name == "__getitem__":
            self._index(op)
        elif len(shape) == 3 and shape[0] != shape[1] and min(shape[:2]) > 1:
            before = tuple(op.inputs[0].shape)
            if before[:2] == shape[1::-1]:
                self.reshapes[op.site] = before

    def _layer(self, op: Op, shape: tuple[int, ...]) -> None:
        call = Recurrence.of(op)
        if call.time is None or not op.graph:
            return
        steps, batch, known = shape[call.time], shape[1 - call.time], op.source(call.x)
        line = self.run.made(call.weight, op.site)
        if shape == tuple(op.outputs[1].shape):  # the last state could be taken for the output
            self.layers.pop(op.site, None)
        else:
            self.layers[op.site] = call.time, shape, line
        if known and known.site in self.reshapes and known.op in ("view", "reshape"):
            evidence = (
                f"This turns shape {list(self.reshapes[known.site])} into {list(call.x.shape)} for the layer at "
                f"{op.site.line}. `{known.op}` keeps the order in memory, so it mixes the sequences with each other."
            )
            op.origin.mark(_Swapped(op.site, known.site.line, evidence, "Swap the axes with transpose(0, 1)."))
        state = op.source(call.state[0])
        if state and (state.spent or any(state.marked(Cut))):
            self.streams.add(op.site)
        for batched in known.marked(_Batched) if known else ():
            if batched.shape[:2] == (steps, batch) and steps != batch and min(steps, batch) > 1:
                evidence = (
                    f"The DataLoader gives batches of {steps} samples with {batch} steps each, but the layer at "
                    f"{op.site.line} runs along the {steps} samples as if they were time."
                )
                op.origin.mark(_Swapped(op.site, line, evidence, SWAP_FIX.format(not call.time), by_loader=True))

    def _index(self, op: Op) -> None:
        known = op.sources[0]
        if known is None or known.op not in RECURRENT or known.site not in self.layers or not op.graph:
            return
        time, shape, line = self.layers[known.site]
        index = op.args[1] if isinstance(op.args[1], tuple) else (op.args[1],)
        last = [type(item) is int and item == -1 for item in (*index, None)[:2]]
        whole = len(index) <= time or (isinstance(index[time], slice) and index[time] == slice(None))
        if tuple(op.inputs[0].shape) == shape and last[1 - time] and whole and min(shape[:2]) > 1:
            evidence = (
                f"{op.site.line} takes the last step along axis {1 - time} of an output of shape {list(shape)}, but "
                f"with batch_first={bool(time)} that axis is the batch: the layer runs across the samples."
            )
            op.origin.mark(_Swapped(op.site, line, evidence, SWAP_FIX.format(not time)))

    def on_backward(self, backward: Backward) -> None:
        for mark in backward.loss.marked(_Swapped):
            self.found.setdefault(mark.site, mark)

    def on_end(self) -> None:
        for site, mark in self.found.items():
            if not (mark.by_loader and site in self.streams):
                consequences = ("loss-broadcasts", "gradient-fades-over-lags")
                self.report("axes-swapped", "warning", mark.line, mark.evidence, mark.fix, consequences)
