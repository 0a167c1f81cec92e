"""Joins results that were computed outside autograd to the caller's graph."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_private import is_batched, keeps_graph, transformed
from .capture_mode import localise, watching
from .eager import eager

Cotangents = Sequence[Tensor | None]


class Gradients:
    """Running sums of gradients, one for each source tensor, in float32 or wider."""

    def __init__(self, own: bool = False) -> None:
        self._own = own  # whether to copy each first gradient at once, which lowers the peak if many more follow
        self._sums: dict[int, Tensor] = {}
        self._owned: set[int] = set()

    def add(self, source: Tensor, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        key = id(source)
        total = self._sums.get(key)
        if total is None and self._own and not gradient.is_sparse:
            self._sums[key] = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
            self._owned.add(key)
        elif total is None:
            self._sums[key] = gradient  # may be shared with another source, so it is not written to
        elif total.is_sparse:
            self._sums[key] = gradient + total
        elif key in self._owned:
            total.add_(gradient)
        else:
            self._sums[key] = total.to(torch.promote_types(total.dtype, torch.float32)) + gradient
            self._owned.add(key)

    def pop(self, source: Tensor) -> Tensor | None:
        self._owned.discard(id(source))
        return self._sums.pop(id(source), None)

    def of(self, sources: Iterable[Tensor | None]) -> list[Tensor | None]:
        """The sum for each source. A source that is listed twice gets None the second time, as autograd adds both."""
        sums = self._sums.copy()
        return [sums.pop(id(source), None) for source in sources]


def add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def unique(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def refuse_transforms(what: str) -> None:
    if transformed():
        raise RuntimeError(
            f"{what} does not work under torch.func or forward-mode differentiation. "
            "tt.unroll without window= and memory= does."
        )


def attach(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], pull: Callable[[Cotangents], Cotangents], what: str
) -> Sequence[Tensor]:
    """`outputs`, as the results of one autograd node whose inputs are `inputs` and whose backward pass is `pull`.

    What `pull` holds is freed with the graph. A second derivative through the node raises an error that names `what`.
    """
    if watching() is not None:
        inputs = [localise(tensor) for tensor in inputs]
    return _apply(([output.detach() for output in outputs], pull, what, inputs, None), *inputs)


def attach_own(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    pull: Callable[[Cotangents], Cotangents],
    what: str,
    reached: Callable[[Any], None] | None,
) -> Sequence[Tensor]:
    """A cheaper `attach`, for use outside any capture, on outputs that nothing else holds.

    `reached` is called when a backward pass arrives at the node.
    """
    return _apply((outputs, pull, what, inputs, reached), *inputs)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, ctx.pull, ctx.what, ctx.inputs, ctx.reached = job
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @eager
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        pull, inputs = ctx.pull, ctx.inputs
        if ctx.reached is not None:
            ctx.reached(cotangents)
        if pull is None:
            raise RuntimeError(
                f"Trying to backward through the graph a second time: the steps of {ctx.what} were freed by an earlier "
                "backward pass. Sum the losses and call backward once, and detach any output that you feed back."
            )
        if any(map(is_batched, cotangents)):
            raise RuntimeError(
                f"The backward pass of {ctx.what} does not work under torch.func or with is_grads_batched=True "
                "(vectorize=True). Run one backward pass for each output gradient instead."
            )
        if not keeps_graph():
            ctx.pull = ctx.inputs = None
        if not torch.is_grad_enabled():
            return None, *pull(cotangents)
        with torch.no_grad():
            gradients = pull(cotangents)
        return None, *without_second_derivative(gradients, [*inputs, *cotangents], ctx.what)


def bare_apply(function: Any) -> Callable[..., tuple[Tensor, ...]]:
    """`Function.apply` without its support for torch.func, which callers rule out. That saves a small step's time."""
    return super(torch.autograd.Function, function).apply


_apply = bare_apply(_Attach)


def without_second_derivative(gradients: Cotangents, upstream: Cotangents, what: str) -> Cotangents:
    """`gradients`, attached to everything that they depend on by a node whose backward pass raises an error."""
    given, inputs = ([each for each in tensors if each is not None] for tensors in (gradients, upstream))
    tied = iter(attach(given, inputs, lambda _: _no_second_derivative(what), what))
    return [None if gradient is None else next(tied) for gradient in gradients]


def gradients_at(
    results: Sequence[Tensor], cotangents: Cotangents, inputs: Cotangents, create_graph: bool
) -> Cotangents:
    """`torch.autograd.grad`, with None allowed among the cotangents and the inputs."""
    live = [(result, given) for result, given in zip(results, cotangents, strict=True) if given is not None]
    wanted = [each for each in inputs if each is not None and each.requires_grad]
    if not live:
        return [None] * len(inputs)
    ends, given = zip(*live, strict=True)
    found = iter(torch.autograd.grad(ends, wanted, given, create_graph=create_graph, allow_unused=True))
    return [next(found) if each is not None and each.requires_grad else None for each in inputs]


def _no_second_derivative(what: str) -> Cotangents:
    raise RuntimeError(
        f"Second derivatives (double backward) through {what} are not supported. They work through tt.unroll and "
        "tt.Stateful without window=, memory= and compile=True, and through tt.Framewise without memory= and "
        "chunk_size=."
    )
