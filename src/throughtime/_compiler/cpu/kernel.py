"""A program's machine code, with the tables that the time loop reads. Importing this module loads that loop."""

import functools
import threading
from array import array
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from ..._kernels.machine import CPU, FEATURES, TRIPLE
from ..._kernels.products import PANEL
from ..._kernels.programs import plan as tables
from ..._kernels.programs.plan import Plan, Settlement, Stage
from ..schedule import Schedule, whole_lines
from .emit import emit_stage
from .stages import Layout, Product

MOST_KERNELS = 128  # that are kept. A kernel's memory is freed once no step or history uses it
_LARGE = 2**14  # floats of matrices that no longer fit the first cache beside the others
_lock = threading.Lock()


class Kernel:
    """Compiles a schedule. `plan` is the address of the table that the time loop runs it from."""

    def __init__(self, schedule: Schedule) -> None:
        program, layout = schedule.program, Layout(schedule)
        nodes, module = program.nodes, ir.Module("program")
        sections = [(layout.forward, layout.forward.sections[0]), (layout.forward, layout.forward.sections[1])]
        sections += [(each, each.sections[0] if each.sections else []) for each in (layout.backward, layout.deferred)]
        stages: list[Stage] = []
        ends, packed, work = [], [0, 0], []
        for owner, section in sections:
            back = owner is not layout.forward
            work.append(0)
            for stage in section:
                if isinstance(stage, Product):
                    _, (arg,), columns, (operand, transposed) = nodes[stage.node]
                    depth = nodes[arg].width
                    packs = transposed or (columns > 2 * PANEL and columns * depth > _LARGE)
                    at = packed[back] if packs else -1
                    stages.append(Stage(0, stage.out_at, stage.in_at, operand, transposed, columns, depth, at))
                    packed[back] += packs * -(-columns // PANEL) * PANEL * whole_lines(depth)
                    work[-1] += columns * depth
                else:
                    emit_stage(module, f"stage{len(stages)}", layout, owner, stage)
                    stages.append(Stage(1, 0, 0, 0, 0, 0, 0, 0))
            ends.append(len(stages))
        with _lock:
            self._engine = _compile(module)
            addresses = [
                stage.code and self._engine.get_function_address(f"stage{i}") for i, stage in enumerate(stages)
            ]
        self._stages = array(
            "q", [word for code, stage in zip(addresses, stages, strict=True) for word in (code, *stage[1:])]
        )
        self.work = work[0] + work[1] + 4 * sum(nodes[index].width for index in schedule.forward)  # multiply-adds

        settlements, self._sums = self._lay_out_sums(layout), program.sums
        self._views: tuple[int, list[Any]] = 0, []
        self._settlements = array("q", [word for each in settlements for word in each])
        widest = max(
            [0, *(stage.columns for stage in stages), *(each.height for each in program.sums if each.kind == "outer")]
        )
        self._plan = array("q", Plan(
            program.inputs, program.state, program.noise, program.outputs,
            schedule.width, schedule.state, schedule.x, schedule.noise, schedule.start, schedule.real,
            whole_lines(widest),
            self._stages.buffer_info()[0], ends[0], ends[1], ends[2], ends[3], packed[0], packed[1],
            layout.forward.frame.pitch, layout.y_at, layout.after_at, 32 if work[0] > _LARGE else 8,
            layout.backward.frame.pitch, layout.dy_at, layout.dstate_at, layout.before_at,
            layout.deferred.frame.pitch, layout.dx_at,
            layout.totals.used, self._settlements.buffer_info()[0], len(settlements),
        ))  # fmt: skip
        self.plan = self._plan.buffer_info()[0]

    def _lay_out_sums(self, layout: Layout) -> list[Settlement]:
        """Place all sums in one buffer: the totals, then the matrices, then the sums that keep the rows apart."""
        sums, pending = layout.schedule.program.sums, layout.deferred.places
        self._places = {index: (at, 0) for index, at in layout.total_at.items()}
        found, at, per_row = [], layout.totals.used, 0
        for index, each in sorted(enumerate(sums), key=lambda pair: pair[1].kind == "rows"):
            if each.kind != "total":
                kind = {"outer": tables.OUTER, "rows": tables.ROWS, "scatter": tables.SCATTER}[each.kind]
                a, b = pending[each.args[0]].at, pending[each.args[-1]].at
                found.append(Settlement(kind, a, b, each.height, each.width, at, per_row))
                self._places[index] = at, per_row
                at += 0 if each.kind == "rows" else whole_lines(each.height * each.width)
                per_row += each.width * (each.kind == "rows")
        self._end = at, per_row
        return found

    def sum_at(self, index: int, batch: int) -> int:
        at, per_row = self._places[index]
        return at + batch * per_row

    def views_of_sums(self, batch: int) -> list[tuple[tuple[int, ...], tuple[int, ...], int]]:
        """The shape, strides and offset of each sum in their buffer."""
        if (last := self._views)[0] != batch:
            shapes = [each.shape(batch) for each in self._sums]
            last = self._views = batch, [(s, (*s[1:], 1), self.sum_at(i, batch)) for i, s in enumerate(shapes)]
        return last[1]

    def sums_size(self, batch: int) -> int:
        return whole_lines(self._end[0] + batch * self._end[1] + 1)


def _compile(module: ir.Module) -> llvm.ExecutionEngine:
    """The emitted code needs no optimising but that of LLVM's back end, which keeps this to tenths of a second."""
    module.triple = TRIPLE
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(CPU, FEATURES, opt=2, jit=True)
    engine = llvm.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    return engine


kernel_of = functools.lru_cache(MOST_KERNELS)(Kernel)
