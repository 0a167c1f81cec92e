"""What a `Chain` does around its stages: nothing, a skip connection, or feeding its output back."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._interface.layer import Layer, States
from .._interface.masks import select
from .._nest import Dims, Nest, describe, leaves, tree_map
from .builtin.stock import Stock

Through = Callable[[Nest, States], tuple[Nest, States]]  # all stages of a chain, for one step or for many


class Wiring:
    """Passes everything straight through.

    A chain has one entry of state for each of the user's layers, and its stages have one for each of theirs. `inner`
    and `outer` convert any such list between the two.
    """

    key: Hashable = None

    def layers(self, stages: Sequence[Layer]) -> tuple[list[nn.Module], States, list[Dims]]:
        """The user's layers that the chain stands for, with their initial states and batch axes."""
        return (
            [module for stage in stages for module in stage.modules],
            [start for stage in stages for start in stage.initial],
            [dim for stage in stages for dim in stage.batch_dims],
        )

    def stateful(self, inner: list[bool]) -> list[bool]:
        return inner

    def inner(self, entries: Sequence[Any]) -> Any:
        return entries

    def outer(self, entries: list[Any]) -> list[Any]:
        return entries

    def around(self, through: Through, x: Nest, state: States, real: Tensor | None) -> tuple[Nest, States]:
        return through(x, state)


STRAIGHT = Wiring()


class Skip(Wiring):
    """A `tt.Residual`, which counts as one of the user's layers. `many` says that its own came as a list."""

    def __init__(self, module: nn.Module, initial: Nest, stages: Sequence[Layer], many: bool) -> None:
        self.module, self.initial, self.many, self.key = module, initial, many, ("residual", many)
        self._count = sum(len(stage.modules) for stage in stages)
        self._listed = many and any(stage.stateful for stage in stages)
        # The first layer may write to its input, as ``nn.ReLU(inplace=True)`` does.
        self._protects = not isinstance(getattr(stages[0], "plain", stages[0]), Stock)

    def layers(self, stages: Sequence[Layer]) -> tuple[list[nn.Module], States, list[Dims]]:
        dims = [dim for stage in stages if stage.stateful for dim in stage.batch_dims] or [0]
        alike = not self.many or all(isinstance(dim, int) and dim == dims[0] for dim in dims)
        return [self.module], [self.initial], [dims[0] if alike else super().layers(stages)[2]]

    def stateful(self, inner: list[bool]) -> list[bool]:
        return [any(inner)]

    def inner(self, entries: Sequence[Any]) -> Any:
        return inner_states(entries[0], self._count, self.many)

    def outer(self, entries: list[Any]) -> list[Any]:
        return [entries if self._listed else entries[0]]

    def around(self, through: Through, x: Nest, state: States, real: Tensor | None) -> tuple[Nest, States]:
        y, after = through(tree_map(Tensor.clone, x) if self._protects else x, self.inner(state))
        return skipped(x, y, real), self.outer(after)


class FedBack(Wiring):
    """The output is one more entry of the state, and the next step's input. The chain's own input only counts steps."""

    key = "fed back"
    _PLACEHOLDER = nn.Identity()

    def layers(self, stages: Sequence[Layer]) -> tuple[list[nn.Module], States, list[Dims]]:
        modules, initial, dims = super().layers(stages)
        return [*modules, self._PLACEHOLDER], [*initial, None], [*dims, 0]

    def stateful(self, inner: list[bool]) -> list[bool]:
        return [*inner, True]

    def around(self, through: Through, x: Nest, state: States, real: Tensor | None) -> tuple[Nest, States]:
        y_t, after = through(tree_map(Tensor.clone, state[-1]), state[:-1])
        return y_t, [*after, y_t]


def inner_states(state: Nest, count: int, many: bool) -> States:
    """The state of a `Residual` as a list with one entry for each of its layers."""
    if state is None or not many:
        return [state] * count
    if not isinstance(state, list | tuple) or len(state) != count:
        raise ValueError(
            f"A Residual around a list of {count} layers needs its state as a list of {count}, with None for a "
            f"stateless layer, but got {describe(state)}."
        )
    return list(state)


def skipped(x: Nest, y: Nest, real: Tensor | None) -> Nest:
    """The output of a `Residual`, whose layers gave `y`."""
    if real is None and type(x) is type(y) is Tensor and x.shape == y.shape:
        return y + x
    if [leaf.shape for leaf in leaves(x)] != [leaf.shape for leaf in leaves(y)]:
        raise ValueError(
            f"A Residual adds its input to its layers' output, but they got {describe(x)} and returned {describe(y)}. "
            "Bring the input to that size first, with an nn.Linear before the Residual."
        )
    return tree_map(torch.add, y, x if real is None else select(real, x, None, 0))
