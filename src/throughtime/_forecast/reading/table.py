"""`read_table`, which runs the stages of this package to turn a file into target columns in time order."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from ..errors import InputError, listed, quote
from ..grid import check_times, count_rows, fill_grid, find_grid
from ..time_step import Step
from .cells import KEY_NAME, check_size, name_words
from .markers import blank_markers
from .numeric import read_numbers
from .reshape import wide_to_long, without_totals
from .series import find_keys, group_rows, tidy_labels
from .source import read_cells
from .targets import choose_targets, column_named
from .timeline import find_timeline


@dataclass(frozen=True)
class Table:
    """The values to forecast, with their times and with how they were found in the file."""

    names: list[str]
    values: np.ndarray  # [rows, columns], one row for each step, oldest first, NaN where missing
    time_name: str = "step"
    times: pd.Index | None = None  # timestamps or numbers
    step: Step | None = None
    notes: list[str] = field(default_factory=list)  # what the user should know about how the file was read
    time_columns: list[str] = field(default_factory=list)
    series_columns: list[str] = field(default_factory=list)
    series: int = 1  # the number of series that the targets come from
    markers: list[str] = field(default_factory=list)  # the numbers that were found to mean "missing"


def read_table(
    path: Path,
    targets: Sequence[str] = (),
    *,
    time: Sequence[str] = (),
    series: Sequence[str] = (),
    missing: Sequence[str] = (),
    decimal: str | None = None,
    dates: str | None = None,
    order: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """Read the `targets` of a file. By default these are all numeric columns except times and row numbers.

    In a long table, each column gives one target for each series. The other arguments are the command's options of the
    same names, except that `decimal` is "." or ",".
    """
    notes: list[str] = []
    frame, headings, separator = read_cells(path, encoding, sheet, notes)
    frame = without_totals(wide_to_long(frame, list(targets), notes, order == "newest-first", "none" in series), notes)
    time = [column_named(frame.columns, name) for name in dict.fromkeys(time)]
    keys = [column_named(frame.columns, name) for name in dict.fromkeys(series) if name != "none"]
    numbers, faults = read_numbers(frame, separator, decimal, missing)
    for name in frame.columns.drop([*numbers, *faults]):
        frame[name] = tidy_labels(frame[name]).astype(object)
    measured = {name: values for name, values in numbers.items() if name not in keys}
    timeline = find_timeline(frame.drop(columns=keys), measured, time, dates, ordered=bool(order))
    keys = keys if series else find_keys(frame, numbers, timeline)
    group = group_rows(frame, keys)

    usual, left_out = _usual_columns(frame, [*numbers, *faults], group, [*timeline.sources, *keys], timeline.others)
    labels = frame[keys].to_numpy()[np.unique(group, return_index=True)[1]].tolist()
    chosen = choose_targets({name: headings.get(name, []) for name in frame.columns}, usual, labels, targets)
    notes += [] if targets else left_out
    for target in chosen:
        if target.column not in numbers:
            raise faults.get(target.column) or InputError(f"{quote(target.column)}: the column is empty, or is text")
    check_size(columns=len(chosen))
    columns = {target.name: pd.Series(numbers[target.column])[group == target.series] for target in chosen}
    markers = [] if "none" in missing else blank_markers(columns, notes)
    if not (filled := [column.dropna().index for column in columns.values() if column.count()]):
        raise InputError(f"no column holds numbers to forecast; name one with --target. {' '.join(left_out)}")

    if timeline.times is None or order:
        grid = count_rows(frame.index, group, backwards=order == "newest-first", typed=not separator)
    else:
        check_times(frame, timeline.times, timeline.name, group, notes)
        grid = find_grid(timeline.times, group, np.concatenate(filled), timeline.name, notes)
    check_size(cells=len(columns) * (grid.positions.max() + 1))
    values, count = fill_grid(grid, list(columns.values()), notes), len({target.series for target in chosen})
    name = timeline.name if grid.step else "step"
    return Table(list(columns), values, name, grid.times, grid.step, notes, [*timeline.sources], keys, count, markers)


def _usual_columns(
    frame: pd.DataFrame, numeric: list[str], group: np.ndarray, used: list[str], bookkeeping: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the columns to forecast if the user names none, and notes on those that are neither these nor `used`."""
    rest = frame.columns.drop(used)
    columns = [name for name in rest if name in numeric and name not in bookkeeping]
    constant = [name for name in columns if group.any() or KEY_NAME.fullmatch(name_words(name))]
    constant = [name for name in constant if frame[name].groupby(group).nunique().max() == 1]
    columns = [name for name in columns if name not in constant] or columns
    reasons = {
        "Left out, as they hold no numbers": [name for name in rest if name not in (*numeric, *bookkeeping)],
        "Left out, as they do not change within a series": [name for name in constant if name not in columns],
        "Taken for times or row numbers, and not forecast": [name for name in rest if name in bookkeeping],
    }
    return columns, [f"{reason}: {listed(names)}." for reason, names in reasons.items() if names]
