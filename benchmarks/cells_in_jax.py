"""The cells of cells.py in JAX, on the same weights, under `scan` and `jit`."""

import jax
import jax.numpy as jnp
from jax.nn import sigmoid, silu


def linear(w, name, x):
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def norm(w, name, x):
    centred = x - x.mean(-1, keepdims=True)
    return (
        centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]
    )


def norm_lstm(w, state, x_t, _):
    h, c = state
    i, f, g, o = jnp.split(norm(w, "norm_ih", linear(w, "ih", x_t)) + norm(w, "norm_hh", linear(w, "hh", h)), 4, 1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(norm(w, "norm_c", c))
    return (h, c), h


@jax.custom_vjp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defvjp(lambda x: (spike(x), x), lambda x, dy: (dy / (1 + (jnp.pi * x) ** 2),))


def spiking(w, state, x_t, _):
    potential = 0.9 * state[0] + linear(w, "into", x_t) - (state[0] > 1)
    return (potential,), spike(potential - 1)


def min_gru(w, state, x_t, _):
    new, gate = jnp.split(linear(w, "both", x_t), 2, 1)
    h = state[0] + sigmoid(gate) * (new - state[0])
    return (h,), h


def cfc(w, state, x_t, _):
    x = 1.7159 * jnp.tanh(0.666 * linear(w, "cell.backbone.0", jnp.concatenate([x_t, state[0]], 1)))
    share = sigmoid(linear(w, "cell.time_a", x) + linear(w, "cell.time_b", x))
    h = jnp.tanh(linear(w, "cell.ff1", x)) * (1 - share) + share * jnp.tanh(linear(w, "cell.ff2", x))
    return (h,), h


def rnn(w, state, x_t, _):
    h = jnp.tanh(x_t @ w["weight_ih_l0"].T + w["bias_ih_l0"] + state[0] @ w["weight_hh_l0"].T + w["bias_hh_l0"])
    return (h,), h


def rssm(w, state, action, key):
    h, z = state
    x = silu(norm(w, "into.1", linear(w, "into.0", jnp.concatenate([z, action], 1))))
    reset, new, update = jnp.split(norm(w, "gates.1", linear(w, "gates.0", jnp.concatenate([x, h], 1))), 3, 1)
    h = h + sigmoid(update - 1) * (jnp.tanh(sigmoid(reset) * new) - h)
    logits = linear(w, "prior.3", silu(norm(w, "prior.1", linear(w, "prior.0", h)))).reshape(len(h), 8, -1)
    odds, sample = jax.nn.softmax(logits), jax.nn.one_hot(jax.random.categorical(key, logits), logits.shape[-1])
    z = (sample + odds - jax.lax.stop_gradient(odds)).reshape(len(h), -1)
    return (h, z), jnp.concatenate([h, z], 1)


# For each class: its step, the tensors of its state, and how many of them make up its output.
STEPS = {
    "NormLSTM": (norm_lstm, 2, 1),
    "Spiking": (spiking, 1, 1),
    "MinGRU": (min_gru, 1, 1),
    "CfC": (cfc, 1, 1),
    "RNN": (rnn, 1, 1),
    "RSSM": (rssm, 2, 2),
}


def scan_of(cell, x, dy, expected):
    """A function that runs one forward and one backward pass. Its outputs must be `expected`, unless it samples."""
    step, parts, shown = STEPS[type(cell).__name__]
    weights = {name: jnp.asarray(weight.detach().numpy()) for name, weight in cell.named_parameters()}
    x, dy, keys = jnp.asarray(x.numpy()), jnp.asarray(dy.numpy()), jax.random.split(jax.random.key(0), len(x))

    def outputs(weights, x):
        first = (jnp.zeros((x.shape[1], dy.shape[2] // shown)),) * parts
        return jax.lax.scan(lambda state, given: step(weights, state, *given), first, (x, keys))[1]

    if step is not rssm:  # rounding may move a spike, and grows over the steps
        assert jnp.abs(outputs(weights, x)[:8] - expected[:8].detach().numpy()).mean() < 1e-3
    gradient = jax.jit(jax.grad(lambda weights, x, dy: (outputs(weights, x) * dy).sum()))
    return lambda: jax.block_until_ready(gradient(weights, x, dy))
