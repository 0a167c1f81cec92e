"""Compare a given gradient with finite differences of its objective."""

import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._nest import Nest, leaves, refill

# Step sizes, relative to the RMS of the outputs. Small ones suit an objective with kinks, and large ones suit an
# objective that computes in float32.
_STEPS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
_TOLERANCE = 0.02
_RANDOM_DIRECTIONS = 3


def check_gradient(objective: Callable[[Nest], Any], outputs: Nest, gradients: list[Tensor]) -> None:
    """Raise an error if `gradients` are not those of `objective`, and warn if the check is inconclusive.

    There is one gradient for each tensor of `outputs`. The slope along the gradient's own direction tests its sign and
    scale. The slopes along random directions reveal parts of the objective that it leaves out.
    """
    gradient = _join(gradients)
    if gradient.numel() == 0:
        return
    probe = _Probe(objective, outputs)
    norm = float(gradient.norm())
    generator = torch.Generator().manual_seed(0)  # a check must not move the run's random numbers
    directions = [gradient] if norm else []
    directions += [torch.randn(len(gradient), generator=generator).double() for _ in range(_RANDOM_DIRECTIONS)]

    unclear = False
    for direction in directions:
        along = direction is gradient
        unit = direction / direction.norm()
        claimed = float(gradient @ unit)
        share = 1 if along else len(unit) ** -0.5  # the typical share of the gradient's norm in this direction
        tolerance = share * _TOLERANCE * norm
        slopes, agreements = [], 0
        for step in _STEPS:
            slope, rounding = probe.slope(unit, step)
            slopes.append(slope)
            agreements += abs(slope - claimed) <= tolerance
            if agreements == 2:  # a single agreement may be a coincidence of rounding
                break
        if agreements == 2 or (abs(slope) <= share * rounding and abs(claimed) <= share * rounding):
            continue  # the gradient is right, or this is an optimum, where both numbers are rounding error
        measured = _agreed_slope(slopes)
        if measured is None:
            unclear |= not agreements
        elif abs(measured - claimed) > 2 * tolerance:
            raise ValueError(_diagnose(claimed, measured, along, gradient))
    if unclear:
        warnings.warn(
            "inject could not check the gradient: the objective's finite differences change with the step size. "
            "It is probably random, discontinuous here, or computed in low precision. Fix its seed or use float64.",
            stacklevel=3,
        )


class _Probe:
    """Evaluates the objective near the outputs, which are treated as one flat float64 vector."""

    def __init__(self, objective: Callable[[Nest], Any], outputs: Nest) -> None:
        self.objective, self.outputs, self.tensors = objective, outputs, leaves(outputs)
        self.point = _join(self.tensors)
        finite = self.point[self.point.isfinite()]  # padding may hold NaN
        self.size = float(finite.norm()) / max(len(finite), 1) ** 0.5 or 1.0
        self.uncertainty = float(finite.norm()) * max(torch.finfo(tensor.dtype).eps for tensor in self.tensors)
        self.in_float64 = True
        try:
            self.value = self.evaluate(self.point)
        except (RuntimeError, TypeError):  # float32 weights in the objective, or a device without float64
            self.in_float64 = False
            self.value = self.evaluate(self.point)
        if not math.isfinite(self.value):
            raise ValueError(f"check returned {self.value} for these outputs, so it has no gradient to compare with.")

    def evaluate(self, point: Tensor) -> float:
        parts = point.split([tensor.numel() for tensor in self.tensors])
        copies = [
            part.view(like.shape).to(like.device, torch.float64 if self.in_float64 else like.dtype, copy=True)
            for part, like in zip(parts, self.tensors, strict=True)
        ]
        with torch.no_grad(), torch.autocast(self.tensors[0].device.type, enabled=False):
            value = self.objective(refill(self.outputs, copies))
        array = np.asarray(value.detach().cpu().double() if isinstance(value, Tensor) else value)
        if array.size != 1 or array.dtype.kind not in "biuf":
            got = f"shape {list(array.shape)}" if array.size != 1 else repr(value)
            raise ValueError(f"check must return one number, but returned {got}. Sum it as the gradient assumes.")
        return float(array.item())

    def slope(self, unit: Tensor, step: float) -> tuple[float, float]:
        """Return the central difference along `unit`, and how much the rounding of the outputs could change it.

        Both are NaN if the step leaves the objective's domain.
        """
        length = step * self.size / float(unit.abs().max())
        try:
            above, below = self.evaluate(self.point + length * unit), self.evaluate(self.point - length * unit)
        except (RuntimeError, ValueError):  # the objective ran at the outputs, so the step left its domain
            return math.nan, math.nan
        curvature = abs(above + below - 2 * self.value) / length**2
        return (above - below) / (2 * length), 4 * curvature * self.uncertainty


def _join(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def _agreed_slope(slopes: list[float]) -> float | None:
    """Return the slope on which two neighbouring step sizes agree best, or None if no two agree."""
    if all(slope == 0 for slope in slopes):
        return 0.0
    pairs = [(abs(a / b - 1), b) for a, b in itertools.pairwise(slopes) if b != 0 and math.isfinite(a + b)]
    disagreement, slope = min(pairs, default=(math.inf, 0.0))
    return slope if disagreement <= _TOLERANCE else None


def _diagnose(claimed: float, measured: float, along: bool, gradient: Tensor) -> str:
    """Return the error message for a slope that finite differences do not confirm.

    `along` says whether the slope was taken along the gradient itself, and not along a random direction.
    """
    where = "its own direction" if along else "a random direction"
    facts = f"along {where} it gives a slope of {claimed:.4g}, but finite differences of check give {measured:.4g}"
    if measured == 0:
        return f"The objective is flat where the gradient is not: {facts}. Does check use its argument, or round it?"
    if not along:
        zeros = int((gradient == 0).sum())
        return (
            f"The gradient leaves out part of the objective: {facts}. It is zero at {zeros} of {len(gradient)} "
            "places. Give every step and every term of the objective its gradient."
        )
    ratio = abs(claimed / measured)
    scale = f"{ratio:.3g} times too large" if ratio > 1 else f"{1 / ratio:.3g} times too small"
    if measured < 0:
        also = "" if abs(ratio - 1) <= 2 * _TOLERANCE else f", and its scale is {scale}"
        return (
            f"The gradient has the wrong sign{also}: {facts}. Give the objective's own gradient, not its negative, "
            "and pass maximize=True if the objective should rise."
        )
    return f"The gradient's scale is {scale}: {facts}. Look for a sum in place of a mean, or a lost factor."
