"""The forward pass: one thread takes some rows of the batch through all steps and layers."""

from typing import Any, NamedTuple

from .cells import gru_forward, lstm_forward, lstm_output, tanh_in_place
from .machine import Floats, aligned, allocate, floats, given, release
from .products import PANEL, dots, fetching_product, pack, packed_size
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
from .vectors import (
    LANES,
    add,
    copy,
    fill,
    load,
    load_some,
    padded,
    pitch,
    settle_streams,
    splat,
    store,
    store_some,
    stream,
    stream_part,
)

_BLOCK = 32  # rows that go through time together
_CACHED = 2**22  # floats of tape that may still be in a cache when the backward pass comes
_FEW = 4  # up to this many rows × steps, packing the weights costs more than it saves


class Forward(NamedTuple):
    """The operands of a forward pass. All but `x` are contiguous, and those marked optional may be null."""

    steps: int
    batch: int
    x: Floats  # [steps, batch, inputs], with these three strides
    x_step: int
    x_row: int
    x_column: int
    h: Floats  # [layers, batch, hidden]
    c: Floats  # likewise; null for a GRU, as is every other c
    starts: Any  # optional `flags`, [steps, batch]
    real: Any  # likewise
    initial_h: Floats  # optional, [layers, hidden]
    initial_c: Floats
    noise: Floats  # optional, [steps, layers - 1, batch, hidden]
    tape: Floats  # optional output
    y: Floats  # output, [steps, batch, hidden]
    new_h: Floats  # output, like `h`, which it may be; with `all_states`, [steps, layers, batch, hidden]
    new_c: Floats
    all_states: int
    from_x: Floats  # optional, [steps, batch, gates]: ``x @ w_ih.T`` of the first layer, if the caller has computed it


class _Scratch(NamedTuple):
    """One thread's working memory. A field that ends in ``_row`` is a stride, in floats."""

    state: Floats  # [rows, layers, (h, c), padded(hidden)]
    state_row: int
    gates: Floats  # [rows, gates]
    gates_row: int
    biases: Floats  # [layers, gates]
    packed: Floats  # each layer's w_ih and w_hh, if `packs`
    packs: bool
    squashed: Floats  # [rows, padded(hidden)]: an LSTM's new c, and then its tanh


@compact_routine
def forward(stack: Stack, job: Forward, first: int, last: int) -> bool:
    """Run the rows from `first` up to `last` through all steps. Return False if there was no memory."""
    block, width, columns = even_share(last - first, _BLOCK), tape_width(stack), gate_rows(stack)
    state_row, gates_row = pitch(2 * stack.layers * padded(stack.hidden)), pitch(state_side(stack) + padded(columns))
    packs = _worth_packing(job.steps, last - first, stack.hidden)
    packed = packed_size(columns, _depth(stack, job, 0)) + (2 * stack.layers - 1) * packed_size(columns, stack.hidden)
    squashed_at = block * state_row
    gates_at = squashed_at + pitch(block * padded(stack.hidden))
    biases_at = gates_at + block * gates_row
    packed_at = biases_at + stack.layers * gates_row
    spare_at = packed_at + packed * packs  # the tape of two steps, for when it is not written directly
    memory = allocate(spare_at + 2 * block * width)
    if not given(memory):
        return False
    at = aligned(memory)
    scratch = _Scratch(at, state_row, at + gates_at, gates_row, at + biases_at, at + packed_at, packs, at + squashed_at)
    _prepare_weights(stack, job, scratch)
    direct = given(job.tape) and job.steps * job.batch * width <= _CACHED
    streams = given(job.tape) and not direct

    for top in range(first, last, block):
        rows = min(block, last - top)
        _move_state(stack, job, scratch, job.h, job.c, top, rows, True)
        for t in range(job.steps):
            tape = job.tape + (t * job.batch + top) * width
            spare = at + (spare_at + (t % 2 if streams else 0) * block * width)
            before = at + (spare_at + (t + 1) % 2 * block * width) if streams and t else floats(0)
            _step(stack, job, scratch, tape if direct else spare, before, t, top, rows, direct)
            if streams and t == job.steps - 1:
                stream(tape, spare, rows * width)
            if job.all_states:
                offset = t * stack.layers * job.batch * stack.hidden
                _move_state(stack, job, scratch, job.new_h + offset, job.new_c + offset, top, rows, False)
        if not job.all_states:
            _move_state(stack, job, scratch, job.new_h, job.new_c, top, rows, False)
    if streams:
        settle_streams()
    release(memory)
    return True


