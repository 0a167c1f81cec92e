"""Combine a time that is spread over several columns, such as year, month, day and hour."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from .cells import KEY_NAME, map_distinct, month_number, name_words


class Unit(NamedTuple):
    """How to recognise a column that holds one unit of time."""

    names: str  # a pattern for the column's name
    low: int  # the range of its values
    high: int
    full: int = 0  # a column of another name must reach this value to count as the unit; 0 if only the name can tell
    label: str = ""  # a pattern for cells that are not plain numbers, such as Q1


_UNITS = {
    "year": Unit("year|yr|yy|yyyy|jahr|a[nñ]n?o|ann[eé]e|(fiscal|calendar) year", 0, 2200),
    "month": Unit("month|mo|mon|mm|mth|mnth|monat|m[eê]s|mois", 1, 12, 12, r"M\d\d"),
    "day": Unit("day|dy|dd|da|tag|d[ií]a|jour|day ?of ?month", 1, 31, 28),
    "doy": Unit("doy|day|day ?of ?year|julian ?day|jday|yday", 1, 366, 365),
    "week": Unit("week|wk|woche|kw|week ?of ?year", 0, 53, 52, r"W\d+"),
    "quarter": Unit("quarter|qtr|quartal|trimestre", 1, 4, 4, r"Q0?\d|\dQ"),
    "hour": Unit("hour|hr|hh|he|stunde|hora|heure|(hour|hr) ?(end|begin|start|of ?day).*", 0, 25, 18, r"HE? ?\d+"),
    "minute": Unit("minute|min|mn|mi|mm", 0, 59, 30),
    "second": Unit("second|sec|ss", 0, 60),
    "interval": Unit("interval|period", 1, 300),
    "weekday": Unit("weekday|dow|wday|day ?of ?week", 0, 7),
}
_NAME = "((delivery|settlement|trading|opr|oper|local|utc|iso) )?({})( (no|num|number|name))?"
_CERTAIN = _UNITS.keys() - {"interval"}  # column names that can mean nothing but time
_NEEDS = {"month": "year", "minute": "hour", "second": "minute"}  # alone, "min" or "mm" may be a measurement


def units_named(name: object) -> list[str]:
    """Return the units that a column of this name may hold. "mm" may be months or minutes, for example."""
    return [unit for unit, known in _UNITS.items() if re.fullmatch(_NAME.format(known.names), name_words(name))]


def is_steady(values: np.ndarray, share: float = 0.9) -> bool:
    """Whether nearly all changes go in one direction."""
    steps = np.diff(values)
    return bool(max((steps > 0).sum(), (steps < 0).sum()) >= share * np.count_nonzero(steps))


class TimeColumns:
    """Finds the columns that hold parts of the time, and combines them.

    A column is recognised by its name. If the parts that were found so far give several rows the same time, a further
    column may also be recognised by its values. With `given`, the user has named all columns of `frame` with --time.
    """

    def __init__(self, frame: pd.DataFrame, numbers: dict[str, np.ndarray], *, given: bool) -> None:
        self.position = {name: index for index, name in enumerate(frame.columns)}
        self.names: dict[str, str] = {}  # the column that is named after each unit
        self.used: list[str] = []  # the columns that went into the time
        self.guessed: list[str] = []  # those of them that were recognised by their values alone
        self.unnamed_or_given = {name for name in frame.columns if given or re.fullmatch(r"column \d+", name)}
        self.values = {name: values for name, values in numbers.items() if not (values % 1 != 0).any()}
        for name in frame.columns:
            for unit in self._read(name, frame[name], numbers.get(name)):
                fits = _UNITS[unit].low <= self.values[name].min() and self.values[name].max() <= _UNITS[unit].high
                alone = name_words(name) in ("mm", "min", "sec") and _NEEDS[unit] not in self.names
                if fits and not alone and self.names.setdefault(unit, name) == name:
                    break

    def _read(self, name: str, column: pd.Series, numbers: np.ndarray | None) -> list[str]:
        """Return the units that a column may hold, and store its cells as numbers, such as 3 for "March"."""
        units = units_named(name)
        if numbers is None and len(cells := column.unique()) <= 60:
            if len(cells) > (0 if units else 3) and all(month_number(cell) > 0 for cell in cells):
                self.values[name], units = map_distinct(column, month_number), ["month"]
            for unit in _UNITS if units else ("quarter", "month"):
                if all(cell and re.fullmatch(_UNITS[unit].label, cell) for cell in cells):
                    self.values[name], units = map_distinct(column, lambda cell: float(re.sub(r"\D", "", cell))), [unit]
        elif numbers is not None and units == ["year"] and numbers[0] % 1 == 0 and np.isnan(numbers).any():
            self.values[name] = pd.Series(numbers).ffill().to_numpy()  # a year is often written only once
        elif name in self.values and re.fullmatch("hour|hr|time|hhmm|hrmn", name_words(name)):
            hours, minutes = np.divmod(self.values[name], 100)
            if 1 <= hours.max() <= 24 and minutes.max() < 60:
                self.values[name], units = hours + minutes / 60, ["hour"]
        return units if name in self.values else []

    def columns(self) -> list[str]:
        """Return the columns that hold parts of the time. They are not forecast, even if they were not used."""
        return [name for name in self.values if name_words(name) in _CERTAIN or self._is_sure(name)]

    def _is_sure(self, name: str) -> bool:
        """Whether a column really holds the unit that it is named after.

        A short name such as "hr" might be a measurement (heart rate), so its values must also mostly count in one
        direction.
        """
        named = name in self.names.values() and name != self.names.get("interval")
        return named and (name_words(name) in _CERTAIN or is_steady(self.values[name], 0.74))

    def days(self) -> np.ndarray | None:
        """Return each row's date, or None. It needs a year, and a month, week, quarter or day of the year."""
        years = [name for name, values in self.values.items() if values.min() >= 1700 and values.max() <= 2200]
        years = [name for name in years if name in self.unnamed_or_given or np.ptp(self.values[name])]
        name = self.names.get("year") or next((name for name in years if is_steady(self.values[name])), None)
        if name is None or (year := self.values[name]).min() < 1000:
            return None
        self.used = [name]
        start = (year - 1970).astype(int).astype("M8[Y]")
        if "day" in self.names and "month" not in self.names:
            self.names["doy"] = self.names.pop("day")
        for unit in sorted(("month", "doy", "week", "quarter"), key=lambda unit: unit not in self.names):
            if (part := self._use_column(unit, year)) is None:
                continue
            count = part.astype(int) - 1
            if unit == "doy":
                return start + count.astype("m8[D]")
            if unit == "week":  # week 1 holds 4 January
                return np.busday_offset(start + np.timedelta64(3, "D"), 0, "backward", "Mon") + 7 * count
            month = start + (count * (3 if unit == "quarter" else 1)).astype("m8[M]")
            day = self._use_column("day", 12 * year + part) if unit == "month" else None
            return month + (np.zeros_like(count) if day is None else day.astype(int) - 1).astype("m8[D]")
        self.used = []
        return None

    def seconds(self, days: np.ndarray) -> np.ndarray:
        """Return each row's time of day in seconds.

        Hour 24 is the midnight at the end of the day. A numbered interval, such as a half-hour settlement period, gets
        the time of its end.
        """
        seconds, length, day = np.zeros(len(days)), 86_400, days.astype("M8[D]").astype(float)
        for unit, size in (("hour", 3600), ("minute", 60), ("second", 1)):
            if (part := self._use_column(unit, day * 86_400 + seconds)) is None:
                break
            seconds, length = seconds + size * part, size
        if "interval" in self.names and _repeats(key := day * 86_400 + seconds):
            count = pd.Series(self.values[self.names["interval"]]).groupby(key).max().median()
            if (count in (4, 12) and length == 3600) or (count in (24, 48, 96, 288) and length == 86_400):
                self.used.append(self.names["interval"])
                ending = length == 3600 and seconds.min() > 0
                seconds = seconds + length * (self.values[self.used[-1]] / count - ending)
        return np.round(seconds)

    def _use_column(self, unit: str, coarser: np.ndarray) -> np.ndarray | None:
        """Return the values of the column that holds `unit`, if there is one, and record the column as used.

        `coarser` is each row's time in the larger units, which shows whether a finer unit is needed.
        """
        name = self.names.get(unit)
        if name and not self._is_sure(name) and not _repeats(coarser):
            return None
        if name is None and _UNITS[unit].full and _repeats(coarser):
            near = self.position[self.used[0]] if self.used else 0
            free = [name for name in self.values if name not in (*self.used, *self.names.values())]
            free.sort(key=lambda name: abs(self.position[name] - near))
            name = next((name for name in free[:8] if self._looks_like(name, unit, coarser)), None)
            self.guessed += [name] if name and name not in self.unnamed_or_given else []
        self.used += [name] if name else []
        return self.values[name] if name else None

    def _looks_like(self, name: str, unit: str, coarser: np.ndarray) -> bool:
        """Whether a column has the range of `unit`, and puts the rows in order when it is added to `coarser`."""
        values, (_, low, high, full, _) = self.values[name], _UNITS[unit]
        if name in self.unnamed_or_given:
            enough = values.max() >= full or (unit in ("month", "day", "doy") and np.ptp(coarser) == 0)
        else:
            enough = unit in ("month", "day", "hour") and values.max() >= max(full, high - 2)
            enough = enough and not KEY_NAME.fullmatch(name_words(name))
        return enough and low <= values.min() and values.max() <= high and is_steady(coarser * 400 + values)


def _repeats(times: np.ndarray) -> bool:
    """Whether many rows share their time with another row."""
    return len(pd.unique(times)) < 2 / 3 * len(times)
