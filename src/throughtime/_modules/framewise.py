"""`Framewise` and `Frozen`, which apply a module without a state to every frame."""

import math
import re
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._autograd.attach import refuse_transforms
from .._autograd.capture_mode import watching
from .._autograd.devices import backward_in_eval
from .._autograd.eager import eager
from .._autograd.parts import parts_of
from .._autograd.state_copies import refusing_input_hooks
from .._interface.inputs import as_mask, leading_shape
from .._interface.layer import device_of, moved, pieces_of
from .._interface.masks import fill, select
from .._memory.bounded import Budget, hold
from .._memory.budget import DEFAULT, Plan, parse_count, parse_memory, require
from .._memory.grid import Grid
from .._memory.job import Job
from .._memory.recompute import checkpointed
from .._nest import Nest, as_tensors, copy_up_to, describe, gather, leaves, nbytes, needs_gradient, tree_map
from .._record.answers import Answers
from .._record.observer import observed
from .._torch_private import BatchNorm, buffers_of, parameters_of, transformed
from .borrowing import Wrapper
from .feature_axes import keeps_frames_apart
from .frames_apart import KEEP_APART, Frames

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# The wrapper in progress, if in a plain loop its input would be a tensor that other operations read too.
on_a_copy: ContextVar["Framewise | None"] = ContextVar("on_a_copy", default=None)


class _NoBatchAxis(ValueError, RuntimeError):
    """Replaces torch's error for a wrong shape. That may be of either class, so callers can still catch this one."""


def swap_leading(x: Nest) -> Nest:
    return tree_map(lambda leaf: leaf.transpose(0, 1), x)


