"""Trials that look for mixing between rows, or between the parts of a call.

`rows_apart` answers from the recording of a trial. Only where it loses track are results compared. A difference is then
evidence of mixing, but equal results prove nothing, so they must never choose a faster path.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._autograd.attach import unique
from .._autograd.capture_mode import address
from .._nest import Nest, copied, is_inexact, leaves, tree_map
from .._torch_private import OperationMode
from .observer import observing
from .purity import outside_read
from .recording import Recorder, Recording, name_of
from .trial import apart, unnoticed

_SAMPLERS = {"bernoulli_", "uniform_", "normal_", "exponential_", "rand", "rand_like", "randn", "randn_like"}


@dataclass
class Tried:
    """A trial. All but its recorder is filled in when it ends."""

    recorder: Recorder
    updated: list[Tensor] = field(default_factory=list)  # what it both read and changed, as spectral norm does
    tallies: list[Tensor] = field(default_factory=list)  # the new values of what it updated from its data
    stores: bool = False  # whether it put a tensor where none was, which the next call may read
    result: Nest = None

    @property
    def recording(self) -> Recording:
        return self.recorder.recording

    @property
    def is_random(self) -> bool:
        """Whether its results depend on a draw that `_Steady` leaves as it is."""
        return any(op.draws and op.name not in _SAMPLERS for op in self.recording.ops)


@contextmanager
def tried(root: Any, *modes: Any) -> Iterator[Tried]:
    """A block for a trial of code that `root` reaches, whose operations go through the dispatch `modes`."""
    with apart(), observing(None), ExitStack() as stack:
        for mode in modes:
            stack.enter_context(mode)
        recorder, python = stack.enter_context(unnoticed(root))
        recorder.forgets, trial, places = True, Tried(recorder), [*map(address, python.tensors)]
        yield trial
        changes, roots = python.changes(), trial.recording.roots
        changed = [old for _, old, _ in changes if isinstance(old, Tensor)]
        moved = [tensor for tensor, place in zip(python.tensors, places, strict=True) if address(tensor) != place]
        replaced = {id(old): new for _, old, new in changes if isinstance(new, Tensor)}
        trial.tallies = _tallies(trial.recording, replaced | {id(each): each for each in moved})
        changed += moved
    # An embedding's ``max_norm`` acts only once.
    written = (roots[ref.root] for op in trial.recording.ops if "renorm" not in op.name for ref in op.writes)
    changed += [root.tensor for root in written if root.kind == "outside"]
    read = outside_read(trial.recording) if changed else ()
    trial.updated = unique(tensor for tensor in changed if address(tensor) in read)
    trial.stores = any(isinstance(new, Tensor) and not isinstance(old, Tensor) for _, old, new in changes)


def _tallies(recording: Recording, replaced: dict[int, Tensor]) -> list[Tensor]:
    """Copies of what has become of the outside tensors that were written to, or `replaced`, together with the data."""
    data, roots = recording.derived(ref.root for ref in recording.inputs), recording.roots
    written = {ref.root for op in recording.ops if "renorm" not in op.name for ref in op.writes} & data
    found = [roots[root].tensor for root in sorted(written) if roots[root].kind == "outside"]
    for index, root in enumerate(roots if replaced else ()):
        if root.kind == "outside" and id(root.tensor) in replaced and recording.derived([index]) & data:
            found.append(replaced[id(root.tensor)])
    return [each.detach().clone() for each in found]


def forward_trial(fn: Callable[..., Nest], args: Sequence[Nest], root: Any = None) -> Tried:
    """A trial of ``fn(*args)`` on copies, without gradients and with steady random numbers."""
    with torch.no_grad(), tried(root or fn, _Steady()) as trial:
        trial.result = trial.recorder.call(fn, copied(args))
    return trial


class _Steady(OperationMode):
    """Makes all random numbers the same, so that a row's do not depend on how many are drawn before them."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.fill_(0.4) if name_of(func) in _SAMPLERS else result


def results_differ(trial: Tried, others: Iterable[Tried], shared: Callable[[Nest], list[Tensor]] = leaves) -> bool:
    """Whether the trials differ in the part of their results that `shared` picks."""
    return any(any(map(differ, shared(other.result), shared(trial.result))) for other in others)


def varied(nest: Nest) -> Nest:
    """Other values for a trial. Those that were positive, or between 0 and 1, stay so."""
    return tree_map(lambda leaf: 0.5 * leaf + 0.25 if leaf.is_floating_point() else leaf, nest)


def differ(a: Tensor, b: Tensor) -> bool:
    """Whether they differ by more than rounding, which itself depends on the number of rows."""
    if a.shape != b.shape or not is_inexact(a) or not a.numel():
        return not torch.equal(a, b)
    coarsest = torch.get_autocast_dtype(a.device.type) if torch.is_autocast_enabled(a.device.type) else a.dtype
    tolerance = torch.finfo(coarsest).eps ** 0.5 * b.nan_to_num(0, 0, 0).abs().max().item()
    return not torch.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True)
