"""The entry point that the online loop calls for each step under `RealTime`. Importing this loads or compiles it."""

import ctypes
from typing import Any

from ..compiler import compiled
from ..machine import flush_denormals, restore_mode
from ..online import norms
from ..online.norms import overflows, squared_norm
from ..programs import plan as tables
from ..programs.plan import read_plan
from . import by_units, dense
from .job import FOLD, TAKEN, WAITING, Job, read_job

_RESTARTS = Job._fields.index("restarts")


def _carry(call: Any) -> None:
    job, mode = read_job(call, 0), flush_denormals()
    plan, restarts, folds = read_plan(job.plan, 0), 0, job.purpose == FOLD
    if not folds:
        restarts = dense.take_step(plan, job) if job.block else by_units.take_step(plan, job)
        job.counts[TAKEN] += 1
        # If the gradient overflows, only a fold can show which row's derivative is the cause.
        folds = job.block > 0 and (job.counts[WAITING] == job.block or overflows(squared_norm(job.gradient, job.size)))
    if folds and job.counts[WAITING]:
        for row in range(job.batch):
            restarts += not dense.fold(plan, job, row)
        job.counts[WAITING] = 0
    call[_RESTARTS] = restarts
    restore_mode(mode)


_entry = compiled(_carry, "the derivative that RealTime carries", tables, norms)
ENTRY = _entry.address
run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(ENTRY)
