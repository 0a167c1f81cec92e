"""Gradients of the named losses, for compiled code. A label that is not finite is left out."""

import math

from ..machine import Floats
from ..routines import inlined, routine

MSE, L1, HUBER, BCE, CROSS_ENTROPY = range(5)


@routine
def loss_gradient(loss: int, values: Floats, labels: Floats, count: int) -> int:
    """Turn a row's `count` predictions into the gradient of its summed loss, and return how many terms that has."""
    if loss == CROSS_ENTROPY:
        return _cross_entropy(values, labels[0], count)
    terms = 0
    for j in range(count):
        value, label = values[j], labels[j]
        if not math.isfinite(label):
            values[j] = 0
            continue
        terms += 1
        error = value - label
        if loss == MSE:
            values[j] = 2 * error
        elif loss == BCE:
            values[j] = 1 / (1 + math.exp(-value)) - label
        elif abs(error) > (1 if loss == HUBER else 0):
            values[j] = math.copysign(1, error)
        else:
            values[j] = error
    return terms


@inlined
def _cross_entropy(logits: Floats, label: float, count: int) -> int:
    if not 0 <= label < count:
        for j in range(count):
            logits[j] = 0
        return 0
    largest, total = logits[0], 0.0
    for j in range(count):
        largest = max(largest, logits[j])
    for j in range(count):
        logits[j] = math.exp(logits[j] - largest)
        total += logits[j]
    for j in range(count):
        logits[j] = logits[j] / total - (j == label)
    return 1
