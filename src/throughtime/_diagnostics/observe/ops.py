"""One call of a torch function, as checks see it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from .origins import Origin
from .sites import Site
from .tape import SHAPED_LIKE, Call, Value

T = TypeVar("T", torch.Tensor, Value)


def name_set(names: str) -> frozenset[str]:
    """A set of function names, from a string that has spaces between them."""
    return frozenset(names.split())


CELLS = frozenset({"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"})
RECURRENT = CELLS | {"lstm", "gru", "rnn_tanh", "rnn_relu"}
ATTENTION = frozenset({"multi_head_attention_forward", "scaled_dot_product_attention"})
DETACHING = frozenset({"detach", "detach_", "data"})
LEAVING_TORCH = frozenset({"numpy", "__array__", "item", "tolist", "__float__"})  # their results are no longer tensors
FACTORIES = SHAPED_LIKE | {"zeros", "ones", "empty", "full", "rand", "randn", "zero_"}


@dataclass(eq=False, slots=True)
class Op:
    """A torch call that has run. It holds tensors, so a check must not keep it.

    Attributes:
        inputs: Its tensor arguments.
        sources: The origin of each input before the call. It is None for a weight, and for data of unknown origin.
        written: The inputs that it changes in place.
        graph: Whether autograd recorded it.
        origin: The origin of all its outputs.
        call: Its record on the tape, or None if it ran inside throughtime or a custom autograd Function.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site
    inputs: list[torch.Tensor]
    sources: list[Origin | None]
    written: list[torch.Tensor]
    outputs: list[torch.Tensor]
    graph: bool
    origin: Origin
    call: Call | None = None

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)

    def source(self, tensor: object) -> Origin | None:
        return next((origin for given, origin in zip(self.inputs, self.sources, strict=True) if given is tensor), None)


class Recurrence(NamedTuple, Generic[T]):
    """The arguments of a call of one of torch's recurrent layers or cells, as tensors or as the tape's values.

    Attributes:
        weight: The first weight, which identifies the layer.
        time: The time axis of `x`. It is None for a cell and for a packed input.
    """

    x: T
    state: list[T]
    weight: T
    steps: int = 1
    time: int | None = None
    layers: int = 1
    dropout: float = 0.0
    training: bool = True
    bidirectional: bool = False

    @property
    def stepwise(self) -> bool:
        """Whether the call is one step of a loop that the user wrote."""
        return len(self.state[0].shape) == 2 if self.time is None else self.steps == 1


def recurrence(call: Op | Call) -> Recurrence[Any]:
    """Name the arguments of a call that is in `RECURRENT`."""
    x, *rest = call.args
    packed = call.name not in CELLS and not isinstance(rest[2], bool)
    batch_sizes = rest.pop(0) if packed else None
    state = list(rest[0]) if isinstance(rest[0], list | tuple) else [rest[0]]
    if call.name in CELLS:
        return Recurrence(x, state, rest[1])
    time = None if packed else int(rest[7])
    steps = x.shape[time] if batch_sizes is None else batch_sizes.shape[0]
    return Recurrence(x, state, rest[1][0], steps, time, *rest[3:7])
