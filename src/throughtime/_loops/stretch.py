"""Runs a stretch of like turns as the steps of a compiled cell: watches one, and hands the others to its program."""

from collections import Counter
from collections.abc import Sequence
from types import FunctionType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._autograd.capture_mode import address
from .._eager.loops import CellLoop
from .._interface.layer import Settings, take
from .._interface.masks import Masks
from .._ir.program import Failed
from .._nest import Nest, leaves, needs_gradient, refill, tree_map
from .._record.python_state import Move, PythonState
from .._scan import function
from .._scan.attributes import Place, leave, read
from .._scan.cache import Refusal
from .._scan.notes import notes_of
from .._scan.passes import Bound
from .._scan.search import Ready, Search, Seen
from .._scan.under_autograd import UnderAutograd
from .._scan.unused import Unused
from .aliases import checked_aliases, storages
from .bounded import Limit, run_bounded
from .iterables import Elements
from .plan import NoPlan, Plan, no_limit
from .repeat import Repeat
from .stacking import Column, split
from .step import Step, StepCell, as_needed
from .turn import Strayed
from .variables import Explored, Variables
from .watched import Setting, Watched, lasting_layouts

_MOST_WAYS = 4
_HORIZON, _LEAST_HORIZON = 64, 8  # turns that a program with checks runs at once. Those after a failed check are wasted
# Programs must pay for themselves. Costs are counted in the operations of a turn that runs as written.
_COST_OF_A_STRETCH, _COST_OF_A_RUN, _COST_OF_A_WATCH, _MOST_DEBT = 200, 50, 2, 400


class _Call(UnderAutograd):
    repeat: Repeat | None = None

    def rerun(self, bound: Bound) -> function.Rerun | None:
        return self.repeat


class _Way(NamedTuple):
    """A program for the turns whose branches on their data go as those of a watched one did."""

    watched: Watched
    ready: Ready
    moves: list[Move]  # of its places, in the watched turn
    # Whether a turn that goes another way may follow at once. If not, one like the watched turn runs as written first.
    seamless: bool


