"""`throughtime forecast`: its options, its steps and what it prints."""

from __future__ import annotations

import argparse
import json
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._forecast.errors import InputError, listed, printable

if TYPE_CHECKING:
    from .._forecast.reading.table import Table
    from .._forecast.saved import Trained

GENERATED_ROWS = 12_000
_LABELS = {"model": "LSTM", "last_value": "last value", "seasonal": "seasonal"}


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "forecast",
        help="train an LSTM on a table and forecast past its end",
        description="Train a stateful LSTM on a table by truncated BPTT, and test it against two baselines.",
        epilog="Limits: 50 MB, 1,000,000 lines, 1,000 columns, 5,000,000 cells, a horizon of 2,000. "
        "Exit status 2: the file or an option cannot be used.",
    )
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="a CSV, TSV or text table (default: a Mackey-Glass series)")
    add("--target", action="append", default=[], metavar="COL", help="a column to forecast (default: all numeric ones)")
    add("--horizon", type=_positive, metavar="H", help="rows to forecast ahead (default: 24; fewer for a short table)")
    add("--split", type=_split, metavar="TRAIN,VAL,TEST", help="rows in each part (default: 70%%, 10%% and 20%%)")
    add("--out", type=Path, metavar="DIR", help="write forecast.csv, forecast.png and model.pt here")
    add("--model", type=Path, metavar="PATH", help="use a saved model.pt, or its folder, and do not train")
    add("--json", action="store_true", help="print only the results, as JSON")
    add("--missing", action="append", default=[], metavar="VALUE", help="a cell that means no value, such as -200")
    add("--decimal", choices=["point", "comma"], help="the decimal mark, where the file is ambiguous")
    add("--dates", choices=["dmy", "mdy", "ymd"], help="the order of a date's parts, where the file is ambiguous")
    add("--season", type=_positive, metavar="ROWS", help="the length of a season (default: found in the training part)")
    add("--seed", type=_seed, default=0, help="default: 0")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    try:
        result = _forecast(args)
    except InputError as error:
        print(printable(f"throughtime forecast: {error}"), file=sys.stderr)
        return 2
    if args.json:
        print(json.dumps(result, allow_nan=False))
    else:
        _show(result)
    return 0


def _forecast(args: argparse.Namespace) -> dict[str, Any]:
    from dataclasses import replace

    from .._forecast import outputs, pipeline, protocol, saved, spacing

    began = time.perf_counter()
    trained = saved.load(args.model) if args.model else None
    table = _table(args, trained)
    split = protocol.Split(*args.split) if args.split else None
    if trained:
        horizon = args.horizon or trained.model.horizon
        if horizon > trained.model.horizon:
            raise InputError(f"the model forecasts {trained.model.horizon} rows, not {horizon}; train a new one")
        trained = replace(trained, season=args.season or trained.season)
        split = pipeline.split_for_saved(trained, table, split, horizon)
    else:
        split, horizon = protocol.plan(len(table.values), split, args.horizon)
        table = pipeline.usable(table, split, chosen=bool(args.target))
    if split and args.season and args.season > split.train:
        raise InputError(f"--season {args.season} is longer than the training part, which has {split.train:,} rows")
    if args.out:
        outputs.prepare_folder(args.out, args.file)

    notes = table.notes + spacing.gap_notes(table.times)
    if trained and split and (len(table.values), split) != (trained.rows, trained.split):
        notes.append("The model was trained on other rows. The test error holds only if the test part is new to it.")
    if not args.json:
        _say(f"{args.file or 'A generated Mackey-Glass series'}: {len(table.values):,} rows of {listed(table.names)}")
    for note in notes:
        _say(f"Note: {note}", stream=sys.stderr if args.json else sys.stdout)
    if trained is None:
        assert split is not None
        with _Progress(shown=not args.json) as progress:
            trained = pipeline.fit(table, split, horizon, args.season, args.seed, args.missing, progress.update)
    evaluation = pipeline.evaluate(trained, table, split, horizon) if split else None
    files = outputs.write(args.out, trained, table, horizon, evaluation) if args.out else []
    if not args.json:
        _say(f"Done in {time.perf_counter() - began:.1f} s.")
    return {
        "test": evaluation and evaluation.test._asdict(),
        "baselines": evaluation and {name: score._asdict() for name, score in evaluation.baselines.items()},
        "best": evaluation and evaluation.winner,
        "targets": table.names,
        "rows": len(table.values),
        "split": split and split._asdict(),
        "horizon": horizon,
        "season": trained.season,
        "notes": notes,
        "files": [str(path) for path in files],
    }


