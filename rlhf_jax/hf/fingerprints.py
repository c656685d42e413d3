"""Checksums of weights, which identify the models that a run started from."""

import hashlib
import json
from typing import Any

import jax
import numpy as np

from rlhf_jax.hf.storage import Lazy
from rlhf_jax.models.architecture import Params


def fingerprint(params: Params, more: object = None) -> str:
    """Hashes weights and the JSON value `more`.

    The checksums are integer sums, so the hash is the same on any mesh and for `Lazy` leaves.
    """
    leaves = jax.tree.leaves(params, is_leaf=lambda x: isinstance(x, Lazy))
    sums = jax.device_get(_checksums([None if isinstance(x, Lazy) else x for x in leaves]))
    sums = [_checksum(x.read()) if total is None else total for x, total in zip(leaves, sums, strict=True)]
    text = json.dumps(more, sort_keys=True)
    return hashlib.sha256(np.array(sums, np.uint32).tobytes() + text.encode()).hexdigest()[:16]


def _checksum(x: Any) -> Any:
    bits = x.astype(np.float32).view(np.uint32)
    bits ^= bits >> 16
    for axis, size in enumerate(x.shape):  # odd per-position factors, so that order affects the sum
        factors = np.arange(size, dtype=np.uint32) * np.uint32(2 * 40503 ** (axis + 1) % 2**32) + 1
        bits *= np.expand_dims(factors, [a for a in range(x.ndim) if a != axis])
    return bits.sum(dtype=np.uint32)


@jax.jit
def _checksums(leaves: list) -> list:
    return jax.tree.map(_checksum, leaves)
