"""Support for NumPy arrays, memory-mapped ones included, wherever the data helpers accept tensors."""

import mmap
from typing import Any

import numpy as np
from torch import Tensor

from .._nest import Nest, Spec, flatten

Array = Tensor | np.ndarray


def flatten_arrays(nest: Nest) -> tuple[list[Any], Spec]:
    """Like `flatten`, but NumPy arrays count as leaves too, where `flatten` treats them as constants."""
    flat: list[Any]
    flat, spec = flatten(nest)
    for position, value in spec.constants:
        flat.insert(position, value)
    constants = tuple((position, value) for position, value in spec.constants if not isinstance(value, np.ndarray))
    return [leaf for leaf in flat if isinstance(leaf, Array)], spec._replace(constants=constants)


class _LazyCall:
    """Unpickling this object calls ``call[0](*call[1:])`` and gives the result in its place."""

    def __init__(self, *call: Any) -> None:
        self.call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call[0], self.call[1:]


def by_reference(leaf: Array, files: dict[int, _LazyCall]) -> Any:
    """Return what to pickle for `leaf`: for a memory-mapped array, only its position in the file.

    NumPy would pickle all the data of such an array, and so copy it into every `DataLoader` worker. `files` remembers
    the maps that were seen so far, so that slices of one file share one map again after unpickling.
    """
    root: Any = leaf
    while isinstance(root, np.ndarray) and isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and isinstance(leaf, np.ndarray)):
        return leaf
    if root.filename is None or root.mode == "c":  # no file to reopen, or a copy-on-write map that may differ from it
        return leaf
    file = files.setdefault(id(root), _LazyCall(np.memmap, root.filename, np.uint8, "r", root.offset, (root.nbytes,)))
    return _LazyCall(np.ndarray, leaf.shape, leaf.dtype, file, leaf.ctypes.data - root.ctypes.data, leaf.strides)
