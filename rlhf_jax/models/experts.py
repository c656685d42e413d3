"""Runs each token through the experts that it was routed to. No token is dropped, however uneven the routing.

Experts are sharded over the tensor axis. Devices on that axis hold the same tokens, and sum their outputs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax.models.products import einsum, precision_for
from rlhf_jax.parallel import sharding

# `ragged_dot` has a real kernel only on TPUs. Elsewhere XLA multiplies every row by every expert. Up to this
# many rows, that is cheap compared with reading the weights. Larger inputs are cut into tiles instead.
FEW_ROWS = 256


def apply(
    activation: Callable, x: jax.Array, chosen: jax.Array, shares: jax.Array, weights: list[jax.Array]
) -> jax.Array:
    """Returns the sum of the `chosen` experts' outputs, weighted by `shares`.

    x is [devices, 1, T, D], `chosen` and `shares` are [devices, 1, T, k], and `weights` is [up, gate, down].
    """
    weights, expert_spec = [w.astype(x.dtype) for w in weights], sharding.fit(weights[0].shape, ["tensor"])

    # Expert ids are passed as a sharded input, because `axis_index` is wrong on the sampler's mesh.
    numbered = jnp.arange(len(weights[0])), weights

    @jax.checkpoint  # avoids storing each tile's copy of the weights for the backward pass
    def on_device(x: jax.Array, chosen: jax.Array, shares: jax.Array, numbered: tuple) -> jax.Array:
        expert_ids, weights = numbered
        count, local_ids = len(expert_ids), chosen.ravel() - expert_ids[0]
        local_ids = jnp.where((local_ids >= 0) & (local_ids < count), local_ids, count)
        rows = x.reshape(-1, x.shape[-1]).repeat(chosen.shape[-1], 0)
        y = _routed(activation, rows, local_ids, weights).reshape(*chosen.shape, x.shape[-1])
        return (y * shares[..., None]).sum(-2).astype(x.dtype)[None]

    if not x.size:
        return x
    if jax.sharding.get_abstract_mesh().size <= 1:
        return on_device(x, chosen, shares, numbered)[0]
    rows = sharding.fit(x.shape, [sharding.ROWS])
    layout: dict[str, Any] = {
        "in_specs": (rows, rows, rows, expert_spec),
        "out_specs": jax.P(*expert_spec or [None], *rows),
    }
    return jax.shard_map(on_device, **layout, check_vma=False)(x, chosen, shares, numbered).sum(0)


def _routed(activation: Callable, rows: jax.Array, experts: jax.Array, weights: list[jax.Array]) -> jax.Array:
    """Runs each of the rows [N, D] through its expert. An id one past the last expert gives a row of 0."""
    count = len(weights[0])
    sizes, places = jnp.bincount(experts, length=count), jnp.argsort(jnp.argsort(experts))
    product: Callable = functools.partial(_ragged, sizes)
    shape: tuple[int, ...] = rows.shape[:1]
    if sharding.platform() != "tpu" and len(rows) > FEW_ROWS:
        # A tile holds rows of one expert, and is sized for the mean load. This at most doubles the rows.
        tile = -(-len(rows) // count)
        tiles, shape = -(-sizes // tile), (2 * count, tile)
        places += ((tiles.cumsum() - tiles) * tile - (sizes.cumsum() - sizes))[experts]
        owners = jnp.minimum((jnp.arange(2 * count)[:, None] >= tiles.cumsum()).sum(1), count - 1)
        product = functools.partial(_in_tiles, owners)
    capacity = math.prod(shape)
    places = jnp.where(experts < count, places, capacity)
    sources = jnp.full(capacity, len(rows)).at[places].set(jnp.arange(len(rows)), mode="drop")
    x, (up, gate, down) = _moved(rows, sources, places).reshape(*shape, -1), weights
    y = product(product(x, up) * activation(product(x, gate)), down)
    return _moved(y.reshape(capacity, -1), places, sources)


@jax.custom_vjp
def _moved(x: jax.Array, index: jax.Array, inverse: jax.Array) -> jax.Array:
    """Returns x[index], with a gather as gradient. Scatters make XLA hold all layers' buffers at once."""
    return x.at[index].get(mode="fill", fill_value=0)


_moved.defvjp(lambda x, *at: (_moved(x, *at), at[::-1]), lambda at, g: (_moved(g, *at), None, None))


def _ragged(sizes: jax.Array, x: jax.Array, weight: jax.Array) -> jax.Array:
    return jax.lax.ragged_dot(x, weight.swapaxes(1, 2), sizes, precision=precision_for(x))


def _in_tiles(owners: jax.Array, x: jax.Array, weight: jax.Array) -> jax.Array:
    return einsum("tni,toi->tno", x, weight[owners])
