"""Finds a stateless module whose backward pass mixes frames, as clipping by norm does, before it is run in pieces."""

from collections.abc import Callable

import torch

from .._autograd.capture_mode import watching
from .._autograd.graph import as_leaf
from .._compiler.recording import Recording, warn_user
from .._compiler.trial import judge_backward
from .._nest import Nest, tree_map
from .._torch_private import DisableTorchFunction

_TRIAL_FRAMES = 3
_ADVICE = (
    "Each chunk has a backward pass of its own, so a gradient that is clipped or scaled by its norm would depend on "
    "the chunks. Clip by value or by each frame's own norm, put the hook on the input or output of the whole call, or "
    "run without memory= and chunk_size=."
)


def check_later(module: Callable[[Nest], Nest], name: str, frames: Nest) -> None:
    """If `frames` are the first piece of a call, leave a check of `module` with the code that runs the pieces.

    That code runs the check only if the piece's graph turns out to have hooks or custom Functions.
    """
    if (watch := watching()) is None or watch.piece_checks is None:
        return
    with DisableTorchFunction():
        first = tree_map(lambda leaf: as_leaf(leaf.detach()[:1].clone(), leaf.requires_grad), frames)

    def check() -> None:
        trial = tree_map(lambda leaf: as_leaf(torch.cat([leaf.detach()] * _TRIAL_FRAMES), leaf.requires_grad), first)
        reason, recording = judge_backward(module, (trial,))
        if reason is None or recording is None:
            return
        totals = _totals(recording)
        if line := _scaled_by(totals, recording):
            raise ValueError(
                f"{name} is run in chunks, but its backward pass scales the gradient by a number that it computes from "
                f"the gradients of all frames, at {line}. {_ADVICE}"
            )
        for read in recording.reads:
            if any(ref.root in totals for ref in read.refs):
                warn_user(
                    f"{name} is run in chunks, and its backward pass reads a number that it computes from the "
                    f"gradients of all frames, at {read.line}. That is harmless if it only logs it. {_ADVICE}"
                )

    watch.piece_checks.append(check)


def _gradients(recording: Recording) -> set[int]:
    return recording.derived(ref.root for ref in recording.cotangents if ref is not None)


def _totals(recording: Recording) -> set[int]:
    """The single numbers that the backward pass computes from gradients, which therefore cover all frames."""
    gradients = _gradients(recording)
    results = (ref for op in recording.ops if not op.is_view for ref in op.results)
    return {ref.root for ref in results if ref.root in gradients and all(size == 1 for size in ref.shape)}


def _scaled_by(totals: set[int], recording: Recording) -> str | None:
    """The user's line at which a gradient is multiplied or divided by one of `totals`, if there is one."""
    others = _gradients(recording) - totals
    for op in recording.ops:
        roots = {ref.root for ref in op.inputs}
        if op.name.rstrip("_") in ("mul", "div", "where") and roots & totals and roots & others:
            return str(op.line)
    return None
