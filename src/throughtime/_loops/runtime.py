"""What rewritten code calls. `turns` gives a loop the elements of the turns that run as written, and runs the rest."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from types import FunctionType
from typing import Any

import torch

from .._autograd.capture_mode import under_checkpoint, watching
from .._backends.choice import choose_engine, why_no_program
from .._interface.layer import Settings
from .._nest import leaves
from .._record.effects import at_line, has_line
from .._scan.layer import share_fused
from .._scan.watch import is_alone
from .._torch_private import backward_pass_id, dispatch_modes, has_function_modes, inside_function, sequence_nr
from .aliases import NeedsCare
from .bounded import Limit
from .iterables import Elements, defer, elements_of, is_over_layers, made, parts
from .plan import NoPlan, Plan, no_limit
from .rewriting import Site
from .session import Report, Session, current
from .stacking import joining
from .stretch import Stretch
from .variables import Explored, Variables, explore

__all__ = ["defer", "joining", "note_while", "turns"]

FEW_TURNS = 16  # a shorter loop runs as written, or is a part of the step of the loop around it
FEW_IN_A_STRETCH = 8
_TRIES = 5  # in a row that gain nothing, after which turns run as written for a while
_FIRST_PAUSE, _PAUSE_GROWTH = 32, 4
_SETTINGS = Settings("auto", FEW_TURNS)


def is_part_of_a_step() -> bool:
    return is_alone() or watching() is not None


def why_not_here(session: Session) -> str:
    """What, around the call, needs the operations of every turn."""
    if under_checkpoint() or inside_function() or backward_pass_id() != -1:
        return "torch.utils.checkpoint, a custom Function or a backward pass runs it"
    if session.memory is None and (dispatch_modes() or has_function_modes()):
        return "a torch mode, such as the doctor's, is watching its operations"
    return ""


def note_while(site: Site) -> None:
    if (session := current.session) is not None and not is_part_of_a_step():
        session.report(site.line, None, site.obstacle, fault=True)


def turns(site: Site, iterable: Any, body: FunctionType | None = None, holder: FunctionType | None = None) -> Any:
    session = current.session
    if session is None or is_part_of_a_step() or any(map(is_over_layers, parts(iterable))):
        return made(iterable)
    elements = elements_of(iterable)
    count = None if elements is None else elements.length
    if count is not None and count < FEW_TURNS:
        if session.explains:
            session.report(site.line, count, "it has too few turns to gain")
        return made(iterable)
    if count is not None and body is not None and session.rests(site, count):
        return made(iterable)
    if reason := why_not_here(session):
        session.report(site.line, count, reason)
        return made(iterable)
    if elements is None or body is None or holder is None:
        other = next((each for each in parts(iterable) if elements_of(each) is None), made)
        reason = site.obstacle or f"it runs over a {type(other).__name__}, whose elements are not known in advance"
        report = session.report(site.line, count, reason, fault=True)
        return made(iterable) if session.memory is None else _limited(made(iterable), session, report)
    return _Loop(session, Variables(site, holder), body, elements).turns()


def _limited(iterable: Iterable[Any], session: Session, report: Report) -> Iterator[Any]:
    """The elements of a loop that cannot be compiled, until it proves to be one that the memory limit is meant for."""
    first = sequence_nr()
    for turn, element in enumerate(iterable, 1):
        if turn == FEW_TURNS:
            _check_limit(session, report, first)
        yield element


def _check_limit(session: Session, report: Report, first: int) -> None:
    """Raise an error if the turns build a graph, and no compiled loop inside them takes care of that."""
    if sequence_nr() != first and not session.longest_since(report) and not session.explains:
        raise no_limit(report.line, report.reason)


class _Loop:
    """One run of a loop."""

    def __init__(self, session: Session, variables: Variables, body: FunctionType, elements: Elements) -> None:
        self.session, self.variables, self.body, self.elements = session, variables, body, elements
        self.site, self.t, self.gain, self.memory = variables.site, 0, 0, session.memory
        self.covered = 0  # the turns that have been counted against the memory limit
        self.notes, self.report = session.options.notes(self.site), session.report(self.site.line, elements.length)

    def turns(self) -> Iterator[Any]:
        notes, first = self.notes, sequence_nr()
        # In a first turn that runs as written, a longer loop inside this one can show itself.
        yield from self._as_written(int(self.site.nests or notes.odd_start))
        yield from self._while_trying()
        notes.tried(self.elements.length, self.gain > 0)
        if self.memory is not None and self._left() > FEW_IN_A_STRETCH:
            self.report.unbounded = sequence_nr() != first
            if self.report.fault:
                _check_limit(self.session, self.report, first)
        yield from self.elements.rest(self.t)

    def _left(self) -> int:
        return self.elements.length - self.t

    def _as_written(self, count: int) -> Iterator[Any]:
        for _ in range(count):
            if self._left() > 0:
                self.t += 1
                yield self.elements.at(self.t - 1)

    def _while_trying(self) -> Iterator[Any]:
        report, failures, pause = self.report, 0, _FIRST_PAUSE
        while self._left() > FEW_IN_A_STRETCH:
            compiled, gain, passing = report.compiled, self.gain, True
            try:
                self._attempt()
            except NeedsCare:
                self.notes.careful = True
            except NoPlan as failure:
                passing = failure.passing
                self.notes.odd_start |= passing and self.t == 1
                if not report.compiled or self.memory is not None:
                    placed = has_line(failure.reason) or failure.declined
                    report.reason = failure.reason if placed else at_line(f"{failure.reason}, in the loop", report.line)
                    report.fault = not failure.declined
            yield from self._as_written(int(report.compiled > compiled))
            failures = 0 if self.gain > gain else failures + 1 + (report.compiled > compiled)
            if not passing or (failures >= _TRIES and self.memory is not None):
                return
            if failures >= _TRIES:
                yield from self._as_written(pause)
                failures, pause = _TRIES - 2, pause * _PAUSE_GROWTH

    def _explore(self, careful: bool) -> Explored:
        """Run the next turn, and raise `NoPlan` if it rules out the others."""
        self._check_nesting()
        values = self.variables.read()
        if any(type(values[name]) is not list for name in self.site.lists.intersection(values)):
            raise NoPlan("it adds a list to something that is not one")
        self.t += 1
        explored = explore(self.variables, self.body, self.elements, self.t - 1, careful)
        self._check_nesting()
        if explored.turn.over_layers:
            raise NoPlan("it runs over layers, and not over time", declined=True)
        if explored.turn.obstacle:
            may_pass = explored.turn.branches or self.t == 1 or self.memory is not None
            raise NoPlan(explored.turn.obstacle, passing=may_pass)
        held = (*explored.state.values(), *(event.detail[0] for event in explored.turn.events if event.kind == "input"))
        for tensor in leaves([each for each in held if not isinstance(each, tuple | list)])[:1]:
            if self.memory is None and (reason := why_no_program(tensor.device, _SETTINGS, False)):
                raise NoPlan(reason, declined=True)
        return explored

    def _check_nesting(self) -> None:
        if self.session.longest_since(self.report) > self.elements.length:
            raise NoPlan("a longer loop inside it is compiled", declined=True)

    def _attempt(self) -> None:
        """Run a turn that shows what the next ones do, and compile as many of those as are alike."""
        careful = self.notes.careful or torch.is_inference_mode_enabled()
        explored = self._explore(careful)
        if careful and not explored.settled:
            raise NoPlan("its state changes its form", passing=True)
        plan = Plan(explored.turn.events, range(self.t, self.elements.length), FEW_IN_A_STRETCH)
        limit = None if self.memory is None else Limit(self.memory, self._share(plan.count), self.covered)
        stretch = Stretch(self.variables, self.body, self.elements, self.t, explored, plan, self.notes.owner, limit)
        try:
            stretch.run()
        finally:
            self.t, self.gain = self.t + stretch.done, self.gain + stretch.gain
            self.covered = self.t + (stretch.done < plan.count) if stretch.compiled else self.covered
            self._note(stretch)
        if not self._left():  # the function does not read them, but a debugger would show an early turn's values
            self.variables.unbind(self.site.assigned - self.site.handed_on)

    def _share(self, count: int) -> Fraction:
        """The part of the memory limit for a stretch of `count` turns."""
        alone = not self.report.compiled and self._left() - count < FEW_IN_A_STRETCH
        return Fraction(1) if alone else Fraction(count, self.elements.length)

    def _note(self, stretch: Stretch) -> None:
        report = self.report
        if stretch.compiled:
            report.compiled, report.fault = report.compiled + stretch.compiled, False
            report.reason = stretch.why_slow
            if stretch.ready is not None and self.session.explains:
                bound = stretch.ready.bound
                report.engine = bound.engine.name
                report.reason = choose_engine(bound.step.binding, _SETTINGS)[1] or share_fused(bound.step).lstrip("; ")
        elif stretch.done and not report.compiled:
            report.reason = at_line("its branches on its data go another way at most turns, in the loop", report.line)
            report.fault = True
