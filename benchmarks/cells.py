"""Cells with compile=True against the plain loop, `torch.compile` of the step, and JAX's scan.

Run: python benchmarks/cells.py [words of a row's name, to measure only those rows against the plain loop]
"""

import sys
import time
import warnings
from collections import deque
from itertools import cycle, islice

import torch
import torch.nn.functional as F
from harness import duration, in_turn, show, speedup
from torch import nn

import throughtime as tt

STEPS, INPUTS, UNITS = 256, 8, 64


class NormLSTM(nn.Module):
    def __init__(self, inputs, size):
        super().__init__()
        self.size = size
        self.ih, self.hh = nn.Linear(inputs, 4 * size, bias=False), nn.Linear(size, 4 * size, bias=False)
        self.norm_ih, self.norm_hh, self.norm_c = nn.LayerNorm(4 * size), nn.LayerNorm(4 * size), nn.LayerNorm(size)

    def forward(self, x_t, state):
        h, c = state or (x_t.new_zeros(len(x_t), self.size),) * 2
        i, f, g, o = (self.norm_ih(self.ih(x_t)) + self.norm_hh(self.hh(h))).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * self.norm_c(c).tanh()
        return h, (h, c)


class Spiking(nn.Module):
    def __init__(self, inputs, size):
        import snntorch  # here, so that the other cells run without it

        super().__init__()
        self.into, self.neuron = nn.Linear(inputs, size), snntorch.Leaky(beta=0.9)

    def forward(self, x_t, potential):
        current = self.into(x_t)
        return self.neuron(current, torch.zeros_like(current) if potential is None else potential)


class MinGRU(nn.Module):
    def __init__(self, inputs, size):
        super().__init__()
        self.both = nn.Linear(inputs, 2 * size)

    def forward(self, x_t, h):
        new, gate = self.both(x_t).chunk(2, 1)
        h = torch.lerp(torch.zeros_like(new) if h is None else h, new, gate.sigmoid())
        return h, h


class CfC(nn.Module):
    def __init__(self, inputs, size):
        from ncps.torch import CfCCell

        super().__init__()
        self.cell = CfCCell(inputs, size)

    def forward(self, x_t, h):
        return self.cell(x_t, x_t.new_zeros(len(x_t), self.cell.hidden_size) if h is None else h, 1.0)


class RSSM(nn.Module):
    """Dreamer's prior step: a GRU with LayerNorm, and 8 categorical samples with a straight-through gradient."""

    def __init__(self, inputs, size, groups=8, classes=8):
        super().__init__()
        self.size, self.groups, self.latent = size, groups, groups * classes
        self.into = nn.Sequential(nn.Linear(self.latent + inputs, size, bias=False), nn.LayerNorm(size), nn.SiLU())
        self.gates = nn.Sequential(nn.Linear(2 * size, 3 * size, bias=False), nn.LayerNorm(3 * size))
        self.prior = nn.Sequential(
            nn.Linear(size, size, bias=False), nn.LayerNorm(size), nn.SiLU(), nn.Linear(size, self.latent)
        )

    def forward(self, action, state):
        h, z = state or (action.new_zeros(len(action), self.size), action.new_zeros(len(action), self.latent))
        reset, new, update = self.gates(torch.cat([self.into(torch.cat([z, action], 1)), h], 1)).chunk(3, 1)
        h = torch.lerp(h, (reset.sigmoid() * new).tanh(), (update - 1).sigmoid())
        odds = self.prior(h).view(len(h), self.groups, -1).softmax(-1)
        sample = F.one_hot(torch.multinomial(odds.flatten(0, 1), 1)[:, 0], odds.shape[-1]).view_as(odds)
        z = (sample + odds - odds.detach()).flatten(1)
        return torch.cat([h, z], 1), (h, z)


