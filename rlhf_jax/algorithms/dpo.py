"""DPO (Rafailov et al. 2023). Each prompt has two responses: chosen, then rejected."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from rlhf_jax import losses
from rlhf_jax.extend import (
    Algorithm,
    Estimates,
    Evaluator,
    Experience,
    Forward,
    Metrics,
    Term,
    Trainer,
    accuracies,
    estimates,
    forward_evaluator,
    prompt_mean,
    select,
    wins,
    with_reference,
)
from rlhf_jax.settings import POSITIVE, Range, setting


@dataclass(frozen=True)
class DPOSettings:
    beta: float = setting(0.1, POSITIVE)
    loss: str = setting("sigmoid", losses.DPO_KINDS)
    label_smoothing: float = setting(
        0.0,
        Range(lambda x: 0 <= x < 0.5, "at least 0 and below 0.5"),
        needs=(lambda s: s.loss == "robust", "unless dpo.loss is 'robust'"),
    )


def log_ratios(now: Forward, batch: Experience) -> Metrics:
    ratios = select(batch.mask, now.logprobs - batch.ref_logprobs).sum(-1)
    # A log-ratio is a small difference of two large sums of log-probs, so its rounding error grows with those
    # sums. `scale` records their magnitude, to set the tolerance for ties in the accuracy.
    scale = -select(batch.mask, batch.ref_logprobs).sum(-1)
    return {"log_ratio": ratios, "tokens": batch.mask.sum(-1), "scale": scale}


def per_pair(rows: Metrics, settings: DPOSettings) -> tuple[jax.Array, Metrics]:
    ratios = rows["log_ratio"] / (jnp.maximum(rows["tokens"], 1) if settings.loss == "ipo" else 1)
    loss = losses.dpo_loss(
        *ratios.T, beta=settings.beta, kind=settings.loss, label_smoothing=settings.label_smoothing
    )
    chosen, rejected = settings.beta * rows["log_ratio"].T  # the implicit rewards
    accuracy = wins(*rows["log_ratio"].T, scale=rows["scale"].mean(-1))
    return loss, {"accuracy": accuracy, "score_chosen": chosen, "score_rejected": rejected}


def terms(settings: DPOSettings) -> dict[str, Term]:
    term = Term(lambda now, batch: per_pair(log_ratios(now, batch), settings), weights=prompt_mean)
    return {"preference": term}


def evaluator(trainer: Trainer) -> Evaluator:
    def summarize(rows: Metrics) -> Estimates:
        loss, others = per_pair(rows, trainer.settings)
        means = {name: estimates.mean(x) for name, x in ({"loss": loss} | others).items()}
        return means | accuracies(rows["log_ratio"], rows["tokens"], rows["scale"].mean(-1))

    return forward_evaluator(trainer, log_ratios, summarize)


DPO = Algorithm(
    "dpo",
    terms,
    DPOSettings,
    data="pairs",
    measure=with_reference,
    evaluator=evaluator,
    defaults={"optimizer.learning_rate": 1e-6},
)
