"""Intercepts torch functions and backward passes, and hands them to the recorder."""

from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..._torch_private import BOOKKEEPING, DisableTorchFunction, functorch_active, is_tracing, mode_stack, sets_device
from .calls import UNSEEN, Call
from .functions import name_set
from .names import variables
from .recorder import Backward, Recorder
from .records import Crash
from .sites import Site
from .tensors import tensors

_IGNORED = name_set(
    "dim size numel stride ndimension nelement element_size data_ptr storage_offset untyped_storage get_device "
    "is_contiguous is_floating_point is_complex is_inference register_hook retain_grad has_names device __len__ "
    "__hash__ __repr__ __format__ __bool__ __index__ __dir__ __reduce_ex__ __deepcopy__ __setstate__ backward"
)
_PROPERTIES = frozenset({"data", "grad", "T", "mT", "real", "set data", "set grad", "set requires_grad"})


def _name(func: Any) -> str:
    """The name under which the log knows a function, or "" if it is of no interest."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = ("set " if name == "__set__" else "") + getattr(func.__self__, "__name__", "")
        return name if name in _PROPERTIES else ""
    return "" if name in _IGNORED or name == "grad" or name.startswith(BOOKKEEPING) else name


class Watcher(TorchFunctionMode):
    """Runs each torch function exactly once, with its own arguments, and changes no tensor.

    Even a mode that does nothing slows a small layer down, so the watcher leaves the stack of modes while it rests.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.log = recorder, recorder.log
        self.schedule, self.updates = recorder.schedule, recorder.updates
        self.paused = False  # whether code is running that is none of the user's, such as an `OnlineLearner`'s loop
        self.site: Site | None = None  # if set, all calls are given this site in place of the running one
        self._names: dict[Any, str] = {}
        self._installed = self._in_backward = False
        with mode_stack() as modes:
            self._below = list(modes)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.log.stretch is None:
            return func(*args, **kwargs)
        name = self._names.get(func)
        if name is None:
            name = self._names[func] = _name(func)
        if not name or self.paused or self.updates.stepping or _transformed():
            return func(*args, **kwargs)
        site = self.site or self.log.sites.here()
        call = self.guarded(self.recorder.begin, func, name, args, kwargs, site)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if call is not None:
                self.guarded(self.recorder.fail, call, args, kwargs, error)
            raise
        if call is not None:
            self.guarded(self.recorder.end, call, args, kwargs, result)
            if call.graph:
                self.updates.stop_if_due()
                if not self.schedule.left:  # the next iteration has begun
                    self.schedule.rest()
        return result

    def guarded(self, action: Callable[..., Any], *details: Any) -> Any:
        """Run the doctor's own code, hidden from `__torch_function__`. An exception is logged, and not raised."""
        try:
            with DisableTorchFunction():
                return action(*details)
        except Exception:
            self.log.note_fault()
            return None

    def sync(self) -> None:
        """Join or leave the stack of modes, as the schedule says. The script's own modes stay above this one."""
        wanted = self.log.stretch is not None and not self._in_backward
        if wanted == self._installed:
            return
        with mode_stack() as modes:
            if wanted:
                below = [mode for mode in modes if sets_device(mode) or mode in self._below]
                modes.insert(len(below), self)
            elif self in modes:
                modes.remove(self)
            else:  # a function that this mode intercepted is running, and torch will put the mode back
                return
        self._installed = wanted

    def note_crash(self, error: BaseException, frames: list[tuple[FrameType, int]]) -> None:
        """Log the exception that ended the run."""
        log, recorder, site = self.log, self.recorder, self.log.sites.build(frames)
        users = [item for item in frames if log.sites.owner(item[0]) == "user"]
        if not (recorder.failed and recorder.failed[0] == error.args):
            self._call_again(site, [frame for frame, _ in frames[frames.index(users[-1]) if users else 0 :]])
        failed = recorder.failed[1] if recorder.failed and recorder.failed[0] == error.args else None
        call, backward = (failed, None) if isinstance(failed, Call) else (UNSEEN, failed)
        log.crash = Crash(error, site, frames, users, call, backward)

    def _call_again(self, site: Site, frames: list[FrameType]) -> None:
        """If one of torch's layers or functions raised while the doctor rested, make it raise again on the record."""
        for frame in reversed(frames):
            code, found = frame.f_code, variables(frame)
            function = frame.f_globals.get(code.co_name) if frame.f_globals is vars(torch.nn.functional) else None
            if code.co_name == "forward" and type(found.get("self")).__module__.startswith("torch.nn.modules"):
                function = None if next(found["self"].children(), None) else type(found["self"]).forward
            if function is not None:
                self.site, self.paused, site.looked_up = site, False, True
                self.schedule.wake("crash")
                with self, suppress(Exception):
                    function(*(found[name] for name in code.co_varnames[: code.co_argcount]))
                self.paused = True
                return

    def differentiate(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run `Tensor.backward`, `autograd.backward` or `autograd.grad`."""
        if self._in_backward or _transformed():
            return original(*args, **kwargs)
        accumulates, site = original.__name__ == "backward", self.log.sites.here()
        backward = _arguments(site, accumulates, args, kwargs)
        if not backward.roots or (site.opaque and not accumulates):
            return original(*args, **kwargs)
        self.updates.stepping = 0  # a step that raised never reported its end
        self.updates.stop_if_due()
        recorded = self.guarded(self.recorder.begin_backward, backward)
        self._in_backward = True
        self.sync()
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            self.guarded(self.recorder.fail_backward, backward, recorded, error)
            raise
        else:
            if recorded and not accumulates and not backward.create_graph:
                self.guarded(self.recorder.derived, backward.roots, tensors([result]), site)
            self.guarded(self.recorder.end_backward, backward, recorded)
            return result
        finally:
            self._in_backward = False
            self.sync()


def _arguments(site: Site, accumulates: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Backward:
    order = ("tensors", "gradient") if accumulates else ("outputs", "inputs", "gradient")
    named = dict(zip((*order, "retain_graph", "create_graph"), args, strict=False)) | kwargs
    roots, inputs = tensors([named.get(order[0])]), tensors([named.get("inputs")])
    given = tensors(named.get(key) for key in ("gradient", "grad_tensors", "grad_outputs"))
    retained, create_graph = bool(named.get("retain_graph")), bool(named.get("create_graph"))
    return Backward(site, roots, given, inputs, "backward" if accumulates else "grad", retained, create_graph)


def _transformed() -> bool:
    """Whether a `torch.func` transform or a tracer is running. Tensors are then placeholders that we must not read."""
    return functorch_active() or is_tracing()
