"""With ``rows=``, each stream gets what it would get alone."""

import copy
import random

import oracle
import pytest
import torch
import zoo
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import throughtime as tt

ARRANGED = [name for name in zoo.ARRANGED | zoo.ARRANGED_IN_PYTHON if "context" not in name]


@pytest.fixture(autouse=True)
def serving():
    with torch.no_grad():
        yield


class Alone:
    """One naive loop for each stream."""

    def __init__(self, layers, initial=None):
        self.layers, self.states, self.initial = layers, {}, initial or [None] * len(oracle.as_list(layers))

    def step(self, x_t, ids):
        outputs = []
        for each, row in zip(x_t, ids, strict=True):
            y_t, self.states[row] = oracle.step(self.layers, each[None], self.states.get(row, self.initial))
            outputs.append(y_t)
        return torch.cat(outputs)

    def forget(self, ids):
        for row in ids:
            self.states.pop(row, None)


def exercise(rnn, alone, events=30):
    pick, known = random.Random(0), 0
    for event in range(events):
        ids = pick.sample(range(3 + event // 6), pick.randint(1, 3))
        x, kind = torch.randn(3, len(ids), zoo.INPUTS), pick.choice("ssssssbmrcf")
        if kind == "b":
            starts = [pick.random() < 0.5 for _ in ids]
            alone.forget(row for row, start in zip(ids, starts, strict=True) if start)
            oracle.close(rnn.step(x[0], starts, rows=ids), alone.step(x[0], ids))
        elif kind == "m":
            lengths = [pick.randint(0, 3) for _ in ids]
            y = rnn(x, lengths=lengths, rows=ids)
            for b, row in enumerate(ids):
                for t in range(lengths[b]):
                    oracle.close(y[t, b : b + 1], alone.step(x[t, b : b + 1], [row]))
        else:
            with torch.inference_mode(event % 2 == 0), torch.no_grad():
                y_t = rnn.step(x[0], rows=torch.tensor(ids))
            oracle.close(y_t, alone.step(x[0], ids))
        known = max(known, max(ids) + 1)
        if kind == "r":
            tt.reset(rnn, ids[:1])
            alone.forget(ids[:1])
        elif kind == "c":
            tt.restore(rnn, tt.snapshot(rnn))
        elif kind == "f":
            with tt.branch(rnn):
                rnn.step(x[1], rows=ids)
    x_t = torch.randn(known, zoo.INPUTS)
    oracle.close(rnn.step(x_t), alone.step(x_t, range(known)))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", [*zoo.LAYERS, *ARRANGED, "compiled min gru"])
def test_every_kind_of_layer(name):
    layers = zoo.make(name, torch.float32)
    exercise(tt.Stateful(layers, batch_first=False), Alone(layers), 12 if "compiled" in name else 30)


@pytest.mark.parametrize(
    "options", [{"window": tt.Sliding(3)}, {"memory": "4MiB"}, {"backend": "torch"}, {"backend": "fused"}], ids=str
)
def test_with_a_start_state_and_any_options(options):
    layers, initial = zoo.make("module and cell", torch.float32), [torch.randn(2, 1, 4), torch.randn(1, 4)]
    exercise(tt.Stateful(layers, initial_state=initial, **options), Alone(layers, initial))


def test_it_follows_what_happens_to_the_layers_between_calls():
    layers = nn.ModuleList([nn.LSTM(3, 4), nn.LSTM(4, 4), nn.Linear(4, 2), nn.Softmax(-1)])
    rnn, alone, hooks = tt.Stateful(layers), Alone(layers), []

    def widen():
        layers.double()
        alone.states = oracle.each(torch.Tensor.double, alone.states)

    for change in [
        lambda: layers[0].weight_hh_l0.mul_(2),
        lambda: setattr(layers[0].weight_hh_l0, "data", torch.randn(16, 4)),
        lambda: setattr(layers[1], "bias_ih_l0", nn.Parameter(torch.randn(16))),
        lambda: hooks.append(layers[1].register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:]))),
        lambda: hooks.pop().remove(),
        lambda: setattr(layers[2].weight, "data", torch.randn(2, 4)),
        lambda: setattr(layers[2], "bias", None),
        lambda: hooks.append(layers[2].register_forward_hook(lambda _, args, y: 2 * y)),
        lambda: hooks.pop().remove(),
        lambda: layers.__setitem__(2, tt.Framewise(nn.Linear(4, 3))),
        lambda: rnn.register_forward_hook(lambda *_: None),
        widen,
        tuple,
    ]:
        for ids in [2, 0], [0, 1], [2, 1]:
            x_t = torch.randn(3, 2, dtype=layers[0].weight_hh_l0.dtype).T
            oracle.close(rnn.step(x_t, rows=ids), alone.step(x_t, ids), 1e-5)
        change()


