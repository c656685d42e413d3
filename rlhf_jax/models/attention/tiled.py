"""Flash attention (Dao et al. 2022) in plain JAX, for any device, dtype and model.

It treats all of a device's packed tokens as one long row, and holds the scores of one tile at a time.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rlhf_jax.arrays.packing import Packing
from rlhf_jax.models.attention import plain
from rlhf_jax.models.attention.plain import MASKED, AttentionMetadata, KeyValues, Segments
from rlhf_jax.models.matmul import einsum
from rlhf_jax.parallel import sharding

# Queries or keys per tile. With smaller tiles, the loop's overhead dominates. An accelerator needs larger
# ones to be kept busy, and a GPU waits for the host after each.
TILE, ACCELERATOR_TILE = 128, 512
NEVER = 2**30  # larger than any position or sequence id


class Tiles(NamedTuple):
    """The block layout of tiled attention, with the (query block, key block) pairs to compute."""

    queries: Segments  # [query blocks, tile size x query heads per KV head]
    keys: Segments  # [key blocks, tile size]
    pairs: jax.Array  # [max pairs, 2], the indices of a query block and a key block
    needed: jax.Array  # the number of valid entries at the start of `pairs`


class Options(NamedTuple):
    causal: bool
    window: int | None
    cap: float | None


class ExtraScores(NamedTuple):
    """The scores that are parameters, and not products of queries and keys."""

    bias: jax.Array | None  # as `AttentionMetadata.bias_by_offset`
    sinks: jax.Array | None  # [KV heads, 1, queries of a tile]


def worth_tiling(metadata: AttentionMetadata) -> bool:
    """Returns False for a decoding step, and for rows so short that plain attention is fast and small."""
    length = metadata.key_positions.shape[1]
    if metadata.decode_batch is not None or not length:
        return False
    if metadata.prompt_positions is None:
        return length > 2 * TILE
    if sharding.platform() == "cpu":
        return length > TILE
    return metadata.prompt_positions.shape[1] + length > 2 * TILE


def as_one_row(metadata: AttentionMetadata) -> AttentionMetadata:
    """Describes a device's packed prompts and responses as one long sequence, with segment ids."""
    ids = _packed_ids(metadata)
    if metadata.prompt:
        ids = jax.tree.map(metadata.join, _packed_ids(metadata.prompt), ids)
    segments = Segments(*(x[:, 0] - 1 for x in ids))
    devices, size = segments.position.shape
    return AttentionMetadata(
        segments.position,
        segments.position,
        metadata.prompt_positions,
        bias_by_offset=metadata.bias_by_offset,
        packing=Packing((devices, 1, size), devices, size),
        segments=segments,
        sinks=metadata.sinks,
    )


def _packed_ids(metadata: AttentionMetadata) -> Segments:
    """Returns the packed tokens' `Segments` plus 1, since packing fills with 0."""
    batch, group, length = metadata.packing.shape
    segments, real = _prompt_segments(metadata.key_positions), metadata.key_positions[:, None] >= 0
    if metadata.prompt_positions is not None:
        segments = segments._replace(sequence=batch + jnp.arange(batch * group).reshape(batch, group, 1))
    if metadata.lengths is not None:
        real &= jnp.arange(length) < metadata.lengths[..., None]
    real = jnp.broadcast_to(real, metadata.packing.shape)
    return Segments(*(metadata.packing.pack(jnp.where(real, x + 1, 0)) for x in segments))


def _prompt_segments(positions: jax.Array) -> Segments:
    """Builds the `Segments` [B, 1, P] of prompts from their positions [B, P]."""
    prompt_id = jnp.where(positions < 0, -1, jnp.arange(len(positions))[:, None])[:, None]
    return Segments(positions[:, None], prompt_id, prompt_id)


def attend(
    query: jax.Array, kv: KeyValues | None, prompt_kv: KeyValues | None, metadata: AttentionMetadata
) -> jax.Array:
    """Computes the same as `plain.attend`. `metadata` comes from `as_one_row`.

    A loop visits only the tiles in which a query may attend to a key, and the backward pass recomputes their
    scores. Tokens are a tile's last axis, because head_dim is too short for XLA's CPU backend to vectorize.
    `prompt_kv` is not packed, and has one row per prompt.
    """
    parts, segments = [], [metadata.segments]
    if prompt_kv is not None:
        parts.append(prompt_kv)
        segments.append(_prompt_segments(metadata.prompt_positions))
    if kv is not None:
        parts.append(kv)
        segments.append(metadata.segments)
    # The extra scores get a row axis, so that they are sharded like the queries.
    extra = ExtraScores(None if kv is None else metadata.bias_by_offset, metadata.sinks)
    extra = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(query), 1, *x.shape)), extra)
    on_device = functools.partial(_on_device, Options(metadata.causal, metadata.window, metadata.cap))
    return plain.on_each_device(on_device, [query, parts, extra], [segments])


