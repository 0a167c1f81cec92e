"""The layers for `tt.Cell` and `tt.Multistep`, which call the user's own ``forward``."""

import copy
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._autograd.capture_mode import address
from .._autograd.state_copies import count_hooks, move_hooks, refusing_input_hooks, state_copy
from .._interface.layer import (
    LOOP,
    Begin,
    Choice,
    Layer,
    States,
    Step,
    StepForm,
    Use,
    batch_of,
    frames_of,
    steps_of,
    take,
)
from .._interface.masks import Masks, fill
from .._interface.mixing import refuse_mixing
from .._interface.rows import Rows, widened
from .._modules.wrappers import Cell, Multistep, Recurrent
from .._nest import Dims, Nest, describe, gather, leaves, tree_map
from .._record.observer import current, observed, watched
from .graph_trace import AutogradLayer
from .outputs import Outputs
from .row_rules import RowRules
from .splits import refuse_splitting
from .state_checks import batch_sizes, check_nests, check_rows, name_of

_UNMASKED = ((slice(None), None, None),)  # the one stretch of blank masks
_PARTIAL_START = "starting some rows of a Cell that has no init="
_LAYOUTS = ("[time, batch, ...]", "[batch, time, ...]")


def first_state(layer: Layer, wrapper: Recurrent, initial: Nest) -> Callable[[Nest], Nest]:
    """The function from a step's input to the state that a sequence starts from."""
    if initial is not None:
        return lambda x_t: widened(initial, len(leaves(x_t)[0]), wrapper.batch_dim)
    if wrapper.init is None:
        return lambda _: None
    return observed(watched(layer, wrapper.init))


