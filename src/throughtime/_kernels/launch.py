"""Running a pass from Python, on one thread or several.

A call is one array of int64: a header, the `Stack`, the `Forward` or `Backward`, and their tables. Its rows are cut into
tasks beforehand and the tasks' sums are added in order, so the result does not depend on which thread ran what.
"""

import ctypes
import threading
from array import array
from collections.abc import Sequence
from typing import Any

from numba import types
from numba.extending import intrinsic

from .backward import Backward, backward, sum_size
from .compiler import compiled
from .forward import Forward, forward
from .machine import count_up, flags_type, floats_type, flush_denormals, given, restore_mode, table, table_type
from .stack import Stack
from .vectors import add

_CLAIMED, _DONE, _TASKS, _SUMS, _STACK = range(5)  # the header; `_SUMS` is null in a forward pass
_JOB = _STACK + len(Stack._fields)


def _reader(fields: Any, **pointers: Any) -> Any:
    """An intrinsic that reads a named tuple from int64 words. Fields that are neither int nor named are floats."""
    kinds = [
        types.int64 if kind is int else pointers.get(name, floats_type) for name, kind in fields.__annotations__.items()
    ]
    result = types.NamedTuple(kinds, fields)

    @intrinsic
    def read(typing: Any, words: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            at = builder.gep(args[0], [args[1]])
            return builder.load(builder.bitcast(at, context.get_value_type(result).as_pointer()))

        return result(words, types.int64), emit

    return read


_read_stack = _reader(Stack, weights=table_type)
_read_forward = _reader(Forward, starts=flags_type, real=flags_type)
_read_backward = _reader(Backward)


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


_entry = compiled(_work, types.void(types.CPointer(types.int64)), "the LSTM and GRU kernels", c_callable=True)
_run_here = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_entry.address)


def _find_openmp() -> Any:
    """The way into the OpenMP runtime that the process has loaded, if any.

    Its threads spin for milliseconds after each parallel region. Threads of our own would have to share cores with them.
    """
    try:
        parallel = ctypes.CDLL(None).GOMP_parallel
    except (AttributeError, OSError, TypeError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


_openmp = _find_openmp()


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


def run(
    sizes: Sequence[int], weights: list[int], job: Sequence[int], sums: list[int] | None, tasks: int, team: int
) -> None:
    """Run a pass. Nothing is checked: every address must be good for the sizes given.

    Args:
        sizes: The fields of `Stack` before its weights.
        weights: The entries of the stack's table.
        job: The fields of `Forward`, or of `Backward`.
        sums: For a backward pass, each task's table, end to end. The first one receives the total.
        tasks: Into how many parts to cut the batch.
        team: The size of the process's OpenMP team, or 0 where that must not be used.
    """
    tables = array("q", weights + sums if sums else weights)
    at = tables.buffer_info()[0]
    call = array("q", [0, 0, tasks, at + 8 * len(weights) if sums else 0, *sizes, at, *job])
    address = call.buffer_info()[0]
    if tasks == 1:
        _run_here(address)
    elif team and _openmp:
        _openmp(_entry.address, address, team, 0)  # the whole team: a smaller one would make the runtime drop threads
    else:
        _run_on_new_threads(address, tasks)
    if call[_DONE] != tasks:
        raise MemoryError("The fused kernels could not allocate their working memory.")
