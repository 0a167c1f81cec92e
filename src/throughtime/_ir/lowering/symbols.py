"""`Symbol`: a tensor of the recorded step, with arithmetic that adds nodes to the program instead of computing.

A symbol is a strided view of a node or of a tensor that is the same at every step. The rows of a node count as lying
`ROW` apart, so reshaping and transposing need no rules for the batch: wherever that stride ends up, there are the rows.
"""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._record.recording import Given, Ref, Unsupported
from ..program import PRIMITIVES, Operand, Sum, is_integer
from ..strides import Axis, Factors, Rows, composed, dense_strides, extent, merged
from .builder import Builder

ROW = 1 << 48
HALVES = (torch.float16, torch.bfloat16)
# The dtypes whose every value a program's floats or its int64 can hold, and to which it can round.
HELD = {torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.int8, torch.int16, torch.int32, torch.int64}
HELD |= {*HALVES, torch.float32, torch.float64}


class Mixing(Unsupported):
    """An operation does not treat each row of the batch alike and on its own."""

    def __init__(self, reason: str = "it mixes the rows of the batch") -> None:
        super().__init__(reason)


class NoFormula(Exception):
    """With these arguments, an operation is left to torch."""


class Static(NamedTuple):
    """A root of the recording that is the same at every step."""

    root: int
    dtype: torch.dtype
    counts: bool = False  # whether it is known to hold 0, 1, 2, ...


class InSum(NamedTuple):
    """One of the program's sums."""

    position: int


class Reduction(NamedTuple):
    """A result that may add up the rows. If it only goes into a weight's gradient, it is summed over the steps too."""

    now: Callable[[], Any]
    over_steps: Callable[[], "Symbol"]


