"""What the doctor remembers about each tensor. A record refers to no tensor or graph node, so it keeps none alive."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

from .sites import Line, Site
from .weights import Weight

M = TypeVar("M", bound="Mark")


@dataclass(eq=False)
class PassRecord:
    """The record of a finished backward pass.

    Only the origins in its graph refer to it, so it stays alive exactly as long as some part of that graph does.

    Attributes:
        updates: How many updates came before the pass.
        retained: Whether it was given `retain_graph=True`.
    """

    site: Site
    iteration: int
    updates: int
    retained: bool


@dataclass(frozen=True, eq=False)
class Mark:
    """A fact that passes from a tensor to everything computed from it, and so may reach the loss.

    A tensor has at most one mark for each kind and site, so their number does not grow with the length of the run.
    """

    crosses_cuts: ClassVar[bool] = False  # whether the mark also passes through detach() and the like
    site: Site

    @property
    def key(self) -> object:
        return type(self), self.site

    def merge(self, other: Any) -> Mark:
        """The mark for a tensor whose inputs have this mark and `other`, which has the same key."""
        return self


@dataclass(frozen=True, eq=False)
class Cut(Mark):
    """The mark of a value that was taken out of the graph, by `detach()`, `no_grad`, `argmax` or the like.

    Attributes:
        how: The name of the operation, or ``"no_grad"``.
        line: The line to report.
        weights: The weights that get no gradient along this path, as a bit mask.
        source: The site that computed the value. `made` is the tick at which it did, and `shape` the value's shape.
        tick: The tick of the cut itself.
        passes: How many backward passes had run before the cut.
        chain: How many earlier cuts at this site lead up to this one, with one step of a recurrence between each two.
        pooled: Whether the tensor combines several values that one site computed and this site cut, in one forward
            pass.
    """

    crosses_cuts: ClassVar[bool] = True
    how: str
    line: Line
    weights: int
    source: Site
    made: int
    shape: tuple[int, ...]
    tick: int
    passes: int
    chain: int = 0
    pooled: bool = False

    def merge(self, other: Cut) -> Cut:
        old, new = (self, other) if self.tick < other.tick else (other, self)
        pooled = new.pooled or (old.passes == new.passes and old.source is new.source and old.made != new.made)
        weights = old.weights | new.weights
        return new if (weights, pooled) == (new.weights, new.pooled) else replace(new, weights=weights, pooled=pooled)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Origin:
    """The operation that made a tensor, or last wrote to it.

    Attributes:
        op: The operation's name. It is ``"unseen"`` if no call was seen, as with a custom autograd Function.
        tick: When it ran, counted in operations. `iteration` is the iteration in which it ran, counted from 1.
        weights: The weights that the tensor's gradient reaches, as a bit mask.
        own_weights: Those of `weights` that are arguments of this operation itself.
        reused_weights: Those of `weights` that are used more than once along one path, as in a recurrence.
        weights_only: Whether the tensor is computed from weights alone, like ``weight.T``. It then counts as a weight.
        scalar: Whether the tensor has one element.
        marks: Other origins share this dict, so replace it and never change it.
        alias: The weight whose memory the tensor shares. If `is_gradient`, it shares that of the weight's `.grad`.
        data_of: If the tensor is the `.data` of another, that one's origin. A write to it changes that one unrecorded.
        first_reader: The site of the first operation that read the tensor.
        first_graph_reader: The site of the first such operation that autograd recorded.
        backpropagated: The last backward pass that went through it, if any has.
    """

    site: Site
    op: str
    tick: int
    iteration: int
    weights: int = 0
    own_weights: int = 0
    reused_weights: int = 0
    weights_only: bool = False
    scalar: bool = False
    marks: dict[Hashable, Mark] = field(default_factory=dict)
    alias: Weight | None = None
    is_gradient: bool = False
    data_of: Origin | None = None
    first_reader: Site | None = None
    first_graph_reader: Site | None = None
    backpropagated: PassRecord | None = None

    def mark(self, mark: Mark) -> None:
        self.marks = {**self.marks, mark.key: mark}

    def marked(self, kind: type[M]) -> list[M]:
        return [mark for mark in self.marks.values() if type(mark) is kind] if self.marks else []

    def inherit(self, marks: dict[Hashable, Mark]) -> None:
        if not self.marks or marks is self.marks:
            self.marks = marks
            return
        if marks == self.marks:
            return
        merged = {**self.marks, **marks}
        for key, mine in self.marks.items():
            if merged[key] is not mine:
                merged[key] = mine.merge(merged[key])
        self.marks = merged
