"""Several layers in a row, as one `Layer`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from .._eager.graph_trace import AutogradLayer
from .._eager.loops import CellLoop, MultistepLayer
from .._interface.layer import (
    KERNEL,
    LOOP,
    OPERATIONS,
    Begin,
    Choice,
    Layer,
    States,
    StepForm,
    Trace,
    Use,
    batch_of,
    frames_of,
)
from .._interface.masks import Masks
from .._modules.kinds import has_state
from .._nest import Dims, Nest, copied, gather, leaves
from .._scan.layer import REPLAY, ProgramLayer
from .._scan.single_steps import Flat
from .._scan.watch import alone
from .chain_trace import ChainTrace, shares
from .wiring import STRAIGHT, FedBack, Skip, Wiring, skipped

_SLOWNESS = {KERNEL: 0, OPERATIONS: 1, LOOP: 2}


def chained(stages: Sequence[Layer]) -> Layer | None:
    return None if not stages else stages[0] if len(stages) == 1 else Chain(stages)


def _as_program(stages: Sequence[Layer]) -> Layer:
    """The stages as one program, where they can be one."""
    whole = Chain(stages, as_one=True)
    return ProgramLayer(whole, whole.settings or REPLAY)


def replayed(layer: Layer) -> Layer:
    """The layer as `Sliding` records it. A program takes all outputs back at once, so every cell may have one."""
    return ProgramLayer(layer, REPLAY) if isinstance(layer, CellLoop | MultistepLayer) else layer


class Chain(AutogradLayer):
    """Layers in a row, called stages, and the `wiring` around them. Its step is made of theirs.

    Each stage runs all the steps before the next begins, and keeps its own trace. With `as_one`, the stages have one
    program or one private graph between them.
    """

    def __init__(self, stages: Sequence[Layer], wiring: Wiring = STRAIGHT, as_one: bool = False) -> None:
        super().__init__(*wiring.layers(stages))
        self.stages, self.wiring, self._as_one = stages, wiring, as_one
        self.stateful = any(stage.stateful for stage in stages)
        self.bidirectional = any(stage.bidirectional for stage in stages)
        self.owns_state = all(stage.owns_state for stage in stages)
        self.draws = any(stage.draws for stage in stages)
        self.context = next((stage.context for stage in stages if stage.context is not None), None)
        self.settings = next((stage.settings for stage in stages if stage.settings is not None), None)
        self._skips, self._staged = isinstance(wiring, Skip), self.stateful and not as_one
        self._splits: dict[bool, tuple[Layer | None, Layer | None]] = {}

    def with_context(self, context: Nest) -> Layer:
        return Chain([stage.with_context(context) for stage in self.stages], self.wiring, self._as_one)

    @property
    def device(self) -> torch.device | None:
        return next((device for stage in self.stages if (device := stage.device) is not None), None)

    @cached_property
    def _together(self) -> Sequence[Layer]:
        """The stages, with neighbours joined into one program where they are compiled, or small and stateless."""
        if self._as_one or not any(isinstance(stage, ProgramLayer) for stage in self.stages):
            return self.stages
        runs: list[list[Layer]] = []
        for stage in self.stages:
            follows = runs and isinstance(first := runs[-1][0], ProgramLayer) and not first.draws and first.step_form()
            fits = not stage.draws and (isinstance(stage, ProgramLayer) or not stage.stateful)
            if follows and fits and stage.step_form():
                runs[-1].append(stage)
            else:
                runs.append([stage])
        return [run[0] if len(run) == 1 else _as_program(run) for run in runs]

    def as_one_kernel(self) -> Layer:
        """For single steps without gradients: the same layers as one kernel if they can be one, or else this chain."""
        whole, *rest = self._together
        return whole if self.wiring is STRAIGHT and not rest and whole.packed_dims()[0] == Flat.BATCH else self

    def step_form(self) -> StepForm | None:
        forms = [form for stage in self.stages if (form := stage.step_form()) is not None]
        if len(forms) < len(self.stages):
            return None
        keys, *lists, asked = zip(*forms, strict=True)
        tensors, cells, stateful = ([each for part in parts for each in part] for parts in lists)
        return StepForm((self.wiring.key, keys), tensors, cells, self.wiring.stateful(stateful), all(asked))

    def step(self, x_t: Nest, state: States, begin: Begin) -> tuple[Nest, States]:
        return self.wiring.around(partial(_through, self.stages, "step", (begin,)), x_t, state, None)

    def advance(self, x_t: Nest, packed: States) -> tuple[Nest, States]:
        return self.wiring.around(partial(_through, self.stages, "advance", ()), x_t, packed, None)

    def run_all(self, x: Nest, state: States, masks: Masks) -> tuple[Nest, States]:
        return self.wiring.around(partial(_through, self.stages, "run_all", (masks,)), x, state, masks.real)

    def run(self, x: Nest, state: States, masks: Masks) -> tuple[Nest, States]:
        if not isinstance(self.wiring, FedBack):
            return self.wiring.around(partial(_through, self._together, "run", (masks,)), x, state, masks.real)
        packed, outputs = self.pack(state, batch_of(x)), []
        for x_t in frames_of(x):  # the first stage needs the output of the last
            y_t, packed = self.advance(x_t, packed)
            outputs.append(y_t)
        return gather(torch.stack, outputs), self.unpack(packed)

    def _each_stage(self, fn: Callable[[Layer, Any], list[Any]], entries: States) -> list[Any]:
        """Apply `fn` to each stage and its entries of the state. An entry that belongs to no stage stays."""
        entries = self.wiring.inner(entries)
        found = [each for stage, own in shares(self.stages, entries) for each in fn(stage, own)]
        return self.wiring.outer([*found, *entries[len(found) :]])

    def pack(self, state: States, batch: int) -> States:
        return self._each_stage(lambda stage, own: stage.pack(own, batch), state)

    def unpack(self, packed: States) -> States:
        return self._each_stage(lambda stage, own: stage.unpack(own), packed)

    def packed_dims(self) -> list[Dims]:
        return self.wiring.outer([dims for stage in self.stages for dims in stage.packed_dims()])

    def is_faster_as_written(self, batch: int, steps: int) -> bool:
        return any(stage.is_faster_as_written(batch, steps) for stage in self.stages)

    def choices(self, x: Nest, state: States, use: Use) -> list[Choice]:
        """For a `Residual`, the choice is that of the slowest layer inside that has a state."""
        x, found = copied(x) if self._skips else x, []
        for stage, own in shares(self._together if use is Use.RUN else self.stages, self.wiring.inner(state)):
            found += stage.choices(x, own, use if use is Use.RUN or self._staged else Use.CAPTURED)
            with alone():
                x = stage.run(x, own, Masks())[0]
        if not self._skips:
            return found
        inside = zip(found, STRAIGHT.layers(self.stages)[0], strict=True)
        found = [each for each, module in inside if has_state(module)] or found
        return [max(found, key=lambda each: _SLOWNESS.get(each.engine, 0))]

    def split(self, sliding: bool) -> tuple[Layer | None, Layer | None]:
        if not self.stateful:
            return None, self
        if sliding not in self._splits:
            self._splits[sliding] = self._split(sliding)
        return self._splits[sliding]

    def _split(self, sliding: bool) -> tuple[Layer | None, Layer | None]:
        stateful = [i for i, stage in enumerate(self.stages) if stage.stateful]
        first, end = stateful[0], stateful[-1] + 1
        stages = list(self.stages[:end])
        if sliding and len(stateful) > 1:
            # A cotangent keeps its lag when it passes to the layer below, so these layers must step back together.
            stages[first:] = [_as_program(stages[first:])]
        else:
            stages = [stage.split(sliding)[0] or stage for stage in stages]
            stages = list(map(replayed, stages)) if sliding else stages
        parts = chained(stages), chained(self.stages[end:])
        return (Chain(list(filter(None, parts)), self.wiring), None) if self._skips else parts

    def record(
        self, x: Nest, state: States, masks: Masks, past: Trace | None, keep: int, sliding: bool
    ) -> tuple[Nest, States, Trace]:
        if not self._staged:
            return super().record(x, state, masks, past, keep, sliding)
        entering = self.wiring.inner(state)
        y, after, trace = ChainTrace.recorded(self.stages, x, entering, masks, past, keep, sliding)
        if not self._skips:
            return y, after, trace
        if state[0] is not None and len(leaves(entering)) != len(leaves(after)):
            raise ValueError("Under a window, give each layer in a Residual a state, or give the Residual None.")
        with torch.no_grad():
            y = skipped(x, y, masks.real)
        trace = replace(trace, sizes=[len(leaves(own)) for own in after], real=copied(masks.real))
        return y, self.wiring.outer(after), trace

    def adopt(self, exported: Nest, need_dx: bool) -> Trace:
        if not self._staged:
            return super().adopt(exported, need_dx)
        return ChainTrace.adopted(self.stages, exported, need_dx, self._skips)

    def signature(self) -> tuple[Any, ...]:
        return super().signature(), self._kinds

    @cached_property
    def _kinds(self) -> tuple[Any, ...]:
        return self.wiring.key, *(stage._kinds if isinstance(stage, Chain) else type(stage) for stage in self.stages)

    def check_state(self, state: States, batch: int, name: str) -> None:
        for stage, own in shares(self.stages, self.wiring.inner(state)):
            stage.check_state(own, batch, name)

    def check_pieces(self, masks: Masks, in_time: bool) -> None:
        for stage in self.stages:
            stage.check_pieces(masks, in_time)


def _through(stages: Sequence[Layer], method: str, rest: Sequence[Any], x: Nest, state: States) -> tuple[Nest, States]:
    """Call a method of each stage, on the output of the stage before and on its own entries of `state`."""
    after: States = []
    for stage in stages:
        x, own = getattr(stage, method)(x, state[len(after) : len(after) + len(stage.modules)], *rest)
        after += own
    return x, after
