"""ILQL (Snell et al. 2023): offline Q-learning on tokens, whose heads then steer a cloned language model."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rlhf_jax import advantages, losses
from rlhf_jax.algorithms.ilql_networks import GuidedNetworks, q_heads_in
from rlhf_jax.algorithms.moments import measured
from rlhf_jax.arrays.coefficients import nonzero
from rlhf_jax.arrays.masking import select
from rlhf_jax.data.datasets import Batch, Examples
from rlhf_jax.errors import UserError
from rlhf_jax.hooks import guarded, resolve
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.overlays import overlay
from rlhf_jax.parallel import hosts
from rlhf_jax.rewards.scoring import Completions, Reward, TrainerState, score
from rlhf_jax.rl.algorithm import Algorithm, Setup
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.method import Method, Metrics, Term, tree_where
from rlhf_jax.rl.networks import ModelSettings, Networks
from rlhf_jax.rl.offline import offline
from rlhf_jax.rl.roles import TARGET
from rlhf_jax.sampling.respond import continuations, text_of
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.settings import FINITE, FRACTION, POSITIVE, Range, setting

ROWS_PER_CALL = 256  # of a reward function, while returns are computed
ROUNDING = 1e-6  # the relative error of a sum of rewards that were stored in float32


@dataclass(frozen=True)
class ILQLSettings:
    tau: float = setting(0.7, FRACTION)
    gamma: float = setting(0.99, FRACTION)
    lam: float = setting(0.0, FRACTION)
    cql_coef: float = 0.1
    cloning_coef: float = 1.0
    cloning_beta: float = 0.0  # above 0, cloning weighs a token by exp(this * its advantage)
    q_heads: int = setting(2, Range(lambda x: x in (1, 2), "1 or 2"), shapes_weights=True)
    head_width: int | None = setting(None, POSITIVE, shapes_weights=True)
    standardize: bool = setting(False, shapes_weights=True)
    tied: bool = setting(False, shapes_weights=True)
    sync_rate: float = setting(0.005, FRACTION)
    sync_every: int = setting(1, POSITIVE)
    beta: float | None = setting(None, FINITE)
    forbidden: Any = None


def terms(settings: ILQLSettings) -> dict[str, Term]:
    """loss = q + value + cql_coef * cql + cloning_coef * cloning. `scores` goes to the last action."""

    def q(now: Any, batch: Experience) -> tuple[jax.Array, Metrics]:
        rewards = advantages.token_rewards(batch.scores, jnp.zeros(batch.mask.shape), batch.mask, kl_coef=0)
        if batch.token_scores is not None:
            rewards += batch.token_scores
        loss = losses.ilql_q_loss(
            now.q, now.values, rewards, batch.mask, gamma=settings.gamma, lam=settings.lam
        )
        return loss, {"q": now.q.mean(-1)}

    def value(now: Any, batch: Experience) -> tuple[jax.Array, Metrics]:
        loss = losses.ilql_value_loss(now.values, now.target_q, batch.mask, tau=settings.tau)
        return loss, {"value": now.values}

    def cql(now: Any, batch: Experience) -> jax.Array:
        return losses.ilql_cql_loss(now.q, now.q_logsumexp, batch.mask)

    def cloning(now: Any, batch: Experience) -> jax.Array:
        gains = (
            select(batch.mask, now.target_q.min(-1) - now.values) if nonzero(settings.cloning_beta) else None
        )
        return losses.cloning_loss(now.logprobs, batch.mask, gains, beta=settings.cloning_beta)

    return {
        "q": Term(q),
        "value": Term(value),
        "cql": Term(cql, settings.cql_coef),
        "cloning": Term(cloning, settings.cloning_coef),
    }


def sync(settings: ILQLSettings, trained: Params, step: jax.Array) -> Params:
    """After every `sync_every` updates, target = sync_rate * Q + (1 - sync_rate) * target."""
    heads, targets = q_heads_in(trained["critic"]["head"]), trained[TARGET]
    blend = optax.incremental_update(heads, targets, settings.sync_rate)
    return trained | {TARGET: tree_where((step + 1) % settings.sync_every == 0, blend, targets)}


def moments(returns: np.ndarray, error: float = 0.0) -> tuple[float, float]:
    """The mean, and the std dividing by n - 1. That is 1 if the returns differ by no more than `error`."""
    return returns.mean(), returns.std(ddof=1) if np.ptp(returns) > error else 1.0


def listed_rewards(batch: Batch) -> np.ndarray:
    """[B, R], before standardising. They are 0 in a row whose `reward` is not a list."""
    found = np.zeros(batch.sequences.response[:, 0].shape)
    for i, rewards in enumerate(batch.rewards):
        if rewards:
            found[i, : len(rewards)] = rewards
    return found


@dataclass
class Returns:
    """A row's return is its `reward`, else the reward functions' score of its tokens, else its `label`.

    If `reward` is a list, the return is its sum. Standardising divides every reward by the returns' std, but
    subtracts their mean only at the last action, so that the shift does not become a reward for length.
    """

    train: Callable[[], Examples]
    rewards: Sequence[Reward]
    tokenizer: Any
    sampling: Sampling  # whose stop tokens are no part of a text
    _scored: dict[tuple[str, int], float] = field(default_factory=dict)

    def __call__(self, rows: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The standardised `scores` [B, 1] and `token_scores` [B, 1, R]."""
        mean, spread = self._moments
        with hosts.synchronized_errors():
            scores, token_scores = (self.raw(rows) - mean) / spread, listed_rewards(rows) / spread
        return scores[:, None].astype(np.float32), token_scores[:, None].astype(np.float32)

    @functools.cached_property
    def _moments(self) -> tuple[float, float]:
        train = self.train()
        mine = np.array_split(np.arange(len(train)), jax.process_count())[jax.process_index()]
        parts = (mine[start : start + ROWS_PER_CALL] for start in range(0, len(mine), ROWS_PER_CALL))
        with hosts.synchronized_errors():
            found = [self._totals(train.batch(part)) for part in parts]
        returns, errors = np.hstack([part for of_host in hosts.all_gather(found) for part in of_host])
        return moments(returns, errors.max())

    def _totals(self, batch: Batch) -> np.ndarray:
        """[2, B]: each return, and a bound on its rounding error, which must not pass for a spread."""
        listed = listed_rewards(batch)
        return np.stack([self.raw(batch) + listed.sum(-1), ROUNDING * np.abs(listed).sum(-1)])

    def raw(self, batch: Batch) -> np.ndarray:
        """Each row's scalar reward, before standardising. It is 0 for a bare prompt or a list of rewards."""
        tokens, mask = np.asarray(batch.sequences.response), np.asarray(batch.sequences.response_mask)
        ids = [row[live].tolist() for row, live in zip(tokens[:, 0], mask[:, 0], strict=True)]
        keys = [(where, hash(tuple(tokens))) for where, tokens in zip(batch.where, ids, strict=True)]
        scalar = [tokens and listed is None for tokens, listed in zip(ids, batch.rewards, strict=True)]
        given = [row.get("reward") if read else 0.0 for row, read in zip(batch.rows, scalar, strict=True)]
        if not self.rewards:
            given = [row.get("label") if x is None else x for x, row in zip(given, batch.rows, strict=True)]
        elif new := [i for i, x in enumerate(given) if x is None and keys[i] not in self._scored]:
            chosen = [ids[i] for i in new]
            texts = [text_of(row, self.tokenizer, self.sampling) for row in chosen]
            joined = continuations(texts, chosen, self.tokenizer)
            rows, places = [batch.rows[i] for i in new], [batch.where[i] for i in new]
            completions = Completions(rows, places, texts, chosen, joined)
            totals = score(self.rewards, completions, tokens.shape[-1], TrainerState()).total
            self._scored |= {keys[i]: float(total) for i, total in zip(new, totals, strict=True)}
        found = [self._scored.get(key) if x is None else x for x, key in zip(given, keys, strict=True)]
        for where, x in zip(batch.where, found, strict=True):
            if not isinstance(x, int | float | np.number | np.bool_) or not np.isfinite(x):
                raise UserError(
                    f"{where}: ILQL needs a return, but the row's is {x!r:.40}. Give a finite number as "
                    "`reward` or `label`, or set reward.functions to one that does not return None for it."
                )
        return np.array(found, np.float64)


