"""`memory=`, bounded `Framewise` and `Frozen`."""

import copy
import random

import numpy as np
import oracle
import pytest
import torch
import zoo
from ecosystem.modes import tighten
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

import throughtime as tt


def peak_bytes(run):
    """The most that torch's allocator held at once, above the start."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as found:
        run()
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in found.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    return int(np.cumsum([size for _, size in events]).max())


@pytest.mark.parametrize("window", [None, tt.Overlap(2), tt.Sliding(3)], ids=str)
@pytest.mark.parametrize("kind", ["torch", "fused", "cell"])
def test_the_bound_holds(kind, window):
    core = tt.Cell(zoo.Gated(3, 64)) if kind == "cell" else nn.LSTM(3, 32, 2)
    layers, x = [core, zoo.frames(64 if kind == "cell" else 32, 1)], torch.randn(100, 64, 3)
    options = {"window": window, "backend": "auto" if kind == "cell" else kind}
    plain, bounded = tt.Stateful(layers, **options), tt.Stateful(layers, **options)
    bounded.memory = 2 * oracle.least_memory(lambda memory: tt.Stateful(layers, memory=memory, **options)(x))
    assert peak_bytes(lambda: bounded(x).sum().backward()) < bounded.memory
    oracle.close(tt.unroll(layers, x)[0], plain(x))


class Counted(nn.Module):
    """Draws random numbers, and moves BatchNorm statistics."""

    def __init__(self):
        super().__init__()
        self.calls = torch.zeros(())  # a Python number would be rewound
        self.mix = nn.Sequential(nn.Linear(67, 64), nn.BatchNorm1d(64), nn.Dropout(0.2), nn.Tanh())

    def forward(self, x_t, h):
        self.calls += 1
        h = x_t.new_zeros(len(x_t), 64) if h is None else h
        h = 0.9 * h + self.mix(torch.cat([x_t, h], 1))
        return h[:, :2], h


@pytest.mark.parametrize("ample", [True, False])
@pytest.mark.parametrize("autocast", [False, True])
def test_dropout_and_autocast_are_replayed_and_statistics_move_once(ample, autocast):
    plain = tt.Cell(Counted().to(torch.float32 if autocast else torch.float64))
    x, bounded, found = torch.randn(60, 8, 3).to(plain.module.mix[0].weight), copy.deepcopy(plain), []
    with torch.autocast("cpu", torch.bfloat16, autocast):
        least = oracle.least_memory(lambda memory: tt.unroll(bounded, x, memory=memory))
    for cell, memory in ((plain, None), (bounded, 4 * least if ample else least)):
        torch.manual_seed(1)
        cell.module.calls.zero_()
        with torch.autocast("cpu", torch.bfloat16, autocast, cache_enabled=False):
            y = tt.unroll(cell, x, memory=memory)[0]
        cell.eval()
        gradient = oracle.gradients(y.square().sum(), list(cell.parameters()))
        found.append((y, gradient, [buffer.double() for buffer in cell.buffers()], torch.rand(3)))
    oracle.close(*found)
    trial = 2
    assert 60 + trial < bounded.module.calls < 2 * 60 + trial if ample else 2 * 60 < bounded.module.calls < 5 * 60


@pytest.mark.parametrize("window", [None, tt.Sliding(2)], ids=str)
def test_a_recomputation_that_would_differ_is_refused(window):
    def run(cell):
        call = lambda memory: tt.unroll(cell, torch.randn(20, 2, 3), window=window, memory=memory)[0]  # noqa: E731
        return call(oracle.least_memory(call)).sum()

    cell, own = zoo.Gated(), random.Random(0)
    loss = run(tt.Cell(cell))
    cell.mix.weight.data += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    with pytest.raises(RuntimeError, match="random generator"):
        run(tt.Cell(lambda x_t, state: cell(x_t + own.random(), state))).backward()
    assert cell.mix.weight.grad is None


@pytest.mark.parametrize("window", [None, tt.Sliding(2)], ids=str)
def test_a_retained_graph_can_be_pulled_twice_and_a_freed_one_cannot(window):
    layers, x = zoo.make("mixed"), torch.randn(12, 2, 3, dtype=torch.float64)
    call = lambda memory: tt.unroll(layers, x, window=window, memory=memory)[0]  # noqa: E731
    loss, weights = call(oracle.least_memory(call)).sum(), list(layers.parameters())
    oracle.close(torch.autograd.grad(loss, weights, retain_graph=True), torch.autograd.grad(loss, weights))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("window", [None, tt.Overlap(3), tt.Sliding(3)], ids=str)
@pytest.mark.parametrize("name", ["lstm", "cell"])
def test_a_stream_that_met_its_bound_meets_it_in_shorter_calls_and_with_masks(name, window):
    rnn, x = tt.Stateful(zoo.make(name), window=window), torch.randn(7, 2, zoo.INPUTS, dtype=torch.float64)
    tighten(rnn, x)
    expected = copy.deepcopy(rnn)
    expected.memory = None
    masked = {"starts": torch.eye(7, 2), "lengths": [7, 3]}
    for piece, masks in [(x, {}), (x, {}), (x, masked), (x[:2], {}), (x[:1], {})]:
        oracle.close(*(torch.autograd.grad(m(piece, **masks).sum(), list(m.parameters())) for m in (rnn, expected)))


class Reads(TorchDispatchMode):
    """Notes the most entries that one operation takes from an array's own memory."""

    def __init__(self, array):
        super().__init__()
        self.address, self.most = array.ctypes.data, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        reads = any(each.untyped_storage().data_ptr() == self.address for each in oracle.tensors(args))
        for each in oracle.tensors(result) if reads else ():
            if each.untyped_storage().data_ptr() != self.address:
                self.most = max(self.most, each.numel())
        return result


