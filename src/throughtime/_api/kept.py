"""Finds the attributes in which cells keep a tensor for each row. These belong to the stream, beside its state."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from .._autograd.capture_mode import address
from .._eager.loops import holds_shards
from .._interface.layer import Layer, States, batch_of, moved, take
from .._interface.masks import Masks
from .._modules.kinds import opened
from .._modules.wrappers import Recurrent, code_of
from .._nest import Nest, copied, leaves, structure, tree_map
from .._record.effects import holds_only_tensors
from .._record.purity import outside_read
from .._record.python_state import PythonState
from .._record.trial import apart, unnoticed
from .._scan.attributes import Place
from .._scan.watch import alone
from .._torch_private import traced, transformed


class Kept(NamedTuple):
    places: Sequence[Place] = ()  # in the same order in every process
    each_step: bool = False  # whether every step writes to one, so that padding does too


_NOTHING = Kept()
_inputs = WeakKeyDictionary[Any, Nest]()  # for the first cell's code: a step, a context, and the call's structure


def note_input(layer: Layer, x: Nest) -> None:
    """Remember the form of a call, for a trial that has no input of its own."""
    first = next((module for module in opened(layer.modules) if isinstance(module, Recurrent)), None)
    if first is None or transformed() or traced():
        return
    code, form = code_of(first), structure((x, layer.context), gradients=False)
    if code not in _inputs or _inputs[code][2] != form:
        like = take(x, slice(0, 1)), layer.context
        _inputs[code] = *tree_map(lambda leaf: leaf.new_zeros(()).expand(leaf.shape), like), form


def kept_in_last_call(layer: Layer) -> Kept:
    """`kept_by`, for an input like the one that `note_input` has seen."""
    first = next((module for module in opened(layer.modules) if isinstance(module, Recurrent)), None)
    if first is None or (like := _inputs.get(code_of(first))) is None:
        return _NOTHING
    return kept_by(layer if like[1] is None else layer.with_context(like[1]), like[0])


def kept_by(layer: Layer, x: Nest) -> Kept:
    """The places that a step writes and a later one reads, found in a trial on the first step of `x`."""
    cells = [module for module in opened(layer.modules) if isinstance(module, Recurrent)]
    if not cells:
        return _NOTHING
    known, key = vars(cells[0]).setdefault("_places", {}), ("kept", cells[0].training, *map(id, cells))
    # The user may have replaced a list or an object that held one of the places.
    if key not in known or (known[key].places and not PythonState(*cells).reaches(p.key for p in known[key].places)):
        python = PythonState(*cells)
        note_input(layer, x)
        if python.iterates or holds_shards(layer.modules) or not python.may_store():
            known[key] = _NOTHING
        elif not python.is_lazy():
            with suppress(Exception), apart(), alone(), torch.inference_mode(False), torch.no_grad():
                known[key] = _found_in_trial(layer, cells, moved(take(x, slice(0, 1)), layer.device))
    return known.get(key, _NOTHING)


def _found_in_trial(layer: Layer, cells: Sequence[Recurrent], x: Nest) -> Kept:
    def step(x: Nest, state: States) -> tuple[Nest, States]:
        return layer.run(copied(x), state, Masks())

    with unnoticed(*layer.modules, thorough=True) as (recorder, python):
        with recorder.operations(backward=False):
            # A copy, so that a cell which only stores the state that it returns does not seem to read what it stored.
            state = copied(step(x, step(x, [None] * len(layer.modules))[1])[1])
        moves = {key: move for key, move in python.moves().items() if holds_only_tensors(move.new)}
        with unnoticed(*cells, thorough=True) as (last, later):
            last.call(step, (x, state))
            read, written = outside_read(last.recording), later.moves()
    keys = [
        key
        for key, move in moves.items()
        if any(leaf.shape[:1] == (batch_of(x),) and address(leaf) in read for leaf in leaves(move.new))
    ]
    keys.sort(key=lambda key: moves[key].what)
    return Kept([Place(key, moves[key].get, moves[key].put) for key in keys], any(key in written for key in keys))
