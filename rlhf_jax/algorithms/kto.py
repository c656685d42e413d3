"""KTO (Ethayarajh et al. 2024): preference training on single completions, each labelled good or bad."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax import losses
from rlhf_jax.extend import (
    Algorithm,
    Estimates,
    Evaluator,
    Experience,
    Forward,
    Metrics,
    Params,
    Sequences,
    Term,
    Trainer,
    UserError,
    estimates,
    forward_evaluator,
    response_mean,
    select,
    with_reference,
)
from rlhf_jax.settings import POSITIVE, setting


@dataclass(frozen=True)
class KTOSettings:
    beta: float = setting(0.1, POSITIVE)
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    def loss(self, rows: Metrics, kl: jax.Array | float) -> jax.Array:
        weights = {"desirable_weight": self.desirable_weight, "undesirable_weight": self.undesirable_weight}
        return losses.kto_loss(rows["log_ratio"], rows["label"] > 0, kl, beta=self.beta, **weights)


def log_ratios(now: Forward, batch: Experience) -> Metrics:
    ratios = select(batch.mask, now.logprobs - batch.ref_logprobs).sum(-1)
    return {"log_ratio": ratios, "label": batch.columns["label"]}


def terms(settings: KTOSettings) -> dict[str, Term]:
    def preference(now: Forward, batch: Experience) -> tuple[jax.Array, Metrics]:
        rows = log_ratios(now, batch)
        kl = batch.extras.get("mismatched_kl", jnp.zeros_like(rows["log_ratio"]))
        return settings.loss(rows, kl), {"mismatched_kl": kl}

    return {"preference": Term(preference, weights=response_mean)}


def add_reference_point(trainer: Trainer, frozen: Params, trained: Params, batch: Experience) -> Experience:
    """Adds KTO's reference point, a KL estimate, to the batch.

    The estimate is the mean policy/reference log-ratio when each prompt is paired with the previous row's
    completion, clipped below at 0.
    """
    ratios = trainer.map(_mismatched_log_ratio, frozen, trained, trainer.jit(_mismatched)(batch.sequences))
    return batch.replace(extras={"mismatched_kl": trainer.jit(_positive_mean)(ratios)})


def _mismatched(trainer: Trainer, s: Sequences) -> Experience:
    # Pair each prompt with the previous row's completion, truncated to fit the model's context length.
    room = trainer.data.encoder.context.total - s.prompt_mask.sum(-1)
    fits = jnp.arange(s.response.shape[-1]) < room[:, None, None]
    response, mask, actions = (jnp.roll(x, 1, 0) for x in (s.response, s.response_mask, s.action_mask))
    return Experience(s.replace(response=response, response_mask=mask & fits, action_mask=actions & fits))


def _mismatched_log_ratio(now: Forward, batch: Experience, settings: KTOSettings) -> jax.Array:
    return select(batch.mask, now.logprobs - now.ref_logprobs).sum(-1)


def _positive_mean(trainer: Trainer, ratios: jax.Array) -> jax.Array:
    return jnp.full_like(ratios, jnp.maximum(ratios.mean(), 0))


def evaluator(trainer: Trainer) -> Evaluator:
    """Returns KTO's evaluator. Its loss uses a KL reference point of 0, not a batch-dependent estimate."""

    def summarize(rows: Metrics) -> Estimates:
        scores, good = trainer.settings.beta * rows["log_ratio"], rows["label"] > 0
        metrics = {"loss": estimates.mean(trainer.settings.loss(rows, 0.0))}
        for name, members in (("score_desirable", good), ("score_undesirable", ~good)):
            if members.any():
                metrics[name] = estimates.mean(np.where(members, scores, np.nan))
        if good.any() and not good.all():
            metrics["score_gap"] = metrics["score_desirable"].minus(metrics["score_undesirable"])
        return metrics

    return forward_evaluator(trainer, log_ratios, summarize)


def check(trainer: Trainer) -> None:
    if trainer.sizes.batch < 2:
        raise UserError(
            "KTO pairs each prompt with another row's completion. Raise train.batch_size to 2 or more."
        )


KTO = Algorithm(
    "kto",
    terms,
    KTOSettings,
    data="labelled",
    measure=with_reference,
    prepare=add_reference_point,
    evaluator=evaluator,
    check=check,
    defaults={"optimizer.learning_rate": 1e-6},
)
