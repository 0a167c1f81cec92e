"""The products that the CPU kernels leave to torch: those with a large weight that need not wait for the step before.

Inside the time loop, each thread would read such a weight once per step, and sum a gradient of its own for it. Here
the weight is read once, in its own layout, and its gradient is written once, by all of torch's threads together. The
products are called with ``out=``, which autocast leaves in float32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .engine import Shape

LARGE = 100_000  # entries in a weight
# The fewest multiply-adds that are worth a call of torch. The kernels' backward pass already takes many steps at once.
FORWARD_WORK, BACKWARD_WORK = 2**19, 2**23


def input_product(x: Tensor, w_ih: Tensor) -> Tensor:
    """``x @ w_ih.T`` for all steps and rows at once."""
    rows = x.detach().flatten(0, 1)
    return torch.mm(rows, w_ih.detach().t(), out=rows.new_empty(rows.shape[0], w_ih.shape[0]))


def affordable(shape: Shape, rows: int, index: int) -> bool:
    """Whether `new_dgates` needs little enough memory for the gradient of the weight at `index` to be left to torch.

    ``memory=`` allows a backward pass about as much again as the tape and the input, and room for the weights'
    gradients. So the call must be short, or the inputs must be most of the tape.
    """
    return rows <= shape.hidden or (index == 0 and shape.inputs >= 2 * shape.hidden)


def new_dgates(shape: Shape, tape: Tensor, layers: int) -> Tensor:
    """Room for `Backward.dgates`: the gates' gradients and the entering ``h`` of the first `layers` layers."""
    return tape.new_empty(layers, tape.shape[0] * tape.shape[1], (5 if shape.kind == "LSTM" else 7) * shape.hidden)


def write_gradients(
    shape: Shape, dgates: Tensor, tape: Tensor, first: int, dweights: Sequence[Tensor], indices: Sequence[int]
) -> None:
    """Fill the `dweights` at `indices` from the steps that the backward pass reached, which begin at `first`."""
    size, lstm, top = shape.hidden, shape.kind == "LSTM", first * tape.shape[1]
    for index in indices:
        layer, side = divmod(index, 4 if shape.bias else 2)
        out, own = dweights[index], dgates[layer, top:]
        if side:
            gates, operand = own[:, -size - len(out) : -size], own[:, -size:]
        else:
            column = 2 + (shape.inputs + (layer * (7 + lstm) - 2) * size if layer else 0)
            gates, operand = own[:, : len(out)], tape.flatten(0, 1)[top:, column : column + out.shape[1]]
        torch.mm(gates.t(), operand, out=out)


def write_input_gradient(dgates: Tensor, w_ih: Tensor, first: int, dx: Tensor) -> None:
    """Fill `dx`. The steps before `first` get zeros."""
    rows, top = dx.flatten(0, 1), first * dx.shape[1]
    if top:
        rows[:top] = 0
    torch.mm(dgates[0, top:, : len(w_ih)], w_ih.detach(), out=rows[top:])
