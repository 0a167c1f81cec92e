"""Hooks for the events that a `TorchFunctionMode` does not see, or that must be seen while the doctor rests."""

import functools
import inspect
import itertools
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ... import _torch_private as private
from ..._api.stateful import Stateful
from ..._online.learner import OnlineLearner
from . import source
from .calls import UNSEEN
from .records import Loader
from .sites import NOWHERE, Site
from .streams import Streams
from .tensors import WeakTable, tensors
from .watcher import Watcher

_ABSENT = object()
_quiet = threading.local()


@contextmanager
def unwatched() -> Iterator[None]:
    """Hide the doctor's own experiments from any other doctor that is still watching."""
    _quiet.on = True
    try:
        yield
    finally:
        _quiet.on = False


class Patches:
    """Installs the watcher and the hooks for the current thread. Closing `stack` removes them all."""

    def __init__(self, watcher: Watcher, stack: ExitStack) -> None:
        self.watcher, self.stack = watcher, stack
        self.log, self.tape, self.updates = watcher.log, watcher.log.tape, watcher.updates
        self._site = self.log.sites.here
        self.thread = threading.get_ident()
        self.hooks: list[Any] = []
        self.batches: WeakTable[tuple[Site, int]] = WeakTable()  # for a loader's iterator, how many batches are left
        self.streams = Streams(self.log)

    def install(self) -> None:
        self._hook_optimizers()
        self.stack.callback(self._unhook_optimizers)
        for owner, name in ((torch.Tensor, "backward"), (torch.autograd, "backward"), (torch.autograd, "grad")):
            self._around(owner, name, lambda run, *args, **kwargs: self.watcher.differentiate(run, args, kwargs))
        for name in ("__init__", "learn", "predict", "update"):
            self._around(OnlineLearner, name, self._unwatched_learner)
        for name in ("forward", "step"):
            self._around(Stateful, name, self._stream)
        for layer in (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention):
            self._around(layer, "__call__", self._unwatched_inference)
        for block, name in ((torch.no_grad, "__enter__"), (torch.inference_mode, "__enter__")):
            self._around(block, name, self._without_gradients)
        self._around(torch.set_grad_enabled, "__init__", self._without_gradients)
        self._around(warnings, "showwarning", self._relocate)
        self._around(torch.utils, "swap_tensors", self._swap)
        self._around(private.LoaderIterator, "__next__", self._next_batch)
        self._after(Optimizer, "add_param_group", self._optimizer)
        self._after(LRScheduler, "step", lambda _, scheduler, *__: self.updates.schedule(scheduler, self._site()))
        self._after(nn.Parameter, "__new__", self._parameter)
        self._after(type(torch.autograd.Variable), "__call__", functools.partial(self._wrapped, "Variable"))
        self._after(torch, "from_numpy", functools.partial(self._wrapped, "from_numpy"))
        self._after(nn.Module, "__init__", self._created)
        self._after(Stateful, "__setattr__", self._assigned)
        self._after(nn.Module, "train", self._mode)
        self._after(DataLoader, "__init__", self._created)
        self._after(DataLoader, "__iter__", self._epoch)
        self._after(torch.autocast, "__enter__", lambda *_: self.tape.autocasts.append(self.tape.mark(self._site())))
        self._after(torch.autocast, "__exit__", lambda *_: self.tape.autocasts and self.tape.autocasts.pop())
        self.stack.callback(self._stop)
        self.watcher.sync()

    def _stop(self) -> None:
        self.log.stretch, self.watcher.paused = None, True
        self.watcher.sync()
        self.streams.left.clear()

    def _hook_optimizers(self) -> None:
        self.hooks = [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]

    def _unhook_optimizers(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def _active(self) -> bool:
        if torch.compiler.is_compiling() or self.watcher.paused:
            return False
        return threading.get_ident() == self.thread and not getattr(_quiet, "on", False)

    def _around(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        """Until the stack is closed, call `handler(original, *args, **kwargs)` in place of `owner.name`."""
        own, original = vars(owner).get(name, _ABSENT), inspect.getattr_static(owner, name)
        static = isinstance(original, staticmethod)
        original = original.__func__ if static else original

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs) if self._active() else original(*args, **kwargs)

        setattr(owner, name, staticmethod(wrapper) if static else wrapper)
        self.stack.callback(lambda: delattr(owner, name) if own is _ABSENT else setattr(owner, name, own))

    def _after(self, owner: Any, name: str, listener: Callable[..., object]) -> None:
        """Call `listener(result, *args)` after each call of `owner.name`."""

        def handler(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self.watcher.guarded(listener, result, *args)
            return result

        self._around(owner, name, handler)

    def _wake(self, why: str, site: Site) -> None:
        """Other code may follow, so record it if the schedule agrees."""
        if not site.hidden and not self.updates.stepping and self.watcher.schedule.due((why, site)):
            self.watcher.schedule.wake((why, site))
        self.watcher.sync()

    def _optimizer(self, result: None, optimizer: Optimizer, *_: Any) -> None:
        self.updates.register(optimizer, site := self._site())
        if self.watcher.schedule.due(("optimizer", site)):
            self.watcher.schedule.open(("optimizer", site))
            self.watcher.sync()

    def _created(self, result: None, made: object, *_: Any) -> None:
        self.log.weights.created.set(made, self.tape.mark(self._site()))

    def _parameter(self, result: Any, kind: type, data: Any = None, *_: Any) -> None:
        self._created(None, result)
        if isinstance(data, torch.Tensor) and data.grad_fn is not None:
            self._wrapped("nn.Parameter", result, data)

    def _wrapped(self, name: str, result: torch.Tensor, *args: Any) -> None:
        """Record the call of a tensor constructor that `__torch_function__` does not see."""
        recorder, given = self.watcher.recorder, tuple(tensors(args[-1:]))
        if self.log.stretch and (call := recorder.begin(torch.clone, name, given, {}, self._site())):
            recorder.end(call, given, {}, result)

    def _mode(self, result: Any, module: nn.Module, *_: Any) -> None:
        weights, site = self.log.weights, self._site()
        weights.switched.set(module, self.tape.mark(site))
        self.watcher.recorder.scopes.clear()
        for weight in filter(None, map(weights.table.get, private.parameters_of(module).values())):
            weight.evaluating = not module.training
        if sys._getframe(4).f_code is not inspect.unwrap(nn.Module.train).__code__:  # not for each submodule
            self._wake("mode", site)

    def _without_gradients(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2).f_code.co_filename
        if not self.updates.stepping and (self.log.sites.owner(caller) == "user" or caller.endswith("_contextlib.py")):
            self._wake("block", self._site())
        if isinstance(args[0], torch.inference_mode):
            self.tape.block = self._site()
        return original(*args, **kwargs)

    def _epoch(self, iterator: Any, loader: DataLoader[Any]) -> None:
        site, made = self._site(), self.log.weights.created.get(loader)
        shuffled = isinstance(loader.sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        items = source.last_line(getattr(type(loader.dataset), "__getitem__", None))
        items = items if items and self.log.sites.owner(items.file) == "user" else NOWHERE
        if site.line not in self.log.loaders and loader.batch_size and hasattr(loader.dataset, "__getitem__"):
            self.batches.set(iterator, (site, len(loader)))
        self.log.loaders[site.line] = Loader(made or UNSEEN, shuffled, items)
        self._wake("epoch", site)

    def _next_batch(self, original: Any, iterator: Any) -> Any:
        """Record the last batch of a loader's first epoch, which may be smaller than the others."""
        if found := self.batches.get(iterator):
            self.batches.set(iterator, (found[0], found[1] - 1))
            if found[1] == 1:
                self._wake("last batch", found[0])
        self.watcher.sync()
        return original(iterator)

    def _stream(self, original: Any, rnn: Stateful, *args: Any, **kwargs: Any) -> Any:
        if self.log.stretch is None:
            self.streams.left.clear()
            return original(rnn, *args, **kwargs)
        step, closure = original.__name__ == "step", self.updates.closure
        self.watcher.guarded(self.streams.before, rnn, self._site(), step, closure, args, kwargs)
        result = original(rnn, *args, **kwargs)
        self.streams.after(rnn, training=torch.is_grad_enabled() and not closure)
        return result

    def _assigned(self, result: None, rnn: Stateful, name: str, state: Any) -> None:
        if name == "state" and rnn.window is not None and self.log.stretch is not None:
            self.streams.assigned(rnn, self._site(), state)

    def _relocate(
        self, original: Any, message: Any, category: type, filename: str, lineno: int, *rest: Any, **named: Any
    ) -> None:
        """Make warnings cite the script's line. torch cites the frame that called it, which is now the doctor's."""
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        cited = [i for i, each in enumerate(frames) if (each.f_code.co_filename, each.f_lineno) == (filename, lineno)]
        if cited and self.log.sites.owner(filename) == "doctor":
            outer = [frame for frame in frames[cited[-1] :] if self.log.sites.owner(frame) != "doctor"]
            caller = outer[2] if outer[0].f_code.co_name == "handle_torch_function" else outer[0]
            filename, lineno = caller.f_code.co_filename, caller.f_lineno
        original(message, category, filename, lineno, *rest, **named)

    def _swap(self, original: Any, t1: torch.Tensor, t2: torch.Tensor) -> None:
        """Drop our weak references to two tensors before `swap_tensors`, which raises an error if there are any."""
        self.log.weights.release(t1, t2)
        for tensor in (t1, t2):
            for table in self.log.tables():
                table.discard(tensor)
        original(t1, t2)

    def _unwatched_inference(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Run attention layers unwatched in evaluation.

        Under any `TorchFunctionMode` they avoid their fused kernels, which would change the script's results.
        """
        learns = module.training or (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))
        if learns or private.current_mode() is not self.watcher:
            return original(module, *args, **kwargs)
        with private.without_mode():
            return original(module, *args, **kwargs)

    def _unwatched_learner(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an `OnlineLearner` unwatched.

        Its training loop is not the user's code, and our optimizer hooks would stop it from using its compiled loop.
        """
        try:
            self.watcher.paused = True
            self._unhook_optimizers()
            return original(*args, **kwargs)
        finally:
            self._unhook_optimizers()
            self._hook_optimizers()
            self.watcher.paused = False

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._active():
            return None
        updates, guarded = self.updates, self.watcher.guarded
        updates.stepping += 1
        if updates.stepping > 1:  # one optimizer wraps another
            return None
        updates.stop_if_due()
        site = self._site()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            guarded(updates.begin, optimizer, site)
            return None
        evaluations = itertools.count(1)

        def watched() -> Any:  # Lightning and L-BFGS run the forward and backward pass inside step()
            depth, updates.stepping, updates.closure = updates.stepping, 0, next(evaluations)
            loss = closure()
            updates.stepping, updates.closure = depth, 0
            guarded(updates.begin, optimizer, site)
            return loss

        return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": watched})

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._active():
            return
        schedule = self.watcher.schedule
        self.updates.stepping = max(self.updates.stepping - 1, 0)
        if not self.updates.stepping:
            self.watcher.guarded(self.updates.end)
            if self.log.stretch is not None and not schedule.left:
                schedule.rest()
            self.watcher.sync()
