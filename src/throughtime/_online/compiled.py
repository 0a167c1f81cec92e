"""The Python side of the compiled online loop: it owns the loop's memory, and passes each call on to the kernel.

Importing this module loads or compiles that kernel.
"""

import math
import struct
from array import array
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._backends import spare
from .._backends.cpu import threads
from .._backends.cpu.addresses import address_of, is_dense
from .._interface.layer import States, foreign_history
from .._kernels.online import loop
from .._kernels.online.job import CAPACITY, CONSUMED, DROPPED, RECORDED, Job
from .._kernels.threads import OPENMP
from .._nest import Nest, detached
from .._torch_private import parameters_of
from .adapter import Adapter, Shared, address, words, zeros
from .eligibility import Trained
from .losses import NAMED, RESTRICTED, check_labels
from .recipe import Recipe, Stream

# A long call goes to the kernel in pieces, between which Python can handle Ctrl-C.
_PIECE_WORK = 200_000_000  # multiply-adds: some 20 ms
_PIECE_STEPS = 2048
_FLOAT = torch.float32

_write_changing = struct.Struct(f"{Job._fields.index('team') + 1}q").pack_into  # the fields that each call sets
_increment_version = torch.autograd.graph.increment_version


def _bits(*numbers: float) -> tuple[int, ...]:
    """Doubles as the int64 words that hold them."""
    return struct.unpack(f"{len(numbers)}q", struct.pack(f"{len(numbers)}d", *numbers))


class _Storage(NamedTuple):
    """The recorded steps, with room for more. `_kernels/online/job.py` describes the fields."""

    tape: Tensor
    features: Tensor
    when: Tensor
    header: "array[int]"  # the kernel's `Job.storage`


class _Arguments(NamedTuple):
    """The kernel's arguments together with all that they point into. It is one value so that Ctrl-C cannot split it."""

    call: "array[int]"
    adapter: Adapter
    outputs: int
    piece: int  # the most steps for one call of the kernel
    threaded: bool
    trained: list[Tensor]
    held: tuple[Any, ...]


