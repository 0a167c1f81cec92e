"""Truncated BPTT with Accelerate: gradient accumulation, mixed precision and checkpoints, on any number of processes.

    python examples/accelerate_tbptt.py
    accelerate launch --mixed_precision bf16 examples/accelerate_tbptt.py --resume --epochs 6

The task is to repeat the input of four steps ago. It takes about 10 s on two CPU cores, and the mean squared error
falls from 1 to about 0.003.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

import throughtime as tt

DELAY = 4


class Echo(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn, self.head = rnn, nn.Linear(32, 1)

    def forward(self, x, starts, lengths):
        return self.head(self.rnn(x, starts=starts, lengths=lengths))


def echoes(count):
    """Random signals of uneven lengths, each paired with its target: the same signal, `DELAY` steps later."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(20, 200, (count,), generator=generator).tolist()
    signals = [torch.randn(length, 1, generator=generator) for length in lengths]
    return [(x, torch.cat([torch.zeros(DELAY, 1), x[:-DELAY]])) for x in signals]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--resume", action="store_true", help="resume from the checkpoint in --out")
    parser.add_argument("--quick", action="store_true", help="few sequences")
    parser.add_argument("--out", type=Path, default=Path("out/accelerate_tbptt"), help="the checkpoint's folder")
    args = parser.parse_args(argv)
    accelerator = Accelerator(gradient_accumulation_steps=2)
    torch.manual_seed(0)
    model = Echo(tt.Stateful(nn.GRU(1, 32), window=tt.Overlap(DELAY)))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 1e-2))
    # Do not prepare the loader. It already gives each rank its own rows, and Accelerate would split them along time.
    loader = tt.StreamLoader(echoes(32 if args.quick else 256), batch_size=8, steps=8, shuffle=True)
    accelerator.register_for_checkpointing(loader)
    streams = args.out / f"streams_{accelerator.process_index}.pt"
    if args.resume:
        accelerator.load_state(args.out)
        tt.restore(model, streams)
    if loader.epoch >= args.epochs:
        parser.error(f"--epochs must be more than the {loader.epoch} that are done")

    for epoch in range(loader.epoch, args.epochs):
        totals = torch.zeros(2, device=accelerator.device)
        for done, item in enumerate(loader, 1):
            x, target, mask = (part.to(accelerator.device) for part in (*item.data, item.mask[..., None]))
            if done == len(loader):  # update now, as a checkpoint holds no gradients
                accelerator.step = accelerator.gradient_accumulation_steps - 1
            with accelerator.accumulate(model):
                error = (model(x, item.starts, item.lengths) - target).square().masked_fill(~mask, 0).sum()
                accelerator.backward(error / mask.numel())
                optimizer.step()
                optimizer.zero_grad()
            totals[0] += error.detach()
            totals[1] += mask.sum()
        totals = accelerator.reduce(totals, "sum")
        mse = (totals[0] / totals[1]).item()
        accelerator.print(f"epoch {epoch + 1}  MSE {mse:.4f}")
        loader.set_epoch(epoch + 1)
        accelerator.save_state(args.out)
        torch.save(tt.snapshot(model), streams)
    accelerator.end_training()
    return mse


if __name__ == "__main__":
    main()
