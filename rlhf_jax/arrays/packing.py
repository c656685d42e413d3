"""Sequence packing, which keeps padding out of the matmuls in training and in decoding.

Each device moves the real tokens of its rows to the front of a buffer, and unpacks them only for attention
kernels that need padded rows. The buffer's size, called the capacity, is a static shape, and
`microbatches.py` chooses rows that fit it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from rlhf_jax.arrays.batch import Sequences, widened
from rlhf_jax.parallel import sharding
from rlhf_jax.parallel.sharding import ROWS, axis_size, constrain


class Packing(struct.PyTreeNode):
    """Converts between padded rows [B, G, T, ...] and packed tokens [devices, 1, size, ...].

    If dropping the padding would not shrink the array, `sources` and `targets` are None, and packing is only
    a reshape.
    """

    shape: tuple[int, ...] = struct.field(pytree_node=False)
    devices: int = struct.field(pytree_node=False)
    size: int = struct.field(pytree_node=False)
    sources: Any = None  # [devices, size], each packed token's index in its device's padded rows
    # [devices, B * G * T / devices], each padded token's index in the packed buffer. At padding, `sources`
    # and `targets` hold an out-of-range index.
    targets: Any = None
    # `unpack` adds this scalar to its result. It is 0, or NaN to signal that the packing buffer overflowed.
    fill: Any = None

    @classmethod
    def of(cls, live: jax.Array, capacity: int | None) -> "Packing":
        devices = math.gcd(len(live), axis_size(ROWS))
        padded = live.size // devices
        if capacity is None or capacity >= padded:
            return cls(live.shape, devices, padded)
        flat = live.reshape(devices, padded)
        counts = flat.sum(-1, keepdims=True)
        sources = jnp.where(jnp.arange(capacity) < counts, jnp.argsort(~flat)[:, :capacity], padded)
        targets = jnp.where(flat, jnp.cumsum(flat, -1) - 1, capacity)
        fill = jnp.where(counts.max() > capacity, jnp.nan, 0.0)
        return cls(live.shape, devices, capacity, sources, targets, fill)

    def pack(self, x: jax.Array) -> jax.Array:
        x = x.reshape(self.devices, math.prod(self.shape) // self.devices, *x.shape[3:])
        return (x if self.sources is None else _move(x, self.sources, self.targets))[:, None]

    def unpack(self, x: jax.Array) -> jax.Array:
        """Restores the padded rows. Padding that `pack` dropped is filled with 0."""
        rows = x[:, 0]
        if self.sources is not None:
            rows = _move(rows, self.targets, self.sources)
            rows += self.fill.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else False
        return rows.reshape(*self.shape, *x.shape[3:])


@jax.custom_vjp
def _move(x: jax.Array, index: jax.Array, inverse: jax.Array) -> jax.Array:
    """Gathers each device's tokens of x by `index`, where `inverse` is the inverse mapping.

    No token is read twice, so the backward pass can gather with `inverse` instead of using a slow scatter.
    """
    return constrain(jax.vmap(lambda x, at: x.at[at].get(mode="fill", fill_value=0))(x, index), ROWS)


_move.defvjp(
    lambda x, index, inverse: (_move(x, index, inverse), (inverse, index)),
    lambda indices, gradient: (_move(gradient, *indices), None, None),
)


def live_slots(response_mask: jax.Array, slots: int) -> jax.Array:
    """Returns a [B, G, slots] mask, true at each response's tokens and at the position right after them."""
    return jnp.arange(slots) <= response_mask.sum(-1, keepdims=True)


CHUNKS = "logit_chunks"  # names the loop of `map_tokens` in compiled programs and profiles


def chunk_count(tokens: int, chunk: int) -> int:
    """Returns how many chunks hold `tokens`. A single chunk saves recomputation, so it may be 50% larger."""
    return 1 if 2 * tokens <= 3 * chunk else math.ceil(tokens / chunk)


