"""Predict and then learn at every step of a stream with tt.OnlineLearner, and compare gradient windows.

    python examples/online_forecast.py
    python examples/online_forecast.py prices.csv --target close

The generated stream's target depends on the input 8 steps back, by a rule that keeps drifting. Its 100,000 steps take
about 3 s on one CPU core once the kernels are compiled. Over the second half, window 10 reaches a mean squared error
of 0.034 and window 1 of 0.83, where predicting zero scores 0.83 too.

A second task asks for a marked value 24 steps after it came, 4,000 times, and takes about 3 s more. Window 10 stays at
an error of 1.0. Window 100 and `tt.RealTime()`, the gradient of the whole history, both reach 0.01 to 0.06 with most
seeds. Here the long window is the cheaper of the two, as it goes back only from the few steps that have a label.

With a CSV file (a header, oldest row first), all its numeric columns predict the target's next value.
"""

import argparse
import math
import time
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import nn

import throughtime as tt

LAG, UNITS, WINDOWS = 8, 32, (1, 10)
PERIOD = 40_000  # steps after which the drifting rule repeats
LEAST_ROWS = 30
GAP, RECALL_UNITS = 24, 12
RECALL_WINDOWS = {"window 10": 10, "window 100": 100, "RealTime": tt.RealTime()}


def drifting(steps):
    """Return noise, and a target that is a nonlinear function of the noise `LAG` steps ago. The function drifts."""
    noise = torch.rand(steps + LAG, 1) * 2 - 1
    then, bend = noise[:steps], torch.sin(torch.arange(steps)[:, None] * (2 * math.pi / PERIOD))
    return noise[LAG:] * 3**0.5, 1.4 * then + 0.85 * bend * torch.cos(math.pi * then)


