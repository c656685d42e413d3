"""Coati's sequence-level PPO: a response has one reward, one value and one advantage."""

from collections.abc import Callable
from dataclasses import dataclass

import jax

from rlhf_jax import advantages, losses
from rlhf_jax.algorithms.online import Updates, online
from rlhf_jax.experience import Experience
from rlhf_jax.kl_control import KLPenalty
from rlhf_jax.masking import masked_mean
from rlhf_jax.method import Method, Metrics, Term, response_mean
from rlhf_jax.rewards.shaping import Shaping
from rlhf_jax.roles import Forward
from rlhf_jax.rollout import Rollouts


@dataclass(frozen=True)
class Settings(Updates):
    clip: float = 0.2
    value_clip: float | None = 0.4
    value_coef: float = 1.0
    critic_reads_response: bool = False  # as Coati's does. That is no baseline: it learns the reward itself


def coati(rollouts: Rollouts, settings: Settings, kl: KLPenalty, shaping: Shaping) -> Method:
    def add_advantages(batch: Experience, kl_coef: jax.Array) -> tuple[Experience, Metrics]:
        batch = estimate(batch, kl.estimator, kl_coef)
        explained = advantages.explained_variance(batch.values, batch.returns, batch.mask.any(-1))
        return batch, {"value": batch.values.mean(), "explained_variance": explained}

    return online(rollouts, kl, shaping, settings, add_advantages, terms(settings))


def estimate(batch: Experience, kl_estimator: Callable, kl_coef: jax.Array | float) -> Experience:
    """return = score - kl_coef * the mean KL of a token;  advantage = return - value."""
    returns = batch.scores + batch.token_scores.sum(-1)
    if batch.ref_logprobs is not None:
        returns -= kl_coef * masked_mean(kl_estimator(batch.logprobs, batch.ref_logprobs), batch.mask, -1)
    values = batch.values[..., 0] if batch.values.ndim == 3 else batch.values  # slot 0 has read no response
    return batch.replace(values=values, returns=returns, advantages=returns - values)


def terms(settings: Settings) -> dict[str, Term]:
    """loss = policy + value_coef * value, and every response weighs the same."""

    def policy(now: Forward, batch: Experience) -> tuple[jax.Array, Metrics]:
        loss, clipped = losses.coati_policy_loss(
            now.logprobs, batch.logprobs, batch.advantages, batch.mask, clip=settings.clip
        )
        return loss, {"clip_fraction": clipped}

    def value(now: Forward, batch: Experience) -> tuple[jax.Array, Metrics]:
        values = now.final_values if settings.critic_reads_response else now.values[..., 0]
        loss, clipped = losses.ppo_value_loss(
            values, batch.values, batch.returns, batch.mask.any(-1), clip=settings.value_clip
        )
        return loss, {"value_clip_fraction": clipped}

    return {
        "policy": Term(policy, weights=response_mean),
        "value": Term(value, settings.value_coef, response_mean),
    }
