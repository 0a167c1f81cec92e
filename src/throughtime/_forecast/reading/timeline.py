"""Find the columns that hold the time, and the time of each row."""

import contextlib
import re
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import InputError, listed, quote
from .cells import (
    CLOCK,
    KEY_NAME,
    SURE_TIME_NAME,
    holds_dates,
    month_number,
    name_words,
    normalize,
    normalize_column,
    refuse_cells,
)
from .dates import as_timedelta, dates_from_numbers, read_clocks, read_dates
from .time_columns import TimeColumns, is_steady, units_named

_DATE_NAME = re.compile(
    r"(.*\W)?(\w*date|dte\w*|datum|fecha|day|month|week|period|yyyymm\w*|ds|dt|date\W?time|time\W?stamp)(\W.*)?"
)
_TIME_NAME = re.compile(
    r"(.*\W)?(t|ts|time|zeit|year|yr|jahr|epoch|unix|elapsed|step|frame|cycle|seconds?|minutes?|hours?)(\W.*)?"
)
_RATE_NAME = re.compile(r".*(\bper |/ ?)(day|week|month|year|second|minute|hour|step|frame|cycle).*")
_ROW_NAME = re.compile(r"(row|index|idx|id|no|nr|#|unnamed: 0)\.?(\W(id|no|number))?")
_DOTTED_CLOCK = re.compile(r"([01]?\d|2[0-4])\.[0-5]\d\.[0-5]\d")


class Timeline(NamedTuple):
    """The time of each row, and where it came from."""

    name: str
    times: pd.Index | None  # timestamps or numbers, in the file's order; None if no column tells them
    sources: list[str]  # the columns that they come from
    others: list[str]  # other columns of times or row numbers, which are not forecast either
    falling: bool = False  # without times: whether the newest row comes first


def find_timeline(
    frame: pd.DataFrame, numbers: dict[str, np.ndarray], given: list[str], order: str | None, notes: list[str]
) -> Timeline:
    """Find the time in the `given` columns or, if there are none, in any column.

    `numbers` holds the parsed numeric columns, and `order` is --dates. Dates are preferred. Failing those, a numeric
    column that counts up is used.
    """
    dated = [name for name in frame.columns if holds_dates(frame[name])]
    parts = TimeColumns(frame, numbers, given=False)
    counters = _counters(frame, numbers, dated)
    others = [*dated, *parts.columns(), *counters]
    others += [name for name in frame.columns if _ROW_NAME.fullmatch(name_words(name))]
    if given:
        dated, counters = [name for name in given if name in dated], [name for name in given if name in numbers]
        parts = TimeColumns(frame[given], {name: numbers[name] for name in counters}, given=True)
    found = _timestamps(frame, dated, {name: numbers[name] for name in counters}, parts, order)
    if parts.guessed:
        notes.append(f"Taken for parts of the time: {listed(parts.guessed)}. If one tells series apart, pass --series.")
    for name in [] if found else counters:
        refuse_cells(frame[name], pd.Series(np.isnan(numbers[name])), "is not a time; correct it")
        times = pd.Index(numbers[name])
        if given or times.nunique() > 0.9 * len(times) or not KEY_NAME.fullmatch(name_words(name)):
            found = Timeline(name, times, [name], [])
            break
    if given and (unused := [name for name in given if name not in (found.sources if found else dated[:1])]):
        raise InputError(f"--time {quote(unused[0])} holds no dates, numbers or parts of a date that fit the others")
    if found:
        if isinstance(found.times, pd.DatetimeIndex):  # do not forecast a decimal year such as 1958.2027
            year = np.asarray(found.times.year + found.times.day_of_year / 365.25)
            rivals = [name for name in numbers if parts.used or re.search("dec|year", name_words(name))]
            others += [name for name in rivals if np.abs(numbers[name] - year).max() < 0.26]
        return found._replace(others=others)
    if not dated:
        return Timeline("step", None, [], others)
    spans = frame[dated[0]].str.extract(r"^(\d{4})[-/](\d\d|\d{4})$").astype(float)
    if ((spans[1] - spans[0]) % 100 == 1).all():  # 2019/20 counts as 2019
        return Timeline(dated[0], pd.Index(spans[0].to_numpy()), dated[:1], others)
    labels = (re.findall(r"\d{1,18}|[a-z]+", normalize(cell).lower()) for cell in frame[dated[0]])
    keys = [[float(part) if part.isdecimal() else month_number(part) for part in label] for label in labels]
    falling = sum(later < earlier for earlier, later in pairwise(keys)) > len(keys) / 2
    notes.append(
        f"Column {quote(dated[0])} holds no full dates ({quote(frame[dated[0]].iloc[0])}); "
        f"the {'last' if falling else 'first'} row is taken as the oldest."
    )
    return Timeline("step", None, [], others, falling)


