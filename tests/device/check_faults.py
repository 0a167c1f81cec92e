"""What goes wrong on an accelerator and not on the CPU."""

import copy
import threading

import numpy as np
import oracle
import pytest
import torch
import zoo
from device import like_cuda as cudnn_rules
from device.like_cuda import flattened, like_cuda
from device.stand_in import DEVICE, counting, without_float64
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import throughtime as tt
from throughtime._autograd.digest import agree
from throughtime._interface.masks import Masks
from throughtime._layers.build import build
from throughtime._memory.bounded import Budget, cost_of
from throughtime._modules.builtin import cudnn as our_cudnn


@pytest.fixture
def cudnn():
    with like_cuda():
        yield


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


def as_on_the_cpu(module, run, tolerance=None):
    """``run(module, device)`` gives the same tensors on both."""
    found = []
    for device in "cpu", DEVICE:
        torch.manual_seed(1)
        found.append(oracle.each(torch.Tensor.cpu, run(copy.deepcopy(module).to(device), device)))
    assert oracle.tensors(found[0])
    oracle.close(*found, tolerance)


def test_the_stand_in_acts_as_an_accelerator():
    x, threads = randn(3).requires_grad_(), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    with counting() as counts:
        x.sum().backward()
        x[[0, 1]], x[x > 0], x.sum().item(), x.cpu(), torch.ones(2).to(DEVICE)
    assert threads != [threading.get_ident()] and (counts.reads, counts.uploads) == (3, 2)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with without_float64(), pytest.raises(TypeError, match="float64"):
        x.double()


class Hamiltonian(nn.Module):
    def __init__(self):
        super().__init__()
        self.drive, self.energy = nn.Linear(3, 4), nn.Linear(4, 4)

    def forward(self, x_t, h):
        h = self.drive(x_t) + (0 if h is None else h)
        h = h - 0.1 * torch.autograd.grad(self.energy(h).tanh().sum(), h, create_graph=True)[0]
        return h, h


@pytest.mark.parametrize(
    "options",
    [{"window": tt.Sliding(3)}, {"window": tt.Overlap(3)}, {"memory": "200kB"}],
    ids=["sliding", "overlap", "bounded"],
)
def test_a_gradient_taken_inside_a_cell(options):
    def run(cell, device):
        loss = tt.Stateful(tt.Cell(cell), **options)(torch.randn(12, 2, 3).to(device)).square().sum()
        return oracle.gradients(loss, list(cell.parameters()))

    as_on_the_cpu(Hamiltonian(), run)


def test_a_hook_on_a_weight_runs_once_with_the_whole_gradient():
    def run(cell, device):
        seen = []
        cell.weight_hh.register_hook(seen.append)
        rnn = tt.Stateful(tt.Cell(cell, lambda h: h), window=tt.Sliding(2))
        rnn(torch.randn(5, 2, 3).to(device)).sum().backward()
        assert len(seen) == 1
        return seen

    as_on_the_cpu(nn.GRUCell(3, 4), run)


class Spoiling(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 4)

    def forward(self, x_t, h):
        h = self.cell(x_t, h) + (2 - x_t[:, :1]).sqrt()
        return h, h


@pytest.mark.parametrize("normalised", [False, True])
def test_online_learning_passes_over_the_same_rows_and_labels(normalised):
    def run(modules, device):
        x, y = torch.randn(12, 5, 3).clamp(max=1.9), torch.randn(12, 5, 2)
        x[2, 1], x[4], x[6, 3, 0], x[9, :, 0], y[7, 0, 1], y[8] = torch.nan, torch.inf, 3, 3, torch.nan, torch.nan
        learner = tt.OnlineLearner(tt.Cell(modules[0]), modules[1], window=3, optimizer="sgd", lr=0.1, clip=0.5)
        predictions = learner.learn(x.to(device), y.to(device))
        assert (learner.skipped, learner.updates) == (12, 9)
        return predictions.nan_to_num(7), modules.state_dict()

    head = nn.Sequential(nn.BatchNorm1d(4) if normalised else nn.Identity(), nn.Linear(4, 2))
    as_on_the_cpu(nn.ModuleList([Spoiling(), head]), run)


def test_nothing_needs_float64_on_the_device():
    def run(modules, device):
        lstm, head = modules
        learner = tt.OnlineLearner(lstm, head, window=5, optimizer="sgd", backend="torch")
        predictions = learner.learn(np.ones((3, 2, 3), np.float32), np.zeros((3, 2, 1)))
        x = torch.randn(5, 2, 3).to(device)
        tt.inject(tt.unroll(lstm, x, memory="1MB")[0], np.ones((5, 2, 4))).backward()
        return predictions, tt.gradient_flow(lstm, x).norms.float(), lstm.weight_hh_l0.grad

    with without_float64():
        as_on_the_cpu(nn.ModuleList([nn.LSTM(3, 4), nn.Linear(4, 1)]), run)