def from_file(path, target, missing, decimal):
    """Return the rows as inputs, and the target's next change as labels. Both are scaled using past rows only."""
    with open(path, encoding="utf-8-sig") as file:
        separator = max(",;\t", key=file.readline().count)
    table = pd.read_csv(path, sep=separator, decimal=decimal, na_values=missing, encoding="utf-8-sig")
    table = table.select_dtypes("number").dropna(axis=1, how="all").astype(float)
    target = table.columns[-1] if target is None and len(table.columns) else target
    if target not in table:
        raise ValueError(f"no numeric column {target!r} among {list(table.columns)}; see --target and --decimal")
    table = table.where(table.abs() < math.inf)
    change = table[target].diff()
    spread = (change**2).expanding(5).mean() ** 0.5
    y = change.shift(-1) / spread.where(spread > 0)
    # A gap in the target stays NaN, and the learner skips it. Gaps in other columns count as their mean.
    x = ((table - table.expanding().mean()) / table.expanding().std()).fillna(0).where(table[target].notna(), axis=0)
    if y[len(y) // 2 :].count() < LEAST_ROWS // 2:
        raise ValueError(f"{target!r} needs about {LEAST_ROWS} rows that follow one another, and must vary")
    x = pd.concat([x, (change / spread).fillna(0)], axis=1)
    return (torch.tensor(part.to_numpy("float32")).view(len(table), -1) for part in (x, y))


def run(x, y, window, lr, seed):
    """Return each step's squared error, from before its label was seen, and the seconds per update."""
    torch.manual_seed(seed)
    learner = tt.OnlineLearner(nn.LSTM(x.shape[1], UNITS), nn.Linear(UNITS, 1), window=window, lr=lr)
    return timed(learner, x[:, None], y[:, None])  # a batch of one stream


def timed(learner, x, y):
    first = learner.learn(x[:1], y[:1])  # loads the compiled loop, which is not to be timed
    began = time.perf_counter()
    predictions = torch.cat([first, learner.learn(x[1:], y[1:])])
    return (predictions - y).square().flatten(), (time.perf_counter() - began) / (len(x) - 1)


def marked_values(recalls):
    """Return the recall task. Its inputs are noise, a flag that marks one value, and a flag that asks for it.

    The question comes `GAP` steps after the mark. Only that step has a label, and the other labels are NaN.
    """
    x, y = torch.zeros(recalls, GAP + 1, 1, 3), torch.full((recalls, GAP + 1, 1, 1), math.nan)
    x[..., 0], x[:, 0, :, 1], x[:, -1, :, 2] = torch.randn(recalls, GAP + 1, 1), 1, 1
    y[:, -1] = x[:, 0, :, :1]
    return x.flatten(0, 1), y.flatten(0, 1)


def run_recall(x, y, window, seed):
    """Each recall's squared error, and the seconds that a step took."""
    torch.manual_seed(seed)
    lstm = nn.LSTM(3, RECALL_UNITS)
    with torch.no_grad():
        lstm.bias_ih_l0[RECALL_UNITS : 2 * RECALL_UNITS] = 3  # the forget gates start open
    errors, seconds = timed(tt.OnlineLearner(lstm, nn.Linear(RECALL_UNITS, 1), window=window, lr=0.01), x, y)
    return errors[GAP :: GAP + 1], seconds


def recall(recalls, seed, path):
    """Compare a window that is too short, one that is long enough, and the whole history."""
    torch.manual_seed(seed)
    (x, y), scores = marked_values(recalls), {}
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 1])
    print(f"mean squared error of the last tenth of {recalls:,} recalls over {GAP} steps")
    for (name, window), color in zip(RECALL_WINDOWS.items(), ("C1", "C2", "C3"), strict=True):
        errors, seconds = run_recall(x, y, window, seed)
        score = scores[f"recall, {name}"] = errors[-recalls // 10 :].mean().item()
        print(f"  {name:10}  {score:.4f}  {seconds * 1e6:5.1f} µs a step")
        smooth = pd.Series(errors.numpy()).rolling(recalls // 25).mean()
        left.plot(range(GAP, len(x), GAP + 1), smooth, label=name, color=color)
        right.bar(name.replace(" ", "\n"), seconds * 1e6, color=color)
    left.set(xlabel="step", ylabel="squared error of a recall, moving mean", yscale="log")
    left.legend()
    right.set(ylabel="µs for a step")
    figure.savefig(path)
    print(f"wrote {path}")
    return scores


def plot(errors, seconds, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[4, 1])
    span = max(4, len(next(iter(errors.values()))) // 50)
    styles = {"color": "C0"}, {"color": "C1"}, {"color": "0.8", "linewidth": 5, "zorder": 1}  # the last is the baseline
    for (name, error), style in zip(errors.items(), styles, strict=True):
        left.plot(pd.Series(error.numpy()).rolling(span, min_periods=span // 2).mean(), label=name, **style)
    left.set(xlabel="step", ylabel="squared error, moving mean", yscale="log")
    left.legend()
    right.bar(list(seconds), [each * 1e6 for each in seconds.values()], color=["C0", "C1"])
    right.set(ylabel="µs for a step and its update")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"wrote {path}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="a CSV file; without one, a generated stream")
    parser.add_argument("--target", help="the column to predict (default: the last numeric one)")
    parser.add_argument("--missing", action="append", help="a cell that means no value, such as -200")
    parser.add_argument("--decimal", choices=".,", default=".", help="the file's decimal mark")
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="a shorter generated stream")
    parser.add_argument("--out", type=Path, default=Path("out/online_forecast"), help="the folder for the plots")
    args = parser.parse_args(argv)

    torch.manual_seed(args.seed)
    if args.file is None:
        (x, y), baseline = drifting(60_000 if args.quick else 100_000), "zero"
    else:
        try:
            (x, y), baseline = from_file(args.file, args.target, args.missing, args.decimal), "last value"
        except (OSError, ValueError) as error:
            parser.error(f"{args.file}: {error}")

    errors, seconds = {}, {}
    for window in WINDOWS:
        errors[f"window {window}"], seconds[f"window {window}"] = run(x, y, window, args.lr, args.seed)
    errors[baseline] = y.square().flatten()
    scores = {name: error[len(x) // 2 :].nanmean().item() for name, error in errors.items()}
    print(f"mean squared error over the second half of {len(x):,} steps")
    for name, score in scores.items():
        print(f"  {name:10}  {score:.4f}" + (f"  {seconds[name] * 1e6:5.1f} µs a step" if name in seconds else ""))
    plot(errors, seconds, args.out / "errors.png")
    if args.file is None:
        scores |= recall(4000, args.seed, args.out / "recall.png")
    return scores


if __name__ == "__main__":
    main()