def map_tokens(fn: Callable[..., Any], *arrays: Any, chunk: int = 1024) -> Any:
    """Applies a per-token `fn` to [B, G, R, ...] arrays, about `chunk` tokens per device at a time.

    `fn` gets [B, tokens, ...] slices and returns a tree of [B, tokens, ...] arrays. Its intermediates, such
    as logits, are recomputed in the backward pass instead of stored. B, the sharded axis, is never split.
    """
    rows, group, length = jax.tree.leaves(arrays)[0].shape[:3]
    tokens = group * length
    chunks = chunk_count(tokens, max(1, chunk * sharding.axis_size(sharding.ROWS) // rows))
    size = math.ceil(tokens / chunks)

    def cut(x: jax.Array) -> jax.Array:
        x = x.reshape(rows, tokens, *x.shape[3:])
        x = jnp.pad(x, [(0, 0), (0, chunks * size - tokens)] + [(0, 0)] * (x.ndim - 2), mode="edge")
        return x.reshape(rows, chunks, size, *x.shape[2:]).swapaxes(0, 1)

    def join(x: jax.Array) -> jax.Array:
        x = x.swapaxes(0, 1).reshape(rows, chunks * size, *x.shape[3:])
        return x[:, :tokens].reshape(rows, group, length, *x.shape[2:])

    pieces = jax.tree.map(cut, arrays)
    if chunks == 1:  # a single chunk needs no loop, and no recomputation in the backward pass
        return jax.tree.map(lambda x: join(x[None]), fn(*jax.tree.map(lambda x: x[0], pieces)))
    with jax.named_scope(CHUNKS):
        return jax.tree.map(join, jax.lax.map(jax.checkpoint(lambda piece: fn(*piece)), pieces))


class TokenChunks:
    """Applies a per-token function to the responses' tokens, chunk by chunk, skipping the padding."""

    def __init__(self, sequences: Sequences, chunk: int) -> None:
        self._width, mask = sequences.response.shape[-1], sequences.narrowed().response_mask
        live = live_slots(mask, mask.shape[-1])
        self._is_empty = ~mask.any(-1)
        self._packing, self._chunk = Packing.of(live, sequences.capacity.response), chunk

    def bind(self, fn: Callable[..., jax.Array], weights: Any, dtype: DTypeLike | None = None) -> Callable:
        """Returns `fn(weights, chunk)` as a function of `chunk`. The weights are all-gathered only once."""
        if (devices := self._packing.devices) == 1:
            return functools.partial(fn, weights)
        return functools.partial(jax.vmap(fn), sharding.copy_per_device(weights, devices, dtype))

    def map(self, fn: Callable[..., Any], *arrays: Any) -> Any:
        packing = self._packing
        packed = jax.tree.map(lambda x: packing.pack(x[:, :, : packing.shape[2]]), arrays)
        outputs = map_tokens(fn, *packed, chunk=self._chunk)

        # A loss may overflow at a microbatch's empty slots. Selecting 0 there keeps NaN out of the gradient.
        def unpacked(x: jax.Array) -> jax.Array:
            is_empty = jnp.expand_dims(self._is_empty, range(2, x.ndim))
            return widened(jnp.where(is_empty, jnp.zeros((), x.dtype), packing.unpack(x)), self._width)

        return jax.tree.map(unpacked, outputs)


class Selection(NamedTuple):
    """A subset of the [B, G] responses, which `take` gathers into [rows, 1, ...] arrays.

    If all responses are selected, `take` may leave the arrays as [B, G, ...].
    """

    packing: Packing

    def take(self, tree: Any) -> Any:
        """Gathers the selected responses from [B, G, ...] leaves. Unused rows are filled with 0."""
        if self.packing.sources is None:
            return tree
        return jax.tree.map(lambda x: self.packing.pack(x[:, :, None]).reshape(-1, 1, *x.shape[2:]), tree)

    def put(self, tree: Any) -> Any:
        """Undoes `take`. Responses that were not selected are filled with 0."""
        if (packing := self.packing).sources is None:
            return tree
        shape = packing.devices, 1, packing.size
        return jax.tree.map(lambda x: packing.unpack(x.reshape(*shape, *x.shape[2:]))[:, :, 0], tree)


class DecodeBatch(NamedTuple):
    """Describes which responses take part in one decoding step, and where each is in the KV cache."""

    slots: jax.Array  # [B, G], the index of each response's current token
    active: jax.Array  # [B, G], false if the response has stopped, or is waiting for a KV cache row
    cached: Selection  # the responses that have a row in the KV cache, in row order
    computed: Selection  # the responses that go through the matmuls in this step
    shared_slot: Any = None  # the current token index, if all responses share it; speeds up cache writes

    @classmethod
    def together(cls, slot: jax.Array | int, shape: tuple[int, ...]) -> "DecodeBatch":
        """Builds a decoding step's batch in which every response is active and at token index `slot`."""
        return cls.of(jnp.full(shape, slot), jnp.ones(shape, bool), None)._replace(shared_slot=slot)

    @classmethod
    def of(
        cls, slots: jax.Array, live: jax.Array, slot_table: jax.Array | None, most: int | None = None
    ) -> "DecodeBatch":
        """Builds a decoding step's batch, in which `slot_table` assigns responses to KV cache rows.

        `slot_table` comes from `refill`; None gives every response its own row. `most`, if set, is an upper
        bound on the number of active responses per device.
        """
        packing = Packing.of(live[..., None], None)
        if slot_table is not None:
            _, responses, rows = slot_table.shape
            sources = jnp.where(slot_table.any(1), slot_table.argmax(1), responses)
            targets = jnp.where(slot_table.any(2), slot_table.argmax(2), rows)
            packing = packing.replace(size=rows, sources=sources, targets=targets, fill=jnp.zeros(()))
            live &= slot_table.any(2).reshape(live.shape)
        computed = packing if most is None else Packing.of(live[..., None], most)
        return cls(slots, live, Selection(packing), Selection(computed))


def by_device(x: jax.Array) -> jax.Array:
    """Reshapes [B, G] to [devices, responses per device]."""
    return x.reshape(math.gcd(len(x), axis_size(ROWS)), -1)


def refill(slot_table: jax.Array, live: jax.Array) -> jax.Array:
    """Frees the KV cache rows of finished responses, and gives them to waiting responses in order.

    `live` [B, G] is false for finished responses. `slot_table` is [devices, responses, cache rows], true
    where a response has that row. Responses never move between devices.
    """
    live = by_device(live)
    slot_table &= live[..., None]
    waiting, free = live & ~slot_table.any(2), ~slot_table.any(1)
    in_turn = waiting.cumsum(1)[:, :, None] == free.cumsum(1)[:, None]
    return slot_table | (in_turn & waiting[:, :, None] & free[:, None])
