"""Ties a program to the user's tensors: gets its operands from them, and their gradients from its sums.

The rule for a backward pass is that of eager code. A weight is read as it is then. Everything else that the forward
pass used, a tensor derived from a weight included, is *kept* as it was.
"""

import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._autograd.devices import upload
from .._nest import leaves
from .._record.recording import Given, Op, Recording, Ref, with_refs
from .program import Program, Target
from .pruning import pruned, reach
from .schedule import Schedule, schedule_of
from .strides import Factors, Rows, is_dense, merged

Tensors = dict[Any, Any]  # the tensor of each root, and the number of each `Given`


_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0, "efficientzerotensor": 0}


def fill_of(op: Op) -> float | None:
    """The number with which the operation fills a new tensor, if that is all it does."""
    name = op.name.removeprefix("new_").removesuffix("_like")
    if op.writes or name not in (*_FILLS, "full", "scalar_tensor"):
        return None
    value = _FILLS[name] if name in _FILLS else op.args[2 if op.name == "new_full" else int(name == "full")]
    return as_dtype(value, op.results[0].dtype)


def as_dtype(value: Any, dtype: torch.dtype) -> Any:
    """A number as a tensor of this dtype would hold it. A `Given` can only be a float."""
    if dtype.is_floating_point or dtype.is_complex:
        return value
    return bool(value) if dtype is torch.bool or isinstance(value, Given) else int(value)


def constant_op(op: Op, value: float, device: torch.device) -> Op:
    """An operation that fills a new tensor, without the tensor whose shape it took."""
    ref = op.results[0]
    func = functools.partial(torch.full, ref.shape, dtype=ref.dtype, device=device)
    return op._replace(func=func, name="full", args=(value,), kwargs={})


class Total(NamedTuple):
    """A tensor that was summed over the steps, as a view of one of the program's sums."""

    position: int
    axes: Factors
    offset: int

    def within(self, whole: Tensor, ref: Ref, leading: int = 0) -> Tensor:
        """The tensor `ref`, from the sum. That may have some `leading` axes, which stay."""
        whole = whole.contiguous()
        sizes, strides = (*whole.shape[:leading], *(n for n, _ in self.axes)), [stride for _, stride in self.axes]
        found = whole.as_strided(sizes, (*whole.stride()[:leading], *strides), whole.storage_offset() + self.offset)
        found = found.reshape((*whole.shape[:leading], *ref.as_real().shape))
        return (
            torch.view_as_complex(found.clone(memory_format=torch.contiguous_format)) if ref.dtype.is_complex else found
        )


class Lowered(NamedTuple):
    """A recording, cut into a program and the operations that torch runs before and after it."""

    program: Program
    target: Target
    batch: int  # 1 if the program takes the whole batch as one row
    keys: Sequence[Ref | Given]  # of each operand
    left: Sequence[Op]  # those that are the same at every step
    totals: dict[int, Total]  # by root
    finishing: Sequence[Op]  # those that lead from the totals to the gradients
    sources: Sequence[tuple[int, Ref]]  # the outside roots that get a gradient, each with that gradient
    activations: Sequence[tuple[Ref, Rows | None]]  # what each of the program's stands for
    operations: tuple[int, int]  # how many of the step's have a formula, and how many are calls
    never: Sequence[bool]  # for each tensor of the input and of the state, whether autograd gave it no gradient


class Reached(NamedTuple):
    """The backward pass that remains when some outputs have no gradient, and what it reaches."""

    schedule: Schedule
    unreached_sums: set[int]
    sources: list[bool]
    no_dstate: tuple[bool, ...]  # for the steps before these
    no_dx: list[bool]


