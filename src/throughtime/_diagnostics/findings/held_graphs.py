"""Graphs that stay in memory although no backward pass will use them."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..observe import names, source
from ..observe.check import Check
from ..observe.graph import Backward
from ..observe.ops import Op
from ..observe.origins import Cut, Origin, PassRecord
from ..observe.run import Run
from ..observe.sites import Line, Site

_MANY = 4  # evaluation is suspect once it holds this many times the graph of one training iteration
_OLD_PASSES = 8  # training is suspect once it holds the graphs of this many updates
_LARGE = 1 << 26  # bytes
_NODE = 1024  # bytes, about what autograd needs for one operation apart from its tensors


@dataclass
class _Pile:
    """The live graph nodes that were made at one site, and that no backward pass has gone through."""

    first: int
    alive: set[weakref.ref[Origin]] = field(default_factory=set)
    peak: int = 0
    peak_iteration: int = 0
    rises: int = 0  # the number of iterations in which the peak rose
    holder: tuple[str, Line] | None = None  # the variable that keeps them alive, and the line that adds to it
    evaluating: bool = False
    witness: Origin | None = None  # one of them, to see later whether a backward pass came after all
    each: int = _NODE  # bytes that one call keeps, at least

    def grows(self, iteration: int) -> bool:
        """Whether the peak has risen many times, and still did in the last third of the run."""
        return self.rises > _MANY and 3 * (iteration - self.peak_iteration) <= iteration - self.first


class EvaluationHoldsGraph(Check):
    """The graphs of forward passes that are never backpropagated pile up in memory."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.piles: dict[Site, _Pile] = {}
        self.shared: dict[Site, _Pile] = {}  # piles in eval mode, from code that also trains
        self.repeats = 1  # how often one operation occurs in a training graph
        self.training: set[Line] = set()  # lines whose results are backpropagated
        self.feeding: set[Line] = set()  # lines whose results are detached and then used in a loss
        self.searches = 0

    def on_op(self, op: Op) -> None:
        if op.site.opaque:
            return
        if op.graph and op.origin.own_weights and not op.origin.weights_only:
            self._add(op.origin, op)
        for known in op.sources:
            # For a layer whose operations we do not see, count its outputs.
            if known and known.weights and not known.backpropagated and (known.site.opaque or known.op == "unseen"):
                self._add(known, op)

    def _add(self, origin: Origin, op: Op) -> None:
        site, iteration = origin.site, self.run.iteration
        pile = self.piles.get(site)
        if pile is None:
            pile = self.piles[site] = _Pile(iteration)
            held = [tensor for tensor in (*op.inputs, *op.outputs) if not isinstance(tensor, nn.Parameter)]
            pile.each += sum(tensor.numel() * tensor.element_size() for tensor in held)
        pile.alive.add(weakref.ref(origin, pile.alive.discard))
        if len(pile.alive) > pile.peak:
            pile.rises += pile.peak_iteration != iteration
            pile.peak, pile.peak_iteration = len(pile.alive), iteration
            if pile.peak == _MANY * self.repeats:
                pile.evaluating, pile.witness = any(not module.training for module in self.run.modules()), origin
                if (pile.evaluating or (iteration > 1 and not site.reached)) and self.searches < 8:
                    self.searches += 1
                    pile.holder = self._holder(site)
                if site.reached and pile.evaluating:
                    self.shared.setdefault(site, pile)

    def _holder(self, site: Site) -> tuple[str, Line] | None:
        """The likeliest name of what keeps the pile alive, and the line that adds to it."""
        frames, found = self.run.frames(), []
        handed = {name for frame in frames for name, _ in names.operands(frame, frame.f_lineno)}
        for name, value in names.visible(frames[::-1]):
            origin = self.run.lineage.peek(value)
            if origin and not origin.backpropagated and not origin.weights_only:
                total = origin.op in ("add", "add_") and origin.scalar
                found.append(((not total, origin.tick, name not in handed, len(name)), name, origin))
        if not found:
            return None
        _, name, origin = min(found, key=lambda item: item[0])
        return name, _insertion(name, origin.site, site) or origin.site.caller

    def on_backward_done(self, backward: Backward) -> None:
        counts = Counter(
            origin.site
            for origin in backward.fresh
            if origin.own_weights or origin.site.opaque or origin.op == "unseen"
        )
        self.repeats = max(self.repeats, *counts.values(), 1)
        for site in counts:
            self.piles.pop(site, None)
            if not site.reached:
                self.training.update(site.lines)
        self.feeding.update(cut.source.caller for cut in backward.loss.marked(Cut))

    def on_end(self) -> None:
        trained = self.run.iteration > 1
        for site, pile in self.piles.items():
            large = pile.peak >= _MANY * self.repeats or pile.rises > _MANY
            if (
                large
                and not site.reached
                and site.caller not in self.feeding
                and (trained or self.run.ending != "crashed")
            ):
                outside = [line for line in site.lines if not line.in_module and line not in self.training]
                self._report(outside[-1] if outside else site.caller, pile, trained or pile.evaluating)
        for pile in self.shared.values():
            if pile.holder and pile.witness and not pile.witness.backpropagated:
                self._report(pile.holder[1], pile, True)

    def _report(self, line: Line, pile: _Pile, sure: bool) -> None:
        if any((known.file, known.function) == (line.file, line.function) for _, known in self.findings):
            return
        through = f", kept alive by `{pile.holder[0]}`" if pile.holder else ""
        size = sum(each.peak * each.each for each in self.piles.values())
        grows = pile.grows(self.run.iteration)
        extent = "Their number grows as training goes on." if grows else f"They take {size / 2**20:.3g} MiB or more."
        message = (
            "This code runs forward passes with gradients enabled, but backward() is never called on them. The graphs "
            f"of {pile.peak} calls, made from iteration {pile.first} on, were in memory at once{through}. {extent}"
        )
        fix = "Run evaluation and sampling under torch.no_grad()."
        sure = sure and (grows or size >= _LARGE)
        self.report("evaluation-holds-graph", "warning" if sure else "note", line, message, fix, ("graph-held",))


