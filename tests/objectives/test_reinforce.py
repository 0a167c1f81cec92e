import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as D
from torch.testing import assert_close

import throughtime as tt

MASK = torch.tensor([[1, 1], [1, 0], [1, 0]]).bool()
POLICIES = {
    "normal": lambda p: D.Normal(p[..., 0], p[..., 1].sigmoid()),
    "bernoulli": lambda p: D.Bernoulli(logits=p[..., 0]),
    "categorical": lambda p: D.Categorical(logits=p),
}


def leaf(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def moments(policy):
    if isinstance(policy, D.Categorical):
        values = torch.arange(3.0, dtype=torch.float64)
        return policy.probs @ values, policy.probs @ values**2
    return policy.mean, policy.variance + policy.mean**2


def with_memory(actions):
    """Step t pays for its own action, and for its product with the sum of the earlier ones."""
    return 0.5 * actions**2 + actions * (actions.cumsum(1) - actions) + 1


def estimates(make, parameters, reward, repeats, mask=None, **options):
    """Independent estimates of one gradient, got by repeating the batch."""
    copies = parameters.detach().repeat(1, repeats, 1).requires_grad_()
    mask = None if mask is None else mask.repeat(1, repeats)
    tt.reinforce(make(copies), reward, mask=mask, **options).backward()
    return repeats * copies.grad.unflatten(1, (repeats, -1)).movedim(1, 0)


def assert_unbiased(gradients, exact):
    error = gradients.std(0) / len(gradients) ** 0.5
    assert ((gradients.mean(0) - exact).abs() <= 4.5 * error + 1e-12).all()
    assert error.max() < 0.025 * exact.abs().max()  # sharp enough to see a baseline's bias of 1 / samples


@pytest.mark.parametrize("mask", [None, MASK], ids=["full", "masked"])
@pytest.mark.parametrize("kind", ["memory", "sequence", "own step"])
@pytest.mark.parametrize("name", POLICIES)
def test_the_mean_gradient_is_the_closed_form(name, kind, mask):
    parameters, repeats = leaf(3, 2, 3), 12_000
    real = torch.ones(3, 2) if mask is None else mask
    mean, square = moments(POLICIES[name](parameters))
    expected = square if kind == "own step" else 0.5 * square + mean * (mean.cumsum(0) - mean)
    (exact,) = torch.autograd.grad(-(expected * real).sum(0).mean(), parameters)
    reward = {
        "memory": with_memory,
        "sequence": lambda actions: (with_memory(actions) * real.repeat(1, repeats)).sum(1),
        "own step": torch.square,
    }[kind]
    discount = 0 if kind == "own step" else 1
    assert_unbiased(estimates(POLICIES[name], parameters, reward, repeats, mask, samples=3, discount=discount), exact)


def test_a_reward_with_no_formula_matches_enumeration():
    parameters = leaf(3, 1, 3)

    def longest_run(actions):
        same = (actions[:, 1:] == actions[:, :-1]).double()
        return 1 + same.amax(1) + same.prod(1)

    every = torch.tensor(list(itertools.product(range(3), repeat=3))).unsqueeze(2)
    probability = D.Categorical(logits=parameters).log_prob(every).sum(1).exp()
    (exact,) = torch.autograd.grad(-(probability * longest_run(every)).sum(), parameters)
    assert_unbiased(estimates(POLICIES["categorical"], parameters, longest_run, 20_000), exact)


@pytest.mark.parametrize("name", POLICIES)
def test_the_baseline_and_a_zero_discount_lower_the_variance(name):
    parameters = leaf(8, 1, 3)

    def variance(**options):
        return estimates(POLICIES[name], parameters, lambda a: 3 - a.abs(), 2000, **options).var(0).sum()

    assert variance(baseline="loo") < 0.1 * variance(baseline=None)
    assert variance(discount=0) < 0.5 * variance(discount=1)


@pytest.mark.parametrize("baseline", ["loo", None, 0.7, "critic"])
@given(
    sizes=st.tuples(st.integers(2, 3), st.integers(1, 9), st.integers(1, 3)),
    discount=st.sampled_from([0, 0.5, 1]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_each_estimate_is_that_of_a_naive_loop(baseline, sizes, discount, flags):
    (samples, steps, batch), (per_step, masked, batch_first) = sizes, flags
    mean, critic = leaf(steps, batch, 2), leaf(steps, batch)
    mask = torch.rand(steps, batch) < (0.6 if masked else 2)
    drawn = []

    def swap(tensor, dim=0):
        return tensor.transpose(dim, dim + 1) if batch_first else tensor

    def reward(actions):
        drawn.append(swap(actions, 1))
        rewards = drawn[0].sum(-1).cumsum(1).cos()
        return swap(rewards.where(mask, torch.nan), 1).numpy() if per_step else rewards.sum(1)

    loss = tt.reinforce(
        D.Normal(swap(mean), 0.5),
        reward,
        samples=samples,
        baseline=swap(critic) if baseline == "critic" else baseline,
        discount=discount,
        mask=swap(mask) if masked else None,
        batch_first=batch_first,
    )
    loss.backward()

    rewards, score = drawn[0].sum(-1).cumsum(1).cos(), (drawn[0] - mean.detach()) / 0.25
    expected = torch.zeros_like(mean)
    for t, b in mask.nonzero().tolist():
        later = sum(discount ** (u - t) * rewards[:, u, b] for u in range(t, steps) if mask[u, b])
        credit = later if per_step else rewards[:, :, b].sum(1)
        for s in range(samples):
            offset = {"loo": (credit.sum() - credit[s]) / (samples - 1), None: 0, 0.7: 0.7, "critic": critic[t, b]}
            expected[t, b] -= (credit[s] - offset[baseline]) * score[s, t, b] / (samples * batch)
    assert_close(mean.grad, expected)
    assert_close(loss, -(rewards * (mask if per_step else mask.any(0))).sum(1).mean())
    assert critic.grad is None


UNCHECKED = {
    "normal": lambda p: D.Normal(p[..., 0], p[..., 1], validate_args=False),
    "bernoulli": lambda p: D.Bernoulli(logits=p, validate_args=False),
    "categorical": lambda p: D.Categorical(logits=p, validate_args=False),
    "independent": lambda p: D.Independent(D.Normal(p, 1.0, validate_args=False), 1, validate_args=False),
    "affine": lambda p: D.TransformedDistribution(
        D.Normal(torch.zeros_like(p), 1), [D.AffineTransform(p, 2.0)], validate_args=False
    ),
}


@pytest.mark.parametrize("mask", [MASK, torch.zeros(3, 2).bool()], ids=["some", "all"])
@pytest.mark.parametrize("name", UNCHECKED)
def test_padding_may_hold_nan(name, mask):
    parameters, results = torch.rand(3, 2, 3, requires_grad=True), []
    for padding in (parameters[0, 0].detach(), torch.nan):
        torch.manual_seed(1)
        padded = parameters.where(mask.unsqueeze(2), padding)
        loss = tt.reinforce(
            UNCHECKED[name](padded), lambda a: a.reshape(5, 3, 2, -1).sum(3).where(mask, torch.nan), mask=mask.float()
        )
        at_padding, gradient = torch.autograd.grad(loss, [padded, parameters])
        # Categorical normalises its logits when it is built, and that step's own backward pass yields NaN.
        assert name == "categorical" or (at_padding[~mask] == 0).all()
        results.append((loss, gradient))
    assert_close(results[0], results[1])
    assert results[1][1].any() == mask.any()


def test_forbidden_actions_may_have_minus_infinite_logits():
    logits = leaf(3, 2, 3)
    policy = D.Categorical(logits=logits + torch.tensor([0, 0, -torch.inf]))
    tt.reinforce(policy, lambda a: a, samples=50, mask=MASK).backward()
    assert (logits.grad[MASK][:, 1] < 0).all() and not logits.grad[..., 2].any() and not logits.grad[~MASK].any()


def test_cached_transforms_keep_their_gradient():
    def shifted(p):
        return D.TransformedDistribution(D.Normal(torch.zeros_like(p), 1), D.AffineTransform(p, 1.0, cache_size=1))

    assert_unbiased(estimates(shifted, leaf(1, 1, 1), lambda a: a.sum(3), 5000), -torch.ones(1, 1, 1))
    saturated = torch.full((2, 2), 12.0, requires_grad=True)  # tanh gives exactly 1, whose inverse is infinite
    tt.reinforce(D.TransformedDistribution(D.Normal(saturated, 1), D.TanhTransform(1)), lambda a: a).backward()
    assert saturated.grad.isfinite().all()


def test_a_learned_range_is_refused_even_behind_transforms():
    p = leaf(3, 2, 1)
    ones, shift, stretch = torch.ones_like(p), D.AffineTransform(p, 1.0), D.AffineTransform(0.0, p.exp())

    def run(base, *transforms):
        return tt.reinforce(D.TransformedDistribution(base, list(transforms)), lambda a: a.sum(3))

    for base, *transforms in [
        (D.Exponential(ones), shift),
        (D.Uniform(0, ones), stretch),
        (D.Normal(p, 1), D.ComposeTransform([D.TanhTransform(), stretch])),
    ]:
        with pytest.raises(ValueError, match=r"bound .* is learned"):
            run(base, *transforms)
    with pytest.raises(ValueError, match=r"bound .* is learned"):
        tt.reinforce(D.MixtureSameFamily(D.Categorical(ones), D.Uniform(0, p.exp())), lambda a: a)
    for base, *transforms in [  # these ranges stay where they are
        (D.Exponential(ones), stretch),
        (D.Uniform(0, ones), D.SigmoidTransform().inv, shift),
        (D.Normal(p, 1), D.TanhTransform(), D.AffineTransform(1.0, 2.0)),
        (D.Gumbel(p, 1), stretch),
    ]:
        assert torch.autograd.grad(run(base, *transforms), p, retain_graph=True)[0].all()


def test_the_loss_can_be_read_without_a_gradient():
    with torch.no_grad():
        assert tt.reinforce(D.Bernoulli(torch.ones(3, 2)), lambda picks: picks) == -3


def test_the_reward_may_change_its_actions_in_place():
    mean, gradients = leaf(3, 2), []
    for reward in (lambda a: a.clamp(0, 1), lambda a: np.clip(a.numpy(), 0, 1, out=a.numpy())):
        torch.manual_seed(1)
        gradients += torch.autograd.grad(tt.reinforce(D.Normal(mean, 1), reward), mean)
    assert_close(*gradients)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_a_loss_scale_keep_the_gradient(dtype):
    model = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(model.bias, 100.0)  # noise of 0.01 is below half precision's step here
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    with torch.autocast("cpu", dtype):
        policy = D.Normal(model(torch.zeros(2, 500, 1)), 0.01)
        loss = tt.reinforce(policy, lambda a: 1e-6 * a.sum(3), samples=20, discount=0)
    assert loss.dtype == torch.float32 and policy.loc.dtype == dtype
    scaler.scale(loss).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert_close(model.bias.grad, torch.tensor([-2e-6]), rtol=0.05, atol=0)


def test_a_second_derivative_is_refused():
    mean = leaf(3, 2)
    (first,) = torch.autograd.grad(tt.reinforce(D.Normal(mean, 1), torch.square), mean, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(first.sum(), mean)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"policy": torch.zeros(3, 2)}, TypeError, "Wrap the network"),
        ({"policy": D.Categorical(logits=torch.zeros(3, 2))}, ValueError, r"batch_shape \[3\]"),
        ({"policy": D.Uniform(0, torch.ones(3, 2, requires_grad=True))}, ValueError, "upper bound .* is learned"),
        ({"policy": D.Normal(torch.zeros(3, 2), 0, validate_args=False)}, ValueError, "log-probability is not finite"),
        ({"policy": D.Normal(torch.zeros(3, 2), 1)}, ValueError, "do not require grad"),
        ({"reward": torch.ones(3, 2)}, TypeError, "function of the actions"),
        ({"reward": lambda a: a.sum(2)}, ValueError, r"shape \[5, 3\].*\[5, 3, 2\].*\[5, 2\]"),
        ({"reward": lambda a: a / 0}, ValueError, "reward is not finite"),
        ({"reward": lambda a: None}, TypeError, "forget to return"),
        ({"samples": 1}, ValueError, "at least 2"),
        ({"samples": 2.5}, ValueError, "positive integer"),
        ({"baseline": "mean"}, ValueError, "'loo', None"),
        ({"baseline": torch.zeros(3, 2, 1)}, ValueError, "Squeeze"),
        ({"baseline": torch.nan}, ValueError, "baseline is not finite"),
        ({"discount": 1.5}, ValueError, "from 0 to 1"),
        ({"mask": MASK.T}, ValueError, r"\[2, 3\], but the policy has \[time, batch\] = \[3, 2\]"),
        ({"mask": MASK * 0.5}, ValueError, "holds 0.5"),
    ],
)
def test_bad_input_is_refused(change, error, text):
    with pytest.raises(error, match=text):
        tt.reinforce(**{"policy": D.Normal(leaf(3, 2), 1), "reward": lambda a: a} | change)
