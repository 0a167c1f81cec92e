"""The torch function mode that sees every torch call of a user's function while `capture` runs it."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from .._torch_private import (
    DisableTorchFunction,
    is_functional_tensor,
    is_functorch_wrapped,
    outside_transforms,
    profiler_announcement,
    saved_tensors_hooks_on_top,
    sequence_nr,
    sequence_nr_of,
    storage_id,
)
from .devices import FUSED_RNNS, with_backward


class _Context(threading.local):
    watch: "CaptureMode | None" = None
    known: frozenset[int] = frozenset()


_context = _Context()

# A function may cache what it derives from its weights or closures, as `torch.distributions` and `parametrize.cached`
# do. Later captures take such a tensor's nodes into their own graphs, and find their way out through these marks.
PRIVATE = "throughtime.private"  # in the metadata of a captured node
OUTER = "_throughtime_outer"  # on a stand-in: the tensor that it stands for, or None once that one's graph is gone

ESCAPED = (
    "A gradient reached a tensor that a layer made and kept outside its state and output: in an attribute, in a list "
    "or through a hook. With window=, memory=, chunk_size= or framewise_loss, gradients cannot follow such a path. "
    "Return the tensor in the cell's state or the module's output. If it depends only on weights, compute it before "
    "the call."
)

# FSDP announces each of its phases to the profiler, which shows it even where a function only closes over the module.
_SHARDED = (
    "A module that FSDP shards on its own was called with window=, memory= or framewise_loss. These run "
    "backward passes of their own, at which FSDP would free its weights and lose their gradients. Shard the Stateful "
    "as a whole, or the module whose forward makes the call, and nothing inside it."
)


class Sharded(RuntimeError):
    """FSDP was about to gather a module's weights in a capture that cannot allow it."""


_HOOKING = {Tensor.register_hook, Tensor.grad_fn.__get__}  # type: ignore[union-attr]


def watching() -> "CaptureMode | None":
    """The mode of the capture in progress on this thread, or None."""
    return _context.watch


def localise(tensor: Tensor) -> Tensor:
    """`tensor`, or its stand-in if a capture is in progress.

    The capture's mode does not see the arguments of custom autograd Functions, so ours call this on them.
    """
    if _context.watch is None:
        return tensor
    with DisableTorchFunction():
        return _context.watch.stand_in(tensor)


@contextmanager
def outside(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Declare that `tensors` were made before every capture in the block.

    A capture normally tells this from autograd's node numbers. But each thread numbers its own nodes, and a device runs
    its backward pass on another thread, so there the numbers could mislead.
    """
    before = _context.known
    _context.known = before | {id(tensor) for tensor in tensors}
    try:
        yield
    finally:
        _context.known = before


def on_this_thread() -> Any:
    """A block whose backward passes run on the calling thread, on any device, as they do on the CPU.

    The nodes that they make are then numbered with the caller's, and our thread-local state holds inside them.
    """
    return torch.autograd.set_multithreading_enabled(False)


def address(tensor: Tensor) -> int:
    """Identifies a tensor's storage; zero for the kinds that have none."""
    if is_lazy(tensor) or tensor.layout is not torch.strided or is_functorch_wrapped(tensor):
        return 0
    return 0 if is_functional_tensor(tensor) else storage_id(tensor.untyped_storage())


def is_private(tensor: Tensor) -> bool:
    """Whether the tensor was made on a private graph. Call this with torch functions disabled."""
    node: Any = tensor.grad_fn
    return node is not None and PRIVATE in node.metadata


def under_foreign_hooks() -> bool:
    """Whether saved tensors go through hooks that are not ours, such as those of ``torch.utils.checkpoint``."""
    hooks = saved_tensors_hooks_on_top(False)
    return hooks is not None and not str(getattr(hooks[1], "__module__", "")).startswith("throughtime.")


def under_checkpoint() -> bool:
    hooks = saved_tensors_hooks_on_top(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def _refuse_escape(_: Tensor) -> None:
    raise RuntimeError(ESCAPED)


class CaptureMode(TorchFunctionMode):
    """Replaces each outer tensor that has a graph with a leaf, called its stand-in.

    A pull then stops at the stand-in, and leaves the caller's graph alone. Subclasses in `meter.py` override the
    ``saw_`` methods to take measurements.
    """

    private = True

    def __init__(self, lasting: bool) -> None:
        super().__init__()
        self.lasting = lasting  # whether the graph may be pulled after the weights have changed
        self.recomputes = False  # whether, in such a graph, `torch.utils.checkpoint` keeps some of the activations
        self.hooked = False  # whether the function may have put a hook on a tensor or a node
        self.hooks: list[Any] = []  # those on tensors
        self.first = sequence_nr()
        self.stand_ins: dict[int, Tensor] = {}
        self.used: set[int] = set()  # the ids of the tensors without a graph that the function has read
        self.undone = False  # whether this is a trial whose writes are taken back

    @contextmanager
    def active(self) -> Iterator[None]:
        outer, _context.watch = _context.watch, self
        try:
            with self, on_this_thread():
                yield
        finally:
            _context.watch = outer

    def made(self, node: Node) -> bool:
        return self.first <= sequence_nr_of(node) < sequence_nr()

    def stand_in(self, value: Any) -> Any:
        """`value` with stand-ins for its outer tensors. Call this with torch functions disabled."""
        if isinstance(value, Tensor):
            node: Any = value.grad_fn
            if node is None:
                self.used.add(id(value))
                return value
            if (self.made(node) and id(value) not in _context.known) or PRIVATE in node.metadata:
                return value
            if id(value) not in self.stand_ins:
                with outside_transforms():
                    leaf = self.stand_ins[id(value)] = value.detach()
                leaf.requires_grad = True  # torch.func refuses the method
                leaf.__dict__[OUTER] = value
                leaf.register_post_accumulate_grad_hook(_refuse_escape)
            return self.stand_ins[id(value)]
        if isinstance(value, tuple | list):
            swapped = [self.stand_in(item) for item in value]
            if any(new is not old for new, old in zip(swapped, value, strict=True)):
                return swapped if isinstance(value, list) else tuple(swapped)
        return value

    def source_of(self, leaf: Tensor) -> Tensor:
        """The caller's tensor that a leaf of the captured graph stands for. A weight stands for itself."""
        if (source := leaf.__dict__.get(OUTER, leaf)) is None:
            raise RuntimeError(ESCAPED)
        return source

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        gathers = func is profiler_announcement and args[0].startswith(("FSDP::", "FullySharded"))
        if gathers and (torch.is_grad_enabled() or self.undone):
            raise Sharded(_SHARDED)
        if func in _HOOKING:
            self.hooked, self.hooks = True, [*self.hooks, *args[1:]] if self.lasting else []
        self.recomputes |= self.lasting and under_checkpoint()
        swap = self.stand_in
        with DisableTorchFunction():  # or an enclosing watch would answer for its own stand-ins
            given = [swap(value) for value in args]
            named = {name: swap(value) for name, value in kwargs.items()} if kwargs else {}
        return self.call(func, with_backward(given) if func in FUSED_RNNS else given, named)

    def call(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def saw_saved(self, tensor: Tensor) -> None:
        """Called when autograd saves `tensor` for the backward pass."""

    def saw_made(self, result: Any) -> None:
        """Called when the function has made the tensors in `result`."""

    def saw_held(self, size: int) -> None:
        """Called when an inner call with a memory limit holds `size` bytes that autograd does not know of."""
