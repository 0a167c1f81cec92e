"""Second derivatives and `torch.func` are right without a window or a bound, and refused with one."""

import oracle
import pytest
import torch
import zoo
from ecosystem.modes import every_mode_with, inputs, learning, some_starts, stateful
from torch import func, nn
from torch.autograd import forward_ad

import throughtime as tt

pytestmark = pytest.mark.filterwarnings(
    "ignore:There is a performance drop", "ignore::DeprecationWarning", "ignore:An input of"
)

STARTS = some_starts()[:5]


class Unrolled(nn.Module):
    def __init__(self, layers, plain, **options):
        super().__init__()
        self.layers, self.plain, self.options = layers, plain, options

    def forward(self, x):
        if not self.plain:
            return tt.unroll(self.layers, x, starts=STARTS, **self.options)[0]
        blank, real = [None] * len(oracle.as_list(self.layers)), [True] * len(x)
        rows = [oracle.row(self.layers, x[:, b], None, STARTS[:, b], real, blank)[0] for b in range(x.shape[1])]
        return torch.stack([torch.cat(row) for row in rows], 1)


def penalty(y, x):
    return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0].square().sum()


@every_mode_with("name", "lstm", "cell")
def test_a_gradient_penalty(name, window, bounded):
    layers, x = zoo.make(name, torch.float32), inputs(torch.float32)[:5].requires_grad_()
    rnn = stateful(layers, window, bounded, x, STARTS)
    loss = penalty(rnn(x, starts=STARTS), x)
    if window is None and not bounded:
        expected = oracle.gradients(penalty(Unrolled(layers, plain=True)(x), x), learning(rnn))
        oracle.close(oracle.gradients(loss, learning(rnn)), expected)
    else:
        with pytest.raises(RuntimeError, match="Second derivatives"):
            loss.backward()


def of_weights(module, x):
    weights = {name: weight.detach() for name, weight in module.named_parameters()}
    return func.grad(lambda weights: func.functional_call(module, weights, x).sin().sum())(weights)


def dual(module, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "grad": of_weights,
    "jvp": lambda module, x: func.jvp(module, (x,), (x.cos(),)),
    "jacrev": lambda module, x: func.jacrev(lambda x: module(x)[-1].sum(0))(x),
    "hessian": lambda module, x: func.hessian(lambda scale: module(scale * x).sin().sum())(x[0, 0]),
    "forward_ad": dual,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["gru", "cells", "cell"])
def test_transforms_of_unroll(name, transform):
    layers, x = zoo.make(name), inputs()[:5]
    oracle.close(*(TRANSFORMS[transform](Unrolled(layers, plain), x) for plain in (False, True)))


@pytest.mark.parametrize("name", ["lstm", "cell"])
def test_gradients_per_sample(name):
    module, samples = Unrolled(zoo.make(name, torch.float32), plain=False), inputs(torch.float32)[:10].view(2, 5, 2, 3)
    found = func.vmap(lambda x: of_weights(module, x))(samples)
    for index, x in enumerate(samples):
        expected = oracle.gradients(Unrolled(module.layers, plain=True)(x).sin().sum(), learning(module))
        oracle.close([each[index] for each in found.values()], expected)


REFUSING = {
    "window": lambda layers: Unrolled(layers, False, window=tt.Sliding(2)),
    "memory": lambda layers: Unrolled(layers, False, memory="1MiB"),
    "Stateful": tt.Stateful,
    "Framewise": lambda _: tt.Framewise(nn.Linear(3, 2).double(), chunk_size=2),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("what", REFUSING)
def test_transforms_that_are_refused(what, transform):
    with pytest.raises(RuntimeError, match=r"does not work under torch\.func"):
        TRANSFORMS[transform](REFUSING[what](zoo.make("cell")), inputs()[:5])


def test_framewise_loss_refuses_both():
    x = inputs().requires_grad_()
    with pytest.raises(RuntimeError, match=r"does not work under torch\.func"):
        func.grad(lambda x: tt.framewise_loss(torch.sin, x))(x)
    with pytest.raises(RuntimeError, match="Second derivatives"):
        penalty(tt.framewise_loss(torch.sin, x), x).backward()


@every_mode_with("name", "lstm", "cell")
def test_a_batch_of_cotangents_is_right_or_refused(name, window, bounded):
    x = inputs(torch.float32)[:5].requires_grad_()
    y = stateful(zoo.make(name, torch.float32), window, bounded, x)(x)
    cotangents = torch.randn(2, *y.shape)
    if window is None and not bounded:
        expected = torch.stack([torch.autograd.grad(y, x, each, retain_graph=True)[0] for each in cotangents])
        oracle.close(torch.autograd.grad(y, x, cotangents, is_grads_batched=True), expected)
    else:
        with pytest.raises(RuntimeError, match="is_grads_batched"):
            torch.autograd.grad(y, x, cotangents, is_grads_batched=True)
