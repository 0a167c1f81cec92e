"""Paint a clip with an LSTM that learns only through the features of a frozen, pretrained ResNet-18.

A plain loop keeps the ResNet's activations for every frame until `backward()`. `tt.framewise_loss` gives the same
gradient while it keeps those of a few frames, so a longer clip costs time but hardly any memory.

    pip install "throughtime[video]"
    python examples/frozen_critic.py         # a generated clip: about 65 s on one core, loss from 0.2 to 0.003
    python examples/frozen_critic.py VIDEO   # the first frames of any file that FFmpeg reads

A strip of the clip's frames above the painted ones goes to out/frozen_critic.png.
"""

import argparse
import itertools
import os
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from transformers import ResNetForImageClassification

import throughtime as tt

# A clip is [time, 1, 3, height, width] from 0 to 1: a batch of one sequence.
CHUNK_SIZE = 4  # frames whose activations are in memory at once


def generate_clip(length, size):
    """A sun that crosses the sky and sets, and a ball that bounces the other way."""
    time = torch.linspace(0, 1, length).view(-1, 1, 1, 1, 1)
    x = torch.linspace(0, 1, size)
    y = x[:, None]

    def colour(*rgb):
        return torch.tensor(rgb).view(3, 1, 1)

    def disc(centre_x, centre_y, radius):
        return (size * (radius - torch.hypot(x - centre_x, y - centre_y))).sigmoid()

    clip = torch.lerp(colour(0.4, 0.7, 1.0), colour(0.4, 0.2, 0.5), time)
    clip = clip.lerp(colour(1.0, 0.85, 0.2), disc(0.15 + 0.7 * time, 0.2 + 0.45 * time**2, 0.14))
    clip = clip.lerp(colour(0.1, 0.5, 0.2), (size * (y - 0.7 - 0.05 * (7 * x).sin())).sigmoid())
    return clip.lerp(colour(0.9, 0.1, 0.1), disc(0.85 - 0.7 * time, 0.82 - 0.25 * (7 * time).sin().abs(), 0.1))


def read_clip(path, length, size):
    """Up to `length` frames from the start of a file, resized to about size × size pixels in their own shape."""
    frames, shape = [], None
    try:
        with av.open(str(path)) as container:
            for frame in itertools.islice(container.decode(video=0) if container.streams.video else [], length):
                stretch = (frame.width / frame.height) ** 0.5
                shape = shape or {"width": max(2, round(size * stretch)), "height": max(2, round(size / stretch))}
                frames.append(frame.to_ndarray(format="rgb24", **shape))
    except av.FFmpegError as error:
        raise SystemExit(f"Cannot read {path} as a video: {error}") from None
    if len(frames) < 2:
        raise SystemExit(f"{path} has {len(frames)} video frames, but a clip needs at least 2.")
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)[:, None] / 255


class Critic(nn.Module):
    """The features of ResNet-18's first two stages, side by side. Later stages forget colour and position."""

    def __init__(self):
        super().__init__()
        resnet = ResNetForImageClassification.from_pretrained("microsoft/resnet-18").resnet
        self.first, self.second = nn.Sequential(resnet.embedder, resnet.encoder.stages[0]), resnet.encoder.stages[1]
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, frames):
        early = self.first((frames - self.mean) / self.std)
        return torch.cat([early.flatten(1), self.second(early).flatten(1)], 1)


