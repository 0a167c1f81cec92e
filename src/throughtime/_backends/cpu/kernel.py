"""A program's machine code, with the tables that the time loop reads."""

import functools
import threading
from array import array
from itertools import accumulate, chain, pairwise
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from ..._ir.schedule import Schedule, whole_lines
from ..._ir.strides import dense_strides
from ..._kernels.machine import CPU, FEATURES, TRIPLE
from ..._kernels.products import PANEL
from ..._kernels.programs import plan as tables
from ..._kernels.programs.plan import Plan, Settlement, Stage
from ..._kernels.vectors import LANES
from .callbacks import Callback
from .emit import emit_stage
from .stages import Code, Layout, Pass, Product

MOST_KERNELS = 128  # that are kept. A kernel's memory is freed once no step or history uses it
_LARGE = 2**14  # elements of matrices that no longer fit the first cache beside the others
_CACHED = 2**18  # bytes of frames that stay in a core's second cache
_BLOCK = 32  # the most rows × lanes that go through time together, unless calls want them all
_PENDING = 64  # rows × steps that wait for one product with each weight's gradient
_ALL_ROWS = 2**30
_WORTH_TURNING = 0.08  # of the lanes of an outer sum's vectors
_lock = threading.Lock()


class Kernel:
    """Compiles a schedule. `plan` is the address of the table that the time loop runs it from."""

    def __init__(self, schedule: Schedule) -> None:
        program, layout = schedule.program, Layout(schedule)
        self.program, self.layout, self._module = program, layout, ir.Module("program")
        self._callbacks: list[Callback] = []
        self._packed = [0, 0]  # the size of all packed matrices, forward and backward
        sections = [
            *((layout.forward, section) for section in layout.forward.sections),
            (layout.backward, layout.backward.sections[0]),
            (layout.deferred, layout.settling),
            (layout.deferred, layout.deferred.sections[0]),
        ]
        listed = [(owner, stage) for owner, section in sections for stage in section]
        stages = [self._stage(f"stage{index}", *pair) for index, pair in enumerate(listed)]
        ends = list(accumulate(len(section) for _, section in sections))
        for start, stop in pairwise([0, *ends]):
            works = {at: stages[at].columns * stages[at].depth * stages[at].vectors for at in range(start, stop)}
            for at, own in works.items():
                stages[at] = stages[at]._replace(share=own and -(-own * tables.SHARES // sum(works.values())))
        with _lock:
            self._engine = _compile(self._module)
            for index, (_, stage) in enumerate(listed):
                if isinstance(stage, Code):
                    stages[index] = stages[index]._replace(code=self._engine.get_function_address(f"stage{index}"))
        del self._module
        self._stages = array("q", chain(*stages))

        matrices = [sum(stage.columns * stage.depth for stage in stages[:end]) for end in ends]
        products = sum(stage.columns * stage.depth * stage.vectors for stage in stages[: ends[2]])
        elements = sum(
            program.nodes[index].size
            for index in schedule.forward
            if program.nodes[index].op not in ("view", "operand")
        )
        self.work = products + 4 * elements  # of one row at one step, in multiply-adds
        settlements = self._lay_out_sums()
        self._settlements = array("q", chain(*settlements))
        self._views: tuple[int, list[Any]] = 0, []
        own = sum(
            program.width(i)
            for i, node in enumerate(program.nodes)
            if node.op == "operand" and program.operands[node.detail].kind == "rows"
        )
        frame, work, pending = layout.forward.frame.pitch, layout.backward.frame.pitch, layout.deferred.frame.pitch
        block = self._rows_together(frame + own, matrices[2], _BLOCK)
        backward_block = self._rows_together(work + schedule.width + 2 * own, matrices[2], _BLOCK)
        sides = [side for each in settlements if each.kind == tables.OUTER for side in (each.height, each.width)]
        widest = max([0, *sides, *(stage.columns for stage in stages)])
        hoists = matrices[0] + matrices[2] - matrices[1]
        self.fields = Plan(
            inputs=program.inputs, state=program.state, noise=program.noise, outputs=program.outputs,
            width=schedule.width, state_at=schedule.state, x_at=schedule.x, start_at=schedule.start,
            real_at=schedule.real, widest=whole_lines(widest),
            stages=self._stages.buffer_info()[0],
            ahead=ends[0], in_turn=ends[1], forward=ends[2], backward=ends[3], settling=ends[4], deferred=ends[5],
            packed=self._packed[0], packed_backward=self._packed[1],
            frame=frame, noise_at=layout.noise_at, y_at=layout.y_at, after_at=layout.after_at,
            block=_ALL_ROWS if program.calls else block,
            span=self._rows_together(frame, hoists, _PENDING if hoists > _LARGE or program.calls else 8),
            work=work, dy_at=layout.dy_at, dstate_at=layout.dstate_at, before_at=layout.before_at,
            backward_block=_ALL_ROWS if program.calls else backward_block,
            pending=pending, waiting=self._rows_together(pending, self._end, _PENDING), dx_at=layout.dx_at,
            totals=layout.added, row_sums=layout.row_sums.used, turned=self._turned,
            settlements=self._settlements.buffer_info()[0], settlement_count=len(settlements),
        )  # fmt: skip
        self._plan = array("q", self.fields)
        self.plan = self._plan.buffer_info()[0]

    def _rows_together(self, each: int, shared: int, most: int) -> int:
        """More rows spread the cost of reading what they share, until their own columns push one another out."""
        return max(1, min(most, max(_CACHED // self.program.dtype.itemsize, 2 * shared) // each))

    def _stage(self, name: str, owner: Pass, stage: Any) -> Stage:
        """The address of generated code is filled in later."""
        if isinstance(stage, Code):
            emit_stage(self._module, name, self.layout, owner, stage)
            return Stage(code=0)
        if not isinstance(stage, Product):
            self._callbacks.append(Callback(self.program, stage, owner.frame.pitch))
            return Stage(code=self._callbacks[-1].address)
        node, back = self.program.nodes[stage.node], owner is not self.layout.forward
        (operand, transposed), shape = node.detail, self.program.operands[node.detail[0]].shape
        depth, columns = shape[::-1] if transposed else shape
        packs, vectors = transposed or (columns > 2 * PANEL and columns * depth > _LARGE), node.size // columns
        at = self._packed[back] if packs else -1
        self._packed[back] += packs * -(-columns // PANEL) * PANEL * whole_lines(depth)
        written = -(-columns // LANES) * LANES if vectors == 1 else columns  # whole vectors where there is room
        schedule = self.layout.schedule
        together = vectors > 1 or any(
            stage.node in each for each in (schedule.ahead, schedule.behind, schedule.deferred)
        )
        return Stage(0, stage.out_at, stage.in_at, operand, transposed, columns, depth, vectors, written, at, together)

    def _lay_out_sums(self) -> list[Settlement]:
        """Place the sums of one task in one buffer: the totals, and then the matrices."""
        pending, nodes, found = self.layout.deferred.places, self.program.nodes, []
        self.sum_at = {index: place.at for index, place in self.layout.sums.items()}
        self._end, self._turned = self.layout.totals.used, 0
        for index, each in enumerate(self.program.sums):
            if each.kind in ("outer", "scatter"):
                kind, (height, width) = tables.OUTER if each.kind == "outer" else tables.SCATTER, each.shape
                (a, b), vectors = (pending[arg].at for arg in each.args), nodes[each.args[1]].size // width
                turns = kind == tables.OUTER and _filling(height) > _filling(width) + _WORTH_TURNING
                found.append(Settlement(kind, a, b, height, width, vectors, self._end, self._turned if turns else -1))
                self._turned += turns * whole_lines(each.size)
                self.sum_at[index], self._end = self._end, self._end + whole_lines(each.size)
        return found

    @property
    def sums_size(self) -> int:
        return whole_lines(self._end + 1)

    def views_of_sums(self, batch: int) -> list[tuple[bool, tuple[Any, ...]]]:
        """For each sum, whether it lies among those that keep the rows apart, and its shape, strides and offset."""
        if (last := self._views)[0] != batch:
            found: list[tuple[bool, tuple[Any, ...]]] = []
            for index, each in enumerate(self.program.sums):
                strides = (self.layout.row_sums.used,) * (each.kind == "rows") + dense_strides(each.shape)
                found.append((each.kind == "rows", (each.whole_shape(batch), strides, self.sum_at[index])))
            last = self._views = batch, found
        return last[1]


def _filling(count: int) -> float:
    """The share of the lanes that so many columns use."""
    return count / (-(-count // LANES) * LANES)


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
