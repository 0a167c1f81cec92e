"""Residual layers against the same layers as a plain list.

Run: python benchmarks/layers.py
"""

import itertools

import torch
from harness import in_turn, show, speedup
from torch import nn

import throughtime as tt


def training(layers, window, steps, batch, units):
    """One segment's forward and backward pass, on a stream that goes on."""
    rnn = tt.Stateful(layers, window=window)
    stream = itertools.cycle(torch.randn(8, steps, batch, units))

    def segment():
        rnn.zero_grad()
        rnn(next(stream)).square().mean().backward()

    return segment


def residual(window, steps, batch, units):
    lstms = [nn.LSTM(units, units) for _ in range(3)]
    ours, peer = in_turn(
        training([tt.Residual(lstm) for lstm in lstms], window, steps, batch, units),
        training(lstms, window, steps, batch, units),
    )
    kind = "no window" if window is None else f"`{type(window).__name__}({window.steps})`"
    work = f"3 `Residual` LSTMs of {units} units, {kind}, {steps} step{'s' * (steps > 1)} a call, batch {batch}"
    return speedup(work, ours, peer, "the three LSTMs with no skip connections")


def rows():
    for steps, batch, units in ((100, 16, 32), (100, 32, 64), (100, 1, 32), (1, 1, 32)):
        yield residual(tt.Sliding(5), steps, batch, units)
    for window in (tt.Overlap(20), None):
        yield residual(window, 100, 16, 32)


if __name__ == "__main__":
    show(rows())
