"""GRPO (Shao et al. 2024): the other responses to a prompt stand in for the critic, and the KL is a loss."""

from collections.abc import Callable
from dataclasses import dataclass

import jax

from rlhf_jax import advantages, losses
from rlhf_jax.algorithms.online import Updates, online
from rlhf_jax.experience import Experience
from rlhf_jax.kl_control import KLPenalty
from rlhf_jax.method import Method, Metrics, Term
from rlhf_jax.rewards.shaping import Shaping
from rlhf_jax.roles import Forward
from rlhf_jax.rollout import Rollouts


@dataclass(frozen=True)
class Settings(Updates):
    clip: float = 0.2
    clip_high: float | None = None
    sequence_ratio: bool = False
    reduction: str = "dapo"
    scale: str = "group"
    mask_unfinished: bool = False  # a response that never stopped counts in its group, but is not trained on
    advantage_estimator: Callable | None = None  # rewards [B, G] -> advantages [B, G]


def grpo(rollouts: Rollouts, settings: Settings, kl: KLPenalty, shaping: Shaping) -> Method:
    return online(
        rollouts, kl, shaping, settings, lambda batch, _: (estimate(batch, settings), {}), terms(settings, kl)
    )


def estimate(batch: Experience, settings: Settings) -> Experience:
    rewards = batch.scores + batch.token_scores.sum(-1)
    if settings.advantage_estimator:
        gains = settings.advantage_estimator(rewards)
    else:
        gains = advantages.group_relative(rewards, scale=settings.scale)
    if settings.mask_unfinished:
        batch = batch.replace(
            sequences=batch.sequences.replace(action_mask=batch.mask & batch.finished[..., None])
        )
    return batch.replace(advantages=gains)


def terms(settings: Settings, kl: KLPenalty) -> dict[str, Term]:
    """loss = policy + kl.coef * kl, both under the same reduction."""

    def weights(batch: Experience) -> jax.Array:
        return losses.grpo_weights(batch.mask, settings.reduction)

    def policy(now: Forward, batch: Experience) -> tuple[jax.Array, Metrics]:
        loss, clipped = losses.grpo_policy_loss(
            now.logprobs,
            batch.logprobs,
            batch.advantages,
            batch.mask,
            clip=settings.clip,
            clip_high=settings.clip_high,
            sequence_ratio=settings.sequence_ratio,
        )
        return loss, {"clip_fraction": clipped}

    chosen = {"policy": Term(policy, weights=weights)}
    if kl.coef:
        chosen["kl"] = Term(
            lambda now, batch: kl.estimator(now.logprobs, batch.ref_logprobs), kl.coef, weights
        )
    return chosen
