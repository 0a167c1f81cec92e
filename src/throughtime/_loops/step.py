"""A turn as the step of a cell: a function from its inputs and its state to its outputs and the next state."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._autograd.capture_mode import address
from .._modules.wrappers import Cell
from .._nest import Nest, leaves, refill, structure
from .._record.python_state import is_same
from .._record.python_walk import ABSENT
from .._scan.watch import alone
from .iterables import Elements
from .rewriting import Site
from .turn import Cue, Script, Turn, version


def as_needed(nest: Nest, like: Nest) -> Nest:
    """All results of steps that are one node of the graph need a gradient. Those of a turn may not."""
    return refill(nest, [a if b.requires_grad else a.detach() for a, b in zip(leaves(nest), leaves(like), strict=True)])


def batch_size(shapes: Sequence[Sequence[int]]) -> int:
    """A guess, from the shapes of one turn's tensors. A wrong one costs speed: the program then has a single row."""
    if len(first := {shape[0] for shape in shapes if shape}) == 1:
        return first.pop()
    counts = Counter(size for shape in shapes for size in dict.fromkeys(shape) if size > 1)
    return max(counts, key=counts.__getitem__, default=1)


def _batch_axis(shape: Sequence[int], batch: int) -> int:
    return shape.index(batch) if batch in shape else 0


class Step:
    """Called as ``step(x_t, state)``, with a flat list of tensors for `x_t`, each with the batch first if it has one.

    The state is the variables that change, the recent outputs, and a filler if there is nothing else. The search for
    Python state follows the public attributes of this object, so those hold all that a turn can reach, and no more.
    """

    def __init__(
        self,
        site: Site,
        body: Callable[..., None],
        values: dict[str, Any],
        elements: Elements,
        number: int,
        owner: nn.Module,
    ) -> None:
        self.body = body
        self.values = values
        self.iterated = [column.held for column in elements.columns()]
        self.__self__ = owner  # under which the compiler keeps its notes from call to call
        self._site, self._elements, self._number = site, elements, number
        self._cues: Sequence[Cue] = ()
        self._forms: Nest = None
        self._names: list[str] = []
        self._axes: list[int] = []
        self._batch, self._filler = 1, torch.empty(0)
        self._expected: tuple[Any, list[bool], list[bool]] | None = None
        self._real: tuple[Turn, dict[str, Any]] | None = None

    def prepare(
        self,
        cues: Sequence[Cue],
        count: int,
        inputs: list[Nest],
        variables: dict[str, Any],
        recent: Nest,
        outputs: Nest,
    ) -> tuple[list[Tensor], Nest]:
        """The input of `count` steps and the first state, as the step takes them. `outputs` are an earlier turn's."""
        self._names, state = [*variables], ([*variables.values()], recent)
        x, others = leaves(inputs), leaves((outputs, state))
        batch = self._batch = batch_size([*(each.shape[1:] for each in x), *(each.shape for each in others)])
        like = next((each for each in (*others, *x) if each.is_floating_point()), None)
        dtype = torch.float64 if like is not None and like.dtype is torch.float64 else torch.float32
        self._filler = torch.zeros(batch, 1, dtype=dtype, device=(*others, *x, self._filler)[0].device)
        self._cues, self._forms = cues, inputs
        self._axes = [_batch_axis(each.shape[1:], batch) for each in x]
        x = [each.movedim(axis + 1, 1) if axis else each for each, axis in zip(x, self._axes, strict=True)]
        if not x or x[0].shape[1:2] != (batch,):  # the compiler takes the batch size from the first
            x.insert(0, self._filler.expand(count, -1, -1))
        return x, (*state, None if leaves(state) else self._filler)

    def numbered(self, x: list[Tensor]) -> list[Tensor]:
        """The input, with each turn's number in front. Under a memory limit, a turn that strays has no other way on."""
        numbers = torch.arange(self._number, self._number + len(x[0]), device=x[0].device)
        return [numbers[:, None].expand(-1, self._batch), *x]

    def variables_of(self, state: Nest) -> dict[str, Any]:
        return dict(zip(self._names, state[0], strict=True))

    def once_for_real(self, values: dict[str, Any], number: int) -> Turn:
        """Make the next call the real turn of this number, with all the function's variables."""
        self._real, self._number = (Turn(self._site), values), number
        return self._real[0]

    def expect(self, outputs: list[Nest], written: list[bool], passed_on: list[bool]) -> None:
        """From now on, a step raises an error unless it is like a watched one in all that its results do not show."""
        self._expected = _form_of(outputs), written, passed_on

    def __call__(self, x_t: list[Tensor], state: Nest) -> tuple[Nest, Nest]:
        (variables, recent, filler), real, self._real = state, self._real, None
        pairs = zip(x_t[len(x_t) - len(self._axes) :], self._axes, strict=True)
        inputs = refill(self._forms, [each.movedim(0, axis).contiguous() if axis else each for each, axis in pairs])
        number = x_t[0] if self._expected else None
        turn, values = real or (Turn(self._site, trial=True), dict.fromkeys(self._site.given) | self.values)
        turn.script, given = Script(self._cues, inputs, recent, number), values | self.variables_of(state)
        turn.arguments = leaves((x_t, state))
        turn.containers = containers_of((*inputs, *variables, *recent)) if real else []
        versions = [*map(version, turn.arguments)] if self._expected else []
        with alone():
            turn.run(self.body, given, self._elements, self._number)
        after = turn.variables or {}
        for name in sorted(self._site.handed_on.difference(self._names)):
            if not is_same(given[name], after.get(name, ABSENT)):
                turn.stray(f"it changes {name!r} in the loop", self._site.line)
        if turn.script is None:
            return x_t, state
        axes = [(each, _batch_axis(each.shape, self._batch)) for each in leaves(turn.outputs)]
        y = [each.movedim(axis, 0) if axis else each for each, axis in axes]
        recent = [own and [*own[1:], new] for own, new in zip(recent, turn.outputs, strict=True)]
        handed = [*map(after.get, self._names)], recent, filler
        if self._expected:
            form, written, passed_on = self._expected
            changed = [version(each) != old for each, old in zip(turn.arguments, versions, strict=True)]
            kept = [*map(operator.is_, leaves(state), leaves(handed))]
            if any(map(operator.gt, changed, written)) or any(map(operator.gt, passed_on, kept)):
                turn.stray("its turns differ in which tensors they write to or replace, in the loop", self._site.line)
            if _form_of(turn.outputs) != form:
                turn.stray("its outputs are Python numbers or change their form, in the loop", self._site.line)
        return y or [self._filler.clone()], handed

    def outputs_of(self, y: Sequence[Tensor], like: list[Nest]) -> list[Nest]:
        """The outputs of many steps, in the forms in which the turn made them."""
        pairs = zip(y, [_batch_axis(own.shape, self._batch) for own in leaves(like)], strict=False)
        return refill(like, [each.movedim(1, axis + 1) if axis else each for each, axis in pairs])


