"""Parse a column of dates, in any of the usual formats, as timestamps in the file's local time."""

import datetime
import re

import numpy as np
import pandas as pd

from ..errors import COUNT_ROWS, ODD_ONE
from .cells import CLOCK, DATE, name_words, normalize, normalize_column, refuse_cells, sample, to_float
from .months import months_named
from .periods import with_century

DATE_WORD = r"\w*date|dte\w*|datum|fecha|day|month|week|p[eé]riod[eo]?|yyyymm\w*|ds|dt|date\W?time|time\W?stamp"
# The formats of a date's numbers, by the value of --dates. A month that is named comes first, after an "m".
_FORMATS = {
    None: ("%Y %m %d", "%Y%m%d", "m%m %d %Y", "m%m %Y %d"),
    "dmy": ("%d %m %Y", "%d %m %y", "m%m %d %y"),
    "mdy": ("%m %d %Y", "%m %d %y", "m%m %d %y"),
    "ymd": ("%y %m %d", "m%m %y %d"),
}
_TIME_OF_DAY = (
    rf"(?i)(?:[T:_]|\b){CLOCK.pattern} ?(?:UTC|GMT)?(?P<zone>Z|(?P<sign>[-+])(?P<h>[01]\d|2[0-4]):?(?P<m>[0-5]\d)?\b)?"
    r" ?(?:UTC|(?P<name>(?-i:[A-Z]{2,4}T|MES?Z|MS[KD]))\b|\(.*\))?"
)
_END_OF_SPAN = r"( - | to )\d+[-/.].*|/\d{4}-\d\d-.*"  # a span counts from its start
# After a date, a time may be written without colons: 20240131T1830, 31.01.2024 18.30, 2024-01-31_18-30-00.
_BARE_TIME = r"^(\d{8}|\d+[-/.]\d+[-/.]\d+)[T_ :](\d\d)(?:[-.]?(\d\d))?(?:[-.]?(\d\d))?Z?$"


def holds_dates(column: pd.Series) -> bool:
    """Whether most cells look like dates, or have a number beside the name of a month."""
    cells = [normalize(cell) for cell in sample(column, 100)]
    if sum(bool(DATE.match(cell)) for cell in cells) > len(cells) / 2:
        return True
    return sum(map(bool, months_named(cell for cell in cells if re.search(r"\d", cell)))) > len(cells) / 2


def read_dates(column: pd.Series, order: str | None) -> pd.DatetimeIndex | None:
    """Return the column's timestamps, or None if most of its cells are in no known format. `order` is --dates."""
    text = normalize_column(column).str.replace(_END_OF_SPAN, "", regex=True)
    text = text.str.replace(_BARE_TIME, r"\1 \2:\3:\4", regex=True).str.replace("::", ":00")
    clocks, given, names = _read_clocks(text)
    if (local := _read_days(column, text.str.replace(_TIME_OF_DAY, " ", regex=True), clocks, order)) is None:
        return None
    zones = names.str.replace("^BST$|[SD]?[TZK]$", "", regex=True)  # EST and EDT are one zone, as are GMT and BST
    fault = f"is in another time zone than the cells above it; write offsets such as +01:00, or {COUNT_ROWS}"
    refuse_cells(column, (zones != zones.iloc[0]) & (given is None), fault)
    summer = names.str.fullmatch("(?:.*DT|[CEMW]ES[TZ]|BST|MSD)").to_numpy(bool)
    offsets = as_timedelta(3600 * summer) if given is None else given
    utc = local - offsets
    # When the offset changes, daily rows keep their local time of day, but hourly rows keep their step in UTC.
    # Use whichever of the two clocks makes the rows more regular.
    if len(np.unique(clocks)) < (utc - utc.normalize()).nunique() or (offsets.any() and not clocks.any()):
        return local
    last = offsets[utc.argmax()]
    return utc + last if given is None else utc.tz_localize("UTC").tz_convert(datetime.timezone(last.item()))


def hours_of_day(column: pd.Series) -> np.ndarray | None:
    """Return the hours since midnight, if a column holds only times of day."""
    text = normalize_column(column)
    if text.str.endswith(".00").all() or name_words(column.name) == "time":  # 10.03.04 may as well be a date
        text = text.str.replace(r"^([01]?\d|2[0-4])\.([0-5]\d)\.([0-5]\d)$", r"\1:\2:\3", regex=True)
    clocks = text.str.fullmatch(CLOCK.pattern + ".{0,14}").all()
    return _read_clocks(text)[0] / np.timedelta64(1, "h") if clocks else None


