"""Checks that a backward pass recomputes what the forward pass computed, since otherwise its gradient is wrong."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .._autograd.attach import unique
from .._autograd.devices import upload
from .._autograd.digest import SIZE, checksum, differs, digest
from .._nest import Nest, describe, leaves
from .._torch_private import version_of


class RecomputeCheck:
    """Compares the two passes of one call in three ways.

    The tensors that the steps read must have exactly the same contents. Each piece must use the same tensors that need
    a gradient. And each piece must give the same result up to rounding, which catches what the first two cannot see.
    """

    def __init__(self, pieces: int, device: torch.device, what: str) -> None:
        self._what = what
        self._sources: list[dict[int, Tensor]] = []  # for each piece, the tensors that it gives a gradient, by id
        self._inputs: list[list[Tensor]] = []  # for each piece, the checksums of its input
        self._expected = torch.zeros(pieces, SIZE, dtype=torch.float32, device=device)
        self._differs = torch.zeros((), dtype=torch.bool, device=device)
        self._input_changed = torch.zeros((), dtype=torch.bool, device=device)

    def note(self, x: Nest, result: Nest, sources: Iterable[Tensor]) -> None:
        """Remember the next piece of the forward pass."""
        self._expected[len(self._sources)] = digest(result, self._expected.device)
        self._inputs.append([checksum(leaf) for leaf in leaves(x)])
        used = {id(source): source for source in sources}
        self._sources.append(self._sources[-1] if self._sources and self._sources[-1].keys() == used.keys() else used)

    def seal(self, inputs: list[Tensor], sources: list[Tensor], constants: list[Tensor]) -> None:
        """End the forward pass. `constants` are the other tensors that the steps have read, and that must not change.

        Only their values count, because DDP writes the same values to a module's buffers at every call.
        """
        self._versioned = [tensor for tensor in (*inputs, *sources) if not tensor.is_inference()]
        self._versions = [version_of(tensor) for tensor in self._versioned]
        # Fused optimizers and `.data` write without raising the version, so the values are compared too.
        self._fixed = unique([*sources, *constants])
        self._checksums = [checksum(tensor) for tensor in self._fixed]

    def check_unchanged(self) -> None:
        """Raise an error if a tensor that the steps read has changed. Call this before recomputing anything."""
        for tensor, version in zip(self._versioned, self._versions, strict=True):
            if version_of(tensor) != version:
                raise self._modified(f"A tensor of shape {describe(tensor)}")
        changed = [self._unequal(*pair) for pair in zip(self._fixed, self._checksums, strict=True)]
        if changed and torch.stack(changed).any():
            tensor = next(tensor for tensor, flag in zip(self._fixed, changed, strict=True) if flag)
            raise self._modified(f"A tensor of shape {describe(tensor)}")

    def compare(self, index: int, x: Nest, result: Nest, sources: Iterable[Tensor]) -> None:
        """Compare a recomputed piece with the first pass. `conclude` reports, so that a device is waited for once."""
        for leaf, before in zip(leaves(x), self._inputs[index], strict=True):
            self._input_changed |= self._unequal(leaf, before)
        count = sum(leaf.numel() for leaf in leaves(result))
        self._differs |= differs(digest(result, self._expected.device), self._expected[index], count)
        again = {id(source) for source in sources}
        if any(key not in again and self._must_recur(source) for key, source in self._sources[index].items()):
            self._differs.fill_(True)

    def conclude(self) -> None:
        """Raise an error if any recomputed piece has differed."""
        if not (self._differs | self._input_changed).item():
            return
        if self._input_changed.item():
            raise self._modified("The input")
        raise RuntimeError(
            f"Recomputing the steps of {self._what} gave other values than the forward pass did, so the gradient "
            "would be wrong. Likely causes: a layer draws from Python's or NumPy's random generator, keeps state "
            "outside the state that it returns, or reads something that has changed since the forward pass; or "
            "another thread draws from torch's generator. Fix that, or run without memory= and chunk_size=."
        )

    def _must_recur(self, source: Tensor) -> bool:
        """False for a leaf that the step may make for itself, and so makes anew each time that it runs."""
        shared = id(source) in self._sources[0] and id(source) in self._sources[-1]
        return source.requires_grad and (isinstance(source, nn.Parameter) or not source.is_leaf or shared)

    def _unequal(self, tensor: Tensor, before: Tensor) -> Tensor:
        now, device = checksum(tensor), self._differs.device
        if (now.shape, now.dtype, now.device) != (before.shape, before.dtype, before.device):
            return torch.ones((), dtype=torch.bool, device=device)
        return upload((now != before).any(), device)

    def _modified(self, which: str) -> RuntimeError:
        return RuntimeError(
            f"{which} of {self._what} has been modified by an inplace operation, or through .data, between the forward "
            "and the backward pass. The steps are recomputed in the backward pass, so they need their weights, inputs "
            "and all other tensors that they read unchanged. Call backward() before optimizer.step(), and before you "
            "overwrite such a tensor."
        )
