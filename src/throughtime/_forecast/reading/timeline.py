"""Which columns tell the time, and the order in which they put the rows."""

import re
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import InputError, quote
from .cells import CLOCK, kind, plain
from .dates import dates_from_numbers, numbers_in, read_dates, seconds_of_day
from .layout import Column
from .numeric import NumberReader

_DATE_NAME = re.compile(r"(.*\W)?(date|datum|fecha|day|month|week|period|ds|dt|date\W?time|time\W?stamp)(\W.*)?")
_TIME_NAME = re.compile(
    r"(.*\W)?(t|ts|time|zeit|year|yr|jahr|epoch|unix|elapsed|step|frame|seconds?|minutes?|hours?)(\W.*)?"
)
_RATE_NAME = re.compile(r".*(\bper |/ ?)(day|week|month|year|second|minute|hour|step|frame).*")
_ROW_NAME = re.compile(r"(row|index|idx|id|no|nr|#|unnamed: 0)\.?(\W(id|no|number))?")
_CALENDAR = ("year", "month", "day", "hour", "minute", "second", "quarter", "week", "weekday", "doy")
_DOTTED_CLOCK = re.compile(r"([01]?\d|2[0-4])\.[0-5]\d\.[0-5]\d")


class Timeline(NamedTuple):
    name: str
    times: pd.Index | None  # timestamps or numbers, in the file's order; None where only the order is known
    order: np.ndarray  # the rows, oldest first
    used: set[str]  # the columns of times and row numbers, which are no targets
    counters: list[str]  # those of them that hold plain numbers, so that the user may have meant to forecast them


def find_timeline(columns: list[Column], reader: NumberReader, dates: str | None, notes: list[str]) -> Timeline:
    dated = [column for column in columns if _holds_dates(column)]
    numeric = [column for column in columns if column not in dated and reader.is_numeric(column)]
    counters = _counters(numeric, reader, leading=None if dated else columns[0])
    used = {column.name for column in dated} | set(counters)
    used |= {column.name for column in columns if _ROW_NAME.fullmatch(_words(column.name))}
    found = _from_dates(dated, counters, dates) or _from_calendar(counters) or _from_counter(counters)
    if found:
        name, times = found
        order = _order(name, times, columns, notes)
        # Years beside months, or 9999-12-31 for "no end", order the rows but cannot label those that follow.
        if times.duplicated().mean() > 1 / 3 or (isinstance(times, pd.DatetimeIndex) and times.max().year > 9000):
            return Timeline("step", None, order, used, list(counters))
        return Timeline(name, times, order, used, list(counters))
    order = np.arange(len(columns[0].cells))
    if dated:
        labels = [numbers_in(cell) for cell in dated[0].cells]
        falling = sum(later < earlier for earlier, later in pairwise(labels)) > len(labels) / 2
        order = order[::-1] if falling else order
        notes.append(
            f"Column {quote(dated[0].name)} holds no full dates ({quote(dated[0].cells[0])}); "
            f"the {'last' if falling else 'first'} row is taken as the oldest."
        )
    return Timeline("step", None, order, used, list(counters))


