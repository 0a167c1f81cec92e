"""Keeps ``torch.compile`` out of our entry points, without importing the compiler for those who never use it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def eager(function: _Function) -> _Function:
    """`function` as a graph break. Modules that were compiled on their own still run compiled inside it."""
    hidden = torch._disable_dynamo(function)

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _callback() is not None:
            return hidden(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(_Function, entry)
