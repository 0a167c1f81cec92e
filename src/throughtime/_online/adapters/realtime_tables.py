"""The tables that describe a compiled cell's gradients to the kernel for `RealTime`. Importing this loads Numba."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..._compiler.cpu.stages import Layout
from ..._compiler.schedule import Schedule, schedule_of, whole_lines
from ..._compiler.units import Owners
from ..._kernels.realtime.job import Snapshot, Term, Weight


@functools.lru_cache(128)
def row_by_row(schedule: Schedule) -> Layout:
    """The same program over the same tape, changed so that its generated code sums nothing over the rows."""
    program = schedule.program
    sums = tuple(each._replace(kind="rows") if each.kind == "total" else each for each in program.sums)
    return Layout(schedule_of(dataclasses.replace(program, sums=sums)))


def terms_of(layout: Layout, at: int, sums: Sequence[int]) -> list[Term]:
    """The outer products that add up to the gradient of the weight at the offset `at`, given the program's `sums`."""
    schedule, places, terms = layout.schedule, layout.deferred.places, []
    for each in (schedule.program.sums[index] for index in sums):
        left, right = each.args[0] if each.kind == "outer" else None, each.args[-1]
        height, width = each.height, each.width
        if left is not None and width == 1:  # a column has the same memory as a row, which fills SIMD vectors better
            left, right, height, width = right, left, width, height
        if left in schedule.varying or right in schedule.varying:
            terms.append(Term(at, height, width, -1 if left is None else places[left].at, places[right].at))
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
            size += whole_lines(operand.height * operand.width)
    return offsets, size


def snapshots_of(schedule: Schedule, table: Sequence[int]) -> list[Snapshot]:
    """How to copy the `saved_operands` from the places that an operand table names."""
    found = []
    for index, at in saved_operands(schedule)[0].items():
        (source, stride), (_, width, height) = table[2 * index : 2 * index + 2], schedule.program.operands[index]
        height, width = (1, height * width) if stride == width else (height, width)
        found.append(Snapshot(source, stride, height, width, at))
    return found


def table_over(schedule: Schedule, copy: Tensor) -> list[int]:
    """An operand table that points into one copy of the `saved_operands`."""
    table = [0] * (2 * len(schedule.program.operands))
    for index, at in saved_operands(schedule)[0].items():
        table[2 * index : 2 * index + 2] = copy.data_ptr() + 4 * at, schedule.program.operands[index].width
    return table
