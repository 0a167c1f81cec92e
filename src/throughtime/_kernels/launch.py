"""Running a pass from Python, on one thread or several.

A call is one array of int64: a header, the `Stack`, the `Forward` or `Backward`, and their tables. Its rows are cut
into tasks beforehand and the tasks' sums are added in order, so the result does not depend on which thread ran what.
"""

import ctypes
import threading
from array import array
from collections.abc import Sequence
from typing import Any

from .backward import Backward, backward, sum_size
from .compiler import compiled
from .forward import Forward, forward
from .machine import (
    address_of,
    count_up,
    flags_type,
    flush_denormals,
    given,
    invoke,
    reader,
    restore_mode,
    table,
    table_type,
)
from .routines import routine
from .stack import Stack
from .vectors import add

_CLAIMED, _DONE, _TASKS, _SUMS, _STACK = range(5)  # the header; `_SUMS` is null in a forward pass
_JOB = _STACK + len(Stack._fields)

_read_stack = reader(Stack, weights=table_type)
_read_forward = reader(Forward, starts=flags_type, real=flags_type)
_read_backward = reader(Backward)


def _work(call: Any) -> None:
    """What each thread runs: tasks, until none is left."""
    stack, tasks, batch = _read_stack(call, _STACK), call[_TASKS], call[_JOB + 1]
    entries = 4 * stack.layers + 2
    mode = flush_denormals()
    task = count_up(call, _CLAIMED)
    while task < tasks:
        first, last = task * batch // tasks, (task + 1) * batch // tasks
        if not call[_SUMS]:
            if forward(stack, _read_forward(call, _JOB), first, last):
                count_up(call, _DONE)
        elif backward(stack, _read_backward(call, _JOB), table(call[_SUMS] + 8 * task * entries), first, last):
            sums = table(call[_SUMS])
            if count_up(call, _DONE) == tasks - 1:
                for index in range(entries, tasks * entries):
                    if given(sums[index]):
                        add(sums[index % entries], sums[index], sum_size(stack, index % entries))
        task = count_up(call, _CLAIMED)
    restore_mode(mode)


_entry = compiled(_work, "the LSTM and GRU kernels")
_run_here = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_entry.address)


def _find_openmp() -> Any:
    """The way into the OpenMP runtime that the process has loaded, if any.

    Its threads spin for milliseconds after each parallel region. Threads of our own would share cores with them.
    """
    try:
        parallel = ctypes.CDLL(None).GOMP_parallel
    except (AttributeError, OSError, TypeError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


_openmp = _find_openmp()
ENTRY, OPENMP = _entry.address, ctypes.cast(_openmp, ctypes.c_void_p).value or 0


def _run_on_new_threads(address: int, count: int) -> None:
    finished = [threading.Event() for _ in range(count - 1)]

    def work(event: threading.Event) -> None:
        _run_here(address)
        event.set()

    threads = [threading.Thread(target=work, args=(event,), name="throughtime") for event in finished]
    interrupt = None
    try:
        for thread in threads:
            thread.start()
        _run_here(address)
    finally:  # the caller's memory must outlive the threads, even after Ctrl-C
        for thread, event in zip(threads, finished, strict=True):
            while thread.ident is not None and not event.is_set():
                try:
                    event.wait()
                except KeyboardInterrupt as error:
                    interrupt = error
    if interrupt is not None:
        raise interrupt


def prepare(
    sizes: Sequence[int], weights: Sequence[int], job: Sequence[int], sums: Sequence[int], tasks: int
) -> "array[int]":
    """A call. Nothing is checked: every address must be good for the sizes given.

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


def run(call: "array[int]", team: int) -> None:
    """Run a call. `team` is the size of the process's OpenMP team, or 0 where that must not be used."""
    address, tasks = call.buffer_info()[0], call[_TASKS]
    call[_CLAIMED] = call[_DONE] = 0
    if tasks == 1:
        _run_here(address)
    elif team and _openmp:
        _openmp(ENTRY, address, team, 0)  # the whole team: a smaller one would make the runtime drop threads
    else:
        _run_on_new_threads(address, tasks)
    if call[_DONE] != tasks:
        raise MemoryError("The fused kernels could not allocate their working memory.")


@routine
def run_inside(call: Any, entry: int, openmp: int, team: int) -> bool:
    """`run` for compiled code, which must be handed `ENTRY` and `OPENMP`. False if there was no memory."""
    call[_CLAIMED] = call[_DONE] = 0
    if call[_TASKS] > 1 and team and openmp:
        invoke(openmp, (entry, address_of(call), team, 0))
    else:
        invoke(entry, (address_of(call),))
    return call[_DONE] == call[_TASKS]
