"""Whether each row of a recorded step's results depends on that row of its inputs alone.

A root that holds rows is known by its row stride: the entry at offset ``o`` belongs to row ``o // stride % rows``.
Views then need no rules, since their own strides say on which axis the rows lie. An operation that is not known to
keep rows apart counts as mixing them.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from .linearity import nonlinear_op
from .purity import data_reads
from .recording import Op, Read, Recording, Ref, refs_in
from .row_labels import argument, combines, rule_of

_FILLED = {"zeros", "ones", "full", "empty", "empty_strided", "scalar_tensor", "rand", "randn"}
_TOTALS = {"sum", "nansum", "mean", "prod", "var", "std", "linalg_vector_norm", "norm", "logsumexp", "median"}

# The batch axis of each input and of each output. None stands for a tensor that all rows share.
Axes = tuple[Sequence[int | None], Sequence[int | None]]


class _Rows(NamedTuple):
    """Index ``i`` on `axis` belongs to row ``i // each % rows``."""

    axis: int
    each: int


class Mixing(NamedTuple):
    reason: str
    certain: bool  # false if the analysis has only lost track of the rows


class _Mixing(Exception):
    pass


def why_rows_mix(recording: Recording, rows: int, axes: Axes | None = None, with_reads: bool = True) -> Mixing | None:
    """Where `rows` rows may mix, or None if they stay apart. By default they lie on the first axis of every tensor.

    The gradient of a tensor from outside the step, such as a weight, must be a plain sum over the rows. `with_reads`,
    a number that goes into Python counts as a result, since it may come back. So does a test of a gradient or a total.
    """
    if (reason := batch_statistic(recording)) is not None:
        return Mixing(reason, True)
    ins, outs = axes or ([0] * len(recording.inputs), [0] * len(recording.outputs))
    given = _present((recording.inputs, ins), (recording.cotangents, outs))
    results = _present((recording.outputs, outs), (recording.gradients, ins))
    reads = [read for read in recording.reads if not read.validates and _is_a_result(read, recording)]
    tested = [*(ref for read in reads for ref in read.refs), *(data_reads(recording) or ())] if with_reads else []
    sums = [ref for _, ref in recording.sources if ref is not None]
    ops = recording.needed([*(ref for ref, _ in results), *sums, *tested])
    gradients = recording.derived(ref.root for ref in recording.cotangents if ref is not None)
    flow = _Flow(rows, gradients)
    where = "its arguments"
    try:
        for ref, axis in given:
            flow.give(ref, axis)
        for op in ops:
            where = f"{op.name} at {op.line}"
            flow.follow(op)
        where = "its results"
        for ref, axis in results:
            flow.expect(ref, axis)
        for ref in tested:
            flow.rows_of(ref)
        if any(flow.rows_of(ref) for ref in sums):
            raise _Mixing
    except _Mixing:
        data = gradients | recording.derived(ref.root for ref in recording.inputs)
        if (first := flow.combining) is not None and any(ref.root in data for ref in first.inputs):
            return Mixing(f"{first.name} at {first.line} combines them", True)
        return Mixing(f"they may mix in {where}", False)
    last = nonlinear_op(ops, flow.first_sums)
    return None if last is None else Mixing(f"a sum over them goes into {last.name} at {last.line}", True)


def batch_statistic(recording: Recording) -> str | None:
    """Names an operation that takes a statistic of all that it gets, for running averages or for its gradient."""
    for op in recording.ops:
        trains = op.name.endswith("batch_norm") and argument(op, "training")
        if trains and (op.writes or op.args[0].shape[0] > 1):  # an instance norm runs as a batch norm of one row
            return f"the batch norm at {op.line} is in training mode"
        counts = op.name in ("embedding", "embedding_bag") and argument(op, "scale_grad_by_freq")
        if counts and torch.is_grad_enabled() and recording.roots[op.args[0].root].tensor.requires_grad:
            return f"the embedding at {op.line} has scale_grad_by_freq=True, so it counts over all of them"
    return None


def _is_a_result(read: Read, recording: Recording) -> bool:
    """False for a test that holds for all rows together if it holds for one of them, or for each of them.

    Such are the tests of an extreme, of whether a count is zero, and of whether a number is finite.
    """
    if read.backward or read.truth is None:
        return True
    ops = recording.needed(read.refs)
    if not ops or ops[-1].name not in ("gt", "ge", "lt", "le") or ops[-1].args[1] == 0:
        return False
    return any(op.name in _TOTALS and math.prod(op.results[0].shape) == 1 for op in ops[:-1])


def _present(*groups: tuple[Iterable[Ref | None], Iterable[int | None]]) -> list[tuple[Ref, int | None]]:
    pairs = (pair for group in groups for pair in zip(*group, strict=False))
    return [(ref, axis) for ref, axis in pairs if ref is not None and 0 not in ref.shape]


