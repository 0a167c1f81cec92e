"""One SIMD register of float32 as a Numba type, as wide as the processor's. A vector of float64 takes two.

In compiled code a vector comes from `load` or `splat`, takes ``+ - * /`` with vectors and numbers, and goes to `store`.
Products and sums may fuse, but nothing is reordered, and NaN and inf behave as IEEE 754 says.
"""

import functools
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .machine import ARM, FEATURES, I32, I64, Floats, call
from .routines import inlined

_AVX512, _AVX = ("+avx512f" in FEATURES.split(",")), ("+avx" in FEATURES.split(","))
LANES = 16 if _AVX512 else 8 if _AVX else 4
REGISTERS = 32 if _AVX512 or ARM else 16

Vector = Any  # in annotations
VECTOR, INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)


class _VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        super().__init__(f"throughtime.vector[{dtype}]")
        self.dtype = dtype


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


vector_type = _VectorType(types.float32)


def vector_at(at: Any) -> Any:
    """The LLVM type of a vector that is loaded from this pointer."""
    return ir.VectorType(at.type.pointee, LANES)


def suffix_of(kind: Any) -> str:
    """How the name of an intrinsic ends for this type of vector."""
    return f"v{kind.count}f{32 if kind.element == VECTOR.element else 64}"


def emit_splat(builder: Any, value: Any, lanes: int = LANES) -> Any:
    empty, first = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined), ir.VectorType(I32, lanes)(None)
    return builder.shuffle_vector(builder.insert_element(empty, value, I32(0)), empty, first)


def _first_lanes(builder: Any, count: Any) -> Any:
    count = builder.select(builder.icmp_signed("<", count, I64(LANES)), count, I64(LANES))
    lanes = ir.Constant(INTEGERS, list(range(LANES)))
    return builder.icmp_signed("<", lanes, emit_splat(builder, builder.trunc(count, I32)))


def emit_load(builder: Any, at: Any, count: Any = None) -> Any:
    """Load a whole vector, or only its first `count` lanes, the rest being zero and their memory untouched."""
    kind = vector_at(at)
    address = builder.bitcast(at, kind.as_pointer())
    if count is None:
        return builder.load(address, align=1)

    def masked() -> Any:
        name = f"llvm.masked.load.{suffix_of(kind)}.p0"
        return call(builder, name, kind, address, I32(1), _first_lanes(builder, count), kind(None))

    if _AVX512:  # only there are masks free
        return masked()
    slot = cgutils.alloca_once(builder, kind)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(emit_load(builder, at), slot)
        with part:
            builder.store(masked(), slot)
    return builder.load(slot)


def emit_store(builder: Any, at: Any, value: Any, count: Any = None) -> None:
    """Store a whole vector, or only its first `count` lanes."""
    kind = vector_at(at)
    address, value = builder.bitcast(at, kind.as_pointer()), value if value.type == kind else builder.fpext(value, kind)
    if count is None:
        builder.store(value, address, align=1)
        return

    if _AVX512:
        name = f"llvm.masked.store.{suffix_of(kind)}.p0"
        call(builder, name, ir.VoidType(), value, address, I32(1), _first_lanes(builder, count))
        return
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            emit_store(builder, at, value)
        with part, builder.if_then(builder.icmp_signed(">", count, I64(0))):
            _store_in_halves(builder, at, value, count)


def _store_in_halves(builder: Any, at: Any, value: Any, count: Any) -> None:
    """A piece for each bit of `count`. Some processors take as long for a masked store as for twenty plain ones."""
    while half := value.type.count // 2:
        low, high = (
            builder.shuffle_vector(value, value, ir.VectorType(I32, half)(list(range(first, first + half))))
            for first in (0, half)
        )
        taken = builder.and_(count, I64(half))
        takes = builder.icmp_signed("!=", taken, I64(0))
        with builder.if_then(takes):
            builder.store(low, builder.bitcast(at, low.type.as_pointer()), align=1)
        at, value = builder.gep(at, [taken]), builder.select(takes, high, low)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return (
        value
        if isinstance(kind, _VectorType)
        else emit_splat(builder, context.cast(builder, value, kind, types.float32))
    )


def _define_operator(function: Any, instruction: str) -> None:
    def typer(left: Any, right: Any) -> Any:
        fits = all(isinstance(kind, (_VectorType, types.Number)) for kind in (left, right))
        return next((kind for kind in (left, right) if isinstance(kind, _VectorType)), None) if fits else None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = (_as_vector(context, builder, *each) for each in zip(args, signature.args, strict=True))
        return getattr(builder, instruction)(left, right, flags=("contract",))

    type_callable(function)(lambda context: typer)
    for kinds in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(function, *kinds)(emit)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, "i" + _name), _instruction)


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    """A number in every lane."""
    return vector_type(types.float32), lambda context, builder, signature, args: emit_splat(builder, args[0])


@intrinsic
def sqrt(typing: Any, x: Any) -> Any:
    name = f"llvm.sqrt.v{LANES}f32"
    return vector_type(vector_type), lambda context, builder, signature, args: call(builder, name, VECTOR, *args)


@intrinsic
def total(typing: Any, x: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return functools.reduce(builder.fadd, (builder.extract_element(args[0], I32(lane)) for lane in range(LANES)))

    return types.float32(vector_type), emit


@intrinsic
def load(typing: Any, at: Any) -> Any:
    return _VectorType(at.dtype)(at), lambda context, builder, signature, args: emit_load(builder, *args)


@intrinsic
def load_some(typing: Any, at: Any, count: Any) -> Any:
    """The next ``min(count, LANES)`` floats, then zeros."""
    return _VectorType(at.dtype)(at, types.int64), lambda context, builder, signature, args: emit_load(builder, *args)


@intrinsic
def store(typing: Any, at: Any, value: Any) -> Any:
    return types.void(at, value), lambda context, builder, signature, args: emit_store(builder, *args)


@intrinsic
def store_some(typing: Any, at: Any, value: Any, count: Any) -> Any:
    """Store the first ``min(count, LANES)`` lanes."""
    signature = types.void(at, value, types.int64)
    return signature, lambda context, builder, signature, args: emit_store(builder, *args)


@inlined
def padded(count: int) -> int:
    """`count` rounded up to whole vectors."""
    return (count + LANES - 1) & -LANES


@inlined
def fill(out: Floats, value: float, count: int) -> None:
    for j in range(0, count - LANES, LANES):
        store(out + j, splat(value))
    store_some(out + max(0, count - LANES), splat(value), count)


@inlined
def copy(out: Floats, source: Floats, count: int) -> None:
    """Copy between places that do not overlap. The last vector is moved back to be whole, as a mask is slower."""
    for j in range(0, count - LANES, LANES):
        store(out + j, load(source + j))
    last = max(0, count - LANES)
    store_some(out + last, load_some(source + last, count), count)


@inlined
def add(out: Floats, source: Floats, count: int) -> None:
    for j in range(0, count, LANES):
        store_some(out + j, load_some(out + j, count - j) + load_some(source + j, count - j), count - j)


@inlined
def gather(out: Floats, source: Floats, stride: int, count: int) -> None:
    """Copy from a source with any stride."""
    if stride == 1:
        copy(out, source, count)
    else:
        for j in range(count):
            out[j] = source[j * stride]
