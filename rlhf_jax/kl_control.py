"""The KL penalty, and the rules that move its coefficient towards a target once a rollout.

Both rules use the error e = clip(kl / target - 1, -0.2, 0.2). They read different KLs, so a target for
one does not suit the other.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from rlhf_jax.logprobs import k1
from rlhf_jax.masking import masked_mean, select


@dataclass(frozen=True)
class KLPenalty:
    coef: float = 0.05  # at the start; the running value is part of the training state
    estimator: Callable[[jax.Array, jax.Array], jax.Array] = k1  # (logprobs, ref_logprobs) -> KL a token
    controller: str = "fixed"  # or "horizon" or "fixed_gain"
    target: float | None = None
    horizon: int = 10_000

    def adapt(self, coef: jax.Array, kl: jax.Array, mask: jax.Array) -> jax.Array:
        """The next coefficient, given a rollout's k1 at each token, [B, G, R]."""
        if self.controller == "fixed" or self.target is None:
            return coef
        if self.controller == "horizon":
            sums = select(mask, kl).sum(-1)
            return horizon(coef, sums.mean(), target=self.target, sequences=sums.size, horizon=self.horizon)
        return fixed_gain(coef, masked_mean(kl, mask), target=self.target)


def horizon(coef: jax.Array, kl: jax.Array, *, target: float, sequences: int, horizon: int) -> jax.Array:
    """coef * (1 + e * sequences / horizon) (Ziegler et al. 2019). `kl` is the mean sum a sequence."""
    return coef * (1 + _error(kl, target) * sequences / horizon)


def fixed_gain(coef: jax.Array, kl: jax.Array, *, target: float) -> jax.Array:
    """coef * (1 + 0.1 e) (RL4LMs). `kl` is the mean a token."""
    return coef * (1 + 0.1 * _error(kl, target))


def _error(kl: jax.Array, target: float) -> jax.Array:
    return jnp.clip(kl / target - 1, -0.2, 0.2)
