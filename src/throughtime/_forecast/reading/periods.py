"""Labels that number a period: a year and a part of it, such as 2024T1 or 1871.01, or one number, such as FY2023."""

import re
from statistics import mode

import numpy as np
import pandas as pd

from ..errors import COUNT_ROWS, ODD_ONE, InputError, quote
from .cells import KEY_NAME, YEAR, name_words, normalize, refuse_cells, sample
from .months import months_named

GROUPED_YEAR = r"^([12])[.,](\d{3})$"  # 2,016
PER_YEAR = {"month": 12, "doy": 366, "week": 53, "quarter": 4}
USUAL_PARTS = (2, 3, 4, 6, 12, 13, 52, 53, 365, 366)  # of a year
_UNIT_OF = {"q": "quarter", "m": "month", "month": "month", "w": "week"}  # KW may be a week or a quarter
_TWO_YEARS = r"(\d{4})[-/–](\d{4}|\d\d)\b"
_ROMAN = {"i": "1", "ii": "2", "iii": "3", "iv": "4"}


def is_even(values: np.ndarray, share: float = 0.75) -> bool:
    """Whether this share of the distinct values lies the same distance apart."""
    steps = np.diff(np.unique(values))
    return len(steps) > 0 and bool(np.isclose(steps, np.median(steps), rtol=0.03, atol=0).mean() >= share)


def are_years(values: np.ndarray) -> bool:
    """Whether numbers lie in the range of years, and mostly a year or less apart, or 2, 5 or 10 years."""
    step = np.median(np.diff(np.unique(values), prepend=values.min() - 1))
    return bool(values.min() >= 1500 and values.max() <= 2200 and (step <= 1 or step in (2, 5, 10)))


