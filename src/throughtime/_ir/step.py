"""Compiles a step: records it in a trial, forward and backward, and lowers the recording to a program.

The user's functions in the step have each been watched in a real call. Their listings say which operands the program
takes, so that a later call with the same keys can supply its own.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._autograd.graph import as_leaf
from .._autograd.replay import ModuleContext, without_autocast
from .._nest import Dims, Nest, axes_of, constants, copied, leaves, needs_gradient, refill, tree_map
from .._record.listing import Call, Listing, dense_copy
from .._record.purity import why_opaque
from .._record.recording import Recording, Unsupported, record_step
from .._record.rerun import Address, OtherPath, Rerun, numbers_of
from .._record.trial import apart, unnoticed
from .binding import Binding
from .checks import Checks
from .lowering.step import Request, lower
from .lowering.symbols import Mixing
from .packing import Packing
from .program import MAPS, Target
from .starts import Starts, shapes_of

ALL, SOME = 1, 2  # a start flag: every layer starts, or only those that had no state
_MOST_LAYOUTS = 8  # choices of batch axes that are tried for a state
_NARROW, _MANY_ROWS = 2, 8  # the mean size of a row's values up to which, and the batch from which, rows fill vectors


class Variant(NamedTuple):
    """Which program of a step a call needs."""

    target: Target
    starts: bool
    blank: tuple[bool, ...] = ()  # if only some layers have no state: which
    lasting: bool = False  # whether its steps stay in a window, where frozen weights and inputs may yet need a gradient
    all_states: bool = False  # whether the output is ``(y_t, the new state)``, with every batch axis first
    declared_axes: bool = True  # if false, rows need not be told apart: they may lie on any axis, or mix


class Source(NamedTuple):
    """A step to compile: ``step(x_t, states, begin, watch) -> (y_t, states)``.

    It calls each function of the user's as ``watch(layer, fn, *args)``.
    """

    step: Callable[..., tuple[Nest, list[Nest]]]
    batch_dims: Sequence[Dims]  # of each layer's state
    declared: Sequence[Tensor]  # the weights of built-in layers, and other tensors that are known without watching
    roots: Sequence[Any]  # the user's objects
    listings: Mapping[Call, Listing]
    donors: Sequence[Nest] | None  # for each cell that starts from None, one row of a first input: see `Starts`
    constant: Mapping[int, Tensor]  # the tensors of the input that are the same at every step, by position
    in_place: Sequence[bool]  # for the first states, whether each is a tensor that all steps write to

    def operands(self) -> list[Tensor]:
        """Every tensor that a program of this step can take."""
        listed = [tensor for listing in self.listings.values() for tensor in listing.tensors]
        return [*self.declared, *leaves(self.donors), *self.constant.values(), *listed]


@dataclass(frozen=True)
class CompiledStep:
    """A program, with the means to pack its inputs and outputs. It holds none of the user's tensors."""

    binding: Binding
    variant: Variant
    x: Packing
    y: Packing  # with `checks`, of the output and the probes
    state: Packing
    checks: Checks | None
    operands: list[int]  # for each of `Binding.outside`, its position in `Source.operands`
    numbers: dict[Address, float]  # all those of the listings that it was made from
    varying: tuple[Address, ...]  # those that each call supplies
    twins: Sequence[tuple[Address, Address]]  # pairs of their numbers that it takes to be equal
    reads_weights: bool  # whether it reads a weight into Python, and so holds only until the next update
    gives_dx: bool

    def for_batch(self, batch: int) -> "CompiledStep | None":
        """The same step for another number of rows, or None if it takes a tensor with its own rows."""
        program, binding = self.binding.schedule.program, copy.copy(self.binding)
        binding.batch = batch
        by_row = "rows" in (*(each.kind for each in program.operands), *(each.kind for each in program.sums))
        return None if by_row or self.x.whole else replace(self, binding=binding)

    def output(self, tensors: Sequence[Tensor]) -> Nest:
        return refill(self.y.form if self.checks is None else self.y.form[0], tensors)


def compile_step(
    source: Source, variant: Variant, x_t: Nest, states: list[Nest], varying: tuple[Address, ...] = ()
) -> CompiledStep:
    """Raises `Unsupported` if no program can run the step, and `OtherPath` if the trial did not repeat the listings."""
    if source.listings and variant.lasting and not varying:
        try:
            return _compiled(source, variant, tree_map(lambda leaf: as_leaf(leaf, True), x_t), states, ())
        except OtherPath:
            pass  # the cell does something else for an input that needs a gradient
    return _compiled(source, variant, x_t, states, varying)


