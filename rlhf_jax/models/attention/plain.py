"""Attention without a fused kernel, and the KV cache. Other kernels are checked against this one.

Each of a prompt's G responses attends to its own tokens, and to one shared copy of the prompt's KV cache.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from rlhf_jax.arrays.batch import PromptImages
from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.packing import DecodeBatch, Packing
from rlhf_jax.models.matmul import einsum
from rlhf_jax.parallel import sharding

MASKED = -1e30  # finite, so that a padding token, which may attend to nothing, gets no NaN
PAGE = 64  # tokens per page of the KV cache
Kernel = Callable[..., jax.Array]  # takes the arguments of `attend` or of `decode`


class KeyValues(NamedTuple):
    """Keys and values, each [B, G, heads, S, head_dim]. For a prompt, G = 1."""

    keys: jax.Array
    values: jax.Array


class Segments(NamedTuple):
    """Per-token ids from which the attention mask of many packed sequences is built. -1 marks padding."""

    position: jax.Array
    sequence: jax.Array  # id of the token's prompt or response; prompts are numbered before responses
    prompt: jax.Array  # sequence id of the prompt that the token is part of, or responds to


class AttentionMetadata(struct.PyTreeNode):
    """The positions and layout of T queries and their S keys.

    Padding has position -1, and does not advance the positions of later tokens.
    """

    query_positions: jax.Array  # [B, T], or [B, G, 1] in a decoding step
    key_positions: jax.Array  # [B, S]; excludes the keys of a separately cached prompt
    prompt_positions: Any = None  # [B, P], for the keys in the prompt's KV cache; None if there is no prompt
    # The attention bias, [H, T, S] or [B, G, H, 1, S]. It is not applied to the keys of a cached prompt.
    bias: jax.Array | None = None
    # The same bias as [H, 2 L + 1], for the offsets (key index - query index) from -L to L. Beyond them it is
    # constant. The tiled kernel reads only this form, so that `bias` is never computed.
    bias_by_offset: jax.Array | None = None
    lengths: jax.Array | None = None  # [B, G], response lengths; a kernel may skip the positions beyond them
    packing: Any = None  # the `Packing` that converts the query tokens between packed and padded form
    # The prompts' attention metadata. Set only if prompt and response tokens are packed into one input.
    prompt: "AttentionMetadata | None" = None
    joint: Any = None  # with `prompt`, the `Packing` that closes the gap between packed prompts and responses
    decode_batch: Any = None  # the `DecodeBatch` of a decoding step
    # The most tokens in any cached prompt. If it is set, a decoding step may skip the padding before them.
    longest_prompt: jax.Array | None = None
    segments: Segments | None = None  # set if several sequences are packed into one row
    # The attention layer sets the next three, which are static because kernels branch on them.
    causal: bool = struct.field(pytree_node=False, default=True)
    # The sliding window: a query attends only to keys fewer than `window` positions away.
    window: int | None = struct.field(pytree_node=False, default=None)
    cap: float | None = struct.field(pytree_node=False, default=None)  # soft cap on the scores
    sinks: jax.Array | None = None  # [H], a score that each head's softmax has besides those of the keys
    lookahead: jax.Array | None = None  # [B, T], how many later keys each query sees despite the causal mask

    @classmethod
    def of(cls, mask: jax.Array, capacity: int | None, images: PromptImages | None = None) -> Self:
        """Describes [B, T] sequences that attend only to their own tokens."""
        positions, packing = positions_of(mask), Packing.of(mask[:, None], capacity)
        lookahead = None if images is None or images.lookahead is None else images.lookahead[:, :-1]
        return cls(positions, positions, packing=packing, lookahead=lookahead)

    def visible(self, keys: jax.Array, lookahead: jax.Array | None = None) -> jax.Array:
        """Returns a mask [B, 1 or G, T, S], true where a query may attend to a key at positions [B, S]."""
        keys, window = keys[:, None, None], self.window
        distance = by_response(self.query_positions)[..., None] - keys
        mask = jnp.broadcast_to(keys >= 0, distance.shape)
        if self.causal:
            mask &= distance >= (0 if lookahead is None else -lookahead[:, None, :, None])
        return mask & ((distance if self.causal else abs(distance)) < window) if window else mask

    def with_sinks(self, sinks: jax.Array) -> Self:
        return self.replace(sinks=sinks, prompt=self.prompt and self.prompt.with_sinks(sinks))

    def join(self, prompt: jax.Array, response: jax.Array) -> jax.Array:
        """Puts packed prompt tokens and packed response tokens into one buffer."""
        return self.joint.pack(jnp.concatenate([prompt, response], 2))

    def split(self, x: jax.Array) -> list[jax.Array]:
        """Undoes `join`. If the input has no prompt tokens, the first part is empty."""
        x = self.joint.unpack(x) if self.prompt else x
        return jnp.split(x, [x.shape[2] - self.packing.size], 2)


class Partial(NamedTuple):
    """The float32 result of attention over a subset of the keys."""

    y: jax.Array  # [..., d]
    lse: jax.Array  # [...], the log-sum-exp of the scores; `MASKED` if no key is visible

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Partial":
        return cls(jnp.zeros(shape, jnp.float32), jnp.full(shape[:-1], MASKED, jnp.float32))

    @classmethod
    def of(cls, scores: jax.Array, mix: Callable[[jax.Array], jax.Array]) -> "Partial":
        """Computes attention from `scores`. `mix` maps the softmax weights to a weighted sum of values."""
        peak = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - peak)
        mass = weights.sum(-1, keepdims=True)
        # Normalise the weights before the bfloat16 matmul with the values. Otherwise the softmax's gradient
        # is the difference of two nearly equal, rounded terms, and loses precision.
        return cls(mix(weights / mass).astype(jnp.float32), (peak + jnp.log(mass))[..., 0])

    def merged(self, other: "Partial") -> "Partial":
        """Combines two partial results into attention over both sets of keys."""
        share = jax.nn.sigmoid(self.lse - other.lse)[..., None]
        return Partial(share * self.y + (1 - share) * other.y, jnp.logaddexp(self.lse, other.lse))

    def finished(self, sinks: jax.Array | None) -> jax.Array:
        """Returns the attention output [..., H, T, d], less the share of the softmax that any sinks take."""
        return self.y if sinks is None else self.y * jax.nn.sigmoid(self.lse - sinks[:, None])[..., None]


def positions_of(mask: jax.Array) -> jax.Array:
    """Returns position ids for a [..., T] mask: 0, 1, ... at real tokens, and -1 at padding."""
    return jnp.where(mask, jnp.cumsum(mask, axis=-1) - 1, -1)


def by_response(positions: jax.Array) -> jax.Array:
    """Reshapes [B, T] positions, shared by a prompt's responses, to [B, 1, T]. [B, G, T] is unchanged."""
    return positions[:, None] if positions.ndim == 2 else positions


