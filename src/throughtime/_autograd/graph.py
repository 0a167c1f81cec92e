"""Runs a user's function on a private autograd graph, whose backward pass is separate from the caller's.

The tensors that the function uses are found by walking the graph, so closures and tied weights need no declaring.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from .._nest import Nest, is_inexact, leaves, refill, tree_map
from .._torch_private import (
    AccumulateGrad,
    DelayedError,
    DisableTorchFunction,
    ErrorNode,
    OwnSavedTensorHooks,
    is_functorch_wrapped,
    pytree,
    run_backward,
    running_node,
    tensor_hooks_of,
    unhooked_values,
)
from .attach import Cotangents, Gradients, unique
from .capture_mode import ESCAPED, OUTER, PRIVATE, CaptureMode, on_this_thread, watching
from .derived import in_later_segments
from .digest import digest
from .eager import repeatable
from .pull_guards import muted, on_copies
from .saved import Saved, SavedTensorPolicy
from .walk import upstream

_in_progress: list[bool] = []  # for each capture or pull in progress, on any thread: whether it protects saved tensors
_NOTHING = nullcontext()
_FROM_OUTSIDE = "_throughtime_outside"  # on a source that `_refuse_escaped` has accepted
_COMPILED = "CompiledFunctionBackward"


@dataclass(frozen=True, slots=True)
class Graph:
    """The private graph of one evaluation."""

    inputs: list[Tensor | None]  # for each tensor of the arguments; None where no gradient is wanted
    outputs: list[Tensor]
    sources: list[tuple[Tensor, Tensor]]  # each outer tensor that needs a gradient, and its leaf in this graph
    saved: list[Saved]  # in the order of saving; filled for lasting graphs only
    nodes: tuple[type, ...]  # the kind of each node, in a fixed order
    compiled: bool  # whether `torch.compile` made some of the nodes
    shared: bool  # whether some nodes belong to an earlier graph too, whose function cached their result
    edges: dict[int, GradientEdge]  # for each leaf, by id. Kept because a change of dtype gives a weight a new edge
    functions: list[Any]  # the nodes of the user's custom Functions
    hooked: bool  # whether the function may have set hooks, or called C++ code with its own backward pass
    hooks: list[Any]  # those that it has put on tensors
    seal: Tensor | None  # a digest of the weights, if a pull would recompute activations from them

    @property
    def custom(self) -> bool:
        """False if the backward pass is made of torch's own formulas alone, and so is linear and can be repeated."""
        return self.hooked or self.compiled or bool(self.functions)

    def pull(
        self, cotangents: Cotangents, into: Gradients | None, retain: bool = True, first: int = 0
    ) -> list[Tensor | None]:
        """Run a backward pass from the outputs' `cotangents`, and return the gradients of the inputs from `first` on.

        The gradients of the sources are added to `into`. If that is None, they are not computed.
        """
        pairs = zip(self.outputs, cotangents, strict=True)
        live = [pair for pair in pairs if pair[1] is not None and pair[0].requires_grad]
        inputs = self.inputs[first:]
        sources = [] if into is None else [pair for pair in self.sources if pair[1].requires_grad]
        ends = [self.edges.get(id(leaf), leaf) for _, leaf in sources]
        wanted: Any = (*[tensor for tensor in inputs if tensor is not None], *ends)
        if not live or not wanted:
            return [None] * len(inputs)
        if self.seal is not None and not torch.equal(self.seal, digest(weights_among(self.sources))):
            raise RuntimeError(
                "A layer uses torch.utils.checkpoint, and its weights have been updated since some steps in the window "
                "ran. Those steps would be recomputed with the new weights, but a window needs their stored "
                "activations, so drop the checkpoint."
            )
        for source, leaf in () if _in_progress else sources:
            if source is not leaf:
                _refuse_escaped(source)
        outputs, given = zip(*live, strict=True)
        tables = [table for _, leaf in sources if (table := tensor_hooks_of(leaf))]
        retain = retain or self.shared
        protects = retain and bool(self.functions)
        try:
            _in_progress.append(protects)
            quiet = muted(tables) if tables else _NOTHING
            with on_this_thread(), quiet, on_copies(self.functions) if protects else _NOTHING:
                if self.compiled:  # the compiler's settings reach a backward pass only through `autograd.grad`
                    with repeatable():
                        found = iter(torch.autograd.grad(outputs, wanted, given, retain, allow_unused=True))
                else:
                    found = iter(run_backward(outputs, given, retain, False, wanted, True, False))
        finally:
            _in_progress.remove(protects)
        result = [None if tensor is None else next(found) for tensor in inputs]
        if into is not None:
            for (source, _), gradient in zip(sources, found, strict=True):
                into.add(source, gradient)
        return result

    def cut(self) -> "Graph":
        """This graph for later segments, so that it no longer keeps the graphs of its sources alive."""
        pairs = [(in_later_segments(source), source, leaf) for source, leaf in self.sources]
        if all(later is source for later, source, _ in pairs):
            return self
        for later, source, leaf in pairs:
            if later is not source:
                leaf.__dict__[OUTER] = later
        return replace(self, sources=[(later, leaf) for later, _, leaf in pairs if later is not None])

    def outer_values(self) -> list[Tensor]:
        """What it reads from outside that is no parameter: its stand-ins, and what its hooks close over."""
        held = [cell.cell_contents for hook in self.hooks for cell in getattr(hook, "__closure__", None) or ()]
        held += [
            each for hook in self.hooks for each in getattr(hook, "__defaults__", None) or getattr(hook, "args", ())
        ]
        found = [each for each in held if isinstance(each, Tensor) and not isinstance(each, nn.Parameter)]
        edges: Any = self.edges.values()
        return found + [edge.node.variable for edge in edges if OUTER in vars(edge.node.variable)]


