"""Runs each token through the experts that it was routed to. However uneven the routing, none is dropped.

The tensor axis divides the experts. Its devices have the same tokens, so each adds its own experts' share.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax.arrays import sharding
from rlhf_jax.models.products import einsum, precision_for

# Only on a TPU is `ragged_dot` a kernel. Elsewhere XLA multiplies every row by every expert, which costs
# little beside reading the weights for up to this many rows. More rows are cut into tiles instead.
FEW_ROWS = 256


def apply(
    activation: Callable, x: jax.Array, chosen: jax.Array, shares: jax.Array, weights: list[jax.Array]
) -> jax.Array:
    """x is [devices, 1, T, D], `chosen` and `shares` [devices, 1, T, k], and `weights` up, gate and down."""
    weights, experts = [w.astype(x.dtype) for w in weights], sharding.fit(weights[0].shape, ["tensor"])

    # Each device reads its experts' numbers from here: `axis_index` is wrong on the sampler's own mesh.
    numbered = jnp.arange(len(weights[0])), weights

    @jax.checkpoint  # the tiles' copies of the weights are not worth keeping
    def on_device(x: jax.Array, chosen: jax.Array, shares: jax.Array, numbered: tuple) -> jax.Array:
        numbers, weights = numbered
        count, own = len(numbers), chosen.ravel() - numbers[0]
        own = jnp.where((own >= 0) & (own < count), own, count)
        rows = x.reshape(-1, x.shape[-1]).repeat(chosen.shape[-1], 0)
        y = _routed(activation, rows, own, weights).reshape(*chosen.shape, x.shape[-1])
        return (y * shares[..., None]).sum(-2).astype(x.dtype)[None]

    if not x.size:
        return x
    if jax.sharding.get_abstract_mesh().size <= 1:
        return on_device(x, chosen, shares, numbered)[0]
    rows = sharding.fit(x.shape, [sharding.ROWS])
    layout: dict[str, Any] = {
        "in_specs": (rows, rows, rows, experts),
        "out_specs": jax.P(*experts or [None], *rows),
    }
    return jax.shard_map(on_device, **layout, check_vma=False)(x, chosen, shares, numbered).sum(0)


def _routed(activation: Callable, rows: jax.Array, experts: jax.Array, weights: list[jax.Array]) -> jax.Array:
    """Each of the rows [N, D] through its expert. One past the last expert stands for none, and gives 0."""
    count = len(weights[0])
    sizes, places = jnp.bincount(experts, length=count), jnp.argsort(jnp.argsort(experts))
    product: Callable = functools.partial(_ragged, sizes)
    shape: tuple[int, ...] = rows.shape[:1]
    if sharding.platform() != "tpu" and len(rows) > FEW_ROWS:
        # A tile has one expert's rows, and room for the mean load. At most twice the rows are computed.
        tile = -(-len(rows) // count)
        tiles, shape = -(-sizes // tile), (2 * count, tile)
        places += ((tiles.cumsum() - tiles) * tile - (sizes.cumsum() - sizes))[experts]
        owners = jnp.minimum((jnp.arange(2 * count)[:, None] >= tiles.cumsum()).sum(1), count - 1)
        product = functools.partial(_in_tiles, owners)
    room = math.prod(shape)
    places = jnp.where(experts < count, places, room)
    sources = jnp.full(room, len(rows)).at[places].set(jnp.arange(len(rows)), mode="drop")
    x, (up, gate, down) = _moved(rows, sources, places).reshape(*shape, -1), weights
    y = product(product(x, up) * activation(product(x, gate)), down)
    return _moved(y.reshape(room, -1), places, sources)


@jax.custom_vjp
def _moved(x: jax.Array, index: jax.Array, inverse: jax.Array) -> jax.Array:
    """x[index], whose gradient is a gather too. For scatters, XLA would hold all layers' buffers at once."""
    return x.at[index].get(mode="fill", fill_value=0)


_moved.defvjp(lambda x, *at: (_moved(x, *at), at[::-1]), lambda at, g: (_moved(g, *at), None, None))


def _ragged(sizes: jax.Array, x: jax.Array, weight: jax.Array) -> jax.Array:
    return jax.lax.ragged_dot(x, weight.swapaxes(1, 2), sizes, precision=precision_for(x))


def _in_tiles(owners: jax.Array, x: jax.Array, weight: jax.Array) -> jax.Array:
    return einsum("tni,toi->tno", x, weight[owners])
