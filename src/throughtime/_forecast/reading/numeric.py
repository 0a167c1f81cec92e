"""Parse columns of text as numbers, with decimal and thousands marks, suffixes such as K and M, and missing values."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice
from statistics import mode

import numpy as np
import pandas as pd

from ..errors import InputError
from .cells import MISSING, NUMBER, describe_cell, normalize, normalize_column, refuse_cells, sample, to_float

_SPELLING = {  # by decimal mark; groups of two digits are the Indian 12,34,567
    ".": r"(?:\d*|[1-9]\d{0,2}(?:[, '’]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.\d*)?(?:[eE][-+]?\d+)?",
    ",": r"(?:\d*|[1-9]\d{0,2}(?:[. '’]\d{3})+)(?:,\d+)?(?:[eE][-+]?\d+)?",
}
_POWERS = {"k": 3, "m": 6, "mn": 6, "b": 9, "bn": 9, "t": 12}
_FLAG = re.compile(r" [bdepu]{1,3}")  # statistical offices mark a break, an estimate or a provisional value


class NumberReader:
    """Parses the numeric columns of one table.

    It looks at all columns together, because one column may show whether the comma in another's 1,234 is a decimal
    mark.
    """

    def __init__(self, frame: pd.DataFrame, separator: str, decimal: str | None, missing: Sequence[str]) -> None:
        self.separator, self.decimal = separator, decimal
        self.remarks: dict[object, str] = {}  # for each column, a note on a cell that could be read in another way
        self.missing = MISSING | {normalize(marker.strip()).lower() for marker in missing}
        numbers = (normalize(marker).strip().replace(",", ".") for marker in missing)
        self.markers = [float(text) for text in numbers if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text)]
        self.cells = {str(name): self._without_missing(column) for name, column in frame.items()}
        found = {name: [*map(NUMBER.fullmatch, sample(text).tolist())] for name, text in self.cells.items()}
        self.numeric = [name for name, matches in found.items() if matches and np.mean([*map(bool, matches)]) >= 0.5]
        self.evident_marks = {name: _evident_mark(match["digits"] for match in found[name] if match) for name in found}
        self.marks = set(self.evident_marks.values()) - {""}

    def read(self, column: pd.Series) -> np.ndarray:
        """Return the column as float64, with NaN where a value is missing."""
        text, mark = self.cells[str(column.name)], self.decimal or self.evident_marks[str(column.name)]
        bare = text.str.fullmatch(rf"-?\d+(?:[{mark}]\d+)?" if mark else r"-?\d+").all()
        values = to_float(text) if bare else self._read_formatted(column, text.str.extract(f"^{NUMBER.pattern}$"), mark)
        values = values[~values.isin(self.markers)]
        refuse_cells(column, values.abs() > 1e100, "is too large; pass --missing={} if it means no value")
        return values.reindex(range(len(column))).to_numpy(copy=True)

    def _read_formatted(self, column: pd.Series, cells: pd.DataFrame, mark: str) -> pd.Series:
        """Parse a column that has thousands marks, signs or units. `cells` holds the groups of the `NUMBER` pattern."""
        digits = cells["digits"]
        unread = digits.isna() | (cells["before"].str.startswith("(") != (cells["after"] == ")"))
        refuse_cells(column, unread, "is not a number; correct it, or pass --missing={} if it means no value")
        mark = mark or _evident_mark(digits.unique()) or self._likely_mark(column, digits)
        units = cells["unit"].drop_duplicates()
        # 5m and 300 K are lengths and temperatures, unless the column has other multiples too.
        powers = {unit: _POWERS[unit.strip().lower()] for unit in units if unit.strip().lower() in _POWERS}
        if len(set(powers.values())) == 1:
            powers = {unit: power for unit, power in powers.items() if unit[0] != " " and unit != "m"}
        units = units.map(lambda unit: "" if unit in powers or _FLAG.fullmatch(unit) else unit.strip(" $€£¥₹"))
        if units.nunique() > 1:
            refuse_cells(column, units != "", "has a unit or a word that other cells lack; write them all alike")
        for unit, power in powers.items():
            digits = digits.mask(cells["unit"] == unit, digits + f"e{power}")
        misspelled = ~digits.str.fullmatch(_SPELLING[mark])
        refuse_cells(column, misspelled, f"is not a number with {mark!r} as decimal mark; correct it")
        values = to_float(digits.str.replace(rf"[^\deE+{mark}-]", "", regex=True))
        values = values.mask((cells["before"] + cells["after"]).str.contains("[(-]"), -values)
        if (scaled := cells["unit"].isin(powers)).any():
            self.remarks[column.name] = (
                f"At {describe_cell(column, scaled)} was read as {values[scaled].iloc[0]:,.15g}."
            )
        return values

    def _without_missing(self, column: pd.Series) -> pd.Series:
        """Return the cells of a column that are not missing, indexed by position."""
        text = normalize_column(column)
        return text[~text.str.lower().isin(self.missing)]

    def _likely_mark(self, column: pd.Series, digits: pd.Series) -> str:
        """Choose the decimal mark of a column whose cells would all be valid with either mark, or raise an error."""
        if not (unsure := digits.str.contains("[.,]")).any():
            return "."
        written = "," if "," in digits[unsure].iloc[0] else "."
        # Programs write decimal points. Spreadsheets separate with semicolons where the comma is the decimal mark.
        usual = "." if written == "." else {",": ".", ";": ","}.get(self.separator)
        mark = min(self.marks) if len(self.marks) == 1 else usual
        # Among values such as 987 and 850, 1.234 probably means 1234, whatever mark the other columns use.
        if not mark or (mark == written and (digits.str.len() == 3).sum() >= 3 and digits.str.len().max() <= 6):
            raise InputError(
                f"{describe_cell(column, unsure)} is ambiguous: its mark may separate decimals or thousands; "
                "pass --decimal point or --decimal comma"
            )
        if self.separator == ";" and len(self.marks) != 1:
            remark = "was read as a decimal fraction; if its mark separates thousands, pass --decimal"
            self.remarks[column.name] = f"At {describe_cell(column, unsure)} {remark}."
        return mark


def _evident_mark(digits: Iterable[str]) -> str:
    """Return the decimal mark that the unambiguous cells mostly use, or "" if all cells are ambiguous."""
    fits = ([mark for mark, spelling in _SPELLING.items() if re.fullmatch(spelling, cell)] for cell in digits)
    return mode([*islice((marks[0] for marks in fits if len(marks) == 1), 25)] or [""])


def likely_marker(values: np.ndarray) -> float | None:
    """Return a value that probably stands for "missing", or None.

    That is a minimum or maximum that lies far from the other values, and that either recurs or is all nines.
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) < 8:
        return None
    for index, others in ((0, distinct[1:]), (-1, distinct[:-1])):
        value = float(distinct[index])
        apart = np.abs(others - value).min() > others[-1] - others[0] or (value <= -1 and others[0] >= 0)
        if value != 0 and apart and (counts[index] >= 3 or re.fullmatch(r"-?99+(\.9+)?", f"{value:.12g}")):
            return value
    return None
