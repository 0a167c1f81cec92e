"""Single steps on the fused kernels, with everything that stays the same checked and laid out once.

One step of a small stack takes a few microseconds of arithmetic, and ten times that to check and describe it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import cpu
from .engine import Shape

_like = torch.empty_like


class Prepared:
    """A stack's weights at known addresses. A state is one tensor: ``[(h, c), layers, batch, hidden]``."""

    def __init__(self, shape: Shape, weights: Sequence[Tensor], batch: int) -> None:
        from .._kernels import launch
        from .._kernels.backward import Backward
        from .._kernels.forward import Forward

        plan = cpu.plan_of(shape)
        held: list[Tensor] = []
        self.weights = weights
        self._addresses = [
            cpu.address_of("a weight", w, size, held) for w, size in zip(weights, plan.weights, strict=True)
        ]
        self._aliases = [weight.detach() for weight in weights], held  # so that no other tensor gets these addresses
        self._launch, self._plan, self._batch = launch, plan, batch
        self._table = cpu.table_of(plan, self._addresses)
        self._row, self._c = 4 * batch * plan.width, 4 * (plan.parts - 1) * shape.layers * batch * shape.hidden

        job = dict.fromkeys(Forward._fields, 0) | {"steps": 1, "batch": batch, "x_row": shape.inputs, "x_column": 1}
        self._forward = launch.prepare(plan.sizes, self._table, list(job.values()), (), 1)
        self._words = [launch.word(Forward, name) for name in ("x", "h", "c", "tape", "y", "new_h", "new_c")]
        self._rest = [0] * (len(Backward._fields) - Backward._fields.index("dy_column") - 1)

    @staticmethod
    def suits(shape: Shape, batch: int, window: int) -> bool:
        """Whether the work is too small to share between threads, and so small that preparing it pays."""
        return cpu.share_out(cpu.plan_of(shape).work * batch * max(1, window // 8), 2)[0] == 1

    def current(self) -> bool:
        """Whether the weights are still where they were."""
        for weight, address in zip(self.weights, self._addresses):  # noqa: B905
            if weight.data_ptr() != address or not weight.is_contiguous():
                return False
        return True

    def forward(self, x: Tensor, state: Tensor, y: Tensor, tape: Tensor | None, row: int) -> Tensor:
        """Return the next state, and write `y` and a row of `tape`. The caller must have checked all four tensors."""
        after, call = _like(state), self._forward[:]  # the copy points to the original's table
        at_x, at_h, at_c, at_tape, at_y, at_new_h, at_new_c = self._words
        call[at_x], call[at_y] = x.data_ptr(), y.data_ptr()
        call[at_h], call[at_new_h] = before, new = state.data_ptr(), after.data_ptr()
        if self._c:
            call[at_c], call[at_new_c] = before + self._c, new + self._c
        if tape is not None:
            call[at_tape] = tape.data_ptr() + row * self._row
        self._launch.run(call, 0)
        return after

    def backward(self, tape: Tensor, start: int, steps: int, dy: Tensor) -> list[Tensor]:
        """The weights' gradients over `steps` rows from `start`, given `dy`, the last output's contiguous gradient."""
        plan, batch = self._plan, self._batch
        dweights = [_like(alias) for alias in self._aliases[0]]
        sums = cpu.table_of(plan, [each.data_ptr() for each in dweights])
        sums += 0, 0  # no initial state needs a gradient
        job = steps, batch, steps, tape.data_ptr() + start * self._row, 1, dy.data_ptr(), 0, plan.sizes[3], 1
        self._launch.run(self._launch.prepare(plan.sizes, self._table, (*job, *self._rest), sums, 1), 0)
        return dweights
