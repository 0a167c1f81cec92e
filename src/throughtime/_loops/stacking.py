"""Splits the outputs of many turns into the entries of a list, and joins those again at the cost of one tensor.

The gradient that autograd sees at an entry lacks what comes back through the later turns, and that at the last state
lacks the rest of its own turn. So all results leave through one node, which refuses to show those gradients.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd.attach import Cotangents, bare_apply
from .._nest import Nest, leaves, refill, tree_map
from .._torch_private import asked_edges, before_tensor_hooks, version_of
from .layouts import Layout, laid_out

_JOINS = {id(torch.stack): True, id(torch.cat): False, id(torch.concat): False, id(torch.concatenate): False}
_unbind_copy: Any = torch.unbind_copy  # torch's type stub wrongly says that it returns None
_ONE_TURN = (
    "{} needs the gradient at a result of one turn of a compiled loop. That would miss what comes back from its other "
    "uses, because all turns are one node of the graph. Run this call without tt.compile."
)

# By the id of the first entry, for as long as that lives: weak references to the entries, and the tensor of them all.
_blocks: dict[int, tuple[list[Any], Tensor]] = {}


def place_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for tensors that are the same elements of the same memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class Column(NamedTuple):
    """One tensor of the output, for all turns."""

    like: Tensor  # that of the watched turn
    block: Tensor
    layout: Layout
    unused: set[int]  # where a backward pass notes the turns whose entries get no gradient


def split(
    columns: list[Column], like: list[Nest], turns: range, others: Nest, guards: bool
) -> tuple[list[list[Nest]], Nest]:
    """For each of `like`, the entries of all turns. Also their other results, to be used from now on.

    Entries share their memory where those of `like` do. If it `guards` the others, their gradient is hidden too.
    """
    columns = sorted(columns, key=lambda each: each.like.requires_grad)
    sources = {place_of(each.like): each for each in columns}
    parts, others = _parts([*sources.values()], turns, others, guards)
    found = {id(each.like): entries for each, entries in zip(sources.values(), parts, strict=True)}
    for own, *_ in columns:
        if id(own) not in found:
            found[id(own)] = [*map(Tensor.detach, found[id(sources[place_of(own)].like)])]
    return [_rows(form, [found[id(own)] for own in leaves(form)], len(turns)) for form in like], others


def _rows(form: Nest, columns: list[Sequence[Tensor]], count: int) -> list[Nest]:
    if isinstance(form, Tensor):
        return list(columns[0])
    rows = list(zip(*columns, strict=True)) if columns else [()] * count
    flat = type(form) is tuple and all(isinstance(each, Tensor) for each in form)
    return list(rows) if flat else [refill(form, row) for row in rows]


def _parts(columns: list[Column], turns: range, others: Nest, guards: bool) -> tuple[list[Sequence[Tensor]], Nest]:
    blocks, references = [laid_out(each.block.contiguous(), each.layout) for each in columns], list[Any]()
    learning = [at for at, each in enumerate(blocks) if each.requires_grad]
    passing = {id(each): each for each in leaves(others) if each.requires_grad}
    made: dict[int, tuple[Tensor, Sequence[Tensor]]] = {}
    if hidden := [blocks[at] for at in learning] or [*passing.values()][:guards]:  # the guard hooks the first of these
        results = _apply((turns, [columns[at].unused for at in learning]), *hidden, *passing.values())
        first, count = len(hidden) + len(passing), len(turns)
        for number, at in enumerate(learning):
            made[at] = results[number], results[first + number * count : first + (number + 1) * count]
        passed = dict(zip(passing, results[len(hidden) : first], strict=True))
        others = tree_map(lambda each: passed.get(id(each), each), others)
        references += map(weakref.ref, passed.values() if guards else ())
        _guard(results[0], len(hidden) if guards else first, references)
    found = [made.get(at) or (each, _unbound(each)) for at, each in enumerate(blocks)]
    for block, entries in found:
        joinable = block.is_contiguous() and block.numel() and not block.is_inference()
        references += _remember(block, entries) if joinable else map(weakref.ref, entries)
    return [entries for _, entries in found], others


def _remember(block: Tensor, entries: Sequence[Tensor]) -> list[Any]:
    key = id(entries[0])
    references = [weakref.ref(entries[0], lambda _: _blocks.pop(key, None)), *map(weakref.ref, entries[1:])]
    _blocks[key] = references, block
    return references


def _unbound(block: Tensor) -> Sequence[Tensor]:
    """Autograd forbids writing to the views that ``unbind`` gives. These parts may be written to, as in a loop."""
    if not block.is_contiguous():
        parts = block.as_strided((block.numel(),), (1,)).unsafe_split(block.stride(0))
        return [each.as_strided(block.shape[1:], block.stride()[1:]).detach() for each in parts]
    has_rows = block.ndim > 1 and block.numel()
    entries: Any = block.flatten(0, 1).unsafe_split(block.shape[1]) if has_rows else _unbind_copy(block)
    return entries


class _Turns(torch.autograd.Function):
    """Passes on all its tensors, and then gives the entries of one of them for each set of unused turns."""

    @staticmethod
    def forward(ctx: Any, job: tuple[range, list[set[int]]], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.given, (ctx.turns, ctx.unused) = len(tensors), job
        whole = [*map(Tensor.detach, tensors)]
        return *whole, *chain.from_iterable(map(_unbound, whole[: len(ctx.unused)]))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Cotangents:
        found, entries, count = list(cotangents[: ctx.given]), cotangents[ctx.given :], len(ctx.turns)
        for at, unused in enumerate(ctx.unused):
            own: Any = entries[at * count : (at + 1) * count]
            unused.clear()
            if not all(map(operator.is_, own, repeat(None))):
                if (whole := found[at]) is None:
                    unused.update(turn for turn, each in zip(ctx.turns, own, strict=True) if each is None)
                zeros = torch.zeros_like(next(each for each in own if each is not None))
                stacked = torch.stack([zeros if each is None else each for each in own])
                found[at] = stacked if whole is None else whole + stacked
        return None, *found


_apply = bare_apply(_Turns)


def _guard(result: Tensor, first: int, references: list[Any]) -> None:
    """Refuse to show the gradient at the outputs of `result`'s node from `first` on."""
    node = weakref.ref(result.grad_fn)

    def check_pass(_: Tensor | None) -> None:
        if any(each is node() and number >= first for each, number in asked_edges()):
            raise RuntimeError(_ONE_TURN.format("This backward pass"))
        if any(each is not None and each.retains_grad for each in map(operator.call, references)):
            raise RuntimeError(_ONE_TURN.format("retain_grad()"))

    def check_hook(tensor: Any) -> None:
        if tensor.output_nr >= first:
            raise RuntimeError(_ONE_TURN.format("This hook"))

    result.register_hook(check_pass)  # unlike a node's hook, it also runs in a pass that ends at the node
    before_tensor_hooks(result.grad_fn, check_hook)


