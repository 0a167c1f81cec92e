"""From columns of text to numbers: decimal and thousands marks, and missing values."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..errors import InputError, quote
from .cells import MISSING, NUMBER, plain
from .layout import Column

_EXPONENT = r"(?:[eE][-+]?\d+)?"
_SPELLING = {  # by decimal mark; groups of two digits are the Indian 12,34,567
    ".": re.compile(rf"(?:\d*|[1-9]\d{{0,2}}(?:[, '’]\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}})(?:\.\d*)?{_EXPONENT}"),
    ",": re.compile(rf"(?:\d*|[1-9]\d{{0,2}}(?:[. '’]\d{{3}})+)(?:,\d+)?{_EXPONENT}"),
}
_TO_FLOAT = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}


class NumberReader:
    """Reads the columns of one table, which settle for each other whether 1,234 is more or less than two."""

    def __init__(self, columns: Sequence[Column], separator: str, decimal: str | None, missing: Sequence[str]) -> None:
        self.separator, self.decimal = separator, decimal
        self.assumed: dict[str, str] = {}  # by column, a cell that only custom makes a decimal fraction
        self.missing = MISSING | {plain(marker.strip()).lower() for marker in missing}
        numeric = (marker.replace(",", ".") for marker in map(plain, missing))
        self.markers = [float(marker) for marker in numeric if re.fullmatch(rf"[-+]?\d+\.?\d*{_EXPONENT}", marker)]
        self.marks = {mark for column in columns if (mark := _shown_mark(self._matches(_sample(column))))}

    def is_numeric(self, column: Column) -> bool:
        """Whether at least half of the cells that are not missing are numbers."""
        filled = [cell for cell in column.cells if cell.lower() not in self.missing]
        sample = filled[:: len(filled) // 200 + 1]
        return bool(sample) and 2 * sum(bool(NUMBER.fullmatch(plain(cell))) for cell in sample) >= len(sample)

    def read(self, column: Column) -> np.ndarray:
        """Return the column as float64, with NaN where a value is missing."""
        matches = self._matches(column.cells)
        mark = self._decimal_mark(column, matches)
        values, units = {}, {}
        for cell, match in matches.items():
            if match is None:
                raise InputError(
                    f"{column.at(cell)} is not a number; mend it, or pass --missing {quote(cell)} if it means no value"
                )
            if not _SPELLING[mark].fullmatch(match["digits"]):
                raise InputError(f"{column.at(cell)} is not a number with {mark!r} as decimal mark; mend it")
            negative = match["open"] or "-" in (match["sign"], match["inner_sign"], match["last_sign"])
            values[cell] = float(match["digits"].translate(_TO_FLOAT[mark])) * (-1 if negative else 1)
            if abs(values[cell]) > 1e100 and values[cell] not in self.markers:
                raise InputError(f"{column.at(cell)} is too large; pass it to --missing if it means no value")
            units[(match["unit"] or "").strip(" $€£¥₹")] = cell
        if len(units) > 1:
            cell = next(cell for unit, cell in units.items() if unit)
            raise InputError(f"{column.at(cell)} has a unit or a word that other cells lack; write them all alike")
        numbers = np.array([values.get(cell, math.nan) for cell in column.cells])
        return np.where(np.isin(numbers, self.markers), math.nan, numbers)

    def _matches(self, cells: Sequence[str]) -> dict[str, re.Match[str] | None]:
        distinct = ((cell, plain(cell)) for cell in dict.fromkeys(cells))
        return {cell: NUMBER.fullmatch(text) for cell, text in distinct if text.lower() not in self.missing}

    def _decimal_mark(self, column: Column, matches: dict[str, re.Match[str] | None]) -> str:
        if mark := self.decimal or _shown_mark(matches):
            return mark
        digits = {cell: match["digits"] for cell, match in matches.items() if match}
        unsure = [cell for cell, text in digits.items() if re.search("[.,]", text)]
        if not unsure:
            return "."
        written = "," if "," in digits[unsure[0]] else "."
        if len(self.marks) == 1:
            mark = next(iter(self.marks))
        elif self.separator == "," or written == ".":
            mark = "."  # as programs write it
        elif self.separator == ";":
            mark = ","  # spreadsheets turn to semicolons because the comma is their decimal mark
        # Among 987 and 850, a 1.234 is unlikely to be less than two, whatever other columns do.
        hundreds = sum(len(text) == 3 for text in digits.values())
        if mark and not (mark == written and hundreds >= 3 and all(len(digits[cell]) <= 6 for cell in unsure)):
            if self.separator == ";" and len(self.marks) != 1:
                self.assumed[column.name] = column.at(unsure[0])
            return mark
        raise InputError(
            f"{column.at(unsure[0])} is ambiguous: its mark may set off decimals or thousands; "
            "pass --decimal point or --decimal comma"
        )


def _sample(column: Column) -> list[str]:
    return column.cells[:: len(column.cells) // 500 + 1]


def _shown_mark(matches: dict[str, re.Match[str] | None]) -> str | None:
    """The decimal mark of most of the cells that can be read in only one way."""
    votes = Counter[str]()
    for match in matches.values():
        possible = [mark for mark, spelling in _SPELLING.items() if match and spelling.fullmatch(match["digits"])]
        if len(possible) == 1:
            votes[possible[0]] += 1
            if votes[possible[0]] > 100:
                break
    return votes.most_common(1)[0][0] if votes else None


def likely_marker(values: np.ndarray) -> float | None:
    """A value that probably stands for "missing": an extreme that recurs, or is all nines, far from the others."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) < 8:
        return None
    for index, others in ((0, distinct[1:]), (-1, distinct[:-1])):
        value = float(distinct[index])
        apart = np.abs(others - value).min() > others[-1] - others[0] or (value <= -1 and others[0] >= 0)
        if value != 0 and apart and (counts[index] >= 3 or re.fullmatch(r"-?99+(\.9+)?", f"{value:.12g}")):
            return value
    return None
