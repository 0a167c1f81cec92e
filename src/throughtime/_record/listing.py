"""What one real call of a user's function did: the lines that it ran, and its ATen operations.

This is taken in every call of a compiled cell, so it is much lighter than a `Recording`. Its `key` says which program
computes the same. Its `tensors` and `numbers` are left out of the key: they are that program's operands.
"""

import copy
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import filterfalse
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .._autograd.attach import unique
from .._autograd.capture_mode import OUTER, address
from .._autograd.graph import unpacking
from .._autograd.pull_guards import on_copies
from .._autograd.saved import KEEPING
from .._autograd.walk import upstream
from .._nest import Nest, leaves, structure
from .._torch_private import (
    DisableTorchFunction,
    OperationMode,
    asked_edges,
    backward_pass_id,
    cotangent_forms,
    kernel_of,
    schema_of,
    sequence_nr,
    sequence_nr_of,
    tensor_hooks_of,
)
from .draws import Draws
from .lines import Following, Path, as_key
from .recording import FORWARD, READING_OPS, Given, Section, name_of, with_known_zero, written_by
from .self_contained import signature_of
from .trial import Irreversible

Numbers = dict[Section, list[float]]

_aten = torch.ops.aten
_DETACH, _CLONE, _LITERAL = _aten.detach.default, _aten.clone.default, _aten.lift_fresh.default
_BOUNDS = _aten.min.default, _aten.max.default
_NUMERIC = {"Tensor", "number", "float", "Optional[Tensor]", "Optional[number]", "Optional[float]"}
_PLAIN = (int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class Call(NamedTuple):
    """Which of a step's calls of the user's functions."""

    cell: int  # counted in the order in which the cells run
    kind: Literal["init", "opening", "continuing"]  # of its `init`, of the cell with None, or of the cell with a state


class Calls:
    """Names the calls of one step."""

    def __init__(self) -> None:
        self._cells: dict[int, int] = {}

    def of(self, layer: Any, args: Sequence[Nest]) -> Call:
        cell = self._cells.setdefault(id(layer.modules), len(self._cells))  # copies of a layer share that list
        return Call(cell, "init" if len(args) == 1 else "opening" if args[1] is None else "continuing")


class _Kind(NamedTuple):
    """What must be known of an operation in order to list it."""

    run: Callable[..., Any]
    draws: bool
    reads: bool  # whether it hands a value to Python
    sizes_by_data: bool
    may_write: bool
    numeric: frozenset[int | str]  # the arguments in which a number is a value, and not a size or an axis


_kinds: dict[int, _Kind] = {}  # by id, because hashing an operation runs Python


def _kind_of(func: Any) -> _Kind:
    if id(func) not in _kinds:
        numeric = [(i, each.name) for i, each in enumerate(schema_of(func).arguments) if str(each.type) in _NUMERIC]
        _kinds[id(func)] = _Kind(
            kernel_of(func),
            torch.Tag.nondeterministic_seeded in func.tags,
            name_of(func) in READING_OPS,
            torch.Tag.dynamic_output_shape in func.tags,
            schema_of(func).is_mutable or name_of(func).endswith("batch_norm"),
            frozenset(place for both in numeric for place in both),
        )
    return _kinds[id(func)]


def number_places(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int | str]:
    """The positions and names of the arguments that a listing counts among its `numbers`."""
    numeric = _kind_of(func).numeric
    named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return [place for place, value in named if place in numeric and (_is_number(value) or type(value) is Given)]


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


class _Log(OperationMode):
    """Notes the operations as they run. All other work waits until the step is over."""

    def __init__(self, draws: Draws | None) -> None:
        super().__init__()
        self.draws, self.pass_id, self.asked = draws, backward_pass_id(), list[tuple[Any, int]]()
        self.entries: list[tuple[Any, _Kind, Sequence[Any], dict[str, Any], Any, bool]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kind, kwargs = _kinds.get(id(func)) or _kind_of(func), kwargs or {}
        with DisableTorchFunction():
            if backward_pass_id() > self.pass_id:
                self.pass_id = backward_pass_id()
                self.asked += asked_edges()
            result = self.draws.run(func, args, kwargs) if kind.draws and self.draws else kind.run(*args, **kwargs)
        self.entries.append((func, kind, args, kwargs, result, torch.is_grad_enabled()))
        return result


class _BackwardLog(_Log):
    """For backward code that runs on made-up gradients. It must change nothing that the real backward pass reads."""

    def __init__(self, cotangents: Sequence[Tensor]) -> None:
        super().__init__(Draws())
        self.own = set(map(address, cotangents))

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        func, args, kwargs = with_known_zero(func, args, kwargs or {})
        written = leaves(written_by(func, args, kwargs)) if _kind_of(func).may_write else ()
        if not self.own.issuperset(map(address, written)):
            raise Irreversible(f"its backward pass writes to a tensor that it did not make: {name_of(func)}")
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.own |= set(map(address, leaves(result))) - set(map(address, leaves(list(args))))
        return result


class Listing:
    """Calls ``fn(*args)`` and lists what it does. `draws`, if given, runs its random operations.

    Attributes:
        result: What `fn` returned.
        key: Equal for calls that ran the same lines, and the same operations on operands of the same kinds.
        tensors: Those that it used and was not given, such as weights, in the order of their first use.
        written: Those of them that it wrote to.
        overwritten: The storages of all tensors that it wrote to.
        operations: Its operations as they ran, each with its kind, arguments, result and gradient mode.
        asked: The nodes and output numbers at which its own backward passes have asked for the gradient.
        literals: The positions in `tensors` of those that it made from Python values, each with its section.
        numbers: The Python numbers that its operations got.
        outcomes: The truth of each value that it read into Python.
    """

    def __init__(self, fn: Callable[..., Nest], args: Sequence[Nest], draws: Draws | None = None) -> None:
        self.fn, self.args = fn, args
        self.tensors: list[Tensor] = []
        self.literals: dict[int, Section] = {}
        self.numbers: Numbers = {}
        self.outcomes: list[bool] = []
        self.path: Path = []
        self.draws = False
        self._seen = leaves(args)  # kept alive, so that no other tensor gets one of their ids
        self._tokens = {id(tensor): token for token, tensor in enumerate(self._seen)}
        self._sources: dict[int, Tensor] = {}  # of detached tensors
        self._bounds: set[int] = set()
        self._backward_key: Hashable = None
        self._rechecks = self._all_nodes = False
        self._formulas: Numbers | None = None
        self.formula_ops: list[Hashable] = []  # set by `formulas`. Torch leaves out a product with 1, for example
        with DisableTorchFunction():
            given = structure(args)

        log, first = _Log(draws), sequence_nr()
        with log, Following(self.path):
            self.result = fn(*args)
        self.nodes = range(first, sequence_nr())  # the numbers of its autograd nodes
        with DisableTorchFunction():
            ops = self._listed(log, FORWARD, self.numbers)
            outputs = structure(self.result), *map(self._wiring, leaves(self.result))
            hooked = tuple([self._tokens.get(id(tensor)) for tensor in self._seen if tensor_hooks_of(tensor)])
            self.key = given, ops, outputs, hooked, as_key(self.path), tuple(map(meta_of, self.tensors))
            self.overwritten = storages = _overwritten(log)
            self.written = [tensor for tensor in self.tensors if address(tensor) in storages] if storages else []
        self.size, self.operations, self.asked = len(ops), log.entries, log.asked
        self._forward = len(self._tokens), len(self.tensors), len(self._seen)  # before the backward code adds to them

    def token_of(self, tensor: Tensor) -> int | None:
        """The number under which `key` knows the tensor, or None if the call has not met it."""
        while id(tensor) in self._sources:
            tensor = self._sources[id(tensor)]
        return self._tokens.get(id(tensor))

    def backward_key(self, all_nodes: bool, known: dict[Hashable, Any] | None = None) -> Hashable:
        """Run the backward code of the user's own, in hooks and custom Functions, and list that too.

        It may use numbers and tensors that the forward pass never shows. It gets ones for gradients, and its results
        are dropped. Without `all_nodes`, only the code that leads to the result runs. `known` holds the findings for
        self-contained code in calls with this `key`.
        """
        if self._backward_key is not None:
            return self._backward_key
        self._all_nodes, before = all_nodes, (len(self.tensors), len(self.outcomes))
        signature = self._signature()
        if known is not None and signature in known:
            self._backward_key, numbers = known[signature]
        else:
            self._backward_key = self._list_backward(numbers := {})
            self._rechecks = signature is None or before != (len(self.tensors), len(self.outcomes))
            if known is not None and not self._rechecks:
                known.clear()
                known[signature] = self._backward_key, numbers
        self.numbers |= numbers
        return self._backward_key

    def _signature(self) -> Hashable:
        with DisableTorchFunction():
            nodes = [node for node in self._nodes(self._all_nodes) if isinstance(node, BackwardCFunction)]
            found = tuple([signature_of(node) for node in nodes])
            return None if None in found or self._hooks() else found

    def backward_holds(self) -> bool:
        """Whether the user's backward code still does what `backward_key` saw."""
        if not self._rechecks:
            return True
        again, numbers = copy.copy(self), {FORWARD: self.numbers[FORWARD]} if FORWARD in self.numbers else {}
        again._tokens = dict(itertools.islice(self._tokens.items(), self._forward[0]))
        again.tensors, again._seen = self.tensors[: self._forward[1]], self._seen[: self._forward[2]]
        again.literals, again.outcomes, again._sources = {}, [], dict(self._sources)
        same = again._list_backward(numbers) == self._backward_key and numbers == self.numbers
        return same and all(a is b or torch.equal(a, b) for a, b in zip(again.tensors, self.tensors, strict=True))

    def _list_backward(self, numbers: Numbers) -> Hashable:
        path: Path = []
        known, parts = len(self.tensors), []
        with DisableTorchFunction(), torch.no_grad(), unpacking():
            for section, call, cotangents in list(self._backward_calls(users=True)):
                self._adopt(cotangents)
                contexts = [call.__self__] if section[0] == "node" else []  # type: ignore[attr-defined]
                with on_copies(contexts, tensors=False), _BackwardLog(cotangents) as log, Following(path):
                    found = call(*cotangents)
                parts.append((self._listed(log, section, numbers), self._wired(found)))
            return *parts, as_key(path), *map(meta_of, self.tensors[known:])

    def formulas(self) -> Numbers:
        """The numbers in torch's own part of the backward pass. They follow from those of the forward pass."""
        if self._formulas is None:
            found: Numbers = {}
            with DisableTorchFunction(), torch.no_grad(), unpacking():
                for section, call, cotangents in self._backward_calls(users=False):
                    with _Log(None) as log:
                        gradients = call(*cotangents)
                    self.formula_ops.append(_flow(log, gradients))
                    for func, _, args, kwargs, _, _ in log.entries:
                        for place in number_places(func, args, kwargs):
                            found.setdefault(section, []).append(kwargs[place] if type(place) is str else args[place])
            self._formulas = found
        return self._formulas

    def has_backward_code(self) -> bool:
        return self._signature() != ()

    def _backward_calls(self, users: bool) -> Iterator[tuple[Section, Callable[..., Any], list[Tensor]]]:
        """The parts of the backward pass that are the user's, or those that are torch's, each with its arguments."""
        for node in self._nodes(self._all_nodes or not users):
            if isinstance(node, BackwardCFunction) is users:
                ones = [torch.ones(shape, dtype=dtype, device=device) for shape, dtype, device in cotangent_forms(node)]
                yield ("node", sequence_nr_of(node) - self.nodes.start), node.apply if users else node, ones
        for order, (_, hook, tensor) in enumerate(self._hooks() if users else ()):
            yield ("hook", order), hook, [torch.ones_like(tensor)]

    def _hooks(self) -> list[tuple[int, Any, Tensor]]:
        """The hooks on the tensors that the call has made, in the order in which they were registered."""
        hooked = unique(filter(tensor_hooks_of, self._seen))
        found: list[Any] = [(*entry, each) for each in hooked for entry in tensor_hooks_of(each).items()]
        return sorted(found, key=itemgetter(0))

    def _nodes(self, all_nodes: bool) -> list[Any]:
        def is_earlier(node: Any) -> bool:
            return sequence_nr_of(node) not in self.nodes

        last = [tensor.grad_fn for tensor in (*leaves(self.result), *(self._seen if all_nodes else ()))]
        return sorted(filterfalse(is_earlier, upstream(last, is_earlier)), key=sequence_nr_of)

    def _listed(self, log: _Log, section: Section, numbers: Numbers) -> tuple[Any, ...]:
        """The part of a key for some operations. Their operands go to `tensors` and `numbers`."""
        ops, wiring = [], self._wiring
        for func, kind, args, kwargs, result, grad in log.entries:
            if func is _DETACH:  # autograd detaches what it saves; the user's own shows in `requires_grad`
                self._sources[id(result)] = args[0]
                self._seen.append(result)
                continue
            if func is _CLONE and KEEPING in vars(args[0]):
                continue
            op: list[Any] = [id(func), grad, *kwargs]
            for place, value in (*enumerate(args), *kwargs.items()) if kwargs else enumerate(args):
                if isinstance(value, Tensor):
                    op.append(wiring(value))
                elif place in kind.numeric and _is_number(value):
                    numbers.setdefault(section, []).append(value)
                    op.append(type(value))
                else:
                    op.append(self._wired(value))
            if func is _LITERAL:
                self.literals[len(self.tensors) - 1] = section
                if not result.is_floating_point():  # it may hold indices, which become part of a program
                    op.append(tuple(result.flatten().tolist()))
            elif kind.reads:
                if id(args[0]) not in self._bounds:
                    self.outcomes.append(bool(result))
                    op.append(bool(result))
            else:
                made = [result] if type(result) is Tensor else leaves(result)
                self._adopt(made)
                if kind.sizes_by_data:
                    op += [tensor.shape for tensor in made]
                elif is_index_bound(func, made):
                    self._bounds.add(id(result))
                self.draws |= kind.draws
            ops.append(tuple(op))
        return tuple(ops)

    def _adopt(self, made: Iterable[Tensor]) -> None:
        for tensor in made:
            if id(tensor) not in self._tokens and id(tensor) not in self._sources:
                self._tokens[id(tensor)] = len(self._tokens)
                self._seen.append(tensor)

    def _wiring(self, tensor: Tensor) -> int:
        """A number that says where the tensor came from, and whether it needs a gradient."""
        token, origin = self._tokens.get(id(tensor)), tensor
        if token is None:
            while id(origin) in self._sources:
                origin = self._sources[id(origin)]
            while (outer := origin.__dict__.get(OUTER)) is not None:  # a stand-in of a private graph
                origin = outer
            if id(origin) not in self._tokens:
                self.tensors.append(origin)
                self._tokens[id(origin)] = -len(self.tensors)
            token = self._tokens[id(origin)]
        return 2 * token + tensor.requires_grad

    def _wired(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return (self._wiring(value),)
        if isinstance(value, list | tuple):
            return tuple([item if type(item) is int else self._wired(item) for item in value])
        if isinstance(value, float):
            return repr(value)  # NaN does not equal itself
        return value if value is None or isinstance(value, _PLAIN) else type(value)


def _overwritten(log: _Log) -> set[int]:
    writing = (entry for entry in log.entries if entry[1].may_write)
    return {address(each) for func, _, args, kwargs, *_ in writing for each in leaves(written_by(func, args, kwargs))}


def _flow(log: _Log, results: Nest) -> Hashable:
    """The operations, and which of them made each one's arguments and the results."""
    entries = [entry for entry in log.entries if entry[0] is not _DETACH]
    maker = {id(tensor): position for position, entry in enumerate(entries) for tensor in leaves(entry[4])}
    wired = [(id(func), *(maker.get(id(each)) for each in leaves(list(args)))) for func, _, args, *_ in entries]
    return *wired, *(maker.get(id(each)) for each in leaves(results))


def is_index_bound(func: Any, results: Sequence[Any]) -> bool:
    """Whether it takes the least or greatest of some indices, which ``one_hot`` reads to check them."""
    return (func is _BOUNDS[0] or func is _BOUNDS[1]) and results[0].dtype is torch.int64


def dense_copy(tensor: Tensor) -> Tensor:
    """The form in which a listed call gets its arguments, so that its key does not depend on their strides."""
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.layout is torch.strided else tensor.clone()


def meta_of(tensor: Tensor) -> tuple[Any, ...]:
    """All that a program assumes of an operand."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.layout, tensor.is_nested
    kind = type(tensor), tensor.requires_grad, tensor.is_leaf
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, kind
