"""Windows against the fastest hand-written PyTorch forms.

Run: python benchmarks/windows.py
"""

import itertools
from collections import deque

import torch
import torch.nn.functional as F
from harness import in_turn, show, speedup
from torch import nn

import throughtime as tt


def trainer(*modules):
    """A head's loss, backward pass and Adam step: what both sides of a row share."""
    optimizer = torch.optim.Adam([weight for module in modules for weight in module.parameters()], 1e-3, fused=True)

    def update(prediction, target):
        optimizer.zero_grad()
        F.mse_loss(prediction, target).backward()
        optimizer.step()

    return update


class Idle(torch.autograd.Function):
    """A layer that computes nothing, but gives its weights gradients for the optimiser to work on."""

    @staticmethod
    def forward(ctx, *weights):
        ctx.weights = weights
        return torch.zeros(1, 32)

    @staticmethod
    def backward(ctx, _):
        return tuple(map(torch.zeros_like, ctx.weights))


def own_loop(window):
    stream = torch.randn(1000, 2, 1, 1)

    def ours():
        rnn, head = tt.Stateful(nn.LSTM(1, 32), window=tt.Sliding(window)), nn.Linear(32, 1)
        update = trainer(rnn, head)
        for x_t, y_t in itertools.cycle(stream):
            yield update(head(rnn.step(x_t)), y_t)

    def rerun():
        # Of the ways to move the window's first state on, a cell's step on the same weights is the cheapest.
        lstm, head = nn.LSTM(1, 32), nn.Linear(32, 1)
        update, recent = trainer(lstm, head), deque(maxlen=window)
        state = [torch.zeros(1, 32)] * 2
        for x_t, y_t in itertools.cycle(stream):
            if len(recent) == window:
                with torch.no_grad():
                    state = torch.lstm_cell(recent[0], state, *lstm._flat_weights)
            recent.append(x_t)
            y = lstm(torch.stack(tuple(recent)), (state[0][None], state[1][None]))[0]
            yield update(head(y[-1]), y_t)

    def rest():
        lstm, head = nn.LSTM(1, 32), nn.Linear(32, 1)
        update, weights = trainer(lstm, head), list(lstm.parameters())
        for _, y_t in itertools.cycle(stream):
            yield update(head(Idle.apply(*weights)), y_t)

    loops = ours(), rerun(), rest()
    for loop in loops:
        deque(itertools.islice(loop, window), 0)
    own, peer, least = in_turn(*(loop.__next__ for loop in loops), seconds=10)
    work = f"One update in your own loop, `Sliding({window})`, LSTM 32, batch 1, Adam"
    yield speedup(work, own, peer, "`nn.LSTM` re-run")
    work = f"The upper limit for such an update at window {window}: a layer that computes nothing, the head and Adam"
    yield speedup(work, least, peer, "`nn.LSTM` re-run")


def many_steps(steps=512, window=32, batch=4, size=64):
    lstm, x, dy = nn.LSTM(8, size), torch.randn(steps, batch, 8), torch.randn(steps, batch, size)

    def ours():
        tt.unroll(lstm, x, window=tt.Sliding(window))[0].backward(dy)

    # The peer is given each window's first state for free, and takes whichever size of batch is fastest.
    with torch.no_grad():
        states = [part[:-window, 0].flatten(0, 1)[None] for part in tt.unroll(lstm, x, all_states=True)[1]]

    def batches(rows):
        lstm(x[:window])[0].backward(dy[:window])
        windows, wanted = x[1:].unfold(0, window, 1).permute(3, 0, 1, 2).flatten(1, 2), dy[window:].flatten(0, 1)
        for at in (slice(start, start + rows) for start in range(0, windows.shape[1], rows)):
            lstm(windows[:, at], (states[0][:, at], states[1][:, at]))[0][-1].backward(wanted[at])

    times = in_turn(ours, *(lambda rows=rows: batches(rows) for rows in (64, 256, 2048)), seconds=2)
    work = f"`Sliding({window})`, LSTM {size}, batch {batch}, {steps} steps in one call"
    return speedup(work, times[0], min(times[1:]), "windows as batches")


class HandWritten(nn.Module):
    def __init__(self, inputs, size):
        super().__init__()
        self.size, self.gates = size, nn.Linear(inputs + size, 4 * size)

    def forward(self, x_t, state):
        h, c = state or (x_t.new_zeros(len(x_t), self.size),) * 2
        i, f, g, o = self.gates(torch.cat([x_t, h], 1)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, (h, c)


def many_steps_of_a_cell(steps=512, window=32, batch=4, size=64):
    cell, x, dy = HandWritten(8, size), torch.randn(steps, batch, 8), torch.randn(steps, batch, size)
    layer = tt.Cell(cell)

    def ours():
        tt.unroll(layer, x, window=tt.Sliding(window))[0].backward(dy)

    def rerun():
        first = None
        for t in range(steps):
            state, seen = first, []
            for x_t in x[max(0, t + 1 - window) : t + 1]:
                y_t, state = cell(x_t, state)
                seen.append(state)
            y_t.backward(dy[t])
            first = tuple(part.detach() for part in seen[0]) if t + 1 >= window else None

    return speedup(
        f"`Sliding({window})` on a hand-written `Cell`, not compiled, batch {batch}, {steps} steps in one call",
        *in_turn(ours, rerun, rounds=2),
        "re-run per window",
    )


def overlap(before=50, every=10, batch=32):
    stream = torch.randn(100, 2, every, batch, 8)

    def ours():
        rnn, head = tt.Stateful(nn.LSTM(8, 64, 2), window=tt.Overlap(before)), nn.Linear(64, 8)
        update = trainer(rnn, head)
        for x, y in itertools.cycle(stream):
            yield update(head(rnn(x)), y)

    def rerun():
        lstm, head = nn.LSTM(8, 64, 2), nn.Linear(64, 8)
        update, recent, state = trainer(lstm, head), deque(maxlen=before // every + 1), None
        for x, y in itertools.cycle(stream):
            recent.append(x)
            oldest, *rest = recent
            outputs, after = lstm(oldest, state)  # in two calls, so that the next window's first state comes free
            outputs = lstm(torch.cat(rest), after)[0] if rest else outputs
            state = tuple(part.detach() for part in after) if len(recent) == recent.maxlen else None
            yield update(head(outputs[-every:]), y)

    loops = ours(), rerun()
    for loop in loops:
        deque(itertools.islice(loop, 10), 0)
    work = f"`Overlap({before})`, {every} steps an update, LSTM 2×64, batch {batch}"
    return speedup(work, *in_turn(*(loop.__next__ for loop in loops), seconds=10), "`nn.LSTM` re-run")


def rows():
    torch.manual_seed(0)
    yield from own_loop(10)
    yield from own_loop(100)
    yield many_steps()
    yield overlap()
    yield many_steps_of_a_cell()


if __name__ == "__main__":
    show(rows())
