"""`Log`, which holds all that is known about a run, and the records in it. None of them keeps a graph alive."""

from __future__ import annotations

import math
import statistics
import traceback
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import torch

from .calls import UNSEEN, Call, Value
from .sites import NOWHERE, Line, Site, Sites
from .tape import Life, Tape
from .tensors import WeakTable
from .weights import Weights

Action = Literal["backward", "grad", "step", "clear", "clip", "empty clip", "scale", "write", "read", "hand on"]


class Series:
    """A long series of numbers in constant memory: its first few, its last few, and how it rose."""

    def __init__(self) -> None:
        self.count = self.rises = self.doublings = self.since_high = 0
        self.early: list[float] = []
        self.late: deque[float] = deque(maxlen=16)
        self.low, self.high, self._record = math.inf, -math.inf, math.inf

    def add(self, value: float) -> None:
        if not math.isfinite(value):
            return
        self.rises += bool(self.count and value > self.late[-1])
        self.since_high = 0 if value > self.high else self.since_high + 1
        if not self.count or value > 2 * self._record:
            self.doublings, self._record = self.doublings + bool(self.count), value
        self.count, self.low, self.high = self.count + 1, min(self.low, value), max(self.high, value)
        self.late.append(value)
        if len(self.early) < 8:
            self.early.append(value)

    @property
    def start(self) -> float:
        """A median, as `end` is, so that one odd batch does not count."""
        return statistics.median(self.early[:5])

    @property
    def end(self) -> float:
        return statistics.median(list(self.late)[-5:])

    def __str__(self) -> str:
        return f"from {self.start:.3g} to {self.end:.3g}"


@dataclass(eq=False)
class Event:
    """Something that happened to the gradients of some weights. At a backward pass or a step, `holding` had one."""

    action: Action
    site: Site
    weights: int
    iteration: int
    holding: int = 0


@dataclass(eq=False, kw_only=True)
class Pass(Event):
    """A "backward" or, if it writes no `.grad`, a "grad", with the calls of the iteration that it ends."""

    updates: int  # how many came before it
    roots: list[Value]  # what it differentiates, usually just the loss
    calls: list[Call]  # all since the previous backward pass
    retained: bool  # whether it was given `retain_graph=True`
    graph: list[Call] = field(default_factory=list)  # the calls that the backward pass goes through
    evaluating: int = 0  # those of its weights whose module was in eval mode
    overwritten: list[tuple[Call, Call]] = field(default_factory=list)  # who saved a tensor, and who then changed it
    given: tuple[Value, Site] | None = None  # a gradient from outside autograd, and the site that passed it in
    tensors: dict[Value, torch.Tensor] | None = None  # copies of the data, and the weights, if it can be replayed
    replays: dict[tuple[bool, bool], Any] = field(default_factory=dict)

    @property
    def fresh(self) -> list[Call]:
        """The calls of its graph that no earlier backward pass went through."""
        return [call for call in self.graph if call.spent in (0, self.iteration)]


@dataclass(eq=False)
class Stretch:
    """Consecutive iterations in which everything was recorded."""

    calls: list[Call] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)


@dataclass(eq=False)
class Loop:
    """The iterations that end at one site, and train one model."""

    site: Site
    weights: int = 0
    loss: Series = field(default_factory=Series)
    outside: Series = field(default_factory=Series)  # the norms of gradients that were computed outside autograd
    implied: bool = False  # whether those are factors in the loss, as in `(y * g).sum()`, and so may be loss weights
    samples: list[Pass] = field(default_factory=list)  # its first two passes that can be replayed
    first_weights: dict[Value, torch.Tensor] = field(default_factory=dict)  # copies, unless they are too large
    latest: Pass | None = None  # its last recorded pass
    restarts: int = 0  # how many of its recorded passes had none of the weights of the pass before

    @property
    def line(self) -> Line:
        """The line that computes its loss."""
        return (self.latest.roots[0].call.site.line if self.latest else NOWHERE) or self.site.line


class Step(NamedTuple):
    """The figures of one update: its number, the loss before it, and the norm of each weight's gradient by its bit."""

    number: int
    loss: float
    norms: dict[int, float]

    def norm(self, weights: int = -1) -> float:
        return math.hypot(*(norm for bit, norm in self.norms.items() if bit & weights))


@dataclass(eq=False)
class Updater:
    """An optimizer, or the script's own updates if `kind` is None."""

    kind: type | None
    line: Line  # where it was made
    made: int = 0  # and at which tick
    weights: int = 0
    steps: int = 0
    step: Call = UNSEEN  # its latest
    scheduled: Call = UNSEEN  # the latest step of its scheduler
    groups: list[tuple[int, dict[str, Any]]] = field(default_factory=list)  # weights and options, at its first step
    rate: float = 0.0  # its latest learning rate
    live: int = 0  # how many of its steps had more than a thousandth of the first rate
    early: list[Step] = field(default_factory=list)
    late: deque[Step] = field(default_factory=lambda: deque(maxlen=5))
    peak: Step = Step(0, 0.0, {})  # noqa: RUF009  # the step with the largest finite gradient
    size: float = 0.0  # the norm of its weights at the first step

    @property
    def stock(self) -> bool:
        """Whether it is one of torch's own."""
        return self.kind is not None and self.kind.__module__.startswith("torch.optim")

    @property
    def first_rate(self) -> float:
        return float(self.groups[0][1].get("lr", 0)) if self.groups else 0.0


