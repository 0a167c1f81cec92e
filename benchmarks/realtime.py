"""`OnlineLearner` with the gradient of the whole history. Times are for one update at a batch of 1.

python benchmarks/realtime.py [speed] [elementwise] [endurance]
"""

import sys

import torch
from harness import in_turn, show, speedup
from online import UNITS, WINDOW, against_re_running, aging, model, stream
from torch import nn

import throughtime as tt


class MinGRU(nn.Module):
    def __init__(self, inputs, size):
        super().__init__()
        self.both = nn.Linear(inputs, 2 * size)

    def forward(self, x_t, h):
        new, gate = self.both(x_t).chunk(2, -1)
        h = torch.lerp(torch.zeros_like(new) if h is None else h, new, gate.sigmoid())
        return h, h


def speed():
    steps = 500
    (x, y), learner = stream(steps), tt.OnlineLearner(*model(), window=tt.RealTime())
    ours, peer = against_re_running(lambda: learner.learn(x, y))
    assert learner.compiled and not learner.overflows
    name = f"`nn.LSTM` re-run over a window of {WINDOW}"
    yield speedup(f"`OnlineLearner.learn` with `RealTime`, LSTM {UNITS}", ours / steps, peer, name)


def elementwise(size=128, steps=2000):
    for inputs in (1, size):
        x = torch.randn(steps, 1, inputs)
        y, learners = x[..., :1].roll(3, 0), []
        for window in (tt.RealTime(), WINDOW):
            torch.manual_seed(0)
            cell = tt.Cell(MinGRU(inputs, size), compile=True)
            learners.append(tt.OnlineLearner(cell, nn.Linear(size, 1), window=window))
        ours, peer = in_turn(*(lambda each=each, x=x, y=y: each.learn(x, y) for each in learners), seconds=2)
        assert all(each.compiled and not each.overflows for each in learners)
        work = f"`OnlineLearner.learn` with `RealTime`, compiled minGRU {size}, {inputs} input{'s' * (inputs > 1)}"
        yield speedup(work, ours / steps, peer / steps, f"`OnlineLearner` with a window of {WINDOW}")


def endurance(units=8):
    work = f"`OnlineLearner.learn` with `RealTime`, LSTM {units}"
    yield aging(work, lambda: tt.OnlineLearner(*model(units), window=tt.RealTime()))


PARTS = {"speed": speed, "elementwise": elementwise, "endurance": endurance}

if __name__ == "__main__":
    show(row for part in sys.argv[1:] or PARTS for row in PARTS[part]())
