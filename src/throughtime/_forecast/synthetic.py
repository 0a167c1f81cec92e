"""The series that the command forecasts when it is given no file."""

import numpy as np

from .reading.table import Table

_SUBSTEPS = 10  # Euler steps for each row
_DELAY = 17 * _SUBSTEPS
_TRANSIENT = 500  # rows, until the series has reached its attractor


def mackey_glass(rows: int, seed: int) -> Table:
    """The chaotic dx/dt = 0.2 x(t − 17) / (1 + x(t − 17)^10) − 0.1 x(t), sampled at whole t."""
    x = np.random.default_rng(seed).uniform(1.1, 1.3, _DELAY + 1).tolist()
    for _ in range((_TRANSIENT + rows) * _SUBSTEPS):
        delayed = x[-1 - _DELAY]
        x.append(x[-1] + (0.2 * delayed / (1 + delayed**10) - 0.1 * x[-1]) / _SUBSTEPS)
    return Table(["mackey_glass"], np.array(x[::_SUBSTEPS][-rows:])[:, None])
