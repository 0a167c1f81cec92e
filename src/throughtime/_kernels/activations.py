"""`sigmoid` and `tanh` of a vector, for compiled code. Both have a small relative error, in their tails too."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .routines import inlined
from .vectors import INTEGERS, LANES, VECTOR, Vector, emit_splat, vector_type

# Adding it rounds to an integer, and leaves that integer's float32 exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_LOG2_E = 1.4426950408889634
_LN2_HIGH = 0.693359375  # short enough for its multiples to be exact
_LN2_LOW = 0.6931471805599453 - _LN2_HIGH


@intrinsic
def _clamp(typing: Any, x: Any, low: Any, high: Any) -> Any:
    """NaN stays NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        for beyond, bound in ((">", emit_splat(builder, args[1])), ("<", emit_splat(builder, args[2]))):
            value = builder.select(builder.fcmp_ordered(beyond, bound, value), bound, value)
        return value

    return vector_type(vector_type, types.float32, types.float32), emit


@intrinsic
def _low_bits_as_exponent(typing: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shifted = builder.shl(builder.bitcast(args[0], INTEGERS), ir.Constant(INTEGERS, [23] * LANES))
        return builder.bitcast(shifted, VECTOR)

    return vector_type(vector_type), emit


@inlined
def _exp(x: Vector) -> tuple[Vector, Vector]:
    """A power of two and a small `rest` with ``exp(x) = power * (1 + rest)``, for x from -87 to 88."""
    rounded = x * _LOG2_E + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    # A minimax fit of (expm1(r) - r) / r² for |r| <= ln(2) / 2; expm1 comes out within 2e-8 of its value.
    curve = (((0.00138825229 * r + 0.0083665142) * r + 0.0416671997) * r + 0.166665437) * r + 0.499999982
    return _low_bits_as_exponent(rounded), curve * (r * r) + r


@inlined
def sigmoid(x: Vector) -> Vector:
    power, rest = _exp(_clamp(0.0 - x, -87.0, 88.0))
    return 1.0 / (power * rest + (power + 1.0))


@inlined
def tanh(x: Vector) -> Vector:
    power, rest = _exp(_clamp(x + x, -20.0, 20.0))
    expm1 = power * rest + (power - 1.0)
    return expm1 / (expm1 + 2.0)
