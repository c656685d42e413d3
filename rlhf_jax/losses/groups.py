"""Clipped losses with one advantage per response. Log-probs and masks are [..., R], advantages [...]."""

import chex
import jax
import jax.numpy as jnp

from rlhf_jax.arrays.masking import masked_mean, select
from rlhf_jax.losses.ppo import Clipped, ppo_policy_loss

REDUCTIONS = ("dapo", "bnpo", "grpo", "dr_grpo")


def grpo_policy_loss(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    mask: jax.Array,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
    sequence_ratio: bool = False,
) -> Clipped:
    """Returns PPO's policy loss per token, [..., R], using the response's advantage (Shao et al. 2024).

    With `sequence_ratio`, every token has the ratio exp(mean log-ratio of its response) (Zheng et al. 2025).
    """
    chex.assert_shape(advantages, mask.shape[:-1])
    if sequence_ratio:
        means = (masked_mean(x, mask, -1)[..., None] for x in (logprobs, old_logprobs))
        logprobs, old_logprobs = (jnp.broadcast_to(x, mask.shape) for x in means)
    advantages = jnp.broadcast_to(advantages[..., None], mask.shape)
    return ppo_policy_loss(logprobs, old_logprobs, advantages, mask, clip=clip, clip_high=clip_high)


def cispo_loss(
    logprobs: jax.Array, old_logprobs: jax.Array, advantages: jax.Array, mask: jax.Array, *, cap: float = 5.0
) -> Clipped:
    """Returns the CISPO loss per token, -min(rho, cap) A logprobs, [..., R] (MiniMax 2025).

    No gradient flows through the importance ratio rho. Unlike clipping, the cap leaves every token a
    gradient. `clipped` is true where rho exceeds the cap.
    """
    chex.assert_shape(advantages, mask.shape[:-1])
    logprobs, old_logprobs = select(mask, logprobs), select(mask, old_logprobs)
    weights = sampler_weights(logprobs, old_logprobs, cap=cap)
    token_advantages = select(mask, jax.lax.stop_gradient(advantages)[..., None])
    return Clipped(-weights * token_advantages * logprobs, mask & (logprobs - old_logprobs > jnp.log(cap)))


def sampler_weights(logprobs: jax.Array, sampler_logprobs: jax.Array, *, cap: float = 2.0) -> jax.Array:
    """Returns truncated importance weights, min(exp(logprobs - sampler_logprobs), cap), with no gradient."""
    chex.assert_equal_shape([logprobs, sampler_logprobs])
    return jax.lax.stop_gradient(jnp.minimum(jnp.exp(logprobs - sampler_logprobs), cap))


def grpo_weights(mask: jax.Array, reduction: str = "dapo", *, max_length: int | None = None) -> jax.Array:
    """Returns the weights that reduce a whole update's token losses to one loss, sum(weights * losses).

    `dapo` divides by the token count. So does `bnpo`, as tokens are counted over all microbatches.
    `grpo` averages the per-response means. `dr_grpo` divides by responses x `max_length`, by default R.
    """
    responses = mask.size // mask.shape[-1]
    if reduction in ("dapo", "bnpo"):
        return mask / jnp.maximum(mask.sum(), 1)
    if reduction == "grpo":
        return mask / (jnp.maximum(mask.sum(-1, keepdims=True), 1) * responses)
    if reduction == "dr_grpo":
        return jnp.where(mask, 1 / (responses * (max_length or mask.shape[-1])), 0)
    raise ValueError(f"reduction is {reduction!r}. Choose one of {REDUCTIONS}.")


def coati_policy_loss(
    logprobs: jax.Array, old_logprobs: jax.Array, advantages: jax.Array, mask: jax.Array, *, clip: float = 0.2
) -> Clipped:
    """Averages `grpo_policy_loss` over each response, [...]. `clipped` is the fraction of clipped tokens."""
    tokens = grpo_policy_loss(logprobs, old_logprobs, advantages, mask, clip=clip)
    return Clipped(*(masked_mean(x, mask, -1) for x in tokens))


def rloo_policy_loss(
    logprobs: jax.Array, old_logprobs: jax.Array, advantages: jax.Array, mask: jax.Array, *, clip: float = 0.2
) -> Clipped:
    """Returns PPO's policy loss with a whole response as one action, [...] (Ahmadian et al. 2024)."""
    summed, old_summed = (select(mask, x).sum(-1) for x in (logprobs, old_logprobs))
    return ppo_policy_loss(summed, old_summed, advantages, jnp.any(mask, -1), clip=clip)
