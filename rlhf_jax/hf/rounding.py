"""Merges and rounds weights as an export does, so that an export in a 16-bit type can be evaluated."""

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from rlhf_jax.hf import storage
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import sharding


def merged_leaf(flat: Params, path: str, lora_scale: float | None) -> np.ndarray:
    """Returns a leaf of a flattened tree with its LoRA update merged, on the host to save device memory."""
    module, name = path.rsplit("/", 1)
    if name == "weight" and f"{module}/lora_a" in flat and lora_scale is not None:
        weight, a, b = (storage.to_host(flat[f"{module}/{x}"]) for x in ("weight", "lora_a", "lora_b"))
        return weight + np.float32(lora_scale) * (b @ a)
    return storage.to_host(flat[path])


def rounded(params: Params, dtype: str) -> Params:
    """Rounds each leaf to `dtype` and casts it back. Skips bottleneck adapters, which export in float32.

    Do not call this under `jax.jit`, where XLA may remove the pair of conversions.
    """
    return params | {
        name: rounded(part, dtype) if isinstance(part, dict) else part.astype(dtype).astype(part.dtype)
        for name, part in params.items()
        if name != "adapter"
    }


def rounded_overlay(base: Params, trained: Params, lora_scale: float, dtype: str) -> Params:
    """Rounds the overlay `trained` to `dtype`, replacing each pair of LoRA factors with the merged matrix."""
    leaves = flatten_dict(trained, sep="/")
    all_leaves = flatten_dict(base, sep="/") | leaves
    for module in [path.removesuffix("lora_a") for path in leaves if path.endswith("lora_a")]:
        del leaves[module + "lora_a"], leaves[module + "lora_b"]
        matrix = merged_leaf(all_leaves, module + "weight", lora_scale).astype(jnp.dtype(dtype))
        leaves |= sharding.place({module + "weight": matrix})
    return rounded(unflatten_dict(leaves, sep="/"), dtype)