def period_starts(years: np.ndarray, parts: np.ndarray, per_year: int, name: object) -> pd.DatetimeIndex:
    """Return the first day of each numbered part of a year. `name` is that of the column of parts.

    If `per_year` is 0, the numbers show how many parts a year has: they count up to that, and start over.
    """
    if not per_year:
        most = int(parts.max())
        whole = most > 1 and len(np.unique(parts)) >= most and parts[years == years.min()].max() == most
        per_year = most if whole and np.ptp(years) else next(n for n in (12, 53, 366) if n >= most)
    start, count = (years.astype(int) - 1970).astype("M8[Y]"), parts.astype(int) - 1
    if 12 % per_year == 0:
        days = start + (count * 12 // per_year).astype("m8[M]")
    elif per_year in (52, 53):
        # Week 1 holds 4 January. ISO weeks begin on Monday and US ones on Sunday, so other years have a week 53.
        fourth = start.astype("M8[D]") + 3
        calendars = [np.busday_offset(fourth, 0, "backward", day) + 7 * count for day in ("Mon", "Sun")]
        if not (fitting := [days for days in calendars if len(set(days)) == len(set(100 * years + parts))]):
            raise InputError(f"{quote(str(name))} has a week 53 or 0 that neither ISO nor US weeks have; {COUNT_ROWS}")
        days = min(fitting, key=np.ptp)
    else:
        days = start + np.round(count * 365 / min(per_year, 365)).astype("m8[D]")
    return pd.DatetimeIndex(days.astype("M8[us]"))


def read_periods(column: pd.Series) -> pd.DatetimeIndex | None:
    """Return the first day of each period, or None if the labels are not a year and a numbered or named part of it."""
    if (found := _split_labels(column, 2)) is None:
        return None
    word, unlike, digits = found
    years, parts = sorted(digits, key=lambda number: (number.str.len().max() <= 2, _changes(number)))
    # A year of two digits, as in Jan-18 or 18-01, shows by changing at most half as often as its part.
    short = years.str.len().max() <= 2 and 2 * _changes(years) <= _changes(parts) + 1 and ":" not in column.iloc[0]
    if short and parts.astype(int).max() <= (4 if word and word != "month" else 12):
        years = with_century(years.astype(int)).astype(str)
    if not word and parts.str.startswith("0").any() and column.str.contains("[.,]").all():
        parts = parts.str.ljust(2, "0")  # as a number, October 1871 loses its last digit: 1871.1
    numbered = parts.astype(int).between(int(word != "w"), 366).all() and (word != "month" or parts is digits[0])
    if not numbered or not years.str.fullmatch(YEAR).all():
        return None
    refuse_cells(column, unlike, ODD_ONE)
    days = parts.str.len().min() == 3 and parts.astype(int).max() > 16  # accounts also write 12 to 16 periods as 001
    unit = _UNIT_OF.get(word, "doy" if days else "month" if name_words(column.name) == "month" else "")
    return period_starts(years.to_numpy(int), parts.to_numpy(int), PER_YEAR.get(unit, 0), column.name)


def period_labels(column: pd.Series, values: np.ndarray) -> pd.Series | None:
    """Write numbers such as 1871.01, 20241 or 202401 as labels of periods, if their parts count up."""
    column = column.where(column.str.fullmatch(r"[0-9]+([.,][0-9]+)?"), np.char.mod("%.12g", values))
    if column.str.fullmatch(r"(0?[1-9]|1[0-2])(19|20)\d\d").all():  # the month comes first
        column = column.str[-4:] + column.str[:-4].str.zfill(2)
    labels = column.str.replace(rf"^({YEAR})(\d{{1,3}})$", r"\1-\2", regex=True)
    found = labels.str.extract(rf"^(?:{YEAR}[-.,](\d{{1,3}})|(\d\d?)[.,]{YEAR})\b").astype(float).max(axis=1)
    parts = np.unique(found.dropna() if found.count() > 0.75 * len(found) else found)  # whole years may be among them
    counts_up = parts.min() > 0 and len(parts) > max(1, parts[-1] / 2) and parts[-1] in USUAL_PARTS
    packed = column.str.fullmatch(r"\d{4}(0\d|1[0-2])|(19|20)\d\d[0-3]\d\d").all()  # with a month, or a day of the year
    return labels if counts_up or packed else None


def numbered_labels(column: pd.Series, *, named: bool) -> tuple[str, np.ndarray] | None:
    """Read names of months, or labels with one number such as FY2023 or Q1. Return their unit, if any, and numbers.

    A few words may be names of months by chance, so they count only if the column is `named` after a unit of time.
    """
    if column.str.fullmatch(r"\d-(0[1-9]|1[0-2])").all():  # 3-01 is a month of the third year, which has no date
        return "", (12 * (column.str[0].astype(float) - 1) + column.str[2:].astype(float)).to_numpy()
    if (found := _split_labels(column, 1)) is None:
        return None
    word, unlike, (numbers,) = found
    if word == "month" and (named or numbers.nunique() > 4):
        refuse_cells(column, unlike, "is not the name of a month; correct it")
    elif word == "month" or unlike.any():
        return None
    return "" if KEY_NAME.fullmatch(name_words(column.name)) else _UNIT_OF.get(word, ""), across_centuries(numbers)


def across_centuries(column: pd.Series) -> np.ndarray:
    """Return a column as numbers. If they are years that pass from 99 to 00, add their centuries."""
    numbers = column.astype(float)
    wraps = numbers.max() == 99 == numbers.diff().abs().max() and numbers.nunique() < 100
    return (with_century(numbers) if wraps else numbers).to_numpy()


def _split_labels(column: pd.Series, count: int) -> tuple[str, pd.Series, list[pd.Series]] | None:
    """If most labels have the same letters and `count` numbers, take them apart. A month's name is the first number.

    Return those letters, which labels are of another form, and the digits of the rest.
    """
    spans = sample(column).str.extract(_TWO_YEARS).dropna().astype(int)
    split_years = len(spans) > 1 and ((spans[1] - spans[0]) % 100 == 1).all()  # 2019/20 counts as 2019

    def split(label: str, month: int) -> tuple[str, list[str]]:
        label = re.sub(r"(?<=\d)(st|nd|rd|th|er|e|ème|o)\b", "", normalize(label).lower())
        label = re.sub(r"(?<![^\W\d])(iv|i{1,3})\b", lambda roman: _ROMAN[roman[0]], label)
        numbers = re.findall(r"\d{1,15}", re.sub(_TWO_YEARS, r"\1", label) if split_years else label)
        return ("month", [str(month), *numbers]) if month else (re.sub(r"[\W\d_]", "", label), numbers)

    forms = [(word, len(numbers)) for word, numbers in map(split, sample(column), months_named(sample(column)))]
    word, _ = usual = mode(forms)
    if usual[1] != count or forms.count(usual) < len(forms) / 2:
        return None
    labels = dict(zip(distinct := column.unique(), map(split, distinct, months_named(distinct)), strict=True))
    alike = {label: numbers for label, (letters, numbers) in labels.items() if (letters, len(numbers)) == usual}
    digits = pd.DataFrame([alike[label] for label in column if label in alike])
    return word, pd.Series(~column.isin(alike).to_numpy()), [digits[n] for n in range(count)]


def _changes(column: pd.Series) -> int:
    return int((column != column.shift()).sum()) - 1


def with_century(years: pd.Series) -> pd.Series:
    """Complete years of two digits. They form one span, which ends at their widest gap, and in 2045 at the latest."""
    distinct = np.unique(years)
    last = 2045 - (2045 - distinct[np.diff(distinct, append=distinct[0] + 100).argmax()]) % 100
    return last - (last - years) % 100
