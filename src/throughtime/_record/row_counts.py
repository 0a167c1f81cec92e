"""Whether a function does the same for any number of rows. One that tests ``len(frames) > 8`` does not.

Only running its Python with a number shows what it does for that number, and the number is often one whose activations
would not fit in memory. So the trial runs on *hollow* tensors, which have a shape but only one element.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd.capture_mode import address
from .._nest import constants, leaves, tree_map
from .._torch_private import OperationMode, forbid_data_pointer, schema_of
from .python_state import PythonState
from .python_walk import names_in
from .recording import READING_OPS, Recording, name_of, refs_in, written_by

_MEASURING = {"len", "__len__", "shape", "size", "numel", "nelement", "nbytes", "stride", "squeeze"}
_PICKING = {"slice", "select", "split", "split_with_sizes", "unbind", "unfold", "diagonal", "as_strided"}
# The arguments that may count the rows.
_SIZES = {"size", "stride", "input_size", "input_sizes", "repeats", "N", "groups", "start", "end", "split_size"}


def may_count(python: PythonState, recording: Recording) -> bool:
    """Whether the code can learn the size of a tensor, or takes a part of one by positions."""
    measures = not python.complete or any(not _MEASURING.isdisjoint(names_in(code)) for code in python.codes)
    return measures or any(op.name in _PICKING for op in recording.ops)


class Hollow(OperationMode):
    """An operation on a hollow tensor computes nothing, and gives hollow results. `truth` answers a read of one.

    Other operations run as they are, because the function may cache their results.
    """

    def __init__(self, truth: Callable[[], bool]) -> None:
        super().__init__()
        self._truth = truth
        self._hollow: dict[int, Tensor] = {}  # by storage, which this keeps from being reused

    def tensor(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        tensor = torch.ones(1, dtype=dtype, device=device).as_strided(shape, [0] * len(shape))
        if tensor.numel() > 1:
            forbid_data_pointer(tensor)  # code outside torch would read past the one element
        self._hollow[address(tensor)] = tensor
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        hollow = [tensor for tensor in leaves([*args, kwargs]) if address(tensor) in self._hollow]
        if not hollow or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if name_of(func) in READING_OPS:
            return self._truth()
        written = leaves(written_by(func, args, kwargs))
        self._hollow.update((address(tensor), tensor) for tensor in written)
        if name_of(func).endswith("_") and written:
            return written[0]
        device = kwargs.get("device") or hollow[0].device
        named = {name: "meta" if name == "device" else value for name, value in kwargs.items() if name != "generator"}
        args, named = tree_map(lambda leaf: torch.empty(leaf.shape, dtype=leaf.dtype, device="meta"), (args, named))
        try:
            shaped = func(*args, **named)
        except RuntimeError:
            if torch.Tag.dynamic_output_shape not in func.tags:
                raise
            shaped = func(*tree_map(_zeros, args), **named)
        return tree_map(lambda leaf: self.tensor(leaf.shape, leaf.dtype, device), shaped)


def _zeros(like: Tensor) -> Tensor:
    """A stand-in for an operation such as ``nonzero``, whose result is then empty."""
    return torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)


class Outline(NamedTuple):
    """What a recording's results depend on."""

    rows: int
    kinds: list[Hashable]  # each operation with its arguments, but for tensors and sizes
    picks: list[Hashable]  # the same for the views that take a part of a tensor
    wiring: list[Hashable]
    sizes: list[int]
    operands: list[Tensor]

    @classmethod
    def of(cls, recording: Recording, rows: int) -> "Outline":
        """Copies are left out, and so are the sums that undo broadcasting: torch needs neither for a single row."""
        results = refs_in([recording.outputs, recording.gradients, [ref for _, ref in recording.sources]])
        names: dict[int, Any] = {ref.root: i for i, ref in enumerate(refs_in([recording.inputs, recording.cotangents]))}
        needed, outline, refs = recording.needed(results), cls(rows, [], [], [], [], []), list(results)
        live = {ref.root for op in needed for ref in op.inputs}
        picks = [op for op in recording.ops if op.name in _PICKING and op.inputs[0].root in live]
        for op in (*needed, *picks):
            if op.name == "clone" or (op.backward and op.name == "sum"):
                names[op.results[0].root] = names.get(op.inputs[0].root)
                continue
            declared = (each.name for each in schema_of(op.func).arguments)
            given = [pair for pair in (*zip(declared, op.args, strict=False), *op.kwargs.items()) if not refs_in(pair)]
            kind = op.func, *(repr(pair) for pair in given if pair[0] not in _SIZES)
            (outline.picks if op.is_view else outline.kinds).append(kind)
            outline.sizes.extend(constants([value for name, value in given if name in _SIZES]))
            outline.wiring.append(tuple([(names.get(ref.root), len(ref.shape)) for ref in op.inputs]))
            if not op.is_view:
                names.update((ref.root, (len(outline.kinds), i)) for i, ref in enumerate(op.results))
                refs += op.inputs
        outline.wiring.extend(names.get(ref.root) for ref in results)
        outline.sizes.extend(math.prod(ref.shape) for ref in refs)
        outline.operands.extend(root.tensor for ref in refs if (root := recording.roots[ref.root]).kind == "outside")
        return outline

    def scales_to(self, other: "Outline") -> bool:
        """Whether the two differ in the number of rows alone."""
        if self[1:4] != other[1:4] or (len(self.sizes), len(self.operands)) != (len(other.sizes), len(other.operands)):
            return False
        pairs = zip(self.sizes, other.sizes, strict=True)
        scaled = all(a == b or (None not in (a, b) and a * other.rows == b * self.rows) for a, b in pairs)
        return scaled and all(map(_equal, self.operands, other.operands))


def _equal(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.device == b.device and torch.equal(a, b))
