"""Carries a history over a change of program, as when a mode or the set of trainable weights changes."""

import warnings
from collections.abc import Sequence

import torch

from ..._autograd.digest import agree
from ..._autograd.graph import as_leaf
from ..._autograd.replay import ModuleContext
from ..._interface.context import with_exported_context
from ..._interface.layer import Layer, Trace, moved, take
from ..._interface.masks import Masks
from ..._nest import Nest, leaves, tree_map

_ALL_STEPS = 2**31


def run_again(exported: Sequence[Nest], layer: Layer, need_dx: bool) -> Trace:
    """Rebuild a history whose program no longer exists, by running its stored inputs through `layer`."""
    trace, exact = None, True
    with torch.enable_grad(), ModuleContext(layer.modules, layer.device or leaves(exported)[0].device).again():
        for stored in exported:
            x, state = moved(stored["given"][:2], layer.device)
            x = tree_map(lambda leaf: as_leaf(leaf, need_dx), x)
            masks, steps = Masks(*moved(stored["given"][2:], torch.device("cpu"))), len(stored["tape"])
            then = with_exported_context(layer, stored.get("context"))
            for t in range(steps):
                last = state
                _, state, trace = then.record(
                    take(x, slice(t, t + 1)), state, masks[t : t + 1], trace, _ALL_STEPS, False
                )
            exact &= stored["last state"] is not None and agree(leaves(last), leaves(stored["last state"]))
    if not exact:
        warnings.warn(
            "The layers have changed since the earlier steps of this window ran (another mode, dtype or set of "
            "trainable weights), so those steps were evaluated anew, with the present weights and fresh random "
            "numbers. Gradients through them are approximate until they have left the window.",
            stacklevel=2,
        )
    assert trace is not None
    return trace.cut()
