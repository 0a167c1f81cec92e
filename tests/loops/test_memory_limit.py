"""``memory=`` gives the same gradient, keeps less, or is an error."""

import copy
import re

import pytest
import torch
from loop_models import compare, compiled_turns, model_with, series
from torch import nn

import throughtime as tt

STEP = "h = torch.tanh(self.lin(h) + x[t])\n"


class Painter(nn.Module):
    """An LSTM paints a small image at each step, and a frozen network judges it."""

    def __init__(self):
        super().__init__()
        self.cell, self.paint = nn.LSTMCell(3, 8), nn.Linear(8, 64)
        self.judge = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3)).requires_grad_(False)

    def forward(self, x):
        state, loss = None, 0
        for x_t in x:
            state = self.cell(x_t, state)
            loss += self.judge(self.paint(state[0]).view(-1, 1, 8, 8)).square().mean()
        return loss


def peak_and_gradients(model, x):
    weights = [each for each in model.parameters() if each.requires_grad]
    with torch.profiler.profile(profile_memory=True) as profile:
        gradients = torch.autograd.grad(model(x), weights)
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    sizes = torch.tensor([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())])
    return sizes.cumsum(0).max().item(), gradients


def test_a_long_loop_stays_within_the_limit():
    plain, x, limit = Painter(), torch.randn(200, 8, 3), 2**20
    fast = tt.compile(copy.deepcopy(plain), memory=limit)
    fast(x)
    (ours, gradients), (theirs, expected) = peak_and_gradients(fast, x), peak_and_gradients(plain, x)
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-5)
    assert ours < limit < theirs / 3


@pytest.mark.parametrize(
    "body",
    [
        "outs.append(h)\nslots[t + 1] = slots[t] * 0.5 + h * (t / T)",
        "self.v = 0.5 * self.v + h\nh = h - self.v\ntotal += h.sum()\nself.last = h",
        "if x[t, 0, 0] > 1:\n    h = -h",
        "h = h / max(1.0, h.abs().max().item())",
    ],
)
def test_the_gradient_is_the_same(body):
    x = series(100)
    assert compiled_turns(compare(model_with(STEP + body), x, memory="80kB"), x) > 90


@pytest.mark.parametrize(
    "body, header, cause",
    [
        ("if t > 90:\n    break", "for t in range(T):", "break"),
        ("self.calls += 1", "for t in range(T):", "self.calls += 1"),
        ("self.v += h", "for t in range(T):", "in place to an attribute"),
        ("outs.append(h.sum().item())", "for t in range(T):", "Python numbers"),
        ("h = [self.lin, self.norm][t % 2](h)", "for t in range(T):", "runs over layers"),
        ("", "for t in iter(range(T)):", "range_iterator"),
        ("t += 1", "while (t := t or 0) < T:", "while loop"),
    ],
)
def test_a_loop_that_cannot_be_compiled_is_an_error_that_shows_it(body, header, cause):
    model = tt.compile(model_with(STEP + body, header), memory="1MiB")
    with pytest.raises(ValueError, match="memory= cannot be kept") as caught:
        model(series(60))
    assert header in str(caught.value) and cause in str(caught.value)


def test_short_pieces_run_the_program_and_not_the_python_of_the_turns():
    plain, x = Painter(), torch.randn(100, 8, 3)
    fast = tt.compile(copy.deepcopy(plain), memory=2**20)
    assert tt.explain(fast, x).layers[0].engine == "fused kernel"
    loss, fast.judge = fast(x), None
    torch.testing.assert_close(*(torch.autograd.grad(a, m.paint.weight) for a, m in ((loss, fast), (plain(x), plain))))


def test_recomputed_turns_draw_the_same_numbers():
    model = tt.compile(model_with("outs.append(nn.functional.dropout(x[t]))"), memory="100kB")
    x = torch.ones(200, 3, 4, dtype=torch.float64, requires_grad=True)
    y = model(x)["stacked"].transpose(0, 1)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_recomputed_turns_draw_the_same_numbers_from_a_generator_of_their_own():
    model = model_with(
        STEP + "h = h * torch.rand(SIZE, generator=own)", before="own = torch.Generator().manual_seed(3)"
    )
    x = series(100)
    assert compiled_turns(compare(model, x, memory="120kB"), x) > 90


def test_other_loops_are_no_error():
    model = model_with(STEP, before="for k in range(50):\n    n += k")
    assert compare(model, series(60), memory="1MiB")(series(60))["n"] == 1225


def test_bad_limits():
    with pytest.raises(ValueError, match="positive size"):
        tt.compile(Painter(), memory="much")
    with pytest.raises(ValueError, match="no loop was found"):
        tt.compile(nn.Linear(1, 1), memory="1MiB")
    with pytest.raises(ValueError, match="too small"):
        tt.compile(tt.compile(Painter(), memory=100))(torch.randn(50, 8, 3))


RARELY = "done = torch.zeros(T, BATCH, dtype=torch.bool)\ndone[[{}], 1] = True\ny = x.flip(0)\nsteps = y.unbind()"


@pytest.mark.parametrize("memory", ["150kB", "1GB"])
@pytest.mark.parametrize("turns", ["17, 18, 60", "0, 1, 2, 40", "98, 99"])
@pytest.mark.parametrize(
    "branch",
    [
        "h = h.masked_fill(done[t, :, None], 0)",
        "h = h * y[t] + steps[t - 1]",
        "h = h + t / T",
        "h = h * len(str(t))",
        "raise ArithmeticError(f'done at {t}')",
    ],
)
def test_a_rare_branch_may_read_other_inputs_and_the_index(branch, turns, memory):
    body = f"{STEP}if done[t].any():\n    {branch}\nouts.append(h * y[t])"
    model, x = model_with(body, before=RARELY.format(turns)), series(100)
    if "raise" in branch:
        with pytest.raises(ArithmeticError, match=f"done at {turns.split(',')[0]}$"):
            tt.compile(model, memory=memory)(x)
    else:
        compare(model, x, calls=2, memory=memory)


def test_the_limit_that_the_error_names_is_enough_for_a_loop_of_several_stretches():
    model, x = model_with("if t % 20 == 0:\n    h = h.detach()\n" + STEP + "outs.append(h)"), series(101)
    with pytest.raises(ValueError, match=r"it was 9000\b") as error:
        tt.compile(copy.deepcopy(model), memory=9000)(x)
    compare(model, x, memory=int(re.search(r"memory=(\d+)", str(error.value))[1]))


def test_an_empty_batch():
    model = model_with(STEP + "outs.append(h)", before="h = h[:0]")
    compare(model, series(40)[:, :0], memory="1MB")
