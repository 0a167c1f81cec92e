"""Graphs that stay in memory although no backward pass will use them."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..observe import names, source
from ..observe.graph import Backward, Pass
from ..observe.ops import Op
from ..observe.origins import Cut, Origin
from ..observe.run import Check, Run
from ..observe.sites import Line, Site

_MANY = 4  # training graphs' worth of evaluation
_OLD_PASSES = 8


@dataclass
class _Pile:
    """The graph nodes made at one site that are alive."""

    first: int
    alive: set[weakref.ref[Origin]] = field(default_factory=set)
    peak: int = 0
    peak_iteration: int = 0
    rises: int = 0  # the number of iterations in which the peak rose
    holder: str | None = None
    evaluating: bool = False


class EvaluationHoldsGraph(Check):
    """Forward passes pile up, and backward() never reaches the code that makes them."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.piles: dict[Site, _Pile] = {}
        self.repeats = 1  # how often one operation occurs in a training graph
        self.training: set[Line] = set()
        self.feeding: set[Line] = set()
        self.searches = 0

    def on_op(self, op: Op) -> None:
        site, iteration = op.site, self.run.iteration
        if site.reached or site.managed or not (op.graph and op.origin.direct) or op.origin.pure:
            return
        pile = self.piles.get(site)
        if pile is None:
            pile = self.piles[site] = _Pile(iteration)
        pile.alive.add(weakref.ref(op.origin, pile.alive.discard))
        if len(pile.alive) > pile.peak:
            pile.rises += pile.peak_iteration != iteration
            pile.peak, pile.peak_iteration = len(pile.alive), iteration
            if pile.peak == _MANY * self.repeats:
                pile.evaluating = any(not module.training for module in self.run.modules())
                if (iteration > 1 or pile.evaluating) and self.searches < 4:
                    self.searches += 1
                    pile.holder = self._holder()

    def _holder(self) -> str | None:
        """A name for the oldest tensor that keeps the pile alive."""
        found = []
        for name, value in names.visible(self.run.frames()[::-1]):
            origin = self.run.lineage.peek(value)
            if origin and not origin.site.reached and not origin.pure:
                found.append((origin.op not in ("add", "add_") or not origin.scalar, origin.tick, len(name), name))
        return min(found)[-1] if found else None

    def on_backward_done(self, backward: Backward) -> None:
        counts = Counter(origin.site for origin in backward.fresh if origin.direct)
        self.repeats = max(self.repeats, *counts.values(), 1)
        for site in counts:
            if not site.reached:
                self.training.update(site.lines)
                self.piles.pop(site, None)
        self.feeding.update(cut.source.caller for cut in backward.loss.marked(Cut))

    def on_end(self) -> None:
        trained, done = self.run.iteration > 1, set[Line]()
        for site, pile in self.piles.items():
            large = pile.peak >= _MANY * self.repeats
            if site.reached or not (large or pile.rises > _MANY) or site.caller in self.feeding:
                continue
            if (self.run.crashed and not trained) or done & set(site.lines[:-1] or site.lines) - self.training:
                continue
            outside = [line for line in site.lines if not line.in_module and line not in self.training]
            line = outside[-1] if outside else site.caller
            done |= set(site.lines[-2:]) | {line}
            if any(known.function == line.function and known.file == line.file for _, known in self.findings):
                continue
            through = f", through `{pile.holder}`" if pile.holder else ""
            self.report(
                "evaluation-holds-graph",
                "warning" if trained or pile.evaluating else "note",
                line,
                f"This runs with gradients on, but no backward pass ever reaches it. The graphs of {pile.peak} of its "
                f"calls, made from iteration {pile.first} on, were in memory at once{through}.",
                "Run it under torch.no_grad().",
            )


class GraphHeld(Check):
    """The graphs of past training iterations are kept, usually by a running total or a log of losses."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.alive: weakref.WeakSet[Pass] = weakref.WeakSet()
        self.limit = _OLD_PASSES

    def on_backward_done(self, backward: Backward) -> None:
        if len(self.alive) >= self.limit:
            self.limit *= 2
            if not self.findings:
                self._search()
        self.alive.add(backward.record)

    def _search(self) -> None:
        frames, lineage = self.run.frames(), self.run.lineage
        held: dict[str, set[Pass]] = {}
        makers: dict[str, tuple[str, Origin]] = {}
        for name, value in names.visible(frames[::-1]):
            origin = lineage.peek(value)
            if origin and not origin.site.managed and "._" not in name:
                container = name.partition("[")[0]
                held.setdefault(container, set()).update(self._passes(value.grad_fn))
                makers[container] = name, origin
        container = max(held, key=lambda name: len(held[name]), default="")
        if len(held.get(container, ())) < _OLD_PASSES - 1:
            return
        name, origin = makers[container]
        line = origin.site.line
        if not origin.site.reached:
            fix = "Add loss.item(), or loss.detach(), instead of the tensor itself."
        else:
            fix = "Store tensor.detach(), or tensor.item(), instead of the tensor itself."
            assert origin.spent is not None
            line = _insertion(name, origin.site, origin.spent.site) or origin.site.caller
        passes = sorted(record.iteration for record in held[container])
        message = (
            f"`{container}` holds tensors with history. By iteration {self.run.iteration} it kept the graphs of "
            f"{len(passes)} earlier iterations ({passes[0]} to {passes[-1]}) in memory, and it adds one each time."
        )
        self.report("graph-held", "warning", line, message, fix)

    def _passes(self, node: Any) -> set[Pass]:
        """The finished backward passes whose graphs hang from a node."""
        found, seen, todo = set(), {node}, [node]
        while todo and len(seen) < 2000:
            node = todo.pop()
            origin = node.metadata.get(self.run.lineage.key)
            if origin and origin.spent:
                found.add(origin.spent)
                continue
            parents = {parent for parent, _ in node.next_functions if parent is not None} - seen
            seen |= parents
            todo += parents
        return found


def _insertion(name: str, made: Site, backward: Site) -> Line | None:
    """The line that fills a container: the nearest to the backward pass, if there are several."""
    container = name.partition("[")[0].rpartition(".")[2]
    for near in (*reversed(backward.lines), *reversed(made.lines)):
        if lines := source.insertions(near.file, container):
            return min(lines, key=lambda line: abs(line.number - near.number))
    return None
