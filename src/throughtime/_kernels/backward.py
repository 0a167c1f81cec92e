"""The backward pass, with or without a sliding window: one thread takes some rows of the batch back through a tape.

Under a sliding window, each output's gradient must stop after `window` steps, so it travels apart from the others.
Such a gradient with respect to the whole state is called a *lag*. Going back in time, a lag opens at its output's step
and closes `window` steps later. The open lags are extra rows of each step's product, and only their sum reaches the
weights. Outputs whose windows reach the first step share one lag, so ordinary BPTT is the case ``window >= steps``.
"""

from typing import Any

from .backward_layout import Backward as Backward
from .backward_layout import Scratch, gate_room, sum_size
from .cells import gru_backward, lstm_backward, lstm_cell_state, tanh_in_place
from .machine import Floats, aligned, allocate, given, release
from .products import fetching_product, product
from .routines import compact_routine, inlined, routine
from .stack import (
    REAL,
    START,
    Stack,
    even_share,
    gate_rows,
    gather,
    input_column,
    input_size,
    state_column,
    state_side,
    tape_width,
)
from .vectors import LANES, add, copy, fill, load, load_some, padded, pitch, store
from .weight_gradients import NARROW, finish, settle

_BLOCK = 32  # rows × lags that go through time together
_CACHED = 2**16  # floats in a tape that is short enough to need no prefetching
_PENDING = 64  # rows × steps that wait for one product with each weight's gradient