class Framewise(Wrapper):
    """Applies a module without a state, such as a CNN, to every frame of a sequence.

    A frame is the data of one row of the batch at one time step. Call a `Framewise` on its own, or put it in a list of
    layers.

    Examples:
        >>> encoder = tt.Framewise(nn.Conv2d(3, 8, 3), chunk_size=16)
        >>> encoder(torch.randn(50, 2, 3, 9, 9)).shape
        torch.Size([50, 2, 8, 7, 7])

    Args:
        module: Takes ``n`` frames as ``[n, ...]`` and returns ``[n, ...]``. Both may be nested tuples, lists or dicts
            of tensors.
        chunk_size: The largest number of frames that `module` gets at once.
        memory: A limit on the memory that one chunk of frames uses, in bytes or as text such as ``"256MiB"``.
        batched: Whether the input is ``[time, batch, ...]``. Pass False for ``[time, ...]``.
        batch_first: Whether the input is ``[batch, time, ...]``. The mask and the output then are too.

    With `chunk_size` or `memory`, it keeps only its input, and recomputes the activations chunk by chunk in the
    backward pass. That costs one more forward pass, and the activations' memory no longer grows with the length,
    whatever loss follows. If your loss is a sum over frames, `framewise_loss` saves the same memory without the second
    pass.

    The result is that of calling `module` on each time step. It gets the frames of many steps at once if its operations
    show that it treats each frame on its own. Otherwise, as with BatchNorm in training mode or a hook that clips the
    gradient by its norm, it runs step by step. A chunk that is smaller than a step then raises an error, and so does
    padding if the forward pass mixes frames.

    Frames that mix:
        - A module mixes frames if one frame's result or gradient depends on the others. That includes dividing by
          ``len(frames)`` or branching on it, reading a number over all frames with ``.item()``, testing their total,
          and updating a tensor that the next call reads, as spectral norm does, or a running mean.
        - The answer comes from a trial on two frames, which is undone, although a ``print`` will print. It is kept
          until the module changes. Code that reads sizes is also tried once for each number of frames that matters, on
          tensors that have a shape but take no memory.
        - A module that uses an operation unknown to the analysis, moves frames along their axis or branches on its data
          runs as if it mixed them. Where that would be an error, the results for three frames in different chunks are
          compared, and you get the error only if they differ. With a branch, every chunk is compared, which costs a
          forward pass.
        - A module that FSDP shards cannot run in a trial, so only BatchNorm and ``scale_grad_by_freq`` are found in it.
          Shard the `Framewise` itself.
    """

    stateless = True

    def __init__(
        self,
        module: Callable[[Nest], Nest],
        chunk_size: int | None = None,
        memory: int | str | None = None,
        batched: bool = True,
        *,
        batch_first: bool | None = None,
    ) -> None:
        super().__init__()
        if not callable(module):
            raise TypeError(f"module must be callable, but got {type(module).__name__}.")
        if isinstance(module, nn.RNNBase | nn.RNNCellBase):
            raise TypeError(
                f"{type(self).__name__} is for modules with no state, and would run this {type(module).__name__} "
                "across the frames. Use it as a layer without a wrapper. To freeze it, call requires_grad_(False)."
            )
        self.chunk_size = None if chunk_size is None else parse_count("chunk_size", chunk_size)
        self.memory = parse_memory(memory)
        self.module, self.batched, self.batch_first = module, batched, batch_first
        self._budget = Budget(self.memory or DEFAULT)

    @eager
    def forward(self, x: Nest, mask: Tensor | None = None) -> Nest:
        """Returns the module's output for every frame of `x`.

        Args:
            x: The input, ``[time, batch, ...]``, as a tensor, a NumPy array, or nested tuples, lists or dicts of those.
            mask: A ``[time, batch]`` mask of the frames to compute. The others are skipped, and their output is zero.
        """
        x = as_tensors(x, copy_up_to(self.memory or (DEFAULT if self.chunk_size else None)))
        layout = "[time, batch, ...]" if self.batched else "[time, ...]"
        shape = leading_shape(x, 1 + self.batched, "the input", layout)
        if mask is not None:
            mask = as_mask(mask, shape, "mask", layout.replace(", ...", ""))
        grid = Grid(shape, None if mask is None or mask.all() else mask.flatten().nonzero()[:, 0])
        device = device_of([self]) or leaves(x)[0].device
        rows = math.prod(shape) // max(1, shape[int(bool(self.batched and self.batch_first))])
        frames = Frames(self.module, [x], grid, device, rows)
        if not self._may_mix(frames):
            length = self._length(job := self._job(x, grid, device))
            if frames.counts_alike(length):
                whole = length >= grid.count
                return self._over(x, grid, device, [grid.count]) if whole else self._in_pieces(job, length)
        if not (self.batched and self.batch_first):
            return self._by_step(frames, x, grid)
        chosen = None if mask is None or grid.chosen is None else mask.T.flatten().nonzero()[:, 0]
        return swap_leading(self._by_step(frames, swap_leading(x), Grid(shape[::-1], chosen)))

    def _may_mix(self, frames: Frames) -> bool:
        """Whether it could matter which frames the module gets together."""
        grid, given = frames.grid, leaves(frames.args)
        single_step = grid.shape[int(bool(self.batched and self.batch_first))] == 1
        whole = grid.chosen is None and not (self.chunk_size or self.memory)
        if not grid.count or (single_step and whole):
            return False
        if keeps_frames_apart(self.module, given[0].ndim - len(grid.shape)):
            return False
        parts = parts_of([self])
        key = (
            torch.is_grad_enabled(),
            *((leaf.ndim, leaf.dtype, leaf.requires_grad) for leaf in given),
            *(part.training for part in parts.modules),
            *(weight.requires_grad for weight in parts.weights()),
        )
        if "_answers" not in self.__dict__:
            self._answers = Answers(self.module)
        frames.known = self._answers.of(self.module, key)
        return frames.may_mix()

    def _by_step(self, frames: Frames, x: Nest, grid: Grid) -> Nest:
        """Give the module the frames of one time step at a time. Time is the first axis of `x` and `grid`."""
        job, rows = self._job(x, grid, frames.device), math.prod(grid.shape[1:])
        if grid.chosen is not None:
            with torch.no_grad():
                self._refuse_mixing(frames, "padding", "Leave out the padding, or apply it to the real frames yourself")
        if (length := self._length(job)) >= grid.count:
            sizes = [rows] * grid.shape[0] if grid.chosen is None else (grid.chosen // rows).bincount().tolist()
            return self._over(x, grid, job.device, [size for size in sizes if size])
        if grid.chosen is None and (length >= rows or (self._lenient and frames.why_frames_mix(length))):
            return self._in_pieces(job, rows)
        way_out = f"Let a chunk have all {rows if grid.chosen is None else grid.count} frames"
        self._refuse_mixing(frames, f"running it in chunks of {length}", way_out, length)
        return self._in_pieces(job, length)

    def _refuse_mixing(self, frames: Frames, cause: str, way_out: str, length: int = 0) -> None:
        if (reason := frames.why_frames_mix(length)) is not None:
            raise ValueError(
                f"{type(self.module).__name__} mixes the frames of a step: {reason}. So {cause} would change its "
                f"answer. {way_out}. {KEEP_APART}"
            )

    def _job(self, x: Nest, grid: Grid, device: torch.device) -> Job:
        def advance(piece: slice, frames: Nest, state: None) -> tuple[Nest, None]:
            return self._apply_to(frames), state

        return Job(advance, x, None, grid, [self], device, self._what)

    @property
    def _what(self) -> str:
        return f"a {type(self).__name__} that runs in chunks"

    def _length(self, job: Job) -> int:
        """How many frames a piece may have."""
        length = self.chunk_size or job.grid.count
        if self.memory is None or job.grid.count <= 1 or (self._lenient and transformed()):
            return length
        cost, _ = self._budget.measure(job)
        if not self._lenient:
            require(self.memory, cost.of(1), "one frame")
        return max(1, min(length, cost.most_steps(self.memory)))

    _lenient = False  # whether the memory limit is only a default, which a single large frame may exceed

    def _in_pieces(self, job: Job, length: int) -> Nest:
        watch = watching()
        if watch is not None and watch.lasting and torch.is_grad_enabled():
            sizes = [min(length, job.grid.count - start) for start in range(0, job.grid.count, length)]
            return self._over(job.x, job.grid, job.device, sizes)  # a window's history is kept whole
        refuse_transforms(self._what)
        if watch is not None and torch.is_grad_enabled():
            hold(self._budget.measure(job)[0].of(length) + nbytes(job.x))
        return checkpointed(job, Plan(length, job.grid.count))[0]

    def _over(self, x: Nest, grid: Grid, device: torch.device, sizes: list[int]) -> Nest:
        """Apply the module to pieces of these `sizes` under plain autograd, which keeps all their activations."""
        frames = tree_map(lambda leaf: leaf.flatten(0, len(grid.shape) - 1), x)
        chosen = grid.chosen
        if chosen is not None and not len(chosen):
            # One harmless frame gives the output's form, and the weights the zero gradient that DDP waits for.
            none = torch.zeros(1, dtype=torch.bool, device="cpu")
            y = self._apply_to(fill(none, moved(tree_map(lambda leaf: leaf[:1], frames), device), 0))
            return tree_map(lambda leaf: leaf.expand(*grid.shape, *leaf.shape[1:]).clone(), select(none, y, None, 0))
        frames = moved(frames if chosen is None else tree_map(lambda leaf: leaf[chosen], frames), device)
        if len(sizes) == 1:
            y = self._apply_to(frames)
        else:
            y = gather(torch.cat, [self._apply_to(tree_map(Tensor.clone, part)) for part in pieces_of(frames, sizes)])

        def spread(leaf: Tensor) -> Tensor:
            if chosen is not None:
                leaf = leaf.new_zeros(math.prod(grid.shape), *leaf.shape[1:]).index_put((chosen,), leaf)
            return leaf.unflatten(0, grid.shape)

        return tree_map(spread, y)

    def _apply_to(self, frames: Nest) -> Nest:
        count = len(leaves(frames)[0])
        try:
            module = observed(self.module)
            y = (refusing_input_hooks(module) if on_a_copy.get() is self else module)(frames)
        except (RuntimeError, ValueError) as error:
            if self.batched and re.search("shape|size|channel|dimension", str(error)):
                self._refuse_single_video(frames, error)
                error.add_note(
                    f"{type(self).__name__} joined its input's first two axes, as time and batch, into frames of "
                    f"{describe(frames)}. If the input has one such axis, construct it with batched=False."
                )
            raise
        if not leaves(y) or any(leaf.shape[:1] != (count,) for leaf in leaves(y)):
            self._refuse_single_video(frames, None)
            raise ValueError(
                f"{type(self.module).__name__} got {count} frames and returned {describe(y)}. "
                "It must return tensors with one entry for each frame on their first axis."
            )
        return y

    def _refuse_single_video(self, frames: Nest, cause: Exception | None) -> None:
        """After a failed call, raise a clearer error if the frames have one axis too few for the first convolution."""
        convolutions = (part for part in parts_of([self]).modules if isinstance(part, _CONVOLUTIONS))
        first = next(convolutions, None)
        if self.batched and first is not None and isinstance(frames, Tensor) and frames.ndim == len(first.stride) + 1:
            raise _NoBatchAxis(
                f"{type(self).__name__} takes [time, batch, ...], and this input seems to have no batch axis: each "
                f"frame is {list(frames.shape[1:])}, one axis short for {type(first).__name__}. For a single video, "
                "construct it with batched=False, or pass video[:, None]."
            ) from cause

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in ("chunk_size", "memory") if getattr(self, name))


