"""`Layer` and `Trace`: the interface between windows and memory limits above, and the kinds of layer below."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import Enum
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .._autograd.attach import Cotangents, Gradients
from .._autograd.parts import parts_of
from .._autograd.state_copies import Hooks, state_copy
from .._nest import Dims, Nest, gather, leaves, map_axes, refill, tree_map
from .._torch_private import children_of, parameters_of
from .masks import Masks
from .mixing import refuse_mixing

States = list[Nest]  # one entry for each of the user's layers


Step = Callable[[Nest, Nest], tuple[Nest, Nest]]  # of one of the user's layers: (x_t, state) -> (y_t, state)
# Runs a `Step`, and handles the rows that begin a new sequence. Its arguments are the step, a function from x_t to the
# initial state (which returns None if only the step knows it), x_t, the state, and the state's batch axes.
Begin = Callable[[Step, Callable[[Nest], Nest], Nest, Nest, Dims], tuple[Nest, Nest]]


class Settings(NamedTuple):
    """What the choice of an engine depends on."""

    backend: str
    steps: int  # of the user's whole call, so that all its pieces get the same engine


class Use(Enum):
    """How a call runs a layer's steps. `explain` needs this, because it affects the choice of an engine."""

    RUN = "under autograd"
    RECORDED = "onto a window's trace"
    CAPTURED = "under autograd, inside a trace of several layers"


class Choice(NamedTuple):
    """What runs a layer, and why nothing faster does."""

    engine: str
    reason: str


KERNEL, OPERATIONS, LOOP = "fused kernel", "torch operations", "Python loop"


class StepForm(NamedTuple):
    """Everything that a layer's `step` depends on. A compiled program is reused for as long as this stays the same."""

    key: Hashable  # whatever `tensors` and `cells` do not cover
    tensors: list[Tensor]  # weights, which may be different tensors at each call
    cells: list[nn.Module]  # the user's code, which may read anything that it can reach
    stateful: list[bool]  # for each of the user's layers
    asked: bool = True  # false if a cell lacks compile=True. Only `Sliding` then uses a program, and replays it


class Pull(NamedTuple):
    """The result of `Trace.pull`: the gradients of the trace's input and of its first state."""

    dx: Cotangents  # for each tensor of the input, over all steps of the trace
    dstate: list[Cotangents]  # for each of the user's layers, and each tensor of the state that entered the trace


class Trace(ABC):
    """Consecutive steps with their stored activations, through which cotangents can be pulled any number of times.

    A trace is an immutable value: appending to it or shortening it gives a new one. A pull uses the stored activations,
    and the weights as they are at the time of the pull.
    """

    steps: int
    shortens = True  # whether `last` can leave out steps
    closed = False  # true if no steps can be appended to it, so that later ones form a piece of their own

    @property
    def summable(self) -> bool:
        """Whether the backward pass is known to be linear, so that cotangents may be summed before they are pulled."""
        return True

    @abstractmethod
    def last(self, steps: int) -> Self:
        """The newest `steps` steps, or all if there are fewer."""

    @abstractmethod
    def before(self, steps: int) -> Self:
        """The trace without its newest `steps` steps."""

    def kept(self, steps: int) -> Self:
        """Like `last`, but for keeping as history: the result holds little more memory than these steps need."""
        return self.last(steps)

    @abstractmethod
    def sources(self) -> list[Tensor]:
        """The tensors other than inputs and states that the steps depend on, and that need a gradient."""

    @abstractmethod
    def pull(
        self, dy: Cotangents, dstate: Sequence[Cotangents], window: int | None, need_dx: bool, into: Gradients
    ) -> Pull:
        """Pull back the cotangents of the last few outputs and of the last state.

        The gradients of the sources are added to `into`. With a `window`, each output's cotangent goes back through
        exactly that many steps. Without one, it goes through the whole trace.
        """

    @abstractmethod
    def scrub(self) -> None:
        """Replace NaN and inf in the activations. The cotangent before a sequence start is zero, but 0 × NaN is NaN."""

    @abstractmethod
    def export(self) -> Nest:
        """A copy in plain tensors, which `Layer.adopt` turns back into a trace."""

    def take_hooks(self, hooks: Sequence[Hooks]) -> Sequence[Hooks] | None:
        """Put hooks on each layer's last state, inside the step that made it. None if that step has no graph.

        The hooks that each step has put on its incoming state move to the step before too. Returns those that arrive
        at the state that entered the trace.
        """
        return None

    def cut(self) -> Self:
        """The trace for a later segment, in which `in_later_segments` has replaced the sources that had a graph."""
        return self


