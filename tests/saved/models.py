"""The models in `modules_v1.xz`: one for each kind of layer and window, stopped in mid-stream.

The archive was written by `write` on the release that introduced those formats. It must never be rewritten,
and the classes here must keep their names, since the pickles refer to them.
"""

import io
import json
import lzma
from operator import itemgetter
from pathlib import Path

import torch
from torch import nn

import throughtime as tt

ARCHIVE = Path(__file__).with_name("modules_v1.xz")
STEPS, SAVED_AT = 9, 6


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 2)

    def forward(self, x_t, h):
        h = 0.9 * h + torch.tanh(self.mix(torch.cat([x_t, h], 1)))
        return h, h


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.into = nn.Linear(2, 2)

    def forward(self, x, total):
        totals = self.into(x).tanh().cumsum(0) + (0 if total is None else total)
        return totals.sin(), totals[-1]


def doubled(module, args):
    return 2 * args[0], *args[1:]


def hooked(module):
    module.register_forward_pre_hook(doubled)
    return module


LAYERS = {
    "lstm": lambda: nn.LSTM(2, 2, 2),
    "gru cells": lambda: [nn.GRUCell(2, 2), nn.GRUCell(2, 2)],
    "rnn": lambda: nn.RNN(2, 2, 2),
    "projection": lambda: nn.LSTM(2, 3, proj_size=2),
    "unlike": lambda: [nn.LSTM(2, 3), nn.GRUCell(3, 2)],
    "hooked": lambda: hooked(nn.GRU(2, 2)),
    "cell": lambda: tt.Cell(Leaky(), init=torch.zeros_like),
    "state cell": lambda: tt.Cell(nn.LSTMCell(2, 2), itemgetter(0)),
    "multistep": lambda: tt.Multistep(Total()),
    "framewise ends": lambda: [tt.Framewise(nn.Linear(2, 2), chunk_size=3), nn.GRU(2, 2), tt.Frozen(nn.Linear(2, 2))],
    "mixed": lambda: [nn.GRU(2, 2), tt.Framewise(nn.Linear(2, 2)), tt.Cell(Leaky(), init=torch.zeros_like)],
    "learned start": lambda: nn.GRU(2, 2),
}
WINDOWS = {"none": None, "overlap": tt.Overlap(3), "sliding": tt.Sliding(4)}


def listed(name):
    layers = LAYERS[name]()
    return nn.ModuleList(layers) if isinstance(layers, list) else layers


def stateful(name, window):
    options = {"initial_state": nn.Parameter(torch.randn(1, 1, 2)), "memory": "1MiB"} if name == "learned start" else {}
    return tt.Stateful(listed(name), window=WINDOWS[window], **options)


def learner(name):
    return tt.OnlineLearner(listed(name), nn.Linear(2, 1), window=4, lr=0.05)


def series():
    return torch.arange(STEPS * 4.0).sin().view(STEPS, 2, 2)


def read(path=ARCHIVE):
    """The bytes of each file that `torch.save` wrote, by name."""
    return {name: text.encode("latin-1") for name, text in json.loads(lzma.decompress(path.read_bytes())).items()}


def stored(archive, name):
    return torch.load(io.BytesIO(archive[name]), weights_only=False)


def write():
    x, files = series(), {}

    def store(name, value):
        torch.save(value, file := io.BytesIO())
        files[name] = file.getvalue().decode("latin-1")

    for name in LAYERS:
        for window in WINDOWS:
            rnn = stateful(name, window)
            for piece in x[:SAVED_AT].split([1, 4, 1]):
                rnn(piece).sum().backward()
                with torch.no_grad():  # the history now holds activations that the weights no longer give
                    for weight in rnn.parameters():
                        weight -= 0 if weight.grad is None else 0.03 * weight.grad
                rnn.zero_grad()
            store(f"{name}/{window}/pickle", rnn)
            saved = {"snapshot": tt.snapshot(rnn), "weights": rnn.state_dict()}
            y = rnn(x[SAVED_AT:])
            y.square().sum().backward()
            gradients = {key: weight.grad for key, weight in rnn.named_parameters()}
            store(f"{name}/{window}/tensors", {**saved, "y": y.detach(), "gradients": gradients})
        online = learner(name)
        online.learn(x[:SAVED_AT], x[:SAVED_AT, :, :1])
        store(f"{name}/learner/pickle", online)
        store(
            f"{name}/learner/tensors",
            {"state": online.state_dict(), "y": online.learn(x[SAVED_AT:], x[SAVED_AT:, :, :1])},
        )
    ARCHIVE.write_bytes(lzma.compress(json.dumps(files).encode()))
