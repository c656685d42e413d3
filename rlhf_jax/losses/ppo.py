"""PPO's two losses (Schulman et al. 2017). All arguments share one shape, such as [B, G, R].

Outside the mask the loss and its gradient are 0, whatever the inputs hold there.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from rlhf_jax.arrays.masking import select


class Clipped(NamedTuple):
    loss: jax.Array
    clipped: jax.Array  # true where the clipped term is strictly larger than the unclipped one


def ppo_policy_loss(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    mask: jax.Array,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
) -> Clipped:
    """Returns the clipped surrogate loss, max(-A rho, -A clip(rho, 1 - clip, 1 + clip_high)).

    rho = exp(logprobs - old_logprobs), and `clip_high` defaults to `clip`.
    """
    chex.assert_equal_shape([logprobs, old_logprobs, advantages, mask])
    ratio = jnp.exp(select(mask, logprobs - stop_gradient(old_logprobs)))
    advantages = select(mask, stop_gradient(advantages))
    clipped_ratio = jnp.clip(ratio, 1 - clip, 1 + (clip if clip_high is None else clip_high))
    return _larger(-advantages * ratio, -advantages * clipped_ratio)


def ppo_value_loss(
    values: jax.Array, old_values: jax.Array, returns: jax.Array, mask: jax.Array, *, clip: float | None = 0.2
) -> Clipped:
    """Returns max((V - R)^2, (clip(V, V_old - clip, V_old + clip) - R)^2) / 2; `clip=None` never clips."""
    chex.assert_equal_shape([values, old_values, returns, mask])
    values = select(mask, values)
    old_values, returns = (select(mask, stop_gradient(x)) for x in (old_values, returns))
    clipped_values = values if clip is None else jnp.clip(values, old_values - clip, old_values + clip)
    return _larger(0.5 * (values - returns) ** 2, 0.5 * (clipped_values - returns) ** 2)


def _larger(plain: jax.Array, clipped: jax.Array) -> Clipped:
    return Clipped(jnp.where(clipped > plain, clipped, plain), clipped > plain)
