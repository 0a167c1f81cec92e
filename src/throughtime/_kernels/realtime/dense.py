"""The derivative of a state whose elements all feed one another, such as an LSTM's. For compiled code.

Taking it through one step costs ``state² × weights``. So the derivative lags behind, and the latest steps *wait*, with
their activations and a copy of the weights. A label's gradient goes back through the waiting steps as in ordinary BPTT,
and is then multiplied by the derivative. Once a block of steps is waiting, it is *folded* into the derivative with one
large product (Schmidhuber, 1992). The result is the same as if every step had been folded in at once.
"""

from ..machine import Floats, words
from ..online.norms import overflows, squared_norm
from ..products import PANEL, product
from ..programs.plan import Plan
from ..routines import inlined, routine
from ..vectors import LANES, copy, fill, load, store
from .job import (
    LABELLED,
    SNAPSHOT,
    TERM,
    WAITING,
    Job,
    add_terms,
    backward_step,
    read_snapshot,
    read_term,
    seed_with_loss,
    seed_with_units,
)

_CUT = -1  # in place of a waiting step's "real" flag: its own derivative overflowed, so no gradient goes through it


@inlined
def take_step(plan: Plan, job: Job) -> int:
    """Compute the gradient, and let the step wait. Returns in how many rows the step's own derivative overflows."""
    out = job.past_weights + job.counts[WAITING] * job.past_size
    for index in range(job.snapshot_count):
        source, stride, height, width, at = read_snapshot(job.snapshots, index * SNAPSHOT)
        for i in range(height):
            copy(out + (at + i * width), source + i * stride, width)
    fill(job.gradient, 0.0, job.size)
    restarts = 0
    for row in range(job.batch):
        restarts += not _take_row(plan, job, row)
    job.counts[WAITING] += 1
    return restarts


@routine
def _take_row(plan: Plan, job: Job, row: int) -> bool:
    """Keep a row's activations, and add its label's gradient. Returns False if the step's own derivative overflows."""
    waiting = job.counts[WAITING]
    tape, pending = _past_tape(plan, job, waiting, row), job.pending + waiting * plan.pending
    copy(tape, job.tape + row * plan.width, plan.width)
    if tape[plan.real_at] == 0:
        return True
    # The second seed is all ones. It only serves to find an overflow at the step that causes it.
    seed_with_loss(plan, job, row)
    fill(job.frames + plan.work + plan.dstate_at, 1.0, plan.state)
    fill(job.frames + plan.work + plan.dy_at, 0.0, plan.outputs)
    backward_step(plan, job, job.operands, tape, pending, 2)
    if _has_overflow(plan, job, job.frames + plan.work, pending + plan.pending):
        tape[plan.real_at] = _CUT
    if job.purpose == LABELLED:
        copy(job.frames + plan.dstate_at, job.frames + plan.before_at, plan.state)
        fill(job.frames + plan.dy_at, 0.0, plan.outputs)
        _go_back(plan, job, row, waiting, 1)
        add_terms(job, 0, job.carried_terms, job.gradient, job.pending, plan.pending, waiting + 1)
        add_terms(job, job.carried_terms, job.term_count, job.gradient, pending, 0, 1)
        _add_folded_steps(job, job.frames + plan.dstate_at, job.derivative + row * plan.state * job.carried)
    return tape[plan.real_at] != _CUT


@routine
def fold(plan: Plan, job: Job, row: int) -> bool:
    """Take a row's derivative through the waiting steps. If it overflows, set it to zero and return False."""
    state, carried, steps, squares = plan.state, job.carried, job.counts[WAITING], 0.0
    derivative, jacobian = job.derivative + row * state * carried, job.frames + plan.dstate_at
    seed_with_units(plan, job, job.frames)
    _go_back(plan, job, row, steps, state)
    for j in range(0, carried, PANEL):
        panel, columns = derivative + j, min(PANEL, carried - j)
        for i in range(state):
            for k in range(0, columns, LANES):
                store(job.spare + (i * PANEL + k), load(panel + (i * carried + k)))
        product(panel, carried, job.zeros, 0, jacobian, plan.work, 1, job.spare, PANEL, 1, state, columns, state)
    for i in range(state):
        out, pending = derivative + i * carried, job.pending + i * plan.pending
        add_terms(job, 0, job.carried_terms, out, pending, _pending_step(plan, state), steps)
        squares += squared_norm(out, carried)
    if overflows(squares):
        fill(derivative, 0.0, state * carried)
    return not overflows(squares)


@routine
def _go_back(plan: Plan, job: Job, row: int, steps: int, count: int) -> None:
    """Send the seeds of `count` frames back through the first `steps` waiting steps, and fill in their pending rows."""
    stride = _pending_step(plan, count)
    for step in range(steps - 1, -1, -1):
        tape, pending = _past_tape(plan, job, step, row), job.pending + step * stride
        if tape[plan.real_at] == _CUT:
            fill(job.pending, 0.0, (step + 1) * stride)
            for index in range(count):
                fill(job.frames + index * plan.work + plan.dstate_at, 0.0, plan.state)
            return
        if tape[plan.real_at] == 0:
            fill(pending, 0.0, stride)
            continue
        backward_step(plan, job, words(job.past_operands[step]), tape, pending, count)
        for index in range(count):
            frame = job.frames + index * plan.work
            copy(frame + plan.dstate_at, frame + plan.before_at, plan.state)


@inlined
def _add_folded_steps(job: Job, dstate: Floats, derivative: Floats) -> None:
    """``gradient += dstate @ derivative``, four rows at a time.

    Its speed is that of reading the derivative. Every other step reads it backwards, and so begins with the part that
    is still in the cache.
    """
    last, groups = job.unit_size - 1, (job.unit_size + 3) // 4
    for group in range(groups):
        i = 4 * (groups - 1 - group if job.counts[WAITING] % 2 else group)
        a, b = derivative + i * job.carried, derivative + min(i + 1, last) * job.carried
        c, d = derivative + min(i + 2, last) * job.carried, derivative + min(i + 3, last) * job.carried
        p, q = dstate[i], dstate[i + 1] if i + 1 <= last else 0
        r, s = dstate[i + 2] if i + 2 <= last else 0, dstate[i + 3] if i + 3 <= last else 0
        for j in range(0, job.carried, LANES):
            added = load(a + j) * p + load(b + j) * q + load(c + j) * r + load(d + j) * s
            store(job.gradient + j, load(job.gradient + j) + added)


@inlined
def _has_overflow(plan: Plan, job: Job, frame: Floats, pending: Floats) -> bool:
    """Whether the squared norm of one seed's results is not finite."""
    squares = 0.0 + squared_norm(frame + plan.before_at, plan.state)
    for index in range(job.carried_terms):
        term = read_term(job.terms, index * TERM)
        squares += squared_norm(pending + term.right_at, term.width)
        if term.left_at >= 0:
            squares += squared_norm(pending + term.left_at, term.height)
    return overflows(squares)


@inlined
def _past_tape(plan: Plan, job: Job, step: int, row: int) -> Floats:
    return job.past_tapes + (step * job.batch + row) * plan.width


@inlined
def _pending_step(plan: Plan, count: int) -> int:
    """The floats from one step's pending rows to the next's. An odd number of rows spreads them over the cache."""
    return (count | 1) * plan.pending
