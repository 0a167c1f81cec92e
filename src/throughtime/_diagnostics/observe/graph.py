"""One backward pass, and the graph that it is about to go through."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._objectives.inject import _Attach
from ..._torch_private import AccumulateGrad, function_of, raw_saved
from .origins import Origin, PassRecord
from .sites import Site


@dataclass(eq=False)
class Backward:
    """A call of `backward()` or `autograd.grad()`. It holds the graph, so a check must not keep it.

    Attributes:
        roots: The tensors that are differentiated, usually just the loss.
        gradients: The output gradients that the caller gave.
        accumulates: Whether the pass writes to `.grad`, which `autograd.grad()` does not.
        loss: One origin that combines those of all the roots.
        nodes: Every node of the graph, with the origin of the operation that made it.
        fresh: The origins that no earlier backward pass went through. `stale` has the others.
        crossings: The edges that lead from a fresh origin to a stale one. An edge starts with None if a root is stale.
        leaves: The leaf tensors of the graph. `weights` is the bit mask of those that are weights.
        outside: The norm of the gradient that the user computed outside autograd, or None for an ordinary loss.
    """

    record: PassRecord
    roots: list[torch.Tensor]
    gradients: list[torch.Tensor]
    accumulates: bool
    create_graph: bool
    loss: Origin
    nodes: list[tuple[Any, Origin]] = field(default_factory=list)
    fresh: list[Origin] = field(default_factory=list)
    stale: list[Origin] = field(default_factory=list)
    crossings: list[tuple[Origin | None, Origin]] = field(default_factory=list)
    leaves: list[torch.Tensor] = field(default_factory=list)
    weights: int = 0
    outside: float | None = None

    def loss_value(self) -> float | None:
        """The value of the loss, or None if the pass does not start from a single scalar loss."""
        if self.outside is not None or len(self.roots) != 1 or self.roots[0].numel() != 1 or self.roots[0].is_meta:
            return None
        return self.roots[0].item()

    def injected(self) -> list[tuple[Origin, torch.Tensor]]:
        """The gradients given to `tt.inject` for this pass, each with the origin of that call."""
        found = ((node, origin) for node, origin in self.nodes if function_of(node) is _Attach)
        return [
            (origin, node.saved_tensors[1]) for node, origin in found if not origin.backpropagated and origin.weights
        ]

    @property
    def site(self) -> Site:
        return self.record.site

    def walk(self, key: object) -> None:
        """Walk the graph to fill in `nodes`, `fresh`, `stale`, `crossings` and `leaves`.

        A node's origin is in its metadata under `key`. A node inside a composite operation has none of its own, and
        takes that of the node above it.
        """
        seen: set[Any] = set()
        origins: set[Origin] = set()
        todo: list[tuple[Any, Origin | None]] = [(root.grad_fn, None) for root in self.roots if root.grad_fn]
        self.leaves += [root for root in self.roots if root.is_leaf and root.requires_grad]
        while todo:
            node, above = todo.pop()
            origin = node.metadata.get(key) or above or self.loss
            if origin.backpropagated and origin is not above and not (above and above.backpropagated):
                self.crossings.append((above, origin))
            if node in seen:
                continue
            seen.add(node)
            self.nodes.append((node, origin))
            if origin not in origins:
                origins.add(origin)
                (self.stale if origin.backpropagated else self.fresh).append(origin)
            for parent, _ in node.next_functions:
                if type(parent) is AccumulateGrad:
                    if parent not in seen:
                        seen.add(parent)
                        self.leaves.append(parent.variable)
                elif parent is not None:
                    todo.append((parent, origin))

    def mark_backpropagated(self) -> None:
        """Record in each origin of the graph that this pass has gone through it."""
        for origin in self.fresh + self.stale:
            origin.site.reached = True
            if not self.create_graph:
                origin.backpropagated = self.record


def saved(node: Any) -> Iterator[tuple[str, list[torch.Tensor]]]:
    """The tensors that a node saved for the backward pass, each group with the attribute that unpacks it.

    Reading that attribute raises an error if a tensor was changed in place. Reading the tensors given here does not.
    """
    for attribute, unpacking in raw_saved(node).items():
        try:
            raw = getattr(node, attribute)
            items = list(raw) if isinstance(raw, tuple | list) else [raw]
            packed = any(item.unpack_hook for item in items)  # unpacking a checkpoint would run the model
            tensors = [] if packed else [item.data for item in items if item.data is not None]
        except RuntimeError:  # freed by an earlier pass
            continue
        if tensors:
            yield unpacking, tensors
