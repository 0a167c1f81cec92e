"""The loop for any layers, head, loss and optimizer: what a `Stateful` with the same window does, step by step.

It holds the trace itself, because a late label needs the window of an earlier step than the last.
"""

from array import array
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd.attach import Cotangents, Gradients, attach
from .._autograd.devices import upload
from .._autograd.graph import autocast_uncached
from .._autograd.parts import parts_of
from .._interface.layer import States, Trace, moved, single_steps
from .._interface.masks import Masks, masked
from .._layers.realtime.layer import Carried
from .._nest import Nest, axes_of, copied, describe, detached, gather, leaves, refill, stored_values, tree_map
from .interrupts import uninterrupted
from .losses import Labels, check_labels
from .recipe import LABELLED, OVERFLOWS, SKIPPED, STEPS, UPDATES, Recipe, Stream


class _Step(NamedTuple):
    """A recorded step that waits for its label."""

    when: int
    features: Nest  # [1, batch, ...]
    real: Tensor  # [batch]


class _Outcome(NamedTuple):
    """A step that has been worked out, and has changed nothing yet."""

    step: _Step | None
    state: States
    trace: Trace | None
    output: Tensor | None = None
    gradients: list[tuple[Tensor, Any]] | None = None
    norm: Tensor | None = None  # of the gradients


