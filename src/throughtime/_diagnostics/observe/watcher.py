"""Intercepts torch functions and turns them into events."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..._torch_private import BOOKKEEPING, FOREACH, SET_GRAD_ENABLED, DisableTorchFunction, functorch_active, is_tracing
from . import names
from .graph import Backward
from .ops import DETACHING, Op, name_set
from .origins import Cut, Origin, PassRecord
from .run import Action, Run
from .sites import Site
from .tensors import tensors
from .updates import Updates
from .weights import norm

_IGNORED = name_set(
    "dim size numel stride ndimension nelement element_size data_ptr storage_offset untyped_storage get_device "
    "is_contiguous is_floating_point is_complex is_inference register_hook retain_grad has_names device __len__ "
    "__hash__ __repr__ __format__ __bool__ __index__ __dir__ __reduce_ex__ __deepcopy__ __setstate__"
)
_PROPERTIES = frozenset({"data", "grad", "T", "mT", "real", "set data", "set grad", "set requires_grad"})
_WRITING = frozenset({"__setitem__", "set data", "__iand__", "__ior__", "__ixor__", "__ipow__", "__idiv__"})
_NOT_WRITING = frozenset({"share_memory_", "detach_"})
_ALIASING = DETACHING | {"view", "view_as", "flatten", "t", "T", "__getitem__", "narrow"}
_CLEARING = frozenset({"zero_", f"{FOREACH}zero_"})
_SCALING = frozenset({"mul_", "div_", f"{FOREACH}mul_", f"{FOREACH}div_"})
_CLAMPING = frozenset({"clamp_", "clip_"})


def _name(func: Any) -> str:
    """The name under which checks know a function, or "" if it is of no interest."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = ("set " if name == "__set__" else "") + getattr(func.__self__, "__name__", "")
        return name if name in _PROPERTIES else ""
    if func is torch.autograd.grad:
        return "autograd.grad"
    return "" if name in _IGNORED or name.startswith(BOOKKEEPING) else name


