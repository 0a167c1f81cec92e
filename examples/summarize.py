"""Summarise a video in a few frames, learning from that video alone, with no labels.

Frozen ResNet-18 features feed a bidirectional LSTM that scores every frame for each of 8 slots. A slot picks one frame
or stays empty. `tt.reinforce` rewards coverage: how closely each frame of the video resembles some pick. An ordinary
loss charges for each filled slot, so a quiet video gets fewer picks. The idea of training a recurrent scorer on such a
reward is from Zhou et al. 2018 (arXiv 1801.00054).

    pip install "throughtime[video]"
    python examples/summarize.py         # a generated video: about 20 s on one core, coverage about 0.99
    python examples/summarize.py VIDEO   # any file that FFmpeg reads, thinned to at most 128 frames

out/summarize.png shows the picks and the same number of evenly spaced frames. The scorer is fitted to this one video
and scored on it, so its coverage says how good this summary is, and nothing about other videos.
"""

import argparse
import math
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from torch.distributions import Categorical
from transformers import ResNetForImageClassification

import throughtime as tt

# Frames are [time, 1, 3, height, width] from 0 to 1: a batch of one video.
PRICE = 0.005  # the coverage that a pick must add to be worth showing
EXPLORATION = 0.001  # the weight of the policy's entropy


def generate_video(length=48, shots=6, size=96):
    """Frames and their numbers: shots of very unequal length, each a still or a pan over a texture of its own."""
    cuts = np.sort(np.random.choice(np.arange(1, length), shots - 1, replace=False))
    frames = []
    for duration in np.diff([0, *cuts, length]):
        (rows, columns), speed = np.random.choice([2, 4, 12, 32], 2), np.random.choice([0, 0, 1, 2])
        pattern = F.interpolate(torch.rand(1, 1, rows, 2 * columns), (size, 2 * size), mode="bicubic")[0]
        scene = torch.where(pattern > 0.5, *torch.rand(2, 3, 1, 1))  # two colours
        frames += [scene[:, :, speed * t : speed * t + size] for t in range(duration)]
    return torch.stack(frames)[:, None], np.arange(length)


def read_video(path, limit=128, longest_side=160):
    """Evenly spaced frames and their numbers. Headers can be wrong about the length, so this counts as it decodes."""
    kept, stride, size = [], 1, None
    try:
        with av.open(str(path)) as container:
            for number, frame in enumerate(container.decode(video=0) if container.streams.video else []):
                scale = longest_side / max(frame.width, frame.height)
                size = size or {"width": math.ceil(frame.width * scale), "height": math.ceil(frame.height * scale)}
                if number % stride == 0:
                    kept.append(frame.to_ndarray(format="rgb24", **size))
                if len(kept) > limit:
                    kept, stride = kept[::2], 2 * stride
    except av.FFmpegError as error:
        raise SystemExit(f"Cannot read {path} as a video: {error}") from None
    if len(kept) < 2:
        raise SystemExit(f"A summary needs at least 2 video frames, but {path} has {len(kept)}.")
    return torch.from_numpy(np.stack(kept)).permute(0, 3, 1, 2)[:, None] / 255, stride * np.arange(len(kept))


def extract_features(frames):
    """[time, 1, 512], of unit length. They have no autograd graph, so every update can reuse them."""
    resnet = ResNetForImageClassification.from_pretrained("microsoft/resnet-18").resnet
    cnn = tt.Frozen(nn.Sequential(resnet.embedder, *resnet.encoder.stages, resnet.pooler, nn.Flatten()))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return F.normalize(cnn((frames - mean).div_(std)), dim=2)


class Scorer(nn.Module):
    def __init__(self, slots, hidden=32):
        super().__init__()
        self.content = nn.Sequential(nn.Linear(512, hidden), nn.LayerNorm(hidden))
        self.lstm = nn.LSTM(hidden, hidden, bidirectional=True)
        self.head = nn.Linear(2 * hidden, slots)
        self.empty = torch.zeros(slots, 1, 1)  # the logit of staying empty
        self.empty[0] = -torch.inf  # a summary has at least one frame

    def forward(self, features):
        """Each slot's choice, [slots, 1], among the frames and one more index that leaves it empty."""
        distinct = F.layer_norm(features - features.mean(0), [512], eps=1e-12)  # what sets a frame apart from the rest
        y, _ = tt.unroll(self.lstm, self.content(distinct))
        return Categorical(logits=torch.cat([self.head(y).permute(2, 1, 0), self.empty], 2))


