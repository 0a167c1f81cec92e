"""Separate the series of a long table, and put their rows in time order.

A key is a column that says which series a row belongs to, such as a ticker symbol.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from ..errors import InputError, listed, quote
from .cells import KEY_NAME, comparable, name_words
from .staggered import are_staggered_series
from .time_columns import units_named
from .timeline import Timeline

_MAX_KEYS = 12


def find_keys(frame: pd.DataFrame, numbers: dict[str, np.ndarray], timeline: Timeline, notes: list[str]) -> list[str]:
    """Return the fewest keys such that no time repeats within a series, or none if the table is one series."""
    named = [name for name in frame.columns if KEY_NAME.fullmatch(name_words(name)) and name not in timeline.sources]
    free = [name for name in frame.columns if name in named or name not in (*timeline.sources, *timeline.others)]
    labels = [name for name in free if name in named or not (name in numbers or units_named(name))]
    labels = sorted((name for name in labels if 1 < frame[name].nunique() <= len(frame) / 2), key=numbers.__contains__)
    time = np.arange(len(frame)) if timeline.times is None else pd.factorize(timeline.times, sort=True)[0]
    repeated = 1 - (time.max() + 1) / len(time)
    measured = [numbers[name] for name in free if name in numbers and name not in named]
    if repeated <= max(2.5 / len(time), 0.05):
        if keys := _keys_of_distinct_times(frame, labels, named, timeline.times, measured):
            return keys
        if hints := [name for name in labels if name in named or timeline.times is None]:
            notes.append(f"The rows were read as one series; if {quote(hints[0])} tells several apart, pass --series.")
        return []
    most = np.bincount(time).max()
    counts = [name for name in free if name not in labels and name in numbers and not (numbers[name] % 1 != 0).any()]
    keys = [*labels, *(name for name in counts if 1 < frame[name].nunique() <= most)][:_MAX_KEYS]
    if keys and _separates(group_rows(frame, keys), time):
        keys = _fewest(frame, keys, lambda fewer: _separates(fewer, time))
        # A series has a row at nearly every time of its span. A label such as a customer or the weather does not.
        spans = pd.Series(time).groupby(group := group_rows(frame, keys)).agg(["min", "max"])
        density = len(frame) / (spans["max"] - spans["min"] + 1).sum()
        labelled = set(keys) <= set(labels)
        dense = density >= (0.5 if labelled else 0.9)
        if dense or set(keys) <= set(named) or are_staggered_series(group, timeline.times, []):
            return keys
        if labelled:
            raise InputError(
                f"{_describe_repeats(frame, timeline)}; if {listed(keys)} tells series apart, pass --series for each"
            )
    if repeated > 0.1 and 0 < (np.diff(time) < 0).sum() < np.count_nonzero(np.diff(time)):
        raise InputError(
            f"{_describe_repeats(frame, timeline)}, so the file seems to hold several series; "
            "name the columns that tell them apart with --series, or all columns of the time with --time"
        )
    return []


def group_rows(frame: pd.DataFrame, keys: list[str]) -> np.ndarray:
    """Return the number of each row's series. Series are numbered in the order of their first rows."""
    return frame.groupby(keys, sort=False).ngroup().to_numpy() if keys else np.zeros(len(frame), int)


def tidy_labels(column: pd.Series) -> pd.Series:
    """Fill in merged cells, which name a series only in its first row, and correct a label that is mistyped once."""
    counts = column.value_counts()
    if len(counts) > len(column) / 4:
        return column
    if column.iloc[0] and len(counts) > 2 and counts.drop("", errors="ignore").max() == 1:
        return column.astype("string").mask(column == "").ffill().astype(object)
    usual = {comparable(cell).rstrip("."): cell for cell in counts.index[::-1]}
    return column.replace({cell: usual[comparable(cell).rstrip(".")] for cell in counts.index[counts == 1]})


def _describe_repeats(frame: pd.DataFrame, timeline: Timeline, group: np.ndarray | int = 0) -> str:
    """Describe the rows that repeat a time, for a message."""
    again = pd.DataFrame({"time": timeline.times, "group": group}).duplicated().to_numpy()
    return f"{again.sum():,} rows repeat a time in {listed(timeline.sources)} (first: line {frame.index[again][0]})"


def place_rows(frame: pd.DataFrame, timeline: Timeline, group: np.ndarray, notes: list[str]) -> np.ndarray:
    """Return each row's position in the final table, which has one row for each time, oldest first."""
    if (times := timeline.times) is None:  # align the series at their last rows
        age = pd.Series(group).groupby(group).cumcount(ascending=timeline.falling).to_numpy()
        return np.asarray(age.max() - age)
    time = pd.Series(pd.factorize(times, sort=True)[0])
    if group.any() and not _separates(group, time.to_numpy()):
        raise InputError(
            f"within a series, {_describe_repeats(frame, timeline, group)}; add another --series or --time"
        )
    steps = time.groupby(group).diff()
    falling = (steps < 0).sum() > (steps > 0).sum()
    if (steps < 0).any() and (steps > 0).any():
        notes.append(f"The rows were not in time order, and were sorted by {quote(timeline.name)}.")
    elif falling:
        notes.append("The newest row came first, so the rows were reversed.")
    again = time.groupby([time, group]).cumcount(ascending=not falling)
    if again.any():
        notes.append(f"{_describe_repeats(frame, timeline, group)}. Each counts as one step.")
    return time.groupby([time, again]).ngroup().to_numpy(copy=True)


def _keys_of_distinct_times(
    frame: pd.DataFrame, labels: list[str], named: list[str], times: pd.Index | None, measured: list[np.ndarray]
) -> list[str]:
    """Return the keys of a table in which no time repeats.

    Such a table can still hold several series: staggered ones or, if it has no times, series that follow one another.
    """
    order = slice(None) if times is None else times.argsort()
    choices = (labels, [name for name in labels if name in named], *([name] for name in labels))
    for keys in filter(None, choices):
        group, sure = group_rows(frame, keys), set(keys) <= set(named)
        stacked = np.count_nonzero(np.diff(group)) == group.max()
        mixed = np.count_nonzero(np.diff(group[order])) > max(4 * group.max(), len(group) / 10)
        if mixed and stacked:
            raise InputError(f"the time starts again with each {listed(keys)}; pass --series, or sort the rows")
        if (mixed and are_staggered_series(group, times, measured, named=sure)) or (stacked and sure and times is None):
            return _fewest(frame, keys, partial(np.array_equal, group))
    return []


def _fewest(frame: pd.DataFrame, keys: list[str], suffices: Callable[[np.ndarray], bool]) -> list[str]:
    """Drop keys, the last first, for as long as the grouping by the remaining ones `suffices`."""
    for name in keys[::-1]:
        if (fewer := [key for key in keys if key != name]) and suffices(group_rows(frame, fewer)):
            keys = fewer
    return keys


def _separates(group: np.ndarray, time: np.ndarray) -> bool:
    """Whether times hardly repeat within a series. A few may, such as the hour at which daylight saving time ends."""
    again = pd.DataFrame({"group": group, "time": time}).duplicated().to_numpy()
    return bool((np.bincount(group, again) <= np.ceil(0.03 * np.bincount(group))).all() and again.mean() < 0.1)