@pytest.mark.parametrize("way", ["unroll", "framewise", "loss"])
def test_an_input_may_stay_in_a_file(tmp_path, way):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(2, 40, 3)))
    x, layers, linear = np.load(tmp_path / "x.npy", mmap_mode="r"), zoo.make("cells"), nn.Linear(3, 2).double()
    run, weights = {
        "unroll": (lambda x: tt.unroll(layers, x, memory=40_000, batch_first=True)[0], layers.parameters()),
        "framewise": (tt.Framewise(linear, chunk_size=7), linear.parameters()),
        "loss": (lambda x: tt.framewise_loss(linear, x, chunk_size=7), linear.parameters()),
    }[way]
    weights = list(weights)
    with Reads(x) as reads:
        found = oracle.gradients(run(x).square().sum(), weights)
    assert 0 < reads.most <= x.size // 2  # zero if NumPy had copied it, and all of it if torch had
    oracle.close(found, oracle.gradients(run(torch.tensor(x)).square().sum(), weights))


def network():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Conv2d(16, 2, 14)
    return nn.Sequential(*layers, nn.Flatten()).double()


@pytest.mark.parametrize("bound", [{}, {"chunk_size": 4}, {"memory": "1MiB"}], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_framewise_under_a_loss_over_the_whole_sequence(bound, masked):
    net, x = network().eval(), torch.randn(9, 3, 3, 16, 16, dtype=torch.float64, requires_grad=True)
    mask, seen = torch.rand(9, 3) < (0.7 if masked else 2), []
    expected = net(x.flatten(0, 1)).view(9, 3, 2) * mask[..., None]
    net.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    y = tt.Framewise(net, **bound)(x, mask if masked else None)
    oracle.close(*((r, oracle.gradients(r.logsumexp(0).sum(), [x, *net.parameters()])) for r in (y, expected)))
    assert max(seen) <= (bound.get("chunk_size", 9) if bound else 27)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64, torch.bool])
def test_frames_of_any_dtype_go_in_and_come_out(dtype):
    x = torch.randint(60_000, (5, 2, 3)).to(dtype)
    assert tt.Framewise(torch.clone, chunk_size=3)(x).tolist() == x.tolist()


def test_framewise_replays_dropout():
    weight, x = torch.ones(5, requires_grad=True), torch.ones(20, 5)
    y = tt.Framewise(lambda frames: nn.functional.dropout(frames * weight), chunk_size=3, batched=False)(x)
    oracle.close(oracle.gradients(y.sum(), [weight]), [y.sum(0)])


def test_frozen_never_moves_and_passes_a_gradient_only_when_asked():
    net = network()
    before, frozen = copy.deepcopy(net.state_dict()), nn.Sequential(tt.Frozen(net, memory="1MiB")).train()
    x = torch.randn(30, 2, 3, 16, 16, dtype=torch.float64)
    net.train().requires_grad_()
    assert frozen(x).grad_fn is None
    x.requires_grad_()
    assert peak_bytes(lambda: frozen(x).square().sum().backward()) < 2**20 + x.nbytes
    oracle.close([x.grad], oracle.gradients(net(x.flatten(0, 1)).square().sum(), [x]))
    assert all(torch.equal(value, before[key]) for key, value in net.state_dict().items())
    assert not any(weight.requires_grad or weight.grad is not None for weight in net.parameters())
    with pytest.raises(ValueError, match=r"at least .* for one frame"):
        tt.Frozen(net, memory=1000)(x)


def test_frozen_takes_a_transformers_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    net, x = transformers.ResNetModel(config).double(), torch.randn(5, 2, 3, 16, 16).double().requires_grad_()
    ours, expected = tt.Frozen(net, chunk_size=3)(x).pooler_output, net(x.flatten(0, 1)).pooler_output
    oracle.close(*(oracle.gradients(y.square().sum(), [x]) for y in (ours, expected)))
