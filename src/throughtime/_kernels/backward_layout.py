"""The operands of the LSTM and GRU backward pass, and how its working memory is laid out."""

from typing import NamedTuple

from .machine import Floats
from .routines import inlined
from .stack import Stack, gate_rows, input_size, state_side
from .vectors import padded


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
    # Optional output, [dgates_layers, steps, batch, (the gates' gradients, the entering h)], for a caller that computes
    # some gradients itself. Padding gets zeros. Steps that no window reaches are not written.
    dgates: Floats
    dgates_layers: int


class Scratch(NamedTuple):
    """One thread's working memory. A field that ends in ``_row`` or ``_layer`` is a stride, in floats."""

    state_row: int  # of the lags, which are [lags, rows, layers, (dh, dc), padded(hidden)]
    dgates: Floats  # [lags, rows, gates]
    gates_row: int
    dinput: Floats  # [lags × rows or pending rows, input size]; also holds short-lived values of a step
    input_row: int
    pending: Floats  # [layers, steps × rows, (summed dgates, entering h, input)]
    pending_row: int
    pending_layer: int
    zeros: Floats  # as many as a row of `dgates` or of `dinput`
    one: Floats
    summed: int  # how many rows × steps this thread adds to the weights' gradients


@inlined
def gate_room(stack: Stack) -> int:
    """How many floats the cells may write for one row's gate gradients, since they store whole vectors."""
    return padded(state_side(stack) + gate_rows(stack) - stack.hidden + padded(stack.hidden))


@inlined
def sum_size(stack: Stack, index: int) -> int:
    """How many floats the entry at `index` of the table `sums` points to."""
    layer, part = index // 4, index % 4
    if layer == stack.layers:
        return stack.layers * stack.hidden
    return gate_rows(stack) * (input_size(stack, layer + part) if part < 2 else 1)
