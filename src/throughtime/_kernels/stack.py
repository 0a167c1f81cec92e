"""How a stack of layers, and its tape, lie in memory. For compiled code.

The tape is ``[steps, batch, tape_width]``. A row begins with two flags: whether a sequence starts here, and whether
the step is real rather than padding. Then it holds for each layer: its input, its dropout noise (not for the first
layer), the entering ``h``, for an LSTM the entering ``c``, and four gates.
"""

from typing import Any, NamedTuple

from .machine import Floats
from .routines import inlined, routine
from .vectors import copy

START, REAL = 0, 1  # columns of the tape


class Stack(NamedTuple):
    """Layers of one kind and size."""

    lstm: int  # 1, or 0 for a GRU
    layers: int
    inputs: int
    hidden: int
    weights: Any  # a `table` of w_ih, w_hh, b_ih, b_hh for each layer, contiguous; biases may be null


@inlined
def input_size(stack: Stack, layer: int) -> int:
    return stack.hidden if layer else stack.inputs


@inlined
def gate_rows(stack: Stack) -> int:
    """The rows of each weight."""
    return (3 + stack.lstm) * stack.hidden


@inlined
def state_side(stack: Stack) -> int:
    """Where ``h @ w_hh.T`` goes in a row of gates. An LSTM adds it to the input's product; a GRU keeps it apart."""
    return 0 if stack.lstm else 3 * stack.hidden


@inlined
def state_column(stack: Stack, layer: int) -> int:
    """Where a layer's entering ``h`` is on the tape. Its noise is just before."""
    return 2 + stack.inputs + layer * (7 + stack.lstm) * stack.hidden


@inlined
def input_column(stack: Stack, layer: int) -> int:
    return state_column(stack, layer) - 2 * stack.hidden if layer else 2


@inlined
def tape_width(stack: Stack) -> int:
    return input_column(stack, stack.layers)


@inlined
def even_share(count: int, most: int) -> int:
    """The size of the pieces when `count` is cut evenly into as few as hold at most `most` each."""
    pieces = max(1, (count + most - 1) // most)
    return max(1, (count + pieces - 1) // pieces)


@routine
def gather(out: Floats, source: Floats, stride: int, count: int) -> None:
    """Copy from a source with any stride."""
    if stride == 1:
        copy(out, source, count)
    else:
        for j in range(count):
            out[j] = source[j * stride]
