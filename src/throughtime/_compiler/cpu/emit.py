"""LLVM code for the stages of a program that are not products: a loop over the rows, and in it loops over columns.

A stage takes eight words: the addresses of the first frame, of its row of the tape, of its pending row, of the totals
and of the table of operands; the number of the first row in the batch; and the counts of rows and of lanes.
"""

import functools
import math
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from llvmlite import ir

from ..._kernels.functions import FUNCTIONS, Simd
from ..._kernels.machine import I32, I64
from ..._kernels.vectors import INTEGERS, LANES, ZERO, emit_load, emit_splat, emit_store
from ..schedule import LINE
from .loops import Loop, Merged, Task
from .stages import Job, Layout, Pass, Place

_FLOAT = ir.FloatType()
_FLOATS = _FLOAT.as_pointer()
_SIGNATURE = ir.FunctionType(ir.VoidType(), [*[_FLOATS] * 4, I64.as_pointer(), *[I64] * 3])
_REDUCTIONS = {"sum": (FUNCTIONS["add"], 0.0), "max": (FUNCTIONS["maximum"], -math.inf)}


def emit_stage(module: Any, name: str, layout: Layout, owner: Pass, jobs: list[Job]) -> None:
    function = ir.Function(module, _SIGNATURE, name)
    frames, tape, pending, totals, operands, top, rows, lanes = function.args
    builder = ir.IRBuilder(function.append_basic_block())
    local = builder.alloca(_FLOAT, owner.local.used + LINE)
    local.align = 4 * LINE
    with _loop(builder, rows) as row:
        spaces = {
            "tape": builder.gep(tape, [builder.mul(row, I64(layout.schedule.width))]),
            "pending": builder.gep(pending, [builder.mul(row, I64(layout.deferred.frame.pitch))]),
            "totals": totals,
            "local": local,
        }
        real = nullcontext()
        if owner is layout.backward:  # padding is passed over: its activations need not be finite
            flag = builder.load(builder.gep(spaces["tape"], [I64(layout.schedule.real)]))
            real = builder.if_then(builder.fcmp_unordered("!=", flag, _FLOAT(0)))
        with real, _loop(builder, lanes) as lane:
            frame = builder.mul(builder.add(builder.mul(lane, rows), row), I64(owner.frame.pitch))
            spaces["frame"] = builder.gep(frames, [frame])
            emitter = _Row(builder, layout, owner, spaces, operands, builder.add(top, row), lane)
            merged = Merged(owner, jobs, LANES)
            for step in merged.steps:
                emitter.run_loop(step, merged.stored) if isinstance(step, Loop) else emitter.run_job(step)
    builder.ret_void()


@contextmanager
def _loop(builder: Any, count: Any, carried: list[Any] | None = None) -> Iterator[Any]:
    """A loop that runs at least once. The values in `carried` go from turn to turn: the body replaces them."""
    before, body = builder.block, builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    held = [I64(0), *(carried or ())]
    phis = [builder.phi(value.type) for value in held]
    if carried:
        carried[:] = phis[1:]
    yield phis[0]
    following, after = builder.add(phis[0], I64(1)), builder.append_basic_block()
    for phi, first, later in zip(phis, held, [following, *(carried or ())], strict=True):
        phi.add_incoming(first, before)
        phi.add_incoming(later, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, count), body, after)
    builder.position_at_end(after)


def _beyond(count: int) -> Any:
    """A mask of the lanes from `count` on."""
    return ir.Constant(ir.VectorType(ir.IntType(1), LANES), [lane >= count for lane in range(LANES)])


