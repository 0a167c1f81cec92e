"""Decides whether the compiled loop can run a recipe, and finds the tensors that it would update."""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._autograd.parts import is_hooked, parts_of
from .._layers.realtime.layer import RealTimeLayer
from .._modules.builtin.catalog import is_stock
from .._modules.framewise import Framewise
from .._nest import Nest
from .._torch_private import mark_stepped, parameters_of, tensor_hooks_of
from .adapter import Adapter
from .optimizers import KINDS, Rule, is_watched, rule_of, state_of
from .realtime import RealTimeAdapter
from .recipe import Recipe

_warned = False


class Trained(NamedTuple):
    """A weight that the optimizer updates."""

    weight: Tensor
    rule: Rule
    state: list[Tensor | None]  # the optimizer's first moment, second moment and step count, where it has them


def may_compile(recipe: Recipe) -> bool:
    """False if the kinds of the layers, the head, the loss or the optimizer rule out the compiled loop."""
    if recipe.backend == "torch" or not isinstance(recipe.loss, str) or type(recipe.head) is not nn.Linear:
        return False
    known = (is_stock(each) or getattr(each, "compiled", isinstance(each, Framewise)) for each in recipe.modules)
    return type(recipe.optimizer) in KINDS and all(known)


def compiled_parts(recipe: Recipe, x: Nest) -> tuple[Adapter, list[Trained]] | None:
    """What the compiled loop needs, or None if the ordinary loop must run the recipe.

    All tensors of the result, and the head's, are dense float32 on the CPU, with the right shapes. `x` is an input,
    which a compiled cell needs to be recorded with.
    """
    head: Any = recipe.head
    if not may_compile(recipe) or is_hooked(head) or not {"weight", "bias"} <= parameters_of(head).keys():
        return None
    optimizer, known = recipe.optimizer, parts_of([*recipe.modules, head]).weights()
    if torch.is_autocast_enabled("cpu") or is_watched(optimizer) or any(type(w) is not nn.Parameter for w in known):
        return None
    if (adapter := _adapter_of(recipe, x)) is None:
        return None
    outputs, of_head = len(head.weight), [head.weight, *([] if head.bias is None else [head.bias])]
    weights = [*adapter.weights, *of_head]
    sizes = [*(weight.shape for weight in adapter.weights), (outputs, adapter.hidden), (outputs,)]
    if not all(map(_is_dense, weights, sizes)) or any(tensor_hooks_of(weight) for weight in weights):
        return None

    rules = [(weight, rule_of(optimizer, group)) for group in optimizer.param_groups for weight in group["params"]]
    trained, used = [], list(weights)
    for weight, rule in rules:
        if rule is None or not any(weight is own for own in (*weights, *known)):
            return None
        if weight.requires_grad and any(weight is own for own in (*adapter.taped.sources, *of_head)):
            mean, square, step = state = state_of(optimizer, weight, rule)
            expected = [(mean, weight.shape), (square, weight.shape), (step, ())]
            if not all(each is None or _is_dense(each, size) for each, size in expected):
                return None
            trained.append(Trained(weight, rule, state))
            used += [each for each in state if each is not None]
    if not trained or _overlap(used) or not _kernels_work():
        return None
    mark_stepped(optimizer)
    return adapter, trained


def _adapter_of(recipe: Recipe, x: Nest) -> Adapter | None:
    layer, top = recipe.split()
    if top is not None:
        return None
    return RealTimeAdapter.over(layer, x) if isinstance(layer, RealTimeLayer) else Adapter.of(layer, x)


def _is_dense(tensor: Any, size: Sequence[int]) -> bool:
    """Whether a kernel may read and write `tensor` at its address, as float32 of this shape."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype is not torch.float32 or tensor.shape != size:
        return False
    if not tensor.is_cpu or not tensor.is_contiguous() or tensor.is_neg() or not tensor.numel():
        return False
    return tensor.untyped_storage().nbytes() >= 4 * (tensor.storage_offset() + tensor.numel())


def _overlap(tensors: list[Tensor]) -> bool:
    """Whether any two share memory. Tied weights need their gradients summed, which only autograd does."""
    spans = sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors)
    return any(start + size > after for (start, size), (after, _) in pairwise(spans))


def _kernels_work() -> bool:
    """Load or compile the loop. If that fails, warn once."""
    global _warned
    try:
        if not _warned:
            from .._kernels.online import loop  # noqa: F401
    except Exception as error:
        _warned = True
        warnings.warn(
            f"OnlineLearner runs its slower, ordinary loop, because Numba does not work here ({error}).", stacklevel=2
        )
    return not _warned