def row_shape(shape: Sequence[int], rows: Rows | None, batch: int) -> tuple[int, ...]:
    """The shape of one row's part of a tensor."""
    return tuple([size // batch if rows and axis == rows.axis else size for axis, size in enumerate(shape)])


@dataclass(frozen=True, eq=False)
class Symbol:
    builder: Builder
    source: int | Static | InSum
    axes: tuple[Factors, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, builder: Builder, node: int | InSum, shape: Sequence[int], rows: Rows | None) -> "Symbol":
        """The tensor of which each row's part is `node`."""
        rows = rows if builder.batch > 1 else None
        own = row_shape(shape, rows, builder.batch)
        axes = [merged([axis]) for axis in zip(own, dense_strides(own), strict=True)]
        if rows is not None:
            stride, apart = dense_strides(own)[rows.axis], ROW if isinstance(node, int) else math.prod(own)
            outer = own[rows.axis] // rows.each, rows.each * stride
            axes[rows.axis] = merged([outer, (builder.batch, apart), (rows.each, stride)])
        return cls(builder, node, tuple(axes), 0, builder.nodes[node].dtype if isinstance(node, int) else builder.real)

    @classmethod
    def static(cls, builder: Builder, ref: Ref, counts: bool = False) -> "Symbol":
        axes = tuple([merged([axis]) for axis in zip(ref.shape, ref.stride, strict=True)])
        return cls(builder, Static(ref.root, ref.dtype, counts), axes, ref.offset, ref.dtype)

    @classmethod
    def number(cls, builder: Builder, value: float | Given, dtype: torch.dtype) -> "Symbol":
        if isinstance(value, Given):
            return cls.of(builder, builder.given(value, Operand("number", (), builder.real)), (), None).to(dtype)
        return cls.of(builder, builder.literal(value, (), dtype), (), None)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple([math.prod(size for size, _ in factors) for factors in self.axes])

    @property
    def rank(self) -> int:
        return len(self.axes)

    @cached_property
    def rows(self) -> Rows | None:
        """Where its rows are. None if it is the same for all."""
        if self.builder.batch == 1 or self.source not in self.builder.by_row or not isinstance(self.source, int):
            return None
        found = [(axis, i) for axis, own in enumerate(self.axes) for i in range(len(own)) if abs(own[i][1]) > ROW // 2]
        if len(found) != 1 or abs(self.offset) > ROW // 2:
            raise Mixing
        ((axis, i),) = found
        if self.axes[axis][i] != (self.builder.batch, ROW):
            raise Mixing
        return Rows(axis, math.prod(size for size, _ in self.axes[axis][i + 1 :]))

    @property
    def ref(self) -> Ref | None:
        """For a static tensor whose axes each have one stride: the view of its root."""
        if not isinstance(self.source, Static) or any(len(own) > 1 or (own and own[0][1] < 0) for own in self.axes):
            return None
        strides = tuple([own[0][1] if own else 1 for own in self.axes])
        return Ref(self.source.root, self.shape, strides, self.offset, self.source.dtype)

    def repeats(self, axis: int) -> bool:
        """Whether all entries along an axis are the same element."""
        return not any(stride for _, stride in self.axes[axis])

    def once_along(self, axes: Container[int]) -> "Symbol":
        """Only the first entry along each of these axes."""
        return replace(self, axes=tuple([() if axis in axes else own for axis, own in enumerate(self.axes)]))

    def counts_along(self, axis: int) -> bool:
        """Whether each element is known to be its own index along an axis."""
        counts = isinstance(self.source, Static) and self.source.counts and not self.offset
        others = all(self.repeats(each) for each in range(self.rank) if each != axis)
        return counts and others and self.axes[axis] == merged([(self.shape[axis], 1)])

    def node(self, rows: Rows | None) -> int:
        """The node that holds each row's part, if its rows are taken to be there."""
        builder, axes, apart = self.builder, list(self.axes), 0
        rows = rows if builder.batch > 1 else None
        if self.rows not in (None, rows):
            raise Mixing
        if rows is not None:
            period = builder.batch * rows.each
            parts = [(self.shape[rows.axis] // period, period), (builder.batch, rows.each), (rows.each, 1)]
            split = None if self.shape[rows.axis] % period else composed(parts, 0, axes[rows.axis])
            if split is None or len(split[0][1]) != 1:
                raise Mixing
            outer, ((_, apart),), inner = split[0]
            if apart not in (0, ROW) and (apart < 0 or not isinstance(self.source, Static)):
                raise Mixing("it treats the rows of the batch differently")
            axes[rows.axis] = merged((*outer, *inner))
        flat = [*chain(*axes)]
        if isinstance(self.source, int):  # a literal may have come from a tensor with rows, and lost them
            flat = [(size, 0 if abs(stride) > ROW // 2 else stride) for size, stride in flat]
            found = builder.view(self.source, flat, (self.offset + ROW // 2) % ROW - ROW // 2)
        else:
            found = self._operand(flat, apart)
        shape = row_shape(self.shape, rows, builder.batch)
        return builder.reshaped(found, shape[1:] if shape[:1] == (1,) else shape)

    def _operand(self, axes: Sequence[Axis], apart: int) -> int:
        """A view of an operand that holds these elements in the order of their memory, so that it needs no copy."""
        assert isinstance(self.source, Static)
        builder, order = (
            self.builder,
            sorted((i for i in range(len(axes)) if axes[i][1]), key=lambda i: -abs(axes[i][1])),
        )
        held = merged((axes[i][0], abs(axes[i][1])) for i in order)
        whole = [(builder.batch, apart), *held] if apart else held
        shape, strides = tuple([size for size, _ in whole]), tuple([stride for _, stride in whole])
        ref = Ref(self.source.root, shape, strides, extent(axes, self.offset)[0], self.source.dtype)
        node = builder.given(ref, Operand("rows" if apart else "shared", shape[bool(apart) :], self.dtype))
        dense = dict(zip(order, dense_strides([axes[i][0] for i in order]), strict=True))
        own = [(size, dense.get(i, 0) * (-1 if stride < 0 else 1)) for i, (size, stride) in enumerate(axes)]
        return builder.view(node, own, -extent(own, 0)[0])

    def with_rows(self, rows: Rows | None) -> "Symbol":
        """The same tensor as the whole of a node."""
        return Symbol.of(self.builder, self.node(rows), self.shape, rows)

    def to(self, dtype: torch.dtype) -> "Symbol":
        builder = self.builder
        if dtype is self.dtype:
            return self
        if isinstance(self.source, Static):
            return replace(self, dtype=dtype) if self.dtype is self.source.dtype else self.with_rows(None).to(dtype)
        assert isinstance(self.source, int)
        if dtype in HALVES and builder.target != "replay" and builder.nodes[self.source].op != "literal":
            raise NoFormula
        return replace(self, source=builder.cast(self.source, dtype), dtype=dtype)

    def full(self, value: float | Given, dtype: torch.dtype | None = None) -> "Symbol":
        return Symbol.number(self.builder, value, dtype or self.dtype).broadcast(self.shape)

    # Views

    def viewed(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Symbol":
        """As ``as_strided`` of a contiguous copy."""
        outer, own = list(zip(shape, strides, strict=True)), self
        if (found := composed(outer, offset, chain(*own.axes))) is None:
            own = self.with_rows(self.rows)
            if (found := composed(outer, offset, chain(*own.axes))) is None:
                raise Mixing
        return replace(own, axes=tuple(found[0]), offset=own.offset + found[1])

    def reshape(self, *shape: int) -> "Symbol":
        known = math.prod(size for size in shape if size != -1)
        shape = tuple([math.prod(self.shape) // known if size == -1 else size for size in shape])
        return self if shape == self.shape else self.viewed(shape, dense_strides(shape))

    def permute(self, *order: int) -> "Symbol":
        return replace(self, axes=tuple([self.axes[axis] for axis in order]))

    def movedim(self, source: int, target: int) -> "Symbol":
        order = list(range(self.rank))
        order.insert(target % self.rank, order.pop(source))
        return self.permute(*order)

    def unsqueeze(self, axis: int) -> "Symbol":
        axis %= self.rank + 1
        return replace(self, axes=(*self.axes[:axis], (), *self.axes[axis:]))

    def broadcast(self, shape: Sequence[int]) -> "Symbol":
        axes = [*[()] * (len(shape) - self.rank), *self.axes]
        return replace(self, axes=tuple([own or merged([(size, 0)]) for own, size in zip(axes, shape, strict=True)]))

    def narrow(self, axis: int, start: int, size: int, step: int = 1) -> "Symbol":
        shape, strides = list(self.shape), list(dense_strides(self.shape))
        offset, shape[axis], strides[axis] = start * strides[axis], size, strides[axis] * step
        return self.viewed(shape, strides, offset)

    def select(self, axis: int, index: int) -> "Symbol":
        found = self.narrow(axis, index, 1)
        return found.permute(*(each for each in range(self.rank) if each != axis % self.rank))

    def flip(self, axis: int) -> "Symbol":
        return self.narrow(axis, self.shape[axis] - 1, self.shape[axis], -1)

    # New values

    def positions(self, axis: int) -> "Symbol":
        """Each element's index along `axis`."""
        builder, count = self.builder, self.shape[axis]
        if count > 1 / torch.finfo(builder.real).eps:
            raise NoFormula
        found = Symbol.of(builder, builder.node("positions", (), (count,), builder.real), (count,), None)
        return found.reshape(count, *[1] * (~axis % self.rank)).broadcast(self.shape)

    def dims(self, axes: Any) -> list[int]:
        """The axes that an operation's ``dim`` names."""
        axes = (axes,) if isinstance(axes, int) else axes or range(self.rank)
        return sorted(axis % self.rank for axis in axes) if self.rank else []

    def _reduced(self, op: str, axes: Any, keepdim: bool) -> tuple[int, list[int], Rows | None]:
        """The node that reduces each row's part, the shape of the result, and where the rows are in it."""
        builder, axes, rows = self.builder, self.dims(axes), self.rows
        node = builder.reshaped(self.node(rows), row_shape(self.shape, rows, builder.batch))
        kept = [axis for axis in range(self.rank) if keepdim or axis not in axes]
        rows = None if rows is None or rows.axis in axes else Rows(kept.index(rows.axis), rows.each)
        return builder.reduced(op, node, axes), [1 if axis in axes else self.shape[axis] for axis in kept], rows

    def reduce(self, op: str, axes: Any = None, keepdim: bool = False) -> "Symbol":
        """Along an axis that only repeats, the result repeats too. Such an axis may yet meet the rows."""
        gone = self.dims(axes)
        once = [own if axis in gone or not self.repeats(axis) else () for axis, own in enumerate(self.axes)]
        node, shape, rows = replace(self, axes=tuple(once))._reduced(op, axes, keepdim)
        if rows is None and self.rows is not None:
            raise Mixing
        whole = [1 if axis in gone else size for axis, size in enumerate(self.shape) if keepdim or axis not in gone]
        return Symbol.of(self.builder, node, shape, rows).broadcast(whole)

    def sum(self, axes: Any = None, keepdim: bool = False) -> "Symbol":
        return self.reduce("sum", axes, keepdim)

    def amax(self, axes: Any = None, keepdim: bool = False) -> "Symbol":
        return self.reduce("max", axes, keepdim)

    def mean(self, axes: Any = None, keepdim: bool = False) -> "Symbol":
        return self.sum(axes, keepdim) / math.prod(self.shape[axis] for axis in self.dims(axes))

    def total(self, axes: Any = None, keepdim: bool = False) -> Reduction:
        """A sum that may go over the rows."""

        def over_steps() -> Symbol:
            node, shape, rows = self._reduced("sum", axes, keepdim)
            if self.rows is None and self.builder.batch > 1:
                raise Mixing
            return summed(self.builder, Sum("rows" if rows else "total", (node,), ()), shape, rows)

        return Reduction(lambda: self.sum(axes, keepdim), over_steps)

    def over_steps(self) -> "Symbol":
        return self.to(self.builder.real).unsqueeze(0).total(0).over_steps()

    def fails(self) -> None:
        """Note that torch raises an error if any of these flags is set."""
        node = self._reduced("max", None, False)[0]
        self.builder.faults.append(self.builder.reshaped(node, ()))

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        """Each primitive is a method."""
        if name not in PRIMITIVES:
            raise AttributeError(name)
        return lambda *others: primitive(name, self, *others)

    def __bool__(self) -> bool:
        raise NoFormula  # a formula that depends on the value of a number has got one that changes between calls

    def __add__(self, other: Any) -> "Symbol":
        return primitive("add", self, other)

    def __sub__(self, other: Any) -> "Symbol":
        return primitive("sub", self, other)

    def __mul__(self, other: Any) -> "Symbol":
        return primitive("mul", self, other)

    def __truediv__(self, other: Any) -> "Symbol":
        return primitive("div", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Any) -> "Symbol":
        return primitive("sub", other, self)

    def __rtruediv__(self, other: Any) -> "Symbol":
        return primitive("div", other, self)

    def __neg__(self) -> "Symbol":
        return primitive("neg", self)

    def __lt__(self, other: Any) -> "Symbol":
        return primitive("lt", self, other)

    def __le__(self, other: Any) -> "Symbol":
        return primitive("le", self, other)

    def __gt__(self, other: Any) -> "Symbol":
        return primitive("lt", other, self)

    def __ge__(self, other: Any) -> "Symbol":
        return primitive("le", other, self)


def summed(builder: Builder, each: Sum, shape: Sequence[int], rows: Rows | None = None) -> Symbol:
    """The tensor that a sum over the steps gives. A sum without a shape gets that of one row's part."""
    each = each._replace(shape=each.shape or row_shape(shape, rows, builder.batch))
    return Symbol.of(builder, InSum(builder.summed(each)), shape, rows)


def shared_rows(symbols: Sequence[Symbol]) -> Rows | None:
    """Where the rows are in tensors whose axes line up."""
    found = {each.rows for each in symbols} - {None}
    if len(found) > 1:
        raise Mixing
    return found.pop() if found else None


def repeated_axes(symbols: Sequence[Symbol]) -> set[int]:
    """The axes along which all of these tensors repeat themselves, so that a result need be computed only once."""
    return {axis for axis in range(symbols[0].rank) if all(each.repeats(axis) for each in symbols)}


def primitive(op: str, *args: Any) -> Symbol:
    """An element-wise operation on symbols and numbers, which are broadcast as in torch.

    It computes with integers if a value is one, so the caller converts those where torch would.
    """
    symbols = [arg for arg in args if isinstance(arg, Symbol)]
    builder, shape = symbols[0].builder, np.broadcast_shapes(*(each.shape for each in symbols))
    values = args[op == "where" :]
    dtype = torch.int64 if any(isinstance(arg, Symbol) and is_integer(arg.dtype) for arg in values) else builder.real
    given = [arg.to(dtype) if isinstance(arg, Symbol) else Symbol.number(builder, arg, dtype) for arg in values]
    given = [each.broadcast(shape) for each in (*args[: op == "where"], *given)]
    repeated = repeated_axes(given)
    given = [each.once_along(repeated) for each in given]
    rows = shared_rows(given)
    node = builder.elementwise(op, *(each.node(rows) for each in given))
    return Symbol.of(builder, node, given[0].shape, rows).broadcast(shape)


def where(flag: Symbol, a: Any, b: Any) -> Symbol:
    return primitive("where", flag, a, b)


def cat(pieces: Sequence[Symbol], axis: int) -> Symbol:
    builder, rows, shape = pieces[0].builder, shared_rows(pieces), list(pieces[0].shape)
    if len(pieces) == 1:
        return pieces[0]
    axis %= len(shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    repeated = repeated_axes(pieces) - {axis}
    own = [1 if each in repeated else size for each, size in enumerate(shape)]
    outer = math.prod(row_shape(own, rows, builder.batch)[:axis])
    node = builder.cat([piece.once_along(repeated).node(rows) for piece in pieces], outer)
    return Symbol.of(builder, node, own, rows).broadcast(shape)


def stack(pieces: Sequence[Symbol], axis: int) -> Symbol:
    return cat([piece.unsqueeze(axis) for piece in pieces], axis)
