"""The KV cache, and the passes that fill it: the prefill, a decoding step, and a chunk of known tokens."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from rlhf_jax.arrays.backlog import Backlog, Chunk, chunk_size
from rlhf_jax.arrays.batch import PromptImages, Sequences
from rlhf_jax.arrays.packing import DecodeBatch, Packing
from rlhf_jax.models import adapters, attention, recurrent
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.attention.plain import AttentionMetadata, KeyValues
from rlhf_jax.models.layers import LayerCache, join_matrices
from rlhf_jax.models.quantization import has_quantized
from rlhf_jax.models.stack import Stack, Types
from rlhf_jax.parallel.sharding import ROWS, constrain


class Cache(struct.PyTreeNode):
    """The KV cache for decoding, with `KeyValues` or a `recurrent.State` for each layer."""

    prompt: list  # shared by a prompt's G responses, and never written while decoding
    # Per layer: [B, G, heads, max tokens, head_dim], or [cache rows, 1, ...] under continuous batching.
    responses: list
    metadata: AttentionMetadata  # token positions for the whole KV cache, including its unfilled part


class CachedStack(Stack):
    """The decoding methods of `Model`, which are documented there."""

    def for_decoding(self) -> Self:
        return dataclasses.replace(self, gathered=True)

    def for_padded_prompts(self) -> Self:
        return dataclasses.replace(self, padded_prompts=True)

    def decoding_weights(self, params: Params, *, merge: bool, join: bool) -> Params:
        if has_quantized(params):  # merging would either round the update away, or undo the saving
            return self.cast(params)
        params = self.cast(adapters.merge(params, self.lora_scale) if merge else params)
        return {name: join_matrices(part) if join else part for name, part in params.items()}

    def prefill(
        self,
        params: Params,
        prompt: jax.Array,
        mask: jax.Array,
        group: int,
        slots: int,
        types: Types = None,
        rows: int | None = None,
        images: PromptImages | None = None,
    ) -> tuple[Cache, jax.Array]:
        batch, cached_mask = len(prompt), self._cached_mask(mask)
        slots = attention.cache_slots(self.attention, slots)
        metadata = self._response_metadata(mask, slots)
        if self.padded_prompts and cached_mask.shape[1] > chunk_size():
            prompt_kv = self._prefill_in_chunks(params, prompt[:, :-1], cached_mask)
            metadata = metadata.replace(longest_prompt=cached_mask.sum(-1).max())
        else:
            prompt_metadata = AttentionMetadata.of(cached_mask, None, images)
            prompts = Sequences.unanswered(prompt, mask, 1).replace(prompt_types=types, prompt_images=images)
            x = prompt_metadata.packing.pack(self._prompt_inputs(params, prompts))
            _, prompt_kv, _ = self._prompt_layers(params, range(self.arch.layers), x, prompt_metadata)
        prompt_kv, metadata = attention.for_decoding(self.attention, prompt_kv, metadata)
        cache = Cache(prompt_kv, self._empty_layers((rows, 1) if rows else (batch, group), slots), metadata)
        return cache, jnp.broadcast_to(self._first_token(prompt), (batch, group))

    def extend(
        self, params: Params, cache: Cache, tokens: jax.Array, rows: DecodeBatch, types: Types = None
    ) -> tuple[jax.Array, Cache]:
        slots, packing = rows.slots[..., None], rows.computed.packing
        positions = cache.metadata.key_positions[:, None, :1] + slots
        metadata = cache.metadata.replace(query_positions=positions, packing=packing, decode_batch=rows)
        x = self._embed(params, tokens[..., None], positions, None if types is None else types[..., None])
        metadata = self._with_bias(params, metadata, slots)
        layers, x = range(self.arch.layers), packing.pack(x)
        x, responses, _ = self._layers(params, layers, x, metadata, cache.prompt, cache.responses)
        hidden = self._final_norm(params, x).reshape(*rows.computed.take(tokens).shape, -1)
        return hidden, cache.replace(responses=responses)

    def read(
        self, params: Params, cache: Cache, backlog: Backlog, *, whole: bool = False
    ) -> tuple[Cache, jax.Array]:
        # The layers get the prompt and the response so far in the form of one left-padded prompt's cache,
        # which every attention kernel can read. `rows` are the chunk's own rows of `cache.responses`.
        def read_chunk(rows: list, chunk: Chunk) -> list:
            prompts = jax.tree.map(chunk.take_prompts, cache.prompt)
            # `for_decoding` is its own inverse, so this restores the prompt's left padding.
            prompts, _ = attention.for_decoding(self.attention, prompts, cache.metadata)
            earlier = [_joined(prompt, row, chunk.start) for prompt, row in zip(prompts, rows, strict=True)]
            metadata = _chunk_metadata(cache.metadata, chunk)
            x = self._embed(params, chunk.tokens[:, None], metadata.query_positions, None)
            _, added, _ = self._layers(params, layers, metadata.packing.pack(x), metadata, earlier)
            return [_extended(row, new, chunk.start) for row, new in zip(rows, added, strict=True)]

        layers, size = range(self.arch.layers), min(chunk_size(), backlog.tokens.shape[-1])
        responses, start = backlog.read(read_chunk, cache.responses, size, whole=whole)
        return cache.replace(responses=responses), start

    def _prefill_in_chunks(self, params: Params, tokens: jax.Array, mask: jax.Array) -> list:
        """Returns the KV cache of left-padded `tokens` [B, P], by reading them as responses to no prompt."""
        (batch, width), padding = mask.shape, (~mask).sum(-1, keepdims=True)
        positions = jnp.arange(width) - padding
        metadata = AttentionMetadata(positions, positions, positions[:, :0])
        cache = Cache(self._empty_layers((batch, 1), 0), self._empty_layers((batch, 1), width), metadata)
        backlog = Backlog(tokens[:, None], padding, jnp.full_like(padding, width))
        return self.read(params, cache, backlog, whole=True)[0].responses

    def _empty_layers(self, rows: tuple[int, int], slots: int) -> list:
        @functools.cache
        def keys_values(heads: int, size: int) -> KeyValues:
            empty = constrain(jnp.zeros((*rows, heads, slots, size), self.dtype), ROWS, None, "tensor")
            return KeyValues(empty, empty)

        return [
            recurrent.State.empty(x.recurrence, rows, self.dtype)
            if x.recurrence
            else keys_values(x.kv_heads, x.head_dim)
            for x in self.arch.blocks
        ]


def _chunk_metadata(cached: AttentionMetadata, chunk: Chunk) -> AttentionMetadata:
    width = cached.prompt_positions.shape[1] + cached.key_positions.shape[1]
    first = chunk.take_prompts(cached.key_positions[:, :1]) + chunk.start[:, None]
    offsets, lengths = jnp.arange(chunk.tokens.shape[1]), chunk.length[:, None]
    positions = jnp.where(offsets < lengths, first + offsets, -1)
    earlier = jnp.maximum(first + jnp.arange(-width, 0), -1)
    packing = Packing.of(positions[:, None] >= 0, None)
    return AttentionMetadata(positions, positions, earlier, lengths=lengths, packing=packing)


def _joined(prompt: LayerCache, row: LayerCache, lengths: jax.Array) -> LayerCache:
    """Returns one layer's left-padded cache of each prompt and the first `lengths` tokens of its response."""
    if isinstance(row, recurrent.State):
        return recurrent.where(lengths[:, None] == 0, prompt, row)

    @jax.vmap
    def join(prompt: jax.Array, response: jax.Array, length: jax.Array) -> jax.Array:
        padded = jnp.concatenate([jnp.zeros_like(response), prompt, response], 2)
        return jax.lax.dynamic_slice_in_dim(padded, length, prompt.shape[2] + response.shape[2], 2)

    return jax.tree.map(lambda x, y: join(x, y, lengths), prompt, row)


def _extended(row: LayerCache, new: LayerCache, start: jax.Array) -> LayerCache:
    """Writes a chunk's keys and values into one layer's rows at `start`, or replaces a recurrent state."""
    if isinstance(row, recurrent.State):
        return new

    @jax.vmap
    def write(old: jax.Array, new: jax.Array, start: jax.Array) -> jax.Array:
        padded = jnp.concatenate([old, new], 2)  # the chunk's padding may run past the last slot
        return jax.lax.dynamic_update_slice_in_dim(padded, new, start, 2)[:, :, : old.shape[2]]

    return jax.tree.map(lambda x, y: write(x, y, start), row, new)
