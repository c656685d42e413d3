"""Token-level PPO (Ziegler et al. 2019; Huang et al. 2024): sample, score, penalise, estimate, update."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from rlhf_jax import advantages, losses
from rlhf_jax.algorithms.online import Updates, online
from rlhf_jax.experience import Experience
from rlhf_jax.kl_control import KLPenalty
from rlhf_jax.masking import masked_mean, select
from rlhf_jax.method import Method, Metrics, Term
from rlhf_jax.rewards.shaping import Shaping
from rlhf_jax.roles import Forward
from rlhf_jax.rollout import Rollouts


@dataclass(frozen=True)
class Settings(Updates):
    clip: float = 0.2
    value_clip: float | None = 0.2
    value_coef: float = 0.1
    entropy_coef: float = 0.0
    gamma: float = 1.0
    lam: float = 0.95
    extra_slot: bool = False  # the score goes to the state after the last token, as in N+ and TRL
    whiten_advantages: bool = True
    whiten_rewards: bool = False
    advantage_estimator: Callable | None = None  # (rewards, values, mask) -> (advantages, returns)


def ppo(rollouts: Rollouts, settings: Settings, kl: KLPenalty, shaping: Shaping) -> Method:
    def add_advantages(batch: Experience, kl_coef: jax.Array) -> tuple[Experience, Metrics]:
        batch, _ = estimate(batch, settings, kl.estimator, kl_coef)
        explained = advantages.explained_variance(batch.values, batch.returns, batch.value_mask)
        return batch, {"value": masked_mean(batch.values, batch.value_mask), "explained_variance": explained}

    return online(rollouts, kl, shaping, settings, add_advantages, terms(settings))


def estimate(
    batch: Experience, settings: Settings, kl_estimator: Callable, kl_coef: jax.Array | float
) -> tuple[Experience, jax.Array]:
    """Adds advantages and returns to a scored batch. Also gives the token rewards that they rest on."""
    mask = batch.mask
    value_mask = advantages.with_extra_slot(mask) if settings.extra_slot else mask
    kl = kl_estimator(batch.raw_logprobs, batch.ref_logprobs)
    rewards = advantages.token_rewards(
        batch.scores, kl, mask, kl_coef=kl_coef, extra_slot=settings.extra_slot
    )
    rewards += select(mask, batch.token_scores)
    if settings.whiten_rewards:
        rewards = advantages.whiten(rewards, value_mask, keep_mean=True)

    values = select(value_mask, batch.values)
    if settings.advantage_estimator:
        gains, returns = settings.advantage_estimator(rewards, values, value_mask)
    else:
        gains, returns = advantages.gae(rewards, values, value_mask, gamma=settings.gamma, lam=settings.lam)
    gains = advantages.whiten(gains, mask) if settings.whiten_advantages else select(mask, gains)
    return batch.replace(values=values, advantages=gains, returns=returns, value_mask=value_mask), rewards


def terms(settings: Settings) -> dict[str, Term]:
    """loss = policy + value_coef * value - entropy_coef * entropy."""

    def policy(now: Forward, batch: Experience) -> tuple[jax.Array, Metrics]:
        loss, clipped = losses.ppo_policy_loss(
            now.logprobs, batch.logprobs, batch.advantages, batch.mask, clip=settings.clip
        )
        return loss, {"clip_fraction": clipped}

    def value(now: Forward, batch: Experience) -> tuple[jax.Array, Metrics]:
        loss, clipped = losses.ppo_value_loss(
            now.values, batch.values, batch.returns, batch.value_mask, clip=settings.value_clip
        )
        return loss, {"value_clip_fraction": clipped}

    chosen = {
        "policy": Term(policy),
        "value": Term(
            value, settings.value_coef, lambda b: b.value_mask / jnp.maximum(b.value_mask.sum(), 1)
        ),
    }
    if settings.entropy_coef:
        chosen["entropy"] = Term(lambda now, _: now.entropy, -settings.entropy_coef)
    return chosen