def joining(function: Any) -> Any:
    """What to call in place of a function with a name such as ``stack``."""
    return partial(_joined, function) if _blocks and id(function) in _JOINS else function


def _joined(function: Callable[..., Tensor], tensors: Any, *args: Any, **kwargs: Any) -> Tensor:
    dim, *extra = *args, *kwargs.values(), 0
    usual = type(tensors) in (list, tuple) and type(dim) is int and len(extra) < 2 and kwargs.keys() <= {"dim", "axis"}
    if usual and (pieces := _pieces(tensors, dim, _JOINS[id(function)])) is not None:
        return torch.cat(pieces, dim)
    return function(tensors, *args, **kwargs)


def _pieces(tensors: Sequence[Any], dim: int, stacks: bool) -> list[Tensor] | None:
    """What to concatenate along `dim`. None if that would save nothing, or if torch should raise an error."""
    runs: list[Any] = []
    done = 0
    for at in [at for at, key in enumerate(map(id, tensors)) if key in _blocks]:
        references, block = _blocks[id(tensors[at])]
        own = tensors[at : at + len(references)]
        same = len(own) == len(references) and all(map(operator.is_, own, map(operator.call, references)))
        if same and not any(map(version_of, own)) and _are_parts(own, block):
            runs.append((tensors[done:at], block))
            done = at + len(own)
    if not runs:
        return None
    runs.append((tensors[done:], None))
    shape = runs[0][1].shape[1:]
    alike = [each for others, block in runs for each in (*others, *(() if block is None else block[:1].detach()))]
    if not all(type(each) is Tensor and each.shape == shape for each in alike):
        return None
    if not -len(shape) - stacks <= dim < len(shape) + stacks:
        return None
    dim, pieces = dim % (len(shape) + stacks), list[Tensor]()
    for others, block in runs:
        pieces += [each.unsqueeze(dim) for each in others] if stacks else others
        if block is not None:
            pieces.append(block.movedim(0, dim) if stacks else block.movedim(0, dim).flatten(dim, dim + 1))
    return pieces


def _are_parts(entries: Sequence[Tensor], block: Tensor) -> bool:
    """Whether the entries have neither been detached nor given other data, which their versions do not show."""
    if {*map(operator.attrgetter("requires_grad"), entries)} != {block.requires_grad}:
        return False
    first, size = block.data_ptr(), block.nbytes // len(block)
    if block.ndim == 1:
        return [*map(Tensor.item, entries)] == block.tolist()
    return [*map(Tensor.data_ptr, entries)] == [*range(first, first + block.nbytes, size)]
