"""Tiled causal attention (Dao et al. 2022) in plain JAX, for devices without a fused kernel.

A device's packed tokens form one row. A loop visits only the tiles in which a query may attend to a key, and
the backward pass recomputes their scores, so memory grows linearly with length.

Tokens are the last axis of a tile, because XLA's CPU backend does not vectorize one as short as head_dim.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rlhf_jax.arrays.packing import Packing
from rlhf_jax.models.attention import MASKED, KeyValues, Span, capped, on_each_device
from rlhf_jax.models.products import einsum

TILE = 128  # queries or keys per tile. With fewer, the loop's overhead dominates
NEVER = 2**30


class Tokens(NamedTuple):
    """The per-token ids from which the attention mask is built. All three are -1 at padding."""

    position: jax.Array
    sequence: jax.Array  # id of the token's sequence. Prompts precede responses, as in the packed row
    prompt: jax.Array  # id of the token's prompt


class Tiles(NamedTuple):
    """Blocks of queries and of keys, and the pairs of blocks that are not fully masked."""

    queries: Tokens  # [query blocks, TILE x the query heads that share keys]
    keys: Tokens  # [key blocks, TILE]
    pairs: jax.Array  # [max pairs, 2], the indices of a query block and a key block
    needed: jax.Array  # how many pairs to visit


def worthwhile(span: Span) -> bool:
    """Returns True if tiling beats plain attention. Prompts have less padding, so they must be longer."""
    return span.keys.shape[1] > (2 * TILE if span.memory is None else TILE)


def one_row(span: Span) -> Span:
    """Returns the attention metadata for each device's packed tokens, prompts included, as a single row."""
    parts = [_packed_tokens(x) for x in (span.prompt, span) if x is not None]
    tokens = jax.tree.map(lambda *x: jnp.concatenate(x, 1), *parts)
    devices, size = tokens.position.shape
    packing = Packing((devices, 1, size), devices, size)
    return Span(tokens.position, tokens.position, span.memory, packing=packing, tokens=tokens)


def _packed_tokens(span: Span) -> Tokens:
    batch, group, length = span.packing.shape
    tokens, real = _of_prompts(span.keys), span.keys[:, None] >= 0
    if span.memory is not None:
        tokens = tokens._replace(sequence=batch + jnp.arange(batch * group).reshape(batch, group, 1))
    if span.lengths is not None:
        real &= jnp.arange(length) < span.lengths[..., None]
    real = jnp.broadcast_to(real, span.packing.shape)
    return Tokens(*(span.packing.pack(jnp.where(real, x + 1, 0))[:, 0] - 1 for x in tokens))


def _of_prompts(positions: jax.Array) -> Tokens:
    """Builds the `Tokens` [B, 1, P] of prompts from their positions [B, P]."""
    prompt_id = jnp.where(positions < 0, -1, jnp.arange(len(positions))[:, None])[:, None]
    return Tokens(positions[:, None], prompt_id, prompt_id)


def tiled(
    query: jax.Array, own: KeyValues, memory: KeyValues | None, span: Span, window: int | None
) -> jax.Array:
    """Runs causal self-attention without a bias on a span from `one_row`. `memory` has a row per prompt."""
    arrays, tokens = [query, *own], [span.tokens]
    if memory is not None and span.memory is not None and span.memory.size:
        arrays, tokens = [query, *memory, *own], [_of_prompts(span.memory), span.tokens]
    on_device = functools.partial(_on_device, window=window, cap=span.cap)
    return on_each_device(on_device, arrays, tokens, head_axis=2)


