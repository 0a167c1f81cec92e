"""For ``rows=``: the state of many streams, of which a few advance at a time. It is updated in place, row by row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._interface.inputs import as_ids
from .._interface.layer import Layer, States
from .._layers.chain import Chain
from .._memory.bounded import run_within
from .._modules.kinds import opened
from .._modules.wrappers import Recurrent
from .._nest import Nest, axes_of, constants, describe, leaves, refill
from .._windows.window import Call, Carry
from .rows import check_axes
from .stream import Stream
from .unstarted import restarted


class Pool:
    """A `Stream` in a form whose rows can be read and written at a cost that depends only on their number.

    Its tensors have `room` rows, of which the first `batch` are in use, and are never handed out. `waiting` holds the
    rows that begin a new sequence at their next step.
    """

    segment = packing = None
    axes_shown = False  # whether a call has left no doubt about the batch axes

    def __init__(self, stream: Stream, layer: Layer) -> None:
        self.layer, self.state, self.batch, self.room = layer, stream.carry.state, stream.batch or 0, 0
        self.waiting = set() if stream.pending is None else set(stream.pending.nonzero()[:, 0].tolist())
        self.stepping: Layer | None = None  # the layer that `step` may use, because `run` has checked it
        if self.batch:
            self._allocate(self.state, self.batch, self.batch)

    def unpacked(self) -> Stream:
        """A copy of all rows, as an ordinary `Stream`."""
        with torch.inference_mode(False), torch.no_grad():
            stream = self.picked(range(self.batch))
            if stream.pending is None:
                return stream
            return stream._replace(carry=Carry(restarted(self.layer, stream.carry.state, stream.pending)))

    def picked(self, ids: Sequence[int]) -> Stream:
        """A copy of the rows `ids`. A row that has not begun is pending, and holds arbitrary values."""
        if not self.batch:
            return Stream(Carry([None] * len(self.layer.modules)))
        new = [row >= self.batch or row in self.waiting for row in ids]
        index = torch.tensor(ids, device="cpu").clamp_(max=self.batch - 1)
        rows = [leaf.index_select(dim, index.to(leaf.device)) for leaf, dim in zip(*self.tensors, strict=True)]
        return Stream(Carry(refill(self.state, rows)), len(ids), torch.tensor(new, device="cpu") if any(new) else None)

    def run(self, call: Call, ids: list[int]) -> Nest:
        """Advance the rows `ids` by the steps of `call`. If this raises an error, no row has changed."""
        layer, stream = call.layer, self.picked(ids)
        before = _form(stream.carry.state)
        if stream.pending is not None and stream.pending.all():
            stream = Stream(Carry([None] * len(layer.modules)))
        masks, pending = stream.starting(call.masks, call.steps)
        if not masks.blank:
            layer.check_pieces(masks, False)
        y, after = run_within(layer, call.x, stream.carry.state, masks, call.budget)
        _row_dims(layer, after, len(ids))
        if not self.axes_shown:
            check_axes(layer, after, len(ids), call.x, [leaf.shape[1:] for leaf in leaves(y)])
            self.axes_shown = len(ids) > 1
        if self.batch and _form(after) != before:
            raise _changed(describe(self.picked(ids).carry.state), describe(after))
        layout, end = self.layer.packed_dims(), max(ids) + 1
        self.layer, self.stepping = layer.as_one_kernel() if isinstance(layer, Chain) else layer, layer
        self.steady = not any(isinstance(module, Recurrent) for module in opened(layer.modules))  # keeps its form
        if not self.batch:
            self._allocate(after, len(ids), end, keep=False)
        elif end > self.room or layout != self.layer.packed_dims():
            self._allocate(self.state, self.room, self.room if end <= self.room else max(end, 2 * self.room))
        index = torch.tensor(ids, device="cpu")
        for table, dim, rows in zip(*self.tensors, leaves(after), strict=True):
            table.index_copy_(dim, index.to(table.device), rows.to(table.dtype))
        self.waiting.update(range(self.batch, end))
        self.waiting.difference_update(ids)
        self.waiting.update([] if pending is None else index[pending].tolist())
        self.batch = max(self.batch, end)
        return y

    def step(self, layer: Layer, x_t: Tensor, rows: Any) -> Nest:
        """The fast path for one step of rows that have all begun. It returns the output, or None if `run` is needed."""
        if layer is not self.stepping or x_t.device != self.device:
            return None
        ids, (tables, dims) = as_ids(rows, x_t.shape[0]), self.packed_tensors
        if max(ids) >= self.batch or not self.waiting.isdisjoint(ids):
            return None
        ready = type(rows) is Tensor and rows.dtype is torch.int64 and rows.ndim == 1 and rows.device == self.device
        index = rows if ready else torch.tensor(ids, device=self.device)
        packed = refill(self.packed, [table.index_select(dim, index) for table, dim in zip(tables, dims)])  # noqa: B905
        before = None if self.steady else _form(packed)
        y_t, packed = self.layer.advance(x_t, packed)
        if before is not None and _form(packed) != before:
            raise _changed(describe(self.picked(ids).carry.state), describe(self.layer.unpack(packed)))
        for table, dim, after in zip(tables, dims, leaves(packed)):  # noqa: B905
            table.index_copy_(dim, index, after if after.dtype is table.dtype else after.to(table.dtype))
        return y_t

    def _allocate(self, state: States, rows: int, room: int, keep: bool = True) -> None:
        """Allocate `room` rows in the form of `state`, which has `rows` rows. With `keep`, copy its values in."""
        dims, tables = _row_dims(self.layer, state, rows), []
        with torch.inference_mode(False), torch.no_grad():
            for leaf, dim in zip(leaves(state), dims, strict=True):
                tables.append(leaf.new_zeros(*leaf.shape[:dim], room, *leaf.shape[dim + 1 :]))
                if keep:
                    tables[-1].narrow(dim, 0, rows).copy_(leaf)
            self.packed = self.layer.pack(refill(state, tables), room)
            self.state, self.room = self.layer.unpack(self.packed), room
        self.tensors = leaves(self.state), dims
        self.packed_tensors = leaves(self.packed), [dim or 0 for dim in axes_of(self.layer.packed_dims(), self.packed)]
        devices = {table.device for table in tables}
        self.device = devices.pop() if len(devices) == 1 else None


def _row_dims(layer: Layer, state: States, batch: int) -> list[int]:
    """The batch axis of each tensor of `state`. A tensor without one is an error."""
    dims = axes_of(list(layer.batch_dims), list(state))
    pairs = zip(dims, leaves(state), strict=True)
    if any(dim is None or leaf.shape[dim : dim + 1] != (batch,) for dim, leaf in pairs):
        raise ValueError(
            f"With rows=, streams advance separately, so every tensor of a state needs a batch axis, here of size "
            f"{batch}. But the state is {describe(state)}. If it holds a counter, keep one for each row. If its batch "
            "is on another axis, give the wrapper batch_dim=."
        )
    return [dim or 0 for dim in dims]


def _form(state: Nest) -> tuple[Any, ...]:
    return [leaf.shape for leaf in leaves(state)], constants(state)


def _changed(before: str, after: str) -> ValueError:
    return ValueError(
        "With rows=, a state must keep its form and sizes, and every part of it that changes must be a tensor, but "
        f"{before} became {after}."
    )