class Binding:
    """How to get a program's operands from the user's tensors, and their gradients from the program's sums.

    It holds no tensor of the user's, and names each by its root in the recording: `outside` lists those that a call
    must supply, `sources` those that get a gradient, and `current` and `kept` those that the backward pass reads.
    """

    def __init__(self, recording: Recording, lowered: Lowered) -> None:
        program, self.target, self.batch, self._keys, left, totals, finishing, sources = lowered[:8]
        self.activations, self.operations, self._never = lowered.activations, lowered.operations, lowered.never
        roots, self.schedule, self.dtype = recording.roots, schedule_of(program), program.dtype
        self.device = roots[recording.inputs[0].root].tensor.device
        self.like = torch.empty(0, dtype=self.dtype, device=self.device)
        self._reached: dict[Any, Reached] = {}
        self.refs, self.totals, self.finishing = [root.ref for root in roots], totals, finishing
        self.gradient_refs = [gradient for _, gradient in sources]
        self._repeated = [
            i for i, ref in enumerate(self.gradient_refs) if any(r.root == ref.root for r in self.gradient_refs[:i])
        ]

        forward, backward = (
            [ref for i in used if isinstance(ref := self._keys[i], Ref)]
            for used in (self.schedule.forward_operands, self.schedule.backward_operands)
        )
        backward += [*(ref for op in finishing for ref in op.inputs), *self.gradient_refs]
        self._later = recording.needed(backward, [op for op in left if op.backward])
        made_later = {ref.root for op in finishing for ref in op.results} | totals.keys()
        read = {ref.root for ref in (*backward, *(ref for op in self._later for ref in op.inputs))} - made_later
        weights = {
            i for i, root in enumerate(roots) if root.kind == "outside" and (root.backward or _learns(root.tensor))
        }
        self.kept = sorted(i for i in read - weights if not roots[i].backward)
        self.current = sorted(read & weights)
        self._before = recording.needed(
            [*forward, *(self.refs[i] for i in self.kept)], [o for o in left if not o.backward]
        )
        used = read | {ref.root for ref in (*forward, *(ref for op in self._before for ref in op.inputs))}
        self.sources = [root for root, _ in sources]
        self.outside = sorted({i for i in used if roots[i].kind == "outside"} | set(self.sources))
        self.position = {root: index for index, root in enumerate(self.outside)}
        self.weights = [root for root in self.outside if _learns(roots[root].tensor)]
        self.computes = bool(self._before or self._later or finishing)  # with torch's operations
        self.computes |= bool(program.calls)
        static = _outline((*self._before, *self._later, *finishing))
        shapes = [self.refs[root].shape for root in (*self.kept, *self.current, *self.sources)]
        self.fingerprint = zlib.crc32(f"{program} {program.operands} {static} {shapes}".encode())
        forward_ops = _outline(op for op in recording.ops if not op.backward and not op.is_view)
        saved = [ref.shape for ref, _ in self.activations]
        self.recorded = zlib.crc32(f"{forward_ops} {saved}".encode())  # the same for every backend, dtype and stride

    def forward(self, outside: Sequence[Tensor], numbers: Sequence[float]) -> tuple[list[Any], Tensors]:
        """The operands of the forward pass, and the tensors that they came from. Gradients must be off."""
        tensors: Tensors = dict(zip(self.outside, outside, strict=True))
        tensors.update(zip(map(Given, range(len(numbers))), numbers, strict=True))
        self._replay(self._before, tensors)
        return self._operands(self.schedule.forward_operands, tensors), tensors

    def keep(self, tensors: Tensors) -> list[Tensor]:
        """Flat views of the `kept` tensors among those that `forward` returned."""
        return [tensors[root].as_strided((self.refs[root].span,), (1,)) for root in self.kept]

    def backward(
        self, current: Sequence[Tensor], kept: Sequence[Tensor], numbers: Sequence[float]
    ) -> tuple[list[Any], Tensors]:
        """The operands of the backward pass, as `forward` gives them."""
        pairs = zip(self.current, current, strict=True)
        tensors: Tensors = {root: _restrided(each, self.refs[root]) for root, each in pairs}
        tensors.update(zip(map(Given, range(len(numbers))), numbers, strict=True))
        tensors.update(zip(self.kept, kept, strict=True))
        self._replay(self._later, tensors)
        return self._operands(self.schedule.backward_operands, tensors), tensors

    def reached(self, no_dy: tuple[bool, ...], no_dstate: tuple[bool, ...], steps: int) -> Reached:
        """The backward pass of so many steps, if the flagged tensors of the output and last state have no gradient."""
        enough = 1 + sum(no_dstate)  # after which no further step reaches more
        if (key := (no_dy, no_dstate, min(steps, enough))) not in self._reached:
            program = self.schedule.program
            missed, sums, no_dx, still = reach(program, self._never, *key)
            live = {root for root, total in self.totals.items() if total.position not in sums}
            for op in self.finishing:
                if any(ref.root in live for ref in op.inputs):
                    live.update(ref.root for ref in (*op.results, *op.writes))
            sources = [ref.root in live or not sums for ref in self.gradient_refs]
            if steps < enough:  # short passes need no kernel of their own
                schedule = self.reached(no_dy, no_dstate, enough).schedule
            else:
                schedule = schedule_of(pruned(program, missed, self.schedule.saved))
            self._reached[key] = Reached(schedule, sums, sources, still, no_dx)
        return self._reached[key]

    def gradients(self, sums: Sequence[Tensor], tensors: Tensors) -> list[Tensor]:
        """The gradient of each of `sources`, from the program's sums and the `tensors` that `backward` returned.

        No two share memory, because autograd may use each as a weight's ``.grad`` without copying it.
        """
        used: set[Any] = set()
        if (direct := self.direct_sums) is not None:
            found = []
            for ref, (first, *others) in zip(self.gradient_refs, direct, strict=True):
                term = sums[first].clone() if first in used and not others else sums[first]
                for other in others:
                    term = term.reshape(ref.shape) + sums[other].reshape(ref.shape)
                found.append(term if term.shape == ref.shape else term.reshape(ref.shape))
                used.add(first)
            return found
        for root, total in self.totals.items():
            whole = sums[total.position].clone() if total.position in used else sums[total.position]
            tensors[root] = _restrided(total.within(whole, self.refs[root]), self.refs[root])
            used.add(total.position)
        self._replay(self.finishing, tensors)
        found = [viewed(tensors, ref) for ref in self.gradient_refs]
        for position in self._repeated:
            found[position] = found[position].clone()
        return found

    @functools.cached_property
    def direct_sums(self) -> list[list[int]] | None:
        """For each source, the sums whose total is its gradient. None if any gradient needs more than adding."""

        def whole(ref: Any) -> bool:
            root = self.refs[ref.root]
            dense = not ref.offset and is_dense(ref.shape, ref.stride) and is_dense(root.shape, root.stride)
            return dense and ref.span == root.span and ref.dtype is self.dtype

        sums = self.schedule.program.sums
        for position, axes, offset in self.totals.values():
            if offset or sums[position].kind == "rows" or merged(axes) != merged([(sums[position].size, 1)]):
                return None
        terms = {root: [total.position] for root, total in self.totals.items()}
        for op in self.finishing:
            added = [ref for ref in op.args if isinstance(ref, Ref) and ref.root in terms and whole(ref)]
            if op.name.rstrip("_") != "add" or op.kwargs or len(added) != 2 or added[0].shape != added[1].shape:
                return None
            terms[op.results[0].root] = terms[added[0].root] + terms[added[1].root]
        direct = all(ref.root in terms and whole(ref) for ref in self.gradient_refs)
        return [terms[ref.root] for ref in self.gradient_refs] if direct else None

    @property
    def reads_weights_in_place(self) -> bool:
        """Whether every operand that depends on a weight is a view of it, and so follows its updates."""
        derived = any(ref.root in self.weights for op in (*self._before, *self._later) for ref in op.inputs)
        pairs = zip(self._keys, self.schedule.program.operands, strict=True)
        return not derived and all(
            ref.dtype is self.dtype
            and (ref.stride[-1] == 1 if operand.kind == "matrix" else is_dense(ref.shape, ref.stride))
            for ref, operand in pairs
            if isinstance(ref, Ref) and ref.root in self.weights
        )

    def _operands(self, wanted: Iterable[int], tensors: Tensors) -> list[Any]:
        found: list[Any] = [None] * len(self._keys)
        operands = self.schedule.program.operands
        for index in wanted:
            value, (kind, _, dtype) = viewed(tensors, self._keys[index]), operands[index]
            if kind == "number":
                value = self.like.new_full((), value)
            elif isinstance(value, Tensor) and value.is_cpu is not self.like.is_cpu:  # such as a list of indices
                value = upload(value, self.device)
            found[index] = value if kind == "argument" or value.dtype is dtype else value.to(dtype)
        return found

    def _replay(self, ops: Sequence[Op], tensors: Tensors) -> None:
        view = functools.partial(viewed, tensors)
        for op in ops:
            results = op.func(*with_refs(view, op.args), **with_refs(view, op.kwargs))
            for ref, result in zip(op.results, leaves(results), strict=True):
                if ref.root not in tensors:
                    tensors[ref.root] = _restrided(result, ref)


