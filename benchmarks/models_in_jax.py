"""Two of the models of models.py in JAX: the same weights, `scan` for the loops, and a whole update under `jit`."""

import jax
import jax.numpy as jnp
from cells_in_jax import linear
from jax.nn import sigmoid


def lstm(w, state, from_x):
    i, f, g, o = jnp.split(from_x + state[0] @ w["lstm.weight_hh_l0"].T + w["lstm.bias_hh_l0"], 4, -1)
    c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def from_input(w, x):
    return x @ w["lstm.weight_ih_l0"].T + w["lstm.bias_ih_l0"]


def buckets(stores, day):
    snow, soil, upper, lower = stores
    (rain, warmth, demand), (melting, capacity, shape, wilting, seepage, quick, slow, freezing) = day[0].T, day[1].T
    frozen = sigmoid(4 * freezing - 2 - warmth)
    snow = snow + rain * frozen
    melt = jnp.minimum(snow, jnp.maximum(6 * melting * warmth, 0))
    snow, water = snow - melt, rain * (1 - frozen) + melt
    capacity = 50 + 450 * capacity
    recharge = water * jnp.clip(soil / capacity, 1e-4, 1) ** (1 + 4 * shape)
    soil = soil + water - recharge
    excess = jnp.maximum(soil - capacity, 0)
    soil = soil - excess
    soil = soil - jnp.minimum(soil, demand * jnp.minimum(soil / (capacity * (0.2 + 0.8 * wilting)), 1))
    upper = upper + recharge + excess
    seeped = jnp.minimum(upper, 5 * seepage)
    upper, lower = upper - seeped, lower + seeped
    fast, base = 0.5 * quick * upper, 0.1 * slow * lower
    return (snow, soil, upper - fast, lower - base), fast + base


def river(w, weather, observed):
    start = (jnp.zeros((weather.shape[1], 32)),) * 2
    hidden = jax.lax.scan(lambda state, x_t: lstm(w, state, x_t), start, from_input(w, weather / 10))[1]
    flow = jax.lax.scan(buckets, (jnp.ones(weather.shape[1]),) * 4, (weather, sigmoid(linear(w, "head", hidden))))[1]
    return ((flow - observed) ** 2).mean()


def agent(w, seen, done, actions, old_log_prob, advantage, returns):
    def step(state, given):
        return lstm(w, tuple(part * (1 - given[1][:, None]) for part in state), given[0])

    features = jnp.tanh(linear(w, "encoder.2", jnp.tanh(linear(w, "encoder.0", seen))))
    hidden = jax.lax.scan(step, (jnp.zeros((seen.shape[1], 128)),) * 2, (from_input(w, features), done))[1]
    log_probs = jax.nn.log_softmax(linear(w, "actor", hidden))
    ratio = jnp.exp(jnp.take_along_axis(log_probs, actions[..., None], -1)[..., 0] - old_log_prob)
    gain = jnp.minimum(advantage * ratio, advantage * jnp.clip(ratio, 0.8, 1.2)).mean()
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1).mean()
    return 0.5 * ((linear(w, "critic", hidden)[..., 0] - returns) ** 2).mean() - gain - 0.01 * entropy


LOSSES = {"River": river, "Agent": agent}


def adam_state(weights):
    zeros = jax.tree.map(jnp.zeros_like, weights)
    return weights, zeros, zeros, jnp.ones(())


def adam(state, gradient, rate):
    """The next state, which starts with the weights."""
    weights, mean, square, count = state
    mean = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, mean, gradient)
    square = jax.tree.map(lambda old, new: 0.999 * old + 0.001 * new**2, square, gradient)
    size = rate * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    weights = jax.tree.map(lambda w, m, s: w - size * m / (jnp.sqrt(s) + 1e-8), weights, mean, square)
    return weights, mean, square, count + 1


def updating(model, batch, rate):
    """A function that makes one update with Adam, and returns the loss before it."""
    loss, data = LOSSES[type(model).__name__], [jnp.asarray(each.numpy()) for each in batch]
    state = adam_state({name: jnp.array(weight.detach().numpy()) for name, weight in model.named_parameters()})

    @jax.jit
    def update(state, data):
        value, gradient = jax.value_and_grad(loss)(state[0], *data)
        return value, adam(state, gradient, rate)

    def run():
        nonlocal state
        value, state = jax.block_until_ready(update(state, data))
        return value

    return run
