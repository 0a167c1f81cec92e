"""Whether a function of many frames treats each of them on its own, forward and backward.

Callers ask two questions. If `may_mix` has any doubt, they run the frames as the plain loop does, which is always
right. Only where that cannot be done do they ask `why_frames_mix`, so that a mere doubt does not become an error.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import cycle
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._autograd.capture_mode import CaptureMode, Sharded
from .._autograd.graph import as_leaf, capture
from .._interface.mixing import mixer
from .._memory.grid import Grid
from .._memory.job import Job
from .._nest import Nest, copied, gather, leaves, tree_map
from .._record.linearity import why_not_linear
from .._record.purity import data_reads, why_opaque
from .._record.python_state import PythonState
from .._record.recording import record_step
from .._record.row_counts import Hollow, Outline, may_count
from .._record.row_trials import Tried, differ, forward_trial, results_differ, tried
from .._record.rows_apart import why_rows_mix
from .._record.trial import apart
from .._torch_private import traced, transformed

KEEP_APART = (
    "To keep frames apart, put BatchNorm in eval mode (tt.Frozen does) or use LayerNorm or GroupNorm, and clip a "
    "gradient by value or by each frame's own norm."
)


class Frames:
    """A function, with the frames from which its trials take a few. `args` have the leading axes of `grid`.

    The plain code would give the function `together` frames at once.
    """

    def __init__(
        self, fn: Callable[..., Nest], args: Sequence[Nest], grid: Grid, device: torch.device, together: int
    ) -> None:
        self.fn, self.args, self.grid, self.device, self.together = fn, args, grid, device, together
        self.known: dict[Hashable, Any] = {}  # the answers so far. A caller may put those of earlier calls here

    def may_mix(self) -> bool:
        """False only if the recorded operations show that a few frames stay apart. `counts_alike` asks about more."""
        if "may mix" in self.known:
            return bool(self.known["may mix"])
        if transformed() or traced() or (python := PythonState(self.fn)).iterates or python.is_lazy():
            return True  # a trial could not run, or could not be undone
        try:
            trial, two = self._two, self._two.recording
            answer = bool(why_opaque(two) or data_reads(two) is None or why_rows_mix(two, 2))
        except Sharded:  # no trial may gather the weights, and ranks with different numbers of steps would hang
            self.known["counts"] = False
            return mixer(python.modules) is not None
        except Exception:  # it may need a whole batch. If it is simply wrong, the real call says so
            return True
        answer, data = (
            answer or bool(trial.updated or trial.tallies) or trial.stores,
            two.derived(ref.root for ref in two.inputs),
        )
        self.known["counts"] = may_count(python, two)
        if answer or all(ref.root in data for read in two.reads for ref in read.refs):  # no tensor acts as a switch
            self.known["may mix"] = answer
        else:
            self.known = dict(self.known)
        return answer

    def counts_alike(self, length: int) -> bool:
        """Whether the function is known to do to chunks of `length` frames what the plain code would have it do."""
        return all(map(self._is_as_for_two, self._counts(length)))

    def why_count_matters(self, counts: Iterable[int]) -> str | None:
        """The evidence that the function does something else for one of these numbers of frames, if there is any."""
        count = next((count for count in counts if self._is_as_for_two(count) is False), None)
        return None if count is None else f"it depends on their number, and does something else for {count} than for 2"

    def why_frames_mix(self, length: int = 0) -> str | None:
        """The evidence that frames mix, or None if there is none. With gradients off, it covers the forward pass.

        `length` is that of the chunks in which the frames are about to run.
        """
        if transformed() or traced():
            return None
        if (question := ("why", torch.is_grad_enabled())) not in self.known:
            if (python := PythonState(self.fn)).iterates:
                return "it takes values from an iterator at each call"
            if python.is_lazy():  # this trial creates the weights, and keeps them
                Job(self._advance, self.args, None, self.grid, python.modules, self.device, "a trial").measure()
            try:
                self.known[question] = self._evidence()
                self.known["counts"] = may_count(python, self._two.recording)
            except Exception:  # it cannot run on a few frames, as the real call will say
                return None
        if self.known[question] is None and length and self.known.get("branches") and self._branch_mixes(length):
            return "it branches on its data, and a frame's result then changes with the other frames of its chunk"
        return self.known[question] or self.why_count_matters(self._counts(length))

    def _branch_mixes(self, length: int) -> bool:
        """Only the real frames show which way a branch goes. So the first frame runs beside each chunk, and alone."""
        first = self._some([0])
        with tried(self.fn) as trial, torch.no_grad(), trial.recorder.operations(backward=False):
            alone = self.fn(*copied(first))
            for start in range(1, self.grid.count, length):
                chunk = self.grid.take(self.args, slice(start, min(start + length, self.grid.count)), self.device)
                joint = self.fn(*gather(torch.cat, [first, chunk]))
                single = gather(torch.cat, [alone, self.fn(*tree_map(lambda leaf: leaf[:1].clone(), chunk))])
                if any(differ(a[:2], b) for a, b in zip(leaves(joint), leaves(single), strict=True)):
                    return True
        return False

    def _advance(self, piece: slice, args: Sequence[Nest], state: None) -> tuple[Nest, None]:
        return self.fn(*args), state

    def _evidence(self) -> str | None:
        """A reduction over the frames is evidence whatever the data.

        Where the analysis merely loses track, at an operation that it does not know or that moves frames around, the
        results for different chunks are compared.
        """
        # An axis that happens to be as long as there are frames can be mistaken for theirs, but not for both counts.
        two, three = self._two.recording, self._recorded(self.fn, self._some([0, self.grid.count // 2, -1])).recording
        data, draws = three.derived(ref.root for ref in three.inputs), any(op.draws for op in three.ops)
        reads = (ref for read in three.reads if not read.validates for ref in read.refs)
        self.known["branches"] = not draws and any(ref.root in data for ref in reads)
        if (found := why_rows_mix(three, 3)) is not None and (again := why_rows_mix(two, 2)) is not None:
            if found.certain and again.certain:
                return found.reason
            if (reason := why_not_linear(three)) is not None:
                return f"{reason}, and {found.reason}"
        if self._two.updated:
            return "each call updates a tensor that the next one reads, as spectral norm does in training mode"
        if self._two.tallies and self._tallies_differ():
            return "it keeps a statistic, such as a running mean, that depends on which frames it gets together"
        # Replace the first of three frames, and drop it. Dropping it would shift the random numbers of the others.
        others = [self.grid.count // 2, -1]
        trial = forward_trial(self.fn, self._some([0, *others]))
        variants = [[-1, *others]] if trial.is_random else [[-1, *others], others]
        if results_differ(trial, (forward_trial(self.fn, self._some(each)) for each in variants), _last(2)):
            return "a frame's result changes with the other frames of its chunk"
        return None

    def _tallies_differ(self) -> bool:
        parts = [self._some([0, -1]), self._some([self.grid.count // 2, -1])]
        together = forward_trial(self.fn, gather(torch.cat, parts))
        in_turn = forward_trial(lambda *each: [self.fn(*args) for args in each], parts, self.fn)
        return any(map(differ, in_turn.tallies, together.tallies))

    def _counts(self, length: int) -> list[int]:
        """The numbers of frames that the plain code passes, and that chunks of `length` have."""
        return [self.together, min(length, self.grid.count), length and self.grid.count % length]

    def _is_as_for_two(self, count: int) -> bool | None:
        """Whether the function does to so many frames what it does to two. None if the trials leave a doubt."""
        if count in (0, 2) or not self.known.get("counts", False):
            return True
        if (question := ("count", count, torch.is_grad_enabled())) not in self.known:
            try:
                self.known[question] = self._compared(count)
            except Exception:  # it needs its data, or refuses so many frames
                self.known[question] = None
        return self.known[question]

    def _compared(self, count: int) -> bool | None:
        two = self._outline_of_two
        try:
            other = self._outline(count)
        except RuntimeError:  # only for this number does it reach an operation that needs real tensors
            return None if count == 1 else False
        if two.scales_to(other):
            return True
        if count == 1:  # for which torch takes other paths too
            one, both = (forward_trial(self.fn, self._some(each)) for each in ([-1], [0, -1]))
            return False if not one.is_random and results_differ(one, [both], _last(1)) else None
        # A loop over the frames has more operations for more of them, but of the same kinds.
        loops = not two.scales_to(other if count == 3 else self._outline(3))
        return None if loops and {*two.kinds} == {*other.kinds} else False

    @cached_property
    def _outline_of_two(self) -> Outline:
        return self._outline(2)

    def _outline(self, count: int) -> Outline:
        """From a trial on so many hollow frames. Its tests of the data go as they went for the two real ones."""
        truths = cycle([read.truth is not False for read in self._two.recording.reads] or [True])
        hollow = Hollow(truths.__next__)

        def frames_like(leaf: Tensor) -> Tensor:
            shape = count, *leaf.shape[len(self.grid.shape) :]
            return as_leaf(hollow.tensor(shape, leaf.dtype, self.device), leaf.requires_grad)

        def totals(*args: Nest) -> Nest:
            """Single numbers, so that the cotangents need no memory. Through the product they become hollow."""
            return [(leaf * leaf.detach()).sum() for leaf in leaves(self.fn(*args))]

        with apart():
            return Outline.of(self._recorded(totals, tree_map(frames_like, self.args), hollow).recording, count)

    @cached_property
    def _two(self) -> Tried:
        return self._recorded(self.fn, self._some([0, -1]))

    def _some(self, positions: list[int]) -> Nest:
        pieces = [slice(start := position % self.grid.count, start + 1) for position in positions]
        with apart(), torch.enable_grad():
            return gather(torch.cat, [self.grid.take(self.args, piece, self.device) for piece in pieces])

    def _recorded(self, fn: Callable[..., Nest], args: Sequence[Nest], *modes: Any) -> Tried:
        """Torch's own backward formulas mix no more than the forward pass does, so only others are recorded."""

        def without_saving(*args: Nest) -> Nest:
            with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _not_saved):
                return fn(*args)

        with suppress(_NotSaved):
            with tried(self.fn, *modes) as trial:
                watch = CaptureMode(lasting=False)
                watch.undone = True
                _, graph = capture(lambda *copies: trial.recorder.call(without_saving, copies), args, watch)
            if not graph.custom:
                return trial
        with tried(self.fn, *modes) as trial:
            record_step(fn, args, trial.recorder)
        return trial


class _NotSaved(Exception):
    """The function takes a gradient itself, so its trial must keep its activations."""


def _not_saved(packed: None) -> NoReturn:
    raise _NotSaved


def _last(count: int) -> Callable[[Nest], list[Tensor]]:
    return lambda y: [leaf[-count:] for leaf in leaves(y)]