def _counters(frame: pd.DataFrame, numbers: dict[str, np.ndarray], dated: list[str]) -> list[str]:
    """Return the numeric columns that count time or rows. Those with a name that suggests time come first."""
    named, unnamed = [], []
    for index, (name, values) in enumerate(numbers.items()):
        steps, complete = np.diff(values), not np.isnan(values).any()
        leading = index == 0 and (not dated or name == "column 1")  # where times usually stand
        # After a column of labels, or as the index of concatenated tables, times may start over for each series.
        labelled = leading and (name != frame.columns[0] or (name == "column 1" and len(frame.columns) > 2))
        if SURE_TIME_NAME.fullmatch(name_words(name)) and (complete or (np.isnan(values).mean() < 0.1 and not dated)):
            named.append(name)
        elif len(numbers) == 1 or not complete or not steps.any():
            continue  # if the table has only one numeric column, that is the target
        elif _is_time(name, values):
            named.append(name)
        elif is_steady(values, 0.95) and (
            _ROW_NAME.fullmatch(name_words(name))
            or (leading and _is_even(np.unique(values) if labelled else values))
            or ((leading or 1.7e7 < values[0] < 2.2e7) and dates_from_numbers(values, serial=False) is not None)
            or (not (values % 1).any() and (np.abs(steps) == 1).all())
        ):
            unnamed.append(name)
    return named + unnamed


def _is_time(name: str, values: np.ndarray) -> bool:
    """Whether a numeric column is named like a time, and its values also behave like one."""
    distinct = np.unique(values)
    if name.startswith("column ") and distinct[0] >= 1700 and distinct[-1] <= 2200 and not (distinct % 1).any():
        return is_steady(values) and _is_even(distinct)  # years
    name = name_words(name)
    if not (_DATE_NAME.fullmatch(name) or _TIME_NAME.fullmatch(name)) or _RATE_NAME.fullmatch(name):
        return False
    if set(units_named(name)) - {"year", "interval"} and len(distinct) <= 60:
        return is_steady(values, 1)  # an hour or a month that starts over cannot order the rows
    return is_steady(values, 0.95) or _is_even(np.sort(values)) or (is_steady(values, 0.8) and _is_even(distinct))


def _is_even(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return len(steps) > 1 and steps[0] != 0 and bool(np.allclose(steps, steps[0], rtol=1e-3, atol=0))


def _timestamps(
    frame: pd.DataFrame, dated: list[str], counters: dict[str, np.ndarray], parts: TimeColumns, order: str | None
) -> Timeline | None:
    """Return each row's date, from one column or several, plus any time of day. Return None if there are no dates."""
    clocks = [name for name in dated if normalize_column(frame[name]).str.fullmatch(CLOCK.pattern + ".{0,14}").all()]
    if len(dated) > 1 and not clocks:  # 18.00.00 is a time only beside a date, and 10.03.04 may be either
        clocks = [name for name in dated if all(map(_DOTTED_CLOCK.fullmatch, frame[name]))]
        clocks = sorted(clocks, key=lambda name: not _TIME_NAME.fullmatch(name_words(name)))[:1]
    name, stamps = _date_column(frame, [name for name in dated if name not in clocks], order)
    for other, values in counters.items():
        if stamps is None:
            name, stamps = other, dates_from_numbers(values, serial=bool(_DATE_NAME.fullmatch(name_words(other))))
    sources = [name]
    if stamps is None:
        if (days := parts.days()) is None:
            return None
        name, stamps, sources = "date", pd.DatetimeIndex(days.astype("M8[us]")), []
    if stamps.is_normalized and clocks:
        with_colons = normalize_column(frame[clocks[0]]).str.replace(r"^(\d+)\.(\d+)\.", r"\1:\2:", regex=True)
        stamps += read_clocks(with_colons)[0]
        sources.append(clocks[0])
    elif stamps.is_normalized:
        stamps += as_timedelta(parts.seconds(stamps.tz_localize(None).to_numpy()))
    return Timeline(name, stamps, [name for name in frame.columns if name in (*sources, *parts.used)], [])


def _date_column(frame: pd.DataFrame, names: list[str], order: str | None) -> tuple[str, pd.DatetimeIndex | None]:
    """Return the name and the timestamps of the date column with the most distinct values.

    If another date column would sort the rows differently, the one that agrees with the file's own order is used.
    """
    found: dict[str, pd.DatetimeIndex] = {}
    for name in sorted(names, key=lambda name: -frame[name].nunique()):
        with contextlib.suppress(*[InputError] * bool(found)):  # only the finest has to be free of faults
            if (stamps := read_dates(frame[name], order)) is not None:
                found[name] = stamps
    if not (finest := next(iter(found), "")):
        return "", None
    ranks = {name: stamps.factorize(sort=True)[0] for name, stamps in found.items()}
    rivals = {name: rank for name, rank in ranks.items() if 2 * rank.max() >= ranks[finest].max()}
    if all(is_steady(rank[ranks[finest].argsort(kind="stable")], 0.99) for rank in rivals.values()):
        return finest, found[finest]
    if not (ordered := [name for name, rank in rivals.items() if is_steady(rank, 0.95)]):
        raise InputError(f"the time may be in any of {listed(list(rivals))}; name it with --time")
    return ordered[0], found[ordered[0]]
