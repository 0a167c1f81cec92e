"""The copies of a state that we make between two steps, and the hooks that a step puts on such a copy.

In a plain loop, such a hook is on the tensor that the step before returned, and also sees the gradient of that step's
output. So each copy notes where its rows came from, and a hook moves back along these notes. At the first state of a
private graph it lands in a `Mailbox`, where it acts unless whoever holds the steps before takes it on.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._nest import Nest, leaves, tree_map
from .._torch_private import AccumulateGrad, DisableTorchFunction, tensor_hooks_of

_ORIGINS = "throughtime.origins"  # in the metadata of a copy's node: for each input, the mask of its rows
_MAILBOX = "throughtime.mailbox"  # in the metadata of the node of a private graph's argument
TAKES_HOOKS = "takes_hooks"  # on the pull of an attached node: ``(output index, hook)`` -> whether it has taken it


class Hook(NamedTuple):
    """A user's hook. With a mask `where`, it acts on those rows only."""

    fn: Callable[[Tensor], Tensor | None]
    where: Tensor | None = None

    def __call__(self, gradient: Tensor) -> Tensor | None:
        if self.where is None:
            return self.fn(gradient)
        where = self.where.to(gradient.device)
        changed = self.fn(gradient.masked_fill(~where, 0))
        return None if changed is None else torch.where(where, changed, gradient)


Hooks = Sequence[Sequence[Hook]]  # for each tensor of a state


def state_copy(state: Nest) -> Nest:
    return tree_map(lambda tensor: note_origins(tensor.clone(), None), state)


def note_origins(copy: Tensor, *masks: Tensor | None) -> Tensor:
    """Note that `copy` holds its operation's inputs, each where its mask on the CPU is true. None is everywhere."""
    node: Any = copy.grad_fn
    if node is not None:
        node.metadata[_ORIGINS] = masks
    return copy


def count_hooks(tensors: Sequence[Tensor]) -> list[int]:
    """How many gradient hooks each tensor has."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return []
    with DisableTorchFunction():
        return [len(tensor_hooks_of(tensor) or ()) for tensor in tensors]


def move_hooks(tensors: Sequence[Tensor], kept: list[int]) -> None:
    """Move the hooks that have been put on `tensors` since `count_hooks` gave `kept`."""
    if count_hooks(tensors) == kept:
        return
    with DisableTorchFunction():
        for tensor, count in zip(tensors, kept, strict=True):
            node: Any = tensor.grad_fn
            if node is not None and (_ORIGINS in node.metadata or _MAILBOX in node.metadata or _taker(node)):
                table = tensor_hooks_of(tensor) or {}
                for key in list(table)[count:]:
                    _send(node, tensor.output_nr, Hook(table.pop(key)))


def refusing_input_hooks(cell: Callable[..., Any]) -> Callable[..., Any]:
    """`cell`, for an input that is a copy of another cell's output, from which a hook could not be moved back."""
    return partial(_call_without_input_hooks, cell) if torch.is_grad_enabled() else cell


def _call_without_input_hooks(cell: Callable[..., Any], x_t: Nest, *rest: Nest) -> Any:
    kept = count_hooks(tensors := leaves(x_t))
    result = cell(x_t, *rest)
    if count_hooks(tensors) != kept:
        with DisableTorchFunction():
            tables = [list((tensor_hooks_of(tensor) or {}).values()) for tensor in tensors]
        added = (hook for table, count in zip(tables, kept, strict=True) for hook in table[count:])
        if any(getattr(hook, "__module__", None) != torch.autograd.graph.__name__ for hook in added):  # those only look
            raise ValueError(
                "A layer puts a gradient hook on its input, which a cell's state or a skip connection shares. In a "
                "plain loop, that hook would also act on their gradient, but here the input is a copy. For that, put "
                "the hook in the layer below. To act on this layer's gradient alone, hook `x_t = x_t.clone()`."
            )
    return result


def send_hooks(tensors: Sequence[Tensor | None], hooks: Hooks) -> None:
    """Put hooks on the last of `tensors`, or on what those are copies of."""
    with DisableTorchFunction():
        for tensor, own in zip(reversed(tensors), reversed(hooks), strict=False):
            for hook in own:
                if tensor is not None and tensor.grad_fn is not None:
                    _send(tensor.grad_fn, tensor.output_nr, hook)
                elif tensor is not None and tensor.requires_grad:
                    tensor.register_hook(hook)


def _send(node: Any, index: int, hook: Hook) -> None:
    todo = [(node, index, hook)]
    while todo:
        node, index, hook = todo.pop()
        if _MAILBOX in node.metadata:
            node.metadata[_MAILBOX].append((hook, node.register_prehook(partial(_applied, hook, index))))
        elif _ORIGINS in node.metadata:
            for (parent, position), mask in zip(node.next_functions, node.metadata[_ORIGINS], strict=False):
                where = hook.where if mask is None else mask if hook.where is None else mask & hook.where
                if parent is None or (where is not None and not where.any()):
                    continue
                if type(parent) is AccumulateGrad:  # which `autograd.grad` does not run
                    node.register_prehook(partial(_applied, Hook(hook.fn, where), index))
                else:
                    todo.append((parent, position, Hook(hook.fn, where)))
        elif not ((take := _taker(node)) and take(index, hook)):
            node.register_prehook(partial(_applied, hook, index))


def _taker(node: Any) -> Callable[[int, Hook], bool] | None:
    return getattr(getattr(node, "pull", None), TAKES_HOOKS, None)


def _applied(hook: Hook, index: int, gradients: tuple[Any, ...]) -> Any:
    if gradients[index] is None or (changed := hook(gradients[index])) is None:
        return None
    return *gradients[:index], changed, *gradients[index + 1 :]


class Mailbox:
    """Collects the hooks that arrive at the first state of a private graph."""

    def __init__(self) -> None:
        self._slots: list[list[tuple[Hook, RemovableHandle]]] = []

    def at(self, state: Nest) -> Nest:
        """Collect them for `state`, which is returned."""
        with DisableTorchFunction():
            nodes: list[Any] = [tensor.grad_fn for tensor in leaves(state)]
        self._slots = [[] if node is None else node.metadata.setdefault(_MAILBOX, []) for node in nodes]
        return state

    def take(self) -> Hooks:
        """Remove the hooks that have arrived, and return them."""
        hooks = [[hook for hook, _ in slot] for slot in self._slots]
        for slot in self._slots:
            while slot:
                slot.pop()[1].remove()
        return hooks
