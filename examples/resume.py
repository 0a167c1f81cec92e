"""Train with checkpoints, so that the run can be killed at any moment and still end with the same weights.

    python examples/resume.py        # kill it whenever you like, and run it again

The task is to repeat the input of four steps ago. It takes about 10 s on two CPU cores, and the mean squared error
falls from 1 to about 0.01. The last line is a checksum of the weights, which does not change if you kill the run.
"""

import argparse
import os
import zipfile
import zlib
from pathlib import Path

import torch
from torch import nn

import throughtime as tt

DELAY = 4
VERSION = 1


def echoes(count, seed):
    """Random signals of uneven lengths, each paired with its target: the same signal, `DELAY` steps later."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(20, 200, (count,), generator=generator).tolist()
    signals = [torch.randn(length, 1, generator=generator) for length in lengths]
    return [(x, torch.cat([torch.zeros(DELAY, 1), x[:-DELAY]])) for x in signals]


def save(path, model, optimizer, loader):
    """Write a temporary file and then rename it, so that the old checkpoint stays intact until the new one is."""
    checkpoint = {
        "version": VERSION,
        "weights": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "streams": tt.snapshot(model),
        "loader": loader.state_dict(),
        "random": torch.get_rng_state(),  # for dropout
    }
    partial = path.with_suffix(".partial")
    with open(partial, "wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def load(path, model, optimizer, loader):
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums that torch.save writes
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)  # runs no code from the file
        version = checkpoint["version"]
    except Exception as error:
        raise SystemExit(f"{path} is damaged, or is not a checkpoint. Move it away to start over.") from error
    if version > VERSION:
        raise SystemExit(f"{path} has format version {version}, and this script reads up to {VERSION}.")
    try:
        tt.restore(model, checkpoint["streams"])
        loader.load_state_dict(checkpoint["loader"])
    except ValueError as error:
        raise SystemExit(f"{path} does not fit this run. {error}") from error
    model.load_state_dict(checkpoint["weights"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    torch.set_rng_state(checkpoint["random"])


def errors(model, item):
    x, target = item.data
    prediction = model["head"](model["rnn"](x, starts=item.starts, lengths=item.lengths))
    return (prediction - target)[item.mask].square()


def train(model, loader, epochs, path, every):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        load(path, model, optimizer, loader)
        print(f"resuming from {path}, in epoch {loader.epoch + 1}")
    for epoch in range(loader.epoch, epochs):
        for done, item in enumerate(loader, 1):
            optimizer.zero_grad()
            (errors(model, item).sum() / item.mask.numel()).backward()
            optimizer.step()
            if done % every == 0:
                save(path, model, optimizer, loader)
        loader.set_epoch(epoch + 1)
        save(path, model, optimizer, loader)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--quick", action="store_true", help="few sequences")
    parser.add_argument("--out", type=Path, default=Path("out/resume"), help="the checkpoint's folder")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    rnn = tt.Stateful(nn.GRU(1, 32, 2, dropout=0.1), window=tt.Overlap(DELAY))
    model = nn.ModuleDict({"rnn": rnn, "head": nn.Linear(32, 1)})
    loader = tt.StreamLoader(echoes(16 if args.quick else 256, seed=0), batch_size=16, steps=8, shuffle=True)
    train(model, loader, args.epochs, args.out / "checkpoint.pt", every=20)

    with torch.no_grad(), tt.fresh(model.eval()):
        error = torch.cat([errors(model, item) for item in tt.StreamLoader(echoes(16, seed=1), 16, 100)]).mean().item()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print(f"validation MSE {error:.4f}  weights {zlib.crc32(weights):08x}")
    return error


if __name__ == "__main__":
    main()
