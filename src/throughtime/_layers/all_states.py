"""The layer behind ``all_states=True``."""

from .._eager.graph_trace import AutogradLayer
from .._interface.layer import Layer, States
from .._interface.masks import Masks
from .._nest import Nest, tree_map


class AllStates(AutogradLayer):
    """A layer whose output is ``(y, every step's state)``.

    The states are laid out as ``[time, batch, ...]``, like any output.
    """

    def __init__(self, inner: Layer) -> None:
        super().__init__(inner.modules, inner.initial, inner.batch_dims)
        self.inner, self.stateful, self.context = inner, inner.stateful, inner.context

    def with_context(self, context: Nest) -> Layer:
        return AllStates(self.inner.with_context(context))

    def run(self, x: Nest, state: States, masks: Masks) -> tuple[Nest, States]:
        y, states = self.inner.run_all(x, state, masks)
        return (y, self.swap_axes(states)), tree_map(lambda leaf: leaf[-1], states)

    def swap_axes(self, states: States) -> States:
        """Move the batch axis of stacked states to axis 1. Applying this twice gives the original layout."""
        return self.map_rows(lambda dim, leaf: leaf.transpose(1, dim + 1) if leaf.ndim > dim + 1 else leaf, states)

    def check_pieces(self, masks: Masks, in_time: bool) -> None:
        self.inner.check_pieces(masks, in_time)
