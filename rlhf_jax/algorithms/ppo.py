"""Token-level PPO (Ziegler et al. 2019; Huang et al. 2024): sample, score, penalise, estimate, update."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax import advantages, losses
from rlhf_jax.extend import (
    Algorithm,
    Experience,
    Forward,
    KLPenalty,
    Metrics,
    Term,
    UpdateSettings,
    array_function,
    entropy_bonus,
    masked_mean,
    select,
    with_reference,
)
from rlhf_jax.settings import FINITE, FRACTION, POSITIVE, setting

__all__ = ["PPO", "PPOSettings"]


@dataclass(frozen=True)
class PPOSettings(UpdateSettings):
    epochs: int = setting(4, POSITIVE)
    clip: float = setting(0.2, POSITIVE)
    value_clip: float | None = setting(0.2, POSITIVE)
    value_coef: float = 0.1
    entropy_coef: float = setting(0.0, FINITE)
    gamma: float = setting(
        1.0, FRACTION, needs=(lambda s: s.advantage_estimator is None, "with ppo.advantage_estimator")
    )
    lam: float = setting(0.95, FRACTION)
    # If True, the score is credited to an extra position after the last token, as in TRL.
    extra_slot: bool = False
    whiten_advantages: bool = True
    whiten_rewards: bool = False
    # A function to use instead of GAE: (rewards, values, mask) -> (advantages, returns).
    advantage_estimator: Any = setting(None, convert=functools.partial(array_function, results=2))


def token_rewards(batch: Experience, settings: PPOSettings, kl: KLPenalty) -> tuple[jax.Array, jax.Array]:
    """Returns per-token rewards and their mask. Each token gets a KL penalty, and the last also the score."""
    mask = advantages.with_extra_slot(batch.mask) if settings.extra_slot else batch.mask
    rewards = advantages.token_rewards(
        batch.scores, kl.per_token(batch), batch.mask, kl_coef=kl.coef, extra_slot=settings.extra_slot
    )
    rewards += select(batch.mask, batch.token_scores)
    if settings.whiten_rewards:
        rewards = advantages.whiten(rewards, mask, keep_mean=True)
    return rewards, mask


def add_advantages(batch: Experience, settings: PPOSettings, kl: KLPenalty) -> tuple[Experience, Metrics]:
    rewards, value_mask = token_rewards(batch, settings, kl)
    values = select(value_mask, batch.values)
    gae = functools.partial(advantages.gae, gamma=settings.gamma, lam=settings.lam)
    token_advantages, returns = (settings.advantage_estimator or gae)(rewards, values, value_mask)
    token_advantages = select(batch.mask, token_advantages)
    if settings.whiten_advantages:
        token_advantages = advantages.whiten(token_advantages, batch.mask)
    metrics = {
        "value": masked_mean(values, value_mask),
        "explained_variance": advantages.explained_variance(values, returns, value_mask),
    }
    batch = batch.replace(values=values, advantages=token_advantages, returns=returns, value_mask=value_mask)
    return batch, metrics


def terms(settings: PPOSettings) -> dict[str, Term]:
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

    def value_weights(batch: Experience) -> jax.Array:
        return batch.value_mask / jnp.maximum(batch.value_mask.sum(), 1)

    terms = {"policy": Term(policy), "value": Term(value, settings.value_coef, value_weights)}
    return terms | entropy_bonus(settings.entropy_coef)


# `with_reference` computes the reference's log-probs even if kl.coef is 0, so the KL is always logged.
PPO = Algorithm(
    "ppo",
    terms,
    PPOSettings,
    advantages=add_advantages,
    measure=with_reference,
    critic=True,
    splits_groups=True,
)
