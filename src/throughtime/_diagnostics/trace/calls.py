"""Groups of torch functions, and helpers that walk back along the tape from a value to those it was computed from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from ..observe.ops import DETACHING, RECURRENT, Recurrence, name_set, recurrence
from ..observe.sites import Line
from ..observe.tape import Call, Value

RESHAPES = name_set("view reshape flatten unflatten squeeze unsqueeze squeeze_ unsqueeze_ view_as reshape_as ravel")
PERMUTES = name_set("transpose transpose_ permute t T mT swapaxes swapdims movedim moveaxis")
SELECTIONS = name_set("__getitem__ select narrow unbind split chunk index_select")
JOINS = name_set("cat concat concatenate hstack vstack stack pad_sequence")
COPIES = DETACHING | name_set("clone contiguous to cpu cuda float double half long int type type_as Variable")
REPEATS = name_set("expand expand_as repeat tile")
LAYOUT = RESHAPES | PERMUTES | SELECTIONS | REPEATS
MOVES = LAYOUT | COPIES  # these rearrange, select or copy elements, and compute nothing
DROPOUTS = name_set("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
RANDOM = name_set(
    "rand randn rand_like randn_like normal normal_ uniform_ xavier_uniform_ xavier_normal_ kaiming_uniform_"
)
PRODUCTS = name_set("matmul mm bmm mv __rmatmul__")
CONVOLUTIONS = name_set("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
SOFTMAXES = name_set("softmax log_softmax")
POOLING = name_set("mean sum max amax")
CLASSIFYING = name_set("cross_entropy nll_loss")
# Their derivative is zero.
PIECEWISE_CONSTANT = name_set("round floor ceil trunc sign round_ floor_ ceil_ trunc_ sign_")
_DISTRIBUTIONS = frozenset(file.name for file in Path(torch.distributions.__file__).parent.glob("*.py")) - {
    "utils.py",
    "__init__.py",
}


def is_loss(name: str) -> bool:
    return name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"


def layer_of(call: Call | None) -> Recurrence[Value] | None:
    """The arguments of a call of one of torch's recurrent layers or cells, or None for any other call."""
    return recurrence(call) if call and call.name in RECURRENT and call.args else None


def chain(value: Value, through: frozenset[str] = MOVES) -> Iterator[Value]:
    """A value, followed by those that it was made from, for as long as the calls in between are in `through`."""
    yield value
    while value.call and value.call.name in through and value.call.inputs:
        value = value.call.inputs[0]
        yield value


def source_of(value: Value, through: frozenset[str] = MOVES) -> Value:
    """The value that another was made from, skipping the calls in `through`, such as reshapes and copies."""
    *_, last = chain(value, through)
    return last


def ancestors(values: Iterable[Value], enter: Callable[[Value], object] = lambda value: True) -> list[Call]:
    """The calls that some values depend on, in the order in which they ran. The walk stops where `enter` is false."""
    found: set[Call] = set()
    todo = list(values)
    while todo:
        value = todo.pop()
        if value.call and value.call not in found and enter(value):
            found.add(value.call)
            todo += value.call.operands
    return sorted(found, key=lambda call: call.number)


def last_user_call(value: Value) -> Call | None:
    """The last call on the way to a value, skipping reshapes and copies that torch made for its own purposes."""
    for each in chain(value, MOVES | JOINS):
        if each.call and (each.call.site.by_user or each.call.name not in MOVES | JOINS):
            return each.call
    return None


def before_distribution(value: Value) -> Value:
    """What a value was before one of torch's distributions broadcast it or computed with it."""
    while (call := value.call) and call.inputs and call.site.torch_files & _DISTRIBUTIONS:
        value = call.inputs[value.index if call.name == "broadcast_tensors" else 0]
    return value


def last_layout(value: Value) -> Call | None:
    """The last call in which the user rearranged a value, if only copies, dropout and activations have followed."""
    passing = MOVES | DROPOUTS | SOFTMAXES | {"relu", "tanh", "sigmoid"}
    calls = (each.call for each in chain(value, passing) if each.call)
    return next((call for call in calls if call.name in LAYOUT | JOINS and call.site.by_user), None)


def other_line(call: Call | None, text: str) -> tuple[Line, str] | None:
    """The second line of a finding, for `Cause.other`: the line of `call`, and a sentence on what happens there."""
    return None if call is None else (call.line, text)
