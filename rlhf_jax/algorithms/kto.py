"""KTO (Ethayarajh et al. 2024): preference training on single completions, each labelled good or bad."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax import losses
from rlhf_jax.algorithms import dpo
from rlhf_jax.arrays import estimates
from rlhf_jax.arrays.estimates import Estimates
from rlhf_jax.arrays.sequences import Budget, Sequences, per_prompt
from rlhf_jax.data.datasets import Batch
from rlhf_jax.models.architecture import Params
from rlhf_jax.rl.algorithm import Algorithm, Setup, Validation, with_reference
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.method import Collected, Method, Metrics, State, Term, response_mean
from rlhf_jax.rl.offline import offline
from rlhf_jax.rl.passes import Compile
from rlhf_jax.rl.roles import Forward, stems
from rlhf_jax.settings import POSITIVE, setting


@dataclass(frozen=True)
class KTOSettings:
    beta: float = setting(0.1, POSITIVE)
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    def conflicts(self, config: Any, training: bool) -> Iterator[str]:
        if training and config.train.batch_size < 2:
            yield "KTO pairs each prompt with another row's completion. Raise train.batch_size to 2 or more."

    def loss(self, rows: Metrics, kl: Any) -> jax.Array:
        weights = {"desirable_weight": self.desirable_weight, "undesirable_weight": self.undesirable_weight}
        return losses.kto_loss(rows["log_ratio"], rows["label"] > 0, kl, beta=self.beta, **weights)


def log_ratios(now: Forward, batch: Experience) -> Metrics:
    return {"log_ratio": dpo.log_ratios(now, batch)["log_ratio"], "label": batch.columns["label"]}


def terms(settings: KTOSettings) -> dict[str, Term]:
    def preference(now: Forward, batch: Experience) -> jax.Array:
        return settings.loss(log_ratios(now, batch), batch.extras.get("mismatched_kl", 0.0))

    return {"preference": Term(preference, weights=response_mean)}


def build(setup: Setup) -> Method:
    """The loss's reference point is the mean log-ratio of each prompt with the previous row's completion."""
    method, passes = offline(setup), setup.passes

    @jax.jit
    def mismatched(s: Sequences) -> Sequences:
        rolled = jax.tree.map_with_path(lambda path, x: x if per_prompt(path) else jnp.roll(x, 1, 0), s)
        # Another row's completion may not fit after this prompt. It is then cut at the end of the context.
        room = setup.data.encoder.context.total - s.prompt_mask.sum(-1)
        fits = jnp.arange(s.response.shape[-1]) < room[:, None, None]
        masks = {"response_mask": rolled.response_mask & fits, "action_mask": rolled.action_mask & fits}
        return rolled.replace(budget=Budget(), **masks)

    @jax.jit
    def reference_point(frozen: Params, trained: Params, s: Sequences) -> jax.Array:
        def one_pass(batch: Experience) -> jax.Array:
            batch = batch.replace(stems=stems(passes.networks.roles, frozen, batch.sequences))
            now = passes.forward(frozen, trained, batch)
            return dpo.log_ratios(now, with_reference(now, batch, None))["log_ratio"]

        ratios = passes.map(one_pass, Experience(s))
        return jnp.full_like(ratios, jnp.maximum(ratios.mean(), 0))

    def collect(frozen: Params, state: State, rows: Batch, key: jax.Array) -> Collected:
        batch, carry, metrics, samples = method.collect(frozen, state, rows, key)
        kl = reference_point(frozen, state.trained, passes.packed(mismatched(batch.sequences)))
        return Collected(batch.replace(extras={"mismatched_kl": kl}), carry, metrics, samples)

    def plan(compile_: Compile, frozen: Params, state: State, rows: Batch) -> Experience:
        batch = method.plan(compile_, frozen, state, rows)
        kl = compile_("measure", reference_point, frozen, state.trained, batch.sequences)
        return batch.replace(extras={"mismatched_kl": kl})

    logged = Term(lambda _, batch: batch.extras["mismatched_kl"], 0, response_mean)
    return dataclasses.replace(
        method, collect=collect, plan=plan, terms={**method.terms, "mismatched_kl": logged}
    )


def validation(settings: KTOSettings) -> Validation:
    """The loss has a reference point of 0 here, so that it does not depend on the batches."""

    def summarize(rows: Metrics) -> Estimates:
        scores, good = settings.beta * rows["log_ratio"], rows["label"] > 0
        found = {"loss": estimates.mean(settings.loss(rows, 0.0))}
        for name, own in (("score_desirable", good), ("score_undesirable", ~good)):
            found |= {name: estimates.mean(np.where(own, scores, np.nan))} if own.any() else {}
        if good.any() and not good.all():
            high, low = found["score_desirable"], found["score_undesirable"]
            found["score_gap"] = high.minus(low)
        return found

    return Validation(log_ratios, summarize)


KTO = Algorithm(
    "kto",
    terms,
    KTOSettings,
    data="labelled",
    measure=with_reference,
    validation=validation,
    build=build,
    defaults={"optimizer.learning_rate": 1e-6},
)
