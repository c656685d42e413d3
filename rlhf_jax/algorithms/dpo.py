"""DPO (Rafailov et al. 2023). A pair is a group of two: the chosen, the rejected."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from rlhf_jax import estimates, losses
from rlhf_jax.algorithms.offline import offline
from rlhf_jax.experience import Experience
from rlhf_jax.losses.preferences import wins
from rlhf_jax.masking import select
from rlhf_jax.method import Method, Metrics, Term, prompt_mean
from rlhf_jax.passes import Passes
from rlhf_jax.roles import Forward


@dataclass(frozen=True)
class Settings:
    beta: float = 0.1
    loss: str = "sigmoid"
    label_smoothing: float = 0.0


def dpo(passes: Passes, settings: Settings) -> Method:
    def summarize(rows: Metrics) -> estimates.Estimates:
        loss, others = per_pair(rows, settings)
        return {name: estimates.mean(x) for name, x in ({"loss": loss} | others).items()}

    term = Term(lambda now, batch: per_pair(measure(now, batch), settings), weights=prompt_mean)
    return offline(passes, {"preference": term}, measure, summarize, with_reference=True, whole_groups=True)


def measure(now: Forward, batch: Experience) -> Metrics:
    ratios = select(batch.mask, now.logprobs - batch.ref_logprobs).sum(-1)
    return {"log_ratio": ratios, "tokens": batch.mask.sum(-1)}


def per_pair(rows: Metrics, settings: Settings) -> tuple[jax.Array, Metrics]:
    ratios = rows["log_ratio"] / (jnp.maximum(rows["tokens"], 1) if settings.loss == "ipo" else 1)
    loss = losses.dpo_loss(
        *ratios.T, beta=settings.beta, kind=settings.loss, label_smoothing=settings.label_smoothing
    )
    chosen, rejected = settings.beta * rows["log_ratio"].T  # the implicit rewards
    return loss, {"accuracy": wins(chosen, rejected), "score_chosen": chosen, "score_rejected": rejected}
