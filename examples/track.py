"""Track an object through a video, trained by reward alone, after Zhang et al. 2017 (arXiv 1701.08936).

Frozen ResNet-18 features, joined with the true box on the first frame and zeros after, feed an LSTM. It moves a box,
which is the mean of a Gaussian. No loss on the box is differentiated: `tt.reinforce` sees only rewards. Unlike the
paper's tracker, this one reads the features around its last box, which lets it learn from a few dozen frames.

    pip install "throughtime[video]"
    python examples/track.py                  # generated clips: about 30 s on one core, IoU about 0.8 on unseen ones
    python examples/track.py --numpy          # the same gradient, computed in NumPy and passed to tt.inject
    python examples/track.py --sequence DIR   # DIR/img/*.jpg and DIR/groundtruth_rect.txt, as in OTB

A sequence is trained on its first third and scored on the rest. The picture goes to out/track.png.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image
from torch import nn
from torch.distributions import Normal
from transformers import ResNetForImageClassification

import throughtime as tt

# Frames are [time, clip, 3, height, width] from 0 to 1.
# Boxes are [time, clip, 4]: centre x, centre y, width and height, as shares of the frame.
STEPS, SAMPLES, MAPS, HIDDEN = 12, 16, 8, 32


def generate_clips(count, size=64):
    """A patterned ellipse that bounces about, and slowly changes size, over a textured background."""

    def texture(cells):
        return F.interpolate(torch.rand(count, 3, cells, cells), size, mode="bicubic")

    time = torch.arange(STEPS).view(-1, 1, 1)
    extent = (0.22 + 0.16 * torch.rand(count, 2)) * (1 + 0.02 * time * (2 * torch.rand(count, 1) - 1))
    heading = 2 * torch.pi * torch.rand(count, 1)
    velocity = (0.06 + 0.06 * torch.rand(count, 1)) * torch.cat([heading.cos(), heading.sin()], 1)
    bounced = ((2 * torch.rand(count, 2) + time * velocity) % 2 - 1).abs()
    centre = extent / 2 + bounced * (1 - extent)

    pixels = (torch.arange(size) + 0.5) / size
    x, y = ((pixels - centre.unsqueeze(3)) / (extent.unsqueeze(3) / 2)).unbind(2)  # -1 to 1 across the object
    x, y = x[:, :, None, None, :], y[:, :, None, :, None]
    colours, stripes = torch.rand(2, count, 3, 1, 1), 4 * torch.randn(2, count, 1, 1, 1)
    pattern = torch.where((stripes[0] * x + stripes[1] * y).sin() > 0, *colours)
    background = 0.5 * texture(4) + 0.3 * texture(10) + 0.2 * texture(32)
    return torch.where(x**2 + y**2 < 1, pattern, background).clamp_(0, 1), torch.cat([centre, extent], 2)


def read_sequence(folder, limit, longest_side=240):
    """One clip from a folder in the OTB layout, whose lines are left, top, width and height in pixels."""
    labels = folder / "groundtruth_rect.txt"
    paths = sorted(path for path in folder.glob("img/*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not paths or not labels.is_file():
        raise SystemExit(f"{folder} must hold groundtruth_rect.txt and a folder img/ of JPEG or PNG frames.")
    try:
        boxes = np.loadtxt(labels.read_text("utf-8-sig").replace(",", " ").splitlines(), np.float32, ndmin=2)
    except ValueError as error:
        raise SystemExit(f"{labels} must have four numbers on each line: {error}") from None
    if boxes.shape != (len(paths), 4) or len(paths) < 6:
        raise SystemExit(
            f"{labels} has {len(boxes)} lines of {boxes.shape[1]} numbers, and img/ has {len(paths)} frames. "
            "It needs at least 6 frames, with one line of four numbers each: remove any frames that have no line."
        )
    if len(bad := np.flatnonzero(~(np.isfinite(boxes).all(1) & (boxes[:, 2:] > 0).all(1))[:limit])):
        raise SystemExit(f"{labels} has no usable box on line {bad[0] + 1}. Stop before it with --frames {bad[0]}.")

    with Image.open(paths[0]) as first:
        original = np.float32(first.size)
    size = [16 * max(1, round(side * longest_side / original.max() / 16)) for side in original]
    frames = np.stack([Image.open(path).convert("RGB").resize(size) for path in paths[:limit]])
    corner, extent = boxes[:limit, :2] - 1, boxes[:limit, 2:]  # OTB counts pixels from 1
    boxes = np.hstack([(corner + extent / 2) / original, extent / original])
    return torch.from_numpy(frames).permute(0, 3, 1, 2)[:, None] / 255, torch.from_numpy(boxes)[:, None]


def extract_features(frames):
    """[time, clip, height / 8, width / 8, 128] from ResNet-18's second stage. Later ones blur position too much."""
    resnet = ResNetForImageClassification.from_pretrained("microsoft/resnet-18").resnet
    cnn = tt.Frozen(nn.Sequential(resnet.embedder, *resnet.encoder.stages[:2]))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    features = cnn((frames - mean).div_(std))  # no graph, so every update can reuse them
    return F.layer_norm(features.movedim(2, -1), [128])