class ConvLSTM(nn.Module):
    def __init__(self, inputs, size):
        super().__init__()
        self.size, self.gates = size, nn.Conv2d(inputs + size, 4 * size, 3, padding=1)

    def forward(self, x_t, state):
        h, c = state or (x_t.new_zeros(len(x_t), self.size, *x_t.shape[2:]),) * 2
        i, f, g, o = self.gates(torch.cat([x_t, h], 1)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, (h, c)


class Attending(nn.Module):
    """A decoder's step, with additive attention over a learnt memory."""

    def __init__(self, inputs, size, positions=48):
        super().__init__()
        self.memory, self.cell = nn.Parameter(torch.randn(positions, size)), nn.GRUCell(inputs + size, size)
        self.keys, self.query, self.score = nn.Linear(size, size), nn.Linear(size, size), nn.Linear(size, 1)

    def forward(self, x_t, h):
        h = x_t.new_zeros(len(x_t), self.cell.hidden_size) if h is None else h
        weights = self.score((self.keys(self.memory) + self.query(h)[:, None]).tanh()).squeeze(2).softmax(1)
        h = self.cell(torch.cat([x_t, weights @ self.memory], 1), h)
        return h, h


class FastWeights(nn.Module):
    """Linear attention with a decay, whose state is a matrix."""

    def __init__(self, inputs, size):
        super().__init__()
        self.size, self.into = size, nn.Linear(inputs, 4 * size)

    def forward(self, x_t, matrix):
        matrix = x_t.new_zeros(len(x_t), self.size, self.size) if matrix is None else matrix
        query, key, value, decay = self.into(x_t).chunk(4, 1)
        matrix = decay.sigmoid()[..., None] * matrix + key[..., None] * value[:, None]
        return (query[:, None] @ matrix).squeeze(1), matrix


class OneStepLSTM(nn.Module):
    """`nn.LSTM` as reinforcement learning calls it. The first feature stands for the end of an episode."""

    def __init__(self, inputs, size):
        super().__init__()
        self.lstm = nn.LSTM(inputs, size)

    def forward(self, x_t, state):
        state = state or (x_t.new_zeros(1, len(x_t), self.lstm.hidden_size),) * 2
        y, state = self.lstm(x_t[None], tuple(part * (x_t[:, :1] < 2) for part in state))
        return y[0], state


class Penalised(MinGRU):
    """It adds up a penalty over the batch."""

    def forward(self, x_t, state):
        h, total = state or (None, x_t.new_zeros(()))
        h = super().forward(x_t, h)[0]
        total = 0.9 * total + h.square().mean()
        return h / (1 + total), (h, total)


class Oscillators(nn.Module):
    """A diagonal recurrence on complex numbers."""

    def __init__(self, inputs, size):
        super().__init__()
        self.into, self.out = nn.Linear(inputs, 2 * size), nn.Linear(size, size)
        self.radius, self.angle = nn.Parameter(torch.randn(size)), nn.Parameter(torch.randn(size))

    def forward(self, x_t, z):
        drive = torch.complex(*self.into(x_t).chunk(2, 1))
        z = (torch.zeros_like(drive) if z is None else z) * torch.polar(self.radius.sigmoid(), self.angle) + drive
        return self.out(z.real), z


class Routed(nn.Module):
    """Each row looks up its decay in a table, by an index that it computes."""

    def __init__(self, inputs, size):
        super().__init__()
        self.into, self.table = nn.Linear(inputs, size), nn.Parameter(torch.randn(size, size))

    def forward(self, x_t, h):
        new = self.into(x_t)
        h = torch.zeros_like(new) if h is None else h
        h = torch.lerp(new.tanh(), h, self.table[(h + new).argmax(1)].sigmoid())
        return h, h


class Kalman(nn.Module):
    def __init__(self, inputs, size):
        super().__init__()
        self.move, self.see = nn.Parameter(0.9 * torch.eye(size)), nn.Parameter(0.3 * torch.randn(inputs, size))

    def forward(self, x_t, state):
        noise, error = (torch.eye(size, dtype=x_t.dtype) for size in self.see.T.shape)
        mean, spread = state or (x_t.new_zeros(len(x_t), len(noise)), noise.repeat(len(x_t), 1, 1))
        mean, spread = mean @ self.move.T, self.move @ spread @ self.move.T + 0.1 * noise
        gain = spread @ self.see.T @ (self.see @ spread @ self.see.T + error).inverse()
        mean = mean + (gain @ (x_t - mean @ self.see.T)[..., None]).squeeze(2)
        return mean, (mean, spread - gain @ self.see @ spread)


def loop(step, x):
    state, outputs = None, []
    for x_t in x:
        y_t, state = step(x_t, state)
        outputs.append(y_t)
    return torch.stack(outputs)


def contenders(cell, x, rivals=False):
    """A forward and a backward pass each: ours, the plain loop and, with `rivals`, torch.compile and JAX."""
    stock = isinstance(cell, nn.RNN)
    layer, weights = cell if stock else tt.Cell(cell, compile=True), list(cell.parameters())
    dy = torch.randn_like(y := tt.unroll(layer, x)[0])

    def timed(forward):
        return lambda: torch.autograd.grad(forward(), weights, dy)

    found = [timed(lambda: tt.unroll(layer, x)[0]), timed(lambda: cell(x)[0] if stock else loop(cell, x))]
    if rivals:
        from cells_in_jax import scan_of

        def rnn_step(x_t, h):
            h = torch.rnn_tanh_cell(x_t, x_t.new_zeros(len(x_t), UNITS) if h is None else h, *weights)
            return h, h

        torch.compiler.reset()
        compiled = torch.compile(rnn_step if stock else cell, dynamic=False)
        found += timed(lambda: loop(compiled, x)), scan_of(cell, x, dy, y)
    return found


CELLS = [
    ("LayerNorm LSTM", NormLSTM, UNITS),
    ("snnTorch `Leaky` behind a `Linear`", Spiking, UNITS),
    ("minGRU", MinGRU, UNITS),
    ("ncps `CfCCell`", CfC, UNITS),
    ("`nn.RNN`", nn.RNN, UNITS),
    ("LayerNorm LSTM of 256 units", NormLSTM, 256),
    ("RSSM with sampling", RSSM, UNITS),
]


def cells(words):
    for name, kind, size in CELLS:
        for batch in (32, 1) if all(word in name for word in words) else ():
            each = contenders(kind(INPUTS, size), torch.randn(STEPS, batch, INPUTS), not words)
            own, plain, *rivals = in_turn(*each, rest=True)
            row = speedup(f"{name}, batch {batch}", own, plain, "`nn.RNN`" if kind is nn.RNN else "plain loop")
            if rivals:
                row["ratio"] += f" (`torch.compile` {plain / rivals[0]:.1f}×, JAX `scan` {plain / rivals[1]:.1f}×)"
            yield row


def kinds():
    x = torch.randn(STEPS, 32, INPUTS)
    for name, cell, given in (
        ("Attention over 48 positions, batch 32", Attending(INPUTS, UNITS), x),
        ("A matrix state of 64², batch 32", FastWeights(INPUTS, UNITS), x),
        ("`nn.LSTM` called for one step, batch 32", OneStepLSTM(INPUTS, UNITS), x),
        ("A sum over the batch, batch 32", Penalised(INPUTS, UNITS), x),
        ("A complex state, batch 32", Oscillators(INPUTS, UNITS), x),
        ("Indexing by a tensor, batch 32", Routed(INPUTS, UNITS), x),
        ("A Kalman filter of 6 dimensions, with `inverse`, batch 32", Kalman(INPUTS, 6), x),
        ("LayerNorm LSTM in float64, batch 32", NormLSTM(INPUTS, UNITS).double(), x.double()),
        ("ConvLSTM, 16 channels of 16², batch 8, 32 steps", ConvLSTM(4, 16), torch.randn(32, 8, 4, 16, 16)),
    ):
        yield speedup(name, *in_turn(*contenders(cell, given)), "plain loop")


def sweep():
    for name, kind in ("LayerNorm LSTM", NormLSTM), ("minGRU", MinGRU):
        for steps in 1, 2, 4, 8:
            shapes = [(size, batch) for size in (3, 33, 211, 701) for batch in (1, 7, 130)]
            pairs = (contenders(kind(5, size), torch.randn(steps, batch, 5)) for size, batch in shapes)
            times = [in_turn(*pair, seconds=0.1, rounds=3) for pair in pairs]
            (own, plain), (size, batch) = min(zip(times, shapes, strict=True), key=lambda each: each[0][1] / each[0][0])
            work = f"{name}, {steps}-step calls, the worst shape ({size} units, batch {batch})"
            yield speedup(work, own, plain, "plain loop")


def share():
    """What the library adds to a call of one step: the time of the call, less that of the same step by hand."""
    cell, x, dy = MinGRU(INPUTS, UNITS), torch.randn(1, 1, INPUTS), torch.randn(1, UNITS)
    rnn, x_t, carried = tt.Stateful(tt.Cell(cell, compile=True)), x[0], [None]

    def by_hand():
        y_t, h = cell(x_t, carried[0])
        y_t.backward(dy)
        carried[0] = h.detach()

    for name, pair in ("unroll", contenders(cell, x)), ("Stateful.step", (lambda: rnn.step(x_t).backward(dy), by_hand)):
        own, plain = in_turn(*pair, seconds=2)
        row = speedup(f"Our share of a one-step call of `{name}`, minGRU, batch 1", own, plain, "plain step")
        yield row | {"ours": f"{duration(own - plain)} of {duration(own)}"}


def online(window=10, steps=2000):
    x, y = torch.randn(2, steps, 1, 1)
    learner = tt.OnlineLearner(tt.Cell(NormLSTM(1, 32), compile=True), nn.Linear(32, 1), window=window)

    def rerun():
        cell, head = NormLSTM(1, 32), nn.Linear(32, 1)
        optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()], fused=True)
        first, recent = None, deque(maxlen=window)
        for x_t, y_t in cycle(zip(x, y, strict=True)):
            recent.append(x_t)
            state, states = first, []
            for each in recent:
                h, state = cell(each, state)
                states.append(state)
            first = tuple(part.detach() for part in states[0]) if len(recent) == window else None
            optimizer.zero_grad()
            F.mse_loss(head(h), y_t).backward()
            yield optimizer.step()

    deque(islice(peer := rerun(), window), 0)
    own, plain = in_turn(lambda: learner.learn(x, y), peer.__next__, seconds=2)
    yield speedup(
        f"`OnlineLearner`, LayerNorm LSTM 32, window {window}, one update", own / steps, plain, "window re-run"
    )


def compiling():
    taken = []
    for _, kind, _ in CELLS:
        cell, start = kind(INPUTS + 1, UNITS + 1), time.perf_counter()
        layer = cell if kind is nn.RNN else tt.Cell(cell, compile=True)
        tt.unroll(layer, torch.randn(16, 2, INPUTS + 1))[0].sum().backward()
        taken.append(time.perf_counter() - start)
    work = "The first call of a new cell, for the slowest of the cells above"
    yield {"work": work, "ours": duration(max(taken)), "peer": "", "ratio": ""}


def rows(words):
    torch.manual_seed(0)
    yield from cells(words)
    for part in kinds, sweep, share, online, compiling:
        if not words or part.__name__ in words:
            yield from part()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    show(rows(sys.argv[1:]))
