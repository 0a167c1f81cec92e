"""Recognise what a cell or a column name holds. A column is a pandas Series of text, indexed by line number."""

import re
import unicodedata
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow

from ..errors import InputError, quote

Kind = Literal["missing", "number", "date", "text"]

LIMITS = {"lines": 1_000_000, "cells": 5_000_000, "columns": 1000, "bytes": 50_000_000}

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "-nan", "null", "none", "nil", "missing", "<na>", "nat", "\\n", "?", "#n/a", "#nv"}
    | {"-", "--", "---", "–", "—", ".", "..", "...", "inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", ":", ": c", ": z", ": u", "***", "****"}
)
YEAR = r"(?:1\d|2[01])\d\d"
SURE_TIME_NAME = re.compile(r"year|yyyy(mm)?|jahr|a[nñ]n?o|ann[eé]e|ds|date|date ?time|time ?(stamp|period)")
KEY_NAME = re.compile(  # the name of a key: a column that says which series a row belongs to
    r"(.* )?(id|key|code|series|store|shop|item|sku|product|dept|station|site|sensor|device|meter|machine|stn"
    r"|zone|region|country|county|entity|city|location|firm|company|symbol|ticker|group|sex)|.* (no|nbr)"
)
# Digits, with what people write around them: -$1,200.50   (3.5)   12,5 %   20 °C   7 kWh   1.2M   5-
NUMBER = re.compile(
    r"(?P<before>\(?[-+]?(?:[$€£¥₹] ?)?[-+]?)(?P<digits>[.,]?\d+(?:[.,]\d+|[ '’]\d{3})*\.?(?:[eE][-+]?\d+)?)"
    r"(?P<unit> ?(?:[%$€£¥₹]|°[CF]?)|[kKmMbBT]|[mb]n| [A-Za-zÀ-鿿][^\s\d)]{0,5}|)(?P<after>[)-]?)"
)
# What statistical offices write after a value that is provisional, estimated or revised, or has a footnote.
FLAG = r"[*#†‡]+|[(\[]?(?:[cefprsAEPR]|(?i:prov|prel|est|rev|vorl)[a-zä]*\.?)[)\]]?|[(\[][a-z\d][)\]]| \d\)| b?d?e?p?u?"
# Cells such as "about 4" or "<0.5" are not parsed, but they show that their row is data, and not a header or a remark.
_NEARLY_A_NUMBER = re.compile(r"(?:about|approx\.?|ca\.?|circa|[~<>≈≤≥]=?) ?-?\d[\d.,]*", re.IGNORECASE)
CLOCK = re.compile(
    r"(?P<hour>\d\d?)[:h](?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))? ?(?:(?P<half>[AaPp])\.?[Mm]\.?)?"
)
DATE = re.compile(  # how a date begins
    r"\d{1,4}([-/]|\. ?)\d{1,2}\1\d{1,4}(?![\d.,]\d)|\d{1,4}[-/]\d{1,4}$|\d{1,2}[:h]\d\d|\d{8}[T :]\d|\d{4} ?[年년]"
    rf"|{YEAR}[- ]?[a-z]{{1,2}}\d|(?:[QTHS]\d|\d[QTHS])\W?(?:{YEAR}|\d\d)$|[a-z]{{3,9}},? \d+[-/.]\d+[-/.]\d"
    r"|\d{1,4}[-/. ]*[^\W\d]{3,9}[-/. ]*\d\d|[^\W\d]{3,9}\.? \d\d?,? \d{4}",
    re.IGNORECASE,
)


class Stored(str):
    """A number that a workbook or a Parquet file stores as one. `float` gives it back exactly."""


def check_size(lines: int = 0, cells: int = 0, columns: int = 0, size: int = 0) -> None:
    """Raise an error if any of these counts is over its limit. `size` is in bytes."""
    for count, (what, most) in zip((lines, cells, columns, size), LIMITS.items(), strict=True):
        if count > most:
            raise InputError(f"the table, unpacked, is over the limit of {most:,} {what}; keep fewer rows or columns")


def normalize(cell: str) -> str:
    """Convert other scripts' digits, special spaces and minus signs to ASCII, and 3PM to 3:00 PM. Drop flags."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", re.sub(r"[\u200b-\u200f\ufeff]|(?<=\d)[¹²³⁰-⁾]+\)?$", "", cell))
        cell = re.sub(r"\d", lambda digit: str(int(digit[0])), re.sub(r"[−–](?=[\d.,])", "-", cell)).strip()
    if cell.endswith(("AM", "PM")):
        cell = re.sub(r"(?<![\d:.])(\d\d?) ?(?=[AP]M$)", r"\1:00 ", cell)
    # ' is a spreadsheet's mark for a number stored as text. After a time, EST is a zone and not an estimate.
    return re.sub(rf"^'|(?<=[\d%])(?!(?<=:\d\d) EST) ?(?:{FLAG})$", "", cell)


def normalize_column(column: pd.Series) -> pd.Series:
    """Normalise all cells of a column. The result is indexed by position, and uses Arrow's fast string methods."""
    text = pd.Series(column.to_numpy(), dtype=pd.ArrowDtype(pyarrow.string()))
    if (unusual := text.str.contains(rf"[^ -~]|^'|[AP]M$|[\d%] ?(?:{FLAG})$").to_numpy(bool, na_value=False)).any():
        text.iloc[np.flatnonzero(unusual)] = [normalize(cell) for cell in text[unusual]]
    return text


def to_float(text: pd.Series) -> pd.Series:
    return text.str.replace(",", ".").astype("float64[pyarrow]").astype(float)


def kind(cell: str) -> Kind:
    cell = normalize(cell)
    if cell.lower() in MISSING:
        return "missing"
    if DATE.match(cell):
        return "date"
    return "number" if NUMBER.fullmatch(cell) or _NEARLY_A_NUMBER.fullmatch(cell) else "text"


def is_value(cell: str) -> bool:
    return kind(cell) in ("number", "date")


def comparable(name: str) -> str:
    """Return a form of a name in which letter case, spacing and Unicode variants make no difference."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def name_words(name: object) -> str:
    """Return a column name as lower-case words, without a unit in brackets: "HourEnding (CST)" gives "hour ending"."""
    spaced = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", str(name)).lower()
    return re.sub(r"^#(?=\w)|(?<=\w) *[(\[].*", "", spaced).strip()


def sample(column: pd.Series, size: int = 500) -> pd.Series:
    return column.iloc[:: len(column) // size + 1]


def refuse_cells(column: pd.Series, where: pd.Series, fault: str) -> None:
    """Raise an error about the first cell for which `where`, indexed by position, is true. `{}` stands for the cell."""
    if where.any():
        cell = quote(column.iloc[row := where.index[int(where.argmax())]])
        raise InputError(f"line {column.index[row]}, column {quote(str(column.name))}: {cell} {fault.format(cell)}")
