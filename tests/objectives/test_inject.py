import warnings
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import throughtime as tt


def leaf(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


FORMS = {
    "tensor": lambda g, dim: g,
    "array": lambda g, dim: g.numpy(),
    "reversed array": lambda g, dim: g.flip(0).numpy()[::-1],
    "read-only array": lambda g, dim: np.broadcast_to(g.numpy(), g.shape),
    "tensors": lambda g, dim: list(g.unbind(dim)),
    "arrays": lambda g, dim: [step.numpy() for step in g.unbind(dim)],
    "numbers": lambda g, dim: np.array(g.tolist()) if dim else g.tolist(),
}


@pytest.mark.parametrize("form", FORMS)
@given(
    shape=st.lists(st.integers(1, 3), min_size=2, max_size=4),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans(), st.booleans()),
)
def test_the_derivative_is_the_given_gradient(form, shape, flags):
    batch_first, maximize, lazy, by_step = flags
    y, g, dim = leaf(*shape), torch.randn(shape, dtype=torch.float64), int(batch_first)
    gradient = FORMS[form](g, dim)
    outputs = list(y.unbind(dim)) if by_step else y
    zero = tt.inject(outputs, (lambda _: gradient) if lazy else gradient, maximize=maximize, batch_first=batch_first)
    assert zero.shape == () and zero == 0
    zero.backward()
    assert torch.equal(y.grad, -g if maximize else g)


def test_it_matches_autograd_through_an_lstm_beside_another_loss():
    lstm, x, target = nn.LSTM(2, 3).double(), leaf(6, 2, 2), leaf(6, 2, 3).detach()
    y, wrt = lstm(x)[0], [x, *lstm.parameters()]
    expected = torch.autograd.grad(0.3 * ((y - target) ** 4).sum() + y.exp().mean(), wrt, retain_graph=True)
    loss = tt.inject(y, lambda y: 4 * (y.numpy() - target.numpy()) ** 3, check=lambda y: ((y - target) ** 4).sum())
    loss *= 0.3
    loss += y.exp().mean()
    assert_close(torch.autograd.grad(loss, wrt), expected)


def test_nests_are_matched_by_key_and_position():
    Pair = namedtuple("Pair", "h c")
    a, h, c = leaf(2, 3), leaf(2), leaf(2, dtype=torch.float32)
    outputs = {"a": a, "state": Pair(h, c), "nothing": None}
    gradient = {"nothing": None, "state": (np.ones(2), np.full(2, 2)), "a": 3 * torch.ones(2, 3)}
    tt.inject(
        outputs, gradient, check=lambda o: 3 * o["a"].sum() + o["state"].h.sum() + 2 * o["state"].c.sum()
    ).backward()
    assert [set(t.grad.flatten().tolist()) for t in (a, h, c)] == [{3}, {1}, {2}]


def test_the_callers_buffers_are_not_shared():
    x, buffer = leaf(3, 2), np.ones((3, 2))
    y = x.exp()  # saves its own result for the backward pass

    def scribble(y):
        assert not y.requires_grad
        y.numpy()[:] = 0
        return buffer

    zero = tt.inject(y, scribble)
    buffer[:] = 7
    zero.backward()
    assert_close(x.grad, x.detach().exp())


