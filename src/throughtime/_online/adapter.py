"""Presents the program of the recurrent layers to the compiled online loop."""

import functools
from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import programs
from .._interface.layer import Layer, States, take
from .._nest import Nest, copied, describe, leaves
from .._scan.layer import ProgramLayer
from .._scan.passes import Bound, taped_of
from .._scan.search import Ready
from .._scan.tape import whole
from .._scan.trace import Part, ProgramTrace, alike


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def zeros(*size: int) -> Tensor:
    """Memory for a kernel: float32 on the CPU, whatever torch's defaults are."""
    return torch.zeros(size, dtype=torch.float32, device="cpu")


def words(fields: Any, **values: Any) -> list[int]:
    """A kernel's arguments, in the order of the named tuple `fields`.

    Tensors and arrays become their addresses, and a field that is not given becomes 0.
    """
    assert values.keys() <= set(fields._fields)
    found = [values.get(name, 0) for name in fields._fields]
    found = [each.buffer_info()[0] if isinstance(each, array) else each for each in found]
    return [each if isinstance(each, int) else address(each) for each in found]


class Shared(NamedTuple):
    """What the loop gives to the layers' kernels. The online kernel's `Job` describes the tensors."""

    state: Tensor
    new_state: Tensor
    fresh: Tensor
    real: Tensor
    dy: Tensor
    window: int
    forward_tasks: int  # into how many parts each pass cuts the batch, for its threads
    backward_tasks: int
    trained: set[int]  # the `id` of each weight that the optimizer updates


class Calls(NamedTuple):
    """The prepared calls of the layers' kernels."""

    fields: dict[str, Any]  # their part of the online kernel's `Job`
    gradients: dict[int, int]  # for the `id` of each trained weight, the address at which they leave its gradient
    held: Any  # everything else that they point into, which must stay alive with them