def _read_clocks(text: pd.Series) -> tuple[np.ndarray, np.ndarray | None, pd.Series]:
    """Return each cell's time of day and its offset from UTC, and the name of its zone.

    The time of day is zero for a cell that has none, and its hour may be 24. The offsets are None if no cell has one.
    """
    found = text.str.extract(_TIME_OF_DAY).fillna("")
    hour, minute, second, h, m = (to_float("0" + found[part]) for part in ("hour", "minute", "second", "h", "m"))
    hour = hour.where(found["half"] == "", hour % 12 + 12 * found["half"].isin(["P", "p"]))
    clocks, offsets = 3600 * hour + 60 * minute + second, (3600 * h + 60 * m) * np.where(found["sign"] == "-", -1, 1)
    # What looks like an offset may be the end of a span, as in 10:00-11:00.
    spans = offsets.nunique() > 2 and ((clocks + offsets) % 86_400).nunique() == 1
    given = None if spans or (found["zone"] == "").all() else as_timedelta(offsets)
    return as_timedelta(clocks), given, found["name"].where(found["hour"] != "").ffill().bfill().fillna("")


def _read_days(column: pd.Series, text: pd.Series, clocks: np.ndarray, order: str | None) -> pd.DatetimeIndex | None:
    """Parse the dates, and add `clocks` to them.

    Of the formats that fit every cell, the one that gives the most even steps is used.
    """
    codes, days = text.factorize()
    numbers = (" ".join(re.findall(r"\d+", day)) for day in days)
    parts = [f"m{month} {rest}" if month else rest for month, rest in zip(months_named(days), numbers, strict=True)]
    formats = [form for key, forms in _FORMATS.items() if not order or key in (None, order) for form in forms]
    readings = [_parse(parts, form) for form in formats]
    unread = pd.Series(min((days.isna()[codes] for days in readings), key=np.sum))
    if unread.mean() > 0.5 and order is None:
        return None
    refuse_cells(column, unread, ODD_ONE)
    complete = (days[codes] + clocks for days in readings if not days.hasnans)
    best, *rivals = sorted(complete, key=_regularity, reverse=True)
    for rival in rivals:
        if (differs := pd.Series(rival != best)).any() and _regularity(rival) > 0.9 * _regularity(best):
            both = " or ".join(f"{stamps[differs][0]:%d %B %Y}" for stamps in (best, rival))
            refuse_cells(column, differs, f"is ambiguous: it may be {both}; pass --dates dmy, mdy or ymd")
    return best


def as_timedelta(seconds: np.ndarray | pd.Series) -> np.ndarray:
    return np.round(np.asarray(seconds) * 1e6).astype(np.int64).astype("m8[us]")


def dates_from_numbers(numbers: np.ndarray, name: str) -> pd.DatetimeIndex | None:
    """Read numbers such as 20240131 or Unix times as dates, or return None if they are not dates.

    The day numbers of spreadsheets are accepted if the column's `name` suits, or they lie a usual time apart. A few
    numbers may be no dates, such as 20240230; they become NaT.
    """
    low, high = numbers.min(), numbers.max()
    form = {6: "%y%m%d", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}.get(len(f"{high:.0f}"), "")
    if form and re.match(r"(1[7-9]|2[01])|\d{6}$", f"{low:.0f}") and not (numbers % 1).any():
        stamps = _parse(numbers.astype(np.int64).astype(str).tolist(), form)
        if np.mean(stamps.notna()) > 0.95:
            return stamps
    for per_second in (1, 1e3, 1e6, 1e9):
        if 3e8 * per_second <= low and high < 4e9 * per_second:
            return pd.DatetimeIndex(np.datetime64("1970") + as_timedelta(numbers / per_second))
    minutes = 1440 * np.median(np.diff(np.unique(numbers), prepend=low))
    named = re.fullmatch(rf"(.*\W)?({DATE_WORD}).*", name_words(name))
    if (named or round(minutes, 1) in (5, 10, 15, 30, 60)) and low >= 10_000 and high < 80_000:
        grain = 60 if minutes > 4.8 else 1  # a fraction of a day is saved with few digits: 45322.04167 is one o'clock
        return pd.DatetimeIndex(np.datetime64("1899-12-30") + as_timedelta(np.round(numbers * 86_400 / grain) * grain))
    return None


def _parse(parts: list[str], form: str) -> pd.DatetimeIndex:
    stamps = pd.DatetimeIndex(pd.to_datetime(parts, format=form, errors="coerce"))
    if "%y" in form and stamps.notna().any():
        last = with_century(pd.Series(stamps.dropna().year % 100)).max()
        while (late := stamps.year > last).any():
            stamps = stamps.where(~late, stamps - pd.DateOffset(years=100))
    return stamps


def _regularity(stamps: pd.DatetimeIndex) -> float:
    """Score how even the steps are, from 0 to about 1. Swapping day and month makes jumps, which lowers the score."""
    steps = np.abs(np.diff((stamps - stamps[0]).total_seconds()))
    steps = steps[steps > 0]
    return float(np.median(steps) / steps.mean()) if len(steps) else 1.0
