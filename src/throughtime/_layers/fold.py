"""Evaluates the steps of a call as the rows of one big step, so that a window can pull all of them back at once."""

from itertools import pairwise

import torch
from torch import Tensor

from .._nest import Nest, copied, detached, gather, leaves, tree_map
from .block import Block, agree, evaluate
from .graph import as_leaf
from .layer import Layer, States, single_steps, steps_of
from .masks import Masks
from .replay import Setting
from .saved import Keeper


def fold(
    layer: Layer, x: Nest, state: States, masks: Masks, keep: int, keeper: Keeper
) -> tuple[Nest, States, list[Block]] | None:
    """The output, the last state and the blocks, from one pass to find the states and one over all steps at once.

    None, with nothing changed, if the layer does not give the same result both ways: it draws random numbers, moves a
    buffer, mixes rows, or holds tensors that are sized for the batch.
    """
    steps = steps_of(x)
    setting = Setting(layer.modules, leaves(x)[0].device)
    outputs, states = [], [copied(state)]
    # With gradients on, and captured at first, so that what the layer derives from its weights and caches has a graph.
    with setting.again():
        before = setting.moment()
        for t, x_t in enumerate(single_steps(copied(x))):
            if t:
                y_t, after = detached(layer.run(x_t, copied(states[-1]), masks[t : t + 1]))
            else:
                first = evaluate(layer, x_t, states[0], masks[:1], 1, keeper)
                y_t, after = first.y, first.after
            outputs.append(y_t)
            states.append(after)
            if t in (0, steps - 1) and setting.moment(before).bytes_beyond(before):
                return None
    y = gather(torch.cat, outputs)

    # A state of None has no rows to fold, and the steps that become history must not hold on to the others.
    edges = {0, int(len(leaves(states[0])) != len(leaves(states[1]))), max(0, steps - keep), steps}
    blocks = []
    with setting.again():
        for start, stop in pairwise(sorted(edges)):
            at = slice(start, stop)
            given = tree_map(lambda leaf, at=at: as_leaf(_folded(leaf.detach()[at]), leaf.requires_grad), x)
            try:
                entering, leaving = _rows(layer, states[at]), _rows(layer, states[start + 1 : stop + 1])
                lasting = keeper if stop > steps - keep else None
                blocks.append(evaluate(layer, given, entering, masks[at].folded(), stop - start, lasting))
            except torch.OutOfMemoryError:
                raise
            except Exception:  # the steps ran one by one, so it is the folding that the layer cannot take
                return None
            expected = [*(_folded(leaf[at]) for leaf in leaves(y)), *leaves(leaving)]
            if not agree(leaves([blocks[-1].y, blocks[-1].after]), expected):
                return None
    return y, states[-1], blocks


def _folded(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1).unsqueeze(0)


def _rows(layer: Layer, states: list[States]) -> States:
    return states[0] if len(states) == 1 else layer.map_rows(lambda dim, *parts: torch.cat(parts, dim), *states)
