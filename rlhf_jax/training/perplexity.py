"""What tuning costs in fluency: the policy's perplexity on the completions that the data came with."""

import numpy as np

from rlhf_jax.data import tokens
from rlhf_jax.data.examples import Batch
from rlhf_jax.data.layouts import Row, is_chat
from rlhf_jax.method import Metrics, Probe
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.pretrained import Pretrained
from rlhf_jax.rewards.text import plain
from rlhf_jax.sequences import pad


def of_references(fitting: Probe, model: Pretrained, length: int) -> Probe:
    """Runs SFT's probe on the first `length` tokens of each row's `completion`, if it has one."""

    def reference(row: Row) -> list[int]:
        if (said := row.get("completion")) is None:
            return []
        said = said if is_chat(row["prompt"]) else plain(said)
        return tokens.response(model, row["prompt"], said, tokens.template_options(row))

    def measure(frozen: Params, trained: Params, batch: Batch, step: int) -> Metrics:
        ids = [reference(row)[:length] for row in batch.rows]
        response, mask = (np.expand_dims(x, 1) for x in pad(ids, length))
        sequences = batch.sequences.replace(response=response, response_mask=mask, action_mask=mask)
        return fitting.measure(frozen, trained, batch._replace(sequences=sequences), step)

    return Probe(
        fitting.batch_size, measure, lambda rows: {"perplexity": fitting.summarize(rows)["perplexity"]}
    )
