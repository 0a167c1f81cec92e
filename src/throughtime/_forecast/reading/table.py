"""Read a file as a table of target columns in time order."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from ..errors import InputError, listed, quote
from .layout import Column, find_columns
from .numeric import NumberReader, likely_marker
from .text import read_rows
from .timeline import find_timeline


@dataclass(frozen=True)
class Table:
    names: list[str]
    values: np.ndarray  # [rows, columns], oldest first, NaN where missing
    time_name: str = "step"
    times: pd.Index | None = None  # timestamps or numbers
    notes: list[str] = field(default_factory=list)  # what the user should know about how the file was read


def read_table(
    path: Path,
    targets: Sequence[str] = (),
    *,
    missing: Sequence[str] = (),
    decimal: str | None = None,
    dates: str | None = None,
) -> Table:
    """Read `targets`, or every numeric column but times and row numbers.

    Args:
        path: A CSV, TSV or text table.
        targets: Column names, in any letter case.
        missing: Cells that mean "no value", beside the usual ones.
        decimal: The decimal mark, "." or ",", where the file does not show it.
        dates: The order of a date's parts, "dmy", "mdy" or "ymd", where the file does not show it.
    """
    notes: list[str] = []
    try:
        rows, separator = read_rows(path)
        columns = find_columns(rows, separator, notes)
        reader = NumberReader(columns, separator, decimal, missing)
        timeline = find_timeline(columns, reader, dates, notes)
        if targets:
            chosen = list({column.name: column for column in (_named(columns, name) for name in targets)}.values())
        else:
            chosen = _numeric([column for column in columns if column.name not in timeline.used], reader, notes)
            if timeline.counters:
                notes.append(f"Taken for times or row numbers, and not forecast: {listed(timeline.counters)}.")
        values = np.stack([reader.read(column) for column in chosen], axis=1)[timeline.order]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    names = [column.name for column in chosen]
    if assumed := [reader.assumed[name] for name in names if name in reader.assumed]:
        notes.append(f"At {assumed[0]} was read as a decimal fraction; if its mark sets off thousands, pass --decimal.")
    if absent := int(np.isnan(values).sum()):
        notes.append(f"{absent:,} of {values.size:,} values are missing; they count in neither loss nor score.")
    notes += _marker_notes(names, values)
    times = None if timeline.times is None else timeline.times[timeline.order]
    return Table(names, values, timeline.name, times, notes)


def _named(columns: list[Column], name: str) -> Column:
    def fold(text: str) -> str:
        return " ".join(unicodedata.normalize("NFKC", text).casefold().split())

    found = [column for column in columns if column.name == name]
    found = found or [column for column in columns if fold(column.name) in (fold(name), f"column {name}")]
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{quote(name)} may mean {listed([column.name for column in found])}; spell it exactly")
    raise InputError(f"there is no column {quote(name)}; the columns are {listed([column.name for column in columns])}")


def _numeric(columns: list[Column], reader: NumberReader, notes: list[str]) -> list[Column]:
    numeric = [column for column in columns if reader.is_numeric(column)]
    others = [column.name for column in columns if column not in numeric]
    if not numeric:
        found = f" (no numbers in {listed(others)})" if others else ""
        raise InputError(f"no column holds numbers other than times and row numbers{found}; name one with --target")
    if others:
        notes.append(f"Left out, as they hold no numbers: {listed(others)}.")
    return numeric


def _marker_notes(names: list[str], values: np.ndarray) -> list[str]:
    suspects: dict[float, list[str]] = {}
    for name, column in zip(names, values.T, strict=True):
        if (marker := likely_marker(column)) is not None:
            suspects.setdefault(marker, []).append(name)
    return [
        f"{marker:.12g} looks like a mark for missing values in {listed(where)}; if so, pass --missing {marker:.12g}"
        for marker, where in list(suspects.items())[:3]
    ]
