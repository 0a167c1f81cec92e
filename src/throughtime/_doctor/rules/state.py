"""Classifies how each call of a recurrence gets its state from the call before, and judges those edges."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from ..log import functions as fn
from ..log import source
from ..log.calls import Call, Value, ancestors, first, latest
from ..log.records import Log, Pass
from ..log.sites import Line, Site
from ..trace.axes import described, indexed
from ..trace.batch import find_shuffler, sample_axes
from ..trace.blame import cut_line, describe_cut
from ..trace.values import (
    chain,
    feeding,
    follows,
    from_outside,
    layer_of,
    left_torch,
    looped,
    readers,
    source_of,
    states_of,
)
from .cause import Cause

_STEPS = 3  # this many calls of one layer in a row count as a loop over time
_Kind = Literal["attached", "cut", "fresh", "same", "foreign", "swapped", "doubled", "other"]
_MIXED_UP = {
    "foreign": ("is given the state of another layer, and never gets back its own", ""),
    "swapped": ("is given its h where its c belongs", "Keep the order (h, c), as the layer returns it."),
    "doubled": ("gets the same tensor as its input and as its state", ""),
}


class _Edge(NamedTuple):
    """How one tensor of the state arrives at a call. `by` is the call that cut it, or else the one that made it."""

    kind: _Kind
    call: Call
    state: Value
    by: Call


def _classify(call: Call, index: int, before: _Edge | None, left: list[Call]) -> _Edge:
    states, layer = states_of(call), layer_of(call)
    state, made = states[index], [source_of(each, fn.MOVES | fn.DROPOUTS) for each in states]
    by = state.call
    if layer and (owner := layer_of(made[index].call)):
        own = [(each := layer_of(value.call)) and each.weight is layer.weight for value in made]
        below = layer_of(source_of(layer.x, fn.MOVES | fn.DROPOUTS).call)
        # Two cells that pass one state back and forth, each with other inputs, form one deep cell. That is allowed.
        if not own[index] and (any(own) or (below and below.weight is owner.weight)):
            return _Edge("foreign", call, state, made[index].call)
        if all(own) and index == 1 and made[1].index == len(call.outputs) - 2:
            return _Edge("swapped", call, state, by)
    if state.reach & call.own:
        return _Edge("attached", call, state, by)
    if before and before.state is state:
        return _Edge("same", call, state, by)
    if state.behind & call.own:
        calls = ancestors([state], lambda each: not each.own & call.own)
        return _Edge("cut", call, state, latest(each for each in calls if each.lost & call.own))
    cut = first(each for each in left if each.lost & call.own and each.inputs[0].shape == state.shape)
    if from_outside(state) and 0 < cut.number < call.number:
        return _Edge("cut", call, state, cut)
    if not layer and states == [state, state] and state.learned:
        return _Edge("doubled", call, state, by)
    return _Edge("fresh" if by.name in fn.FACTORIES else "other", call, state, by)


def edges(log: Log) -> Iterator[Cause]:
    """Follow each tensor of the state of each layer through the recorded passes."""
    slots: dict[tuple[int, int], list[_Edge]] = {}
    for recorded in log.passes():
        left = left_torch(recorded)
        for call in (call for call in recorded.calls if call.own and call.site.reached):
            for index in range(len(states_of(call))):
                slot = slots.setdefault((call.own, index), [])
                slot.append(_classify(call, index, slot[-1] if slot else None, left))
    for slot in slots.values():
        layers = [layer_of(edge.call) for edge in slot]
        if any(layer and layer.steps > 1 for layer in layers):
            yield from _between_windows(log, slot)
        else:
            yield from _between_steps(log, slot, built_in=any(layers))


def _in_a_row(found: list[_Edge]) -> int:
    return max(Counter((edge.call.site, edge.call.iteration) for edge in found).values(), default=0)


def _between_steps(log: Log, slot: list[_Edge], built_in: bool) -> Iterator[Cause]:
    last, kinds = slot[-1], {edge.kind for edge in slot}
    layer = f"the layer with {log.weights.listed(last.call.own & -last.call.own)} at {last.call.site.line}"
    recent = [edge.kind for edge in slot if edge.call.iteration == last.call.iteration]
    if last.kind in _MIXED_UP and len(recent) >= _STEPS and set(recent[1:]) == {last.kind}:
        what, fix = _MIXED_UP[last.kind]
        yield Cause("state-mixed-up", _passing_line(last), f"At each step, {layer} {what}.", fix, last.by.line)
    if "attached" in kinds:
        return
    cuts = [edge for edge in slot if edge.kind == "cut" and edge.by and built_in]  # for other cells, see `cut_chains`
    if cuts and not any(edge.by.site.gradient_forwarded for edge in cuts):
        # Several states from before the last backward pass belong to parallel agents, not to successive steps.
        steps = _in_a_row([e for e in cuts if source_of(e.by.operands[-1]).call.iteration == e.call.iteration])
        if steps >= _STEPS - 1 or len(cuts) >= _STEPS:
            yield _cut_each_step(log, cuts[-1].by, last.call.own, sure=steps >= _STEPS - 1)
    blanks = [edge for edge in slot if edge.kind in ("fresh", "same")]
    if not cuts and (steps := _in_a_row(blanks)) >= _STEPS and (built_in or _always_blank(log, slot)):
        given = "the same old state" if blanks[-1].kind == "same" else "a new state"
        message = f"{layer} is called for {steps} time steps in a row, each time with {given}. So it remembers nothing."
        yield Cause("state-not-passed", _passing_line(blanks[-1]), message, "", blanks[-1].by.line)


def _always_blank(log: Log, slot: list[_Edge]) -> bool:
    """Whether an input of a cell that is written by hand is always zeros, and has the width of a state."""
    call, state = slot[-1].call, slot[-1].state
    if not all("zeros" in edge.state.call.name and not edge.state.graph for edge in slot) or state.shape[1] < 2:
        return False
    gates, rest = divmod(call.outputs[0].shape[1], state.shape[1])
    user = first(each for each in log.calls() if call.outputs[0] in each.operands) or call
    # If the cell does get an earlier result, the zeros are its input, as in a decoder that has none.
    return (len(states_of(call)) == 1 or (gates <= 4 and not rest)) and not follows(user.operands, slot[-2].call)


def _passing_line(edge: _Edge) -> Line:
    """The line that makes a new state at each step, or else the call that should pass the right one."""
    lines = edge.call.site.lines
    depth = len(lines) - 1
    while depth and not source.in_loop(lines[depth]) and source.arguments_used(lines[depth]) > 1:
        depth -= 1  # the function passes on the input and the state that its caller chose
    made = edge.by.site.lines if edge.kind == "fresh" and edge.by.site.by_user else ()
    return made[depth] if len(made) > depth and made[:depth] == lines[:depth] else lines[depth]


def _between_windows(log: Log, slot: list[_Edge]) -> Iterator[Cause]:
    """Find a layer that starts each call anew, although its inputs continue one another. That is common, so a note."""
    if any(edge.kind not in ("fresh", "same") or edge.state.learned for edge in slot):
        return
    read, windows = readers(log.calls()), [_window(edge.call) for edge in slot]
    detaches = (call for edge in slot for call in read.get(edge.call.outputs[1], ()) if call.name in fn.DETACHING)
    dropped = sum(call.outputs[0] not in read for call in detaches) > _STEPS
    if dropped or sum(bool(a and b and (a[0], a[2]) == b[:2]) for a, b in pairwise(windows)) >= _STEPS:
        why = "the state that it returned was detached and never used" if dropped else "each input continued the last"
        message = f"The layer at {slot[-1].call.site.line} starts every call from a new state, although {why}."
        yield Cause("state-not-passed", _passing_line(slot[-1]), message, sure=False)


def _window(call: Call) -> tuple[Value, int, int] | None:
    """The series out of which a layer's input is cut along time, and where the input starts and ends in it."""
    layer, x = layer_of(call), call.inputs[0]
    if layer and x.call.name == "split" and x.call.argument(2, "dim", 0) == layer.time:
        return x.call.inputs[0], x.index, x.index + 1
    if layer and x.call.name == "__getitem__" and x.call.inputs[0].rank == 3:
        part = indexed(x.call)[1].get(layer.time or 0)
        return (x.call.inputs[0], part.start or 0, part.stop) if isinstance(part, slice) else None
    return None


