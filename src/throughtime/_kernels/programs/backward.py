"""The backward pass of a program: one thread takes some rows of the batch, in all their lanes, back through a tape.

The lanes are those of the schedule's `Lanes`. Each goes through the whole step by itself, so the step need not be
linear. Only what comes after that, the products for the weights' gradients and for dx, takes their sum.
"""

from typing import Any, NamedTuple

from ..machine import Floats, address_of, aligned, allocate, floats_in, given, like, release, words
from ..products import product
from ..routines import inlined, routine
from ..vectors import LANES, add, copy, fill, gather
from .plan import (
    CACHED,
    OUTER,
    SETTLEMENT,
    Context,
    Plan,
    Settlement,
    even_share,
    pack_matrices,
    read_settlement,
    run_stages,
)

_STRIP = 96  # rows of a large sum that are made together, so that it is gone through in the order of its memory
_MANY = 64  # rows × steps, from which it pays to make a sum transposed and turn it at the end


class Backward(NamedTuple):
    """All but `dy` are contiguous, and those marked optional may be null."""

    length: int  # the steps of `tape`
    batch: int
    operands: Any
    tape: Floats
    first: int  # the number of its first step
    steps: int  # of the whole pass, which may go through more tapes
    outputs: int
    window: int
    lowest: int
    slots: int
    dy: Floats  # [outputs, batch, outputs], with these three strides
    dy_step: int
    dy_row: int
    dy_column: int
    flight: Floats  # optional, [slots, batch, state]: what arrives, and then what leaves
    dx: Floats  # optional output, [length, batch, inputs]
    sums: Floats  # output, `sums_size` floats for each task. The first task's receive the total
    sums_size: int
    row_sums: Floats  # optional output, [batch, the plan's row_sums]


