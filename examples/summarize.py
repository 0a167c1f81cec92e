"""Summarise a video by scoring its frames, with no labels, after Zhou et al. 2018 (arXiv 1801.00054).

Frozen ResNet-18 features feed a bidirectional LSTM that gives each frame a chance of being picked. `tt.reinforce`
rewards picks that are diverse and representative, and an ordinary loss keeps the mean score near 0.3.

    pip install "throughtime[video]"
    python examples/summarize.py         # generated videos: about 40 s on one core, reward about 1.8 on unseen ones
    python examples/summarize.py VIDEO   # any file that FFmpeg reads

A file is thinned to at most 128 frames, trained on the even ones and scored on the odd ones. Those resemble their
neighbours, so that is an easier test than a new video. The contact sheet and score curve go to out/summarize.png.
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
from torch.distributions import Bernoulli
from transformers import ResNetForImageClassification

import throughtime as tt

# Frames are [time, video, 3, height, width] from 0 to 1.
SHARE = 0.3  # of the frames that a summary holds
FAR_APART = 20  # frames further apart than this count as different, so that a story may return to a scene


def generate_video(length=48, shots=9, size=48):
    """Shots of very unequal length, each a still or a pan over a texture of its own."""
    cuts = np.sort(np.random.choice(np.arange(1, length), shots - 1, replace=False))
    frames = []
    for duration in np.diff([0, *cuts, length]):
        cells, speed = np.random.randint(2, 12), np.random.choice([0, 0, 1, 4])
        scene = F.interpolate(torch.rand(1, 3, cells, 5 * cells), (size, 5 * size), mode="bicubic")[0]
        scene = (0.6 * scene.round() + 0.4 * torch.rand(3, 1, 1)).clamp(0, 1)
        frames += [scene[:, :, speed * t : speed * t + size] for t in range(duration)]
    return torch.stack(frames)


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
    if len(kept) < 14:
        raise SystemExit(f"{path} has {len(kept)} video frames, but a summary needs at least 14.")
    return torch.from_numpy(np.stack(kept)).permute(0, 3, 1, 2)[:, None] / 255, stride * np.arange(len(kept))


def extract_features(frames):
    """[time, video, 512], of unit length after taking away what all of a video's frames share."""
    resnet = ResNetForImageClassification.from_pretrained("microsoft/resnet-18").resnet
    cnn = tt.Frozen(nn.Sequential(resnet.embedder, *resnet.encoder.stages, resnet.pooler, nn.Flatten()))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    features = cnn((frames - mean).div_(std))  # no history, so every update can reuse them
    return F.normalize(features - features.mean(0), dim=2)


class Scorer(nn.Module):
    def __init__(self, content=32, hidden=32):
        super().__init__()
        self.content = nn.Sequential(nn.Dropout(0.3), nn.Linear(512, content), nn.LayerNorm(content))
        self.lstm = nn.LSTM(content + 1, hidden, bidirectional=True)
        self.head = nn.Linear(2 * hidden, 1, bias=False)
        self.level = nn.Parameter(torch.tensor(SHARE).logit())

    def forward(self, features):
        """Each frame's logit of being picked."""
        # How much a frame differs from the one before means the same in every video; its content does not.
        change = features.diff(dim=0, prepend=torch.zeros_like(features[:1])).norm(dim=2, keepdim=True)
        y, _ = tt.unroll(self.lstm, torch.cat([self.content(features), 4 * change - 2], 2))
        logits = self.head(y).squeeze(2)
        # The sparsity term's gradient keeps flipping sign. With a level of its own to move, it leaves the ranking be.
        return logits - logits.mean(0) + self.level


def make_reward(features):
    """A function from picks [samples, time, video] of 0 and 1 to diversity plus representativeness."""
    x, time = features.transpose(0, 1), torch.arange(len(features))
    distance = torch.cdist(x, x)  # [video, time, time]
    unlike = torch.where((time[:, None] - time).abs() > FAR_APART, 1, distance**2 / 2)  # 1 - cosine

    def reward(picks):
        count = picks.sum(1)
        diversity = torch.einsum("stv,vtu,suv->sv", picks, unlike, picks) / (count * (count - 1)).clamp(min=1)
        nearest_pick = torch.where(picks.transpose(1, 2)[:, :, None] > 0, distance, torch.inf).amin(3)
        return diversity + torch.exp(-nearest_pick.mean(2))

    return reward


