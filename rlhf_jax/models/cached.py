"""Attention in a decoding step: each response attends to its row of the KV cache and to its prompt."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.packing import DecodeBatch
from rlhf_jax.models.attention import MASKED, KeyValues, Partial, Span, on_each_device, partial, visible
from rlhf_jax.models.products import einsum

PAGE = 64  # slots per page of the KV cache


def write(cache: KeyValues, new: KeyValues, rows: DecodeBatch) -> KeyValues:
    """Writes each response's new keys and values at its current slot, in place."""
    write_at = jax.lax.dynamic_update_slice_in_dim
    if rows.shared_slot is not None:
        return jax.tree.map(lambda old, x: write_at(old, x, rows.shared_slot, 3), cache, new)
    new, slots = rows.cached.take((new, rows.slots))
    at_slot = jax.vmap(jax.vmap(functools.partial(write_at, axis=1)))
    return jax.tree.map(lambda old, x: at_slot(old, x, slots), cache, new)


def filled(rows: DecodeBatch) -> jax.Array:
    """Returns the number of filled slots in each row of the cache, or 0 for an inactive row."""
    return rows.cached.take(select(rows.active, rows.slots + 1))


def whole(
    query: jax.Array, cache: KeyValues, memory: KeyValues | None, span: Span, window: int | None
) -> jax.Array:
    """Reads every slot of the cache, and masks those that are not filled."""

    def read(query: jax.Array) -> Partial:
        seen = _seen(jnp.arange(cache.keys.shape[3]), filled(span.rows), window)
        return partial(query, cache, seen, span.rows.cached.take(span.bias), span.cap)

    return _with_prompt(read, query, memory, span, window)


def paged(
    query: jax.Array, cache: KeyValues, memory: KeyValues | None, span: Span, window: int | None
) -> jax.Array:
    """Reads only the filled pages of unfinished responses. Falls back to `whole` for a short cache."""
    if cache.keys.shape[3] <= 2 * PAGE:
        return whole(query, cache, memory, span, window)
    computed = span.rows.computed.packing.size
    on_device = functools.partial(_read_pages, window=window, cap=span.cap, at_once=computed)

    def read(query: jax.Array) -> Partial:
        return on_each_device(on_device, [query, *cache], [filled(span.rows)], head_axis=2)

    return _with_prompt(read, query, memory, span, window)


def _with_prompt(
    read: Callable, query: jax.Array, memory: KeyValues | None, span: Span, window: int | None
) -> jax.Array:
    output = span.rows.cached.put(read(span.rows.cached.take(query)))
    if memory is not None and span.memory is not None and span.memory.size:
        seen = visible(span.queries, span.memory, causal=True, window=window)
        output = output.merged(partial(query, memory, seen, None, span.cap))
    return output.y.astype(query.dtype)


def _seen(slots: jax.Array, lengths: jax.Array, window: int | None) -> jax.Array:
    """Returns the attention mask [..., 1, S] for cache `slots` [..., S] and filled `lengths` [...]."""
    age = lengths[..., None] - 1 - slots
    return ((age >= 0) & (age < window) if window else age >= 0)[..., None, :]


def _read_pages(
    arrays: list[jax.Array], masks: list[jax.Array], window: int | None, cap: float | None, at_once: int
) -> Partial:
    """Numbers the filled pages of all the rows, and reads them `at_once` at a time."""
    # The cache keeps its shape. Reshaped, XLA would write each new slot twice, into copies of the whole.
    q, cache, lengths = jax.lax.collapse(arrays[0], 0, 2), arrays[1:], masks[0].ravel()
    pages = (lengths + PAGE - 1) // PAGE
    ends, last_start = pages.cumsum(), cache[0].shape[3] - PAGE

    def add(chunk: jax.Array, found: Partial) -> Partial:
        page_ids = chunk * at_once + jnp.arange(at_once)
        in_row = (ends - pages <= page_ids[:, None]) & (page_ids[:, None] < ends)  # [pages, rows]
        row = in_row.argmax(1)
        start = (page_ids - (ends - pages)[row]) * PAGE
        begin = jnp.minimum(start, last_start)  # a row's last page may overlap the one before
        slots = begin[:, None] + jnp.arange(PAGE)

        def page(x: jax.Array, row: jax.Array, begin: jax.Array) -> jax.Array:
            _, group, heads, _, size = x.shape
            return jax.lax.dynamic_slice(x, (*divmod(row, group), 0, begin, 0), (1, 1, heads, PAGE, size))[0]

        page_kv = KeyValues(*(jax.vmap(page, (None, 0, 0))(x, row, begin) for x in cache))
        seen = _seen(slots, lengths[row], window) & (slots >= start[:, None])[:, None]
        y, total = (x[:, 0] for x in partial(q[row, None], page_kv, seen[:, None], None, cap))
        shares = jnp.where(in_row.T[:, None, None], jnp.moveaxis(total, 0, -1), MASKED)
        by_row = Partial.of(shares, lambda weights: einsum("nhtp,phtd->nhtd", weights, y))
        return by_row.merged(found)

    output = jax.lax.fori_loop(0, (ends[-1] + at_once - 1) // at_once, add, Partial.empty(q.shape))
    return jax.tree.map(lambda x: x.reshape(*masks[0].shape, *x.shape[1:]), output)
