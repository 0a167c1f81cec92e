"""One step of Adam, AdamW, RMSprop or SGD, in place on torch's own weights and optimizer state. For compiled code."""

import math
from typing import Any, NamedTuple

from ..machine import Floats, given, reader
from ..routines import inlined, routine
from ..vectors import LANES, load, load_some, splat, sqrt, store_some, total

GRADIENT_PADDING = 4 * LANES


class Slot(NamedTuple):
    """A weight and its rule. All four optimizers are cases of the one in `_move`."""

    size: int
    weight: Floats
    gradient: Floats
    mean: Floats  # optional: the first moment, or momentum
    square: Floats  # optional: the second moment
    step: Floats  # optional: how many steps the weight has taken
    corrects: int  # whether the moments are corrected for starting at zero
    lr: float
    l2: float  # weight decay that is added to the gradient
    shrink: float  # the factor of decoupled weight decay
    keep: float  # mean = keep * mean + take * gradient
    take: float
    beta: float  # the decay of `square`
    eps: float


_read_slot, _SLOT = reader(Slot), len(Slot._fields)


@routine
def optimize(slots: Any, count: int, gradients: Floats, size: int, clip: float) -> bool:
    """Move the `count` weights, whose gradients lie among zeros in `size` floats. False if those are not finite."""
    a = b = c = d = splat(0.0)
    for j in range(0, size, GRADIENT_PADDING):
        at = gradients + j
        e, f, g, h = load(at), load(at + LANES), load(at + 2 * LANES), load(at + 3 * LANES)
        a, b, c, d = a + e * e, b + f * f, c + g * g, d + h * h
    norm = math.sqrt(total(a + b + c + d))
    if not math.isfinite(norm):
        return False
    scale = min(1.0, clip / (norm + 1e-6))
    known, first, second = (0.0, 0.0, 0.0), 1.0, 1.0
    for index in range(count):
        slot = _read_slot(slots, index * _SLOT)
        if given(slot.step):
            slot.step[0] += 1
        if slot.corrects:
            step = float(slot.step[0])
            if known != (step, slot.keep, slot.beta):  # neighbours seldom differ, and powers are slow
                known, first, second = (step, slot.keep, slot.beta), 1 - slot.keep**step, 1 - slot.beta**step
        _move(slot, scale, slot.lr / first if slot.corrects else slot.lr, second if slot.corrects else 1.0)
    return True


@inlined
def _move(slot: Slot, scale: float, rate: float, correction: float) -> None:
    root = 1 / math.sqrt(correction)
    for j in range(0, slot.size, LANES):
        count = slot.size - j
        weight = load_some(slot.weight + j, count)
        gradient = load_some(slot.gradient + j, count) * scale
        if slot.l2:  # a bias of -inf, which rules out a class, must not meet a zero
            gradient += weight * slot.l2
        direction = gradient
        if given(slot.mean):
            direction = load_some(slot.mean + j, count) * slot.keep + gradient * slot.take
            store_some(slot.mean + j, direction, count)
        if given(slot.square):
            square = load_some(slot.square + j, count) * slot.beta + gradient * (1 - slot.beta) * gradient
            store_some(slot.square + j, square, count)
            direction = direction / (sqrt(square) * root + slot.eps)
        store_some(slot.weight + j, weight * slot.shrink - direction * rate, count)