def _on_device(
    arrays: list[jax.Array], tokens: list[Tokens], window: int | None, cap: float | None
) -> jax.Array:
    (rows, _, heads, length, width), kv_heads = arrays[0].shape, arrays[1].shape[2]

    def blocks(x: jax.Array, fill: int = 0) -> jax.Array:
        x = jnp.pad(x, [(0, -len(x) % TILE)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)
        return x.reshape(-1, TILE, *x.shape[1:])

    def tokens_last(x: jax.Array) -> jax.Array:
        """Reshapes to [blocks, KV heads, d, tokens]. Query heads that share keys count as more tokens."""
        x = blocks(x.swapaxes(2, 3).reshape(-1, kv_heads, x.shape[2] // kv_heads, width))
        return jax.lax.collapse(x.transpose(0, 2, 4, 3, 1), 3)

    tokens = jax.tree.map(lambda x: blocks(x.ravel(), -1), tokens)
    queries, keys = tokens[-1], jax.tree.map(lambda *x: jnp.concatenate(x), *tokens)
    q, k, v = (jnp.concatenate(list(map(tokens_last, x))) for x in (arrays[:1], arrays[1::2], arrays[2::2]))
    repeated = Tokens(*(jnp.tile(x, heads // kv_heads) for x in queries))
    y = _attention(window, cap, q, k, v, Tiles(repeated, keys, *_pairs(queries, keys, window)))
    y = y.reshape(*y.shape[:3], -1, TILE).transpose(0, 4, 1, 3, 2).reshape(-1, heads, width)
    return y[: rows * length].reshape(rows, 1, length, heads, width).swapaxes(2, 3)


def _pairs(queries: Tokens, keys: Tokens, window: int | None) -> tuple[jax.Array, jax.Array]:
    """Returns the block pairs to visit and their count. Compares id ranges, so some may be fully masked."""

    def lowest(x: jax.Array) -> jax.Array:
        return jnp.where(x < 0, NEVER, x).min(-1)

    def among_keys(x: jax.Array) -> jax.Array:
        return (lowest(x)[:, None] <= keys.sequence.max(-1)) & (lowest(keys.sequence) <= x.max(-1)[:, None])

    wanted = among_keys(queries.sequence) | among_keys(queries.prompt)
    wanted = jnp.tril(wanted, wanted.shape[1] - len(wanted))
    if window:
        wanted &= lowest(queries.position)[:, None] - keys.position.max(-1) < window
    return jnp.argwhere(wanted, size=wanted.size), wanted.sum()


def _seen(tiles: Tiles, n: jax.Array, window: int | None) -> jax.Array:
    """Returns the attention mask [keys, queries] of block pair n."""
    query = Tokens(*(x[tiles.pairs[n, 0]] for x in tiles.queries))
    key = Tokens(*(x[tiles.pairs[n, 1], :, None] for x in tiles.keys))
    distance = query.position - key.position
    seen = ((key.sequence == query.sequence) | (key.sequence == query.prompt)) & (distance >= 0)
    return seen & (distance < window) if window else seen


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return einsum("hik,hkj->hij", a, b.astype(a.dtype), jnp.float32)


def _put(arrays: list[jax.Array], blocks: list[jax.Array], places: list[jax.Array]) -> list[jax.Array]:
    return [jax.lax.dynamic_update_index_in_dim(*x, 0) for x in zip(arrays, blocks, places, strict=True)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(
    window: int | None, cap: float | None, q: jax.Array, k: jax.Array, v: jax.Array, tiles: Tiles
) -> jax.Array:
    return _forward(window, cap, q, k, v, tiles)[0]


def _forward(
    window: int | None, cap: float | None, q: jax.Array, k: jax.Array, v: jax.Array, tiles: Tiles
) -> tuple:
    def add(n: jax.Array, found: list[jax.Array]) -> list[jax.Array]:
        i, j = tiles.pairs[n]
        y, peak, mass = (x[i] for x in found)
        scores = capped(_product(key_rows[j], q[i]), cap)
        scores = jnp.where(_seen(tiles, n, window), scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(1, keepdims=True))
        p, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        y, mass = rescale * y + _product(v[j], p), rescale * mass + p.sum(1, keepdims=True)
        return _put(found, [y, new_peak, mass], [i] * 3)

    key_rows, zeros = k.mT, jnp.zeros_like(q, jnp.float32)
    start = [zeros, zeros[:, :, :1] + MASKED, zeros[:, :, :1] + 1]  # the 1 avoids 0 / 0 in unvisited blocks
    y, peak, mass = jax.lax.fori_loop(0, tiles.needed, add, start)
    return (y := (y / mass).astype(q.dtype)), (q, k, v, tiles, y, peak + jnp.log(mass))


def _backward(window: int | None, cap: float | None, saved: tuple, dy: jax.Array) -> tuple:
    q, k, v, tiles, y, total = saved
    expected = (y.astype(jnp.float32) * dy).sum(2, keepdims=True)

    def add(n: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        i, j = tiles.pairs[n]
        scores = capped(_product(key_rows[j], q[i]), cap)
        p = jnp.exp(jnp.where(_seen(tiles, n, window), scores - total[i], MASKED))
        ds = p * (_product(value_rows[j], dy[i]) - expected[i])
        ds = ds if cap is None else ds * (1 - (scores / cap) ** 2)
        dq, dk, dv = _product(k[j], ds), _product(q[i], ds.mT), _product(dy[i], p.mT)
        return _put(sums, [sums[0][i] + dq, sums[1][j] + dk, sums[2][j] + dv], [i, j, j])

    key_rows, value_rows = k.mT, v.mT  # outside the loop, as a CPU is slow with a transposed left operand
    zeros = [jnp.zeros_like(x, jnp.float32) for x in (q, k, v)]
    return *(x.astype(q.dtype) for x in jax.lax.fori_loop(0, tiles.needed, add, zeros)), None


_attention.defvjp(_forward, _backward)