def resemblance(features, picks):
    """Each frame's cosine similarity to the pick most like it, [..., time], for picks [..., slots]."""
    similarity = features[:, 0] @ features[:, 0].T
    return F.pad(similarity, (0, 0, 0, 1))[picks].amax(-2)  # an empty slot reads the added row of zeros


def train(features, slots, updates):
    def coverage(picks):  # [samples, slots, 1] -> [samples, 1]: the slots are the sequence that earns one reward
        return resemblance(features, picks.mT).mean(2)

    scorer = Scorer(slots)
    optimizer = torch.optim.Adam(scorer.parameters(), 1e-2, betas=(0.9, 0.99))
    for update in range(1, updates + 1):
        policy = scorer(features)
        minus_coverage = tt.reinforce(policy, coverage, samples=128)
        filled = policy.probs[..., :-1].sum()
        # Entropy is rewarded at first, so that short scenes are found, and penalised later, so that each slot settles.
        bonus = EXPLORATION * (1 - 2 * update / updates) * policy.entropy().sum()
        optimizer.zero_grad()
        (minus_coverage + PRICE * filled - bonus).backward()
        optimizer.step()
        if update % 200 == 0:
            print(f"update {update}: coverage {-minus_coverage.item():.3f} with {filled.item():.1f} slots filled")
    return scorer


def save_picture(path, frames, numbers, features, summaries):
    """How well each summary covers each frame, above a contact sheet of each."""
    count = len(summaries["scorer"])
    rows, columns = math.ceil(count / 4), 4
    sheet_height = 0.4 + rows * (12 / columns * frames.shape[3] / frames.shape[4] + 0.3)
    figure = Figure(figsize=(12, 2.5 + 2 * sheet_height), layout="constrained")
    above, *sheets = figure.subfigures(3, height_ratios=[2.5, sheet_height, sheet_height])
    curves = above.subplots(subplot_kw={"xlabel": "frame", "ylabel": "similarity to the closest pick"})
    for sheet, color, (name, picks) in zip(sheets, ["red", "grey"], summaries.items(), strict=True):
        curve = resemblance(features, picks)
        curves.plot(numbers, curve, "o-", markevery=picks.tolist(), color=color, label=name)
        sheet.suptitle(f"{name}: coverage {curve.mean():.3f}", color=color)
        for place, t in enumerate(picks.tolist()):
            axes = sheet.add_subplot(rows, columns, place + 1)
            axes.imshow(frames[t, 0].permute(1, 2, 0).numpy())
            axes.set_title(f"frame {numbers[t]}", fontsize=9)
            axes.axis("off")
    curves.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", nargs="?", type=Path, help="a video file; without one, a video is generated")
    parser.add_argument("--picks", type=int, default=8, help="the most frames that the summary may hold (default: 8)")
    parser.add_argument("--quick", action="store_true", help="a run of a few seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args(argv)
    if args.picks < 1:
        parser.error(f"--picks must be at least 1, but is {args.picks}")
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)

    frames, numbers = read_video(args.video, longest_side=64 if args.quick else 160) if args.video else generate_video()
    features, length = extract_features(frames), len(frames)
    scorer = train(features, args.picks, 200 if args.quick else 600)

    with torch.no_grad():
        policy = scorer(features)
    choices = policy.mode
    picks = choices[choices < length].unique()
    count = len(picks)
    summaries = {"scorer": picks, "evenly spaced": ((torch.arange(count) + 0.5) * length / count).long()}
    rivals = summaries | {"random picks": torch.rand(200, length).topk(count).indices}
    results = {name: resemblance(features, choice).mean().item() for name, choice in rivals.items()}
    chosen = numbers[picks.numpy()].tolist()
    save_picture(args.out / "summarize.png", frames, numbers, features, summaries)
    print(f"coverage with {count} of {length} frames:", "; ".join(f"{k} {v:.3f}" for k, v in results.items()))
    print(f"picked frames {chosen}; saved {args.out / 'summarize.png'}")
    chance = 1 - (1 - policy.probs[..., :-1]).prod(0)  # the probability that some slot picks each frame
    return results | {"frames": chosen, "mean score": chance.mean().item()}


if __name__ == "__main__":
    main()
