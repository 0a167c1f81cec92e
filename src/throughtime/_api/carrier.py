"""The bookkeeping of a `Stateful`: it holds the stream, keeps it up to date, and runs checked calls on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from .._autograd.attach import refuse_transforms
from .._autograd.capture_mode import watching
from .._autograd.derived import CANNOT_FOLLOW, prepare
from .._autograd.digest import checksum
from .._autograd.state_copies import state_copy
from .._backends.cpu.addresses import is_dense
from .._interface.inputs import as_ids, as_rows
from .._interface.layer import Layer, States
from .._interface.masks import Masks
from .._layers.build import listed
from .._layers.chain import chained
from .._memory.bounded import Budget, in_force
from .._nest import Nest, copy_up_to, detached, leaves, needs_gradient, tree_map
from .._scan.attributes import read, write
from .._scan.layer import ProgramLayer
from .._torch_private import (
    FollowsConversions,
    backward_pass_id,
    children_of,
    sequence_nr,
    traced,
    transformed,
    version_of,
)
from .._windows.attributes import with_carried
from .._windows.sliding import Sliding
from .._windows.window import WHOLE, Call, Carry, Whole, Window
from .arguments import Backend, context_of
from .branching import forked
from .cautions import LONG_SEGMENT, NEVER_CUT, OUT_OF_REACH, UNLISTED_WEIGHTS, Cautions
from .kept import Kept, kept_by
from .placement import Placements, followed, has_moved, placements
from .plan import Plan
from .pool import Pool
from .start import Start
from .stream import Packing, Segment, Stream
from .unbatched import with_axis
from .unstarted import restarted

_AFTER_EVALUATION = (
    "This call trains on from a state that a call in eval mode has moved, probably with validation data. Validate "
    "inside `with tt.fresh(model):`, which puts the training state back, or call tt.reset(model) afterwards. To really "
    "go on from this state, say so: `rnn.state = rnn.state`."
)
_AFTER_PADDING = (
    "A cell keeps a part of its state in an attribute, which padded steps change too, so a row cannot go on after "
    "padding. Return that tensor in the cell's state, or begin a new sequence in that row."
)
_RETAINED = (
    "A backward pass with retain_graph=True has detached the state of this Stateful, as any backward pass does, so "
    "later steps would send no gradient to the earlier ones. If they should, pass auto_detach=False and call "
    "rnn.detach() after each update. If not, remove retain_graph=True, or call rnn.detach() after that pass."
)


class _Read(NamedTuple):
    """A tensor of the state, as it was when the user got it."""

    tensor: Tensor
    version: int
    values: Tensor | None  # a checksum, because a write through ``.data`` or NumPy leaves the version as it is

    def was_written(self) -> bool:
        if version_of(self.tensor) != self.version:
            return True
        return self.values is not None and not torch.equal(checksum(self.tensor).to(self.values), self.values)


class Carrier(FollowsConversions):
    """The private base class of `Stateful`.

    `_stream` is a `Stream`, whose state may be packed after a single step, or a `Pool` after a call with ``rows=``.
    Both make the next such call cheaper. `_current` gives an unpacked `Stream`, and `_commit` stores a new one.
    """

    layers: nn.Module
    start: Start | None
    backend: Backend
    auto_detach: bool
    batch_first: bool
    _many: bool
    _window: Window
    _budget: Budget | None
    _cautions: Cautions
    _stream: Stream | Pool
    _plan: Plan | None = None
    _unbatched = False  # whether the last call had no batch axis, so that the state is shown with none
    _served = False  # whether the last call had ``rows=``, so that `reset` accepts rows that do not exist yet
    _evaluated = False  # whether a call in eval mode has moved the state since it was last reset or assigned
    _placed: Placements = ()  # empty while there is no state
    _kept = Kept()  # the attributes in which the cells keep a state for each row, as of the last call
    _restored: States | None = None  # what a snapshot has for those, until a call has found them
    _padded: Tensor | None = None  # the rows whose entries in those attributes padding has overwritten
    _read: list[_Read]  # empty unless the state has been handed out since the last call

    def _forget(self) -> None:
        self._commit(Stream(Carry([None] * len(self._listed()))))
        self.__dict__.update(_evaluated=False, _restored=None, _padded=None)

    def _find_places(self, layer: Layer, x: Nest) -> None:
        """Bring `_kept` up to date. A restored snapshot's values are put into its places."""
        self.__dict__["_kept"] = kept_by(layer, x)
        if self._restored is not None:
            write(self._kept.places, self._restored)
            self.__dict__["_restored"] = None

    @contextmanager
    def _places_kept(self) -> Iterator[None]:
        """A block after which the cells' attributes hold the state that they hold now."""
        places, values = self._kept.places, read(self._kept.places)
        try:
            yield
        finally:
            write(places, values)

    def _indices(self, rows: Any) -> Tensor:
        """The indices of the rows that `reset` was given, checked."""
        batch = self._stream.batch
        indices = as_rows(rows, batch, self._served) if batch else torch.zeros(0, dtype=torch.int64, device="cpu")
        if len(indices) == batch and batch > len(indices.unique()) and indices.max() <= 1:
            raise ValueError(f"reset got the indices {indices.tolist()}, which look like flags. Pass flags as bools.")
        return indices

    def _planned(self) -> Plan:
        """The plan for the layers as they are now."""
        plan, children = self._plan, children_of(self)
        layers, start = children["layers"], children.get("start")
        same = plan is not None and plan.layers is layers and plan.start is start and plan.backend == self.backend
        if plan is None or not same or not plan.holds():
            old, plan = plan, Plan(layers, self.backend, start)
            if old is not None and self._stream.batch and len(old.modules) != len(plan.modules):
                raise RuntimeError(
                    f"This Stateful carries the state of {len(old.modules)} layers, but its list now has "
                    f"{len(plan.modules)}. Call reset() after you add or remove a layer."
                )
            self.__dict__["_plan"] = plan
        return plan

    def _advance(self, x: Nest, time_axis: int | None = None) -> Nest:
        """The output of a step that is like the last one and so needs none of its checks, or else None."""
        stream = self._stream
        if stream.packing is None or type(x) is not Tensor:
            return None
        plan, layer, block, core, top, training, shape, device = packing = stream.packing
        if torch.is_grad_enabled() is not training or elsewhere() or self._planned() is not plan:
            return None
        shape = shape if time_axis is None else (*shape[:time_axis], 1, *shape[time_axis:])
        carry, segment, calls, past = stream.carry, stream.segment, stream.calls, stream.past
        if segment is not None and segment.reached:
            if segment.retained and block is None:
                return None  # the general path raises an error
            state = detached(carry.state) if block is None else carry.state  # a kernel reads only the values
            carry, segment, calls, past = Carry(state, carry.history), Segment(), 0, carry.history
        if calls + 1 == LONG_SEGMENT or (plan.start is not None and training and needs_gradient(layer.initial)):
            return None
        listener = segment if self.auto_detach else None

        if block is not None and is_dense(x, shape, block.dtype) and not (training and x.requires_grad):
            if training:
                y, carry = self._window.step(core, block, x, carry, plan.holds, listener)  # type: ignore[attr-defined]
            else:
                y, after = block.forward(x, carry.state[0])
                carry = Carry([after, *carry.state[1:]])
            calls += y.requires_grad
            if top is not None:
                y = top.advance(y if time_axis is None else y.squeeze(time_axis), carry.state[len(core.modules) :])[0]
                y = y if time_axis is None else with_axis(y, time_axis)
        elif (training and block is not None) or x.shape != shape or x.device != device or has_moved(self._placed):
            return None
        else:
            first, state = sequence_nr(), carry.state if layer.owns_state else state_copy(carry.state)
            y, state = layer.advance(x if time_axis is None else x.squeeze(time_axis), state)
            if listener is not None:
                listener.listen(leaves([y, *state]), first)
            y, carry = y if time_axis is None else with_axis(y, time_axis), Carry(state, None, carry.age + training)
            calls += training and needs_gradient(carry.state)
        self.__dict__["_stream"] = Stream(carry, *stream[1:6], segment, calls, past, "", None, packing)
        return y

    def _packed(self, stream: Stream, plan: Plan, layer: Layer, x: Tensor) -> Stream:
        """The stream after one step on `x`, packed for `_advance` if that could take another step like it."""
        window, training, block = self._window, torch.is_grad_enabled(), None
        if self._read or self._budget is not None or stream.pending is not None:
            return stream  # a loop that reads the state at every step would pack it and never gain
        if elsewhere() or any(each and each.device != x.device for each in self._placed or self._placements()):
            return stream
        slides = training and type(window) is Sliding
        if training and not slides and (type(window) is not Whole or layer.packed_dims() != list(layer.batch_dims)):
            return stream  # a layout for the kernels suits neither autograd nor another window
        carry, (core, top) = stream.carry, layer.split(sliding=True) if slides else (layer, None)
        if slides and (not isinstance(core, ProgramLayer) or stream.unsettled or carry.origin or carry.inputs):
            return stream
        layer = cast(Layer, core if top is None else chained([cast(Layer, core), top]))
        carry = carry._replace(state=layer.pack(carry.state, x.shape[1]))
        if isinstance(core, ProgramLayer) and (slides or not training):
            block = core.block(x[0], carry.state[: len(core.modules)], window.reach + 1 if slides else None)
        if slides and (block is None or not block.continues(carry.history)):
            return stream
        packing = Packing(plan, layer, block, core or layer, top, training, x.shape[1:], x.device)
        return stream._replace(carry=carry, packing=packing)

    def _pool(self) -> Pool | None:
        """The `Pool`, if the last call had ``rows=`` and the layers have kept their dtype and device since."""
        return self._stream if type(self._stream) is Pool and not has_moved(self._placed) else None

    def _run_rows(self, call: Call, ids: list[int]) -> Nest:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "rows= is for inference and gives no gradient, so use it under torch.no_grad(). To train when only "
                "some streams have new data, pass the whole batch, and give the other rows a length of 0 in lengths=."
            )
        pool = self._pool() or Pool(self._current(), call.layer)
        self._find_places(call.layer, call.x)
        if self._kept.places:
            raise ValueError(
                "A cell keeps a part of its state in an attribute, which all streams would share with rows=. Return "
                "that tensor in the cell's state."
            )
        y = pool.run(call, ids)
        self._commit(pool)
        self.__dict__["_served"] = True
        return y

    def _run(self, x: Nest, masks: Masks, steps: int, batch: int, context: Nest, rows: Any, unbatched: bool) -> Nest:
        refuse_nesting()
        if context is not None:
            most = copy_up_to(self._budget.memory if self._budget else None)
            context = context_of(context, batch, unbatched, most, masks)
        training = torch.is_grad_enabled()
        plan = self._planned()
        layer = plan.layer(steps, training and type(self._window) is not Whole, context)
        evaluates = not any(map(_is_training, layer.modules))
        if rows is not None:
            y = self._run_rows(Call(layer, x, masks, steps, self._budget), as_ids(rows, batch))
            self.__dict__["_evaluated"] = self._evaluated or evaluates
            return y
        stream = self._current()
        check_batch(stream, batch, unbatched)
        if training and (last := self._stream.segment) is not None and last.retained and type(self._window) is Whole:
            raise RuntimeError(_RETAINED)
        if training and not self._cautions.seen[UNLISTED_WEIGHTS]:
            self._cautions.check_weights(self)
        stream = stream.unless_all_wait(layer)
        masks, pending = stream.starting(masks, steps)
        if not masks.blank:
            layer.check_pieces(masks, False)
        goes_on = self._evaluated and not self._was_written() and _goes_on(stream, masks, pending)
        if goes_on and training and not evaluates:
            raise RuntimeError(_AFTER_EVALUATION)
        call, window = Call(layer, x, masks, steps, self._budget), self._window if training else WHOLE
        self._find_places(layer, x)
        if self._padded is not None and stream.batch is not None and _resumes(self._padded, masks):
            raise ValueError(_AFTER_PADDING)
        if training and (type(window) is not Whole or self._budget is not None):
            window = with_carried(window, call, stream.carry, self.backend)
        if reach := window.reach:
            stream = self._prepared(stream, window.split(layer)[0], x, masks)

        first = sequence_nr()
        carry = stream.carry
        if not layer.owns_state or (training and any(leaf.is_inference() for leaf in leaves(carry.state))):
            carry = carry._replace(state=state_copy(carry.state))  # the layers may write to it
        with in_force(self._budget):
            y, carry = window.run(call, carry)
        if not layer.owns_state:
            carry = carry._replace(state=state_copy(carry.state))  # it may share memory with x or y
        if carry.history is not None:
            prepare(carry.history.sources())
        if pending is not None:
            carry = carry._replace(state=restarted(layer, carry.state, pending))

        if training:
            segment, calls = stream.segment or Segment(), stream.calls + needs_gradient(carry.state)
            if self.auto_detach:
                segment.listen(leaves((y, carry.state)), first)
            if calls == LONG_SEGMENT:
                self._cautions.note(NEVER_CUT)
            unsettled = reach if masks.starts is not None else max(0, stream.unsettled - steps)
            stream = Stream(carry, batch, pending, unsettled, None, stream.signature, segment, calls, stream.past)
        else:
            stream = Stream(Carry(carry.state), batch, pending)
        single = steps == 1 and type(x) is Tensor and masks.blank and context is None
        self._commit(self._packed(stream, plan, layer, x) if single else stream)
        self.__dict__.update(_served=False, _evaluated=goes_on or evaluates)
        self.__dict__["_padded"] = ~masks.real[-1] if self._kept.each_step and masks.real is not None else None
        return y

    def _prepared(self, stream: Stream, core: Layer | None, x: Nest, masks: Masks) -> Stream:
        """The stream with a history that this call's layers can extend, and without NaN before a sequence start."""
        if core is None:
            return stream
        need_dx = needs_gradient(x)
        stream = stream.rebound_to(core, need_dx)
        history = stream.carry.history
        if stream.dropped is CANNOT_FOLLOW:
            raise RuntimeError(CANNOT_FOLLOW)
        if stream.dropped or (need_dx and history is not None and history.steps > stream.carry.age):
            self._cautions.note(OUT_OF_REACH)
        if stream.past is not None and (masks.starts is not None or stream.unsettled):
            stream.past.scrub()
            return stream._replace(past=None)
        return stream

    def _current(self) -> Stream:
        """The stream, updated for what has happened since the last call.

        That may be a backward pass, an in-place write to the state, or a conversion of the layers.
        """
        stream = self._stream.unpacked()
        if stream.segment is not None and stream.segment.reached:
            stream = stream.cut()
        if self._was_written():
            stream = stream.with_state(self._layer(1), stream.carry.state, stream.batch, stream.segment)
        if has_moved(self._placed):
            stream = stream.converted(detached(followed(self._placed, stream.carry.state)))
        return stream

    def _was_written(self) -> bool:
        return bool(self._read) and any(each.was_written() for each in self._read)

    def _commit(self, stream: Stream | Pool) -> None:
        placed = self._placed
        if isinstance(stream, Stream) and stream.batch is None:
            placed = ()
        elif not placed or has_moved(placed):
            placed = self._placements()
        self.__dict__.update(_stream=stream, _read=[], _placed=placed)

    def _commit_read(self, stream: Stream) -> None:
        """Store the stream, whose state the user holds. A write to that state counts as assigning it."""
        self._commit(stream)
        windowed = stream.carry.history is not None
        self.__dict__["_read"] = [
            _Read(leaf, version_of(leaf), checksum(leaf) if windowed else None)
            for leaf in leaves(stream.carry.state)
            if not leaf.is_inference()
        ]

    @contextmanager
    def _set_aside(self, blank: bool) -> Iterator[None]:
        """A block that runs on an empty stream if `blank`, or else on a copy. The present stream returns afterwards."""
        names = "_stream", "_read", "_placed", "_unbatched", "_served", "_evaluated", "_restored", "_padded"
        before = {name: getattr(self, name) for name in names}
        try:
            self._forget() if blank else self._commit(forked(self._current()))
            with self._places_kept():
                yield
        finally:
            self.__dict__.update(before)

    def _placements(self) -> Placements:
        return placements(self._planned().first_weights())

    def _listed(self) -> list[nn.Module]:
        layers = children_of(self)["layers"]
        return listed(layers)[0] if self._many else [layers]

    def _layer(self, steps: int) -> Layer:
        return self._planned().layer(steps)

    def _public(self, states: States) -> Nest:
        return states if self._many else states[0]

    def _convert(self, fn: Callable[[Tensor], Tensor], weights: Callable[[], Any]) -> None:
        """Apply a conversion such as ``.to()``: `fn` converts a state tensor, and `weights` converts the rest."""
        stream = self._current()
        self.__dict__["_plan"] = None  # it may hold the memory that the weights are about to leave
        with torch.no_grad():
            state = tree_map(lambda leaf: fn(leaf.detach()), stream.carry.state)
        pairs = zip(leaves(stream.carry.state), leaves(state), strict=True)
        if any(new.dtype != old.dtype or new.device != old.device for old, new in pairs):
            stream = stream.converted(state)
        elif not has_moved(self._placed):
            weights()
            self.__dict__["_placed"] = self._placed and self._placements()
            return
        weights()
        self._commit(stream)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "_stream": self._current().export(),
            "_plan": None,
            "_kept": Kept(),
            "_read": [],
            "_placed": self._placed and self._placements(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_stream": Stream.imported(state["_stream"])})


def _is_training(layer: nn.Module) -> bool:
    """The mode of the user's own module, which they may switch without its wrapper."""
    return layer.training and getattr(getattr(layer, "module", None), "training", True)


def _goes_on(stream: Stream, masks: Masks, pending: Tensor | None) -> bool:
    """Whether any row keeps the state that it had before a call with these masks."""
    if stream.batch is None or masks.starts is None:
        return stream.batch is not None
    return not (masks.starts[0] if pending is None else masks.starts[0] | pending).all()


def _resumes(rows: Tensor, masks: Masks) -> bool:
    """Whether one of `rows` has a real first step that begins no sequence."""
    rows = rows if masks.real is None else rows & masks.real[0]
    return bool((rows if masks.starts is None else rows & ~masks.starts[0]).any())


def check_batch(stream: Stream, batch: int, unbatched: bool) -> None:
    if stream.batch in (None, batch):
        return
    if unbatched:
        raise ValueError(
            f"The input has no batch axis, so it is one stream, but the carried state has {stream.batch} rows. For one "
            "step of [batch, features], call rnn.step(x_t). For another batch size, call rnn.reset() first."
        )
    raise ValueError(
        f"Got a batch of {batch}, but the carried state has {stream.batch} rows. Call rnn.reset() first, or pad the "
        "batch and pass lengths=. To validate without losing the state, use `with tt.fresh(rnn):`. To advance only "
        "some of the rows, pass rows=. If the time and batch axes are swapped, check batch_first."
    )


def elsewhere() -> bool:
    """Whether the call is made in a backward pass, a capture, a trace, a ``torch.func`` transform or autocast."""
    nested = backward_pass_id() != -1 or watching() is not None or traced()
    return nested or transformed() or torch.is_autocast_enabled("cpu")


def refuse_nesting() -> None:
    """Raise an error where a call could be repeated or traced, because the state would then advance wrongly."""
    if backward_pass_id() != -1:
        raise RuntimeError(
            "A Stateful was called during a backward pass, probably by torch.utils.checkpoint. That would advance its "
            "state twice. Remove the checkpoint, and pass memory= to the Stateful instead."
        )
    if watching() is not None:
        raise RuntimeError(
            "A Stateful was called inside a layer or loss that may be recomputed, which would advance its state twice. "
            "Put its layers directly in the outer list of layers instead."
        )
    if traced():
        raise RuntimeError(
            "A Stateful cannot be exported or traced. Its state is neither an input nor a buffer, so the exported "
            "program would forget it between calls. Export tt.Step(rnn), which takes and returns the state."
        )
    refuse_transforms("Stateful")
