"""`OnlineLearner` against the same learner written by hand in PyTorch and in JAX. Times are for one update.

python benchmarks/online.py [speed] [endurance]
"""

import importlib.util
import os
import sys
from collections import deque
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import duration, in_turn, show, speedup
from torch import nn

import throughtime as tt

UNITS, WINDOW = 32, 10
WORK = f"LSTM {UNITS}, batch 1, window {WINDOW}, Adam"


def model(units=UNITS):
    torch.manual_seed(0)
    return nn.LSTM(1, units), nn.Linear(units, 1)


def stream(steps):
    x = torch.randn(steps, 1, 1)
    return x, x.roll(3, 0)


def by_hand(x, y):
    """One call of `nn.LSTM` an update, from the state that was kept a window ago, and torch's fused Adam."""
    lstm, head = model()
    optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()], fused=True)
    states = deque([None] * WINDOW, WINDOW)

    def run():
        for t in range(WINDOW, len(x)):
            outputs, (h, c) = lstm(x[t + 1 - WINDOW : t + 1], states[0])
            states.append((h.detach(), c.detach()))
            optimizer.zero_grad()
            F.mse_loss(head(outputs[-1]), y[t]).backward()
            optimizer.step()

    return run


def against_re_running(*ours, updates=20):
    """The seconds per call of each of `ours`, and then per update of `by_hand` with its better number of threads."""

    def peer(threads):
        run, usual = by_hand(*stream(updates + WINDOW)), torch.get_num_threads()

        def with_threads():
            torch.set_num_threads(threads)
            run()
            torch.set_num_threads(usual)

        return with_threads

    *times, single, several = in_turn(*ours, peer(1), peer(torch.get_num_threads()), seconds=4)
    return *times, min(single, several) / updates


def in_jax(x, y):
    """The same, with the whole loop under `jit`."""
    import jax
    import jax.numpy as jnp
    from models_in_jax import adam, adam_state

    lstm, head = model()
    weights = [jnp.asarray(each.detach().numpy()) for each in (*lstm.parameters(), *head.parameters())]

    def loss(weights, state, window, label):
        w_ih, w_hh, b_ih, b_hh, w, b = weights

        def cell(state, from_x):
            i, f, g, o = jnp.split(from_x + w_hh @ state[0], 4)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

        state = jax.lax.scan(cell, tuple(state), window @ w_ih.T + b_ih + b_hh)[0]
        prediction = w @ state[0] + b
        return jnp.square(prediction - label).mean(), (jnp.stack(state), prediction)

    def update(carry, given):
        learnt, states = carry
        gradients, (state, prediction) = jax.grad(loss, has_aux=True)(learnt[0], states[0], *given)
        return (adam(learnt, gradients, 1e-3), jnp.concatenate([states[1:], state[None]])), prediction

    whole = jax.jit(lambda carry, given: jax.lax.scan(update, carry, given))
    carry = adam_state(weights), jnp.zeros((WINDOW, 2, UNITS))
    given = jnp.asarray(x[1:, 0].unfold(0, WINDOW, 1).mT.numpy()), jnp.asarray(y[WINDOW:, 0].numpy())
    return lambda: jax.block_until_ready(whole(carry, given))


def speed():
    few, many = 100, 2000
    (x, y), learner = stream(many), tt.OnlineLearner(*model(), window=WINDOW)
    pairs = list(zip(x[:few].split(1), y[:few].split(1), strict=True))

    def served():
        for x_t, y_t in pairs:
            learner.predict(x_t)
            learner.update(y_t)

    whole, single, peer = against_re_running(lambda: learner.learn(x, y), served)
    assert learner.compiled
    name = "`nn.LSTM` re-run per window"
    yield speedup(f"`OnlineLearner.learn`, {WORK}", whole / many, peer, name)
    yield speedup(f"`OnlineLearner.predict` and `update`, one step a call, {WORK}", single / few, peer, name)
    if importlib.util.find_spec("jax"):
        whole, peer = in_turn(lambda: learner.learn(x, y), in_jax(*stream(many + WINDOW)), seconds=2)
        yield speedup(f"`OnlineLearner.learn`, {WORK}", whole / many, peer / many, "JAX, all under `jit`")


def resident():
    """In MiB, where the system tells it as Linux does."""
    path = Path("/proc/self/statm")
    return int(path.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20 if path.exists() else float("nan")


def aging(work, make, steps=1000):
    """The row that compares a learner that has taken a million steps with a new one, timed in turn."""
    (x, y), old, young, memory = stream(100_000), make(), make(), []
    for _ in range(10):
        old.learn(x, y)
        memory.append(resident())
    assert old.updates == 1_000_000 and old.compiled
    late, early = in_turn(*(lambda each=each: each.learn(x[:steps], y[:steps]) for each in (old, young)))
    return {
        "work": f"{work}, after a million steps: time, and resident memory",
        "ours": f"{duration(late / steps)}, {memory[-1]:.1f} MiB",
        "peer": f"a new learner {duration(early / steps)}; after 200,000 steps {memory[1]:.1f} MiB",
        "ratio": f"{early / late:.2f}×",
    }


def endurance():
    yield aging(f"`OnlineLearner.learn`, {WORK}", lambda: tt.OnlineLearner(*model(), window=WINDOW))


PARTS = {"speed": speed, "endurance": endurance}


def rows(parts=PARTS):
    for part in parts:
        yield from PARTS[part]()


if __name__ == "__main__":
    show(rows(sys.argv[1:] or PARTS))