def _cut_each_step(log: Log, cut: Call, weights: int, sure: bool) -> Cause:
    message = (
        f"{describe_cut(cut)[0]}, at every time step. The value of the state is passed on, but no gradient flows back "
        f"in time, so {log.weights.listed(weights)} cannot learn to remember."
    )
    return Cause("state-cut-every-step", cut_line(cut), message, sure=sure)


def cut_chains(log: Log) -> Iterator[Cause]:
    """Find a site that cuts, several times in a row, what was computed from the value that it cut before.

    This needs no weight in the loop, so it also fits a leaky integrator or a cell that the doctor cannot look into.
    """
    for recorded in log.passes()[:4]:
        chains: dict[Site, list[Call]] = {}
        for call in feeding(recorded):
            if call.lost and call.site.by_user and call.name in fn.DETACHING | fn.WRAPPING and call.outputs[0].shape:
                cuts = chains.setdefault(call.site, [])
                cuts += [call] if not cuts or follows(call.operands, cuts[-1]) else []
        for cut in (cuts[-1] for cuts in chains.values() if len(cuts) >= _STEPS):
            made, trained = cut.operands[-1].call, cut.lost & recorded.weights
            last = latest(call for call in recorded.graph if call.site is made.site)  # a burn-in ends with more steps
            intended = cut.site.gradient_forwarded or trained & looped(recorded.graph)
            if last and trained and not intended and _one_step(made) and _one_step(last):
                yield _cut_each_step(log, cut, trained, sure=not _is_prediction(recorded, made.site))


