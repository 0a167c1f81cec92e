"""`compile`, and the ``forward`` that it puts on a module."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar, overload

import torch
from torch import nn

from .._autograd.parts import SameForward
from .._memory.budget import parse_memory
from .._torch_private import MODULE_CALL, OWN_CALL, dynamo_callback, traced, transformed
from . import recurrent, runtime
from .functions import Swap, find, swap_in, swap_out
from .session import Options, Session, current

_Model = TypeVar("_Model", bound=Callable[..., Any])
MARK = "_throughtime_options"  # the attribute of a compiled module or function
_NO_MODEL: Any = object()
_OF_A_METHOD = {"__name__", "__qualname__", "__code__", "__func__", "__self__", "__globals__", "__closure__"}
_OF_A_METHOD |= {"__defaults__", "__kwdefaults__", "__annotations__"}
Found = tuple[list[Swap], list[str]]


@overload
def compile(model: _Model, *, memory: int | str | None = None) -> _Model: ...
@overload
def compile(*, memory: int | str | None = None) -> Callable[[_Model], _Model]: ...
def compile(model: Any = _NO_MODEL, *, memory: int | str | None = None) -> Any:
    """Speeds up the ``for`` loops over time that a model already has. The results stay the same.

    In each call, a few turns of a loop run as you wrote them, and one kernel runs the others, forward and backward.
    A loop for which that would not be safe runs as written. `explain` tells you which loops are compiled.

    Examples:
        >>> class Smooth(nn.Module):
        ...     def forward(self, x):
        ...         level, levels = 0, []
        ...         for t in range(len(x)):
        ...             level = 0.9 * level + 0.1 * x[t]
        ...             levels.append(level)
        ...         return torch.stack(levels)
        >>> model = tt.compile(Smooth())
        >>> model(torch.ones(200, 2))[-1]
        tensor([1.0000, 1.0000])

    Args:
        model: A module, a function or a method. The loops are those of its own code and of all code that it calls,
            except torch's. Leave it out to get a decorator, as in ``@tt.compile(memory="1GiB")``.
        memory: A limit on the memory that each loop keeps for its backward pass, in bytes or as text such as
            ``"256MiB"``. Turns are recomputed to stay under it. A loop over time that cannot be compiled is then an
            error.

    Returns:
        The same module, or a function that wraps the one given.

    Differences from the plain loop:
        - Random numbers have the same distribution, but are other numbers.
        - The compiled turns are one node of the graph. So it is an error to ask, after the call, for the gradient at
          one turn's output: with a hook, ``retain_grad()`` or ``torch.autograd.grad``.
        - Second derivatives raise an error with `memory`, and if a turn draws random numbers or has a hook or a custom
          Function.
        - A debugger stops only in the turns that run as written. After the loop, it may not show those variables
          of a turn that the function no longer reads.
        - Under autocast, the kernel computes in float32, and returns the dtypes that the plain loop would.
    """
    limit = parse_memory(memory)
    if model is _NO_MODEL:
        return functools.partial(compile, memory=limit)
    if isinstance(model, FunctionType | MethodType):
        return _compiled_function(model, limit)
    if not isinstance(model, nn.Module):
        what = (
            f"the class {model.__name__}. Pass an instance of it" if isinstance(model, type) else type(model).__name__
        )
        raise TypeError(f"tt.compile takes a module, a function or a method, but got {what}.")
    known = vars(model).get(MARK)
    options, found = Options(known.memory if known and limit is None else limit), find(model, runtime)
    layers = [module for module in model.modules() if recurrent.is_recurrent(module)]
    if limit is not None and not (layers or any(found)):
        raise ValueError(f"memory= limits the loops of a model, but no loop was found in {type(model).__name__}.")
    functions = {id(swap.function) for swap in found[0]}
    looping = [module for module in model.modules() if _defines(type(module), functions)]
    for module in {id(each): each for each in (*[model] * any(found), *looping, *layers)}.values():
        kind = _Call if hasattr(module, "__copy__") else Forward
        own = vars(module).get(kind.slot)
        kind(
            module, options, own.hidden if isinstance(own, Forward) else own, found if module is model else None
        ).install()
    vars(model)[MARK] = options
    return model


def _defines(kind: type, functions: set[int]) -> bool:
    methods = (each for base in kind.__mro__ for each in vars(base).values() if isinstance(each, FunctionType))
    return bool(functions) and any(id(inspect.unwrap(each)) in functions for each in methods)


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or dynamo_callback() is not None or traced() or transformed()


def _run(options: Options, found: Found, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call the function with its loops rewritten. Inside another compiled model, the limit of this one comes first."""
    outer = current.session
    if outer is not None and (options.memory is None or outer.options is options):
        session = outer
    else:
        session = _own_session(options, outer)
    for line in found[1]:
        session.report(line, None, "the source of its function cannot be found, or has changed", fault=True)
    swapped = swap_in(found[0])
    try:
        current.session = session
        result = function(*args, **kwargs)
    finally:
        current.session = outer
        swap_out(swapped)
    if outer is None:
        session.close()
    return result


