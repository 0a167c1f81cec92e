"""`ProgramLayer` runs a layer as a compiled program. Where no program can be used, it runs the layer as written."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..._autograd.capture_mode import watching
from ..._autograd.replay import autocast_dtype, without_autocast
from ..._compiler.step import ALL, SOME, Variant
from ..._engines.choice import INSISTING, choose_engine, why_stock_stays
from ..._engines.tape import whole
from ..._interface.context import held_context, with_exported_context, with_own_context
from ..._interface.layer import (
    KERNEL,
    OPERATIONS,
    Begin,
    Choice,
    Layer,
    Settings,
    States,
    StepForm,
    Trace,
    Use,
    foreign_history,
    moved,
)
from ..._interface.masks import Masks, select
from ..._interface.rows import widened
from ..._nest import Nest, leaves, tree_map
from ..._torch_private import DisableTorchFunction, dispatch_modes, traced, transformed, without_function_modes
from ..custom.graph_trace import AutogradLayer
from ..custom.loops import holds_shards
from ..observer import current
from . import function
from .cache import compilation
from .history import run_again
from .passes import Bound, Taped
from .trace import Part, ProgramTrace

_EXACT = 2**24  # integers up to here are exact in float32
_HALVES = (torch.float16, torch.bfloat16)


class _Rerunning(threading.local):
    active = False


_rerunning = _Rerunning()


class ProgramLayer(Layer):
    """Wraps `plain`, the layer that it compiles. Each call chooses anew between a program and `plain`."""

    settings: Settings
    owns_state = True

    def __init__(self, plain: Layer, settings: Settings) -> None:
        super().__init__(plain.modules, plain.initial, plain.batch_dims)
        self.plain, self.settings = plain, settings
        self.context = plain.context

    def with_context(self, context: Nest) -> Layer:
        return ProgramLayer(self.plain.with_context(context), self.settings)

    @property
    def device(self) -> torch.device | None:
        return self.plain.device

    def step_form(self) -> StepForm | None:
        return self.plain.step_form()

    def step(self, x_t: Nest, state: States, begin: Begin) -> tuple[Nest, States]:
        return self.plain.step(x_t, state, begin)

    def _as_written(self, method: Callable[..., Any], x: Nest, state: States, *rest: Any) -> Any:
        """Call a method of `plain`. The user's code may write to its state, or return one that shares memory."""
        if self.plain.owns_state:
            return method(x, state, *rest)
        y, after, *trace = method(x, tree_map(Tensor.clone, state), *rest)
        return y, tree_map(Tensor.clone, after), *trace

    def choices(self, x: Nest, state: States, use: Use) -> list[Choice]:
        found = _WATCHED if use is Use.CAPTURED else self.choose(*self._given(x, state), Masks(), use is Use.RECORDED)
        if isinstance(found, str):
            plain = self.plain.choices(x, state, use)
            if found is _NO_FORM or (use is Use.RUN and len(self.modules) > 1):
                return plain
            return [each if each.engine == KERNEL else Choice(OPERATIONS, found) for each in plain]
        count = len(self.modules)
        reason = f"{count} layers are compiled into one time loop" if count > 1 else "it is compiled into one time loop"
        reason = choose_engine(found.step.binding, self.settings, use is Use.RECORDED)[1] or reason
        return [Choice(found.engine.name, reason)] * count

    def choose(
        self,
        x: Nest,
        state: States,
        masks: Masks,
        taped: bool,
        variant: Variant | None = None,
        all_states: bool = False,
    ) -> Bound | str:
        """The program and engine for a call, or the reason why `plain` must run instead.

        `taped` says that a window will record the steps, and `all_states` that each step's state is an output too.
        """
        if watching() is None:
            found = self._chosen(x, state, masks, taped, variant, all_states)
        else:
            with without_function_modes():
                found = self._chosen(x, state, masks, taped, variant, all_states)
        if self.settings.backend in INSISTING and isinstance(found, str) and found not in (_WATCHED, _NO_FORM):
            raise ValueError(f'The {self.settings.backend} kernels cannot run here: {found}. Use backend="auto".')
        return found

    def _chosen(
        self, x: Nest, state: States, masks: Masks, taped: bool, variant: Variant | None, all_states: bool
    ) -> Bound | str:
        form, watch = self.step_form(), watching()
        if form is None:
            return _NO_FORM if isinstance(self.plain, AutogradLayer) else "it has dropout between its layers"
        if (
            _rerunning.active
            or current.observer is not None
            or dispatch_modes()
            or (watch is not None and watch.lasting)
        ):
            return _WATCHED
        if transformed() or traced():
            return "compiled cells are not used under torch.func, forward-mode differentiation or tracing"
        if form.cells and holds_shards(form.cells):
            return "FSDP shards a module inside it"
        if variant is None and not form.cells:
            if reason := why_stock_stays(form.tensors, self.settings, taped):
                return reason
            if not isinstance(x, Tensor) or x.dtype is not form.tensors[0].dtype:
                return "the input is not a tensor with the dtype of the weights"
        if any(map(_too_large, inputs := leaves(x))):
            return f"its input holds integers of {_EXACT} or more, which float32 cannot hold exactly"
        blank = [own is None for own in state]
        if variant is None:
            variant = self._variant(form, blank, masks, taped, all_states)
        made = compilation(self.plain, form, variant, x, state)
        if made.step is None:
            return made.reason
        engine, reason = choose_engine(made.step.binding, self.settings, taped)
        if engine is None:
            return reason
        starts = None if masks.starts is None else masks.starts.view(torch.uint8)
        if True in blank and any(waits and known[0] for waits, known in zip(blank, made.forms, strict=True)):
            if starts is None:
                starts = _first_step_starts(inputs[0].shape[:2], SOME if variant.blank else ALL)
            else:
                flags = starts.numpy().copy()
                flags[0] = SOME - flags[0] if variant.blank else ALL
                starts = torch.from_numpy(flags)
        return Bound(made.step, engine, made.outside(form.tensors), starts, masks.real, made)

    def _variant(
        self, form: StepForm, blank: list[bool], masks: Masks, taped: bool, all_states: bool = False
    ) -> Variant:
        waiting = [waits for waits, has in zip(blank, form.stateful, strict=True) if has]
        thawed = taped and not all(each.requires_grad for each in form.tensors)
        starts = any(waiting) or masks.starts is not None or bool(form.tensors)
        return Variant(starts, tuple(blank) if any(waiting) and not all(waiting) else (), thawed, all_states)

    def _given(self, x: Nest, state: States) -> tuple[Nest, States]:
        """The input and the state, back in float32 if autocast has lowered their precision."""
        device = leaves(x)[0].device
        if autocast_dtype(device) is not None:
            x, state = tree_map(lambda leaf: leaf.float() if leaf.dtype in _HALVES else leaf, (x, state))
        return x, state

    def _flat(self, bound: Bound, state: States) -> list[Tensor | None]:
        """The state's tensors in one list, with None for zeros.

        With padding, a layer that has no state yet takes its initial state, which a row without steps must return.
        """
        flat: list[Tensor | None] = []
        for own, form, first, dim in zip(state, bound.step.state.form, self.initial, self.batch_dims, strict=True):
            if own is None and first is not None and bound.real is not None:
                own = widened(first, bound.real.shape[1], dim)
            flat += [None] * len(leaves(form)) if own is None else leaves(own)
        return flat

    def run(self, x: Nest, state: States, masks: Masks) -> tuple[Nest, States]:
        return self._run(x, state, masks, False) or self._as_written(self.plain.run, x, state, masks)

    def run_all(self, x: Nest, state: States, masks: Masks) -> tuple[Nest, States]:
        found = self._run(x, state, masks, True)
        if found is None:
            return self._as_written(self.plain.run_all, x, state, masks)
        (y, states), last = found
        if masks.real is not None:  # padding comes last in a row, and shows the row's last state
            final = self.map_rows(
                lambda dim, leaf: (rows := leaf.movedim(dim, 0)).expand(len(leaves(y)[0]), *rows.shape), last
            )
            states = select(masks.real, states, final, 0)
        return y, self.map_rows(lambda dim, leaf: leaf.movedim(1, dim + 1), states)

    def _run(self, x: Nest, state: States, masks: Masks, all_states: bool) -> tuple[Nest, States] | None:
        x, state = self._given(x, state)
        bound = self.choose(x, state, masks, False, None, all_states)
        if isinstance(bound, str):
            return None
        step, blank = bound.step, [own is None for own in state]

        def rerun(inputs: Sequence[Tensor], parts: Sequence[Tensor | None]) -> list[Tensor]:
            states = [None if waits else own for waits, own in zip(blank, step.state.nest(parts), strict=True)]
            _rerunning.active = True
            try:
                with without_autocast(inputs[0].device):
                    y, after = (self.plain.run_all if all_states else self.plain.run)(
                        step.x.nest(inputs), states, masks
                    )
            finally:
                _rerunning.active = False
            if not all_states:
                return leaves((y, after))
            shown = self.map_rows(lambda dim, leaf: leaf.movedim(dim + 1, 1), after)
            return leaves((y, shown, tree_map(lambda leaf: leaf[-1], after)))

        repeats = step.all_declared and not step.binding.schedule.program.noise
        found = function.run(bound, leaves(x), self._flat(bound, state), rerun if repeats else None)
        return step.y.nest(found[: len(step.y.widths)]), step.state.nest(found[len(step.y.widths) :])

    def record(
        self, x: Nest, state: States, masks: Masks, past: Trace | None, keep: int, sliding: bool
    ) -> tuple[Nest, States, Trace]:
        """If `plain` recorded the steps in `past`, it records the new ones too."""
        if past is not None and not isinstance(past, ProgramTrace):
            return self._as_written(self.plain.record, x, state, masks, past, keep, sliding)
        given, entering = self._given(x, state)
        layer = cast(ProgramLayer, with_own_context(self))
        with torch.enable_grad():
            bound = layer.choose(given, entering, masks, True)
            if isinstance(bound, str) and past is not None and (form := self.step_form()) is not None:
                variant = self._variant(form, [own is None for own in state], masks, True)
                bound = layer.choose(given, entering, masks, True, variant)
        if isinstance(bound, str) or bound.step.binding.schedule.program.dstate is None:
            past = None if past is None else run_again(past.export()["program"], self.plain, True)
            return self._as_written(self.plain.record, x, state, masks, past, keep, sliding)
        with torch.no_grad(), DisableTorchFunction():
            y, after, trace = ProgramTrace.recorded(
                past, bound, leaves(given), self._flat(bound, entering), keep, held_context(layer)
            )
        return bound.step.y.nest(y), bound.step.state.nest(after), trace

    def adopt(self, exported: Nest, need_dx: bool) -> Trace:
        if "program" not in exported:
            return self.plain.adopt(exported, need_dx)
        parts = []
        for stored in moved(exported["program"], self.device):
            x, state, *_ = stored["given"]
            if len(state) != len(self.modules):
                raise foreign_history()
            layer = cast(ProgramLayer, with_exported_context(self, stored.get("context")))
            form = layer.step_form()
            thawed = form is not None and not all(each.requires_grad for each in form.tensors)
            with torch.enable_grad():
                bound = layer.choose(
                    x, state, Masks(), True, Variant(stored["variant"][0], tuple(stored["variant"][1]), thawed)
                )
            if isinstance(bound, str) or bound.step.binding.fingerprint != stored["fingerprint"]:
                return run_again(exported["program"], self, need_dx)
            binding = bound.step.binding
            tape = stored["tape"].to(binding.dtype, copy=True)
            current, sources = bound.of_roots(binding.current), bound.of_roots(binding.sources)
            sources = [source if source.is_leaf else None for source in sources]  # type: ignore[misc]
            kept = binding.as_kept(stored["kept"])
            parts.append(
                Part(
                    Taped(
                        bound.step, bound.engine, tape, current, kept, stored["numbers"], sources, held_context(layer)
                    ),
                    whole(tape),
                )
            )
        return ProgramTrace(parts)

    def signature(self) -> tuple[Any, ...]:
        return ProgramLayer, self.plain.signature()

    def check_state(self, state: States, batch: int, name: str) -> None:
        self.plain.check_state(state, batch, name)

    def check_pieces(self, masks: Masks, in_time: bool) -> None:
        self.plain.check_pieces(masks, in_time)


_WATCHED = "a window or a memory limit records its steps together with a layer that is not compiled"
_NO_FORM = "under Sliding the layers must be compiled together, and one of them cannot be"


def _too_large(x: Tensor) -> bool:
    return (x.dtype is torch.int64 or x.dtype is torch.int32) and bool(x.abs().max() >= _EXACT)


@functools.lru_cache(8)
def _first_step_starts(size: tuple[int, int], flag: int) -> Tensor:
    """Start flags that many calls share, and none writes to."""
    flags = np.zeros(size, np.uint8)
    flags[0] = flag
    return torch.from_numpy(flags)
