"""An online learner that shares no code with the library, in float64, and the models and data to try it on."""

import copy
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn

LOSSES = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": F.huber_loss,
    "bce": F.binary_cross_entropy_with_logits,
    "cross_entropy": lambda logits, labels: F.cross_entropy(logits, labels.long()),
}


def model(kind="LSTM", layers=1, inputs=2, hidden=6, outputs=2, bias=True, seed=0, **options):
    torch.manual_seed(seed)
    rnn = getattr(nn, kind)(inputs, hidden, layers, bias=bias, **options)
    with torch.no_grad():
        for name, weight in rnn.named_parameters():
            if name.startswith("bias_ih"):
                weight[hidden : 2 * hidden] += 2  # remember, so that a wrong window shows
    return rnn, nn.Linear(hidden, outputs, bias=bias)


def data(steps=16, batch=2, inputs=2, outputs=2):
    return torch.randn(steps, batch, inputs), torch.randn(steps, batch, outputs)


def weights(*modules):
    return torch.cat([weight.detach().double().flatten() for module in modules for weight in module.parameters()])


def assert_near(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=tolerance, equal_nan=True)


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)


def as_stored(live, stored):
    """The value that was stored, with the derivative of the live one."""
    return stored + (live - live.detach())


class ByHand:
    """A step keeps its gates' inputs. An update runs the window again with the present weights, but pins every product
    to the value that it had: the stored activations with the current weights."""

    def __init__(self, rnn, head, window, optimizer, loss="mse", clip=None):
        self.rnn, self.head = copy.deepcopy(rnn).double(), copy.deepcopy(head).double()
        self.weights = [*self.rnn.parameters(), *self.head.parameters()]
        self.window, self.optimizer, self.loss, self.clip = window, optimizer(self.weights), LOSSES[loss], clip
        self.state, self.fresh, self.steps, self.waiting = None, False, [], deque()

    def step(self, record, state):
        x, real, starts, products = record["x"], record["real"], record["starts"], record.setdefault("products", {})
        after = []
        for layer, (w_ih, w_hh, *biases) in enumerate(self.rnn.all_weights):
            h, c = (torch.where(starts, 0, part) for part in state[layer])
            live = torch.stack([F.linear(x, w_ih, *biases[:1]), F.linear(h, w_hh, *biases[1:])])
            from_x, from_h = as_stored(live, products.setdefault(layer, live.detach()))
            if isinstance(self.rnn, nn.LSTM):
                i, f, g, o = (from_x + from_h).chunk(4, 1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                x = o.sigmoid() * c.tanh()
            else:
                (xr, xz, xn), (hr, hz, hn) = from_x.chunk(3, 1), from_h.chunk(3, 1)
                x = torch.lerp(torch.tanh(xn + torch.sigmoid(xr + hr) * hn), h, torch.sigmoid(xz + hz))
            after.append([torch.where(real, new, old) for new, old in zip((x, c), state[layer], strict=True)])
        return x, after

    @torch.no_grad()
    def predict(self, x, starts=None):
        zeros = torch.zeros(len(x), self.rnn.hidden_size, dtype=torch.float64)
        self.state = self.state or [[zeros, zeros]] * self.rnn.num_layers
        real = x.isfinite().all(1, keepdim=True)
        self.fresh = self.fresh | (torch.zeros_like(real) if starts is None else starts[:, None])
        self.waiting.append(len(self.steps) + 1 if real.any() else None)
        if real.any():
            x, starts = torch.where(real, x, 0).double(), self.fresh & real
            self.steps.append({"x": x, "real": real, "starts": starts, "state": self.state})
            zeros, self.state = self.step(self.steps[-1], self.state)
            self.fresh = self.fresh & ~real
        return torch.where(real, self.head(zeros), torch.nan)

    def update(self, y):
        if (end := self.waiting.popleft()) is None:
            return
        records = self.steps[max(0, end - self.window) : end]
        state = records[0]["state"]
        for record in records:
            features, state = self.step(record, state)
        present = y.isfinite() & (record["real"] if y.ndim == 2 else record["real"][:, 0])
        if present.any():
            self.optimizer.zero_grad()
            self.loss(self.head(features)[present], y[present].double()).backward()
            if self.clip:
                nn.utils.clip_grad_norm_(self.weights, self.clip)
            self.optimizer.step()

    def learn(self, x, y):
        predictions = []
        for x_t, y_t in zip(x, y, strict=True):
            predictions.append(self.predict(x_t))
            self.update(y_t)
        return torch.stack(predictions)
