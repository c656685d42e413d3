"""Computes logits a chunk of tokens at a time, so that the full [B, G, R, V] array is never in memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from rlhf_jax.arrays import sharding
from rlhf_jax.arrays.packing import Packing, live_slots
from rlhf_jax.arrays.sequences import Sequences

CHUNKS = "logit_chunks"  # the loop's name in a compiled program and in a profile


def map_tokens(fn: Callable[..., Any], *arrays: Any, chunk: int = 1024) -> Any:
    """Applies a per-token `fn` to [B, G, R, ...] arrays, about `chunk` tokens per device at a time.

    `fn` gets [B, C, ...] slices and returns a tree of [B, C, ...] arrays. Its intermediates, such as
    logits, are recomputed in the backward pass instead of stored. B, the sharded axis, is never split.
    """
    rows, group, length = jax.tree.leaves(arrays)[0].shape[:3]
    tokens = group * length
    chunks = math.ceil(tokens / max(1, chunk * sharding.axis_size(sharding.ROWS) // rows))
    size = math.ceil(tokens / chunks)

    def cut(x: jax.Array) -> jax.Array:
        x = x.reshape(rows, tokens, *x.shape[3:])
        x = jnp.pad(x, [(0, 0), (0, chunks * size - tokens)] + [(0, 0)] * (x.ndim - 2), mode="edge")
        return x.reshape(rows, chunks, size, *x.shape[2:]).swapaxes(0, 1)

    def join(x: jax.Array) -> jax.Array:
        x = x.swapaxes(0, 1).reshape(rows, chunks * size, *x.shape[3:])
        return x[:, :tokens].reshape(rows, group, length, *x.shape[2:])

    pieces = jax.tree.map(cut, arrays)
    if chunks == 1:  # everything fits, so skip the recomputation
        return jax.tree.map(lambda x: join(x[None]), fn(*jax.tree.map(lambda x: x[0], pieces)))
    with jax.named_scope(CHUNKS):
        return jax.tree.map(join, jax.lax.map(jax.checkpoint(lambda piece: fn(*piece)), pieces))


class TokenChunks:
    """Runs `map_tokens` on packed responses, which skips their padding."""

    def __init__(self, sequences: Sequences, chunk: int) -> None:
        live = live_slots(sequences.response_mask, sequences.response.shape[-1])
        self._packing, self._chunk = Packing.of(live, sequences.budget.response), chunk

    def bind(self, fn: Callable[..., jax.Array], weights: Any, dtype: DTypeLike | None = None) -> Callable:
        """Binds `weights` in `fn(weights, chunk)`, so that they are all-gathered once for all chunks."""
        if (devices := self._packing.devices) == 1:
            return functools.partial(fn, weights)
        return functools.partial(jax.vmap(fn), sharding.copy_per_device(weights, devices, dtype))

    def map(self, fn: Callable[..., Any], *arrays: Any) -> Any:
        outputs = map_tokens(fn, *jax.tree.map(self._packing.pack, arrays), chunk=self._chunk)
        return jax.tree.map(self._packing.unpack, outputs)
