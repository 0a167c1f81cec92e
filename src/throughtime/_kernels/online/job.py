"""The arguments of the compiled online loop. Python writes them into an array of int64, one word for each field."""

from typing import Any, NamedTuple

from ..machine import Floats, flags_type, reader, words_type

# Indices into `Job.counts`. The first five are the learner's counters. RECORDED counts the steps that were written to
# the tape, which leaves out those with no usable row, and CONSUMED counts those of them that have had their label.
STEPS, LABELLED, UPDATES, SKIPPED, OVERFLOWS, RECORDED, CONSUMED = range(7)

# Indices into `Job.storage`: the addresses of three arrays with one entry for each recorded step, and two numbers.
TAPE = 0  # float32 [capacity, batch, width]: the stored activations
FEATURES = 1  # float32 [capacity, batch, hidden]: the output of the recurrent layers
WHEN = 2  # int64 [capacity]: how many steps, recorded or not, came before each one
CAPACITY = 3
DROPPED = 4  # how many recorded steps came before the first entry


class Job(NamedTuple):
    """All arrays are contiguous, and a pointer that is marked optional may be null."""

    # These change from call to call. With both `x` and `labels`, no earlier step may be waiting for its label.
    steps: int  # on return this is 0, unless a kernel ran out of memory
    x: Floats  # [steps, batch, inputs], or null to only apply labels
    starts: Any  # optional `flags`, [steps, batch]
    noise: Floats  # optional: the random numbers of each step, such as dropout masks
    noise_step: int  # how many of those one step has
    predictions: Floats  # output, [steps, batch, outputs]
    labels: Floats  # shaped like `predictions`, or [steps, batch] class indices; null to only predict
    storage: Any
    team: int  # the number of OpenMP threads, or 0 to stay on this thread

    # The prepared calls of the recurrent layers' kernels.
    entry: int  # the address of the function that runs `forward` and `backward`
    openmp: int
    forward: Any  # takes one step from `state` to `new_state`, with `fresh` and `real` as its masks
    backward: Any  # computes the layers' gradients from `dy`; null if no weight of theirs is trained
    x_word: int  # the positions, in those two calls, of the arguments that change from step to step
    noise_word: int
    tape_word: int
    y_word: int
    back_length_word: int
    back_tape_word: int
    back_first_word: int
    additions: Any  # for gradients that `backward` leaves in several parts: (target, source, floats, add or copy)
    addition_count: int
    carry: Any  # under `RealTime`, the call that replaces `backward`. It also runs for a step whose label is NaN
    carry_entry: int

    # The recurrent layers.
    counts: Any
    batch: int
    inputs: int
    hidden: int
    width: int  # of a row of the tape
    window: int
    real_at: int  # the column of the tape that is zero for a row of the batch that was skipped
    state_size: int
    state: Floats  # [batch, state_size]
    new_state: Floats
    fresh: Any  # `flags`, [batch]: the rows that start a sequence at their next usable step
    real: Any  # scratch `flags`, [batch]: the rows that are usable in this step

    # The linear head, the loss and the optimizer.
    outputs: int
    weight: Floats  # [outputs, hidden]
    bias: Floats  # optional
    dweight: Floats  # optional output
    dbias: Floats  # optional output
    errors: Floats  # scratch, [batch, outputs]
    dy: Floats  # scratch, [batch, hidden]
    loss: int
    slots: Any  # an `optimizers.Slot` for each trained weight
    slot_count: int
    clip: float


read_job = reader(
    Job,
    **dict.fromkeys(("starts", "fresh", "real"), flags_type),
    **dict.fromkeys(("storage", "forward", "backward", "carry", "counts", "slots", "additions"), words_type),
)
