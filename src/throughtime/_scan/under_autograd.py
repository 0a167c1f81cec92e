"""A call of compiled cells with no window. Steps that run as written and programs both join the caller's graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._autograd.replay import ModuleContext, random_state, set_random_state, without_autocast
from .._autograd.state_copies import state_copy
from .._eager.state_checks import check_nests
from .._interface.layer import States, single_steps, take
from .._interface.masks import Masks, select
from .._nest import Nest, gather, leaves, needs_gradient, refill, tree_map
from . import function
from .attributes import leave, read
from .passes import Bound, widened_to_float, with_dtypes
from .search import Outcome, Ready
from .starts import entering, start_flags
from .steps import Steps
from .unused import Unused
from .watch import alone

_FEW_SLICES = 4


class UnderAutograd(Steps):
    taped = False
    unused: Sequence[set[int]] = ()  # as in `Unused`, counted as the masks' offset is
    _slices = 0
    _single_steps: list[Nest] | None = None
    _owns_state = False  # whether `state` shares no memory with the caller's or with the user's objects

    def result(self) -> tuple[Nest, States]:
        """The output, and the last state or, with `all_states`, the state after each step."""
        self.run()
        if len(self.outputs) > 1:
            check_nests(None, self.outputs[0], self.outputs[-1])
        y = gather(torch.cat, self.outputs) if len(self.outputs) > 1 else self.outputs[0]
        if self.search.all_states:
            return y[0], y[1]
        return y, self.state if self._owns_state or self.plain.owns_state else state_copy(self.state)

    def take_over(self, outcome: Outcome) -> None:
        super().take_over(outcome)
        self._owns_state = outcome.trace is not None

    def _inputs(self, steps: int) -> Nest:
        """The input of the next steps. The backward pass of a slice fills a whole tensor, so there are only a few."""
        if steps == self.count:
            return self.x
        self._slices += 1
        if self._slices <= _FEW_SLICES or not any(leaf.requires_grad for leaf in leaves(self.x)):
            return take(self.x, slice(self.t, self.t + steps))
        self._single_steps = self._single_steps or single_steps(self.x)
        return gather(torch.cat, self._single_steps[self.t : self.t + steps])

    def as_written(self, steps: int) -> Outcome:
        x, masks = self._inputs(steps), self.masks[self.t : self.t + steps]
        if steps == 1 and self.count > 1:  # a program leaves the input as it is, even if the cell writes to it
            x = tree_map(lambda leaf: leaf if leaf.requires_grad else leaf.clone(), x)
        state = self.state if self.t or self.plain.owns_state else state_copy(self.state)
        if not self.search.all_states:
            return Outcome(steps, *self.plain.run(x, state, masks))
        y, states = self.plain.run_all(x, state, masks)
        return Outcome(steps, (y, states), tree_map(lambda leaf: leaf[-1].clone(), states))

    def by_program(self, ready: Ready, steps: int) -> Outcome | None:
        bound, step, masks = ready.bound, ready.bound.step, self.masks[self.t : self.t + steps]
        state = self.state
        if ready.places:  # the graph must not hold a tensor that `leave` writes to
            held = zip(ready.places, read(ready.places), strict=True)
            state = [*(tree_map(Tensor.clone, own) if place.in_place else own for place, own in held), *state]
        given = widened_to_float(state)
        with function.outside_autograd():
            x = self.x if steps == self.count else take(self.x, slice(self.t, self.t + steps))
        found = function.run(
            bound,
            leaves(widened_to_float(x)),
            needs_gradient(self.x),  # a slice that is taken outside autograd does not always show that
            entering(bound, self.plain, given, masks),
            start_flags(bound, masks, leaves(x)[0].shape[:2], self.now().opens),
            masks.real,
            lambda done: leaves(widened_to_float(self._inputs(done))),
            self.rerun(bound),
            Unused(self.unused, masks.offset),
        )
        if found is None:
            return None
        y, after = step.output(found[0]), step.state.nest(found[1])
        done = len(found[0][0])
        if self.search.all_states:
            y = y[0], self._every_state(bound, y[1], after, masks[:done])
        if ready.places:
            count = len(ready.places)
            leave(ready.places, with_dtypes(after[:count], state[:count]))
            y, after = (y[0], y[1][count:]) if self.search.all_states else y, after[count:]
        return Outcome(done, *ready.as_watched(y, after), bound)

    def _every_state(self, bound: Bound, shown: States, last: States, masks: Masks) -> States:
        """The states that the program put out, with their batch axes back in place."""
        found = []
        for each, final, dim in zip(leaves(shown), leaves(last), bound.step.state.dims, strict=True):
            if masks.real is not None:  # padding comes last in a row, and shows the row's last state
                each = select(masks.real, each, final.movedim(dim, 0).expand_as(each), 0)
            found.append(each.movedim(1, dim + 1))
        return refill(shown, found)

    def rerun(self, bound: Bound) -> function.Rerun | None:
        """Built-in layers once more under autograd, for second derivatives."""
        device, draws = bound.step.binding.device, bound.step.binding.schedule.program.draws
        if self.cells or (draws and len(self.plain.modules) > 1):  # several layers would draw in another order
            return None
        random = random_state(device) if draws else None
        plain, step, masks, all_states = self.plain, bound.step, self.masks, self.search.all_states
        blank = [own is None for own in self.state]

        def rerun(inputs: Sequence[Tensor], parts: Sequence[Tensor | None]) -> list[Tensor]:
            states = [None if waits else own for waits, own in zip(blank, step.state.nest(parts), strict=True)]
            with ModuleContext((), device).again(), alone(), without_autocast(device):
                if random is not None:
                    set_random_state(random, device)
                y, after = (plain.run_all if all_states else plain.run)(step.x.nest(inputs), states, masks)
            if not all_states:
                return leaves((y, after))
            shown = plain.map_rows(lambda dim, leaf: leaf.movedim(dim + 1, 1), after)
            return leaves((y, shown, tree_map(lambda leaf: leaf[-1], after)))

        return rerun