class Layer(ABC):
    """One or more of the user's layers, built for one length of call. Tensors are ``[time, batch, ...]``."""

    stateful = True
    bidirectional = False
    settings: Settings | None = None  # set if the layer has engines to choose from
    owns_state = False  # true if it never writes to the state that it gets, and returns one in new memory
    draws = False  # whether it is known to draw random numbers, which a program would draw in another order
    context: Nest = None  # what its cells get at every step of the call, if any of them takes that

    def __init__(self, modules: Sequence[nn.Module], initial: States, batch_dims: Sequence[Dims]) -> None:
        self.modules = modules
        self.initial = initial
        self.batch_dims = batch_dims  # an entry may be a nest: read it with `axes_of` or `map_rows`

    @property
    def device(self) -> torch.device | None:
        return device_of(self.modules)

    @abstractmethod
    def run(self, x: Nest, state: States, masks: Masks) -> tuple[Nest, States]:
        """Run the steps under autograd. A state of None starts a sequence."""

    def run_all(self, x: Nest, state: States, masks: Masks) -> tuple[Nest, States]:
        """Like `run`, but returns the state after every step, stacked on a new first axis."""
        if not self.stateful:
            return self.run(x, state, masks)
        self.check_pieces(masks, steps_of(x) > 1)
        outputs, states = [], []
        for t, x_t in enumerate(single_steps(x)):
            y_t, state = self.run(x_t, state, masks[t : t + 1])
            outputs.append(y_t)
            states.append(state if self.owns_state else tree_map(Tensor.clone, state))
        return gather(torch.cat, outputs), gather(torch.stack, states)

    def advance(self, x_t: Nest, packed: States) -> tuple[Nest, States]:
        """One step with no time axis and no masks, at little more than the cost of its arithmetic.

        The state is in the layout of `pack`, and the next one has memory of its own. The layer's plan must hold. If
        `packed_dims` differs from `batch_dims`, gradients must be off.
        """
        y, state = self.run(tree_map(lambda leaf: leaf[None], x_t), packed, Masks())
        return tree_map(lambda leaf: leaf[0], y), state if self.owns_state else state_copy(state)

    def pack(self, state: States, batch: int) -> States:
        """The state in the layout that suits single steps. It still has one entry for each of the user's layers."""
        return state

    def unpack(self, packed: States) -> States:
        """The inverse of `pack`, as views of `packed`."""
        return packed

    def packed_dims(self) -> list[Dims]:
        """The batch axes of a packed state. Layers over the same modules pack alike if these are equal."""
        return list(self.batch_dims)

    def with_context(self, context: Nest) -> "Layer":
        """The same layer for a call with another context."""
        return self

    def choices(self, x: Nest, state: States, use: Use) -> list[Choice]:
        """What would run each of the user's layers, for `explain`. Finding out may run steps."""
        return [Choice(OPERATIONS, "its own forward takes all the steps at once")] * len(self.modules)

    def is_faster_as_written(self, batch: int, steps: int) -> bool:
        """Whether torch has a call of its own for the layer that beats a program on the CPU."""
        return False

    def step_form(self) -> StepForm | None:
        """None unless the layer has a `step` that may be compiled."""
        return None

    def step(self, x_t: Nest, state: States, begin: Begin) -> tuple[Nest, States]:
        """One step in torch operations, with no time axis. Each layer that has a state goes through `begin`."""
        raise NotImplementedError

    def split(self, sliding: bool) -> "tuple[Layer | None, Layer | None]":
        """Two parts: the layers that a window must record, and the stateless ones after them, which it need not."""
        return (self, None) if self.stateful else (None, self)

    @abstractmethod
    def record(
        self, x: Nest, state: States, masks: Masks, past: Trace | None, keep: int, sliding: bool
    ) -> tuple[Nest, States, Trace]:
        """Run the steps outside autograd and append them to `past`. The last `keep` will become history.

        The trace can give a gradient for those tensors of `x` that require one.
        """

    @abstractmethod
    def adopt(self, exported: Nest, need_dx: bool) -> Trace:
        """Rebuild a trace from the result of `Trace.export`, with this layer's weights."""

    def signature(self) -> tuple[Any, ...]:
        """What a trace assumes about this layer. Unless it `still_fits`, the history is adopted anew."""
        tensors = [*parts_of(self.modules).weights(), *leaves(self.initial)]
        return type(self), *((id(tensor), tensor.requires_grad, tensor.dtype, tensor.device) for tensor in tensors)

    def check_state(self, state: States, batch: int, name: str) -> None:  # noqa: B027
        """Raise an error if the state is known to have the wrong form. `name` is what the message calls it."""

    def check_pieces(self, masks: Masks, in_time: bool) -> None:
        """Raise an error if a module mixes rows, and the masks or (with `in_time`) a split in time would affect it."""
        if masks.real is not None or in_time:
            refuse_mixing(self.modules, "padding" if masks.real is not None else "running a call in chunks")

    def map_rows(self, fn: Callable[..., Any], state: States, *others: States) -> States:
        """Apply ``fn(batch axis, tensor, *others)`` to each tensor of a state. Those without a batch axis are kept."""
        return [map_axes(fn, *each) for each in zip(self.batch_dims, state, *others, strict=True)]


