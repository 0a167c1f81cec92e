"""LLVM code for the stages of a program that are neither products nor calls: a loop over the rows, and in it the nests.

A stage takes ten words: the addresses of the first frame, of its row of the tape, of its pending row, of the totals,
of the sums that keep the rows apart and of the table of operands; the number of the first row in the batch; the counts
of rows and of lanes; and the columns between the rows of the tape for consecutive lanes.
"""

import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from ..._ir.program import Strided, is_integer
from ..._ir.schedule import LINE
from ..._kernels.functions import FUNCTIONS
from ..._kernels.machine import I64
from ..._kernels.simd import DOUBLE, FLOAT, Simd
from ..._kernels.vectors import LANES, REGISTERS
from .loops import Nest, Place, Resolved, through, whole
from .stages import Code, Layout, Pass
from .tiling import MOST_SKIP, tiling_of

_ELEMENTS = {torch.float32: FLOAT, torch.float64: DOUBLE}
_COMBINING = {"sum": "add", "max": "maximum"}


def emit_stage(module: Any, name: str, layout: Layout, owner: Pass, code: Code) -> None:
    real = _ELEMENTS[layout.schedule.program.dtype]
    signature = ir.FunctionType(ir.VoidType(), [*[real.as_pointer()] * 5, I64.as_pointer(), *[I64] * 4])
    function = ir.Function(module, signature, name)
    frames, tape, pending, totals, row_sums, operands, top, rows, lanes, tape_step = function.args
    builder = ir.IRBuilder(function.append_basic_block())
    local = builder.alloca(real, code.local + 1)
    local.align = 4 * LINE
    with _loop(builder, rows) as row:
        number = builder.add(top, row)
        spaces = {
            "tape": builder.gep(tape, [builder.mul(row, I64(layout.schedule.width))]),
            "pending": builder.gep(pending, [builder.mul(row, I64(layout.deferred.frame.pitch))]),
            "row sums": builder.gep(row_sums, [builder.mul(number, I64(layout.row_sums.used))]),
            "totals": totals,
            "local": local,
        }
        counts = nullcontext()
        if owner is layout.backward:  # padding is passed over: its activations need not be finite
            flag = builder.load(builder.gep(spaces["tape"], [I64(layout.schedule.real)]))
            counts = builder.if_then(builder.fcmp_unordered("!=", flag, real(0)))
        with counts, _loop(builder, lanes) as lane:
            frame = builder.mul(builder.add(builder.mul(lane, rows), row), I64(owner.frame.pitch))
            spaces["frame"] = builder.gep(frames, [frame])
            if owner is layout.forward:
                spaces["tape"] = builder.gep(spaces["tape"], [builder.mul(lane, tape_step)])
            own = _Row(builder, layout, owner, spaces, operands, number, builder.icmp_signed("==", lane, I64(0)))
            for nest in code.merged.nests:
                with builder.if_then(own.first_lane) if nest.once else nullcontext():
                    _Nest(own, nest, code.merged.stored).emit()
    builder.ret_void()


@contextmanager
def _loop(builder: Any, count: Any, carried: dict[Any, Simd] | None = None) -> Iterator[Any]:
    """A loop that runs at least once. The values in `carried` go from turn to turn: the body replaces them."""
    carried, before, body = carried or {}, builder.block, builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    held = [I64(0), *(each.value for each in carried.values())]
    turn, *phis = [builder.phi(value.type) for value in held]
    carried.update(zip(carried, [Simd(builder, phi) for phi in phis], strict=True))
    yield turn
    following, after = builder.add(turn, I64(1)), builder.append_basic_block()
    for phi, first, later in zip((turn, *phis), held, [following, *(s.value for s in carried.values())], strict=True):
        phi.add_incoming(first, before)
        phi.add_incoming(later, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, count), body, after)
    builder.position_at_end(after)


class _Row(NamedTuple):
    """What the nests of one row share."""

    builder: Any
    layout: Layout
    owner: Pass
    spaces: dict[str, Any]
    operands: Any
    number: Any  # of the row in the batch
    first_lane: Any


