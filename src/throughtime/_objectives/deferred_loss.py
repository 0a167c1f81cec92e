"""The slower path of `framewise_loss`, for a function whose backward pass is not linear, such as one that clips.

The fast path backpropagates each chunk at once, and rescales the gradients when the gradient of the loss is known. That
is wrong unless the backward pass is linear. Here the chunks are recomputed during `backward()` instead, so they get the
same gradients as in a plain loss.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._checkpoint.budget import Plan, require
from .._checkpoint.grid import Grid, Joined
from .._checkpoint.job import Job
from .._checkpoint.recompute import checkpointed
from .._compiler.purity import why_opaque
from .._compiler.recording import warn_user
from .._compiler.rows_apart import why_rows_mix
from .._compiler.trial import judge_backward
from .._interface.layer import moved
from .._layers.borrowing import Wrapper
from .._nest import Nest, detached, leaves, tree_map
from .aux_outputs import LossFunction

_TRIAL_FRAMES = 3


class FunctionModule(Wrapper):
    """Wraps a function as a module, so that the library can find the modules that the function uses."""

    stateless = True

    def __init__(self, fn: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module = fn


class DeferredLoss:
    """One call of `framewise_loss` that leaves all backward passes to `backward()`."""

    def __init__(self, fn: LossFunction, args: Nest, grid: Grid, device: torch.device) -> None:
        self.fn, self.args, self.grid, self.device = fn, args, grid, device
        self.elements: dict[int, int] = {}  # the number of losses in each chunk, by its first frame
        self.job = Job(self.advance, args, None, grid, [FunctionModule(fn.fn)], device, "framewise_loss")

    def advance(self, piece: slice, frames: Nest, state: None) -> tuple[tuple[Tensor, Nest], None]:
        """Return the summed loss of each frame in a chunk, and the extra results. `Job` requires the unused state."""
        losses, aux = self.fn.with_aux(*frames)
        self.elements[piece.start] = losses.numel()
        sums = losses.reshape(len(losses), -1).sum(1, dtype=torch.promote_types(losses.dtype, torch.float32))
        return (sums, aux), state

    def total(self, length: int, chunk_size: int | None, memory: int | None, reduction: str) -> tuple[Tensor, Nest]:
        """Return the loss and the extra results.

        The frames run in chunks of `length`. If the backward pass mixes frames, as clipping by norm does, they all run
        at once.
        """
        count = self.grid.count
        mixing = None if length >= count else self._why_frames_mix()
        if mixing is not None and memory is not None:
            reason = f"all frames at once: the backward pass of fn is not linear, and {mixing}"
            require(memory, self.job.measure()[0].of(count), reason)
        elif mixing is not None and chunk_size is not None:
            warn_user(f"framewise_loss runs all frames at once: the backward pass of fn is not linear, and {mixing}.")
        self.elements.clear()
        if length < count and mixing is None:
            losses, aux = checkpointed(self.job, Plan(length, count))[0]
        else:
            at = self.grid.at(slice(0, count))
            frames = tree_map(lambda leaf: leaf[at].clone() if isinstance(at, slice) else leaf[at], self.args)
            losses, aux = self.advance(slice(0, count), moved(frames, self.device), None)[0]
            (whole := Joined(self.grid)).write(slice(0, count), aux)
            aux = whole.nest
        return losses.sum() / (max(1, sum(self.elements.values())) if reduction == "mean" else 1), detached(aux)

    def _why_frames_mix(self) -> str | None:
        """Say why the backward pass may mix the gradients of different frames, or return None if it cannot."""
        rows = min(_TRIAL_FRAMES, self.grid.count)
        frames = self.grid.take(self.args, slice(0, rows), self.device)
        reason, recording = judge_backward(self.fn, frames)
        if recording is None or why_opaque(recording) or any(read.backward for read in recording.reads):
            return reason
        return why_rows_mix(recording, rows, [0] * len(leaves(frames)), [0])