def _compiled(
    source: Source, variant: Variant, x_t: Nest, states: list[Nest], varying: tuple[Address, ...], compares: bool = True
) -> CompiledStep:
    batch = len(leaves(x_t)[0])
    with _for_recording(source, variant, leaves(x_t)[0].device):
        if not source.listings:  # built-in layers get one program for all calls, with every gradient
            with ModuleContext((), leaves(x_t)[0].device).again():  # which takes back its random numbers
                after = source.step(copied(x_t), copied(states), _plainly, None)[1]
            states = [new if old is None else old for old, new in zip(states, after, strict=True)]
            x_t, states = tree_map(lambda leaf: as_leaf(leaf, True), copied((x_t, states)))
        axes = _batch_axes(source, variant, states, batch)
        layouts = list(itertools.islice(itertools.product(*(each or [0] for each in axes)), _MOST_LAYOUTS))
        with unnoticed(*source.roots, thorough=True) as (recorder, _):
            rerun = Rerun(recorder, source.listings)
            recording, starts, y_t, after = _record(source, variant, rerun, x_t, states, layouts[0], compares)
        if (twins := rerun.twins(varying, starts.constants) if varying and starts.constants else []) is None:
            return _compiled(source, variant, x_t, states, varying, compares=False)
        rerun.generalise(varying)
        checks = Checks(recording)
        _check_form(recording, y_t, states, after)
        _check_buffers(recording, source, x_t, states)
        starts.check(checks, len(leaves(x_t)))
        request = Request(
            variant.target, len(leaves(x_t)), None, starts.discards_a_step, variant.lasting, variant.declared_axes
        )
        try:
            _check_axes(recording, x_t, y_t, axes, batch)
            binding, dims = _lowered(recording, checks, request, layouts[:1] if variant.all_states else layouts)
            whole = not variant.declared_axes and _is_narrow(binding)
        except Mixing:
            if variant.declared_axes:
                raise
            whole = True
        if whole:
            binding, dims = lower(recording, checks, request), layouts[0]
        operands = rerun.positions(source.operands(), [recording.roots[root].tensor for root in binding.outside])
        probes = torch.empty(binding.batch, len(checks.probes), dtype=binding.dtype, device="meta")
        return CompiledStep(
            binding=binding,
            variant=variant,
            x=Packing(x_t, binding.dtype, whole),
            y=Packing((y_t, probes) if checks.probes else y_t, binding.dtype, whole),
            state=Packing(after, binding.dtype, whole, dims),
            checks=checks if checks.probes else None,
            operands=operands,
            numbers=numbers_of(list(source.listings.values())),
            varying=varying,
            twins=twins,
            reads_weights=_reads_weights(recording),
            gives_dx=needs_gradient(x_t),
        )


@contextmanager
def _for_recording(source: Source, variant: Variant, device: torch.device) -> Iterator[None]:
    frozen = [each for each in source.declared if isinstance(each, nn.Parameter) and not each.requires_grad]
    grad = torch.is_grad_enabled()
    with ExitStack() as stack:
        for context in (apart, partial(torch.inference_mode, False), partial(torch.set_grad_enabled, grad)):
            stack.enter_context(context())
        stack.enter_context(without_autocast(device))
        for weight in frozen if variant.lasting else ():
            stack.callback(weight.requires_grad_().requires_grad_, False)
        yield


def _plainly(step: Any, first: Any, x_t: Nest, state: Nest, dim: Dims) -> tuple[Nest, Nest]:
    return step(x_t, first(x_t) if state is None else state)


def _batch_axes(source: Source, variant: Variant, states: list[Nest], batch: int) -> list[list[int]]:
    """For each tensor of the state, the axes that may be its batch axis, the declared one first."""
    choices = []
    for leaf, declared in zip(leaves(states), axes_of(list(source.batch_dims), list(states)), strict=True):
        axes = [axis for axis, size in enumerate(leaf.shape) if size == batch]
        others = [] if variant.declared_axes else [axis for axis in axes if axis != declared]
        choices.append([declared, *others] if declared in axes else others)
    return choices


