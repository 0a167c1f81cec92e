"""Find the columns that hold the time, and the time of each row."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import COUNT_ROWS, ODD_ONE, InputError, listed, quote
from .cells import KEY_NAME, SURE_TIME_NAME, YEAR, is_value, name_words, normalize_column, refuse_cells
from .dates import DATE_WORD, dates_from_numbers, holds_dates, hours_of_day, read_dates
from .periods import PER_YEAR, across_centuries, are_years, is_even, numbered_labels, period_labels, read_periods
from .time_columns import combine_parts, find_parts, is_steady, units_named

_TIME_WORD = rf"{DATE_WORD}|ts|time|zeit|year|yr|jahr|epoch|unix|elapsed|step|frame|cycle|(second|minute|hour)s?"
_TIME_NAME = re.compile(rf"t(\Wm?s)?|(?!.*(\bper |/ ?|\bto\W)({_TIME_WORD}))(.*\W)?({_TIME_WORD})(\W.*)?")  # not a rate
_ROW_NAME = re.compile(r"(row|record|obs|index|idx|id|no|nr|#|unnamed: 0|column 1)\.?(\W(id|no|number))?")
_AGE_NAME = re.compile(  # Age (yr BP), years_ago, Year BC or Time (Ma), but not a blood pressure or a current in mA
    r"(?i)(?<![a-z])(age|k?y(ea)?r|time|cal|day|week|month|ka).*"
    r"(b\.?p|b2k|bce?|ago|before.present|[\W_](?-i:ka|kyr|Ma|Myr))(?![a-z])"
)
_CERTAIN = ("year", "quarter", "month", "week", "day", "doy", "weekday")


class Timeline(NamedTuple):
    """The time of each row, and where it came from."""

    name: str = "step"
    times: pd.Index | None = None  # timestamps or numbers, in the file's order; None if no column tells them
    sources: Sequence[str] = ()  # the columns that they come from
    others: Sequence[str] = ()  # other columns of times or row numbers, which are not forecast either


def find_timeline(
    frame: pd.DataFrame, numbers: dict[str, np.ndarray], given: list[str], dates: str | None, *, ordered: bool
) -> Timeline:
    """Find the time in the `given` columns or, if there are none, in any column. Dates are preferred to numbers.

    `numbers` holds the parsed numeric columns, and `dates` is --dates. If the user has `ordered` the rows, the times
    serve only to find the series, so they need not be readable.
    """
    counted, units = _as_counts(frame, numbers)
    dated = [name for name in frame.columns if name not in counted and holds_dates(frame[name])]
    sure = [n for n in counted if SURE_TIME_NAME.fullmatch(name_words(n)) and np.isnan(counted[n]).mean() < 0.1]
    free = [name for name in counted if units.get(name) != "hour"]  # a time of day starts over each day
    counters = sure + [name for name in free if _counts_time(frame[name], counted[name], numbers, bool(dated or sure))]
    counters += [name for name in free if _AGE_NAME.search(name) and is_steady(counted[name], 0.8) and not dated + sure]
    for name in [name for name in counters if name_words(name) == "t" and "T" in name]:  # it may be a temperature
        ticks = is_even(counted[name], 1) and (np.diff(counted[name]) > 0).all()
        if given or dated or len(counters) > 1 or (ordered and not ticks):
            counters.remove(name)
        elif not ticks:
            raise InputError(f"{quote(name)} may be the time or a measurement; name it with --time, or {COUNT_ROWS}")
    rows = [name for name in numbers if len(numbers) > 1 and _numbers_rows(name, numbers[name])]
    # "hr" may be a heart rate and "second" a rank, so such a name needs values that mostly count one way.
    parts = [str(part.name) for part in find_parts(counted, units).values()]
    parts = [name for name in parts if name_words(name) in _CERTAIN or name in units or is_steady(counted[name], 0.74)]
    others = [*dated, *parts, *rows, *counters, *(counted.keys() - free)]
    if given:
        counted = {name: counted[name] for name in given if name in counted}
        frame, counters = frame[given], list(counted)
    label = _label_column(frame[[name for name in frame.columns if name not in numbers or name in parts]])
    try:
        name, stamps = _date_column(frame.drop(columns=list(counted.keys() - counters)), counted, dates)
        times, used = combine_parts(stamps, counted, units, given=bool(given))
        if times is None:
            even = [name for name in rows if is_even(numbers[name], 1) and is_steady(numbers[name])]
            found = _numbered_time(frame, counted, counters or ([] if label else even), label)
            others += [name for name in counted if name in units and counted[name].max() in (2, 3, 4, 6)]  # as K1 to K4
        else:
            found = Timeline(name or "date", times, [other for other in frame.columns if other in (name, *used)])
            year = times.year + times.day_of_year / 365.25  # a decimal year such as 1958.2027 is not data either
            others += [name for name in numbers if (np.abs(numbers[name] - year) < 0.26).all()]
    except InputError:
        if not ordered:
            raise
        sources = given or list(dict.fromkeys([*dated, *parts, *counters[:1]] or [label]))
        found = Timeline(times=pd.Index(frame.groupby(sources).ngroup()), sources=sources)
    if unused := [name for name in given if name not in found.sources]:
        raise InputError(f"--time {quote(unused[0])} holds no dates, numbers or parts of a date that fit the others")
    return found._replace(others=others)


def _numbered_time(frame: pd.DataFrame, counted: dict[str, np.ndarray], counters: list[str], label: str) -> Timeline:
    """Return the time of a table without dates: the first of its `counters`. A `label` column is then an error."""
    for name in filter(_AGE_NAME.search, counters):
        raise InputError(f"{quote(name)} counts backwards, so its smallest value is the newest; {COUNT_ROWS}")
    if label and not counters:
        if (years := normalize_column(frame[label]).str.fullmatch(YEAR)).mean() > 0.5:
            refuse_cells(frame[label], ~years, "is not a year like the others; correct it, or remove its row")
        raise InputError(f"{quote(frame[label].iloc[0])} in column {quote(label)} is no known time; {COUNT_ROWS}")
    if not counters:
        return Timeline()
    for name in (counters[0], *(name for name in counted if name_words(name) in PER_YEAR)):
        refuse_cells(frame[name], pd.Series(np.isnan(counted[name])), "is not a time; correct it")
    return Timeline(counters[0], pd.Index(counted[counters[0]]), counters[:1])


def _as_counts(frame: pd.DataFrame, numbers: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the numbers in each column, also in labels such as Q1, March or 18:30, and the units of those labels."""
    counted, units = dict(numbers), {}
    for name in frame.columns:
        if name in numbers and units_named(name) == ["year"]:
            years = pd.Series(numbers[name])  # each is often written only once
            counted[name] = across_centuries(years.ffill() if years.isna().mean() >= 0.5 else years)
        elif name not in numbers and (hours := hours_of_day(frame[name])) is not None:
            units[name], counted[name] = "hour", hours
        elif name not in numbers and (labels := numbered_labels(frame[name], named=bool(units_named(name)))):
            units[name], counted[name] = labels
    return counted, units


