"""From a file's bytes to rows of cells: the encoding and the separator."""

import codecs
import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from .cells import is_value, kind

MAX_BYTES = 50_000_000
MAX_LINES = 1_000_000
MAX_CELLS = 5_000_000
SPACES = " "
NO_SEPARATOR = "\0"  # decoded text holds none, so each line is one cell

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, with which it begins
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TABLES = {
    b"PK\3\4": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF",
}


class Row(NamedTuple):
    line: int
    cells: list[str]
    comment: bool = False


def read_rows(path: Path) -> tuple[list[Row], str]:
    """Return the file's rows that are not empty, and the separator."""
    text = _decode(_read(path)).rstrip("\x1a")
    _limit(max(text.count("\n"), text.count("\r")), MAX_LINES, "lines")
    lines = re.split(r"\r*\n|\r", text)
    if declared := re.fullmatch(r'"?sep=(.)"?\W*', lines[0], re.IGNORECASE):
        separator, lines[0] = declared[1], ""
    else:
        separator = _find_separator(lines)
    cells = (len(line.split(None if separator == SPACES else separator)) for line in lines if line)
    _limit(sum(cells), MAX_CELLS, "cells")
    rows = list(_split(lines, separator))
    if not rows:
        raise InputError("the file is empty")
    return rows, separator


def _limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise InputError(f"the file has {count:,} {what}, over the limit of {most:,}; keep fewer rows or columns")


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"the file is over the limit of {MAX_BYTES // 10**6} MB; keep fewer rows or columns")
    return data


def _decode(data: bytes) -> str:
    for magic, what in _NOT_TABLES.items():
        if data.startswith(magic):
            raise InputError(f"the file is {what}, not a text table; save it as CSV")
    encodings = [encoding for mark, encoding in _MARKS if data.startswith(mark)][:1]
    head = data[:2000]
    if not encodings and head.count(0) > len(head) // 4:
        encodings = ["utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"]
    for encoding in encodings or ["utf-8", "cp1252", "latin-1"]:
        try:
            text = data.decode(encoding).replace("\ufeff", "")
        except UnicodeDecodeError:
            continue
        if NO_SEPARATOR in text:  # fixed-width exports pad cells with it
            text = re.sub(r'(?<=[^\0])\0+(?=[,;|"\t\r\n]|$)', "", text)
        if NO_SEPARATOR not in text:
            return text
    raise InputError("the file is binary or damaged, not a text table; save it as CSV")


def _find_separator(lines: list[str]) -> str:
    """Judge by lines from all over the file, so that a long preamble is outvoted."""
    sample = [line[:20_000] for line in lines[:: len(lines) // 200 + 1] if re.search(r"\d", line)]
    sample = [re.sub(r'"([^"]*)"', _stand_in, line) for line in sample if not line.startswith("# ")]
    split = {mark: [row.cells for line in sample for row in _split([line], mark)] for mark in "\t;|, "}

    def divides(mark: str) -> bool:
        return sum(len(cells) > 1 and any(map(is_value, cells)) for cells in split[mark]) > len(sample) / 2

    def leaves_text(mark: str) -> bool:
        return sum(any(map(_is_text, cells)) for cells in split[mark]) > len(sample) / 2

    for mark in "\t;|":
        if divides(mark):
            return mark
    if _is_column_with_commas(lines, sample):
        return NO_SEPARATOR
    spaced = divides(SPACES) and not leaves_text(SPACES)
    if spaced and sum(bool(re.search(r"\d,\d+ +[-+]?\d", line)) for line in sample) > len(sample) / 2:
        return SPACES  # 1,5 2,5 3,5
    if divides(",") and not (spaced and leaves_text(",")):
        return ","
    return SPACES if divides(SPACES) else NO_SEPARATOR if sample else ","


def _stand_in(quoted: re.Match[str]) -> str:
    """What is in quotes says nothing of the separator."""
    return '"0"' if is_value(quoted[1]) else '"a"'


def _is_text(cell: str) -> bool:
    return kind(cell) == "text" or (kind(cell) == "date" and "," in cell)  # 12:00,5 only begins like a date


def _is_column_with_commas(lines: list[str], sample: list[str]) -> bool:
    """Tell one column of numbers like 20,7 from two columns of integers: by a line that has no second cell."""
    number = re.compile(r"\s*[-+]?[\d.]+(,\d+)?\s*")
    if sum(bool(number.fullmatch(line)) for line in sample) <= 0.8 * len(sample):
        return False
    if any(re.search(r"\.(?!\d{3}\b)", line) for line in sample if "," in line and number.fullmatch(line)):
        return False
    above = ""
    for line in lines:
        if number.fullmatch(line):
            break
        above = line.strip() or above
    return "," not in above if above else any("," not in line for line in sample)


def _split(lines: list[str], separator: str) -> Iterator[Row]:
    comments = {number for number, line in enumerate(lines, 1) if line.startswith("# ")}
    lines = [line[2:] if number in comments else line for number, line in enumerate(lines, 1)]
    if separator == SPACES:
        lines = [line.replace("\t", " ").strip() for line in lines]
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            if reader.line_num - number > 20:
                raise csv.Error
            cells = [cell.strip() for cell in cells]
            # A table of one column writes a missing value as "", to tell it from an empty line.
            if any(cells) or lines[number - 1] == '""':
                yield Row(number, cells, number in comments)
            number = reader.line_num + 1
    except csv.Error:
        raise InputError(f"line {number} opens a quote that is not closed, or is too long for a table") from None
