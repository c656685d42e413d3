"""Chunked prefill: splits tokens that are known in advance, such as tool results, into chunks of one shape.

A chunk holds consecutive tokens of one response on each device. The number of chunks varies, so the cost
follows the number of tokens, and nothing recompiles.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from rlhf_jax.arrays.packing import by_device
from rlhf_jax.parallel import sharding

T = TypeVar("T")
READ = "read_chunks"  # the chunk loop's name in compiled HLO and in profiles


class Chunk(NamedTuple):
    """Consecutive input tokens of one response on each device."""

    tokens: jax.Array  # [devices, size], right-padded
    length: jax.Array  # [devices], 0 if the device has nothing to read
    start: jax.Array  # [devices], the slot of the first token
    prompt: jax.Array  # [devices], the index of the response's prompt among that device's prompts

    def take_prompts(self, x: jax.Array) -> jax.Array:
        """Gathers the chunk's prompts: [B, ...] -> [devices, ...]."""
        devices = len(self.prompt)
        return _take(x.reshape(devices, len(x) // devices, *x.shape[1:]), self.prompt)


class Backlog(NamedTuple):
    """The input tokens that are known, but not yet in the KV cache: the slots from `start` up to `end`."""

    tokens: jax.Array  # [B, G, R], the input token at each slot
    start: jax.Array  # [B, G]
    end: jax.Array  # [B, G]
    slot_table: jax.Array | None = None  # from `refill`; None if every response has a KV cache row

    def read(
        self, read_chunk: Callable[[T, Chunk], T], cache: T, size: int, *, whole: bool = False
    ) -> tuple[T, jax.Array]:
        """Passes chunks of `size` tokens to `read_chunk`. Returns the new cache and the new `start`.

        `cache` is a tree of [B, G, ...] arrays, and `read_chunk` updates the chunk's rows [devices, 1, ...].
        A decoding step reads one token of every response at once, which is the cheaper way to read many
        short backlogs. Unless `whole` is true, such backlogs are left to the decode loop.
        """
        end = by_device(self.end)
        tokens = self.tokens.reshape(*end.shape, -1)
        rows = end.shape[1] if self.slot_table is None else self.slot_table.shape[2]

        def goes_on(loop: tuple[T, jax.Array]) -> jax.Array:
            unread = end - loop[1]
            return unread.any() if whole else _chunks_are_cheaper(unread, size, rows)

        def read_longest(loop: tuple[T, jax.Array]) -> tuple[T, jax.Array]:
            """Reads each device's longest backlog, until it is about as short as the second longest."""
            cache, start = loop
            response, lead = (end - start).argmax(1), _leads(end - start)[:, 0].max()
            first, last, ids = (_take(x, response) for x in (start, end, tokens))
            row = response if self.slot_table is None else _take(self.slot_table, response).argmax(1)

            def add_chunk(number: jax.Array, old: T) -> T:
                slot = jnp.minimum(first + number * size, last)
                length, prompt = jnp.minimum(last - slot, size), response // self.end.shape[1]
                chunk = Chunk(_take(ids, slot[:, None] + jnp.arange(size)), length, slot, prompt)
                new = read_chunk(old, chunk)
                return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(length > 0, x, y), new, old)

            # The inner loop works on a copy of the rows. If the layers read the cache itself while it is
            # being overwritten, XLA would copy all of it for every chunk.
            chunks = jnp.maximum(lead // size, 1)
            copied = jax.tree.map(lambda x: _take_row(x, row), cache)
            updated = jax.lax.fori_loop(0, chunks, add_chunk, copied)
            cache = jax.tree.map(lambda x, new: _put_row(x, row, new), cache, updated)
            is_read = jnp.arange(end.shape[1]) == response[:, None]
            return cache, jnp.minimum(start + is_read * chunks * size, end)

        with jax.named_scope(READ):
            cache, start = jax.lax.while_loop(goes_on, read_longest, (cache, by_device(self.start)))
        return cache, start.reshape(self.start.shape)


def chunk_size() -> int:
    """Returns the tokens per chunk: enough for the matmuls to take much longer than reading the weights."""
    return 256 if sharding.platform() == "cpu" else 512


def _chunks_are_cheaper(unread: jax.Array, size: int, rows: int) -> jax.Array:
    """Returns True if, for some k, a chunk for each of the k longest backlogs costs less than it saves.

    The decode loop needs as many steps, of `rows` tokens each, as the longest backlog has tokens.
    """
    weights = 32 if sharding.platform() == "cpu" else 256  # the cost of reading the weights once, in tokens
    steps_saved = jnp.minimum(_leads(unread), size)
    chunks = 1 + jnp.arange(unread.shape[1])
    return (chunks * (weights + size) < steps_saved * (weights + rows)).any()


def _leads(unread: jax.Array) -> jax.Array:
    """Returns by how many tokens each device's longest backlog exceeds its second, its third and so on."""
    unread = jnp.sort(unread, descending=True)
    return unread[:, :1] - jnp.pad(unread[:, 1:], ((0, 0), (0, 1)))


def _take_row(x: jax.Array, row: jax.Array) -> jax.Array:
    """Gathers one row per device: [B, G, ...] -> [devices, 1, ...]."""
    return _take(x.reshape(len(row), -1, *x.shape[2:]), row)[:, None]


def _put_row(x: jax.Array, row: jax.Array, new: jax.Array) -> jax.Array:
    """Undoes `_take_row` in place. A scatter, which `jax.vmap` would make of it, copies x on a CPU."""

    def put(x: jax.Array, row: jax.Array, new: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(x, new, (*divmod(row[0], x.shape[1]), *[0] * (x.ndim - 2)))

    if len(row) == 1:
        return put(x, row, new)
    spec, axes = jax.P(sharding.ROWS), set(sharding.ROWS)
    return jax.shard_map(put, in_specs=spec, out_specs=spec, axis_names=axes, check_vma=False)(x, row, new)


@jax.vmap
def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return x[index]
