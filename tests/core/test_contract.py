"""One contract, over layer × window × memory × backend × device: the gradient is that of the naive loop."""

import zlib
from itertools import pairwise

import oracle
import pytest
import torch
import zoo
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import throughtime as tt

pytestmark = pytest.mark.filterwarnings("ignore:An input of this Stateful", "ignore:LSTM with projections")

SETUPS = [pytest.param(name, torch.float64, "torch", "cpu", id=name) for name in zoo.LAYERS]
SETUPS += [pytest.param(name, torch.float32, "fused", "cpu", id=f"{name}, fused") for name in zoo.STOCK]
SETUPS += [pytest.param("lstm", torch.float32, "torch", "cpu", id="lstm, oneDNN")]
SETUPS += [pytest.param(name, torch.float64, "torch", "cpu", id=name) for name in zoo.COMPILED]
SETUPS += [pytest.param(name, torch.float64, "torch", "cpu", id=name) for name in zoo.ARRANGED | zoo.ARRANGED_IN_PYTHON]
PROGRAMS = [*zoo.COMPILED, *zoo.ARRANGED, "projection", "tanh", "relu"]
SETUPS += [pytest.param(name, torch.float32, "fused", "cpu", id=f"{name}, fused") for name in PROGRAMS]
if torch.cuda.is_available():
    SETUPS += [pytest.param(name, torch.float64, "auto", "cuda", id=f"{name}, CUDA") for name in zoo.LAYERS]

