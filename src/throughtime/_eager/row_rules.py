"""What `Rows` must know of a user's layer in order to start some rows, or pad them, and leave the others alone."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._interface.masks import fill, select
from .._interface.mixing import Unmixed
from .._modules.wrappers import Recurrent
from .._nest import Nest, axes_of, detached, leaves, structure, tree_map
from .._record.observer import current
from .._record.purity import data_reads, why_opaque
from .._record.python_state import Move, PythonState
from .._record.row_trials import forward_trial, results_differ, varied
from .._record.rows_apart import batch_statistic, why_rows_mix
from .._record.trial import apart, unnoticed
from .own_gradient import ByRows
from .splits import trials_of
from .state_checks import check_axis, name_of


class RowRules:
    """`call` takes ``(x, state, *context)``, with the batch of `x` on `axis`."""

    def __init__(
        self, wrapper: Recurrent, initial: Nest, call: Callable[..., Any], axis: int, context: Sequence[Nest] = ()
    ) -> None:
        self.wrapper, self.initial, self.axis, self.context = wrapper, initial, axis, context
        self.by_rows = ByRows(call, [axis, wrapper.batch_dim, *[0] * len(context)])

    def check_axis(self, x: Nest, y: Nest, state: Nest) -> None:
        if self.initial is None and not self.wrapper.declares_batch:  # an initial state shows the axis by its one row
            like_output = [leaf.shape[self.axis :] for leaf in leaves(y)]
            check_axis(self.wrapper, state, leaves(x)[0].shape[self.axis], like_output, x, self.axis)

    def examine_init(self, x: Nest) -> None:
        """Note whether ``init`` reads the values of its input, so that it says nothing of a row that is padding."""
        if self.initial is None and (init := self.wrapper.init) is not None and self.wrapper.init_reads_input is None:
            reads = True
            with suppress(Exception), apart(), torch.no_grad(), unnoticed(init) as (recorder, _):
                recorder.call(init, (tree_map(lambda leaf: leaf.detach()[(0,) * self.axis].clone(), x),))
                recording = recorder.recording
                data = recording.derived(ref.root for ref in recording.inputs)
                reads = any(ref.root in data for ref in recording.outputs)
            self.wrapper.init_reads_input = reads  # after the trial, which would undo it

    @cached_property
    def _known(self) -> dict[Hashable, bool] | None:
        """For each form of arguments, whether idle rows are left out. None if the layer has no backward code."""
        if not torch.is_grad_enabled() or self._trials is None:
            return None
        known, python = self._trials
        return known if python.has_backward_code() else None

    @cached_property
    def _trials(self) -> tuple[dict[Hashable, Any], PythonState] | None:
        return trials_of(self.wrapper)

    def _refuse_mixing(self, known: dict[Hashable, Any], x: Nest, state: Nest, rows: Tensor) -> None:
        """Idle rows run on copies of a real row, so they must not affect the others."""
        if (key := ("mixes", state is None, bool(rows.any()))) not in known:
            with suppress(Exception), apart():  # the call itself will raise it
                known[key] = self._why_rows_mix(rows, (self._one_step(x), state, *self.context))
        if (reason := known.get(key)) is not None:
            self.check_axis(x, None, state)  # a wrong batch axis looks like mixing
            raise ValueError(
                f"{name_of(self.wrapper)} mixes the rows of a batch: {reason}. So padding, or starting some rows "
                "without init=, would change its answer. Compute statistics over each row's own features, or batch "
                "sequences of the same length."
            )

    def _why_rows_mix(self, rows: Tensor, args: Sequence[Nest]) -> str | None:
        """What the step reads into Python is not held against it, since it may only be logged."""
        fn, dims = self.by_rows
        filled = [fill(rows, *pair) for pair in zip(detached(args), dims, strict=True)]
        trial = forward_trial(fn, filled)
        recording = trial.recording
        if not rows.any():
            return batch_statistic(recording)
        axes = axes_of(list(dims), filled), axes_of(list(dims[:2]), list(trial.result))
        found = None if (opaque := why_opaque(recording)) else why_rows_mix(recording, len(rows), axes, False)
        if found is not None and found.certain:
            return found.reason
        if found is None and not opaque and data_reads(recording) == []:
            return None

        def shared(results: Nest) -> list[Tensor]:
            return leaves([select(rows, own, None, dim) for own, dim in zip(results, dims, strict=False)])

        others = [
            own if own is None else select(~rows, varied(own), own, dim) for own, dim in zip(filled, dims, strict=True)
        ]
        differs = results_differ(trial, [forward_trial(fn, others)], shared)
        return "one row's result changes with the others" if differs else None

    def _one_step(self, x: Nest) -> Nest:
        return tree_map(lambda leaf: leaf[:1], x) if self.axis else x

    @property
    def has_backward_code(self) -> bool:
        return self._known is not None

    def on_rows(self, x: Nest, state: Nest, rows: Tensor, on_all: Callable[[], Any]) -> tuple[Nest, Nest]:
        """Results that hold for `rows`, and give no gradient for the others. `on_all` calls the layer on all rows."""
        if self._trials is None or self._trials[1].iterates:
            on_all = Unmixed().around(on_all)
        else:
            self._refuse_mixing(self._trials[0], x, state, rows)
        if self._known is None:
            return on_all()
        if (key := structure(args := (self._one_step(x), state, *self.context), gradients=False)) not in self._known:
            self._known[key] = self.by_rows.skips_rows(args, len(rows), name_of(self.wrapper))
        if not self._known[key]:
            return on_all()
        if not rows.any():
            return detached(on_all())
        if current.watch is not None:
            on_all()  # a program is found from a step on all rows
        if current.observer is not None:
            current.observer.complete = False
        return self.by_rows.only(rows, (x, state, *self.context))

    def both(self, going: Callable[[], Any], starting: Callable[[], Any], new: Tensor) -> tuple[Any, Any]:
        """The results of two calls of one step: with the state, and with None for the rows `new`.

        Each call finds the layer's attributes as they were, and each row keeps what its own call has stored there.
        """
        python = PythonState(self.wrapper.module)
        first, stored = going(), python.read_moves()
        for move in stored.values():
            move.put(move.old)
        second, restarted = starting(), python.read_moves()
        try:
            left = {key: self._merged(stored.get(key), move, new) for key, move in restarted.items()}
        except ValueError:
            python.restore()
            raise
        for key, move in (stored | restarted).items():
            move.put(left.get(key, move.new))
        return first, second

    def _merged(self, going: Move | None, starting: Move, new: Tensor) -> Any:
        ours, theirs = starting.old if going is None else going.new, starting.new
        alike = structure(ours, gradients=False) == structure(theirs, gradients=False)
        if alike and all(leaf.shape[:1] == new.shape for leaf in leaves(ours)):
            return select(new, theirs, ours, 0) if leaves(ours) else ours
        if going is not None and not isinstance(ours, int):  # each step replaces it, as with a logged mean
            return ours
        raise ValueError(
            f"{name_of(self.wrapper)} sets {starting.what} when its state is None, for all rows at once, but only some "
            "rows start a sequence here. Keep that value in the state, or store a tensor of [batch, ...]."
        )
