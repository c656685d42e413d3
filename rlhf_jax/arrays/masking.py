"""Statistics over the entries where a mask is true."""

import jax
import jax.numpy as jnp


def select(mask: jax.Array, x: jax.Array) -> jax.Array:
    """Zeroes x outside the mask. Unlike multiplying by the mask, this also removes an inf or NaN there."""
    return jnp.where(mask, x, 0)


def masked_mean(x: jax.Array, mask: jax.Array, axis: int | None = None) -> jax.Array:
    """Returns the mean where the mask, which may be broadcast, is true. An empty mean is 0."""
    kept = select(mask, x)
    return kept.sum(axis) / jnp.maximum(jnp.broadcast_to(mask, kept.shape).sum(axis), 1)


def masked_variance(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns the variance where the mask is true, dividing by n - 1; 0 for fewer than two entries."""
    return (select(mask, x - masked_mean(x, mask)) ** 2).sum() / jnp.maximum(jnp.sum(mask) - 1, 1)
