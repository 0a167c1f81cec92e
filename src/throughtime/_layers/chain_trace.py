"""The trace of a `Chain`: one trace for each stage, so that every stage still runs on its own engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch import Tensor

from .._autograd.attach import Cotangents, Gradients, add
from .._autograd.graph import as_leaf
from .._autograd.state_copies import Hooks
from .._interface.composite import Composite
from .._interface.each_output import pull_each_output
from .._interface.layer import Layer, Pull, States, Trace, foreign_history, padded
from .._interface.masks import Masks, select
from .._nest import Nest, needs_gradient, tree_map


def shares(stages: Sequence[Layer], entries: Sequence[Any]) -> Iterator[tuple[Layer, Any]]:
    """Each stage, with its own entries of a list that has one for each of the stages' layers."""
    at = 0
    for stage in stages:
        yield stage, entries[at : at + len(stage.modules)]
        at += len(stage.modules)


@dataclass(frozen=True, eq=False)
class ChainTrace(Composite):
    """With a skip connection, `sizes` counts the tensors in the state of each layer inside it.

    `real` is then the padding mask of the newest call, if it had one. Older masks are not needed: a cotangent for an
    older step comes from a layer above, and is zero on padding.
    """

    stages: Sequence[Layer]
    pieces: Sequence[Trace]
    sizes: list[int] | None = None
    real: Tensor | None = None

    @property
    def steps(self) -> int:  # type: ignore[override]
        return self.pieces[0].steps

    @classmethod
    def recorded(
        cls, stages: Sequence[Layer], x: Nest, state: States, masks: Masks, past: Any, keep: int, sliding: bool
    ) -> tuple[Nest, States, "ChainTrace"]:
        """What `Layer.record` returns, for stages with no skip connection."""
        after: States = []
        pieces: list[Trace] = []
        need_dx = needs_gradient(x)
        for i, (stage, own) in enumerate(shares(stages, state)):
            x, own, trace = stage.record(x, own, masks, past and past.pieces[i], keep, sliding)
            sliding = sliding and trace.summable  # otherwise each output is pulled alone, which suits single steps
            need_dx = need_dx or bool(trace.sources()) or needs_gradient(state[: len(after) + len(own)])
            x = tree_map(lambda leaf, needed=need_dx: as_leaf(leaf, needed), x)
            after += own
            pieces.append(trace)
        return x, after, cls(stages, pieces)

    @classmethod
    def adopted(cls, stages: Sequence[Layer], exported: Nest, need_dx: bool, skips: bool) -> "ChainTrace":
        if skips and "residual" not in exported:
            raise foreign_history()
        exported, sizes = (exported["residual"], exported["sizes"]) if skips else (exported, None)
        stored, pieces = [exported] if len(stages) == 1 else exported.get("stages", ()), []
        if len(stored) != len(stages):
            raise foreign_history()
        for stage, own in zip(stages, stored, strict=True):
            pieces.append(stage.adopt(own, need_dx))
            need_dx = need_dx or bool(pieces[-1].sources())
        return cls(stages, pieces, sizes)

    def export(self) -> Nest:
        stored = [piece.export() for piece in self.pieces]
        inner = stored[0] if len(stored) == 1 else {"stages": stored}
        return inner if self.sizes is None else {"residual": inner, "sizes": self.sizes}

    def of(self, pieces: Sequence[Trace]) -> "ChainTrace":
        return replace(self, pieces=pieces)

    def last(self, steps: int) -> "ChainTrace":
        return self.of([piece.last(steps) for piece in self.pieces])

    def before(self, steps: int) -> "ChainTrace":
        real = None if self.real is None else self.real[: max(0, len(self.real) - steps)]
        return replace(self, pieces=[piece.before(steps) for piece in self.pieces], real=real)

    def kept(self, steps: int) -> "ChainTrace":
        return replace(self, pieces=[piece.kept(steps) for piece in self.pieces], real=None)

    def _by_stage(self, entries: Sequence[Any]) -> list[tuple[Trace, Layer, Any]]:
        """Each stage, with its share of a list that has an item for each tensor of each layer's state."""
        if self.sizes is not None and entries:
            supply = iter(entries[0] or [None] * sum(self.sizes))
            entries = [list(islice(supply, size)) for size in self.sizes]
        return [(piece, *share) for piece, share in zip(self.pieces, shares(self.stages, entries), strict=True)]

    def _outer(self, entries: list[Any]) -> list[Any]:
        return entries if self.sizes is None else [[item for own in entries for item in own]]

    def pull(
        self, dy: Cotangents, dstate: Sequence[Cotangents], window: int | None, need_dx: bool, into: Gradients
    ) -> Pull:
        stages, dx, before = self._by_stage(dstate), dy, list[Cotangents]()
        if window is not None and not all(stage.stateful or piece.summable for piece, stage, _ in stages):
            return pull_each_output(self, dy, dstate, window, need_dx, into)
        for i, (piece, stage, own) in reversed(list(enumerate(stages))):
            dx, entering = piece.pull(dx, own, window if stage.stateful else None, need_dx or i > 0, into)
            before[:0] = entering
        if self.sizes is not None and need_dx and dy:
            dx = [add(inner, self._through_skip(given)) for inner, given in zip(dx, dy, strict=True)]
        return Pull(dx, self._outer(before))

    def _through_skip(self, dy: Tensor | None) -> Tensor | None:
        """The gradient that goes through the skip connection, for all steps of the trace."""
        if dy is None:
            return None
        dy = padded(dy, self.steps)
        return dy if self.real is None else select(~padded(~self.real[-self.steps :], self.steps), dy, None, 0)

    def take_hooks(self, hooks: Sequence[Hooks]) -> Sequence[Hooks] | None:
        left: list[Hooks] = []
        for piece, _, own in self._by_stage(hooks):
            if (found := piece.take_hooks(own)) is None and any(map(any, own)):
                return None
            left += found or own
        return self._outer(left)
