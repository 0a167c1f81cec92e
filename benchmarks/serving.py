"""Serving with `generate` and with `step(rows=...)`, against the loops that one would write by hand.

Run: python benchmarks/serving.py
"""

import itertools

import torch
from harness import in_turn, show, speedup
from torch import nn

import throughtime as tt


def generate(steps=1000):
    first, second, head = nn.LSTMCell(1, 51), nn.LSTMCell(51, 51), nn.Linear(51, 1)
    rnn, x_t = tt.Stateful([first, second, head]), torch.randn(1, 1)
    rnn(torch.randn(20, 1, 1))
    start = rnn.state

    def by_hand(feedback):
        y_t, (low, high, _), outputs = x_t, start, []
        for t in range(steps):
            low = first(feedback(y_t) if feedback and t else y_t, low)
            high = second(low[0], high)
            outputs.append(y_t := head(high[0]))
        return torch.stack(outputs)

    for feedback, name in (None, ""), (torch.tanh, ", with a `feedback` function"):
        torch.testing.assert_close(rnn.generate(x_t, steps, feedback), by_hand(feedback))
        ours, peer = in_turn(lambda f=feedback: rnn.generate(x_t, steps, f), lambda f=feedback: by_hand(f))
        work = f"`generate`, {steps:,} steps of LSTM 2×51 and a linear head, batch 1{name}"
        yield speedup(work, ours, peer, "a loop over `nn.LSTMCell`")


def servers(streams, head):
    """Ours and the two ways by hand, each a function of the inputs and the streams' numbers."""
    cell, lstm = nn.LSTMCell(8, 64), nn.LSTM(8, 64)
    lstm.load_state_dict({f"{name}_l0": weight for name, weight in cell.state_dict().items()})
    rnn, top = tt.Stateful(cell if head is None else [cell, head]), head or (lambda y_t: y_t)
    rnn.step(torch.randn(streams, 8))
    state = rnn.state if head is None else rnn.state[0]
    (h, c), (hs, cs) = ([part.clone() for part in state] for _ in range(2))

    def with_cell(x_t, ids):
        new_h, new_c = cell(x_t, (h.index_select(0, ids), c.index_select(0, ids)))
        h.index_copy_(0, ids, new_h)
        c.index_copy_(0, ids, new_c)
        return top(new_h)

    def with_module(x_t, ids):
        y, (new_h, new_c) = lstm(x_t[None], (hs.index_select(0, ids)[None], cs.index_select(0, ids)[None]))
        hs.index_copy_(0, ids, new_h[0])
        cs.index_copy_(0, ids, new_c[0])
        return top(y[0])

    return lambda x_t, ids: rnn.step(x_t, rows=ids), with_cell, with_module


def rows(head, name):
    x_t, contenders, sizes = torch.randn(4, 8), [], (2_000, 20_000)
    for streams in sizes:
        ways, requests = servers(streams, head), [torch.randperm(streams)[:4].clone() for _ in range(500)]
        for ids in requests[:3] * 2:
            ours, *peers = (way(x_t, ids) for way in ways)
            torch.testing.assert_close([ours, ours], peers)
        contenders += [lambda way=way, ids=itertools.cycle(requests): way(x_t, next(ids)) for way in ways]  # noqa: B008
    times = in_turn(*contenders, seconds=2)
    for streams, (ours, *peers) in zip(sizes, (times[:3], times[3:]), strict=True):
        work = f"`step(rows=...)`, 4 of {streams:,} streams, {name}"
        yield speedup(work, ours, min(peers), "`index_select` and `index_copy_` by hand")


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        show(
            itertools.chain(generate(), rows(None, "LSTM 1×64"), rows(nn.Linear(64, 1), "LSTM 1×64 and a linear head"))
        )