class CellLoop(AutogradLayer):
    """Consecutive cells, run step by step like a hand-written loop, so that they draw the same random numbers."""

    above_cell = False  # whether the input comes from a cell that runs all its steps first

    def __init__(
        self, modules: Sequence[nn.Module], cells: Sequence[Cell], initial: States, batch_dims: Sequence[Dims]
    ) -> None:
        super().__init__(modules, initial, batch_dims)
        self.cells = cells

    def with_context(self, context: Nest) -> Layer:
        if not any(cell.takes_context for cell in self.cells):
            return self
        layer = copy.copy(self)
        layer.context = _as_program_input(context) if self.cells[0].compiled else context
        return layer

    def _calls(self, x_t: Nest, masked: bool = False) -> Sequence[Step]:
        """Each cell as a function of ``(x_t, state)``, for inputs with the rows of `x_t`."""
        calls: Sequence[Step] = self.cells if self.context is None else self._with_context(x_t)
        if current.watch is not None or current.observer is not None:
            calls = [observed(watched(self, call)) for call in calls]
        return self._guarded(calls, masked) if masked or self.above_cell else calls

    def _guarded(self, calls: Sequence[Step], masked: bool) -> list[Step]:
        """A cell's input is a copy of the output below if that comes from another stage, or has gone through masks."""
        copied = [self.above_cell, *[masked] * (len(calls) - 1)]
        return [refusing_input_hooks(call) if is_copy else call for call, is_copy in zip(calls, copied, strict=True)]

    def _with_context(self, x_t: Nest) -> list[Step]:
        context, rows = self.context, leaves(x_t)[0].shape[0]  # len() would fix an exported program's batch size
        if any(leaf.shape[:1] != (rows,) for leaf in leaves(context)):
            raise ValueError(
                f"Every tensor of context must be [batch, ...], with the batch first even if x has time first. The "
                f"batch is {rows}, but got {describe(context)}."
            )
        return [functools.partial(cell, context=context) if cell.takes_context else cell for cell in self.cells]

    def run(self, x: Nest, state: States, masks: Masks) -> tuple[Nest, States]:
        if type(x) is not Tensor or x.shape[0] != 1 or masks.starts is not None or masks.real is not None:
            return self._steps(x, state, masks, None)
        y_t, after = self._single(x.unbind()[0], state)
        return torch.stack((y_t,)) if type(y_t) is Tensor else gather(torch.stack, [y_t]), after

    def _single(self, x_t: Nest, state: States) -> tuple[Nest, States]:
        """A step on its own with no masks. It has no earlier output that it could overwrite."""
        after, entering = list(state), leaves(state)
        hooks = count_hooks(entering) if entering else []
        y_t = self._step(self._calls(x_t), x_t, after)
        check_nests(after, y_t, y_t)
        if entering:
            move_hooks(entering, hooks)
        return y_t, after

    def run_all(self, x: Nest, state: States, masks: Masks) -> tuple[Nest, States]:
        states: list[States] = []
        return self._steps(x, state, masks, states)[0], gather(torch.stack, states)

    def advance(self, x_t: Nest, packed: States) -> tuple[Nest, States]:
        y_t, state = state_copy(self._single(x_t, packed))  # the cell may write to either later
        return y_t, state

    def choices(self, x: Nest, state: States, use: Use) -> list[Choice]:
        hooked = "it has hooks or parametrizations; to compile them, wrap it in tt.Cell(..., compile=True)"
        own = {True: "the call has too few steps to gain from a program", False: "it lacks compile=True"}
        return [Choice(LOOP, own[each.compiled] if isinstance(each, Cell) else hooked) for each in self.modules]

    def step_form(self) -> StepForm | None:
        key: Any = *map(repr, self.batch_dims), *(start is None for start in self.initial)
        if self.context is not None:
            key = *key, repr(tree_map(lambda leaf: leaf.requires_grad, self.context))
        tensors, asked = leaves((self.initial, self.context)), all(cell.compiled for cell in self.cells)
        return StepForm(key, tensors, list(self.cells), [True] * len(self.cells), asked)

    def step(self, x_t: Nest, state: States, begin: Begin) -> tuple[Nest, States]:
        after = []
        calls: Sequence[Step] = self.cells if self.context is None else self._with_context(x_t)
        for cell, call, own, start in zip(self.cells, calls, state, self.initial, strict=True):
            x_t, own = begin(watched(self, call), first_state(self, cell, start), x_t, own, cell.batch_dim)
            after.append(own)
        check_nests(after, x_t, x_t)
        return x_t, after

    def _steps(self, x: Nest, state: States, masks: Masks, states: list[States] | None) -> tuple[Nest, States]:
        """Run the steps. If `states` is a list, a copy of the state after each step is added to it."""
        frames, state, entering = frames_of(x), list(state), leaves(state)
        outputs, hooks = Outputs(len(frames)), count_hooks(entering) if entering else []
        calls = self._calls(frames[0], not masks.blank)
        rules = [] if masks.blank else list(map(self._rules, self.cells, self.initial, self._guarded(self.cells, True)))
        plain, masked = masks.real is None and masks.starts is None, False
        for steps, new, real in _UNMASKED if plain else masks.stretches(len(frames)):
            for x_t in frames[steps]:
                selected, masked = masked, new is not None or real is not None
                if masked or selected:  # hooks on a state whose rows were selected must be moved
                    y_t = self._masked_step(calls, rules, x_t, state, new, real)
                    new = None
                else:
                    y_t = self._step(calls, x_t, state)
                outputs.add(y_t, masked)
                if states is not None:
                    states.append(tree_map(Tensor.clone, state))
        check_nests(state, outputs.steps[0], y_t)
        if entering:
            move_hooks(entering, hooks)
        return outputs.stacked(), state

    def _step(self, calls: Sequence[Step], x_t: Nest, state: States) -> Nest:
        """The output of one step of all cells. It replaces the entries of `state`."""
        for i, call in enumerate(calls):
            if state[i] is None and (self.initial[i] is not None or self.cells[i].init is not None):
                state[i] = first_state(self, self.cells[i], self.initial[i])(x_t)
            x_t, state[i] = call(x_t, state[i])
        return x_t

    def _rules(self, cell: Cell, initial: Nest, call: Step) -> RowRules:
        return RowRules(cell, initial, call, 0, [self.context] if cell.takes_context else [])

    def _masked_step(
        self,
        calls: Sequence[Step],
        rules: Sequence[RowRules],
        x_t: Nest,
        state: States,
        new: Tensor | None,
        real: Tensor | None,
    ) -> Nest:
        """The same with sequence starts or padding."""
        for i, (cell, call, initial) in enumerate(zip(self.cells, calls, self.initial, strict=True)):
            rows = Rows(call, first_state(self, cell, initial), cell.batch_dim, 0, rules[i])
            x_t, state[i] = rows.run(x_t, state[i], new, real)
        return x_t

    def check_state(self, state: States, batch: int, name: str) -> None:
        check_rows(state, self.batch_dims, batch, name)

    def check_pieces(self, masks: Masks, in_time: bool) -> None:
        if not masks.blank:
            refuse_shards(self.modules)
        super().check_pieces(masks, False)
        if masks.starts is not None and not torch.equal(masks.starts.any(1), masks.starts.all(1)):
            unknown = [c for c, start in zip(self.cells, self.initial, strict=True) if start is None and c.init is None]
            refuse_mixing(unknown, _PARTIAL_START)


def _as_program_input(context: Nest) -> Nest:
    """The context in the form that programs expect: dense tensors that share no memory and are not weights."""
    seen: set[int] = set()

    def own(leaf: Tensor) -> Tensor:
        shared = address(leaf) in seen or not leaf.is_contiguous()
        seen.add(address(leaf))
        return leaf.clone(memory_format=torch.contiguous_format) if shared else leaf.view_as(leaf)

    return tree_map(own, context)


