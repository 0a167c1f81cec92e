"""Views of a tape's columns, as `Engine` describes them, and of a stack's weights, layer by layer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .engine import Shape


class Weights(NamedTuple):
    ih: Tensor
    hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    hr: Tensor | None


class Columns(NamedTuple):
    """One layer's views of a tape."""

    x: Tensor
    noise: Tensor
    h: Tensor
    c: Tensor
    gates: Tensor


def _widths(shape: Shape) -> list[int]:
    out = shape.projection or shape.hidden
    cell = shape.hidden if shape.kind == "LSTM" else 0
    gates = shape.hidden * (4 if shape.kind in ("LSTM", "GRU") else 1)
    return [1, 1, shape.inputs, 0, out, cell, gates] + [out, out, out, cell, gates] * (shape.layers - 1)


def views(shape: Shape, tape: Tensor) -> tuple[Tensor, Tensor, list[Columns]]:
    starts, real, *rest = tape.split(_widths(shape), -1)
    return starts, real, [Columns(*rest[i : i + 5]) for i in range(0, len(rest), 5)]


def by_layer(shape: Shape, weights: Sequence[Tensor]) -> list[Weights]:
    supply = iter(weights)
    present = (True, True, shape.bias, shape.bias, shape.projection > 0)
    return [Weights(*(next(supply) if has else None for has in present)) for _ in range(shape.layers)]  # type: ignore[arg-type]


def width(shape: Shape) -> int:
    """The number of columns of a tape."""
    return sum(_widths(shape))


def stacked(steps: Sequence[Tensor]) -> Tensor:
    return steps[0][None] if len(steps) == 1 else torch.stack(list(steps))