def test_padded_outputs_may_hold_nan():
    y = torch.tensor([[1.0, 2.0], [3.0, torch.nan]], requires_grad=True)
    zero = tt.inject(y, lambda y: 2 * y.nan_to_num(), check=lambda y: (y**2).nansum())
    zero.backward()
    assert zero == 0 and y.grad.tolist() == [[2, 4], [6, 0]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_loss_scale_rescues_a_tiny_gradient_under_autocast(dtype):
    model, x = nn.Linear(2, 1), torch.ones(4, 3, 2)
    scaler = torch.amp.GradScaler("cpu")
    with torch.autocast("cpu", dtype):
        zero = tt.inject(model(x), np.full((4, 3, 1), 1e-9))  # zero in float16
    assert zero.dtype == torch.float32
    scaler.scale(zero).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert_close(model.bias.grad, torch.tensor([12e-9]), rtol=0.02, atol=0)


def test_a_second_derivative_is_refused_but_other_terms_keep_theirs():
    x = leaf(3, 2)
    y = x.sin()
    (first,) = torch.autograd.grad(tt.inject(y, lambda y: 2 * y) + (x**3).sum(), x, create_graph=True)
    assert_close(first, (2 * x).sin() + 3 * x**2)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(first.sum(), x)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.functional.hessian(lambda x: tt.inject(x, lambda x: 2 * x), x)

    (penalty,) = torch.autograd.grad((x**3).sum(), x, create_graph=True)
    (penalty.sum() + tt.inject(x, torch.ones(3, 2))).backward()
    assert_close(x.grad, 6 * x + 1)


def test_it_works_under_func_grad_and_no_grad():
    g = torch.randn(3, 2)
    assert_close(torch.func.grad(lambda y: tt.inject(2 * y, g))(torch.zeros(3, 2)), 2 * g)
    with torch.no_grad():
        assert tt.inject(torch.ones(3, 2), g) == 0


@pytest.mark.parametrize(
    ("gradient", "error", "text"),
    [
        (np.ones((2, 3)), ValueError, "shape of one step"),
        (np.ones((2, 4, 3)), ValueError, "look swapped"),
        (np.ones((4, 1, 3)), ValueError, r"\[4, 1, 3\], but outputs has \[4, 2, 3\]"),
        (1.0, ValueError, "Nothing is broadcast"),
        ([np.ones((2, 3))], ValueError, "list of 1 steps, but .* has 4"),
        ([np.ones((2, 3))] * 3 + [np.ones(3)], ValueError, r"gradient\[3\] has shape \[3\]"),
        ([None] * 4, TypeError, "Use zeros"),
        (lambda y: None, TypeError, "forget to return"),
        (np.full((4, 2, 3), np.nan), ValueError, r"24 of 24 places; the first is nan at index \[0, 0, 0\]"),
        (np.full((4, 2, 3), 1e300), ValueError, "not finite in torch.float32"),
        (torch.ones(4, 2, 3, dtype=torch.complex64), TypeError, "real numbers"),
    ],
)
def test_a_bad_gradient_is_refused(gradient, error, text):
    with pytest.raises(error, match=text):
        tt.inject(leaf(4, 2, 3, dtype=torch.float32), gradient)


def test_nested_lists_are_refused_where_they_could_be_rows_or_steps():
    with pytest.raises(TypeError, match="rows or steps"):
        tt.inject(leaf(2, 2), [[1, 2], [3, 4]], batch_first=True)


def test_bad_outputs_are_refused():
    with pytest.raises(ValueError, match="do not require grad"):
        tt.inject(torch.ones(2, 2), torch.ones(2, 2))
    with pytest.raises(TypeError, match="outputs first"):
        tt.inject(np.ones((2, 2)), leaf(2, 2))
    with pytest.raises(ValueError, match="3 entries, but gradient has 1"):
        tt.inject([leaf(2)] * 3, [np.ones(2)])
    with pytest.raises(ValueError, match=r"keys \['a'\], but gradient has \['b'\]"):
        tt.inject({"a": leaf(2)}, {"b": np.ones(2)})


OBJECTIVES = {
    "smooth": lambda y: (y.cumsum(0).sin() * y).sum(),
    "kinks": lambda y: y.abs().mean() + y.abs().amax(-1).mean(),
    "float32 inside": lambda y: (y.float() - 1).square().mean(),
    "float32 weights": lambda y: (y @ torch.ones(4, 2, dtype=torch.float32)).tanh().sum(),
    "small": lambda y: 1e-12 * y.exp().sum(),
    "bounded domain": lambda y: torch.distributions.Exponential(y.new_ones(())).log_prob(y + 1e-4).square().sum(),
}


def gradient_of(objective, y):
    return torch.autograd.grad(objective(y), y)[0]


@pytest.mark.parametrize("steps", [1, 10, 300])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_check_tells_right_from_wrong(name, steps):
    objective, y = OBJECTIVES[name], torch.rand(steps, 3, 4, requires_grad=True)
    g, random_state = gradient_of(objective, y), torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        tt.inject(y, g, check=objective, maximize=True).backward()
    assert torch.equal(y.grad, -g) and torch.equal(torch.get_rng_state(), random_state)
    for factor, text in [
        (-1, "wrong sign:"),
        (-4, r"wrong sign, and its scale is (4|3\.9|4\.0)\d* times too large"),
        (0.5, r"scale is (2|1\.9|2\.0)\d* times too small"),
        (1.1, "too large"),
        (0, "leaves out"),
    ]:
        with pytest.raises(ValueError, match=text):
            tt.inject(y, factor * g, check=objective)


def test_check_sees_that_only_the_last_step_was_fed():
    y = leaf(10, 2, 4)
    last_only = torch.zeros_like(y)
    last_only[-1] = 2 * y[-1].detach()
    with pytest.raises(ValueError, match=r"leaves out part.*zero at 72 of 80"):
        tt.inject(y, last_only, check=lambda y: np.square(y.numpy()).sum())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_check_is_quiet_at_an_optimum(dtype):
    target = torch.randn(5, 2, dtype=torch.float64)
    y = target.to(dtype).clone().requires_grad_()
    with warnings.catch_warnings(action="error"):
        assert tt.inject(y, lambda y: 2 * (y - target.to(dtype)), check=lambda y: (y - target).square().sum()) == 0


def test_check_says_when_it_cannot_tell():
    y, g = leaf(5, 2), torch.ones(5, 2)
    with pytest.warns(UserWarning, match="could not check") as caught:
        tt.inject(y, g, check=lambda y: y.sum() + torch.randn(()))
    assert caught[0].filename == __file__
    for check, text in [(lambda y: y, "one number"), (lambda y: np.nan, "returned nan"), (lambda y: 1, "flat")]:
        with pytest.raises(ValueError, match=text):
            tt.inject(y, g, check=check)
    with pytest.raises(TypeError, match="check must be the objective"):
        tt.inject(y, g, check=True)