@inlined
def _worth_packing(steps: int, rows: int, hidden: int) -> bool:
    """Whether `product` on packed weights beats `dots` by more than the packing costs.

    `dots` loads each weight again for every further row, and ends each sum by adding up a vector's lanes. With one row
    and long sums it is as fast as `product`.
    """
    return steps * rows > _FEW and steps * ((rows - 1) * hidden + 8 * LANES * rows) > 12 * hidden


@inlined
def _depth(stack: Stack, job: Forward, layer: int) -> int:
    """How many inputs of a layer the kernel has to multiply."""
    return 0 if layer == 0 and given(job.from_x) else input_size(stack, layer)


@inlined
def _prepare_weights(stack: Stack, job: Forward, scratch: _Scratch) -> None:
    """Lay out the biases as a row of gates, and pack the weights if that pays."""
    columns, packed = gate_rows(stack), scratch.packed
    fill(scratch.biases, 0.0, stack.layers * scratch.gates_row)
    for layer in range(stack.layers):
        for side in range(2):
            bias = stack.weights[4 * layer + 2 + side]
            if given(bias):
                add(scratch.biases + layer * scratch.gates_row + side * state_side(stack), bias, columns)
            if scratch.packs:
                depth = _depth(stack, job, layer + side)
                pack(packed, stack.weights[4 * layer + side], depth, columns, depth)
                packed += packed_size(columns, depth)


@routine
def _move_state(
    stack: Stack, job: Forward, scratch: _Scratch, h: Floats, c: Floats, top: int, rows: int, inward: bool
) -> None:
    """Copy the state between the caller's layout and ours."""
    for layer in range(stack.layers):
        for part in range(1 + stack.lstm):
            for row in range(rows):
                ours = scratch.state + row * scratch.state_row + (2 * layer + part) * padded(stack.hidden)
                theirs = (c if part else h) + (layer * job.batch + top + row) * stack.hidden
                copy(ours if inward else theirs, theirs if inward else ours, stack.hidden)


