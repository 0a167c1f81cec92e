"""One step of Adam, AdamW, RMSprop or SGD, in place on torch's own weights and optimizer state. For compiled code."""

import math
from typing import Any, NamedTuple

from ..machine import Floats, given, reader
from ..routines import inlined, routine
from ..vectors import LANES, load_some, sqrt, store_some
from .norms import overflows, squared_norm


class Slot(NamedTuple):
    """One weight, with its optimizer's state and settings. All four optimizers are cases of `_update_vector`."""

    size: int
    weight: Floats
    gradient: Floats
    mean: Floats  # optional: the first moment, or the momentum buffer
    square: Floats  # optional: the second moment
    step: Floats  # optional: how many steps the weight has taken
    corrects: int  # whether Adam's bias correction applies
    lr: float
    l2: float  # weight decay that is added to the gradient
    shrink: float  # the factor of decoupled weight decay
    keep: float  # mean = keep * mean + take * gradient
    take: float
    beta: float  # the decay of `square`
    eps: float


_read_slot, _SLOT = reader(Slot), len(Slot._fields)


@routine
def optimize(slots: Any, count: int, clip: float) -> bool:
    """Clip the gradients and update the `count` weights. If their squared norm overflows, only return False."""
    squares = 0.0
    for index in range(count):
        slot = _read_slot(slots, index * _SLOT)
        squares += squared_norm(slot.gradient, slot.size)
    if overflows(squares):
        return False
    scale = min(1.0, clip / (math.sqrt(squares) + 1e-6))
    known, first, second = (0.0, 0.0, 0.0), 1.0, 1.0
    for index in range(count):
        slot = _read_slot(slots, index * _SLOT)
        if given(slot.step):
            slot.step[0] += 1
        if slot.corrects:
            step = float(slot.step[0])
            if known != (step, slot.keep, slot.beta):  # powers are slow, and most weights share these three numbers
                known = step, slot.keep, slot.beta
                first, second = 1 / _bias(slot.keep, step), 1 / math.sqrt(_bias(slot.beta, step))
        _update(slot, scale, slot.lr * first if slot.corrects else slot.lr, second if slot.corrects else 1.0)
    return True


@inlined
def _bias(decay: float, step: float) -> float:
    """``1 - decay**step``, without the power once that is too small to change a double."""
    return 1.0 if step * (1 - decay) > 40 else 1 - decay**step


@inlined
def _update(slot: Slot, scale: float, rate: float, correction: float) -> None:
    # Adam and AdamW get a loop of their own over the whole vectors, from which the constants remove every branch.
    whole = slot.size & -LANES if slot.corrects and not slot.l2 else 0
    for j in range(0, whole, LANES):
        _update_vector(slot, j, LANES, scale, rate, correction, False, True, True)
    decays = slot.l2 != 0
    for j in range(whole, slot.size, LANES):
        _update_vector(slot, j, slot.size - j, scale, rate, correction, decays, given(slot.mean), given(slot.square))


@inlined
def _update_vector(
    slot: Slot, j: int, count: int, scale: float, rate: float, correction: float,
    decays: bool, has_mean: bool, has_square: bool,
) -> None:  # fmt: skip
    """`scale` clips the gradient. `correction` is the bias correction of the second moment's root."""
    weight = load_some(slot.weight + j, count)
    gradient = load_some(slot.gradient + j, count) * scale
    if decays:  # otherwise a bias of -inf, which rules out a class, would be multiplied by zero
        gradient += weight * slot.l2
    direction = gradient
    if has_mean:
        direction = load_some(slot.mean + j, count) * slot.keep + gradient * slot.take
        store_some(slot.mean + j, direction, count)
    if has_square:
        square = load_some(slot.square + j, count) * slot.beta + gradient * (1 - slot.beta) * gradient
        store_some(slot.square + j, square, count)
        direction = direction / (sqrt(square) * correction + slot.eps)
    store_some(slot.weight + j, weight * slot.shrink - direction * rate, count)
