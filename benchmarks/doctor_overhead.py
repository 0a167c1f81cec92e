"""What watching costs: 300 updates under `tt.doctor`, against the same loop alone."""

import gc
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from harness import duration, show
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import throughtime as tt

UPDATES, STEPS, BATCH, EPOCH = 300, 32, 16, 30


class OwnCell(nn.Module):
    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.gates, self.units = nn.Linear(inputs + units, 2 * units), units

    def forward(self, x: torch.Tensor, h: torch.Tensor | None) -> torch.Tensor:
        h = x.new_zeros(len(x), self.units) if h is None else h
        keep, new = self.gates(torch.cat([x, h], 1)).chunk(2, 1)
        keep = keep.sigmoid()
        return keep * h + (1 - keep) * new.tanh()


class Model(nn.Module):
    def __init__(self, kind: type, units: int) -> None:
        super().__init__()
        self.rnn, self.head = kind(4, units), nn.Linear(units, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if isinstance(self.rnn, nn.LSTM):
            return self.head(self.rnn(x.transpose(0, 1))[0][-1])
        h = None
        for frame in x.unbind(1):
            h = self.rnn(frame, h)
        return self.head(h)


def script(kind: type, units: int) -> Callable[[], None]:
    """A whole training script: a loader, clipping, Adam, and a validation after each epoch of 30 updates."""

    def run(updates: int = UPDATES, each_epoch: Callable[[], None] = lambda: None) -> None:
        torch.manual_seed(0)
        x = torch.randn(EPOCH * BATCH, STEPS, 4)
        y = x[:, -3:, :1].sum(1)
        model, loader = Model(kind, units), DataLoader(TensorDataset(x, y), BATCH, shuffle=True)
        optimizer = torch.optim.Adam(model.parameters(), 0.003)
        for _ in range(updates // EPOCH):
            model.train()
            for inputs, targets in loader:
                optimizer.zero_grad()
                F.mse_loss(model(inputs), targets).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
            model.eval()
            with torch.no_grad():
                F.mse_loss(model(x[:64]), y[:64])
            each_epoch()

    return run


def time_row(work: str, kind: type, units: int) -> dict[str, str]:
    """The watched run includes the start, the experiments and the report. It lies between two runs of the other."""
    run = script(kind, units)
    run(EPOCH)

    def watched() -> None:
        with tt.doctor(quiet=True) as report:
            run()
        assert (report.faults, report.updates) == ([], UPDATES)
        assert {finding.code for finding in report.findings} <= {"python-loop"}, report

    def seconds(action: Callable[[], None]) -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    before, ours, after = seconds(run), seconds(watched), seconds(run)
    alone = (before + after) / 2
    return {
        "work": f"doctor: {work}, {units} units",
        "ours": duration(ours),
        "peer": f"unwatched {duration(alone)}",
        "ratio": f"{ours / alone:.2f}× the time",
    }


def memory_row() -> dict[str, str]:
    """The doctor copies tensors only in a loop's first iterations. All else is Python objects, which this counts."""
    sizes = []

    def measure() -> None:
        gc.collect()
        sys._clear_type_cache()  # it fills, up to a bound, with the names that torch looks up
        sizes.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    with tt.doctor(quiet=True):
        script(nn.LSTM, 16)(5 * UPDATES, measure)
    tracemalloc.stop()
    return {
        "work": f"doctor: Python memory after {5 * UPDATES:,} updates",
        "ours": f"{sizes[-1] / 1024:.0f} KiB",
        "peer": f"after {UPDATES} updates {sizes[UPDATES // EPOCH - 1] / 1024:.0f} KiB",
        "ratio": f"{sizes[-1] / sizes[UPDATES // EPOCH - 1]:.2f}× the memory",
    }


def rows() -> Iterator[dict[str, str]]:
    yield time_row("nn.LSTM", nn.LSTM, 256)
    yield time_row("nn.LSTM", nn.LSTM, 16)
    yield time_row("loop over nn.GRUCell", nn.GRUCell, 16)
    yield time_row("loop over a cell written by hand", OwnCell, 16)
    yield memory_row()


if __name__ == "__main__":
    show(rows())
