"""Continuous batching: which responses a decoding step computes, and which row of the cache each one has."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlhf_jax.arrays.packing import Packing
from rlhf_jax.arrays.sharding import ROWS, axis_size


class Selection(NamedTuple):
    """Some of the [B, G] responses, as [rows, 1]. If there is room for all of them, they stay [B, G]."""

    packing: Packing

    def take(self, tree: Any) -> Any:
        """A row without a response gets 0."""
        if self.packing.sources is None:
            return tree
        return jax.tree.map(lambda x: self.packing.pack(x[:, :, None]).reshape(-1, 1, *x.shape[2:]), tree)

    def put(self, tree: Any) -> Any:
        """Undoes `take`. A response without a row gets 0."""
        if (packing := self.packing).sources is None:
            return tree
        shape = packing.devices, 1, packing.size
        return jax.tree.map(lambda x: packing.unpack(x.reshape(*shape, *x.shape[2:]))[:, :, 0], tree)


class Rows(NamedTuple):
    """One decoding step. Each response is at a slot of its own."""

    slots: jax.Array  # [B, G]
    active: jax.Array  # [B, G], false if the response has stopped, or is waiting for a row
    cached: Selection  # the response in each row of the cache
    computed: Selection  # those that go through the matrix products
    shared_slot: Any = None  # set if all active responses are at this slot, which makes writing cheaper

    @classmethod
    def together(cls, slot: jax.Array | int, shape: tuple[int, ...]) -> "Rows":
        """All B x G = `shape` responses at one slot."""
        return cls.of(jnp.full(shape, slot), jnp.ones(shape, bool), None)._replace(shared_slot=slot)

    @classmethod
    def of(cls, slots: jax.Array, live: jax.Array, holds: Any, most: int | None = None) -> "Rows":
        """`holds` comes from `refill`. If `most` is given, no device has more live responses than that."""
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
    """[B, G] -> [devices, responses]."""
    return x.reshape(math.gcd(len(x), axis_size(ROWS)), -1)


def refill(holds: jax.Array, live: jax.Array) -> jax.Array:
    """Frees the rows of responses that are no longer `live`, and gives them to waiting ones, in order.

    `holds` is [devices, responses, rows], true where a response has a row. No response changes its device.
    """
    live = by_device(live)
    holds &= live[..., None]
    waiting, free = live & ~holds.any(2), ~holds.any(1)
    in_turn = waiting.cumsum(1)[:, :, None] == free.cumsum(1)[:, None]
    return holds | (in_turn & waiting[:, :, None] & free[:, None])
