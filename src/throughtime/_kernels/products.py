"""Single-threaded matrix products for compiled code, on pointers and strides counted in floats.

`product` computes every form except ``x @ weight.T``. For that one, `pack` the weight once and then use `product`, or,
with only a few rows to multiply, use `dots`, which reads the weight in its own layout. No function here reads or writes
outside the sizes that it is given.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .machine import I32, I64, Floats, call, opaque
from .routines import inlined, routine
from .vectors import INTEGERS, LANES, REGISTERS, VECTOR, emit_load, emit_splat, emit_store, padded, suffix_of, vector_at

_WIDEST = 4  # vectors across a tile
PANEL = _WIDEST * LANES  # columns across a tile
_CHAINS = 8  # independent sums that keep a core's multipliers busy
# The narrow columns of a large matrix compete for a few sets of the cache, so such a matrix is taken in bands of rows.
_WHOLE, _BAND = 2**15, 64  # floats in the largest matrix that is taken whole, and rows in a band
_PACKED_BAND = 2**12 // PANEL  # rows of a packed panel that stay in the first cache while the tiles pass over them
_LINE = 16  # floats in a cache line

_INT = types.int64


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.{suffix_of(a.type)}", a.type, a, b, c)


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


def _prefetch(builder: Any, at: Any, locality: int) -> None:
    """Into the first cache with a `locality` of 3, and into the second with 2."""
    line = builder.bitcast(at, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(locality), I32(1))


def _sums(builder: Any, kind: Any, count: int) -> list[Any]:
    return [cgutils.alloca_once_value(builder, kind(None)) for _ in range(count)]


def _emit_tile(builder: Any, args: Any, first: Any, height: int, offsets: list[Any], count: Any) -> None:
    """Emit a tile that is summed in registers: `height` rows from `first` on, and a vector at each column offset.

    With a `count`, the vectors have only that many lanes.
    """
    out, out_row, base, base_row, a, a_row, a_step, b, b_step, ahead, pace, _, _, depth = args
    # Whole vectors are taken one register at a time, or LLVM would run out of registers.
    lanes = LANES if count is not None else LANES // _registers(out)
    kind = ir.VectorType(out.type.pointee, lanes)
    offsets = [
        builder.add(I64(at) if isinstance(at, int) else at, I64(k)) for at in offsets for k in range(0, LANES, lanes)
    ]
    cells = [(i, j) for i in range(height) for j in range(len(offsets))]

    def load(at: Any) -> Any:
        return (
            builder.load(builder.bitcast(at, kind.as_pointer()), align=1)
            if count is None
            else emit_load(builder, at, count)
        )

    # A small tile would wait for each product's result, so it sums several k apart, in registers of their own.
    ways = 1 if count is not None else max(1, min(4, _CHAINS // len(cells)))
    partial = [dict(zip(cells, _sums(builder, kind, len(cells)), strict=True)) for _ in range(ways)]

    def accumulate(sums: dict[tuple[int, int], Any], k: Any) -> None:
        @functools.cache
        def left(i: int) -> Any:
            return emit_splat(
                builder, builder.load(_at(builder, a, (first, a_row), (k, a_step), (i, a_row)), align=1), lanes
            )

        @functools.cache
        def right(j: int) -> Any:
            return load(_at(builder, b, (k, b_step), (offsets[j], 1)))

        # The shorter side stays in registers while the longer one streams past.
        for i, j in cells if height > len(offsets) else sorted(cells, key=lambda cell: cell[1]):
            builder.store(_fma(builder, left(i), right(j), builder.load(sums[i, j])), sums[i, j])

    for i, j in cells:
        if j * lanes % _LINE == 0:
            _prefetch(builder, _at(builder, out, (first, out_row), (i, out_row), (offsets[j], 1)), 3)
    whole, sums = builder.sub(depth, builder.urem(depth, I64(ways))), partial[0]
    with _loop(builder, I64(0), whole, ways) as k:
        turn = builder.add(builder.mul(first, depth), builder.mul(k, I64(height)))
        _prefetch(builder, _at(builder, builder.bitcast(ahead, cgutils.voidptr_t), (turn, pace)), 2)
        for way, own in enumerate(partial):
            accumulate(own, builder.add(k, I64(way)))
    if ways > 1:
        with _loop(builder, whole, depth, 1) as k:
            accumulate(sums, k)
        for cell in cells:
            builder.store(functools.reduce(builder.fadd, (builder.load(own[cell]) for own in partial)), sums[cell])
    # All loads come before the stores, since `base` may be `out` and vectors may overlap.
    for i, j in cells:
        old = load(_at(builder, base, (first, base_row), (i, base_row), (offsets[j], 1)))
        builder.store(builder.fadd(builder.load(sums[i, j]), old), sums[i, j])
    for i, j in cells:
        at = _at(builder, out, (first, out_row), (i, out_row), (offsets[j], 1))
        if count is None:
            builder.store(builder.load(sums[i, j]), builder.bitcast(at, kind.as_pointer()), align=1)
        else:
            emit_store(builder, at, builder.load(sums[i, j]), count)


def _registers(out: Any) -> int:
    """That one vector takes."""
    return 1 if vector_at(out) == VECTOR else 2


def _tallest(width: int) -> int:
    """The most rows for which a tile's sums, its shorter side and one vector of its longer side fit the registers."""
    return max(height for height in range(1, 9) if height * width + min(height, width) + 1 <= REGISTERS)


