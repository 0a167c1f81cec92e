"""The part of the LSTM and GRU backward pass that need not wait for the next step.

The time loop leaves the gates' gradients of each step and row *pending*. Once there are enough of them, one product for
each weight adds them to its gradient, and one more gives the gradient of ``x``.
"""

from typing import Any

from .backward_layout import Backward, Scratch, gate_room
from .machine import given
from .products import product
from .routines import inlined
from .stack import Stack, gate_rows, input_size, state_side
from .vectors import LANES, copy, padded

_BAND = 24  # rows of a weight's gradient that are written side by side: whole tiles, and few enough for the prefetcher
NARROW = 8 * LANES  # columns below which a gradient may be summed as its transpose


@inlined
def _twin_biases(stack: Stack, sums: Any, layer: int) -> bool:
    """Whether both biases want a gradient and, as in an LSTM, get the same."""
    return stack.lstm == 1 and given(sums[4 * layer + 2]) and given(sums[4 * layer + 3])


@inlined
def settle(
    stack: Stack, job: Backward, scratch: Scratch, sums: Any, fresh: bool, filled: int, t: int, top: int, rows: int
) -> None:
    """Turn the `filled` pending rows into gradients of the weights and of x.

    They run backward in time, and end with those of step `t`. With `fresh`, the weights' gradients hold nothing yet
    and are overwritten.
    """
    columns, stride, gates, zeros = gate_rows(stack), scratch.pending_row, gate_room(stack), scratch.zeros
    for layer in range(stack.layers):
        pending = scratch.pending + layer * scratch.pending_layer
        for row in range(filled if layer < job.dgates_layers else 0):
            index = (layer * job.steps + t + (filled - 1 - row) // rows) * job.batch + top + row % rows
            count = state_side(stack) + columns
            copy(job.dgates + index * (count + stack.hidden), pending + row * stride, count)
            copy(job.dgates + index * (count + stack.hidden) + count, pending + row * stride + gates, stack.hidden)
        for side in range(2):
            dweight, dbias = sums[4 * layer + side], sums[4 * layer + 2 + side]
            dgates, depth = pending + side * state_side(stack), input_size(stack, layer + side)
            operand = pending + gates + (0 if side else padded(stack.hidden))
            flips = _flips(depth, columns, scratch.summed)
            a, b, height, width = (operand, dgates, depth, columns) if flips else (dgates, operand, columns, depth)
            for j in range(0, height if given(dweight) else 0, _BAND):
                out, count = dweight + j * width, min(_BAND, height - j)
                base, base_row = (zeros, 0) if fresh else (out, width)
                product(out, width, base, base_row, a + j, 1, stride, b, stride, 1, count, width, filled)
            if given(dbias) and not (side and _twin_biases(stack, sums, layer)):
                product(
                    dbias, 0, zeros if fresh else dbias, 0, scratch.one, 0, 0, dgates, stride, 1, 1, columns, filled
                )
    if given(job.dx):
        size, dinput, input_row, w_ih = stack.inputs, scratch.dinput, scratch.input_row, stack.weights[0]
        product(dinput, input_row, zeros, 0, scratch.pending, stride, 1, w_ih, size, 1, filled, size, columns)
        for step in range(t + filled // rows - 1, t - 1, -1):
            for row in range(top, top + rows):
                copy(job.dx + (step * job.batch + row) * size, dinput, size)
                dinput += input_row


@inlined
def _flips(depth: int, columns: int, summed: int) -> bool:
    """Whether a weight's gradient is summed as its transpose, because that wastes fewer lanes of the vectors."""
    saved = padded(depth) * columns - depth * padded(columns)
    return depth < LANES or (depth < NARROW and saved * summed > 8 * LANES * depth * columns)


@inlined
def finish(stack: Stack, scratch: Scratch, sums: Any) -> None:
    """Turn the transposed gradients back, and copy an LSTM's gradient from one bias to the other."""
    columns = gate_rows(stack)
    for layer in range(stack.layers):
        for side in range(2):
            dweight, depth = sums[4 * layer + side], input_size(stack, layer + side)
            if given(dweight) and depth > 1 and _flips(depth, columns, scratch.summed):
                copy(scratch.pending, dweight, depth * columns)
                for k in range(depth):
                    for j in range(columns):
                        dweight[j * depth + k] = scratch.pending[k * columns + j]
        if _twin_biases(stack, sums, layer):
            copy(sums[4 * layer + 3], sums[4 * layer + 2], columns)
