"""`RealTime` in the compiled online loop: this owns the carried derivative, and prepares the kernel that updates it."""

import math
from array import array
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import programs
from .._ir.schedule import LINE, whole_lines
from .._layers.realtime.by_row import follows_by_row
from .._layers.realtime.derivative import Share, check_size
from .._layers.realtime.form import Form
from .._layers.realtime.layer import Carried, RealTimeLayer
from .._layers.realtime.units import Owners, owners_of
from .._nest import Nest, copied
from .._scan.tape import whole
from .._scan.trace import Part, ProgramTrace, alike
from .adapter import Adapter, Calls, Shared, address, words, zeros


class _Memory(NamedTuple):
    """Everything that the kernel carries from step to step. Its `Job` describes the fields."""

    derivative: Tensor
    past_tapes: Tensor
    past_weights: Tensor
    counts: Tensor


class RealTimeAdapter(Adapter):
    """Layers that run as one compiled step. The loop's tape holds only the steps that wait for a label."""

    @classmethod
    def over(cls, layer: RealTimeLayer, x: Nest) -> "RealTimeAdapter | None":
        """None if only the ordinary loop can run the layer. That loop also raises the errors for what neither can."""
        plain = Adapter.of(layer.program, x)
        if plain is None or not follows_by_row(plain.step) or not plain.program.linear:
            return None
        if any(each.kind == "rows" for each in plain.program.operands):
            return None
        binding, batch = plain.step.binding, x.shape[1]
        sources, sums = plain.bound.of_roots(binding.sources), plain.program.sums
        for source, parts in zip(sources, binding.direct_sums or (), strict=True):
            if not source.is_leaf or any(sums[i].size != source.numel() or sums[i].kind == "scatter" for i in parts):
                return None
        # The kernel needs the same form of derivative for all weights: dense, or by units.
        owners = {i: each for i, each in owners_of(binding, batch).items() if sources[i].requires_grad}
        return cls(layer, plain, x, owners) if len({each is None for each in owners.values()}) == 1 else None

    def __init__(self, layer: RealTimeLayer, plain: Adapter, x: Tensor, owners: dict[int, Owners | None]) -> None:
        from .realtime_tables import row_by_row, saved_operands, terms_of

        super().__init__(plain.layer, plain.bound, x)
        binding, state, batch = self.step.binding, self.program.state, x.shape[1]
        sources = self.bound.of_roots(binding.sources)
        self.outer, self.form = layer, Form.of(layer, self.unpacked(zeros(batch, state)), batch)
        self.shares = [Share(sources[i], layer.place_of(sources[i]), each, None) for i, each in owners.items()]
        check_size(self.shares, self.form, layer.memory)

        # The weights that affect the state come first. They are padded to an odd number of cache lines, so that the
        # rows of the derivative spread over the cache.
        others = [i for i, source in enumerate(sources) if source.requires_grad and i not in owners]
        *first, end = accumulate((whole_lines(sources[i].numel()) for i in owners), initial=0)
        self.carried = end | LINE
        *rest, self.size = accumulate((whole_lines(sources[i].numel()) for i in others), initial=self.carried)
        offsets = dict(zip([*owners, *others], [*first, *rest], strict=True))
        self.offsets = [(sources[i], at) for i, at in offsets.items()]

        units, self.layout = self.shares[0].owners, row_by_row(binding.schedule)
        self.members = torch.arange(state, device="cpu")[:, None] if units is None else units.members
        self.terms = [terms_of(self.layout, at, (binding.direct_sums or [])[i]) for i, at in offsets.items()]
        self.past_size = saved_operands(self.layout.schedule)[1]
        self.block, unit_size = self._block() if units is None else 0, len(self.members)
        self.carrying_work = (unit_size + self.block) * (self.work + 2 * self.carried)
        self.carrying_work += unit_size**2 * self.carried // max(1, self.block)
        self.memory: _Memory | None = None

    def _block(self) -> int:
        """How many steps to fold into a dense derivative at once.

        With a longer block the folds are rarer, but each gradient goes back through more waiting steps. This balances
        the two costs, and keeps the memory for the waiting steps within twice that of the derivative.
        """
        state, batch = self.program.state, self.form.batch
        balanced = math.sqrt(state**2 * self.carried / (self.work + self.carried))
        per_step = self.past_size + batch * self.width + (state + 1) * self.layout.deferred.frame.pitch
        return max(1, int(min(balanced, 2 * batch * state * self.carried / per_step)))

    def _blank(self) -> _Memory:
        return _Memory(
            zeros(self.form.batch, len(self.members), self.carried),
            zeros(self.block, self.form.batch, self.width),
            zeros(self.block, self.past_size),
            torch.zeros(2, dtype=torch.int64, device="cpu"),
        )

    def _described(self) -> list[Any]:
        """Everything that the layout of the `_Memory` depends on."""
        places, offsets = [share.place for share in self.shares], [at for _, at in self.offsets]
        return [self.step.binding.fingerprint, places, offsets, self.carried, self.block, self.past_size]

    def continues(self, other: Adapter) -> bool:
        if not isinstance(other, RealTimeAdapter):
            return False
        return super().continues(other) and other._described() == self._described()

    def take_over(self, other: Adapter) -> None:
        assert isinstance(other, RealTimeAdapter)
        self.memory = other.memory or self._blank()

    def tape_of(self, history: Nest, batch: int) -> Tensor | None:
        """This also loads the derivative into `memory`."""
        trace = self.outer.adopt(history, False)
        parts = trace.recent.parts if isinstance(trace.recent, ProgramTrace) else []
        if (trace.recent is not None and not parts) or not all(alike(part.taped, self.taped) for part in parts):
            return None
        ours = {id(share.weight): (share.owners, at) for share, (_, at) in zip(self.shares, self.offsets, strict=False)}
        memory = self._blank()
        for share in (share for share in trace.shares if share.weight.requires_grad):
            owners, at = ours.get(id(share.weight), (None, None))
            if at is None or (owners is not None and not owners.equals(share.owners)):
                return None
            values = (share if owners else share.dense(self.program.state)).values
            assert values is not None
            memory.derivative[..., at : at + values.shape[2]] = values
        memory.counts[1] = trace.steps - sum(part.steps for part in parts)
        described, *unfolded = history.get("unfolded", [None])
        if described == self._described() and [each.shape for each in unfolded] == [each.shape for each in memory]:
            for own, stored in zip(memory, unfolded, strict=True):
                own.copy_(stored)
        self.memory = memory
        return torch.cat([zeros(0, batch, self.width), *(part.tape for part in parts)])

    def history_of(self, tape: Tensor) -> Nest:
        """The trace as the ordinary loop exports it, with all steps folded into the derivative.

        A copy of the memory before that fold goes with it, from which this loop continues with the very same bits.
        """
        from .._kernels.realtime import job, launch

        assert self.memory is not None
        memory, unfolded = self.memory, {}
        if waiting := int(memory.counts[job.WAITING]):
            derivative, tapes, weights, counts = copied(list(memory))
            tapes[waiting:] = weights[waiting:] = 0  # left over from the block before
            unfolded["unfolded"] = [self._described(), derivative, tapes, weights, counts]
            memory = memory._replace(derivative=memory.derivative.clone(), counts=memory.counts.clone())
            call, _, _held = self._call(memory, None)
            call[job.Job._fields.index("purpose")] = job.FOLD
            launch.run(call.buffer_info()[0])
        pairs = zip(self.shares, self.offsets, strict=False)
        shares = [share._replace(values=memory.derivative[..., at : at + each.numel()]) for share, (each, at) in pairs]
        recent = ProgramTrace([Part(self.taped, whole(tape))]) if len(tape) else None
        steps = int(memory.counts[job.TAKEN]) + len(tape)
        return Carried(self.outer, self.form, shares, recent, steps).export() | unfolded

    def calls(self, shared: Shared) -> Calls:
        from .._kernels.realtime import launch

        assert self.memory is not None
        fields, _, held = super().calls(shared._replace(trained=set()))  # the forward call alone
        call, gradient, also_held = self._call(self.memory, shared.dy)
        gradients = {id(weight): address(gradient) + 4 * at for weight, at in self.offsets}
        return Calls(fields | {"carry": call, "carry_entry": launch.ENTRY}, gradients, (held, also_held))

    def _call(self, memory: _Memory, dy: Tensor | None) -> tuple["array[int]", Tensor, Any]:
        """The kernel's arguments, its output, and what must stay alive with them. Without `dy` it can only fold."""
        from .._kernels.products import PANEL
        from .._kernels.realtime.job import Job
        from .realtime_tables import snapshots_of, table_over, weight_of

        schedule, batch, unit_size, held = self.layout.schedule, self.form.batch, len(self.members), list[Tensor]()
        kernel, gradient = programs.kernel_of(schedule), zeros(self.size)
        plan = kernel.fields
        table = programs.operand_table(schedule, schedule.backward_operands, self.backward_operands, batch, held)
        firsts = list(accumulate(map(len, self.terms), initial=0))
        weights = [
            weight_of(self.layout, at, share.owners, terms, first, held)
            for share, (_, at), terms, first in zip(self.shares, self.offsets, self.terms, firsts, strict=False)
            if share.owners is not None
        ]
        snapshots = snapshots_of(schedule, table) if self.block else []
        past_tables = [array("q", table_over(schedule, copy)) for copy in memory.past_weights]
        largest = PANEL if self.block else max(share.weight.numel() for share in self.shares)
        fields = {
            **memory._asdict(),
            "operands": array("q", table),
            "seeds": zeros(unit_size, plan.state + 1).scatter_(1, self.members, 1)[:, :-1].contiguous(),
            "dy": dy,
            "gradient": gradient,
            "terms": array("q", chain(*chain(*self.terms))),
            "weights": array("q", chain(*weights)),
            "entering": zeros(1 + unit_size, plan.state + 1),
            "past_operands": array("q", [each.buffer_info()[0] for each in past_tables]),
            "snapshots": array("q", chain(*snapshots)),
            "spare": zeros(unit_size, largest),
            "frames": zeros(unit_size + 1, plan.work),
            "copies": zeros(unit_size + 2, plan.width),  # whole vectors are read past the end of the last
            "pending": zeros(max(1, self.block) * (unit_size + 1), plan.pending),
            "packed": zeros(plan.packed_backward + 1),
            "zeros": zeros(max(plan.widest, PANEL) + LINE),
            "one": zeros(1) + 1,
        }
        job = words(
            Job, **fields, plan=kernel.plan, batch=batch, unit_size=unit_size, carried=self.carried, size=self.size,
            carried_terms=firsts[len(self.shares)], term_count=firsts[-1], weight_count=len(weights),
            block=self.block, past_size=self.past_size, snapshot_count=len(snapshots),
        )  # fmt: skip
        return array("q", job), gradient, (fields, held, kernel, past_tables)
