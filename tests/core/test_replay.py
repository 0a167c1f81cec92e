"""Whatever makes a second evaluation differ from the first is found."""

import copy
import random

import oracle
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import throughtime as tt

pytestmark = pytest.mark.filterwarnings("error")
windows = pytest.mark.parametrize("window", [tt.Overlap(4), tt.Sliding(5)], ids=str)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.z = z.detach()
        return (z > 0).to(z)

    @staticmethod
    def backward(ctx, dy):
        return dy / (1 + 5 * ctx.z.abs()) ** 2


class Leaky(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.mix, self.activation, self.heat = nn.Linear(7, 4, dtype=torch.float64), activation, 1.0
        self.register_buffer("kept_heat", torch.tensor(1.0))

    def forward(self, x_t, h):
        return 0.8 * h + self.activation(self, self.mix(torch.cat([x_t, h], 1)))


def stream(activation, **options):
    torch.manual_seed(0)
    cell = tt.Cell(Leaky(activation), output=lambda h: h, init=lambda x_t: x_t.new_full((len(x_t), 4), 0.25))
    return tt.Stateful(cell, **options)


def update(rnn, step, lr=0.05):
    cell = rnn.layers.module
    cell.heat = 0.9**step
    cell.kept_heat.fill_(cell.heat)
    torch.manual_seed(step)
    gradients = torch.autograd.grad(rnn(torch.randn(2, 2, 3).double()).sin().sum(), list(rnn.parameters()))
    for weight, gradient in zip(rnn.parameters(), gradients, strict=True):
        weight.data -= lr * gradient
    return gradients


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_piece_that_comes_out_in_another_order_is_refused(axis):
    draws = random.Random(0)
    layer = tt.Framewise(lambda frames: frames.tanh().roll(draws.randrange(6), axis), chunk_size=6)
    with pytest.raises(RuntimeError, match="other values"):
        layer(torch.randn(12, 2, 6, 6, requires_grad=True)).square().sum().backward()


@pytest.mark.parametrize("window", [None, tt.Overlap(3), tt.Sliding(4)], ids=str)
def test_a_softmax_that_has_changed_is_refused(window):
    own = random.Random(0)
    rnn = stream(lambda _, z: 0.2 * (z * own.random()).softmax(1), window=window, memory="1MiB")
    y = rnn(torch.randn(100, 2, 3).double())
    with pytest.raises(RuntimeError, match="other values"):
        y.square().sum().backward()


def test_an_attribute_that_is_annealed_before_backward_keeps_its_old_value():
    found = []
    for memory in None, "200KiB":
        rnn = stream(lambda cell, z: 0.2 * (z / cell.heat).softmax(1), memory=memory)
        y = rnn(torch.randn(40, 2, 3).double())
        rnn.layers.module.heat = 0.5
        found.append(oracle.gradients(y.square().sum(), list(rnn.parameters())))
    oracle.close(*found)


def gated(z, gate):
    z.register_hook(lambda g: g * gate)
    return z


@windows
@pytest.mark.parametrize(
    "activation",
    [
        lambda cell, z: (z / cell.heat).tanh(),
        lambda cell, z: z.tanh() * torch.rand(()).item(),
        lambda cell, z: Spike.apply(z),
        lambda cell, z: gated(z * 1, z.detach().cos()),
    ],
    ids=["annealed", "random number", "ctx attribute", "in a hook"],
)
def test_a_history_that_cannot_be_copied_exactly_is_refused(activation, window):
    rnn = stream(activation, window=window)
    for step in range(4):
        update(rnn, step)
    twin = copy.deepcopy(rnn)
    with pytest.raises(ValueError, match="cannot be rebuilt"):
        update(twin, 4)
    twin.state, rnn.state = twin.state, rnn.state
    oracle.close(update(twin, 4), update(rnn, 4))


@windows
def test_an_annealed_buffer_and_dropout_are_copied_exactly(window):
    rnn = stream(lambda cell, z: nn.functional.dropout((z / cell.kept_heat).tanh(), 0.3), window=window)
    for step in range(4):
        update(rnn, step)
    oracle.close(update(copy.deepcopy(rnn), 4), update(rnn, 4))


@windows
def test_checkpoint_in_a_cell_is_right_until_the_weights_change_and_then_refused(window):
    plain = stream(lambda cell, z: cell.mix(z.repeat(1, 2)[:, :7]).tanh(), window=window)
    rnn = stream(
        lambda cell, z: checkpoint(plain.layers.module.activation, cell, z, use_reentrant=False), window=window
    )
    for step, lr in enumerate([0, 0, 0.05]):
        oracle.close(update(rnn, step, lr), update(plain, step, lr))
    with pytest.raises(RuntimeError, match="drop the checkpoint"):
        update(rnn, 3)


@windows
def test_a_copy_made_outside_autocast_goes_on_inside_it(window):
    def wide(cell, z):
        with torch.autocast("cpu", enabled=False):
            return cell.mix(z.float().repeat(1, 2)[:, :7]).tanh()

    rnn, x, found = stream(wide, window=window).float(), torch.randn(3, 2, 3), []
    with torch.autocast("cpu"):
        rnn(x)
    rnn.detach()
    for each in (copy.deepcopy(rnn), rnn):
        with torch.autocast("cpu"):
            y = each(x)
        found.append(torch.autograd.grad(y.sum(), list(each.parameters())))
    oracle.close(*found)


def test_a_state_is_not_restored_into_a_layer_that_has_none():
    rnn = stream(lambda cell, z: z)
    update(rnn, 0)
    with pytest.raises(ValueError, match="has none"):
        tt.restore(tt.Stateful(tt.Framewise(nn.Linear(7, 4))), tt.snapshot(rnn))
