"""The squared norm by which gradients and derivatives are checked for overflow. For compiled code."""

from ..machine import Floats
from ..routines import inlined, routine
from ..vectors import LANES, load, load_some, splat, total


@routine
def squared_norm(values: Floats, count: int) -> float:
    """The sum of squares, as a float32, so that it overflows where torch's does."""
    a = b = c = d = splat(0.0)
    whole = count & -(4 * LANES)
    for j in range(0, whole, 4 * LANES):
        at = values + j
        e, f, g, h = load(at), load(at + LANES), load(at + 2 * LANES), load(at + 3 * LANES)
        a, b, c, d = a + e * e, b + f * f, c + g * g, d + h * h
    for j in range(whole, count, LANES):
        e = load_some(values + j, count - j)
        a += e * e
    return total(a + b + (c + d))


@inlined
def overflows(squares: float) -> bool:
    """Whether a sum of squared norms is NaN or too large for a float32."""
    return not squares <= 3.4028234e38
