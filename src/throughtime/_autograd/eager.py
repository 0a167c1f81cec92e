"""Keeps ``torch.compile`` out of our entry points, without importing the compiler for those who never use it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch

from .._torch_private import compiler_settings, disable_dynamo, dynamo_callback, partitioning

_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(function: _Function) -> _Function:
    """Wrap `function` so that it is a graph break. Modules that were compiled separately still run compiled in it."""
    hidden = disable_dynamo(function)

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or dynamo_callback() is not None:
            return hidden(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(_Function, entry)


@contextmanager
def repeatable() -> Iterator[None]:
    """A block in which code under ``torch.compile`` keeps its activations as eager code does.

    A window needs that to pull through it many times. By default, compiled code may overwrite its activations in its
    first backward pass, or recompute them there from weights that have since changed. The compiler generates separate
    code for calls under a capture mode, so code that was compiled with the defaults is never reused here.
    """
    autograd, inductor = compiler_settings()
    donates = getattr(autograd, "donated_buffer", False)
    recomputes = getattr(inductor, "custom_partitioner_fn", True) is None
    try:
        if donates:
            autograd.donated_buffer = False
        if recomputes:
            inductor.custom_partitioner_fn = _keeping_partitioner()
        yield
    finally:
        if donates:
            autograd.donated_buffer = True
        if recomputes:
            inductor.custom_partitioner_fn = None


@functools.cache
def _keeping_partitioner() -> Any:
    base, default_partition = partitioning()

    class Keeping(base):  # type: ignore[misc, valid-type]
        def __call__(self, gm: Any, joint_inputs: Any, **options: Any) -> Any:
            options.pop("compiler", None)
            return default_partition(gm, joint_inputs, **options)

        def uuid(self) -> str:
            return "throughtime keeps activations"

        def __reduce__(self) -> tuple[Any, ...]:  # the compiler pickles its settings for its cache's key
            return _keeping_partitioner, ()

    return Keeping()
