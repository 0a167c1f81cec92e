"""Runs the benchmarks one after another, and writes their tables and the chart into docs/benchmarks.md.

Each benchmark runs in several processes. A row is that of the process with the median ratio, followed by the range.

Run: python benchmarks/run.py [names of benchmarks, as in NAMES]
"""

import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs/benchmarks.md"
NAMES = (
    "training",
    "cells",
    "fused",
    "online",
    "realtime",
    "windows",
    "layers",
    "serving",
    "memory",
    "doctor_overhead",
)
PROCESSES = int(os.environ.get("PROCESSES", "3"))
# With these, glibc keeps freed memory. Otherwise nn.LSTM spends a large and varying share of its time on page faults.
WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32 - 1)}

# The chart's label for each row of the table "training".
CHARTED = ["LSTM and a bucket model of a river", "Recurrent PPO update", "snnTorch 784-1000-10"]
CHARTED += ["Dreamer world model", "Seq2seq with attention"]


def machine():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "numba", "jax", "equinox"))
    return (
        f"Measured on {named[1] if named else platform.machine()} ({torch.backends.cpu.get_cpu_capability()}, "
        f"{os.cpu_count()} cores, {torch.get_num_threads()} threads), {platform.system()}, "
        f"Python {platform.python_version()}, {versions}."
    )


def section(name):
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def ratio_of(row):
    """The number that the row's fourth cell starts with, if any."""
    found = re.match(r"[\d.]+", row.split("|")[4].strip())
    return found and found[0]


def printed_by(name, **environment):
    command = [sys.executable, HERE / f"{name}.py"]
    return subprocess.check_output(command, encoding="utf-8", env=os.environ | environment).splitlines()


def measure(name):
    """The lines of a benchmark's table."""
    if name == "memory":  # it starts processes of its own, and its figures would count the memory that is kept
        return printed_by(name)
    if PROCESSES == 1:
        return printed_by(name, **WARM_ALLOCATOR)
    (head, *_), (rule, *_), *rows = zip(*(printed_by(name, **WARM_ALLOCATOR) for _ in range(PROCESSES)), strict=True)
    table = [f"{head} Range |", f"{rule}---|"]
    for versions in rows:
        ordered = sorted(versions, key=lambda row: float(ratio_of(row) or 0))
        spread = f"{ratio_of(ordered[0])} to {ratio_of(ordered[-1])}" if ratio_of(ordered[0]) else ""
        table.append(f"{ordered[len(ordered) // 2]} {spread} |")
    return table


def chart(table):
    ratios = [float(ratio_of(row)) for row in table.splitlines()[2:]]
    figure = Figure(figsize=(7.5, 2.6), layout="constrained")
    ax = figure.subplots()
    ax.bar_label(ax.barh(CHARTED, ratios, color="#2a6f97"), [f"{ratio:.1f}×" for ratio in ratios], padding=3)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xlim=(0, 1.1 * max(ratios)), xlabel="a whole training step with tt.compile: times as fast, on a CPU")
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_name("speed.png"), dpi=110)


def main(names):
    for name in names:
        table = "\n".join(measure(name))
        print(table, flush=True)
        text = f"\n{table}\n\n{machine()}\n\n"
        PAGE.write_text(section(name).sub(lambda _, text=text: text, PAGE.read_text("utf-8"), count=1), "utf-8")
        if name == "training":
            chart(table)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"No benchmark is called {sorted(unknown)}. Choose from {NAMES}.")
    main(sys.argv[1:] or NAMES)
