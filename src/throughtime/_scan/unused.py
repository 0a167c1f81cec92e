"""The backward pass of a program for a loss that leaves out the outputs of some steps.

Autograd skips what only such an output needs. Zeros in its place give the same gradient, unless the backward pass is
not linear or meets ``0 * NaN``. Then the steps are pulled in runs, each with only the outputs that it has in the loss.
"""

import cmath
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from .._autograd.attach import Cotangents, Gradients
from . import passes
from .passes import Taped


class Unused(NamedTuple):
    """For each tensor of the output, the steps that the running backward pass brings no gradient."""

    steps: Sequence[set[int]] = ()
    first: int = 0  # the number that the program's first step has in those

    def at(self, step: int) -> list[bool]:
        return [self.first + step in each for each in self.steps]


def gradients(
    taped: Taped, dy: Cotangents, dstate: Cotangents, unused: Unused, need_dx: bool, need_dstate: bool
) -> Cotangents:
    """Those of the input, the first state and the sources."""
    steps, sparse = len(taped.tape), any(unused.steps)
    if not sparse or taped.step.binding.schedule.program.linear:
        dx, entering = passes.backward([taped], dy, dstate, None, need_dx, into := Gradients(), need_dstate)
        found = [*dx, *entering, *into.of(taped.sources)]
        if not sparse or _is_finite(found) or not _is_finite((*dy, *dstate)):
            return found
    cuts = [0, *(step for step in range(1, steps) if unused.at(step) != unused.at(step - 1)), steps]
    into, parts = Gradients(), list[tuple[int, Cotangents]]()
    for start, stop in reversed([*pairwise(cuts)]):
        pairs = zip(dy, unused.at(start), strict=True)
        own = [None if each is None or left_out else each[start:stop] for each, left_out in pairs]
        part, dstate = passes.backward([taped._replace(tape=taped.tape[start:stop])], own, dstate, None, need_dx, into)
        parts.append((start, part))
    return [*passes.whole_dx(parts, steps), *dstate, *into.of(taped.sources)]


def _is_finite(tensors: Cotangents) -> bool:
    return all(cmath.isfinite(each.sum().item()) for each in tensors if each is not None)
