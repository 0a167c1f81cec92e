"""What all traces share that are made of other traces."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

from torch import Tensor

from .._autograd.attach import unique
from .layer import Trace


class Composite(Trace):
    pieces: Sequence[Trace]

    @abstractmethod
    def of(self, pieces: Sequence[Trace]) -> Self:
        """The same kind of trace, with other pieces."""

    @property
    def summable(self) -> bool:
        return all(piece.summable for piece in self.pieces)

    def cut(self) -> Self:
        pieces = [piece.cut() for piece in self.pieces]
        return self if pieces == list(self.pieces) else self.of(pieces)

    def sources(self) -> list[Tensor]:
        return unique(source for piece in self.pieces for source in piece.sources())

    def scrub(self) -> None:
        for piece in self.pieces:
            piece.scrub()
