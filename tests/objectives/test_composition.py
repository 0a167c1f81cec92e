"""Outside gradients beside an ordinary loss, through every window and budget, against a naive loop."""

import re

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.testing import assert_close

import throughtime as tt

CALL, BATCH, HIDDEN, SPREAD, SAMPLES = 8, 2, 3, 0.5, 3

# Each window, and the first step that the gradient of step t reaches when its call began at step `cut`.
WINDOWS = {
    "segment": (None, lambda t, cut: cut),
    "overlap": (tt.Overlap(3), lambda t, cut: max(0, cut - 3)),
    "sliding": (tt.Sliding(4), lambda t, cut: max(0, t - 3)),
}


def ordinary(y):
    return (y - 1).square().mean()


def by_inject(y):
    """The library's loss, and the same objective for plain autograd."""
    return tt.inject(y, lambda y: 3 * (3 * y).cos().numpy()), lambda y: (3 * y).sin().sum()


def by_reinforce(y):
    drawn = []

    def reward(actions):
        drawn.extend([actions, actions.sum(3).cumsum(1).cos()])
        return drawn[1]

    def surrogate(y):
        actions, rewards = drawn
        credit = rewards.flip(1).cumsum(1).flip(1)
        advantage = credit - (credit.sum(0) - credit) / (SAMPLES - 1)
        return -(advantage * Normal(y, SPREAD).log_prob(actions).sum(3)).sum(1).mean()

    return tt.reinforce(Normal(y, SPREAD), reward, samples=SAMPLES), surrogate


def naive(cell, x, cut, first_step):
    """One call's outputs, each computed afresh from a state that is detached where its window opens."""
    states, outputs = [None], []
    with torch.no_grad():
        for x_t in x:
            states.append(cell(x_t, states[-1]))
    for t in range(cut, cut + CALL):
        state = states[first_step(t, cut)]
        for x_t in x[first_step(t, cut) : t + 1]:
            state = cell(x_t, state)
        outputs.append(state[0])
    return torch.stack(outputs)


def least_memory(layer, window, x):
    """The smallest bound that a stream accepts, which makes it recompute the most."""
    memory = 1
    while True:
        rnn = tt.Stateful(layer, window=window, memory=memory)
        try:
            for piece in x.split(CALL):
                torch.autograd.grad(rnn(piece).sum(), list(rnn.parameters()))
            return memory
        except ValueError as error:
            least = int(re.search(r"memory=(\d+)", str(error).rpartition("least")[2])[1])
            assert least > memory
            memory = least


@pytest.mark.parametrize("budget", ["none", "least", "ample"])
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("wrapped", [False, True], ids=["stock", "wrapped"])
@pytest.mark.parametrize("outside", [by_inject, by_reinforce])
def test_the_gradient_is_that_of_a_naive_loop(outside, wrapped, window, budget):
    cell, x = nn.LSTMCell(2, HIDDEN).double(), torch.randn(2 * CALL, BATCH, 2, dtype=torch.float64)
    nn.init.constant_(cell.bias_hh[HIDDEN : 2 * HIDDEN], 3.0)  # it remembers, so the window matters
    layer, parameters = tt.Cell(cell, output=lambda state: state[0]) if wrapped else cell, list(cell.parameters())
    window, first_step = WINDOWS[window]
    memory = least_memory(layer, window, x) if budget == "least" else {"none": None, "ample": "64MiB"}[budget]
    rnn = tt.Stateful(layer, window=window, memory=memory)

    def expected(objective, cut, first_step):
        y = naive(cell, x, cut, first_step)
        return torch.autograd.grad(0.3 * objective(y) + ordinary(y), parameters)

    for cut in (0, CALL):
        y = rnn(x[cut : cut + CALL])
        loss, objective = outside(y)
        gradients = torch.autograd.grad(0.3 * loss + ordinary(y), parameters)
        assert_close(gradients, expected(objective, cut, first_step))
    longer = expected(objective, cut, lambda t, cut: first_step(t, cut) - 1)
    assert not torch.allclose(gradients[0], longer[0], rtol=1e-3)


@pytest.mark.parametrize("outside", [by_inject, by_reinforce])
def test_a_frozen_network_after_the_recurrence_and_a_framewise_loss_beside_it(outside):
    lstm, network = nn.LSTM(2, HIDDEN).double(), nn.Sequential(nn.Linear(HIDDEN, 4), nn.Tanh()).double()
    x = torch.randn(CALL, BATCH, 2, dtype=torch.float64, requires_grad=True)
    wrt = [x, *lstm.parameters()]

    y, _ = tt.unroll(lstm, x, memory="1MiB")
    loss, objective = outside(tt.Frozen(network, chunk_size=3)(y))
    gradients = torch.autograd.grad(loss + tt.framewise_loss(lambda y: (y - 1).square(), y, chunk_size=5), wrt)

    y, _ = lstm(x)
    assert_close(gradients, torch.autograd.grad(objective(network(y)) + ordinary(y), wrt))


def test_steps_taken_one_at_a_time_each_receive_their_gradient():
    lstm, x, gradient = nn.LSTM(2, HIDDEN), torch.randn(CALL, BATCH, 2), torch.randn(CALL, BATCH, HIDDEN)
    rnn, parameters = tt.Stateful(lstm), list(lstm.parameters())
    loss = tt.inject([rnn.step(x_t) for x_t in x], gradient.numpy())
    assert_close(torch.autograd.grad(loss, parameters), torch.autograd.grad(lstm(x)[0], parameters, gradient))
