"""The nodes of a program as torch operations: some of them at once, and a recurrence over time.

A value has the shape of its node, after leading axes that broadcast: none, ``[batch]``, or ``[steps, batch]``.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ir.calls import Call, Empty, Input, broadcasts
from ..._ir.packing import as_columns, from_columns
from ..._ir.program import COMPARISONS, PRIMITIVES, Node, Program, downstream, needed_for
from ..._ir.strides import extent, is_dense

Operands = Sequence[Any]
Values = dict[int, Any]  # by node


class Replay(NamedTuple):
    """A program, with its operands in one call."""

    program: Program
    operands: Operands
    like: Tensor  # for the device
    batch: int

    def evaluate(self, order: Iterable[int], values: Values) -> None:
        """Add the nodes in `order` to `values`."""
        functions = _functions_of(self.program)
        for index in order:
            values[index] = functions[index](values, self)

    def unpacked(self, places: Iterable[tuple[int, int]], packed: Tensor) -> Values:
        """The values of nodes, each of which lies at a column of a buffer."""
        program, found = self.program, {}
        for index, column in places:
            node = program.nodes[index]
            found[index] = from_columns(packed.narrow(-1, column, program.width(index)), node.shape, node.dtype)
        return found

    def given(self, op: str, packed: Tensor) -> Values:
        """The values of the nodes of this kind, from their buffer."""
        return self.unpacked(_places_of(self.program, op), packed)

    def columns(self, index: int, value: Tensor, leading: Sequence[int]) -> Tensor:
        return as_columns(self.spread(index, value, leading), leading, self.program.dtype)

    def packed(self, ends: Sequence[int], values: Sequence[Tensor], leading: Sequence[int]) -> Tensor:
        """The values of these nodes side by side, in new memory."""
        return torch.cat([self.columns(*pair, leading) for pair in zip(ends, values, strict=True)], -1)

    def spread(self, index: int, value: Tensor, leading: Sequence[int]) -> Tensor:
        shape = *leading, *self.program.nodes[index].shape
        return value if value.shape == shape else value.expand(shape)

    def is_timed(self, index: int, value: Any) -> bool:
        node = self.program.nodes[index]
        return node.op not in ("operand", "call") and value.ndim == 2 + len(node.shape)


@functools.lru_cache(1024)
def _places_of(program: Program, op: str) -> list[tuple[int, int]]:
    return [(index, node.detail) for index, node in enumerate(program.nodes) if node.op == op]


Function = Callable[[Values, Replay], Any]


@functools.lru_cache(256)
def _functions_of(program: Program) -> list[Function]:
    return [_function(program.nodes, index) for index in range(len(program.nodes))]


def _function(nodes: Sequence[Node], index: int) -> Function:
    op, args, shape, dtype, detail = node = nodes[index]
    first = args[0] if args else 0
    if op in PRIMITIVES:
        compute = PRIMITIVES[op]
        if op in COMPARISONS:
            return lambda values, _: compute(*[values[arg] for arg in args]).to(dtype)
        if len(args) == 2:
            second = args[1]
            return lambda values, _: compute(values[first], values[second])
        return lambda values, _: compute(*[values[arg] for arg in args])
    match op:
        case "literal":
            number: Any = node.number
            return lambda _, replay: replay.like.new_full((), number, dtype=dtype).expand(shape)
        case "positions":
            return lambda _, replay: torch.arange(node.size, dtype=dtype, device=replay.like.device)
        case "operand":
            return lambda _, replay: replay.operands[detail]
        case "cast":
            return lambda values, _: values[first].to(dtype)
        case "view" | "cat":
            move = rearranging(nodes, index)
            return lambda values, _: move(*[values[arg] for arg in args])
        case "sum" | "max":
            axes, reduce = [axis - len(nodes[first].shape) for axis in detail], torch.sum if op == "sum" else torch.amax
            return lambda values, _: reduce(values[first], axes)
        case "product":
            multiply = F.linear if detail[1] else torch.matmul
            return lambda values, replay: multiply(values[first], replay.operands[detail[0]])
        case "take":
            return lambda values, _: _take(node, nodes[first], values[first], values[args[1]])
        case "call":
            return _direct(nodes, node) or _folding(nodes, index)
    return lambda values, _: values[first][detail]


def rearranging(nodes: Sequence[Node], index: int) -> Callable[..., Tensor]:
    """A ``view`` or a ``cat``, as a function of its arguments' values."""
    op, args, shape, _, detail = nodes[index]
    ranks = [len(nodes[arg].shape) for arg in args]
    if op == "cat":
        grid, sizes = shape[:-1], [nodes[arg].size // detail for arg in args]

        fits = all(nodes[arg].shape == (*grid, size) for arg, size in zip(args, sizes, strict=True))

        def cat(*values: Tensor) -> Tensor:
            if fits and len({value.ndim for value in values}) == 1:
                return torch.cat(values, -1)
            leadings = [value.shape[: value.ndim - rank] for value, rank in zip(values, ranks, strict=True)]
            leading, pieces = max(leadings, key=len), []
            for value, own, size in zip(values, leadings, sizes, strict=True):
                value = value if value.shape[len(own) :] == (*grid, size) else value.reshape(*own, *grid, size)
                pieces.append(value if own == leading else value.expand(*leading, *grid, size))
            return torch.cat(pieces, -1)

        return cat
    (rank,) = ranks
    strides, offset = tuple(map(abs, detail.strides)), extent(zip(shape, detail.strides, strict=True), detail.offset)[0]
    flipped = [axis - len(shape) for axis, stride in enumerate(detail.strides) if stride < 0]

    @functools.lru_cache(8)
    def geometry(size: torch.Size, own: tuple[int, ...]) -> tuple[Any, Any] | None:
        """The view of a value, or None if each row of that must be made contiguous first."""
        count = len(size) - rank
        if not is_dense(size[count:], own[count:]):
            return None
        return (*size[:count], *shape), (*own[:count], *strides)

    def view(value: Tensor) -> Tensor:
        if (found := geometry(value.shape, value.stride())) is None:
            return view(value.contiguous())
        value = value.as_strided(*found, value.storage_offset() + offset) if offset else value.as_strided(*found)
        return value.flip(flipped) if flipped else value

    return view


def _take(node: Node, source: Node, table: Tensor, index: Tensor) -> Tensor:
    strides, scale, limit = node.detail
    places = torch.arange(source.size, device=table.device).as_strided(node.shape, strides)
    places = places + index.clamp(0, limit - 1) * scale
    own, theirs = table.shape[: table.ndim - len(source.shape)], places.shape[: places.ndim - len(node.shape)]
    leading = max(own, theirs, key=len)
    flat = table.reshape(*own, -1).expand(*leading, -1)
    return flat.gather(-1, places.reshape(*theirs, -1).expand(*leading, -1)).view((*leading, *node.shape))


def _direct(nodes: Sequence[Node], node: Node) -> Function | None:
    """For an element-wise call whose tensors have the shapes of their nodes, so that leading axes simply broadcast."""
    call: Call = node.detail
    pairs = [(form, nodes[arg]) for form, arg in zip(call.inputs, node.args, strict=True) if form is not None]
    slots = [
        (at, node.args[each.position]) for at, each in enumerate(call.args) if type(each) is Input and not each.written
    ]
    (position, result), *others = call.results
    alike = all(form.shape[1:] == own.shape and form.dtype is own.dtype for form, own in pairs)
    plain = len(slots) == len(node.args) and not (position or others or call.draw or result.dtype.is_complex)
    plain = plain and not any(type(each) is Empty for each in call.args)
    shapes = {each.shape for each in nodes if each.op == "result" and nodes[each.args[0]] is node}
    if not (call.element_wise and alike and plain and shapes == {result.shape[1:]}):
        return None
    run, template, kwargs, dtype = call.kernel, list(call.args), call.kwargs, result.dtype
    varying = [at for at, _ in slots if call.inputs[template[at].position] is not None]
    spread = [] if broadcasts(call.func) or len(varying) < 2 else varying

    def direct(values: Values, _: Replay) -> Any:
        args = template.copy()
        for at, arg in slots:
            args[at] = values[arg]
        if spread:
            for at, value in zip(spread, torch.broadcast_tensors(*[args[at] for at in spread]), strict=True):
                args[at] = value
        found = run(*args, **kwargs)
        found = found if type(found) is Tensor else found[0]
        return (found if found.dtype is dtype else found.to(dtype),)

    return direct


def _folding(nodes: Sequence[Node], index: int) -> Function:
    """For any call. All leading axes become its rows."""
    call, args = nodes[index].detail, nodes[index].args
    shapes = result_shapes(nodes, index)
    ranks = [(at, len(nodes[arg].shape)) for at, arg in enumerate(args) if call.inputs[at] is not None]

    def folding(values: Values, replay: Replay) -> Any:
        given, leading = [values[arg] for arg in args], (replay.batch,)
        if all([given[at].ndim == 1 + rank for at, rank in ranks]):  # noqa: C419
            return call(given, replay.batch, shapes)
        for at, rank in ranks:
            if given[at].ndim == 2 + rank:
                leading = given[at].shape[:2]
        count = math.prod(leading)
        for at, rank in ranks:
            if len(leading) > 1 or given[at].ndim == rank:
                given[at] = replay.spread(args[at], given[at], leading).reshape(count, -1)
        found = call(given, count, shapes)
        return found if len(leading) == 1 else [each.unflatten(0, leading) for each in found]

    return folding


def result_shapes(nodes: Sequence[Node], call: int) -> list[tuple[int, ...]]:
    """For each result of a call, the shape of its node. One that nothing uses is flat."""
    used = {node.detail: node.shape for node in nodes[call:] if node.op == "result" and node.args == (call,)}
    return [used.get(position, (-1,)) for position in range(len(nodes[call].detail.results))]


class _Split(NamedTuple):
    """The nodes of a recurrence that are evaluated before its loop, in it and after it."""

    before: list[int]
    loop: list[int]
    after: list[int]
    entering: list[tuple[int, int]]  # each node of the entering state, with its position in the state
    read: set[int]  # what the loop reads from before it
    stacked: set[int]  # what is needed of it afterwards


@functools.lru_cache(1024)
def _split(program: Program, op: str, wanted: frozenset[int], known: frozenset[int]) -> _Split:
    nodes, ends = program.nodes, program.after if op == "state" else program.dstate
    order, columns = needed_for(nodes, [*ends, *wanted], known), [at for _, at in program.side_by_side(ends)]
    entering = [(index, columns.index(nodes[index].detail)) for index in order if nodes[index].op == op]
    drawing = [index for index in order if nodes[index].op == "call" and nodes[index].detail.draw]
    later = downstream(nodes, [*dict(entering), *drawing]).intersection(order)
    loop = later.intersection(needed_for(nodes, [*ends, *drawing], known))
    loop |= {index for index in later if nodes[index].op == "result" and nodes[index].args[0] in loop}
    after = later - loop - dict(entering).keys()
    return _Split(
        before=[index for index in order if index not in later],
        loop=sorted(loop - dict(entering).keys()),
        after=sorted(after),
        entering=entering,
        read={*ends, *(arg for index in loop for arg in nodes[index].args)} - later,
        stacked={*wanted, *(arg for index in after for arg in nodes[index].args)} & (later - after),
    )


def scan(
    replay: Replay,
    op: str,
    state: Tensor,
    values: Values,
    wanted: Collection[int],
    steps: range,
    live: Tensor | None,
    padded: Collection[int],
    into: Values | None = None,
) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
    """Add the `wanted` nodes of all steps to `values`. Returns the last state, and each tensor's entering ones.

    `op` names the nodes of the state. The loop holds only what lies between them and the next state: all else is
    computed for all steps at once, before it or after it. At the `padded` steps, rows that are not `live` keep their
    state. The steps of a node that has a tensor in `into` are stacked there.
    """
    program, rows = replay.program, (replay.batch,)
    ends, split = (
        program.after if op == "state" else program.dstate,
        _split(program, op, frozenset(wanted), frozenset(values)),
    )
    replay.evaluate(split.before, values)
    timed = [(index, values[index].unbind()) for index in split.read if replay.is_timed(index, values[index])]
    own, series = {index: values[index] for index in split.read}, {index: list[Tensor]() for index in split.stacked}
    carried = [replay.unpacked([place], state)[place[0]] for place in program.side_by_side(ends)]
    functions, states = _functions_of(program), []
    loop = [(index, functions[index]) for index in split.loop]
    spreads = not split.read.isdisjoint(ends)
    for t in steps:
        for index, each in timed:
            own[index] = each[t]
        for index, position in split.entering:
            own[index] = carried[position]
        for index, function in loop:
            own[index] = function(own, replay)
        for index, found in series.items():
            found.append(own[index])
        states.append(carried)
        new = [own[end] for end in ends]
        if spreads:
            new = [replay.spread(end, each, rows) for end, each in zip(ends, new, strict=True)]
        if live is not None and t in padded:
            new = [torch.where(along(live[t], ours), ours, old) for ours, old in zip(new, carried, strict=True)]
        carried = new
    for index, found in series.items():
        values[index] = torch.stack(found[:: steps.step], out=(into or {}).get(index))
    replay.evaluate(split.after, values)
    return replay.packed(ends, carried, rows), list(zip(*states, strict=True))


def along(flags: Tensor, value: Tensor) -> Tensor:
    """Flags for the leading axes of a value, shaped to broadcast with it."""
    return flags.view((*flags.shape, *[1] * (value.ndim - flags.ndim)))
