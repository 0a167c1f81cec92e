"""Train on sequences of uneven lengths with DistributedDataParallel, where each rank carries its own state.

One node, two ranks:

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

Many nodes; run this on each, with HOST the name of one of them:

    torchrun --nnodes 4 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint HOST:29400 --rdzv-id echo \\
        examples/distributed.py

The task is to repeat the input of four steps ago. Two ranks on two CPU cores take about 20 s, and the mean squared
error falls from 1 to about 0.005. Without `torchrun` it runs as a single process.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import throughtime as tt

DELAY = 4


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = tt.Stateful(nn.GRU(1, 32), window=tt.Overlap(DELAY)), nn.Linear(32, 1)

    def forward(self, x, starts, lengths):
        return self.head(self.rnn(x, starts=starts, lengths=lengths))


def echoes(count):
    """Random signals of uneven lengths, each paired with its target: the same signal, `DELAY` steps later."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(20, 200, (count,), generator=generator).tolist()
    signals = [torch.randn(length, 1, generator=generator) for length in lengths]
    return [(x, torch.cat([torch.zeros(DELAY, 1), x[:-DELAY]])) for x in signals]


def train(epochs, count, device, out):
    torch.manual_seed(0)
    echo = Echo().to(device)
    model = DistributedDataParallel(echo) if dist.is_initialized() else echo
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    # Every rank passes the same list. The loader gives each its own rows, and the same number of items.
    loader = tt.StreamLoader(echoes(count), batch_size=8, steps=8, shuffle=True)
    for epoch in range(epochs):
        loader.set_epoch(epoch)
        totals = torch.zeros(2, device=device)
        for item in loader:
            x, target = (part.to(device) for part in item.data)  # the masks stay on the CPU
            errors = (model(x, item.starts, item.lengths) - target).square().squeeze(-1)
            error = errors.masked_fill(~item.mask.to(device), 0).sum()
            optimizer.zero_grad()
            (error / item.mask.numel()).backward()  # a constant divisor gives all ranks' steps the same weight
            optimizer.step()
            totals[0] += error.detach()
            totals[1] += int(item.lengths.sum())
        if dist.is_initialized():
            dist.all_reduce(totals)
        mse = (totals[0] / totals[1]).item()
        if loader.rank == 0:
            print(f"epoch {epoch + 1}  MSE {mse:.4f}")
    if loader.rank == 0:
        out.mkdir(parents=True, exist_ok=True)
        torch.save(echo.state_dict(), out / "weights.pt")
    return mse


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="few sequences")
    parser.add_argument("--out", type=Path, default=Path("out/distributed"), help="the folder for the weights")
    args = parser.parse_args(argv)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    launched = "RANK" in os.environ and not dist.is_initialized()
    if launched:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        return train(*((2, 64) if args.quick else (4, 256)), device, args.out)
    finally:
        if launched:
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
