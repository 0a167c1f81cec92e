"""What a user's function may keep between its calls, under every way of running it in parts."""

import functools

import oracle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli
from torch.nn.utils import parametrizations, parametrize

import throughtime as tt


def as_cell(fn):
    return tt.Cell(lambda x_t, h: torch.tanh(fn(x_t) + h), lambda h: h, init=torch.zeros_like)


def in_calls(fn, x, window):
    rnn = tt.Stateful(as_cell(fn), window=window)
    return sum(rnn(piece).sum() for piece in x.split([6, 1, 4, 1]))


def recurrent(fn, x, **options):
    return tt.unroll(as_cell(fn), x, **options)[0].sum()


def framewise(fn, x):
    return fn(x.flatten(0, 1)).sum()


# Each way, and the plain one that it must equal. The windows cover all 12 steps.
WAYS = {
    "sliding": (functools.partial(recurrent, window=tt.Sliding(12)), recurrent),
    "sliding calls": (functools.partial(in_calls, window=tt.Sliding(12)), recurrent),
    "overlap": (functools.partial(in_calls, window=tt.Overlap(3)), recurrent),
    "ample memory": (functools.partial(recurrent, memory="1GiB"), recurrent),
    "framewise": (lambda fn, x: tt.Framewise(fn, chunk_size=5)(x).sum(), framewise),
    "ample framewise": (lambda fn, x: tt.Framewise(fn, memory="1GiB")(x).sum(), framewise),
    "loss": (lambda fn, x: tt.framewise_loss(fn, x, chunk_size=5, reduction="sum"), framewise),
    "memory": (functools.partial(recurrent, memory=30_000), recurrent),
    "sliding memory": (functools.partial(recurrent, window=tt.Sliding(12), memory=1_500_000), recurrent),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("cache", ["distribution", "parametrization"])
def test_what_is_derived_once_and_cached_keeps_its_gradient(way, cache):
    x, source = torch.randn(12, 2, 4).double().requires_grad_(), torch.randn(4).double().requires_grad_()
    linear, found = parametrizations.orthogonal(nn.Linear(4, 4).double()), []
    for run in WAYS[way]:
        prior = Bernoulli(probs=source.sigmoid())  # its logits are lazy
        with parametrize.cached():
            total = run(linear if cache == "parametrization" else lambda frames, prior=prior: prior.logits * frames, x)
        found.append(oracle.gradients(total, [x, source, *linear.parameters()]))
    oracle.close(*found)
    assert any(gradient.any() for gradient in oracle.tensors(found[0][1:]))


@pytest.mark.parametrize("way", ["sliding", "sliding calls", "overlap", "memory", "framewise"])
@pytest.mark.parametrize("transform", ["grad", "jacrev"])
def test_torch_func_inside_a_function(way, transform):
    x, source = torch.randn(12, 2, 4).double().requires_grad_(), torch.randn(4).double().requires_grad_()
    linear, found, refuse = nn.Linear(4, 4).double(), [], torch._C._autograd._saved_tensors_hooks_disable
    for run in WAYS[way]:
        derivative = getattr(torch.func, transform)(lambda z, scale=source.exp(): (linear(z) * scale).tanh().sum())  # noqa: B008
        total = run(lambda frames, d=derivative: torch.vmap(d)(frames), x)
        found.append(oracle.gradients(total, [x, source, *linear.parameters()]))
    oracle.close(*found)
    assert torch._C._autograd._saved_tensors_hooks_disable is refuse


@pytest.mark.parametrize("window", [tt.Sliding(4), tt.Overlap(3)], ids=str)
@pytest.mark.parametrize("every", [1, 3])
def test_weights_may_be_cached_for_each_update_of_a_stream(window, every):
    cell, x, found = parametrizations.orthogonal(nn.RNNCell(4, 4).double(), "weight_hh"), torch.randn(9, 2, 4), []
    for cached in (parametrize.cached, torch.enable_grad):
        rnn = tt.Stateful(cell, window=window)
        for piece in x.double().split(every):
            with cached():
                total = rnn(piece).sum()
            gradient = oracle.gradients(total, list(cell.parameters()))
        found.append(gradient)
    oracle.close(*found)


def test_a_cache_that_was_filled_inside_is_refused_outside():
    prior = Bernoulli(probs=torch.rand(4, requires_grad=True).sqrt())
    total = WAYS["loss"][0](lambda frames: prior.logits * frames, torch.randn(12, 2, 4))
    with pytest.raises(RuntimeError, match="compute it before the call"):
        (total + prior.logits.sum()).backward()


@pytest.mark.parametrize("way", ["sliding", "overlap", "framewise", "loss", "memory"])
def test_a_side_loss_that_is_kept_outside_is_refused(way):
    linear, side = nn.Linear(4, 4), []
    linear.register_forward_hook(lambda _, args, y: side.append(y.square().sum()))
    total = WAYS[way][0](linear, torch.randn(12, 2, 4))
    with pytest.raises(RuntimeError, match="kept outside"):
        (total + sum(side)).backward()


@pytest.mark.parametrize("way", WAYS)
def test_lazy_modules_and_weights_that_are_unfrozen_before_backward(way):
    x, linear, found = torch.randn(12, 2, 4, requires_grad=True), nn.LazyLinear(4), []
    WAYS[way][0](linear, x)
    for run in WAYS[way]:
        total = run(linear.requires_grad_(False), x)
        linear.requires_grad_(True)
        found.append(oracle.gradients(total, [x, *linear.parameters()]))
    oracle.close(*found)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("form", ["closure", "functional", "scripted"])
def test_batch_norm_is_found_in_any_form(form):
    if form == "scripted" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    x, norm = torch.randn(12, 2, 4, requires_grad=True), nn.BatchNorm1d(4)
    fn = {"closure": lambda a: norm(a), "functional": lambda a: F.batch_norm(a, None, None, training=True)}.get(form)
    fn = fn or torch.jit.script(nn.BatchNorm1d(4))
    runs = [lambda: tt.Framewise(fn, chunk_size=1)(x), lambda: WAYS["loss"][0](fn, x)]
    if form != "scripted":
        scan = tt.Multistep(lambda x, state: (fn(x.flatten(0, 1)).view_as(x), state))
        runs += [lambda: recurrent(fn, x, lengths=[0, 12]), lambda: tt.unroll(scan, x, lengths=[0, 12])]
    for run in runs:
        with pytest.raises(ValueError, match=r"mixes the (rows|frames)"):
            run()
    assert norm.num_batches_tracked == 0


def test_frozen_keeps_what_a_module_writes_in_eval_mode():
    class Observing(nn.Embedding):
        def forward(self, tokens):
            self.seen += len(tokens)
            return super().forward(tokens)

    module = Observing(5, 8, max_norm=0.1)
    module.register_buffer("seen", torch.zeros(()))
    before = module.weight.detach().clone()
    assert tt.Frozen(module)(torch.arange(4).view(2, 2)).norm(dim=2).max() < 0.11
    assert torch.equal(module.weight, before)
    assert module.seen == 0
