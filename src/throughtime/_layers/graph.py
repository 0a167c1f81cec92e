"""Runs a user's function on a private autograd graph, which can be pulled apart from the caller's.

Whatever the function uses is found from the graph itself, so closures and tied weights need no declaring.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from .._memory.budget import Cost
from .._nest import Nest, leaves, nbytes, refill, tree_map
from .attach import Cotangents, Gradients
from .eager import repeatable
from .watch import Meter, Watch, address

NODE_BYTES = 1024  # an autograd node with its saved tensors' headers, rounded up

_HIDDEN_STATE = (
    "A gradient reached a tensor that a layer kept from an earlier step outside its state, as an attribute or a "
    "buffer. A window or a memory bound cannot follow that path. Return the tensor as part of the cell's state."
)


class Saved:
    """A tensor that autograd keeps. Saving through hooks turns off autograd's check for writes, so this has its own."""

    __slots__ = ("tensor", "version", "weight", "weight_layout")

    def __init__(self, tensor: Tensor, weight: Tensor | None = None) -> None:
        self.tensor = tensor.detach()
        self.version = tensor._version
        self.weight = weight  # set if the tensor is a weight or a view of one, to be read as it is when pulled
        if weight is not None:
            self.weight_layout = (address(weight), weight.stride(), weight.storage_offset())

    def put(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, tensor._version

    def get(self) -> Tensor:
        tensor, weight = self.tensor, self.weight
        if weight is None:
            if tensor._version != self.version:
                raise RuntimeError(
                    f"A tensor of shape {list(tensor.shape)} that is needed for gradient computation has been modified "
                    "by an inplace operation. Write to a clone, and step the optimizer only after backward."
                )
            return tensor
        storage, stride, offset = self.weight_layout
        if (address(weight), weight.storage_offset()) == (storage, offset):
            return tensor
        # `weight.data = ...` has moved the weight, and left this view on the old values.
        moved = torch.empty_strided(weight.shape, stride, dtype=weight.dtype, device=weight.device).copy_(weight)
        return moved.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - offset)