@pytest.mark.parametrize("name", ["lstm", "cell", "compiled min gru"])
def test_real_time_gradients_in_float32(name):
    def run(layers, device):
        rnn, x, found = tt.Stateful(layers, window=tt.RealTime()), torch.randn(3, 2, 2, zoo.INPUTS).to(device), []
        for piece, starts in zip(x, [None, torch.tensor([[0, 0], [0, 1]]), None], strict=True):
            found.append(oracle.gradients(rnn(piece, starts=starts).square().sum(), list(layers.parameters())))
        return found

    with without_float64():
        as_on_the_cpu(zoo.make(name, torch.float32), run)


@pytest.mark.parametrize("window", [None, tt.Sliding(2)], ids=str)
@pytest.mark.parametrize("wrap", [tt.Multistep, lambda lstm: weight_norm(lstm, "weight_hh_l0")], ids=["plain", "norm"])
def test_the_dropout_of_cudnn_is_replayed_under_a_bound(cudnn, wrap, window):
    """The gradient is held against a difference of two runs from one seed, which have the same masks."""
    layer, x = wrap(nn.LSTM(3, 4, 2, dropout=0.5).to(DEVICE, torch.float64)), randn(9, 2, 3).double()

    def loss(memory, shift=0):
        torch.manual_seed(2)
        return tt.unroll(layer, x + shift, window=window, memory=memory)[0].square().sum()

    x.requires_grad_()
    memory, shift = oracle.least_memory(loss), torch.zeros_like(x)
    shift[-2:] = 1e-6  # which every window reaches
    slope = (loss(memory, shift) - loss(memory, -shift)).detach() / 2e-6
    oracle.close(torch.autograd.grad(loss(memory), x)[0][-2:].sum().cpu(), slope.cpu(), 1e-6)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(3, 4, 2, dropout=0.5)

    def forward(self, clips):
        return self.rnn(clips.transpose(0, 1))[0][-1]


IN_EVAL_MODE = {
    "frozen": lambda critic, x: tt.Frozen(critic)(x),
    "frozen in pieces": lambda critic, x: tt.Frozen(critic, chunk_size=2)(x),
    "loss": lambda critic, x: tt.framewise_loss(critic, x, chunk_size=2),
    "stock": lambda critic, x: tt.unroll(critic.rnn, x[0])[0],
    "weight norm": lambda critic, x: tt.unroll(weight_norm(critic.rnn, "weight_hh_l0"), x[0])[0],
    "window": lambda critic, x: tt.unroll(tt.Multistep(critic.rnn), x[0], window=tt.Sliding(2))[0],
}


@pytest.mark.parametrize("use", IN_EVAL_MODE)
def test_a_gradient_passes_through_cudnn_in_eval_mode(cudnn, use):
    def run(critic, device):
        x = torch.randn(3, 2, 5, 3).to(device).requires_grad_()
        y = IN_EVAL_MODE[use](critic, x)
        return y, torch.autograd.grad(y.sum(), x)

    as_on_the_cpu(Critic().eval(), run)


def test_gradient_flow_through_cudnn_in_eval_mode(cudnn):
    def run(lstm, device):
        return tt.gradient_flow(tt.Multistep(lstm), torch.randn(4, 2, 3).to(device)).norms.float()

    as_on_the_cpu(nn.LSTM(3, 4).eval(), run)


def two_cells():
    return nn.ModuleList([nn.LSTMCell(3, 4), nn.LSTMCell(4, 4)]).double()


def by_loop_or_by_us(cells, x):
    """The plain loop on the CPU, and cuDNN in place of the cells on the device."""
    if not x.is_cpu:
        return tt.unroll(cells, x)[0]
    outputs, states = [], [None, None]
    for x_t in x:
        y_t, states = oracle.step(cells, x_t, states)
        outputs.append(y_t)
    return torch.stack(outputs)


def test_cudnn_in_place_of_cells_has_second_derivatives(cudnn):
    def run(cells, device):
        x = torch.randn(5, 2, 3).double().to(device).requires_grad_()
        loss = by_loop_or_by_us(cells, x).mul_(2).sin().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return slope, torch.autograd.grad(loss + slope.square().sum(), [x, *cells.parameters()])

    as_on_the_cpu(two_cells(), run)


