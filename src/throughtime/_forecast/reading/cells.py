"""Recognise what a cell or a column name holds. A column is a pandas Series of text, indexed by line number."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow

from ..errors import InputError, quote

Kind = Literal["missing", "number", "date", "text"]

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "-nan", "null", "none", "nil", "missing", "<na>", "nat", "\\n", "?", "#n/a", "#nv"}
    | {"-", "--", "---", "–", "—", ".", "..", "...", "inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", ":", ": c", ": z", ": u", "***", "****"}
)
MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_MONTH_NAME = re.compile(  # one group for each month, in the languages of western Europe
    r"(?:(jan|ene|gen)|(f[eé][bv])|(m[aä]r|mrz|maa)|(a[pvb]r)|(ma[yig]|mei)|(jun|juin|giu)|(jul|juil|lug)|(aug|ao[uû]|ago)"
    r"|(se[pt])|(o[ckut]t)|(nov)|(d[eéi][cz]))[^\W\d]{0,7}\.?"
)
SURE_TIME_NAME = re.compile(r"year|ds|date|date ?time|time ?(stamp|period)")  # a column name that always means time
KEY_NAME = re.compile(  # the name of a key: a column that says which series a row belongs to
    r"(.* )?(id|key|code|nbr|no|series|store|shop|item|sku|product|dept|station|site|sensor|device|meter|machine|stn"
    r"|zone|region|country|entity|city|location|symbol|ticker|group)"
)
# Digits, with what people write around them: -$1,200.50   (3.5)   12,5 %   20 °C   7 kWh   1.2M   5-
NUMBER = re.compile(
    r"(?P<before>\(?[-+]?(?:[$€£¥₹] ?)?[-+]?)(?P<digits>[.,]?\d+(?:[.,]\d+|[ '’]\d{3})*\.?(?:[eE][-+]?\d+)?)"
    r"(?P<unit> ?(?:[%$€£¥₹]|°[CF]?)|[kKmMbBT]|[mb]n| [A-Za-zÀ-鿿][^\s\d)]{0,5}|)(?P<after>[)-]?)"
)
# Cells such as "about 4" or "<0.5" are not parsed, but they show that their row is data, and not a header or a remark.
_NEARLY_A_NUMBER = re.compile(r"(?:about|approx\.?|ca\.?|circa|[~<>≈≤≥]=?) ?-?\d[\d.,]*|-?\d[\d.,]* ?\*", re.IGNORECASE)
CLOCK = re.compile(
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))? ?(?:(?P<half>[AaPp])\.?[Mm]\.?)?"
)
_DATE = re.compile(
    r"\d{1,4}([-/]|\. ?)\d{1,2}\1\d{1,4}(?![\d.,]\d)|\d{1,4}[-/]\d{1,4}$|\d{1,2}:\d\d|\d{8}[T ]\d"
    rf"|\d{{4}}[- ]?[QMW]\d|Q[1-4][- /]?\d{{4}}|\d{{4}} ?年|\d{{1,2}}\.? [^\W\d]{{3,9}}\.? \d{{4}}"
    rf"|(?:[a-z]{{3,9}},? )?(?:\d{{1,4}}(?:st|nd|rd|th)?[-/. ]*(?:{MONTHS})|(?:{MONTHS})[a-z]{{0,6}}[-/. ]*\d)"
    r"|(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? \d+[-/.]\d",
    re.IGNORECASE,
)


def normalize(cell: str) -> str:
    """Convert the digits of other scripts, special spaces and typographic minus signs to ASCII, and 3PM to 3:00 PM."""
    if not cell.isascii():
        cell = re.sub("[\u200b-\u200f\ufeff]", "", unicodedata.normalize("NFKC", cell))
        cell = re.sub(r"\d", lambda digit: str(int(digit[0])), re.sub(r"[−–](?=[\d.,])", "-", cell)).strip()
    if cell.endswith(("AM", "PM")):
        cell = re.sub(r"(?<![\d:.])(\d\d?) ?(?=[AP]M$)", r"\1:00 ", cell)
    return cell.removeprefix("'")  # a spreadsheet's mark for a number stored as text


def normalize_column(column: pd.Series) -> pd.Series:
    """Normalise all cells of a column. The result is indexed by position, and uses Arrow's fast string methods."""
    text = pd.Series(column.to_numpy(), dtype=pd.ArrowDtype(pyarrow.string()))
    if (unusual := text.str.contains("[^ -~]|^'|[AP]M$").to_numpy(bool, na_value=False)).any():
        text.iloc[np.flatnonzero(unusual)] = map_distinct(text[unusual], normalize).tolist()
    return text


def to_float(text: pd.Series) -> pd.Series:
    return text.str.replace(",", ".").astype("float64[pyarrow]").astype(float)


def kind(cell: str) -> Kind:
    cell = normalize(cell)
    if cell.lower() in MISSING:
        return "missing"
    if _DATE.match(cell):
        return "date"
    return "number" if NUMBER.fullmatch(cell) or _NEARLY_A_NUMBER.fullmatch(cell) else "text"


def is_value(cell: str) -> bool:
    return kind(cell) in ("number", "date")


def month_number(cell: str) -> int:
    """1 for January and so on, and 0 for any other word."""
    return (match.lastindex or 0) if (match := _MONTH_NAME.fullmatch(comparable(cell))) else 0


def comparable(name: str) -> str:
    """Return a form of a name in which letter case, spacing and Unicode variants make no difference."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def name_words(name: object) -> str:
    """Return a column name as lower-case words, without a unit in brackets: "HourEnding (CST)" gives "hour ending"."""
    spaced = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", str(name)).lower()
    return re.sub(r"^#(?=\w)|(?<=\w) *[(\[].*", "", spaced).strip()


def sample(column: pd.Series, size: int = 500) -> pd.Series:
    return column.iloc[:: len(column) // size + 1]


def holds_dates(column: pd.Series) -> bool:
    cells = sample(column, 100).tolist()
    return sum(bool(_DATE.match(normalize(cell))) for cell in cells) > len(cells) / 2


def map_distinct(column: pd.Series, function: Callable[[str], Any]) -> np.ndarray:
    """Apply `function` to a column, once for each distinct cell."""
    codes, distinct = pd.factorize(column.to_numpy())
    return np.array([function(cell) for cell in distinct])[codes]


def describe_cell(column: pd.Series, where: pd.Series) -> str:
    """Describe the first cell for which `where` is true, for a message. `where` is indexed by position."""
    row = where.index[int(where.argmax())]
    return f"line {column.index[row]}, column {quote(str(column.name))}: {quote(column.iloc[row])}"


def refuse_cells(column: pd.Series, where: pd.Series, fault: str) -> None:
    """Raise an error about the first cell for which `where` is true, if any. `{}` in `fault` stands for the cell."""
    if where.any():
        cell = column.iloc[where.index[int(where.argmax())]]
        raise InputError(f"{describe_cell(column, where)} {fault.format(quote(cell))}")
