"""The policy's cross-entropy and perplexity on the dataset's reference completions."""

from collections.abc import Mapping

import numpy as np

from rlhf_jax.arrays import estimates
from rlhf_jax.arrays.estimates import Estimates
from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.sequences import pad
from rlhf_jax.data.datasets import Batch, Examples
from rlhf_jax.data.encoding import Encoder
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Params
from rlhf_jax.rl.algorithm import Validation
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.method import Evaluator, Metrics
from rlhf_jax.rl.offline import Validator
from rlhf_jax.rl.passes import Passes
from rlhf_jax.rl.roles import Forward


def _token_losses(now: Forward, batch: Experience) -> Metrics:
    return {"loss": -select(batch.mask, now.logprobs).sum(-1), "tokens": batch.mask.sum(-1)}


def _summarize(rows: Metrics) -> Estimates:
    loss = estimates.ratio(rows["loss"][:, 0], rows["tokens"][:, 0])
    return {"loss": loss, "perplexity": loss.exp()}


CROSS_ENTROPY = Validation(_token_losses, _summarize)


def of_references(passes: Passes, splits: Mapping[str, Examples], length: int, encoder: Encoder) -> Evaluator:
    """Returns an evaluator of perplexity on the first `length` tokens of each row's `completion`, if any."""
    for split, examples in splits.items():
        if not examples.summary.filled.get("completion"):
            raise UserError(f"evaluation.perplexity needs a `completion`, which data.{split} lacks.")
    validator = Validator(passes, CROSS_ENTROPY).evaluator

    def measure(frozen: Params, trained: Params, batch: Batch, step: int) -> Metrics:
        ids = [encoder.reference_ids(row)[:length] for row in batch.rows]
        response, mask = (np.expand_dims(x, 1) for x in pad(ids, length))
        sequences = batch.sequences.replace(response=response, response_mask=mask, action_mask=mask)
        return validator.measure(frozen, trained, batch._replace(sequences=sequences), step)

    def summarize(rows: Metrics) -> Estimates:
        return {"perplexity": validator.summarize(rows)["perplexity"]}

    return Evaluator(validator.batch_size, measure, summarize)
