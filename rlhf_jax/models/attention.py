"""Attention of G responses over their own tokens and over one shared copy of their prompt."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# Finite, so that a padding token, which may see nothing at all, gets no NaN.
HIDDEN = -1e30


class KeyValues(NamedTuple):
    """Each [B, G, heads, S, head_dim]. A prompt's have G = 1."""

    keys: jax.Array
    values: jax.Array

    def write(self, new: "KeyValues", index: jax.Array | int) -> "KeyValues":
        return jax.tree.map(lambda old, x: jax.lax.dynamic_update_slice_in_dim(old, x, index, 3), self, new)


class Span(NamedTuple):
    """Where T queries and the keys they may read stand. Positions count real tokens; -1 marks padding."""

    queries: jax.Array  # [B, T]
    keys: jax.Array  # [B, S], the sequence's own
    memory: jax.Array | None = None  # [B, P], the prompt's
    index: jax.Array | int = 0  # the cache slot of the first query


def positions_of(mask: jax.Array) -> jax.Array:
    """[..., T] mask, padded on either side -> positions."""
    return jnp.where(mask, jnp.cumsum(mask, axis=-1) - 1, -1)


def attend(
    query: jax.Array, own: KeyValues, memory: KeyValues | None, span: Span, *, causal: bool
) -> jax.Array:
    """softmax(q k) v over the memory's keys and the own ones together. [B, G, H, T, d] in and out.

    The two parts are multiplied apart and only their scores are joined, so the prompt's keys and values are
    never repeated for the G responses.
    """
    batch, group, heads, length, size = query.shape
    kv_heads = own.keys.shape[2]
    q = query.reshape(batch, group, kv_heads, heads // kv_heads, length, size)

    def scores(formula: str, keys: jax.Array, positions: jax.Array) -> jax.Array:
        visible = positions[:, None, :] >= 0
        if causal:
            visible &= positions[:, None, :] <= span.queries[:, :, None]
        logits = jnp.einsum(formula, q, keys, preferred_element_type=jnp.float32)
        return jnp.where(visible[:, None, None, None], logits, HIDDEN)

    logits = scores("bgkrtd,bgksd->bgkrts", own.keys, span.keys)
    if memory is not None and span.memory is not None:
        logits = jnp.concatenate([logits, scores("bgkrtd,bksd->bgkrts", memory.keys[:, 0], span.memory)], -1)
    weights = jax.nn.softmax(logits, axis=-1).astype(query.dtype)
    split = own.keys.shape[3]
    y = jnp.einsum("bgkrts,bgksd->bgkrtd", weights[..., :split], own.values)
    if memory is not None:
        y += jnp.einsum("bgkrts,bksd->bgkrtd", weights[..., split:], memory.values[:, 0])
    return y.reshape(query.shape)