def train(features, updates):
    scorer = Scorer()
    optimizer = torch.optim.Adam(scorer.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for update in range(updates):
        # Each of 8 videos loses a random eighth of its frames, so that counting positions does not pay.
        times = torch.rand(len(features), 8).argsort(0)[: len(features) * 7 // 8].sort(0).values
        x = features[times, torch.randint(features.shape[1], (8,))]
        policy = Bernoulli(logits=scorer(x))
        minus_reward = tt.reinforce(policy, make_reward(x), samples=32)
        sparsity = (policy.probs.mean(0) - SHARE).abs().mean()  # without abs, every score would sink to zero
        optimizer.zero_grad()
        (minus_reward + sparsity).backward()
        optimizer.step()
        schedule.step()
        if (update + 1) % 200 == 0:
            print(f"update {update + 1}: reward {-minus_reward.item():.3f}, mean score {policy.probs.mean():.2f}")
    return scorer.eval()


def top(scores, count):
    """Picks of 0 and 1 for the best `count` frames of scores [samples, time, video]."""
    return torch.zeros_like(scores).scatter_(1, scores.topk(count, dim=1).indices, 1)


def save_picture(path, frames, numbers, scores, picks):
    """One video's score curve above a contact sheet of its picks."""
    chosen, columns = picks.nonzero().flatten().tolist(), 7
    rows = math.ceil(len(chosen) / columns)
    sheet_height = rows * (12 / columns * frames.shape[2] / frames.shape[3] + 0.3)
    figure = Figure(figsize=(12, 2.5 + sheet_height), layout="constrained")
    above, below = figure.subfigures(2, height_ratios=[2.5, sheet_height])
    curve = above.subplots()
    curve.plot(numbers, scores, ".-", color="grey", label="score")
    curve.plot(numbers[chosen], scores[chosen], "o", color="red", label="picked")
    curve.set(xlabel="frame", ylim=(-0.05, 1.05))
    curve.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    for place, t in enumerate(chosen):
        axes = below.add_subplot(rows, columns, place + 1)
        axes.imshow(frames[t].permute(1, 2, 0).numpy())
        axes.set_title(f"frame {numbers[t]}", fontsize=9)
        axes.axis("off")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", nargs="?", type=Path, help="a video file; without one, videos are generated")
    parser.add_argument("--quick", action="store_true", help="a run of a few seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)

    if args.video:
        frames, numbers = read_video(args.video, longest_side=64 if args.quick else 160)
        seen, unseen, numbers = np.s_[::2], np.s_[1::2], numbers[1::2]
    else:
        frames = torch.stack([generate_video() for _ in range(10 if args.quick else 80)], 1)
        cut = frames.shape[1] * 4 // 5
        seen, unseen, numbers = np.s_[:, :cut], np.s_[:, cut:], np.arange(len(frames))
    features = extract_features(frames)

    scorer = train(features[seen], 100 if args.quick else 600)

    with torch.no_grad():
        logits = scorer(features[unseen])
    reward, count = make_reward(features[unseen]), round(SHARE * len(logits))
    picks, evenly = top(logits[None], count), torch.zeros(1, *logits.shape)
    evenly[:, ((torch.arange(count) + 0.5) * len(logits) / count).long()] = 1
    rivals = {"scorer": picks, "random picks": top(torch.rand(200, *logits.shape), count), "evenly spaced": evenly}
    results = {name: reward(choice).mean().item() for name, choice in rivals.items()}
    save_picture(args.out / "summarize.png", frames[unseen][:, 0], numbers, logits[:, 0].sigmoid(), picks[0, :, 0])
    print(f"reward for {count} of {len(logits)} unseen frames:", "; ".join(f"{k} {v:.3f}" for k, v in results.items()))
    print(f"mean score {logits.sigmoid().mean():.2f}; saved {args.out / 'summarize.png'}")
    return results | {"mean score": logits.sigmoid().mean().item()}


if __name__ == "__main__":
    main()
