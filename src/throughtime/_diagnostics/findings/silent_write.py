"""A write through `.data` changes a tensor that backward needs. Autograd cannot see it, so nothing is raised."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ..observe import names, source
from ..observe.check import Check
from ..observe.graph import Backward, saved
from ..observe.ops import Op
from ..observe.origins import Origin
from ..observe.run import Run
from ..observe.sites import Site
from ..observe.tensors import WeakTable, storage_of

_SEARCHES = 4  # how often the graph is searched for each site that writes


@dataclass(frozen=True)
class _Write:
    site: Site
    tick: int
    size: int
    maker: Origin


class SilentWrite(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.writes: WeakTable[_Write] = WeakTable()
        self.searches: Counter[Site] = Counter()

    def on_op(self, op: Op) -> None:
        if not op.written or op.name == "set data" or op.site.opaque or self.searches[op.site] >= _SEARCHES:
            return
        known, storage = op.source(op.written[0]), storage_of(op.written[0])
        if known and known.data_of and not known.alias and storage is not None:
            self.writes.set(storage, _Write(op.site, op.origin.tick, op.written[0].numel(), known.data_of))

    def on_backward_done(self, backward: Backward) -> None:
        self.searches.update({write.site for write in self.writes.values()})
        self.writes.clear()

    def on_backward(self, backward: Backward) -> None:
        for node, origin in backward.nodes if self.writes else ():
            for tensor in (tensor for _, tensors in saved(node) for tensor in tensors):
                write = self.writes.get(storage_of(tensor))
                if write and origin.tick < write.tick and tensor.numel() >= write.size:
                    what = names.quoted(source.write_target(write.site.line), "a tensor")
                    message = (
                        f"This line changes {what} after `{origin.op}` at {origin.site.line} saved it for the backward "
                        f"pass in iteration {self.run.iteration}. Autograd cannot see writes through .data, so it "
                        "computes a wrong gradient from the new values."
                    )
                    fix = "Make a new tensor instead, for example with torch.where, or write only after backward()."
                    # Overwriting a result at once is an old way to make a straight-through estimator.
                    self.report(
                        "in-place-write", "note" if origin is write.maker else "warning", write.site.line, message, fix
                    )
