"""The tables that describe a compiled cell's gradients to the kernel for `RealTime`. Importing this loads Numba."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from .._backends.cpu.stages import Layout
from .._ir.program import Node, Operand, Sum
from .._ir.schedule import Schedule, schedule_of, whole_lines
from .._kernels.realtime.job import Snapshot, Term, Weight
from .._layers.realtime.units import Owners


@functools.lru_cache(128)
def row_by_row(schedule: Schedule) -> Layout:
    """The same program over the same tape, changed so that its generated code sums nothing over the rows."""
    program = schedule.program
    nodes, one = (*program.nodes, Node("literal", (), (1,), program.dtype, "1.0")), len(program.nodes)
    sums = [Sum("outer", (one, *each.args), (1, each.size)) if each.kind == "total" else each for each in program.sums]
    return Layout(schedule_of(dataclasses.replace(program, nodes=nodes, sums=tuple(sums), saved=schedule.saved)))


def terms_of(layout: Layout, at: int, sums: Sequence[int]) -> list[Term]:
    """The outer products that add up to the gradient of the weight at the offset `at`, given the program's `sums`."""
    schedule, nodes, places, terms = layout.schedule, layout.schedule.program.nodes, layout.deferred.places, []
    for each in (schedule.program.sums[index] for index in sums):
        (left, right), (height, width) = each.args, each.shape
        if width == 1 and nodes[left].op != "literal":  # a column has the memory of a row, which fills vectors better
            left, right, height, width = right, left, width, height
        for vector in range(nodes[right].size // width) if schedule.varying & {left, right} else ():
            left_at = -1 if nodes[left].number == 1 == height else places[left].at + vector * height
            terms.append(Term(at, height, width, left_at, places[right].at + vector * width))
    return terms


def weight_of(layout: Layout, at: int, owners: Owners, terms: Sequence[Term], first: int, held: list[Tensor]) -> Weight:
    """Describe a weight whose elements each feed one unit. Its `terms` begin at index `first` of the kernel's table."""
    members, unit = owners
    length = int(np.gcd.reduce([len(unit), *(unit.diff().nonzero()[:, 0] + 1).tolist()]))
    varying = {place.at for node, place in layout.deferred.places.items() if node in layout.schedule.varying}
    one_pass = len(members) == len(terms) == 1 and terms[0].left_at in varying and length % terms[0].width == 0
    length = terms[0].width if one_pass else length
    held.append(members[:, unit[::length]].contiguous())
    return Weight(at, len(unit) // length, length, held[-1].data_ptr(), first, first + len(terms), one_pass)


def saved_operands(schedule: Schedule) -> tuple[dict[int, int], int]:
    """The operands that a step's backward pass reads on its way to the previous state and the weights.

    Returns each one's offset in a copy of them all, and the size of that copy.
    """
    program, offsets, size = schedule.program, {}, 0
    read = {program.nodes[index].operand for index in schedule.backward if index not in schedule.deferred}
    for index, operand in enumerate(program.operands):
        if index in read:
            offsets[index] = size
            size += whole_lines(math.prod(operand.shape))
    return offsets, size


def snapshots_of(schedule: Schedule, table: Sequence[int]) -> list[Snapshot]:
    """How to copy the `saved_operands` from the places that an operand table names."""
    found = []
    for index, at in saved_operands(schedule)[0].items():
        (source, stride), operand = table[2 * index : 2 * index + 2], schedule.program.operands[index]
        height, width = (1, math.prod(operand.shape)) if stride == _dense_stride(operand) else operand.shape
        found.append(Snapshot(source, stride, height, width, at))
    return found


def table_over(schedule: Schedule, copy: Tensor) -> list[int]:
    """An operand table that points into one copy of the `saved_operands`."""
    table = [0] * (2 * len(schedule.program.operands))
    for index, at in saved_operands(schedule)[0].items():
        table[2 * index : 2 * index + 2] = copy.data_ptr() + 4 * at, _dense_stride(schedule.program.operands[index])
    return table


def _dense_stride(operand: Operand) -> int:
    return operand.shape[1] if operand.kind == "matrix" else 0
