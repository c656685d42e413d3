"""Token-level PPO (Ziegler et al. 2019; Huang et al. 2024): sample, score, penalise, estimate, update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax import advantages, losses
from rlhf_jax.data.prompts import Batch
from rlhf_jax.experience import Experience
from rlhf_jax.kl_control import KLPenalty
from rlhf_jax.logprobs import k1, k3
from rlhf_jax.method import Collected, Method, Metrics, State, Term, all_finite, either
from rlhf_jax.models.architecture import Params
from rlhf_jax.rewards.shaping import Shaping
from rlhf_jax.roles import Forward
from rlhf_jax.rollout import Rollouts
from rlhf_jax.sequences import masked_mean, select


@dataclass(frozen=True)
class Settings:
    epochs: int = 4
    minibatches: int = 1
    clip: float = 0.2
    value_clip: float | None = 0.2
    value_coef: float = 0.1
    entropy_coef: float = 0.0
    gamma: float = 1.0
    lam: float = 0.95
    extra_slot: bool = False  # the score goes to the state after the last token, as in N+ and TRL
    whiten_advantages: bool = True
    whiten_rewards: bool = False
    stop_kl: float | None = None  # a step's updates end once approx_kl exceeds 1.5 times this
    advantage_estimator: Callable | None = None  # (rewards, values, mask) -> (advantages, returns)


class Carry(NamedTuple):
    kl_coef: jax.Array
    moments: advantages.Moments


def ppo(rollouts: Rollouts, settings: Settings, kl: KLPenalty, shaping: Shaping) -> Method:
    @jax.jit
    def prepare(batch: Experience, carry: Carry) -> tuple[Experience, Carry, Metrics]:
        scores, moments = shaping(batch.scores, batch.finished, carry.moments)
        batch, _ = estimate(batch.replace(scores=scores), settings, kl.estimator, carry.kl_coef)
        after = Carry(kl.adapt(carry.kl_coef, k1(batch.logprobs, batch.ref_logprobs), batch.mask), moments)
        metrics = {
            "kl_coef": carry.kl_coef,
            "score": scores.mean(),
            "value": masked_mean(batch.values, batch.value_mask),
            "explained_variance": advantages.explained_variance(
                batch.values, batch.returns, batch.value_mask
            ),
        }
        return batch, either(all_finite(after), after, carry), metrics

    def collect(frozen: Params, state: State, rows: Batch, key: jax.Array) -> Collected:
        rollout = rollouts(frozen, state.trained, rows, np.arange(len(rows.rows)), key, int(state.step))
        batch, carry, metrics = prepare(rollout.experience, state.carry)
        return Collected(batch, carry, rollout.responses | rollout.metrics | metrics, rollout.samples)

    limit = settings.stop_kl
    return Method(
        carry=lambda: Carry(jnp.asarray(kl.coef, jnp.float32), advantages.Moments.empty()),
        collect=collect,
        forward=rollouts.forward,
        terms=terms(settings),
        epochs=settings.epochs,
        minibatches=settings.minibatches,
        stop=None if limit is None else lambda metrics: metrics["approx_kl"] > 1.5 * limit,
    )


def estimate(
    batch: Experience, settings: Settings, kl_estimator: Callable, kl_coef: jax.Array | float
) -> tuple[Experience, jax.Array]:
    """Adds advantages and returns to a scored batch. Also gives the token rewards that they rest on."""
    mask = batch.mask
    value_mask = advantages.with_extra_slot(mask) if settings.extra_slot else mask
    kl = kl_estimator(batch.logprobs, batch.ref_logprobs)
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

    def approx_kl(now: Forward, batch: Experience) -> tuple[jax.Array, Metrics]:
        return k3(batch.logprobs, now.logprobs), {"ratio": jnp.exp(now.logprobs - batch.logprobs)}

    chosen = {
        "policy": Term(policy),
        "value": Term(
            value, settings.value_coef, lambda b: b.value_mask / jnp.maximum(b.value_mask.sum(), 1)
        ),
        "approx_kl": Term(approx_kl, coef=0),
    }
    if settings.entropy_coef:
        chosen["entropy"] = Term(lambda now, _: now.entropy, -settings.entropy_coef)
    return chosen