class Follow(nn.Module):
    """One frame: look around the last box, and let the LSTM move it.

    The LSTM sees where each heat map has its centre of mass, in box widths from the last box. Unlike a flattened
    map, that means the same everywhere in the frame, so it carries over to places that training never reached.
    """

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTMCell(2 * MAPS + 4, HIDDEN)
        self.head = nn.Linear(HIDDEN, 4)

    @staticmethod
    def start(x):
        _, first_box = x
        memory = first_box.new_zeros(len(first_box), HIDDEN)
        return first_box, first_box[:, 2:], (memory, memory)

    def forward(self, x, state):
        (heat, hint), (box, first_size, memory) = x, state  # heat is [clip, height, width, maps]
        rows, columns = ((torch.arange(cells) + 0.5) / cells for cells in heat.shape[1:3])
        centre, size = box.chunk(2, 1)
        offsets = (torch.cartesian_prod(rows, columns).flip(1) - centre[:, None]) / size[:, None]  # [clip, cell, 2]
        attention = (heat.flatten(1, 2).mT - offsets.square().sum(2)[:, None]).softmax(2)  # [clip, maps, cell]
        memory = self.lstm(torch.cat([4 * (attention @ offsets).flatten(1), hint], 1), memory)
        move, growth = self.head(memory[0]).chunk(2, 1)
        box = torch.cat([centre + move * size / 2, first_size * (growth / 4).exp()], 1)
        return box, (box, first_size, memory)


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.heat = nn.Linear(128, MAPS)
        self.follow = tt.Cell(Follow(), init=Follow.start)

    def forward(self, features, first_box):
        hint = torch.zeros(*features.shape[:2], 4)
        hint[0] = first_box
        return tt.unroll(self.follow, (self.heat(features), hint))[0]


def closeness(boxes, truth):
    """The reward in the first half of training. Unlike IoU, it guides the box even when there is no overlap."""
    error = np.abs(boxes - truth)
    return -error.mean(-1) - error.max(-1)


def iou(boxes, truth):
    """The reward in the second half of training, and the final score: intersection over union."""
    extent, true_extent = boxes[..., 2:].clip(0), truth[..., 2:]
    reach = (extent + true_extent) / 2 - np.abs(boxes[..., :2] - truth[..., :2])
    shared = reach.clip(0, np.minimum(extent, true_extent)).prod(-1)
    return shared / (extent.prod(-1) + true_extent.prod(-1) - shared)


def loss_by_reinforce(mean, spread, reward):
    # A frame's reward depends on that frame's box alone, hence discount=0.
    return tt.reinforce(Normal(mean, spread), lambda boxes: reward(boxes.numpy()), samples=SAMPLES, discount=0)


def loss_by_numpy(mean, spread, reward):
    """The same gradient as `loss_by_reinforce`, computed in NumPy for every step and passed to `tt.inject`."""

    def gradient(mean):
        boxes = Normal(mean, spread).sample((SAMPLES,)).numpy()  # torch's random numbers, to match reinforce
        rewards = reward(boxes)
        advantage = rewards - (rewards.sum(0) - rewards) / (SAMPLES - 1)
        score = (boxes - mean.numpy()) / spread**2
        return (advantage[..., None] * score).mean(0) / mean.shape[1]

    return tt.inject(mean, gradient, maximize=True)