class _Flow:
    def __init__(self, rows: int, gradients: set[int]) -> None:
        self.rows, self.gradients = rows, gradients
        self.strides: dict[int, int] = {}  # of the roots that hold rows
        self.filled: set[int] = set()  # the roots whose entries are all alike
        self.mixed: set[int] = set()
        self.combining: Op | None = None  # an operation that surely mixes rows
        self.first_sums: set[int] = set()  # gradients that have been summed over the rows
        self.sums: set[int] = set()  # those, and what follows from them

    def rows_of(self, ref: Ref) -> _Rows | None:
        """None if the tensor does not depend on the rows."""
        if ref.root in self.mixed:
            raise _Mixing
        if (stride := self.strides.get(ref.root)) is None or 0 in ref.shape:
            return None
        period = stride * self.rows
        spans = [(size - 1) * (step % period) for size, step in zip(ref.shape, ref.stride, strict=True)]
        for axis, (size, step) in enumerate(zip(ref.shape, ref.stride, strict=True)):
            whole = step and stride % step == 0 and size % (period // step) == 0
            if whole and ref.offset % period + sum(spans) - spans[axis] < step:
                return _Rows(axis, stride // step)
        raise _Mixing

    def alike(self, ref: Ref, axis: int) -> bool:
        return ref.root in self.filled or ref.shape[axis] == 1 or ref.stride[axis] == 0

    def place(self, ref: Ref, rows: _Rows) -> None:
        self.filled.discard(ref.root)
        self.strides.setdefault(ref.root, ref.stride[rows.axis] * rows.each)
        if not self.strides[ref.root] or self.rows_of(ref) != rows:
            raise _Mixing

    def give(self, ref: Ref, axis: int | None) -> None:
        if axis is not None and ref.shape[axis : axis + 1] != (self.rows,):
            raise _Mixing
        if axis is not None and ref.stride[axis]:
            self.place(ref, _Rows(axis, 1))

    def expect(self, ref: Ref, axis: int | None) -> None:
        found = self.rows_of(ref)
        if ref.root in self.sums or (axis is not None and ref.shape[axis : axis + 1] != (self.rows,)):
            raise _Mixing
        if not (axis is None or self.alike(ref, axis) if found is None else found == (axis, 1)):
            raise _Mixing

    def follow(self, op: Op) -> None:
        made = [*enumerate(op.results), *((0, ref) for ref in op.writes if ref not in op.results)]
        if op.name.removeprefix("new_").removesuffix("_like") in _FILLED:
            self.filled.update(ref.root for _, ref in made)
            return
        if any(self.rows_of(ref) for ref in refs_in(tuple(op.kwargs.values()))):
            raise _Mixing
        given = [(position, ref) for position, value in enumerate(op.args) for ref in refs_in(value)]
        rowed = [(position, ref, rows) for position, ref in given if (rows := self.rows_of(ref))]
        if any(ref.root in self.sums for _, ref in given):
            if rowed:
                self.combining = op  # it hands a sum over the rows back to them
                raise _Mixing
            self.sums.update(ref.root for _, ref in made)
        elif op.name == "repeat" and not rowed and self.rows in op.args[1]:
            axis = op.args[1].index(self.rows)
            if op.results[0].shape[axis] == self.rows:
                self.place(op.results[0], _Rows(axis, 1))
        elif rowed := rowed or self.repeated(given):
            self.carry(op, given, rowed, made)
        self.filled.difference_update(ref.root for _, ref in made)

    def repeated(self, given: list[tuple[int, Ref]]) -> list[tuple[int, Ref, _Rows]]:
        """A tensor that has the same entries for each row, as a start state does, counts as holding rows."""
        for position, ref in given:
            for axis, size in enumerate(ref.shape):
                if size == self.rows and self.alike(ref, axis):
                    return [(position, ref, _Rows(axis, 1))]
        return []

    def carry(
        self, op: Op, given: list[tuple[int, Ref]], rowed: list[tuple[int, Ref, _Rows]], made: list[tuple[int, Ref]]
    ) -> None:
        rule = rule_of(op)
        kinds = {(rule(position, ref, rows.axis), ref.shape[rows.axis], rows.each) for position, ref, rows in rowed}
        label, size, each = kinds.pop()
        combining = op if combines(op, rowed[0][2].axis) else None
        if kinds or label is None:
            self.combining = self.combining or combining
            raise _Mixing
        for position, ref in given:
            own = self.rows_of(ref)
            for axis in range(len(ref.shape)):
                if own is None and rule(position, ref, axis) == label and not self.alike(ref, axis):
                    raise _Mixing
        varying = [ref.root for _, ref, _ in rowed if ref.root in self.gradients]
        for index, ref in made:
            axes = [axis for axis, n in enumerate(ref.shape) if n == size and rule(-1 - index, ref, axis) == label]
            if axes:
                self.place(ref, _Rows(axes[0], each))
            elif varying and nonlinear_op([op], varying) is None:
                self.first_sums.add(ref.root)
                self.sums.add(ref.root)
            else:
                self.mixed.add(ref.root)
                self.combining = self.combining or combining
