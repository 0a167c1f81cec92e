"""Compiles a step: records it, checks that it is a pure function, and lowers it to a program.

A `Compilation` also notes all that the recording depended on, so that a later call can tell whether it still holds.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._autograd.capture_mode import address
from .._autograd.graph import as_leaf
from .._autograd.replay import random_state, set_random_state, without_autocast
from .._nest import Dims, Nest, axes_of, constants, copied, leaves, tree_map
from .._torch_private import parametrize_cache, set_parametrize_cache, without_dispatch_modes, without_function_modes
from .binding import Binding
from .lowering import lower
from .packing import Packing
from .program import Unsupported
from .python_state import Change, PythonState
from .recording import Recorder, Recording, record_step
from .refusals import line_of, refusal, refuse_changes, refuse_reads
from .starts import Starts, shapes_of
from .trial import uncompiled

ALL, SOME = 1, 2  # a start flag: every layer starts, or only those that had no state


class Variant(NamedTuple):
    """Which program of a step a call needs."""

    starts: bool
    blank: tuple[bool, ...] = ()  # if only some layers have no state: which
    thawed: bool = False  # whether frozen weights get a gradient too, as they may be unfrozen within a window
    all_states: bool = False  # whether the output is ``(y_t, the new state)``, with every batch axis first


class Source(NamedTuple):
    """A step to compile: ``step(x_t, states, starts) -> (y_t, states)``."""

    step: Callable[[Nest, list[Nest], Any], tuple[Nest, list[Nest]]]
    batch_dims: Sequence[Dims]  # of each layer's state
    declared: Sequence[Tensor]  # tensors that each call supplies anew, by position
    roots: Sequence[Any]  # the user's objects, from which `PythonState` finds everything else that it reads


@dataclass(frozen=True)
class CompiledStep:
    """A program, with the means to pack its inputs and outputs. It holds none of the user's tensors."""

    binding: Binding
    variant: Variant
    neutral: bool  # whether a call without sequence starts can use it at no extra cost
    all_declared: bool  # whether it is made of torch's own layers alone
    x: Packing
    y: Packing
    state: Packing


