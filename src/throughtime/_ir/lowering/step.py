"""From a recording to a program.

Each recorded operation is of one of three kinds. One that changes from step to step becomes nodes: those of its
formula, or a call. One that is the same at every step, such as the normalising of a weight, is run by torch once a
call. One that works on a sum over the steps finishes a weight's gradient, and is run by torch once a
backward pass.
"""

import functools
import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch

from ..._record.linearity import nonlinear_op, why_not_linear
from ..._record.recording import Op, Recording, Ref, Unsupported
from ..binding import Binding, Lowered, Total, as_dtype, constant_op, fill_of
from ..checks import Checks, Probe
from ..own_gradients import check_own_gradients
from ..program import Program, Target, columns_for, is_integer
from ..strides import Rows
from .builder import Builder
from .calling import Made, called
from .fusing import fused
from .pairs import Pair
from .roots import Roots
from .summing import Wait, waits_of
from .symbols import HALVES, HELD, InSum, Mixing, NoFormula, Reduction, Symbol, cat, row_shape

_PRODUCTS = {"mm", "bmm", "mv", "convolution_backward"}
_ASSERTIONS = {"linalg_check_errors": "ne", "assert_async": "eq"}  # how their argument compares with 0 if they raise


class Request(NamedTuple):
    """The recorded step's arguments were `inputs` tensors, then the tensors of the state, then the start flags."""

    target: Target
    inputs: int
    batch_dims: Sequence[int] | None  # of the state's tensors. None asks for a program of one row
    discards_a_step: bool  # whether it computed both a first step and an ordinary one, and kept one for each row
    lasting: bool  # whether its steps stay in a window
    may_pad: bool


def lower(recording: Recording, checks: Checks, request: Request) -> Binding:
    """Turn a recorded step into a program, or raise `Unsupported`. The probes of `checks` are its last output."""
    for op in recording.ops:
        if any(recording.roots[ref.root].kind == "outside" for ref in op.writes):
            raise Unsupported(f"it writes to a tensor outside its state: {op.name} at {op.line}")
    lowering = _Lowering(recording, checks, request, False)
    lowered = lowering.run()
    if lowering.builder.noise and lowering.builder.draws:  # they would take turns at the generator call by call
        lowered = _Lowering(recording, checks, request, True).run()
    check_own_gradients(lowered.program, request.discards_a_step)
    return Binding(recording, lowered)