class MultistepLayer(AutogradLayer):
    """A module that takes many steps at once. The user's call has `steps` steps."""

    one_draw = False  # whether all parts of that call get the same random numbers

    def __init__(self, module: nn.Module, wrapper: Multistep, initial: Nest, steps: int) -> None:
        super().__init__([module], [initial], [wrapper.batch_dim])
        self.wrapper, self.steps = wrapper, steps

    def run(self, x: Nest, state: States, masks: Masks) -> tuple[Nest, States]:
        first = first_state(self, self.wrapper, self.initial[0])
        if not masks.offset and (steps_of(x) < self.steps or len(list(masks.stretches(self.steps))) > 1):
            step = take(x, slice(0, 1)) if masks.real is None else fill(masks.real[0], take(x, slice(0, 1)), 1)
            self._refuse_splitting(step, state[0])
        rules = RowRules(self.wrapper, self.initial[0], self._time_first, 1)
        rows = Rows(self.call, lambda x: first(tree_map(lambda leaf: leaf[0], x)), self.batch_dims[0], 1, rules)
        y, after = rows.over(x, state[0], masks)
        return y, [after]

    def _refuse_splitting(self, step: Nest, state: Nest) -> None:
        if state is None and self.initial[0] is not None:
            state = widened(self.initial[0], batch_of(step), self.wrapper.batch_dim)
        name = name_of(self.wrapper) if self.modules[0] is self.wrapper else type(self.modules[0]).__name__
        refuse_splitting(self.wrapper, name, self._time_first, step, state, self.one_draw)

    def step_form(self) -> StepForm:
        key = repr(self.batch_dims[0]), self.initial[0] is None, self.wrapper.batch_first
        return StepForm(key, leaves(self.initial), [self.wrapper], [True], asked=False)

    def step(self, x_t: Nest, state: States, begin: Begin) -> tuple[Nest, States]:
        first = first_state(self, self.wrapper, self.initial[0])
        y_t, after = begin(watched(self, self._one), first, x_t, state[0], self.batch_dims[0])
        return y_t, [after]

    def _one(self, x_t: Nest, state: Nest) -> tuple[Nest, Nest]:
        y, state = self._time_first(tree_map(lambda leaf: leaf[None], x_t), state)
        check_nests(state, y, y)
        return take(y, 0), state

    def call(self, x: Nest, state: Nest) -> tuple[Nest, Nest]:
        size = (steps_of(x), batch_of(x))
        if current.watch is None:
            y, state = observed(self._time_first)(x, state)
        else:
            y_t, state = observed(watched(self, self._one))(take(x, 0), state)
            y = tree_map(lambda leaf: leaf[None], y_t)
        check_nests(state, y, y)
        self._check_batch(state, *size)
        return y, state

    def _time_first(self, x: Nest, state: Nest) -> tuple[Nest, Nest]:
        flips, steps, batch = self.wrapper.batch_first, steps_of(x), batch_of(x)
        y, state = self.wrapper(tree_map(lambda leaf: leaf.transpose(0, 1).contiguous(), x) if flips else x, state)
        if any(leaf.shape[:2] != ((batch, steps) if flips else (steps, batch)) for leaf in leaves(y)):
            raise ValueError(
                f"{type(self.wrapper.module).__name__} got {steps} steps of {batch} rows and returned {describe(y)}. "
                f"In Multistep it must take and return {_LAYOUTS[flips]}, with every step."
            )
        return tree_map(lambda leaf: leaf.transpose(0, 1), y) if flips else y, state

    def _check_batch(self, state: Nest, steps: int, batch: int) -> None:
        """Raise an error if the state lacks the batch size, or has the number of steps in its place."""
        if not (sizes := batch_sizes(state, self.batch_dims[0])) or batch in sizes:
            return
        if (steps > 1 and steps in sizes) or not any(batch in leaf.shape[:-1] for leaf in leaves(state)):
            other = not self.wrapper.batch_first
            raise ValueError(
                f"{type(self.wrapper.module).__name__} returned a state with another batch size than its input has, so "
                f"it may be scanning across the batch. If it takes {_LAYOUTS[other]}, give Multistep "
                f"batch_first={other}. If its state has the batch on another axis, give it batch_dim=. It got {steps} "
                f"steps of {batch} rows, and returned {describe(state)}."
            )

    def check_state(self, state: States, batch: int, name: str) -> None:
        check_rows(state, self.batch_dims, batch, name)

    def check_pieces(self, masks: Masks, in_time: bool) -> None:
        if not masks.blank:
            refuse_shards(self.modules)
        super().check_pieces(masks, in_time or masks.starts is not None)


def holds_shards(modules: Iterable[nn.Module]) -> bool:
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return sharded is not None and any(isinstance(part, sharded) for module in modules for part in module.modules())


def refuse_shards(modules: Iterable[nn.Module]) -> None:
    """Raise an error if FSDP shards one of these layers on its own.

    Masks can make one rank call a layer more often than another, and each call of a sharded layer waits for all ranks.
    """
    if holds_shards(modules):
        raise RuntimeError(
            "With starts= or lengths=, ranks may call a layer different numbers of times, so a layer that FSDP "
            "shards on its own would hang. Shard the Stateful as a whole, and nothing inside it."
        )
