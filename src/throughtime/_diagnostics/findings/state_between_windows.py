"""A layer starts each call from a new state, although each call's input seems to continue the previous one."""

from __future__ import annotations

from dataclasses import dataclass

from ..._torch_private import base_of
from ..observe.check import Check
from ..observe.ops import CELLS, DETACHING, FACTORIES, RECURRENT, Op, recurrence
from ..observe.origins import Origin
from ..observe.run import Run
from ..observe.sites import Line, Site
from .state_flow import restart_line

_WINDOWS = 3


@dataclass
class _Layer:
    """The calls of a recurrent layer at one site.

    Attributes:
        consecutive: How many inputs began, in memory, where the previous one ended.
        dropped: How often the returned state was detached and then not used.
        carried: Whether the layer has ever been given a real state, which clears it.
    """

    state: tuple[int, ...] | None = None  # its shape, if that tells it from the output
    start: Origin | None = None
    follows: int = 0  # the address at which the next window of the same tensor would begin
    detached: Origin | None = None
    consecutive: int = 0
    dropped: int = 0
    line: Line | None = None
    carried: bool = False


class StateBetweenWindows(Check):
    """This is only a note, because training on independent windows is common."""

    ops = (RECURRENT - CELLS) | DETACHING

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.layers: dict[Site, _Layer] = {}

    def on_op(self, op: Op) -> None:
        if op.name in DETACHING:
            layer = self.layers.get(op.sources[0].site) if op.sources[0] else None
            if layer and op.inputs[0].shape == layer.state:
                layer.detached = op.origin
            return
        call = recurrence(op)
        if not op.graph or op.site.opaque or call.time is None or call.steps == 1:
            return
        layer, known = self.layers.setdefault(op.site, _Layer()), op.source(call.state[0])
        layer.carried |= known is None or known.op not in FACTORIES | DETACHING or bool(known.marks)
        if layer.carried:
            return
        x, state, whole = call.x, call.state[0], base_of(call.x)
        piece = whole is not None and whole.dim() == 3 and call.steps < whole.shape[call.time]
        along_time = piece and whole.stride(call.time) == x.stride(call.time)
        layer.consecutive += along_time and x.data_ptr() == layer.follows
        layer.follows = x.data_ptr() + call.steps * x.stride(call.time) * x.element_size()
        layer.dropped += layer.detached is not None and layer.detached.first_reader is None
        if layer.line is None and max(layer.consecutive, layer.dropped) >= _WINDOWS:
            layer.line = restart_line(self.run, op.site, state, known if known is not layer.start else None)
        layer.start, layer.detached = known, None
        layer.state = None if state.shape == op.outputs[0].shape else tuple(state.shape)

    def on_end(self) -> None:
        for site, layer in self.layers.items():
            if layer.line and site.reached and not layer.carried:
                if layer.dropped >= _WINDOWS:
                    evidence = f"the state that it returned was detached {layer.dropped} times and then never used"
                else:
                    evidence = f"{layer.consecutive} of its inputs continued the previous input"
                message = f"The layer at {site.line} starts every call from a new state, although {evidence}."
                fix = (
                    "If it should remember from one call to the next, pass it the detached state of the previous call, "
                    "or use tt.Stateful."
                )
                self.report("state-not-passed", "note", layer.line, message, fix)
