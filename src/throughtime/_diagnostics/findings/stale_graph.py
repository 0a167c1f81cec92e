"""A backward pass reaches a graph that an earlier one has already been through."""

from __future__ import annotations

import ast
import re
from collections import deque
from dataclasses import dataclass, replace

from ..experiments.batch import find_shuffler
from ..observe import names, source
from ..observe.check import Cause, Check
from ..observe.graph import Backward
from ..observe.ops import DETACHING, FACTORIES, Op
from ..observe.origins import Origin
from ..observe.run import Run
from ..observe.sites import Line, Site
from ..report import Severity

_CONSEQUENCES = ("in-place-write", "graph-held", "state-not-reset")
_RETAIN = " Also remove retain_graph=True, which only hides this fault."
_FILLING = frozenset({"__setitem__", "copy_", "index_copy_", "index_put_", "scatter_"})
_PATIENCE = 3  # how many backward passes must reach an old graph without an error before that is reported


@dataclass(frozen=True)
class _Detach:
    result: Origin
    made: int  # the tick of the tensor that was detached
    iteration: int  # and its iteration


class StaleGraph(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.detaches: deque[_Detach] = deque(maxlen=256)
        self.fed_by: dict[Site, Site] = {}  # the detach that last fed an operation
        self.reuses: dict[tuple[Site, Site], tuple[Line, str | None]] = {}
        self.buffers: dict[Site, Line] = {}  # where a container that an operation fills or reads was made
        self.starts: dict[Site, Site] = {}  # where the initial state, such as zeros, of an operation was made
        self.sizes: dict[Site, list[int]] = {}

    def on_op(self, op: Op) -> None:
        if op.name in DETACHING:
            known = op.sources[0]
            if known and known.weights and not op.site.opaque:
                self.detaches.append(_Detach(op.origin, known.tick, known.iteration))
        elif op.site not in self.starts and (blank := [s.site for s in op.sources if s and s.op in FACTORIES]):
            self.starts[op.site] = blank[-1]
        if op.graph and op.name not in DETACHING:
            for tensor, known in zip(op.inputs, op.sources, strict=True):
                if known is None:
                    continue
                if known.op in DETACHING and known.site.by_user and op.site not in self.fed_by:
                    self.fed_by[op.site] = known.site
                if known.backpropagated and tensor.requires_grad and (op.site, known.site) not in self.reuses:
                    self.reuses[op.site, known.site] = self._handover(op.site, known.backpropagated.site, tensor)
                    self._note_list(op.site, known, tensor)
            if op.name in _FILLING and op.site not in self.buffers:
                self._note_buffer(op)

    def _note_buffer(self, op: Op) -> None:
        """Note the line to report for a buffer: the one that made it, if in this function, or else this write."""
        known = op.sources[0]
        made = known.site.line if known and not known.weights and known.op in FACTORIES else op.site.line
        local = (made.file, made.function) == (op.site.line.file, op.site.line.function)
        self.buffers[op.site] = made if local else op.site.line

    def _note_list(self, site: Site, old: Origin, tensor: object) -> None:
        """Note a list that was never emptied: it begins with an old tensor, and ends with a new one from its site."""
        frames = self.run.frames()
        for name, items in names.visible(frames[::-1]):
            last = self.run.lineage.peek(items[-1]) if type(items) is list and items and items[0] is tensor else None
            if last and last.site is old.site and not last.backpropagated:
                owner, _, key = name.rpartition(".")
                # A constructor is no place to empty an attribute, so that is shown where it is filled.
                line = (
                    source.nearest_insertion(key, old.site.lines[::-1])
                    if owner
                    else source.last_assignment(key, frames)
                )
                self.buffers[site] = line or site.line
                return

    def _handover(self, site: Site, backward: Site, tensor: object) -> tuple[Line, str | None]:
        """The outermost line in the training loop that passes the old tensor on, and the tensor's name there."""
        frames = self.run.frames()
        for frame in frames[-len(site.apart_from(backward)) :]:
            if name := names.mentioned(tensor, frame, frame.f_lineno):
                return Line(frame.f_code.co_filename, frame.f_lineno), name
        return site.line, self.run.name(tensor)

    def on_backward_error(self, backward: Backward, error: Exception) -> None:
        crossings = backward.crossings
        if "modified by an inplace operation" in str(error):
            crossings = [(user, old) for user, old in crossings if self._across_updates(backward, old)]
        elif "backward through the graph a second time" not in str(error):
            return
        if crossings:
            # Views of weights save nothing, so they are the cause only if nothing else is.
            self._report(backward, min(crossings, key=lambda edge: (edge[1].weights_only, -edge[1].tick)), "error", "")

    def on_backward_done(self, backward: Backward) -> None:
        while self.detaches and self.detaches[0].result.iteration < self.run.iteration - 8:
            self.detaches.popleft()
        crossings = [
            (user, old)
            for user, old in backward.crossings
            if user and not old.weights_only and self._across_updates(backward, old)
            if not (user.site.opaque or old.site.opaque or user.op == "unseen")
        ]
        sizes = self.sizes.get(backward.site, [])
        if not crossings or len(sizes) >= _PATIENCE or backward.create_graph:
            return
        self.sizes[backward.site] = sizes = [*sizes, len(backward.nodes)]
        if len(sizes) == _PATIENCE:
            grows = sizes[0] < sizes[1] < sizes[2]
            figures = ", ".join(map(str, sizes))
            extra = (
                f" The graph grows with every update ({figures} nodes), so each takes more time and memory."
                if grows
                else ""
            )
            if grows or backward.record.retained:
                self._report(backward, max(crossings, key=lambda edge: edge[1].tick), "warning", extra)

    def _across_updates(self, backward: Backward, old: Origin) -> bool:
        """Whether this training loop has already backpropagated through `old`, and has updated the weights since."""
        spent = old.backpropagated
        if spent is None or spent.updates == self.run.updates:
            return False
        return spent.site is backward.site or any(origin.site is old.site for origin in backward.fresh)

    def _report(self, backward: Backward, edge: tuple[Origin | None, Origin], severity: Severity, extra: str) -> None:
        user, old = edge
        assert old.backpropagated is not None
        line, name = self.reuses.get((user.site, old.site), (user.site.line, None)) if user else (None, None)
        if user and user.op in _FILLING:
            name = source.write_target(user.site.line) or name
        name = name or self._find_name(old) or (source.read_and_assigned(line) if line else None)
        what = names.quoted(name, "a tensor")
        evidence = (
            f"{what[0].upper()}{what[1:]} was computed at {old.site.line} in iteration {old.iteration}, and "
            f"backward() at {old.backpropagated.site.line} has already gone through its graph. Iteration "
            f"{self.run.iteration} "
            + (f"uses it again at {line}, still attached to that graph." if line else "goes through that graph again.")
        )
        again = {origin.site for origin in backward.fresh}
        listed = user and user.site in self.buffers and user.op not in _FILLING
        if user and line and (listed or any(origin.site in again for origin in backward.stale)):
            cause = self._carried(user, old, line, what)
        else:
            cause = self._not_carried(backward, user, old, what)
        explains = _CONSEQUENCES + (("no-optimizer", "frozen-batchnorm") if cause.code == "computed-once" else ())
        retained = _RETAIN if old.backpropagated.retained else ""
        message = f"{cause.message} {evidence}{extra}"
        self.add(replace(cause, message=message, fix=cause.fix + retained), severity, explains)

    def _find_name(self, old: Origin) -> str | None:
        found = names.visible(self.run.frames()[::-1])
        return next((name for name, value in found if self.run.lineage.peek(value) is old), None)

    def _carried(self, user: Origin, old: Origin, line: Line, what: str) -> Cause:
        """Explain an old tensor that each iteration passes on to the next, such as a state."""
        for detach in reversed(self.detaches):
            if (
                detach.made == old.tick
                and not detach.result.first_reader
                and (dropped := _dropped_at(detach.result.site))
            ):
                message = (
                    "The result of this detach() is never used. detach() returns a new tensor, and does not change "
                    "the one that it is called on."
                )
                return Cause("detach-dropped", dropped, message, f"Assign the detached tensor back to {what}.")
        if buffer := self.buffers.get(user.site):
            if user.op in _FILLING:
                message = (
                    "The same tensor is filled again in each iteration, so it stays attached to the graphs of all "
                    "earlier writes."
                )
                fix = f"Create {what} anew in each iteration, or detach it before you fill it again."
            else:
                message = "A list is never emptied, so each loss also depends on the results of earlier iterations."
                fix = "Empty the list after each update, or start a new one."
            return Cause("buffer-reused", buffer, message, fix)
        siblings = [
            d
            for d in self.detaches
            if d.iteration == old.iteration and d.result.first_graph_reader and d.result.site.by_user
        ]
        if siblings and old.weights and not _is_loss(user, old):
            nearest = min(siblings, key=lambda detach: (abs(detach.made - old.tick), -detach.result.tick))
            fix = f"Detach {what} here as well. Every tensor of the state has to be detached."
            return Cause("state-partly-detached", nearest.result.site.line, "Only part of the state is detached.", fix)
        if rare := self.fed_by.get(user.site):
            message = "The state is detached here, but not before every update."
            fix = f"Move this into the loop that calls backward(), so that {what} is detached each time."
            return Cause("state-not-detached", rare.apart_from(user.site)[0], message, fix)
        if _is_loss(user, old):
            fix = f"Reset {what} after each backward(). For a running total, add loss.item() to a separate variable."
            return Cause("state-not-detached", line, "Each loss is computed from the previous loss.", fix)
        blank = self.starts.get(user.site)
        start = _kept_at(blank) if blank and blank.by_user else None
        other = (start, "The state is initialised here, only once.") if start else None
        whole = re.sub(r"(\[\d+\])+`$", "`", what)  # `state[0]` is only the first tensor of `state`
        if find_shuffler(self.run, self.run.tape.calls):
            message = "The state is kept from one batch to the next, although the samples are shuffled and independent."
            fix = (
                f"Reset {whole} at the start of each batch. Detaching it would stop the error, but each sample would "
                "still start from another sample's state."
            )
            if start and start.function != "__init__":
                return Cause("state-not-detached", start, message, fix, (line, "The old state is used here."))
            return Cause("state-not-detached", line, message, fix, other)
        parts = what if whole == what else f"every tensor of {whole}"
        fix = (
            f"If each batch continues the previous one, detach {parts} once per update, before you use it again, or "
            "let tt.Stateful carry the state. If the batches are independent, reset it for each batch."
        )
        return Cause("state-not-detached", line, "The state is not detached between updates.", fix, other)

    def _not_carried(self, backward: Backward, user: Origin | None, old: Origin, what: str) -> Cause:
        """Explain an old tensor that was computed once, and is used in several backward passes."""
        assert old.backpropagated is not None
        if old.backpropagated.site is not backward.site:
            message = "Two backward passes share part of a graph, and the first one frees it."
            if (
                user
                and old.first_graph_reader
                and old.first_graph_reader is not user.site
                and old.backpropagated.updates < self.run.updates
            ):
                fix = (
                    f"If this loss should not train the model that computed {what}, detach it here. Otherwise compute "
                    "it again for the second loss."
                )
                return Cause("graph-shared", old.first_graph_reader.apart_from(user.site)[0], message, fix)
            fix = "Add the losses and call backward() once, or run the forward pass again for the second loss."
            return Cause("graph-shared", old.backpropagated.site.line, message, fix)
        weighted = [origin for origin in backward.stale if origin.own_weights and origin.tick <= old.tick]
        maker = max(weighted, key=lambda origin: origin.tick, default=old)
        weights = self.run.weights
        if any(weight.trained for weight in weights.among(old.weights)):
            fix = (
                f"The result depends on weights that are being trained ({weights.listed(old.weights)}). Compute it "
                "inside the loop, or under torch.no_grad() if it is meant to be a constant."
            )
        else:
            fix = "Compute it under torch.no_grad(), or wrap the module in tt.Frozen."
        message = "This line runs once, with gradients enabled, and its result is used in several backward passes."
        return Cause("computed-once", _own_line(maker.site, user, backward), message, fix)


def _own_line(site: Site, user: Origin | None, backward: Backward) -> Line:
    """The innermost line, outside modules if possible, that made the old tensor and has no part in the new graph."""
    shared = {line for origin in backward.fresh for line in origin.site.lines}
    lines = site.apart_from(user.site if user else backward.site)
    return next((line for line in reversed(lines) if not line.in_module and line not in shared), lines[0])


def _is_loss(user: Origin, old: Origin) -> bool:
    return old.scalar and user.op in ("add", "add_", "stack", "mul", "div")


def _kept_at(site: Site) -> Line:
    """The line that stores a new tensor. A function that only builds and returns the tensor is skipped."""
    building = (line for line in reversed(site.lines) if not source.in_factory_function(line))
    return next(building, site.line)


def _dropped_at(site: Site) -> Line | None:
    """The line that discards the result of a detach(), or None if the result is stored in a container."""
    line = next(
        (line for line in reversed(site.lines) if not isinstance(source.statement(line), ast.Return)), site.line
    )
    return None if source.adds_to_container(line) or not site.by_user else line
