"""Hooks for the few events that a `TorchFunctionMode` does not see, such as optimizer steps and `Module.train()`."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ..._online.learner import OnlineLearner
from ..._recurrence.stateful import Stateful
from ..._torch_private import current_mode, mode_count, pop_mode, push_mode, without_mode
from . import names
from .run import Loader
from .sites import Line
from .tensors import WeakTable
from .watcher import Watcher

_ABSENT = object()


class Patches:
    """Installs the watcher and the hooks for the current thread. Closing `stack` removes them all."""

    def __init__(self, watcher: Watcher, stack: ExitStack) -> None:
        self.watcher, self.run, self.updates, self.stack = watcher, watcher.run, watcher.updates, stack
        self.thread = threading.get_ident()
        self.autocasts = 0
        self.hooks: list[Any] = []

    def install(self) -> None:
        self._hook_optimizers()
        self.stack.callback(self._unhook_optimizers)
        for name in ("__init__", "learn", "predict", "update"):
            self._replace(OnlineLearner, name, self._unwatched_learner)
        self._after(Optimizer, "add_param_group", self._optimizer)
        self._after(nn.Parameter, "__new__", self._parameter)
        self._after(type(torch.autograd.Variable), "__call__", self._variable)
        self._after(nn.Module, "__init__", self._module)
        self._after(nn.Module, "train", self._mode)
        self._after(torch, "from_numpy", self._array)
        self._after(DataLoader, "__init__", self._module)
        self._after(DataLoader, "__iter__", self._loader)
        for name in ("forward", "step"):
            self._replace(Stateful, name, self._stream)
        self._after(torch.autocast, "__enter__", self._enter_autocast)
        self._after(torch.autocast, "__exit__", self._exit_autocast)
        self._after(torch.inference_mode, "__enter__", self._enter_inference)
        self._replace(warnings, "showwarning", self._relocate)
        self._replace(torch.utils, "swap_tensors", self._swap)
        for layer in (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention):
            self._replace(layer, "__call__", self._unwatched_inference)
        self.watcher.__enter__()
        self.stack.callback(self._remove_watcher)

    def _hook_optimizers(self) -> None:
        self.hooks = [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]

    def _unhook_optimizers(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def _remove_watcher(self) -> None:
        # The script may have left modes of its own above ours.
        modes = [pop_mode() for _ in range(mode_count())]
        for mode in reversed(modes):
            if mode is not self.watcher:
                push_mode(mode)
        self.watcher.paused = True

    def _active(self) -> bool:
        return not torch.compiler.is_compiling() and not self.watcher.paused and threading.get_ident() == self.thread

    def _replace(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        """Replace the function `owner.name` by `wrap(function)`, until the stack is closed."""
        own, original = vars(owner).get(name, _ABSENT), inspect.getattr_static(owner, name)
        static = isinstance(original, staticmethod)
        original = original.__func__ if static else original
        wrapper = functools.wraps(original)(wrap(original))
        setattr(owner, name, staticmethod(wrapper) if static else wrapper)
        self.stack.callback(lambda: delattr(owner, name) if own is _ABSENT else setattr(owner, name, own))

    def _after(self, owner: Any, name: str, listener: Callable[..., None]) -> None:
        """Call `listener(result, *args)` after each call of `owner.name`."""

        def wrap(original: Any) -> Any:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if self._active():
                    self.watcher.guarded(listener, result, *args)
                return result

            return wrapper

        self._replace(owner, name, wrap)

    def _optimizer(self, result: None, optimizer: Optimizer, *_: Any) -> None:
        self.updates.register(optimizer, self.watcher.site())

    def _parameter(self, result: Any, kind: type, data: Any = None, *_: Any) -> None:
        site = self.watcher.site()
        self.run.weights.created.set(result, (site, self.run.lineage.tick))
        if isinstance(data, torch.Tensor) and data.grad_fn is not None and self.run.lineage.of(data, site).weights:  # type: ignore[union-attr]
            self.watcher.rewrapped("nn.Parameter", data, result)

    def _module(self, result: None, module: object, *_: Any) -> None:
        self.run.weights.created.set(module, (self.watcher.site(), self.run.lineage.tick))

    def _variable(self, result: Any, kind: type, data: Any = None, *_: Any) -> None:
        if isinstance(data, torch.Tensor):
            self.watcher.rewrapped("Variable", data, result)

    def _array(self, result: torch.Tensor, *_: Any) -> None:
        self.watcher.rewrapped("from_numpy", None, result)

    def _loader(self, result: Any, loader: DataLoader[Any]) -> None:
        made = self.run.weights.created.get(loader)
        shuffled = isinstance(loader.sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        code = getattr(getattr(type(loader.dataset), "__getitem__", None), "__code__", None)
        items = None
        if code and self.run.sites.owner(code.co_filename) == "user":
            items = Line(code.co_filename, max(number or 0 for *_, number in code.co_lines()), code.co_name)
        self.run.loaders[self.watcher.site().line] = Loader(made[0].line if made else None, shuffled, items)

    def _stream(self, original: Any) -> Any:
        def wrapper(rnn: Stateful, *args: Any, **kwargs: Any) -> Any:
            if not self._active():
                return original(rnn, *args, **kwargs)
            site, starts = self.watcher.site(), kwargs.get("starts", args[1] if len(args) > 1 else None)
            self.watcher.guarded(
                self.run.notify, "on_stream", rnn, "call" if starts is None else "call with starts", site
            )
            result = original(rnn, *args, **kwargs)
            self.watcher.guarded(self.run.notify, "on_stream", rnn, "return", site)
            return result

        return wrapper

    def _mode(self, result: Any, module: nn.Module, *_: Any) -> None:
        self.run.lineage.tick += 1
        self.run.last_mode = site = self.watcher.site()
        self.run.modes.set(module, (site, self.run.lineage.tick))

    def _enter_autocast(self, *_: Any) -> None:
        self.autocasts += 1
        if self.autocasts == 1:
            self.run.autocast = self.watcher.site().line
            caller = sys._getframe(3)
            if caller.f_code.co_name == "decorate_autocast":
                code = getattr(inspect.unwrap(names.variables(caller)["func"]), "__code__", None)
                self.run.autocast = Line(code.co_filename, code.co_firstlineno) if code else self.run.autocast

    def _exit_autocast(self, *_: Any) -> None:
        self.autocasts = max(self.autocasts - 1, 0)
        if not self.autocasts:
            self.run.autocast = None

    def _enter_inference(self, *_: Any) -> None:
        self.run.lineage.no_grad = self.watcher.site()

    def _relocate(self, original: Any) -> Any:
        """Make warnings cite the script's line. torch cites the frame that called it, which is now the watcher's."""
        ours = Watcher.__torch_function__.__code__

        def wrapper(message: Any, category: type, filename: str, lineno: int, *rest: Any, **kwargs: Any) -> None:
            if self.run.experimenting:  # the script has had this warning from the call that is being replayed
                return
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
            codes = [frame.f_code for frame in frames]
            if filename == ours.co_filename and ours in codes:
                outer = frames[codes.index(ours) + 1 :]
                caller = outer[2] if outer[0].f_code.co_name == "handle_torch_function" else outer[0]
                filename, lineno = caller.f_code.co_filename, caller.f_lineno
            original(message, category, filename, lineno, *rest, **kwargs)

        return wrapper

    def _swap(self, original: Any) -> Any:
        """Drop our weak references to two tensors before `swap_tensors`, which raises an error if there are any."""

        def wrapper(t1: torch.Tensor, t2: torch.Tensor) -> None:
            for weight in self.run.weights.all:
                if weight.tensor() is t1 or weight.tensor() is t2:
                    weight.forget()
            WeakTable.discard_everywhere(t1, t2)
            original(t1, t2)

        return wrapper

    def _unwatched_inference(self, original: Any) -> Any:
        """Run attention layers unwatched in evaluation.

        Under any `TorchFunctionMode` they avoid their fused kernels, which would change the script's results.
        """

        def wrapper(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            learns = module.training or (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))
            if not self._active() or learns or current_mode() is not self.watcher:
                return original(module, *args, **kwargs)
            with without_mode():
                return original(module, *args, **kwargs)

        return wrapper

    def _unwatched_learner(self, original: Any) -> Any:
        """Run an `OnlineLearner` unwatched.

        Its training loop is not the user's code, and our optimizer hooks would stop it from using its compiled loop.
        """

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self._active():
                return original(*args, **kwargs)
            try:
                self.watcher.paused = True
                self._unhook_optimizers()
                return original(*args, **kwargs)
            finally:
                self._unhook_optimizers()
                self._hook_optimizers()
                self.watcher.paused = False

        return wrapper

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._active():
            return None
        updates, guarded = self.updates, self.watcher.guarded
        updates.stepping += 1
        if updates.stepping > 1:  # one optimizer wraps another
            return None
        updates.stop_if_due()
        site = self.watcher.site()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            guarded(updates.begin, optimizer, site)
            return None

        evaluations = itertools.count(1)

        def watched() -> Any:  # Lightning and L-BFGS run the forward and backward pass inside step()
            guarded(self.run.notify, "on_closure", next(evaluations))
            depth, updates.stepping = updates.stepping, 0
            loss = closure()
            updates.stepping = depth
            guarded(updates.begin, optimizer, site)
            return loss

        return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": watched})

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._active():
            self.updates.stepping = max(self.updates.stepping - 1, 0)
            if not self.updates.stepping:
                self.watcher.guarded(self.updates.end, optimizer)
                self.watcher.guarded(self.run.notify, "on_closure", 0)