def _emit_panel(builder: Any, args: Any) -> None:
    """Emit the tiles for every width of a panel, the tallest first.

    Masks are slow without AVX-512, so a partial last vector overlaps its neighbour instead, wherever it has one.
    """
    rows, columns = args[-3:-1]
    narrow = builder.icmp_signed("<", columns, I64(LANES))
    vectors = builder.select(narrow, I64(0), builder.sdiv(builder.add(columns, I64(LANES - 1)), I64(LANES)))
    for width in range(_WIDEST + 1):
        with builder.if_then(builder.icmp_signed("==", vectors, I64(width))):
            across = min(width, _WIDEST // _registers(args[0]))  # vectors of a tile. A wider panel takes two
            tallest = _tallest(across * _registers(args[0])) if width else 4
            done = I64(0)
            for height in sorted({tallest, min(tallest, 4), 2, 1} if width else {tallest, 1}, reverse=True):
                stop = builder.sub(rows, builder.urem(builder.sub(rows, done), I64(height)))
                with builder.if_then(builder.icmp_signed("<", done, stop)):
                    own = [opaque(builder, each) for each in args]  # or every call sets up every kind of tile
                    offsets = [*range(0, (width - 1) * LANES, LANES), builder.sub(own[-2], I64(LANES))]
                    with _loop(builder, done, stop, height) as first:
                        for part in filter(None, (offsets[:-across], offsets[-across:])) if width > 1 else [[0]]:
                            _emit_tile(builder, own, first, height, part, None if width else own[-2])
                done = stop


@intrinsic
def _panel(typing: Any, args: Any) -> Any:
    """`product` for at most `PANEL` columns. The arguments are those that `_emit_tile` names."""

    def emit(context: Any, builder: Any, signature: Any, packed: Any) -> None:
        _emit_panel(builder, cgutils.unpack_tuple(builder, packed[0]))

    return types.void(args), emit


@inlined
def product(
    out: Floats, out_row: int,
    base: Floats, base_row: int,
    a: Floats, a_row: int, a_step: int,
    b: Floats, b_step: int, b_column: int,
    rows: int, columns: int, depth: int,
) -> None:  # fmt: skip
    """``out[i, j] = base[i, j] + sum(a[i, k] * b[k, j] for k in range(depth))``.

    `base` may be `out`, or a bias with `base_row` 0. ``a[i, k]`` is at ``i * a_row + k * a_step``, so `a` may be
    transposed. `b` is a plain matrix, with `b_step` its row stride and `b_column` 1. Or it comes from `pack`: then
    `b_step` is `PANEL` and `b_column` is ``padded(depth)``.
    """
    fetching_product(out, out_row, base, base_row, a, a_row, a_step, b, b_step, b_column, rows, columns, depth, out, 0)


@routine
def fetching_product(
    out: Floats, out_row: int,
    base: Floats, base_row: int,
    a: Floats, a_row: int, a_step: int,
    b: Floats, b_step: int, b_column: int,
    rows: int, columns: int, depth: int,
    ahead: Floats, wanted: int,
) -> None:  # fmt: skip
    """Compute `product`, and meanwhile prefetch the `wanted` floats at `ahead`, which need not be a valid address.

    A long tape outgrows the caches. Prefetches in a burst would stall the processor, so they are spread over a product.
    """
    turns = rows * depth * ((columns + PANEL - 1) // PANEL)
    pace = (4 * wanted + turns - 1) // turns if wanted and turns else 0  # bytes for each row and k of a panel
    band = _BAND if b_column == 1 and depth * b_step > _WHOLE else max(depth, 1)
    if b_column != 1 and depth > 2 * _PACKED_BAND and rows > _WIDEST:
        band = _PACKED_BAND
    streams = b_column != 1 and not wanted and rows > _WIDEST  # then each panel fetches the next instead
    if streams:
        pace = (4 * PANEL + rows - 1) // rows
    k = 0
    while k == 0 or k < depth:
        j, part, a_part = 0, min(band, depth - k), a + k * a_step
        while j < columns:
            left = columns - j
            count = min(left, PANEL)
            if b_column == 1 and PANEL < left < PANEL + LANES:  # leave a whole vector
                count = PANEL - LANES
            panel = b + (k * b_step + j * b_column)
            if streams:
                ahead = panel + PANEL * b_column
            factors = a_part, a_row, a_step, panel, b_step
            _panel((out + j, out_row, base + j, base_row, *factors, ahead, pace, rows, count, part))
            ahead += rows * part * pace >> 2
            j += count
        base, base_row, k = out, out_row, k + band


def _unzip(builder: Any, vectors: list[Any]) -> tuple[list[Any], list[Any]]:
    """The even and the odd lanes of each pair of vectors."""
    pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
    even, odd = (ir.Constant(INTEGERS, list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return [builder.shuffle_vector(*p, even) for p in pairs], [builder.shuffle_vector(*p, odd) for p in pairs]


def _weight_rows(builder: Any, weight: Any, rows: Any, stride: Any) -> list[Any]:
    """The addresses of `LANES` rows. If there are fewer `rows`, the last one is repeated."""
    last = builder.sub(rows, I64(1))
    indices = [builder.select(builder.icmp_signed("<", I64(i), rows), I64(i), last) for i in range(LANES)]
    return [_at(builder, weight, (index, stride)) for index in indices]


@intrinsic
def _add_dots(typing: Any, out: Any, a: Any, weight: Any, stride: Any, rows: Any, depth: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, a, weight, stride, rows, depth = args
        sources, sums = _weight_rows(builder, weight, rows, stride), _sums(builder, vector_at(out), LANES)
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

    return types.void(out, a, weight, _INT, _INT, _INT), emit


@routine
def dots(
    out: Floats, out_row: int, a: Floats, a_row: int, weight: Floats, stride: int, rows: int, columns: int, depth: int
) -> None:
    """``out += a @ weight.T``, for a `weight` of ``[columns, depth]`` whose rows are `stride` apart."""
    for j in range(0, columns, LANES):
        for i in range(rows):
            _add_dots(out + i * out_row + j, a + i * a_row, weight + j * stride, stride, columns - j, depth)


@intrinsic
def _transpose(typing: Any, out: Any, weight: Any, rows: Any, stride: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, weight, rows, stride, count = args
        vectors = [emit_load(builder, source, count) for source in _weight_rows(builder, weight, rows, stride)]
        for _ in range(LANES.bit_length() - 1):
            even, odd = _unzip(builder, vectors)
            vectors = even + odd
        for k, value in enumerate(vectors):
            emit_store(builder, _at(builder, out, (k, PANEL)), value)

    return types.void(out, weight, _INT, _INT, _INT), emit


@routine
def pack(out: Floats, weight: Floats, stride: int, columns: int, depth: int) -> None:
    """Transpose a `weight` as for `dots` into panels that `product` reads from end to end."""
    for j in range(0, columns, LANES):
        panel = out + j // PANEL * PANEL * padded(depth) + j % PANEL
        for k in range(0, depth, LANES):
            _transpose(panel + k * PANEL, weight + j * stride + k, columns - j, stride, depth - k)
