"""GRPO (Shao et al. 2024): the baseline is the mean reward of a prompt's group, and the KL is a loss term."""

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
    Trainer,
    UpdateSettings,
    UserError,
    array_function,
    entropy_bonus,
)
from rlhf_jax.settings import FINITE, POSITIVE, Idle, setting


@dataclass(frozen=True)
class GRPOSettings(UpdateSettings):
    clip: float = setting(0.2, POSITIVE)
    clip_high: float | None = setting(None, POSITIVE)
    sequence_ratio: bool = False
    reduction: str = setting("dapo", losses.REDUCTIONS)
    scale: str = setting("group", ("group", "batch", "none", "per_reward"))
    # If True, a response cut off at the length limit gets no loss, but still counts in its group's baseline.
    mask_unfinished: bool = False
    # A function to use instead of the group-relative baseline: rewards [B, G] -> advantages [B, G].
    advantage_estimator: Any = setting(None, convert=array_function)
    cispo_cap: float | None = setting(None, POSITIVE)  # if set, CISPO's loss replaces the clipped loss
    entropy_coef: float = setting(0.0, FINITE)

    def idle(self) -> Idle:
        yield from super().idle()
        if self.cispo_cap:
            yield ["clip", "clip_high"], "with grpo.cispo_cap"

    def __post_init__(self) -> None:
        if self.cispo_cap and self.sequence_ratio:
            raise UserError(
                "CISPO weights each token by its own ratio. Unset grpo.sequence_ratio or grpo.cispo_cap."
            )


def add_advantages(batch: Experience, settings: GRPOSettings, kl: KLPenalty) -> Experience:
    rewards = batch.scores + batch.token_scores.sum(-1)
    if settings.advantage_estimator:
        group_advantages = settings.advantage_estimator(rewards)
    elif settings.scale == "per_reward":
        scores = batch.standardized_scores
        group_advantages = advantages.group_relative(scores, scale="batch", mask=batch.scored)
    else:
        group_advantages = advantages.group_relative(rewards, scale=settings.scale, mask=batch.scored)
    if settings.mask_unfinished:
        trained = batch.mask & batch.finished[..., None]
        batch = batch.replace(sequences=batch.sequences.replace(action_mask=trained))
    return batch.replace(advantages=group_advantages)


def terms(settings: GRPOSettings) -> dict[str, Term]:
    """Returns the policy loss. The trainer adds kl.coef * KL, using the policy loss's token weights."""

    def weights(batch: Experience) -> jax.Array:
        by_token = losses.grpo_weights(
            batch.mask, settings.reduction, max_length=batch.sequences.max_new_tokens
        )
        if settings.reduction in ("dapo", "bnpo"):
            return by_token
        # Reductions other than "dapo" and "bnpo" divide the loss by the number of all responses. Rescale, so
        # that the divisor counts only the responses that a reward function scored.
        return by_token * (batch.counted.size / jnp.maximum(batch.counted.sum(), 1))

    def policy(now: Forward, batch: Experience) -> tuple[jax.Array, Metrics]:
        arrays = now.logprobs, batch.logprobs, batch.advantages, batch.mask
        if settings.cispo_cap is not None:
            loss, clipped = losses.cispo_loss(*arrays, cap=settings.cispo_cap)
        else:
            loss, clipped = losses.grpo_policy_loss(
                *arrays,
                clip=settings.clip,
                clip_high=settings.clip_high,
                sequence_ratio=settings.sequence_ratio,
            )
        return loss, {"clip_fraction": clipped}

    return {"policy": Term(AdvantageWeighted(policy), weights=weights)} | entropy_bonus(settings.entropy_coef)


def check(trainer: Trainer) -> None:
    if trainer.settings.scale == "per_reward" and trainer.shaping != advantages.Shaping():
        raise UserError(
            "The `score` fields change the total reward, which grpo.scale = 'per_reward' does not read. "
            "Unset them, and give any penalty as a reward of its own."
        )
    if trainer.settings.mask_unfinished and trainer.sampler.sampling.never_stops:
        raise UserError(
            "generation.min_new_tokens lets no response stop, so grpo.mask_unfinished would leave "
            "nothing to learn from. Lower the first, or unset the second."
        )


GRPO = Algorithm(
    "grpo",
    terms,
    GRPOSettings,
    advantages=add_advantages,
    compares_responses=True,
    kl_in_loss=True,
    splits_groups=True,
    check=check,
    defaults={
        "optimizer.learning_rate": 1e-6,
        "kl.coef": 0.0,
        "kl.importance_weighted": True,
        "generation.responses_per_prompt": 8,
        "generation.max_new_tokens": 512,
    },
)