class Spoiled(NamedTuple):
    """The first loss or update that was not finite."""

    iteration: int
    loop: Loop
    recorded: Pass | None
    node: str  # if the pass was not recorded, the first graph node that held a value which is not finite
    updater: Updater | None = None  # what used it, if anything did
    update: int = 0
    size: float = 0.0  # the norm of the weights before that update


class Loader(NamedTuple):
    made: Call
    shuffled: bool
    getitem_line: Line  # where its data set returns an item


class Handover(NamedTuple):
    """The line that passes on a tensor of an earlier iteration, its name there, and the line of a list that kept it."""

    line: Line
    name: str | None
    listed: Line


@dataclass(eq=False)
class Pile:
    """Graphs that are alive: those of one site that no backward pass has gone through, or those of past updates."""

    first: int = 0  # the iteration of the first
    each: int = 0  # how many bytes one keeps, at least
    last: int = 0  # the iteration of the latest
    alive: WeakValueDictionary[int, Life] = field(default_factory=WeakValueDictionary)
    peak: int = 0
    kept: Series = field(default_factory=Series)  # how many were left from earlier iterations, in each that added one
    evaluating: bool = False
    holder: str = ""  # the variable that keeps them alive
    witness: Call = UNSEEN  # one of them, to see later whether a backward pass came after all

    def count(self, iteration: int) -> None:
        self.last = iteration
        self.kept.add(len(self.alive))

    @property
    def left_by_evaluation(self) -> bool:
        return bool(self.evaluating and self.holder and not self.witness.spent)


class StreamCall(NamedTuple):
    """A call of a `tt.Stateful`."""

    call: Call  # named after the module's variable
    stream: int  # the same for all calls of one module
    made: Line
    steps: int
    windowed: bool
    evaluating: bool
    continues: bool  # whether it started from the state that the previous recorded call left
    closure: int  # which call of an optimizer's closure it was part of, or 0


class Crash(NamedTuple):
    """The exception that ended the run, and the call or the pass that raised it, if that was recorded."""

    error: BaseException
    site: Site
    frames: list[tuple[FrameType, int]]  # those of the traceback with their line numbers, outermost first
    users: list[tuple[FrameType, int]]  # those of the user's code
    call: Call
    backward: Pass | None


class Log:
    """What is known about the watched run. The recorder writes it, and the rules read it."""

    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.weights = Weights()
        self.tape = Tape(self.weights)
        self.stretches: dict[Hashable, Stretch] = {}  # by the reason to record
        self.stretch: Stretch | None = None  # what is being recorded, or None while the doctor rests
        self.loops: list[Loop] = []
        self.updaters: deque[Updater] = deque(maxlen=64)
        self.updates = 0
        self.loaders: dict[Line, Loader] = {}  # by the line that iterates over them
        self.handovers: dict[tuple[Site, Site], Handover] = {}  # by the sites that use and that made the tensor
        self.piles: dict[Site, Pile] = {}
        self.repeats = 1  # how often one site occurs in a training graph
        self.held = Pile()  # the graphs of past updates
        self.streams: deque[StreamCall] = deque(maxlen=256)
        self.assigned = UNSEEN  # where a window first got its own steps as a state
        self.spoiled: Spoiled | None = None
        self.crash: Crash | None = None
        self.ending = "running"  # as in the report
        self.deadline = math.inf  # the processor time at which replays stop
        self.faults: list[str] = []  # tracebacks of the doctor's own exceptions

    @property
    def iteration(self) -> int:
        return self.tape.iteration

    def recorded(self) -> list[Stretch]:
        """The stretches that are kept, in order."""
        found = [stretch for stretch in dict.fromkeys(self.stretches.values()) if stretch.calls]
        return sorted(found, key=lambda stretch: stretch.calls[0].number)

    def calls(self) -> Iterator[Call]:
        return (call for stretch in self.recorded() for call in stretch.calls)

    def events(self, *actions: Action) -> list[Event]:
        """The recorded events, or those of some kinds."""
        return [each for stretch in self.recorded() for each in stretch.events if not actions or each.action in actions]

    def passes(self, *actions: Action) -> list[Pass]:
        """The recorded passes of `backward()`, and those of the other `actions`."""
        return [each for each in self.events("backward", *actions) if isinstance(each, Pass)]

    def note(self, action: Action, site: Site, weights: int) -> None:
        """Log something that happened to gradients. It joins the previous event if only the weights differ."""
        if self.stretch is not None:
            events = self.stretch.events
            if events and (events[-1].action, events[-1].site) == (action, site) and action != "step":
                events[-1].weights |= weights
            else:
                holding = self.weights.holding(weights) if action == "step" else 0
                events.append(Event(action, site, weights, self.iteration, holding))

    def tables(self) -> list[WeakTable[Any]]:
        """All that refer weakly to the user's objects."""
        return [self.weights.table, self.weights.created, self.weights.switched, self.tape.values, self.tape.writes]

    def close(self) -> None:
        """Let go of the user's frames, of the copies of tensors, and of every weak reference to the user's objects."""
        self.sites.base, self.sites.globals, self.crash = None, {}, None
        self.weights.release()
        for table in self.tables():
            table.clear()
        for loop in self.loops:
            loop.first_weights = {}
            for sample in loop.samples:
                sample.tensors, sample.replays = None, {}
        self.tape.turn(keep=False)

    def note_fault(self) -> None:
        if len(self.faults) < 5:
            self.faults.append(traceback.format_exc())
