"""The watched turn: a real turn that runs as a step, on copies, while its operations are listed.

Afterwards it is dropped because a program runs it again, or it is kept, or it is undone and runs as written.
"""

import operator
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd.capture_mode import address
from .._autograd.walk import upstream
from .._nest import Nest, leaves, refill, tree_map
from .._record.effects import at_line, stores_tensors
from .._record.python_state import PythonState
from .._record.recording import written_by
from .._scan.cache import Refusal
from .._scan.search import Outcome
from .._scan.steps import Steps
from .._scan.watch import Watch, alone
from .._torch_private import sequence_nr_of
from .aliases import ALIASED, IDENTITY, Aliases, identity_test, storages, why_not_split
from .layouts import Layout, laid_out, layout_of
from .plan import NoPlan, Plan
from .step import Step, any_changed
from .turn import version
from .variables import Explored, Variables

_SMALL = 2**14
_ASKS = "it takes the gradient at a part of its state from which another part follows"
_RESTRIDES = "its state changes its strides"


class Setting(NamedTuple):
    """What the watched turns of one stretch have in common."""

    variables: Variables
    plan: Plan
    step: Step
    python: PythonState
    aliases: Aliases
    forms: dict[int, Any]  # see `Turn.forms`
    laid_out: list[Tensor]  # see `lasting_layouts`


def lasting_layouts(explored: Explored, entries: list[Nest]) -> list[Tensor]:
    """The entries and the state of the explored turn, if a turn on contiguous copies may lay out its own otherwise."""
    state = leaves([*explored.state.values()])
    if not any(map(layout_of, leaves((state, explored.turn.taken)))):
        return []
    if not explored.settled or [*map(layout_of, explored.entering)] != [*map(layout_of, state)]:
        raise NoPlan(_RESTRIDES, passing=True)
    return leaves((entries, state))


def _is_small(tensor: Tensor) -> bool:
    """Whether it is a buffer or the like, of which a copy costs next to nothing."""
    return type(tensor) is Tensor and not tensor.requires_grad and tensor.numel() <= _SMALL


