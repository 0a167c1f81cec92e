"""Runs a recorded forward pass again, on copies of its weights and data. None of the user's code runs."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..observe.ops import CELLS, DETACHING, LEAVING_TORCH, RECURRENT, recurrence
from ..observe.tape import Call, Unknown, Value
from ..observe.tensors import tensors
from ..trace.calls import CLASSIFYING, DROPOUTS, PIECEWISE_CONSTANT, ancestors, is_loss, source_of

Effects = dict[Value, Tensor]  # for each value that has changed, a mask of the elements that have
Filter = Callable[[Call, Effects], bool]

_UNCHANGING = DETACHING | DROPOUTS | {"Variable", "nn.Parameter", "cuda", "pin_memory"}
_COMPARING = PIECEWISE_CONSTANT | {"count_nonzero", "nonzero", "argwhere"}  # and every call that returns booleans


class Abandoned(Exception):
    """The pass cannot be replayed, or the time is up."""


class Replay:
    """The calls that lead to a loss, and their results. It runs on the CPU, without dropout or batch statistics.

    Attributes:
        base: The tensor for each value, when nothing is changed.
        losses: The calls of torch's loss functions.
        complete: Whether the calls include every path from the data to the loss. Only then does a change that fails to
            reach the loss prove anything.
        repeats: How often each site occurs among the calls.
    """

    def __init__(self, roots: list[Value], recorded: list[Call], deadline: float) -> None:
        self.roots, self.deadline = roots, deadline
        current = set(recorded)
        self.calls = ancestors(roots, lambda value: value.call in current)
        self.losses = [call for call in self.calls if is_loss(call.name) and len(call.inputs) > 1]
        self.repeats = Counter(call.site for call in self.calls)
        self.used = {value for call in self.calls for value in call.operands} | set(roots)
        unseen = any(value.graph and not value.call and not value.parameter for value in self.used)
        left = [source_of(call.inputs[0]) for call in recorded if call.name in LEAVING_TORCH and not call.site.loader]
        self.complete = not unseen and not any(value in self.used and not value.learned for value in left)
        self.base = {value: value.data.to("cpu", copy=True) for value in self.used if value.data is not None}
        for call in self.calls:
            if any(value.learned for value in call.outputs):
                self.base.update(zip(call.outputs, self._run(call, {}), strict=True))

    def predictions(self) -> list[Value]:
        """What the losses are computed from, or else the loss itself."""
        return [call.inputs[0] for call in self.losses] or self.roots

    def target(self, call: Call) -> Value | None:
        """The data with which a call compares its predictions, if it is a loss."""
        return call.inputs[1] if call in self.losses and not call.inputs[1].learned else None

    def trial(self, masks: Effects, ignore: Filter | None = None, *, same_targets: bool = False) -> Effects:
        """Change the masked elements of some values, run the pass again, and return what changed as a result.

        Comparisons keep their old results, so that masks and lengths stay as they were. So does each call for which
        `ignore(call, effects)` is true. With `same_targets`, a loss keeps its old targets, even if they are sliced from
        a value that changes.
        """
        if not masks.keys() <= self.base.keys():
            raise Abandoned
        new = {value: _disturbed(self.base[value], mask, value.parameter) for value, mask in masks.items()}
        effects = {value: mask for value in masks if (mask := _differences(new[value], self.base[value])).any()}
        for call in self.calls:
            if call.name in _COMPARING or not any(value in effects for value in call.operands):
                continue
            found, kept = {}, self.target(call) if same_targets else None
            given = new | {kept: self.base[kept]} if kept and kept in new else new
            for value, result in zip(call.outputs, self._run(call, given), strict=True):
                if value in self.used and value.dtype != torch.bool:
                    result = _disturbed(result, masks[value], False) if value in masks else result
                    if value not in self.base:
                        raise Abandoned
                    if (mask := _differences(result, self.base[value])).any():
                        found[value], effects[value] = result, mask
            if found and ignore and ignore(call, effects):
                for value in found:
                    del effects[value]
            else:
                new.update(found)
        return effects

    def _run(self, call: Call, new: dict[Value, Tensor]) -> list[Tensor]:
        if time.thread_time() > self.deadline:
            raise Abandoned

        def given(item: Any) -> Any:
            if isinstance(item, Value):
                if item not in self.base and item in call.operands:
                    raise Abandoned
                found = new.get(item, self.base.get(item))
                if found is None:
                    return torch.empty(item.shape, dtype=item.dtype, device="cpu")
                return found.clone() if call.writes else found
            if isinstance(item, tuple | list):
                return type(item)(map(given, item))
            if item is Unknown:
                raise Abandoned
            return slice(*map(given, (item.start, item.stop, item.step))) if isinstance(item, slice) else item

        args = list(map(given, call.args))
        kwargs = {key: given(item) for key, item in call.kwargs.items() if key not in ("generator", "out")}
        if call.name in _UNCHANGING or call.name == "set data":
            return tensors([*args, *kwargs.values()])[-1:]
        if not (getattr(call.func, "__module__", None) or "torch").startswith("torch"):
            raise Abandoned
        _as_in_evaluation(call, args, kwargs)
        torch.default_generator.manual_seed(call.number)
        try:
            result = call.func(*args, **kwargs)
        except Exception as error:
            raise Abandoned from error
        results = tensors(args[:1] if call.name == "__setitem__" else [result])
        if [tuple(tensor.shape) for tensor in results] != [value.shape for value in call.outputs]:
            raise Abandoned
        return [tensor.cpu() for tensor in results]


def _as_in_evaluation(call: Call, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Take out the dropout and the batch statistics, as evaluation does."""
    if call.name in RECURRENT - CELLS:
        args[5 + (recurrence(call).time is None)] = 0.0  # a packed input has one more argument
    elif call.name == "multi_head_attention_forward":
        kwargs["training"] = False
    elif call.name == "scaled_dot_product_attention":
        args[4:5] = [0.0] * len(args[4:5])
        kwargs.pop("dropout_p", None)
    elif call.name == "batch_norm" and kwargs.get("training"):
        args[1:3] = args[0].new_zeros(args[0].shape[1]), args[0].new_ones(args[0].shape[1])
        kwargs["training"] = False