def _on_device(
    options: Options, query: jax.Array, parts: list[KeyValues], extra: ExtraScores, segments: list[Segments]
) -> jax.Array:
    """`segments` describe the queries, and then each of `parts`."""
    bias, sinks = jax.tree.map(lambda x: x[0, 0], extra)
    (rows, _, heads, length, width), kv_heads = query.shape, parts[0].keys.shape[2]
    tile = TILE if sharding.platform() == "cpu" else ACCELERATOR_TILE

    def blocks(x: jax.Array, fill: int = 0) -> jax.Array:
        x = jnp.pad(x, [(0, -len(x) % tile)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)
        return x.reshape(-1, tile, *x.shape[1:])

    def tokens_last(x: jax.Array) -> jax.Array:
        """Reshapes x to [blocks, KV heads, head_dim, tokens].

        Query heads that share a KV head are concatenated along the token axis.
        """
        x = blocks(x.swapaxes(2, 3).reshape(-1, kv_heads, x.shape[2] // kv_heads, width))
        return jax.lax.collapse(x.transpose(0, 2, 4, 3, 1), 3)

    queries, *key_parts = jax.tree.map(lambda x: blocks(x.ravel(), -1), segments)
    keys = jax.tree.map(lambda *x: jnp.concatenate(x), *key_parts)
    q, k, v = (jnp.concatenate(list(map(tokens_last, x))) for x in ([query], *zip(*parts, strict=True)))
    repeated = Segments(*(jnp.tile(x, heads // kv_heads) for x in queries))
    tiles = Tiles(repeated, keys, *_visible_tiles(queries, keys, options))
    sinks = None if sinks is None else sinks.reshape(kv_heads, 1, -1).repeat(tile, -1)
    y = _attention(options, q, k, v, ExtraScores(bias, sinks), tiles)
    y = y.reshape(*y.shape[:3], -1, tile).transpose(0, 4, 1, 3, 2).reshape(-1, heads, width)
    return y[: rows * length].reshape(rows, 1, length, heads, width).swapaxes(2, 3)


def _visible_tiles(queries: Segments, keys: Segments, options: Options) -> tuple[jax.Array, jax.Array]:
    """Returns the (query block, key block) pairs that attention must compute, and their count.

    Only each block's range of sequence ids and positions is checked, so some returned pairs may turn out to
    be fully masked.
    """

    def lowest(x: jax.Array) -> jax.Array:
        return jnp.where(x < 0, NEVER, x).min(-1)

    def among_keys(x: jax.Array) -> jax.Array:
        return (lowest(x)[:, None] <= keys.sequence.max(-1)) & (lowest(keys.sequence) <= x.max(-1)[:, None])

    needed = among_keys(queries.sequence) | among_keys(queries.prompt)
    if options.causal:
        needed = jnp.tril(needed, needed.shape[1] - len(needed))
    if options.window:
        needed &= lowest(queries.position)[:, None] - keys.position.max(-1) < options.window
    return jnp.argwhere(needed, size=needed.size), needed.sum()


def _tile_mask(tiles: Tiles, n: jax.Array, options: Options) -> jax.Array:
    """Returns the attention mask [keys, queries] of the n-th (query block, key block) pair."""
    query = Segments(*(x[tiles.pairs[n, 0]] for x in tiles.queries))
    key = Segments(*(x[tiles.pairs[n, 1], :, None] for x in tiles.keys))
    distance = query.position - key.position
    distance = distance if options.causal else abs(distance)
    mask = ((key.sequence == query.sequence) | (key.sequence == query.prompt)) & (distance >= 0)
    return mask & (distance < options.window) if options.window else mask


def _tile_bias(tiles: Tiles, n: jax.Array, by_offset: jax.Array) -> jax.Array:
    """Returns the bias [H, keys, queries] of the n-th (query block, key block) pair.

    The bias is constant along each diagonal. Repeating the diagonals' values, and cutting them into rows
    that are one shorter, shifts each row by one. A gather would have a slow scatter as its gradient.
    """
    (i, j), size, limit = tiles.pairs[n], tiles.keys.position.shape[1], by_offset.shape[1] // 2
    offsets = (j - i) * size - jnp.arange(1 - size, size + 1)
    diagonals = by_offset[:, jnp.clip(offsets, -limit, limit) + limit]
    return jnp.tile(diagonals, size)[:, :-size].reshape(len(by_offset), size, -1)[:, :, size - 1 :]


def _tile_matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return einsum("hik,hkj->hij", a, b.astype(a.dtype), jnp.float32)


def _put(arrays: list[jax.Array], blocks: list[jax.Array], places: list[jax.Array]) -> list[jax.Array]:
    return [jax.lax.dynamic_update_index_in_dim(*x, 0) for x in zip(arrays, blocks, places, strict=True)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(
    options: Options, q: jax.Array, k: jax.Array, v: jax.Array, extra: ExtraScores, tiles: Tiles
) -> jax.Array:
    return _forward(options, q, k, v, extra, tiles)[0]


def _forward(
    options: Options, q: jax.Array, k: jax.Array, v: jax.Array, extra: ExtraScores, tiles: Tiles
) -> tuple:
    bias, sinks = extra

    def add(n: jax.Array, accumulated: list[jax.Array]) -> list[jax.Array]:
        i, j = tiles.pairs[n]
        y, peak, mass = (x[i] for x in accumulated)
        scores = _tile_matmul(key_rows[j], q[i])
        scores = plain.capped(scores if bias is None else scores + _tile_bias(tiles, n, bias), options.cap)
        scores = jnp.where(_tile_mask(tiles, n, options), scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(1, keepdims=True))
        p, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        y = rescale * y + _tile_matmul(v[j], p)
        mass = rescale * mass + p.sum(1, keepdims=True)
        return _put(accumulated, [y, new_peak, mass], [i] * 3)

    key_rows, zeros = k.mT, jnp.zeros_like(q, jnp.float32)
    # The running output, maximum score and softmax denominator. Starting the denominator at 1 avoids a
    # division by zero in blocks that the loop never visits. A sink is a first key, whose value is 0.
    start = [zeros, zeros[:, :, :1] + (MASKED if sinks is None else sinks), zeros[:, :, :1] + 1]
    y, peak, mass = jax.lax.fori_loop(0, tiles.needed, add, start)
    y = (y / mass).astype(q.dtype)
    return y, (q, k, v, extra, tiles, y, peak + jnp.log(mass))


def _backward(options: Options, saved: tuple, dy: jax.Array) -> tuple:
    q, k, v, (bias, sinks), tiles, y, lse = saved
    expected, cap = (y.astype(jnp.float32) * dy).sum(2, keepdims=True), options.cap

    def add(n: jax.Array, accumulated: tuple) -> tuple:
        (i, j), (sums, dbias) = tiles.pairs[n], accumulated
        scores = _tile_matmul(key_rows[j], q[i])
        if bias is not None:
            tile_bias, bias_vjp = jax.vjp(functools.partial(_tile_bias, tiles, n), bias)
            scores += tile_bias
        scores = plain.capped(scores, cap)
        p = jnp.exp(jnp.where(_tile_mask(tiles, n, options), scores - lse[i], MASKED))
        ds = p * (_tile_matmul(value_rows[j], dy[i]) - expected[i])
        ds = ds if cap is None else ds * (1 - (scores / cap) ** 2)
        dq, dk, dv = _tile_matmul(k[j], ds), _tile_matmul(q[i], ds.mT), _tile_matmul(dy[i], p.mT)
        sums = _put(sums, [sums[0][i] + dq, sums[1][j] + dk, sums[2][j] + dv], [i, j, j])
        return sums, None if bias is None else dbias + bias_vjp(ds)[0]

    # Transpose once, outside the loop, because a CPU matmul is slow with a transposed left operand.
    key_rows, value_rows = k.mT, v.mT
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), ([q, k, v], bias))
    sums, dbias = jax.lax.fori_loop(0, tiles.needed, add, zeros)
    dsinks = None if sinks is None else -(jnp.exp(sinks - lse) * expected).sum(0)
    return *(x.astype(q.dtype) for x in sums), ExtraScores(dbias, dsinks), None


_attention.defvjp(_forward, _backward)