class Adapter:
    """The layers as a forward and a backward kernel, which read the weights in place and so see every update.

    Their state is one tensor of ``[batch, program.state]``, and their stored activations are a tape of
    ``[steps, batch, width]``. Its column `real_at` is zero for a row of the batch that was skipped.
    """

    carrying_work = 0  # under `RealTime`, the multiply-adds that carry one row's derivative through a step

    @classmethod
    def of(cls, layer: Layer | None, x: Nest) -> "Adapter | None":
        """The adapter for a layer and an input like `x`, or None if only the ordinary loop can run them."""
        form = layer.step_form() if isinstance(layer, ProgramLayer) else None
        if form is None or not form.asked or not isinstance(layer, ProgramLayer) or not isinstance(x, Tensor):
            return None
        if x.dtype is not torch.float32 or not x.is_cpu or layer.device not in (None, x.device):
            return None
        blank: States = [None] * len(layer.modules)
        found = (layer.seen and layer.seen.ready) if form.cells else layer.rehearse(x, blank)
        if (
            not isinstance(found, Ready)
            or (bound := found.bound).engine is not programs.CPU
            or bound.step.reads_weights
        ):
            return None
        step, program = bound.step, bound.step.binding.schedule.program
        simple = isinstance(step.y.form, Tensor) and step.y.form.ndim == 2 and step.y.dtypes == [torch.float32]
        plain = program.dtype is torch.float32 and not program.calls and not program.faults
        if not simple or not plain or not program.dstate:
            return None
        if not all(step.binding.reached((False,) * len(program.y), (True,) * len(program.after), 1).sources):
            return None  # the loop would update a weight that has no gradient yet
        return cls(layer, bound, x) if step.binding.reads_weights_in_place and step.binding.direct_sums else None

    def __init__(self, layer: ProgramLayer, bound: Bound, x: Tensor) -> None:
        self.layer, self.bound, self.step, self.example = layer, bound, bound.step, torch.ones_like(x[:1])
        binding, schedule = bound.step.binding, bound.step.binding.schedule
        self.kernel, self.program = programs.kernel_of(schedule), schedule.program
        self.weights = bound.of_roots(binding.weights)
        self.input_shape, self.inputs, self.hidden = tuple(x.shape[2:]), self.program.inputs, self.program.outputs
        self.width, self.real_at, self.work = schedule.width, schedule.real, self.kernel.work
        with torch.no_grad():
            self.forward_operands, tensors = binding.forward(bound.outside, bound.numbers)
            taped = taped_of(bound, tensors)
            self.taped = taped._replace(kept=copied(taped.kept))
            self.backward_operands = binding.backward(taped.current, self.taped.kept, bound.numbers)[0]
        # Operands may have been computed from tensors that are no weights, such as buffers, so those must not change.
        weights = set(map(id, self.weights))
        self._values = [None if id(each) in weights else each.detach().clone() for each in bound.outside]
        self._addresses = [*map(address, bound.outside)]

    def continues(self, other: "Adapter") -> bool:
        """Whether this adapter can go on from the state and the tape that `other` wrote."""
        return alike(other.taped, self.taped)

    def take_over(self, other: "Adapter") -> None:
        """Take whatever else `other` carries between steps. `other` is this adapter, or one that it `continues`."""

    def current(self) -> bool:
        """Whether the step that was watched last has this program, with these operands."""
        if self.layer.seen is None:
            return True
        if (ready := self.layer.seen.ready) is None:
            return False
        ours, theirs = self.bound, ready.bound
        if theirs.step is not ours.step or theirs.numbers != ours.numbers:
            return False
        for old, new, at, values in zip(ours.outside, theirs.outside, self._addresses, self._values, strict=True):
            if values is None:
                same = new is old and address(new) == at
            else:
                same = torch.equal(old, values) and (new is old or torch.equal(new, values))
            if not same:
                return False
        return True

    def checked(self, x: Nest) -> Tensor:
        """The input as ``[steps, batch, inputs]``. Raises an error if it has another shape."""
        if not isinstance(x, Tensor) or x.shape[2:] != self.input_shape:
            raise ValueError(
                f"Each step of this stream has had the shape {list(self.example.shape[1:])}, but the input is "
                f"{describe(x)}. Pass one tensor with a time axis and then steps of that shape."
            )
        return x.reshape(*x.shape[:2], self.inputs)

    def packed(self, state: States, batch: int) -> Tensor:
        forms = zip(state, self.step.state.form, strict=True)
        flat = [leaf for own, form in forms for leaf in leaves(own) or [None] * len(leaves(form))]  # type: ignore[list-item]
        return self.step.state.pack(flat, (batch,), self.step.binding.like)

    def unpacked(self, state: Tensor) -> States:
        return self.step.state.nest(self.step.state.unpack(state.clone()))

    def tape_of(self, history: Nest, batch: int) -> Tensor | None:
        """The tape of an exported `Trace`, or None if only the ordinary loop can go on from that trace."""
        trace = self.layer.adopt(history, False) if "program" in history else None
        if not isinstance(trace, ProgramTrace) or not all(alike(part.taped, self.taped) for part in trace.parts):
            return None
        return torch.cat([part.tape for part in trace.parts])

    def history_of(self, tape: Tensor) -> Nest:
        return ProgramTrace([Part(self.taped, whole(tape))]).export() if len(tape) else None

    def calls(self, shared: Shared) -> Calls:
        """Prepare the kernels' calls over the loop's memory."""
        from .._kernels.programs import launch
        from .._kernels.programs.backward import Backward
        from .._kernels.programs.forward import Forward

        binding, kernel, window, batch = self.step.binding, self.kernel, shared.window, len(shared.dy)
        schedule, size = binding.schedule, kernel.sums_size
        sums = zeros(shared.backward_tasks, size)
        held = [sums]
        table = functools.partial(programs.operand_table, schedule, batch=batch, held=held)
        job = words(
            Forward, steps=1, batch=batch, x_row=self.inputs,
            state=shared.state, starts=shared.fresh, real=shared.real, new_state=shared.new_state,
        )  # fmt: skip
        operands = table(schedule.forward_operands, self.forward_operands)
        forward = launch.prepare(kernel.plan, job, operands, shared.forward_tasks)
        job = words(
            Backward, batch=batch, steps=window, outputs=1, window=window, lowest=window - 1, slots=1,
            dy=shared.dy, dy_row=self.hidden, dy_column=1, sums=sums, sums_size=size,
        )  # fmt: skip
        operands = table(schedule.backward_operands, self.backward_operands)
        backward = launch.prepare(kernel.plan, job, operands, shared.backward_tasks)

        # A gradient that is one of the program's sums is read where it lies. Any other is added up from its parts.
        gradients, additions = {}, array("q")
        for weight, indices in zip(self.taped.sources, binding.direct_sums or (), strict=True):
            if weight is not None and id(weight) in shared.trained:
                parts = [address(sums) + 4 * kernel.sum_at[index] for index in indices]
                if len(parts) != 1:
                    held.append(zeros(weight.numel()))
                    for order, part in enumerate(parts):
                        additions.extend([address(held[-1]), part, weight.numel(), order])
                gradients[id(weight)] = parts[0] if len(parts) == 1 else address(held[-1])
        fields = {
            "entry": launch.entry_for(32).address,
            "forward": forward,
            "backward": backward if gradients else None,
            "additions": additions,
            "addition_count": len(additions) // 4,
            **{f"{name}_word": launch.word(Forward, name) for name in ("x", "noise", "tape", "y")},
            **{f"back_{name}_word": launch.word(Backward, name) for name in ("length", "tape", "first")},
        }
        return Calls(fields, gradients, held)


def example_in(history: Nest) -> Nest:
    """One step's input from the exported trace of a compiled cell, or None for any other trace."""
    history = history and history.get("recent", history)
    history = history["pieces"][-1] if history is not None and "pieces" in history else history
    return (
        take(history["program"][0]["given"][0], slice(0, 1)) if history is not None and "program" in history else None
    )
