"""A loader's epoch and resume position, kept where `DataLoader` workers can see them."""

import contextlib
from typing import Any

import torch

MAX_WORKERS = 256
_EPOCH, _IN_WORKERS, _FIRST = range(3)  # indices into the shared tensor; worker w has the slot _FIRST + w


class Position:
    """The epoch, and the item at which the next pass over the data begins, in shared memory.

    Each worker holds a copy of the loader. If these were ordinary attributes, persistent workers would never see a new
    epoch, and newly started workers would skip to the resumed item in every epoch. Each worker has its own copy of the
    resume position, which it clears when it has used it, so no lock is needed.
    """

    def __init__(self) -> None:
        self.__setstate__({"slots": torch.zeros(_FIRST + MAX_WORKERS, dtype=torch.int64, device="cpu")})

    def __getstate__(self) -> dict[str, Any]:
        return {"slots": self._slots}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._slots = state["slots"]
        with contextlib.suppress(RuntimeError):  # a machine without shared memory cannot run workers either
            self._slots.share_memory_()

    @property
    def epoch(self) -> int:
        return int(self._slots[_EPOCH])

    @property
    def in_workers(self) -> bool:
        """Whether the latest pass was made by workers, which read ahead of the training loop."""
        return bool(self._slots[_IN_WORKERS])

    @property
    def first(self) -> int:
        return int(self._slots[_FIRST])

    def move(self, epoch: int, first: int) -> None:
        slots = self._slots.numpy()
        slots[_EPOCH], slots[_IN_WORKERS], slots[_FIRST:] = epoch, False, first

    def begin(self, worker: int, workers: int) -> int:
        """Return the item at which this pass begins, and make later passes begin at item 0.

        `workers` is the number of `DataLoader` workers, or 0 in the main process.
        """
        if workers > MAX_WORKERS:
            raise ValueError(f"StreamLoader supports at most {MAX_WORKERS} workers, but got num_workers={workers}.")
        slots = self._slots.numpy()
        first = int(slots[_FIRST + worker])
        slots[_FIRST + worker] = slots[_FIRST + workers :] = 0
        slots[_IN_WORKERS] = workers > 0
        return first
