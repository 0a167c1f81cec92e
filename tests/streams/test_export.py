"""`Step`, as it is, through ``torch.export`` and through ONNX, against the `Stateful`."""

import copy

import cells
import oracle
import pytest
import torch
import zoo
from torch import nn

import throughtime as tt

ARRANGED = [name for name in zoo.ARRANGED | zoo.ARRANGED_IN_PYTHON if "context" not in name]


class Learned(nn.Module):
    """Its step from None is no step from a constant, and it writes to its state."""

    def __init__(self):
        super().__init__()
        self.into = nn.Linear(zoo.INPUTS, 4)

    def forward(self, x_t, h):
        h = self.into(x_t).cos() if h is None else h.mul_(0.9).add_(self.into(x_t).tanh())
        return h, h


EXPORTED = {
    "modules": lambda: [nn.LSTM(3, 5, 2, proj_size=4), nn.GRU(4, 4, 2), nn.RNN(4, 3), nn.Linear(3, 2)],
    "stock cells": lambda: [nn.LSTMCell(3, 4), tt.Residual([nn.LayerNorm(4), nn.GRUCell(4, 4)]), nn.RNNCell(4, 2)],
    "own cells": lambda: [
        tt.Cell(Learned()),
        tt.Cell(zoo.Gated(4)),
        tt.Cell(cells.NormLSTM(4), compile=True),
        tt.Multistep(zoo.Scan(5)),
        zoo.hooked(nn.GRUCell(4, 2)),
    ],
}


def agrees(run, rnn, batch, steps=40, dtype=torch.float32):
    x = torch.randn(steps, batch, zoo.INPUTS, dtype=dtype)
    state = tt.Step(rnn).start(x[0])
    with tt.fresh(rnn), torch.no_grad():
        for x_t, expected in zip(x, rnn(x), strict=True):
            before = oracle.each(torch.clone, given := state)
            y_t, *state = run(x_t, *state)
            oracle.close(y_t, expected)
            oracle.close(given, before, 1e-30)
        oracle.close(state[: len(oracle.tensors(rnn.state))], oracle.tensors(rnn.state))


@pytest.mark.parametrize("name", [*zoo.LAYERS, *zoo.COMPILED, *ARRANGED])
def test_every_kind_of_layer_with_its_gradient(name):
    layers, x = zoo.make(name), torch.randn(4, 2, zoo.INPUTS).double()
    step, states = tt.Step(layers), [None] * len(oracle.as_list(layers))
    weights = [weight for weight in layers.parameters() if weight.requires_grad]
    state, ours, expected = step.start(x[0]), 0, 0
    for x_t in x:
        y_t, *state = step(x_t, *state)
        naive, states = oracle.step(layers, x_t, states)
        oracle.close(y_t, naive)
        ours, expected = ours + y_t.sin().sum(), expected + naive.sin().sum()
    oracle.same_gradients(oracle.gradients(ours, weights), oracle.gradients(expected, weights), weights)


@pytest.mark.parametrize("name", EXPORTED)
def test_exported_with_a_dynamic_batch(name, tmp_path):
    rnn = tt.Stateful(EXPORTED[name](), window=tt.Sliding(3)).eval()
    step, x_t, batch = tt.Step(rnn), torch.randn(7, zoo.INPUTS), torch.export.Dim("batch")
    state = step.start(x_t)
    shapes = {0: batch}, tuple({part.shape.index(7): batch} for part in state)
    program = torch.export.export(step, (x_t, *state), dynamic_shapes=shapes)
    for rows in 1, 3:
        for run in step, program.module():
            agrees(run, rnn, rows)
    torch.onnx.export(program, f=tmp_path / "step.onnx", verbose=False)
    onnxruntime = pytest.importorskip("onnxruntime")  # it has no wheels for the newest Python
    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")

    def through_onnx(*given):
        pairs = zip(session.get_inputs(), given, strict=True)
        return map(torch.from_numpy, session.run(None, {slot.name: each.numpy() for slot, each in pairs}))

    for rows in 1, 3:
        agrees(through_onnx, rnn, rows)


def test_a_stock_layer_that_runs_its_own_forward_is_exported_too():
    rnn = tt.Stateful(zoo.make("weight norm", torch.float32))
    step, x_t = tt.Step(rnn), torch.randn(2, zoo.INPUTS)
    agrees(torch.export.export(step, (x_t, *step.start(x_t))).module(), rnn, 2)


def test_it_shares_the_weights_and_the_start_state_and_moves_no_stream():
    rnn = tt.Stateful(nn.GRU(3, 4), initial_state=nn.Parameter(torch.randn(1, 1, 4)))
    step = tt.Step(rnn)
    assert list(map(id, step.parameters())) == list(map(id, rnn.parameters()))
    agrees(copy.deepcopy(step), rnn, 2)
    y_t = step(x_t := torch.randn(3), *step.start(x_t))[0]
    assert rnn.state is None
    oracle.close(y_t, rnn.step(x_t))


def test_mistakes_are_named():
    rnn, x_t = tt.Stateful(nn.LSTM(3, 4, 2, dropout=0.5)), torch.randn(2, 3)
    with pytest.raises(ValueError, match=r"eval\(\)"):
        tt.Step(rnn).start(x_t)
    state = tt.Step(rnn.eval()).start(x_t)
    with pytest.raises(RuntimeError, match=r"step\.start"):
        torch.export.export(tt.Step(rnn), (x_t, *state))
    with pytest.raises(RuntimeError, match=r"tt\.Step"):
        torch.export.export(rnn, (x_t[None],))
    with pytest.raises(ValueError, match="2 separate tensors"):
        tt.Step(rnn)(x_t, state)
    counting = tt.Cell(lambda x_t, s: (x_t, (s[0] + x_t, s[1] + 1)), init=lambda x_t: (x_t, 0))
    with pytest.raises(ValueError, match="must be a tensor"):
        tt.Step(counting)(x_t, x_t)
    rnn.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="would skip the hooks"):
        tt.Step(rnn)
