"""Matrix products and convolutions: with a weight, within a row, or summed over the rows into a gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..._record.recording import Ref
from ..program import Operand, Sum
from ..strides import Rows, dense_strides
from .moves import padded
from .symbols import Mixing, NoFormula, Reduction, Symbol, cat, shared_rows, summed

_WORTH_A_PRODUCT = 32  # columns of a concatenation that are multiplied apart, so that no step waits for them
_THIN = 4  # up to this many rows or columns, a matrix is multiplied element by element
_MOST_TERMS = 2**21  # of one row's product or convolution in generated code. Torch's code for more is faster
_THREADS_A_ROW = 4  # with two for a row, torch's product was measured to be the slower one
_LARGE = 2**19  # elements of a matrix that outgrows a core's own caches


def _is_left_to_torch(matrix: int, vectors: int, a: Symbol) -> bool:
    """Whether torch's product is faster, for so many elements and vectors of all rows.

    Each thread of a kernel streams the whole matrix past its own rows, where torch shares it out among its threads.
    """
    idle = torch.get_num_threads() >= _THREADS_A_ROW * a.builder.batch and matrix * vectors >= _LARGE * min(vectors, 8)
    return a.builder.target == "cpu" and idle


def mm(a: Symbol, b: Symbol) -> Reduction:
    (height, depth), width = a.shape, b.shape[1]

    def now() -> Symbol:
        if (ref := b.ref) is not None and not (b.repeats(0) and b.repeats(1)):
            return _with_matrix(a, b, ref)
        if (ref := (flipped := a.permute(1, 0)).ref) is not None and not (a.repeats(0) and a.repeats(1)):
            return _with_matrix(b.permute(1, 0), flipped, ref).permute(1, 0)
        return bmm(a, b).now()

    def over_steps() -> Symbol:
        left, builder = a.permute(1, 0), a.builder
        rows = shared_rows([left, b])
        if (rows is None or rows.axis) if builder.batch > 1 else (a.ref or b.ref) and depth > 1:
            return now().over_steps()
        if _is_left_to_torch(height * width, depth, a):
            raise NoFormula
        if builder.target == "cpu" and min(height, width) <= _THIN < depth // builder.batch:
            return bmm(a, b).over_steps()
        return summed(builder, Sum("outer", (left.node(rows), b.node(rows)), (height, width)), (height, width))

    return Reduction(now, over_steps)


def check_terms(a: Symbol, b: Symbol) -> None:
    """Raise `NoFormula` unless this product should be written out element by element."""
    large = math.prod(a.shape) * b.shape[-1] > _MOST_TERMS * a.builder.batch
    if a.builder.target == "replay" or (large and min(*a.shape[-2:], b.shape[-1]) > _THIN):
        raise NoFormula


def bmm(a: Symbol, b: Symbol) -> Reduction:
    """Also for matrices with no leading axis."""

    def terms() -> Symbol:
        check_terms(a, b)
        return a.unsqueeze(-1) * b.unsqueeze(-3)

    def now() -> Symbol:
        if a.rank == 3 and b.ref is not None and b.repeats(0):
            return mm(a.reshape(-1, a.shape[2]), b.select(0, 0)).now().reshape(*a.shape[:2], -1)
        return terms().sum(-2)

    return Reduction(now, lambda: terms().total(-2).over_steps())


def _with_matrix(a: Symbol, b: Symbol, ref: Ref) -> Symbol:
    builder, rows, (vectors, depth), width = a.builder, a.rows, a.shape, b.shape[1]
    if rows is not None and rows.axis:
        raise Mixing
    if _is_left_to_torch(depth * width, vectors, a):
        raise NoFormula
    scattered = width > _THIN**2 and ref.stride[1] > 2  # a product packs such columns side by side
    if builder.target == "cpu" and min(depth, width) <= _THIN and not scattered:
        return (a.unsqueeze(-1) * b.unsqueeze(0)).sum(1)
    # ``cat([x, h]) @ W`` is split in two, as the part of x can be done for many steps at once. So is its gradient.
    if builder.boundary is None and (cut := _cut_of(a)):
        builder.cuts[_transposed(ref)] = cut
        parts = [(0, cut), (cut, depth - cut)]
        first, second = (_product(a.narrow(1, *part), b.narrow(0, *part), rows) for part in parts)
        return first + second
    if cut := builder.boundary is not None and builder.cuts.get(ref, 0):
        return cat([_product(a, b.narrow(1, *part), rows) for part in ((0, cut), (cut, width - cut))], 1)
    return _product(a, b, rows)


def _cut_of(a: Symbol) -> int:
    """The column at which vectors change between waiting for the state and not waiting, if there is just one."""
    builder = a.builder
    node = builder.nodes[builder.unshaped(a.node(a.rows))]
    if node.op != "cat" or node.size != node.detail * a.shape[1]:
        return 0
    widths = [builder.nodes[piece].size // node.detail for piece in node.args]
    waits = [piece in builder.late for piece in node.args]
    cuts = [i for i in range(1, len(waits)) if waits[i] != waits[i - 1]]
    early = sum(width for width, late in zip(widths, waits, strict=True) if not late)
    return sum(widths[: cuts[0]]) if len(cuts) == 1 and early >= _WORTH_A_PRODUCT else 0


def _transposed(ref: Ref) -> Ref:
    return ref._replace(shape=ref.shape[::-1], stride=ref.stride[::-1])


def _product(a: Symbol, b: Symbol, rows: Rows | None) -> Symbol:
    builder, ref, vectors = a.builder, b.ref, a.node(rows)
    assert ref is not None
    transposed = ref.stride[0] == 1 and (ref.stride[1] != 1 or ref.shape[1] == 1)
    ref = _transposed(ref) if transposed else ref
    operand = builder.operand(ref, Operand("matrix", ref.shape, builder.real))
    shape = *builder.nodes[vectors].shape[:-1], b.shape[1]
    node = builder.node("product", (vectors,), shape, builder.real, (operand, transposed))
    return Symbol.of(builder, node, (a.shape[0], b.shape[1]), rows)


def added(base: Symbol, product: Reduction, beta: float, alpha: float) -> Symbol:
    scaled = product.now() if alpha == 1 else alpha * product.now()
    if isinstance(beta, Symbol):  # if it is zero, torch ignores NaN in the base
        raise NoFormula
    return scaled if beta == 0 else scaled + (base if beta == 1 else beta * base)


def mv(matrix: Symbol, vector: Symbol) -> Reduction:
    return mm(matrix, vector.unsqueeze(1))


# Convolutions. They are sums over views of the padded input.


def _check_small(output: int, weight: Symbol, transposed: bool) -> None:
    terms = output * math.prod(weight.shape[1:]) // weight.builder.batch
    if transposed or weight.builder.target != "cpu" or (terms > _MOST_TERMS and weight.shape[1] > _THIN):
        raise NoFormula


def _patches(x: Symbol, window: Sequence[int], stride: Any, padding: Any, dilation: Any, groups: int) -> Symbol:
    """``[batch, groups, 1, channels of a group, *positions, *window]``"""
    for axis, amount in enumerate(padding, 2):
        x = padded(x, axis, amount, amount)
    (batch, channels, *sizes), (row, channel, *steps) = x.shape, dense_strides(x.shape)
    counts = [(n - d * (k - 1) - 1) // s + 1 for n, k, s, d in zip(sizes, window, stride, dilation, strict=True)]
    strides = [step * each for factors in (stride, dilation) for step, each in zip(steps, factors, strict=True)]
    shape = batch, groups, 1, channels // groups, *counts, *window
    return x.viewed(shape, (row, channel * channels // groups, 0, channel, *strides))


def _for_each_axis(weight: Symbol, *settings: Sequence[int]) -> list[Sequence[int]]:
    return [each if len(each) > 1 else [*each] * (weight.rank - 2) for each in settings]


def convolution(x: Symbol, weight: Symbol, bias: Symbol | None, *rest: Any) -> Symbol:
    (transposed, _, groups), (outputs, inputs, *window) = rest[3:], weight.shape
    stride, padding, dilation = _for_each_axis(weight, *rest[:3])
    _check_small(math.prod(x.shape) // x.shape[1] * outputs // math.prod(stride), weight, transposed)
    patches, rank = _patches(x, window, stride, padding, dilation, groups), len(window)
    terms = patches * weight.reshape(groups, outputs // groups, inputs, *[1] * rank, *window)
    found = terms.sum([3, *range(-rank, 0)]).reshape(x.shape[0], outputs, *patches.shape[4 : 4 + rank])
    return found if bias is None else found + bias.reshape(-1, *[1] * rank)


def convolution_backward(g: Symbol, x: Symbol, weight: Symbol, _: Any, *rest: Any) -> tuple[Any, ...]:
    (transposed, _, groups, want), (outputs, inputs, *window) = rest[3:], weight.shape
    (stride, padding, dilation), rank = _for_each_axis(weight, *rest[:3]), len(window)
    _check_small(math.prod(g.shape), weight, transposed or (want[0] and max(stride) > 1))
    dx = None
    if want[0]:
        turned = weight.reshape(groups, -1, inputs, *window).movedim(2, 1).reshape(-1, outputs // groups, *window)
        for axis in range(2, 2 + rank):
            turned = turned.flip(axis)
        wider = [d * (k - 1) - p for d, k, p in zip(dilation, window, padding, strict=True)]
        dx = convolution(g, turned, None, stride, wider, dilation, False, None, groups)
    spread = g.reshape(g.shape[0], groups, -1, 1, *g.shape[2:], *[1] * rank)
    terms = spread * _patches(x, window, stride, padding, dilation, groups) if want[1] else None
    dweight = None if terms is None else terms.total([0, *range(4, 4 + rank)])
    return dx, dweight, g.total([0, *range(2, g.rank)]) if want[2] else None