def _table(args: argparse.Namespace, trained: Trained | None) -> Table:
    from .._forecast.reading.table import read_table
    from .._forecast.synthetic import mackey_glass

    if trained and args.target and {n.casefold() for n in args.target} != {n.casefold() for n in trained.names}:
        raise InputError(f"the model forecasts {listed(trained.names)}; leave out --target")
    targets = trained.names if trained else args.target
    if args.file is None:
        table = mackey_glass(GENERATED_ROWS, args.seed)
        if targets and [name.casefold() for name in targets] != table.names:
            raise InputError(f"give the FILE that holds {listed(targets)}")
        return table
    decimal = {"point": ".", "comma": ","}.get(args.decimal)
    missing = args.missing + (trained.missing if trained else [])
    return read_table(args.file, targets, missing=missing, decimal=decimal, dates=args.dates)


class _Progress:
    """A bar on a terminal. In a log, a line for each quarter of the work."""

    def __init__(self, shown: bool) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn

        columns = ("Training", BarColumn(), TaskProgressColumn(), "{task.description}")
        self.bar = Progress(*columns, console=Console(stderr=True))
        self.task = self.bar.add_task("", total=1.0)
        self.live = shown and self.bar.console.is_interactive
        self.logged = shown and not self.live
        self.quarters = 0

    def __enter__(self) -> _Progress:
        if self.live:
            self.bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.live:
            self.bar.stop()

    def update(self, done: float, error: float) -> None:
        description = f"best validation MSE {error:.4g}"
        self.bar.update(self.task, completed=done, description=description)
        if self.logged and int(4 * done) > self.quarters:
            self.quarters = int(4 * done)
            _say(f"Training {done:4.0%}, {description}", sys.stderr)


def _show(result: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    if result["test"] is None:
        _say("The table has too few values to test the model on.")
    else:
        scores, best = {"model": result["test"], **result["baselines"]}, result["best"]
        parts = ", ".join(f"{rows:,} {part}" for part, rows in result["split"].items())
        _say(f"\nTest error over a horizon of {result['horizon']}, in standardised units (rows: {parts})")
        table = Table("", Column("MSE", justify="right"), Column("MAE", justify="right"), box=box.SIMPLE_HEAD)
        for name, score in scores.items():
            label = _LABELS[name] + (f" (period {result['season']})" if name == "seasonal" else "")
            table.add_row(label, f"{score['mse']:#.4g}", f"{score['mae']:#.4g}", style="bold" if name == best else "")
        Console().print(table)
        if best == "model":
            rival = min(result["baselines"], key=lambda name: scores[name]["mse"])
            share = 100 * scores["model"]["mse"] / scores[rival]["mse"]
            _say(f"The LSTM wins: its MSE is {share:.3g}% of the better baseline's ({_LABELS[rival]}).")
        else:
            _say(f"The {_LABELS[best]} baseline wins: on this table the LSTM does not beat it.")
    _say(f"Wrote {', '.join(result['files'])}" if result["files"] else "Pass --out DIR to get the forecast and a plot.")


def _say(text: str, stream: Any = None) -> None:
    """Print text that may come from a file: as it is, not as markup, and whatever the stream's encoding."""
    stream = stream or sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    text = "\n" * text.startswith("\n") + printable(text.lstrip("\n"))
    print(text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of rows, 1 or more")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2^63 - 1")
    return int(text)


def _split(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r" *\d+ *, *\d+ *, *\d+ *", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not three numbers of rows, such as 8640,2880,2880")
    return tuple(map(int, text.split(",")))
