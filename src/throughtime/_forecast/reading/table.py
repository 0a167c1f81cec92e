"""`read_table`, which runs the stages of this package to turn a file into target columns in time order."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from ..errors import InputError, exact, listed
from . import text
from .cells import KEY_NAME, holds_dates, name_words
from .dates import NO_END
from .layout import find_table
from .numeric import NumberReader, likely_marker
from .reshape import wide_to_long, without_totals
from .series import find_keys, group_rows, place_rows, tidy_labels
from .source import read_rows
from .staggered import align_rounds
from .targets import choose_targets, column_named
from .timeline import find_timeline


@dataclass(frozen=True)
class Table:
    """The values to forecast, with their times and with how they were found in the file."""

    names: list[str]
    values: np.ndarray  # [rows, columns], oldest first, NaN where missing
    time_name: str = "step"
    times: pd.Index | None = None  # timestamps or numbers
    notes: list[str] = field(default_factory=list)  # what the user should know about how the file was read
    time_columns: list[str] = field(default_factory=list)
    series_columns: list[str] = field(default_factory=list)
    series: int = 1  # the number of series that the targets come from


def read_table(
    path: Path,
    targets: Sequence[str] = (),
    *,
    time: Sequence[str] = (),
    series: Sequence[str] = (),
    missing: Sequence[str] = (),
    decimal: str | None = None,
    dates: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """Read the `targets` of a file. By default these are all numeric columns except times and row numbers.

    In a long table, each column gives one target for each series. The other arguments are the command's options of the
    same names, except that `decimal` is "." or ",".
    """
    notes: list[str] = []
    try:
        rows, separator = read_rows(path, encoding, sheet, notes)
        frame, headings = find_table(rows, separator, notes)
        del rows
        unfolded = wide_to_long(frame, list(targets), notes)
        frame = without_totals(frame if unfolded is None else unfolded, notes)
        reader = NumberReader(frame, separator, decimal, missing)
        time, series = ([column_named(frame, name) for name in dict.fromkeys(names)] for names in (time, series))
        table = _build_table(frame, headings, reader, targets, time, series, dates, notes, trim=unfolded is not None)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if absent := int(np.isnan(table.values).sum()):
        notes.append(f"{absent:,} of {table.values.size:,} values are missing; training and scores ignore them.")
    suspects: dict[float, list[str]] = {}
    for name, column in zip(table.names, table.values.T, strict=True):
        if (marker := likely_marker(column)) is not None:
            suspects.setdefault(marker, []).append(name)
    for marker, where in list(suspects.items())[:3]:
        mark = exact(marker)
        notes.append(f"{mark} looks like a mark for missing values in {listed(where)}; if so, pass --missing={mark}")
    return table


def _build_table(
    frame: pd.DataFrame,
    headings: dict[str, list[str]],
    reader: NumberReader,
    wanted: Sequence[str],
    time: list[str],
    keys: list[str],
    dates: str | None,
    notes: list[str],
    *,
    trim: bool,
) -> Table:
    """Find the time, the series and the targets among the cells of `frame`, and put the values in time order.

    `time` and `keys` are the columns from --time and --series. With `trim`, empty rows at either end are dropped.
    """
    dated = [name for name in frame.columns if holds_dates(frame[name])]
    numeric = [name for name in reader.numeric if name not in dated]
    numbers = {}
    for name in numeric:
        with contextlib.suppress(InputError):  # raised again if the column is a target
            numbers[name] = reader.read(frame[name])
    for name in frame.columns.difference([*numeric, *dated]):
        frame[name] = tidy_labels(frame[name]).to_numpy()
    timeline = find_timeline(
        frame.drop(columns=keys), {n: v for n, v in numbers.items() if n not in keys}, time, dates, notes
    )
    keys = keys or find_keys(frame, numbers, timeline, notes)
    group = group_rows(frame, keys)
    timeline = timeline._replace(times=align_rounds(group, timeline.times, notes))
    position = place_rows(frame, timeline, group, notes)

    reserved = {*timeline.sources, *timeline.others, *keys}
    columns = [name for name in numeric if name not in reserved]
    constant = [name for name in columns if group.any() or KEY_NAME.fullmatch(name_words(name))]
    constant = [name for name in constant if frame[name].groupby(group).nunique().max() == 1]
    columns = [name for name in columns if name not in constant] or columns
    series = frame[keys].to_numpy()[np.unique(group, return_index=True)[1]].tolist()
    targets = choose_targets(frame, headings, columns, series, wanted)
    if not wanted:
        others = [name for name in frame.columns if name not in numeric and name not in reserved]
        if not targets:
            found = f" (no numbers in {listed(others)})" if others else ""
            raise InputError(f"no column holds numbers other than times and row numbers{found}; name one with --target")
        counters = [name for name in numeric if name in timeline.others and name not in (*timeline.sources, *keys)]
        for reason, names in (
            ("Left out, as they hold no numbers", others),
            ("Left out, as they do not change within a series", [name for name in constant if name not in columns]),
            ("Taken for times or row numbers, and not forecast", counters),
        ):
            notes += [f"{reason}: {listed(names)}."] if names else []

    used = np.isin(group, [target.series for target in targets])
    _, first, position[used] = np.unique(position[used], return_index=True, return_inverse=True)
    if len(targets) > text.MAX_COLUMNS or len(targets) * len(first) > text.MAX_CELLS:
        raise InputError(f"{len(targets):,} targets of {len(first):,} rows are over the limit; pick some with --target")
    values = np.full((len(first), len(targets)), np.nan)
    for index, (_, name, number, _) in enumerate(targets):
        numbers[name] = numbers[name] if name in numbers else reader.read(frame[name])
        values[position[group == number], index] = numbers[name][group == number]
    notes += [reader.remarks[target.column] for target in targets if target.column in reader.remarks][:1]
    times = None if timeline.times is None else timeline.times[used][first]

    kept = slice(None)
    if trim and len(known := np.flatnonzero(~np.isnan(values).all(axis=1))):  # a wide table may list future periods
        kept = slice(known[0], known[-1] + 1)
    elif times is None and len(values) > 8 and _is_total(values):
        kept = slice(-1)
        notes.append("The last row is the sum of the others, and was left out as a total.")
    # A year with no month, or 9999-12-31 for "no end", can order the rows, but cannot give future times.
    if times is not None and (times.duplicated().mean() > 1 / 3 or getattr(times[-1], "year", 0) == NO_END):
        times = None
    name, times = ("step", None) if times is None else (timeline.name, times[kept])
    count = len({target.series for target in targets})
    return Table([target.name for target in targets], values[kept], name, times, notes, timeline.sources, keys, count)


def _is_total(values: np.ndarray) -> bool:
    """Whether the last row is the sum of the others."""
    sums = np.nansum(values[:-1], axis=0)
    return bool(np.allclose(values[-1], sums, rtol=1e-3) and (sums > 2 * np.nan_to_num(values[:-1]).max(axis=0)).all())
