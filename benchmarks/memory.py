"""Peak resident memory above the start, and time, with each case in a process of its own. Linux only.

Run: python benchmarks/memory.py [critic] [long] [million]
"""

import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from harness import duration, show
from torch import nn
from torch.utils.checkpoint import checkpoint

import throughtime as tt


def critic(how):
    """LSTM → frames of 160² → frozen pretrained ResNet-18 → a loss at each step."""
    from transformers import ResNetModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    resnet = ResNetModel.from_pretrained("microsoft/resnet-18").eval().requires_grad_(False)
    lstm, paint = nn.LSTM(8, 64), nn.Linear(64, 3 * 10 * 10)

    def losses(outputs, wanted):
        frames = nn.functional.interpolate(paint(outputs).view(-1, 3, 10, 10), size=160, mode="bilinear")
        return (resnet(frames).pooler_output.flatten(1) - wanted).square()

    def run(steps):
        outputs, wanted = lstm(torch.randn(steps, 1, 8))[0], torch.randn(steps, 1, 512)
        if how == "ours":
            return tt.framewise_loss(losses, outputs, wanted).backward()
        if how == "plain":
            return losses(outputs[:, 0], wanted[:, 0]).mean().backward()
        pieces = zip(outputs[:, 0].split(8), wanted[:, 0].split(8), strict=True)
        return torch.cat([checkpoint(losses, *piece, use_reentrant=False) for piece in pieces]).mean().backward()

    return run


def long(how):
    lstm, head = nn.LSTM(8, 96, 2), nn.Linear(96, 1)

    def run(steps):
        x = torch.randn(steps, 8, 8)
        if how == "plain":
            return head(lstm(x)[0]).square().mean().backward()
        memory = "48MiB" if how == "ours" else None
        return tt.unroll([lstm, tt.Framewise(head)], x, memory=memory)[0].square().mean().backward()

    return equinox_long() if how == "equinox" else run


def equinox_long():
    import equinox as eqx
    import jax
    import jax.numpy as jnp

    keys = jax.random.split(jax.random.key(0), 4)
    model = eqx.nn.LSTMCell(8, 96, key=keys[0]), eqx.nn.LSTMCell(96, 96, key=keys[1]), eqx.nn.Linear(96, 1, key=keys[2])

    @eqx.filter_jit
    @eqx.filter_grad
    def gradient(model, x):
        def step(state, x_t):
            low = jax.vmap(model[0])(x_t, state[0])
            high = jax.vmap(model[1])(low[0], state[1])
            return (low, high), jax.vmap(model[2])(high[0])

        zeros = (jnp.zeros((8, 96)),) * 2
        return jnp.square(eqx.internal.scan(step, (zeros, zeros), x, kind="checkpointed", checkpoints=2000)[1]).mean()

    compiled = gradient.lower(model, jnp.zeros((30_000, 8, 8))).compile()
    return lambda steps: (
        steps == 30_000 and jax.block_until_ready(compiled(model, jax.random.normal(keys[3], (steps, 8, 8))))
    )


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.across = nn.Parameter(torch.randn(32, 32) / 8)

    def forward(self, x_t, h):
        return torch.addmm(x_t, h, self.across).tanh()


def million(how):
    cell = nn.LSTM(1, 32) if how == "stock" else tt.Cell(Leaky(), lambda h: h, init=lambda x: x.new_zeros(len(x), 32))
    layers = [cell, tt.Framewise(nn.Linear(32, 1))]
    return lambda steps: tt.unroll(layers, torch.randn(steps, 1, 1), memory="64MiB")[0].square().mean().backward()


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(case, how, steps):
    """In the child: a short run loads libraries and kernels, and then the peak is reset."""
    torch.manual_seed(0)
    run = globals()[case](how)
    run(2)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident("VmRSS"), time.perf_counter()
    run(int(steps))
    print(json.dumps([(resident("VmHWM") - before) / 1e6, time.perf_counter() - start]))


def child(case, how, steps):
    command = [sys.executable, __file__, "--child", case, how, str(steps)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1])


def children(case, hows, steps):
    """Three turns each: the median peak and the median time."""
    turns = [[child(case, how, steps) for how in hows] for _ in range(3)]
    return [[statistics.median(each) for each in zip(*own, strict=True)] for own in zip(*turns, strict=True)]


def row(work, ours, peer, name):
    figures = [f"{megabytes:,.0f} MB, {duration(seconds)}" for megabytes, seconds in (ours, peer)]
    ratio = f"{peer[0] / ours[0]:.1f}× memory, {peer[1] / ours[1]:.2f}× speed"
    return {"work": work, "ours": figures[0], "peer": f"{name} {figures[1]}", "ratio": ratio}


def rows(cases=("critic", "long", "million")):
    if "critic" in cases:
        ours, plain, pieces = children("critic", ("ours", "plain", "checkpoint"), 200)
        work = "An LSTM into a frozen ResNet-18, {:,} frames of 160²".format
        yield row(work(200), ours, plain, "plain PyTorch")
        yield row(work(200), ours, pieces, "`checkpoint`")
        yield row(work(2000), child("critic", "ours", 2000), ours, "ours on 200 frames")
    if "long" in cases:
        ours, plain, unbounded, scan = children("long", ("ours", "plain", "unbounded", "equinox"), 30_000)
        work = 'Full BPTT, LSTM 2×96 and a head, batch 8, 30,000 steps, `memory="48MiB"`'
        yield row(work, ours, plain, "`nn.LSTM`")
        yield row(work, ours, unbounded, "`unroll` with no limit")
        yield row(work, ours, scan, "Equinox's checkpointed scan")
    if "million" in cases:
        for how, name in (("stock", "LSTM 32"), ("cell", "a hand-written `Cell`")):
            ours, tenth = child("million", how, 1_000_000), child("million", how, 100_000)
            work = f'A million steps of {name}, batch 1, `memory="64MiB"`'
            yield row(work, ours, tenth, "ours on 100,000 steps")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        measure(*sys.argv[2:])
    else:
        show(rows(*filter(None, [sys.argv[1:]])))
