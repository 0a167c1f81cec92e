"""The backward pass, with or without a sliding window: one thread takes some rows of the batch back through a tape.

Each output whose window is open has a *lag* of its own: a cotangent of the whole state. Walking back in time, a lag
opens at its output's step and closes `window` steps later. The open lags are extra rows of each step's product, and
only their sum reaches the weights. Outputs whose windows reach the first step never close and share one lag, so
ordinary BPTT is the case ``window >= steps``.
"""

from typing import Any, NamedTuple

from .cells import gru_backward, lstm_backward
from .machine import Floats, aligned, allocate, given, release
from .products import fetching_product, product
from .routines import inlined, routine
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

_BLOCK = 32  # rows × lags that go through time together
_CACHED = 2**16  # floats of tape that need no fetching
_PENDING = 64  # rows × steps that wait for one product with each weight's gradient


class Backward(NamedTuple):
    """The operands of a backward pass. All but `dy` are contiguous, and those marked optional may be null."""

    steps: int
    batch: int
    window: int  # at least 1
    tape: Floats
    outputs: int  # how many of the last steps `dy` is for
    dy: Floats  # [outputs, batch, hidden], with these three strides
    dy_step: int
    dy_row: int
    dy_column: int
    dh: Floats  # optional, [layers, batch, hidden]
    dc: Floats
    all_dh: Floats  # optional, [steps, layers, batch, hidden]; only with ``window >= steps``
    all_dc: Floats
    dx: Floats  # optional output, [steps, batch, inputs]
    first_dh: Floats  # optional output, [layers, batch, hidden]
    first_dc: Floats


class _Scratch(NamedTuple):
    state_row: int  # of the lags, which are [lags, rows, layers, (dh, dc), padded(hidden)]
    dgates: Floats  # [lags, rows, gates], and room for `LANES` rows at least
    gates_row: int
    dinput: Floats  # [lags × rows or pending rows, input size]
    input_row: int
    pending: Floats  # [layers, steps × rows, (summed dgates, entering h, input)]
    pending_row: int
    pending_layer: int
    zeros: Floats  # as many as a row of `dgates` or of `dinput`
    one: Floats


@inlined
def _gate_room(stack: Stack) -> int:
    """The floats that the cells may write of a row's dgates."""
    return padded(state_side(stack) + gate_rows(stack) - stack.hidden + padded(stack.hidden))


@inlined
def sum_size(stack: Stack, index: int) -> int:
    """The floats in an entry of `sums`."""
    layer, part = index // 4, index % 4
    if layer == stack.layers:
        return stack.layers * stack.hidden
    return gate_rows(stack) * (input_size(stack, layer + part) if part < 2 else 1)


@inlined
def _twin_biases(stack: Stack, sums: Any, layer: int) -> bool:
    """Whether both biases want a gradient and, as in an LSTM, get the same."""
    return stack.lstm == 1 and given(sums[4 * layer + 2]) and given(sums[4 * layer + 3])


