"""Traces a crash on a shape, a type or a length back to its cause. Failing that, it reports the line that raised."""

from __future__ import annotations

import re
from types import FrameType

from torch import nn

from ..._torch_private import PACK
from ..observe import names
from ..observe.check import Cause, Check
from ..observe.ops import FACTORIES, RECURRENT, Op
from ..observe.run import Crash, Run
from ..observe.sites import Line
from ..observe.tape import Call
from ..trace import dtypes, lengths, shapes, state
from ..trace.axes import described, is_carried
from ..trace.calls import PRODUCTS, is_loss, source_of

_TYPE = re.compile(r"dtype|scalar type|\b(Long|Double|Float|Int|Half|Bool|Byte)\b|Input type|must be long")
_SHAPE = re.compile(r"size|shape|dimension|\bdim\b|\dd\b|channels|should contain|indices|multi-target", re.I)
_TUPLE = re.compile(r"tuple|PackedSequence")


class CrashCause(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.failed: tuple[tuple[object, ...], Cause] | None = None

    def on_op_error(self, op: Op, error: Exception) -> None:
        cause = self._of_call(op, op.call, str(error)) if op.call and op.name not in RECURRENT else None
        self.failed = (error.args, cause) if cause else None

    def _of_call(self, op: Op, call: Call, text: str) -> Cause | None:
        frames = [(frame, frame.f_lineno) for frame in self.run.frames()]
        if _TYPE.search(text) and (odd := dtypes.odd_dtype(call)):
            return dtypes.wrong_dtype(self.run, *odd, f"`{op.name}` at {op.site.line}", op.site, frames)
        if op.name == PACK:
            return lengths.packing(op, call)
        if op.name == "ctc_loss":
            return lengths.ctc(op, call)
        if "out of" in text and (cause := lengths.indices(op, call)):
            return cause
        if op.name == "__getitem__" and "out of bounds" in text:
            return shapes.past_the_end(call)
        if op.name == "view" and "stride" in text:
            message = (
                f"`view` cannot reshape this tensor of shape {described(call.inputs[0])}, because it is not contiguous "
                "in memory. That happens after a transpose, and to the output of a layer with batch_first=True."
            )
            fix = "Use reshape instead of view."
            return Cause("shape-mismatch", op.site.line, message, fix)
        if not _SHAPE.search(text) or not call.inputs:
            return None
        return self._state_by_hand(op, call, frames) or shapes.mismatch(call)

    def _state_by_hand(self, op: Op, call: Call, frames: list[tuple[FrameType, int]]) -> Cause | None:
        """Explain a state of the wrong batch size in a hand-written cell, which fails where it meets the input."""
        pair = None if is_loss(op.name) or op.name in PRODUCTS or call.weights else shapes.disagreement(call)
        if pair is None or pair[0].dim or pair[1].dim or not frames:
            return None
        for _, tensor in names.operands(*frames[-1]):
            if names.is_tensor(tensor) and tensor.dim() > 1 and len(tensor) in (sizes := [axis.size for axis in pair]):
                value = self.run.tape.value(tensor)
                made = source_of(value).call
                if is_carried(value, self.run.iteration) or (made and made.name in FACTORIES and "zeros" in made.name):
                    batch = sum(sizes) - len(tensor)
                    return state.batch_mismatch(self.run, value, tensor, len(tensor), batch, op.site, frames)
        return None

    def on_crash(self, crash: Crash) -> None:
        error, line = crash.error, crash.site.line
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            line = Line(error.filename, error.lineno)
        text = str(error).strip().partition("\n")[0][:300]
        message = f"The script failed here in iteration {self.run.iteration}, with {type(error).__name__}: {text}"
        self.report("crash", "error", line, message, "The doctor found no cause for this error. Read the traceback.")
        of_call = self.failed[1] if self.failed and self.failed[0] == error.args else None
        if cause := self._of_tuple(crash) or self._of_layer(crash) or of_call:
            self.add(cause, "error")

    def _users(self, crash: Crash) -> list[tuple[FrameType, int]]:
        return [item for item in crash.frames if self.run.sites.owner(item[0].f_code.co_filename) == "user"]

    def _layer_call(self, crash: Crash) -> tuple[nn.RNNBase | nn.RNNCellBase, object, object] | None:
        """The recurrent layer that raised, with its input and state."""
        for frame, _ in reversed(crash.frames):
            found = names.variables(frame) if frame.f_code.co_name == "forward" else {}
            if isinstance(found.get("self"), nn.RNNBase | nn.RNNCellBase) and "input" in found:
                return found["self"], found.get("orig_input", found["input"]), found.get("hx")
        return None

    def _of_layer(self, crash: Crash) -> Cause | None:
        call = self._layer_call(crash)
        return state.explain_failure(self.run, *call, crash.site, self._users(crash)) if call else None

    def _of_tuple(self, crash: Crash) -> Cause | None:
        layer, users = self._layer_call(crash), self._users(crash)
        if not _TUPLE.search(str(crash.error)) or not users or (layer and names.is_tensor(layer[1])):
            return None
        inner = [("", names.variables(frame).get("input")) for frame, _ in reversed(crash.frames)]
        for name, held in (*names.operands(*users[-1]), *inner):
            if cause := dtypes.not_a_tensor(self.run, name, held, crash.site, "container.py" in crash.site.torch_files):
                return cause
        return None
