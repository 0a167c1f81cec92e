"""Whether a function of many steps gives the same result when its input is split in time.

Starts, padding, windows and memory limits all split a call, so they raise an error on evidence that it does not.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .._interface.layer import pieces_of
from .._modules.wrappers import Multistep, Recurrent
from .._nest import Nest, copied, gather
from .._record.answers import Answers
from .._record.python_state import PythonState
from .._record.row_trials import Tried, forward_trial, results_differ, varied
from .._record.rows_apart import batch_statistic
from .._record.trial import apart
from .._torch_private import DisableTorchFunction, parametrize_cache, traced, transformed

Steps = Callable[[Nest, Nest], tuple[Nest, Nest]]  # (x, state) -> (y, state), with time first

_DRAWS = (
    "it draws random numbers once for a whole call, as weight dropout and locked dropout do, so each part would get "
    "other ones. Draw them before the call, or register weight dropout as a parametrization of a built-in layer that "
    "has dropout=0"
)
_DIFFERS = (
    "its output changes when its input is split in time. It may read later steps, or use earlier steps or a position "
    "that its state does not hold. Keep those in the state, or call the module yourself on whole sequences"
)
_UPDATES = (
    "each call updates a tensor that it reads, as spectral norm does in training mode, so each part would update it "
    "again. Keep that tensor in the state, or make the call inside `with torch.nn.utils.parametrize.cached():`, which "
    "computes each parametrized weight once"
)


def trials_of(wrapper: Recurrent) -> tuple[dict[Hashable, Any], PythonState] | None:
    """What trials have shown of the layer as it is now, and all that it reaches. None if no trial can run."""
    if torch.compiler.is_compiling() or transformed() or traced():
        return None
    with DisableTorchFunction():
        notes = vars(wrapper)
        answers = notes["_answers"] = notes.get("_answers") or Answers(wrapper)
        learns = (tensor.requires_grad for tensor in answers.python.tensors)
        known = answers.of(wrapper, (torch.is_grad_enabled(), bool(parametrize_cache()[0]), *learns))
    return None if answers.python.is_lazy() else (known, answers.python)


def refuse_splitting(wrapper: Multistep, name: str, fn: Steps, step: Nest, state: Nest, replays: bool) -> None:
    """Raise an error if trials of `fn` on inputs like `step`, which has one step, show that splitting matters.

    `replays` says that the caller gives every part the same random numbers.
    """
    if (found := trials_of(wrapper)) is None:
        return
    known, python = found
    if "split" not in known and not python.iterates:
        with suppress(Exception), apart():  # the call itself will raise it
            known["split"] = _evidence(python, fn, step, state, replays)
    if (reason := known.get("split")) is not None:
        raise ValueError(f"starts=, lengths=, a window or memory= would run {name} in parts, but {reason}.")


def _evidence(python: PythonState, fn: Steps, step: Nest, state: Nest, replays: bool) -> str | None:
    x = gather(torch.cat, [step, varied(step), varied(varied(step))])

    def trial(sizes: Sequence[int], unsettled: Sequence[Tensor] = ()) -> Tried:
        """Calls with these numbers of steps. The `unsettled` tensors first get other values."""

        def run(x: Nest, state: Nest) -> Nest:
            for tensor in unsettled:  # at its fixed point, an iteration would not show how often it has run
                tensor.copy_(varied(tensor))
            outputs = []
            for piece in pieces_of(x, sizes):
                y, state = fn(copied(piece), state)
                outputs.append(copied(y))
            return gather(torch.cat, outputs)

        return forward_trial(run, (x, state), python.roots)

    whole = trial([3])
    if (reason := batch_statistic(whole.recording)) is not None:
        return f"it mixes the frames that it gets: {reason}"
    parts = trial([2, 1])
    if not replays and _drawn(whole) < _drawn(parts):
        return _DRAWS
    training = [module for module in python.modules if module.training and whole.is_random]
    try:
        for module in training:
            module.training = False  # so that dropout does not hide a difference
        if (updated := whole.updated) or training:
            whole, parts = trial([3], updated), trial([2, 1], updated)
    finally:
        for module in training:
            module.training = True
    return None if whole.is_random or not results_differ(whole, [parts]) else _UPDATES if updated else _DIFFERS


def _drawn(trial: Tried) -> int:
    return sum(math.prod(op.results[0].shape) for op in trial.recording.ops if op.draws)
