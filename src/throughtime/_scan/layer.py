"""`ProgramLayer` runs a layer as a compiled program. Where no program can be used, it runs the layer as written."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from .._autograd.capture_mode import watching
from .._autograd.state_copies import state_copy
from .._backends.choice import INSISTING, choose_engine, why_no_program, why_stock_stays
from .._backends.cpu.addresses import is_dense
from .._eager.loops import holds_shards
from .._interface.context import with_own_context
from .._interface.layer import (
    KERNEL,
    LOOP,
    OPERATIONS,
    Begin,
    Choice,
    Layer,
    Settings,
    States,
    StepForm,
    Trace,
    Use,
    steps_of,
    take,
)
from .._interface.masks import Masks
from .._ir.step import CompiledStep
from .._modules.builtin.autocast import in_plain_dtypes
from .._modules.builtin.catalog import Module
from .._modules.kinds import opened
from .._nest import Dims, Nest, leaves
from .._record.effects import quoted
from .._record.observer import current
from .._record.restoring import undone_on_error
from .._torch_private import any_autocast, dispatch_modes, traced, transformed
from .cache import Refusal
from .history import adopted
from .mixed import Severed, joined, pieces_of
from .notes import notes_of, warn_once
from .onto_trace import OntoTrace
from .passes import widened_dtype
from .search import Ready, Search, Seen
from .single_steps import Flat, StepBlock
from .steps import Steps
from .trace import ProgramTrace
from .under_autograd import UnderAutograd
from .watch import is_alone

_Steps = TypeVar("_Steps", bound=Steps)

_RECORDED_WITH_OTHERS = "a window or a memory limit records its steps together with a layer that is not compiled"
REPLAY = Settings("torch", 0)  # for cells that lack compile=True, whose arithmetic stays torch's own
_FUSED = Settings("fused", 1)
_FEW_ROWS, _MOST_STEP_WEIGHTS = 4, (300_000, 1_500_000)  # for which a step beats torch's: with many rows, and with few
_PLANNED = Module | nn.Linear | nn.Tanh | nn.Sigmoid | nn.ReLU | nn.Softmax | nn.LogSoftmax
_FEW_TO_SLIDE = 3  # steps of such cells, below which a graph for each is faster than a program

_NO_FORM = "under Sliding the layers must be compiled together, and one of them cannot be"


class ProgramLayer(Layer):
    """Wraps `plain`, the layer that it compiles. Each call chooses anew between a program and `plain`.

    With `always`, it uses a program for every step that can have one, even for built-in layers in any dtype. A caller
    that passes one `seen` for a whole stream spares it from watching what it knows already.
    """

    settings: Settings
    owns_state = True

    def __init__(self, plain: Layer, settings: Settings, always: bool = False, seen: Seen | None = None) -> None:
        super().__init__(plain.modules, plain.initial, plain.batch_dims)
        self.plain, self.settings, self.always, self.seen = plain, settings, always, seen
        self.context, self.draws = plain.context, plain.draws
        self._blocks: dict[tuple[Any, ...], StepBlock | None] = {}

    def with_context(self, context: Nest) -> "ProgramLayer":
        return ProgramLayer(self.plain.with_context(context), self.settings, self.always, self.seen)

    @property
    def device(self) -> torch.device | None:
        return self.plain.device

    def step_form(self) -> StepForm | None:
        return self.plain.step_form()

    def step(self, x_t: Nest, state: States, begin: Begin) -> tuple[Nest, States]:
        return self.plain.step(x_t, state, begin)

    @cached_property
    def _built_in(self) -> StepForm | None:
        """The form of layers that are built-in or a simple head, which a `Plan` answers for."""
        return self.step_form() if all(isinstance(module, _PLANNED) for module in opened(self.modules)) else None

    @cached_property
    def _flat(self) -> Flat | None:
        """Set if a kernel could run single steps."""
        if (form := self._built_in) is None or self.draws or self.settings.backend not in ("auto", "fused"):
            return None
        return Flat(self.plain) if why_stock_stays(self.plain, form.tensors[0], _FUSED, 1, False) is None else None

    def pack(self, state: States, batch: int) -> States:
        packed = state if self._built_in is None else self.plain.pack(state, batch)
        return packed if self._flat is None else self._flat.joined(packed)

    def unpack(self, packed: States) -> States:
        packed = packed if self._flat is None else self._flat.views(packed[0])
        return packed if self._built_in is None else self.plain.unpack(packed)

    def packed_dims(self) -> list[Dims]:
        if self._flat is not None:
            return [Flat.BATCH, *[None] * (len(self.modules) - 1)]
        return super().packed_dims() if self._built_in is None else self.plain.packed_dims()

    def block(self, x_t: Tensor, packed: States, window: int | None = None) -> StepBlock | None:
        """The kernel's ready arguments for steps like this one. A backward pass covers `window` steps."""
        if self._flat is None or self._built_in is None or x_t.ndim != 2:
            return None
        if (key := (x_t.shape, x_t.dtype, packed[0].dtype, packed[0].shape, window)) not in self._blocks:
            small = sum(map(Tensor.numel, self._built_in.tensors)) <= _MOST_STEP_WEIGHTS[len(x_t) <= _FEW_ROWS]
            use, layer = Use.RUN if window is None else Use.RECORDED, ProgramLayer(self.plain, _FUSED)
            found = layer.rehearse(x_t.detach()[None], self.unpack(packed), use) if small else None
            self._blocks[key] = StepBlock.of(found.bound, window) if isinstance(found, Ready) else None
        return self._blocks[key]

    def advance(self, x_t: Nest, packed: States) -> tuple[Nest, States]:
        if self._flat is not None and type(x_t) is Tensor and not torch.is_autocast_enabled("cpu"):
            block = self.block(x_t, packed)
            if block is not None and is_dense(x_t := x_t.contiguous(), block.input_size, block.dtype):
                y_t, after = block.forward(x_t, packed[0])
                return y_t, [after, *packed[1:]]
        if self._built_in is None or self.settings.backend in INSISTING:
            y_t, state = super().advance(x_t, self.unpack(packed))
            return y_t, self.pack(state, len(leaves(y_t)[0]))
        y_t, packed = self.plain.advance(x_t, packed if self._flat is None else self._flat.views(packed[0]))
        return y_t, packed if self._flat is None else self._flat.joined(packed)

    def _call(self, kind: type[_Steps], x: Nest, state: States, masks: Masks, slides: bool = False) -> _Steps | str:
        """The call as `kind` runs it, or the reason why no program is even looked for.

        `slides` says that many outputs will each have a window of their own.
        """
        watch = watching()
        if is_alone() or dispatch_modes() or (watch is not None and watch.lasting):
            return _RECORDED_WITH_OTHERS
        if current.observer is not None and not self.always:
            return _RECORDED_WITH_OTHERS
        if (form := self.step_form()) is None:
            return _NO_FORM
        if not (form.asked or slides):
            return _NO_FORM
        settings = self.settings if form.asked else REPLAY
        if transformed() or traced():
            return "compiled cells are not used under torch.func, forward-mode differentiation or tracing"
        if form.cells and holds_shards(form.cells):
            return "FSDP shards a module inside it"
        if reason := why_no_program(leaves(x)[0].device, settings, kind.taped):
            return reason
        if not (form.cells or self.always) and (reason := self._why_built_in_stays(form, x, state, kind.taped)):
            return reason
        search = Search(self.plain, form, settings, x, masks, kind.taped, self.always, self.seen or Seen())
        return kind(search, state)

    def _why_built_in_stays(self, form: StepForm, x: Nest, state: States, taped: bool) -> str | None:
        weight = form.tensors[0]
        if not isinstance(x, Tensor) or 0 in x.shape:
            return "the input is not a tensor with elements"
        if any(widened_dtype(leaf.dtype) is not weight.dtype for leaf in (x, *leaves(state))):
            return "the input or the state has another dtype than the weights"
        return why_stock_stays(self.plain, weight, self.settings, x.shape[1], taped)

    def stays_with_torch(self, x: Nest) -> bool:
        """Whether a call of built-in layers with no window would have no program."""
        return (
            isinstance(self._call(UnderAutograd, x, [None] * len(self.modules), Masks()), str)
            and self.settings.backend not in INSISTING
        )

    def is_faster_as_written(self, batch: int, steps: int) -> bool:
        return self.plain.is_faster_as_written(batch, steps)

    def _refuse(self, reason: str) -> None:
        """Raise an error if the user has insisted on kernels."""
        if self.settings.backend in INSISTING and reason not in (_RECORDED_WITH_OTHERS, _NO_FORM):
            raise ValueError(
                f'The {self.settings.backend} kernels cannot run here: {quoted(reason)}\nUse backend="auto".'
            )

    @contextmanager
    def _reporting(self, call: Steps) -> Iterator[None]:
        """A block for running `call`, which says why if the call has no program."""
        cells = call.cells if (asked := call.search.form.asked) else []

        def report(refusal: Refusal) -> None:
            if asked:
                self._refuse(refusal.reason)
            if cells and not refusal.declined:
                warn_once(cells, refusal.reason)

        call.report = report
        if cells and self.settings.backend in INSISTING and not notes_of(cells[0]).compiled:
            with undone_on_error(*cells):  # only steps that have run can show that there is no program
                yield
        else:
            yield

    def _as_written(self, method: Callable[..., Any], x: Nest, state: States, *rest: Any) -> Any:
        """Call a method of `plain`. The user's code may write to its state, or return one that shares memory."""
        if self.plain.owns_state or is_alone():
            return method(x, state, *rest)
        y, after, *trace = method(x, state_copy(state), *rest)
        return y, state_copy(after), *trace

    def _in_plain_dtypes(self, x: Nest, state: States, y: Nest, after: States) -> tuple[Nest, States]:
        """Under autocast, built-in layers return what their modules would. No watched step shows their dtypes."""
        if not any_autocast() or not all(isinstance(module, Module) for module in self.modules):
            return y, after
        before = [start if own is None else own for own, start in zip(state, self.initial, strict=True)]
        return in_plain_dtypes(cast(Any, self.modules), x, before, y, after)

    def run(self, x: Nest, state: States, masks: Masks) -> tuple[Nest, States]:
        return self._run(x, state, masks, False)

    def run_all(self, x: Nest, state: States, masks: Masks) -> tuple[Nest, States]:
        return self._run(x, state, masks, True)

    def _run(self, x: Nest, state: States, masks: Masks, all_states: bool) -> tuple[Nest, States]:
        if isinstance(call := self._call(UnderAutograd, x, state, masks), str):
            self._refuse(call)
            return self._as_written(self.plain.run_all if all_states else self.plain.run, x, state, masks)
        call.search.all_states = all_states
        with self._reporting(call):
            return self._in_plain_dtypes(x, state, *call.result())

    def record(
        self, x: Nest, state: States, masks: Masks, past: Trace | None, keep: int, sliding: bool
    ) -> tuple[Nest, States, Trace]:
        layer, pieces = cast(ProgramLayer, with_own_context(self)), pieces_of(past)
        call = layer._call(OntoTrace, x, state, masks, slides=sliding and steps_of(x) >= _FEW_TO_SLIDE)
        if isinstance(call, str):
            self._refuse(call)
        else:
            with self._reporting(call):
                y, after, trace = call.result(past, keep, sliding)
            return *self._in_plain_dtypes(x, state, y, after), trace
        own = None if not pieces or pieces[-1].closed or isinstance(pieces[-1], ProgramTrace) else pieces.pop()
        y, state, trace = self._as_written(self.plain.record, x, state, masks, own, keep, sliding)
        return y, state, joined([*pieces, trace])

    def onto_trace(self, x: Nest, state: States, masks: Masks) -> OntoTrace | str:
        """The call that `record` would make, not yet run, or the reason why it would have no program."""
        return self._call(OntoTrace, x, state, masks, slides=True)

    def rehearse(self, x: Nest, state: States, use: Use = Use.RECORDED) -> Ready | Refusal:
        """The program for steps like the first of `x`. Nothing changes."""
        kind = OntoTrace if use is Use.RECORDED else UnderAutograd
        slides = use is Use.RECORDED and self.settings is REPLAY
        call = self._call(kind, take(x, slice(0, 1)), state, Masks(), slides)
        if isinstance(call, str):
            return Refusal(call, declined=True)
        with torch.set_grad_enabled(use is Use.RECORDED or torch.is_grad_enabled()):
            return call.rehearse(from_none=False)

    def choices(self, x: Nest, state: States, use: Use) -> list[Choice]:
        found = Refusal(_RECORDED_WITH_OTHERS, declined=True) if use is Use.CAPTURED else self.rehearse(x, state, use)
        if self.settings is REPLAY:
            replayed = Choice(OPERATIONS, f"without compile=True, {_FEW_TO_SLIDE} steps or more are replayed")
            return [replayed] * len(self.modules) if isinstance(found, Ready) else self.plain.choices(x, state, use)
        if isinstance(found, Refusal):
            self._refuse(reason := found.reason)
            plain = self.plain.choices(x, state, use)
            if reason is _NO_FORM or (use is Use.RUN and len(self.modules) > 1 and not found.has_effects):
                return plain
            kept = (each if each.engine == KERNEL and not found.has_effects else None for each in plain)
            return [each or Choice(LOOP if found.has_effects else OPERATIONS, reason) for each in kept]
        count, bound = len(self.modules), found.bound
        reason = f"{count} layers are compiled into one time loop" if count > 1 else "it is compiled into one time loop"
        reason = choose_engine(bound.step.binding, self.settings)[1] or reason + share_fused(bound.step)
        return [Choice(bound.engine.name, reason)] * count

    def adopt(self, exported: Nest, need_dx: bool) -> Trace:
        if "severed" in exported:
            return Severed(self.adopt(exported["severed"], need_dx), exported["entries"])
        if "pieces" in exported:
            return joined([each for piece in exported["pieces"] for each in pieces_of(self.adopt(piece, need_dx))])
        return (
            adopted(exported["program"], self, need_dx)
            if "program" in exported
            else self.plain.adopt(exported, need_dx)
        )

    def signature(self) -> tuple[Any, ...]:
        return ProgramLayer, self.plain.signature()

    def check_state(self, state: States, batch: int, name: str) -> None:
        self.plain.check_state(state, batch, name)

    def check_pieces(self, masks: Masks, in_time: bool) -> None:
        self.plain.check_pieces(masks, in_time)


def share_fused(step: CompiledStep) -> str:
    """What a program that does not fuse every operation leaves to torch, and whether threads can share its rows."""
    (fused, called), names = (
        step.binding.operations,
        sorted({call.name for call in step.binding.schedule.program.calls}),
    )
    calls = f"; {fused} of {fused + called} operations are fused, and torch is called for {', '.join(names)}"
    return calls * bool(names) + "; its rows mix, so it takes the batch as a whole" * step.x.whole