def test_a_state_once_read_or_set_never_changes():
    rnn, given = tt.Stateful(nn.GRUCell(3, 4)), torch.randn(3, 4)
    rnn.state, kept = given, [(given, given.clone())]
    for _ in range(3):
        rnn.step(torch.randn(2, 3), rows=torch.tensor([True, False, True]))
        kept.append((rnn.state, rnn.state.clone()))
    assert all(torch.equal(*pair) for pair in kept)
    assert torch.equal(rnn.state[1], given[1]) and torch.equal(copy.deepcopy(rnn).state, rnn.state)
    rnn.reset([0])
    rnn.step(torch.randn(3), rows=5)
    assert rnn.state.ne(0).any(1).tolist() == [False, True, True, False, False, True]


def test_generate_goes_on_from_some_streams():
    layers = [nn.GRU(3, 3)]
    rnn, alone, x = tt.Stateful(layers), Alone(layers), torch.randn(2, 3, 3)
    oracle.close(rnn.step(x[0], rows=[4, 1, 0]), alone.step(x[0], [4, 1, 0]))
    alone.states["again"] = alone.states[4]
    y_t = x[1]
    for ours in rnn.generate(x[1], 3, rows=[4, 9, 4]):
        oracle.close(ours, y_t := alone.step(y_t, [4, 9, "again"]))
    assert rnn.state[0].shape[1] == 5


class Largest(TorchDispatchMode):
    """The most numbers that an operation has made."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func._schema.is_mutable and not func.is_view:
            self.size = max([self.size, *(leaf.numel() for leaf in oracle.tensors(result))])
        return result


@pytest.mark.parametrize("name", ["lstm", "cell"])
def test_no_work_grows_with_the_number_of_streams(name):
    rnn, x_t = tt.Stateful(zoo.make(name, torch.float32)), torch.randn(2, zoo.INPUTS)
    for last in 5000, 5001:
        rnn.step(x_t, rows=[0, last])
    with Largest() as seen:
        for row in range(5002, 5006):
            rnn.step(x_t, rows=[0, row])
            rnn.step(x_t, rows=[row, 0])
            tt.reset(rnn, [row])
    assert 0 < seen.size < 500


def test_a_refused_call_moves_nothing():
    rnn, x_t = tt.Stateful(nn.GRU(3, 4)), torch.randn(2, 3)
    rnn.step(x_t, rows=[0, 1])
    before = copy.deepcopy(rnn).state
    for rows, x, error, words in [
        ([1, 1], x_t, ValueError, "1 more than once"),
        ([0, -1], x_t, ValueError, "from 0"),
        ([0], x_t, ValueError, "names 1 streams, but the input has 2"),
        ([0.0, 1.0], x_t, TypeError, "whole number"),
        ([[0, 1]], x_t, TypeError, "whole number"),
        (["ann", "bob"], x_t, TypeError, "whole number"),
        ([0, 1], x_t[:, :2], ValueError, "input_size"),
        ([0, 7], x_t.double(), ValueError, "float64"),
    ]:
        with pytest.raises(error, match=words):
            rnn.step(x, rows=rows)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no_grad"):
        rnn.step(x_t, rows=[0, 1])
    assert torch.equal(rnn.state, before)


@pytest.mark.parametrize(
    ("start", "advance", "words"),
    [
        (lambda x_t: torch.zeros(()), lambda count: count + 1, "needs a batch axis"),
        (lambda x_t: 0, lambda count: count + 1, "must be a tensor"),
        (lambda x_t: x_t, lambda cache: torch.cat([cache, cache], 1), "keep its form and sizes"),
    ],
)
def test_a_state_that_rows_cannot_keep_apart_is_refused(start, advance, words):
    rnn = tt.Stateful(tt.Cell(lambda x_t, s: (x_t, (s[0] + x_t, advance(s[1]))), init=lambda x_t: (x_t, start(x_t))))
    with pytest.raises(ValueError, match=words):
        for _ in range(2):
            rnn.step(torch.randn(2, 3), rows=[0, 1])


@pytest.mark.parametrize("options", [{}, {"rows": [0, 1]}], ids=str)
@torch.no_grad()
def test_a_layer_can_be_added_only_after_a_reset(options):
    rnn, x = tt.Stateful(nn.ModuleList([nn.GRU(3, 5), nn.Linear(5, 3)])), torch.randn(2, 3)
    first, _ = rnn.step(x, **options), rnn.step(x, **options)
    rnn.layers.append(nn.Sigmoid())
    for call in lambda: rnn.step(x, **options), lambda: rnn.generate(x, 3, **options):
        with pytest.raises(RuntimeError, match="state of 2 layers, but its list now has 3"):
            call()
    rnn.reset()
    torch.testing.assert_close(rnn.step(x, **options), first.sigmoid())
