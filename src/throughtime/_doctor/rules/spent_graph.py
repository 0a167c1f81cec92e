"""A backward pass reaches a graph that an earlier one has already been through."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..log import names, source
from ..log.calls import UNSEEN, Call, Value, ancestors, first, latest
from ..log.functions import DETACHING, FACTORIES, name_set
from ..log.records import Crash, Handover, Log, Pass
from ..log.sites import NOWHERE
from ..trace.batch import find_shuffler
from ..trace.blame import cut_line, variables_of
from ..trace.values import readers
from .cause import Cause

_FILLING = name_set("__setitem__ copy_ index_copy_ index_put_ scatter_")
_PATIENCE = 3  # how many backward passes must reach an old graph without an error before that is reported


class _Edge(NamedTuple):
    """A value that `user` reads in the pass `recorded`, after the pass `spender` has gone through its graph."""

    user: Call
    value: Value
    recorded: Pass
    spender: Pass

    @property
    def across_updates(self) -> bool:
        """Whether this training loop has already gone through the old graph, and has updated the weights since."""
        old, new = self.spender, self.recorded
        again = old.site is new.site or any(call.site is self.value.call.site for call in new.fresh)
        return again and old.updates < new.updates


def _edges(log: Log, recorded: Pass) -> list[_Edge]:
    """The stale edges of a pass, the likeliest cause first. Views of weights save nothing, so they come last."""
    uses = [(UNSEEN, root) for root in recorded.roots] + [(call, x) for call in recorded.fresh for x in call.operands]
    old = [(user, x) for user, x in uses if x.graph and 0 < x.call.spent < recorded.iteration]
    passes = {each.iteration: each for each in log.passes("grad")} if old else {}
    found = [_Edge(user, x, recorded, passes[x.call.spent]) for user, x in old if x.call.spent in passes]
    return sorted(found, key=lambda edge: (edge.value.pure, -edge.value.call.number))


def spent_graph_crash(log: Log, crash: Crash) -> Iterator[Cause]:
    text, failed = str(crash.error), crash.backward
    if failed and "modified by an inplace operation" in text:
        yield from (_explain(log, edge) for edge in _edges(log, failed) if edge.across_updates)
    if not failed or "backward through the graph a second time" not in text:
        return
    yield from (_explain(log, edge) for edge in _edges(log, failed))
    # Otherwise a pass that was not recorded has gone through an older call, or a line has stopped detaching.
    for call in (call for call in reversed(failed.graph) if call.iteration == failed.iteration):
        old = (x for x in call.operands if x.graph and not x.weight and 0 < x.call.iteration < call.iteration)
        yield from (_explain(log, _Edge(call, x, failed, failed)) for x in old)
    for recorded in (each for each in log.passes() if each.site is failed.site and each is not failed):
        for cut in (call for call in ancestors(recorded.roots) if call.lost and call.name in DETACHING):
            if 0 < cut.operands[0].call.iteration < recorded.iteration:
                message = f"This line detaches the state at first, but not before iteration {failed.iteration}."
                yield Cause("state-not-detached", cut_line(cut), message)


def spent_graph(log: Log) -> Iterator[Cause]:
    """Find a graph that goes on across updates without an error, because it is retained or saves nothing."""
    for loop in log.loops:
        found: list[_Edge] = []
        for recorded in (each for each in log.passes() if each.site is loop.site and len(found) < _PATIENCE):
            seen = (edge for edge in _edges(log, recorded) if edge.user.func and edge.value.call.func)
            found += [edge for edge in seen if not edge.value.pure and edge.across_updates][:1]
        sizes = [len(edge.recorded.graph) for edge in found]
        grows = sizes == sorted(set(sizes))
        if len(found) == _PATIENCE and (grows or found[-1].recorded.retained):
            yield _explain(log, found[-1], f" The graph grows with every update: {sizes} calls." if grows else "")


def _explain(log: Log, edge: _Edge, growth: str = "") -> Cause:
    user, old, recorded = edge.user, edge.value.call, edge.recorded
    handed = log.handovers.get((user.site, old.site), Handover(user.site.line, None, NOWHERE))
    name = (None if user.name in _FILLING else handed.name) or source.subject(handed.line)
    what = names.quoted(name or next((name for _, name in variables_of(log, edge.value)), None), "a tensor")
    again = {call.site for call in recorded.graph if call.iteration == recorded.iteration}
    repeats = any(call.site in again for call in recorded.graph if call.iteration < recorded.iteration)
    cause = next(_carried(log, edge, handed, what)) if user and (handed.listed or repeats) else _reused(log, edge, what)
    evidence = (
        f"{what[0].upper()}{what[1:]} was computed at {old.site.line} in iteration {old.iteration}, and backward() at "
        f"{edge.spender.site.line} has already gone through its graph. Iteration {recorded.iteration} uses it again at "
        f"{handed.line or recorded.site.line}, still attached to that graph.{growth}"
    )
    retained = " Also remove retain_graph=True, which only hides this fault." if edge.spender.retained else ""
    return cause._replace(message=f"{cause.message} {evidence}", fix=cause.fix + retained)


def _carried(log: Log, edge: _Edge, handed: Handover, what: str) -> Iterator[Cause]:
    """The reasons why each iteration passes an attached tensor on to the next, the likeliest first."""
    calls, user, old, code = list(log.calls()), edge.user, edge.value.call, "state-not-detached"
    read, detaches = readers(calls), [c for c in calls if c.name in DETACHING and c.lost and c.site.by_user]
    for call in (call for call in detaches if call.inputs[0].call is old and call.outputs[0] not in read):
        line = next(line for line in reversed(call.site.lines) if not isinstance(source.statement(line), ast.Return))
        if not source.adds_to_container(line):
            message = "The result of this detach() is never used. It returns a new tensor, and does not change the old."
            yield Cause("detach-dropped", line, message, f"Assign the detached tensor back to {what}.")
    if handed.listed:
        message = "A list is never emptied, so each loss also depends on the results of earlier iterations."
        yield Cause("buffer-reused", handed.listed, message, "Empty the list after each update, or start a new one.")
    given = [value.call for call in calls if call.site is user.site for value in call.operands]
    blank = latest(call for call in given if call.name in FACTORIES and call.site.by_user)
    if user.name in _FILLING:
        local = (blank.line.file, blank.line.function) == (user.line.file, user.line.function)
        message = "The same tensor is filled again in each iteration, so it stays attached to all the earlier graphs."
        yield Cause("buffer-reused", (blank if local else user).line, message, f"Create {what} anew each time.")
    if edge.value.size == 1 and user.name in ("add", "add_", "stack", "mul", "div"):
        fix = f"Reset {what} after each backward(). For a running total, add loss.item() to a separate variable."
        yield Cause(code, handed.line, "Each loss is computed from the previous loss.", fix)
    used = [call for call in detaches if any(reader.graph for reader in read.get(call.outputs[0], ()))]
    siblings = [call for call in used if call.inputs[0].call.iteration == old.iteration]
    for call in sorted(siblings, key=lambda call: (abs(call.inputs[0].call.number - old.number), -call.number)):
        yield Cause("state-partly-detached", call.line, "Only part of the state is detached.", f"Detach {what} too.")
    if rare := first(call for call in given if call.name in DETACHING and call.site.by_user):
        fix = f"Move this into the loop that calls backward(), so that {what} is detached each time."
        yield Cause(code, rare.site.apart_from(user.site)[0], "This does not run before every update.", fix)
    start = source.guard(blank.site.apart_from(user.site)[0]) if blank else NOWHERE
    whole = re.sub(r"(\[\d+\])+`$", "`", what)  # `state[0]` is only the first tensor of `state`
    if find_shuffler(log, edge.recorded.calls):
        message = "The state is kept from one batch to the next, although the samples are shuffled and independent."
        fix = f"Reset {whole} for each batch. If you only detach it, each sample starts from another sample's state."
        in_constructor = any(line.function == "__init__" for line in blank.site.lines)
        yield Cause(code, handed.line if in_constructor else start, message, fix, handed.line)
    fix = (
        f"If each batch continues the previous one, detach {what if whole == what else f'every tensor of {whole}'} "
        "once per update, before you use it again, or let tt.Stateful carry the state. If the batches are "
        "independent, reset it for each batch."
    )
    yield Cause(code, handed.line, "The state is not detached between updates.", fix, start)


def _reused(log: Log, edge: _Edge, what: str) -> Cause:
    """Explain an old tensor that was computed once, and is used in several backward passes."""
    user, value, recorded, spender = edge
    if spender.site is not recorded.site:
        message = "Two backward passes share part of a graph, and the first one frees it."
        other = first(call for call in spender.graph if value in call.operands)
        if user and other and other.site is not user.site and spender.updates < recorded.updates:
            fix = f"If this loss should not train the model that computed {what}, detach it here. Or compute it again."
            return Cause("graph-shared", other.site.apart_from(user.site)[0], message, fix)
        return Cause("graph-shared", spender.site.line, message, "Add the losses, and call backward() once.")
    fix = "Compute it under torch.no_grad(), or wrap the module in tt.Frozen."
    if any(weight.trained for weight in log.weights.among(value.reach)):
        fix = "It depends on trained weights. Compute it inside the loop, or under no_grad if it is a constant."
    # Report the innermost line, outside modules if possible, that has no part in the new graph.
    layer = latest(call for call in recorded.graph if call.own and call.number <= value.call.number) or value.call
    shared = {line for call in recorded.graph if call.iteration == recorded.iteration for line in call.site.lines}
    lines = layer.site.apart_from((user or recorded).site)
    line = next((line for line in reversed(lines) if not line.in_module and line not in shared), lines[0])
    return Cause("computed-once", line, "This line runs once, but its graph is used in several backward passes.", fix)