# A case is drawn from a seed, which shrinking would not simplify. `--hypothesis-profile=thorough` runs many more.
FEW = settings(max_examples=settings().max_examples // 40, phases=[Phase.generate])
WINDOWS = {"none": None, "overlap": tt.Overlap, "sliding": tt.Sliding}


def seeded_window(data, name, backend, kind):
    """Seeds torch, and returns a window. The first example that Hypothesis tries is another one for each setup."""
    own, sizes = zlib.crc32(f"{name} {backend} {kind}".encode()), [3, 1, 2, 3, 4, 5] + [0] * (kind == "overlap")
    turned = sizes[own % len(sizes) :] + sizes[: own % len(sizes)]
    window = data.draw(st.none() if kind == "none" else st.builds(WINDOWS[kind], st.sampled_from(turned)))
    torch.manual_seed(data.draw(st.integers(0, 2**16)) + own)
    return window


def random_start(layers, x):
    with torch.no_grad():
        states = oracle.step(layers, x.new_ones(1, x.shape[2]), [None] * len(oracle.as_list(layers)))[1]
    return oracle.each(lambda leaf: nn.Parameter(torch.randn_like(leaf) / 2), states)


def own_form(layers, states):
    return states if states is None or isinstance(layers, nn.ModuleList) else states[0]


def random_masks(edges, batch, kinds):
    steps = edges[-1]
    starts = torch.rand(steps, batch) < 0.25 if "starts" in kinds else None
    lengths = [torch.randint(0, b - a + 1, (batch,)) if "lengths" in kinds else None for a, b in pairwise(edges)]
    pieces = [
        torch.arange(b - a)[:, None] < n for (a, b), n in zip(pairwise(edges), lengths, strict=True) if n is not None
    ]
    return starts, lengths, torch.cat(pieces) if pieces else torch.ones(steps, batch, dtype=torch.bool)


def random_contexts(layers, x, edges, real):
    """A tensor for each call, NaN in rows that take no step, if the layers take a context; and the loop's input."""
    if not oracle.takes_context(layers):
        return [None] * (len(edges) - 1), x
    contexts, learns = [], bool(torch.rand(()) < 0.7)
    for a in edges[:-1]:
        values = torch.randn(x.shape[1], oracle.CONTEXT, dtype=x.dtype).masked_fill(~real[a, :, None], torch.nan)
        contexts.append(values.to(x.device).requires_grad_(learns))
    steps = [each.expand(b - a, -1, -1) for each, (a, b) in zip(contexts, pairwise(edges), strict=True)]
    return contexts, torch.cat([x, torch.cat(steps)], 2)


def given_context(features):
    return {} if features is None else {"context": oracle.context_of(features)}


def compare(total, expected, inputs, layers, x):
    found = oracle.gradients(total, inputs), oracle.gradients(expected, inputs)
    oracle.same_gradients(*found, inputs, oracle.unused(layers, x))


def tightest(run):
    """`run` under the least bound that it takes, which cuts it into the most pieces."""
    return run(oracle.least_memory(run))


@pytest.mark.parametrize("kind", WINDOWS)
@pytest.mark.parametrize(("name", "dtype", "backend", "device"), SETUPS)
@FEW
@given(data=st.data())
def test_stateful(name, dtype, backend, device, kind, data):
    layers, window = zoo.make(name, dtype, device), seeded_window(data, name, backend, kind)
    calls, batch = [[1, 1, 2, 3, 7][i] for i in torch.randint(5, (4,))], int(torch.randint(1, 4, ()))
    options = {word for word in ("starts", "lengths", "initial", "dx", "memory", "state") if torch.rand(()) < 0.5}
    edges = [0, *torch.tensor(calls).cumsum(0).tolist()]
    starts, lengths, real = random_masks(edges, batch, options)
    x = torch.randn(edges[-1], batch, zoo.INPUTS, dtype=dtype).masked_fill(~real[..., None], torch.nan).to(device)
    x.requires_grad_("dx" in options)
    contexts, whole = random_contexts(layers, x, edges, real)
    initial = random_start(layers, whole) if "initial" in options else None
    first = own_form(layers, initial)
    rnn = tt.Stateful(layers, window=window, initial_state=first, batch_first=False, backend=backend)
    inputs = [tensor for tensor in (x, *oracle.tensors(contexts), *rnn.parameters()) if tensor.requires_grad]

    def call(at, lengths, context, memory=None):
        rnn.memory = memory
        return rnn(x[at], starts=None if starts is None else starts[at], lengths=lengths, **given_context(context))

    outputs, opened = [], 0
    for (a, b), counts, context in zip(pairwise(edges), lengths, contexts, strict=True):
        run = lambda memory=None: call(slice(a, b), counts, context, memory)  # noqa: B023, E731
        outputs.append(tightest(run) if "memory" in options else run())
        if b < edges[-1] and torch.rand(()) < 0.4:
            continue
        y = torch.cat(outputs)
        dy = torch.randn(b, *y.shape[1:], dtype=dtype).to(device)
        total, dstate = (y * dy[opened:]).sum(), None
        if "state" in options and real[:b].any(0).all():
            dstate = [torch.randn_like(leaf) for leaf in oracle.tensors(rnn.state)]
            total = total + sum(
                (leaf * each).sum() for leaf, each in zip(oracle.tensors(rnn.state), dstate, strict=True)
            )
        expected, expected_y = oracle.loss(layers, whole, dy, slice(opened, b), window, starts, real, initial, dstate)
        oracle.close(y, expected_y)
        compare(total, expected, inputs, layers, whole)
        assert not any(leaf.requires_grad for leaf in oracle.tensors(rnn.state))
        outputs, opened = [], b
        if torch.rand(()) < 0.3:
            tt.restore(rnn, tt.snapshot(rnn))


@pytest.mark.parametrize("kind", ["none", "sliding"])
@pytest.mark.parametrize(("name", "dtype", "backend", "device"), SETUPS)
@FEW
@given(data=st.data())
def test_unroll(name, dtype, backend, device, kind, data):
    layers, window = zoo.make(name, dtype, device), seeded_window(data, name, backend, kind)
    steps, batch = int(torch.randint(1, 13, ())), int(torch.randint(1, 4, ()))
    options = {word for word in ("starts", "lengths", "initial", "memory", "all") if torch.rand(()) < 0.5}
    starts, (lengths,), real = random_masks([0, steps], batch, options)
    x = torch.randn(steps, batch, zoo.INPUTS, dtype=dtype).masked_fill(~real[..., None], torch.nan).to(device)
    x.requires_grad_()
    (context,), whole = random_contexts(layers, x, [0, steps], real)
    initial = random_start(layers, whole) if "initial" in options else None
    inputs = [each for each in (x, *layers.parameters(), *oracle.tensors([initial, context])) if each.requires_grad]

    def run(memory=None):
        settings = {"window": window, "memory": memory, "backend": backend, "all_states": "all" in options}
        settings |= {"batch_first": False, **given_context(context)}
        return tt.unroll(layers, x, starts=starts, lengths=lengths, initial_state=own_form(layers, initial), **settings)

    y, state = tightest(run) if "memory" in options else run()
    last = [leaf[-1] if "all" in options else leaf for leaf in oracle.tensors(state)]
    dy, dstate = torch.randn_like(y), None
    total = (y * dy).sum()
    if real[0].all():
        dstate = [torch.randn_like(leaf) for leaf in last]
        total = total + sum((leaf * each).sum() for leaf, each in zip(last, dstate, strict=True))
    expected, expected_y = oracle.loss(layers, whole, dy, slice(0, steps), window, starts, real, initial, dstate)
    oracle.close(y, expected_y)
    compare(total, expected, inputs, layers, whole)


@pytest.mark.parametrize("window", [tt.Overlap, tt.Sliding])
@pytest.mark.parametrize("name", zoo.LAYERS | zoo.COMPILED | zoo.ARRANGED | zoo.ARRANGED_IN_PYTHON)
def test_the_layers_remember_enough_to_tell_windows_apart(name, window):
    layers = zoo.make(name)
    x = torch.randn(9, 2, zoo.INPUTS + oracle.CONTEXT * oracle.takes_context(layers), dtype=torch.float64)
    y_t = oracle.step(layers, x[0], [None] * len(oracle.as_list(layers)))[0]
    dy = torch.randn(9, *y_t.shape, dtype=torch.float64)
    weights = [weight for weight in layers.parameters() if weight.requires_grad]
    short, long = (oracle.gradients(oracle.loss(layers, x, dy, slice(7, 9), window(n))[0], weights) for n in (5, 6))
    assert max((a - b).abs().max() for a, b in zip(short, long, strict=True) if a is not None) > (
        1e-3 if name in zoo.STOCK else 1e-7
    )
