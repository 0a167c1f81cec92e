"""Make each row one observation: turn a table with a column for each period into a long one, and drop totals."""

import re
from itertools import pairwise

import numpy as np
import pandas as pd

from ..errors import InputError, quote
from .cells import CLOCK, KEY_NAME, MISSING, SURE_TIME_NAME, YEAR, is_value, kind, name_words, normalize_column
from .dates import holds_dates
from .months import months_named
from .periods import GROUPED_YEAR, is_even
from .time_columns import units_named

_YEAR = re.compile(rf"(?:[A-Z]{{1,2}} ?)?({YEAR})(?: \[YR\d+\]|[-/](?!0\d|1[0-2])\d+|\W*[*(].*)?")
_PACKED_DATE = re.compile(rf"{YEAR}(0[1-9]|1[0-2])([0-3]\d)?")  # 202401 or 20240131
_HOUR = re.compile(rf"(?:h|he|hr|hour)[ _]?(\d\d?)|({CLOCK.pattern})", re.IGNORECASE)
_PARTS = {  # for columns that are numbered from 1: the letters beside the number, and how many columns there are
    "month": ("m|month", (12,)),
    "quarter": ("q|qtr|quarter|quartal|k|t|trim", (4,)),
    "half": ("h|half|s|sem", (2,)),
    "week": ("w|wk|week|kw", (52, 53)),
    "day": ("d|day", (31,)),
}
_TOTAL = r"((.* )?((sub)?totals?|sum|summe|gesamt|mean|average|avg|annual)\b.*|(\d{4}\W?)?m13)"


def periods_in_header(names: list[str]) -> tuple[str, dict[str, str]]:
    """If the column names are periods, such as 1990, 1991 and so on, return their unit and the period of each."""
    years = {name: match[1] for name in names if (match := _YEAR.fullmatch(re.sub(GROUPED_YEAR, r"\1\2", name)))}
    enough = max(5, sum(map(is_value, names)))
    if len(years) >= enough and np.ptp(np.diff([*map(int, years.values())])) <= 1:
        return "year", years
    if len(hours := {name: match[1] or match[2] for name in names if (match := _HOUR.fullmatch(name))}) >= 24:
        return "hour", hours
    if len(packed := [name for name in names if _PACKED_DATE.fullmatch(name)]) >= enough:
        return "date", {name: name for name in packed}
    for unit, (letters, counts) in _PARTS.items():
        form = re.compile(rf"(?:{letters})?[\W_]*0?(\d\d?)(?:st|nd|rd|th)?\W*(?:{letters})?\.?", re.IGNORECASE)
        parts = {name: match[1] for name in names if (match := form.fullmatch(name))}
        if len(parts) in counts and sorted(map(int, parts.values())) == [*range(1, len(parts) + 1)]:
            return unit, parts
    dates = [name for name in names if re.search(r"\d", name)]
    if len(dates) >= enough and holds_dates(pd.Series(dates)):
        named = zip(dates, months_named(dates), strict=True)
        return "date", {name: name for name, month in named if month or kind(name) == "date"}
    words = [name for name in names if name.rstrip(".").isalpha()]
    months = {n: word for n, word in zip(months_named(words if len(words) >= 12 else []), words, strict=False) if n}
    return ("month", {word: word for word in months.values()}) if len(months) == 12 else ("", {})


