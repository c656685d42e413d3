"""Causal attention in tiles (Dao et al. 2022), in plain JAX, for devices without a fused kernel.

A loop visits only the tiles in which some query sees some key, and the backward pass computes their scores
again. So masked and padded tiles cost nothing, and memory grows linearly with length.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rlhf_jax.models.attention import (
    MASKED,
    KeyValues,
    Partial,
    Span,
    attend,
    capped,
    on_each_device,
    visible,
)
from rlhf_jax.models.products import einsum

TILE = 128  # the most queries or keys in a tile. With smaller ones, the loop's own cost dominates


class Tiles(NamedTuple):
    """Blocks of queries and of keys, and the pairs of them that have something to compute."""

    queries: jax.Array  # [query blocks, size], positions; -1 at padding
    keys: jax.Array  # [key blocks, size]
    pairs: jax.Array  # [most, 2], the numbers of a query block and a key block
    needed: jax.Array  # how many pairs to visit


def tiled(
    query: jax.Array, own: KeyValues, memory: KeyValues | None, span: Span, window: int | None
) -> jax.Array:
    """As `attention.attend`, for causal self-attention without a bias."""
    if query.shape[3] <= TILE:
        return attend(query, own, memory, span, causal=True, window=window)
    positions = [jnp.broadcast_to(span.keys[:, None], (*query.shape[:2], query.shape[3]))]
    if span.lengths is not None:
        positions = [jnp.where(jnp.arange(query.shape[3]) < span.lengths[..., None], positions[0], -1)]
    arrays = [query, *own]
    if memory is not None and span.memory is not None and span.memory.size:
        arrays, positions = [*arrays, *memory], [*positions, span.memory[:, None]]
    return on_each_device(
        functools.partial(_on_device, window=window, cap=span.cap), arrays, positions, head_axis=2
    )


def _on_device(
    arrays: list[jax.Array], positions: list[jax.Array], window: int | None, cap: float | None
) -> jax.Array:
    batch, group, heads, length, width = arrays[0].shape
    size = math.ceil(length / math.ceil(length / TILE) / 16) * 16

    def blocks(x: jax.Array, fill: int = 0) -> jax.Array:
        """[B, G, H, T, d] -> [B, G, blocks, H, size, d]."""
        x = jnp.pad(x, [(0, 0)] * 3 + [(0, -x.shape[3] % size), (0, 0)], constant_values=fill)
        return x.reshape(*x.shape[:3], -1, size, x.shape[4]).swapaxes(2, 3)

    def flat(parts: list[jax.Array]) -> jax.Array:
        return jnp.concatenate([jax.lax.collapse(x, 0, 3) for x in parts])

    places = [blocks(x[:, :, None, :, None], -1)[:, :, :, 0, :, 0] for x in positions]
    tiles = Tiles(flat(places[:1]), flat(places), *_pairs(places, window))
    q, k, v = (flat(list(map(blocks, x))) for x in (arrays[:1], arrays[1::2], arrays[2::2]))
    y = _attention(window, cap, q.reshape(len(q), k.shape[1], -1, width), k, v, tiles)
    y = y.reshape(batch, group, -1, heads, size, width).swapaxes(2, 3)
    return jax.lax.collapse(y, 3, 5)[:, :, :, :length]


def _pairs(places: list[jax.Array], window: int | None) -> tuple[jax.Array, jax.Array]:
    """`places` are the positions in the responses' blocks, [B, G, blocks, size], and then in the prompts'."""
    never = 2**30
    firsts, lasts = [jnp.where(x < 0, never, x).min(-1) for x in places], [x.max(-1) for x in places]
    numbers, needed, key_blocks, offset = [], [], [], 0
    for first, last in zip(firsts, lasts, strict=True):
        seen = first[:, :, None] <= lasts[0][..., None]
        needed.append(seen & (firsts[0][..., None] - last[:, :, None] < window) if window else seen)
        numbers.append(offset + jnp.arange(first.size).reshape(first.shape))
        key_blocks.append(jnp.broadcast_to(numbers[-1][:, :, None], seen.shape))
        offset += first.size
    wanted = jnp.concatenate(needed, -1).ravel()
    pairs = jnp.stack(jnp.broadcast_arrays(numbers[0][..., None], jnp.concatenate(key_blocks, -1)), -1)
    return pairs.reshape(-1, 2)[jnp.argsort(~wanted)], wanted.sum()


def _seen(tiles: Tiles, i: jax.Array, j: jax.Array, window: int | None, repeats: int) -> jax.Array:
    """[queries, keys]. The query heads that share keys follow each other as if they were more tokens."""
    queries, keys = jnp.tile(tiles.queries[i], repeats), tiles.keys[j]
    return visible(queries[None], keys[None], causal=True, window=window)[0, 0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(
    window: int | None, cap: float | None, q: jax.Array, k: jax.Array, v: jax.Array, tiles: Tiles
) -> jax.Array:
    return _forward(window, cap, q, k, v, tiles)[0]


def _forward(
    window: int | None, cap: float | None, q: jax.Array, k: jax.Array, v: jax.Array, tiles: Tiles
) -> tuple:
    def add(n: jax.Array, found: Partial) -> Partial:
        i, j = tiles.pairs[n]
        seen = _seen(tiles, i, j, window, q.shape[2] // k.shape[2])
        scores = jnp.where(seen, capped(einsum("hqd,hkd->hqk", q[i], k[j], jnp.float32), cap), MASKED)
        new = Partial.of(scores, lambda p: einsum("hqk,hkd->hqd", p.astype(v.dtype), v[j], jnp.float32))
        new = new.merged(jax.tree.map(lambda x: x[i], found))
        return jax.tree.map(lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, i, 0), found, new)

    y, total = jax.lax.fori_loop(0, tiles.needed, add, Partial.empty(q.shape))
    return (y := y.astype(q.dtype)), (q, k, v, tiles, y, total)


def _backward(window: int | None, cap: float | None, saved: tuple, dy: jax.Array) -> tuple:
    q, k, v, tiles, y, total = saved
    expected = (y.astype(jnp.float32) * dy).sum(-1)

    def add(n: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        """The scores are [keys, queries] here, since a CPU is slow to sum over a left operand's rows."""
        i, j = tiles.pairs[n]
        scores = capped(einsum("hkd,hqd->hkq", k[j], q[i], jnp.float32), cap)
        seen = _seen(tiles, i, j, window, q.shape[2] // k.shape[2]).T
        p = jnp.where(seen, jnp.exp(scores - total[i][:, None]), 0)
        ds = p * (einsum("hkd,hqd->hkq", v[j], dy[i], jnp.float32) - expected[i][:, None])
        ds = (ds if cap is None else ds * (1 - (scores / cap) ** 2)).astype(q.dtype)
        parts = (
            einsum("hdk,hkq->hdq", keys_transposed[j], ds, jnp.float32),
            einsum("hkq,hqd->hkd", ds, q[i], jnp.float32),
            einsum("hkq,hqd->hkd", p.astype(q.dtype), dy[i], jnp.float32),
        )
        write = jax.lax.dynamic_update_index_in_dim
        return [write(x, x[at] + part, at, 0) for x, part, at in zip(sums, parts, (i, j, j), strict=True)]

    keys_transposed = k.swapaxes(2, 3)
    zeros = [jnp.zeros_like(x, jnp.float32) for x in (q.swapaxes(2, 3), k, v)]
    dq, dk, dv = (x.astype(q.dtype) for x in jax.lax.fori_loop(0, tiles.needed, add, zeros))
    return dq.swapaxes(2, 3), dk, dv, None


_attention.defvjp(_forward, _backward)
