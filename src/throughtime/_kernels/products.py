"""Single-threaded matrix products for compiled code, on pointers and strides counted in floats.

`product` serves everything but ``x @ weight.T``. For that, `pack` the weight once and use `product`, or, with only a few
rows to multiply, use `dots` on the weight as it lies. None reads or writes outside the sizes that it is given, and a
row's result does not depend on which other rows come with it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .machine import I64, Floats, call, floats_type, given
from .routines import inlined, routine
from .vectors import INTEGERS, LANES, REGISTERS, VECTOR, ZERO, emit_load, emit_splat, emit_store, fill, padded

_WIDEST = 4 if REGISTERS == 32 else 3  # vectors across a tile
PANEL = _WIDEST * LANES  # columns across a tile

_POINTER, _INT = floats_type, types.int64


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, c)


def _at(builder: Any, base: Any, *terms: tuple[Any, Any]) -> Any:
    """`base` plus the sum of index × stride."""
    for term in terms:
        base = builder.gep(base, [builder.mul(*(I64(each) if isinstance(each, int) else each for each in term))])
    return base


@contextmanager
def _loop(builder: Any, start: Any, stop: Any, step: int) -> Iterator[Any]:
    """A loop that LLVM leaves rolled: the tiles are unrolled enough, and more only slows the compiler."""
    with cgutils.for_range_slice(builder, start, stop, I64(step)) as (index, _):
        yield index
        body = builder.block
    hint = builder.module.add_metadata(["llvm.loop.unroll.disable"])
    name = ir.MDValue(builder.module, [hint], name=str(len(builder.module.metadata)))
    name.operands = (name, hint)  # a loop's metadata must start with itself
    name.__class__ = _LoopName
    body.terminator.set_metadata("llvm.loop", name)


class _LoopName(ir.MDValue):
    __hash__ = object.__hash__


def _sums(builder: Any, count: int) -> list[Any]:
    return [cgutils.alloca_once_value(builder, ZERO) for _ in range(count)]


def _emit_tile(builder: Any, args: Any, first: Any, height: int, width: int) -> None:
    """`height` rows from `first` on, by `width` vectors, summed in registers."""
    out, out_row, base, base_row, a, a_row, a_step, b, b_step, _, columns, depth = args
    counts = [None] * (width - 1) + [builder.sub(columns, I64((width - 1) * LANES))]
    sums = [_sums(builder, width) for _ in range(height)]
    with _loop(builder, I64(0), depth, 1) as k:
        right = [emit_load(builder, _at(builder, b, (k, b_step), (j, LANES)), counts[j]) for j in range(width)]
        for i in range(height):
            left = emit_splat(builder, builder.load(_at(builder, a, (first, a_row), (k, a_step), (i, a_row)), align=1))
            for value, total in zip(right, sums[i], strict=True):
                builder.store(_fma(builder, left, value, builder.load(total)), total)
    # All loads come before the stores: one that overlaps a recent masked store would wait for it.
    for i, j in ((i, j) for i in range(height) for j in range(width)):
        old = emit_load(builder, _at(builder, base, (first, base_row), (i, base_row), (j, LANES)), counts[j])
        builder.store(builder.fadd(builder.load(sums[i][j]), old), sums[i][j])
    for i, j in ((i, j) for i in range(height) for j in range(width)):
        at = _at(builder, out, (first, out_row), (i, out_row), (j, LANES))
        emit_store(builder, at, builder.load(sums[i][j]), counts[j])


def _emit_panel(context: Any, builder: Any, signature: Any, args: Any) -> None:
    rows, columns = args[-3:-1]
    vectors = builder.sdiv(builder.add(columns, I64(LANES - 1)), I64(LANES))
    for width in range(1, _WIDEST + 1):
        with builder.if_then(builder.icmp_signed("==", vectors, I64(width))):
            tallest = min(8, (REGISTERS - width - 1) // width)
            done = I64(0)
            for height in sorted({tallest, 4, 2, 1}, reverse=True):
                stop = builder.sub(rows, builder.urem(builder.sub(rows, done), I64(height)))
                with _loop(builder, done, stop, height) as first:
                    _emit_tile(builder, args, first, height, width)
                done = stop


@intrinsic
def _panel(typing: Any, args: Any) -> Any:
    """`product` for at most `PANEL` columns. The arguments are those that `_emit_tile` names."""

    def emit(context: Any, builder: Any, signature: Any, packed: Any) -> None:
        _emit_panel(context, builder, signature, cgutils.unpack_tuple(builder, packed[0]))

    return types.void(args), emit


@routine
def product(
    out: Floats, out_row: int,
    base: Floats, base_row: int,
    a: Floats, a_row: int, a_step: int,
    b: Floats, b_step: int, b_panel: int,
    rows: int, columns: int, depth: int,
) -> None:  # fmt: skip
    """``out[i, j] = base[i, j] + sum(a[i, k] * b[k, j] for k in range(depth))``.

    `base` may be `out`, a bias (with `base_row` 0) or null. ``a[i, k]`` is at ``i * a_row + k * a_step``, so `a` may be
    transposed. `b` is a plain matrix, with `b_step` its row stride and `b_panel` equal to `PANEL`; or it comes from
    `pack`, with `b_step` equal to `PANEL` and `b_panel` to ``PANEL * padded(depth)``.
    """
    if not given(base):
        for i in range(rows):
            fill(out + i * out_row, 0.0, columns)
        base, base_row = out, out_row
    for j in range(0, columns, PANEL):
        _panel(
            (out + j, out_row, base + j, base_row, a, a_row, a_step, b, b_step, rows, min(PANEL, columns - j), depth)
        )
        b += b_panel


def _unzip(builder: Any, vectors: list[Any]) -> tuple[list[Any], list[Any]]:
    """The even and the odd lanes of each pair of vectors."""
    pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
    even, odd = (ir.Constant(INTEGERS, list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return [builder.shuffle_vector(*p, even) for p in pairs], [builder.shuffle_vector(*p, odd) for p in pairs]


def _weight_rows(builder: Any, weight: Any, rows: Any, depth: Any) -> list[Any]:
    """`LANES` rows, the last one standing in for those that are missing."""
    last = builder.sub(rows, I64(1))
    indices = [builder.select(builder.icmp_signed("<", I64(i), rows), I64(i), last) for i in range(LANES)]
    return [_at(builder, weight, (index, depth)) for index in indices]


@intrinsic
def _add_dots(typing: Any, out: Any, a: Any, weight: Any, rows: Any, depth: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, a, weight, rows, depth = args
        sources, sums = _weight_rows(builder, weight, rows, depth), _sums(builder, LANES)
        with _loop(builder, I64(0), depth, LANES) as k:
            count = builder.sub(depth, k)
            left = emit_load(builder, builder.gep(a, [k]), count)
            for source, total in zip(sources, sums, strict=True):
                right = emit_load(builder, builder.gep(source, [k]), count)
                builder.store(_fma(builder, left, right, builder.load(total)), total)
        vectors = [builder.load(total) for total in sums]
        while len(vectors) > 1:
            vectors = [builder.fadd(*pair) for pair in zip(*_unzip(builder, vectors), strict=True)]
        emit_store(builder, out, builder.fadd(vectors[0], emit_load(builder, out, rows)), rows)

    return types.void(_POINTER, _POINTER, _POINTER, _INT, _INT), emit


@routine
def dots(out: Floats, out_row: int, a: Floats, a_row: int, weight: Floats, rows: int, columns: int, depth: int) -> None:
    """``out += a @ weight.T``, for a contiguous `weight` of ``[columns, depth]``."""
    for j in range(0, columns, LANES):
        for i in range(rows):
            _add_dots(out + i * out_row + j, a + i * a_row, weight + j * depth, columns - j, depth)


@intrinsic
def _transpose(typing: Any, out: Any, weight: Any, rows: Any, depth: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, weight, rows, depth, count = args
        vectors = [emit_load(builder, source, count) for source in _weight_rows(builder, weight, rows, depth)]
        for _ in range(LANES.bit_length() - 1):
            even, odd = _unzip(builder, vectors)
            vectors = even + odd
        for k, value in enumerate(vectors):
            emit_store(builder, _at(builder, out, (k, PANEL)), value)

    return types.void(_POINTER, _POINTER, _INT, _INT, _INT), emit


@inlined
def packed_size(columns: int, depth: int) -> int:
    """The floats that `pack` writes."""
    return (columns + PANEL - 1) // PANEL * PANEL * padded(depth)


@routine
def pack(out: Floats, weight: Floats, columns: int, depth: int) -> None:
    """Transpose a contiguous `weight` of ``[columns, depth]`` into panels that `product` reads from end to end."""
    for j in range(0, columns, LANES):
        panel = out + j // PANEL * PANEL * padded(depth) + j % PANEL
        for k in range(0, depth, LANES):
            _transpose(panel + k * PANEL, weight + j * depth + k, columns - j, depth, depth - k)
