"""Whole training steps of the programs in models.py: forward, loss, backward and Adam, with and without `tt.compile`.

Run: python benchmarks/training.py [names of models, to measure only those, and only against the plain program]
"""

import sys
import warnings

import torch
from harness import in_turn, show, speedup
from models import MODELS, WorldModel

import throughtime as tt

RATE = 1e-4


def new(kind):
    torch.manual_seed(0)
    return kind()


def updating(model, batch):
    optimizer = torch.optim.Adam(model.parameters(), RATE)

    def update():
        optimizer.zero_grad()
        (loss := model(*batch)).backward()
        optimizer.step()
        return loss.detach()

    return update


def rivals(kind, batch):
    import models_in_jax

    model = new(kind)
    torch.compiler.reset()
    model.step = torch.compile(model.step, dynamic=False)
    found = {"`torch.compile`": updating(model, batch)}
    if kind.__name__ in models_in_jax.LOSSES:
        found["JAX"] = models_in_jax.updating(new(kind), batch, RATE)
    return found


def check(kind, contenders):
    """All must give the same losses in their first two updates. The world model's depend a little on its samples."""
    losses = torch.tensor([[update().item() for _ in range(2)] for update in contenders])
    torch.testing.assert_close(losses, losses[0].expand_as(losses), rtol=0.02 if kind is WorldModel else 1e-3, atol=0)


def rows(names):
    for kind in (each for each in MODELS if not names or each.__name__ in names):
        batch = kind.batch()
        others = {} if names else rivals(kind, batch)
        pair = updating(tt.compile(new(kind)), batch), updating(new(kind), batch)
        check(kind, [*pair, *others.values()])
        own, plain, *times = in_turn(*pair, *others.values(), seconds=3, rest=True)
        row = speedup(kind.label, own, plain, "plain PyTorch")
        gains = ", ".join(f"{name} {plain / time:.1f}×" for name, time in zip(others, times, strict=True))
        yield row | {"ratio": row["ratio"] + f" ({gains})" * bool(gains)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    show(rows(sys.argv[1:]))