def _compiled_function(function: Any, memory: int | None) -> Any:
    if isinstance(function, FunctionType) and function.__code__.co_filename == __file__:
        function, memory = vars(function)["__wrapped__"], memory or vars(function)[MARK].memory
    options, searches = Options(memory), dict[tuple[Any, ...], Found]()

    @functools.wraps(function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if _is_traced():
            return function(*args, **kwargs)
        given = enumerate((*args, *kwargs.values()))  # it also reaches loops through `self`, and what it gets to call
        roots = [each for at, each in given if callable(each) or (not at and hasattr(each, "__dict__"))]
        key = tuple([getattr(each, "__code__", None) or type(each) for each in roots])
        if key not in searches:
            searches[key] = find((function, *roots), runtime)
        return _run(options, searches[key], function, args, kwargs)

    vars(compiled)[MARK] = options
    return compiled


class Forward(SameForward):
    """Stands in a module's ``__dict__``, and looks like the method that it hides."""

    slot = "forward"

    def __init__(self, module: nn.Module, options: Options, hidden: Any, found: Found | None) -> None:
        self._module, self._options, self._found = module, options, found
        self.hidden = hidden  # the `forward` that another library has put on the module, if any
        self.is_of_class = hidden is None
        self.__module__, self.__doc__ = getattr(self.__wrapped__, "__module__", __name__), self.__wrapped__.__doc__

    def install(self) -> None:
        vars(self._module)["forward"] = self
        if self.hidden is None:
            vars(self._module)["__reduce_ex__"] = self.reduce_module

    def reduce_module(self, protocol: int) -> Any:
        """Gives a copy of the module its own ``forward``, which a shallow one would otherwise share."""
        reduced: Any = type(self._module).__reduce_ex__(self._module, protocol)
        state = reduced[2] if isinstance(reduced, tuple) and len(reduced) > 2 else None
        if not isinstance(state, dict) or state.get("forward") is not self:
            return reduced
        state = {name: each for name, each in state.items() if name not in ("forward", "__reduce_ex__")}
        return _compiled_module, (self._options, *reduced[:2]), state, *reduced[3:]

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank_forward, (type(self),), vars(self) | {"_found": None}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `inspect` finds its source, as ``torch.jit.script`` needs."""
        return MethodType if isinstance(vars(self).get("hidden"), MethodType | None) else Forward

    def _method(self, module: nn.Module) -> Any:
        return self.hidden or MethodType(type(module).forward, module)

    @property
    def __wrapped__(self) -> Any:
        return self._method(self._module)

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_A_METHOD:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if type(self) is MethodType:  # as torch 2.11 sees it
                return self.__func__(self.__self__, *args, **kwargs)
            if self.slot == "forward":
                own = type(self._module).forward
                return self.hidden(*args, **kwargs) if self.hidden else own(self._module, *args, **kwargs)
        module = self._module
        if "self" in (frame := sys._getframe(1)).f_code.co_varnames + frame.f_code.co_freevars:
            caller = frame.f_locals.get("self")  # a copy of the module's `__dict__`, as in DataParallel, has this too
            module = caller if type(caller) is type(module) and vars(caller).get(self.slot) is self else module
        method, session = self._method(module), current.session
        if _is_traced():
            return method(*args, **kwargs)
        if recurrent.is_recurrent(module):
            usual = self.is_of_class and len(args) + len(kwargs) <= 2 and kwargs.keys() <= {"input", "hx"}
            session = session if session and not self._options.memory else _own_session(self._options, session)
            return (usual and recurrent.run(module, session, *args, **kwargs)) or method(*args, **kwargs)
        if session is not None and session.options is self._options and not session.explains:
            return method(*args, **kwargs)
        if self._found is None:
            self._found = find(module, runtime)
        return _run(self._options, self._found, method, args, kwargs)


class _Call(Forward):
    """For a class with its own ``__copy__``, whose copies would share a ``forward``.

    Only a call of the module tells which of them is meant, so a direct call of its ``forward`` runs as written.
    """

    slot = OWN_CALL

    def install(self) -> None:
        vars(self._module).update({OWN_CALL: self, "_throughtime_call": self})  # a deep copy gets only the second

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.install()

    def _method(self, module: nn.Module) -> Any:
        return self.hidden or getattr(module, MODULE_CALL)


def _compiled_module(options: Options, make: Callable[..., nn.Module], args: tuple[Any, ...]) -> nn.Module:
    Forward(module := make(*args), options, None, None).install()
    return module


def _blank_forward(kind: type[Forward] = Forward) -> Forward:
    return object.__new__(kind)


def _own_session(options: Options, outer: Session | None) -> Session:
    return Session(options) if outer is None else Session(options, outer.explains, outer.reports)
