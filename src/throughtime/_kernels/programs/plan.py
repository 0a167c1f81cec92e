"""How a program lies in memory, and running its stages. For compiled code.

A *frame* is the working memory of one row at one step. A *stage* works on many frames: it is a matrix product, a
function that calls torch, or a generated function that does everything between those.
"""

from typing import Any, NamedTuple

from ..machine import Floats, address_of, invoke, like, reader, words_type
from ..products import PANEL, dots, fetching_product, pack
from ..routines import inlined, routine
from ..vectors import LANES, fill, load_some, padded, store

OUTER, SCATTER = range(2)
CACHED = 2**16  # floats of tape that need no fetching
SHARES = 1024
_FEW = 4  # up to this many rows × steps, packing a matrix costs more than it saves


class Plan(NamedTuple):
    """All in columns. A forward frame has the state, the input and the flags where the step's row of the tape has."""

    inputs: int
    state: int
    noise: int
    outputs: int
    width: int  # of the tape, whose columns follow
    state_at: int
    x_at: int
    start_at: int
    real_at: int
    widest: int  # of the products, and of the outer sums either way round
    stages: Any  # in six sections, which end where the next fields say
    ahead: int  # forward, for many steps at once
    in_turn: int  # forward, step by step
    forward: int  # forward, for many steps at once again
    backward: int
    settling: int  # on pending rows, into the totals
    deferred: int  # on pending rows, for dx
    packed: int  # the size of all packed matrices, forward and backward
    packed_backward: int
    frame: int  # the size of a forward frame, and places in it
    noise_at: int
    y_at: int
    after_at: int
    block: int  # how many rows should go through time together
    span: int  # how many frames should go through the first and the third section together
    work: int  # the size of a backward frame, and places in it
    dy_at: int
    dstate_at: int
    before_at: int
    backward_block: int  # how many rows × lanes should go through time together
    pending: int  # the size of a row's sums over its lanes, which wait for many steps to be settled together
    waiting: int  # how many of those should wait
    dx_at: int
    totals: int  # how many of the sums' first columns the stages add to
    row_sums: int  # the columns of one row's own sums
    turned: int  # the size of the outer sums that are made transposed
    settlements: Any
    settlement_count: int


class Stage(NamedTuple):
    code: int  # the address of a function, or 0 for a product
    out_at: int = 0
    in_at: int = 0
    operand: int = 0
    transposed: int = 0
    columns: int = 0
    depth: int = 0
    vectors: int = 0  # in each frame
    written: int = 0  # the columns that a product with a packed matrix may write
    packed_at: int = -1  # or -1 for a matrix that is always read where it lies
    together: int = 0  # whether even one row of the batch gives it several vectors at once
    share: int = 0  # of the work of its section's products, in `SHARES`


class Settlement(NamedTuple):
    """A sum that is made from pending rows."""

    kind: int
    a_at: int
    b_at: int
    height: int
    width: int
    vectors: int  # in each row
    at: int
    turned_at: int  # or -1 if its transpose would fill vectors no better


class Context(NamedTuple):
    """What the stages of one thread share."""

    operands: Any  # two words for each: its address, and the stride of its rows
    packed: Floats
    rows: int  # that a step gives each product
    steps: int
    tape_step: int  # between the rows of the tape for consecutive lanes
    zeros: Floats
    totals: Floats  # in a forward pass, one number that a fault sets
    row_sums: Floats


read_plan = reader(Plan, stages=words_type, settlements=words_type)
read_stage, read_settlement = reader(Stage), reader(Settlement)
_STAGE, SETTLEMENT = len(Stage._fields), len(Settlement._fields)


@inlined
def even_share(count: int, most: int) -> int:
    """The size of the pieces when `count` is cut evenly into as few as hold at most `most` each."""
    pieces = max(1, (count + most - 1) // most)
    return max(1, (count + pieces - 1) // pieces)


@inlined
def _packs(stage: Stage, context: Context) -> bool:
    """Whether a packed matrix saves more than packing it costs.

    Without one, each further vector loads the matrix again, and each sum ends by adding up the lanes of a vector.
    """
    uses, several = context.rows * context.steps * stage.vectors, stage.together or context.rows > 1
    saved = uses * (8 * LANES + (stage.depth if several else 0))
    return stage.packed_at >= 0 and uses > _FEW and saved > 12 * stage.depth


@routine
def pack_matrices(plan: Plan, context: Context, first: int, last: int) -> None:
    for index in range(first, last):
        stage = read_stage(plan.stages, index * _STAGE)
        if not _packs(stage, context):
            continue
        matrix, stride = (
            like(context.packed, context.operands[2 * stage.operand]),
            context.operands[2 * stage.operand + 1],
        )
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
    """Run stages on ``[lanes, rows]`` frames of `size`. The products fetch `wanted` floats from `ahead`."""
    for index in range(first, last):
        stage = read_stage(plan.stages, index * _STAGE)
        if stage.code:
            places = address_of(frames), address_of(tape), address_of(pending), address_of(context.totals)
            shared = address_of(context.row_sums), address_of(context.operands)
            invoke(stage.code, (*places, *shared, top, rows, lanes, context.tape_step))
        else:
            share = wanted * stage.share // SHARES
            _multiply(stage, context, frames, size, rows * lanes, ahead, share)
            ahead += share


@inlined
def _multiply(
    stage: Stage, context: Context, frames: Floats, size: int, count: int, ahead: Floats, wanted: int
) -> None:
    columns, depth = stage.columns, stage.depth
    b, b_step, b_column = like(frames, context.operands[2 * stage.operand]), context.operands[2 * stage.operand + 1], 1
    # The rows of one product are the frames, or the vectors of a frame if there are more of those.
    turns, out_turn, a_turn, out_row, a_row = stage.vectors, columns, depth, size, size
    if stage.vectors > count:
        count, turns, out_turn, a_turn, out_row, a_row = stage.vectors, count, size, size, columns, depth
    packed = _packs(stage, context)
    if packed:
        b, b_step, b_column, columns = context.packed + stage.packed_at, PANEL, padded(depth), stage.written
    for turn in range(turns):
        out, a = frames + (stage.out_at + turn * out_turn), frames + (stage.in_at + turn * a_turn)
        if stage.transposed and not packed:
            for row in range(count):
                fill(out + row * out_row, 0.0, columns)
            dots(out, out_row, a, a_row, b, b_step, count, columns, depth)
        else:
            fetching_product(
                out, out_row, context.zeros, 0, a, a_row, 1, b, b_step, b_column, count, columns, depth, ahead, wanted
            )
            wanted = 0