def wide_to_long(frame: pd.DataFrame, targets: list[str], notes: list[str], backwards: bool, one: bool) -> pd.DataFrame:
    """Make a table with a column for each period long, unless one is among `targets`. `one` is --series=none."""
    unit, periods = periods_in_header(list(frame.columns))
    others = [name for name in frame.columns if unit and name not in periods]
    times = {name: ["date"] if holds_dates(frame[name]) else units_named(name) for name in others}
    units = {found for units in times.values() for found in units}
    # Columns of hours need a day in each row, those of days a month, and others a year. Years and dates need nothing.
    divided = {"hour": {"date", "day"}, "day": {"month", "date"}, "year": set(), "date": set()}.get(unit, {"year"})
    fits = units & divided if divided else not units & {"year", "date"}
    if not fits or set(map(str.casefold, targets)) & set(map(str.casefold, periods)):
        return frame
    first, *_, last = periods
    if unit in ("quarter", "half") and not one:  # T1 to T4 may be sensors, and Q1 to Q4 quartiles if they are sorted
        steps = frame[list(periods)].replace(",", ".", regex=True).apply(pd.to_numeric, errors="coerce").diff(axis=1)
        if "q" not in first.lower() or not steps.max(axis=None) > 0 > steps.min(axis=None):
            fix = "pass --series=none if they are, or else name them with --target"
            raise InputError(f"the columns {quote(first)} to {quote(last)} may be the parts of each year; {fix}")
    notes.append(f"The columns {quote(first)} to {quote(last)} were read as times.")
    # Drop other numeric columns, such as a yearly mean beside the months.
    kept = [n for n in others if times[n] or KEY_NAME.fullmatch(name_words(n)) or not any(map(is_value, frame[n]))]
    for before, name in pairwise(frame.columns):
        if unit == "year" and before in list(periods)[:-1] and name not in kept and name.startswith("column "):
            raise InputError(f"the year {quote(before)} spans several columns; give each its period, such as 2024-01")
    names = list(periods)[:: -1 if backwards and divided else 1]  # the way that the rows run
    frame = frame[frame[names].map(is_value).any(axis=1)]
    long = frame[kept].loc[frame.index.repeat(len(names))].rename(columns={unit: f"{unit} (2)", "value": "value (2)"})
    cells = pd.Series(frame[names].to_numpy().ravel(), long.index, dtype=object)
    return long.assign(**{unit: [periods[name] for name in names] * len(frame)}, value=cells).astype(object)


def without_totals(frame: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Drop the rows that are labelled as totals, and the rows at either end that have no time."""
    named = [name for name in frame.columns if units_named(name) or SURE_TIME_NAME.fullmatch(name_words(name))]
    times = [name for name in frame.columns if name in named or holds_dates(frame[name])]
    start = frame.iloc[1:9, 0].str.extract(r"(\d+\.?\d*)")[0].astype(float).to_numpy()
    times = times or list(frame.columns[:1] if len(set(start)) > 3 and is_even(start, 1) else [])
    total, timeless = np.zeros(len(frame), bool), np.full(len(frame), bool(times))
    for name in times:
        text = normalize_column(frame[name]).str.lower()
        monthly = name_words(name) in ("month", "yyyymm")  # then month 13 is the year's total
        total |= text.str.fullmatch(rf"{_TOTAL}|\d{{4}}13" if monthly else _TOTAL).to_numpy(bool)
        valued = is_value(text.iloc[len(frame) // 2])
        timeless &= ~text.str.contains(r"\d").to_numpy(bool) if valued else text.isin(MISSING).to_numpy()
    for row in {*np.flatnonzero(timeless), *range(len(frame))[-3:]}:  # "Total" may be in any column
        cells = frame.iloc[row]
        labels = [name for name, cell in cells.items() if re.fullmatch(_TOTAL, cell.lower())]
        alone = any(timeless[row] or (frame[name] == cells[name]).sum() == 1 for name in labels)
        total[row] |= alone and "date" not in map(kind, cells)
    if 0 < (trailing := int((total | timeless)[::-1].argmin())) <= 10:
        total[-trailing:] = True
    total[0] |= timeless[0] and not timeless[1:2].any() and not any(frame[times].iloc[0])
    if not times and len(frame) > 8:  # a last row that is the sum of the others
        numbers = frame.apply(pd.to_numeric, errors="coerce").dropna(axis=1, how="all")
        sums, largest = numbers.iloc[:-1].sum(), numbers.iloc[:-1].max()
        total[-1] |= len(sums) > 0 and np.allclose(numbers.iloc[-1], sums, rtol=1e-3) and (sums > 2 * largest).all()
    if total.any() and not total.all():
        notes.append(f"Rows left out as totals or footers: {total.sum():,} (first: line {frame.index[total][0]}).")
        return frame[~total].copy()
    return frame
