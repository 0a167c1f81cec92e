"""Decides whether the compiled loop can run a recipe, and collects the tensors whose memory it would use."""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._autograd.parts import is_hooked, parts_of
from .._engines import cpu
from .._layers.builtin.stock import Stock
from .._layers.realtime.layer import RealTimeLayer
from .._nest import Nest
from .._torch_private import mark_stepped, parameters_of, tensor_hooks_of
from .adapters.adapter import Adapter
from .adapters.builtin import BuiltinAdapter
from .adapters.program import ProgramAdapter
from .adapters.realtime import RealTimeAdapter
from .fingerprint import is_watched
from .optimizers import Rule, rule_of, state_of
from .recipe import Recipe

_warned = False


class Trained(NamedTuple):
    """A weight that the optimizer updates."""

    weight: Tensor
    rule: Rule
    state: list[Tensor | None]  # the optimizer's first moment, second moment and step count, where it has them


class Binding(NamedTuple):
    """The tensors of a learner. All have been checked to be contiguous float32 on the CPU, with the right shapes."""

    adapter: Adapter
    head: tuple[Tensor, Tensor | None]  # its weight and bias
    trained: list[Trained]
    held: list[Tensor]  # aliases that keep all this memory alive, whatever is assigned to `.data`


def bind(recipe: Recipe, x: Nest) -> Binding | None:
    """The binding, or None if the ordinary loop must run the recipe.

    The recipe must have a `Fingerprint`. `x` is an input, which a compiled cell needs to be recorded with.
    """
    head: Any = recipe.head
    optimizer, plain = recipe.optimizer, not is_hooked(head) and {"weight", "bias"} <= parameters_of(head).keys()
    if not plain or torch.is_autocast_enabled("cpu") or is_watched(optimizer):
        return None
    adapter, sizes = _adapter_of(recipe, x)
    if adapter is None:
        return None
    outputs, of_head = len(head.weight), [head.weight, *([] if head.bias is None else [head.bias])]
    weights = [*adapter.weights, *of_head]
    sizes += (outputs, adapter.hidden), (outputs,)
    if not all(map(_is_dense, weights, sizes)) or any(tensor_hooks_of(weight) for weight in weights):
        return None

    rules = [(weight, rule_of(optimizer, group)) for group in optimizer.param_groups for weight in group["params"]]
    trained, held, known = [], list(weights), parts_of(recipe.modules).weights()
    for weight, rule in rules:
        if rule is None or not any(weight is own for own in (*weights, *known)):
            return None
        if weight.requires_grad and any(weight is own for own in (*adapter.differentiable, *of_head)):
            mean, square, step = state = state_of(optimizer, weight, rule)
            expected = [(mean, weight.shape), (square, weight.shape), (step, ())]
            if not all(each is None or _is_dense(each, size) for each, size in expected):
                return None
            trained.append(Trained(weight, rule, state))
            held += [each for each in state if each is not None]
    if not trained or _overlap(held) or not _kernels_work():
        return None
    mark_stepped(optimizer)
    return Binding(adapter, (head.weight, head.bias), trained, [each.detach() for each in held])


def _adapter_of(recipe: Recipe, x: Nest) -> tuple[Adapter | None, list[tuple[int, ...]]]:
    """The adapter for the layers, if there is one, and the shapes that its kernels expect of its weights."""
    layer, top = recipe.split()
    if top is not None:
        return None, []
    if isinstance(layer, Stock):
        usable = not layer.stack.obstacle() and cpu.available() is None  # if not, the ordinary loop's layers warn
        return (BuiltinAdapter(layer), list(cpu.plan_of(layer.stack.shape).weights)) if usable else (None, [])
    adapter = RealTimeAdapter.over(layer, x) if isinstance(layer, RealTimeLayer) else ProgramAdapter.of(layer, x)
    return adapter, [] if adapter is None else [weight.shape for weight in adapter.weights]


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
