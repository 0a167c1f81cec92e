"""The base class of the windows, and the values that a window takes and returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._interface.layer import Layer, States, Trace
from .._interface.masks import Masks
from .._memory.bounded import Budget, run_within
from .._nest import Nest, needs_gradient, tree_map


class Call(NamedTuple):
    """The checked arguments of one call, with time on the first axis."""

    layer: Layer
    x: Nest
    masks: Masks
    steps: int
    budget: Budget | None = None
    final: bool = False  # whether no other call follows, as in `unroll`, so that no history is needed


class Carry(NamedTuple):
    """What a window passes from one call to the next. Ending a segment keeps only `state` and `history`."""

    state: States
    history: Trace | None = None  # the last `Window.reach` steps
    age: int = 0  # how many steps the segment has so far
    # For `Sliding`: what a later output's gradient can still reach in the caller's graph.
    origin: States | None = None  # the state before the segment's first step, if it has a graph
    inputs: tuple[tuple[list[Tensor], int], ...] = ()  # the inputs of earlier calls, each with `age` after its call
    attributes: States | None = None  # what the last call left in the attributes in which cells keep a state


class Window(ABC):
    """The base class of `Overlap`, `Sliding` and `RealTime`, for type annotations and ``isinstance``.

    A window is a rule for how far back each output's gradient goes. It is an immutable value, so several models can
    share one.

    Examples:
        >>> windows: list[tt.Window] = [tt.Overlap(20), tt.Sliding(5)]
        >>> [window.reach for window in windows]
        [20, 4]

    With any window:
        - It applies to the layers' state, including what a `Cell` keeps in attributes. A `Multistep` that keeps a state
          with a gradient in an attribute raises an error.
        - Inputs and contexts of earlier segments get no gradient, though their steps still train the weights. You get
          one warning if an input that requires grad is affected.
        - A state that you assign keeps its own graph, and `Sliding` goes on counting across it. That raises an error if
          the cell clips its gradient or ``memory=`` splits a call.
        - Second derivatives and ``torch.func`` around the call raise an error. So does ``torch.utils.checkpoint``
          inside a cell, if it is reentrant or the weights change inside the window.
        - In `unroll` there is no earlier segment, so `Overlap` raises an error and `RealTime` equals None. A returned
          state has the window of its own step. Detach it before you pass it on after a backward pass.

    Changing weights:
        - Changing them between a call and its own ``backward()`` raises an error. After an update, a tensor that your
          own layer's stored step computed from a weight keeps its old value.
        - You may freeze a weight at any time. If you unfreeze one, the stored steps of your own layers run again, and
          you get an error if their results differ. Write ``rnn.state = rnn.state`` to drop them.
        - If you compute a weight before each call, as in ``cell.weight = raw * mask``, each step's gradient reaches
          ``raw`` through that step's mask. For this, the backward pass of your computation is run on made-up gradients.
          It must be linear, and it works neither with `RealTime` nor across `restore`. A parametrization has no such
          limits. A tensor that was made from data by a product, an embedding or a convolution counts as an input.

    Hooks and custom Functions in a cell:
        - If their backward pass is not linear, as when it clips the gradient, `Sliding` gives each output its own
          backward pass. To find out, the library runs your backward code on made-up gradients, so a hook that prints
          will print.
        - A hook on the incoming state also sees the gradient of the previous step's output, as in a plain loop.
        - A hook on the input of a layer that follows a cell, or begins a `Residual`, raises an error. Hook
          ``x_t.clone()`` instead. Between two uncompiled cells it works, unless there are starts or padding.
        - A gradient that they add of their own, such as an activity penalty, counts once for each real step. With
          starts or padding, that raises an error under `Sliding`, or if the cell cannot run on some rows alone. Return
          the penalty as an output.
    """

    @property
    @abstractmethod
    def reach(self) -> int:
        """How many steps from before the last backward pass a gradient can go through."""

    def split(self, layer: Layer) -> tuple[Layer | None, Layer | None]:
        """For internal use: the layers whose steps this window stores, and the stateless layers after them."""
        return layer.split(sliding=False)

    @abstractmethod
    def run(self, call: Call, carry: Carry) -> tuple[Nest, Carry]:
        """For internal use: runs one call with gradients enabled, and returns its output and what to carry on."""


@dataclass(frozen=True)
class Whole(Window):
    """What ``window=None`` means: plain autograd, through the segment and no further."""

    @property
    def reach(self) -> int:
        return 0

    def run(self, call: Call, carry: Carry) -> tuple[Nest, Carry]:
        state = carry.state if carry.age else tied(call.layer, carry.state)
        y, state = run_within(call.layer, call.x, state, call.masks, call.budget)
        return y, Carry(state, None, carry.age + call.steps)


WHOLE = Whole()


def tied(layer: Layer, state: States) -> States:
    """The same state, connected to a learned initial state with a gradient of zero.

    DDP waits for a gradient for every parameter, even in an update in which no sequence starts.
    """
    if not needs_gradient(layer.initial):
        return state

    def tie(leaf: Tensor, first: Tensor) -> Tensor:
        return torch.where(leaf.new_ones((), dtype=torch.bool), leaf, first) if first.requires_grad else leaf

    return [
        own if first is None else tree_map(tie, own, first) for own, first in zip(state, layer.initial, strict=True)
    ]


def check_window(window: Window | None) -> Window:
    if window is not None and not isinstance(window, Window):
        raise TypeError(
            f"window must be None, tt.Overlap(n), tt.Sliding(k) or tt.RealTime(), but got {window!r}. For a gradient "
            "through exactly k steps, pass tt.Sliding(k)."
        )
    return window or WHOLE
