"""A compiled step over a whole call, as one node of autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._autograd.attach import Cotangents, bare_apply, gradients_at, without_second_derivative
from .._autograd.capture_mode import localise, watching
from .._autograd.eager import eager
from .._backends.programs import new_tape
from .._nest import tree_map
from .._torch_private import DisableTorchFunction, is_batched, keeps_graph, set_grad_enabled, version_of
from . import passes
from .passes import Bound, Taped
from .unused import Unused, gradients

# The same steps in torch's own operations, from the tensors of x and of the state, to those of y and of the state.
Rerun = Callable[[Sequence[Tensor], Sequence[Tensor | None]], list[Tensor]]
_WHAT = "a compiled cell or loop"


def run(
    bound: Bound,
    x: Sequence[Tensor],
    needs_dx: bool,
    state: Sequence[Tensor | None],
    starts: Tensor | None,
    real: Tensor | None,
    inputs: Callable[[int], Sequence[Tensor]],
    rerun: Rerun | None,
    unused: Unused,
) -> tuple[Sequence[Tensor], Sequence[Tensor]] | None:
    """Run the steps that pass the program's checks, and return the tensors of their output and of their last state.

    None if the first step does not pass. ``inputs(n)`` gives the first `n` steps of `x` with their graph. Second
    derivatives go through `rerun`, and without it they raise an error.
    """
    binding, watch, steps = bound.step.binding, watching(), x[0].shape[0]
    sources = bound.of_roots(binding.sources)
    learns = torch.is_grad_enabled() and bool(binding.schedule.program.dstate)
    with outside_autograd():
        learns = learns and (needs_dx or any(each is not None and each.requires_grad for each in (*sources, *state)))
        tape = new_tape(binding, steps) if learns or bound.step.checks is not None else None
        operands, made = passes.operands_of(bound)
        done, y, after = passes.forward(bound, operands, x, state, starts, real, tape)
        if not done or not learns or tape is None:
            return (y, after) if done else None
        tape = tape if done == steps else tape[:done].clone() if 2 * done < steps else tape[:done]
        job = bound, rerun, unused, (*y, *after), (tape, *bound.of_roots(binding.current), *binding.keep(made))
    tensors: list[Any] = [*inputs(done), *state, *sources]
    with DisableTorchFunction():
        found = _apply(job, *(tensors if watch is None else tree_map(localise, tensors)))
        if watch is not None:
            watch.saw_made(found)
    return found[: len(y)], found[len(y) :]


class outside_autograd:
    """A block without gradients, which no torch function mode sees."""

    def __enter__(self) -> None:
        self._modes, self._grad = DisableTorchFunction(), torch.is_grad_enabled()
        self._modes.__enter__()
        set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        set_grad_enabled(self._grad)
        self._modes.__exit__(*error)


class _CompiledSteps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, ...]:
        bound, ctx.rerun, ctx.unused, results, saved = job
        ctx.step, ctx.engine, ctx.numbers = bound.step, bound.engine, bound.numbers
        ctx.sizes = _, given = len(bound.step.x.widths), len(tensors) - len(bound.step.binding.sources)
        ctx.save_for_backward(*saved)
        ctx.versions = _versions(tensors) if ctx.rerun else None  # only a rerun needs them unchanged
        ctx.listings = bound.listings
        # Sources are looked up by identity. They hide in a lambda, as a private graph copies the tensors on a ctx.
        ctx.inputs, ctx.sources = tensors, lambda: tensors[given:]
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @eager
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (tape, *saved), step, inputs = ctx.saved_tensors, ctx.step, ctx.sizes[0]
        current, kept, outputs = (
            len(step.binding.current),
            len(step.binding.kept),
            len(cotangents) - len(step.state.widths),
        )
        twice, batched = torch.is_grad_enabled(), any(map(is_batched, cotangents))
        if ctx.rerun is not None and (twice or batched):
            if _versions(ctx.inputs) != ctx.versions:
                raise RuntimeError(
                    "A second derivative through compiled steps needs their input, first state and weights, but one of "
                    "those has been modified by an inplace operation."
                )
            return None, *_by_autograd(ctx.rerun, list(ctx.inputs), ctx.sizes, ctx.sources(), cotangents)
        if batched:
            raise RuntimeError(
                f"The backward pass of {_WHAT} does not work with is_grads_batched=True or vectorize=True. Take one "
                "gradient at a time, or do not compile it."
            )
        if not all(listing.backward_holds() for listing in ctx.listings):
            raise RuntimeError(
                f"A hook or a custom Function in {_WHAT} reads something that has changed since the forward pass, but "
                "its backward pass was compiled then. Make the change before the call, or do not compile it."
            )
        taped = Taped(
            step,
            ctx.engine,
            tape,
            saved[:current],
            saved[current : current + kept],
            ctx.numbers,
            ctx.sources(),
        )
        needs, dy, dstate = ctx.needs_input_grad[1:], cotangents[:outputs], cotangents[outputs:]
        with outside_autograd():
            found = gradients(taped, dy, dstate, ctx.unused, any(needs[:inputs]), any(needs[inputs : ctx.sizes[1]]))
        found = [each if need else None for each, need in zip(found, needs, strict=True)]
        upstream = [*ctx.inputs, *cotangents]
        if not keeps_graph():  # an input that has since been written to may hold this node, and so itself
            ctx.listings = ctx.rerun = ctx.inputs = ctx.sources = None
        return None, *(without_second_derivative(found, upstream, _WHAT) if twice else found)


_apply = bare_apply(_CompiledSteps)


def _versions(tensors: Sequence[Tensor | None]) -> list[int]:
    return [version_of(each) for each in tensors if each is not None and not each.is_inference()]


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
