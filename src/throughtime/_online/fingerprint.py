"""Noticing what the user has changed between two calls of an `OnlineLearner`.

A fingerprint lists everything that `binding.bind` depends on. The values of the weights are not part of it, because the
kernels read them in place. Checking it is a large part of a call of one step, so its loops run in C, through `map`.
"""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._autograd.parts import parts_of
from .._layers.builtin.catalog import is_stock
from .._layers.framewise import Framewise
from .._torch_private import MODULE_HOOKS, has_step_hooks, parameters_of, tensor_hooks_of
from .optimizers import KINDS
from .recipe import Recipe

_settings_and_hooks = attrgetter("__class__", "forward", "training", *MODULE_HOOKS)
_requires_grad, _data_ptr, _is_contiguous = attrgetter("requires_grad"), Tensor.data_ptr, Tensor.is_contiguous


class Fingerprint:
    @classmethod
    def of(cls, recipe: Recipe) -> "Fingerprint | None":
        """None if the compiled loop certainly cannot run the recipe."""
        if recipe.backend == "torch" or not isinstance(recipe.loss, str) or type(recipe.head) is not nn.Linear:
            return None
        builtin = all(map(is_stock, recipe.modules))
        if type(recipe.optimizer) not in KINDS or (modules := _modules(recipe, builtin)) is None:
            return None
        weights = [each for module in modules for each in parameters_of(module).values() if each is not None]
        return cls(recipe, builtin, modules, weights) if all(type(each) is nn.Parameter for each in weights) else None

    def __init__(self, recipe: Recipe, builtin: bool, modules: list[nn.Module], weights: list[Tensor]) -> None:
        self.recipe, self.builtin, self.modules, self.weights = recipe, builtin, modules, weights
        self.settings = [(*each[:3], *map(dict, each[3:])) for each in map(_settings_and_hooks, modules)]
        self.contents, self.memory, self.training = self._contents(), self._memory(), self._training()

    def holds(self, learns: bool) -> bool:
        """Whether nothing has changed that matters to a call, which either `learns` or only predicts."""
        return (
            (self.builtin or _modules(self.recipe, False) == self.modules)
            and [*map(_settings_and_hooks, self.modules)] == self.settings
            and self._contents() == self.contents
            and self._memory() == self.memory
            and (not learns or self._training() == self.training)
        )

    def _contents(self) -> list[Any]:
        """Which parameters the modules have. Since `weights` keeps them alive, no other can get the same `id`."""
        found: list[Any] = [torch.is_autocast_enabled("cpu"), *map(type, self.weights)]
        for module in self.modules:
            found += module.__dict__.get("dropout"), *map(id, parameters_of(module).values())
        return found

    def _memory(self) -> list[Any]:
        return [*map(_data_ptr, self.weights), *map(_is_contiguous, self.weights)]

    def _training(self) -> list[Any]:
        """What only an update depends on."""
        optimizer, weights = self.recipe.optimizer, self.weights
        found: list[Any] = [*map(_requires_grad, weights), *map(bool, map(tensor_hooks_of, weights))]
        found.append(is_watched(optimizer))
        for group in optimizer.param_groups:
            found += {**group, "params": [*map(id, group["params"])]}, *group.get("betas", ())
        found += [each.data_ptr() for own in optimizer.state.values() for each in own.values() if type(each) is Tensor]
        return found


def _modules(recipe: Recipe, builtin: bool) -> list[nn.Module] | None:
    """The head and every module that the layers use. None if a layer is neither built-in nor compiled."""
    if builtin:
        return [*recipe.modules, recipe.head]
    if all(is_stock(each) or getattr(each, "compiled", isinstance(each, Framewise)) for each in recipe.modules):
        return [*parts_of(recipe.modules).modules, recipe.head]
    return None


def is_watched(optimizer: Optimizer) -> bool:
    """Whether a hook or a wrapper would notice that the compiled loop never calls ``optimizer.step``."""
    step = optimizer.__dict__.get("step")
    if step is not None and getattr(step, "__wrapped__", None) is not type(optimizer).step:
        return True  # the user's own wrapper; a scheduler's goes straight to the class's method
    return has_step_hooks(optimizer)
