"""The engines that run programs: the torch rendering, and the CPU kernel with the checks that its addresses need."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from .._compiler import render_torch
from .._compiler.binding import Binding
from .._compiler.render_torch import Operands
from .._compiler.schedule import Lanes, Schedule
from .._interface.layer import KERNEL, OPERATIONS
from . import spare
from .cpu import address_of, share_out


@dataclass(frozen=True, slots=True)
class ProgramEngine:
    """`forward` and `backward` are as in `render_torch`. Neither touches autograd."""

    name: str
    forward: Callable[..., tuple[Tensor, Tensor]]
    backward: Callable[..., Sequence[Tensor]]
    uses_torch: bool  # whether it computes with torch's operations, so that autocast must be turned off
    obstacle: Callable[[Binding], str | None]  # why it cannot run a program


_lock = threading.Lock()
_launch: Any = None
_kernel_of: Any = None
_failure: str | None = None


def available() -> str | None:
    """None if kernels can be made, else why not. The first call loads or compiles their time loop."""
    global _launch, _kernel_of, _failure
    if _launch is None and _failure is None:
        with _lock:
            try:
                from .._compiler.cpu.kernel import kernel_of
                from .._kernels.programs import launch

                _kernel_of, _launch = kernel_of, launch
            except Exception as error:
                _failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return _failure


def _obstacle(binding: Binding) -> str | None:
    if not binding.is_cpu_float32:
        return f"the kernels run float32 on the CPU, and this is {binding.dtype} on {binding.device}"
    return None if available() is None else f"Numba does not work here ({_failure})"


def too_wide(binding: Binding, steps: int, taped: bool) -> bool:
    """Whether torch beats the kernel. Each thread packs all the weights once, and streams them past its rows at every
    step, where torch shares one product among its threads. The limits come from a sweep on two cores."""
    limit = 150_000 if steps < 3 and not taped else 1_000_000 if binding.batch > 64 else 2_000_000
    return binding.schedule.program.weights > limit


def kernel_of(schedule: Schedule) -> Any:
    """Once the kernels are `available`."""
    return _kernel_of(schedule)


def operand_table(
    schedule: Schedule, wanted: Sequence[int], operands: Operands, batch: int, held: list[Tensor]
) -> list[int]:
    """The address and the row stride of each checked operand."""
    table = [0] * (2 * len(schedule.program.operands))
    for index in wanted:
        (kind, width, height), tensor = schedule.program.operands[index], operands[index]
        assert tensor is not None
        size = (height, width) if kind == "matrix" else (batch, width) if kind == "rows" else (width,)
        strided = kind == "matrix" and tensor.stride()[1:] == (1,) and not tensor.is_neg()
        table[2 * index] = address_of("a weight", tensor, size, held, not strided)
        table[2 * index + 1] = tensor.stride(0) if strided else width
    return table


def _forward(
    schedule: Schedule,
    operands: Operands,
    x: Tensor,
    state: Tensor,
    starts: Tensor | None,
    real: Tensor | None,
    noise: Tensor | None,
    tape: Tensor | None,
) -> tuple[Tensor, Tensor]:
    kernel, program, (steps, batch, _) = _kernel_of(schedule), schedule.program, x.shape
    if (noise is None and program.noise) or (tape is not None and not tape.is_contiguous()):
        raise ValueError("This kernel needs its noise, and a contiguous tape.")
    held: list[Tensor] = []
    x = x if x.stride(2) == 1 and not x.is_neg() else x.resolve_neg().contiguous()
    y, after = x.new_empty((steps, batch, program.outputs)), x.new_empty((batch, program.state))
    job = (
        steps,
        batch,
        0,
        address_of("x", x, (steps, batch, program.inputs), held, False),
        *x.stride()[:2],
        address_of("the state", state, (batch, program.state), held),
        0 if starts is None else address_of("starts", starts, (steps, batch), held, True, torch.uint8),
        0 if real is None else address_of("real", real, (steps, batch), held, True, torch.bool),
        0 if noise is None else address_of("noise", noise, (steps, batch, program.noise), held),
        0 if tape is None else address_of("the tape", tape, (steps, batch, schedule.width), held),
        y.data_ptr(),
        after.data_ptr(),
    )
    tasks, team = share_out(kernel.work * steps * batch, batch)
    call = _launch.prepare(
        kernel.plan, job, operand_table(schedule, schedule.forward_operands, operands, batch, held), tasks
    )
    _launch.run(call, team)
    if call[_launch.BAD_INDICES]:
        raise IndexError("index out of range in an embedding of a compiled step")
    return y, after


def _backward(
    schedule: Schedule,
    operands: Operands,
    tape: Tensor,
    first: int,
    lanes: Lanes,
    dy: Tensor | None,
    flight: Tensor,
    dx: Tensor | None,
) -> list[Tensor]:
    kernel, program, (steps, batch, _) = _kernel_of(schedule), schedule.program, tape.shape
    outputs, slots = 0 if dy is None else lanes.outputs, lanes.slots
    if (
        not lanes.earliest <= first <= lanes.steps - steps
        or outputs > lanes.steps
        or slots < 1
        or program.dstate is None
    ):
        raise ValueError(f"This kernel cannot go back through {steps} steps from step {first} with {lanes}.")
    if not flight.is_contiguous() or (dx is not None and not dx.is_contiguous()):
        raise ValueError("This kernel writes to contiguous gradients.")
    held: list[Tensor] = []
    dy = None if dy is None else dy.resolve_neg()
    tasks, team = share_out(kernel.work * steps * batch * (1 + slots), batch)
    size = kernel.sums_size(batch)
    sums = tape.new_empty(tasks * size)
    job = (
        steps,
        batch,
        0,
        address_of("the tape", tape, (steps, batch, schedule.width), held),
        *(first, lanes.steps, outputs, lanes.window, lanes.lowest, slots),
        *(
            (0,) * 4
            if dy is None
            else (address_of("dy", dy, (outputs, batch, program.outputs), held, False), *dy.stride())
        ),
        address_of("dstate", flight, (slots, batch, program.state), held),
        0 if dx is None else address_of("dx", dx, (steps, batch, program.inputs), held),
        sums.data_ptr(),
        size,
    )
    table = operand_table(schedule, schedule.backward_operands, operands, batch, held)
    _launch.run(_launch.prepare(kernel.plan, job, table, tasks), team)
    sums = sums if tasks == 1 else sums[:size].clone()
    return [*starmap(sums.as_strided, kernel.views_of_sums(batch))]


TORCH = ProgramEngine(OPERATIONS, render_torch.forward, render_torch.backward, True, lambda _: None)
CPU = ProgramEngine(KERNEL, _forward, _backward, False, _obstacle)


def new_tape(binding: Binding, steps: int, batch: int) -> Tensor:
    size = steps, batch, binding.schedule.width
    spares = binding.is_cpu_float32 and steps * batch * size[2] >= spare.LARGE
    return spare.empty(size) if spares else binding.like.new_empty(size)
