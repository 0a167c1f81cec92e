"""From the events of one turn to the inputs and outputs of the turns after it, as far as those will do the same."""

import operator
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

from torch import Tensor

from .._nest import Nest, leaves
from .._record.effects import at_line, quoted
from .index import Key, leading, values_over
from .series import Entries, Slices
from .turn import Cue, Event, version

_LONGEST_LAG = 16  # turns that a turn may look back among its outputs
_RECALLS = "it reads earlier outputs that are not a fixed number of turns back"


class NoPlan(Exception):
    """The turns cannot be compiled. If that is `passing`, later ones may be.

    If it is `declined`, nothing is wrong with the loop, and there is no warning.
    """

    def __init__(self, reason: str, passing: bool = False, declined: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.passing, self.declined = reason, passing, declined


def no_limit(line: str, reason: str) -> ValueError:
    return ValueError(
        f"memory= cannot be kept, as {quoted(at_line('there is a loop', line))}\nIt cannot be compiled, because "
        f"{quoted(reason)}\nChange that, or pass no memory= to tt.compile."
    )


class _Output(NamedTuple):
    held: Any
    key: Key | None  # None for an append
    positions: Sequence[Any]
    event: int


class Plan:
    """For the turns from `turns.start` on, given the `events` of the one before. There must be `fewest` or more.

    Attributes:
        count: How many of them take the same branches, and stay within their tensors and lists.
        recent: For each output, the values from before these turns that the first of them read.
    """

    def __init__(self, events: Sequence[Event], turns: range, fewest: int) -> None:
        for event in events:
            if event.kind == "branch":
                formula, truth = event.signature
                turns = turns[: leading([*map(bool if truth else operator.not_, values_over(formula, turns))])]
                if len(turns) < fewest:
                    raise NoPlan(at_line("it takes another branch after a few turns", event.value), passing=True)
        self.count, self._turns = len(turns), turns
        self.series: list[Any] = []
        self.outputs: list[_Output] = []
        self._positions: list[Sequence[Any]] = []
        answers: dict[int, Any] = {}
        slots: list[tuple[Any, ...]] = []
        for at, event in enumerate(events):
            if event.kind == "input":
                if (name := (event.signature, id(event.detail[0]))) not in slots:
                    slots.append(name)
                    self._add_input(event)
                answers[at] = slots.index(name)
            elif event.kind in ("append", "store"):
                answers[at] = self._add_output(event, at)
        self.recent: list[list[Nest]] = [[] for _ in self.outputs]
        if self.count >= fewest:
            self._check_slots()
            answers |= self._recalls(events)
        if self.count < fewest:
            raise NoPlan("its inputs soon run out, or change their form", passing=True)
        self.cues = [
            Cue(event.kind, event.signature, id(event.held), answers.get(at)) for at, event in enumerate(events)
        ]

    def _reaching(self, positions: Sequence[Any]) -> Sequence[Any]:
        self.count = min(self.count, len(positions))
        return positions

    def _add_input(self, event: Event) -> None:
        series = event.detail
        if isinstance(series, Slices):
            read = [series.tensor]
        else:
            before = range(self._turns.start - 1, self._turns.start)
            read = leaves(series.held[series.slots(before)[0]]) if isinstance(series, Entries) else []
        if sum(map(version, read)) != event.value:
            raise NoPlan("it writes to its input")
        self.series.append(series)
        self._positions.append(self._reaching(series.positions(self._turns)))

    def _add_output(self, event: Event, at: int) -> Any:
        """Returns the form of a tensor's slot."""
        held, (key, plain) = event.held, event.detail or (None, None)
        if key is None:
            self.outputs.append(_Output(held, None, [], at))
            return None
        self.outputs.append(_Output(held, key, self._reaching(self._slots(held, key)), at))
        return (held.detach()[plain].shape, held.dtype, held.device) if isinstance(held, Tensor) else None

    def _slots(self, held: Any, key: Key) -> Sequence[Any]:
        if isinstance(held, Tensor):
            return Slices(held, key).positions(self._turns)
        if key.stop is not None:
            raise NoPlan("it reads or replaces a slice of a list")
        return Entries(held, key).slots(self._turns)

    def _check_slots(self) -> None:
        """All turns write at once, which is the same as one after another only if no two write to one slot."""
        for output in self.outputs:
            if output.key is not None:
                covered = output.key.covered(output.positions[: self.count])
                if type(covered) is not range and len({*covered}) < len(covered):
                    raise NoPlan("its turns write to the same slot")
        for one, other in combinations(self.outputs, 2):
            if one.held is other.held and (one.key or other.key) and not self._apart(one, other):
                raise NoPlan("its turns may write to the same slot")

    def _apart(self, one: _Output, other: _Output) -> bool:
        if one.key is None or other.key is None:
            return False
        if [*map(type, one.key.before)] != [*map(type, other.key.before)] or Ellipsis in one.key.before:
            return False
        pairs = zip((*one.key.before, *one.key.after), (*other.key.before, *other.key.after), strict=False)
        for a, b in pairs:
            if {type(a), type(b)} - {int, slice}:
                break
            if type(a) is type(b) is int and a != b and (a < 0) == (b < 0):
                return True
        taken = {*one.key.covered(one.positions[: self.count])}
        return taken.isdisjoint(other.key.covered(other.positions[: self.count]))

    def _recalls(self, events: Sequence[Event]) -> dict[int, tuple[int, int]]:
        """For each read of an output: which output that is, and how many turns back it was written."""
        found = {}
        earlier: dict[tuple[int, int], Any] = {}  # by output and lag: the position from before the first turn
        for at, event in enumerate(events):
            if event.kind != "recall":
                continue
            own = [number for number, output in enumerate(self.outputs) if output.held is event.held]
            if not own:
                raise NoPlan(_RECALLS)
            if self.outputs[own[0]].key is None:
                number, lag, positions = self._in_list(event, own)
            else:
                number, lag, positions = self._in_slots(event, own)
            if lag > _LONGEST_LAG or (not lag and self.outputs[number].event > at):
                raise NoPlan(_RECALLS)
            for back, position in zip(range(lag, 0, -1), positions, strict=True):
                if earlier.setdefault((number, back), position) != position:
                    raise NoPlan(_RECALLS)
            found[at] = number, lag
        for (number, _), position in sorted(earlier.items(), key=lambda item: -item[0][1]):
            self.recent[number].append(_entry(self.outputs[number], position))
        return found

    def _in_list(self, event: Event, own: list[int]) -> tuple[int, int, Sequence[Any]]:
        (key, plain), each, length = event.detail, len(own), len(event.held)
        if type(key) is not int:
            growing = [*range(plain + each, plain + each * (self.count + 1), each)] if type(plain) is int else None
            if key.before or key.after or plain < 0 or [*values_over(key.start, self._turns)[: self.count]] != growing:
                raise NoPlan(_RECALLS)
        position = plain % event.value + each  # in the first of the turns
        turns, which = divmod(position - length, each)
        return own[which], -turns, [*range(position, length, each)]

    def _in_slots(self, event: Event, own: list[int]) -> tuple[int, int, Sequence[Any]]:
        key = event.detail[0]
        if type(key) is int or key.stop is not None:
            raise NoPlan(_RECALLS)
        positions = self._reaching(self._slots(event.held, key))[: self.count]
        for number in own:
            _, other, written, _ = self.outputs[number]
            if other and (other.before, other.stop, other.after) == (key.before, None, key.after):
                lag = positions.index(written[0]) if written[0] in positions else 0
                if len({*positions}) == len(positions) and [*positions[lag:]] == [*written[: self.count - lag]]:
                    early = _Output(event.held, key, positions, 0)
                    others = (self.outputs[each] for each in own if each != number)
                    if all(self._apart(early, each) for each in others) and {*positions[:lag]}.isdisjoint(written):
                        return number, lag, positions[:lag]
        raise NoPlan(_RECALLS)

    def sources(self) -> list[Tensor]:
        """The tensors that the inputs are taken from."""
        slices = [each.tensor for each in self.series if isinstance(each, Slices)]
        return [*slices, *leaves([each.held for each in self.series if isinstance(each, Entries)])]

    def inputs(self, count: int) -> list[Nest]:
        return [series.at(positions[:count]) for series, positions in zip(self.series, self._positions, strict=True)]

    def parted(self, values: Sequence[Nest]) -> tuple[list[Nest], list[Nest]]:
        """Of one value for each output, those that go into lists, and those that are copied into tensors."""
        pairs = [(type(output.held) is list, value) for output, value in zip(self.outputs, values, strict=True)]
        return [value for listed, value in pairs if listed], [value for listed, value in pairs if not listed]

    def write(self, first: int, count: int, entries: Sequence[list[Nest]], blocks: Sequence[Tensor]) -> None:
        """Append and store the outputs of `count` turns: the `entries` of lists, and the `blocks` of tensors."""
        lists, tensors = self.parted(self.outputs)
        for (held, key, positions, _), block in zip(tensors, blocks, strict=True):
            Slices(held, key).put(positions[first : first + count], block)
        appended: dict[int, tuple[list[Any], list[list[Nest]]]] = {}
        for (held, key, positions, _), own in zip(lists, entries, strict=True):
            if key is None:
                appended.setdefault(id(held), (held, []))[1].append(own)
            for position, entry in zip(positions[first:], own, strict=False):
                held[position] = entry
        for held, columns in appended.values():
            held += columns[0] if len(columns) == 1 else [each for row in zip(*columns, strict=True) for each in row]


def _entry(output: _Output, position: int) -> Nest:
    held, key = output.held, output.key
    return held[position] if key is None or type(held) is list else held[(*key.before, position, *key.after)]
