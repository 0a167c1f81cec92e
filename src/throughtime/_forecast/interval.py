"""Prediction intervals, from the errors on the validation part. All values here are in standardised units."""

from typing import NamedTuple

import numpy as np

from .scoring import Forecaster, forecast_errors

_KEPT = 4_000_000  # the most errors to hold in memory; beyond that, a random sample is used
_LEVELS = np.linspace(0, 1, 1001)


class Spread(NamedTuple):
    """The distribution of the model's absolute errors on the validation part.

    One column at one step ahead has too few errors to estimate a quantile. So each error is divided by the mean for its
    column and step, and the quantiles are taken of all these ratios together.
    """

    sizes: np.ndarray  # [columns, horizon], the mean absolute error
    quantiles: np.ndarray  # of the absolute errors divided by those means, at levels 0, 0.001, ..., 1
    rows: int  # the length of the validation part

    @classmethod
    def measure(cls, forecaster: Forecaster, values: np.ndarray, part: range, horizon: int) -> "Spread":
        """Measure the errors of all forecasts of a row in `part`, including those made before `part` began."""
        truth = np.full((part.stop + horizon, values.shape[1]), np.nan)
        truth[part.start : part.stop] = values[part.start : part.stop]
        wider = range(max(1, part.start - horizon + 1), part.stop + horizon - 1)
        rng, share = np.random.default_rng(0), max(_KEPT / (values.shape[1] * horizon), 50) / len(wider)
        pieces = forecast_errors(forecaster, truth, wider, horizon)
        found = np.abs(np.concatenate([piece[rng.random(len(piece)) < share] for piece, _ in pieces]))
        counts, sums = (~np.isnan(found)).sum(axis=0), np.nansum(found, axis=0)
        sizes = np.where(counts > 0, sums / counts.clip(min=1), sums.sum() / max(1, counts.sum()))
        relative = (found / np.where(sizes > 0, sizes, np.nan)).ravel()
        relative = relative[~np.isnan(relative)]
        return cls(sizes, np.quantile(relative if len(relative) else [1.0], _LEVELS), len(part))

    def half_width(self, level: float, horizon: int) -> np.ndarray:
        """Return the interval's half-width, `[columns, horizon]`.

        With few validation rows a higher quantile is used, as in conformal prediction.
        """
        return np.asarray(self.sizes[:, :horizon] * np.interp(level * (1 + 1 / self.rows), _LEVELS, self.quantiles))


def coverage(forecaster: Forecaster, values: np.ndarray, part: range, half_width: np.ndarray) -> float:
    """The share of the known values in `part` that lie within the band."""
    inside = known = 0
    for piece, present in forecast_errors(forecaster, values, part, half_width.shape[1]):
        inside, known = inside + (np.abs(piece) <= half_width).sum(), known + present.sum()
    return float(inside / known)
