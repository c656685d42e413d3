"""Rules that move the KL coefficient towards a target, once a rollout.

Both use the error e = clip(kl / target - 1, -0.2, 0.2). They read different KLs, so a target for one does
not suit the other.
"""

import jax
import jax.numpy as jnp

__all__ = ["fixed_gain", "horizon"]


def horizon(
    coef: jax.Array, kl: jax.Array, *, target: float | None, sequences: int, horizon: int
) -> jax.Array:
    """coef * (1 + e * sequences / horizon) (Ziegler et al. 2019). `kl` is the mean sum a sequence."""
    return coef * (1 + _error(kl, target) * sequences / horizon)


def fixed_gain(coef: jax.Array, kl: jax.Array, *, target: float | None) -> jax.Array:
    """coef * (1 + 0.1 e) (RL4LMs). `kl` is the mean a token."""
    return coef * (1 + 0.1 * _error(kl, target))


def _error(kl: jax.Array, target: float | None) -> jax.Array | float:
    return 0.0 if target is None else jnp.clip(kl / target - 1, -0.2, 0.2)
