"""Nests whose leaves may be NumPy arrays, which is how data on disk arrives."""

import mmap
from typing import Any

import numpy as np
from torch import Tensor

from .._nest import Nest, Spec, flatten

Array = Tensor | np.ndarray


def flatten_arrays(nest: Nest) -> tuple[list[Any], Spec]:
    """`flatten`, with NumPy arrays among the leaves and not passed over as constants."""
    flat: list[Any]
    flat, spec = flatten(nest)
    for position, value in spec.constants:
        flat.insert(position, value)
    constants = tuple((position, value) for position, value in spec.constants if not isinstance(value, np.ndarray))
    return [leaf for leaf in flat if isinstance(leaf, Array)], spec._replace(constants=constants)


class _Call:
    """Pickles as the result of a call that is made when it is unpickled."""

    def __init__(self, *call: Any) -> None:
        self.call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call[0], self.call[1:]


def by_reference(leaf: Array, files: dict[int, _Call]) -> Any:
    """What to pickle for `leaf`: for a memory map, its place in the file, since NumPy would pickle all its data.

    `files` remembers the maps seen so far, so that slices of one file share one map again.
    """
    root: Any = leaf
    while isinstance(root, np.ndarray) and isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and isinstance(leaf, np.ndarray)):
        return leaf
    if root.filename is None or root.mode == "c":  # its data is not, or may not be, that of a named file
        return leaf
    file = files.setdefault(id(root), _Call(np.memmap, root.filename, np.uint8, "r", root.offset, (root.nbytes,)))
    return _Call(np.ndarray, leaf.shape, leaf.dtype, file, leaf.ctypes.data - root.ctypes.data, leaf.strides)
