"""How a program lies in memory, and running its stages. For compiled code.

A *frame* is the working memory of one row at one step. A *stage* works on many frames: it is a matrix product, or a
generated function that does everything between two products.
"""

from typing import Any, NamedTuple

from ..machine import Floats, address_of, floats, invoke, reader, words_type
from ..products import PANEL, dots, fetching_product, pack
from ..routines import inlined, routine
from ..vectors import LANES, fill, load_some, padded, store

OUTER, ROWS, SCATTER = range(3)
FEW = 4  # up to this many rows × steps, packing a matrix costs more than it saves


class Plan(NamedTuple):
    """All in floats. A forward frame begins with the step's row of the tape."""

    inputs: int
    state: int
    noise: int
    outputs: int
    width: int  # of the tape, whose columns follow
    state_at: int
    x_at: int
    noise_at: int
    start_at: int
    real_at: int
    widest: int  # of the products, and the height of the outer sums
    stages: Any  # forward: first those that run `ahead`; then backward: last those that are deferred
    ahead: int  # where each of the four sections ends
    forward: int
    backward: int
    deferred: int
    packed: int  # the size of all packed matrices, forward and backward
    packed_backward: int
    frame: int  # the size of a forward frame, and places in it
    y_at: int
    after_at: int
    span: int  # how many frames should go through the first section together
    work: int  # the size of a backward frame, and places in it
    dy_at: int
    dstate_at: int
    before_at: int
    pending: int  # the size of a row's sums over its lanes, which wait for many steps to be settled together
    dx_at: int
    totals: int  # how many of the sums' first floats the generated code adds to
    settlements: Any
    settlement_count: int


class Stage(NamedTuple):
    code: int  # the address of a generated function, or 0 for a product
    out_at: int
    in_at: int
    operand: int
    transposed: int
    columns: int
    depth: int
    packed_at: int  # or -1 for a matrix that is always read where it lies


class Settlement(NamedTuple):
    """A sum that is made from pending rows. It starts at ``at + batch * rows_before``."""

    kind: int
    a_at: int
    b_at: int
    height: int
    width: int
    at: int
    rows_before: int


class Context(NamedTuple):
    """What the stages of one thread share."""

    operands: Any  # two words for each: its address, and the stride of its rows
    packed: Floats
    packs: bool
    zeros: Floats
    totals: Floats  # in a forward pass, one float that a bad index sets


read_plan = reader(Plan, stages=words_type, settlements=words_type)
read_stage, read_settlement = reader(Stage), reader(Settlement)
_STAGE, SETTLEMENT = len(Stage._fields), len(Settlement._fields)


@routine
def pack_matrices(plan: Plan, context: Context, first: int, last: int) -> None:
    for index in range(first, last if context.packs else first):
        stage = read_stage(plan.stages, index * _STAGE)
        if stage.code or stage.packed_at < 0:
            continue
        matrix, stride = floats(context.operands[2 * stage.operand]), context.operands[2 * stage.operand + 1]
        out = context.packed + stage.packed_at
        if stage.transposed:
            pack(out, matrix, stride, stage.columns, stage.depth)
            continue
        for k in range(stage.depth):
            for j in range(0, stage.columns, LANES):
                panel = out + j // PANEL * PANEL * padded(stage.depth) + j % PANEL
                store(panel + k * PANEL, load_some(matrix + k * stride + j, stage.columns - j))


@routine
def run_stages(
    plan: Plan, context: Context, first: int, last: int,
    frames: Floats, size: int, tape: Floats, pending: Floats, top: int, rows: int, lanes: int,
    ahead: Floats, wanted: int,
) -> None:  # fmt: skip
    """Run stages on ``[lanes, rows]`` frames of `size`. The first product fetches `wanted` floats from `ahead`."""
    for index in range(first, last):
        stage = read_stage(plan.stages, index * _STAGE)
        if stage.code:
            places = address_of(frames), address_of(tape), address_of(pending), address_of(context.totals)
            invoke(stage.code, (*places, address_of(context.operands), top, rows, lanes))
        else:
            _multiply(stage, context, frames, size, rows * lanes, ahead, wanted)
            wanted = 0


@inlined
def _multiply(
    stage: Stage, context: Context, frames: Floats, size: int, count: int, ahead: Floats, wanted: int
) -> None:
    out, a, columns, depth = frames + stage.out_at, frames + stage.in_at, stage.columns, stage.depth
    b, b_step, b_column = floats(context.operands[2 * stage.operand]), context.operands[2 * stage.operand + 1], 1
    if stage.transposed and not context.packs:
        for row in range(count):
            fill(out + row * size, 0.0, columns)
        dots(out, size, a, size, b, b_step, count, columns, depth)
        return
    if context.packs and stage.packed_at >= 0:
        b, b_step, b_column, columns = context.packed + stage.packed_at, PANEL, padded(depth), padded(columns)
    fetching_product(out, size, context.zeros, 0, a, size, 1, b, b_step, b_column, count, columns, depth, ahead, wanted)
