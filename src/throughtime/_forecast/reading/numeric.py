"""Parse columns of text as numbers, with decimal and thousands marks, suffixes such as K and M, and missing values."""

import re
from collections.abc import Sequence
from itertools import islice
from statistics import mode

import numpy as np
import pandas as pd

from ..errors import InputError
from .cells import MISSING, NUMBER, YEAR, Stored, normalize, normalize_column, refuse_cells, sample, to_float
from .periods import GROUPED_YEAR, is_even
from .time_columns import units_named

_SPELLING = {  # by decimal mark; groups of two digits are the Indian 12,34,567
    ".": r"(?:[1-9]\d{0,2}(?:[, '’]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.\d*)?|\d*(?:\.\d*)?(?:[eE][-+]?\d+)?",
    ",": r"[1-9]\d{0,2}(?:[. '’]\d{3})+(?:,\d+)?|\d*(?:,\d+)?(?:[eE][-+]?\d+)?",
}
_POWERS = {"k": "e3", "m": "e6", "mn": "e6", "b": "e9", "bn": "e9", "t": "e12"}


def read_numbers(
    frame: pd.DataFrame, separator: str, decimal: str | None, missing: Sequence[str]
) -> tuple[dict[str, np.ndarray], dict[str, InputError]]:
    """Parse the columns that mostly hold numbers. Return the values of each, and the faults of those that have one."""
    blanks = MISSING | {normalize(marker.strip()).lower() for marker in missing}
    markers = pd.to_numeric([blank.replace(",", ".") for blank in blanks], errors="coerce")
    columns, numbers, faults = {}, {}, {}
    for name in frame.columns:
        cells = frame[name].reset_index(drop=True)
        stored = cells[[type(cell) is Stored for cell in cells]].astype(float)
        text = normalize_column(cells).drop(stored.index)
        text = _plain_years(text[~text.str.lower().isin(blanks)], name)
        if len(stored) > len(text) or 2 * sum(map(bool, map(NUMBER.fullmatch, sample(text)))) >= len(sample(text)) > 0:
            columns[name] = stored, text, decimal or _evident_mark(text)
    marks = {mark for *_, mark in columns.values() if mark}
    for name, (stored, text, mark) in columns.items():
        try:
            values = _parse(frame[name], text, mark or _likely_mark(frame[name], text, marks, separator))
            values = pd.concat([values, stored]).sort_index().mask(lambda values: values.isin(markers))
            refuse_cells(frame[name], values.abs() > 1e100, "is too large; pass --missing={} if it means no value")
            numbers[name] = values.reindex(range(len(frame))).to_numpy()
        except InputError as error:  # it matters only if the column is a target
            faults[name] = error
    return numbers, faults


def _plain_years(text: pd.Series, name: str) -> pd.Series:
    """Write 2,016 as 2016, if the column is named as a year, or holds a run of years that all occur equally often."""
    years = text.str.replace(GROUPED_YEAR, r"\1\2", regex=True)
    counts = years.value_counts() if years.str.fullmatch(YEAR).all() else pd.Series()
    run = len(counts) >= 8 and is_even(counts.index.to_numpy(int), 0.9) and (counts == counts.median()).mean() > 0.75
    return years if run or units_named(name) == ["year"] else text


def _evident_mark(text: pd.Series) -> str:
    """Return the decimal mark that the unambiguous cells mostly use, or "" if there are none."""
    cells = filter(None, map(NUMBER.fullmatch, text[text.str.contains("[.,]")].unique()))
    fits = ([mark for mark, spelling in _SPELLING.items() if re.fullmatch(spelling, cell["digits"])] for cell in cells)
    return mode([*islice((marks[0] for marks in fits if len(marks) == 1), 25)] or [""])


def _likely_mark(column: pd.Series, text: pd.Series, marks: set[str], separator: str) -> str:
    """Choose the decimal mark of a column with cells such as 1,234, given the `marks` that other columns show."""
    unsure = text.str.contains(r"\d[.,]\d")
    written = "," if text.str.contains(",").any() else "."
    mark = min(marks) if len(marks) == 1 else "." if written == "." or separator == "," else ""  # as programs write
    # Among values such as 987 and 850, 1.234 probably means 1234, whatever mark the other columns use.
    if not mark or (mark == written and text.str.fullmatch(r"\D*\d{3,4}\D*").sum() >= 3):
        fault = "is ambiguous: its mark may separate decimals or thousands; pass --decimal point or --decimal comma"
        refuse_cells(column, unsure, fault)
    return mark or "."


def _parse(column: pd.Series, text: pd.Series, mark: str) -> pd.Series:
    """Parse a column's `text`, whose decimal mark is `mark`."""
    if text.str.fullmatch(rf"-?\d+(?:[{mark}]\d+)?").all():
        return to_float(text)
    cells = text.str.extract(f"^{NUMBER.pattern}$")
    digits, signs, units = cells["digits"], cells["before"] + cells["after"], cells["unit"]
    unread = digits.isna() | (signs.str.startswith("(") != signs.str.endswith(")"))
    refuse_cells(column, unread, "is not a number; correct it, or pass --missing={} if it means no value")
    misspelled = ~digits.str.fullmatch(f"(?:{_SPELLING[mark]})")
    refuse_cells(column, misspelled, f"is not a number with {mark!r} as decimal mark; correct it")
    powers = units.str.strip().str.lower().map(_POWERS).astype(object).dropna()
    if powers.nunique() == 1:  # 5m and 300 K are lengths and temperatures, unless the column has other multiples too
        kelvin = re.search(r"(?i)^t\b|(?<![a-z])temp|kelvin", str(column.name))
        powers = powers[~units[powers.index].str.fullmatch("(?:[mK]| .*)" if kelvin else "(?:m| .*)")]
    if (currencies := text.str.extract("(?P<sign>[$€£¥₹])")["sign"].dropna()).nunique() > 1:
        refuse_cells(column, currencies != currencies.iloc[0], "is in another currency than the cells above it")
    if (units := units.str.strip(" $€£¥₹").mask(multiple := units.index.isin(powers.index), "")).nunique() > 1:
        refuse_cells(column, units != "", "has a unit or a word that other cells lack; write them all alike")
    values = to_float(
        digits.str.replace(rf"[^\deE+{mark}-]", "", regex=True) + powers.reindex(text.index, fill_value="")
    )
    values = values.mask(signs.str.contains("[(-]"), -values)
    marked = text.str.fullmatch(r"\(\d\)") | multiple  # (1) and 12B need values of their size
    plain = values[~marked]
    unlike = marked & (values.between(-9, 0) & (plain.min() >= 10) | (values > 1e5 * plain.abs().max()))
    if len(plain) > marked.sum() and plain.any() and (unlike == marked).all():
        refuse_cells(column, marked, "may be a number or have a footnote mark; write it plainly, or pass --missing={}")
    return values
