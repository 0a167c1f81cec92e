"""The loop of `Stateful.generate`, in which each output, or a function of it, is the next input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._interface.inputs import leading_shape
from .._interface.layer import Settings, States, moved
from .._interface.masks import Masks
from .._layers.build import FEW_STEPS
from .._layers.chain import Chain
from .._layers.wiring import FedBack
from .._memory.budget import parse_count
from .._nest import Nest, as_tensors, copied, describe, gather, leaves, tree_map
from .._scan.layer import ProgramLayer
from .arguments import BLANK, flipped
from .plan import Plan
from .unbatched import with_axis, without_axis

Feedback = Callable[[Any], Any]


class Request:
    """The checked arguments of `generate`."""

    def __init__(self, x_t: Nest, steps: int, feedback: Feedback | None, unbatched: bool, batch_first: bool) -> None:
        if feedback is not None and not callable(feedback):
            raise TypeError(f"feedback must be a function from an output to the next input, not {describe(feedback)}.")
        self.x_t = with_axis(as_tensors(x_t)) if unbatched else as_tensors(x_t)
        (self.batch,) = leading_shape(self.x_t, 1, "the input", "[batch, ...]")
        self.steps, self.feedback = parse_count("steps", steps), feedback
        self.unbatched, self.batch_first = unbatched, batch_first
        self.shapes = [leaf.shape for leaf in leaves(self.x_t)]

    def run(self, plan: Plan, context: Nest, state: States, masks: Masks) -> Nest:
        """Generate from `state`, without changing it. `masks` are those of the first step."""
        with torch.no_grad():
            layer, steps = plan.layer(1, context=context), self.steps - 1
            x_t, state = copied(moved(self.x_t, layer.device)), copied(state)
            if masks.blank and leaves(state):
                y_t, packed = layer.advance(x_t, layer.pack(state, self.batch))
            else:  # the general path also checks layers that have never run
                if not masks.blank:
                    layer.check_pieces(masks, False)
                y, state = layer.run(with_axis(x_t), state, masks)
                y_t, packed = without_axis(y), layer.pack(copied(state), self.batch)
            outputs = [with_axis(copied(y_t))]
            form = layer.step_form() if self.feedback is None and steps >= FEW_STEPS and not layer.draws else None
            if form is not None and form.asked:
                program = ProgramLayer(Chain([layer], FedBack()), Settings(plan.backend, steps))
                clock = leaves(y_t)[0].new_zeros(steps, self.batch, 1)
                outputs.append(program.run(clock, [*layer.unpack(packed), self.next_input(y_t)], BLANK)[0])
            elif steps:
                outputs.append(self.loop(plan, context, packed, y_t, steps))
            return self.laid_out(gather(torch.cat, outputs))

    def loop(self, plan: Plan, context: Nest, packed: States, y_t: Nest, steps: int) -> Nest:
        """The outputs of the `steps` steps that follow the output `y_t`. The feedback may change the modules."""
        layer, outputs = plan.layer(1, context=context), []
        device = layer.device
        for _ in range(steps):
            x_t = moved(self.next_input(y_t), device)
            if not plan.holds():
                plan, state = Plan(plan.layers, plan.backend, plan.start), layer.unpack(packed)
                layer = plan.layer(1, context=context)
                packed = layer.pack(state, self.batch)
            y_t, packed = layer.advance(x_t, packed)
            # The feedback or a layer may write to its input.
            outputs.append(y_t.clone() if type(y_t) is Tensor else tree_map(torch.clone, y_t))
        return gather(torch.stack, outputs)

    def run_through(self, step: Callable[[Nest], Nest]) -> Nest:
        """Generate with a function that keeps the state itself.

        If the user's `x_t` had no batch axis, `step` must return none.
        """
        outputs: list[Nest] = []
        for _ in range(self.steps):
            y_t = step(self.next_input(copied(outputs[-1])) if outputs else copied(self.x_t))
            outputs.append(with_axis(y_t) if self.unbatched else y_t)
        return self.laid_out(gather(torch.stack, outputs))

    def next_input(self, y_t: Nest) -> Nest:
        x_t = y_t
        if self.feedback is not None:
            x_t = self.feedback(without_axis(y_t) if self.unbatched else y_t)
            x_t = x_t if type(x_t) is Tensor else as_tensors(x_t)
            x_t = with_axis(x_t) if self.unbatched else x_t
        if ([x_t.shape] if type(x_t) is Tensor else [leaf.shape for leaf in leaves(x_t)]) != self.shapes:
            given, wanted = (describe(without_axis(each) if self.unbatched else each) for each in (x_t, self.x_t))
            if self.feedback is not None:
                raise ValueError(f"feedback must return the next input, shaped as x_t: {wanted}, but gave {given}.")
            raise ValueError(
                f"generate feeds each output back as the next input, but the output is {given} and x_t is {wanted}. "
                "Put the head among the layers, or pass feedback=, a function from an output to the next input."
            )
        return x_t

    def laid_out(self, y: Nest) -> Nest:
        return without_axis(y, 1) if self.unbatched else flipped(y) if self.batch_first else y