def transition_mask(spec: Any, size: int) -> np.ndarray | None:
    """ILQL's transition mask: an array, or a function without arguments that makes one."""
    if spec is None:
        return None
    found = resolve(spec, "ilql.forbidden")
    mask = np.asarray(guarded(found, "ilql.forbidden")() if callable(found) else found)
    if mask.shape != (size, size) or mask.dtype != bool:
        raise UserError(
            f"ilql.forbidden needs booleans of shape {(size, size)}, not {mask.dtype} {mask.shape}."
        )
    if mask.all(-1).any():
        raise UserError(f"ilql.forbidden lets nothing follow token {mask.all(-1).argmax()}.")
    return mask


def networks(model: ModelSettings, settings: ILQLSettings) -> Networks:
    plain = Networks.plan(model)
    arch, forbidden = plain.source.arch, transition_mask(settings.forbidden, plain.source.arch.vocab_size)
    width = settings.head_width or 2 * arch.width
    guided = GuidedNetworks.of(plain, width, settings.q_heads, settings.beta, forbidden)
    return dataclasses.replace(guided, standardize=settings.standardize, tied=settings.tied)


def standardized(setup: Setup, frozen: Params, trained: Params) -> Params:
    """Gives every head the moments of the hidden states before actions."""

    def with_moments(trained: Params, found: Params) -> Params:
        targets = dict.fromkeys(trained[TARGET], found)
        return overlay(trained, {"critic": {"head": found | targets}, TARGET: targets})

    return measured(setup, frozen, trained, lambda now, batch: (now.hidden(), batch.mask), with_moments)


def build(setup: Setup) -> Method:
    rollouts = setup.rollouts
    returns = Returns(setup.data.training_rows, rollouts.rewards, rollouts.tokenizer, rollouts.sampling)
    for examples in () if rollouts.rewards else setup.data.splits.values():
        returns.raw(examples.batch(range(min(len(examples), ROWS_PER_CALL))))  # refuses rows without returns
    method = dataclasses.replace(
        offline(setup, returns), after_update=functools.partial(sync, setup.settings)
    )
    is_new = setup.settings.standardize and not setup.networks.source.has_algorithm_heads
    return dataclasses.replace(method, initialize=functools.partial(standardized, setup) if is_new else None)


ILQL = Algorithm(
    "ilql",
    terms,
    ILQLSettings,
    data="episodes",
    build=build,
    networks=networks,
    reads=("evaluation.betas", "optimizer.critic_learning_rate"),
    ignores=("evaluation.generate",),  # its validation always samples
    defaults={"optimizer.learning_rate": 1e-4, "optimizer.b2": 0.95},
)