class GraphHeld(Check):
    """The graphs of past training iterations are kept, usually by a running total or a log of losses."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.alive: weakref.WeakSet[PassRecord] = weakref.WeakSet()
        self.limit = _OLD_PASSES
        self.peak = self.level = 0  # the most graphs alive, and for how many passes in a row it has been so
        self.released = False  # whether the script has freed them, as at the end of an epoch
        self.found: tuple[Line, str, str] | None = None

    def on_backward_done(self, backward: Backward) -> None:
        count = len({record.updates for record in self.alive})
        self.released = (self.released and count <= self.peak) or (self.found is not None and 2 * count < self.peak)
        self.peak, self.level = max(self.peak, count), self.level + 1 if count == self.peak else 0
        if count >= self.limit and not self.found:
            self.limit *= 2
            self._search()
        # Skip a graph that is retained on purpose. A few hundred graphs are evidence enough.
        if not backward.record.retained and len(self.alive) < 256:
            self.alive.add(backward.record)

    def on_end(self) -> None:
        if self.found:
            bounded = (self.level > 2 or self.released) and self.peak < 255
            self.report("graph-held", "note" if bounded else "warning", *self.found)

    def _search(self) -> None:
        lineage = self.run.lineage
        held: dict[str, set[PassRecord]] = {}
        makers: dict[str, tuple[str, Origin]] = {}
        for name, value in self.run.visible():
            origin = lineage.peek(value)
            if origin and (origin.backpropagated or not origin.site.reached):
                container = name.partition("[")[0]
                held.setdefault(container, set()).update(self._passes(value.grad_fn))
                makers[container] = name, origin
        container = max(held, key=lambda name: len(held[name]), default="")
        if len(held.get(container, ())) < _OLD_PASSES - 1:
            return
        name, origin = makers[container]
        line = origin.site.line
        if origin.backpropagated is None and "[" not in name:
            fix = "Add loss.item() or loss.detach() instead of the tensor itself."
        else:
            fix = "Store tensor.detach() or tensor.item() instead of the tensor itself."
            line = _insertion(name, origin.site, (origin.backpropagated or origin).site) or origin.site.caller
        passes = sorted(record.iteration for record in held[container])
        message = (
            f"`{container}` holds tensors that are still attached to their graphs. By iteration {self.run.iteration}, "
            f"it kept the graphs of {len(passes)} earlier iterations ({passes[0]} to {passes[-1]}) in memory."
        )
        self.found = line, message, fix

    def _passes(self, node: Any) -> set[PassRecord]:
        """The finished backward passes whose graphs a node keeps alive."""
        found, seen, todo = set(), {node}, [node]
        while todo and len(seen) < 2000:
            node = todo.pop()
            origin = node.metadata.get(self.run.lineage.key)
            if origin and origin.backpropagated:
                found.add(origin.backpropagated)
                continue
            parents = {parent for parent, _ in node.next_functions if parent is not None} - seen
            seen |= parents
            todo += parents
        return found


def _insertion(name: str, made: Site, used: Site) -> Line | None:
    """The line that fills a container: the nearest to the code that uses its items, if there are several."""
    container = name.partition("[")[0].rpartition(".")[2]
    return source.nearest_insertion(container, (*reversed(used.lines), *reversed(made.lines))) if "[" in name else None
