"""Token positions from masks, rotary embeddings and buckets of relative distance."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.models.architecture import Relative, Rotary
from rlhf_jax.parallel import sharding


def positions_of(mask: jax.Array) -> jax.Array:
    """Returns position ids for a [..., T] mask padded on either side. Padding gets -1 and is not counted."""
    return jnp.where(mask, jnp.cumsum(mask, axis=-1) - 1, -1)


def by_response(positions: jax.Array) -> jax.Array:
    """Reshapes [B, T] positions, which a group shares, to [B, 1, T]. Leaves [B, G, T] unchanged."""
    return positions[:, None] if positions.ndim == 2 else positions


def rotate(x: jax.Array, positions: jax.Array, rotary: Rotary) -> jax.Array:
    """Applies the rotary embedding (Su et al. 2021) to x [B, G, H, T, d], computing in float32."""
    pairs = len(rotary.frequencies)
    angles = by_response(positions)[:, :, None, :, None] * np.array(rotary.frequencies, np.float32)
    cos, sin = (_computed_once(rotary.amplitude * fn(angles)) for fn in (jnp.cos, jnp.sin))
    a, b, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x.dtype)


def _computed_once(x: jax.Array) -> jax.Array:
    """Returns x / 1 on a CPU, where XLA recomputes a sine for every head and layer, but never a quotient."""
    return x / jax.lax.optimization_barrier(jnp.ones_like(x)) if sharding.platform() == "cpu" else x


def bucket(offsets: jax.Array, relative: Relative, *, causal: bool) -> jax.Array:
    """Maps offsets (key position - query position) to rows of the relative position bias table.

    In each direction, half of the buckets hold one distance each, and the rest widen up to `max_distance`.
    Bucket edges are computed on the host, because distances such as 16 lie exactly on an edge, where a
    device's logarithm may round down.
    """
    count = relative.buckets if causal else relative.buckets // 2
    exact, limit = count // 2, relative.max_distance
    far = np.log(np.arange(exact, limit + 1) / exact) / math.log(limit / exact) * (count - exact)
    of_distance = np.concatenate([np.arange(exact), np.minimum(exact + (far + 1e-9).astype(int), count - 1)])
    buckets = jnp.asarray(of_distance)[jnp.minimum(jnp.abs(offsets), limit)]
    return buckets if causal else buckets + count * (offsets > 0)