def _learns(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)


def _outline(ops: Iterable[Op]) -> str:
    return " ".join(f"{op.name}{[ref.shape for ref in op.results]}" for op in ops)


def viewed(tensors: Tensors, ref: Ref | Given) -> Any:
    if isinstance(ref, Given):
        return tensors[ref]
    base = tensors[ref.root]
    if base.dtype is not ref.dtype or ref.conj or ref.neg:
        return _reinterpreted(base, ref)
    if base.shape == ref.shape and not ref.offset and base.stride() == ref.stride:
        return base
    return base.as_strided(ref.shape, ref.stride, base.storage_offset() + ref.offset)


def _reinterpreted(base: Tensor, ref: Ref) -> Tensor:
    offset = base.storage_offset() * base.itemsize // ref.dtype.itemsize + ref.offset
    found = base.new_empty(0, dtype=ref.dtype).set_(base.untyped_storage(), offset, ref.shape, ref.stride)
    found = found.conj() if ref.conj else found
    return -found if ref.neg else found


def _restrided(tensor: Tensor, ref: Ref) -> Tensor:
    """The tensor, or a copy with the strides and dtype that the recorded views of it assume."""
    if tensor.shape == ref.shape and tensor.stride() == ref.stride and tensor.dtype is ref.dtype:
        return tensor
    return torch.empty_strided(ref.shape, ref.stride, dtype=ref.dtype, device=tensor.device).copy_(tensor)
