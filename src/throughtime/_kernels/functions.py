"""Element-wise functions of one vector of floats, doubles or integers, as LLVM instructions.

Each has a relative error of a few units in the last place, in its tails too, and treats NaN, inf and denormals as torch
does. Those that cells seldom use are the C library's.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from .simd import DOUBLE, Simd

_ERFC = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)  # Abramowitz and Stegun 7.1.26
_MANY_TURNS = 1e5  # from this argument on, a double's π is too short to reduce it


class _Format(NamedTuple):
    fraction: int  # bits
    bias: int
    ln2: tuple[float, float]  # in two parts. The first is short enough for its multiples to be exact
    expm1: Sequence[float]  # (expm1(r) - r) / r² for |r| <= ln(2) / 2
    pade: int  # the degree from which a quotient of two polynomials gives exp(r) there
    log_terms: int
    root_half: int  # the bits of that number

    @property
    def overflow(self) -> float:
        """Just above where ``exp`` overflows."""
        return (self.bias + 1.4) * math.log(2)


_SINGLE = _Format(
    fraction=23,
    bias=127,
    ln2=(0.693359375, math.log(2) - 0.693359375),
    expm1=(0.499999982, 0.166665437, 0.0416671997, 0.0083665142, 0.00138825229),  # a minimax fit, good to 2e-8
    pade=3,
    log_terms=5,
    root_half=0x3F3504F3,
)
_DOUBLE = _Format(
    fraction=52,
    bias=1023,
    ln2=(0.6931471803691238, 1.9082149292705877e-10),
    expm1=[1 / math.factorial(k) for k in range(2, 14)],
    pade=6,
    log_terms=11,
    root_half=struct.unpack("q", struct.pack("d", math.sqrt(0.5)))[0],
)


def _format(x: Simd) -> _Format:
    return _DOUBLE if x.is_double else _SINGLE


def _reduced(x: Simd, shift: int = 0) -> tuple[Simd, Simd]:
    """With ``exp(x) = 2**n * (1 + rest)``: the exponent of ``2**(n + shift)`` in some low bits, and `rest`."""
    form = _format(x)
    rounder = 1.5 * 2**form.fraction + form.bias + shift  # adding it rounds to a whole number
    rounded = x.fma(1 / math.log(2), rounder)
    n = rounded - rounder
    r = n.fma(-form.ln2[1], n.fma(-form.ln2[0], x))
    return rounded.bits(), r.polynomial(form.expm1).fma(r * r, r)


def _exp_parts(x: Simd, shift: int = 0) -> tuple[Simd, Simd]:
    """The power of two itself, which must be a normal number or inf."""
    exponent, rest = _reduced(x, shift)
    return x.with_bits(exponent.binary("shl", _format(x).fraction)), rest


def exp(x: Simd) -> Simd:
    """The power of two is made in two steps, so that the result can reach inf and the denormals."""
    form, room = _format(x), 64
    vanishes = x.holds("<", -(form.bias + form.fraction) * math.log(2))  # computing a zero would be slow
    x = x.where(vanishes, 0.0)
    exponent, rest = _reduced(x.where(x.holds(">", form.overflow), form.overflow))
    low = x.holds("<", 0.0)
    power = x.with_bits((exponent + exponent.of(-room).where(low, room)).binary("shl", form.fraction))
    return (power.fma(rest, power) * x.of(2.0**room).where(low, 2.0**-room)).where(vanishes, 0.0)


def expm1(x: Simd) -> Simd:
    half, rest = _exp_parts(x.clamped(-60.0, _format(x).overflow), -1)
    return (half.fma(rest, half - 0.5) * 2.0).where(x.holds("==", 0.0), x)


def sigmoid(x: Simd) -> Simd:
    """With ``exp(-x) = 2**n * below / above``, Padé's quotient needs no division of its own."""
    form = _format(x)
    x, rounder = x.clamped(-form.overflow, 60.0), 1.5 * 2**form.fraction + form.bias
    rounded = x.fma(-1 / math.log(2), rounder)
    n = rounded - rounder
    r = n.fma(form.ln2[1], n.fma(form.ln2[0], x))
    terms, square = [math.comb(form.pade, k) / math.perm(2 * form.pade, k) for k in range(form.pade + 1)], r * r
    even, odd = square.polynomial(terms[::2]), square.polynomial(terms[1::2])
    above, below = r.fma(odd, even), (-r).fma(odd, even)
    return above / x.with_bits(rounded.bits().binary("shl", form.fraction)).fma(below, above)


def tanh(x: Simd) -> Simd:
    power, rest = _exp_parts((x + x).clamped(-40.0, 40.0))
    less_one = power.fma(rest, power - 1.0)
    return less_one / (less_one + 2.0)


def log(x: Simd) -> Simd:
    """From ``x = m * 2**e`` with m near 1, and the series of ``log(m) = 2 atanh((m - 1) / (m + 1))``."""
    form, room = _format(x), 64
    tiny = x.holds("<", 2.0 ** (1 - form.bias))
    bits = (x * x.of(1.0).where(tiny, 2.0**room)).bits()
    exponent = (bits - form.root_half).binary("ashr", form.fraction)
    m = x.with_bits(bits - exponent.binary("shl", form.fraction))
    short = x.builder.trunc(exponent.value, ir.VectorType(ir.IntType(32), x.count)) if x.is_double else exponent.value
    e, s = x.of(short).converted(x.element) - x.of(0.0).where(tiny, room), (m - 1.0) / (m + 1.0)
    found = e.fma(math.log(2), s * (s * s).polynomial([2 / (2 * k + 1) for k in range(form.log_terms)]))
    found = x.where(x.holds("<", math.inf), found)
    return found.where(x.holds("==", 0.0), -math.inf).where(x.holds("<", 0.0), math.nan)


