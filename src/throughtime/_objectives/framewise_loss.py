"""`framewise_loss`: a loss over many frames that keeps the activations of only a few at a time."""

import math
from collections.abc import Callable
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from .._autograd.attach import Cotangents, Gradients, attach, refuse_transforms, unique
from .._autograd.eager import eager
from .._autograd.graph import Graph, as_leaf, capture
from .._autograd.meter import HalfPrecisionMode, Meter
from .._autograd.replay import random_state, set_random_state
from .._interface.inputs import as_mask, leading_shape
from .._interface.layer import device_of
from .._memory.bounded import hold
from .._memory.budget import DEFAULT, Cost, parse_count, parse_memory, require
from .._memory.cost import piece_cost
from .._memory.grid import Grid, Joined, Scattered
from .._modules.frames_apart import KEEP_APART, Frames
from .._nest import Nest, as_tensors, copy_up_to, leaves, nbytes, stored_values, tree_map
from .._record.purity import data_reads
from .._record.trial import judge_backward
from .._torch_private import keeps_graph
from .aux_outputs import LossFunction
from .deferred_loss import DeferredLoss


@overload
def framewise_loss(
    fn: Callable[..., Tensor],
    outputs: Nest,
    *targets: Nest,
    mask: Any = None,
    reduction: str = "mean",
    chunk_size: int | None = None,
    memory: int | str | None = None,
    batch_first: bool = False,
    batched: bool = True,
    device: torch.device | str | None = None,
    has_aux: Literal[False] = False,
) -> Tensor: ...
@overload
def framewise_loss(
    fn: Callable[..., tuple[Tensor, Nest]],
    outputs: Nest,
    *targets: Nest,
    mask: Any = None,
    reduction: str = "mean",
    chunk_size: int | None = None,
    memory: int | str | None = None,
    batch_first: bool = False,
    batched: bool = True,
    device: torch.device | str | None = None,
    has_aux: Literal[True],
) -> tuple[Tensor, Nest]: ...
@eager
def framewise_loss(
    fn: Callable[..., Any],
    outputs: Nest,
    *targets: Nest,
    mask: Any = None,
    reduction: str = "mean",
    chunk_size: int | None = None,
    memory: int | str | None = None,
    batch_first: bool = False,
    batched: bool = True,
    device: torch.device | str | None = None,
    has_aux: bool = False,
) -> Any:
    """Compute a per-frame loss through a big network, without storing its activations for all frames.

    Use it when the outputs of a recurrent model go through something large, such as a pretrained CNN, before the loss.
    A frame is one row of the batch at one time step. The frames are processed in chunks, and each chunk is
    backpropagated right after its forward pass, so only one chunk's activations exist at a time. Nothing is recomputed,
    so this takes no more time than the plain loss.

    The gradients are kept until you call `backward()` on the result. They then reach `outputs` and every tensor that
    `fn` uses, including weights in its closure. Taking a second derivative raises an error.

    If the backward pass of `fn` is not linear, as with a hook that clips gradients, it cannot run ahead of time. The
    chunks are then recomputed during `backward()`, which costs a second forward pass.

    If `fn` mixes frames, as a contrastive loss or BatchNorm in training mode does, it gets all of them at once. If they
    do not fit in one chunk, or a mask leaves some out, that raises an error.

    Args:
        fn: The loss function. It is called as ``fn(frames, *targets)`` with `n` frames, ``[n, ...]``, and must return
            unreduced losses ``[n, ...]``.
        outputs: A tensor ``[time, batch, ...]``, or nested tuples, lists or dicts of such tensors.
        *targets: More arguments for `fn`, with the same two leading axes. They may be memory-mapped NumPy arrays, or
            lie on another device.
        mask: ``[time, batch]``, true for the frames that count. The other frames are skipped, and may hold NaN.
        reduction: ``"mean"`` for the mean of the unmasked losses, which is zero if there are none, or ``"sum"``.
        chunk_size: The largest number of frames in a chunk.
        memory: The memory limit for one chunk, in bytes or as text such as ``"256MiB"``. If you give neither this nor
            `chunk_size`, a chunk has as many frames as fit in 128MiB, and at least one.
        batch_first: Whether the two leading axes are ``[batch, time]``. This applies to the mask too.
        batched: Pass False if the inputs and the mask have a time axis but no batch axis.
        device: The device that runs the chunks. The default is that of the weights if `fn` is a module that has
            some, and otherwise that of `outputs`.
        has_aux: Whether `fn` returns ``(losses, aux)``. `aux` is anything else that you want to keep, such as
            predictions: a tensor ``[n, ...]``, or nested tuples, lists or dicts of them.

    Returns:
        The loss, a scalar in float32 or wider. With `has_aux`, the result is ``(loss, aux)``, where `aux` is detached,
        has the leading axes of `outputs`, and is zero outside the mask.

    Examples:
        >>> critic = nn.Conv2d(3, 8, 3).requires_grad_(False)
        >>> painted, clip = torch.randn(50, 2, 3, 9, 9, requires_grad=True), torch.randn(50, 2, 3, 9, 9)
        >>> loss = tt.framewise_loss(lambda a, b: (critic(a) - critic(b)).square(), painted, clip, chunk_size=8)
        >>> loss.backward()

    Notes:
        - `fn` is tried at every call, to see whether it mixes them, as `Framewise` describes. To log a
          number, return each frame's value in `aux` instead of calling ``.item()``. `aux` does not count toward
          `memory`.
        - Only `mask` leaves frames out of the mean. A loss's own ``ignore_index`` does not.
        - With float16, each chunk gets a suitable loss scale. The hooks of weights fire once.
        - If `fn` raises an error, no gradient has been written, and you can call again with the same `outputs`.
        - A tensor from a closure that has a graph must not go directly into a custom Function or TorchScript code. Pass
          ``tensor.clone()`` there.
    """
    refuse_transforms("framewise_loss")
    if reduction not in ("mean", "sum"):
        raise ValueError(
            f"reduction must be 'mean' or 'sum', but got {reduction!r}. To keep the loss of each frame, "
            "use tt.Framewise."
        )
    most = None if chunk_size is None else parse_count("chunk_size", chunk_size)
    bound = parse_memory(memory)
    layout = "[time]" if not batched else "[batch, time]" if batch_first else "[time, batch]"
    args = as_tensors((outputs, *targets))
    leading_shape(args[0], 0, "outputs", layout)
    shape = leading_shape(args, 1 + batched, "outputs and targets", layout.replace("]", ", ...]"))
    grid = Grid(shape, None if mask is None else as_mask(mask, shape, "mask", layout).flatten().nonzero()[:, 0])
    home = torch.device(device or device_of([fn] if isinstance(fn, nn.Module) else []) or leaves(args)[0].device)
    checked, sizer = LossFunction(fn, has_aux), _ChunkSizer(most, bound)

    def deferred(length: int) -> tuple[Tensor, Nest]:
        kept = as_tensors((outputs, *targets), copy_up_to(bound or DEFAULT))
        return DeferredLoss(checked, kept, grid, home).total(length, reduction)

    frames = Frames(checked.with_aux, args, grid, home, grid.count)
    result: tuple[Tensor, Nest] | None
    if grid.count and _runs_whole(checked, frames, sizer):
        result = deferred(grid.count)
    elif (result := _RunningLoss(checked, frames).finish(sizer, reduction)) is None:
        _refuse(frames.why_count_matters([sizer.length, grid.count % sizer.length]), "chunks", _all_at_once(grid))
        result = deferred(sizer.length)
    return result if has_aux else result[0]


