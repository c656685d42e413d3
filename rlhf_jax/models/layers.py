"""The Linen modules. Activations are [B, G, T, D]; a prompt or an encoder's input has G = 1."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from rlhf_jax.models.architecture import Architecture, Head
from rlhf_jax.models.attention import KeyValues, Span, attend
from rlhf_jax.sharding import ROWS, constrain

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "tanh": jnp.tanh,
}
NORMAL = nn.initializers.normal(0.02)


class Dense(nn.Module):
    """x W^T + b in x's type. W is [out, in], which is faster for the few rows of a decoding step."""

    features: int
    bias: bool = True
    init_std: float = 0.02

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", nn.initializers.normal(self.init_std), (self.features, x.shape[-1]))
        y = x.reshape(-1, x.shape[-1]) @ weight.astype(x.dtype).T
        if self.bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y.reshape(*x.shape[:-1], self.features)


class Norm(nn.Module):
    """LayerNorm or RMSNorm, computed in float32."""

    arch: Architecture

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if self.arch.norm == "layer":
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + self.arch.norm_eps)
        y *= self.param("weight", nn.initializers.ones, x.shape[-1:])
        if self.arch.norm == "layer":
            y += self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return y.astype(x.dtype)


class Table(nn.Module):
    rows: int
    width: int
    dtype: Any

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        return jnp.asarray(self.param("weight", NORMAL, (self.rows, self.width)))[ids].astype(self.dtype)


class Embedder(nn.Module):
    arch: Architecture
    dtype: Any

    @nn.compact
    def __call__(self, tokens: jax.Array, positions: jax.Array, types: jax.Array | None = None) -> jax.Array:
        """[B, G, T] ids, [B, T] positions -> [B, G, T, D]."""
        arch = self.arch
        table = functools.partial(Table, width=arch.width, dtype=self.dtype)
        words = table(arch.vocab_size, name="tokens")
        x = words(tokens)
        if arch.token_types:
            x += table(arch.token_types, name="types")(jnp.zeros_like(tokens) if types is None else types)
        elif types is not None:
            x += words(types)
        if arch.max_positions:
            rows = arch.max_positions + arch.position_offset
            x += table(rows, name="positions")(positions[:, None] + arch.position_offset)
        return constrain(Norm(arch, name="norm")(x) if arch.post_norm else x, ROWS)


class Attention(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(
        self, x: jax.Array, span: Span, memory: KeyValues | None, cache: KeyValues | None
    ) -> tuple[jax.Array, KeyValues]:
        arch = self.arch

        def project(name: str, heads: int) -> jax.Array:
            y = Dense(heads * arch.head_dim, name=name)(x).reshape(*x.shape[:-1], heads, arch.head_dim)
            return constrain(y.swapaxes(2, 3), ROWS, None, "tensor")

        query = project("query", arch.heads)
        own = KeyValues(project("key", arch.kv_heads), project("value", arch.kv_heads))
        if cache is not None:
            own = cache.write(own, span.index)
        y = attend(query * arch.head_dim**-0.5, own, memory, span, causal=arch.causal)
        y = y.swapaxes(2, 3).reshape(*x.shape[:-1], arch.heads * arch.head_dim)
        return Dense(arch.width, name="out")(y), own


class MLP(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = ACTIVATIONS[self.arch.activation](Dense(self.arch.mlp_width, name="up")(x))
        return Dense(self.arch.width, name="down")(constrain(y, ROWS, None, None, "tensor"))


class Block(nn.Module):
    """The one block. `memory` is the prompt's keys and values, and `cache` the response's so far."""

    arch: Architecture

    @nn.compact
    def __call__(
        self, x: jax.Array, span: Span, memory: KeyValues | None = None, cache: KeyValues | None = None
    ) -> tuple[jax.Array, KeyValues]:
        arch = self.arch

        def norms(name: str) -> tuple[Callable, Callable]:
            """What comes before a sublayer and what comes after its residual sum."""
            norm, nothing = Norm(arch, name=name), lambda x: x
            return (nothing, norm) if arch.post_norm else (norm, nothing)

        before, after = norms("attention_norm")
        y, own = Attention(arch, name="attention")(before(x), span, memory, cache)
        x = constrain(after(x + y), ROWS)
        before, after = norms("mlp_norm")
        return constrain(after(x + MLP(arch, name="mlp")(before(x))), ROWS), own


class HeadLayer(nn.Module):
    """[..., D] -> [..., outputs] in float32. New weights have variance 1 / (D + 1) (Stiennon et al. 2020)."""

    head: Head

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        head, width = self.head, x.shape[-1]
        x = x.astype(jnp.float32)
        if head.activation:
            x = ACTIVATIONS[head.activation](Dense(width, name="pool")(x))
        return Dense(head.outputs, head.bias, init_std=(width + 1) ** -0.5, name="score")(x)
