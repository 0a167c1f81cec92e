"""One autocast block spans several updates, so its cached casts of the weights go stale."""

from __future__ import annotations

import torch

from ..observe.check import Check
from ..observe.graph import Backward
from ..observe.ops import Op
from ..observe.run import Run, Update
from ..observe.sites import Line


class AutocastSpansSteps(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.key = object()
        self.block: Line | None = None  # the block that was open at the last update

    def on_update(self, update: Update) -> None:
        self.block = self.run.autocast

    def on_op(self, op: Op) -> None:
        if self.run.autocast is None:
            self.block = None

    def on_backward(self, backward: Backward) -> None:
        block = self.run.autocast or self.block
        if block is None:
            return
        for node, _ in backward.nodes:
            if node.name() != "ToCopyBackward0":
                continue
            weight = self.run.weights.table.get(getattr(node.next_functions[0][0], "variable", None))
            cast_at = node.metadata.setdefault(self.key, self.run.updates)
            if weight and weight.trained and cast_at < self.run.updates and torch.is_autocast_cache_enabled():
                self.report(
                    "autocast-spans-steps",
                    "warning",
                    block,
                    "This autocast block stays open across several updates. Autocast converts each weight once and "
                    f"reuses the copy until the block ends. So iteration {self.run.iteration} still uses "
                    f"`{weight.name}` as it was before update {cast_at + 1}, and the forward pass never sees the "
                    "updated weights.",
                    "Open the autocast block inside the loop, around the forward pass and the loss only.",
                    ("computed-once", "state-not-detached", "gradient-fades-over-lags", "gradient-explodes"),
                )
                return