class Watcher(TorchFunctionMode):
    """Runs each torch function exactly once, with its own arguments, and tells the checks. It changes no tensor."""

    def __init__(self, run: Run, updates: Updates) -> None:
        super().__init__()
        self.run, self.updates = run, updates
        self.paused = False
        self._names: dict[Any, str] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = self._names.get(func)
        if name is None:
            name = self._names[func] = _name(func)
        if name in ("backward", "autograd.grad") and not self.paused and not _transformed():
            return self._backward(func, name, args, kwargs)
        if not name or self.paused or self.updates.stepping or _transformed():
            return func(*args, **kwargs)
        op = self.guarded(self._begin, func, name, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if op is not None:
                self.guarded(self.run.notify, "on_op_error", op, error)
            raise
        if op is not None:
            self.guarded(self._end, op, result)
            if op.graph:
                self.updates.stop_if_due()
        elif name == "grad" and result is not None:
            self.guarded(self._note_gradient, args[0], result)
        return result

    def guarded(self, action: Callable[..., Any], *details: Any) -> Any:
        """Run the doctor's own code, hidden from `__torch_function__`. An exception is recorded, and not raised."""
        try:
            with DisableTorchFunction():
                return action(*details)
        except Exception:
            self.run.note_fault()
            return None

    def site(self) -> Site:
        return self.run.sites.at(sys._getframe(1))

    def rewrapped(self, name: str, given: object, result: torch.Tensor) -> None:
        """Record a call of a tensor constructor that `__torch_function__` does not see, such as `from_numpy`."""
        self._end(self._op(None, name, (given,), {}, self.site()), result)

    def _begin(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op | None:
        caller = sys._getframe(3)
        if name == "grad":
            weight = self.run.weights.table.get(args[0])
            if weight and caller.f_code.co_filename.endswith("clip_grad.py") and self._clips():
                self.run.notify("on_gradient", weight, "clip", self.run.sites.at(caller))
            return None
        if name == SET_GRAD_ENABLED:
            if args[0]:
                self.run.lineage.no_grad = None
            elif torch.is_grad_enabled():
                self.run.lineage.no_grad = self.run.sites.at(caller)
            return None
        site = self.run.sites.at(caller)
        if name in ("requires_grad_", "set requires_grad"):
            if isinstance(args[0], torch.nn.Parameter) and not [*args, *kwargs.values(), True][1]:
                self.run.lineage.tick += 1
                self.run.frozen.set(args[0], (site, self.run.lineage.tick))
            return None
        if name == "set grad":
            if weight := self.run.weights.table.get(args[0]):
                self.run.notify("on_gradient", weight, "clear" if args[1] is None else "write", site)
            return None
        if "clip_grad.py" not in site.torch_files:
            return self._op(func, name, args, kwargs, site)
        if name == "tensor" and self._clips():  # torch makes up a norm of 0 when it has no gradients
            self.run.notify("on_empty_clip", site)
        return None

    def _clips(self) -> bool:
        """Whether torch's clipping is running with a real limit. People pass a huge one just to measure the norm."""
        for frame in self.run.sites.frames(sys._getframe(4)):
            if not frame.f_code.co_filename.endswith("clip_grad.py"):
                break
            if {"max_norm", "clip_value"} & set(frame.f_code.co_varnames):
                found = names.variables(frame)
                return float(found.get("max_norm", found.get("clip_value", 0))) < 1e5
        return False

    def _note_gradient(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        lineage, weight = self.run.lineage, self.run.weights.table.get(parameter)
        self._note_forwarded_gradient(parameter)
        known = lineage.table.get(gradient)
        if weight and not (known and known.is_gradient):
            origin = lineage.new(self.site(), "grad")
            origin.alias, origin.is_gradient = weight, True
            lineage.table.set(gradient, origin)

    def _note_forwarded_gradient(self, leaf: torch.Tensor) -> None:
        """The script reads this leaf's gradient. If the leaf was detached from a graph, that cut is deliberate."""
        if origin := self.run.lineage.table.get(leaf):
            for cut in origin.marked(Cut):
                cut.site.gradient_forwarded = True

    def _op(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site) -> Op:
        lineage = self.run.lineage
        inputs = tensors((*args, *kwargs.values()))
        written = []
        if kwargs.get("out") is not None:
            written = tensors([kwargs["out"]])
        elif name in _WRITING or kwargs.get("inplace") or (name[-1] == "_" != name[-2] and name not in _NOT_WRITING):
            written = tensors(args[:1]) or inputs[:1]
        sources = [lineage.of(tensor, site) for tensor in inputs]
        call = None if site.opaque else self.run.tape.begin(func, name, args, kwargs, site, bool(written))
        if not site.looked_up:
            self.run.look_up(site)
        return Op(name, args, kwargs, site, inputs, sources, written, [], False, lineage.new(site, name), call)

    def _end(self, op: Op, result: Any) -> None:
        op.outputs = op.written or ([] if op.name == "tolist" else tensors([result]))
        for tensor in op.outputs if torch.is_grad_enabled() else ():
            op.graph = op.graph or tensor.grad_fn is not None
        unchanged = not op.written and op.name != "detach_" and op.inputs and result is op.inputs[0]
        if not (unchanged or self._touches_weights(op)):
            self.run.lineage.follow(op)
            self.run.tape.end(op.call, op.outputs, op.origin)
            self.run.notify("on_op", op)
        self.run.notify(op.name, op)

    def _touches_weights(self, op: Op) -> bool:
        """Report what an operation does to weights and their gradients. True if it writes to one."""
        run, wrote = self.run, False
        if op.graph and not op.written and not any(known and known.alias for known in op.sources):
            return False
        for index, (tensor, known) in enumerate(zip(op.inputs, op.sources, strict=True)):
            weight = known.alias if known and known.alias else run.weights.table.get(tensor)
            if weight is None:
                continue
            is_gradient = known is not None and known.is_gradient
            if op.written and any(tensor is target for target in op.written):
                wrote = True
                if is_gradient:
                    run.notify("on_gradient", weight, _action(op), op.site)
                elif weight.persistent or weight.gradients:
                    self.updates.written(weight, op)
                run.notify("on_op", op)
            elif index == 0 and op.name in _ALIASING and not op.graph:
                op.origin.alias, op.origin.is_gradient = weight, is_gradient
            elif is_gradient:
                run.notify("on_gradient", weight, "read", op.site)
        return wrote

    def _backward(self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.updates.stepping = 0  # a step that raised never reported its end
        self.updates.stop_if_due()
        backward = self.guarded(self._begin_backward, name, args, kwargs)
        if backward is None:
            return func(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.guarded(self.run.notify, "on_backward_error", backward, error)
            raise
        self.guarded(self._end_backward, backward)
        if not backward.accumulates and not backward.create_graph:
            self.guarded(self.run.lineage.cut_gradients, backward.site, backward.loss, tensors([result]))
        return result

    def _begin_backward(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Backward | None:
        run, site = self.run, self.site()
        if site.opaque and name != "backward":
            return None
        roots, create = tensors(args[:1]), bool(kwargs.get("create_graph"))
        given = tensors(kwargs.get(key) for key in ("gradient", "grad_tensors", "grad_outputs"))
        origins = [origin for root in roots if (origin := run.lineage.of(root, site))]
        loss = Origin(origins[0].site if origins else site, origins[0].op if origins else name, 0, run.iteration)
        for origin in origins:
            loss.weights |= origin.weights
            loss.reused_weights |= origin.reused_weights
            loss.inherit(origin.marks)
        record = PassRecord(site, run.iteration, run.updates, bool(kwargs.get("retain_graph")))
        backward = Backward(record, roots, given, name == "backward", create, loss)
        backward.walk(run.lineage.key)
        only = tensors([kwargs.get("inputs"), *args[1:2]])
        for leaf in only:
            self._note_forwarded_gradient(leaf)
        for leaf in only or backward.leaves:
            backward.weights |= run.lineage.bit(leaf) if leaf.is_leaf else 0
        outside = [gradient for _, gradient in backward.injected()] or [g for g in given if g.numel() > 1]
        backward.outside = norm(outside)
        run.weights.name(run.frames()[::-1])
        run.notify("on_backward", backward)
        return backward

    def _end_backward(self, backward: Backward) -> None:
        if backward.accumulates:
            for weight in self.run.weights.among(backward.weights):
                weight.gradients += weight.grad is not None
            self.updates.pending |= backward.weights
        self.run.notify("on_backward_done", backward)
        backward.mark_backpropagated()
        self.run.last_backward = self.run.lineage.tick
        if not backward.create_graph:
            self.run.lineage.iteration += 1
            self.run.tape.turn(self.run.iteration)


def _transformed() -> bool:
    """Whether a `torch.func` transform or a tracer is running. Tensors are then placeholders that we must not read."""
    return functorch_active() or is_tracing()


def _action(op: Op) -> Action:
    if op.name in _CLEARING or (op.name in ("fill_", "mul_") and len(op.inputs) == 1 and op.args[1:] == (0,)):
        return "clear"
    return "clip" if op.name in _CLAMPING else "scale" if op.name in _SCALING else "write"
