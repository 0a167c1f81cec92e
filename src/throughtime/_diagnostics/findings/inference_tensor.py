"""A tensor that was made under `torch.inference_mode` is used in training."""

from __future__ import annotations

import torch

from ..observe import names
from ..observe.check import Cause, Check
from ..observe.ops import Op
from ..observe.run import Run
from ..observe.sites import Line
from ..observe.tensors import WeakTable, storage_of

_FIX = (
    "Use torch.no_grad() instead of inference mode, or clone the tensor afterwards. If it is a state left over from "
    "evaluation, reset it before training."
)


class InferenceTensor(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        # By storage: the line that made it, and the one to report.
        self.made: WeakTable[tuple[Line, Line]] = WeakTable()

    def on_op(self, op: Op) -> None:
        if not torch.is_inference_mode_enabled():
            return
        block = self.run.lineage.no_grad
        # If a framework opened the block, the user cannot change it.
        own = block is not None and (block.by_user or "_contextlib.py" in block.torch_files)
        line = self.run.lineage.no_grad_line(op.site) if own else op.site.line
        for tensor in op.outputs:
            if tensor.is_inference() and (storage := storage_of(tensor)) is not None:
                self.made.set(storage, (op.site.line, line))

    def on_op_error(self, op: Op, error: Exception) -> None:
        for tensor in op.inputs if "inference tensor" in str(error).lower() else ():
            if made := self.made.get(storage_of(tensor)):
                message = (
                    f"{names.quoted(self.run.name(tensor), 'a tensor')} was made at {made[0]} under "
                    f"torch.inference_mode(). In iteration {self.run.iteration}, {op.site.line} uses it outside that "
                    "mode, where it cannot be saved for a backward pass or changed in place."
                )
                self.report_if_fatal(error, Cause("inference-tensor", made[1], message, _FIX))
                return
