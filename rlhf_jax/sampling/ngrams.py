"""Finds the tokens that would repeat an n-gram. Histories are [..., L] token ids, left-padded with -1."""

import functools

import jax
import jax.numpy as jnp

PAD = -1


def begin(context: jax.Array, group: int, room: int) -> jax.Array:
    """Starts the histories, with padding for `room` more tokens. [B, P] -> [B, G, room + P]."""
    return jnp.pad(context, ((0, 0), (room, 0)), constant_values=PAD)[:, None].repeat(group, axis=1)


def append(history: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.concatenate([history[..., 1:], tokens[..., None]], -1)


def repeats(history: jax.Array, n: int, vocab_size: int) -> jax.Array:
    """Returns a mask [..., V] of the tokens that have already followed the history's last n - 1 tokens."""
    count = history.shape[-1] - n + 1  # number of n-grams
    if count < 1:
        return jnp.zeros((*history.shape[:-1], vocab_size), bool)
    same = (history[..., i : i + count] == history[..., count + i, None] for i in range(n - 1))
    matches = functools.reduce(jnp.logical_and, same, history[..., :count] != PAD)

    def mark(ids: jax.Array) -> jax.Array:
        return jnp.zeros(vocab_size, bool).at[ids].set(True, mode="drop")

    return jnp.vectorize(mark, signature="(n)->(v)")(jnp.where(matches, history[..., n - 1 :], vocab_size))
