"""RLOO (Ahmadian et al. 2024): a whole response is one action, and its baseline the rest of its group."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from rlhf_jax import advantages, losses
from rlhf_jax.algorithms.online import Updates, online
from rlhf_jax.experience import Experience
from rlhf_jax.kl_control import KLPenalty
from rlhf_jax.masking import select
from rlhf_jax.method import Method, Metrics, Term, response_mean
from rlhf_jax.rewards.shaping import Shaping
from rlhf_jax.roles import Forward
from rlhf_jax.rollout import Rollouts


@dataclass(frozen=True)
class Settings(Updates):
    clip: float = 0.2
    normalize_advantages: bool = False
    advantage_estimator: Callable | None = None  # rewards [B, G] -> advantages [B, G]


def rloo(rollouts: Rollouts, settings: Settings, kl: KLPenalty, shaping: Shaping) -> Method:
    def add_advantages(batch: Experience, kl_coef: jax.Array) -> tuple[Experience, Metrics]:
        return estimate(batch, settings, kl.estimator, kl_coef), {}

    return online(rollouts, kl, shaping, settings, add_advantages, terms(settings))


def estimate(
    batch: Experience, settings: Settings, kl_estimator: Callable, kl_coef: jax.Array | float
) -> Experience:
    """Adds each response's return, which is its score less its KL penalty, and its advantage."""
    returns = batch.scores + batch.token_scores.sum(-1)
    if batch.ref_logprobs is not None:
        returns -= kl_coef * select(batch.mask, kl_estimator(batch.logprobs, batch.ref_logprobs)).sum(-1)
    gains = (settings.advantage_estimator or advantages.leave_one_out)(returns)
    if settings.normalize_advantages:
        gains = advantages.group_relative(gains.reshape(1, -1)).reshape(jnp.shape(gains))
    return batch.replace(returns=returns, advantages=gains)


def terms(settings: Settings) -> dict[str, Term]:
    def policy(now: Forward, batch: Experience) -> tuple[jax.Array, Metrics]:
        loss, clipped = losses.rloo_policy_loss(
            now.logprobs, batch.logprobs, batch.advantages, batch.mask, clip=settings.clip
        )
        return loss, {"clip_fraction": clipped}

    return {"policy": Term(policy, weights=response_mean)}
