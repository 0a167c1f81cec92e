"""What costs time on a GPU, counted: operations, and waits for the device."""

from itertools import product

import numpy as np
import pytest
import torch
import zoo
from device.like_cuda import like_cuda
from device.stand_in import DEVICE, counting
from torch import nn

import throughtime as tt

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


def counts_of(layers, steps, window, backend="auto", masked=False):
    """Of a call's forward pass and of its backward pass, in mid-stream."""
    rnn, x = tt.Stateful(layers, window=window, backend=backend), randn(steps, 2, zoo.INPUTS)
    masks = (
        {"starts": torch.arange(2 * steps).view(steps, 2) % 3 == 0, "lengths": [steps, steps // 2]} if masked else {}
    )
    for _ in range(3):
        with counting() as forward:
            loss = rnn(x, **masks).sum()
        with counting() as backward:
            loss.backward()
    return forward, backward


def test_a_window_over_an_lstm_never_waits():
    forward, backward = counts_of(nn.LSTM(3, 4, 2).to(DEVICE), 50, tt.Overlap(10))
    assert forward.operations + backward.operations <= 4000  # about as many as torch's own loop
    assert forward.waits == backward.waits == 0


def test_a_step_more_costs_only_what_waits_for_the_step_before():
    layers = zoo.make("compiled min gru", torch.float32, DEVICE)
    short, long = (counts_of(layers, steps, None, "torch") for steps in (10, 11))
    for before, after in zip(short, long, strict=True):
        assert 0 < after.operations - before.operations <= 9


@pytest.mark.parametrize("name", ["lstm", "compiled norm lstm"])
def test_the_backward_pass_of_a_sliding_window_does_not_grow_with_the_steps(name):
    layers = zoo.make(name, torch.float32, DEVICE)
    short, long = (counts_of(layers, steps, tt.Sliding(4))[1] for steps in (8, 16))
    assert 0 < short.operations == long.operations


REPLAYED = ["lstm", "gru", "projection", "compiled wide", "compiled fast weights"]
WINDOWS = [tt.Overlap(20), tt.Sliding(3), tt.Sliding(20)]


@pytest.mark.parametrize(("name", "window"), [*product(REPLAYED, WINDOWS), *product(REPLAYED[3:], [None])], ids=str)
def test_no_step_of_a_replay_waits(name, window):
    layers, backend = zoo.make(name, torch.float32, DEVICE), "torch" if name in zoo.COMPILED else "auto"
    short, long = (counts_of(layers, steps, window, backend, masked=True) for steps in (5, 8))
    assert short[0].waits == long[0].waits and short[1].waits == long[1].waits == 0


def test_only_cuda_gets_copies_that_do_not_wait():
    """MPS would read a temporary mask after it has been freed."""
    layers = zoo.make("cell", torch.float32, DEVICE)
    forward, _ = counts_of(layers, 4, None, masked=True)
    assert forward.uploads and not forward.lazy_uploads
    with like_cuda():
        forward, _ = counts_of(layers, 4, None, masked=True)
    assert forward.lazy_uploads and not forward.waits


def test_pinned_memory_is_not_read_later(monkeypatch):
    """Its owner may write to it."""
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    with like_cuda(), counting() as counts:
        tt.framewise_loss(torch.square, torch.ones(4, 2, 3), chunk_size=4, device=DEVICE)
    assert (counts.uploads, counts.lazy_uploads) == (4, 0)  # two chunks, and two frames for a trial


@pytest.mark.parametrize("mask", [None, torch.arange(40).view(20, 2) % 7 > 0], ids=["whole", "masked"])
def test_no_piece_of_frames_waits(mask):
    x, frames = randn(20, 2, 3).requires_grad_(), tt.Framewise(nn.Linear(3, 2).to(DEVICE), chunk_size=2)
    with counting() as counts:
        tt.framewise_loss(torch.square, x, mask=mask, chunk_size=2).backward()
    assert counts.waits <= 1
    with counting() as counts:
        frames(x, mask).sum().backward()
    assert counts.waits <= 3


@pytest.mark.parametrize("from_host", [False, True])
def test_online_learning_reads_once_a_step(from_host):
    learner = tt.OnlineLearner(nn.LSTM(3, 4).to(DEVICE), nn.Linear(4, 1).to(DEVICE), window=5, clip=1.0)
    x, y = (np.ones((20, 2, size), "f") if from_host else randn(20, 2, size) for size in (3, 1))
    with like_cuda():
        learner.learn(x, y)  # a graph's first launch is checked
        with counting() as counts:
            learner.learn(x, y)
    assert counts.waits <= 22 and learner.updates == 40
