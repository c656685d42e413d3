"""ILQL's losses (Snell et al. 2023). Arrays are [..., R], or [..., R, H] with an entry per Q head.

Index t holds the action y_t, its reward, and the value of the state before it. Outside the mask a loss and
its gradient are 0.
"""

import chex
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from rlhf_jax.advantages import gae
from rlhf_jax.arrays.masking import select

MAX_EXPONENT = 20.0


def ilql_q_loss(
    q: jax.Array,
    values: jax.Array,
    rewards: jax.Array,
    mask: jax.Array,
    *,
    gamma: float = 0.99,
    lam: float = 0.0,
) -> jax.Array:
    """Returns the sum over heads of (Q_t - r_t - gamma V_{t+1})^2, with no gradient into V.

    V_{t+1} is the value before the next action, skipping other speakers' turns, and 0 after the last action.
    With `lam` above 0 the target is the lambda-return instead; at 1 that is the discounted sum of rewards.
    """
    chex.assert_equal_shape([q[..., 0], values, rewards, mask])
    _, targets = gae(rewards, stop_gradient(values), mask, gamma=gamma, lam=lam)
    return (select(mask[..., None], q - targets[..., None]) ** 2).sum(-1)


def ilql_value_loss(
    values: jax.Array, target_q: jax.Array, mask: jax.Array, *, tau: float = 0.7
) -> jax.Array:
    """Returns the expectile loss |tau - [u < 0]| u^2, where u = (the smallest target head's Q) - V."""
    chex.assert_equal_shape([values, target_q[..., 0], mask])
    gap = select(mask, stop_gradient(target_q).min(-1) - values)
    return jnp.where(gap >= 0, tau, 1 - tau) * gap**2


def ilql_cql_loss(q: jax.Array, q_logsumexp: jax.Array, mask: jax.Array) -> jax.Array:
    """Sums -log softmax(Q)[action] over the heads. `q_logsumexp` is over the vocabulary, per head."""
    chex.assert_equal_shape([q, q_logsumexp])
    return select(mask[..., None], q_logsumexp - q).sum(-1)


def cloning_loss(
    logprobs: jax.Array, mask: jax.Array, advantages: jax.Array | None = None, *, beta: float = 1.0
) -> jax.Array:
    """Returns -log p or, given advantages, -exp(beta A) log p with the exponent capped at 20."""
    chex.assert_equal_shape([logprobs, mask])
    if advantages is None:
        return -select(mask, logprobs)
    exponent = jnp.minimum(beta * select(mask, stop_gradient(advantages)), MAX_EXPONENT)
    return -select(mask, logprobs) * jnp.exp(exponent)