class OrdinaryLoop:
    """A `Loop` in plain PyTorch."""

    compiled = False

    def __init__(self, recipe: Recipe, stream: Stream, batch: int) -> None:
        self.recipe, self.batch, self.counts = recipe, batch, array("q", stream.counts)
        self.core, self.top = self.recipe.split()
        self.signature, device = self.core.signature(), self.core.device
        self.state: States = moved(stream.state, device) or [None] * len(recipe.modules)
        self.fresh = torch.ones(batch, dtype=torch.bool, device="cpu") if stream.fresh is None else stream.fresh
        self.trace = None if stream.history is None else self.core.adopt(stream.history, False)
        self.waiting: deque[_Step] = deque()
        if stream.when is not None and stream.real is not None:
            features = single_steps(moved(stream.features, device))
            self.waiting.extend(map(_Step, stream.when.tolist(), features, stream.real))
        self.blank: Tensor | None = None  # one step's predictions, all NaN

    def refresh(self) -> bool:
        """Take the layers as they are now. False if the trace no longer fits them."""
        self.core, self.top = self.recipe.split()
        return self.core.signature() == self.signature

    def export(self) -> Stream:
        history = None if self.trace is None else self.trace.export()
        stream = Stream(list(self.counts), copied(self.state), self.fresh.clone(), history)
        if not self.waiting:
            return stream
        when, features, real = zip(*self.waiting, strict=True)
        return stream._replace(
            when=torch.tensor(when, device="cpu"),
            features=gather(torch.cat, features),
            real=torch.stack(real),
        )

    def run(self, x: Nest, starts: Tensor | None, labels: Tensor | None, steps: int) -> Tensor | None:
        # Autocast would keep its casts of the weights from the first step on.
        with torch.inference_mode(False), torch.enable_grad(), autocast_uncached():
            x, predictions = detached(x), None
            unchecked = labels = None if labels is None else labels.detach()
            given = None if labels is None else Labels(self.recipe.loss, labels)
            usable = None if x is None else _finite_rows(x)
            if x is None and labels is not None and self.blank is not None:
                check_labels(self.recipe.loss, labels, self.blank.shape[1:])
                unchecked = None
            for t in range(steps):
                x_t = tree_map(lambda leaf, t=t: upload(leaf[t : t + 1], self.core.device or leaf.device), x)
                fresh = self.fresh if starts is None else self.fresh | starts[t]
                prediction = self._step(x_t, None if usable is None else usable[t].clone(), fresh, given, t, unchecked)
                if prediction is not None:
                    if predictions is None:
                        predictions = prediction.new_empty(steps, *prediction.shape)
                    predictions[t] = prediction
                unchecked = unchecked if self.blank is None else None
            return predictions

    def _step(
        self, x: Nest, real: Tensor | None, fresh: Tensor, labels: Labels | None, t: int, unchecked: Tensor | None
    ) -> Tensor | None:
        """Work out a whole step, and only then change anything. `real` are the rows whose input is finite."""
        counts, later = array("q", self.counts), 0
        found = _Outcome(None, self.state, self.trace)
        if real is not None:
            real, found = self._advance(x, real, fresh, labels, t, unchecked)
            fresh = fresh & ~real
            counts[STEPS] += 1
            counts[SKIPPED] += self.batch - int(real.sum())
        else:
            if self.waiting and self.waiting[0].when == counts[LABELLED]:
                found, later = found._replace(step=self.waiting[0]), len(self.waiting) - 1
            found = self._learned(found, later, labels, t, unchecked)
        step, state, trace, output, gradients, norm = found
        if labels is not None:
            counts[LABELLED] += 1
            if step is not None and trace is not None:
                trace = _kept(trace, self.recipe.stored_steps - 1 + later, counts)
        if gradients is not None and norm is not None:
            gradients = self._clipped(gradients, norm.cpu(), counts)

        with uninterrupted():
            if gradients is not None:
                self._optimize(gradients)
            if step is not None and labels is None:
                self.waiting.append(step)
            elif step is not None and x is None:
                self.waiting.popleft()
            self.counts, self.state, self.trace, self.fresh = counts, state, trace, fresh
        if x is None or self.blank is None:
            return None
        if step is None or output is None:
            return self.blank
        if step.real.all():
            return output.detach()
        return self.blank.index_copy(0, upload(step.real.nonzero()[:, 0], output.device), output.detach())

    def _advance(
        self, x: Nest, real: Tensor, fresh: Tensor, labels: Labels | None, t: int, unchecked: Tensor | None
    ) -> tuple[Tensor, _Outcome]:
        """The usable rows, and their step. It is taken again without any row whose state or output is not finite."""
        while real.any():
            found, spoiled = self._record(x, real, fresh)
            assert found.step is not None
            # To wait for a device once and not twice, go on in hope, and read the rows with the gradient's norm.
            hopeful = labels is not None and not spoiled.is_cpu and self._head_can_run_again()
            if hopeful:
                harmless = tree_map(_finite, found.step.features)
                found = self._learned(
                    found._replace(step=found.step._replace(features=harmless)), 0, labels, t, unchecked
                )
                if found.norm is not None:
                    both = torch.cat([found.norm.to(spoiled.device)[None], spoiled.to(found.norm.dtype)]).cpu()
                    found, spoiled = found._replace(norm=both[0]), both[1:] != 0
            spoiled = real & spoiled.cpu()
            if not spoiled.any():
                return real, found if hopeful else self._learned(found, 0, labels, t, unchecked)
            real = real & ~spoiled
        if self.blank is None:
            self._probe(x)
        return real, self._learned(_Outcome(None, self.state, self.trace), 0, labels, t, unchecked)

    def _head_can_run_again(self) -> bool:
        """Buffers, such as running statistics, would keep the mark of a step that is dropped."""
        modules = [self.recipe.head, *(() if self.top is None else self.top.modules)]
        return not any(
            part.training and next(part.buffers(False), None) is not None for part in parts_of(modules).modules
        )

    def _record(self, x: Nest, real: Tensor, fresh: Tensor) -> tuple[_Outcome, Tensor]:
        """The step of the rows `real`, and, on their device, the rows that it has spoiled."""
        core, count = self.core, len(self.core.modules)
        masks = Masks((fresh & real)[None], real[None])[0:1]
        if not masks.blank:
            core.check_pieces(masks, False)
        state = self.state[:count] if core.owns_state else copied(self.state[:count])
        keep = 1 if self.trace is None else self.trace.steps + 1
        y, state, trace = core.record(x, state, masks, self.trace, keep, sliding=True)
        # An infinite state may be meant, as with a running maximum that starts from -inf.
        flags = [
            (leaf.isnan(), dim) for leaf, dim in zip(leaves(state), axes_of(list(core.batch_dims), state), strict=True)
        ]
        spoiled = self._rows([*flags, *((~leaf.isfinite(), 1) for leaf in leaves(y))])
        state = [*(state if core.owns_state else copied(state)), *self.state[count:]]
        return _Outcome(_Step(self.counts[STEPS], detached(y), real), state, trace), spoiled

    def _rows(self, flags: Sequence[tuple[Tensor, int | None]]) -> Tensor:
        """The rows in which any of the flags, each with its batch axis, is set."""
        rows = torch.zeros(self.batch, dtype=torch.bool, device=flags[-1][0].device)
        for flag, dim in flags:
            if dim is not None and flag.shape[dim : dim + 1] == (self.batch,) and flag.numel():
                rows |= flag.movedim(dim, 0).reshape(self.batch, -1).any(1).to(rows.device)
            else:
                rows |= flag.any().to(rows.device)
        return rows

    def _learned(
        self, found: _Outcome, later: int, labels: Labels | None, t: int, unchecked: Tensor | None
    ) -> _Outcome:
        """With the prediction of its step, which `later` ones follow in the trace, and the gradients of its loss."""
        step, trace, output = found.step, found.trace, None
        if step is not None and trace is not None:
            features = step.features if labels is None else self._attached(step, trace.before(later))
            with torch.set_grad_enabled(labels is not None):
                output = self._head(features, step.real)
        if unchecked is not None and self.blank is not None:
            check_labels(self.recipe.loss, unchecked, self.blank.shape[1:])
        loss = None if labels is None or step is None or output is None else labels.mean_loss(t, step.real, output)
        if loss is None or not (weights := self.recipe.trained()):
            return found._replace(output=output)
        gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        values = [stored_values(each) for each in gradients if each is not None]
        norm = torch.nn.utils.get_total_norm(
            [each.to(torch.promote_types(each.dtype, torch.float32)) for each in values]
        )
        return found._replace(output=output, gradients=list(zip(weights, gradients, strict=True)), norm=norm)

    def _probe(self, x: Nest) -> None:
        """Learn the shape of a prediction when no usable input has come yet."""
        with torch.no_grad():
            features = self.core.run(tree_map(torch.zeros_like, x), [None] * len(self.core.modules), Masks())[0]
            self._head(features, torch.ones_like(self.fresh))

    def _head(self, features: Nest, real: Tensor) -> Tensor:
        """The predictions of the usable rows."""
        features = tree_map(lambda leaf: masked(leaf, real, 1), features)
        if self.top is not None:
            features = self.top.run(features, [None] * len(self.top.modules), Masks())[0]
        output = self.recipe.head(tree_map(lambda leaf: leaf[0], features))
        rows = len(leaves(features)[0][0])
        if not isinstance(output, Tensor) or not output.is_floating_point() or output.shape[:1] != (rows,):
            raise ValueError(f"head must return one floating tensor of [{rows} rows, ...], not {describe(output)}.")
        if self.blank is None or (self.blank.shape[1:], self.blank.dtype) != (output.shape[1:], output.dtype):
            self.blank = output.new_full((self.batch, *output.shape[1:]), torch.nan)
        return output

    def _attached(self, step: _Step, trace: Trace) -> Nest:
        """The step's features, with its window behind them."""
        trace = trace if isinstance(trace, Carried) else trace.last(self.recipe.stored_steps)
        sources = trace.sources()

        def pull(dy: Cotangents) -> Cotangents:
            into = Gradients()
            trace.pull(dy, [()] * len(self.core.modules), None, False, into)
            return into.of(sources)

        return refill(step.features, attach(leaves(step.features), sources, pull, "a window"))

    def _clipped(
        self, gradients: list[tuple[Tensor, Any]], norm: Tensor, counts: "array[int]"
    ) -> list[tuple[Tensor, Any]] | None:
        if not norm.square().isfinite():  # its square would ruin Adam's second moment for good
            counts[OVERFLOWS] += 1
            return None
        counts[UPDATES] += 1
        scale = 1.0 if self.recipe.clip is None else min(1.0, self.recipe.clip / (norm.item() + 1e-6))
        return [(weight, None if each is None else each * scale) for weight, each in gradients]

    def _optimize(self, gradients: list[tuple[Tensor, Any]]) -> None:
        """A step of the optimizer that leaves the user's ``.grad`` as it was."""
        optimizer = self.recipe.optimizer
        before = [(weight, weight.grad) for group in optimizer.param_groups for weight in group["params"]]
        try:
            optimizer.zero_grad()
            for weight, gradient in gradients:
                weight.grad = gradient
            optimizer.step()
        finally:
            for weight, gradient in before:
                weight.grad = gradient


def _kept(trace: Trace, steps: int, counts: "array[int]") -> Trace | None:
    if not isinstance(trace, Carried):
        return trace.kept(steps) if steps else None
    trace = trace.kept(steps)
    counts[OVERFLOWS] += 0 if trace.restarted is None else int(trace.restarted.sum())
    return trace


def _finite_rows(x: Nest) -> Tensor:
    """``[steps, batch]``, on the host."""
    flags = [[part.isfinite().unsqueeze(-1).flatten(2).all(2) for part in leaf.split(64)] for leaf in leaves(x)]
    return torch.stack([torch.cat(parts).cpu() for parts in flags]).all(0)


def _finite(tensor: Tensor) -> Tensor:
    return torch.where(tensor.isfinite(), tensor, torch.ones_like(tensor))
