"""`generate` gives what a loop of single steps gives, and moves nothing."""

import copy

import cells
import oracle
import pytest
import torch
import zoo
from torch import nn

import throughtime as tt

KINDS = [*zoo.LAYERS, "compiled norm lstm", "compiled neighbours"]
KINDS += [name for name in zoo.ARRANGED | zoo.ARRANGED_IN_PYTHON if "context" not in name]


def by_hand(layers, past, x_t, steps, feedback):
    states, outputs = [None] * len(oracle.as_list(layers)), []
    with torch.no_grad():
        for each in past:
            states = oracle.step(layers, each, states)[1]
        for _ in range(steps):
            y_t, states = oracle.step(layers, x_t, states)
            outputs.append(y_t)
            x_t = feedback(y_t)
    return torch.stack(outputs)


def folded(y_t):
    return y_t.repeat(1, zoo.INPUTS)[:, : zoo.INPUTS].cos()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_layer(name, dtype):
    layers, x = zoo.make(name, dtype), torch.randn(4, 2, zoo.INPUTS, dtype=dtype)
    rnn = tt.Stateful(layers, batch_first=False)
    oracle.close(rnn.generate(x[0], 2, folded), by_hand(layers, [], x[0], 2, folded))
    assert rnn.state is None
    with torch.no_grad():
        rnn(x[:3])
    before = oracle.each(torch.clone, rnn.state)
    y = rnn.generate(x[3], 5, folded)
    oracle.close(y, by_hand(layers, x[:3], x[3], 5, folded))
    oracle.close(rnn.state, before, 1e-30)
    assert not y.requires_grad


LOOPS = {
    "cells": lambda: [nn.LSTMCell(3, 7), nn.LSTMCell(7, 7), nn.Linear(7, 3)],
    "no head": lambda: [nn.GRU(3, 3, 2)],
    "residual": lambda: [nn.Linear(3, 4), tt.Residual([nn.LayerNorm(4), nn.RNN(4, 4)]), nn.Linear(4, 3)],
    "compiled": lambda: [tt.Cell(cells.MinGRU(), compile=True), nn.Linear(17, 3)],
}


@pytest.mark.parametrize("backend", ["auto", "fused", "torch"])
@pytest.mark.parametrize("name", LOOPS)
def test_plain_feedback_is_one_kernel_that_follows_the_weights(name, backend):
    layers, x = LOOPS[name](), torch.randn(4, 2, 3)
    rnn = tt.Stateful(layers, backend=backend)
    for _ in range(2):
        rnn.reset()
        with torch.no_grad():
            rnn(x[:3])
            oracle.close(rnn.generate(x[3], 14), by_hand(layers, x[:3], x[3], 14, lambda y_t: y_t), 1e-5)
            for weight in rnn.parameters():
                weight.data += 0.1 * torch.randn_like(weight)

    def operations(steps):
        rnn.generate(x[3], steps)
        with torch.profiler.profile() as profile:
            rnn.generate(x[3], steps)
        return len(profile.events())

    assert backend == "torch" or operations(14) == operations(40)


@pytest.mark.parametrize("window", [None, tt.Overlap(3), tt.Sliding(3), tt.RealTime()])
def test_it_leaves_an_open_segment_and_its_history_alone(window):
    rnn, x = tt.Stateful(LOOPS["cells"](), window=window, memory="8MiB"), torch.randn(8, 2, 3)
    twin = copy.deepcopy(rnn)
    first = rnn(x[:4])
    rnn.generate(x[4], 8)
    found = [torch.cat([first, rnn(x[4:])]), twin(x)]
    oracle.close(
        *(oracle.gradients(y.square().sum(), list(m.parameters())) for y, m in zip(found, (rnn, twin), strict=True))
    )


def test_it_equals_steps_in_a_branch_with_dropout_sampling_hooks_and_a_learned_start():
    layers = [nn.Embedding(9, 4), nn.Dropout(0.3), nn.GRU(4, 5, 2, dropout=0.5), nn.Linear(5, 9)]
    rnn = tt.Stateful(layers, initial_state=[None, None, torch.randn(2, 1, 5), None])
    rnn(torch.randint(9, (3, 2)))
    rnn.reset([1])

    def sample(logits):
        return torch.multinomial(logits.softmax(-1), 1)[:, 0]

    for _ in range(2):
        x_t, outputs = torch.tensor([1, 2]), []
        torch.manual_seed(1)
        ours = rnn.generate(x_t, 6, sample)
        torch.manual_seed(1)
        with tt.branch(rnn), torch.no_grad():
            for _ in range(6):
                outputs.append(rnn.step(x_t))
                x_t = sample(outputs[-1])
        oracle.close(ours, torch.stack(outputs))
        rnn.register_forward_hook(lambda _, args, y: 2 * y)


def test_a_feedback_that_writes_in_place_changes_neither_outputs_nor_state():
    layers, x_t = [tt.Cell(nn.GRUCell(3, 3), lambda h: h)], torch.randn(2, 3)
    ours = tt.Stateful(layers).generate(x_t, 4, lambda y_t: y_t.mul_(2))
    oracle.close(ours, by_hand(layers, [], x_t, 4, lambda y_t: 2 * y_t))


def test_layouts():
    layers, x_t = LOOPS["cells"](), torch.randn(2, 3)
    expected = by_hand(layers, [], x_t, 4, torch.tanh)
    oracle.close(tt.Stateful(layers, batch_first=True).generate(x_t.numpy(), 4, torch.tanh), expected.transpose(0, 1))
    single = tt.Stateful(layers, batch_first=True)
    for _ in range(2):
        oracle.close(single.generate(x_t[0], 4, lambda y_t: y_t.view(3).tanh()), expected[:, 0])
        single.register_forward_hook(lambda *_: None)


def test_mistakes_are_named():
    rnn, x_t = tt.Stateful(nn.GRU(3, 4)), torch.randn(2, 3)
    rnn.step(x_t)
    for call, error, words in [
        (lambda: rnn.generate(x_t, 9), ValueError, r"output is \[2, 4\] and x_t is \[2, 3\].*feedback="),
        (lambda: rnn.generate(x_t, 2, lambda y_t: y_t[:1, :3]), ValueError, "feedback must return"),
        (lambda: rnn.generate(x_t, 2, lambda y_t: None), ValueError, "feedback must return"),
        (lambda: rnn.generate(x_t, 2, 3), TypeError, "must be a function"),
        (lambda: rnn.generate(x_t, 0), ValueError, "at least 1"),
        (lambda: rnn.generate(x_t[:1], 1), ValueError, "has 2 rows"),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_learner_generates_through_its_head(backend):
    gru, head, x = nn.GRU(3, 6), nn.Linear(6, 3), torch.randn(6, 2, 3)
    learner = tt.OnlineLearner(gru, head, window=3, backend=backend)
    oracle.close(learner.generate(x[0], 3), by_hand([gru, tt.Framewise(head)], [], x[0], 3, lambda y_t: y_t))
    x[:5, 1] = torch.nan  # so this row has not begun
    learner.predict(x[:5])
    before, ours = learner.state_dict(), learner.generate(x[5], 7, torch.sin)
    oracle.close(ours[:, :1], by_hand([gru, tt.Framewise(head)], x[:5, :1], x[5, :1], 7, torch.sin))
    oracle.close(ours[:, 1:], by_hand([gru, tt.Framewise(head)], [], x[5, 1:], 7, torch.sin))
    assert learner.state_dict()["checksum"] == before["checksum"]
