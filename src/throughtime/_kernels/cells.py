"""The elementwise part of one LSTM or GRU step, for one row, forward and backward. For compiled code.

`saved` points at the row's entering ``h`` on the tape, which ``c`` (for an LSTM) and the gates follow. Gates before
their nonlinearity, and their gradients, lie end to end in torch's order: ``4 * size`` floats for an LSTM; for a GRU
``3 * size`` on the input's side, then ``3 * size`` on the state's. States and their gradients are padded to whole
vectors; gates and their gradients have room for one vector past their end.

Masked stores are slow, so the loops start with the last, partial vector and store it whole. What spills into the next
gate is overwritten when the loop gets to that gate's start. On the tape, the last gate needs a mask, and so do all
if they are narrower than a vector.
"""

from .activations import four_tanhs, lstm_gates, one_tanh, two_sigmoids
from .machine import Floats
from .routines import inlined, routine
from .vectors import LANES, Vector, load, load_some, padded, splat, store, store_some


@routine
def tanh_in_place(values: Floats, count: int) -> None:
    """Replace `count` floats, which must be whole vectors, by their tanh."""
    whole = count & -4 * LANES
    for j in range(0, whole, 4 * LANES):
        at = values + j
        results = four_tanhs((load(at), load(at + LANES), load(at + 2 * LANES), load(at + 3 * LANES)))
        store(at, results[0])
        store(at + LANES, results[1])
        store(at + 2 * LANES, results[2])
        store(at + 3 * LANES, results[3])
    for j in range(whole, count, LANES):
        store(values + j, one_tanh((load(values + j),))[0])


@inlined
def lstm_forward(gates: Floats, h: Floats, c: Floats, pending: Floats, saved: Floats, size: int) -> None:
    """The first half of a step: save the gates and advance `c`.

    `h` is left holding the output gate, and `pending` a copy of the new `c`. The caller takes the tanh of those copies
    for all rows at once, and then calls `lstm_output`.
    """
    for j in range(padded(size) - LANES, -1, -LANES):
        source, out = gates + j, saved + 2 * size + j
        i, f, g, o = lstm_gates((load(source), load(source + size), load(source + 2 * size), load(source + 3 * size)))
        new_c = f * load(c + j) + i * g
        store(c + j, new_c)
        store(pending + j, new_c)
        store(h + j, o)
        _save_gates(out, i, f, g, o, size, size - j)  # last, or LLVM computes `o` only after this one's branches


@inlined
def lstm_output(h: Floats, squashed: Floats, size: int) -> None:
    """The second half of a step: multiply the output gate in `h` by `squashed`, the tanh of the new ``c``."""
    for j in range(0, size, LANES):
        store(h + j, load(h + j) * load(squashed + j))


@inlined
def gru_forward(gates: Floats, h: Floats, saved: Floats, size: int) -> None:
    """Advance `h`, and save the gates."""
    for j in range(padded(size) - LANES, -1, -LANES):
        source = gates + j
        r, z = two_sigmoids((load(source) + load(source + 3 * size), load(source + size) + load(source + 4 * size)))
        recurrent = load(source + 5 * size)
        (n,) = one_tanh((load(source + 2 * size) + r * recurrent,))
        _save_gates(saved + size + j, r, z, n, recurrent, size, size - j)
        store(h + j, n + z * (load(h + j) - n))


@inlined
def _save_gates(out: Floats, first: Vector, second: Vector, third: Vector, last: Vector, size: int, count: int) -> None:
    store_some(out, first, size)
    store_some(out + size, second, size)
    store_some(out + 2 * size, third, size)
    store_some(out + 3 * size, last, count)


@inlined
def lstm_cell_state(out: Floats, saved: Floats, size: int) -> None:
    """Compute the ``c`` after the step from the tape, which holds only the one before it."""
    for j in range(0, size, LANES):
        c, i = load_some(saved + size + j, size), load_some(saved + 2 * size + j, size)
        f, g = load_some(saved + 3 * size + j, size), load_some(saved + 4 * size + j, size)
        store(out + j, f * c + i * g)


@inlined
def lstm_backward(
    saved: Floats, tanh_c: Floats, dh: Floats, dc: Floats, dgates: Floats, total: Floats,
    size: int, lags: int, lag: int, gates_lag: int,
) -> None:  # fmt: skip
    """Take `lags` gradients of the state, which lie `lag` floats apart, back through the step.

    `tanh_c` is the tanh of the ``c`` after the step. The gates' gradients go to `dgates`, `gates_lag` floats apart, and
    if there are several, their sum goes to `total`. `dh` and `dc` become the gradient of the entering state, except
    for the term ``dgates @ w_hh``, which the caller adds.
    """
    for j in range(padded(size) - LANES, -1, -LANES):
        source, count = saved + j, size - j
        c = load_some(source + size, size)
        i = load_some(source + 2 * size, size)
        f = load_some(source + 3 * size, size)
        g = load_some(source + 4 * size, size)
        o = load_some(source + 5 * size, count)
        squashed = load(tanh_c + j)
        h_by_c, h_by_o = o * (1.0 - squashed * squashed), squashed * o * (1.0 - o)
        c_by_i, c_by_f, c_by_g = g * i * (1.0 - i), c * f * (1.0 - f), i * (1.0 - g * g)
        sum_h = sum_c = splat(0.0)
        for k in range(lags):
            at, out = k * lag + j, dgates + k * gates_lag + j
            from_h = load(dh + at)
            from_c = load(dc + at) + from_h * h_by_c
            store(dh + at, splat(0.0))
            store(dc + at, from_c * f)
            store(out, from_c * c_by_i)
            store(out + size, from_c * c_by_f)
            store(out + 2 * size, from_c * c_by_g)
            store(out + 3 * size, from_h * h_by_o)
            sum_h += from_h
            sum_c += from_c
        if lags > 1:
            store(total + j, sum_c * c_by_i)
            store(total + size + j, sum_c * c_by_f)
            store(total + 2 * size + j, sum_c * c_by_g)
            store(total + 3 * size + j, sum_h * h_by_o)


@inlined
def gru_backward(
    saved: Floats, dh: Floats, dgates: Floats, total: Floats, size: int, lags: int, lag: int, gates_lag: int
) -> None:
    """What `lstm_backward` does, for a GRU."""
    for j in range(padded(size) - LANES, -1, -LANES):
        source, count = saved + j, size - j
        h = load_some(source, size)
        r = load_some(source + size, size)
        z = load_some(source + 2 * size, size)
        n = load_some(source + 3 * size, size)
        by_n = (1.0 - z) * (1.0 - n * n)
        by_r = by_n * load_some(source + 4 * size, count) * r * (1.0 - r)
        by_z = (h - n) * z * (1.0 - z)
        sum_h = splat(0.0)
        for k in range(lags):
            from_h = load(dh + k * lag + j)
            store(dh + k * lag + j, from_h * z)
            _store_gru(dgates + k * gates_lag + j, from_h * by_r, from_h * by_z, from_h * by_n, r, size)
            sum_h += from_h
        if lags > 1:
            _store_gru(total + j, sum_h * by_r, sum_h * by_z, sum_h * by_n, r, size)


@inlined
def _store_gru(out: Floats, dr: Vector, dz: Vector, dn: Vector, r: Vector, size: int) -> None:
    store(out, dr)
    store(out + size, dz)
    store(out + 2 * size, dn)
    store(out + 3 * size, dr)
    store(out + 4 * size, dz)
    store(out + 5 * size, dn * r)
