"""A role is a small tree laid over a base tree: reference = base, policy = overlay(base, trained)."""

import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Architecture, Params


def overlay(base: Params, top: Params) -> Params:
    """`base` with the leaves of `top` replacing or joining its own. No array is copied."""
    return base | {
        name: overlay(base.get(name, {}), part) if isinstance(part, dict) else part
        for name, part in top.items()
    }


def frozen_depth(arch: Architecture, trained_blocks: int | None) -> int | None:
    """How many blocks lie frozen beneath the top `trained_blocks`; None if the embeddings train too."""
    if trained_blocks is None:
        return None
    if not 0 <= trained_blocks <= arch.layers:
        raise UserError(
            f"model.trained_blocks is {trained_blocks}, but the model has {arch.layers} blocks. "
            f"Choose at most {arch.layers}, or None to train every weight."
        )
    return arch.layers - trained_blocks


def trainable(params: Params, arch: Architecture, depth: int | None) -> Params:
    """What lies above the lowest `depth` blocks, or everything for None.

    An encoder lies beneath every block, and a tied head freezes with its table.
    """
    if depth is None:
        return params
    names = {f"block_{i}" for i in range(depth, arch.layers)} | {"final_norm", "lm_head", "head"}
    return {name: part for name, part in params.items() if name in names}


def fingerprint(params: Params, more: Any = None) -> str:
    """A checksum of weights and plain values. It is the same on any mesh, since it adds integers."""
    sums = np.asarray(jax.device_get(_checksums(params))).tobytes()
    return hashlib.sha256(sums + json.dumps(more, sort_keys=True).encode()).hexdigest()[:16]


@jax.jit
def _checksums(params: Params) -> list[jax.Array]:
    def checksum(x: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
        bits ^= bits >> 16
        for axis, size in enumerate(x.shape):  # odd factors, so that moving a number changes the sum
            factors = jnp.arange(size, dtype=jnp.uint32) * jnp.uint32(2 * 40503 ** (axis + 1) % 2**32) + 1
            bits *= jnp.expand_dims(factors, [a for a in range(x.ndim) if a != axis])
        return bits.sum(dtype=jnp.uint32)

    return [checksum(x) for x in jax.tree.leaves(params)]
