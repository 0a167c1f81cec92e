"""Each weight should be used, reach the loss, get a gradient and be held by an optimizer. Finds the missing link."""

import math
from collections.abc import Iterator

from ..log.calls import Call, Value, Weight, ancestors, first, latest, mask_of, union
from ..log.functions import COPIES, DETACHING, RESHAPES, WRAPPING, is_loss, name_set
from ..log.records import Crash, Log, Pass, Updater
from ..log.sites import Line
from ..trace.blame import cut_line, describe_cut, maker_line
from ..trace.values import from_outside, left_torch, source_of
from .cause import Cause

_SUMS = name_set("add add_ sub sub_ rsub __rsub__")
_SCALINGS = name_set("mul mul_ div div_ neg mean sum")


def _cut(log: Log, cut: Call, weights: int, evidence: str, sure: bool = True) -> Cause:
    what, fix = describe_cut(cut)
    message = f"{what}, so no gradient reaches {log.weights.listed(weights)} that way. {evidence}"
    return Cause("gradient-cut", cut_line(cut), message, fix, sure=sure)


def _blocking(passes: list[Pass], weights: int) -> Iterator[tuple[Call, int, bool]]:
    """The cuts between some weights and the loss, each with its weights and whether another layer learns from it."""
    calls = ancestors(root for recorded in passes for root in recorded.roots)
    returned = []  # a value has gone to NumPy or Python, and then one from there has gone into the loss
    for recorded in passes:
        back = latest(call for call in recorded.fresh if any(map(from_outside, call.operands))).number
        returned += [c for c in left_torch(recorded) if c.number < back or all(map(from_outside, recorded.roots))]
    for cuts in ([call for call in calls if call.lost], returned):
        lines: dict[Line, list[Call]] = {}
        for cut in (cut for cut in reversed(cuts) if cut.lost & weights):
            lines.setdefault(cut_line(cut), []).append(cut)
        # Take the line that explains the most weights first. Of several on one path, take the one nearest to the loss.
        for same in sorted(lines.values(), key=lambda same: -(union(cut.lost for cut in same) & weights).bit_count()):
            if behind := union(cut.lost for cut in same) & weights:
                weights &= ~behind
                read = any(x.behind & behind & ~x.reach for call in calls if call.own for x in call.operands)
                yield same[0], behind, read or cuts is returned


def no_graph_crash(log: Log, crash: Crash) -> Iterator[Cause]:
    if (failed := crash.backward) and not all(root.graph for root in failed.roots):
        evidence = f"In iteration {failed.iteration}, the loss at {failed.site.line} therefore does not require grad."
        yield from (_cut(log, cut, weights, evidence) for cut, weights, _ in _blocking([failed], -1))
        if frozen := latest(weight.frozen for weight in log.weights.all):
            message = f"This line freezes every weight that the loss depends on. {evidence}"
            yield Cause("gradient-cut", frozen.line, message, "Keep requires_grad=True on the weights to be trained.")


def starved_weights(log: Log) -> Iterator[Cause]:
    """Explain the weights that an optimizer holds, but that get no gradient from the data."""
    passes = log.passes()
    graph = [call for recorded in passes for call in recorded.fresh if call.own]
    penalties = {call for call in graph if call.outputs[0].pure or (call.outputs[0].size == 1 and call.name in _SUMS)}
    informed = union(call.own if call.func else call.outputs[0].reach for call in graph if call not in penalties)
    penalised = union(call.own for call in penalties) & ~informed & log.weights.where(lambda w: math.prod(w.shape) > 1)
    starved = log.weights.where(lambda w: w.stepped and not w.written and (not w.gradients or w.bit & penalised))
    evidence = f"An optimizer holds these weights, but in {log.updates} updates they got no gradient from the data."
    for cut, behind, read in _blocking(passes, starved) if starved else ():
        starved &= ~behind
        # A backbone in eval mode, or a target network for the trained weights, is cut off on purpose.
        training = log.weights.where(lambda weight: not weight.evaluating)
        backbone = not behind & training and any(weight.trained for weight in log.weights.among(training))
        yield _cut(log, cut, behind, evidence, not backbone and (read or not log.weights.mirrored(behind)))
    if passes and log.ending == "finished" and log.updates > 1:  # otherwise the script may have used the layer later
        unused = (w for w in log.weights.among(starved & ~penalised) if len(w.shape) > 1 and w.created and not w.frozen)
        yield from (cause for weight in unused for cause in _unused(log, weight))