class Watched:
    """The next turn of `call`, which is the turn `number` of the loop. It has been undone if this raises `NoPlan`.

    Attributes:
        originals, copies: The tensors of the step's state, and those that the turn got in their place.
        dirty: For each of those, whether the turn has written to it.
        outputs: What the turn has held back.
        moves: The attributes and containers that it has changed.
        layouts: By id, those that its results would have in the plain loop, where they are not the usual one.
    """

    def __init__(self, setting: Setting, call: Steps, number: int) -> None:
        self.setting, python = setting, setting.python
        self.watch, self.turn = Watch(True, python), setting.step.once_for_real(setting.variables.read(), number)
        self.turn.forms = setting.forms
        x_t, (state,) = [each[call.t] for each in call.x], call.state
        self.originals, self._inputs, self.outcome = leaves(state), len(x_t), Outcome(0, None, [])
        self._before = [(each, version(each), each.clone() if _is_small(each) else None) for each in python.tensors]
        try:
            with alone():
                y, after = self.watch.call(call.plain, setting.step, x_t, state)
        except Exception as error:
            if self._undo(set()):  # the turn runs again as written, and raises the error there
                raise NoPlan(f"a turn raised {error!r}") from None
            self.dirty = [version(each) > 0 for each in self.copies]
            self.keep()
            raise
        (self.listing,), self.moves = self.watch.listings.values(), python.moves()
        self.outcome, self.outputs, written = Outcome(1, y, [after]), self.turn.outputs, self.listing.overwritten
        self.dirty = [bool(written) and address(each) in written for each in self.copies]
        self.layouts = self._layouts()
        idle = setting.aliases.idle
        recurses = bool(idle) and any(code in idle for code, _ in self.listing.path)
        asks = bool(self.listing.asked) and self._asks_too_much()
        if asks or recurses or any_changed(self.turn.containers) or (written and self._misled()):
            reason = _ASKS if asks else ALIASED
            if not self._undo(written):
                raise RuntimeError(
                    f"The loop at {setting.variables.site.line} cannot go on under tt.compile, because {reason}. "
                    "Change that, or run the model without tt.compile."
                )
            raise NoPlan(reason, passing=bool(self.listing.outcomes))

    def _results(self) -> list[Tensor]:
        return [] if self.turn.obstacle else leaves((self.entries, self.outcome.state[0][0]))

    def _layouts(self) -> dict[int, Layout]:
        stores, real = [*filter(stores_tensors, self.moves.values())], self.setting.laid_out
        ours = leaves(([move.new for move in stores], self._results()))
        pairs = zip(ours, leaves(([move.old for move in stores], real)) if real else ours, strict=False)
        return {id(own): layout for own, like in pairs if (layout := layout_of(like)) and own.shape == like.shape}

    def laid_out(self, nest: Nest, like: Nest) -> Nest:
        """Results of a program, with the layouts that the turn's results `like` would have in the plain loop."""
        if not self.layouts or len(leaves(nest)) != len(leaves(like)):
            return nest
        return refill(nest, map(laid_out, leaves(nest), map(self.layouts.get, map(id, leaves(like)))))

    def _undo(self, written: set[int]) -> bool:
        """Take back all that the turn has changed, or return False. No version may show the `written` storages."""
        changed = [(now, old) for now, then, old in self._before if version(now) != then or address(now) in written]
        slots = self._slots()
        changed = [pair for pair in changed if address(pair[0]) not in slots]
        if not self.turn.reversible or any(old is None or now.requires_grad for now, old in changed):
            return False
        for now, old in changed:
            now.data.copy_(old)  # type: ignore[arg-type]
        for held, _ in self.turn.appended:
            held.pop()
        self.setting.python.restore()
        return True

    def _slots(self) -> set[int]:
        return storages(output.held for output in self.setting.plan.outputs if isinstance(output.held, Tensor))

    @property
    def inputs(self) -> list[Tensor]:
        return self.turn.arguments[: self._inputs]

    @property
    def copies(self) -> list[Tensor]:
        return self.turn.arguments[self._inputs :]

    def passed_on(self) -> list[bool]:
        """For each tensor of the state, whether the turn has handed on the very one that it got."""
        return [*map(operator.is_, self.copies, leaves(self.outcome.state))]

    def _stored(self) -> list[Tensor]:
        return leaves([move.new for move in self.moves.values()])

    def _misled(self) -> bool:
        """Whether the turn has written to a tensor of which it should have seen, or has left, an alias."""
        listing, turn = self.listing, self.turn
        given = Counter(map(address, (*self.originals, *self.setting.plan.sources())))
        if storages(self.inputs) & listing.overwritten or storages(listing.written) - self._slots() & given.keys():
            return True
        pairs = [(a, b) for a, b, dirty in zip(self.originals, self.copies, self.dirty, strict=True) if dirty]
        if not pairs:
            return False
        used, copies = storages(listing.tensors), {id(copy) for _, copy in pairs}
        if any(given[address(original)] > 1 or address(original) in used for original, _ in pairs):
            return True
        handed = [each for name, each in (turn.variables or {}).items() if name in turn.site.handed_on]
        left = [each for each in leaves((handed, turn.outputs)) if id(each) not in copies]
        left += *self._stored(), *leaves([entry for _, entry in turn.appended])
        return not storages(left).isdisjoint(address(copy) for _, copy in pairs)

    def obstacle(self) -> Refusal | None:
        """Why steps that give only values cannot stand for turns like this one."""
        if self.turn.obstacle:
            return Refusal(self.turn.obstacle, passing=True)
        after = leaves(self.outcome.state)
        if [each.requires_grad for each in after] != [each.requires_grad for each in self.originals]:
            return Refusal("its state changes its form, or which of its parts need a gradient", passing=True)
        if self.layouts and not self.setting.laid_out and any(map(layout_of, leaves(self.outcome.state[0][0]))):
            return Refusal(_RESTRIDES, passing=True)
        if self.listing.overwritten and self._overwrites_alias(after):
            return Refusal("it writes in place to a tensor that is also used elsewhere")
        if any(each.retains_grad for each in leaves((self.entries, after))):
            return Refusal("it asks for the gradient at each turn")
        reason = self._why_not_apart(after)
        return Refusal(reason) if reason else None

    def _entering_and_leaving(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors of the state and of the places in which the turn stores, before it and after it."""
        stores = [*filter(stores_tensors, self.moves.values())]
        old, new = [move.old for move in stores], [move.new for move in stores]
        return leaves((old, self.copies)), leaves((new, self.outcome.state))

    def _asks_too_much(self) -> bool:
        """Whether it takes the gradient at a part of its state from which another follows. A step has them apart."""
        (entering, leaving), asked = self._entering_and_leaving(), {node for node, _ in self.listing.asked} - {None}
        real = [*entering[: len(entering) - len(self.originals)], *self.originals]
        places = [at for at, each in enumerate(entering) if each.grad_fn in asked]
        return any(_leads_to_another(tensors, at) for at in places for tensors in (real, leaving))

    def lingers(self) -> bool:
        """Whether the turn leaves a part of the state that it got, and replaced, where the user can find it later."""
        entering, leaving = self._entering_and_leaving()
        replaced = {id(old) for old, new in zip(entering, leaving, strict=True) if old is not new and old.requires_grad}
        lasting = [*map((self.turn.variables or {}).get, self.turn.site.lasting)]
        return not replaced.isdisjoint(map(id, leaves((lasting, self._stored()))))

    def _why_not_apart(self, after: list[Tensor]) -> str:
        """Why it would show that each result of a program has a memory of its own."""
        python, entries, outside = self.setting.python, leaves(self.entries), storages(self.listing.tensors)
        old, new = self._entering_and_leaving()
        lasting = storages(self.inputs) | outside - storages(each for each in old if id(each) not in map(id, new))
        if reason := why_not_split(entries, old, new, lasting):
            return reason
        if line := identity_test(python):
            handed = [*map(id, (*after, *self._stored()))]
            if len({*handed}) < len(handed) or not {*map(id, (*self.inputs, *python.tensors))}.isdisjoint(handed):
                return at_line(IDENTITY, line)
        return ""

    @property
    def entries(self) -> list[Nest]:
        """The outputs that go into lists, and so are not copied."""
        return self.setting.plan.parted(self.outputs)[0]

    def _overwrites_alias(self, after: list[Tensor]) -> bool:
        """Whether the next turn would write to something that this one has put out, saved or handed on twice."""
        held, shared = Counter(map(address, (*after, *leaves(self.outputs)))), self.setting.aliases.shared
        if not held.keys().isdisjoint(map(address, self.listing.written)) or any(self.dirty[len(shared) :]):
            return True
        if not any(self.dirty):
            return False
        outside = storages((*self.listing.tensors, *self._stored()))
        unseen = storages(each for each in self._targets() if not each.requires_grad)  # as through `.data`
        for old, new, has_alias, written in zip(self.copies, after, shared, self.dirty, strict=False):
            taken = outside if new is old else outside | storages(self.turn.arguments)
            if written and (has_alias or held[address(new)] > 1 or address(new) in taken):
                return True
            if written and old.requires_grad and torch.is_grad_enabled() and address(old) in unseen:
                return True
        return False

    def _targets(self) -> list[Tensor]:
        return leaves([written_by(function, args, kwargs) for function, _, args, kwargs, *_ in self.listing.operations])

    def keep(self) -> list[Nest]:
        """Let the turn count, as if it had run on the real tensors. Returns the step's state after it."""
        turn = self.turn
        for original, copy, dirty in zip(self.originals, self.copies, self.dirty, strict=False):
            if dirty:
                (original if version(copy) or not original.requires_grad else original.data).copy_(copy)
        results = self._results() if self.setting.laid_out and self.outcome.steps else ()
        real = {id(each): laid_out(each, self.layouts.get(id(each))) for each in results}
        real |= zip(map(id, self.copies), self.originals, strict=False)
        after = turn.variables and {
            name: _replaced(each, real) if name in turn.site.handed_on else each
            for name, each in turn.variables.items()
        }
        self.setting.variables.take_over(after)
        turn.release([_replaced(each, real) for each in turn.outputs])
        self.watch.keep()
        return _replaced(self.outcome.state, real)


def _leads_to_another(tensors: list[Tensor], at: int) -> bool:
    node, others = tensors[at].grad_fn, [each.grad_fn for each in (*tensors[:at], *tensors[at + 1 :])]
    return node is not None and node in upstream(others, lambda each: sequence_nr_of(each) < sequence_nr_of(node))


def _replaced(nest: Nest, real: dict[int, Tensor]) -> Nest:
    found = any(id(each) in real for each in leaves(nest))
    return tree_map(lambda each: real.get(id(each), each), nest) if found else nest