@inlined
def _step(
    stack: Stack,
    job: Forward,
    scratch: _Scratch,
    tape: Floats,
    before: Floats,
    t: int,
    top: int,
    rows: int,
    direct: bool,
) -> None:
    """One step of all layers. The products read their operands from the tape.

    `before`, if given, holds the step before. It is streamed to the real tape in small parts between the rows'
    nonlinearities, as the processor would stall on so many stores at once.
    """
    size, span, width, columns = stack.hidden, padded(stack.hidden), tape_width(stack), gate_rows(stack)
    index = t * job.batch + top
    for row in range(rows):
        line = tape + row * width
        real = not given(job.real) or job.real[index + row] != 0
        line[START] = real and given(job.starts) and job.starts[index + row] != 0
        line[REAL] = real
        if real:
            gather(line + 2, job.x + t * job.x_step + (top + row) * job.x_row, job.x_column, stack.inputs)
        else:
            fill(line + 2, 0.0, stack.inputs)

    packed, behind = scratch.packed, job.tape + (index - job.batch) * width
    each = (width // stack.layers + 16) & -16
    share = rows * width // stack.layers if direct and t + 1 < job.steps else 0  # floats of the next step to prefetch
    for layer in range(stack.layers):
        state, saved = scratch.state + 2 * layer * span, state_column(stack, layer)
        for row in range(rows):
            _enter(stack, job, tape + row * width, state + row * scratch.state_row, t, layer, top + row)
        for side in range(2):
            depth, operand = _depth(stack, job, layer + side), tape + (saved if side else input_column(stack, layer))
            out = scratch.gates + side * state_side(stack)
            bias = scratch.biases + layer * scratch.gates_row + side * state_side(stack)
            adds = side == 1 and stack.lstm == 1
            if layer + side == 0 and given(job.from_x):
                _add_bias(out, scratch.gates_row, job.from_x + index * columns, bias, rows, columns)
            elif scratch.packs:
                base, base_row = (out if adds else bias), adds * scratch.gates_row
                fetching_product(
                    out, scratch.gates_row, base, base_row, operand, width, 1,
                    packed, PANEL, padded(depth), rows, padded(columns), depth,
                    tape + job.batch * width + layer * share, side * share,
                )  # fmt: skip
                packed += packed_size(columns, depth)
            else:
                for row in range(0 if adds else rows):
                    copy(out + row * scratch.gates_row, bias, columns)
                weight = stack.weights[4 * layer + side]
                dots(out, scratch.gates_row, operand, width, weight, depth, rows, columns, depth)
        for row in range(rows):
            line, h = tape + row * width, state + row * scratch.state_row
            gates = scratch.gates + row * scratch.gates_row
            if given(before):
                stream_part(behind, before, rows * width, layer * rows + row, each, layer + row == 0)
            if line[REAL] == 0:
                fill(line + saved + (1 + stack.lstm) * size, 0.0, 4 * size)
                fill(scratch.squashed + row * span, 0.0, span)
            elif stack.lstm:
                lstm_forward(gates, h, h + span, scratch.squashed + row * span, line + saved, size)
            else:
                gru_forward(gates, h, line + saved, size)
        if stack.lstm:
            tanh_in_place(scratch.squashed, rows * span)
            for row in range(rows):
                if tape[row * width + REAL] != 0:
                    lstm_output(state + row * scratch.state_row, scratch.squashed + row * span, size)

    for row in range(rows):
        y = job.y + (index + row) * size
        if tape[row * width + REAL] == 0:
            fill(y, 0.0, size)
        else:
            copy(y, scratch.state + row * scratch.state_row + 2 * (stack.layers - 1) * span, size)


@routine
def _add_bias(out: Floats, out_row: int, source: Floats, bias: Floats, rows: int, columns: int) -> None:
    for row in range(rows):
        copy(out + row * out_row, bias, columns)
        add(out + row * out_row, source + row * columns, columns)


@inlined
def _enter(stack: Stack, job: Forward, line: Floats, h: Floats, t: int, layer: int, row: int) -> None:
    """Reset one row of a layer if a sequence starts here, and write its input, dropout noise and state to the tape."""
    size, span, saved = stack.hidden, padded(stack.hidden), line + state_column(stack, layer)
    # Whole vectors are stored, in the tape's order: what spills over is overwritten by the next part, or by the gates.
    room = size if size < LANES else span
    if layer:
        real, below = line[REAL] != 0, h + -2 * span
        noise = job.noise + ((t * (stack.layers - 1) + layer - 1) * job.batch + row) * size
        for j in range(span - LANES, -1, -LANES):
            factor = load_some(noise + j, size - j) if given(job.noise) else splat(1.0)
            store_some(saved + (j - 2 * size), load(below + j) * factor if real else splat(0.0), room)
            store_some(saved + (j - size), factor, room)
    starts = line[START] != 0
    for part in range(1 + stack.lstm):
        state, initial = h + part * span, job.initial_c if part else job.initial_h
        for j in range(0, size, LANES):
            if starts:
                store(state + j, load_some(initial + layer * size + j, size - j) if given(initial) else splat(0.0))
            store_some(saved + part * size + j, load(state + j), room)