def _counts_time(column: pd.Series, values: np.ndarray, numeric: Collection[str], timed: bool) -> bool:
    """Whether the numbers of a column count time. If the table is `timed` already, they have to be plain about it."""
    name, distinct = str(column.name), len(np.unique(values))
    key = KEY_NAME.fullmatch(name_words(name)) and distinct < 0.9 * len(values)
    if key or [*numeric] == [name] or np.isnan(values).any() or distinct == 1:  # a lone numeric column is the target
        return False
    named, even = bool(_TIME_NAME.fullmatch(name_words(name))), is_even(values)
    steady = is_steady(values, 0.95) or (is_steady(values, 0.8) and even)  # it may start over in each series
    complete = distinct == len(values) and is_even(values, 1)  # then the rows may be in any order
    unix = values[0] > 3e8 and not named and (timed or not (even or name == "column 1"))  # or a population
    plausible = is_steady(values, 0.8) and not unix
    if plausible and (period_labels(column, values) is not None or dates_from_numbers(values, name) is not None):
        return True
    if set(units_named(name)) - {"year", "period"} and distinct <= 60:
        return is_steady(values, 1) and even  # an hour or a month that starts over cannot order the rows
    if timed:
        return named and steady and even
    if named or are_years(values):
        return steady or complete or (name not in numeric and not named)
    if name not in numeric:  # labels, as in d_17
        return steady and complete
    return steady and is_even(values, 1) and name == next(iter(numeric)) and not _numbers_rows(name, values)


def _numbers_rows(name: str, values: np.ndarray) -> bool:
    """Whether a column numbers the rows. Its name alone does not tell: "NO" is a gas, and "Index" may be prices."""
    steps = np.diff(values)
    if (values % 1 != 0).any() or not steps.any():
        return False
    by_one = max(np.sum(steps == 1), np.sum(steps == -1))
    if not _ROW_NAME.fullmatch(name_words(name)):
        return bool(by_one == len(steps) and values.min() in (0, 1))
    dense = np.ptp(values) + 1 < 1.1 * len(values) or name_words(name) == "id"
    return bool(by_one >= 0.75 * np.count_nonzero(steps) or (dense and len(np.unique(values)) == len(values)))


def _label_column(text: pd.DataFrame) -> str:
    """Return the column that has one label for each row of a series, or "" if none has."""
    sizes = {name: size for name in text.columns if (size := text[name].nunique()) > 1}
    labels = [name for name in sizes if holds_dates(text[name]) or _TIME_NAME.fullmatch(name_words(name))]
    if not labels and text.duplicated().mean() < 0.1:
        labels = [n for n in sizes if sizes[n] >= max(3, min(8, len(text))) and not is_value(text[n].iloc[1])]
    return max(labels, key=sizes.__getitem__, default="")


def _date_column(
    frame: pd.DataFrame, counted: dict[str, np.ndarray], order: str | None
) -> tuple[str, pd.DatetimeIndex | None]:
    """Return the name and the timestamps of the date column with the most distinct values. `order` is --dates."""
    sizes = frame.nunique()
    for name in sorted(frame.columns, key=lambda name: -sizes[name]):
        if (labels := period_labels(frame[name], counted[name]) if name in counted else frame[name]) is None:
            stamps = dates_from_numbers(counted[name], name)
        elif (stamps := read_periods(labels)) is None and name not in counted and holds_dates(labels):
            stamps = read_dates(labels, order)
        if stamps is None:
            continue
        refuse_cells(frame[name], pd.Series(stamps.isna()), ODD_ONE)
        # Other dates that are about as fine may be the time too, unless the file is sorted by these.
        rivals = [other for other in frame.columns if 2 * sizes[other] > sizes[name] and holds_dates(frame[other])]
        twins = [other for other in rivals if other.split(" (")[0] == name.split(" (")[0]]
        unsorted = len(rivals) > 1 and not is_steady(stamps.factorize(sort=True)[0], 0.9)
        if unsorted or any((frame[other] != frame[name]).any() for other in twins):
            fix = "name it with --time, and its values with --target"
            raise InputError(f"the time may be in any of {listed(rivals)}; {fix}")
        return name, stamps
    return "", None
