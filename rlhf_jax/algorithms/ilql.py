"""ILQL (Snell et al. 2023): offline Q-learning on tokens, whose heads then steer a cloned language model."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rlhf_jax import advantages, estimates, losses
from rlhf_jax.algorithms.offline import offline
from rlhf_jax.data.examples import Batch
from rlhf_jax.experience import Experience
from rlhf_jax.masking import select
from rlhf_jax.method import Method, Metrics, Term, either
from rlhf_jax.models import q_heads
from rlhf_jax.models.architecture import Params
from rlhf_jax.passes import Passes
from rlhf_jax.roles import TARGET, Forward


@dataclass(frozen=True)
class Settings:
    tau: float = 0.7
    gamma: float = 0.99
    cql_coef: float = 0.1
    cloning_coef: float = 1.0
    cloning_beta: float = 0.0  # above 0, cloning weighs a token by exp(this * its advantage)
    sync_rate: float = 0.005
    sync_every: int = 1


def ilql(passes: Passes, settings: Settings, returns: Callable[[Batch], np.ndarray]) -> Method:
    """`returns(rows)` gives each row's standardised return, [B]."""
    chosen = terms(settings)

    def measure(now: Forward, batch: Experience) -> Metrics:
        parts = {name: term.fn(now, batch) for name, term in chosen.items()}
        sums = {name: (x[0] if isinstance(x, tuple) else x).sum(-1) for name, x in parts.items()}
        total = sum(chosen[name].coef * x for name, x in sums.items())
        return {"loss": total, "tokens": batch.mask.sum(-1)} | {f"loss/{name}": x for name, x in sums.items()}

    def summarize(rows: Metrics) -> estimates.Estimates:
        tokens = rows.pop("tokens")[:, 0]
        return {name: estimates.ratio(x[:, 0], tokens) for name, x in rows.items()}

    method = offline(passes, chosen, measure, summarize, scores=returns)
    return dataclasses.replace(method, after_update=functools.partial(sync, settings))


def terms(settings: Settings) -> dict[str, Term]:
    """loss = q + value + cql_coef * cql + cloning_coef * cloning. The return is the last action's reward."""

    def q(now: Forward, batch: Experience) -> tuple[jax.Array, Metrics]:
        rewards = advantages.token_rewards(batch.scores, jnp.zeros(batch.mask.shape), batch.mask, kl_coef=0)
        loss = losses.ilql_q_loss(now.q, now.values, rewards, batch.mask, gamma=settings.gamma)
        return loss, {"q": now.q.mean(-1)}

    def value(now: Forward, batch: Experience) -> tuple[jax.Array, Metrics]:
        loss = losses.ilql_value_loss(now.values, now.target_q, batch.mask, tau=settings.tau)
        return loss, {"value": now.values}

    def cql(now: Forward, batch: Experience) -> jax.Array:
        return losses.ilql_cql_loss(now.q, now.q_logsumexp, batch.mask)

    def cloning(now: Forward, batch: Experience) -> jax.Array:
        gains = select(batch.mask, now.target_q.min(-1) - now.values) if settings.cloning_beta else None
        return losses.cloning_loss(now.logprobs, batch.mask, gains, beta=settings.cloning_beta)

    return {
        "q": Term(q),
        "value": Term(value),
        "cql": Term(cql, settings.cql_coef),
        "cloning": Term(cloning, settings.cloning_coef),
    }


def sync(settings: Settings, trained: Params, step: jax.Array) -> Params:
    """After every `sync_every` updates, target = sync_rate * Q + (1 - sync_rate) * target."""
    heads, targets = q_heads.among(trained["critic"]["head"]), trained[TARGET]
    blend = optax.incremental_update(heads, targets, settings.sync_rate)
    return trained | {TARGET: either((step + 1) % settings.sync_every == 0, blend, targets)}