def test_cudnn_in_place_of_cells_takes_any_number_of_steps(cudnn, monkeypatch):
    assert our_cudnn.MOST_STEPS <= cudnn_rules.MOST_STEPS
    for module in our_cudnn, cudnn_rules:
        monkeypatch.setattr(module, "MOST_STEPS", 4)

    def run(cells, device):
        y = by_loop_or_by_us(cells, x := torch.randn(9, 2, 3).double().to(device).requires_grad_())
        return y, torch.autograd.grad(y.sin().sum(), [x, *cells.parameters()])

    as_on_the_cpu(two_cells(), run)


WHOLE_MODULES = {
    "both ways": lambda: nn.LSTM(3, 4, 2, bias=False, bidirectional=True, proj_size=2),
    "weight norm": lambda: nn.LSTM(3, 4, batch_first=True, proj_size=2),
    "weight norm, both ways": lambda: nn.GRU(3, 4, 2, dropout=0.5, bidirectional=True).eval(),
}


@pytest.mark.parametrize("most_steps", [2, 3])
@pytest.mark.parametrize("name", WHOLE_MODULES)
def test_whole_modules_have_second_derivatives_at_any_length(cudnn, name, most_steps, monkeypatch):
    for each in our_cudnn, cudnn_rules:
        monkeypatch.setattr(each, "MOST_STEPS", most_steps)

    def run(module, device):
        module = weight_norm(module, "weight_hh_l0") if "norm" in name else module
        x = torch.randn(3, 3, 3).double().to(device).requires_grad_()
        found = module(x) if x.is_cpu else tt.unroll(module, x)
        loss = sum(each.sin().sum() for each in oracle.tensors(found))
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return found, slope, torch.autograd.grad(loss + slope.square().sum(), [x, *module.parameters()])

    as_on_the_cpu(WHOLE_MODULES[name]().double(), run)


def test_torch_func_passes_through_a_module_with_a_hook(cudnn):
    def run(gru, device):
        gru.register_forward_hook(lambda *_: None)
        return torch.func.grad(lambda x: tt.unroll(gru, x)[0].sin().sum())(torch.randn(3, 2, 3).to(device))

    as_on_the_cpu(nn.GRU(3, 4), run)


def test_cudnn_in_place_of_cells_keeps_the_range_of_bfloat16(cudnn):
    """In float16 these gradients would be zero."""

    def run(cells, device):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            y = by_loop_or_by_us(cells, torch.randn(5, 2, 3).to(device))
        return [1e12 * each for each in torch.autograd.grad(1e-12 * y.sum(), list(cells.parameters()))]

    as_on_the_cpu(two_cells().float(), run, 0.02)


def longest_piece(layers, masks=None):
    layer, x = build([each.to(DEVICE) for each in layers], [None] * len(layers), "auto", 999), randn(999, 2, 64)
    return cost_of(layer, x, [None] * len(layers), masks or Masks(), Budget(1))[0].most_steps(6_000_000)


def test_the_packed_weights_of_cudnn_count_once_a_call(cudnn):
    cells, flat = [nn.LSTMCell(64, 64), nn.LSTMCell(64, 64)], flattened(nn.LSTM(64, 64, 2).to(DEVICE))
    assert 0.7 * longest_piece([flat]) < longest_piece(cells) < longest_piece([flat])
    # These make a call at every step, and keep 266 kB each time.
    assert longest_piece(cells, Masks(torch.arange(999 * 2).view(-1, 2) > 5)) < 6_000_000 / 266_000
    lstm = nn.LSTM(64, 64, 2).to(DEVICE)
    assert longest_piece([tt.Cell(lambda x_t, state: lstm(x_t[None], state), batch_dim=1).to(DEVICE)]) < 23


class Rounding(nn.Module):
    """Gives other values when it runs again, as another algorithm of cuDNN would."""

    def __init__(self, error):
        super().__init__()
        self.error = error

    def forward(self, x):
        noise = torch.tensor(np.random.default_rng().uniform(-1, 1, x.shape), dtype=x.dtype)  # new in every run
        return x * (1 + self.error * noise.to(x.device))


def test_two_runs_may_differ_by_tf32_where_it_is_on_and_by_no_more(cudnn):
    x = randn(6, 2, 50).requires_grad_()

    def recompute(error):
        tt.Framewise(Rounding(error), chunk_size=2)(x).sum().backward()

    recompute(2.0**-11)
    assert agree([x], [Rounding(2.0**-11)(x)]) and not agree([x], [Rounding(0.05)(x)])
    with pytest.raises(RuntimeError, match="other values"):
        recompute(0.05)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert not agree([x], [Rounding(2.0**-11)(x)])
        with pytest.raises(RuntimeError, match="other values"):
            recompute(2.0**-11)
