"""Flags of 0 and 1 are used as row numbers, where a boolean mask was meant."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from ..observe import names
from ..observe.check import Check
from ..observe.ops import Op
from ..observe.origins import Cut
from ..observe.run import Run
from ..observe.sites import Site


@dataclass
class _Use:
    """The indexing at one site: the names of the tensor and the index, and whether any flag has been 1 (`raised`)."""

    state: str
    flags: str
    example: list[int]
    writes: bool  # a read is less suspect: it may be a beam search that keeps its two best rows
    calls: int = 0
    raised: bool = False


class FlagsAsIndices(Check):
    ops = frozenset({"__setitem__", "__getitem__", "index_put_", "index_put", "index_fill_", "index_fill"})

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.uses: dict[Site, _Use] = {}
        self.innocent: set[Site] = set()  # sites that have used an index other than 0 and 1

    def on_op(self, op: Op) -> None:
        state, known = op.inputs[0], op.sources[0]
        if op.site in self.innocent or not op.site.by_user or not state.is_floating_point() or len(op.args) < 2:
            return
        if known is None or known.weights_only or not (known.weights or any(known.marked(Cut)) or "zeros" in known.op):
            return
        if "fill" in op.name:
            indices = {op.args[1]: op.argument(2, "index")}
        else:
            items = op.args[1] if isinstance(op.args[1], tuple) else (op.args[1],)
            after = next((axis for axis, item in enumerate(items) if item is ...), len(items))
            indices = {axis if axis < after else axis - len(items): item for axis, item in enumerate(items)}
        arrays = {axis: item for axis, item in indices.items() if isinstance(item, torch.Tensor | np.ndarray | list)}
        if len(arrays) != 1 or any(item is None for item in indices.values()):
            return
        ((axis, given),) = arrays.items()
        flags = torch.as_tensor(given)
        if flags.dtype not in (torch.int64, torch.int32) or flags.numel() != state.shape[axis] or flags.numel() < 3:
            return
        if flags.min() < 0 or flags.max() > 1:
            self.innocent.add(op.site)
            return
        use = self.uses.get(op.site)
        if use is None:
            what = names.quoted(self.run.name(state), "the state"), names.quoted(self.run.name(given), "the index")
            use = self.uses[op.site] = _Use(*what, [], op.name != "__getitem__")
        use.calls += 1
        if not use.raised:
            use.example, use.raised = flags.flatten()[:8].tolist(), bool(flags.any())

    def on_end(self) -> None:
        for site, use in self.uses.items():
            if site not in self.innocent:
                message = (
                    f"Here {use.flags} looks like a mask: in {use.calls} calls it held a 0 or a 1 for each row of "
                    f"{use.state}, such as {use.example}. But PyTorch reads integers as indices, so this only ever "
                    "selects rows 0 and 1."
                )
                fix = "Turn the flags into a mask with .bool(), or pass them as starts= to tt.Stateful."
                self.report(
                    "flags-as-indices",
                    "warning" if use.writes and use.raised and use.calls > 1 else "note",
                    site.line,
                    message,
                    fix,
                )