def _words(name: str) -> str:
    return re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _holds_dates(column: Column) -> bool:
    sample = column.cells[:: len(column.cells) // 100 + 1]
    return sum(kind(cell) == "date" for cell in sample) > len(sample) / 2


def _counters(numeric: list[Column], reader: NumberReader, leading: Column | None) -> dict[str, np.ndarray]:
    """The columns that count time or rows, those named after time first. `leading` stands where times usually do."""
    named, unnamed = {}, {}
    for column in numeric:
        name = _words(column.name)
        timely = bool(_DATE_NAME.fullmatch(name) or _TIME_NAME.fullmatch(name)) and not _RATE_NAME.fullmatch(name)
        suspect = timely or name in _CALENDAR or _ROW_NAME.fullmatch(name)
        try:
            # Most columns show in their first rows that they count nothing.
            if not (suspect or column is leading or _is_even(reader.read(column._replace(cells=column.cells[:8])))):
                continue
            values = reader.read(column)
        except InputError:
            continue  # reported if the column is a target
        steps = np.diff(values)
        rising = max((steps > 0).sum(), (steps < 0).sum())
        steady = not np.isnan(values).any() and rising >= max(0.95 * np.count_nonzero(steps), 1)
        whole = not (values % 1).any()
        stamp = name in ("date", "datetime", "date time", "timestamp", "time stamp") and not np.isnan(values).any()
        if (name in _CALENDAR and whole) or stamp:
            named[column.name] = values
        elif len(numeric) == 1:
            break  # a table's only numbers are its target
        elif timely and (steady or _is_even(np.sort(values))):
            named[column.name] = values
        elif steady and (suspect or _counts(values, leading=column is leading or column.name == "column 1")):
            unnamed[column.name] = values
    return named | unnamed


def _counts(values: np.ndarray, *, leading: bool) -> bool:
    """Whether values that only rise, or only fall, are times or row numbers although their name does not say so."""
    if leading:
        return _is_even(values) or dates_from_numbers(values, serial=False) is not None
    return not (values % 1).any() and bool((np.abs(np.diff(values)) == 1).all())


def _is_even(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return len(steps) > 1 and steps[0] != 0 and bool(np.allclose(steps, steps[0], rtol=1e-3, atol=0))


def _from_dates(dated: list[Column], counters: dict[str, np.ndarray], dates: str | None) -> tuple[str, pd.Index] | None:
    clocks = [column for column in dated if all(CLOCK.fullmatch(plain(cell)) for cell in column.cells)]
    if len(dated) > 1 and not clocks:  # 18.00.00 is a time only beside a date, and 10.03.04 may be either
        dotted = [column for column in dated if all(map(_DOTTED_CLOCK.fullmatch, column.cells))]
        clocks = sorted(dotted, key=lambda column: not _TIME_NAME.fullmatch(_words(column.name)))[:1]
        clocks = [clock._replace(cells=[cell.replace(".", ":") for cell in clock.cells]) for clock in clocks]
    days = [column for column in dated if column.name not in {clock.name for clock in clocks}]
    days.sort(key=lambda column: -len(set(column.cells)))
    found = next(((day.name, stamps) for day in days if (stamps := read_dates(day, dates)) is not None), None)
    for name, values in counters.items():
        serial = bool(_DATE_NAME.fullmatch(_words(name)))
        if found is None and (stamps := dates_from_numbers(values, serial=serial)) is not None:
            found = name, stamps
    if found is None:
        return None
    name, stamps = found
    hours = next((values for key, values in counters.items() if _words(key) == "hour"), None)
    if (stamps == stamps.normalize()).all():
        if clocks:
            stamps += pd.to_timedelta([seconds_of_day(plain(cell)) for cell in clocks[0].cells], unit="s")
        elif hours is not None:
            stamps += pd.to_timedelta(hours, unit="h")
    return name, stamps


def _from_calendar(counters: dict[str, np.ndarray]) -> tuple[str, pd.Index] | None:
    """Join columns named year, month, day and so on."""
    parts = {_words(name): values for name, values in counters.items()}
    if "quarter" in parts:
        parts.setdefault("month", 3 * parts["quarter"] - 2)
    if not {"year", "month"} <= set(parts):
        return None
    frame = pd.DataFrame({"day": 1} | {key: parts[key] for key in _CALENDAR[:6] if key in parts})
    stamps = pd.DatetimeIndex(pd.to_datetime(frame, errors="coerce"))
    return None if stamps.hasnans else ("date", stamps)


def _from_counter(counters: dict[str, np.ndarray]) -> tuple[str, pd.Index] | None:
    for name, values in counters.items():
        steps = np.diff(values)
        distinct = len(set(values)) > 0.9 * len(values)
        if distinct or (steps >= 0).all() or (steps <= 0).all() or _words(name) in ("date", "t", "time", "step"):
            return name, pd.Index(values)
    return None


def _order(name: str, times: pd.Index, columns: list[Column], notes: list[str]) -> np.ndarray:
    order = np.arange(len(times))
    if (times[1:] < times[:-1]).sum() > (times[1:] > times[:-1]).sum():
        order = order[::-1]
    in_order = times[order].is_monotonic_increasing
    if (repeats := times.duplicated()).any():
        where = f"line {columns[0].lines[int(repeats.argmax())]}"
        most = int(times.value_counts().max())
        keys = [
            column.name
            for column in columns
            if len(set(column.cells)) <= most
            and _words(column.name) not in _CALENDAR
            and len(set(zip(times, column.cells, strict=True))) == len(times)
        ]
        if repeats.mean() > 0.1 and (keys or not in_order):
            raise InputError(
                f"{repeats.sum():,} rows repeat a time in {quote(name)} (first: {where}), so the file seems to hold "
                f"several series{f', one for each {quote(keys[0])}' if keys else ''}; give each its own column or file"
            )
        notes.append(f"Rows that repeat a time: {repeats.sum():,} (first: {where}). Each row counts as one step.")
    if not in_order:
        notes.append(f"The rows were not in time order, and were sorted by {quote(name)}.")
    elif order[0] > 0:
        notes.append("The newest row came first, so the rows were reversed.")
    return order[times[order].to_numpy().argsort(kind="stable")]
