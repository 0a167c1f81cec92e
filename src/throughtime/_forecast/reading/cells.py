"""What one cell looks like, judged without its column: enough to find the separator, the header and the footer."""

import re
import unicodedata
from typing import Literal

Kind = Literal["missing", "number", "date", "text"]

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "-nan", "null", "none", "nil", "missing", "<na>", "nat", "\\n", "?", "#n/a", "#nv"}
    | {"-", "--", "---", "–", "—", ".", "..", "...", "inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# Digits, with what people write around them: -$1,200.50   (3.5)   12,5 %   20 °C   7 kWh   5-
NUMBER = re.compile(
    r"(?P<open>\()?(?P<sign>[-+])?(?P<currency>[$€£¥₹] ?)?(?P<inner_sign>[-+])?"
    r"(?P<digits>[.,]?\d+(?:[.,]\d+|[ '’]\d{3})*\.?(?:[eE][-+]?\d+)?)"
    r"(?P<unit> ?(?:[%$€£¥₹]|°[CF]?)| [^\W\d][^\s\d]{0,5})?(?(open)\)|(?P<last_sign>-)?)"
)
# No reading is given to these, but their row is data, not a header or a remark.
_NEARLY_A_NUMBER = re.compile(r"(?:about|approx\.?|ca\.?|circa|[~<>≈≤≥]=?) ?-?\d[\d.,]*|-?\d[\d.,]* ?\*", re.IGNORECASE)
CLOCK = re.compile(r"(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)?", re.IGNORECASE)
_DATE = re.compile(
    r"\d{1,4}([-/]|\. ?)\d{1,2}\1\d{1,4}(?![\d.,]\d)|\d{1,4}[-/]\d{1,4}$|\d{1,2}:\d\d|\d{8}[T ]\d"
    rf"|\d{{4}}[- ]?[QMW]\d|Q[1-4][- /]?\d{{4}}|\d{{4}} ?年|\d{{1,2}}\.? [^\W\d]{{3,9}}\.? \d{{4}}"
    rf"|(?:[a-z]{{3,9}},? )?(?:\d{{1,4}}(?:st|nd|rd|th)?[-/. ]*(?:{MONTHS})|(?:{MONTHS})[a-z]{{0,6}}[-/. ]*\d)"
    r"|(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? \d+[-/.]\d",
    re.IGNORECASE,
)


def plain(cell: str) -> str:
    """Turn full-width digits, special spaces and typographic minus signs into their ASCII forms."""
    if not cell.isascii():
        cell = re.sub("[\u200b-\u200f\ufeff]", "", unicodedata.normalize("NFKC", cell))
        cell = re.sub(r"[−–](?=[\d.,])", "-", cell).strip()
    return cell.removeprefix("'")  # a spreadsheet's mark for a number stored as text


def kind(cell: str) -> Kind:
    cell = plain(cell)
    if cell.lower() in MISSING:
        return "missing"
    if _DATE.match(cell):
        return "date"
    return "number" if NUMBER.fullmatch(cell) or _NEARLY_A_NUMBER.fullmatch(cell) else "text"


def is_value(cell: str) -> bool:
    return kind(cell) in ("number", "date")