def _meta(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, type(tensor)


class Compilation:
    """The outcome for one form of input: a `step`, or the `reason` that there is none."""

    step: CompiledStep | None = None
    reason = ""

    def __init__(self, source: Source, variant: Variant, x_t: Nest, states: list[Nest]) -> None:
        with _apart(source, variant, leaves(x_t)[0].device):
            recording, starts, y_t, example, after = _record_purely(source, variant, x_t, states)
            self.forms = [shapes_of(own) for own in example]
            self._guard = PythonState(*source.roots)
            outside = [root.tensor for root in recording.roots if root.kind == "outside"]
            read = {
                ref.root
                for op in recording.needed(ref for each in recording.reads for ref in each.refs)
                for ref in op.inputs
            }
            read |= {ref.root for each in recording.reads for ref in each.refs}
            branches = any(not each.validates for each in recording.reads)
            roots = (recording.roots[root] for root in read if branches)
            self._values = [(root.tensor, root.tensor.detach().clone()) for root in roots if root.kind == "outside"]
            try:
                self.step = _lowered(source, variant, recording, starts, x_t, y_t, example, after)
            except Unsupported as error:
                self.reason = str(error)
        position = {id(tensor): index for index, tensor in enumerate(source.declared)}
        literal = {id(recording.roots[op.results[0].root].tensor) for op in recording.ops if op.name == "lift_fresh"}
        known = {*position, *literal, *map(id, self._guard.tensors)}
        self._lasts = self._guard.complete and all(id(tensor) in known for tensor in outside)
        used = [] if self.step is None else [recording.roots[root].tensor for root in self.step.binding.outside]
        self._outside = [position.get(id(tensor), tensor) for tensor in used]
        self._tensors = [tensor for tensor in outside if id(tensor) not in position]
        self._metas = [*map(_meta, self._tensors)]

    def outside(self, declared: Sequence[Tensor]) -> list[Tensor]:
        return [declared[each] if isinstance(each, int) else each for each in self._outside]

    def holds(self) -> bool:
        """Whether a new recording would be the same. A tensor may have been swapped for one like it."""
        if not self._lasts or not (self._guard.holds() or self._follow(self._guard.changes(generators=False))):
            return False
        return [*map(_meta, self._tensors)] == self._metas and all(torch.equal(*pair) for pair in self._values)

    def _follow(self, changes: list[Change]) -> bool:
        """Accept changes that only swap tensors for others of the same kind. False if anything else changed."""
        swaps: dict[int, Tensor] = {}
        for _, old, new, _ in changes:
            alike = isinstance(old, Tensor) and isinstance(new, Tensor) and _meta(old) == _meta(new)
            if not alike or old.is_leaf is not new.is_leaf or swaps.setdefault(id(old), new) is not new:
                return False
        if any(id(tensor) in swaps for tensor, _ in self._values):
            return False
        tensors = [swaps.get(id(tensor), tensor) for tensor in self._tensors]
        if len(set(map(id, tensors))) < len(tensors) or self._guard.reaches(swaps.keys() & map(id, self._tensors)):
            return False
        self._outside = [each if isinstance(each, int) else swaps.get(id(each), each) for each in self._outside]
        self._tensors = tensors
        self._guard.accept_swaps()
        return True


@contextmanager
def _apart(source: Source, variant: Variant, device: torch.device) -> Iterator[None]:
    """A block for recording, in which the caller's modes, hooks, autocast and caches have no effect."""
    frozen = [
        each for each in source.declared if variant.thawed and isinstance(each, nn.Parameter) and not each.requires_grad
    ]
    with ExitStack() as stack:
        stack.enter_context(without_function_modes())
        grad = torch.is_grad_enabled()
        for context in (
            without_dispatch_modes(),
            uncompiled(),
            torch.inference_mode(False),
            torch.set_grad_enabled(grad),
        ):
            stack.enter_context(context)
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        stack.enter_context(without_autocast(device))
        stack.callback(set_parametrize_cache, *parametrize_cache())  # a cached weight would be cut off with its segment
        set_parametrize_cache(0, {})
        for weight in frozen:
            stack.callback(weight.requires_grad_().requires_grad_, False)
        yield


def _plainly(step: Any, first: Any, x_t: Nest, state: Nest, dim: Dims) -> tuple[Nest, Nest]:
    return step(x_t, first(x_t) if state is None else state)


def _record_purely(
    source: Source, variant: Variant, x_t: Nest, states: list[Nest]
) -> tuple[Recording, Starts, Nest, list[Nest], list[Nest]]:
    """The recording, the output, and the state before and after. The user's objects and generators stay as they were.

    The step is first run as it is. What that sets up for good, such as a lazy weight, a cache or a dropout mask, stays.
    """
    device, original = leaves(x_t)[0].device, PythonState(*source.roots)
    random, trial, recorder = random_state(device), Recorder(), Recorder()
    lazy = any(map(nn.parameter.is_lazy, original.tensors))

    def run_once() -> list[Nest]:
        return source.step(copied(x_t), copied(states), _plainly)[1]

    sets_up = False
    try:
        if lazy:
            with torch.no_grad():
                run_once()
            original, random = PythonState(*source.roots), random_state(device)
        with trial.forward():
            after = run_once()
        trial.undo_writes()
        refuse_changes(original, run_once, settling=True)
        settled, drawn = PythonState(*source.roots), random_state(device)
        example = [new if old is None else old for old, new in zip(states, after, strict=True)]
        recording, starts, y_t, after = _record(source, variant, recorder, x_t, example)
        refuse_reads(recording)
        overwritten = refuse_changes(settled, run_once, settling=False)
        used = {
            address(recording.roots[ref.root].tensor) for op in recording.needed(recording.outputs) for ref in op.inputs
        }
        for change in overwritten:
            if isinstance(change.old, Tensor) and change.old.numel() and address(change.old) in used:
                raise refusal(
                    f"keeps a state in its attribute {change.what!r}", line_of(settled, run_once, change.what)
                )
        sets_up = not used.isdisjoint({*map(address, settled.tensors)} - {*map(address, original.tensors)})
        return recording, starts, y_t, example, after
    finally:
        recorder.undo_writes()
        trial.undo_writes()
        (settled if sets_up else original).restore()
        set_random_state(drawn if sets_up else random, device)


def _record(
    source: Source, variant: Variant, recorder: Recorder, x_t: Nest, states: list[Nest]
) -> tuple[Recording, Starts, Nest, list[Nest]]:
    like, flags = leaves(x_t)[0], dict[int, Tensor]()
    starts = Starts(recorder, lambda state: flags.get(id(leaves(state)[0])))

    def step(x_t: Nest, states: list[Nest], start: Tensor) -> Nest:
        for state, blank in zip(states, variant.blank or [True] * len(states), strict=True):
            if variant.starts:
                flags.update(dict.fromkeys(map(id, leaves(state)), start != 0 if blank else start == ALL))
        return source.step(x_t, states, starts)

    given = tree_map(
        lambda leaf: as_leaf(leaf.detach().clone(memory_format=torch.contiguous_format), True), (x_t, states)
    )
    (y_t, after), recording = record_step(
        step, (*given, torch.zeros(len(like), dtype=torch.int32, device=like.device)), recorder
    )
    return recording, starts, y_t, after


def _lowered(
    source: Source,
    variant: Variant,
    recording: Recording,
    starts: Starts,
    x_t: Nest,
    y_t: Nest,
    before: Nest,
    after: Nest,
) -> CompiledStep:
    batch = len(leaves(x_t)[0])
    axes = axes_of(list(source.batch_dims), list(after))
    dims = [axis for axis in axes if axis is not None]
    if shapes_of(before) != shapes_of(after) or not all(
        isinstance(each, str | int | float | None) for each in constants((y_t, after))
    ):
        raise Unsupported("its state changes its shape or dtype, or holds something that is not a tensor")
    if (
        not dims
        or None in axes
        or not leaves(y_t)
        or any(
            leaf.shape[dim : dim + 1] != (batch,)
            for leaf, dim in zip(leaves((after, y_t)), [*dims, *[0] * len(leaves(y_t))], strict=True)
        )
    ):
        raise Unsupported("its state or its output is empty, or has a tensor with no batch axis")
    if starts.hooks_output:
        raise Unsupported("it puts a hook on its incoming state, which is also the output of the step before")
    if len({root.tensor.device for root in recording.roots if root.ref.shape}) > 1:
        raise Unsupported("it uses more than one device")
    binding = lower(recording, len(leaves(x_t)), dims, batch, starts.discards_a_step)[1]
    return CompiledStep(
        binding, variant, starts.neutral, not source.roots, Packing(x_t), Packing(y_t), Packing(after, dims)
    )
