"""Backpropagation through time in PyTorch: right, fast and small in memory."""

from ._data.loader import StreamLoader
from ._data.split import split
from ._diagnostics.doctor import doctor
from ._objectives.inject import inject
from ._objectives.reinforce import reinforce

__all__ = ["StreamLoader", "doctor", "inject", "reinforce", "split"]
