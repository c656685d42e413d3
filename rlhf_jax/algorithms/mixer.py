"""MIXER (Ranzato et al. 2016) for any online algorithm: a response starts with tokens from the data.

The policy learns those tokens by cross-entropy, and the rest by RL. The prefix shrinks during the run.
"""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.extend import Algorithm, Batch, Experience, Forward, Prefix, Term, Trainer, UserError, pad
from rlhf_jax.settings import POSITIVE, setting


@dataclass(frozen=True)
class MixerSettings:
    length: int = 0
    min_length: int = 0
    shrink_by: int = 1
    shrink_every: int = setting(12_000, POSITIVE)  # counted in optimizer updates
    coef: float = 1.0
    column: str = "completion"

    def length_after(self, updates: int) -> int:
        return max(self.length - self.shrink_by * (updates // self.shrink_every), self.min_length)


def with_mixer(algorithm: Algorithm, settings: MixerSettings) -> Algorithm:
    def prefix(trainer: Trainer, prompts: Batch, step: int) -> Prefix:
        """Returns the tokens from the data that each response is forced to start with.

        They are always padded to the initial prefix length, so that nothing recompiles as the prefix shrinks.
        """
        length = settings.length_after(step * trainer.updates.epochs * trainer.updates.minibatches)
        encoder, ids = trainer.data.encoder, []
        for row, where in zip(prompts.rows, prompts.where, strict=True):
            if not isinstance(text := row.get(settings.column, ""), str):
                raise UserError(
                    f"{where}: mixer.column needs a text in `{settings.column}`, not {text!r:.40}."
                )
            ids.append((encoder.opening + encoder.model.encode_continuation(text))[:length])
        return Prefix(*pad(ids, settings.length), {"mixer_length": np.float32(length)})

    def check(trainer: Trainer) -> None:
        train = trainer.data.splits.get("train")
        if train and train.summary.filled.get(settings.column, 0) < len(train.items):
            raise UserError(
                f"mixer.column is {settings.column!r}, but not every row of data.train has that column."
            )
        if algorithm.check:
            algorithm.check(trainer)

    mixed = dataclasses.replace(algorithm, prefix=prefix, check=check)
    return mixed.with_term_edit(lambda terms: with_cloning(terms, settings.coef))


def with_cloning(terms: dict[str, Term], coef: float) -> dict[str, Term]:
    """Adds a cross-entropy loss on the forced prefix tokens.

    That loss and the `policy` loss are both divided by the total number of prefix and sampled tokens.
    """

    def forced_weights(batch: Experience) -> jax.Array:
        if batch.forced is None:  # a custom experience maker may not supply a forced prefix
            return jnp.zeros(batch.mask.shape)
        return batch.forced / jnp.maximum(batch.forced.sum() + batch.mask.sum(), 1)

    terms = terms | {"mixer": Term(lambda now, _: -now.raw_logprobs, coef, forced_weights)}
    if (policy := terms.get("policy")) is None:
        return terms

    def loss_alone(now: Forward, batch: Experience) -> jax.Array:
        result = policy.fn(now, batch)
        return result[0] if isinstance(result, tuple) else result

    def weights(batch: Experience) -> jax.Array:
        return policy.weights(batch) * (1 - forced_weights(batch).sum())

    # `unmixed_policy_loss` has coefficient 0 and exists only for logging. It is the policy loss before MIXER
    # rescales it, so that metrics such as `clip_fraction` are still averaged over sampled tokens only.
    return terms | {
        "policy": Term(loss_alone, policy.coef, weights),
        "unmixed_policy_loss": dataclasses.replace(policy, coef=0),
    }
