"""Supervised fine-tuning: the cross-entropy of the tokens that the data marks as trained."""

from rlhf_jax import estimates
from rlhf_jax.algorithms.offline import offline
from rlhf_jax.experience import Experience
from rlhf_jax.masking import select
from rlhf_jax.method import Method, Metrics, Term
from rlhf_jax.passes import Passes
from rlhf_jax.roles import Forward


def sft(passes: Passes) -> Method:
    return offline(passes, {"sft": Term(lambda now, _: -now.logprobs)}, measure, summarize)


def measure(now: Forward, batch: Experience) -> Metrics:
    return {"loss": -select(batch.mask, now.logprobs).sum(-1), "tokens": batch.mask.sum(-1)}


def summarize(rows: Metrics) -> estimates.Estimates:
    loss = estimates.ratio(rows["loss"][:, 0], rows["tokens"][:, 0])
    return {"loss": loss, "perplexity": loss.exp()}
