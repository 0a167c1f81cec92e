"""Where torch's own call of built-in layers beats a program on the CPU. The limits come from sweeps on two cores."""

from ..._modules.builtin.catalog import Shape

_FEW_STEPS = 3  # below which torch's call is over before a program has been set up
_WIDE_INPUT = 100_000  # entries of a first matrix whose product a program makes for all steps at once


def _weight_count(shape: Shape) -> int:
    """How many weights the matrices of all layers hold."""
    return shape.gates * (shape.inputs + (2 * shape.layers - 1) * shape.hidden)


def torch_is_faster(shape: Shape, batch: int, steps: int, training: bool) -> bool:
    """At every step, each thread of a kernel reads all the weights that are used inside the time loop.

    So a program wins while those fit in a core's cache. Beyond that it wins only where torch's cost for each call or
    step is the larger part.
    """
    weights, first = _weight_count(shape), shape.gates * shape.inputs
    looped = weights - first if first >= _WIDE_INPUT else weights
    # Torch's LSTM rearranges all its weights at each call, which takes as long as reading them for several steps.
    if shape.kind == "LSTM" and steps > 1:
        rows = 32 if not training else 128 if looped <= 400_000 else 16
        if steps * batch <= rows and steps * looped <= 6 * weights:
            return False
        if training and 4 * looped <= weights and looped <= 1_500_000:
            return False
    if steps < _FEW_STEPS:
        return True
    if shape.kind != "LSTM" or shape.projection:  # torch has no fused call for these on the CPU
        return looped > (3_000_000 if batch <= 4 else 1_200_000 if batch <= 16 else 600_000)
    if batch >= 128 and steps < 8:  # a few large products, which torch does at the full rate
        return looped > 150_000
    return looped > (600_000 if shape.hidden <= 160 else 200_000 if training and steps >= 8 else 300_000)


def autocast_is_faster(shape: Shape, batch: int, steps: int) -> bool:
    """The same under autocast, where a program still computes in float32.

    Where the processor has bfloat16 products, they are about twice as fast. They win for wide layers, once there are
    enough rows to pay for casting the weights. The answer is the same with and without a gradient, because
    ``memory=`` runs steps both ways and compares the results.
    """
    limit = (50_000 if shape.kind == "LSTM" else 220_000) * (3 if batch <= 8 else 1)
    large = steps * batch > 32 and _weight_count(shape) // shape.layers > limit
    return large or torch_is_faster(shape, batch, steps, True) or torch_is_faster(shape, batch, steps, False)