def _uses(log: Log, weight: Weight) -> list[Call]:
    layers = (call for call in log.calls() if 0 < len(call.weights) < len(call.inputs))
    return [call for call in layers if any(value.weight is weight for value in call.weights)]


def _unused(log: Log, weight: Weight) -> Iterator[Cause]:
    """Explain a layer whose result is never used, or that is never called, perhaps because its twin is called twice."""
    made, message = weight.created, f"An optimizer holds `{weight.name}`, but it never got a gradient."
    if uses := _uses(log, weight):
        if call := first(call for call in uses if call.graph):
            yield Cause("weight-unused", call.line, f"{message} This result never reaches the loss.", sure=False)
        return
    twins = (twin for twin in log.weights.all if twin.shape == weight.shape and twin.gradients)
    for twin in sorted(twins, key=lambda twin: (twin.bit > weight.bit, abs(twin.created.number - made.number))):
        sites = list(dict.fromkeys(call.site for call in _uses(log, twin) if call.site.reached))
        again = [line for site in sites[1:] if (line := site.apart_from(sites[0])[0]).in_module]
        if again or (sites and twin.created.site.line == made.site.line):  # or both were made in one list
            message += f" The layer with `{twin.name}`, which has the same shape, is called here in its place."
            fix = "Call the other layer where you meant to. If it is not needed, remove it."
            yield Cause("weight-unused", again[-1] if again else sites[0].line, message, fix, made.line, bool(again))
            return
    yield Cause("weight-unused", made.site.line, f"{message} Its layer is never called.", sure=False)


def no_optimizer(log: Log) -> Iterator[Cause]:
    """Find the parameters that hold a gradient while others are updated, but that nothing updates."""
    pending = alongside = excused = 0
    owned = log.weights.where(lambda w: w.created.site.line.in_module or w.created.site.line.function == "__init__")
    loose = log.weights.where(lambda w: w.created.site.by_user) & ~owned
    for event in log.events():
        pending = pending | event.weights if event.action == "backward" else pending
        pending = pending & ~event.weights if event.action == "clear" else pending
        alongside |= pending if event.action == "step" else 0
        # A working copy hands its gradients on, and a loose parameter whose gradient is read is an input.
        excused |= event.weights & {"hand on": -1, "read": loose}.get(event.action, 0)
    updater = next((updater for updater in reversed(log.updaters) if updater.step), None)
    groups: dict[tuple[Line, str, str], list[Weight]] = {}
    for weight in log.weights.among(alongside & ~excused):
        if updater and weight.persistent and weight.gradients and not (weight.held or weight.written):
            groups.setdefault(_left_out(weight, updater), []).append(weight)
    others_train = any(weight.trained and not weight.evaluating for weight in log.weights.all)
    for (line, why, fix), weights in groups.items():
        message = f"No optimizer holds {log.weights.listed(mask_of(weights))}, so their gradients are never used. {why}"
        fixed = others_train and all(weight.evaluating and not weight.hidden for weight in weights)
        yield Cause("no-optimizer", line, message, fix, sure=not fixed)


def _left_out(weight: Weight, updater: Updater) -> tuple[Line, str, str]:
    """The line that keeps a weight out of the optimizer, the reason, and the fix."""
    made, otherwise = weight.created, updater.line or updater.step.line
    if weight.hidden:
        why = f"`{weight.hidden[0]}` is a plain attribute, so parameters() does not list what it holds."
        fix = "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList for a container, and nn.Parameter for a tensor."
        return weight.hidden[1] or made.line or otherwise, why, fix
    if updater.kind and made.number > updater.made:
        return maker_line(made), "They are made here, after the optimizer.", "Create the layer once, before it."
    if made and weight.name.startswith("a "):
        fix = "Store the nn.Parameter itself on the module. Call .to() before you wrap the tensor, not afterwards."
        return made.line, "The parameter is created here, but no module keeps it.", fix
    return otherwise, "", ""