@routine
def backward(stack: Stack, job: Backward, sums: Any, first: int, last: int) -> bool:
    """Pull back the rows from `first` up to `last`. False if there was no memory.

    `sums` is a `table` of outputs that are summed over these rows, each optional: the gradients of `stack.weights`,
    then those of the initial ``h`` and ``c``, ``[layers, hidden]``.
    """
    window = min(job.window, job.steps)
    earliest = max(job.steps - max(job.outputs, 1), window - 1)  # the last step, going back, at which a lag opens
    stop = earliest - window + 1  # the earliest step that gets anything
    most = max(1, min(window, job.steps - earliest))  # lags open at once
    block = even_share(last - first, max(1, _BLOCK // most))
    waiting = block * max(1, min(_PENDING // block, job.steps - stop))

    gates, widest = _gate_room(stack), max(stack.inputs, stack.hidden)
    state_row, gates_row, input_row = pitch(2 * stack.layers * padded(stack.hidden)), pitch(gates), pitch(widest)
    pending_row = pitch(gates + padded(stack.hidden) + widest)
    dgates_at = 2 * most * block * state_row
    dinput_at = dgates_at + max(most * block, LANES) * gates_row
    pending_at = dinput_at + max(most * block, waiting) * input_row
    zeros_at = pending_at + stack.layers * waiting * pending_row
    one_at = zeros_at + max(gates_row, input_row)
    memory = allocate(one_at + 1)
    if not given(memory):
        return False
    at = aligned(memory)
    fill(at + zeros_at, 0.0, one_at - zeros_at)
    at[one_at] = 1.0
    scratch = _Scratch(
        state_row, at + dgates_at, gates_row, at + dinput_at, input_row,
        at + pending_at, pending_row, waiting * pending_row, at + zeros_at, at + one_at,
    )  # fmt: skip

    for index in range(4 * stack.layers + 2):
        if given(sums[index]):
            fill(sums[index], 0.0, sum_size(stack, index))
    for t in range(stop if given(job.dx) else 0):
        fill(job.dx + (t * job.batch + first) * stack.inputs, 0.0, (last - first) * stack.inputs)

    for top in range(first, last, block):
        rows = min(block, last - top)
        lag = rows * state_row
        oldest, lags, filled = 0, 1, 0  # the open lags drift through room for twice their number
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
            for layer in range(stack.layers - 1, -1, -1):
                _step(stack, job, scratch, sums, at + oldest * lag, lags, filled, t, layer, top, rows)
            filled += rows
            if filled + rows > waiting or t == stop:
                _settle(stack, job, scratch, sums, filled, t, top, rows)
                filled = 0
        if stop > 0:
            fill(at + oldest * lag, 0.0, lag)
        _hand_over(stack, job, scratch, at + oldest * lag, top, rows)
    for layer in range(stack.layers):
        if _twin_biases(stack, sums, layer):
            copy(sums[4 * layer + 3], sums[4 * layer + 2], gate_rows(stack))
    release(memory)
    return True


@routine
def _add_state(
    stack: Stack, job: Backward, scratch: _Scratch, lag: Floats, dh: Floats, dc: Floats, t: int, top: int, rows: int
) -> None:
    for part in range(1 + stack.lstm):
        source = dc if part else dh
        for layer in range(stack.layers if given(source) else 0):
            for row in range(rows):
                ours = lag + row * scratch.state_row + (2 * layer + part) * padded(stack.hidden)
                add(ours, source + ((t * stack.layers + layer) * job.batch + top + row) * stack.hidden, stack.hidden)


@inlined
def _hand_over(stack: Stack, job: Backward, scratch: _Scratch, lag: Floats, top: int, rows: int) -> None:
    for part in range(1 + stack.lstm):
        out = job.first_dc if part else job.first_dh
        for layer in range(stack.layers if given(out) else 0):
            for row in range(rows):
                ours = lag + row * scratch.state_row + (2 * layer + part) * padded(stack.hidden)
                copy(out + (layer * job.batch + top + row) * stack.hidden, ours, stack.hidden)


@inlined
def _receive(stack: Stack, job: Backward, scratch: _Scratch, lag: Floats, t: int, top: int, rows: int) -> None:
    """Add the cotangents of what step `t` put out to the newest lag."""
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
    stack: Stack, job: Backward, scratch: _Scratch, sums: Any,
    open_lags: Floats, lags: int, filled: int, t: int, layer: int, top: int, rows: int,
) -> None:  # fmt: skip
    """Pull the open lags back through one step of one layer."""
    size, span, width, columns = stack.hidden, padded(stack.hidden), tape_width(stack), gate_rows(stack)
    tape, saved = job.tape + (t * job.batch + top) * width, state_column(stack, layer)
    dh, state_row, lag = open_lags + 2 * layer * span, scratch.state_row, rows * scratch.state_row
    pending = scratch.pending + layer * scratch.pending_layer + filled * scratch.pending_row
    dgates, gates_row = (scratch.dgates, scratch.gates_row) if lags > 1 else (pending, scratch.pending_row)
    gates, depth = _gate_room(stack), input_size(stack, layer)

    for row in range(rows):
        line, total = tape + row * width, pending + row * scratch.pending_row
        ours, out = dh + row * state_row, dgates + row * gates_row
        if line[REAL] == 0:
            fill(total, 0.0, scratch.pending_row)
            for k in range(lags):
                fill(out + k * rows * gates_row, 0.0, gates)
            continue
        if stack.lstm:
            lstm_backward(line + saved, ours, ours + span, out, total, size, lags, lag, rows * gates_row)
        else:
            gru_backward(line + saved, ours, out, total, size, lags, lag, rows * gates_row)
        copy(total + gates, line + saved, size)
        copy(total + gates + span, line + input_column(stack, layer), depth)

    w_ih, w_hh, count = stack.weights[4 * layer], stack.weights[4 * layer + 1], lags * rows
    share = rows * width // stack.layers if job.steps * job.batch * width > _CACHED else 0  # of the step before's tape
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


@inlined
def _settle(
    stack: Stack, job: Backward, scratch: _Scratch, sums: Any, filled: int, t: int, top: int, rows: int
) -> None:
    """Turn the pending rows, the last of which are step `t`'s, into gradients of the weights and of x."""
    columns, stride, gates, zeros = gate_rows(stack), scratch.pending_row, _gate_room(stack), scratch.zeros
    for layer in range(stack.layers):
        pending = scratch.pending + layer * scratch.pending_layer
        for side in range(2):
            dweight, dbias = sums[4 * layer + side], sums[4 * layer + 2 + side]
            dgates, depth = pending + side * state_side(stack), input_size(stack, layer + side)
            operand = pending + gates + (0 if side else padded(stack.hidden))
            if given(dweight) and depth >= LANES:
                product(dweight, depth, dweight, depth, dgates, 1, stride, operand, stride, 1, columns, depth, filled)
            elif given(dweight):  # its rows would not fill a vector, so take its transpose
                out, out_row = scratch.dgates, scratch.gates_row
                product(out, out_row, zeros, 0, operand, 1, stride, dgates, stride, 1, depth, columns, filled)
                for k in range(depth):
                    for j in range(columns):
                        dweight[j * depth + k] += out[k * out_row + j]
            if given(dbias) and not (side and _twin_biases(stack, sums, layer)):
                product(dbias, 0, dbias, 0, scratch.one, 0, 0, dgates, stride, 1, 1, columns, filled)
    if given(job.dx):
        size, dinput, input_row, w_ih = stack.inputs, scratch.dinput, scratch.input_row, stack.weights[0]
        product(dinput, input_row, zeros, 0, scratch.pending, stride, 1, w_ih, size, 1, filled, size, columns)
        for step in range(t + filled // rows - 1, t - 1, -1):
            for row in range(top, top + rows):
                copy(job.dx + (step * job.batch + row) * size, dinput, size)
                dinput += input_row