def steps_of(x: Nest) -> int:
    return leaves(x)[0].shape[0]


def batch_of(x: Nest) -> int:
    return leaves(x)[0].shape[1]


def moved(x: Nest, device: torch.device | None) -> Nest:
    if device is None or (type(x) is Tensor and x.device == device):
        return x
    return tree_map(lambda leaf: leaf if leaf.device == device else leaf.to(device), x)


def take(x: Nest, steps: slice | int) -> Nest:
    return tree_map(lambda leaf: leaf[steps], x)


def padded(tensor: Tensor, steps: int) -> Tensor:
    """`tensor` with zeros in front, so that it has `steps` steps."""
    missing = steps - len(tensor)
    return torch.cat([tensor.new_zeros(missing, *tensor.shape[1:]), tensor]) if missing else tensor


def pieces_of(x: Nest, sizes: Sequence[int]) -> list[Nest]:
    """`x` split in time. This uses ``split``, because the backward pass of each slice would fill a whole tensor."""
    return _transpose(x, lambda leaf: leaf.split(list(sizes)))


def single_steps(x: Nest) -> list[Nest]:
    return pieces_of(x, [1] * steps_of(x))


def frames_of(x: Nest) -> list[Nest]:
    """Each step, without a time axis."""
    return list(x.unbind()) if type(x) is Tensor else _transpose(x, Tensor.unbind)


def _transpose(x: Nest, cut: Callable[[Tensor], Sequence[Tensor]]) -> list[Nest]:
    if isinstance(x, Tensor):
        return list(cut(x))
    return [refill(x, parts) for parts in zip(*map(cut, leaves(x)), strict=True)]


def device_of(modules: Iterable[nn.Module]) -> torch.device | None:
    """The device of the first weight, or None if there is no weight."""
    for module in modules:
        if (weight := _first_weight(module)) is not None:
            return weight.device
    return None


def _first_weight(module: nn.Module) -> Tensor | None:
    for _, weight in parameters_of(module).items():  # `parameters()` costs as much as a small step
        if weight is not None:
            return weight
    for _, child in children_of(module).items():
        if child is not None and (weight := _first_weight(child)) is not None:
            return weight
    return None


def inexact_history(cause: str) -> ValueError:
    return ValueError(
        f"The window's stored steps cannot be rebuilt, so their gradient would be wrong: {cause}. To keep the state of "
        "a Stateful and drop only the stored steps, assign rnn.state = rnn.state. For an OnlineLearner, call reset()."
    )


def warn_of_steps_run_again() -> None:
    warnings.warn(
        "This file is of format 1 or 2, so the stored steps of its window were run again, with the present weights and "
        "fresh random numbers. Gradients through them are approximate until they have left the window.",
        stacklevel=2,
    )


def still_fits(before: Any, now: Any) -> bool:
    """Whether a trace from under one `Layer.signature` serves under another. A weight may have been frozen since."""
    if before == now or (before is True and now is False):
        return True
    return type(before) is type(now) is tuple and len(before) == len(now) and all(map(still_fits, before, now))


def foreign_history() -> ValueError:
    return ValueError(
        "The window's stored steps were recorded by other layers than these: a layer was replaced, or a built-in layer "
        "gained or lost a hook or parametrization. Call reset(). To keep the state of a Stateful and drop only the "
        "stored steps, assign rnn.state = rnn.state."
    )