class StepCell(Cell):
    """A step as the compiler takes it. It is made in every call, so it shares its tables, and no hook sees it."""

    _shared = staticmethod(functools.cache(lambda: vars(Cell(len, compile=True))))

    def __init__(self, step: Step) -> None:
        vars(self).update(self._shared(), module=step)

    def __call__(self, x_t: Nest, state: Nest) -> Any:
        return self.module(x_t, state)


def _form_of(outputs: list[Nest]) -> tuple[Any, ...]:
    """Their structure, and which of them share their memory."""
    addresses = [*map(address, leaves(outputs))]
    return structure(outputs, gradients=False), *map(addresses.index, addresses)


def containers_of(nest: Nest) -> list[tuple[Any, list[Any]]]:
    """The lists and dicts in a nest, each with what it holds now."""
    if isinstance(nest, Tensor) or (parts := _parts(nest)) is None:
        return []
    own = [] if isinstance(nest, tuple) else [(nest, parts)]
    return own + [each for part in parts for each in containers_of(part)]


def any_changed(containers: Sequence[tuple[Any, list[Any]]]) -> bool:
    return any([*map(id, _parts(held) or ())] != [*map(id, parts)] for held, parts in containers)


def _parts(nest: Any) -> list[Any] | None:
    if isinstance(nest, dict):
        return [*nest.keys(), *nest.values()]
    if isinstance(nest, tuple | list):
        return list(nest)
    return list(vars(nest).values()) if hasattr(nest, "__dataclass_fields__") and hasattr(nest, "__dict__") else None