@compact_routine
def backward(stack: Stack, job: Backward, sums: Any, first: int, last: int) -> bool:
    """Run the backward pass for the rows from `first` up to `last`. Return False if there was no memory.

    `sums` is a `table` of outputs that are summed over these rows, each optional: the gradients of `stack.weights`,
    then those of the initial ``h`` and ``c``, ``[layers, hidden]``.
    """
    window = min(job.window, job.steps)
    earliest = max(job.steps - max(job.outputs, 1), window - 1)  # the last step, going back, at which a lag opens
    stop = earliest - window + 1  # the earliest step that gets anything
    most = max(1, min(window, job.steps - earliest))  # lags open at once
    block = even_share(last - first, max(1, _BLOCK // most))
    waiting = block * max(1, min(_PENDING // block, job.steps - stop))

    gates, widest = gate_room(stack), max(stack.inputs if given(sums[0]) or given(job.dx) else 0, stack.hidden)
    state_row, gates_row, input_row = pitch(2 * stack.layers * padded(stack.hidden)), pitch(gates), pitch(widest)
    pending_row = pitch(gates + padded(stack.hidden) + widest)
    dgates_at = 2 * most * block * state_row
    dinput_at = dgates_at + most * block * gates_row
    pending_at = dinput_at + max(most * block, waiting) * input_row
    transposing = min(widest, NARROW) * gates  # `finish` uses the room of the pending rows for this many floats
    zeros_at = pending_at + max(stack.layers * waiting * pending_row, transposing)
    one_at = zeros_at + max(gates_row, input_row)
    memory = allocate(one_at + 1)
    if not given(memory):
        return False
    at = aligned(memory)
    fill(at + zeros_at, 0.0, one_at - zeros_at)
    at[one_at] = 1.0
    scratch = Scratch(
        state_row, at + dgates_at, gates_row, at + dinput_at, input_row,
        at + pending_at, pending_row, waiting * pending_row, at + zeros_at, at + one_at,
        (last - first) * (job.steps - stop),
    )  # fmt: skip

    fresh = job.steps > 0 and last > first  # whether `settle` has yet to write the weights' gradients
    for index in range(4 * stack.layers if fresh else 0, 4 * stack.layers + 2):
        if given(sums[index]):
            fill(sums[index], 0.0, sum_size(stack, index))
    for t in range(stop if given(job.dx) else 0):
        fill(job.dx + (t * job.batch + first) * stack.inputs, 0.0, (last - first) * stack.inputs)

    for top in range(first, last, block):
        rows = min(block, last - top)
        lag = rows * state_row
        oldest, lags, filled = 0, 1, 0  # there is room for twice the open lags, so they seldom have to be moved
        fill(at, 0.0, lag)
        _add_state(stack, job, scratch, at, job.dh, job.dc, 0, top, rows)
        for t in range(job.steps - 1, stop - 1, -1):
            if t + window < job.steps:
                oldest, lags = oldest + 1, lags - 1
            if earliest <= t < job.steps - 1:
                if oldest + lags == 2 * most:
                    copy(at, at + oldest * lag, lags * lag)
                    oldest = 0
                fill(at + (oldest + lags) * lag, 0.0, lag)
                lags += 1
            _receive(stack, job, scratch, at + (oldest + lags - 1) * lag, t, top, rows)
            needs_dh = t > stop or (t == 0 and given(job.first_dh)) or given(sums[4 * stack.layers])
            for layer in range(stack.layers - 1, -1, -1):
                _step(stack, job, scratch, sums, at + oldest * lag, lags, filled, t, layer, top, rows, needs_dh)
            filled += rows
            if filled + rows > waiting or t == stop:
                settle(stack, job, scratch, sums, fresh, filled, t, top, rows)
                filled, fresh = 0, False
        if stop > 0:
            fill(at + oldest * lag, 0.0, lag)
        _hand_over(stack, job, scratch, at + oldest * lag, top, rows)
    finish(stack, scratch, sums)
    release(memory)
    return True


@routine
def _add_state(
    stack: Stack, job: Backward, scratch: Scratch, lag: Floats, dh: Floats, dc: Floats, t: int, top: int, rows: int
) -> None:
    """Add the caller's gradients of the state to a lag. `t` is their index on the time axis, if they have one."""
    for part in range(1 + stack.lstm):
        source = dc if part else dh
        for layer in range(stack.layers if given(source) else 0):
            for row in range(rows):
                ours = lag + row * scratch.state_row + (2 * layer + part) * padded(stack.hidden)
                add(ours, source + ((t * stack.layers + layer) * job.batch + top + row) * stack.hidden, stack.hidden)


@inlined
def _hand_over(stack: Stack, job: Backward, scratch: Scratch, lag: Floats, top: int, rows: int) -> None:
    """Copy the lag that has passed the first step to the caller, as the gradient of the entering state."""
    for part in range(1 + stack.lstm):
        out = job.first_dc if part else job.first_dh
        for layer in range(stack.layers if given(out) else 0):
            for row in range(rows):
                ours = lag + row * scratch.state_row + (2 * layer + part) * padded(stack.hidden)
                copy(out + (layer * job.batch + top + row) * stack.hidden, ours, stack.hidden)


@inlined
def _receive(stack: Stack, job: Backward, scratch: Scratch, lag: Floats, t: int, top: int, rows: int) -> None:
    """Add the gradients of step `t`'s output, and of its state if there are any, to the newest lag."""
    if given(job.all_dh) or given(job.all_dc):
        _add_state(stack, job, scratch, lag, job.all_dh, job.all_dc, t, top, rows)
    output = t - (job.steps - job.outputs)
    for row in range(rows if output >= 0 else 0):
        if job.tape[(t * job.batch + top + row) * tape_width(stack) + REAL] != 0:
            dy = job.dy + output * job.dy_step + (top + row) * job.dy_row
            if job.dy_column != 1:
                gather(scratch.dinput, dy, job.dy_column, stack.hidden)
                dy = scratch.dinput
            add(lag + row * scratch.state_row + 2 * (stack.layers - 1) * padded(stack.hidden), dy, stack.hidden)


@inlined
def _step(
    stack: Stack, job: Backward, scratch: Scratch, sums: Any,
    open_lags: Floats, lags: int, filled: int, t: int, layer: int, top: int, rows: int, needs_dh: bool,
) -> None:  # fmt: skip
    """Take the open lags back through one step of one layer, and leave the sum of their gate gradients pending.

    Without `needs_dh`, nobody reads the gradient of the entering ``h``, and its product is skipped.
    """
    size, span, width, columns = stack.hidden, padded(stack.hidden), tape_width(stack), gate_rows(stack)
    tape, saved = job.tape + (t * job.batch + top) * width, state_column(stack, layer)
    dh, state_row, lag = open_lags + 2 * layer * span, scratch.state_row, rows * scratch.state_row
    pending = scratch.pending + layer * scratch.pending_layer + filled * scratch.pending_row
    dgates, gates_row = (scratch.dgates, scratch.gates_row) if lags > 1 else (pending, scratch.pending_row)
    gates, depth = gate_room(stack), input_size(stack, layer)

    squashed = scratch.dinput
    if stack.lstm:
        for row in range(rows):
            lstm_cell_state(squashed + row * span, tape + row * width + saved, size)
        tanh_in_place(squashed, rows * span)
    for row in range(rows):
        line, total = tape + row * width, pending + row * scratch.pending_row
        ours, out = dh + row * state_row, dgates + row * gates_row
        if line[REAL] == 0:
            fill(total, 0.0, scratch.pending_row)
            for k in range(lags):
                fill(out + k * rows * gates_row, 0.0, gates)
            continue
        own = squashed + row * span
        if stack.lstm and lags == 1 and size >= LANES:  # the usual case, compiled apart: it needs no inner branches
            lstm_backward(line + saved, own, ours, ours + span, out, total, size, 1, 0, 0)
        elif stack.lstm:
            lstm_backward(line + saved, own, ours, ours + span, out, total, size, lags, lag, rows * gates_row)
        else:
            gru_backward(line + saved, ours, out, total, size, lags, lag, rows * gates_row)
        copy(total + gates, line + saved, size)
        if given(sums[4 * layer]):
            copy(total + gates + span, line + input_column(stack, layer), depth)

    w_ih, w_hh, count = stack.weights[4 * layer], stack.weights[4 * layer + 1], lags * rows
    # Each layer prefetches its share of the tape of the step before.
    share = rows * width // stack.layers if job.steps * job.batch * width > _CACHED else 0
    if needs_dh:
        fetching_product(
            dh, state_row, dh, state_row, dgates + state_side(stack), gates_row, 1, w_hh, size, 1, count, size, columns,
            tape + (layer * share - job.batch * width), share,
        )  # fmt: skip
    if layer:
        out, out_row = scratch.dinput, scratch.input_row
        product(out, out_row, scratch.zeros, 0, dgates, gates_row, 1, w_ih, size, 1, count, size, columns)

    for row in range(rows):
        line = tape + row * width
        for index in range(row, count if line[REAL] != 0 else 0, rows):
            ours = dh + index * state_row
            if layer:
                below, noise = ours + -2 * span, line + (saved - size)
                dinput = scratch.dinput + index * scratch.input_row
                for j in range(0, size, LANES):
                    store(below + j, load(below + j) + load(dinput + j) * load_some(noise + j, size - j))
            for part in range(1 + stack.lstm if line[START] != 0 else 0):
                dinitial = sums[4 * stack.layers + part]
                if given(dinitial):
                    add(dinitial + layer * size, ours + part * span, size)
                fill(ours + part * span, 0.0, span)
