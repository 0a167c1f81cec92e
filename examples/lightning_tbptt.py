"""Truncated BPTT in Lightning, with automatic optimisation, validation during an epoch, and resuming.

    python examples/lightning_tbptt.py
    python examples/lightning_tbptt.py --resume out/lightning_tbptt/last.ckpt --epochs 5

The task is to repeat the input of four steps ago. It takes about 14 s on two CPU cores, and the validation error
falls from 1 to about 0.02.

Lightning 2 removed `truncated_bptt_steps`. Here the loader's `steps` takes its place, and `tt.Stateful` carries the
state that Lightning used to pass as `hiddens`.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import throughtime as tt

DELAY = 4


def echoes(count, seed):
    """Random signals of uneven lengths, each paired with its target: the same signal, `DELAY` steps later."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(20, 200, (count,), generator=generator).tolist()
    signals = [torch.randn(length, 1, generator=generator) for length in lengths]
    return [(x, torch.cat([torch.zeros(DELAY, 1), x[:-DELAY]])) for x in signals]


class Echo(L.LightningModule):
    def __init__(self, rnn, sequences, batch_size=16, truncated_bptt_steps=8):
        super().__init__()
        self.rnn, self.head = rnn, nn.Linear(32, 1)
        self.sequences, self.shape = sequences, (batch_size, truncated_bptt_steps)
        self.validating = ExitStack()

    def train_dataloader(self):  # built here, where the ranks are known; Lightning saves its position by itself
        return tt.StreamLoader(self.sequences, *self.shape, shuffle=True)

    def val_dataloader(self):
        return tt.StreamLoader(echoes(16, seed=1), batch_size=16, steps=100)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)

    def error(self, item):
        x, target = item.data
        prediction = self.head(self.rnn(x, starts=item.starts, lengths=item.lengths))
        return (prediction - target).square().masked_fill(~item.mask[..., None], 0).sum()

    def training_step(self, item):
        return self.error(item) / item.mask.numel()

    def validation_step(self, item):
        if steps := int(item.lengths.sum()):
            self.log("val_mse", self.error(item) / steps, batch_size=steps, prog_bar=True, sync_dist=True)

    # Set the training state aside during validation. Do not use on_validation_start and on_validation_end for this:
    # ModelCheckpoint saves between those two, and would store the validation state.
    def on_validation_epoch_start(self):
        self.validating.enter_context(tt.fresh(self))

    def on_validation_epoch_end(self):
        self.validating.close()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["streams"] = [tt.snapshot(self)] * self.trainer.world_size
        if self.trainer.world_size > 1:  # every rank has its own state, but only rank 0 writes the file
            dist.all_gather_object(checkpoint["streams"], checkpoint["streams"][0])

    def on_load_checkpoint(self, checkpoint):
        tt.restore(self, checkpoint["streams"][self.global_rank])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--resume", type=Path, help="a checkpoint to resume from")
    parser.add_argument("--quick", action="store_true", help="few sequences")
    parser.add_argument("--out", type=Path, default=Path("out/lightning_tbptt"), help="the folder for checkpoints")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    model = Echo(tt.Stateful(nn.GRU(1, 32), window=tt.Overlap(DELAY)), echoes(32 if args.quick else 256, seed=0))
    trainer = L.Trainer(
        max_epochs=args.epochs,
        val_check_interval=0.25,
        callbacks=[ModelCheckpoint(args.out, "last", enable_version_counter=False)],
        logger=False,
        enable_progress_bar=not args.quick,
    )
    trainer.fit(model, ckpt_path=args.resume, weights_only=True)
    error = trainer.validate(model, verbose=False)[0]["val_mse"]
    print(f"validation MSE {error:.4f}")
    return error


if __name__ == "__main__":
    main()
