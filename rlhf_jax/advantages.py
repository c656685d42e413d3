"""Turns scores into advantages: score shaping, the KL penalty, and the estimators.

Arrays are [..., R] and right-padded unless a function says otherwise. Index t holds response token t, that
token's reward, and the value of the state before that token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.masking import masked_mean, masked_variance, select
from rlhf_jax.errors import UserError
from rlhf_jax.settings import FINITE, POSITIVE, setting

if TYPE_CHECKING:
    from rlhf_jax.arrays.batch import Experience, Metrics

__all__ = [
    "Shaping",
    "center_groups",
    "explained_variance",
    "fill_groups",
    "gae",
    "group_relative",
    "leave_one_out",
    "token_rewards",
    "whiten",
    "with_extra_slot",
]


def with_extra_slot(mask: jax.Array) -> jax.Array:
    """Extends the mask by one position past the last token, if there is room, as TRL's PPO does."""
    mask = jnp.asarray(mask, bool)
    index = jnp.arange(mask.shape[-1])
    return mask | (index == jnp.where(mask, index + 1, -1).max(-1, keepdims=True))


def token_rewards(
    scores: jax.Array, kl: jax.Array, mask: jax.Array, *, kl_coef: float | jax.Array, extra_slot: bool = False
) -> jax.Array:
    """Returns r_t = -kl_coef * kl_t, plus `scores` [...] at the last token (Ziegler et al. 2019).

    With `extra_slot`, the score is placed one position after the last token. In that case, pass
    `with_extra_slot(mask)` as the mask of `gae`.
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

    V is 0 after the last position in the mask. Positions outside the mask, such as a forced prefix or a
    tool's output, are skipped: they add no discounting and do not end the episode.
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

    A response outside `mask` does not count towards the mean, and its result is 0.
    """
    if mask is None:
        return scores - scores.mean(-1, keepdims=True)
    return select(mask, scores - masked_mean(scores, mask, -1)[..., None])


def fill_groups(scores: jax.Array, mask: jax.Array) -> jax.Array:
    """Replaces each score outside `mask` with the mean of its group's scores inside `mask`."""
    return jnp.where(mask, scores, masked_mean(scores, mask, -1)[..., None])


def group_relative(rewards: jax.Array, *, scale: str = "group", mask: jax.Array | None = None) -> jax.Array:
    """Returns GRPO's advantage, (r - group mean) / (std + 1e-4). [B, G] -> [B, G].

    `scale` is "group" for each group's std, "batch" for the whole batch's std, or "none" for no division. A
    group whose rewards are all equal gets advantages of 0.
    """
    if scale not in ("group", "batch", "none"):
        raise ValueError(f"scale is {scale!r}. Choose 'group', 'batch' or 'none'.")
    mask = jnp.ones(rewards.shape, bool) if mask is None else mask
    # Subtract one of the group's rewards first, so that equal rewards give exactly 0. Otherwise the rounding
    # error of their mean would be amplified by the division by std + 1e-4 below.
    centered = center_groups(rewards - jnp.take_along_axis(rewards, mask.argmax(-1, keepdims=True), -1), mask)
    if scale == "none":
        return centered
    group_variance = (centered**2).sum(-1, keepdims=True) / jnp.maximum(mask.sum(-1, keepdims=True) - 1, 1)
    variance = group_variance if scale == "group" else masked_variance(rewards, mask)
    return centered / (jnp.sqrt(variance) + 1e-4)


def standardized_scores(scores: np.ndarray) -> np.ndarray:
    """Returns (r - group mean) / (group std + 1e-4) on the host. [B, G]. A NaN is left out, and gets 0."""
    # In float64, the mean of equal float32 scores is exact, so a tied group gets exactly 0.
    given = np.ma.masked_invalid(scores.astype(np.float64))
    return ((given - given.mean(-1, keepdims=True)) / (given.std(-1, ddof=1, keepdims=True) + 1e-4)).filled(0)


