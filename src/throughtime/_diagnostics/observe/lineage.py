"""Gives the outputs of each operation an origin, derived from those of its inputs, and notices cuts in the graph."""

from __future__ import annotations

from typing import Any

import torch

from ..._torch_private import base_of
from . import source
from .names import is_tensor
from .ops import CELLS, DETACHING, LEAVING_TORCH, RECURRENT, Op, recurrence
from .origins import Cut, Origin
from .sites import Line, Site
from .tape import FIRST_ONLY, SHAPED_LIKE
from .tensors import WeakTable, shape_of
from .weights import Weights

_LAST_ONLY = frozenset({"new_tensor", "set data"})  # these read the elements of their last argument only


class Lineage:
    """Stores the origin of each tensor: on its graph node if it has one, and in a weak table otherwise."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.key = object()
        self.table: WeakTable[Origin] = WeakTable()
        self.tick = 0
        self.iteration = 1
        self.no_grad: Site | None = None  # where gradients were last turned off
        # For each site that converts a tensor to NumPy or Python: the latest cut, and their number in that iteration.
        self.left_torch: dict[Site, tuple[Cut, int]] = {}
        self._cut_lines: dict[tuple[Site | None, Site], Line] = {}

    def new(self, site: Site, op: str) -> Origin:
        self.tick += 1
        return Origin(site, op, self.tick, self.iteration)

    def of(self, tensor: torch.Tensor, site: Site) -> Origin | None:
        """A tensor's origin. If no call was seen to make it, as with a custom Function, it gets a new one at `site`."""
        node: Any = tensor.grad_fn
        if node is None:
            return self.table.get(tensor)
        origin = node.metadata.get(self.key)
        if origin is None:
            origin = node.metadata[self.key] = self._trace(node, site)
        return origin

    def peek(self, value: object) -> Origin | None:
        """The origin of `value` if it is a tensor with a graph, and otherwise None. It never creates one."""
        try:
            node: Any = value.grad_fn if is_tensor(value) else None
        except RuntimeError:  # a view whose base has been written to
            return None
        return None if node is None else node.metadata.get(self.key)

    def _trace(self, node: Any, site: Site) -> Origin:
        """Make an origin for a node that was created unseen, by walking back to known nodes and leaves."""
        origin = self.new(site, "unseen")
        seen, todo = {node}, [node]
        while todo:
            for parent, _ in todo.pop().next_functions:
                if parent is None or parent in seen:
                    continue
                seen.add(parent)
                if hasattr(parent, "variable") and not hasattr(parent, "saved_tensors"):
                    origin.weights |= self.bit(parent.variable)
                elif known := parent.metadata.get(self.key):
                    origin.weights |= known.weights
                    origin.reused_weights |= known.reused_weights
                    origin.inherit(known.marks)
                else:
                    todo.append(parent)
        return origin

    def bit(self, leaf: torch.Tensor) -> int:
        """The bit of a leaf in a set of weights, or 0 for a value that was detached and set to require grad again."""
        if weight := self.weights.table.get(leaf):
            return weight.bit
        origin = self.table.get(leaf)
        return 0 if origin and any(origin.marked(Cut)) else self.weights.of(leaf).bit

    def follow(self, op: Op) -> None:
        """Complete the origin of an operation's outputs, and attach it to them."""
        origin, inputs = op.origin, list(zip(op.inputs, op.sources, strict=True))
        if op.name in SHAPED_LIKE:
            inputs = []
        elif op.name in FIRST_ONLY:
            inputs = inputs[:1]
        elif op.name in _LAST_ONLY:
            inputs = inputs[-1:]
        behind, live, weights_only = 0, None, True
        for tensor, known in inputs:
            if tensor.requires_grad and tensor.is_leaf and (bit := self.bit(tensor)):
                origin.own_weights |= bit
                live = live or (tensor, known)
                continue
            weights_only = weights_only and known is not None and known.weights_only
            if known is None:
                continue
            known.first_reader = known.first_reader or op.site
            if op.graph:
                known.first_graph_reader = known.first_graph_reader or op.site
            if known.marks:
                origin.inherit(known.marks)
            if tensor.requires_grad:
                live = (tensor, known)
                origin.reused_weights |= known.reused_weights
                if known.weights_only:
                    origin.own_weights |= known.weights
                else:
                    behind |= known.weights
        origin.weights = behind | origin.own_weights
        origin.reused_weights |= behind & origin.own_weights
        if op.graph:
            if op.written and live and op.sources[0] and (whole := op.sources[0].data_of):
                self._cut(op, *live)
                whole.inherit(origin.marks)
            origin.weights_only, origin.scalar = weights_only and bool(origin.own_weights), op.outputs[0].numel() == 1
            if op.name in RECURRENT and op.name not in CELLS and recurrence(op).steps > 1:
                origin.reused_weights |= origin.own_weights
        else:
            if live is not None:
                self._cut(op, *live)
            origin.weights = origin.reused_weights = origin.own_weights = 0
            if op.name in ("data", "__getitem__") and (known := op.sources[0]):
                origin.data_of = known.data_of or (known if op.name == "data" else None)
            elif op.name in LEAVING_TORCH:
                self._leave(op)
        self._attach(op)

    def _leave(self, op: Op) -> None:
        # The latest cut is the one at this line: detach() comes before numpy().
        cut = max(op.origin.marked(Cut), key=lambda cut: cut.tick, default=None)
        if cut and cut.passes == self.iteration - 1:
            last, count = self.left_torch.get(op.site, (cut, 0))
            self.left_torch[op.site] = cut, count + 1 if last.passes == cut.passes else 1

    def _cut(self, op: Op, tensor: torch.Tensor, known: Origin | None) -> None:
        """Mark the outputs of `op`, which have no graph although its input `tensor` has one."""
        origin, site, how = op.origin, op.site, op.name
        marks, origin.marks = origin.marks, {key: mark for key, mark in origin.marks.items() if mark.crosses_cuts}
        if site.opaque or not origin.weights:
            return
        if how not in DETACHING and not torch.is_grad_enabled():
            how, line = "no_grad", self.no_grad_line(site)
        else:
            how, line = "data" if op.graph else how, self._cut_line(site)
        last = marks.get((Cut, site))
        follows = isinstance(last, Cut) and last.weights & origin.weights and last.passes == self.iteration - 1
        chain = (
            last.chain + 1
            if isinstance(last, Cut) and follows and not origin.reused_weights and self.one_step(tensor.grad_fn)
            else 0
        )
        made = known or origin
        shape = shape_of(tensor)
        origin.mark(
            Cut(site, how, line, origin.weights, made.site, made.tick, shape, origin.tick, self.iteration - 1, chain)
        )

    def cut_gradients(self, site: Site, output: Origin, gradients: list[torch.Tensor]) -> None:
        """Mark the results of `autograd.grad` without `create_graph`: they depend on the weights, but have no graph."""
        if output.weights:
            origin = self.new(site, "autograd.grad")
            tick, passes = origin.tick, self.iteration - 1
            origin.mark(Cut(site, origin.op, site.line, output.weights, site, tick, (), tick, passes))
            for gradient in gradients:
                if self.table.get(gradient) is None:  # it may be the caller's own `grad_outputs`
                    self.table.set(gradient, origin)

    def one_step(self, start: Any) -> bool:
        """Whether a node's graph holds at most one step of a recurrence, that is, whether no site occurs in it twice.

        `Origin.reused_weights` cannot tell this, because a recurrence need not have a weight in its loop.
        """
        steps: dict[tuple[Site, int], Origin] = {}
        seen: set[Any] = {None, start}
        todo: list[Any] = [start] if start else []
        while todo and len(seen) < 500:
            node = todo.pop()
            known = node.metadata.get(self.key)
            if known and not known.weights_only and steps.setdefault((known.site, known.weights), known) is not known:
                return False
            parents = {parent for parent, _ in node.next_functions} - seen
            seen |= parents
            todo += parents
        return not todo

    def _cut_line(self, site: Site) -> Line:
        """The line to report for a cut: the innermost one that is not in a helper which only detaches."""
        if (None, site) not in self._cut_lines:
            choices = (line for line in reversed(site.lines) if not source.only_detaches(line))
            self._cut_lines[None, site] = next(choices, site.line)
        return self._cut_lines[None, site]

    def no_grad_line(self, site: Site) -> Line:
        """The `with` statement or decorator that turned gradients off."""
        block = self.no_grad
        if block is None:
            return site.caller
        if (block, site) not in self._cut_lines:
            inside = site.lines[len(block.lines) :]
            decorated = inside and "_contextlib.py" in block.torch_files and source.decorator(inside[0])
            self._cut_lines[block, site] = decorated or block.line
        return self._cut_lines[block, site]

    def _attach(self, op: Op) -> None:
        for tensor in op.outputs:
            if not op.written and op.graph and any(tensor is given for given in op.inputs):
                continue  # it returned its argument, as contiguous() may
            base = base_of(tensor) if op.written else None
            if base is not None and (op.graph or not base.requires_grad):
                if base.grad_fn is not None:
                    base.grad_fn.metadata[self.key] = op.origin
                elif op.origin.marks and (whole := self.table.get(base)):
                    whole.inherit(op.origin.marks)
            node: Any = tensor.grad_fn
            if node is None:
                if not self.weights.table.get(tensor):
                    self.table.set(tensor, op.origin)
            elif op.graph:
                node.metadata.setdefault(self.key, op.origin)