def _runs_whole(fn: LossFunction, frames: Frames, sizer: "_ChunkSizer") -> bool:
    """Whether `fn` must get all frames at once, as they may mix. Raise an error if they do mix, and it cannot."""
    grid = frames.grid
    if not frames.may_mix() and frames.counts_alike(sizer.length):
        return False
    if grid.count < math.prod(grid.shape):
        with torch.no_grad():
            _refuse(frames.why_frames_mix(), "a mask", "Select the frames yourself, and pass them with batched=False")
    fits = grid.count <= (sizer.most or grid.count)
    if fits and sizer.memory is not None:
        fits = DeferredLoss(fn, frames.args, grid, frames.device).job.measure()[0].of(grid.count) <= sizer.memory
    if not fits:
        length = sizer.length if sizer.settled else min(8, sizer.most or 8)
        _refuse(frames.why_frames_mix(length), "chunks", _all_at_once(grid))
    return fits


def _all_at_once(grid: Grid) -> str:
    return f"To run all frames at once, pass chunk_size={grid.count} and no memory="


def _refuse(reason: str | None, cause: str, way_out: str) -> None:
    if reason is not None:
        raise ValueError(
            f"fn mixes the frames that it gets: {reason}. So {cause} would change the loss or its gradient. {way_out}. "
            "For a loss over all frames, limit the memory of the network with tt.Framewise, and compute the loss from "
            f"its output. {KEEP_APART}"
        )


