"""Element-wise functions of one SIMD vector, as LLVM instructions.

Each has a relative error of a few units in the last place, in its tails too, and treats NaN and inf as torch does.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from .machine import call
from .vectors import INTEGERS, LANES, VECTOR

_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
# Adding it rounds to an integer, and leaves that integer's float32 exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_LN2_HIGH = 0.693359375  # short enough for its multiples to be exact
_LN2_LOW = math.log(2) - _LN2_HIGH
# A minimax fit of (expm1(r) - r) / r² for |r| <= ln(2) / 2; expm1 comes out within 2e-8 of its value.
_EXPM1 = (0.499999982, 0.166665437, 0.0416671997, 0.0083665142, 0.00138825229)
_ERFC = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)  # Abramowitz and Stegun 7.1.26
_ROOT_HALF_BITS = 0x3F3504F3


class Simd:
    """A vector in a function that is being built. Its operators emit instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def of(self, other: Any) -> "Simd":
        """A number or an LLVM value as a vector."""
        if isinstance(other, int | float):
            with np.errstate(over="ignore"):
                number = float(other if self.value.type == _DOUBLES else np.float32(other))
            other = ir.Constant(self.value.type, [number] * LANES)
        return other if isinstance(other, Simd) else Simd(self.builder, other)

    def _binary(self, instruction: str, other: Any) -> "Simd":
        return self.of(getattr(self.builder, instruction)(self.value, self.of(other).value, flags=("contract",)))

    def __add__(self, other: Any) -> "Simd":
        return self._binary("fadd", other)

    def __sub__(self, other: Any) -> "Simd":
        return self._binary("fsub", other)

    def __mul__(self, other: Any) -> "Simd":
        return self._binary("fmul", other)

    def __truediv__(self, other: Any) -> "Simd":
        return self._binary("fdiv", other)

    def __neg__(self) -> "Simd":
        return self.of(self.builder.fneg(self.value))

    def holds(self, relation: str, other: Any) -> Any:
        """A mask, which is false for NaN unless the relation is ``!=``."""
        compare = self.builder.fcmp_unordered if relation == "!=" else self.builder.fcmp_ordered
        return compare(relation, self.value, self.of(other).value)

    def where(self, mask: Any, other: Any) -> "Simd":
        """`other` under the mask, and this vector elsewhere."""
        return self.of(self.builder.select(mask, self.of(other).value, self.value))

    def clamped(self, low: float, high: float) -> "Simd":
        """Limit each lane to a range. NaN stays NaN."""
        raised = self.where(self.of(low).holds(">", self), low)
        return raised.where(self.of(high).holds("<", raised), high)

    def intrinsic(self, name: str, *others: "Simd") -> "Simd":
        kind, values = self.value.type, (each.value for each in (self, *others))
        return self.of(call(self.builder, f"llvm.{name}.v{LANES}f{64 if kind == _DOUBLES else 32}", kind, *values))

    def polynomial(self, coefficients: Sequence[float]) -> "Simd":
        """Evaluate a polynomial whose constant term comes first."""
        total = self.of(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total * self + coefficient
        return total


def _integers(value: int) -> Any:
    return ir.Constant(INTEGERS, [value] * LANES)


def _exp_parts(x: Simd, halved: bool = False) -> tuple[Simd, Simd]:
    """A power of two and a small `rest` with ``exp(x) = power * (1 + rest)``, for x from -87 to 88."""
    builder, rounder = x.builder, _ROUNDER - halved
    rounded = x * (1 / math.log(2)) + rounder
    n = rounded - rounder
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    power = builder.bitcast(builder.shl(builder.bitcast(rounded.value, INTEGERS), _integers(23)), VECTOR)
    return x.of(power), r.polynomial(_EXPM1) * (r * r) + r


def exp(x: Simd) -> Simd:
    half, rest = _exp_parts(
        x.clamped(-87.5, 89.0), halved=True
    )  # halved, so that the result can reach both zero and inf
    return half * (rest * 2.0 + 2.0)


def expm1(x: Simd) -> Simd:
    half, rest = _exp_parts(x.clamped(-30.0, 89.0), halved=True)
    return (half * rest + (half - 0.5)) * 2.0


def sigmoid(x: Simd) -> Simd:
    power, rest = _exp_parts((-x).clamped(-87.0, 88.0))
    return x.of(1.0) / (power * rest + (power + 1.0))


def tanh(x: Simd) -> Simd:
    power, rest = _exp_parts((x + x).clamped(-20.0, 20.0))
    less_one = power * rest + (power - 1.0)
    return less_one / (less_one + 2.0)


def log(x: Simd) -> Simd:
    """From ``x = m * 2**e`` with m near 1, and the series of ``log(m) = 2 atanh((m - 1) / (m + 1))``."""
    builder = x.builder
    bits = builder.bitcast(x.value, INTEGERS)
    exponent = builder.ashr(builder.sub(bits, _integers(_ROOT_HALF_BITS)), _integers(23))
    m = x.of(builder.bitcast(builder.sub(bits, builder.shl(exponent, _integers(23))), VECTOR))
    s = (m - 1.0) / (m + 1.0)
    found = s * (s * s).polynomial([2 / k for k in (1, 3, 5, 7, 9)]) + x.of(
        builder.sitofp(exponent, VECTOR)
    ) * math.log(2)
    found = x.where(x.holds("<", math.inf), found)
    return found.where(x.holds("==", 0.0), -math.inf).where(x.holds("<", 0.0), math.nan)


def log1p(x: Simd) -> Simd:
    """The quotient undoes the rounding of ``1 + x``."""
    u = x + 1.0
    return (log(u) * (x / (u - 1.0))).where(u.holds("==", 1.0), x).where(x.holds("==", math.inf), x)


def _sine(x: Simd, shift: float) -> Simd:
    """``sin(x + shift * π)``. The multiple of π is taken off in float64."""
    builder = x.builder
    wide = x.of(builder.fpext(x.value, _DOUBLES))
    turns = (wide * (1 / math.pi) + shift).intrinsic("rint")
    sign = (turns - (turns * 0.5).intrinsic("floor") * 2.0) * -2.0 + 1.0
    r = x.of(builder.fptrunc(((wide - (turns - shift) * math.pi) * sign).value, VECTOR)).clamped(-1.6, 1.6)
    return r * (r * r).polynomial([(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])


def atan(x: Simd) -> Simd:
    size = x.intrinsic("fabs")
    large = size.holds(">", 1.0)
    t = size.where(large, x.of(1.0) / size)
    far = t.holds(">", math.tan(math.pi / 8))
    t = t.where(far, (t - 1.0) / (t + 1.0))
    angle = t * (t * t).polynomial([(-1) ** k / (2 * k + 1) for k in range(9)]) + x.of(0.0).where(far, math.pi / 4)
    return angle.where(large, -angle + math.pi / 2).intrinsic("copysign", x)


def erf(x: Simd) -> Simd:
    size, square = x.intrinsic("fabs"), x * x
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(11)]
    tail = (x.of(1.0) / (size * 0.3275911 + 1.0)).polynomial(_ERFC) * exp(-square)
    return (-tail + 1.0).intrinsic("copysign", x).where(size.holds("<", 1.0), x * square.polynomial(series))


def _extreme(relation: str) -> Callable[[Simd, Simd], Simd]:
    return lambda a, b: b.where(a.holds(relation, b), a).where(a.holds("!=", a), a)


def _flag(relation: str) -> Callable[[Simd, Simd], Simd]:
    return lambda a, b: a.of(0.0).where(a.holds(relation, b), 1.0)


FUNCTIONS: dict[str, Callable[..., Simd]] = {
    "add": Simd.__add__,
    "sub": Simd.__sub__,
    "mul": Simd.__mul__,
    "div": Simd.__truediv__,
    "neg": Simd.__neg__,
    "abs": lambda x: x.intrinsic("fabs"),
    "floor": lambda x: x.intrinsic("floor"),
    "round": lambda x: x.intrinsic("rint"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "maximum": _extreme(">"),
    "minimum": _extreme("<"),
    "lt": _flag("<"),
    "le": _flag("<="),
    "eq": _flag("=="),
    "where": lambda flag, a, b: b.where(flag.holds("!=", 0.0), a),
    "sin": lambda x: _sine(x, 0.0),
    "cos": lambda x: _sine(x, 0.5),
    **{function.__name__: function for function in (exp, expm1, log, log1p, sigmoid, tanh, atan, erf)},
}