def leave_one_out(rewards: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """Returns RLOO's advantage [..., G]: r minus the mean of the rest of its group (0 if it is alone)."""
    group = rewards.shape[-1] if mask is None else mask.sum(-1, keepdims=True)
    return group_relative(rewards, scale="none", mask=mask) * (group / jnp.maximum(group - 1, 1))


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
        """The standard deviation, or 1 if all scores so far are equal, so that dividing by it is safe."""
        std = jnp.sqrt(self.squares / jnp.maximum(self.count - 1, 1))
        return jnp.where(std > 1e-6 * jnp.maximum(jnp.abs(self.mean), 1e-6), std, 1.0)


@dataclass(frozen=True)
class Shaping:
    """Transforms each response's total reward. The transformations apply in the order of the fields."""

    # If set, replaces the score of a response that never reached a stop token (Huang et al. 2024).
    missing_eos_score: float | None = setting(None, FINITE)
    missing_eos_penalty: float = 0.0  # subtracted from an unfinished response's score, as in TRL
    clip: float | None = setting(None, POSITIVE)
    # "running" divides scores by their running standard deviation, and "fixed" divides them by `std`.
    scale: str = setting("none", ("none", "running", "fixed"))
    std: float = setting(1.0, POSITIVE, needs=(lambda s: s.scale == "fixed", "unless score.scale is 'fixed'"))
    center_groups: bool = False

    def counted(self, scored: jax.Array, finished: jax.Array) -> jax.Array:
        """Returns a mask of the responses that got a reward, or a fixed score for lacking a stop token."""
        return scored if self.missing_eos_score is None else scored | ~finished

    def __call__(
        self, scores: jax.Array, finished: jax.Array, moments: Moments, counted: jax.Array | None = None
    ) -> tuple[jax.Array, Moments]:
        """Returns the shaped scores [B, G], and the running moments updated with this batch."""
        scores = self._penalized(scores, finished)
        if self.clip is not None:
            scores = jnp.clip(scores, -self.clip, self.clip)
        moments = moments.update(scores, counted)
        if self.scale != "none":
            scores /= moments.std if self.scale == "running" else self.std
        return center_groups(scores, counted) if self.center_groups else scores, moments

    def token_factor(self, scores: jax.Array, finished: jax.Array, moments: Moments) -> jax.Array:
        """Returns the factor [B, G] by which clipping and normalisation scaled each response's reward.

        Multiply per-token rewards by it to keep them consistent with the total. `scores` are the totals
        passed to `__call__`, and `moments` are the running statistics that it returned.
        """
        factor = jnp.ones_like(scores) if self.missing_eos_score is None else finished.astype(scores.dtype)
        if self.clip is not None:
            factor *= self.clip / jnp.maximum(abs(self._penalized(scores, finished)), self.clip)
        if self.scale != "none":
            factor /= moments.std if self.scale == "running" else self.std
        return factor

    def _penalized(self, scores: jax.Array, finished: jax.Array) -> jax.Array:
        if self.missing_eos_score is not None:
            scores = jnp.where(finished, scores, self.missing_eos_score)
        return jnp.where(finished, scores, scores - self.missing_eos_penalty)


@dataclass(frozen=True)
class KLPenalty:
    """The KL penalty. A controller can adjust its coefficient after each rollout to reach a target KL.

    Let e = clip(kl / target - 1, -0.2, 0.2). The controller "horizon" (Ziegler et al. 2019) measures the KL
    per response, and multiplies the coefficient by 1 + e * responses / horizon. "fixed_gain" (RL4LMs)
    measures it per token, so it needs a smaller target, and multiplies the coefficient by 1 + 0.1 e.
    """

    coef: float = 0.05  # the initial coefficient; the current one is kept in the training state
    # A function (logprobs, ref_logprobs) -> KL per token. A config may give its name instead, such as "k3".
    estimator: Any = None
    controller: str = setting("fixed", ("fixed", "horizon", "fixed_gain"))
    target: float | None = setting(None, POSITIVE)
    horizon: int = setting(
        10_000, POSITIVE, needs=(lambda s: s.controller == "horizon", "unless kl.controller is 'horizon'")
    )
    importance_weighted: bool = setting(
        False, needs=(lambda s: s.coef > 0 or not s.importance_weighted, "when kl.coef is 0")
    )

    def per_token(self, batch: "Experience") -> jax.Array:
        """Returns the KL estimate at each of the policy's tokens, [B, G, R], or 0 if no reference was run."""
        if batch.ref_logprobs is None:
            return jnp.zeros(batch.mask.shape)
        return select(batch.mask, self.estimator(batch.raw_logprobs, batch.ref_logprobs))

    def __post_init__(self) -> None:
        if (self.controller == "fixed") != (self.target is None):
            raise UserError(
                f"kl.controller is {self.controller!r} and kl.target is {self.target}. 'horizon' needs a "
                "target in nats per response (such as 6), 'fixed_gain' one in nats per token (such as 0.1), "
                "and 'fixed' none."
            )
        if self.target is not None and self.coef == 0:
            raise UserError(
                "kl.coef is 0, which a controller can never move. Start it above 0, or unset kl.target."
            )

    def adapt(self, coef: jax.Array, kl: jax.Array, mask: jax.Array) -> jax.Array:
        """Returns the next KL coefficient, given a rollout's per-token log p - log p_ref, [B, G, R]."""
        if self.target is None:
            return coef
        per_response = self.controller == "horizon"
        if per_response:
            kl, mask = select(mask, kl).sum(-1), mask.any(-1)
        error = jnp.clip(masked_mean(kl, mask) / self.target - 1, -0.2, 0.2)
        change = error * mask.sum() / self.horizon if per_response else 0.1 * error
        return coef * (1 + select(mask.any(), change))


@dataclass(frozen=True)
class AdvantageWeighted:
    """Wraps a loss term's function, to declare that it is 0 for a response whose advantages are all 0.

    The update skips a response if every term is either wrapped like this or gives the response no weight.
    """

    fn: Callable[..., "jax.Array | tuple[jax.Array, Metrics]"]

    def __call__(self, now: object, batch: "Experience") -> "jax.Array | tuple[jax.Array, Metrics]":
        return self.fn(now, batch)