class _Lowering:
    def __init__(self, recording: Recording, checks: Checks, request: Request, calls_draws: bool) -> None:
        self.recording, self.checks, self.request, self.calls_draws = recording, checks, request, calls_draws
        self.given = [ref.root for ref in (*recording.inputs, *filter(None, recording.cotangents))]
        self.gradients = recording.derived(ref.root for ref in recording.cotangents if ref)
        self.drawn = [ref.root for op in recording.ops if op.draws for ref in op.results]
        dtypes = {recording.roots[root].ref.as_real().dtype for root in recording.derived([*self.given, *self.drawn])}
        if odd := dtypes - HELD:
            raise Unsupported(f"it computes with {min(map(str, odd))}")
        real = functools.reduce(
            torch.promote_types, [each for each in dtypes if each.is_floating_point] or [torch.float32]
        )
        batch = 1 if request.batch_dims is None else recording.inputs[0].shape[0]
        self.builder = Builder("replay" if real in HALVES else request.target, real, batch)
        self.roots, self.device = Roots(recording, self.builder), recording.roots[self.given[0]].tensor.device
        self.likes: dict[int, Ref] = {}  # for a root that is only filled: the tensor whose shape it took
        self.totals: dict[int, Total] = {}
        self.summed: set[int] = set()  # the roots that only exist as sums over the steps
        self.left: list[Op] = []  # for torch to run
        self.finishing: list[Op] = []
        self.fused = self.called = 0

    def run(self) -> Lowered:
        recording, builder, inputs = self.recording, self.builder, self.request.inputs
        x, state, start = recording.inputs[:inputs], recording.inputs[inputs:-1], recording.inputs[-1:]
        outputs, dims = len(recording.outputs) - len(state), self.request.batch_dims or [0] * len(state)
        y, after = recording.outputs[:outputs], recording.outputs[outputs:]
        sources, todo = self._sources(), self._todo()
        columns = self._give("x", x, x, [0] * inputs)
        self._give("state", state, state, dims)
        if self.request.batch_dims is not None:
            flags = Symbol.of(builder, builder.node("start", (), (), builder.real, 0), start[0].shape, Rows(0))
            self.roots.write(start[0], flags)
        probed = self._forward([pair for pair in todo if not pair[0].backward])
        ends = [[*self._nodes(y, y, [0] * outputs), *probed], self._nodes(after, after, dims), [], []]
        faults = (
            [functools.reduce(functools.partial(builder.elementwise, "maximum"), builder.faults)]
            if builder.faults
            else []
        )
        activations = self._activations([op for op, _ in todo if op.backward])
        if any(recording.cotangents):
            builder.begin_backward()
            self._give("dy", recording.cotangents[:outputs], y, [0] * outputs)
            self._give("dstate", recording.cotangents[outputs:], after, dims)
            for op, wait in (pair for pair in todo if pair[0].backward):
                self._lower(op, wait)
            ends[2] = self._nodes(recording.gradients[:inputs], x, [0] * inputs)
            ends[3] = self._nodes(recording.gradients[inputs:-1], state, dims)
        for _, ref in sources:
            if ref.root not in self.summed and self.roots.fills.get(ref.root) != 0:
                self._sum_over_steps(ref.root)

        saved = [node for _, node, _ in activations]
        nodes, number, operands = builder.compacted([*chain(*ends), *faults, *saved])

        def renumbered(indices: Sequence[int]) -> tuple[int, ...]:
            return tuple([number[index] for index in indices])

        program = Program(
            nodes=nodes,
            operands=tuple([operand for _, operand in operands]),
            dtype=builder.real,
            inputs=columns,
            noise=builder.noise,
            y=renumbered(ends[0]),
            after=renumbered(ends[1]),
            faults=renumbered(faults),
            boundary=sum(builder.boundary is None or index < builder.boundary for index in number),
            dx=renumbered(ends[2]),
            dstate=renumbered(ends[3]),
            sums=tuple([each._replace(args=renumbered(each.args)) for each in builder.sums]),
            linear=why_not_linear(recording) is None,
            activations=renumbered(saved),
        )
        return Lowered(
            program=program,
            target=builder.target,
            batch=builder.batch,
            keys=[key for key, _ in operands],
            left=self.left,
            totals=self.totals,
            finishing=self.finishing,
            sources=sources,
            activations=[(ref, rows) for ref, _, rows in activations],
            operations=(self.fused, self.called),
            never=[ref is None for ref in recording.gradients[:-1]],
        )

    def _sources(self) -> list[tuple[int, Ref]]:
        """The outside roots that get a gradient, each with that gradient."""
        roots = {id(root.tensor): i for i, root in enumerate(self.recording.roots) if root.kind == "outside"}
        return [(roots[id(source)], ref) for source, ref in self.recording.sources if ref and id(source) in roots]

    def _todo(self) -> list[tuple[Op, Wait]]:
        recording = self.recording
        asserted = [ref for op in recording.ops if self._asserts(op) for ref in op.inputs]
        probed = [each.source for each in (*self.checks.probes, *self.checks.guards)]
        in_step = [*recording.outputs, *filter(None, recording.gradients), *probed, *asserted]
        gradients = [gradient for _, gradient in self._sources()]
        needed = set(map(id, recording.needed([*in_step, *gradients])))
        ops = [op for op in recording.ops if id(op) in needed or self._asserts(op)]
        waits = waits_of(
            ops, [*self.given, *self.drawn], (ref.root for ref in in_step), (ref.root for ref in gradients)
        )
        return list(zip(ops, waits, strict=True))

    @staticmethod
    def _asserts(op: Op) -> bool:
        return not (op.results or op.writes or op.backward) and bool(op.inputs)

    def _forward(self, todo: Sequence[tuple[Op, Wait]]) -> list[int]:
        """Lower the forward pass. Returns the node of the probes, if there are any."""
        waits, probed = {id(op): wait for op, wait in todo}, dict[int, Symbol]()
        for position, op in enumerate([*self.recording.ops, None]):
            for index, probe in enumerate((*self.checks.probes, *self.checks.guards)):
                if probe.position == position:
                    probed[index] = self._probe(probe)
            if op is not None and id(op) in waits:
                self._lower(op, waits[id(op)])
        columns = [probed.pop(index).unsqueeze(1) for index in range(len(self.checks.probes))]
        for flags in probed.values():
            flags.fails()
        return [cat(columns, 1).node(Rows(0))] if columns else []

    def _probe(self, probe: Probe) -> Symbol:
        """Each row's share in a number that a branch reads."""
        symbol, batch = self.roots.read(probe.source), self.builder.batch
        if is_integer(symbol.dtype):  # all that follows from it is computed in floats
            (symbol.to(self.builder.real).abs() > 1 / torch.finfo(self.builder.real).eps).fails()
        symbol = symbol.to(self.builder.real)
        if symbol.rows is None and batch > 1:
            raise Mixing(f"it branches on single rows of the batch at {probe.line}")
        node = symbol.node(symbol.rows)
        return probe.reduction.within_row(
            Symbol.of(self.builder, node, (batch, self.builder.nodes[node].size), Rows(0))
        )

    def _give(self, op: str, refs: Sequence[Ref | None], like: Sequence[Ref], dims: Sequence[int]) -> int:
        """Make a node `op` for each of these tensors, which lie side by side. Returns their columns."""
        builder, at = self.builder, 0
        for ref, real, dim in zip(refs, map(Ref.as_real, like), dims, strict=True):
            shape = row_shape(real.shape, Rows(dim), builder.batch)
            if ref is not None:
                node = builder.node(op, (), shape[shape[:1] == (1,) :], real.dtype, at)
                self.roots.write(ref, Symbol.of(builder, node, real.shape, Rows(dim)), is_new=True)
            at += math.prod(shape) * columns_for(real.dtype, builder.real)
        return at

    def _nodes(self, refs: Sequence[Ref | None], like: Sequence[Ref], dims: Sequence[int]) -> list[int]:
        """The node of each of these tensors, with zeros for each that is None."""
        builder, found = self.builder, []
        for ref, real, dim in zip(refs, map(Ref.as_real, like), dims, strict=True):
            if ref is not None:
                found.append(self.roots.read(ref).node(Rows(dim)))
            elif real.dtype.is_floating_point:
                found.append(Symbol.number(builder, 0, real.dtype).broadcast(real.shape).node(Rows(dim)))
            else:
                columns = math.prod(real.shape) // builder.batch * columns_for(real.dtype, builder.real)
                found.append(builder.literal(0, (columns,), builder.real))
        return found

    def _activations(self, backward: Sequence[Op]) -> list[tuple[Ref, int, Rows | None]]:
        """The tensors that the backward pass reads from the forward pass, each with its node and its rows."""
        found, read = [], {_untransposed(ref) for op in backward for ref in op.inputs if self.roots.varies(ref)}
        for ref in sorted(read, key=lambda ref: (ref.root, ref.offset, ref.shape, ref.stride, str(ref))):
            if 0 not in ref.shape:
                symbol = self.roots.read(ref._replace(conj=False, neg=False))
                found.append((ref, symbol.node(symbol.rows), symbol.rows))
        return found

    def _sum_over_steps(self, root: int) -> None:
        if root not in self.totals:
            self._keep_total(root, self.roots.read(self.recording.roots[root].ref).over_steps())

    def _keep_total(self, root: int, total: Symbol) -> None:
        assert isinstance(total.source, InSum)
        self.totals[root] = Total(total.source.position, tuple(chain(*total.axes)), total.offset)

    def _lower(self, op: Op, wait: Wait) -> None:
        varies = [ref.root for ref in op.inputs if self.roots.varies(ref) and ref.root not in self.summed]
        written = {ref.root for ref in op.writes}
        try:
            if any(ref.root in self.summed for ref in op.inputs) or (written & self.totals.keys()):
                self._finish(op, wait, varies)
            elif not varies and not op.draws:
                self._leave(op)
            elif not op.results and not written:
                self._assert(op)
            elif wait.can_wait and not self.request.lasting and op.name in _PRODUCTS:
                self._finish(op, wait, varies)
            else:
                self._by_nodes(op, wait, varies)
        except Unsupported as error:
            raise type(error)(f"{error}: {op.name} at {op.line}") from None

    def _finish(self, op: Op, wait: Wait, varies: Sequence[int]) -> None:
        if not wait.can_wait:
            raise Unsupported("its backward pass overwrites a gradient that it has used")
        for root in varies:
            self._sum_over_steps(root)
        self.summed.update(ref.root for ref in (*op.results, *op.writes))
        self.finishing.append(op)

    def _leave(self, op: Op) -> None:
        """Keep an operation that is the same at every step for torch."""
        roots, recorded = self.roots, self.recording.roots
        made = {ref.root for ref in (*op.results, *op.writes)}
        if op.writes and (made & roots.operands or any(recorded[root].backward != op.backward for root in made)):
            raise Unsupported("it overwrites a tensor that an earlier operation has read")
        if (fill := fill_of(op)) is not None:
            if fill == 0 or not op.results[0].dtype.is_complex:
                roots.fills[op.results[0].root] = fill
            if op.name.endswith("_like") and roots.varies(op.args[0]):
                self.likes[op.results[0].root] = op.args[0]
            self.left.append(constant_op(op, fill, recorded[op.results[0].root].tensor.device))
            return
        roots.fills = {root: fill for root, fill in roots.fills.items() if root not in made}
        roots.ranges -= made
        if op.name == "arange" and not op.writes and op.args[:-1] in ((), (0,)):
            roots.ranges |= made
        whole = op.args[:1] == (recorded[min(made, default=0)].ref,) and not op.args[0].dtype.is_complex
        if whole and op.name in ("fill_", "zero_") and len(op.inputs) == 1:
            roots.fills[op.args[0].root] = as_dtype((*op.args, 0)[1], op.args[0].dtype)
        self.left.append(op)

    def _assert(self, op: Op) -> None:
        if op.name not in _ASSERTIONS:
            raise Unsupported("it calls an operation only for its effect")
        getattr(self.roots.read(op.args[0]), _ASSERTIONS[op.name])(0).fails()

    def _by_nodes(self, op: Op, wait: Wait, varies: Sequence[int]) -> None:
        if op.draws and op.backward and "_backward" not in op.name:
            raise Unsupported("its backward pass draws random numbers")
        if any(isinstance(each, torch.Generator) for each in (*op.args, *op.kwargs.values())):
            raise Unsupported("it draws from a generator of its own")
        if op.name in ("set_", "resize_", "resize_as_"):
            raise Unsupported("it gives a tensor other memory")
        if op.name in ("as_strided_copy", "as_strided_scatter"):
            raise Unsupported("it finds elements by their place in memory")
        hidden = [ref for ref in op.writes if ref not in op.results]
        made = [*enumerate(op.results), *((op.writes.index(ref) - len(op.writes), ref) for ref in hidden)]
        made = [(position, ref) for position, ref in made if 0 not in ref.shape]
        may_sum = {ref.root for _, ref in made if ref.root not in wait.in_step and self._is_whole(ref)}
        sums = len(self.builder.sums)
        try:
            values = self._by_formula(op, [ref for _, ref in made], wait, may_sum)
            self.fused += 1
        except (NoFormula, Mixing) as error:
            del self.builder.sums[sums:]
            if wait.can_wait:
                return self._finish(op, wait, varies)
            if isinstance(error, Mixing):
                raise
            cotangents = self.gradients.intersection(varies)
            linear = bool(cotangents) and nonlinear_op([op], cotangents) is None
            wanted = [Made(at, ref, linear and ref.root in may_sum) for at, ref in made if ref.root in wait.used]
            wary = self.device.type != "cpu" and (self.request.may_pad or bool(self.checks.probes))
            symbols = called(op, self.roots, wanted, linear, self.device, wary) if wanted else []
            values = {each.ref: symbol for each, symbol in zip(wanted, symbols, strict=True)}
            self.called += 1
        for ref, value in values.items():
            if isinstance(value.source, InSum):
                self._keep_total(ref.root, value)
                self.summed.add(ref.root)
            else:
                self.roots.write(ref, value, is_new=not op.writes)

    def _is_whole(self, ref: Ref) -> bool:
        return ref == self.recording.roots[ref.root].ref

    def _by_formula(self, op: Op, made: Sequence[Ref], wait: Wait, may_sum: set[int]) -> dict[Ref, Symbol]:
        like = None
        if op.draws and "_backward" not in op.name:
            if self.calls_draws:
                raise NoFormula
            first = op.args[0] if isinstance(op.args[0], Ref) and op.args[0].shape == made[0].shape else None
            first = first if first is None or not self._is_whole(first) else self.likes.get(first.root, first)
            like = (
                self.roots.read(first)
                if first
                else Symbol.number(self.builder, 0, made[0].dtype).broadcast(made[0].shape)
            )
        results, found = fused(op, self.roots, like), {}
        if len(results) != len(made):
            raise NoFormula
        for ref, result in zip(made, results, strict=True):
            if ref.root not in wait.used:
                continue
            value: Any = result
            if isinstance(result, Reduction):
                value = result.over_steps() if ref.root in may_sum else result.now()
            value, shape = value.interleaved() if isinstance(value, Pair) else value, ref.as_real().shape
            value = value if math.prod(value.shape) == math.prod(shape) else value.broadcast(shape)
            found[ref] = value if isinstance(value.source, InSum) else value.to(ref.as_real().dtype)
        return found


def _untransposed(ref: Ref) -> Ref:
    """The same elements in the order of their memory. Which way torch reads them depends on a weight's strides."""
    axes = sorted(zip(ref.shape, ref.stride, strict=True), key=lambda axis: (-axis[1], -axis[0]))
    return ref._replace(shape=tuple([size for size, _ in axes]), stride=tuple([stride for _, stride in axes]))
