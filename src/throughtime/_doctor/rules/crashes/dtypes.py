"""Follows a wrong dtype, or a tuple in place of a tensor, back to where it was made."""

import re
from collections.abc import Iterator

import torch
from torch import nn

from ...._torch_private import PACK
from ...log import names
from ...log.calls import Call, Value
from ...log.functions import CELLS, CLASSIFYING, RECURRENT
from ...log.records import Crash, Log
from ...log.tensors import tensors
from ...trace.blame import blame
from ...trace.values import last_user_call, layer_of, source_of
from ..cause import Cause
from .misfits import failed_layer

_TYPE = re.compile(r"dtype|scalar type|\b(Long|Double|Float|Int|Half|Bool|Byte)\b|Input type|must be long")


def type_crash(log: Log, crash: Crash) -> Iterator[Cause]:
    layer, site, text = failed_layer(crash), crash.site, str(crash.error)
    name, demands = crash.call.name, _demands(crash.call) if _TYPE.search(text) else []
    if layer:
        name, weight, state = type(layer.module).__name__, next(layer.module.parameters()), tensors([layer.hx])
        given = [] if torch.is_autocast_enabled(weight.device.type) else [layer.x, *state]
        demands = [(log.tape.value(tensor, site), weight.dtype) for tensor in given]
        pair = isinstance(layer.module, nn.LSTM | nn.LSTMCell)
        if state and (isinstance(layer.hx, torch.Tensor) == pair or len(state) != 1 + pair):
            value = log.tape.value(state[0], site)
            # If it is another layer's state, then too much or too little of it is passed.
            line = site.line if layer_of(source_of(value).call) else last_user_call(value).line
            message = f"The state of the {name} at {site.line} must be {'a pair (h, c)' if pair else 'one tensor'}."
            fix = "Pass two tensors of the same shape, or None." if pair else "Pass h alone: only an LSTM has a c."
            yield Cause("state-shape", line, message, fix, site.line)
    elif re.search("tuple|PackedSequence", text) and crash.users:
        inputs = (names.variables(frame).get("input") for frame, _ in reversed(crash.frames))
        for held in (*(held for _, held in names.operands(*crash.users[-1])), *inputs):
            yield from _not_a_tensor(log, crash, held) if isinstance(held, tuple) else ()
    for value, wanted in (demand for demand in demands if demand[0].dtype != demand[1]):
        line = blame(log, value, lambda each, dtype=value.dtype: each.dtype == dtype)  # type: ignore[misc]
        message = f"`{name}` at {site.line} needs {wanted}, but gets {value.dtype}.".replace("torch.", "")
        message += " NumPy's default is float64, and torch keeps it." if value.dtype == torch.float64 else ""
        fix = f"Convert the values with .to({wanted})."
        fix += " If they are token ids, use nn.Embedding or one_hot instead." if layer and not value.floating else ""
        yield Cause("wrong-type", line, message, fix, site.line)


def _demands(call: Call) -> list[tuple[Value, torch.dtype]]:
    """The dtype that each argument should have: int64 for indices, and otherwise that of the model."""
    indices = call.inputs[:1] if call.name in ("embedding", "one_hot") else []
    if call.name in CLASSIFYING and len(call.inputs) > 1 and call.inputs[0].shape != call.inputs[1].shape:
        indices = call.inputs[1:2]
    elif call.name in ("__getitem__", "gather", "index_select"):
        indices = [value for value in call.inputs[1:] if value.floating]
    values = [value for value in call.inputs if value not in indices]
    values.sort(key=lambda value: (not value.parameter, not value.learned, value.dtype != torch.float32))
    return [(value, torch.int64) for value in indices] + [(value, values[0].dtype) for value in values]


def _not_a_tensor(log: Log, crash: Crash, held: tuple[object, ...]) -> Iterator[Cause]:
    """Explain an error from using the tuple that a recurrent layer returned as if it were one tensor."""
    here, parts = crash.site.line, [source_of(log.tape.value(part, crash.site)) for part in tensors([held])]
    if not parts or not (call := parts[0].call):
        return
    if isinstance(held, nn.utils.rnn.PackedSequence) and (layer_of(call) or call.name == PACK):
        fix = "Unpack it with pad_packed_sequence, or use the layer's final state."
        yield Cause("wrong-type", here, "This line gets a PackedSequence, not a tensor.", fix, call.line)
    elif call.name in RECURRENT - CELLS and parts[0].index == 0:
        message = f"This layer returns (output, state), and {here} uses that pair as if it were the output."
        fix = "Unpack the pair: `output, state = layer(...)`. nn.Sequential cannot do that."
        yield Cause("wrong-type", call.line, message, fix, here)
    elif len(parts) == 2 and parts[0].shape[:-1] == parts[1].shape[:-1]:
        fix = "Take h from the pair, or apply the operation to h and to c separately."
        yield Cause("wrong-type", here, "This line uses an LSTM's state, (h, c), as one tensor.", fix, call.line)