def _one_step(last: Call) -> bool:
    graph = ancestors(last.outputs, lambda call: call.graph and not call.outputs[0].pure)
    return len({(call.site, call.own) for call in graph}) == len(graph)


def _is_prediction(recorded: Pass, site: Site) -> bool:
    """Whether several results of a site reach the loss without passing a layer. Those may be fed back detached."""
    scored = ancestors(recorded.roots, lambda call: call.graph and (not call.own or call.site is site))
    return sum(call.site is site for call in scored) > 1


def between_samples(log: Log) -> Iterator[Cause]:
    """Find a state that is carried from one batch to the next, although their samples are unrelated."""
    for recorded in log.passes()[1:4]:
        calls = feeding(recorded)
        rows, repeats = {axis.size for axis, _ in sample_axes(calls)}, Counter(call.site for call in calls)
        labelled = any(call.name in fn.CLASSIFYING and call.inputs[1].size in rows for call in calls if call.inputs[1:])
        recurring = [call for call in calls if rows and (layer_of(call) or repeats[call.site] >= _STEPS)]
        for call, state in ((c, x) for c in recurring for x in (states_of(c) if layer_of(c) else c.operands)):
            *steps, start = chain(state, fn.COPIES | fn.RESHAPES)
            cut = first(each.call for each in reversed(steps) if each.call.site.by_user)
            carried = start.learned and start.call.iteration < call.iteration and start.call.site in repeats
            if not (cut and carried and rows & set(state.shape[:2])):
                continue
            # Calls that the recurrence does not depend on may draw at random too, for example negative samples.
            last = latest(each for each in calls if each.site is call.site)
            if (drawn := find_shuffler(log, ancestors(last.outputs, set(calls).__contains__))) or labelled:
                why = "the samples are shuffled" if drawn else "each sample has a label of its own"
                message = (
                    f"This line keeps the final state of one batch, of shape {described(state)}, for the next. But "
                    f"{why}, so each starts from the state of an unrelated one."
                )
                yield Cause("state-not-reset", cut_line(cut), message, "", drawn.line, sure=bool(drawn))
                return


def between_episodes(log: Log) -> Iterator[Cause]:
    """Find done flags that cut off the discounted returns of some rows, while the state of those rows is not reset."""
    for recorded in log.passes()[:3]:
        steps = [call for call in recorded.fresh if (layer := layer_of(call)) and layer.stepwise]
        returns = (call for call in recorded.calls if call.name == "mul" and not call.graph and call.outputs[0].learned)
        masks = [x for call in returns for x in call.inputs if "rsub" in x.call.name and not x.learned]
        passed = len(steps) >= _STEPS and all(layer_of(source_of(states_of(call)[0]).call) for call in steps[1:])
        for mask in [mask for mask in masks if passed and mask.span == (0, 1)][:1]:
            flags, step = source_of(mask.call.inputs[0]).call.site, steps[-1].site
            message = f"These flags end an episode at {mask.call.line}, but the state at {step.line} is carried on."
            fix = "Multiply the state by 1 - done after each step, or pass the flags as starts= to tt.Stateful."
            yield Cause("state-not-reset", flags.apart_from(step)[0], message, fix, step.caller, sure=False)
