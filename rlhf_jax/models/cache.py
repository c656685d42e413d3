"""The KV cache for decoding, and how a chunk of tokens reads and extends it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

from rlhf_jax.arrays.backlog import Chunk
from rlhf_jax.arrays.packing import Packing
from rlhf_jax.models import attention, recurrent
from rlhf_jax.models.attention.plain import AttentionMetadata
from rlhf_jax.models.layers import LayerCache

# (a chunk's tokens, their metadata, each layer's cache of earlier tokens) -> each layer's cache of the chunk
RunLayers = Callable[[jax.Array, AttentionMetadata, list], list]


class Cache(struct.PyTreeNode):
    """The KV cache for decoding, with `KeyValues` or a `recurrent.State` for each layer."""

    prompt: list  # shared by a prompt's G responses, and never written while decoding
    # Per layer: [B, G, heads, max tokens, head_dim], or [cache rows, 1, ...] under continuous batching.
    responses: list
    metadata: AttentionMetadata  # token positions for the whole KV cache, including its unfilled part

    def read_chunk(self, kernel: str, run_layers: RunLayers, rows: list, chunk: Chunk) -> list:
        """Adds the tokens of `chunk` to `rows`, which are the chunk's own rows of `responses`.

        `run_layers` gets the prompt and the response so far in the form of one left-padded prompt's cache,
        which every attention kernel can read.
        """
        prompts = jax.tree.map(chunk.take_prompts, self.prompt)
        # `for_decoding` is its own inverse, so this restores the prompt's left padding.
        prompts, _ = attention.for_decoding(kernel, prompts, self.metadata)
        earlier = [_joined(prompt, row, chunk.start) for prompt, row in zip(prompts, rows, strict=True)]
        added = run_layers(chunk.tokens, self._metadata_of(chunk), earlier)
        return [_extended(row, new, chunk.start) for row, new in zip(rows, added, strict=True)]

    def _metadata_of(self, chunk: Chunk) -> AttentionMetadata:
        width = self.metadata.prompt_positions.shape[1] + self.metadata.key_positions.shape[1]
        first = chunk.take_prompts(self.metadata.key_positions[:, :1]) + chunk.start[:, None]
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
