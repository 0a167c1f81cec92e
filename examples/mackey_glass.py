"""Predict the chaotic Mackey-Glass series 15 steps ahead with four stacked LSTMCells, by truncated BPTT.

    python examples/mackey_glass.py

Takes about 11 s on two CPU cores once the kernels are compiled, and reaches a test NRMSE of about 0.012.
Copying the input scores 1.62, and the LSTM of this shape in Voelker et al. 2019 scores 0.0587.

The training loop never touches the recurrent state. `tt.Stateful` carries it from one update to the next, detaches it
at each `backward()`, and runs the four cells as one fused kernel.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import throughtime as tt

AHEAD = 15
UNITS = 25
SEGMENT = 50  # steps between updates
# The score includes the first steps of each series, where the state is still zero. If the model saw such steps only
# once in an epoch, they would cause nearly all of its error. So the first segment is trained on again after this many
# others. Those steps can be learnt well because all series of this task begin near one point of the attractor.
REHEARSE_EVERY = 10


def mackey_glass(count, length, seed, tau=17, beta=0.2, gamma=0.1, substeps=10, washout=100):
    """Return `[length, count, 1]` samples at whole t of dx/dt = beta x(t - tau) / (1 + x(t - tau)^10) - gamma x(t)."""
    delay = tau * substeps
    x = np.empty((delay + (washout + length) * substeps, count))
    x[:delay] = np.random.default_rng(seed).uniform(1.1, 1.3, (delay, count))
    x[delay] = 1.2
    for t in range(delay, len(x) - 1):
        x[t + 1] = x[t] + (beta * x[t - delay] / (1 + x[t - delay] ** 10) - gamma * x[t]) / substeps
    series = np.tanh(x[::substeps][-length:] - 1)
    return torch.tensor(series - series.mean(), dtype=torch.float32)[..., None]


def nrmse(prediction, target):
    return ((prediction - target).square().mean() / target.square().mean()).sqrt().item()


def make_cells():
    cells = [nn.LSTMCell(size, UNITS) for size in (1, UNITS, UNITS, UNITS)]
    for cell in cells:  # with torch's small default weights, the signal fades on its way through four layers
        nn.init.normal_(cell.weight_ih, std=1.5 * cell.input_size**-0.5)
    return cells


def plot(prediction, target, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    above.plot(target, color="0.7", linewidth=4, label=f"{AHEAD} steps ahead")
    above.plot(prediction, linewidth=1, label="predicted")
    below.plot(prediction - target, linewidth=1)
    below.set(xlabel="step of a test series", ylabel="error")
    figure.legend(loc="outside upper right", ncols=2)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"wrote {path}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="short series and few updates")
    parser.add_argument("--out", type=Path, default=Path("out/mackey_glass"), help="the folder for the plot")
    args = parser.parse_args(argv)
    if args.epochs < 1 or args.seed < 0:
        parser.error("--epochs must be at least 1, and --seed at least 0")
    length, epochs = (500, 8) if args.quick else (5000, args.epochs)
    began = time.perf_counter()

    series = mackey_glass(32 + 64, length + AHEAD, args.seed)
    series = series / series[:, :32].std()  # NRMSE does not depend on the unit
    train = series[:-AHEAD, :32], series[AHEAD:, :32]
    test_input, test_target = series[:-AHEAD, 32:], series[AHEAD:, 32:]

    torch.manual_seed(args.seed)
    model = nn.Sequential(tt.Stateful(make_cells()), nn.Linear(UNITS, 1))
    segments = tt.split(train, SEGMENT, dim=0)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    updates = epochs * (len(segments) + len(segments) // REHEARSE_EVERY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=updates, pct_start=0.1)

    def update(x, y):
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        schedule.step()
        return loss.item()

    for epoch in range(1, epochs + 1):
        tt.reset(model)  # the series start again
        total = 0.0
        for done, (x, y) in enumerate(segments, 1):
            total += update(x, y)
            if done % REHEARSE_EVERY == 0:
                with tt.fresh(model):  # start from a zero state, and get the current state back afterwards
                    update(*segments[0])
        print(f"epoch {epoch}  training NRMSE {(total / len(segments)) ** 0.5:.4f}")

    with torch.no_grad(), tt.fresh(model):
        prediction = model(test_input)
    error, copying = nrmse(prediction, test_target), nrmse(test_input, test_target)
    print(f"test NRMSE {error:.4f}  (copying the input: {copying:.2f})  in {time.perf_counter() - began:.1f} s")
    plot(prediction[:400, 0, 0], test_target[:400, 0, 0], args.out / "prediction.png")
    return error


if __name__ == "__main__":
    main()
