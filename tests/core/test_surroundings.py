"""What happens around a stream: methods as cells, conversions, refilled buffers, threads, export and warnings."""

import copy
import sys
import threading
import warnings

import numpy as np
import oracle
import pytest
import torch
import zoo
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import throughtime as tt

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
windows = pytest.mark.parametrize("window", [tt.Sliding(9), tt.Overlap(9)], ids=str)


class Owner(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.mix, self.norm, self.drop = nn.Linear(6, 3), nn.BatchNorm1d(3), nn.Dropout(0.0)
        self.rnn = tt.Stateful(tt.Cell(self.step, init=torch.zeros_like), **options)

    def step(self, x_t, h):
        h = 0.8 * h + self.drop(self.mix(torch.cat([x_t, h], 1))).tanh()
        return h, h

    def forward(self, x, **masks):
        return self.norm(self.rnn(x, **masks).flatten(0, 1))

    def plain(self, x):
        h = torch.zeros_like(x[0])
        return torch.stack([h := self.step(x_t, h)[1] for x_t in x])


@windows
@pytest.mark.parametrize("change", ["unfreeze", "assign", "copy"])
def test_the_weights_behind_a_method_are_the_layers(window, change):
    model, x = Owner(window=window), torch.randn(8, 2, 3)
    assert {key.partition(".")[0] for key in model.state_dict()} == {"mix", "norm"}
    model.mix.weight.requires_grad_(change != "unfreeze")
    model(x[:7], lengths=[7, 7]).sum().backward()
    if change == "assign":
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    model = copy.deepcopy(model) if change == "copy" else model.requires_grad_()
    weights = list(model.mix.parameters())
    oracle.close(*(oracle.gradients(y[-1].sum(), weights) for y in (model.rnn(x[7:]), model.plain(x))))


def test_the_modes_behind_a_method_are_replayed_and_a_norm_that_it_does_not_use_is_no_obstacle():
    model, x, found = Owner(), torch.randn(30, 2, 3), []
    model.drop.p = 0.5
    for memory in 60_000, None:
        torch.manual_seed(1)
        model.train().rnn.reset()
        model.rnn.memory = memory
        y = model.rnn(x, lengths=[30, 20])
        model.eval()
        found.append(oracle.gradients(y.sum(), list(model.mix.parameters())))
    oracle.close(*found)


def test_weights_that_no_owner_lists_warn_once():
    rnn = tt.Stateful(tt.Cell(zoo.Gated().forward))
    with pytest.warns(UserWarning, match=r"rnn.parameters\(\) lacks") as caught:
        for x in torch.randn(3, 2, 2, 3):
            rnn(x)
    assert [warning.filename for warning in caught] == [__file__]


@windows
@pytest.mark.parametrize("name", ["lstm", "unlike", "cell", "mixed"])
@pytest.mark.parametrize("how", ["whole", "layers", "inside fresh"])
def test_the_history_follows_a_change_of_dtype(window, name, how):
    layers, x = zoo.make(name, torch.float32), torch.randn(8, 2, 3)
    rnn = tt.Stateful(layers, window=window)
    rnn(x[:7]).sum().backward()
    with tt.fresh(rnn) if how == "inside fresh" else torch.enable_grad():
        (layers if how == "layers" else rnn).double()
    with pytest.raises((ValueError, RuntimeError)):
        rnn(x[7:, :, :2].double())
    y, plain = rnn(x[7:].double()), tt.unroll(layers, x.double())[0]
    weights = list(layers.parameters())
    oracle.close(oracle.gradients(y.sum(), weights), oracle.gradients(plain[7].sum(), weights), 1e-5)


def test_a_conversion_that_fails_changes_nothing():
    rnn, x = tt.Stateful(zoo.make("mixed"), window=tt.Sliding(4)), torch.randn(6, 2, 3).double()
    rnn(x).sum().backward()
    before = tt.snapshot(rnn)
    with pytest.raises((RuntimeError, AssertionError, ImportError)):
        rnn.to("xla")
    assert all(torch.equal(tensor, before[key]) for key, tensor in tt.snapshot(rnn).items())


@pytest.mark.parametrize("options", [{}, {"memory": "1MiB"}, {"window": tt.Overlap(1)}, {"backend": "torch"}], ids=str)
@pytest.mark.parametrize("way", ["step", "call", "read-only view", "framewise"])
def test_a_numpy_buffer_may_be_refilled(way, options):
    gru, x, buffer = nn.GRU(3, 3), torch.randn(4, 3, 2, 3), np.zeros((3, 2, 3), "f")
    linear, given, found = nn.Linear(3, 3), buffer.view(), []
    given.flags.writeable = way != "read-only view"
    for refilled in True, False:
        run, total = tt.Framewise(linear, chunk_size=4) if way == "framewise" else tt.Stateful(gru, **options), 0
        for piece in x:
            buffer[:] = piece.numpy()
            piece = given if refilled else piece
            total = total + (run.step(piece[0]) if way == "step" else run(piece)).sum()
        found.append(oracle.gradients(total, [gru.weight_ih_l0, linear.weight]))
    oracle.close(*found)


def test_a_weights_hook_runs_for_one_thread_while_another_pulls():
    gru, x, inside, done = nn.GRUCell(3, 3), torch.randn(2, 2, 3), threading.Event(), threading.Event()
    expected = 2 * torch.autograd.grad(gru(x[0]).sum(), gru.weight_ih)[0]
    gru.weight_ih.register_hook(hook := lambda g: 2 * g)

    def step(x_t, h):
        h = gru(x_t, h)
        h.register_hook(lambda _: (inside.set(), done.wait(20), None)[2])
        return h, h

    y = tt.Stateful(nn.ModuleList([tt.Cell(step), tt.Framewise(nn.Identity())]).requires_grad_(), window=tt.Overlap(3))
    with pytest.warns(UserWarning, match="lacks"):
        thread = threading.Thread(target=y(x[:1]).sum().backward)
    thread.start()
    assert inside.wait(20)
    found = torch.autograd.grad(gru(x[0]).sum(), gru.weight_ih)[0]
    done.set()
    thread.join()
    oracle.close([found, gru.weight_ih.grad], [expected, expected])
    assert list(gru.weight_ih._backward_hooks.values()) == [hook]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    "export",
    [
        lambda rnn, x: torch.export.export(rnn, (x,)),
        pytest.param(
            lambda rnn, x: torch.jit.trace(rnn, x),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"),
        ),
        lambda rnn, x: make_fx(rnn)(x),
    ],
    ids=["export", "trace", "make_fx"],
)
def test_a_stateful_is_not_exported(export, warm):
    rnn, x = tt.Stateful(nn.LSTM(1, 4)).eval(), torch.ones(1, 1, 1)
    with torch.no_grad():
        for _ in range(2 * warm):
            rnn(x)
        with pytest.raises(RuntimeError, match=r"tt\.Step"):
            export(rnn, x)


@pytest.mark.parametrize("window", [tt.Overlap(sys.maxsize), tt.Sliding(sys.maxsize)], ids=["overlap", "sliding"])
@pytest.mark.parametrize("name", ["lstm", "tanh", "cell"])
def test_a_history_grows_with_the_steps_and_not_with_the_window(name, window):
    layers, x = zoo.make(name, torch.float32), torch.randn(30, 2, 3)
    rnn, weights = tt.Stateful(layers, window=window), list(layers.parameters())
    for piece in x.split([5, *[1] * 25]):
        found = oracle.gradients(rnn(piece).sum(), weights)
    oracle.close(found, oracle.gradients(tt.unroll(layers, x)[0][-1].sum(), weights))


def test_a_warning_that_has_been_shown_stays_shown():
    x = np.ones((2, 2, 2), "f")
    x.flags.writeable = False
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            warnings.warn("once", stacklevel=1)
            tt.framewise_loss(torch.square, x)
            tt.unroll(nn.GRU(2, 2), (x, x)[0], backend="torch")
    assert [str(warning.message) for warning in caught] == ["once"]
