"""The step between rows: what it says of seasons and gaps, and the times that follow the last row."""

import numpy as np
import pandas as pd
from pandas.tseries.offsets import BaseOffset

_DAY = pd.Timedelta(days=1)


def future_times(times: pd.Index | None, rows: int, horizon: int) -> pd.Index:
    """The times of the next `horizon` rows; without times, their row numbers."""
    ahead = np.arange(1, horizon + 1)
    if times is None or times[0] == times[-1]:
        return pd.Index(rows + ahead)
    if isinstance(times, pd.DatetimeIndex):
        step = _step(times)
        return pd.DatetimeIndex([times[-1] + step * int(n) for n in ahead])
    return pd.Index(times[-1] + np.median(np.diff(times.unique())) * ahead)


def calendar_seasons(times: pd.Index | None) -> list[int]:
    """The rows in a day, or for longer steps in a week and in a year."""
    if not isinstance(times, pd.DatetimeIndex) or times[0] == times[-1]:
        return []
    step = _step(times)
    if isinstance(step, pd.offsets.BusinessDay):
        return [5]
    length = (times[-1] + step * 12 - times[-1]) / 12
    periods = [_DAY] if length < _DAY else [7 * _DAY, 365.25 * _DAY]
    return [season for period in periods if (season := round(period / length)) > 1]


def gap_notes(times: pd.Index | None) -> list[str]:
    if not isinstance(times, pd.DatetimeIndex) or times[0] == times[-1]:
        return []
    step = _step(times)
    spans = times[1:] - times[:-1]
    longest = 3 * _DAY if isinstance(step, pd.offsets.BusinessDay) else 1.5 * (times[0] + step * 2 - times[0]) / 2
    gaps = np.flatnonzero(spans > longest)
    if not len(gaps):
        return []
    first = str(times[gaps[0]]).removesuffix(" 00:00:00")
    return [f"Gaps in time: {len(gaps):,} (the first after {first}). Each row counts as one step, whatever its time."]


def _step(times: pd.DatetimeIndex) -> BaseOffset | pd.Timedelta:
    times = times.unique()
    usual = (times[1:] - times[:-1]).sort_values()[(len(times) - 2) // 2]
    months = round(usual / (30.44 * _DAY))
    if months and times.is_month_end.all():
        return pd.offsets.MonthEnd(months)
    if months and times.day.nunique() <= 4:
        return pd.DateOffset(months=months)
    if usual == _DAY and len(times) > 10 and (times.day_of_week < 5).all():
        return pd.offsets.BusinessDay()
    return usual
