"""An online algorithm's step: collect a rollout, shape its scores, adapt the KL weight, add advantages."""

import dataclasses
import functools
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.advantages import Moments, fill_groups
from rlhf_jax.arrays.coefficients import Jitted
from rlhf_jax.arrays.masking import masked_mean, select
from rlhf_jax.data.datasets import Batch
from rlhf_jax.errors import UserError
from rlhf_jax.logprobs import k1, k3
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.matmul import exact_in_float32
from rlhf_jax.parallel import hosts
from rlhf_jax.rewards.shaping import Shaping
from rlhf_jax.rl.algorithm import Algorithm, Setup
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.kl_control import KLPenalty, kl_estimator
from rlhf_jax.rl.method import (
    Collected,
    Method,
    Metrics,
    State,
    Term,
    all_finite,
    merged,
    token_mean,
    tree_where,
)
from rlhf_jax.rl.passes import Compile
from rlhf_jax.rl.roles import Forward
from rlhf_jax.rl.rollout_options import filter_reward, tied_groups, varies, with_filter_scores, without_ties
from rlhf_jax.rl.rollouts import Rollout, annotate
from rlhf_jax.sampling.decoders import LogitsProcessor
from rlhf_jax.settings import from_config

log = logging.getLogger("rlhf_jax")


class Carry(NamedTuple):
    kl_coef: jax.Array
    moments: Moments


def online(setup: Setup) -> Method:
    config, algorithm, settings, rollouts = setup.config, setup.algorithm, setup.settings, setup.rollouts
    default = algorithm.kl_estimator or ("k3" if algorithm.kl_in_loss else "k1")  # k1's mean gradient is 0
    estimator = kl_estimator(config.kl.estimator or default, "kl.estimator")
    kl, shaping = from_config(KLPenalty, config.kl, estimator=estimator), from_config(Shaping, config.score)
    sampling = rollouts.sampling
    unmasked = dataclasses.replace(sampling, top_k=0, top_p=1.0, no_repeat_ngram_size=0)
    if (unmasked if algorithm.masks_tokens else sampling).filtered:
        log.warning(
            "Top-k, top-p, a repetition penalty, an n-gram ban, beams or a temperature of 0 steer the "
            "sampler, but the loss scores the plain policy, so its gradient and the KL estimates are biased."
        )
    from_sampler, most_batches = _sampler_suffices(setup), config.rollout.dynamic_batches
    filtering = filter_reward(config.rollout.dynamic_reward, rollouts.rewards) if most_batches > 1 else None

    def add_advantages(batch: Experience, kl_coef: Any) -> tuple[Experience, Metrics]:
        assert algorithm.advantages is not None
        found = algorithm.advantages(batch, settings, dataclasses.replace(kl, coef=kl_coef))
        result, metrics = found if isinstance(found, tuple) and len(found) == 2 else (found, {})
        shapes = batch.mask.shape[:2], batch.mask.shape
        if not isinstance(result, Experience) or jnp.shape(result.advantages) not in shapes:
            raise UserError(
                f"The `advantages` of {algorithm.name!r} must return batch.replace(advantages=...), "
                f"with an array of shape {shapes[0]} or {shapes[1]}."
            )
        return result, metrics

    @functools.partial(Jitted, owners=(*algorithm.traced(settings, kl), shaping))
    def prepare(batch: Experience, carry: Carry) -> tuple[Experience, Carry, Metrics, Metrics]:
        if not algorithm.needs_reward:
            batch, own = add_advantages(batch.replace(scored=None), carry.kl_coef)
            return batch, carry, {}, own
        metrics, counted = _reward_diagnostics(batch), shaping.counted(batch.counted, batch.finished)
        totals = batch.scores + batch.token_scores.sum(-1)
        scores, moments = shaping(totals, batch.finished, carry.moments, counted)
        metrics["score"] = jnp.mean(scores, where=counted)
        if filtering:  # a tied group that could not be replaced would train on the other rewards alone
            counted &= ~tied_groups(batch)[:, None]
        token_scores = batch.token_scores * shaping.token_factor(totals, batch.finished, moments)[..., None]
        batch = batch.replace(scores=scores - token_scores.sum(-1), token_scores=token_scores)
        batch = _without_unscored(batch, counted)
        next_coef = carry.kl_coef
        if batch.ref_logprobs is not None:
            next_coef = kl.adapt(carry.kl_coef, k1(batch.raw_logprobs, batch.ref_logprobs), batch.mask)
        after = Carry(next_coef, moments)
        metrics["kl_coef"] = carry.kl_coef
        batch, own = add_advantages(batch, carry.kl_coef)
        gains = batch.advantages
        batch = batch.replace(advantages=select(counted if gains.ndim == 2 else counted[..., None], gains))
        return batch, tree_where(all_finite(after), after, carry), metrics, own

    def collect(
        frozen: Params, state: State, rows: Batch, key: jax.Array, steering: LogitsProcessor | None = None
    ) -> Collected:
        numbers, step = np.arange(len(rows.rows)) + len(rows.rows) * jax.process_index(), int(state.step)

        def sample(rows: Batch, key: jax.Array) -> Rollout:
            return rollouts(
                frozen, state.trained, rows, numbers, key, step, steering, from_sampler=from_sampler
            )

        def further(number: int) -> Experience:
            """Its prompts are drawn at random, so that the steps' own keep their order."""
            data, random = setup.data.splits["train"], np.random.RandomState([config.seed, step, number])
            chosen = random.randint(len(data), size=len(numbers) * jax.process_count())[numbers]
            rollout = sample(data.batch(chosen), jax.random.fold_in(key, 2**31 + number))
            return with_filter_scores(rollout, filtering)

        rollout, replaced = sample(rows, key), None
        if most_batches > 1:
            experience, replaced, used = without_ties(
                with_filter_scores(rollout, filtering), further, most_batches
            )
            rollout = rollout._replace(
                experience=experience, metrics=rollout.metrics | {"sampled_batches": used}
            )
        batch, carry, metrics, own = prepare(rollout.experience, state.carry)
        if algorithm.needs_reward:
            gains = hosts.to_local(batch.advantages)
            if replaced is not None:  # the samples are the first batch's, whose replaced groups do not train
                gains = (gains.T * ~replaced[numbers]).T
            annotate(rollout.samples, "token_advantage", gains)
        metrics = merged(rollout.responses, rollout.metrics, *hosts.fetch((metrics, own)))
        return Collected(batch, carry, metrics, rollout.samples)

    def plan(
        compile_: Compile, frozen: Params, state: State, rows: Batch, steering: LogitsProcessor | None = None
    ) -> Experience:
        batch = rollouts.plan(compile_, frozen, state.trained, rows, steering)
        return compile_("measure", prepare, batch, state.carry)[0]

    return Method(
        carry=lambda _: Carry(jnp.asarray(kl.coef, jnp.float32), Moments.empty()),
        collect=collect,
        plan=plan,
        forward=rollouts.forward,
        terms=terms_of(algorithm, settings, kl) | {"approx_kl": Term(_approx_kl, coef=0)},
        epochs=settings.epochs,
        minibatches=settings.minibatches,
        whole_groups=setup.passes.whole_groups,
        from_sampler=from_sampler,
        stop=settings.stop_kl and (lambda metrics: metrics["approx_kl"] > 1.5 * settings.stop_kl),
        coefficients=algorithm.traced(settings, kl),
    )


