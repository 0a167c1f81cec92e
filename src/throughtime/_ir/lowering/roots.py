"""The memory of a recorded step, as symbols. Views and writes in place are resolved here, so no formula sees them."""

import math

from ..._record.recording import Given, Recording, Ref, Unsupported
from ..strides import is_dense
from .builder import Builder
from .moves import overwritten
from .symbols import HELD, Symbol, stack


class Roots:
    """The symbol of a complex tensor has a last axis for its two parts."""

    def __init__(self, recording: Recording, builder: Builder) -> None:
        self.refs, self.builder = [root.ref for root in recording.roots], builder
        self.contents: dict[int, Symbol] = {}  # of the roots that change from step to step, in the order of memory
        self.fills: dict[int, float | Given] = {}  # the roots that hold one number
        self.ranges: set[int] = set()  # those that hold 0, 1, 2, ...
        self.operands: set[int] = set()  # the other roots that have been read

    def varies(self, ref: Ref) -> bool:
        return ref.root in self.contents

    def read(self, ref: Ref) -> Symbol:
        real, root = ref.as_real(), self.refs[ref.root].as_real()
        if self.varies(ref):
            if real.dtype is not root.dtype or real.offset < 0 or real.offset + real.span > root.span:
                raise Unsupported("it views a tensor as another dtype, or past its end")
            found = self.contents[ref.root].viewed(real.shape, real.stride, real.offset)
        elif ref.root in self.fills and real.dtype is root.dtype and real.dtype in HELD:
            self.operands.add(ref.root)
            found = Symbol.number(self.builder, self.fills[ref.root], real.dtype).broadcast(real.shape)
        else:
            self.operands.add(ref.root)
            found = Symbol.static(self.builder, real, ref.root in self.ranges and real.dtype is root.dtype)
        if ref.conj:
            found = stack([found.select(-1, 0), (-found.select(-1, 1)).to(found.dtype)], -1)
        return (-found).to(found.dtype) if ref.neg else found

    def write(self, ref: Ref, value: Symbol, is_new: bool = False) -> None:
        """With `is_new`, the root has held nothing before."""
        real, root = ref.as_real(), self.refs[ref.root].as_real()
        if ref.conj or ref.neg or real.dtype is not root.dtype:
            raise Unsupported("it writes to a view that is conjugated, or has another dtype")
        if real.offset + real.span > root.span:
            raise Unsupported("it gives a tensor other memory")
        value = value.to(real.dtype).reshape(*real.shape)
        order = sorted(range(value.rank), key=lambda axis: -real.stride[axis])
        dense = is_dense([real.shape[axis] for axis in order], [real.stride[axis] for axis in order])
        if dense and math.prod(real.shape) == root.span:
            self.contents[ref.root] = value.permute(*order).reshape(-1)
            return
        memory = Ref(ref.root, (root.span,), (1,), 0, root.dtype)
        old = Symbol.number(self.builder, 0, root.dtype).broadcast(memory.shape) if is_new else self.read(memory)
        self.contents[ref.root] = overwritten(old, real.stride, real.offset, value)