def constant_terms(log: Log) -> Iterator[Cause]:
    """Find a term of the loss that reaches no weight."""
    since = 0  # the previous backward(). Passes of `autograd.grad` come in between
    for recorded in log.passes()[:3]:
        for added in (call for call in ancestors(recorded.roots, _is_linear) if call.name in _SUMS):
            yield from (cause for term in added.args[:2] for cause in _constant(log, recorded, since, term, added))
        since = recorded.iteration


def dropped_losses(log: Log) -> Iterator[Cause]:
    """Find a loss that is computed at every step and used only at the last. It does harm if the others stay high."""
    for loop, recorded in ((loop, loop.latest) for loop in log.loops if loop.latest and loop.loss.count):
        losses = [call for call in recorded.calls if is_loss(call.name) and call.graph and call.inputs[1:]]
        same = [call for call in losses if call.site is losses[-1].site]
        only_last = len(same) > 2 and [call for call in same if call.spent] == same[-1:]
        if only_last and any(call.weights and call.spent for call in ancestors(same[0].inputs[:1])):
            message = f"This loss is computed {len(same)} times before backward(), and only the last one is used."
            *dropped, used = (call.outputs[0].magnitude for call in same)
            others, targets = sum(dropped) / len(dropped), {source_of(c.inputs[1], RESHAPES | COPIES) for c in same}
            # Early steps are expected to do worse on a target that belongs to the whole sequence.
            harmful = len(targets) > 1 and others > 2 * max(used, loop.loss.end) and used < loop.loss.start / 2
            message += f" After training it is {used:.3g}, but the others average {others:.3g}." if harmful else ""
            yield Cause("gradient-cut", same[0].site.line, message, "If every one counts, add them up.", sure=harmful)


def _is_linear(call: Call) -> bool:
    linear = call.name in _SUMS or (call.name in _SCALINGS and sum(value.graph for value in call.inputs) == 1)
    return linear and call.graph and call.site.by_user and call.outputs[0].size == 1


def _constant(log: Log, recorded: Pass, since: int, term: object, added: Call) -> Iterator[Cause]:
    evidence = f"A term that {added.line} adds to the loss is a constant, which trains nothing."
    if isinstance(term, float):
        cuts = [cut for cut in left_torch(recorded) if cut.site.line == added.site.line and cut.inputs[0].size == 1]
        yield from (_cut(log, cut, cut.lost, evidence) for cut in cuts)
    if not isinstance(term, Value) or term.graph:
        return
    while term.call.name in ("mul", "div") and len(term.call.inputs) == 1:
        term = term.call.inputs[0]
    calls = ancestors([term], lambda call: call.iteration >= added.iteration - 1)
    cuts = [call for call in calls if call.lost and call.operands[0].call.iteration > since]
    starved = log.weights.where(lambda weight: weight.held and not weight.gradients)
    cut = latest(call for call in cuts if call.lost & starved) or latest(cuts)  # the others may be meant
    held, loss = cut.lost & log.weights.where(lambda weight: weight.held), is_loss(term.call.name)
    # Comparisons and counts have no derivative to lose, unless a loss is computed from them.
    if held and (loss or not cut.gradients or cut.name in DETACHING | WRAPPING | {"autograd.grad"}):
        # A term that is subtracted, or detached only once it is complete, may just adjust a number for a log.
        yield _cut(log, cut, held, evidence, term.call.name not in DETACHING and "sub" not in added.name)
    elif loss and not term.learned:
        message = f"Neither argument of this loss comes from the model. {evidence}"
        yield Cause("gradient-cut", term.call.line, message, "Pass it the model's prediction.", sure=False)
