"""The compiled loop of `OnlineLearner`: it predicts and updates, step after step, without returning to Python.

Each step that has a usable row of the batch is recorded on the tape. When its label comes, the gradient of the loss
goes back through the last `window` recorded steps up to that one, and the optimizer takes a step. The loop only returns
between steps, and `counts` then says how far it got. Importing this module loads or compiles it.
"""

import ctypes
import math
from typing import Any

from ..compiler import compiled
from ..machine import Floats, address_of, floats, flush_denormals, given, invoke, restore_mode, words
from ..products import dots
from ..routines import inlined, routine
from ..threads import run_inside
from ..vectors import LANES, add, copy, fill, load_some, splat, store_some, total
from .job import (
    CAPACITY,
    CONSUMED,
    DROPPED,
    FEATURES,
    LABELLED,
    OVERFLOWS,
    RECORDED,
    SKIPPED,
    STEPS,
    TAPE,
    UPDATES,
    WHEN,
    Job,
    read_job,
)
from .losses import CROSS_ENTROPY, loss_gradient
from .optimizers import optimize


@inlined
def _tape(job: Job, index: int) -> Floats:
    return floats(job.storage[TAPE]) + index * job.batch * job.width


@inlined
def _features(job: Job, index: int) -> Floats:
    return floats(job.storage[FEATURES]) + index * job.batch * job.hidden


@inlined
def _drop_old_steps(job: Job) -> None:
    """Move the steps that a label can still reach to the front of the storage. The caller has left room for that."""
    first, when = job.counts[CONSUMED] - job.storage[DROPPED] - job.window + 1, words(job.storage[WHEN])
    for index in range(first, job.storage[CAPACITY]):
        copy(_tape(job, index - first), _tape(job, index), job.batch * job.width)
        copy(_features(job, index - first), _features(job, index), job.batch * job.hidden)
        when[index - first] = when[index]
    job.storage[DROPPED] += first


@routine
def _finite(values: Floats, count: int) -> bool:
    zeros = splat(0.0)
    for j in range(0, count, LANES):
        zeros += load_some(values + j, count - j) * 0.0
    return total(zeros) == 0


@inlined
def _usable(job: Job, state: Floats, features: Floats) -> bool:
    """Whether a row's output is finite and its new state has no NaN. A running maximum may begin at -inf."""
    if not _finite(state, job.state_size):
        for j in range(job.state_size):
            if math.isnan(state[j]):
                return False
    return _finite(features, job.hidden)


@routine
def _head(job: Job, out: Floats, features: Floats) -> None:
    for row in range(job.batch):
        if given(job.bias):
            copy(out + row * job.outputs, job.bias, job.outputs)
        else:
            fill(out + row * job.outputs, 0.0, job.outputs)
    dots(out, job.outputs, features, job.hidden, job.weight, job.hidden, job.batch, job.outputs, job.hidden)


@routine
def _add_scaled(out: Floats, source: Floats, factor: float, count: int) -> None:
    for j in range(0, count, LANES):
        store_some(out + j, load_some(out + j, count - j) + load_some(source + j, count - j) * factor, count - j)


@inlined
def _label_size(job: Job) -> int:
    return 1 if job.loss == CROSS_ENTROPY else job.outputs


@inlined
def _predict(job: Job, t: int) -> bool:
    """Run and record step `t` of the call. Returns False if a kernel ran out of memory."""
    counts, batch = job.counts, job.batch
    if counts[RECORDED] - job.storage[DROPPED] == job.storage[CAPACITY]:
        _drop_old_steps(job)
    index = counts[RECORDED] - job.storage[DROPPED]
    x, out, features = job.x + t * batch * job.inputs, job.predictions + t * batch * job.outputs, _features(job, index)
    job.forward[job.x_word] = address_of(x)
    job.forward[job.tape_word] = address_of(_tape(job, index))
    job.forward[job.y_word] = address_of(features)
    job.forward[job.noise_word] = address_of(job.noise + t * job.noise_step)
    usable = 0
    for row in range(batch):
        job.real[row] = _finite(x + row * job.inputs, job.inputs)
        usable += job.real[row]
        if given(job.starts) and job.starts[t * batch + row]:
            job.fresh[row] = 1

    tried = 0
    while usable and tried != usable:  # if the state of a row overflowed, repeat the step without that row
        tried = usable
        if not run_inside(job.forward, job.entry, job.openmp, job.team):
            return False
        for row in range(batch):
            if job.real[row] and not _usable(job, job.new_state + row * job.state_size, features + row * job.hidden):
                job.real[row] = 0
                usable -= 1
    if usable:
        copy(job.state, job.new_state, batch * job.state_size)
        _head(job, out, features)
        words(job.storage[WHEN])[index] = counts[STEPS]
        counts[RECORDED] += 1
    for row in range(batch):
        if job.real[row]:
            job.fresh[row] = 0
        else:
            fill(out + row * job.outputs, math.nan, job.outputs)
    counts[SKIPPED] += batch - usable
    counts[STEPS] += 1
    return True