class _ChunkSizer:
    """Chooses the number of frames in the next chunk, from the memory that the first chunks were measured to need."""

    def __init__(self, most: int | None, memory: int | None) -> None:
        self.most, self.strict = most, memory is not None
        self.memory = DEFAULT if most is None and memory is None else memory
        self.length = 1 if self.memory is not None else most or 1
        self.single: Cost | None = None
        self.settled = self.memory is None  # measuring pins small blocks of memory, which fragments the heap

    def watch(self) -> HalfPrecisionMode:
        """Return the mode to run the next chunk under: a memory meter, until the length is settled."""
        return HalfPrecisionMode(False) if self.settled else Meter()

    def learn(self, graph: Graph, meter: HalfPrecisionMode, frames: int) -> None:
        """Update `length` from the measurement of a chunk of `frames` frames."""
        if self.memory is None or not isinstance(meter, Meter):
            return
        cost, self.settled = piece_cost(graph, meter, frames, wary=self.strict), frames > 1 and not self.strict
        if not self.strict:  # ignore the fixed cost: it may exceed the default, and shorter chunks cannot help
            cost = Cost(0, cost.step)
        if self.single is None:
            self.single = cost
            if self.strict:
                require(self.memory, cost.of(1), "one frame")
        elif frames > 1:  # two lengths separate the cost per frame from the fixed cost, such as casts of weights
            step = max(1, (frames * cost.step - self.single.step) // (frames - 1))
            cost = Cost(cost.fixed + max(0, self.single.step - step), step)
        fits = max(1, Cost(cost.fixed, cost.step).most_steps(self.memory))
        self.length = min(fits, self.most or fits)


class _RunningLoss:
    """Runs the chunks one by one, and adds up their losses and their gradients."""

    def __init__(self, fn: LossFunction, frames: Frames) -> None:
        args, grid, device = frames.args, frames.grid, frames.device
        self.fn, self.frames, self.args, self.grid, self.device = fn, frames, args, grid, device
        self.aux = Joined(grid)
        self.linear: set[tuple[type, ...]] = set()  # graphs whose backward pass is known to be linear, by node types
        self.inputs = leaves(args)
        self.dx, self.into = Scattered(grid, self.inputs, widen=True), Gradients(own=True)
        self.sources: list[Tensor] = []
        self.total = torch.zeros((), device=device)
        self.done = self.elements = 0
        self.headroom = 2.0**10  # the size that a float16 chunk's mean loss is scaled to

    def finish(self, sizer: _ChunkSizer, reduction: str) -> tuple[Tensor, Nest] | None:
        """Run all chunks, and return the loss and the extra results. Return None if the backward pass is not linear."""
        random = random_state(self.device)
        if not self.grid.count:
            self.add_zero_gradients()
        while self.done < self.grid.count:
            count = min(sizer.length, self.grid.count - self.done)
            _refuse(self.frames.why_count_matters([count]), "chunks", _all_at_once(self.grid))
            if not self.add(count, sizer):
                set_random_state(random, self.device)
                return None
        return self.loss(reduction), self.aux.nest

    def run(self, frames: Nest, meter: HalfPrecisionMode) -> tuple[Tensor, Nest, Graph]:
        """Run `fn` on one chunk. Return the losses, the extra results and the autograd graph."""
        aux = None

        def losses_of(*frames: Nest) -> Any:
            nonlocal aux
            losses, aux = self.fn.with_aux(*frames)
            return losses

        losses, graph = capture(losses_of, frames, meter)
        self.sources = unique([*self.sources, *(source for source, _ in graph.sources)])
        return losses.detach(), aux, graph

    def add(self, count: int, sizer: _ChunkSizer) -> bool:
        """Run the next `count` frames forward and backward, and add them to the sums.

        Return False if the backward pass is not linear. Its result then cannot be rescaled later, so the caller must
        wait for the real gradient of the loss.
        """
        piece, meter = slice(self.done, self.done + count), sizer.watch()
        frames = self.grid.take(self.args, piece, self.device)
        losses, aux, graph = self.run(frames, meter)
        if self.fn.has_aux:
            self.aux.write(piece, aux)
        sizer.learn(graph, meter, count)
        if graph.custom and graph.outputs[0].requires_grad and graph.nodes not in self.linear:
            # Test one frame. Unless fn branches on the data, all frames take the same path, and that is enough.
            reason, recording = judge_backward(self.fn, tree_map(lambda leaf: leaf[:1], frames))
            if reason is not None or recording is None:
                return False
            if data_reads(recording) == []:
                self.linear.add(graph.nodes)
            elif count > 1 and judge_backward(self.fn, frames)[0] is not None:
                return False
        del frames
        self.total = self.total + losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
        self.done, self.elements = piece.stop, self.elements + losses.numel()
        if meter.half:
            found = self.backward_scaled(losses, graph)
        else:
            # Keep the first chunk's graph: fn may have cached a tensor from it, which later chunks then use.
            found = graph.pull([losses.new_ones(()).expand_as(losses)], self.into, retain=not piece.start)
        for index, gradient in enumerate(found):
            self.dx.add(index, piece, gradient)
        return True

    def backward_scaled(self, losses: Tensor, graph: Graph) -> Cotangents:
        """Backpropagate a float16 chunk with a loss scale of its own, and return the unscaled gradients of its inputs.

        Float16 has a narrow range, and the scale of the user's `GradScaler` is not known before `backward()`. So the
        scale is lowered until no gradient overflows.
        """
        size = losses.float().abs().mean().item()
        sources = [source for source, _ in graph.sources]
        while True:
            exponent = round(math.log2(self.headroom / size)) if 0 < size < math.inf else 0
            scale, own = 2.0 ** max(-14, min(exponent, 15 if losses.dtype is torch.float16 else 60)), Gradients()
            found = graph.pull([losses.new_full((), scale).expand_as(losses)], own)
            scaled = [*found, *own.of(sources)]
            values = [stored_values(g) for g in scaled if g is not None]
            if not 0 < size < math.inf or exponent <= -14 or all(each.isfinite().all() for each in values):
                break
            self.headroom = scale * size / 16
        if exponent <= -14:
            self.headroom = 2.0**10  # no scale helped this chunk, so the next one starts afresh
        plain = [None if g is None else g.to(torch.promote_types(g.dtype, torch.float32)) / scale for g in scaled]
        for source, gradient in zip(sources, plain[len(found) :], strict=True):
            self.into.add(source, gradient)
        return plain[: len(found)]

    def add_zero_gradients(self) -> None:
        """Give a zero gradient to every weight that `fn` uses, when the mask leaves no frame to run.

        DDP would otherwise wait for those gradients. The weights are found by running `fn` on one made-up frame.
        """
        axes = len(self.grid.shape)

        def made_up(leaf: Tensor) -> Tensor:
            return as_leaf(leaf.new_full((1, *leaf.shape[axes:]), 0.5, device=self.device), False)

        losses, aux, _ = self.run(tree_map(made_up, self.args), HalfPrecisionMode(False))
        self.aux.nest = tree_map(lambda leaf: leaf.new_zeros(*self.grid.shape, *leaf.shape[1:]), aux)
        self.total = self.total.to(torch.promote_types(losses.dtype, torch.float32))
        for source in self.sources:
            self.into.add(source, torch.zeros_like(source))
        self.dx.wholes = [torch.zeros_like(leaf) if leaf.requires_grad else None for leaf in self.inputs]

    def loss(self, reduction: str) -> Tensor:
        """Return the total as a tensor whose backward pass hands out the summed gradients, times its own gradient."""
        count = max(1, self.elements) if reduction == "mean" else 1
        dx, rest = self.dx.wholes, self.into.of(self.sources)
        hold(nbytes([dx, rest]))

        def pull(cotangents: Cotangents) -> Cotangents:
            if cotangents[0] is None:
                return [None] * (len(dx) + len(rest))
            factor, ours = cotangents[0] / count, not keeps_graph()
            return [
                _times(gradient, factor, ours and not gradient.is_sparse) if gradient is not None else None
                for gradient in (*dx, *rest)
            ]

        return attach([self.total / count], [*self.inputs, *self.sources], pull, "framewise_loss")[0]


def _times(gradient: Tensor, factor: Tensor, in_place: bool) -> Tensor:
    factor, wide = factor.to(gradient.device), torch.promote_types(gradient.dtype, torch.float32)
    return gradient.mul_(factor) if in_place and gradient.dtype is wide else gradient.to(wide) * factor