def _disturbed(tensor: Tensor, mask: Tensor, slightly: bool) -> Tensor:
    """A tensor with other values where `mask` is true. They keep its range, so ids and probabilities stay valid."""
    if tensor.dtype == torch.bool or tensor.is_complex() or not tensor.numel():
        raise Abandoned
    if not tensor.is_floating_point():
        valid = tensor >= 0  # not an ignore_index
        first, last = int(tensor.clamp(min=0).min()), int(tensor.max())
        return torch.where(mask & valid, first + (tensor - first + 1) % max(last - first + 1, 1), tensor)
    low, high = map(float, tensor.aminmax())
    span = high - low or 1.0
    share = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0), dtype=tensor.dtype, device="cpu")
    other = tensor + (share - 0.5) * span / 10 if slightly else low + (tensor - low + (0.3 + 0.4 * share) * span) % span
    return torch.where(mask, other, tensor)


def _differences(new: Tensor, old: Tensor) -> Tensor:
    """A mask of the elements that differ by more than rounding error."""
    if not old.is_floating_point() or not old.numel():
        return new != old
    return (new - old).abs() > 100 * torch.finfo(old.dtype).eps * old.abs().clamp(min=_typical(old))


def _typical(tensor: Tensor) -> float:
    """The mean magnitude of the elements, not counting the huge values that an attention mask fills in."""
    sizes = tensor.abs()
    return float(torch.where(sizes < 1e4, sizes, 0).mean())


def along(value: Value, dim: int, chosen: Tensor) -> Tensor:
    """Expand `chosen`, a mask along axis `dim`, to the shape of `value`."""
    return chosen.view([-1 if i == dim else 1 for i in range(len(value.shape))]).expand(value.shape)


def projected(mask: Tensor, *dims: int) -> Tensor:
    """Reduce a mask with `any` over all axes but `dims`, and put those in the given order."""
    sizes = [mask.shape[dim] for dim in dims]
    return mask.movedim(dims, tuple(range(len(dims)))).reshape(*sizes, -1).any(-1)


def overlap(values: list[Value], one: Effects, other: Effects) -> bool:
    """Whether two trials have changed the same element of any of some values."""
    return any(value in one and value in other and bool((one[value] & other[value]).any()) for value in values)


def changed_predictions(loss: Call, effects: Effects) -> Tensor | None:
    """The targets of a loss whose predictions have changed, as a mask of their shape."""
    prediction, target = loss.inputs[:2]
    mask = effects.get(prediction)
    if mask is not None and loss.name in CLASSIFYING and prediction.shape != target.shape:
        mask = mask.any(min(1, mask.dim() - 1))
    return mask if mask is not None and mask.shape == target.shape else None


def last_reached(replay: Replay, effects: Effects, ends: list[Value]) -> Call | None:
    """The last call on the way to `ends` that has a changed input. If `ends` did not change, it was lost there."""
    calls = reversed(
        ancestors(ends, lambda value: value.call is not None and value.call.number >= replay.calls[0].number)
    )
    return next((call for call in calls if any(value in effects for value in call.operands)), None)