@inlined
def _carry(job: Job, index: int, labelled: bool) -> None:
    """Under `RealTime`, take the carried derivative through a recorded step, and compute the layers' gradients."""
    if given(job.carry):
        job.carry[0], job.carry[1] = address_of(_tape(job, index)), labelled
        invoke(job.carry_entry, (address_of(job.carry),))
        job.counts[OVERFLOWS] += job.carry[2]


@inlined
def _learn(job: Job, index: int, t: int) -> bool:
    """Update the weights from the labels of step `t` of the call. Returns False if a kernel ran out of memory."""
    batch, hidden, outputs = job.batch, job.hidden, job.outputs
    features, labels, terms = _features(job, index), job.labels + t * batch * _label_size(job), 0
    if given(job.x):  # the step has just been predicted, with the same head
        copy(job.errors, job.predictions + t * batch * outputs, batch * outputs)
    else:
        _head(job, job.errors, features)
    for row in range(batch):
        errors = job.errors + row * outputs
        if _tape(job, index)[row * job.width + job.real_at] == 0:
            fill(errors, 0.0, outputs)
        else:
            terms += loss_gradient(job.loss, errors, labels + row * _label_size(job), outputs)
    if not terms:
        _carry(job, index, False)
        return True

    fill(job.dy, 0.0, batch * hidden)
    for j in range(outputs):
        dweight, dbias = job.dweight + j * hidden, 0.0
        fill(dweight, 0.0, hidden * given(job.dweight))
        for row in range(batch):
            error = job.errors[row * outputs + j] / terms
            dbias += error
            _add_scaled(dweight, features + row * hidden, error, hidden * given(job.dweight))
            _add_scaled(job.dy + row * hidden, job.weight + j * hidden, error, hidden)
        if given(job.dbias):
            job.dbias[j] = dbias
    _carry(job, index, True)
    if given(job.backward) and not _backward(job, index):
        return False
    job.counts[UPDATES if optimize(job.slots, job.slot_count, job.clip) else OVERFLOWS] += 1
    return True


@inlined
def _backward(job: Job, index: int) -> bool:
    """Send `dy` back through the window that ends at a recorded step."""
    steps = min(job.window, index + 1)
    job.backward[job.back_length_word] = steps
    job.backward[job.back_tape_word] = address_of(_tape(job, index + 1 - steps))
    job.backward[job.back_first_word] = job.window - steps
    if not run_inside(job.backward, job.entry, job.openmp, job.team):
        return False
    for at in range(0, 4 * job.addition_count, 4):
        out, source, count = floats(job.additions[at]), floats(job.additions[at + 1]), job.additions[at + 2]
        if job.additions[at + 3]:
            add(out, source, count)
        else:
            copy(out, source, count)
    return True


def _loop(call: Any) -> None:
    job = read_job(call, 0)
    counts, mode = job.counts, flush_denormals()
    for t in range(job.steps):
        if given(job.x) and not _predict(job, t):
            break
        if given(job.labels):
            index = counts[CONSUMED] - job.storage[DROPPED]
            # A step that had no usable row was not recorded, and its label is ignored.
            if counts[CONSUMED] < counts[RECORDED] and words(job.storage[WHEN])[index] == counts[LABELLED]:
                if not _learn(job, index, t):
                    break
                counts[CONSUMED] += 1
            counts[LABELLED] += 1
        call[0] -= 1
    restore_mode(mode)


_entry = compiled(_loop, "the online learning loop")
run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_entry.address)