def draw_batch(features, boxes, count):
    """Random stretches of random clips, with frames left out if there are enough, and half of them backwards."""
    span = min(4 * STEPS, len(boxes))
    times = torch.rand(span, count).argsort(0)[:STEPS].sort(0).values + torch.randint(len(boxes) - span + 1, (count,))
    times = torch.where(torch.rand(count) < 0.5, times, times.flip(0))
    clips = torch.randint(boxes.shape[1], (count,))
    return features[times, clips], boxes[times, clips].numpy()


def train(features, boxes, updates, batch_size, loss_of):
    tracker = Tracker()
    optimizer = torch.optim.Adam(tracker.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, updates, pct_start=0.1, cycle_momentum=False)
    extent = float(boxes[..., 2:].amin(2).mean())
    for update in range(updates):
        x, truth = draw_batch(features, boxes, batch_size)
        reward = closeness if update < updates // 2 else iou
        spread = extent * 0.2 * 0.25 ** (update / updates)
        mean = tracker(x, torch.from_numpy(truth[0]))
        loss = loss_of(mean, spread, lambda drawn, reward=reward, truth=truth: reward(drawn, truth))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(tracker.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if (update + 1) % 100 == 0:
            overlap = iou(mean.detach().numpy(), truth).mean()
            print(f"update {update + 1}, rewarding {reward.__name__}: IoU {overlap:.2f}")
    return tracker


def save_picture(path, frames, truth, predicted):
    """The first few unseen clips, one to a row."""
    rows, (height, width) = min(4, frames.shape[1]), frames.shape[3:]
    figure = Figure(figsize=(12, 0.4 + rows * (2 * height / width + 0.25)), layout="constrained")
    figure.suptitle("Unseen frames: the truth in white, the tracker in red")
    times = np.linspace(0, len(frames) - 1, 6).round().astype(int)
    for (clip, column), axes in np.ndenumerate(figure.subplots(rows, 6, squeeze=False)):
        t = times[column]
        axes.imshow(frames[t, clip].permute(1, 2, 0).numpy(), extent=(0, 1, 1, 0), aspect=height / width)
        for (x, y, w, h), colour in (truth[t, clip], "white"), (predicted[t, clip], "red"):
            axes.add_patch(Rectangle((x - w / 2, y - h / 2), w, h, fill=False, color=colour, linewidth=1.5))
        axes.set_title(f"frame {t}: IoU {iou(predicted[t, clip], truth[t, clip]):.2f}", fontsize=9)
        axes.axis("off")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sequence", type=Path, metavar="DIR", help="a folder in the OTB layout")
    parser.add_argument("--frames", type=int, default=600, help="read at most this many of its frames")
    parser.add_argument("--numpy", action="store_true", help="compute the gradient in NumPy and inject it")
    parser.add_argument("--quick", action="store_true", help="a run of a few seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args(argv)
    if args.frames < 6:
        parser.error(f"--frames must be at least 6, but got {args.frames}")
    torch.manual_seed(args.seed)

    if args.sequence:
        frames, boxes = read_sequence(args.sequence, args.frames, 64 if args.quick else 240)
        seen, unseen, batch_size = np.s_[: len(frames) // 3], np.s_[len(frames) // 3 :], 4
    else:
        frames, boxes = generate_clips(40 if args.quick else 200)
        cut = frames.shape[1] * 4 // 5
        seen, unseen, batch_size = np.s_[:, :cut], np.s_[:, cut:], 16
    features = extract_features(frames)

    loss_of = loss_by_numpy if args.numpy else loss_by_reinforce
    tracker = train(features[seen], boxes[seen], 60 if args.quick else 400, batch_size, loss_of)

    with torch.no_grad():
        predicted = tracker(features[unseen], boxes[unseen][0]).numpy()
    truth = boxes[unseen].numpy()
    score, held = iou(predicted[1:], truth[1:]).mean(), iou(truth[:1], truth[1:]).mean()  # frame 0 was given
    save_picture(args.out / "track.png", frames[unseen], truth, predicted)
    print(f"mean IoU on unseen frames: {score:.3f}; holding the first box: {held:.3f}")
    print(f"saved {args.out / 'track.png'}")
    return {"tracker": float(score), "first box": float(held)}


if __name__ == "__main__":
    main()
