"""Coati's sequence-level PPO, in which all tokens of a response share one advantage."""

import chex
import jax
import jax.numpy as jnp

from rlhf_jax.losses.ppo import Clipped, ppo_policy_loss
from rlhf_jax.masking import masked_mean


def sequence_policy_loss(
    logprobs: jax.Array, old_logprobs: jax.Array, advantages: jax.Array, mask: jax.Array, *, clip: float = 0.2
) -> Clipped:
    """Each response's mean of PPO's token loss, and its share of clipped tokens. [..., R] -> [...].

    `advantages` is [...].
    """
    chex.assert_shape(advantages, mask.shape[:-1])
    shared = jnp.broadcast_to(advantages[..., None], mask.shape)
    tokens = ppo_policy_loss(logprobs, old_logprobs, shared, mask, clip=clip)
    return Clipped(*(masked_mean(x, mask, -1) for x in tokens))
