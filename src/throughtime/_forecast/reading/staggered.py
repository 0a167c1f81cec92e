"""Staggered series, whose times never coincide, such as those of sensors that report a few seconds apart."""

import numpy as np
import pandas as pd


def are_staggered_series(
    group: np.ndarray, times: pd.Index | None, measured: list[np.ndarray], *, named: bool = False
) -> bool:
    """Whether groups of rows that alternate in time are separate series, and not labels such as the weather.

    `group` numbers each row's group. The groups are series if each has a regular step of its own. If their column is
    `named` like a key, such as "sensor", it is also enough that their `measured` values clearly differ.
    """
    rows = pd.DataFrame(dict(enumerate(measured))).assign(time=_seconds(times, len(group))).sort_values("time")
    group = group[rows.index]
    own, overall = rows.groupby(group).diff().abs(), rows.diff().abs()
    step, gap = own["time"].median(), overall["time"].quantile(0.25)
    # Shifts, weekdays and seasons also recur regularly, but with a calendar period, and spread evenly over it.
    calendar = np.isclose(step / 86_400, [1, 7, 365], rtol=0.01).any() or not isinstance(times, pd.DatetimeIndex)
    calendar = calendar and step < 4 * gap * (group.max() + 1)
    even = _have_regular_steps(own["time"], group) and step > 1.5 * gap
    apart = (own.mean() < overall.mean() / 2).any()
    return len(group) >= 8 * (group.max() + 1) and bool((even or apart) if named else (even and not calendar))


def align_rounds(group: np.ndarray, times: pd.Index | None, notes: list[str]) -> pd.Index | None:
    """If the series are staggered, group the rows into rounds, and give each round the time of its first row.

    A round has at most one row of each series.
    """
    if times is None or not group.any():
        return times
    order = times.argsort(kind="stable")
    seconds = pd.Series(_seconds(times, len(group))[order])
    steps = seconds.groupby(group[order]).diff()
    step, gaps = steps.groupby(group[order]).median().min(), seconds.drop_duplicates().diff()
    if not gaps.quantile(0.05) < 0.75 * step or (
        gaps.size < 0.95 * len(times) and not _have_regular_steps(steps, group[order])
    ):
        return times  # the series share their times, although some may lack rows
    series_count = group.max() + 1
    first, start, end, seen = np.empty_like(order), 0, -np.inf, set[int]()
    for row, series, second in zip(order.tolist(), group[order].tolist(), seconds.tolist(), strict=True):
        if series in seen or not second < end:
            start, end, seen = row, second + step * (1 - 0.5 / series_count), set()
        seen.add(series)
        first[row] = start
    notes.append("The series report at different times. Each round of readings got the time of its first row.")
    return times[first]


def _have_regular_steps(steps: pd.Series, group: np.ndarray) -> bool:
    """Whether most steps are close to the median step of their own group."""
    return bool((steps / steps.groupby(group).transform("median")).dropna().between(0.75, 1.25).mean() > 0.75)


def _seconds(times: pd.Index | None, rows: int) -> np.ndarray:
    times = pd.RangeIndex(rows) if times is None else times
    return np.asarray((times - times[0]).total_seconds() if isinstance(times, pd.DatetimeIndex) else times, float)
