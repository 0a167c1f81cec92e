"""A program: one step, forward and backward, as a graph of tensor operations.

A node's `shape` is that of one row. Its value has the rows in front, unless it is the same for all of them, so a
program holds no batch size. A step whose rows mix is a program of one row, which holds the whole batch. Whatever is the
same at every step, such as a weight, is an *operand*, given at each call.

| ``op`` | Arguments | ``detail`` | Value |
|---|---|---|---|
| ``x``, ``state``, ``dy``, ``dstate`` | | first column | A tensor of the step's input or entering state, or the cotangent of one that it gives |
| ``start`` | | 0 | Not zero where a sequence starts |
| ``noise`` | | first column | Uniform random numbers in [0, 1), new at each step |
| ``literal`` | | the number, as text | |
| ``positions`` | | | 0, 1, 2, ... |
| ``operand`` | | its index | |
| ``view`` | a | `Strided` | Elements of a, counted in row-major order |
| ``cat`` | any number | n | Each is taken as ``[n, -1]``, and they are joined along the second axis |
| a name in `PRIMITIVES` | of the same shape | | Element by element. A comparison gives 0 or 1 |
| ``cast`` | a | | ``a.to(dtype)`` |
| ``sum``, ``max`` | a | axes | |
| ``product`` | a | (operand, transposed) | ``a @ matrix``, or ``a @ matrix.T`` |
| ``take`` | a, an index | `Indexed` | A view of a, in which each element is moved on by its index |
| ``call`` | any number | `Call` | The results of any ATen operation |
| ``result`` | a call | which one | |
"""  # noqa: E501

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .calls import Call
from .strides import is_dense

# What a program is made for. The replay calls torch's own operations, and the others have formulas for most of them.
Target = Literal["replay", "cpu", "triton"]

COMPARISONS = ("lt", "le", "eq", "ne")
_AS_IN_TORCH = """add sub mul div neg abs maximum minimum copysign floor ceil trunc round fmod pow sqrt hypot exp exp2
expm1 log log2 log10 log1p sigmoid tanh sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh erf erfc"""
# The element-wise operations that every backend has, each with its meaning. All others are written in terms of these.
PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in (*_AS_IN_TORCH.split(), *COMPARISONS)},
    "quotient": functools.partial(torch.div, rounding_mode="trunc"),  # of integers
    "where": lambda flag, a, b: torch.where(flag != 0, a, b),
}
MAPS = {*PRIMITIVES, "cast"}
CHEAP = {
    "add",
    "sub",
    "mul",
    "neg",
    "abs",
    "maximum",
    "minimum",
    "where",
    "cast",
    *COMPARISONS,
}  # one instruction or two
REARRANGING = {"view", "cat"}


class Strided(NamedTuple):
    strides: tuple[int, ...]
    offset: int


class Indexed(NamedTuple):
    """An element lies ``index * scale`` further on than `strides` say. An index should be less than `limit`."""

    strides: tuple[int, ...]
    scale: int
    limit: int


class Node(NamedTuple):
    op: str
    args: tuple[int, ...]  # earlier nodes
    shape: tuple[int, ...]
    dtype: torch.dtype
    detail: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operand(self) -> int | None:
        """The operand that it reads."""
        return self.detail[0] if self.op == "product" else self.detail if self.op == "operand" else None

    @property
    def number(self) -> float | None:
        """The value of a literal."""
        return None if self.op != "literal" else int(self.detail) if is_integer(self.dtype) else float(self.detail)

    @property
    def is_stretch(self) -> bool:
        """Whether it is a view of consecutive elements."""
        return self.op == "view" and is_dense(self.shape, self.detail.strides)


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def columns_for(dtype: torch.dtype, real: torch.dtype) -> int:
    """The columns that an element takes in a buffer of the dtype `real`. An integer is kept as an int64's bits."""
    return 8 // real.itemsize if is_integer(dtype) else 1 + dtype.is_complex


class Operand(NamedTuple):
    """A ``shared`` tensor is the same for all rows, and one of ``rows`` has the batch in front of its shape.

    A ``matrix`` is for products. A ``number`` is a Python number in a tensor, and an ``argument`` of a call, be it a
    tensor or a number, is passed on as it is.
    """

    kind: Literal["shared", "rows", "matrix", "number", "argument"]
    shape: tuple[int, ...]
    dtype: torch.dtype


