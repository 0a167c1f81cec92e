"""Keeps ``torch.compile`` out of our entry points, without importing the compiler for those who never use it."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


@contextmanager
def repeatable() -> Iterator[None]:
    """In this block, compiled code keeps its saved tensors intact, so that its graph can be pulled many times.

    The compiler makes separate code for calls under a watch, so code that does overwrite them never gets here.
    """
    config: Any = sys.modules.get("torch._functorch.config")
    if config is None or not getattr(config, "donated_buffer", False):
        yield
        return
    try:
        config.donated_buffer = False
        yield
    finally:
        config.donated_buffer = True