def terms_of(algorithm: Algorithm, settings: Any, kl: KLPenalty) -> dict[str, Term]:
    terms = dict(algorithm.terms(settings))
    if not (algorithm.kl_in_loss and kl.coef):
        return terms
    if "kl" in terms:
        raise UserError(f"{algorithm.name!r} has a term `kl` as well as kl_in_loss. Keep one of the two.")
    weights = terms["policy"].weights if "policy" in terms else token_mean

    def penalty(now: Forward, batch: Experience) -> jax.Array:
        per_token, axes = kl.estimator(now.logprobs, batch.ref_logprobs), weights(batch).ndim
        if kl.importance_weighted:  # the gradient of k3 is then that of KL(policy || reference)
            per_token *= jnp.exp(select(batch.mask, now.logprobs - batch.logprobs))
        return per_token if axes == 3 else select(batch.mask, per_token).sum(range(axes, 3))

    return terms | {"kl": Term(penalty, kl.coef, weights)}


def _sampler_suffices(setup: Setup) -> bool:
    """Whether its log-probs can be the old ones: they are exact, or their rounding reaches no loss."""
    c, algorithm, settings = setup.config, setup.algorithm, setup.settings
    altered = algorithm.masks_tokens or c.mixer.length or c.train.experience_maker is not None
    if altered or c.rollout.sampler_cap or setup.rollouts.sampling.filtered:
        return False
    exact = c.model.dtype == "float32" and exact_in_float32()
    kl_in_reward = algorithm.needs_reward and not algorithm.kl_in_loss and c.kl.coef > 0
    return exact or (settings.epochs * settings.minibatches == 1 and not kl_in_reward)


def _without_unscored(batch: Experience, counted: jax.Array) -> Experience:
    """No token of an unscored response is trained on, and its score leaves its group's mean as it is."""
    total = batch.scores + batch.token_scores.sum(-1)
    return batch.replace(
        sequences=batch.sequences.replace(action_mask=batch.mask & counted[..., None]),
        scores=jnp.where(counted, batch.scores, fill_groups(total, counted)),
        scored=counted,
    )


def _reward_diagnostics(batch: Experience) -> Metrics:
    """Whether the raw rewards can teach anything, and anything but length."""
    rewards, mask = batch.scores + batch.token_scores.sum(-1), batch.counted
    lengths = (batch.mask if batch.forced is None else batch.mask | batch.forced).sum(-1)

    x, y = (select(mask, z - masked_mean(z, mask)) for z in (rewards, lengths))
    correlation = (x * y).sum() / jnp.sqrt((x**2).sum() * (y**2).sum())
    found = {
        "length_correlation": select(varies(rewards, mask) & varies(lengths, mask), correlation),
        "unscored": ~mask,
    }
    return found | ({"tied_groups": tied_groups(batch)} if rewards.shape[1] > 1 else {})


def _approx_kl(now: Forward, batch: Experience) -> tuple[jax.Array, Metrics]:
    return k3(batch.logprobs, now.logprobs), {"ratio": jnp.exp(now.logprobs - batch.logprobs)}
