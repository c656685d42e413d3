"""Two options of any online method: correcting for the sampler's rounding, and replacing tied groups."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax import losses
from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.sequences import Budget, per_prompt
from rlhf_jax.errors import UserError
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.rewards.scoring import Reward
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.method import Term
from rlhf_jax.rl.roles import Forward
from rlhf_jax.rl.rollouts import Rollout
from rlhf_jax.settings import POSITIVE, Range, setting

TOTAL = "total"  # as `rollout.dynamic_reward`, the weighted sum of all rewards
_FILTER_SCORES = "dynamic_reward"  # the entry of `Experience.extras` that holds the named reward


@dataclass(frozen=True)
class RolloutSettings:
    sampler_cap: float | None = setting(None, Range(lambda x: x >= 1, "at least 1"))
    dynamic_batches: int = setting(1, POSITIVE)
    dynamic_reward: str | None = setting(
        None, needs=(lambda s: s.dynamic_batches > 1, "unless rollout.dynamic_batches is above 1")
    )


def corrected(term: Term, cap: float) -> Term:
    """Weights a term by the trainer's probability over the sampler's, of a token or of a whole response."""

    def fn(now: Forward, batch: Experience) -> Any:
        result = term.fn(now, batch)
        values, metrics = result if isinstance(result, tuple) else (result, {})
        both = (
            select(batch.mask, x).sum(range(values.ndim, 3)) for x in (batch.logprobs, batch.sampler_logprobs)
        )
        weights = losses.sampler_weights(*both, cap=cap)
        return values * weights, metrics | {"sampler_weight": weights}

    return dataclasses.replace(term, fn=fn)


def varies(x: jax.Array, mask: jax.Array, axis: int | None = None) -> jax.Array:
    return jnp.where(mask, x, -jnp.inf).max(axis) > jnp.where(mask, x, jnp.inf).min(axis)


def filter_reward(name: str | None, rewards: Sequence[Reward]) -> str | None:
    """Checks `rollout.dynamic_reward`. Returns the reward whose ties count, or None for the weighted sum."""
    names = [reward.name for reward in rewards]
    if name in names:
        return name
    if name == TOTAL or (name is None and sum(bool(reward.weight) for reward in rewards) < 2):
        return None
    raise UserError(
        f"rollout.dynamic_reward is {name!r}, but dynamic sampling must know whose ties count, since a "
        f"reward such as a length penalty hides those of the others. Name one of {names} (DAPO uses "
        f"correctness), or {TOTAL!r} for their weighted sum."
    )


def with_filter_scores(rollout: Rollout, name: str | None) -> Experience:
    """Returns a rollout's experience, in which the reward `name` decides which groups are tied."""
    if name is None:
        return rollout.experience
    scores = hosts.to_global(rollout.responses[f"reward/{name}"])
    return rollout.experience.replace(extras=rollout.experience.extras | {_FILTER_SCORES: scores})


@jax.jit
def tied_groups(batch: Experience) -> jax.Array:
    """[B], true where a group's rewards are equal. Where the named one does not apply, the sum counts."""
    tied = ~varies(batch.scores + batch.token_scores.sum(-1), batch.counted, -1)
    if (scores := batch.extras.get(_FILTER_SCORES)) is None:
        return tied
    applies = ~jnp.isnan(scores)
    return jnp.where(applies.any(-1), ~varies(scores, applies, -1), tied)


def without_ties(
    batch: Experience, draw: Callable[[int], Experience], most: int
) -> tuple[Experience, np.ndarray, int]:
    """Dynamic sampling (Yu et al. 2025): untied groups of further batches replace this one's tied ones.

    `draw(n)` samples batch n, counted from 1. Also returns which groups were replaced, and the batches used.
    """
    was_tied = hosts.fetch(tied_groups(batch))
    tied, used = np.flatnonzero(was_tied), 1
    while len(tied) and used < most:
        other, used = draw(used), used + 1
        fresh = np.flatnonzero(~hosts.fetch(tied_groups(other)))[: len(tied)]
        order = np.arange(len(was_tied))
        order[tied[: len(fresh)]], tied = len(order) + fresh, tied[len(fresh) :]
        batch = _chosen(
            *(x.replace(sequences=x.sequences.replace(budget=Budget())) for x in (batch, other)), order
        )
    return batch, was_tied & ~np.isin(np.arange(len(was_tied)), tied), used


@jax.jit
def _chosen(first: Experience, second: Experience, order: jax.Array) -> Experience:
    """Rows of the two batches together. Batches of episodes may differ in width."""

    def rows(path: tuple, *parts: jax.Array) -> jax.Array:
        shape, side = np.max([x.shape for x in parts], 0), -1 if per_prompt(path) else 1
        return jnp.concatenate([jnp.pad(x, [(0, n)[::side] for n in shape - x.shape]) for x in parts])[order]

    return sharding.constrain_rows(jax.tree.map_with_path(rows, first, second))
