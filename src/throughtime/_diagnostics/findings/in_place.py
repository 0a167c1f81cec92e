"""A tensor that the backward pass needs was changed in place."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..._torch_private import base_of, version_of
from ..observe import graph, names, source
from ..observe.check import Cause, Check
from ..observe.graph import Backward
from ..observe.ops import Op
from ..observe.origins import Origin
from ..observe.run import Run, Update
from ..observe.sites import Line
from ..observe.tensors import WeakTable, storage_of

_VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")


@dataclass(slots=True)
class _Write:
    """Successive writes to one storage from one line, which took it to the versions `first` to `last`."""

    line: Line
    op: str
    first: int
    last: int
    tick: int


class InPlaceWrite(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.writes: WeakTable[deque[_Write]] = WeakTable()

    def on_op(self, op: Op) -> None:
        if op.name != "set data":
            for tensor in op.written:
                # In a Sequential, the only line of the user's that belongs to a layer is the one that made it.
                listed = op.kwargs.get("inplace") and "container.py" in op.site.torch_files
                self._log(
                    tensor,
                    self.run.construction_line(self.run.modules()[0], op.site) if listed else op.site.line,
                    op.name,
                )

    def on_updated(self, update: Update, parameters: list[torch.Tensor]) -> None:
        for parameter in parameters:
            self._log(parameter, update.site.line, "step")

    def _log(self, tensor: torch.Tensor, line: Line, op: str) -> None:
        storage = storage_of(tensor)
        if storage is None or tensor.is_inference():
            return
        log, version, tick = self.writes.get(storage), version_of(tensor), self.run.lineage.tick
        if log is None:
            self.writes.set(storage, log := deque(maxlen=16))
        if log and log[-1].line == line and log[-1].last <= version:
            log[-1].last, log[-1].tick = version, tick
        else:
            log.append(_Write(line, op, version, version, tick))

    def on_op_error(self, op: Op, error: Exception) -> None:
        refused = "in-place operation" in str(error) or "modified inplace" in str(error)
        if op.written and refused:
            tensor = op.written[0]
            what = names.quoted(self.run.name(tensor) or self.run.name(base_of(tensor)), "a tensor")
            message = (
                f"This line changes {what} in place. Autograd does not allow that, because it is a leaf that requires "
                "grad, or a view whose changes autograd cannot track."
            )
            fix = "Clone the tensor before you change it. To change a weight by hand, do it under torch.no_grad()."
            self.report_if_fatal(error, Cause("in-place-write", op.site.line, message, fix))

    def on_backward_error(self, backward: Backward, error: Exception) -> None:
        versions = _VERSIONS.search(str(error))
        if not versions:
            return
        now, expected = map(int, versions.groups())
        saved, needer = next(_spoiled(backward, versions.group()), (None, None))
        logs = self.writes.values() if saved is None else [self.writes.get(storage_of(saved)) or deque()]
        # The write that counts is the first one after the tensor was saved.
        candidates = [
            next(write for write in log if write.last > expected) for log in logs if log and log[-1].last == now
        ] or [log[-1] for log in logs if log and saved is not None]
        if not candidates:
            return
        write = max(candidates, key=lambda write: write.tick)
        what = names.quoted(source.write_target(write.line) or self._name(saved), "a tensor")
        who = f"`{needer.op}` at {needer.site.line}" if needer else "an earlier operation"
        message = (
            f"This line changes {what} in place, after {who} saved it for the backward pass in iteration "
            f"{self.run.iteration}. It was saved at version {expected} and is now at version {now}."
        )
        if write.op == "step":
            fix = (
                "Call this step only after every backward() that needs these weights, or run the forward pass again "
                "after the step."
            )
        else:
            fix = (
                "Make a new tensor instead. Replace `a += b` by `a = a + b`, replace `a[i] = b` by torch.where or by a "
                "list and torch.stack, and remove inplace=True. Or clone the tensor before you write to it."
            )
        self.report("in-place-write", "error", write.line, message, fix)

    def _name(self, saved: torch.Tensor | None) -> str | None:
        storage = None if saved is None else storage_of(saved)
        found = [
            (isinstance(value, torch.nn.Parameter) and "." not in name, base_of(value) is not None, name)
            for name, value in names.visible(self.run.frames()[::-1])
            if storage is not None and names.is_tensor(value) and storage_of(value) is storage
        ]
        return min(found, key=lambda item: item[:2])[2] if found else None


def _spoiled(backward: Backward, versions: str) -> Iterator[tuple[torch.Tensor, Origin]]:
    """The saved tensors whose version check fails as the backward pass did, each with the origin that saved it."""
    for node, origin in backward.nodes:
        for attribute, tensors in graph.saved(node):
            try:
                getattr(node, attribute, None)
            except RuntimeError as error:
                if versions in str(error):
                    current = [tensor for tensor in tensors if f"is at version {version_of(tensor)};" in versions]
                    yield from ((tensor, origin) for tensor in current or tensors)
