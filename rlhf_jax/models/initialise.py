"""Builds the parameter tree of an architecture, with random weights or with shapes only."""

import functools

import jax
import jax.numpy as jnp

from rlhf_jax.arrays.packing import Packing
from rlhf_jax.models.architecture import Architecture, Params, Relative
from rlhf_jax.models.attention import KeyValues, Span
from rlhf_jax.models.layers import NORMAL, Block, Embedder, HeadLayer, Memory, norm_of


def random_params(arch: Architecture, key: jax.Array) -> Params:
    keys = iter(jax.random.split(key, arch.layers + 5))
    ids, x = jnp.zeros((1, 1), jnp.int32), jnp.zeros((1, 1, 1, arch.width))

    @functools.partial(jax.jit, static_argnums=0)
    def block(arch: Architecture, key: jax.Array) -> Params:
        heads = jnp.zeros((1, 1, arch.kv_heads, 1, arch.head_dim))
        span = Span(ids, ids, ids, packing=Packing.of(ids[None] == 0, None))
        memory = None if arch.recurrence else KeyValues(heads, heads)
        parts = dict(Block(arch).init(key, x, span, memory)["params"])
        return parts | ({"memory": Memory(arch).init(key, x, span)["params"]} if arch.encoder else {})

    params: Params = {"embed": Embedder(arch, jnp.float32).init(next(keys), ids[None], ids)["params"]}
    params |= {f"block_{i}": block(block_arch, next(keys)) for i, block_arch in enumerate(arch.blocks)}
    if not arch.post_norm:
        params["final_norm"] = norm_of(arch).init(next(keys), x)["params"]
    if isinstance(arch.positions, Relative):
        params["embed"]["relative"] = {"weight": NORMAL(next(keys), (arch.positions.buckets, arch.heads))}
    if arch.encoder:
        params["encoder"] = random_params(arch.encoder, next(keys))
        del params["encoder"]["embed"]["tokens"]
    key = next(keys)
    if arch.head:
        params["head"] = HeadLayer(arch.head).init(key, x)["params"]
    if arch.lm_head == "untied":
        params["lm_head"] = {"weight": NORMAL(key, (arch.vocab_size, arch.width))}
    if arch.lm_head and arch.logit_bias:
        params.setdefault("lm_head", {})["bias"] = jnp.zeros(arch.vocab_size)
    return params


def shapes_of(arch: Architecture) -> Params:
    return jax.tree.map(lambda leaf: leaf, _shapes(arch))  # a copy that the caller may change


@functools.cache
def _shapes(arch: Architecture) -> Params:
    abstract = jax.eval_shape(lambda: random_params(arch, jax.random.key(0)))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), abstract)
