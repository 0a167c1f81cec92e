"""The pickles in `modules_v2.xz`: the layers, windows and options that `modules_v1.xz` lacks, stopped in mid-stream.

The archive was written by `write` on the release that introduced them. It must never be rewritten, and the classes
here must keep their names, since the pickles refer to them.
"""

import io
import json
import lzma
from pathlib import Path

import torch
from torch import nn

import throughtime as tt

from .models import SAVED_AT, Leaky, series
from .version2 import Decaying, learn_on

ARCHIVE = Path(__file__).with_name("modules_v2.xz")


class Steered(Leaky):
    def forward(self, x_t, h, context):
        return super().forward(x_t * context, h)


def compiled(module, **options):
    return tt.Cell(module, init=torch.zeros_like, compile=True, **options)


LAYERS = {
    "compiled cell": lambda: compiled(Leaky()),
    "compiled units": lambda: compiled(Decaying()),
    "residual": lambda: [nn.Linear(2, 2), tt.Residual([nn.Tanh(), nn.GRU(2, 2)]), tt.Residual(compiled(Leaky()))],
    "rnn": lambda: nn.RNN(2, 2, 2),
}
WINDOWS = {"none": None, "overlap": tt.Overlap(3), "sliding": tt.Sliding(4), "real time": tt.RealTime()}


def stateful(layers, window, **options):
    return lambda: tt.Stateful(layers(), window=WINDOWS[window], **options)


def learner(layers, window):
    return lambda: tt.OnlineLearner(layers(), nn.Linear(2, 1), window=WINDOWS[window], lr=0.05)


STATEFULS = {
    **{f"{name}, {window}": stateful(layers, window) for name, layers in LAYERS.items() for window in WINDOWS},
    "context": stateful(lambda: tt.Cell(Steered(), init=torch.zeros_like, context=True), "overlap"),
    "compiled context": stateful(lambda: compiled(Steered(), context=True), "overlap"),
    "no batch axis": stateful(lambda: nn.LSTM(2, 2), "sliding"),
}
LEARNERS = {
    f"learner, {name}, {window}": learner(LAYERS[name], window)
    for name in ("compiled cell", "residual")
    for window in ("sliding", "real time")
}
STEPS = {f"step, {name}": stateful(LAYERS[name], "none") for name in ("compiled cell", "residual")}


def call(name, rnn, x):
    return rnn(x[:, 0] if name == "no batch axis" else x, **({"context": series()[1]} if "context" in name else {}))


def go_on(name, model):
    """What the model gives for the rest of the series."""
    x = series()[SAVED_AT:]
    if name in LEARNERS:
        return learn_on(model)
    if name in STEPS:
        return [part.detach() for part in model(x[1], *model(x[0], *model.start(x[0]))[1:])]
    y = call(name, model, x)
    return [y.detach(), *torch.autograd.grad(y.square().sum(), [*model.parameters()])]


def new(name):
    return tt.Step(STEPS[name]()) if name in STEPS else (STATEFULS | LEARNERS)[name]()


def in_mid_stream(name):
    x, model = series(), new(name)
    if name in STEPS:
        model.start(x[0])
    elif name in LEARNERS:
        model.learn(x[: SAVED_AT - 1], x[: SAVED_AT - 1, :, :1])
        model.predict(x[SAVED_AT - 1 : SAVED_AT])
    else:
        optimizer = torch.optim.SGD(model.parameters(), 0.03)
        for piece in x[:SAVED_AT].split([1, 4, 1]):  # the stored activations are then those of older weights
            call(name, model, piece).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


def write():
    files = {}

    def store(name, value):
        torch.save(value, file := io.BytesIO())
        files[name] = file.getvalue().decode("latin-1")

    for name in STATEFULS | LEARNERS | STEPS:
        store(f"{name}/pickle", model := in_mid_stream(name))
        tensors = {"state_dict": {key: each.clone() for key, each in model.state_dict().items()}}
        tensors |= {"snapshot": tt.snapshot(model)} if name in STATEFULS else {}
        store(f"{name}/tensors", tensors | {"results": go_on(name, model)})
    ARCHIVE.write_bytes(lzma.compress(json.dumps(files).encode()))
