"""RLOO (Ahmadian et al. 2024): REINFORCE on whole responses, with a leave-one-out baseline in each group."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax import advantages, losses
from rlhf_jax.extend import (
    AdvantageWeighted,
    Algorithm,
    Experience,
    Forward,
    KLPenalty,
    Metrics,
    Term,
    UpdateSettings,
    array_function,
    entropy_bonus,
    response_mean,
)
from rlhf_jax.settings import FINITE, POSITIVE, setting


@dataclass(frozen=True)
class RLOOSettings(UpdateSettings):
    clip: float = setting(0.2, POSITIVE)
    normalize_advantages: bool = False
    # A function to use instead of the leave-one-out baseline: rewards [B, G] -> advantages [B, G].
    advantage_estimator: Any = setting(None, convert=array_function)
    entropy_coef: float = setting(0.0, FINITE)


def add_advantages(batch: Experience, settings: RLOOSettings, kl: KLPenalty) -> Experience:
    """Adds each response's return (score minus KL penalty) and advantage to the batch."""
    returns = batch.scores + batch.token_scores.sum(-1) - kl.coef * kl.per_token(batch).sum(-1)
    if settings.advantage_estimator:
        group_advantages = settings.advantage_estimator(advantages.fill_groups(returns, batch.counted))
    else:
        group_advantages = advantages.leave_one_out(returns, batch.scored)
    if settings.normalize_advantages:
        flat = advantages.group_relative(group_advantages.reshape(1, -1), mask=batch.counted.reshape(1, -1))
        group_advantages = flat.reshape(jnp.shape(group_advantages))
    return batch.replace(returns=returns, advantages=group_advantages)


def terms(settings: RLOOSettings) -> dict[str, Term]:
    def policy(now: Forward, batch: Experience) -> tuple[jax.Array, Metrics]:
        loss, clipped = losses.rloo_policy_loss(
            now.logprobs, batch.logprobs, batch.advantages, batch.mask, clip=settings.clip
        )
        return loss, {"clip_fraction": clipped}

    bonus = entropy_bonus(settings.entropy_coef)
    return {"policy": Term(AdvantageWeighted(policy), weights=response_mean)} | bonus


RLOO = Algorithm(
    "rloo",
    terms,
    RLOOSettings,
    advantages=add_advantages,
    compares_responses=True,
    splits_groups=True,
    defaults={
        "optimizer.learning_rate": 1e-6,
        "generation.responses_per_prompt": 2,
        "generation.max_new_tokens": 512,
    },
)