class Stretch:
    """The turns of `plan`. If anything can see what the last one leaves, it runs as written and is not among them.

    Attributes:
        done: How many of them have run, even if `run` has raised an error.
        compiled: How many of those a program has run, or a memory limit has covered.
        ready: The last such program.
        why_slow: Why the turns under a memory limit have none.
        gain: What compiling has saved, in operations. It may be negative.
    """

    def __init__(
        self,
        variables: Variables,
        body: FunctionType,
        elements: Elements,
        number: int,
        explored: Explored,
        plan: Plan,
        owner: nn.Module,
        limit: Limit | None,
    ) -> None:
        seen = bool(variables.site.lasting) or number + plan.count < elements.length
        self.number, self.count, self.plan, self.limit = number, plan.count - seen, plan, limit
        self.done, self.compiled, self.gain, self.why_slow = 0, 0, -_COST_OF_A_STRETCH, ""
        self.ready: Ready | None = None
        constant = {name: explored.values[name] for name in variables.site.visible - explored.state.keys()}
        step = Step(variables.site, body, constant, elements, number, owner)
        python, cell = PythonState(step), StepCell(step)
        earlier = [explored.turn.events[each.event].value for each in plan.outputs]
        entries = plan.parted(earlier)[0]
        aliases, layouts = checked_aliases(python, explored, plan, entries), lasting_layouts(explored, entries)
        self.setting = Setting(variables, plan, step, python, aliases, explored.turn.forms, layouts)

        x, state = step.prepare(plan.cues, self.count, plan.inputs(self.count), explored.state, plan.recent, earlier)
        x = x if limit is None else step.numbered(x)
        layer = CellLoop([cell], [cell], [None], [0])
        form = layer.step_form()
        assert form is not None
        self.call = _Call(Search(layer, form, Settings("auto", self.count), x, Masks(), False, False, Seen()), [state])

    def run(self) -> None:
        if self.limit is not None:
            return self._within(*self._watch(bounded=True), self.limit)
        ways: list[_Way] = []
        failed, horizon = None, _HORIZON
        while self.done < self.count and (not ways or self.gain > -_MOST_DEBT - _MOST_WAYS * ways[0].ready.size):
            for way in (way for way in ways if way is not failed):
                if steps := self._by_program(way, horizon):
                    break
            else:
                if len(ways) == _MOST_WAYS:
                    break
                way, steps = self._new_way(ways, horizon)
            failed, horizon = way if 0 < steps < horizon else None, max(_LEAST_HORIZON, 2 * steps)
            if not way.seamless and (failed or not steps):
                break
        if self.compiled:
            notes_of(self.call.cells[0]).ran(self.call.search.made_new)

    def _keep(self, watched: Watched) -> None:
        self.call.state = watched.keep()
        self.done = self.call.t = self.done + 1

    def _watch(self, bounded: bool) -> tuple[Watched, Ready | Refusal]:
        """Watch the next turn. Under a memory limit, steps need no program if they change nothing but tensors."""
        watched = Watched(self.setting, self.call, self.number + self.done)
        self.gain -= _COST_OF_A_WATCH * watched.listing.size
        if (refusal := watched.obstacle()) is None:
            try:
                found = self.call.program_after(watched.watch, watched.outcome, self.call.now())
            except Exception as error:
                found = Refusal(f"compiling it raised {error!r}", has_effects=True)
            assert found is not None  # only a sequence start gives None
            if isinstance(found, Ready) or (bounded and not (found.has_effects or found.passing)):
                leaves_more = not self.call.search.pure or bool(watched.listing.outcomes)
                self.count = min(self.count, self.plan.count - (2 if watched.lingers() else leaves_more))
                return watched, found
            refusal = found
        self._keep(watched)
        may_differ = bool(watched.listing.outcomes) and not refusal.declined
        raise NoPlan(refusal.reason, refusal.passing or may_differ, refusal.declined)

    def _new_way(self, ways: list[_Way], horizon: int) -> tuple[_Way, int]:
        """Watch a turn and run its program. Returns how many turns that has run."""
        watched, ready = self._watch(bounded=False)
        assert isinstance(ready, Ready) and self.call.search.ordinary is not None
        moves, checks = list(self.call.search.ordinary.carried.values()), ready.bound.step.checks is not None
        seamless = checks and self._is_seamless(watched, ready)
        if checks and not seamless:
            ready = ready._replace(bound=ready.bound._replace(spare=1))
        way = _Way(watched, ready, moves, seamless)
        ways[:] = [way, *ways] if seamless else [way]
        if ready.places or any(watched.dirty):
            self._keep(watched)
            return way, self._by_program(way, horizon)
        before = self.done
        try:
            return way, self._by_program(way, horizon)
        finally:
            if self.done == before:
                self._keep(watched)

    def _is_seamless(self, watched: Watched, ready: Ready) -> bool:
        """Whether the program leaves all that the turn left, if state that is also an output is made one tensor."""
        aliases, after = self.setting.aliases, leaves(watched.outcome.state[0][0])
        if ready.effects.stored or any(watched.dirty) or any(aliases.shared) or aliases.idle or any(self.plan.recent):
            return False
        tensors = {id(each): each for each in leaves(watched.entries)}
        counts = Counter(map(address, (tensors | {id(each): each for each in after}).values()))
        others = storages((*watched.inputs, *watched.listing.tensors))
        others |= storages(a for a, b in zip(watched.copies, after, strict=False) if a is not b)
        once = all(counts[address(each)] == 1 for each in after)
        return once and len({*map(id, after)}) == len(after) and others.isdisjoint(map(address, after))

    def _by_program(self, way: _Way, horizon: int) -> int:
        """Run as many turns as pass the program's checks, and return their number. It counts a spared turn too."""
        call, (watched, ready, moves, _), left = self.call, way, self.count - self.done
        steps, spare = left if ready.bound.step.checks is None else min(horizon, left), ready.bound.spare
        if steps <= spare:
            return 0
        call.unused = [set() for _ in watched.outcome.y]
        call.repeat = Repeat(watched, ready, moves, Unused(call.unused, call.t)) if torch.is_grad_enabled() else None
        entering, call.state = call.state, self._entering(watched)
        try:
            outcome = call.by_program(ready, steps)
        except Failed:
            raise NoPlan("a turn has values for which torch may raise an error") from None
        finally:
            call.state, self.gain = entering, self.gain - _COST_OF_A_RUN
        if outcome is None:
            return 0
        for place, move in zip(ready.places, moves, strict=True):
            if not place.in_place:
                place.put(as_needed(place.get(), move.new))
        y, state = as_needed((outcome.y, outcome.state), watched.outcome[1:3])
        self._take(watched, range(call.t, call.t + outcome.steps), y, state, ready.places, unifies=way.seamless)
        self.ready, self.gain = ready, self.gain + outcome.steps * ready.size
        return outcome.steps + spare

    def _entering(self, watched: Watched) -> list[Nest]:
        """The state, which the graph will hold. So it must not be a tensor that `_take` writes to, or a view of one."""
        state = self.call.state
        return tree_map(Tensor.clone, state) if any(watched.dirty) or any(self.plan.recent) else state

    def _take(
        self, watched: Watched, turns: range, y: Nest, state: Nest, places: Sequence[Place], unifies: bool = False
    ) -> None:
        """Take over the results of some steps. What the watched turn has only passed on stays the same tensor."""
        listed, blocks = self.plan.parted(self.setting.step.outputs_of(y, watched.outputs))
        unused, steps = dict(zip(map(id, leaves(watched.outputs)), self.call.unused, strict=False)), len(turns)
        pairs = zip(leaves(watched.entries), leaves(listed), strict=True)
        columns = [Column(own, block, watched.layouts.get(id(own)), unused[id(own)]) for own, block in pairs]
        stored = [getattr(watched.moves.get(place.key), "new", None) for place in places]
        state, held = watched.laid_out((state, read(places)), (watched.outcome.state, stored))
        guards = self.count < self.plan.count and not watched.listing.asked  # which the next turn will do again
        entries, (state, held, blocks) = split(columns, watched.entries, turns, (state, held, blocks), guards)
        leave(places, held)
        after, tensors = leaves(watched.outcome.state), leaves(state)
        for at, (old, same) in enumerate(zip(leaves(self.call.state), watched.passed_on(), strict=True)):
            if same:
                tensors[at] = old.copy_(tensors[at]) if watched.dirty[at] else old
        self.plan.write(self.done, steps, entries, blocks)
        if unifies:
            last = dict(zip(map(id, leaves(watched.entries)), leaves([own[-1] for own in entries]), strict=True))
            tensors = [last.get(id(a), b) for a, b in zip(after, tensors, strict=True)]
        self.call.state = refill(state, tensors)
        self.setting.variables.write(self.setting.step.variables_of(self.call.state[0]))
        self.done = self.call.t = self.done + steps
        self.compiled += steps

    def _within(self, watched: Watched, found: Ready | Refusal, limit: Limit) -> None:
        """Run all the steps within a memory limit."""
        call, branches = self.call, bool(watched.listing.outcomes)
        if any(watched.dirty) or not call.search.pure or isinstance(found, Refusal):
            self._keep(watched)
        if needs_gradient(watched.listing.written):
            raise NoPlan("it writes in place to an attribute that needs a gradient")
        self.setting.step.expect(watched.outputs, [False] * len(watched.inputs) + watched.dirty, watched.passed_on())
        steps, x = self.count - call.t, take(call.x, slice(call.t, self.count))
        if watched.listing.written:
            found = Refusal("it writes to a buffer, which a kernel cannot do under a memory limit")
        state, others = self._entering(watched), self.number + self.plan.count - limit.first - steps
        call.unused = [set() for _ in watched.outcome.y]
        try:
            y, state, places, self.why_slow = run_bounded(call, x, state, found, limit, others, branches)
        except Strayed as error:
            raise no_limit(self.setting.variables.site.line, str(error)) from None
        if not branches:
            y, state = as_needed((y, state), watched.outcome[1:3])
        self._take(watched, range(steps), y, state, places)
        self.ready = found if isinstance(found, Ready) and not self.why_slow else None
        self.gain = steps * watched.listing.size