class _Row:
    """Emits the jobs of one row. A vector is named by a node, a column and a count; a count of 1 fills every lane."""

    def __init__(
        self, builder: Any, layout: Layout, owner: Pass, spaces: dict[str, Any], operands: Any, row: Any, lane: Any
    ) -> None:
        self.builder, self.owner, self.nodes, self.spaces = builder, owner, owner.nodes, spaces
        self.kinds, self.operands, self.row = layout.schedule.program.operands, operands, row
        self.first_lane = builder.icmp_signed("==", lane, I64(0))
        self.zero = Simd(builder, ZERO)
        self._known: dict[tuple[int, int, bool], Simd] = {}  # within one turn of a loop
        self._column: Any = I64(0)

    def run_loop(self, loop: Loop, stored: Container[int] = (), group: Any = None) -> None:
        """With a `group`, its columns are that group's, and each reduction goes to that column of its place."""
        builder, group = self.builder, group or I64(0)
        reductions = [task for task in loop.tasks if task.how in _REDUCTIONS]
        # A short body takes several vectors a turn, each with running totals of its own that need not wait.
        ways = max(1, min(loop.width // LANES, 4 if loop.cost <= 8 else 2 if loop.cost <= 32 else 1))
        totals = [self.zero.of(_REDUCTIONS[task.how][1]).value for _ in range(ways) for task in reductions]

        def body(count: int, way: int) -> None:
            slots = iter(range(way * len(reductions), len(totals)))
            for task in loop.tasks:
                value = (self._computed if task.how == "compute" else self._value)(task.node, 0, count, loop.width == 1)
                if task.how in _REDUCTIONS:
                    (combine, neutral), slot = _REDUCTIONS[task.how], next(slots)
                    value = value if count == LANES else value.where(_beyond(count), neutral)
                    totals[slot] = combine(self.zero.of(totals[slot]), value).value
                    continue
                if task.makes is not None:
                    self._known[task.makes, task.at, False] = value
                if task.place.space != "local" or task.makes in stored:
                    self._put(task.place, value, count, task.how)

        with builder.if_then(self.first_lane) if loop.once else nullcontext():
            self._known = {}
            for index in loop.scalars:
                self._value(index, 0, 1)
            self._across(loop.width, builder.mul(group, I64(loop.width)), body, totals, ways)
        for slot, task in enumerate(reductions):
            combine = _REDUCTIONS[task.how][0]
            total, half = functools.reduce(combine, map(self.zero.of, totals[slot :: len(reductions)])), LANES // 2
            while half:
                if half < loop.width:
                    swapped = ir.Constant(INTEGERS, [lane ^ half for lane in range(LANES)])
                    total = combine(total, total.of(builder.shuffle_vector(total.value, total.value, swapped)))
                half //= 2
            builder.store(builder.extract_element(total.value, I32(0)), self._address(task.place, group))

    def run_job(self, job: Job) -> None:
        """A job that shares no loop with others."""
        builder, (op, args, width, detail), place = self.builder, self.nodes[job.node], job.place
        self._known = {}
        if op in _REDUCTIONS:
            with _loop(builder, I64(width)) as group:
                self.run_loop(Loop(detail, False, [Task(op, args[0], place)]), group=group)  # type: ignore[arg-type]
        elif op == "repeat":
            with _loop(builder, I64(width // detail)) as group:
                self._column = group
                value, first = self._value(args[0], 0, 1), builder.mul(group, I64(detail))
                self._across(detail, first, lambda count, _: self._put(place.plus(0), value, count))
        elif op == "gather":
            source = self.owner.place_of(args[0])
            assert source is not None
            table = self._constant(I32, detail)
            with _loop(builder, I64(width)) as i:
                column = builder.zext(builder.load(builder.gep(table, [i])), I64)
                builder.store(builder.load(self._address(source, column)), self._address(place, i))
        else:
            start = self._looked_up(job.node) if op == "lookup" else self._constant(_FLOAT, range(width))

            def copy(count: int, _: int) -> None:
                self._put(place, self._load(builder.gep(start, [self._column]), count), count)

            self._across(width, I64(0), copy)

    def _across(
        self, width: int, first: Any, body: Callable[[int, int], None], carried: list[Any] | None = None, ways: int = 1
    ) -> None:
        """``body(count, way)`` for each vector of the `width` columns from `first` on, a partial one first."""
        builder, (whole, rest), before = self.builder, divmod(width, LANES), self._known
        turns = whole // ways

        def take(start: Any, vector: int, count: int, way: int) -> None:
            self._column, self._known = builder.add(start, I64(vector * LANES)), dict(before)
            body(count, way)

        if rest:
            take(first, whole, rest, 0)
        if turns:
            with _loop(builder, I64(turns), carried) if turns > 1 else nullcontext(I64(0)) as turn:
                start = builder.add(first, builder.mul(turn, I64(ways * LANES)))
                for way in range(ways):
                    take(start, way, LANES, way)
        for way in range(whole % ways):
            take(first, turns * ways + way, LANES, way)

    def _put(self, place: Place, value: Simd, count: int, how: str = "set") -> None:
        builder, address = self.builder, self._address(place, self._column)
        if how in ("add", "lanes"):
            total = self._load(address, count, True) + value
            value = total if how == "add" else total.where(self.first_lane, value)
        if count == 1:
            builder.store(builder.extract_element(value.value, I32(0)), address)
        else:
            emit_store(builder, address, value.value, None if count == LANES or place.roomy else I64(count))

    def _address(self, place: Place, column: Any) -> Any:
        return self.builder.gep(self.spaces[place.space], [self.builder.add(column, I64(place.at))])

    def _load(self, address: Any, count: int, roomy: bool = False) -> Simd:
        if count == 1:
            return self.zero.of(emit_splat(self.builder, self.builder.load(address)))
        return self.zero.of(emit_load(self.builder, address, None if count == LANES or roomy else I64(count)))

    def _value(self, index: int, offset: int, count: int, fixed: bool = False) -> Simd:
        """The vector `offset` columns past the loop's column, or with `fixed` past column 0."""
        if self.nodes[index].width == 1:
            offset, count, fixed = 0, 1, True
        if (index, offset, fixed) not in self._known:
            if (place := self.owner.places.get(index)) is None:
                found = self._computed(index, offset, count, fixed)
            else:
                address = self._address(place.plus(offset), I64(0) if fixed else self._column)
                found = self._load(address, count, place.space != "tape")
            self._known[index, offset, fixed] = found
        return self._known[index, offset, fixed]

    def _computed(self, index: int, offset: int, count: int, fixed: bool = False) -> Simd:
        builder, (op, args, width, detail) = self.builder, self.nodes[index]
        if op == "literal":
            return self.zero.of(detail)
        if op == "operand":
            column = builder.add(I64(0) if fixed else self._column, I64(offset))
            if self.kinds[detail].kind == "rows":
                column = builder.add(column, builder.mul(self.row, I64(width)))
            return self._load(builder.gep(self._operand(detail), [column]), count)
        if op in ("slice", "repeat"):
            return self._value(args[0], offset + detail, count, fixed)
        return FUNCTIONS[op](*(self._value(arg, offset, count, fixed) for arg in args))

    def _word(self, index: int) -> Any:
        word = self.builder.load(self.builder.gep(self.operands, [I64(index)]))
        word.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return word

    def _operand(self, index: int) -> Any:
        return self.builder.inttoptr(self._word(2 * index), _FLOATS)

    def _looked_up(self, index: int) -> Any:
        """The start of a matrix's row. An index that is out of range reads row 0, and sets the flag in `totals`."""
        builder, node = self.builder, self.nodes[index]
        found = builder.extract_element(self._value(node.args[0], 0, 1).value, I32(0))
        below = builder.fcmp_ordered("<", found, _FLOAT(self.kinds[node.detail].height))
        good = builder.and_(builder.fcmp_ordered(">=", found, _FLOAT(0)), below)
        with builder.if_then(builder.not_(good), likely=False):
            builder.store(_FLOAT(1), self.spaces["totals"])
        row = builder.fptosi(builder.select(good, found, _FLOAT(0)), I64)
        return builder.gep(self._operand(node.detail), [builder.mul(row, self._word(2 * node.detail + 1))])

    def _constant(self, kind: Any, values: Any) -> Any:
        module, data = self.builder.module, ir.Constant(ir.ArrayType(kind, len(values)), list(values))
        table = ir.GlobalVariable(module, data.type, module.get_unique_name("table"))
        table.initializer, table.global_constant, table.linkage = data, True, "private"
        return self.builder.bitcast(table, kind.as_pointer())