def capped(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def attend(
    query: jax.Array, kv: KeyValues | None, prompt_kv: KeyValues | None, metadata: AttentionMetadata
) -> jax.Array:
    """Computes softmax(q k) v over `kv` and `prompt_kv` jointly. Takes and returns [B, G, H, T, d]."""
    if not query.size:
        return query
    parts = []
    if kv is not None:
        mask = metadata.visible(metadata.key_positions, metadata.lookahead)
        parts.append(_attend_to(query, kv, mask, metadata.cap, metadata.bias))
    if prompt_kv is not None:
        parts.append(_attend_to(query, prompt_kv, metadata.visible(metadata.prompt_positions), metadata.cap))
    return functools.reduce(Partial.merged, parts).finished(metadata.sinks).astype(query.dtype)


def _attend_to(
    query: jax.Array, part: KeyValues, mask: jax.Array, cap: float | None, bias: jax.Array | None = None
) -> Partial:
    """Computes attention over one subset of the keys. `mask` comes from `visible`."""
    batch, group, heads, length, size = query.shape
    if part.keys.shape[1] < group:
        # The keys belong to a shared prompt. Put all G responses' queries in one row, so that the keys and
        # values need not be copied G times.
        assert bias is None
        row = query.swapaxes(1, 2).reshape(batch, 1, heads, -1, size)
        mask = jnp.broadcast_to(mask, (batch, group, *mask.shape[2:])).reshape(batch, 1, group * length, -1)
        output = _attend_to(row, part, mask, cap)
        return Partial(*(x.reshape(batch, heads, group, length, *x.shape[4:]).swapaxes(1, 2) for x in output))
    scores = _scores(query, part.keys, mask, bias, cap)
    y, lse = Partial.of(scores, lambda p: einsum("bgkqs,bgksd->bgkqd", p.astype(query.dtype), part.values))
    return Partial(y.reshape(query.shape), lse.reshape(query.shape[:-1]))


def _scores(
    query: jax.Array, keys: jax.Array, mask: jax.Array, bias: jax.Array | None, cap: float | None
) -> jax.Array:
    """Returns masked float32 attention scores, [B, G, KV heads, queries, keys].

    The queries axis holds the T tokens of every query head that shares the KV head.
    """
    q = query.reshape(*keys.shape[:3], -1, keys.shape[4])
    if query.shape[3] == 1 and sharding.platform() == "cpu":
        # XLA's CPU matmul copies its right operand, so the few queries go on the right, not the many keys.
        logits = jax.lax.optimization_barrier(einsum("bgksd,bgkdq->bgksq", keys, q.mT, jnp.float32)).mT
    else:
        logits = einsum("bgkqd,bgksd->bgkqs", q, keys, jnp.float32)
    by_head = logits.reshape(*query.shape[:-1], -1)
    by_head = capped(by_head if bias is None else by_head + bias, cap)
    return jnp.where(mask[:, :, None], by_head, MASKED).reshape(logits.shape)


def on_each_device(fn: Callable, qkv: list, masks: list, head_axis: int = 2) -> Any:
    """Runs `fn(*qkv, *masks)` on each device's shard, because XLA cannot partition a fused kernel itself.

    `qkv` are trees of arrays, whose second leaf is the keys. `masks` have rows but no heads.
    """
    if jax.sharding.get_abstract_mesh().size <= 1:
        return fn(*qkv, *masks)
    shape = jax.tree.leaves(qkv)[1].shape
    heads = sharding.fit(shape, [sharding.ROWS, *[None] * (head_axis - 1), "tensor"])
    specs = (heads,) * len(qkv) + (sharding.fit(shape, [sharding.ROWS]),) * len(masks)
    return jax.shard_map(fn, in_specs=specs, out_specs=heads, check_vma=False)(*qkv, *masks)


def write_cache(cache: KeyValues, new: KeyValues, rows: DecodeBatch) -> KeyValues:
    """Writes each response's new keys and values into the KV cache at its current position, in place."""
    write_at = jax.lax.dynamic_update_slice_in_dim
    if rows.shared_slot is not None:
        return jax.tree.map(lambda old, x: write_at(old, x, rows.shared_slot, 3), cache, new)
    new, slots = rows.cached.take((new, rows.slots))
    at_slot = jax.vmap(jax.vmap(functools.partial(write_at, axis=1)))
    return jax.tree.map(lambda old, x: at_slot(old, x, slots), cache, new)


def cache_lengths(rows: DecodeBatch) -> jax.Array:
    """Returns the number of tokens in each row of the KV cache, or 0 for an inactive row."""
    return rows.cached.take(select(rows.active, rows.slots + 1))


def decode(
    query: jax.Array,
    cache: KeyValues,
    prompt_kv: KeyValues | None,
    metadata: AttentionMetadata,
    *,
    paged: bool = False,
    read_cache: Callable[..., Partial] | None = None,
) -> jax.Array:
    """Computes one decoding step's attention, over each response's KV cache and its prompt's.

    By default the whole cache is read, and unfilled positions are masked. With `paged`, only the filled pages
    of unfinished responses are read, unless the cache is short. `read_cache` is a kernel that reads them.
    """
    rows, window, cap = metadata.decode_batch, metadata.window, metadata.cap
    slots = cache.keys.shape[3]
    queries = rows.cached.take(query)
    if read_cache or (paged and slots > 2 * PAGE):
        loop = functools.partial(_read_pages, window=window, cap=cap, at_once=rows.computed.packing.size)
        output = on_each_device(read_cache or loop, [queries, cache], [cache_lengths(rows)])
    else:
        mask = _cache_mask(jnp.arange(slots), cache_lengths(rows), window)
        output = _attend_to(queries, cache, mask, cap, rows.cached.take(metadata.bias))
    output = rows.cached.put(output)
    if prompt_kv is not None:
        mask = metadata.visible(metadata.prompt_positions)
        if paged and metadata.longest_prompt is not None:
            output = output.merged(_read_prompt_pages(query, prompt_kv, mask, cap, metadata.longest_prompt))
        else:
            output = output.merged(_attend_to(query, prompt_kv, mask, cap))
    return output.finished(metadata.sinks).astype(query.dtype)


def _read_prompt_pages(
    query: jax.Array, prompt_kv: KeyValues, mask: jax.Array, cap: float | None, longest: jax.Array
) -> Partial:
    """Attends to only the pages that hold the last `longest` tokens of the left-padded prompts."""
    width = mask.shape[3]
    size = min(2 * PAGE, width)

    def add(page: jax.Array, accumulated: Partial) -> Partial:
        end = width - page * size
        begin = jnp.maximum(end - size, 0)  # the mask hides the leftmost page's overlap with its neighbour
        keys, values, visible = (jax.lax.dynamic_slice_in_dim(x, begin, size, 3) for x in (*prompt_kv, mask))
        visible &= begin + jnp.arange(size) < end
        return _attend_to(query, KeyValues(keys, values), visible, cap).merged(accumulated)

    return jax.lax.fori_loop(0, (longest + size - 1) // size, add, Partial.empty(query.shape))


def _cache_mask(slots: jax.Array, lengths: jax.Array, window: int | None) -> jax.Array:
    """Returns the mask [..., 1, S] of the KV cache positions that the newest token may attend to.

    `slots` [..., S] are positions in the cache, and `lengths` [...] is the number of tokens in each row.
    """
    age = lengths[..., None] - 1 - slots
    return ((age >= 0) & (age < window) if window else age >= 0)[..., None, :]


def _read_pages(
    query: jax.Array, cache: KeyValues, filled: jax.Array, window: int | None, cap: float | None, at_once: int
) -> Partial:
    """Attends to only the filled pages of the KV cache, processing `at_once` pages per iteration."""
    # The cache must not be reshaped, or XLA copies all of it at every decoding step.
    q, lengths = jax.lax.collapse(query, 0, 2), filled.ravel()
    pages = (lengths + PAGE - 1) // PAGE
    ends, last_start = pages.cumsum(), cache.keys.shape[3] - PAGE

    def add(chunk: jax.Array, accumulated: Partial) -> Partial:
        page_ids = chunk * at_once + jnp.arange(at_once)
        in_row = (ends - pages <= page_ids[:, None]) & (page_ids[:, None] < ends)  # [pages, rows]
        row = in_row.argmax(1)
        start = (page_ids - (ends - pages)[row]) * PAGE
        # A row's last page is shifted back if it would run past the end of the cache. The mask below hides
        # its overlap with the previous page.
        begin = jnp.minimum(start, last_start)
        slots = begin[:, None] + jnp.arange(PAGE)

        def page(x: jax.Array, row: jax.Array, begin: jax.Array) -> jax.Array:
            _, group, heads, _, size = x.shape
            return jax.lax.dynamic_slice(x, (*divmod(row, group), 0, begin, 0), (1, 1, heads, PAGE, size))[0]

        page_kv = KeyValues(*(jax.vmap(page, (None, 0, 0))(x, row, begin) for x in cache))
        mask = _cache_mask(slots, lengths[row], window) & (slots >= start[:, None])[:, None]
        y, lse = (x[:, 0] for x in _attend_to(q[row, None], page_kv, mask[:, None], cap))
        shares = jnp.where(in_row.T[:, None, None], jnp.moveaxis(lse, 0, -1), MASKED)
        by_row = Partial.of(shares, lambda weights: einsum("nhtp,phtd->nhtd", weights, y))
        return by_row.merged(accumulated)

    output = jax.lax.fori_loop(0, (ends[-1] + at_once - 1) // at_once, add, Partial.empty(q.shape))
    return jax.tree.map(lambda x: x.reshape(*filled.shape, *x.shape[1:]), output)
