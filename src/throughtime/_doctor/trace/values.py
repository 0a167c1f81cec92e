"""Walks back along the tape, from a value to those that it was computed from."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from ..log import functions as fn
from ..log.calls import Call, Value, ancestors, first, union
from ..log.records import Pass

_DISTRIBUTIONS = {file.name for file in Path(torch.distributions.__file__).parent.glob("[!_]*.py")} - {"utils.py"}


class Recurrence(NamedTuple):
    """The arguments of a call of one of torch's recurrent layers or cells."""

    x: Value
    state: list[Value]
    weight: Value  # the first one, which identifies the layer
    steps: int = 1
    time: int | None = None  # the time axis of `x`. It is None for a cell and for a packed input
    layers: int = 1
    dropout: float = 0.0
    training: bool = True
    bidirectional: bool = False

    @property
    def stepwise(self) -> bool:
        """Whether the call is one step of a loop that the user wrote."""
        return self.state[0].rank == 2 if self.time is None else self.steps == 1


def layer_of(call: Call) -> Recurrence | None:
    """The arguments of a call of one of torch's recurrent layers or cells, or None for any other call."""
    if call.name not in fn.RECURRENT or not call.args:
        return None
    x, *rest = call.args
    batch_sizes = rest.pop(0) if call.name not in fn.CELLS and not isinstance(rest[2], bool) else None
    state = list(rest[0]) if isinstance(rest[0], list | tuple) else [rest[0]]
    if call.name in fn.CELLS:
        return Recurrence(x, state, rest[1])
    time = None if batch_sizes else int(rest[7])
    steps = batch_sizes.shape[0] if batch_sizes else x.shape[time]
    return Recurrence(x, state, rest[1][0], steps, time, *rest[3:7])


def states_of(call: Call) -> list[Value]:
    """What may be a call's state: that of a recurrent layer, or else each part that was joined into a layer's input."""
    if layer := layer_of(call):
        return layer.state
    x = next((value for value in call.operands if not value.parameter), None)
    if (
        x is None
        or x.rank < 2
        or not call.weights
        or call.name not in fn.PRODUCTS | fn.CONVOLUTIONS | {"linear", "addmm"}
    ):
        return []
    return x.call.inputs if x.call.name in fn.JOINS and all(y.shape[:1] == x.shape[:1] for y in x.call.inputs) else [x]


def chain(value: Value, through: frozenset[str] = fn.MOVES) -> Iterator[Value]:
    """A value, followed by those that it was made from, for as long as the calls in between are in `through`."""
    yield value
    while value.call.name in through and value.call.inputs:
        value = value.call.inputs[0]
        yield value


def source_of(value: Value, through: frozenset[str] = fn.MOVES) -> Value:
    """The value that another was made from, skipping the calls in `through`, such as reshapes and copies."""
    *_, last = chain(value, through)
    return last


def origin(value: Value, has: Callable[[Value], object]) -> list[Value]:
    """A value, followed by the earlier ones from which it has a property. The call of the last one brought it about."""
    found = [value]
    while earlier := [each for each in found[-1].call.operands if has(each)]:
        found.append(min(earlier, key=lambda each: each.call.number))
    return found


def feeding(recorded: Pass) -> list[Call]:
    """The calls of an iteration that its loss depends on, with or without a graph."""
    return ancestors(recorded.roots, lambda call: call.iteration == recorded.iteration)


def left_torch(recorded: Pass) -> list[Call]:
    """The cuts by which values of this iteration went to NumPy or Python."""
    leaving = (call for call in recorded.calls if call.name in fn.LEAVING_TORCH)
    cuts = (first(each for each in (call, *(x.call for x in chain(call.inputs[0]))) if each.lost) for call in leaving)
    return [cut for cut in cuts if cut and cut.operands[0].call.iteration == recorded.iteration]


def from_outside(value: Value) -> bool:
    """Whether a value was made from NumPy or Python data, or before the watching began."""
    return not value.parameter and (not value.call or (value.call.name in fn.WRAPPING and not value.call.inputs))


def follows(values: Iterable[Value], earlier: Call) -> bool:
    """Whether some values are computed from the result of an earlier call."""
    return earlier in ancestors(values, lambda call: call.number >= earlier.number)


def readers(calls: Iterable[Call]) -> dict[Value, list[Call]]:
    """For each value that some calls read, those calls in order."""
    found: dict[Value, list[Call]] = {}
    for call in calls:
        for value in call.operands:
            found.setdefault(value, []).append(call)
    return found


def looped(calls: Iterable[Call]) -> int:
    """The weights that are used more than once along one path of a graph, as in a recurrence."""

    def reused(call: Call) -> int:
        layer = layer_of(call)
        return call.own & (-1 if layer and layer.steps > 1 else union(x.reach for x in call.operands if not x.pure))

    return union(reused(call) for call in calls if call.own)


def last_user_call(value: Value) -> Call:
    """The last call on the way to a value, skipping reshapes and copies that torch made for its own purposes."""
    calls = (each.call for each in chain(value, fn.MOVES | fn.JOINS))
    return first(call for call in calls if call.site.by_user or call.name not in fn.MOVES | fn.JOINS)


def last_layout(value: Value, also: frozenset[str] = frozenset()) -> Call:
    """The last call in which the user rearranged a value, if only copies, activations and `also` have followed."""
    passing = fn.MOVES | fn.DROPOUTS | fn.SOFTMAXES | {"relu", "tanh", "sigmoid"} | also
    calls = (each.call for each in chain(value, passing))
    return first(call for call in calls if call.name in fn.LAYOUT | fn.JOINS and call.site.by_user)


def before_distribution(value: Value) -> Value:
    """What a value was before one of torch's distributions broadcast it or computed with it."""
    while (call := value.call).inputs and call.site.torch_files & _DISTRIBUTIONS:
        value = call.inputs[value.index if call.name == "broadcast_tensors" else 0]
    return value
