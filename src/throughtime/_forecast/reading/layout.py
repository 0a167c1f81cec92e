"""Find the table among a file's rows: titles and the header above it, totals and remarks below."""

import re
from collections import Counter
from typing import NamedTuple

from ..errors import InputError, quote
from .cells import CLOCK, Kind, is_value, kind, plain
from .text import SPACES, Row

MAX_COLUMNS = 1000

_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|mean|average|avg)\b", re.IGNORECASE)
_UNIT = re.compile(r"(?![txyzXYZ]$)(?:[(\[].*[)\]]|.*[°%/].*|[-a-z]{0,3}|[kmM]?[A-Z]h?|units?|[-:]+|[dmy]{2,4}\W.*)")


class Column(NamedTuple):
    name: str
    cells: list[str]
    lines: list[int]

    def at(self, cell: str) -> str:
        """Say where `cell` first stands, for a message."""
        return f"line {self.lines[self.cells.index(cell)]}, column {quote(self.name)}: {quote(cell)}"


def find_columns(rows: list[Row], separator: str, notes: list[str]) -> list[Column]:
    """Return the table's columns, each with a name of its own. Those with neither name nor cells are left out."""
    if (width := max(len(row.cells) for row in rows)) > MAX_COLUMNS:
        raise InputError(
            f"a row has {width:,} cells, over the limit of {MAX_COLUMNS:,} columns; time must run down the rows"
        )
    kinds = _usual_kinds(rows)
    header, first = _find_header(rows, kinds)
    body = [row for row in rows[first:] if not row.comment and not (header and row.cells == header.cells)]
    footer = []
    while body and _is_footer(body[-1], kinds):
        footer.append(body.pop())
    if footer:
        text = next((cell for cell in footer[-1].cells if cell), "")
        notes.append(f"Line {footer[-1].line} ({quote(text)}) and what follows it was left out as a footer.")
    if not body:
        raise InputError("the file has no rows of numbers")
    names = _names(header, body, separator)
    _check_widths(body, len(names), separator, notes)
    lines = [row.line for row in body]
    columns, seen = [], Counter[str]()
    for index, name in enumerate(names):
        cells = [row.cells[index] if index < len(row.cells) else "" for row in body]
        if name or any(cells):
            name = " ".join(name.split()) or f"column {index + 1}"
            seen[name] += 1
            columns.append(Column(name if seen[name] == 1 else f"{name} ({seen[name]})", cells, lines))
    return columns


def _usual_kinds(rows: list[Row]) -> dict[int, Kind]:
    """The columns that hold mostly numbers or mostly dates, by position."""
    counts: dict[int, Counter[Kind]] = {}
    for row in rows[:: len(rows) // 100 + 1]:
        for index, cell in enumerate(() if row.comment else row.cells):
            if (found := kind(cell)) != "missing":
                counts.setdefault(index, Counter())[found] += 1
    usual = {index: max(count, key=lambda k: (count[k], k != "text")) for index, count in counts.items()}
    return {index: found for index, found in usual.items() if found != "text"}


def _is_data(row: Row, kinds: dict[int, Kind]) -> bool:
    found = [(usual, kind(row.cells[index])) for index, usual in kinds.items() if index < len(row.cells)]
    if row.comment or ("date", "text") in found:
        return False
    if ("date", "date") in found and len(found) > 1:
        return True
    return sum(actual in ("number", "date") for _, actual in found) > sum(actual == "text" for _, actual in found)


def _find_header(rows: list[Row], kinds: dict[int, Kind]) -> tuple[Row | None, int]:
    """Return the row of names, if any, and the index of the first row of data."""
    runs = (i for i in range(len(rows)) if all(_is_data(row, kinds) for row in rows[i : i + 3]))
    first = next(runs, -1)
    if first < 0:
        raise InputError("the file has no rows of numbers")
    numbered = [cell for cell in rows[first].cells if cell]
    if first == 0 and len(rows[0].cells) > 1 and numbered == [str(n) for n in range(len(numbered))]:
        return rows[0], 1  # how pandas names the columns of an array

    def merit(index: int) -> tuple[int, ...]:
        filled = [cell for cell in rows[index].cells if cell]
        under_a_row = index > 0 and rows[index - 1].line == rows[index].line - 1
        units = under_a_row and sum(bool(_UNIT.fullmatch(cell)) for cell in filled) > len(filled) / 2
        fits = len(rows[index].cells) <= len(rows[first].cells)
        return not rows[index].comment, fits, len(set(filled)), -sum(map(is_value, filled)), not units, index

    def could_name(row: Row) -> bool:
        # A title fills few of the columns.
        wide = 2 * sum(map(bool, row.cells)) >= len(kinds) and (len(row.cells) > 1 or len(kinds) == 1)
        return wide and any(kind(cell) == "text" for cell in row.cells) and not _is_data(row, kinds)

    best = max((index for index in range(first) if could_name(rows[index])), key=merit, default=None)
    # Rows of units are passed over, but an early row with a faulty or missing cell is data, to be judged later.
    for index in range(0 if best is None else best + 1, first):
        cells = rows[index].cells
        if _is_data(rows[index], kinds) or (best is not None and any(map(is_value, cells))):
            first = index
            break
        if all(kind(cell) == "missing" and not cell.startswith("-") for cell in cells):
            first = index
            break
    if best is None or (rows[best].comment and len(rows[best].cells) != len(rows[first].cells)):
        return None, first
    return rows[best], first


def _is_footer(row: Row, kinds: dict[int, Kind]) -> bool:
    dates = [row.cells[index] for index, usual in kinds.items() if usual == "date" and index < len(row.cells)]
    if any(kind(cell) == "date" for cell in dates):
        return False
    if any(_TOTAL.match(cell) for cell in row.cells):
        return True
    return not any(map(is_value, row.cells)) and any(kind(cell) == "text" for cell in row.cells)


def _names(header: Row | None, body: list[Row], separator: str) -> list[str]:
    usual = Counter(len(row.cells) for row in body).most_common(1)[0][0]
    if header is None:
        return [""] * usual
    names = list(header.cells)
    if usual == len(names) + 1 and len(body[0].cells) == usual:
        clocks = [index for index, cell in enumerate(body[0].cells) if CLOCK.fullmatch(plain(cell))]
        if separator == SPACES and clocks:  # the space between date and time was taken for a separator
            names.insert(clocks[0], "time of day")
        elif all(row.cells[0] == str(number) for number, row in enumerate(body, 1)):  # R does not name row numbers
            names.insert(0, "")
    return names


def _check_widths(body: list[Row], width: int, separator: str, notes: list[str]) -> None:
    short = [row for row in body if len(row.cells) < width]
    for row in body:
        if any(row.cells[width:]) or (separator == SPACES and len(row.cells) < width):
            cause = "a name or a number holds an unquoted separator"
            if separator == SPACES:
                cause = "with spaces as separators, names need quotes and missing values need NA"
            raise InputError(f"line {row.line} has {len(row.cells)} cells, but the table has {width} columns; {cause}")
    if 0 < len(short) < len(body):
        notes.append(f"Rows that end early: {len(short):,} (first: line {short[0].line}). The rest counts as missing.")
