"""A compiled step over a whole call, as one node of autograd's graph."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._autograd.attach import Cotangents, Gradients, bare_apply, gradients_at, without_second_derivative
from ..._autograd.capture_mode import localise, watching
from ..._autograd.eager import eager
from ..._engines.programs import new_tape
from ..._nest import tree_map
from ..._torch_private import DisableTorchFunction, is_batched
from . import passes
from .passes import Bound, Taped

# The same steps in torch's own operations, from the tensors of x and of the state, to those of y and of the state.
Rerun = Callable[[Sequence[Tensor], Sequence[Tensor | None]], list[Tensor]]
_WHAT = "a Cell with compile=True"


def run(bound: Bound, x: Sequence[Tensor], state: Sequence[Tensor | None], rerun: Rerun | None) -> Sequence[Tensor]:
    """Run the steps, and return the output's tensors followed by those of the last state.

    Second derivatives go through `rerun`. Without it they raise an error.
    """
    binding, watch = bound.step.binding, watching()
    with DisableTorchFunction():
        tensors: list[Any] = [*x, *state, *bound.of_roots(binding.sources)]
        learns = torch.is_grad_enabled() and binding.schedule.program.dstate is not None
        if not learns or not any(tensor is not None and tensor.requires_grad for tensor in tensors):
            with _without_grad():
                y, after = passes.forward(bound, passes.operands_of(bound)[0], x, state, None)
            return [*y, *after]
        if watch is None:
            return _apply((bound, rerun), *tensors)
        found = _apply((bound, rerun), *tree_map(localise, tensors))
        watch.saw_made(found)
        return found


def _without_grad() -> AbstractContextManager[Any]:
    return torch.no_grad() if torch.is_grad_enabled() else nullcontext()


class _CompiledSteps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[Bound, Rerun | None], *tensors: Any) -> tuple[Tensor, ...]:
        bound, ctx.rerun = job
        ctx.step, ctx.engine, binding = bound.step, bound.engine, bound.step.binding
        ctx.sizes = inputs, given = len(bound.step.x.widths), len(tensors) - len(binding.sources)
        tape = new_tape(binding, *tensors[0].shape[:2])
        operands, made = passes.operands_of(bound)
        y, after = passes.forward(bound, operands, tensors[:inputs], tensors[inputs:given], tape)
        ctx.save_for_backward(
            tape, *bound.of_roots(binding.current), *binding.keep(made), *(tensors if ctx.rerun else ())
        )
        # Sources are looked up by identity. They hide in a lambda, as a private graph copies the tensors on a ctx.
        ctx.inputs, ctx.sources = tensors, lambda: tensors[given:]
        ctx.set_materialize_grads(False)
        return *y, *after

    @staticmethod
    @eager
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (tape, *saved), step, inputs = ctx.saved_tensors, ctx.step, ctx.sizes[0]
        current, kept, outputs = len(step.binding.current), len(step.binding.kept), len(step.y.widths)
        twice, batched = torch.is_grad_enabled(), any(map(is_batched, cotangents))
        if ctx.rerun is not None and (twice or batched):
            return None, *_by_autograd(ctx.rerun, saved[current + kept :], ctx.sizes, ctx.sources(), cotangents)
        if batched:
            raise RuntimeError(
                f"The backward pass of {_WHAT} does not work with is_grads_batched=True or vectorize=True. Take one "
                "gradient at a time, or remove compile=True."
            )
        taped = Taped(
            step,
            ctx.engine,
            tape,
            saved[:current],
            saved[current : current + kept],
            step.binding.numbers,
            ctx.sources(),
        )
        needs, into = ctx.needs_input_grad[1:], Gradients()
        with _without_grad():
            dx, dstate = passes.backward(
                [taped],
                cotangents[:outputs],
                cotangents[outputs:],
                None,
                any(needs[:inputs]),
                into,
                any(needs[inputs : ctx.sizes[1]]),
            )
        found = [
            each if need else None for each, need in zip((*dx, *dstate, *into.of(ctx.sources())), needs, strict=True)
        ]
        return None, *(without_second_derivative(found, [*ctx.inputs, *cotangents], _WHAT) if twice else found)


_apply = bare_apply(_CompiledSteps)


class _Swapping(TorchFunctionMode):
    """Gives every torch function the replacement in `swaps` for each tensor whose id is there."""

    def __init__(self, swaps: dict[int, Tensor]) -> None:
        super().__init__()
        self.swaps = swaps

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda leaf: self.swaps.get(id(leaf), leaf), (tuple(args), kwargs or {}))
        return func(*args, **kwargs)


def _by_autograd(
    rerun: Rerun,
    saved: list[Any],
    sizes: tuple[int, int],
    sources: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
) -> Cotangents:
    """Gradients that can be differentiated again, from running the steps once more under autograd.

    They are taken with respect to views of the inputs, because the incoming state may itself depend on the weights.
    """
    create_graph, (inputs, given) = torch.is_grad_enabled(), sizes
    with torch.enable_grad():
        aliases = tree_map(lambda tensor: tensor.view_as(tensor), saved)
        with _Swapping(dict(zip(map(id, sources), aliases[given:], strict=True))):
            results = rerun(aliases[:inputs], aliases[inputs:given])
    return gradients_at(results, cotangents, aliases, create_graph)
