"""A layer gets a state that is not its own: that of another layer, of an unrelated sample, or of an earlier episode."""

from __future__ import annotations

from collections import Counter

from ..experiments.batch import find_shuffler, sample_axes
from ..observe import source
from ..observe.check import Cause, Check
from ..observe.graph import Backward
from ..observe.run import Loader, Run
from ..observe.sites import Line, Site
from ..observe.tape import Call, Value
from ..trace.axes import described
from ..trace.calls import (
    CLASSIFYING,
    CONVOLUTIONS,
    COPIES,
    DROPOUTS,
    JOINS,
    MOVES,
    PRODUCTS,
    RESHAPES,
    ancestors,
    chain,
    layer_of,
    other_line,
    source_of,
)
from .state_flow import STATE_CONSEQUENCES

_STEPS = 3
_OWN_FIX = "Keep a separate state for each layer, and pass each layer the state that it returned."


class StateOwner(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        # By a weight's bit: the finding while it has only met zeros, and None once it has met a real state.
        self.blank: dict[int, Cause | None] = {}

    def on_backward(self, backward: Backward) -> None:
        tape, iteration = self.run.tape, self.run.iteration
        if not backward.accumulates or iteration > tape.keep_until:
            return
        roots = map(tape.value, backward.roots)
        calls = ancestors(roots, lambda value: value.call is not None and value.call.iteration == iteration)
        sites = {call.site for call in calls}
        uses: dict[Value, list[Call]] = {}
        for call in tape.calls:
            if call.site in sites and call.weights:
                uses.setdefault(call.weights[0], []).append(call)
        for weight, steps in uses.items():
            if len(steps) >= _STEPS and (cause := _foreign_state(steps) or _input_for_state(steps)):
                self.add(cause, explains=("state-not-passed", *STATE_CONSEQUENCES))
            if weight.weight and (weight.weight.bit not in self.blank or self.blank[weight.weight.bit]):
                self.blank[weight.weight.bit] = _always_blank(steps, weight.weight.name, tape.calls)
        self._between_samples(calls)
        if cause := _between_episodes(tape.calls, sites):
            self.add(cause)

    def _between_samples(self, calls: list[Call]) -> None:
        batch, repeats = sample_axes(calls), Counter(call.site for call in calls)
        shuffled = find_shuffler(self.run, calls)
        rows = {axis.size for axis, _ in batch}
        labelled = any(call.name in CLASSIFYING and call.inputs[1].size in rows for call in calls if call.inputs[1:])
        for call in calls if shuffled or labelled else ():
            layer = layer_of(call)
            for state in layer.state if layer else call.operands if repeats[call.site] >= _STEPS else ():
                *steps, first = chain(state, COPIES | RESHAPES)
                cuts = [each.call for each in steps if each.call and each.call.site.by_user]
                old = first.call and first.call.iteration < call.iteration and first.call.site in repeats
                if old and first.learned and cuts and rows & set(state.shape[:2]):
                    drawn = shuffled and find_shuffler(self.run, _feeding(call, calls))
                    if drawn or labelled:
                        self.add(_carried(call, state, cuts[-1], drawn))
                    return

    def on_end(self) -> None:
        for cause in filter(None, self.blank.values()):
            self.add(cause, explains=STATE_CONSEQUENCES)


def _feeding(call: Call, calls: list[Call]) -> list[Call]:
    """The calls that the recurrence depends on. Other calls may draw at random too, for example negative samples."""
    last = next(each for each in reversed(calls) if each.site is call.site)
    return ancestors(last.outputs, lambda value: value.call is not None and value.call.iteration == call.iteration)


def _carried(call: Call, state: Value, cut: Call, shuffled: Loader | None) -> Cause:
    line = next((line for line in reversed(cut.site.lines) if not source.only_detaches(line)), cut.site.line)
    why = "the samples are shuffled" if shuffled else "each sample has a label of its own"
    message = (
        f"This line keeps the final state of one batch, of shape {described(state)}, and the next batch starts from it "
        f"at {call.site.line}. But {why}, so each sample starts from the state of an unrelated one."
    )
    fix = (
        "Start each batch from a new state. To train on one long series, do not shuffle it: tt.StreamLoader makes "
        "batches that continue one another."
    )
    other = (shuffled.line, "The samples are shuffled here.") if shuffled and shuffled.line else None
    return Cause("state-not-reset", line, message, fix, other, sure=shuffled is not None)


def _between_episodes(calls: list[Call], learning: set[Site]) -> Cause | None:
    """Find done flags that cut off the discounted returns of some rows, while the state of those rows is not reset."""
    steps = [(call, layer) for call in calls if call.site in learning and (layer := layer_of(call)) and layer.stepwise]
    if len(steps) < _STEPS or not all(layer_of(source_of(layer.state[0]).call) for _, layer in steps[1:]):
        return None
    for call in calls:
        returns = call.name == "mul" and any(value.learned and not value.graph for value in call.inputs)
        for value in call.inputs if returns else ():
            if value.call and "rsub" in value.call.name and not value.learned and value.span == (0, 1):
                flags, step = source_of(value.call.inputs[0]).call, steps[-1][0]
                message = (
                    f"These flags mark the end of an episode where the returns are computed, at {call.site.line}. But "
                    f"the state of the layer at {step.site.line} is not reset there, so each episode starts with the "
                    "memory of the previous one."
                )
                line = flags.site.apart_from(step.site)[0] if flags else step.site.caller
                fix = "Multiply the state by 1 - done after each step, or pass the flags as starts= to tt.Stateful."
                other = step.site.caller, "The state is carried on here."
                return Cause("state-not-reset", line, message, fix, other, sure=False)
    return None


def _loop_line(site: Site) -> Line:
    """The innermost line that a loop repeats."""
    return next((line for line in reversed(site.lines) if source.in_loop(line)), site.line)


def _parts(call: Call) -> list[Value]:
    """The input of a linear or convolutional call in a hand-written cell: one value, or the parts of a `cat`."""
    x = next((value for value in call.operands if not value.parameter), None)
    if x is None or call.name not in PRODUCTS | CONVOLUTIONS | {"linear", "addmm"} or len(x.shape) < 2:
        return []
    joins = x.call and x.call.name in JOINS and all(part.shape[0] == x.shape[0] for part in x.call.inputs)
    return x.call.inputs if x.call and joins else [x]


def _follows(values: list[Value], step: Call) -> bool:
    """Whether some values are computed from the result of an earlier step."""
    return step in ancestors(values, lambda value: value.call is not None and value.call.number >= step.number)


def _always_blank(steps: list[Call], name: str, calls: list[Call]) -> Cause | None:
    """Find a weight that is only ever applied to the zeros of an initial state."""
    blanks = []
    for call in steps:
        parts = _parts(call)
        zeros = [part for part in parts if part.call and "zeros" in part.call.name and part.shape[1] > 1]
        gates, rest = divmod(call.outputs[0].shape[1], zeros[0].shape[1]) if zeros else (0, 1)
        if not zeros or zeros[0].graph or (len(parts) > 1 and (rest or gates > 4)):
            return None
        blanks.append(zeros[0])
    if len(steps) < _STEPS:
        return None
    user = next((call for call in calls if steps[-1].outputs[0] in call.operands), steps[-1])
    if _follows(user.operands, steps[-2]):  # the zeros are the input, as in a decoder that has none
        return None
    made, site = blanks[-1].call, steps[-1].site
    line = _loop_line(made.site if made and blanks[-1] is not blanks[-2] else site)
    message = (
        f"At {site.line}, `{name}` is only ever applied to a state that is all zeros. So the cell remembers nothing "
        "from one step to the next."
    )
    fix = "Initialise the state once per sequence, and pass each step the state that the previous one computed."
    return Cause("state-not-passed", line, message, fix, other_line(made, "The state is initialised here."))


def _input_for_state(steps: list[Call]) -> Cause | None:
    """Find a hand-written cell that is given the same tensor as its input and as its state."""
    if not all(len(parts := _parts(call)) == 2 and parts[0] is parts[1] and parts[0].learned for call in steps):
        return None
    if _follows(steps[-1].operands, steps[-2]):  # a decoder that is fed its own output
        return None
    message = (
        f"In all {len(steps)} steps, the cell at {steps[0].site.line} gets the same tensor as its input and as its "
        "state."
    )
    return Cause("state-mixed-up", _loop_line(steps[-1].site), message, _OWN_FIX)


def _foreign_state(steps: list[Call]) -> Cause | None:
    """Find a built-in layer that is given another layer's state, or its own h and c in the wrong order."""
    passing = MOVES | DROPOUTS
    call, layer = steps[-1], layer_of(steps[-1])
    if layer is None or not layer.stepwise:
        return None
    given = [source_of(state, passing) for state in layer.state]
    owners = [layer_of(value.call) for value in given]
    own = [owner is not None and owner.weight is layer.weight for owner in owners]
    offset = len(call.outputs) - len(given)  # a whole layer returns its output first
    if (
        all(own)
        and len(given) == 2
        and [value.index - offset for value in given] != [0, 1]
        and given[1].index == offset
    ):
        message = "At each step, this LSTM is given its h where its c belongs."
        return Cause("state-mixed-up", call.line, message, "Keep the order (h, c), as the layer returns it.")
    for value, owner, is_own in zip(given, owners, own, strict=True):
        if owner is None or is_own or value.call is None:
            continue
        below = source_of(layer.x, passing).call
        stacked = layer_of(below)
        # Two cells that pass one state back and forth, each with other inputs, form one deep cell. That is allowed.
        if (stacked and stacked.weight is owner.weight) or any(own):
            message = (
                f"In all {len(steps)} steps, this layer is given the state of the layer that is called at "
                f"{value.call.site.line}. It never gets back the state that it computed at the previous step."
            )
            return Cause(
                "state-mixed-up", call.line, message, _OWN_FIX, other_line(value.call, "That state is made here.")
            )
    return None
