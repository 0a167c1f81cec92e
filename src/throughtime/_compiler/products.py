"""Matrix products and lookups of symbols: with a weight, within a row, or summed over the batch into a gradient."""

from typing import Any, NamedTuple

import numpy as np

from .elements import MIXES_ROWS
from .program import Operand, Unsupported, needed_for
from .recording import Ref
from .symbols import Symbol, Total

_MOST_GROUPS = 32  # vectors of one row that each take a product of their own
_MOST_TERMS = 2**16  # of a product that is written out element by element
_WORTH_A_PRODUCT = 32  # columns of a concatenation that are multiplied apart, so that no step waits for them
_NO_IDS = np.zeros(0, int)


class Matrix(NamedTuple):
    """The key of an operand: a two-axis view of a root."""

    ref: Ref


def mm(a: Symbol, b: Symbol) -> Symbol | Total:
    elements = a.elements
    if elements.builder.boundary is not None and _sums_over_rows(a, b):
        return _outer(a, b)
    if b.shared is not None and a.shape[1] > 1:
        return _with_matrix(a, b.shared)
    if a.shared is not None and a.shape[1] > 1:
        return _with_matrix(b.moved(np.transpose), _transposed(a.shared)).moved(np.transpose)
    return bmm(a, b)


def bmm(a: Symbol, b: Symbol) -> Symbol:
    if np.prod(a.shape) * b.shape[-1] > _MOST_TERMS * a.elements.batch:
        raise Unsupported("it multiplies large matrices that differ from row to row")
    return (a.moved(lambda ids: ids[..., None, :]) * b.moved(lambda ids: ids.swapaxes(-1, -2)[..., None, :, :])).sum(-1)


def _sums_over_rows(a: Symbol, b: Symbol) -> bool:
    batch = a.elements.batch
    if batch == 1:  # where a sum over the rows looks like any other axis of length 1
        return (a.shared is None and b.shared is None) or (a.shape[1] == 1 and a.shape[0] > 1 and a.shared is None)
    lines = [
        ids[ids >= 0] % batch
        for ids in ((a.ids[0] if a.shared is None else _NO_IDS), (b.ids[:, 0] if b.shared is None else _NO_IDS))
    ]
    return any((line != line[:1]).any() for line in lines)


def _vectors(*symbols: Symbol) -> tuple[list[list[int]], int]:
    """For symbols of ``[n, ...]`` in which each of the n entries belongs to one row of the batch.

    Returns, for each symbol, a node for each entry of a row, and then the layout of the axis n.
    """
    elements = symbols[0].elements
    count, builder = symbols[0].shape[0], elements.builder
    arrays = [each.ids.reshape(count, -1) for each in symbols]
    inner = elements.layout(*(ids[:, column] for ids in arrays for column in (0, -1)))
    if (groups := count // elements.batch) > _MOST_GROUPS:
        raise Unsupported(f"it multiplies more than {_MOST_GROUPS} vectors of one row by a matrix in one operation")
    found = []
    for ids in arrays:
        width = ids.shape[1]
        by_row = elements.by_row(ids, inner * width)
        if ((by_row % elements.batch != np.arange(elements.batch)[:, None]) & (by_row >= 0)).any():
            raise Unsupported(MIXES_ROWS)
        whole = elements.vector(ids, inner * width)
        found.append([builder.slice(whole, group * width, width) for group in range(groups)])
    return found, inner


def _transposed(ref: Ref) -> Ref:
    return ref._replace(shape=ref.shape[::-1], stride=ref.stride[::-1])


def _part(ref: Ref, axis: int, start: int, size: int) -> Ref:
    shape = (size, ref.shape[1]) if axis == 0 else (ref.shape[0], size)
    return ref._replace(shape=shape, offset=ref.offset + start * ref.stride[axis])


def _product(symbol: Symbol, vector: int, ref: Ref) -> int:
    builder, width = symbol.elements.builder, ref.shape[1]
    transposed = ref.stride[0] == 1 and (ref.stride[1] != 1 or width == 1)
    ref = _transposed(ref) if transposed else ref
    operand = builder.operand(Matrix(ref), Operand("matrix", ref.shape[1], ref.shape[0]))
    return builder.node("product", (vector,), width, (operand, transposed))


def _with_matrix(a: Symbol, ref: Ref) -> Symbol:
    builder, ((vectors,), inner) = a.elements.builder, _vectors(a)
    product = _backward_product if builder.boundary is not None else _forward_product
    node = builder.cat([product(a, vector, ref) for vector in vectors])
    return Symbol(a.elements, (a.shape[0], ref.shape[1]), None, node, inner * ref.shape[1])


def _forward_product(a: Symbol, vector: int, ref: Ref) -> int:
    """``cat([x, h]) @ W`` is split in two, as the part of x can be done for many steps at once."""
    builder = a.elements.builder
    nodes = builder.nodes
    pieces = nodes[vector].args if nodes[vector].op == "cat" else (vector,)
    waits = [any(nodes[i].op == "state" for i in needed_for(nodes, [piece])) for piece in pieces]
    cuts = [i for i in range(1, len(pieces)) if waits[i] != waits[i - 1]]
    early = sum(builder.width(piece) for piece, late in zip(pieces, waits, strict=True) if not late)
    if len(cuts) != 1 or early < _WORTH_A_PRODUCT:
        return _product(a, vector, ref)
    left, right = builder.cat(pieces[: cuts[0]]), builder.cat(pieces[cuts[0] :])
    at = builder.width(left)
    parts = _product(a, left, _part(ref, 0, 0, at)), _product(a, right, _part(ref, 0, at, builder.width(right)))
    return builder.elementwise("add", *parts)


def _backward_product(a: Symbol, vector: int, ref: Ref) -> int:
    """A product of the backward pass, split in two where the forward product was."""
    builder = a.elements.builder
    for at in range(1, ref.shape[1]):
        parts = _part(ref, 1, 0, at), _part(ref, 1, at, ref.shape[1] - at)
        if all(Matrix(part) in builder.operands or Matrix(_transposed(part)) in builder.operands for part in parts):
            return builder.cat([_product(a, vector, part) for part in parts])
    return _product(a, vector, ref)


def _outer(a: Symbol, b: Symbol) -> Total:
    builder, (vectors, _) = a.elements.builder, _vectors(a.moved(np.transpose), b)
    return Total(tuple((builder.summed("outer", pair, a.shape[0]), None) for pair in zip(*vectors, strict=True)))


def embedding(weight: Symbol, indices: Symbol, *_: Any) -> Symbol:
    if weight.shared is None:
        raise Unsupported("it looks up rows of a table that changes from step to step")
    builder, (height, width) = weight.elements.builder, weight.shape
    operand = builder.operand(Matrix(weight.shared), Operand("matrix", width, height))
    (vectors,), inner = _vectors(indices.reshape(-1, 1))
    node = builder.cat([builder.node("lookup", (index,), width, operand) for index in vectors])
    return Symbol(weight.elements, (*indices.shape, width), None, node, inner * width)


def embedding_backward(grad: Symbol, indices: Symbol, height: int, padding: int, by_frequency: bool) -> Total:
    if by_frequency:
        raise Unsupported("scale_grad_by_freq mixes the rows of the batch")
    indices, grad = indices.reshape(-1, 1), grad.reshape(-1, grad.shape[-1])
    vectors, _ = _vectors(indices, grad if padding < 0 else indices.eq(padding).where(0, grad))
    builder = grad.elements.builder
    return Total(tuple((builder.summed("scatter", pair, height), None) for pair in zip(*vectors, strict=True)))
