"""MIXER (Ranzato et al. 2016) for any online method: a response's first tokens are given, and cloned."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.sequences import pad
from rlhf_jax.data.datasets import Batch
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts
from rlhf_jax.rl.algorithm import Setup
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.method import Collected, Method, State, Term
from rlhf_jax.rl.passes import Compile
from rlhf_jax.rl.roles import Forward
from rlhf_jax.settings import POSITIVE, from_config, setting


@dataclass(frozen=True)
class MixerSettings:
    length: int = 0
    min_length: int = 0
    shrink_by: int = 1
    shrink_every: int = setting(12_000, POSITIVE)  # updates
    coef: float = 1.0
    column: str = "completion"

    def length_after(self, updates: int) -> int:
        return max(self.length - self.shrink_by * (updates // self.shrink_every), self.min_length)


def with_mixer(method: Method, setup: Setup) -> Method:
    """The prefix is always padded to its first length, so nothing recompiles as it shrinks."""
    settings = from_config(MixerSettings, setup.config.mixer)
    encode, opening = setup.networks.source.encode_continuation, setup.data.encoder.opening
    train = setup.data.splits.get("train")
    if train and train.summary.filled.get(settings.column, 0) < len(train.items):
        raise UserError(
            f"mixer.column is {settings.column!r}, but not every row of data.train has that column."
        )

    def collect(frozen: Params, state: State, rows: Batch, key: jax.Array) -> Collected:
        length = settings.length_after(int(state.step) * method.epochs * method.minibatches)
        texts = [row.get(settings.column) for row in rows.rows]
        with hosts.synchronized_errors():
            for text, where in zip(texts, rows.where, strict=True):
                if not isinstance(text, str):
                    raise UserError(
                        f"{where}: mixer.column needs a text in `{settings.column}`, not {text!r:.40}."
                    )
        prefix = pad([(opening + encode(text))[:length] for text in texts], settings.length)  # type: ignore[arg-type]
        found = method.collect(frozen, state, rows._replace(prefix=prefix), key)
        return found._replace(metrics=found.metrics | {"mixer_length": np.float32(length)})

    def plan(compile_: Compile, frozen: Params, state: State, rows: Batch) -> Experience:
        empty = pad([[]] * len(rows.rows), settings.length)
        return method.plan(compile_, frozen, state, rows._replace(prefix=empty))

    return dataclasses.replace(
        method, collect=collect, plan=plan, terms={**method.terms, **terms(method, settings.coef)}
    )


def terms(method: Method, coef: float) -> dict[str, Term]:
    """The two losses share one mean over tokens: each weighs as much as its share of them."""

    def forced_weights(batch: Experience) -> jax.Array:
        if batch.forced is None:  # experience from a maker of the user's own
            return jnp.zeros(batch.mask.shape)
        return batch.forced / jnp.maximum(batch.forced.sum() + batch.mask.sum(), 1)

    found = {"mixer": Term(lambda now, _: -now.raw_logprobs, coef, forced_weights)}
    if (policy := method.terms.get("policy")) is None:
        return found

    def loss_alone(now: Forward, batch: Experience) -> Any:
        result = policy.fn(now, batch)
        return result[0] if isinstance(result, tuple) else result

    def weights(batch: Experience) -> jax.Array:
        return policy.weights(batch) * (1 - forced_weights(batch).sum())

    # The second only logs, so that metrics such as `clip_fraction` stay means over the policy's own tokens.
    return found | {
        "policy": Term(loss_alone, policy.coef, weights),
        "unmixed_policy_loss": dataclasses.replace(policy, coef=0),
    }
