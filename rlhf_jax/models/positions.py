"""Token positions from masks, rotary embeddings and buckets of relative distance."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays import sharding
from rlhf_jax.models.architecture import Relative, Rotary


def positions_of(mask: jax.Array) -> jax.Array:
    """[..., T] mask, padded on either side -> positions that count real tokens, and -1 at padding."""
    return jnp.where(mask, jnp.cumsum(mask, axis=-1) - 1, -1)


def by_response(positions: jax.Array) -> jax.Array:
    """[B, T], which a group shares, -> [B, 1, T]. [B, G, T] stays as it is."""
    return positions[:, None] if positions.ndim == 2 else positions


def rotate(x: jax.Array, positions: jax.Array, rotary: Rotary) -> jax.Array:
    """Rotary embedding (Su et al. 2021), in float32. [B, G, H, T, d] in and out."""
    pairs = len(rotary.frequencies)
    angles = by_response(positions)[:, :, None, :, None] * np.array(rotary.frequencies, np.float32)
    cos, sin = (_computed_once(rotary.amplitude * fn(angles)) for fn in (jnp.cos, jnp.sin))
    a, b, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x.dtype)


def _computed_once(x: jax.Array) -> jax.Array:
    """x. XLA's CPU backend would compute a sine again for every head and layer, but never a quotient."""
    return x / jax.lax.optimization_barrier(jnp.ones_like(x)) if sharding.platform() == "cpu" else x


def bucket(offsets: jax.Array, relative: Relative, *, causal: bool) -> jax.Array:
    """Key position - query position -> a row of the table of relative scores.

    Half of a direction's buckets hold one distance each, and the rest widen up to `max_distance`. The edges
    are found on the host: distances such as 16 are exactly on one, where a device's logarithm may round down.
    """
    count = relative.buckets if causal else relative.buckets // 2
    exact, limit = count // 2, relative.max_distance
    far = np.log(np.arange(exact, limit + 1) / exact) / math.log(limit / exact) * (count - exact)
    of_distance = np.concatenate([np.arange(exact), np.minimum(exact + (far + 1e-9).astype(int), count - 1)])
    buckets = jnp.asarray(of_distance)[jnp.minimum(jnp.abs(offsets), limit)]
    return buckets if causal else buckets + count * (offsets > 0)
