"""Collects the outputs of a cell's steps, each with the value that it had when its step returned."""

import torch
from torch import Tensor

from ..._nest import Nest, gather, leaves, tree_map
from ..._torch_private import DisableTorchFunction, version_of


class Outputs:
    """A cell that updates its state in place also overwrites the previous output, if that is the same tensor.

    Copying every output would slow down all cells. So with gradients on, only the first output is copied. If the second
    step writes to the original, all later outputs are copied too. If not, the copy is dropped, and costs no memory.
    """

    def __init__(self, count: int) -> None:
        self.steps: list[Nest] = []
        self._count, self._copies = count, not torch.is_grad_enabled() or torch.compiler.is_compiling()
        self._watched: list[tuple[Tensor, int]] = []  # with their versions
        self._original: Nest = None  # the first output

    def add(self, y_t: Nest) -> None:
        done = len(self.steps)
        if done == 1 and not self._copies:
            if self._overwritten():
                self._copies, self._watched = True, []
            else:
                self.steps[0] = self._original
        if done + 1 < self._count:
            if not self._copies:
                with DisableTorchFunction():
                    self._watched += [(leaf, version_of(leaf)) for leaf in leaves(y_t) if not leaf.is_inference()]
            if self._copies or not done:
                self._original, y_t = y_t, tree_map(Tensor.clone, y_t)
        self.steps.append(y_t)

    def stacked(self) -> Nest:
        if self._watched and self._overwritten():
            raise RuntimeError(
                "A cell has overwritten the output of an earlier step. The likely cause is that it returns its state "
                "as its output, and writes to that state in place at some steps. Return a copy, as in "
                "`return h.clone(), h`, or compute the new state without writing in place."
            )
        return gather(torch.stack, self.steps)

    def _overwritten(self) -> bool:
        with DisableTorchFunction():
            return any(version_of(leaf) != version for leaf, version in self._watched)