def capture(
    fn: Callable[..., Nest],
    args: Sequence[Nest],
    watch: CaptureMode | None = None,
    keeper: SavedTensorPolicy | None = None,
) -> tuple[Nest, Graph]:
    """Call ``fn(*args)`` on a private graph, and return the result and that graph.

    `fn` gets copies of the arguments, so it may write to them. An argument gets a gradient if it requires one. The
    result comes back as leaves, which require a gradient if the graph can pass one on.

    `watch` is the mode that sees the function's torch calls. With a `keeper` the graph is lasting, which means that it
    can still be pulled after the weights have changed.
    """
    watch = watch or CaptureMode(lasting=keeper is not None)
    saved: list[Saved] = []
    given = leaves(args)

    def pack(tensor: Tensor) -> Saved:
        with DisableTorchFunction():
            watch.saw_saved(tensor)
            watch.used.add(id(tensor))  # custom Functions and compiled code show their tensors only here
            if keeper is None or is_functorch_wrapped(tensor):  # a transform's own graph does not last
                return Saved(tensor)
            saved.append(keeper.save(tensor))
            return saved[-1]

    with DisableTorchFunction():
        inputs, guard = _guarded(given)
        copies = [
            (tensor.detach() if inner is None else inner).clone() for tensor, inner in zip(given, inputs, strict=True)
        ]
        watch.saw_made(copies)
    hooks = OwnSavedTensorHooks(pack, _unpack if watch.private else Saved.get)
    try:
        _in_progress.append(False)
        with hooks, autocast_uncached(), repeatable(), watch.active():
            result = fn(*refill(args, copies))
    finally:
        _in_progress.remove(False)
    with DisableTorchFunction():
        outputs = [watch.stand_in(tensor) for tensor in leaves(result)]
        nodes = _nodes_behind(outputs, guard, watch)
        shared = watch.private and _claim(nodes, watch)
        sources = [(watch.source_of(leaf), leaf) for leaf in _leaves_of(outputs, nodes)]
        ends = [None] if guard is None else [guard, None]  # the checksum in a snapshot counts these too
        kinds = tuple(map(type, [*ends, *nodes]))
        names = {kind.__name__ for kind in set(kinds)}
        seal = digest(weights_among(sources)) if watch.recomputes else None
        edges = {id(node.variable): GradientEdge(node, 0) for node in nodes if type(node) is AccumulateGrad}
        functions = [node for node in nodes if isinstance(node, BackwardCFunction) and _is_custom(node)]
        hooked = watch.hooked or "CppFunction" in names
        graph = Graph(
            inputs,
            outputs,
            sources,
            saved,
            kinds,
            _COMPILED in names,
            shared,
            edges,
            functions,
            hooked,
            watch.hooks,
            seal,
        )
        if (outer := watching()) is not None:
            outer.hooked |= graph.custom
            outer.used |= watch.used
        return tree_map(lambda tensor: as_leaf(tensor, tensor.requires_grad), result), graph


def _refuse_escaped(source: Tensor) -> None:
    """Raise an error if the tensor comes from a private graph. ``autograd.grad`` would skip that path in silence."""
    if _FROM_OUTSIDE not in vars(source):
        nodes = list(upstream([source.grad_fn]))
        if any(OUTER in vars(leaf) for leaf in _leaves_of([source], nodes)) or ErrorNode in map(type, nodes):
            raise RuntimeError(ESCAPED)
        vars(source)[_FROM_OUTSIDE] = True


