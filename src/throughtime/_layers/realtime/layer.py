"""The layer behind `RealTime`. When it drops a step's activations, it folds the step into the state's derivative."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..._autograd.attach import Cotangents, Gradients, unique
from ..._autograd.derived import CANNOT_FOLLOW, is_derived_weight
from ..._autograd.parts import parts_of
from ..._autograd.replay import without_autocast
from ..._interface.layer import (
    Choice,
    Layer,
    Pull,
    Settings,
    States,
    Trace,
    Use,
    batch_of,
    foreign_history,
    inexact_history,
    moved,
    steps_of,
)
from ..._interface.masks import Masks
from ..._nest import Nest, copied, leaves
from ..._record.observer import Observer, observing
from ..._record.python_state import PythonState
from ..._scan.layer import ProgramLayer
from ..._scan.mixed import pieces_of
from ..._scan.search import Ready
from ..._scan.trace import ProgramTrace
from ..._torch_private import DisableTorchFunction
from ..chain import Chain
from ..wiring import STRAIGHT
from .derivative import Share, add_gradients, advanced, check_size, planned, restart_overflows, room_for
from .form import Form, Part, precise
from .jacobians import jacobians_of
from .units import Owners

_NOT_LINEAR = (
    "RealTime takes the derivative forward in time, which needs a backward pass that is linear and can be repeated. "
    "These layers have a hook or a custom Function whose backward pass is not known to be so: it may clip, normalise "
    "or add noise to the gradient, or change something. Remove that, and clip the weights' gradients instead; or use "
    "tt.Sliding(k) or tt.Overlap(n)."
)
_UNFROZEN = (
    "A weight has been unfrozen in mid-stream, but RealTime has no derivative for the steps at which it was frozen. To "
    "start all derivatives anew, call reset(), or set `rnn.state = rnn.state`. To pause a weight's learning and "
    "keep its derivative, leave requires_grad on and set its learning rate to 0."
)
_SLOW = "; with no program, RealTime takes a backward pass for each row and element of the state"


def still_frozen(modules: Sequence[nn.Module], before: Sequence[Tensor]) -> list[Tensor]:
    """The frozen weights of the modules. Raises an error if one of those from `before` no longer is."""
    if any(weight.requires_grad for weight in before):
        raise ValueError(_UNFROZEN)
    return [weight for weight in parts_of(modules).weights() if not weight.requires_grad]


class RealTimeLayer(Layer):
    """Wraps the recurrent layers so that their trace is a `Carried`. `memory` limits the size of the derivative."""

    def __init__(self, core: Layer, memory: int | None = None) -> None:
        super().__init__(core.modules, core.initial, core.batch_dims)
        self.core, self.memory, self.owns_state, self.context = core, memory, core.owns_state, core.context
        plain = core.plain if isinstance(core, ProgramLayer) else core
        if isinstance(core, Chain) and core.wiring is STRAIGHT:
            plain = Chain(core.stages, as_one=True)
        self.program = ProgramLayer(plain, core.settings or Settings("auto", 1), always=True)

    @property
    def device(self) -> torch.device | None:
        return self.core.device

    def with_context(self, context: Nest) -> "RealTimeLayer":
        return RealTimeLayer(self.core.with_context(context), self.memory)

    def run(self, x: Nest, state: States, masks: Masks) -> tuple[Nest, States]:
        return self.core.run(x, state, masks)

    def choices(self, x: Nest, state: States, use: Use) -> list[Choice]:
        found = self.program.choices(x, state, use)
        compiled = isinstance(self.program.rehearse(x, state), Ready)
        return found if compiled else [each._replace(reason=each.reason + _SLOW) for each in found]

    def record(
        self, x: Nest, state: States, masks: Masks, past: Trace | None, keep: int, sliding: bool
    ) -> tuple[Nest, States, "Carried"]:
        assert past is None or isinstance(past, Carried)
        recent, steps = None if past is None else past.recent, steps_of(x)
        frozen = still_frozen(self.modules, () if past is None else past.frozen)
        with observing(observer := Observer()):
            y, state, recent = self.program.record(
                x, state, masks, recent, steps + (recent.steps if recent else 0), False
            )
        doubtful = [piece for piece in pieces_of(recent.last(steps)) if not piece.summable]
        if doubtful and (any(isinstance(each, ProgramTrace) for each in doubtful) or not observer.is_linear()):
            raise ValueError(_NOT_LINEAR)
        if any(map(is_derived_weight, recent.sources())):
            raise ValueError(CANNOT_FOLLOW)
        with DisableTorchFunction():
            form = Form.of(self, state, batch_of(x))
        if past is None:
            past = Carried(self, form, (), recent, steps, frozen=frozen)
            check_size(past.plan()[0], form, self.memory)
            return y, state, past
        if form.shapes() != past.form.shapes():
            raise ValueError(
                f"RealTime needs a state that keeps its shapes, but a row's went from {past.form.shapes()} to "
                f"{form.shapes()}. Give the state a fixed size, or use tt.Sliding(k) or tt.Overlap(n)."
            )
        return (
            y,
            state,
            replace(past, layer=self, form=form, recent=recent, steps=past.steps + steps, frozen=frozen),
        )

    @functools.cached_property
    def weights(self) -> list[Tensor]:
        """Every weight that the layers can reach, in an order that is the same for any copy of them."""
        found = (each for each in PythonState(*self.modules).tensors if each.is_leaf and each.requires_grad)
        return unique([*parts_of(self.modules).weights(), *leaves(self.initial), *found])

    def place_of(self, weight: Tensor) -> int | None:
        return next((place for place, each in enumerate(self.weights) if each is weight), None)

    def adopt(self, exported: Nest, need_dx: bool) -> "Carried":
        if len(exported.get("form", ())) != len(self.modules):
            raise foreign_history()
        form = Form([[Part(*part) for part in own] for own in moved(exported["form"], self.device)], exported["batch"])
        shares = []
        for place, owners, values in exported["derivative"]:
            if place is None:
                raise inexact_history("RealTime cannot find a weight again that the layers neither hold nor close over")
            if place >= len(self.weights):
                raise foreign_history()
            weight = self.weights[place]
            owners = None if owners is None else Owners(*moved(owners, weight.device))
            shares.append(Share(weight, place, owners, values.to(weight.device, precise(weight.dtype))))
            if shares[-1].shape(form) != values.shape:
                raise foreign_history()
        recent = None if exported["recent"] is None else self.program.adopt(exported["recent"], need_dx)
        return Carried(self, form, shares, recent, exported["steps"], frozen=still_frozen(self.modules, ()))

    def signature(self) -> tuple[Any, ...]:
        return RealTimeLayer, self.core.signature()

    def check_state(self, state: States, batch: int, name: str) -> None:
        self.core.check_state(state, batch, name)

    def check_pieces(self, masks: Masks, in_time: bool) -> None:
        self.core.check_pieces(masks, in_time)


@dataclass(frozen=True, eq=False)
class Carried(Trace):
    """A trace of all steps so far. The `recent` ones have activations, and `shares` is the derivative before them."""

    layer: RealTimeLayer
    form: Form
    shares: Sequence[Share]
    recent: Trace | None
    steps: int
    restarted: Tensor | None = None  # the rows whose derivative overflowed when steps were last folded into it
    derived: bool = False  # whether the steps that were folded used a tensor that has a graph of its own
    frozen: Sequence[Tensor] = ()  # the weights whose derivative lacks some of the steps
    shortens = False

    def last(self, steps: int) -> "Carried":
        """This trace cannot be shortened. For the last few steps alone, use `recent`."""
        assert steps >= self.steps
        return self

    def before(self, steps: int) -> "Carried":
        assert self.recent is not None and steps < self.recent.steps
        return replace(self, recent=self.recent.before(steps), steps=self.steps - steps)

    def plan(self) -> tuple[list[Share], int]:
        """The shares that the newest steps need, without values, and the bytes that computing them takes."""
        assert self.recent is not None
        with torch.no_grad(), DisableTorchFunction():
            steps = jacobians_of(self.recent, self.form)[-1]
            plan = planned(self.shares, steps, self.layer.place_of)
            return plan, room_for(plan, steps, self.form)

    def kept(self, steps: int) -> "Carried":
        """Fold all but the last `steps` steps into the derivative. That uses the weights as they are now."""
        if self.recent is None or self.recent.steps <= steps:
            return self
        layer, form, shares, leaving = self.layer, self.form, self.shares, self.recent.before(steps)
        with torch.no_grad(), DisableTorchFunction():
            for stretch in jacobians_of(leaving, form):
                plan = planned(shares, stretch, layer.place_of)
                check_size(plan, form, layer.memory)
                shares = advanced(shares, plan, stretch, form, layer.memory)
            derived = self.derived or not all(source.is_leaf for source in leaving.sources())
            restarted = restart_overflows(shares)
        recent = self.recent.kept(steps) if steps else None
        return replace(self, shares=shares, recent=recent, restarted=restarted, derived=derived)

    def cut(self) -> "Carried":
        return replace(self, derived=False) if self.derived else self

    def sources(self) -> list[Tensor]:
        weights = (share.weight for share in self.shares if share.weight.requires_grad)
        return unique([*weights, *(self.recent.sources() if self.recent else ())])

    def pull(
        self, dy: Cotangents, dstate: Sequence[Cotangents], window: int | None, need_dx: bool, into: Gradients
    ) -> Pull:
        found = Pull([], list(dstate)) if self.recent is None else self.recent.pull(dy, dstate, None, need_dx, into)
        if self.shares:
            with without_autocast(self.shares[0].weight.device):
                add_gradients(self.shares, functools.partial(self.form.packed, found.dstate), into)
        return Pull(found.dx, [[None] * len(own) for own in self.form.layers])

    def scrub(self) -> None:
        """Nothing is needed, since the derivative is always finite."""

    def export(self) -> Nest:
        shares = [[share.place, share.owners and list(share.owners), share.values] for share in self.shares]
        exported = {
            "batch": self.form.batch,
            "steps": self.steps,
            "form": [[list(part) for part in own] for own in self.form.layers],
            "derivative": shares,
        }
        return copied(exported) | {"recent": None if self.recent is None else self.recent.export()}
