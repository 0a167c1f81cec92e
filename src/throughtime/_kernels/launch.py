"""The entry point of the LSTM and GRU kernels.

A call is one array of int64: a header, the `Stack`, the `Forward` or `Backward`, and their tables. Its rows are cut
into tasks beforehand and the tasks' sums are added in order, so the result does not depend on which thread ran what.
"""

from array import array
from collections.abc import Sequence
from typing import Any

from .backward import backward
from .backward_layout import Backward, sum_size
from .compiler import compiled
from .forward import Forward, forward
from .machine import (
    count_up,
    flags_type,
    flush_denormals,
    given,
    reader,
    restore_mode,
    table,
    table_type,
)
from .stack import Stack
from .threads import CLAIMED, DONE, HEADER, TASKS, Entry
from .vectors import add

_SUMS, _STACK = HEADER, HEADER + 1  # `_SUMS` is null in a forward pass
_JOB = _STACK + len(Stack._fields)

_read_stack = reader(Stack, weights=table_type)
_read_forward = reader(Forward, starts=flags_type, real=flags_type)
_read_backward = reader(Backward)


def _work(call: Any) -> None:
    """Claim tasks and run them until none is left. The thread that finishes the last one adds up all tasks' sums."""
    stack, tasks, batch = _read_stack(call, _STACK), call[TASKS], call[_JOB + 1]
    entries = 4 * stack.layers + 2
    mode = flush_denormals()
    task = count_up(call, CLAIMED)
    while task < tasks:
        first, last = task * batch // tasks, (task + 1) * batch // tasks
        if not call[_SUMS]:
            if forward(stack, _read_forward(call, _JOB), first, last):
                count_up(call, DONE)
        elif backward(stack, _read_backward(call, _JOB), table(call[_SUMS] + 8 * task * entries), first, last):
            sums = table(call[_SUMS])
            if count_up(call, DONE) == tasks - 1:
                for index in range(entries, tasks * entries):
                    if given(sums[index]):
                        add(sums[index % entries], sums[index], sum_size(stack, index % entries))
        task = count_up(call, CLAIMED)
    restore_mode(mode)


_entry = Entry(compiled(_work, "the LSTM and GRU kernels"))
ENTRY, run = _entry.address, _entry.run


def prepare(
    sizes: Sequence[int], weights: Sequence[int], job: Sequence[int], sums: Sequence[int], tasks: int
) -> "array[int]":
    """Build the array that describes a call. Nothing is checked: every address must be valid for the sizes given.

    Args:
        sizes: The fields of `Stack` before its weights.
        weights: The entries of the stack's table.
        job: The fields of `Forward`, or of `Backward`.
        sums: For a backward pass, each task's table, end to end. The first one receives the total.
        tasks: Into how many parts to cut the batch.
    """
    call = array("q", [0, 0, tasks, 0, *sizes, 0, *job, *weights, *sums])
    call[_JOB - 1] = tables = call.buffer_info()[0] + 8 * (_JOB + len(job))
    if sums:
        call[_SUMS] = tables + 8 * len(weights)
    return call


def word(fields: Any, name: str) -> int:
    """Where a field of `Forward` or `Backward` is in a call."""
    return _JOB + fields._fields.index(name)
