"""A Bradley-Terry reward model (Stiennon et al. 2020). A pair is a group of two: the chosen, the rejected."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from rlhf_jax import estimates, losses
from rlhf_jax.algorithms.offline import offline
from rlhf_jax.experience import Experience
from rlhf_jax.losses.preferences import wins
from rlhf_jax.method import Method, Metrics, Term, prompt_mean
from rlhf_jax.passes import Passes
from rlhf_jax.roles import Forward


@dataclass(frozen=True)
class Settings:
    margin: float = 0.0  # added to each row's own `margin`
    centering: float = 0.0


def reward_model(passes: Passes, settings: Settings) -> Method:
    def measure(now: Forward, batch: Experience) -> Metrics:
        margins = batch.columns.get("margin", jnp.zeros_like(now.scores)) + settings.margin
        return {"score": now.scores, "margin": margins, "length": batch.sequences.response_mask.sum(-1)}

    def per_pair(rows: Metrics) -> tuple[jax.Array, Metrics]:
        chosen, rejected = rows["score"].T
        loss = losses.bradley_terry_loss(
            chosen, rejected, margin=rows["margin"][:, 0], centering=settings.centering
        )
        return loss, {"accuracy": wins(chosen, rejected), "score_chosen": chosen, "score_rejected": rejected}

    def summarize(rows: Metrics) -> estimates.Estimates:
        loss, others = per_pair(rows)
        means = {
            "loss": loss,
            "accuracy": others.pop("accuracy"),
            "longer_wins": wins(*rows["length"].T),
        } | others
        return {name: estimates.mean(x) for name, x in means.items()} | {
            "length_correlation": estimates.correlation(rows["score"], rows["length"])
        }

    term = Term(lambda now, batch: per_pair(measure(now, batch)), weights=prompt_mean)
    return offline(passes, {"preference": term}, measure, summarize, whole_groups=True)
