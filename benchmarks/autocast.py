"""Built-in layers under CPU autocast. Small ones stay on the float32 kernels, and wide ones get bfloat16 products.

python benchmarks/autocast.py
"""

import torch
from fused import HEADLINE, WIDE, Work
from harness import in_turn, show, speedup
from torch import nn

import throughtime as tt


def lowered(work, forward):
    def run():
        with torch.autocast("cpu", torch.bfloat16):
            y = forward(work.rnn, work.x)[0]
        return torch.autograd.grad(y, work.wanted, work.dy.to(y.dtype))

    return run


def rows():
    for sizes in (HEADLINE[0], HEADLINE[3], WIDE[1][0]):
        work = Work(*sizes)
        wide = f" of {sizes[-1]:,} inputs" if sizes[-1] > 1 else ""
        times = in_turn(lowered(work, tt.unroll), lowered(work, nn.Module.__call__), seconds=3)
        yield speedup(work.name + wide, *times, f"`nn.{sizes[0]}` under autocast")
    work = Work("LSTM", 1, 512, 32, 32, 8)
    yield speedup(work.name, *in_turn(lowered(work, tt.unroll), work.ours, seconds=3), "ours in float32")


if __name__ == "__main__":
    show(rows())
