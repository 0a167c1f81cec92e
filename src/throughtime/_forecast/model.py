"""The forecasting model: one LSTM for all columns, which predicts each value's distance from a moving average.

An LSTM's output is bounded, so by itself it cannot follow a level or a seasonal swing that is larger than those in its
training data. Moving averages track both, as in Holt-Winters smoothing. The LSTM learns how far to trust them, and what
they miss.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import throughtime as tt

from .scoring import Forecaster, carried_forward, pieces

UNITS = 48
BURN_IN = 1000  # rows that warm up the state before the first forecast; far more than the LSTM learns to remember


class Features(NamedTuple):
    """The model's inputs, `[rows, columns, ...]`. Those of a row are computed from that row and earlier ones only."""

    inputs: Tensor  # [..., 4]: the residual, the distance from the level, the next row's profile, and a missing flag
    level: Tensor  # [..., 1], the moving average
    profile: Tensor  # [..., n], the usual distance from the level in each of the next n rows, for up to one season

    def take(self, rows: range) -> "Features":
        return Features(*(tensor[rows.start : rows.stop] for tensor in self))


class Model(nn.Module):
    """Forecasts `horizon` rows ahead from every row.

    Each column of the table is one row of the batch, so the weights do not depend on the number or the order of the
    columns. The level is averaged over about `span` rows, and the seasonal profile over about `cycles` seasons.
    """

    def __init__(self, horizon: int, season: int, span: int, cycles: int, units: int = UNITS) -> None:
        super().__init__()
        self.shape = {"horizon": horizon, "season": season, "span": span, "cycles": cycles, "units": units}
        self.horizon, self.season, self.span, self.cycles, self.units = self.shape.values()
        self.rnn = tt.Stateful(nn.LSTM(4, units))
        self.head = nn.Linear(units, horizon)
        self.trust = nn.Linear(units, 1)  # how much to scale the seasonal profile
        self.persistence = nn.Parameter(torch.zeros(horizon))  # how much of the latest residual carries on
        for weight in (*self.head.parameters(), *self.trust.parameters()):
            nn.init.zeros_(weight)

    def forward(self, features: Features, starts: Tensor | None = None, lengths: Tensor | None = None) -> Tensor:
        """Return the forecasts, `[rows, columns, horizon]`."""
        inputs, level, profile = features
        hidden = self.rnn(inputs, starts=starts, lengths=lengths)
        profile = profile.tile(-(-self.horizon // self.season))[..., : self.horizon]
        return level + self.head(hidden) + (1 + self.trust(hidden)) * profile + self.persistence * inputs[..., :1]

    def prepare(self, values: np.ndarray) -> Features:
        """Compute the features of standardised `values`, `[rows, columns]`."""
        season = self.season
        level = pd.DataFrame(values).ewm(span=self.span, ignore_na=True).mean().fillna(0.0).to_numpy()
        # To average over seasons, reshape to one row for each season. A blank season goes first, to delay the average.
        distance = np.pad(values - level, ((season, -len(values) % season), (0, 0)), constant_values=np.nan)
        folded = pd.DataFrame(distance.reshape(len(distance) // season, -1))
        usual = folded.ewm(span=self.cycles, ignore_na=True).mean().fillna(0.0).to_numpy().reshape(distance.shape)
        expected, upcoming = usual[: len(values)], usual[1 : len(values) + 1]
        filled = carried_forward(values)
        inputs = [np.nan_to_num(values - level - expected), filled - level, upcoming, np.isnan(values)]
        profile = _tensor(usual[1:]).unfold(0, min(season, self.horizon), 1)[: len(values)]  # a view
        return Features(_tensor(np.stack(inputs, axis=-1)), _tensor(level[..., None]), profile)

    @torch.no_grad()
    def forecaster(self, features: Features, first: int) -> Forecaster:
        """Warm up the state, and return a function that gives the forecasts made at row `first` and later.

        Use it inside `tt.fresh(model)`. The function carries the state, so ask for the rows in order, with none left
        out.
        """
        width = features.inputs.shape[1] * self.units
        for rows in pieces(range(max(0, first - BURN_IN), first), width):
            self.rnn(features.take(rows).inputs)

        @torch.no_grad()
        def forecast(rows: range) -> np.ndarray:
            return torch.cat([self(features.take(part)) for part in pieces(rows, width)]).numpy()

        return forecast


def _tensor(array: np.ndarray) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)