def weights_among(sources: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [source for source, _ in sources if isinstance(source, nn.Parameter)]


@contextmanager
def unpacking() -> Iterator[None]:
    """A block in which the nodes of a private graph may be called directly, outside a pull."""
    _in_progress.append(False)
    try:
        yield
    finally:
        _in_progress.remove(False)


def _unpack(saved: Saved) -> Tensor:
    if not _in_progress:
        raise RuntimeError(ESCAPED)
    if True in _in_progress and saved.weight is None and _is_custom(running_node()):
        return saved.get().clone()  # its backward may write to what it saved
    return saved.get()


def _is_custom(node: Any) -> bool:
    """Whether it is the node of a custom Function. Ours count too, unless they set `derived_by_hand`."""
    known = type(node).__name__ == _COMPILED or hasattr(node, "derived_by_hand")
    return isinstance(node, BackwardCFunction) and not known


def held_values(graph: Graph) -> list[float]:
    """The numbers that the backward pass reads besides its saved tensors. Other tensors count by their digests."""
    held: list[Any] = [graph.seal]
    for node in upstream(tensor.grad_fn for tensor in graph.outputs):
        own = isinstance(node, BackwardCFunction)
        held += pytree.tree_leaves(vars(node) if _is_custom(node) else None if own else unhooked_values(node))
    numbers = [value for value in held if isinstance(value, float)]
    numbers += [float(value) for node in graph.functions for value in vars(node).values() if isinstance(value, int)]
    tensors = [value for value in held if isinstance(value, Tensor) and not isinstance(value, nn.Parameter)]
    return numbers + [number for tensor in tensors if not tensor.is_meta for number in digest(tensor).tolist()]


def leaves_behind(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The leaves of the graph to which the tensors pass a gradient."""
    return _leaves_of(tensors, upstream(tensor.grad_fn for tensor in tensors))


def as_leaf(tensor: Tensor, needs_gradient: bool) -> Tensor:
    return tensor.detach().requires_grad_(needs_gradient and is_inexact(tensor))


def _guarded(tensors: list[Tensor]) -> tuple[list[Tensor | None], Node | None]:
    """Aliases of the tensors that need a gradient, and their node, which raises an error in an outer backward pass."""
    wanted = [as_leaf(tensor, True) for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]
    if not wanted:
        return [None] * len(tensors), None
    aliases = leaves(DelayedError(ESCAPED, len(wanted))(*wanted))
    supply = iter(aliases)
    return [next(supply) if tensor.requires_grad else None for tensor in tensors], aliases[0].grad_fn


def _nodes_behind(outputs: list[Tensor], guard: Node | None, watch: CaptureMode) -> list[Any]:
    """The nodes that `outputs` depend on, up to the `guard` of the arguments. Equal graphs give the same order."""

    def is_last(node: Node) -> bool:
        return node is guard or not (watch.private or watch.made(node))

    return [node for node in upstream([tensor.grad_fn for tensor in outputs], is_last) if node is not guard]


def _leaves_of(outputs: Sequence[Tensor], nodes: Iterable[Any]) -> list[Tensor]:
    """The leaves that need a gradient, among `outputs` and at the ends of their `nodes`."""
    own = [tensor for tensor in outputs if tensor.requires_grad and tensor.grad_fn is None]
    return unique([*own, *(node.variable for node in nodes if type(node) is AccumulateGrad)])


def _claim(nodes: Iterable[Any], watch: CaptureMode) -> bool:
    """Mark the nodes as those of a private graph, and return whether an earlier one shares some of them."""
    shared = False
    for node in nodes:
        if type(node) is AccumulateGrad:
            continue
        if type(node) is ErrorNode:
            raise RuntimeError(ESCAPED)
        if PRIVATE in node.metadata:
            shared = True
        elif not watch.made(node):
            raise RuntimeError(
                f"A tensor made earlier by {node.name()} went straight into a custom autograd Function or compiled "
                "code. Inside a window, memory= or framewise_loss, its gradient cannot be collected there. Pass it as "
                "an input, or give that code tensor.clone() instead."
            )
        node.metadata[PRIVATE] = True
    return shared


@contextmanager
def autocast_uncached() -> Iterator[None]:
    """Turn off autocast's cache, which would share one cast of a weight, and its node, between separate graphs."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)