class Frozen(Framewise):
    """Applies a pretrained module to every frame of a sequence, and keeps that module from changing.

    It is a `Framewise` that turns off ``requires_grad`` on the module's weights, keeps the module in eval mode whatever
    you call ``train()`` on, and limits its memory. Use it for a feature extractor or a critic.

    Examples:
        >>> features = tt.Frozen(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))).train()
        >>> features(torch.randn(50, 2, 3, 9, 9)).requires_grad, features.module.training
        (False, False)

    Args:
        module: The pretrained ``nn.Module``. It takes ``n`` frames as ``[n, ...]`` and returns ``[n, ...]``.
        chunk_size: The largest number of frames that `module` gets at once.
        memory: A limit on the memory that one chunk of frames uses. If you pass neither this nor `chunk_size`, chunks
            are sized to 128MiB, and have at least one frame.
        batched: As for `Framewise`.
        batch_first: As for `Framewise`.

    If the input does not require a gradient, the output has no autograd graph, so you can compute it once and reuse it
    in every epoch. Otherwise the gradient passes through to the input, at the cost of a second forward pass.

    It freezes the weights again at every call. To fine-tune the module, use `Framewise`.
    """

    def __init__(
        self,
        module: nn.Module,
        chunk_size: int | None = None,
        memory: int | str | None = None,
        batched: bool = True,
        *,
        batch_first: bool | None = None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"Frozen needs an nn.Module, whose weights it can find, but got {type(module).__name__}.")
        lenient = chunk_size is None and memory is None
        super().__init__(module, chunk_size, DEFAULT if lenient else memory, batched, batch_first=batch_first)
        self._lenient = lenient
        self._freeze()

    def _freeze(self) -> None:
        module: Any = self.module
        if any(part.training for part in module.modules()):
            module.eval()
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.requires_grad, parameter.grad = False, None

    def _apply_to(self, frames: Nest) -> Nest:
        """Run the module on copies of its buffers.

        Some modules write to them in eval mode too, such as the observers of quantisation. An embedding with
        ``max_norm`` writes to its weight.
        """
        tables: list[Any] = [
            table
            for part in self.modules()
            if not isinstance(part, BatchNorm | torch.jit.ScriptModule)
            for table in (buffers_of(part), parameters_of(part) if getattr(part, "max_norm", None) else {})
        ]
        slots = [(table, name, own, own.clone()) for table in tables for name, own in table.items() if own is not None]
        try:
            for table, name, _, copy in slots:
                table[name] = copy
            with backward_in_eval([self], leaves(frames)[0].device):
                return super()._apply_to(frames)
        finally:
            for table, name, own, copy in slots:
                if table.get(name) is copy:
                    table[name] = own

    def train(self, mode: bool = True) -> Self:
        """Sets this wrapper's own mode. The wrapped module stays in eval mode."""
        self.training = mode
        self._freeze()
        return self

    @eager
    def forward(self, x: Nest, mask: Tensor | None = None) -> Nest:
        """Returns the module's output for every frame of `x`. Frames outside `mask` are skipped, and give zeros."""
        self._freeze()
        with nullcontext() if needs_gradient(x) else torch.no_grad():
            return super().forward(x, mask)