class Sum(NamedTuple):
    """A part of an operand's gradient, summed over the steps.

    ``total`` sums a node over the rows too, and ``rows`` keeps them apart. ``outer`` sums ``a.T @ b``. ``scatter`` adds
    each vector of its second node to the row of a matrix that its first names. ``call`` sums the results of a call,
    laid end to end.
    """

    kind: Literal["total", "rows", "outer", "scatter", "call"]
    args: tuple[int, ...]
    shape: tuple[int, ...]
    call: Call | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def whole_shape(self, batch: int) -> tuple[int, ...]:
        return (batch, *self.shape) if self.kind == "rows" else self.shape


@dataclass(frozen=True)
class Program:
    """The tensors of its input, state and output lie side by side in buffers of `dtype`, and so do their cotangents."""

    nodes: tuple[Node, ...]
    operands: tuple[Operand, ...]
    dtype: torch.dtype
    inputs: int  # the columns of x and of the noise
    noise: int
    y: tuple[int, ...]  # the node of each tensor of the output, and of the new state
    after: tuple[int, ...]
    faults: tuple[int, ...]  # at most one flag, which is set where torch would raise an error
    boundary: int  # the first node of the backward pass
    dx: tuple[int, ...]  # the nodes of the gradients. A program that only goes forward has none
    dstate: tuple[int, ...]
    sums: tuple[Sum, ...]
    linear: bool  # whether the backward pass is linear in dy and dstate
    activations: tuple[int, ...]  # the tensors of the forward pass that autograd saves
    saved: tuple[int, ...] | None = None  # the nodes on the tape, if that was laid out for another program

    def width(self, index: int) -> int:
        """The columns that a node takes in a buffer."""
        return self.nodes[index].size * columns_for(self.nodes[index].dtype, self.dtype)

    def is_argument(self, index: int) -> bool:
        """Whether a node is an operand that only a call takes, as it is."""
        return self.nodes[index].op == "operand" and self.operands[self.nodes[index].detail].kind == "argument"

    def is_shared(self, index: int) -> bool:
        """Whether a node is an operand that all rows share, or a view of one."""
        op, args, _, _, detail = self.nodes[index]
        return self.is_shared(args[0]) if op == "view" else op == "operand" and self.operands[detail].kind == "shared"

    def side_by_side(self, ends: Sequence[int]) -> list[tuple[int, int]]:
        """Each of these nodes with its first column."""
        return [(index, sum(map(self.width, ends[:position]))) for position, index in enumerate(ends)]

    @functools.cached_property
    def outputs(self) -> int:
        return sum(map(self.width, self.y))

    @functools.cached_property
    def state(self) -> int:
        return sum(map(self.width, self.after))

    @functools.cached_property
    def calls(self) -> list[Call]:
        return [node.detail for node in self.nodes if node.op == "call"] + [s.call for s in self.sums if s.call]

    @functools.cached_property
    def draws(self) -> bool:
        return bool(self.noise) or any(call.draw for call in self.calls)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.nodes, self.operands, self.sums))

    def __hash__(self) -> int:
        return self._hash

    def depending_on(self, *ops: str) -> set[int]:
        """The nodes of these kinds, and all that depend on them."""
        return downstream(self.nodes, (index for index, node in enumerate(self.nodes) if node.op in ops))

    def __str__(self) -> str:
        lines = [
            f"%{i} = {op}({', '.join(f'%{arg}' for arg in args)}) {dtype}{list(shape)} {detail}"
            for i, (op, args, shape, dtype, detail) in enumerate(self.nodes)
        ]
        return "\n".join([*lines, f"y {self.y}, state {self.after}, dx {self.dx}, dstate {self.dstate}, {self.sums}"])


def is_flag(nodes: Sequence[Node], index: int) -> bool:
    """Whether a node is known to hold only 0 and 1."""
    node = nodes[index]
    passes_on = node.op in ("view", "cast") and is_flag(nodes, node.args[0])
    return passes_on or node.op in COMPARISONS or node.dtype is torch.bool


def needed_for(nodes: Sequence[Any], wanted: Iterable[int], known: Iterable[int] = ()) -> list[int]:
    """In order, the nodes that must be evaluated to get `wanted` from those that are `known`."""
    stop = set(known)
    found = set(wanted) - stop
    todo = list(found)
    while todo:
        new = set(nodes[todo.pop()].args) - found - stop
        found |= new
        todo += new
    return sorted(found)


def downstream(nodes: Sequence[Node], first: Iterable[int]) -> set[int]:
    """These nodes, and all that depend on them."""
    found = set(first)
    for index, node in enumerate(nodes):
        if not found.isdisjoint(node.args):
            found.add(index)
    return found


class Failed(Exception):
    """A program has met values for which torch may raise an error. Running its steps as written will show."""
