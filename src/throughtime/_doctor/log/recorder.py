"""Writes the log: turns the calls and backward passes that the watcher sees into records."""

import math
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._torch_private import FOREACH, SET_GRAD_ENABLED
from . import graphs, names, source
from .calls import UNSEEN, Call, Scope, Value, ancestors, union
from .functions import DROPOUTS, RECURRENT, name_set
from .records import Action, Handover, Log, Loop, Pass, Spoiled
from .schedule import Schedule
from .sites import NOWHERE, Site
from .tape import Life
from .tensors import is_plain, norms, span_of, tensors
from .updates import Updates

_WRITING = name_set("__setitem__ __iand__ __ior__ __ixor__ __ipow__ __idiv__") | {"set data"}
_NOT_WRITING = name_set("share_memory_ detach_")
_ACTIONS: dict[str, Action] = {"zero_": "clear", "mul_": "scale", "div_": "scale", "clamp_": "clip", "clip_": "clip"}
_MODAL = DROPOUTS | RECURRENT | {"batch_norm"}  # the mode of their module matters to these
_LOOPS = 8
_COPIED = 1 << 28  # the most bytes of weights that are copied, so that experiments can start where the script did


class Backward(NamedTuple):
    """The arguments of `backward()` or `autograd.grad()`. `given` are the gradients that the script passes in."""

    site: Site
    roots: list[torch.Tensor]
    given: list[torch.Tensor]
    inputs: list[torch.Tensor]
    action: Action
    retained: bool
    create_graph: bool