class Painter(nn.Module):
    """An LSTM that sees nothing but a clock, and a brush that turns each of its outputs into a frame."""

    def __init__(self, length, shape, hidden=96):
        super().__init__()
        phases = torch.linspace(0, torch.pi, length).view(-1, 1, 1) * torch.arange(1, 17)
        self.register_buffer("clock", torch.cat([phases.sin(), phases.cos()], 2))
        self.lstm = nn.LSTM(32, hidden)
        self.shape = shape
        self.canvases = [(3, max(1, shape[0] // step), max(1, shape[1] // step)) for step in (16, 6, 2)]
        self.brushes = nn.ModuleList(nn.Linear(hidden, int(np.prod(canvas))) for canvas in self.canvases)
        for parameter in self.brushes.parameters():
            nn.init.zeros_(parameter)

    def forward(self):
        return tt.unroll(self.lstm, self.clock)[0]

    def paint(self, codes):
        """Frames [n, 3, height, width] for outputs [n, hidden]. Coarse canvases let large shapes form quickly."""
        layers = (brush(codes).unflatten(1, canvas) for brush, canvas in zip(self.brushes, self.canvases, strict=True))
        return sum(F.interpolate(layer, self.shape, mode="bilinear") for layer in layers).sigmoid()


def peak_megabytes(loss_of):
    """The most memory that tensors take during one forward and backward pass, above what they took before."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        loss_of().backward()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))) / 1e6


def save_picture(path, clip, painted):
    times = np.linspace(0, len(clip) - 1, min(8, len(clip))).round().astype(int)
    figure = Figure(figsize=(12, 0.5 + 24 / len(times) * clip.shape[2] / clip.shape[3]), layout="constrained")
    for (row, column), axes in np.ndenumerate(figure.subplots(2, len(times))):
        axes.imshow((clip, painted)[row][times[column]].clamp(0, 1).permute(1, 2, 0).numpy())
        axes.set(xticks=[], yticks=[], ylabel="" if column else ("clip", "painted")[row])
        axes.set_title("" if row else f"frame {times[column]}", fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", nargs="?", type=Path, help="a video file; without one, a clip is generated")
    parser.add_argument("--frames", type=int, help="the clip's length (default: 64)")
    parser.add_argument("--quick", action="store_true", help="a run of a few seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args(argv)
    if args.frames is not None and args.frames < 2:
        parser.error(f"--frames must be at least 2, but got {args.frames}")
    torch.manual_seed(args.seed)
    length, size, updates = (args.frames or 24, 32, 20) if args.quick else (args.frames or 64, 64, 60)

    clip = read_clip(args.video, length, size) if args.video else generate_clip(length, size)
    critic, painter = tt.Frozen(Critic()), Painter(len(clip), clip.shape[3:])
    wanted = critic(clip)  # [time, 1, features], with no graph, so every update can reuse it

    def mismatch(codes, wanted):  # the brushes are used in here, and get their gradients too
        return (critic.module(painter.paint(codes)) - wanted) ** 2

    def chunked_loss():
        return tt.framewise_loss(mismatch, painter(), wanted, chunk_size=CHUNK_SIZE)

    def plain_loss():
        return mismatch(painter().flatten(0, 1), wanted.flatten(0, 1)).mean()

    optimizer, losses = torch.optim.Adam(painter.parameters(), betas=(0.8, 0.95)), []
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-2, updates, pct_start=0.15, cycle_momentum=False)
    for update in range(updates):
        loss = chunked_loss()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if update == 0 or (update + 1) % 10 == 0:
            print(f"update {update + 1}: feature loss {losses[-1]:.4f}")

    with torch.no_grad():
        painted, frames = painter.paint(painter()[:, 0]), clip[:, 0]
    error, still = F.mse_loss(painted, frames).item(), frames.var(0, correction=0).mean().item()
    save_picture(args.out / "frozen_critic.png", frames, painted)
    print(f"squared pixel error (not the training loss): {error:.4f}; the best still picture: {still:.4f}")
    print(f"saved {args.out / 'frozen_critic.png'}")  # now, as the plain loop may run out of memory
    peak, plain_peak = peak_megabytes(chunked_loss), peak_megabytes(plain_loss)
    print(f"peak tensor memory of an update on {len(clip)} frames: {peak:.0f} MB; plain loop: {plain_peak:.0f} MB")
    return {"losses": losses, "pixel error": error, "still picture": still, "peak": peak, "plain peak": plain_peak}


if __name__ == "__main__":
    main()
