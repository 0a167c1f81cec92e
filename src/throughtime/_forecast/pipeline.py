"""The command's work, from a table to scores and a forecast, with no terminal and no files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

import throughtime as tt

from .errors import InputError, listed
from .protocol import Scaling, Split, plan
from .reading.table import Table
from .saved import Trained
from .scoring import Score, find_season, repeat_season, score
from .spacing import calendar_seasons
from .training import Progress, train


@dataclass(frozen=True)
class Evaluation:
    split: Split
    test: Score
    baselines: dict[str, Score]

    @property
    def winner(self) -> str:
        """Which has the least test MSE. A tie goes to the simplest."""
        scores = {**self.baselines, "model": self.test}
        return min(scores, key=lambda name: scores[name].mse)


def usable(table: Table, split: Split, *, chosen: bool) -> Table:
    """Leave out the columns with nothing to learn from, or refuse them if the user has `chosen` them."""
    keep = (~np.isnan(table.values[: split.train])).sum(axis=0) >= 2
    if not keep.all():
        empty = listed([name for name, kept in zip(table.names, keep, strict=True) if not kept])
        if chosen or not keep.any():
            raise InputError(f"{empty}: under two values in the {split.train:,} training rows; change --split")
        names = [name for name, kept in zip(table.names, keep, strict=True) if kept]
        notes = [*table.notes, f"Left out, with under two values in the training part: {empty}."]
        table = replace(table, names=names, values=table.values[:, keep], notes=notes)
    _require_values(table, split.validation_rows, "validation")
    _require_values(table, split.test_rows, "test")
    blank = np.isnan(table.values[split.test_rows.start : split.test_rows.stop]).all(axis=0)
    if untested := [name for name, is_blank in zip(table.names, blank, strict=True) if is_blank]:
        note = f"Forecast but not tested, with no value in the test part: {listed(untested)}."
        table = replace(table, notes=[*table.notes, note])
    return table


def fit(
    table: Table, split: Split, horizon: int, season: int | None, seed: int, missing: Sequence[str], progress: Progress
) -> Trained:
    scaling = Scaling.fit(table.values[: split.train])
    values = scaling.apply(table.values, table.names)
    calendar = calendar_seasons(None if table.times is None else table.times[: split.train])
    season = season or find_season(values[: split.train], calendar, horizon)
    model = train(values, split, horizon, season, seed, progress)
    return Trained(model, table.names, scaling, season, split, len(values), list(missing))


def split_for_saved(trained: Trained, table: Table, split: Split | None, horizon: int) -> Split | None:
    """Where to test a saved model: None if the table is fit only for a forecast."""
    rows = len(table.values)
    try:
        planned, _ = plan(rows, split or (trained.split if rows == trained.rows else None), horizon)
        _require_values(table, planned.test_rows, "test")
    except InputError:
        if split:
            raise
        return None
    return planned


def evaluate(trained: Trained, table: Table, split: Split, horizon: int) -> Evaluation:
    values, model, part = trained.scaling.apply(table.values, table.names), trained.model, split.test_rows
    with tt.fresh(model):
        forecaster = model.forecaster(model.prepare(values), part.start - 1)
        test = score(lambda rows: forecaster(rows)[..., :horizon], values, part, horizon)
    seasons = {"last_value": 1, "seasonal": trained.season}
    baselines = {name: score(repeat_season(values, n, horizon), values, part, horizon) for name, n in seasons.items()}
    return Evaluation(split, test, baselines)


def forecast_after(trained: Trained, table: Table, row: int, horizon: int) -> np.ndarray:
    """The `[horizon, columns]` values expected after `row`, in the table's units."""
    values, model = trained.scaling.apply(table.values[: row + 1], table.names), trained.model
    with tt.fresh(model):
        scaled = model.forecaster(model.prepare(values), row)(range(row, row + 1))
    return trained.scaling.undo(scaled[0, :, :horizon].T)


def _require_values(table: Table, rows: range, part: str) -> None:
    if np.isnan(table.values[rows.start : rows.stop]).all():
        raise InputError(
            f"every value of {listed(table.names)} is missing in the {part} part "
            f"(rows {rows.start + 1:,} to {rows.stop:,}); change --split"
        )
