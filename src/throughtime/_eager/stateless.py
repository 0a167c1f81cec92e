"""A stateless module among the layers."""

from functools import cached_property
from typing import Any

from torch import Tensor, nn

from .._autograd.parts import is_hooked
from .._interface.layer import Begin, States, StepForm
from .._interface.masks import Masks
from .._modules.feature_axes import feature_axes
from .._modules.framewise import Framewise, Frozen, on_a_copy, swap_leading
from .._nest import Nest, describe, tree_map
from .._record.observer import current
from .graph_trace import AutogradLayer

_KNOWN = (nn.Sequential, nn.Identity, nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Softmax, nn.LogSoftmax, nn.Softplus)
_KNOWN += (nn.Tanh, nn.Sigmoid, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Dropout)  # type: ignore[assignment]
_MOST_WEIGHTS = 2**16  # with more weights, one matrix product for all steps is faster than joining a program


class Stateless(AutogradLayer):
    """A `Framewise` among the layers, or an unwrapped module such as ``nn.Linear``, which runs as if in one."""

    stateful = False
    owns_state = True
    above_cell = False  # whether its input is a copy of a cell's output, or of the input of a `Residual`

    def __init__(self, module: nn.Module) -> None:
        if isinstance(module, Framewise) and not module.batched:
            raise ValueError("As a layer, Framewise and Frozen get [time, batch, ...]. Drop batched=False.")
        if isinstance(module, Frozen):
            module._freeze()  # before anything looks at modes or at which weights learn
        super().__init__([module], [None], [0])
        self.module: Any = module.module if isinstance(module, Framewise) else module
        self.draws = _draws(self.module)
        self._feature_axes = feature_axes(module) if self.module is module else 0

    @cached_property
    def _wrapper(self) -> Framewise:
        return self.modules[0] if isinstance(self.modules[0], Framewise) else Framewise(self.module)

    def run(self, x: Nest, state: States, masks: Masks) -> tuple[Nest, States]:
        self._check_input(x, 2)
        if current.observer is not None and is_hooked(self._wrapper):
            current.observer.complete = False
        wrapper, args = self._wrapper, (x,) if masks.real is None else (x, masks.real)
        token = on_a_copy.set(wrapper if self.above_cell else None)
        try:
            return swap_leading(wrapper(*swap_leading(args))) if wrapper.batch_first else wrapper(*args), [None]
        finally:
            on_a_copy.reset(token)

    def check_pieces(self, masks: Masks, in_time: bool) -> None:
        """A split in time changes nothing, since a `Framewise` gives frames that mix one step at a time."""
        super().check_pieces(masks, False)

    def advance(self, x_t: Nest, packed: States) -> tuple[Nest, States]:
        outer = self.modules[0]
        if outer is self.module:
            plain = type(x_t) is Tensor and x_t.ndim > self._feature_axes
        else:
            plain = type(outer) is Framewise and not (outer.chunk_size or outer.memory or is_hooked(outer))
        return (self.module(x_t), packed) if plain else super().advance(x_t, packed)

    def step_form(self) -> StepForm | None:
        """Only torch's own small modules join a program, because their ``repr`` says all that they do."""
        outer, module = self.modules[0], self.module
        plain = outer is module or type(outer) in (Framewise, Frozen)
        if not plain or not isinstance(module, nn.Module) or is_hooked(outer):
            return None
        if not all(type(part) in _KNOWN and not is_hooked(part) for part in module.modules()):
            return None
        weights: list[Any] = [weight for _, weight in module.named_parameters(remove_duplicate=False)]
        small = sum(weight.numel() for weight in weights) <= _MOST_WEIGHTS
        key = repr(module), *(part.training for part in module.modules() if isinstance(part, nn.Dropout))
        return StepForm(key, weights, [], [False]) if small else None

    def step(self, x_t: Nest, state: States, begin: Begin) -> tuple[Nest, States]:
        self._check_input(x_t, 1)
        outer = self.modules[0]
        if outer is self.module or (type(outer) in (Framewise, Frozen) and not is_hooked(outer)):
            return self.module(x_t), [None]
        time = int(bool(self._wrapper.batch_first))
        y = outer(tree_map(lambda leaf: leaf.unsqueeze(time), x_t))
        return tree_map(lambda leaf: leaf.squeeze(time), y), [None]

    def _check_input(self, x: Nest, leading: int) -> None:
        if isinstance(x, Tensor) and x.ndim - leading < self._feature_axes:
            raise ValueError(
                f"As a layer, {self.module} needs [{'time, ' * (leading - 1)}batch, features], but got {describe(x)}. "
                "For one sequence with no batch axis, pass batched=False. A single feature needs an axis too."
            )

    def check_state(self, state: States, batch: int, name: str) -> None:
        if state[0] is not None:
            raise ValueError(f"A stateless layer's entry in {name} must be None, but got {describe(state[0])}.")


def _draws(module: Any) -> bool:
    if type(module) is nn.Sequential:
        return any(map(_draws, module))
    return isinstance(module, nn.Dropout) and module.training
