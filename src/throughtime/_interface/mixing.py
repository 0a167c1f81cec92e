"""Finds torch's own ways to mix the rows of a batch, such as BatchNorm in training mode, without a trial.

`_record/rows_apart.py` is the general test. This one serves before a call begins, and for steps that cannot be
recorded, as under ``torch.func`` or FSDP.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from .._torch_private import BatchNorm


def mixer(modules: Iterable[nn.Module]) -> str | None:
    """The name of a submodule that mixes rows, or None if there is none."""
    for module in modules:
        for part in module.modules():
            name = part.original_name if isinstance(part, torch.jit.ScriptModule) else type(part).__name__
            normalises = isinstance(part, BatchNorm) or name in _SCRIPTED
            if normalises and (part.training or getattr(part, "running_mean", None) is None):
                return str(name)
            if getattr(part, "scale_grad_by_freq", False) and _learns(getattr(part, "weight", None)):
                return _COUNTING
    return None


_SCRIPTED = ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d")
_COUNTING = "An embedding with scale_grad_by_freq=True"


def _learns(weight: Any) -> bool:
    return torch.is_grad_enabled() and getattr(weight, "requires_grad", False)


def refuse_mixing(modules: Iterable[nn.Module], cause: str) -> None:
    if (name := mixer(modules)) is not None:
        raise mixing_error(name, cause)


def mixing_error(name: str, cause: str) -> ValueError:
    if name == _COUNTING:
        return ValueError(
            f"{name} counts each index over all the frames that it gets at once, so {cause} would change its "
            "gradient. Turn the flag off, or embed the whole input first and pass the result."
        )
    return ValueError(
        f"{name} in training mode mixes the rows of a batch, so {cause} would change its answer. "
        "Put it in eval mode with running statistics (tt.Frozen does), or use LayerNorm or GroupNorm."
    )


class Unmixed(TorchFunctionMode):
    """Catches the mixing that `refuse_mixing` cannot see: functional calls, and modules in closures."""

    _CAUSE = "padding, or starting some rows without init=,"

    def around(self, fn: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            with self:
                return fn()

        return run

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (func is F.batch_norm or func is torch.batch_norm) and kwargs.get("training", len(args) > 5 and args[5]):
            raise mixing_error("BatchNorm", self._CAUSE)
        if kwargs.get("scale_grad_by_freq") and any(map(_learns, args[:2])):
            raise mixing_error(_COUNTING, self._CAUSE)
        return func(*args, **kwargs)