Piece = tuple[int, int]  # of one loop within a turn: how far it lies from the turn's start, and its iterations


class _Nest:
    """Emits one nest. A value that is the same along the vector's loop is a vector of one lane."""

    def __init__(self, row: _Row, nest: Nest, stored: Container[int]) -> None:
        self.row, self.nest, self.stored, self.builder = row, nest, stored, row.builder
        self.program, self.nodes = row.owner.program, row.owner.program.nodes
        self.real, self.lanes = _ELEMENTS[self.program.dtype], LANES * 4 // self.program.dtype.itemsize
        self.vector, self.steps = tiling_of(nest, self.lanes, REGISTERS)
        self.starts: list[Any] = [None] * len(nest.sizes)  # of the turn, along each loop that has several
        self.pieces: list[list[Piece]] = [[(0, 1)]] * len(nest.sizes)
        self.point: Sequence[Piece] = ()  # the piece of each loop that is being emitted
        self.totals: dict[Any, Simd] = {}
        self._known: dict[Any, Any] = {}  # within one turn

    def emit(self) -> None:
        order = sorted(range(len(self.nest.sizes)), key=lambda axis: axis == self.vector)
        inner = [axis for axis in order if axis in self.nest.reduced]
        self._loops([axis for axis in order if axis not in inner], lambda: self._with_totals(inner))

    def _loops(self, axes: Sequence[int], body: Callable[[], None]) -> None:
        if not axes:
            return body()
        axis, builder = axes[0], self.builder
        size, step = self.nest.sizes[axis], self.steps[axis]
        turns = size // step if size >= 2 * step else 0
        if turns:
            with _loop(builder, I64(turns), self.totals) as turn:
                self.starts[axis], self.pieces[axis] = builder.mul(turn, I64(step)), self._cut(axis, 0, step)
                self._loops(axes[1:], body)
        if turns * step < size:
            self.starts[axis], self.pieces[axis] = None, self._cut(axis, turns * step, size)
            self._loops(axes[1:], body)

    def _cut(self, axis: int, start: int, stop: int) -> list[Piece]:
        """A vector may be several registers wide. LLVM then emits each operation for all of them in turn.

        It keeps a running total in registers only if that is a power of two of them wide, or less than one.
        """
        found, count = [], self.steps[axis] if axis == self.vector else 1
        while start < stop:
            while self.nest.reduced and count > max(stop - start, self.lanes):
                count //= 2
            found.append((start, min(count, stop - start)))
            start += count
        return found

    def _points(self) -> Iterator[None]:
        self._known = {}
        for point in itertools.product(*self.pieces):
            self.point = point
            yield

    def _total(self, position: int) -> Any:
        """The key of a reduction's running total at this point."""
        return position, *(piece for axis, piece in enumerate(self.point) if axis not in self.nest.reduced)

    def _with_totals(self, reduced: Sequence[int]) -> None:
        """The loops that reductions go over, between the start and the end of their running totals."""
        reductions = [(position, own) for position, own in enumerate(self.nest.tasks) if own.reduces]

        def each_total() -> Iterator[tuple[Any, Resolved]]:
            for axis in reduced:
                self.starts[axis], self.pieces[axis] = None, [(0, 1)]
            return ((self._total(position), own) for _ in self._points() for position, own in reductions)

        for key, own in each_total():
            across = [min(self.steps[axis], self.nest.sizes[axis]) for axis in reduced if axis == self.vector]
            self.totals[key] = self._neutral(own, across[0] if across else self._count())
        self._loops(reduced, self._turn)
        for key, own in each_total():
            total = self.totals.pop(key)
            if self.vector in reduced:
                total = total.across_lanes(FUNCTIONS[_COMBINING[own.task.how]], self._neutral(own, total.count))
            self._store(own, total)

    def _neutral(self, own: Resolved, count: int) -> Simd:
        sums, integer = own.task.how == "sum", is_integer(self.nodes[own.task.node].dtype)
        number = (0 if sums else -(2**63)) if integer else 0.0 if sums else -math.inf
        return Simd.constant(self.builder, I64 if integer else self.real, count, number)

    def _turn(self) -> None:
        identity = whole(self.nest.sizes)
        for _ in self._points():
            for position, own in enumerate(self.nest.tasks):
                how, index, place, *_, makes = own.task
                if own.reduces:
                    self._accumulate(self._total(position), own)
                    continue
                value = (self._computed if how == "compute" else self._value)(index, identity)
                if makes is not None:
                    self._known[self._key(makes, own.target)] = value
                if place.space != "local" or makes in self.stored:
                    self._store(own, value.as_number(self.real).widened(self._count()))

    def _accumulate(self, key: Any, own: Resolved) -> None:
        total, index, count = self.totals[key], own.task.node, self._count()
        op, args = self.nodes[index][:2]
        fuses = (own.task.how, op) == ("sum", "mul") and index not in self.row.owner.places and not total.is_integer
        terms = [self._value(each, whole(self.nest.sizes)) for each in (args if fuses else (index,))]
        terms = [each.as_number(self.real).widened(count).filled_up(self._neutral(own, total.count)) for each in terms]
        combine = FUNCTIONS[_COMBINING[own.task.how]]
        self.totals[key] = terms[0].fma(terms[1], total) if fuses else combine(total, terms[0])

    def _count(self, access: Strided | None = None) -> int:
        """The lanes at this point."""
        varies = self.vector is not None and (access is None or access.strides[self.vector])
        return self.point[self.vector][1] if varies and self.vector is not None else 1

    def _key(self, index: int, access: Strided) -> Any:
        return index, access, *(piece for piece, stride in zip(self.point, access.strides, strict=True) if stride)

    def _value(self, index: int, access: Strided) -> Simd:
        if (key := self._key(index, access)) not in self._known:
            loaded = index in self.row.owner.places or self.nodes[index].op == "operand"
            self._known[key] = (
                self._load(self._address(index, access), access) if loaded else self._computed(index, access)
            )
        return self._known[key]

    def _computed(self, index: int, access: Strided) -> Simd:
        builder, node = self.builder, self.nodes[index]
        if node.number is not None:
            return Simd.constant(builder, I64 if is_integer(node.dtype) else self.real, 1, node.number)
        if node.op == "view":
            return self._value(node.args[0], through(self.nodes, index, self.nest.sizes, access))
        if node.op == "take":
            return self._taken(index, access)
        if node.op == "positions":
            first = Simd.single(builder, builder.sitofp(self._moved(access), self.real)).widened(self._count(access))
            lanes = [self._shift(access) + lane * self._stride(access) for lane in range(first.count)]
            return first + Simd(builder, ir.Constant(first.value.type, list(map(float, lanes))))
        args = [self._value(arg, access) for arg in node.args]
        if node.op == "cast":
            return _cast(args[0], node.dtype, self.real)
        args = [each if (node.op, at) == ("where", 0) else each.as_number(self.real) for at, each in enumerate(args)]
        count = max(each.count for each in args)
        return FUNCTIONS[node.op](*(each.widened(count) for each in args))

    def _taken(self, index: int, access: Strided) -> Simd:
        """An index out of range reads the first entry. The program has a fault for it."""
        builder, (table, position), (_, scale, limit) = self.builder, self.nodes[index].args, self.nodes[index].detail
        within, indices = through(self.nodes, index, self.nest.sizes, access), self._value(position, access)
        inside = builder.icmp_unsigned("<", indices.value, indices.of(limit).value)
        moves, start = indices.of(0).where(inside, indices) * scale, self._address(table, within)
        if moves.count == 1:
            return self._load(builder.gep(start, [moves.lane(0)]), within)
        places = [builder.add(moves.lane(lane), I64(lane * self._stride(within))) for lane in range(moves.count)]
        return Simd.of_lanes(builder, [builder.load(builder.gep(start, [each]), align=4) for each in places])

    # Memory

    def _stride(self, access: Strided) -> int:
        return 0 if self.vector is None else access.strides[self.vector]

    def _shift(self, access: Strided) -> int:
        return access.offset + sum(
            start * stride for (start, _), stride in zip(self.point, access.strides, strict=True)
        )

    def _moved(self, access: Strided) -> Any:
        """The offset of the turn's start."""
        builder, key = self.builder, ("moved", access.strides)
        if key not in self._known:
            self._known[key] = I64(0)
            for start, stride in zip(self.starts, access.strides, strict=True):
                if start is not None and stride:
                    self._known[key] = builder.add(self._known[key], builder.mul(start, I64(stride)))
        return self._known[key]

    def _address(self, index: int, access: Strided, place: Place | None = None) -> Any:
        builder, node, place = self.builder, self.nodes[index], place or self.row.owner.places.get(index)
        pointer, key = (I64 if is_integer(node.dtype) else self.real).as_pointer(), (place or index, access.strides)
        if key not in self._known:
            if place is not None:
                base = builder.bitcast(builder.gep(self.row.spaces[place.space], [I64(place.at)]), pointer)
            else:
                word = builder.load(builder.gep(self.row.operands, [I64(2 * node.detail)]))
                word.set_metadata("invariant.load", builder.module.add_metadata([]))
                base = builder.inttoptr(word, pointer)
                if self.program.operands[node.detail].kind == "rows":
                    base = builder.gep(base, [builder.mul(self.row.number, I64(node.size))])
            self._known[key] = builder.gep(base, [self._moved(access)])
        return builder.gep(self._known[key], [I64(shift)]) if (shift := self._shift(access)) else self._known[key]

    def _load(self, address: Any, access: Strided, count: int | None = None) -> Simd:
        builder, count = self.builder, count or self._count(access)
        stride = self._stride(access) if count > 1 else 1
        if not -1 <= stride <= MOST_SKIP:
            return Simd.of_lanes(
                builder, [builder.load(builder.gep(address, [I64(i * stride)]), align=4) for i in range(count)]
            )
        span, back = 1 + (count - 1) * abs(stride), (count - 1) * (stride < 0)
        address = builder.gep(address, [I64(-back)]) if back else address
        kind = ir.VectorType(address.type.pointee, span)
        found = Simd(builder, builder.load(builder.bitcast(address, kind.as_pointer()), align=4))
        return found if stride == 1 else found.shuffled([back + lane * stride for lane in range(count)])

    def _store(self, own: Resolved, value: Simd) -> None:
        builder, how, stride = self.builder, own.task.how, self._stride(own.target)
        address = self._address(own.task.node, own.target, own.task.place)
        if how in ("add", "lanes"):
            total = self._load(address, own.target, value.count) + value
            value = total if how == "add" else total.where(self.row.first_lane, value)
        with self._if_flagged(value) if how == "flag" else nullcontext():
            if stride == 1 or value.count == 1:
                builder.store(value.value, builder.bitcast(address, value.value.type.as_pointer()), align=4)
                return
            for lane in range(value.count):
                builder.store(value.lane(lane), builder.gep(address, [I64(lane * stride)]), align=4)

    def _if_flagged(self, value: Simd) -> Any:
        builder = self.builder
        real = builder.load(builder.gep(self.row.spaces["frame"], [I64(self.row.layout.schedule.real)]))
        return builder.if_then(
            builder.fcmp_unordered("!=", builder.fmul(value.lane(0), real), self.real(0)), likely=False
        )


def _cast(value: Simd, dtype: torch.dtype, real: Any) -> Simd:
    """As ``Tensor.to``. An integer is held in 64 bits, and any other number as `real`."""
    builder = value.builder
    if dtype is torch.bool:
        return value if value.is_mask else FUNCTIONS["ne"](value, value.of(0))
    if not is_integer(dtype):
        return value if value.is_mask else value.converted(_ELEMENTS.get(dtype, real)).converted(real)
    wide = value.converted(I64)
    if dtype.itemsize == 8:
        return wide
    narrow = builder.trunc(wide.value, ir.VectorType(ir.IntType(8 * dtype.itemsize), wide.count))
    return wide.of((builder.sext if dtype.is_signed else builder.zext)(narrow, wide.value.type))
