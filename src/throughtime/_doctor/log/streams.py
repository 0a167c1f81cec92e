"""Notes the calls of a `tt.Stateful`, whose own torch calls are hidden."""

from typing import Any

import torch

from ..._api.stateful import Stateful
from ..._nest import leaves
from . import names
from .calls import mask_of
from .records import Log, StreamCall
from .sites import Site
from .tensors import WeakTable, tensors


class Streams:
    """Follows which call leaves the state from which the next one starts."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.left: WeakTable[tuple[str, object]] = WeakTable()  # for a module, its name and the stream that it left

    def before(self, rnn: Stateful, site: Site, step: bool, closure: int, args: Any, kwargs: dict[str, Any]) -> None:
        log, stream, x = self.log, vars(rnn).get("_stream"), tensors([*args[:1], kwargs.get("x")])
        name, last = self.left.get(rnn) or (names.name_of(rnn, log.sites) or "Stateful", None)
        self.left.set(rnn, (name, last))
        call = log.tape.mark(site, name)
        call.gradients, call.block = torch.is_grad_enabled(), log.tape.block
        restarts = kwargs.get("starts", args[1] if len(args) > 1 else None) is not None
        continues = not restarts and (last is stream or (type(last) is int and last == id(stream)))
        steps = 1 if step else x[0].shape[int(rnn.batch_first)] if x and x[0].dim() > 2 else 2
        made = (log.weights.created.get(rnn) or call).line
        windowed = rnn.window is not None
        log.streams.append(StreamCall(call, id(rnn), made, steps, windowed, not rnn.training, continues, closure))

    def after(self, rnn: Stateful, training: bool) -> None:
        """After ordinary training only the id of the stream is kept, because the stream holds a graph."""
        stream = vars(rnn).get("_stream")
        self.left.set(rnn, ((self.left.get(rnn) or ("",))[0], id(stream) if training else stream))

    def assigned(self, rnn: Stateful, site: Site, state: Any) -> None:
        """Note a window that is given a state which is still attached to its own steps."""
        log = self.log
        own = mask_of(filter(None, map(log.weights.table.get, rnn.parameters())))
        if any(value and value.reach & own and not value.pure for value in map(log.tape.values.get, leaves(state))):
            log.assigned = log.assigned or log.tape.mark(site)
