"""Noticing what the user has changed between two calls of the compiled loop.

A fingerprint lists everything that `binding.bind` depends on. It is checked at every call, so it is written for speed.
The values of the weights are not part of it, because the kernels read them in place.
"""

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._autograd.parts import is_hooked, parts_of
from .._layers.builtin.catalog import is_stock
from .._layers.framewise import Framewise
from .._torch_private import has_step_hooks, parameters_of, tensor_hooks_of
from .optimizers import KINDS
from .recipe import Recipe

_requires_grad = attrgetter("requires_grad")


class Fingerprint(NamedTuple):
    model: list[Any]
    training: list[Any]
    weights: list[Tensor]

    @staticmethod
    def of(recipe: Recipe) -> "Fingerprint | None":
        """None if the compiled loop certainly cannot run the recipe."""
        model = _of_model(recipe)
        if model is None:
            return None
        weights = parts_of([*recipe.modules, recipe.head]).weights()
        return Fingerprint(model, _of_training(recipe.optimizer, weights), weights)

    def holds(self, recipe: Recipe, learns: bool) -> bool:
        """Whether nothing has changed that matters to a call, which either `learns` or only predicts."""
        model, training, weights = self
        return _of_model(recipe) == model and (not learns or _of_training(recipe.optimizer, weights) == training)


def _of_model(recipe: Recipe) -> list[Any] | None:
    """What a prediction depends on. None if the compiled loop certainly cannot run the recipe."""
    head, modules = recipe.head, recipe.modules
    if recipe.backend == "torch" or not isinstance(recipe.loss, str) or type(head) is not nn.Linear:
        return None
    if type(recipe.optimizer) not in KINDS:
        return None
    if not all(map(is_stock, modules)):
        if not all(is_stock(each) or getattr(each, "compiled", isinstance(each, Framewise)) for each in modules):
            return None
        modules = parts_of(modules).modules
    found: list[Any] = [torch.is_autocast_enabled("cpu")]
    for module in (*modules, head):
        found += module.training, is_hooked(module), module.__dict__.get("dropout")
        for each in parameters_of(module).values():
            if type(each) is nn.Parameter:
                found += id(each), each.data_ptr(), each.is_contiguous()
            elif each is not None:
                return None
    return found


def _of_training(optimizer: Optimizer, weights: list[Tensor]) -> list[Any]:
    """What an update also depends on. `weights` are the model's, which `_of_model` has shown to be the same objects."""
    found: list[Any] = [is_watched(optimizer), *map(_requires_grad, weights), *map(bool, map(tensor_hooks_of, weights))]
    for group in optimizer.param_groups:
        found += {**group, "params": [*map(id, group["params"])]}, *group.get("betas", ())
    found += [each.data_ptr() for state in optimizer.state.values() for each in state.values() if type(each) is Tensor]
    return found


def is_watched(optimizer: Optimizer) -> bool:
    """Whether a hook or a wrapper would notice that the compiled loop never calls ``optimizer.step``."""
    step = optimizer.__dict__.get("step")
    if step is not None and getattr(step, "__wrapped__", None) is not type(optimizer).step:
        return True  # the user's own wrapper; a scheduler's goes straight to the class's method
    return has_step_hooks(optimizer)