@dataclass(frozen=True, slots=True)
class Graph:
    """The private graph of one evaluation."""

    inputs: list[Tensor | None]  # for each tensor of the arguments; None where no gradient is wanted
    outputs: list[Tensor]
    sources: list[tuple[Tensor, Tensor]]  # each outer tensor that needs a gradient, and its leaf in this graph
    saved: list[Saved]  # in the order of saving; filled for lasting graphs only
    nodes: tuple[type, ...]  # the kind of each node, in a fixed order
    compiled: bool  # whether `torch.compile` made some of them

    def pull(
        self, cotangents: Cotangents, into: Gradients | None, retain: bool = True, first: int = 0
    ) -> list[Tensor | None]:
        """The gradients of the inputs from `first` on. Those of the sources are added to `into`, if given."""
        pairs = zip(self.outputs, cotangents, strict=True)
        live = [
            (output, given.to(output.dtype)) for output, given in pairs if given is not None and output.requires_grad
        ]
        inputs = self.inputs[first:]
        sources = [] if into is None else [pair for pair in self.sources if pair[1].requires_grad]
        wanted = [tensor for tensor in inputs if tensor is not None] + [leaf for _, leaf in sources]
        if not live or not wanted:
            return [None] * len(inputs)
        outputs, given = zip(*live, strict=True)
        hooked = [leaf for _, leaf in sources if leaf._backward_hooks]
        with _hooks_muted(hooked), repeatable() if self.compiled else nullcontext():
            found = iter(torch.autograd.grad(outputs, wanted, given, retain_graph=retain, allow_unused=True))
        result = [None if tensor is None else next(found) for tensor in inputs]
        if into is not None:
            for (source, _), gradient in zip(sources, found, strict=True):
                into.add(source, gradient)
        return result

    def cut(self) -> "Graph":
        """This graph without the sources that have a graph of their own."""
        kept = [(source, leaf) for source, leaf in self.sources if source is leaf]
        return self if len(kept) == len(self.sources) else replace(self, sources=kept)

    def cost(self, meter: Meter, steps: int) -> Cost:
        """The need of pieces like this one, which had `steps` steps, with all of it put down to the steps."""
        # Beside what is kept, a backward pass holds a few gradients of the largest size, or a fused kernel's scratch.
        need = meter.kept + max(meter.kept, 4 * meter.largest)
        gradients = nbytes([source for source, _ in self.sources])
        return Cost(gradients, -(-need // steps), len(self.nodes) * NODE_BYTES // steps)


class Keeper:
    """Saves tensors for graphs that outlive a change of the modules: weights by reference, buffers as copies."""

    def __init__(self, modules: Sequence[nn.Module] = ()) -> None:
        ready = [part for module in modules for part in module.modules()]
        self._weights = {address(p) for part in ready for p in part.parameters(False) if not nn.parameter.is_lazy(p)}
        self._buffers = {address(b) for part in ready for b in part.buffers(False) if not nn.parameter.is_lazy(b)}
        self._copies: dict[tuple[Any, ...], Tensor] = {}

    def save(self, tensor: Tensor) -> Saved:
        base = tensor if tensor._base is None else tensor._base
        if isinstance(base, nn.Parameter) or (base.is_leaf and base.requires_grad):
            return Saved(tensor, base)
        storage = address(tensor)
        if storage and storage in self._weights:
            return Saved(tensor, tensor.detach())
        if storage and storage in self._buffers and tensor.grad_fn is None:  # DDP rewrites them at every call
            key = (storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor._version)
            if key not in self._copies:
                self._copies[key] = tensor.detach().clone()
            return Saved(self._copies[key])
        return Saved(tensor)


def capture(
    fn: Callable[..., Nest], args: Sequence[Nest], watch: Watch | None = None, keeper: Keeper | None = None
) -> tuple[Nest, Graph]:
    """``fn(*args)`` and its graph. `fn` gets copies, so it may write to them.

    Arguments get a gradient if they require one. Results come back as leaves, requiring one if they can pass it on.
    With a `keeper` the graph is lasting: the weights may change before a pull.
    """
    watch = watch or Watch(lasting=keeper is not None)
    saved: list[Saved] = []
    given = leaves(args)

    def pack(tensor: Tensor) -> Saved:
        with torch._C.DisableTorchFunction():
            watch.saw_saved(tensor)
            if keeper is None:
                return Saved(tensor)
            saved.append(keeper.save(tensor))
            return saved[-1]

    with torch._C.DisableTorchFunction():
        inputs, guard = _guarded(given)
        copies = [
            (tensor.detach() if inner is None else inner).clone() for tensor, inner in zip(given, inputs, strict=True)
        ]
        watch.saw_made(copies)
    with torch.autograd.graph.saved_tensors_hooks(pack, Saved.get), autocast_uncached(), repeatable(), watch.active():
        result = fn(*refill(args, copies))
    with torch._C.DisableTorchFunction():
        outputs = [watch.stand_in(tensor) for tensor in leaves(result)]
        found, nodes = _walk(outputs, guard, watch)
        outer = {id(leaf): source for source, leaf in watch.stand_ins.values()}
        compiled = any(kind.__name__ == "CompiledFunctionBackward" for kind in set(nodes))
        graph = Graph(inputs, outputs, [(outer.get(id(leaf), leaf), leaf) for leaf in found], saved, nodes, compiled)
        return tree_map(lambda tensor: as_leaf(tensor, tensor.requires_grad), result), graph


def as_leaf(tensor: Tensor, needs_gradient: bool) -> Tensor:
    return tensor.detach().requires_grad_(needs_gradient and (tensor.is_floating_point() or tensor.is_complex()))


def _guarded(tensors: list[Tensor]) -> tuple[list[Tensor | None], Node | None]:
    """Aliases of the tensors that need a gradient, behind a node that raises if an outer backward pass gets there."""
    wanted = [as_leaf(tensor, True) for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]
    if not wanted:
        return [None] * len(tensors), None
    aliases = leaves(torch._C._functions.DelayedError(_HIDDEN_STATE, len(wanted))(*wanted))  # type: ignore[attr-defined]
    supply = iter(aliases)
    return [next(supply) if tensor.requires_grad else None for tensor in tensors], aliases[0].grad_fn


def _walk(outputs: list[Tensor], guard: Node | None, watch: Watch) -> tuple[list[Tensor], tuple[type, ...]]:
    """The leaves under `outputs`, and the kinds of the nodes on the way, both in a fixed order."""
    found = {id(tensor): tensor for tensor in outputs if tensor.requires_grad and tensor.grad_fn is None}
    seen: dict[Any, None] = {guard: None, None: None}
    todo: list[Any] = [tensor.grad_fn for tensor in outputs]
    while todo:
        node = todo.pop()
        if node in seen:
            continue
        seen[node] = None
        if type(node) is torch._C._functions.AccumulateGrad:  # type: ignore[attr-defined]
            found[id(node.variable)] = node.variable
        elif watch.made(node):
            todo += [parent for parent, _ in node.next_functions]
        else:
            raise RuntimeError(
                f"A tensor made earlier by {node.name()} went straight into a custom autograd Function or compiled "
                "code, where its gradient cannot be collected. Pass it as an input, or use tensor.clone() there."
            )
    return list(found.values()), tuple(map(type, seen))


@contextmanager
def autocast_uncached() -> Iterator[None]:
    """Autocast's cache would share one cast of a weight, and its node, between separate graphs."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


@contextmanager
def _hooks_muted(tensors: list[Tensor]) -> Iterator[None]:
    """`autograd.grad` runs a leaf's hooks. They must see the whole gradient once, in the caller's backward pass."""
    if not tensors:
        yield
        return
    tables: list[Any] = [tensor._backward_hooks for tensor in tensors]
    hooks = [table.copy() for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, before in zip(tables, hooks, strict=True):
            table.update(before)
