"""Built-in LSTM and GRU layers in the compiled online loop."""

import torch
from torch import Tensor

from ..._engines import cpu
from ..._interface.layer import States, foreign_history
from ..._layers.builtin.catalog import check_input
from ..._layers.builtin.stock import Stock
from ..._nest import Nest
from .adapter import Adapter, Calls, Shared, address, changing_words, words, zeros


class BuiltinAdapter(Adapter):
    """A stack of layers that runs on the hand-written kernels."""

    def __init__(self, stock: Stock) -> None:
        self.stock, self.shape, self.weights = stock, stock.stack.shape, stock.stack.weights
        self.differentiable, self.draws = self.weights, stock.dropout > 0
        self.plan = plan = cpu.plan_of(self.shape)
        self.input_shape = (self.shape.inputs,)
        self.inputs, self.hidden, self.part_size = self.shape.inputs, self.shape.hidden, self.shape.hidden
        self.parts, self.width, self.real_at, self.work = plan.parts * self.shape.layers, plan.width, 1, plan.work

    def continues(self, other: Adapter) -> bool:
        return isinstance(other, BuiltinAdapter) and other.shape == self.shape

    def checked(self, x: Nest) -> Tensor:
        check_input(self.stock.modules[0], x)
        return x

    def noise(self, x: Tensor) -> Tensor | None:
        return self.stock.stack.noise(x, self.stock.dropout)

    def packed(self, state: States, batch: int) -> Tensor:
        return torch.cat(self.stock.join(state, batch))

    def unpacked(self, state: Tensor) -> States:
        return self.stock.returned(state.clone().chunk(self.plan.parts))

    def tape_of(self, history: Nest, batch: int) -> Tensor:
        tape = history.get("tape")
        if tape is None or tape.shape[1:] != (batch, self.width):
            raise foreign_history()
        return tape

    def history_of(self, tape: Tensor) -> Nest:
        return {"tape": tape.clone()} if len(tape) else None

    def calls(self, shared: Shared) -> Calls:
        from ..._kernels import launch
        from ..._kernels.backward import Backward
        from ..._kernels.forward import Forward

        plan, state, new_state, batch = self.plan, shared.state, shared.new_state, len(shared.dy)
        table, c = cpu.table_of(plan, [*map(address, self.weights)]), -self.shape.layers
        job = words(
            Forward, steps=1, batch=batch, x_row=self.inputs, x_column=1, h=state, c=state[c:],
            starts=shared.fresh, real=shared.real, new_h=new_state, new_c=new_state[c:],
        )  # fmt: skip
        forward = launch.prepare(plan.sizes, table, job, (), shared.forward_tasks)

        # Each task of the backward pass has gradients of its own, and the first task's receive the sum.
        trained = [weight for weight in self.weights if id(weight) in shared.trained]
        gradients = [{id(weight): zeros(weight.numel()) for weight in trained} for _ in range(shared.backward_tasks)]
        sums = []
        for own in gradients:
            sums += [*cpu.table_of(plan, [address(own.get(id(weight))) for weight in self.weights]), 0, 0]
        job = words(
            Backward, batch=batch, window=shared.window, outputs=1, dy=shared.dy, dy_row=self.hidden, dy_column=1
        )
        backward = launch.prepare(plan.sizes, table, job, sums, shared.backward_tasks) if trained else None
        fields = {"entry": launch.ENTRY, "forward": forward, "backward": backward}
        fields |= changing_words(launch, Forward, Backward, "steps")
        return Calls(fields, {key: address(each) for key, each in gradients[0].items()}, gradients)