class CompiledLoop:
    """A `Loop` for layers that have an `Adapter`, with a linear head, a named loss and a known optimizer."""

    compiled = True

    @classmethod
    def of(cls, recipe: Recipe, adapter: Adapter, trained: list[Trained], stream: Stream, batch: int) -> Self | None:
        """A loop that goes on from `stream`, or None if only the ordinary loop can use that stream's history."""
        tape = zeros(0, batch, adapter.width) if stream.history is None else adapter.tape_of(stream.history, batch)
        return None if tape is None else cls(recipe, adapter, trained, stream, tape)

    def __init__(self, recipe: Recipe, adapter: Adapter, trained: list[Trained], stream: Stream, tape: Tensor) -> None:
        self.recipe, self.adapter, self.batch, self.window = recipe, adapter, tape.shape[1], recipe.stored_steps
        self.state = zeros(self.batch, adapter.program.state)
        self.fresh = torch.ones(self.batch, dtype=torch.bool, device="cpu")
        if stream.state is not None and stream.fresh is not None:
            self.state.copy_(self.adapter.packed(stream.state, self.batch))
            self.fresh.copy_(stream.fresh)
        recorded, consumed = len(tape), len(tape) - (0 if stream.when is None else len(stream.when))
        if consumed < 0:
            raise foreign_history()
        self.storage = storage = self._new_storage(recorded, 0)
        storage.tape[:] = tape
        if stream.when is not None:
            storage.features[consumed:], storage.when[consumed:] = stream.features, stream.when
        self.counts = array("q", [*stream.counts, recorded, consumed])
        self.lay_out(adapter, trained)

    def lay_out(self, adapter: Adapter, updated: list[Trained]) -> None:
        """Write the kernel's arguments. This is repeated for a new plan, and when the optimizer's settings change."""
        recipe, batch = self.recipe, self.batch
        head, bias = (parameters_of(recipe.head)[name] for name in ("weight", "bias"))
        adapter.take_over(self.adapter)
        work, trained = adapter.work * batch, [each.weight for each in updated]
        forward_tasks, backward_tasks = (threads.share_out(each, batch)[0] for each in (work, 2 * work * self.window))
        shared = Shared(
            self.state, torch.zeros_like(self.state), self.fresh, torch.zeros_like(self.fresh),
            zeros(batch, adapter.hidden), self.window, forward_tasks, backward_tasks, set(map(id, trained)),
        )  # fmt: skip
        calls, errors = adapter.calls(shared), zeros(batch, len(head))
        of_head = {id(each): zeros(each.numel()) for each in trained if each is head or each is bias}
        gradients = calls.gradients | {key: address(each) for key, each in of_head.items()}

        slots = array("q")
        for weight, rule, moments in updated:
            slots.extend([weight.numel(), address(weight), gradients[id(weight)], *map(address, moments)])
            slots.extend([rule.corrects, *_bits(*rule[3:])])
        job = words(
            Job, **calls.fields, openmp=OPENMP, counts=self.counts, batch=batch, inputs=adapter.inputs,
            hidden=adapter.hidden, width=adapter.width, window=self.window, real_at=adapter.real_at,
            state_size=adapter.program.state, state=self.state, new_state=shared.new_state,
            fresh=self.fresh, real=shared.real, outputs=len(head),
            weight=head, bias=bias, dweight=of_head.get(id(head)), dbias=of_head.get(id(bias)),
            errors=errors, dy=shared.dy, loss=list(NAMED).index(str(recipe.loss)),
            slots=slots, slot_count=len(trained), clip=_bits(recipe.clip or math.inf)[0],
        )  # fmt: skip
        cost = work * (1 + 2 * self.window) + batch * (adapter.carrying_work + 4 * head.numel())
        cost += 16 * sum(weight.numel() for weight in trained)
        # Aliases keep the user's memory alive, whatever is assigned to `.data`.
        aliases = detached([*adapter.weights, head, bias, *(each.state for each in updated)])
        piece, held = max(1, min(_PIECE_STEPS, _PIECE_WORK // cost)), (shared, calls, errors, of_head, slots, aliases)
        self.arguments = _Arguments(array("q", job), adapter, len(head), piece, backward_tasks > 1, trained, held)
        self.adapter = adapter

    def entering(self) -> tuple[States, Tensor]:
        return self.adapter.unpacked(self.state), self.fresh

    def export(self) -> Stream:
        storage, live = self.storage, self._live()
        history = self.adapter.history_of(storage.tape[live])
        stream = Stream(list(self.counts[:RECORDED]), self.adapter.unpacked(self.state), self.fresh.clone(), history)
        if self.counts[CONSUMED] == self.counts[RECORDED]:
            return stream
        waiting = slice(self.counts[CONSUMED] - storage.header[DROPPED], live.stop)
        real = storage.tape[waiting, :, self.adapter.real_at] != 0
        return stream._replace(
            when=storage.when[waiting].clone(), features=storage.features[waiting].clone(), real=real
        )

    def run(self, x: Nest, starts: Tensor | None, labels: Tensor | None, steps: int) -> Tensor | None:
        call, adapter, outputs, piece, threaded, trained, _ = self.arguments
        batch, predictions = self.batch, None
        held: list[Tensor] = []
        x_at = starts_at = labels_at = out_at = label_step = noise_at = noise_step = 0
        if x is not None:
            if is_dense(x, (steps, batch, *adapter.input_shape)):
                x_at = x.data_ptr()
            else:
                x = adapter.checked(x)
                if x.dtype is not _FLOAT:
                    raise ValueError(f"The input is {x.dtype}, but the weights are {_FLOAT}. Convert it with .to().")
                x = x.cpu()
                x_at = address_of("x", x, (steps, batch, adapter.inputs), held)
            if starts is not None:
                starts_at = address_of("starts", starts, (steps, batch), held, True, torch.bool)
            predictions = self.state.new_empty(steps, batch, outputs)
            out_at = predictions.data_ptr()
        if labels is not None:
            loss = self.recipe.loss
            shape = (steps, batch) if loss == "cross_entropy" else (steps, batch, outputs)
            if loss not in RESTRICTED and is_dense(labels, shape):
                labels_at = labels.data_ptr()
            else:
                check_labels(loss, labels, (outputs,))
                labels = labels.to("cpu", _FLOAT)
                labels_at = address_of("y", labels, shape, held)
            label_step = 4 * batch * (1 if loss == "cross_entropy" else outputs)
            _increment_version(trained)  # so that a graph that saved the old weights raises autograd's usual error

        team, t = threads.team() if threaded else 0, 0
        while t < steps:
            count = piece if t + piece < steps else steps - t
            if x is not None:
                self._make_room(count, labels is not None)
                if adapter.program.noise:
                    noise = torch.rand(count, batch, adapter.program.noise, dtype=_FLOAT, device="cpu")
                    noise_at, noise_step = noise.data_ptr(), noise.numel() // count
            _write_changing(
                call, 0, count, x_at and x_at + 4 * t * batch * adapter.inputs, starts_at and starts_at + t * batch,
                noise_at, noise_step, out_at and out_at + 4 * t * batch * outputs,
                labels_at and labels_at + t * label_step, self.storage.header.buffer_info()[0], team,
            )  # fmt: skip
            loop.run(call.buffer_info()[0])
            if call[0]:
                raise MemoryError("The fused kernels could not allocate their working memory.")
            t += count
        return predictions

    def _live(self) -> slice:
        """The entries of the storage that a label can still reach."""
        dropped = self.storage.header[DROPPED]
        return slice(max(0, self.counts[CONSUMED] - dropped - self.window + 1), self.counts[RECORDED] - dropped)

    def _make_room(self, steps: int, labelled: bool) -> None:
        """Resize the storage, if need be, for `steps` more. The kernel itself drops old steps when it is full."""
        counts, old = self.counts, self.storage
        needed = counts[RECORDED] - counts[CONSUMED] + self.window + (0 if labelled else steps)
        needed = min(needed, counts[RECORDED] + steps)  # a window may be far longer than the stream
        if not 3 * needed <= 2 * old.header[CAPACITY] <= 8 * needed + 512:
            live = self._live()
            new = self._new_storage(2 * needed + 32, old.header[DROPPED] + live.start)
            for ours, theirs in zip(new[:3], old[:3], strict=True):
                ours[: live.stop - live.start] = theirs[live]
            self.storage = new

    def _new_storage(self, capacity: int, dropped: int) -> _Storage:
        tape = spare.empty((capacity, self.batch, self.adapter.width))
        features = tape.new_empty(capacity, self.batch, self.adapter.hidden)
        when = tape.new_empty(capacity, dtype=torch.int64)
        return _Storage(tape, features, when, array("q", [*map(address, (tape, features, when)), capacity, dropped]))
