"""Built-in layers through `tt.unroll`, forward plus backward, against torch's own modules and a JAX scan.

python benchmarks/fused.py [headline] [wide] [jax] [step] [fading] [sweep]
"""

import importlib.util
import sys

import torch
from harness import duration, in_turn, show, speedup
from torch import nn

import throughtime as tt

HEADLINE = [  # kind, layers, units, batch, steps, inputs
    ("LSTM", 4, 25, 32, 512, 1),
    ("LSTM", 2, 64, 32, 256, 8),
    ("LSTM", 2, 128, 32, 128, 8),
    ("GRU", 4, 25, 32, 512, 1),
]
WIDE = [  # as after a CNN, and whether that CNN learns too
    (("LSTM", 2, 32, 1, 10, 1000), False),
    (("LSTM", 1, 512, 1, 10, 4100), False),
    (("LSTM", 1, 256, 8, 16, 2048), True),
    (("GRU", 1, 128, 4, 50, 1280), True),
]


class Work:
    """One module and batch, and the ways to get its gradients."""

    def __init__(self, kind, layers, units, batch, steps, inputs, input_gradient=False):
        torch.manual_seed(0)
        self.rnn = getattr(nn, kind)(inputs, units, layers)
        self.x, self.dy = torch.randn(steps, batch, inputs), torch.randn(steps, batch, units)
        self.wanted = [*self.rnn.parameters(), *([self.x.requires_grad_()] if input_gradient else [])]
        self.name = f"{kind} {layers}×{units}, batch {batch}, {steps} steps"
        # Two operations for each weight, step and row: once forward, and twice backward.
        self.flops = 6 * steps * batch * sum(weight.numel() for weight in self.rnn.parameters() if weight.ndim == 2)

    def ours(self, **options):
        return torch.autograd.grad(tt.unroll(self.rnn, self.x, **options)[0], self.wanted, self.dy)

    def torch(self):
        return torch.autograd.grad(self.rnn(self.x)[0], self.wanted, self.dy)

    def cell_loop(self):
        zeros = torch.zeros_like(self.dy[0])
        states, outputs = [(zeros, zeros)] * self.rnn.num_layers, []
        for value in self.x:
            for layer, weights in enumerate(self.rnn.all_weights):
                states[layer] = torch.lstm_cell(value, states[layer], *weights)
                value = states[layer][0]
            outputs.append(value)
        return torch.autograd.grad(torch.stack(outputs), self.wanted, self.dy)

    def jax(self):
        """The compiled function, after checking that it gives our gradient."""
        import jax
        import jax.numpy as jnp

        def layer(x, w_ih, w_hh, b_ih, b_hh):
            def lstm(state, from_x):
                i, f, g, o = jnp.split(from_x + state[0] @ w_hh.T + b_hh, 4, 1)
                c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
                h = jax.nn.sigmoid(o) * jnp.tanh(c)
                return (h, c), h

            def gru(h, from_x):
                (xr, xz, xn), (hr, hz, hn) = jnp.split(from_x, 3, 1), jnp.split(h @ w_hh.T + b_hh, 3, 1)
                n = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
                h = n + jax.nn.sigmoid(xz + hz) * (h - n)
                return h, h

            zeros = jnp.zeros((x.shape[1], w_hh.shape[1]))
            step, state = (lstm, (zeros, zeros)) if isinstance(self.rnn, nn.LSTM) else (gru, zeros)
            return jax.lax.scan(step, state, x @ w_ih.T + b_ih)[1]

        def loss(weights, x, dy):
            for own in weights:
                x = layer(x, *own)
            return (x * dy).sum()

        gradient = jax.jit(jax.grad(loss))
        given = jax.tree.map(lambda each: jnp.asarray(each.detach().numpy()), (self.rnn.all_weights, self.x, self.dy))
        torch.testing.assert_close(torch.from_dlpack(gradient(*given)[0][1]), self.ours()[1], rtol=1e-3, atol=1e-3)
        return lambda: jax.block_until_ready(gradient(*given))


def headline():
    square = torch.randn(1024, 1024)
    for sizes in HEADLINE:
        work = Work(*sizes)
        ours, peer, product = in_turn(work.ours, work.torch, lambda: square @ square, seconds=10)
        yield speedup(work.name, ours, peer, f"`nn.{sizes[0]}`")
        rate, best = work.flops / ours / 1e9, 2 * 1024**3 / product / 1e9
        yield {
            "work": f"{work.name}: its rate, against that of a 1024² float32 product",
            "ours": f"{rate:.0f} GFLOP/s",
            "peer": f"`torch.mm` {best:.0f} GFLOP/s",
            "ratio": f"{rate / best:.0%}",
        }
    work = Work(*HEADLINE[0])
    yield speedup(work.name, *in_turn(work.ours, work.cell_loop, seconds=5), "cell loop")
    starts = torch.rand(work.x.shape[:2]) < 0.02
    times = in_turn(lambda: work.ours(starts=starts), work.ours)
    yield speedup(f"{work.name}, 2% of steps starts", *times, "ours without")


def wide():
    for sizes, input_gradient in WIDE:
        work = Work(*sizes, input_gradient)
        name = f"{work.name} of {sizes[-1]:,} inputs" + ", with the inputs' gradient" * input_gradient
        yield speedup(name, *in_turn(work.ours, work.torch, seconds=3), f"`nn.{sizes[0]}`")


def against_jax():
    if importlib.util.find_spec("jax") is not None:
        for sizes in HEADLINE:
            work = Work(*sizes)
            yield speedup(work.name, *in_turn(work.ours, work.jax(), rest=True), "JAX `scan`")


@torch.no_grad()
def step():
    cell, x, state = nn.LSTMCell(8, 32), torch.randn(1, 8), None
    rnn = tt.Stateful(cell)

    def bare():
        nonlocal state
        state = cell(x, state)

    times = in_turn(lambda: rnn.step(x), bare)
    yield speedup("`step` under `no_grad`, LSTM 32, batch 1", *times, "`nn.LSTMCell`")


def fading():
    """A loss at the last step alone: its gradient fades through the denormal range to zero."""

    def run(steps):
        work = Work("LSTM", 1, 32, 8, steps, 1)
        work.dy[:-1] = 0
        return work.ours

    long, short = in_turn(run(20_000), run(2_000))
    yield {
        "work": "LSTM 1×32, batch 8, 20,000 steps, a fading gradient",
        "ours": duration(long),
        "peer": f"ours on 2,000 steps {duration(short)}",
        "ratio": f"{long / short:.1f} times as long",
    }


def sweep():
    """The worst batch size for each width. Where "auto" chooses torch's own call, the ratio is 1 but for noise."""
    for kind in ("LSTM", "GRU"):
        for units in (8, 33, 100, 211, 512, 1024):
            found = []
            for batch in (1, 7, 64, 256):
                work = Work(kind, 1, units, batch, max(2, min(64, 10_000_000 // (max(4, batch) * units**2))), 8)
                found.append((work.name, *in_turn(work.ours, work.torch, seconds=1, rounds=41)))
            name, ours, peer = min(found, key=lambda each: each[2] / each[1])
            yield speedup(f"{name} (the worst of batch 1, 7, 64, 256)", ours, peer, f"`nn.{kind}`")


PARTS = {"headline": headline, "wide": wide, "jax": against_jax, "step": step, "fading": fading, "sweep": sweep}


def rows(parts=PARTS):
    for part in parts:
        yield from PARTS[part]()


if __name__ == "__main__":
    show(rows(sys.argv[1:] or PARTS))
