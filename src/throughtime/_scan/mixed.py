"""The trace of a compiled cell of which some steps ran as written."""

from collections.abc import Callable, Sequence
from itertools import islice

from .._autograd.attach import Cotangents, Gradients, add
from .._autograd.state_copies import Hooks
from .._interface.composite import Composite
from .._interface.each_output import pull_each_output, used_outputs
from .._interface.layer import Pull, Trace
from .._ir.schedule import Lanes
from .._nest import Nest
from . import passes
from .trace import ProgramTrace

Flight = dict[int, list[Cotangents]]  # for each open lane: the cotangents of each layer's state


def pieces_of(trace: Trace | None) -> list[Trace]:
    return [] if trace is None else list(trace.pieces) if isinstance(trace, MixedTrace) else [trace]


def joined(pieces: Sequence[Trace]) -> Trace:
    return pieces[0] if len(pieces) == 1 else MixedTrace(pieces)


class MixedTrace(Composite):
    """Consecutive traces: of programs, and of the layer as it was written."""

    def __init__(self, pieces: Sequence[Trace]) -> None:
        self.pieces, self.steps = pieces, sum(piece.steps for piece in pieces)

    def of(self, pieces: Sequence[Trace]) -> "MixedTrace":
        return MixedTrace(pieces)

    def _newest(self, steps: int, shorten: Callable[[Trace, int], Trace]) -> Trace:
        found: list[Trace] = []
        for piece in reversed(self.pieces):
            if steps > 0 or not found:
                found.insert(0, shorten(piece, steps))
            steps -= piece.steps
        return joined(found)

    def last(self, steps: int) -> Trace:  # type: ignore[override]
        return self._newest(steps, lambda piece, steps: piece.last(steps))

    def kept(self, steps: int) -> Trace:  # type: ignore[override]
        return self._newest(steps, lambda piece, steps: piece.kept(steps))

    def before(self, steps: int) -> Trace:  # type: ignore[override]
        pieces = list(self.pieces)
        while len(pieces) > 1 and steps >= pieces[-1].steps:
            steps -= pieces.pop().steps
        return joined([*pieces[:-1], pieces[-1].before(steps)])

    def take_hooks(self, hooks: Sequence[Hooks]) -> Sequence[Hooks] | None:
        return self.pieces[-1].take_hooks(hooks)

    def export(self) -> Nest:
        return {"pieces": [piece.export() for piece in self.pieces]}

    def pull(
        self, dy: Cotangents, dstate: Sequence[Cotangents], window: int | None, need_dx: bool, into: Gradients
    ) -> Pull:
        if window is not None and not self.summable and not all(used_outputs(dy)):
            return pull_each_output(self, dy, dstate, window, need_dx, into)
        outputs = next((len(given) for given in dy if given is not None), 0)
        lanes, stop = Lanes.of(self.steps, outputs, window, self.summable), self.steps
        flight: Flight = {self.steps - 1: list(dstate)}
        found: list[tuple[int, Cotangents]] = []  # the gradient of the input from a step on
        for piece in reversed(self.pieces):
            if stop > lanes.earliest:
                through = _through_program if isinstance(piece, ProgramTrace) else _through_steps
                flight = through(piece, stop, lanes, dy, flight, need_dx, found, into)  # type: ignore[arg-type]
            stop -= piece.steps
        entering = [flight[lane] for lane in lanes.open_at(0) if lane in flight] if not lanes.earliest else []
        if not entering:  # no gradient gets there, but the caller expects an entry for each tensor of the state
            oldest = self.pieces[0].before(self.pieces[0].steps - 1).pull([], (), None, False, Gradients())
            found.append((0, oldest.dx))
            entering = [[[None] * len(own) for own in oldest.dstate]]
        total = entering[0]
        for more in entering[1:]:
            total = [list(map(add, ours, theirs)) for ours, theirs in zip(total, more, strict=True)]
        return Pull(passes.whole_dx(found, self.steps), total)


class Severed(Composite):
    """One step, after which the user has replaced some entries of the state. No gradient comes back through them.

    `entries` has the index of each, and the number of tensors that the step left in it.
    """

    steps, closed = 1, True

    def __init__(self, inner: Trace, entries: dict[int, int]) -> None:
        self.inner, self.pieces, self.entries = inner, [inner], entries

    def of(self, pieces: Sequence[Trace]) -> "Severed":
        return Severed(pieces[0], self.entries)

    def last(self, steps: int) -> "Severed":
        return self

    def before(self, steps: int) -> "Severed":
        return self

    def export(self) -> Nest:
        return {"severed": self.inner.export(), "entries": dict(self.entries)}

    def pull(
        self, dy: Cotangents, dstate: Sequence[Cotangents], window: int | None, need_dx: bool, into: Gradients
    ) -> Pull:
        kept = [[None] * self.entries[index] if index in self.entries else own for index, own in enumerate(dstate)]
        return self.inner.pull(dy, kept if any(dstate) else dstate, window, need_dx, into)


def _through_steps(
    piece: Trace,
    stop: int,
    lanes: Lanes,
    dy: Cotangents,
    flight: Flight,
    need_dx: bool,
    dx: list[tuple[int, Cotangents]],
    into: Gradients,
) -> Flight:
    """Move the flight back through steps that ran as written, one step and one lane at a time."""
    for later in range(min(piece.steps, stop - lanes.earliest)):
        t, step = stop - 1 - later, piece.before(later).last(1)
        at, open_lanes, arriving, flight = t - (lanes.steps - lanes.outputs), lanes.open_at(t), flight, {}
        for lane in open_lanes:
            own = [None if each is None or at < 0 or lane != open_lanes[0] else each[at : at + 1] for each in dy]
            found = step.pull(own, arriving.get(lane, []), None, need_dx, into)
            flight[lane] = found.dstate
            dx.append((t, found.dx))
    return flight


def _through_program(
    piece: ProgramTrace,
    stop: int,
    lanes: Lanes,
    dy: Cotangents,
    flight: Flight,
    need_dx: bool,
    dx: list[tuple[int, Cotangents]],
    into: Gradients,
) -> Flight:
    parts, start = piece.taped(), max(stop - piece.steps, lanes.earliest)
    step, batch = parts[-1].step, parts[-1].tape.shape[1]
    like, program = step.binding.like, step.binding.schedule.program
    arriving = {lane: piece.flattened(flight[lane]) for lane in lanes.open_at(stop - 1) if lane in flight}
    packed = like.new_zeros(lanes.slots, batch, program.state)
    for lane, cotangents in arriving.items():
        packed[lane % lanes.slots] = step.state.pack(cotangents, (batch,), like)
    absent = tuple(all(each[i] is None for each in arriving.values()) for i in range(len(step.state.widths)))
    own_dx = like.new_empty(stop - start, batch, program.inputs) if need_dx else None
    found, absent = passes.move_back(parts, stop, lanes, dy, packed, absent, own_dx, into)
    dx.append((start, found))

    def unpacked(lane: int) -> list[Cotangents]:
        supply = iter(step.state.gradients(packed[lane % lanes.slots], absent))
        return [list(islice(supply, size)) for size in piece.sizes]

    return {lane: unpacked(lane) for lane in lanes.open_at(start)}
