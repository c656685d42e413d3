"""Continuous batching: which responses a decoding step computes, and which row of the cache each one has."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlhf_jax.arrays.packing import Packing
from rlhf_jax.arrays.sharding import ROWS, axis_size


class Selection(NamedTuple):
    """A subset of the [B, G] responses, gathered as [rows, 1]. If all of them fit, they stay [B, G]."""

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


class Rows(NamedTuple):
    """The batch of one decoding step. Each response may be at a different slot (token index)."""

    slots: jax.Array  # [B, G]
    active: jax.Array  # [B, G], false if the response has stopped, or is waiting for a row
    cached: Selection  # the response in each row of the cache
    computed: Selection  # the responses that go through the matmuls in this step
    shared_slot: Any = None  # set if all active responses are at this slot, which makes cache writes cheaper

    @classmethod
    def together(cls, slot: jax.Array | int, shape: tuple[int, ...]) -> "Rows":
        """Builds a batch in which all B x G = `shape` responses are active and at the same slot."""
        return cls.of(jnp.full(shape, slot), jnp.ones(shape, bool), None)._replace(shared_slot=slot)

    @classmethod
    def of(
        cls, slots: jax.Array, live: jax.Array, holds: jax.Array | None, most: int | None = None
    ) -> "Rows":
        """Builds a batch from `refill`'s table `holds`. `most` bounds the live responses on a device."""
        packing = Packing.of(live[..., None], None)
        if holds is not None:
            _, responses, rows = holds.shape
            sources = jnp.where(holds.any(1), holds.argmax(1), responses)
            targets = jnp.where(holds.any(2), holds.argmax(2), rows)
            packing = packing.replace(size=rows, sources=sources, targets=targets, fill=jnp.zeros(()))
            live &= holds.any(2).reshape(live.shape)
        computed = packing if most is None else Packing.of(live[..., None], most)
        return cls(slots, live, Selection(packing), Selection(computed))


def by_device(x: jax.Array) -> jax.Array:
    """Reshapes [B, G] to [devices, responses per device]."""
    return x.reshape(math.gcd(len(x), axis_size(ROWS)), -1)


def refill(holds: jax.Array, live: jax.Array) -> jax.Array:
    """Frees the cache rows of responses that are no longer `live`, and gives them to waiting ones in order.

    `holds` is [devices, responses, rows], true where a response has a row. Responses stay on their device.
    """
    live = by_device(live)
    holds &= live[..., None]
    waiting, free = live & ~holds.any(2), ~holds.any(1)
    in_turn = waiting.cumsum(1)[:, :, None] == free.cumsum(1)[:, None]
    return holds | (in_turn & waiting[:, :, None] & free[:, None])