@routine
def backward(plan: Plan, job: Backward, sums: Floats, first: int, last: int) -> bool:
    """Pull back the rows from `first` up to `last`, into `sums`. False if there was no memory."""
    block = even_share(last - first, max(1, plan.backward_block // job.slots))
    waiting = block * max(1, min(plan.waiting // block, job.length))
    pending_at = job.slots * block * plan.work
    totals_at = pending_at + waiting * plan.pending
    zeros_at = totals_at + plan.totals
    turned_at = zeros_at + plan.widest
    packed_at = turned_at + plan.turned
    memory = allocate((packed_at + plan.packed_backward) * floats_in(sums))
    if not given(memory):
        return False
    frames = like(sums, address_of(aligned(memory)))
    fill(frames, 0.0, pending_at)  # a product or a call reads the frames of padding too
    fill(frames + totals_at, 0.0, plan.totals + plan.widest)
    if plan.row_sums:
        fill(job.row_sums + first * plan.row_sums, 0.0, (last - first) * plan.row_sums)
    zeros, totals, turned = frames + zeros_at, frames + totals_at, frames + turned_at
    context = Context(job.operands, frames + packed_at, block * job.slots, job.length, 0, zeros, totals, job.row_sums)
    many, fresh = job.length * (last - first) >= _MANY, job.length * (last - first) > 0
    _clear(plan, sums, job.sums_size, fresh)
    pack_matrices(plan, context, plan.forward, plan.deferred if given(job.dx) else plan.backward)
    fetches = job.length * job.batch * plan.width > CACHED

    for top in range(first, last, block):
        rows, filled = min(block, last - top), 0
        for t in range(job.length - 1, -1, -1):
            step, tape = job.first + t, job.tape + (t * job.batch + top) * plan.width
            youngest = max(step, job.lowest)
            lanes, opens = min(job.steps, step + job.window) - youngest, youngest == step and step < job.steps - 1
            pending = frames + pending_at + filled * plan.pending
            if t == job.length - 1:
                _board(plan, job, frames, youngest, lanes, top, rows)
            else:
                _hand_back(plan, frames, tape + job.batch * plan.width, lanes - opens, rows, opens * rows)
            for row in range(rows):
                frame = frames + row * plan.work
                if opens:
                    fill(frame + plan.dstate_at, 0.0, plan.state)
                _receive(plan, job, frame + plan.dy_at, step - job.steps + job.outputs, top + row)
            run_stages(
                plan, context, plan.forward, plan.backward, frames, plan.work, tape, pending, top, rows, lanes,
                tape + -job.batch * plan.width, rows * plan.width * fetches,
            )  # fmt: skip
            for row in range(rows):
                if tape[row * plan.width + plan.real_at] == 0:
                    fill(pending + row * plan.pending, 0.0, plan.pending)
                for lane in range(lanes if t == 0 and given(job.flight) else 0):
                    leaving = _leaving(plan, frames + (lane * rows + row) * plan.work, tape + row * plan.width)
                    copy(_slot(plan, job, youngest + lane, top + row), leaving, plan.state)
            filled += rows
            if filled + rows > waiting or t == 0:
                _settle(plan, context, sums, turned, many, fresh, frames + pending_at, filled)
                if given(job.dx):
                    _write_dx(plan, job, context, frames + pending_at, filled, t, top, rows)
                filled, fresh = 0, False
    for index in range(plan.settlement_count):
        each = read_settlement(plan.settlements, index * SETTLEMENT)
        for j in range(each.height if _is_turned(each, many) else 0):
            gather(sums + (each.at + j * each.width), turned + (each.turned_at + j), each.height, each.width)
    release(memory)
    return True


@inlined
def _clear(plan: Plan, sums: Floats, size: int, fresh: bool) -> None:
    """Set the sums to zero. With `fresh`, those are left out that the first products will overwrite."""
    done = 0
    for index in range(plan.settlement_count if fresh else 0):
        each = read_settlement(plan.settlements, index * SETTLEMENT)
        if each.kind == OUTER:
            fill(sums + done, 0.0, each.at - done)
            done = each.at + each.height * each.width
    fill(sums + done, 0.0, size - done)


@inlined
def _slot(plan: Plan, job: Backward, lane: int, row: int) -> Floats:
    return job.flight + (lane % job.slots * job.batch + row) * plan.state


@inlined
def _board(plan: Plan, job: Backward, frames: Floats, youngest: int, lanes: int, top: int, rows: int) -> None:
    """Give the frames the flight. Only the first lane ever gets a cotangent of the output."""
    for index in range(job.slots * rows):
        frame, lane = frames + index * plan.work, index // rows
        fill(frame + plan.dy_at, 0.0, plan.outputs)
        if given(job.flight) and lane < lanes:
            copy(frame + plan.dstate_at, _slot(plan, job, youngest + lane, top + index % rows), plan.state)
        else:
            fill(frame + plan.dstate_at, 0.0, plan.state)


@inlined
def _leaving(plan: Plan, frame: Floats, tape: Floats) -> Floats:
    """The cotangent of the state before a step. Padding lets the one after it through."""
    return frame + (plan.before_at if tape[plan.real_at] else plan.dstate_at)


@routine
def _hand_back(plan: Plan, frames: Floats, tape: Floats, lanes: int, rows: int, shift: int) -> None:
    """What has left the step of `tape` arrives `shift` frames further on, which makes room for a new lane."""
    for lane in range(lanes - 1, -1, -1):
        for row in range(rows):
            frame = frames + (lane * rows + row) * plan.work
            if shift or tape[row * plan.width + plan.real_at]:
                leaving = _leaving(plan, frame, tape + row * plan.width)
                copy(frame + (shift * plan.work + plan.dstate_at), leaving, plan.state)


@inlined
def _receive(plan: Plan, job: Backward, out: Floats, output: int, row: int) -> None:
    if output < 0:
        fill(out, 0.0, plan.outputs)
    else:
        gather(out, job.dy + output * job.dy_step + row * job.dy_row, job.dy_column, plan.outputs)


@inlined
def _is_turned(each: Settlement, many: bool) -> bool:
    return each.turned_at >= 0 and (many or each.width < LANES)


@routine
def _settle(
    plan: Plan, context: Context, sums: Floats, turned: Floats, many: bool, fresh: bool, pending: Floats, filled: int
) -> None:
    """Add the pending rows to the sums. With `fresh`, the outer sums hold nothing yet."""
    size = plan.pending
    run_stages(plan, context, plan.backward, plan.settling, pending, size, pending, sums, 0, filled, 1, pending, 0)
    add(sums, context.totals, plan.totals)
    fill(context.totals, 0.0, plan.totals)
    for index in range(plan.settlement_count):
        each = read_settlement(plan.settlements, index * SETTLEMENT)
        out, a, b, height, width = sums + each.at, pending + each.a_at, pending + each.b_at, each.height, each.width
        if each.kind != OUTER:
            _scatter(each, out, a, b, size, filled)
            continue
        if _is_turned(each, many):
            out, a, b, height, width = turned + each.turned_at, b, a, width, height
        # One product takes the vectors of one row, or the same vector of all rows.
        turns, a_turn, b_turn, depth, a_step, b_step = each.vectors, height, width, filled, size, size
        if each.vectors > filled:
            turns, a_turn, b_turn, depth, a_step, b_step = filled, size, size, each.vectors, height, width
        strip = _STRIP if height * width > CACHED else height
        for turn in range(turns):
            left, right = a + turn * a_turn, b + turn * b_turn
            for top in range(0, height, strip):
                own, count = out + top * width, min(strip, height - top)
                base, base_row = (context.zeros, 0) if fresh and turn == 0 else (own, width)
                product(own, width, base, base_row, left + top, 1, a_step, right, b_step, 1, count, width, depth)


@inlined
def _write_dx(
    plan: Plan, job: Backward, context: Context, pending: Floats, filled: int, t: int, top: int, rows: int
) -> None:
    """From the pending rows, the last of which are step `t`'s."""
    size = plan.pending
    run_stages(plan, context, plan.settling, plan.deferred, pending, size, pending, pending, 0, filled, 1, pending, 0)
    for row in range(filled):
        index = (t + (filled - 1 - row) // rows) * job.batch + top + row % rows
        copy(job.dx + index * plan.inputs, pending + row * size + plan.dx_at, plan.inputs)


@inlined
def _scatter(each: Settlement, out: Floats, a: Floats, b: Floats, size: int, count: int) -> None:
    for row in range(count):
        indices = words(address_of(a + row * size))
        for vector in range(each.vectors):
            if 0 <= indices[vector] < each.height:
                add(out + indices[vector] * each.width, b + (row * size + vector * each.width), each.width)
