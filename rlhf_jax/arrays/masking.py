"""Selections and statistics over the entries where a mask is true."""

from typing import TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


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


def varies(x: jax.Array, mask: jax.Array, axis: int | None = None) -> jax.Array:
    """Returns True if x has at least two different values where the mask is true."""
    return jnp.where(mask, x, -jnp.inf).max(axis) > jnp.where(mask, x, jnp.inf).min(axis)


def tree_where(condition: jax.Array, if_true: T, if_false: T) -> T:
    """Applies `jnp.where` to each leaf of two trees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def all_finite(tree: object) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]))
