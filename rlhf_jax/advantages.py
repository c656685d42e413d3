"""Turns scores into advantages. Arrays are [..., R] and right-padded unless a function says otherwise.

Index t holds the action y_t, its reward, and the value of the state before it.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from rlhf_jax.arrays.masking import masked_mean, masked_variance, select

__all__ = [
    "center_groups",
    "explained_variance",
    "gae",
    "group_relative",
    "leave_one_out",
    "token_rewards",
    "whiten",
    "with_extra_slot",
]


def with_extra_slot(mask: jax.Array) -> jax.Array:
    """Extends the mask by one slot after the last token, if there is room (as in N+ and TRL)."""
    mask = jnp.asarray(mask, bool)
    index = jnp.arange(mask.shape[-1])
    return mask | (index == jnp.where(mask, index + 1, -1).max(-1, keepdims=True))


def token_rewards(
    scores: jax.Array, kl: jax.Array, mask: jax.Array, *, kl_coef: float | jax.Array, extra_slot: bool = False
) -> jax.Array:
    """Returns r_t = -kl_coef * kl_t, plus `scores` [...] at the last token (Ziegler et al. 2019).

    With `extra_slot` the score goes one slot later; then give `gae` the mask `with_extra_slot(mask)`.
    """
    chex.assert_equal_shape([kl, mask])
    chex.assert_shape(scores, mask.shape[:-1])
    index = jnp.arange(mask.shape[-1])
    last = jnp.where(with_extra_slot(mask) if extra_slot else mask, index, -1).max(-1, keepdims=True)
    return select(index == last, scores[..., None]) - kl_coef * select(mask, kl)


def gae(
    rewards: jax.Array, values: jax.Array, mask: jax.Array, *, gamma: float = 1.0, lam: float = 0.95
) -> tuple[jax.Array, jax.Array]:
    """Generalised advantage estimation (Schulman et al. 2015). Returns advantages and returns.

    delta_t = r_t + gamma V_{t+1} - V_t;  A_t = delta_t + gamma lam A_{t+1};  R_t = A_t + V_t.

    V is 0 after the last unmasked slot. Masked slots are skipped, so a forced prefix or another speaker's
    turn neither discounts nor ends an episode.
    """
    chex.assert_equal_shape([rewards, values, mask])
    dtype = jnp.result_type(rewards, values, jnp.float32)
    rewards, values = select(mask, rewards).astype(dtype), select(mask, values).astype(dtype)

    def step_back(later: tuple, slot: tuple) -> tuple[tuple, jax.Array]:
        (next_advantage, next_value), (reward, value, live) = later, slot
        advantage = reward + gamma * next_value - value + gamma * lam * next_advantage
        carry = jnp.where(live, advantage, next_advantage), jnp.where(live, value, next_value)
        return carry, select(live, advantage)

    zero = jnp.zeros(mask.shape[:-1], dtype)
    slots = tuple(jnp.moveaxis(x, -1, 0) for x in (rewards, values, mask))
    advantages = jnp.moveaxis(jax.lax.scan(step_back, (zero, zero), slots, reverse=True)[1], 0, -1)
    return advantages, advantages + values


def whiten(x: jax.Array, mask: jax.Array, *, keep_mean: bool = False) -> jax.Array:
    """Returns (x - mean) / sqrt(var + 1e-8) over the mask, with the mean added back if `keep_mean`."""
    chex.assert_equal_shape([x, mask])
    mean = masked_mean(x, mask)
    white = select(mask, x - mean) * jax.lax.rsqrt(masked_variance(x, mask) + 1e-8)
    return select(mask, white + mean) if keep_mean else white


def center_groups(scores: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """Subtracts each group's mean. [..., G] -> [..., G].

    A response outside `mask` is left out of the statistics and gets 0, as in the group advantages below.
    """
    if mask is None:
        return scores - scores.mean(-1, keepdims=True)
    return select(mask, scores - masked_mean(scores, mask, -1)[..., None])


def fill_groups(scores: jax.Array, mask: jax.Array) -> jax.Array:
    """Replaces each score outside `mask` with the mean of the rest of its group, preserving that mean."""
    return jnp.where(mask, scores, masked_mean(scores, mask, -1)[..., None])


def group_relative(rewards: jax.Array, *, scale: str = "group", mask: jax.Array | None = None) -> jax.Array:
    """Returns GRPO's advantage, (r - group mean) / (std + 1e-4). [B, G] -> [B, G].

    `scale` takes the std of the "group" or of the whole "batch", or is "none". A tied group gives 0.
    """
    if scale not in ("group", "batch", "none"):
        raise ValueError(f"scale is {scale!r}. Choose 'group', 'batch' or 'none'.")
    mask = jnp.ones(rewards.shape, bool) if mask is None else mask
    # Subtracting the first reward makes a tie exactly 0. Dividing by 1e-4 would amplify any rounding error.
    centered = center_groups(rewards - jnp.take_along_axis(rewards, mask.argmax(-1, keepdims=True), -1), mask)
    if scale == "none":
        return centered
    group_variance = (centered**2).sum(-1, keepdims=True) / jnp.maximum(mask.sum(-1, keepdims=True) - 1, 1)
    return centered / (
        jnp.sqrt(group_variance if scale == "group" else masked_variance(rewards, mask)) + 1e-4
    )


def leave_one_out(rewards: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """Returns RLOO's advantage [..., G]: r minus the mean of the rest of its group (0 if it is alone)."""
    group = rewards.shape[-1] if mask is None else mask.sum(-1, keepdims=True)
    return center_groups(rewards, mask) * (group / jnp.maximum(group - 1, 1))


def explained_variance(values: jax.Array, returns: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns 1 - Var(returns - values) / Var(returns): 1 for a perfect critic, 0 for a constant one."""
    total = masked_variance(returns, mask)
    return select(total > 0, 1 - masked_variance(returns - values, mask) / jnp.where(total > 0, total, 1))


class Moments(NamedTuple):
    """The running mean and variance of all scores so far, updated one batch at a time (Chan et al.)."""

    count: jax.Array  # type: ignore[assignment]
    mean: jax.Array
    squares: jax.Array  # the sum of squared distances from the mean

    @classmethod
    def empty(cls) -> "Moments":
        return cls(jnp.zeros(()), jnp.zeros(()), jnp.zeros(()))

    def update(self, x: jax.Array, mask: jax.Array | None = None) -> "Moments":
        mask = jnp.ones(x.shape, bool) if mask is None else mask
        size, mean = mask.sum(), masked_mean(x, mask)
        count, shift = self.count + size, mean - self.mean
        share = size / jnp.maximum(count, 1)
        squares = self.squares + select(mask, (x - mean) ** 2).sum() + shift**2 * self.count * share
        return Moments(count, self.mean + shift * share, squares)

    @property
    def std(self) -> jax.Array:
        """The standard deviation, or 1 until the scores vary, so that dividing by it is always safe."""
        std = jnp.sqrt(self.squares / jnp.maximum(self.count - 1, 1))
        return jnp.where(std > 1e-6 * jnp.maximum(jnp.abs(self.mean), 1e-6), std, 1.0)