def _record(
    source: Source, variant: Variant, rerun: Rerun, x_t: Nest, states: list[Nest], dims: Sequence[int], compares: bool
) -> tuple[Recording, Starts, Nest, list[Nest]]:
    like, flags = leaves(x_t)[0], dict[int, Tensor]()
    starts = Starts(rerun.recorder, lambda state: flags.get(id(leaves(state)[0])), source.donors, compares)

    def step(x_t: Nest, states: list[Nest], start: Tensor) -> Nest:
        if source.constant:
            own = enumerate(leaves(x_t))
            x_t = refill(x_t, [dense_copy(source.constant[i]) if i in source.constant else leaf for i, leaf in own])
        for state, blank in zip(states, variant.blank or [True] * len(states), strict=True):
            if variant.starts:
                flags.update(dict.fromkeys(map(id, leaves(state)), start != 0 if blank else start == ALL))
        y_t, after = source.step(x_t, states, starts, rerun.watch)
        if variant.all_states:
            y_t = (
                y_t,
                refill(
                    after,
                    [
                        leaf.movedim(dim, 0) if leaf.ndim else leaf
                        for leaf, dim in zip(leaves(after), dims, strict=True)
                    ],
                ),
            )
        return y_t, after

    given = tree_map(lambda leaf: as_leaf(dense_copy(leaf.detach()), leaf.requires_grad), (x_t, states))
    given += (torch.zeros(len(like), dtype=torch.int32, device=like.device),)
    try:
        (y_t, after), recording = record_step(step, given, rerun.recorder)
    except Exception as error:
        if not source.listings or isinstance(error, Unsupported | OtherPath):
            raise
        raise OtherPath(f"recording it raised {error!r}", lasts=True) from None
    rerun.check_paths()
    return recording, starts, y_t, after


def _check_form(recording: Recording, y_t: Nest, before: Nest, after: Nest) -> None:
    if (reason := why_opaque(recording)) is not None:
        raise Unsupported(reason)
    plain = all(isinstance(each, str | int | float | None) for each in constants((y_t, after)))
    if shapes_of(before) != shapes_of(after) or not plain:
        raise Unsupported("its state changes its shape or dtype, or holds something that is not a tensor")
    if not leaves(after):
        raise Unsupported("it has no state")
    if not leaves(y_t) or any(0 in ref.shape for ref in (*recording.inputs, *recording.outputs)):
        raise Unsupported("it has no output, or takes or gives an empty tensor")
    given = [index for index, root in enumerate(recording.roots) if root.kind == "given"]
    varying = recording.derived([*given, *(ref.root for op in recording.ops if op.draws for ref in op.results)])
    if len({recording.roots[root].tensor.device for root in varying if recording.roots[root].ref.shape}) > 1:
        raise Unsupported("it uses more than one device")


def _check_buffers(recording: Recording, source: Source, x_t: Nest, states: list[Nest]) -> None:
    """Autograd would read what the last step left in such a tensor, or raise an error."""
    firsts = itertools.accumulate((len(leaves(own)) for own in states), initial=len(leaves(x_t)))
    buffers = {recording.inputs[first].root for first, flag in zip(firsts, source.in_place, strict=False) if flag}
    for op in recording.ops:
        if op.backward and "batch_norm" not in op.name and any(ref.root in buffers for ref in op.inputs):
            raise Unsupported("it writes to a tensor outside its state that its backward pass reads")


def _check_axes(recording: Recording, x_t: Nest, y_t: Nest, axes: Sequence[Sequence[int]], batch: int) -> None:
    if any(leaf.shape[:1] != (batch,) for leaf in leaves(x_t)):
        raise Mixing("its input has a tensor whose first axis is not the batch")
    if any(leaf.shape[:1] != (batch,) for leaf in leaves(y_t)):
        raise Mixing("its output has a tensor whose first axis is not the batch")
    for own, ref in zip(axes, recording.outputs[-len(axes) :], strict=True):
        if not own:
            made = "".join(f": {op.name} at {op.line}" for op in recording.needed([ref])[-1:])
            raise Mixing(f"it carries a tensor that has no batch axis from step to step{made}")


def _lowered(
    recording: Recording, checks: Checks, request: Request, layouts: Sequence[tuple[int, ...]]
) -> tuple[Binding, tuple[int, ...]]:
    """The binding for the first of `layouts` that keeps the rows apart, and that layout."""
    errors = []
    for dims in layouts:
        try:
            return lower(recording, checks, request._replace(batch_dims=dims)), dims
        except Mixing as error:
            errors.append(error)
    raise errors[0]


def _is_narrow(binding: Binding) -> bool:
    """Whether a row is too short to fill the CPU's vectors. With the batch as one row, they go across the rows."""
    program = binding.schedule.program
    sizes = [node.size for node in program.nodes if node.op in MAPS]
    plain = not program.calls and all(node.op not in ("product", "take") for node in program.nodes)
    return binding.target == "cpu" and binding.batch >= _MANY_ROWS and plain and sum(sizes) <= _NARROW * len(sizes)


def _reads_weights(recording: Recording) -> bool:
    weights = [i for i, root in enumerate(recording.roots) if root.kind == "outside" and root.tensor.requires_grad]
    derived = recording.derived(weights)
    return any(ref.root in derived for read in recording.reads if not read.validates for ref in read.refs)