class Recorder:
    """The doctor's side of every event. The watcher calls these methods with torch functions disabled."""

    def __init__(self, log: Log, limit: int | None) -> None:
        self.log, self.tape = log, log.tape
        self.schedule, self.updates = Schedule(log), Updates(log, limit)
        self.saves, self.census = graphs.Saves(log), graphs.Census(log)
        self.failed: tuple[tuple[object, ...], Call | Pass] | None = None  # the latest error's arguments and source
        self.scopes: dict[Site, Scope | None] = {}  # since the last change of a mode
        self._named = self._searches = 0
        self.tape.listener = self._file

    def begin(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site) -> Call | None:
        """Start the record of a call, or return None if it needs none."""
        if site.hidden:
            self.tape.hidden = site
        elif name == SET_GRAD_ENABLED:
            self.tape.block = None if args[0] else site if torch.is_grad_enabled() else self.tape.block
        elif name in ("requires_grad_", "set requires_grad"):
            if isinstance(args[0], nn.Parameter) and not [*args, *kwargs.values(), True][1]:
                self.log.weights.of(args[0]).frozen = self.tape.mark(site)
        elif name == "set grad":
            self._set_gradient(args[0], args[1], site)
        elif "clip_grad.py" in site.torch_files:
            self._clipping(name, args, site)
        elif self.schedule.admits(torch.is_grad_enabled()):
            if not site.looked_up:
                self._look_up(site)
            return self.tape.begin(func, name, args, kwargs, site)
        return None

    def _set_gradient(self, tensor: torch.Tensor, gradient: torch.Tensor | None, site: Site) -> None:
        if weight := self.log.weights.table.get(tensor):
            self.log.note("clear" if gradient is None else "write", site, weight.bit)
            if (value := self.tape.values.get(gradient)) and value.alias and value.alias is not weight:
                self.log.note("hand on", site, value.alias.bit)

    def _clipping(self, name: str, args: tuple[Any, ...], site: Site) -> None:
        """Note what torch's clipping does. People also call it with a huge limit, just to measure the norm."""
        if name not in ("grad", "tensor"):  # it makes up a norm of 0 when it has no gradients
            return
        frames = (each for each in self.log.sites.frames() if "clip_grad" in each.f_code.co_filename)
        limits = (found.get("max_norm", found.get("clip_value")) for found in map(names.variables, frames))
        if float(next((limit for limit in limits if limit is not None), math.inf)) < 1e5:
            weight = self.log.weights.table.get(args[0])
            self.log.note("clip" if name == "grad" else "empty clip", site, weight.bit if weight else 0)

    def _look_up(self, site: Site) -> None:
        """Fill in what only the site's running frames can tell."""
        log = self.log
        layers = names.running_modules(log.sites) if "module.py" in site.torch_files else []
        if layers and (made := log.weights.created.get(layers[0])):
            site.layer = made.site.line
        if "collate.py" in site.torch_files and (loader := log.loaders.get(site.line)):
            site.getitem_line = loader.getitem_line
        site.looked_up = True

    def end(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Complete the record of a call that has returned."""
        name, written = call.name, _written(call.name, args, kwargs)
        call.writes = bool(written)
        if name == "grad":
            self._read_gradient(call, result)
        elif written and self._write_to_weights(call, written):
            return
        elif written or name == "detach_" or name in DROPOUTS or not (args and result is args[0]):
            outputs = written or ([] if name == "tolist" else tensors([result]))
            self.tape.end(call, outputs)
            self._look_around(call, tensors((*args, *kwargs.values())), outputs)

    def _file(self, call: Call, life: Life) -> None:
        """Put a finished call into the stretch."""
        if self.log.stretch is not None:
            self.log.stretch.calls.append(call)
            if call.own and not call.outputs[0].pure:
                self.census.made(call, life)

    def _look_around(self, call: Call, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        """Note what the rules need to know about a call's surroundings."""
        for tensor in outputs if call.writes and call.name != "set data" else ():
            self.tape.note_write(tensor, call)
            self.saves.silent |= bool(graphs.through_data(call))
        if call.name in _MODAL:
            if call.site not in self.scopes or call.name == "batch_norm":  # a Sequential has one site for all
                self.scopes[call.site] = self._scope()
            call.scope = self.scopes[call.site]
        if call.own:
            self.saves.note(call, inputs)
        if call.weights and inputs and not call.inputs[0].learned:
            call.inputs[0].span = span_of(inputs[0])  # what goes into the model is measured exactly
        for value, tensor in zip(call.inputs, inputs, strict=False):
            if value.is_gradient and value.alias and not any(each.is_gradient for each in call.outputs):
                self.log.note("read", call.site, value.alias.bit)
            elif call.graph and value.graph and value.call.spent:
                self._hand_over(call, value.call, tensor)

    def _read_gradient(self, call: Call, gradient: torch.Tensor | None) -> None:
        (value,) = call.inputs
        if gradient is not None and value.weight:
            found = self.tape.blank(gradient)
            found.alias, found.is_gradient = value.weight, True
        elif gradient is not None:
            _forwarded(value)
        elif value.weight and "optimizer.py" in call.site.torch_files:  # zero_grad() finds nothing to clear
            self.log.note("clear", call.site, value.weight.bit)

    def _write_to_weights(self, call: Call, written: list[torch.Tensor]) -> bool:
        """Log a write to weights or to their gradients, and return whether the call is one."""
        values = (self.tape.values.get(tensor) for tensor in written)
        found = [(value, tensor) for value, tensor in zip(values, written, strict=True) if value and value.alias]
        for value, tensor in found:
            assert value.alias is not None
            if value.is_gradient:
                zeroes = call.name in ("fill_", "mul_") and call.args[1:] == (0,)
                action = "clear" if zeroes else _ACTIONS.get(call.name.removeprefix(FOREACH), "write")
                self.log.note(action, call.site, value.alias.bit)
            else:
                self.updates.written(value.alias, call)
                self.tape.note_write(tensor, call)
        return bool(found)

    def _scope(self) -> Scope | None:
        if not (modules := names.running_modules(self.log.sites)):
            return None
        inner, evaluating, known = modules[0], not all(module.training for module in modules), self.log.weights
        block = next((module for module in modules if next(module.parameters(), None) is not None), inner)
        around = next((module for module in modules[1:2] if isinstance(module, nn.Sequential)), block)
        weights, learning = map(known.of, block.parameters()), any(each.requires_grad for each in around.parameters())
        return Scope(inner.training, known.switched.get(inner) or UNSEEN, evaluating, tuple(weights), learning)

    def _hand_over(self, user: Call, old: Call, tensor: torch.Tensor) -> None:
        """Find the outermost line in the training loop that passes on a tensor whose graph is spent."""
        if (user.site, old.site) in self.log.handovers or self.updates.last is None:
            return
        frames = self.log.sites.running()
        inner = frames[-len(user.site.apart_from(self.updates.last.loop.site)) :]
        line, name = names.handed(tensor, [(frame, frame.f_lineno) for frame in inner])
        listed = NOWHERE
        for path, items in names.in_reach(self.log.sites):
            # A list that was never emptied begins with the old tensor, and ends with a new one from the same site.
            last = self.tape.values.get(items[-1]) if type(items) is list and items and items[0] is tensor else None
            if last and last.call.site is old.site and not last.call.spent:
                # A constructor is no place to empty an attribute, so that is shown where it is filled.
                filled = source.nearest_insertion(path, old.site.lines) if "." in path else None
                listed = filled or source.assignment(path, *user.site.lines) or user.site.line
                break
        self.log.handovers[user.site, old.site] = Handover(line, name or names.name_of(tensor, self.log.sites), listed)

    def fail(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception) -> None:
        """A call has raised. The script may yet catch the error."""
        call.writes = bool(_written(call.name, args, kwargs))
        for value, tensor in zip(call.inputs, tensors((*args, *kwargs.values())), strict=False):
            value.data = tensor.detach() if is_plain(tensor) else None
        self.failed = error.args, call

    def begin_backward(self, backward: Backward) -> Pass | None:
        """A backward pass is about to run. Returns its record, if the doctor is not resting."""
        log, updates, roots, site = self.log, self.updates, backward.roots, backward.site
        self.failed = None
        if not backward.create_graph:
            self.schedule.resume()
        recorded = self._record_pass(backward) if self.log.stretch is not None else None
        if backward.action == "grad":
            return recorded
        loop = self._loop(site, recorded)
        outside = graphs.outside_gradient(roots, backward.given) if recorded or loop.outside.count else None
        if outside:
            gradient, node, loop.implied = outside
            loop.outside.add(norms([gradient])[0])
            anchor = self.tape.anchor(node)
            if recorded:
                where = anchor.value.call.site if anchor else site
                recorded.given = self.tape.value(gradient, site), where
                self.tape.copy(recorded.given[0], gradient)
        scalar = len(roots) == 1 and roots[0].numel() == 1 and not roots[0].is_meta and not roots[0].is_complex()
        updates.loss = 0.0
        if scalar and (not outside or loop.implied):
            updates.loss = roots[0].item()
            loop.loss.add(updates.loss)
        unexplained = not math.isfinite(updates.loss) and not recorded and not (log.spoiled and log.spoiled.updater)
        updates.last = Spoiled(log.iteration, loop, recorded, graphs.first_not_finite(roots) if unexplained else "")
        if not math.isfinite(updates.loss):
            log.spoiled = log.spoiled or updates.last
        return recorded

    def _record_pass(self, backward: Backward) -> Pass:
        log, tape, stretch, site = self.log, self.tape, self.log.stretch, backward.site
        assert stretch is not None
        values = [tape.value(root, site) for root in backward.roots]
        only = [tape.value(tensor, site) for tensor in backward.inputs]
        for value in only:
            _forwarded(value)
        weights = union(value.reach for value in values) & (union(x.reach for x in only if x.weight) if only else -1)
        persistent = log.weights.where(lambda weight: weight.persistent)
        if (weights | persistent) & ~self._named and self._searches < 8:
            log.weights.name(names.in_reach(log.sites))
            self._named, self._searches = self._named | weights | persistent, self._searches + 1
        event = backward.action, site, weights, log.iteration, log.weights.holding(weights)
        recorded = Pass(*event, updates=log.updates, roots=values, calls=tape.calls, retained=backward.retained)
        recorded.evaluating = weights & log.weights.where(lambda weight: weight.evaluating)
        recorded.graph = ancestors((value for value in values if value.graph), lambda call: call.graph)
        for call in recorded.graph:
            call.site.reached = True
            call.spent = call.spent or (0 if backward.create_graph else log.iteration)
        stretch.events.append(recorded)
        recorded.overwritten = list(self.saves.overwritten(backward.roots, failed=False))
        return recorded

    def _loop(self, site: Site, recorded: Pass | None) -> Loop:
        """The loop that a pass belongs to. A pass that trains other weights at the same site starts a new one."""
        log = self.log
        loop = next((loop for loop in reversed(log.loops) if loop.site is site), None)
        weights = recorded.weights & log.weights.where(lambda weight: weight.persistent) if recorded else 0
        other = loop is not None and weights and loop.weights and not weights & loop.weights
        if loop is None or (other and loop.restarts < 2 and loop.loss.count > loop.restarts + 1):
            log.loops[_LOOPS - 1 :] = [loop := Loop(site)]
            if self.schedule.due(("loop", site)):
                self.schedule.open(("loop", site))
        elif other:
            loop.restarts, loop.weights = loop.restarts + 1, 0
        if recorded:
            loop.weights, loop.latest = loop.weights | weights, recorded
            if self.tape.kept is not None and len(loop.samples) < 2:
                recorded.tensors = self.tape.kept
                held = {value: tensor for value, tensor in recorded.tensors.items() if value.parameter}
                if not loop.samples and sum(tensor.nbytes for tensor in held.values()) <= _COPIED:
                    loop.first_weights = {value: tensor.to("cpu", copy=True) for value, tensor in held.items()}
                loop.samples.append(recorded)
        return loop

    def fail_backward(self, backward: Backward, recorded: Pass | None, error: Exception) -> None:
        if recorded is None:  # its graph still shows which recorded calls it goes back to
            self.schedule.wake("crash")
            recorded = self._record_pass(backward)
        self.failed = error.args, recorded
        recorded.overwritten = list(islice(self.saves.overwritten(backward.roots, failed=True), 1))

    def end_backward(self, backward: Backward, recorded: Pass | None) -> None:
        log, updates = self.log, self.updates
        if recorded:
            self.census.trained(recorded)
        if backward.action == "backward":
            updates.catch_up(measure=recorded is None)
            updates.pending |= recorded.weights if recorded else updates.last.loop.weights if updates.last else 0
            for weight in log.weights.among(recorded.weights if recorded else 0):
                weight.gradients += weight.grad is not None
            self.census.passed(backward.roots[0], backward.retained)
        if not backward.create_graph:
            self.tape.iteration += 1
            self.schedule.passed(recorded)
        if updates.limit is not None and log.updates >= updates.limit - 2:
            self.schedule.wake("limit")

    def derived(self, roots: list[torch.Tensor], gradients: list[torch.Tensor], site: Site) -> None:
        """Record the results of `autograd.grad` without `create_graph`, which depend on weights but have no graph."""
        fresh = [gradient for gradient in gradients if self.tape.values.get(gradient) is None]
        self.tape.end(self.tape.mark(site, "autograd.grad", *(self.tape.value(root, site) for root in roots)), fresh)


def _written(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call changes in place."""
    if kwargs.get("out") is not None:
        return tensors([kwargs["out"]])
    if name in _WRITING or kwargs.get("inplace") or (name[-1] == "_" != name[-2] and name not in _NOT_WRITING):
        return tensors(args[:1]) or tensors(kwargs.values())[:1]
    return []


def _forwarded(leaf: Value) -> None:
    """The script reads the gradient of a leaf. If that was detached from a graph, the cut is deliberate."""
    while leaf.call.operands and not leaf.call.graph:
        leaf.call.site.gradient_forwarded |= bool(leaf.call.lost)
        leaf = leaf.call.operands[0]
