"""The watched turn's operations, repeated under autograd, for the second derivatives that a program cannot give.

The user's Python is not run again, as the variables and attributes that it read may have changed by then.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd.replay import without_autocast
from .._nest import leaves, tree_map
from .._record.python_state import Move
from .._scan.search import Ready
from .._scan.unused import Unused
from .turn import version
from .watched import Watched

_DETACH, _LITERAL = torch.ops.aten.detach.default, torch.ops.aten.lift_fresh.default
_CANNOT = "Second derivatives through this loop are not supported under tt.compile, because {}. Run it without."


class Repeat:
    """The function that `function.run` takes for `rerun`. `moves` are those of the program's places.

    It holds the tensors of the watched turn, and no list or module of the user's, which could hold the graph in turn.
    """

    def __init__(self, watched: Watched, ready: Ready, moves: Sequence[Move], unused: Unused) -> None:
        listing, before = watched.listing, [*leaves([move.old for move in moves]), *watched.copies]
        self.operations, self.given, self.y = listing.operations, [*watched.inputs, *before], watched.outcome.y
        self.after, self.unused = leaves(([move.new for move in moves], watched.outcome.state)), unused
        self.obstacle = "it draws random numbers" if listing.draws else ""
        if ready.effects.backward_code:
            self.obstacle = "it has a hook or a custom Function"
        state = {*map(id, before)}
        self.constants = [(each, version(each)) for each in listing.tensors if id(each) not in state]

    def __call__(self, inputs: Sequence[Tensor], state: Sequence[Any]) -> list[Tensor]:
        if any(version(each) != then for each, then in self.constants):
            raise RuntimeError(_CANNOT.format("a tensor that it read has been modified by an inplace operation"))
        if self.obstacle:
            raise RuntimeError(_CANNOT.format(self.obstacle))
        outputs = []
        with without_autocast(inputs[0].device):
            for turn, x_t in enumerate(zip(*(each.unbind() for each in inputs), strict=True)):
                y_t, state = self._step([*x_t, *state])
                pairs = zip(y_t, self.unused.at(turn), strict=True)
                outputs.append([each.detach() if left_out else each for each, left_out in pairs])
        return [*map(torch.stack, zip(*outputs, strict=True)), *state]

    def _step(self, arguments: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        now = {id(old): _like(new, old) for old, new in zip(self.given, arguments, strict=True)}
        detached: set[int] = set()

        def present(tensor: Tensor) -> Tensor:
            if id(tensor) in detached and tensor.requires_grad:
                raise RuntimeError(_CANNOT.format("it makes a detached tensor need a gradient again"))
            return now.get(id(tensor), tensor)

        for function, _, original, kwargs, result, grad in self.operations:
            with torch.set_grad_enabled(grad):
                args, kwargs = tree_map(present, (tuple(original), kwargs))
                found = args[0].clone() if function is _LITERAL else function(*args, **kwargs)
            now.update(zip(map(id, leaves(result)), leaves(found), strict=True))
            if function is _DETACH and (original[0].requires_grad or result.is_leaf):  # torch.zeros detaches too
                detached.add(id(result))
        return [*map(present, self.y)], [*map(present, self.after)]


def _like(new: Tensor, old: Tensor) -> Tensor:
    """A copy with the strides that the listed views assume."""
    return torch.empty_like(old, requires_grad=False).copy_(new)
