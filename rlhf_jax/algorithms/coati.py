"""Coati's sequence-level PPO: a response has one reward, one value and one advantage."""

from dataclasses import dataclass

import jax

from rlhf_jax import advantages, losses
from rlhf_jax.extend import (
    Algorithm,
    Experience,
    Forward,
    KLPenalty,
    Metrics,
    Term,
    UpdateSettings,
    masked_mean,
    response_mean,
)
from rlhf_jax.settings import POSITIVE, setting


@dataclass(frozen=True)
class CoatiSettings(UpdateSettings):
    clip: float = setting(0.2, POSITIVE)
    value_clip: float | None = setting(0.4, POSITIVE)
    value_coef: float = 1.0
    # If True, the critic sees the response, as in Coati. The critic then predicts that response's reward,
    # instead of the prompt's expected reward.
    critic_reads_response: bool = False


def measure(now: Forward, batch: Experience, settings: CoatiSettings) -> Experience:
    return batch.replace(values=now.final_values) if settings.critic_reads_response else batch


def add_advantages(batch: Experience, settings: CoatiSettings, kl: KLPenalty) -> tuple[Experience, Metrics]:
    """return = score - kl.coef * the mean KL per token;  advantage = return - value."""
    penalty = kl.coef * masked_mean(kl.per_token(batch), batch.mask, -1)
    returns = batch.scores + batch.token_scores.sum(-1) - penalty
    # With one value per token, use the first: the critic computed it from the prompt alone.
    values = batch.values[..., 0] if batch.values.ndim == 3 else batch.values
    explained = advantages.explained_variance(values, returns, batch.mask.any(-1))
    batch = batch.replace(values=values, returns=returns, advantages=returns - values)
    return batch, {"value": masked_mean(values, batch.counted), "explained_variance": explained}


def terms(settings: CoatiSettings) -> dict[str, Term]:
    """loss = policy + value_coef * value. Every response has equal weight, whatever its length."""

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


COATI = Algorithm(
    "coati",
    terms,
    CoatiSettings,
    advantages=add_advantages,
    measure=measure,
    critic=True,
    splits_groups=True,
    kl_estimator="k3",
    defaults={"optimizer.learning_rate": 1e-7, "kl.coef": 0.1},
)
