"""Running a compiled entry point on one thread or several.

A call is an array of int64 that starts with a header. Each thread claims tasks until none is left.
"""

import ctypes
import threading
from array import array
from collections.abc import Callable
from typing import Any

from .machine import address_of, invoke
from .routines import routine

CLAIMED, DONE, TASKS, HEADER = range(4)


def _find_openmp() -> Any:
    """Return ``GOMP_parallel`` of the OpenMP runtime that the process has loaded, or None.

    That runtime's threads spin for milliseconds after each parallel region, so threads of our own would have to share
    cores with them.
    """
    try:
        parallel = ctypes.CDLL(None).GOMP_parallel
    except (AttributeError, OSError, TypeError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


_openmp = _find_openmp()
OPENMP = ctypes.cast(_openmp, ctypes.c_void_p).value or 0


class Entry:
    """A compiled function that takes a call."""

    def __init__(self, function: Any) -> None:
        self._function, self.address = function, function.address
        self._run_here = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)

    def run(self, call: "array[int]", team: int) -> None:
        """Run a call. `team` is the size of the process's OpenMP team, or 0 where that must not be used."""
        address, tasks = call.buffer_info()[0], call[TASKS]
        call[CLAIMED] = call[DONE] = 0
        if tasks == 1:
            self._run_here(address)
        elif team and _openmp:
            _openmp(self.address, address, team, 0)  # the whole team: a smaller one would make the runtime drop threads
        else:
            _run_on_new_threads(self._run_here, address, tasks)
        if call[DONE] != tasks:
            raise MemoryError("The fused kernels could not allocate their working memory.")


def _run_on_new_threads(run_here: Callable[[int], None], address: int, count: int) -> None:
    finished = [threading.Event() for _ in range(count - 1)]

    def work(event: threading.Event) -> None:
        run_here(address)
        event.set()

    threads = [threading.Thread(target=work, args=(event,), name="throughtime") for event in finished]
    interrupt = None
    try:
        for thread in threads:
            thread.start()
        run_here(address)
    finally:  # the caller's memory must outlive the threads, even after Ctrl-C
        for thread, event in zip(threads, finished, strict=True):
            while thread.ident is not None and not event.is_set():
                try:
                    event.wait()
                except KeyboardInterrupt as error:
                    interrupt = error
    if interrupt is not None:
        raise interrupt


@routine
def run_inside(call: Any, entry: int, openmp: int, team: int) -> bool:
    """`Entry.run` for compiled code, given its address and `OPENMP`. Return False if there was no memory."""
    call[CLAIMED] = call[DONE] = 0
    if call[TASKS] > 1 and team and openmp:
        invoke(openmp, (entry, address_of(call), team, 0))
    else:
        invoke(entry, (address_of(call),))
    return call[DONE] == call[TASKS]
