"""The derivative of an element-wise state, such as a minGRU's. For compiled code.

The state falls into small units that feed only themselves, and each element of a weight feeds one unit. So the
derivative has only `unit_size` numbers for each element of a weight, and is brought up to date at every step.
"""

from ..machine import Floats
from ..online.norms import overflows, squared_norm
from ..programs.plan import Plan
from ..routines import inlined, routine
from ..vectors import LANES, copy, fill, load_some, splat, store_some, total
from .job import (
    TERM,
    WEIGHT,
    Job,
    Weight,
    add_terms,
    backward_step,
    read_term,
    read_weight,
    seed_with_loss,
    seed_with_units,
)


@inlined
def take_step(plan: Plan, job: Job) -> int:
    """Compute the gradient, and take the derivative through the step. Returns in how many rows that overflows.

    A step with no label gets a gradient too, from whatever `dy` holds, and nothing reads it.
    """
    fill(job.gradient + job.carried, 0.0, job.size - job.carried)
    restarts, adds = 0, False
    for row in range(job.batch):
        if job.tape[row * plan.width + plan.real_at] != 0:
            restarts += not _take_row(plan, job, row, adds)
            adds = True
    return restarts


@routine
def _take_row(plan: Plan, job: Job, row: int, adds: bool) -> bool:
    """If the row's derivative overflows, zero it and return False. Unless it `adds`, it overwrites the gradient."""
    tape, derivative = job.tape + row * plan.width, job.derivative + row * job.unit_size * job.carried
    seed_with_loss(plan, job, row)
    seed_with_units(plan, job, job.frames + plan.work)
    backward_step(plan, job, job.operands, tape, job.pending, 1 + job.unit_size)
    for index in range(1 + job.unit_size):  # the zero at the end stands for the members that a smaller unit lacks
        copy(job.entering + index * (plan.state + 1), job.frames + index * plan.work + plan.before_at, plan.state)
    add_terms(job, job.carried_terms, job.term_count, job.gradient, job.pending, 0, 1)
    squares = 0.0
    for index in range(job.weight_count):
        weight = read_weight(job.weights, index * WEIGHT)
        if weight.one_pass:
            squares += _advance_matrix(plan, job, weight, derivative, adds)
        else:
            squares += _advance(plan, job, weight, derivative, adds)
    if overflows(squares):
        fill(derivative, 0.0, job.unit_size * job.carried)
    return not overflows(squares)


@inlined
def _advance(plan: Plan, job: Job, weight: Weight, derivative: Floats, adds: bool) -> float:
    """Compute one weight's gradient and update its derivative. Returns the derivative's squared norm."""
    size, squares = weight.runs * weight.length, 0.0
    for member in range(job.unit_size):
        copy(job.spare + member * size, derivative + (member * job.carried + weight.at), size)
    for seed in range(1 + job.unit_size):  # the first is the loss's, whose result is summed over the batch
        out = derivative + (seed - 1) * job.carried if seed else job.gradient
        if seed or not adds:
            fill(out + weight.at, 0.0, size)
        add_terms(job, weight.first_term, weight.last_term, out, job.pending + seed * plan.pending, 0, 1)
        _add_earlier_steps(job, weight, out + weight.at, job.entering + seed * (plan.state + 1))
        if seed:
            squares += squared_norm(out + weight.at, size)
    return squares


@inlined
def _add_earlier_steps(job: Job, weight: Weight, out: Floats, entering: Floats) -> None:
    """Add the product of the previous state's gradient with the weight's previous derivative, which is in `spare`."""
    runs, length = weight.runs, weight.length
    for member in range(job.unit_size):
        old, first = job.spare + member * runs * length, member * runs
        if length == 1:
            for j in range(runs):
                out[j] += entering[weight.members[first + j]] * old[j]
            continue
        for run in range(runs):
            factor, end = entering[weight.members[first + run]], (run + 1) * length
            for j in range(run * length, end, LANES):
                store_some(out + j, load_some(out + j, end - j) + load_some(old + j, end - j) * factor, end - j)


@inlined
def _advance_matrix(plan: Plan, job: Job, weight: Weight, derivative: Floats, adds: bool) -> float:
    """`_advance` for the matrix of a linear layer whose rows each feed one element of the state.

    Such matrices hold most of the weights and often outgrow the cache, so this goes over their memory only once.
    """
    term, width = read_term(job.terms, weight.first_term * TERM), weight.length
    inputs, left = job.pending + term.right_at, job.pending + term.left_at
    sums = splat(0.0)
    for run in range(weight.runs):
        gradient, values = job.gradient + (weight.at + run * width), derivative + (weight.at + run * width)
        loss_by_old, loss_by_input = job.entering[weight.members[run]], left[run]
        new_by_old, new_by_input = job.entering[plan.state + 1 + weight.members[run]], left[plan.pending + run]
        own = splat(0.0)
        for j in range(0, width, LANES):
            count = width - j
            old, x = load_some(values + j, count), load_some(inputs + j, count)
            others = load_some(gradient + j, count) if adds else splat(0.0)
            store_some(gradient + j, others + x * loss_by_input + old * loss_by_old, count)
            new = x * new_by_input + old * new_by_old
            store_some(values + j, new, count)
            own += new * new
        sums += own
    return total(sums)