def log1p(x: Simd) -> Simd:
    """The quotient undoes the rounding of ``1 + x``."""
    u = x + 1.0
    return (log(u) * (x / (u - 1.0))).where(u.holds("==", 1.0), x).where(x.holds("==", math.inf), x)


def power(x: Simd, y: Simd) -> Simd:
    """Floats are raised in double precision, so that a result that a float can hold comes out exactly."""
    if x.is_double:
        return x.in_c("pow", y)
    builder, size = x.builder, x.intrinsic("fabs")
    found = (
        exp(log(size.converted(DOUBLE)) * y.converted(DOUBLE)).converted(x.element).where(size.holds("==", 1.0), 1.0)
    )
    whole, even = (each.intrinsic("floor").holds("==", each) for each in (y, y * 0.5))
    found = found.where(builder.and_(whole, builder.not_(even)), found.intrinsic("copysign", x))
    undefined = builder.and_(builder.not_(whole), builder.and_(x.holds("<", 0.0), x.holds(">", -math.inf)))
    return found.where(undefined, math.nan).where(y.holds("==", 0.0), 1.0)


def _sine(x: Simd, name: str) -> Simd:
    """The multiple of π is taken off in double precision."""
    if x.is_double:
        return x.in_c(name)
    builder, wide, shift = x.builder, x.converted(DOUBLE), 0.5 * (name == "cos")
    turns = wide.fma(1 / math.pi, shift).intrinsic("rint")
    sign = (turns * 0.5).intrinsic("floor").fma(-2.0, turns).fma(-2.0, 1.0)
    r = ((turns - shift).fma(-math.pi, wide) * sign).converted(x.element).clamped(-1.6, 1.6)
    near, before = r * (r * r).polynomial([(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]), builder.block
    large = builder.bitcast(x.intrinsic("fabs").holds(">", _MANY_TURNS), ir.IntType(x.count))
    with builder.if_then(builder.icmp_unsigned("!=", large, large.type(0)), likely=False):
        exact, rare = near.where(x.intrinsic("fabs").holds(">", _MANY_TURNS), x.in_c(name)), builder.block
    found = builder.phi(x.value.type)
    found.add_incoming(near.value, before)
    found.add_incoming(exact.value, rare)
    return x.of(found)


def atan(x: Simd) -> Simd:
    if x.is_double:
        return x.in_c("atan")
    size = x.intrinsic("fabs")
    large = size.holds(">", 1.0)
    t = size.where(large, x.of(1.0) / size)
    far = t.holds(">", math.tan(math.pi / 8))
    t = t.where(far, (t - 1.0) / (t + 1.0))
    angle = t.fma((t * t).polynomial([(-1) ** k / (2 * k + 1) for k in range(9)]), x.of(0.0).where(far, math.pi / 4))
    return angle.where(large, -angle + math.pi / 2).intrinsic("copysign", x)


def erf(x: Simd) -> Simd:
    if x.is_double:
        return x.in_c("erf")
    size, square = x.intrinsic("fabs"), x * x
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(11)]
    tail = (x.of(1.0) / size.fma(0.3275911, 1.0)).polynomial(_ERFC) * exp(-square)
    return (-tail + 1.0).intrinsic("copysign", x).where(size.holds("<", 1.0), x * square.polynomial(series))


def _divided(a: Simd, b: Simd, instruction: str) -> Simd:
    """Of integers. The processor would trap for a divisor of 0, which the program has a fault for, or of -1."""
    negates = b.holds("==", -1)
    found = a.binary(instruction, b.where(a.builder.or_(negates, b.holds("==", 0)), 1))
    return found.where(negates, -found)


def _extreme(relation: str) -> Callable[[Simd, Simd], Simd]:
    return lambda a, b: b.where(a.holds(relation, b), a).where(a.holds("!=", a), a)


def _compared(relation: str) -> Callable[[Simd, Simd], Simd]:
    return lambda a, b: a.of(a.holds(relation, b))


def _named(method: Callable[..., Simd], name: str) -> Callable[..., Simd]:
    return lambda x, *others: method(x, name, *others)


_IN_C = "tan asin acos atan2 sinh cosh asinh acosh atanh hypot exp2 log2 log10 erfc"
FUNCTIONS: dict[str, Callable[..., Simd]] = {
    "add": Simd.__add__,
    "sub": Simd.__sub__,
    "mul": Simd.__mul__,
    "div": Simd.__truediv__,
    "neg": Simd.__neg__,
    "abs": lambda x: x.where(x.holds("<", 0), -x) if x.is_integer else x.intrinsic("fabs"),
    "quotient": lambda a, b: _divided(a, b, "sdiv"),
    "fmod": lambda a, b: _divided(a, b, "srem") if a.is_integer else a.in_c("fmod", b),
    "round": _named(Simd.intrinsic, "rint"),
    "maximum": _extreme(">"),
    "minimum": _extreme("<"),
    "where": lambda flag, a, b: b.where(flag.value if flag.is_mask else flag.holds("!=", 0), a),
    "pow": power,
    **{name: _compared(relation) for name, relation in (("lt", "<"), ("le", "<="), ("eq", "=="), ("ne", "!="))},
    **{name: _named(Simd.intrinsic, name) for name in ("floor", "ceil", "trunc", "sqrt", "copysign")},
    **{name: _named(Simd.in_c, name) for name in _IN_C.split()},
    **{name: _named(_sine, name) for name in ("sin", "cos")},
    **{function.__name__: function for function in (exp, expm1, log, log1p, sigmoid, tanh, atan, erf)},
}
