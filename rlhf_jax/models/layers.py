"""The Linen modules. Inside a block, tokens are packed as [devices, 1, tokens, D].

Only attention and recurrences unpack them to padded rows [B, G, T, ...]. G is 1 for prompts and encoders.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.typing import DTypeLike

from rlhf_jax.arrays.routing import Choices
from rlhf_jax.models import attention, recurrent
from rlhf_jax.models.architecture import Architecture, Head, Learned, Params
from rlhf_jax.models.attention.plain import AttentionMetadata, KeyValues, by_response
from rlhf_jax.models.experts import Projection, apply_experts
from rlhf_jax.models.matmul import einsum, float32_linear, linear, per_row
from rlhf_jax.models.quantization import Quantized, with_dequantized
from rlhf_jax.models.recurrent import State
from rlhf_jax.models.stream import Carried
from rlhf_jax.parallel.sharding import ROWS, after, constrain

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
LayerCache = Any  # `KeyValues` for attention, a `State` for a recurrence, or None
L = TypeVar("L", bound="Layer")
NORMAL = nn.initializers.normal(0.02)
QKV = ("query", "key", "value")
# The layers whose matrices share an input, so that the sampler may fuse them, and those matrices' names.
JOINED = {"attention": QKV, "recurrence": QKV, "mlp": ("up", "gate")}


def join_matrices(block: Params) -> Params:
    """Fuses a block's matrices that share an input, in the form that `Layer.projections` reads."""
    block = dict(block)
    for layer, names in JOINED.items():
        if all(name in block.get(layer, ()) for name in names):
            matrices = block[layer] = dict(block[layer])
            matrices["_".join(names)] = jax.tree.map(lambda *x: jnp.concatenate(x), *map(matrices.pop, names))
    return block


def apply(module: nn.Module, params: Params, *inputs: jax.Array | None) -> jax.Array:
    return cast(jax.Array, module.apply({"params": params}, *inputs))


def _weight(module: nn.Module, init: Callable, shape: tuple[int, ...]) -> jax.Array | Quantized:
    """Returns the parameter `weight`. Linen's shape check is skipped for a quantised one, which is a tree."""
    stored: object = module.get_variable("params", "weight")
    return stored if isinstance(stored, Quantized) else module.param("weight", init, shape)


class Dense(nn.Module):
    """Computes x W^T + b in x's dtype. W is stored as [out, in], because that layout decodes faster.

    If the parameters include LoRA factors, the weight is W + lora_scale B A, which is never materialised.
    """

    features: int
    bias: bool = True
    init_std: float = 0.02
    lora_scale: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = _weight(self, nn.initializers.normal(self.init_std), (self.features, x.shape[-1]))
        flat = x.reshape(-1, x.shape[-1])
        params = self.variables["params"]
        lora = [params[name] for name in ("lora_a", "lora_b") if name in params]
        # The barrier keeps XLA from joining W and A for one matmul, which would copy W at each decoding step.
        y = with_dequantized(linear, (after(lora[:1], flat),), (weight,))
        if lora:
            a, b = (factor.astype(x.dtype) for factor in lora)
            y += einsum("nr,or->no", self.lora_scale * einsum("ni,ri->nr", flat, a), b)
        if self.bias:
            y += per_row(self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype), y)
        return y.reshape(*x.shape[:-1], self.features)


class Norm(nn.Module):
    """LayerNorm or RMSNorm, computed in float32."""

    kind: str
    eps: float
    bias: bool = True
    offset: float = 0.0
    learned: bool = True  # False for a norm without parameters

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if self.kind == "layer":
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + self.eps)
        if not self.learned:
            return y.astype(x.dtype)
        weight = self.param("weight", nn.initializers.constant(1 - self.offset), x.shape[-1:])
        y *= per_row(weight + self.offset if self.offset else weight, y)
        if self.kind == "layer" and self.bias:
            y += per_row(self.param("bias", nn.initializers.zeros, x.shape[-1:]), y)
        return y.astype(x.dtype)


def norm_of(arch: Architecture, name: str | None = None) -> Norm:
    return Norm(arch.norm, arch.norm_eps, arch.norm_bias, arch.norm_offset, name=name)


class Weight(nn.Module):
    """A bare parameter named `weight`, for a layer that does its own multiplication."""

    shape: tuple[int, ...]

    @nn.compact
    def __call__(self) -> jax.Array:
        return cast(jax.Array, _weight(self, NORMAL, self.shape))  # such weights are never quantised


class Embedding(nn.Module):
    rows: int
    width: int
    dtype: DTypeLike
    gathered: bool  # True if the table is not sharded over the fsdp axis

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        weight = jnp.asarray(self.param("weight", NORMAL, (self.rows, self.width)))
        if self.gathered:
            return constrain(weight, "tensor")[ids].astype(self.dtype)
        # The table's width is sharded over the fsdp axis. Devices exchange the looked-up vectors, which
        # avoids all-gathering the table.
        embeddings = weight[constrain(ids, "data")].astype(self.dtype)
        return constrain(constrain(embeddings, "data", None, None, "fsdp"), ROWS)


class Embedder(nn.Module):
    arch: Architecture
    dtype: DTypeLike
    gathered: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array, positions: jax.Array, types: jax.Array | None = None) -> jax.Array:
        """Embeds [B, G, T] token ids at [B, T] or [B, G, T] positions. Returns [B, G, T, D].

        Any per-layer inputs follow the D features, as `models.stream` describes.
        """
        arch = self.arch
        table = functools.partial(Embedding, width=arch.width, dtype=self.dtype, gathered=self.gathered)
        words = table(arch.vocab_size, name="tokens")
        x = words(tokens) * arch.embed_scale
        if arch.token_types == "words":
            x = x if types is None else x + words(types)
        elif arch.token_types:
            x += table(arch.token_types, name="types")(jnp.zeros_like(tokens) if types is None else types)
        if isinstance(arch.positions, Learned) and arch.max_positions:
            offset = arch.positions.offset
            x += table(arch.max_positions + offset, name="positions")(by_response(positions) + offset)
        x = norm_of(arch, "norm")(x) if arch.post_norm or arch.embed_norm else x
        if size := arch.layer_inputs:
            # A block's input mixes a second embedding of the token with a projection of the first.
            width, norm = arch.layers * size, norm_of(arch, "layer_projection_norm")
            looked_up = table(arch.vocab_size, width=width, name="layer_tokens")(tokens) * size**0.5
            projected = Dense(width, False, name="layer_projection")(x) * arch.width**-0.5
            projected = norm(projected.reshape(*tokens.shape, arch.layers, size)).reshape(looked_up.shape)
            x = jnp.concatenate([x, (projected + looked_up) * 0.5**0.5], -1)
        return constrain(x, ROWS)


class Layer(nn.Module):
    """The base class of a transformer block and its sublayers."""

    arch: Architecture
    lora_scale: float = 1.0
    kernel: str = attention.PLAIN

    def dense(self, name: str, features: int, bias: bool, x: jax.Array) -> jax.Array:
        return Dense(features, bias, lora_scale=self.lora_scale, name=name)(x)

    def projections(self, x: jax.Array, bias: bool, **widths: int) -> list[jax.Array]:
        """Applies a linear layer of each name and width to x, in one matmul if their matrices are fused."""
        joined, ends = "_".join(widths), np.cumsum([*widths.values()]).tolist()
        if len(widths) > 1 and self.has_variable("params", joined):
            return jnp.split(self.dense(joined, ends[-1], bias, x), ends[:-1], -1)
        return [self.dense(name, width, bias, x) for name, width in widths.items()]

    def sublayer(self, kind: type[L], name: str) -> L:
        return kind(self.arch, self.lora_scale, self.kernel, name=name)


class Attention(Layer):
    """Self-attention. It also returns its keys and values as `Carried.kv`, if later blocks share them."""

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        metadata: AttentionMetadata,
        prompt_kv: KeyValues | None,
        cache: KeyValues | None,
        shared_kv: jax.Array | None,
    ) -> tuple[jax.Array, KeyValues, jax.Array | None]:
        arch = self.arch
        width, kv_width = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
        query_norm = norm_of(arch, "query_norm") if arch.qk_norm else None
        key_norm = norm_of(arch, "key_norm") if arch.qk_norm and arch.shared_kv != "read" else None
        value_norm = Norm(arch.norm, arch.norm_eps, learned=False) if arch.value_norm else None
        if arch.shared_kv == "read":
            assert shared_kv is not None
            qkv = [self.dense("query", width, arch.qkv_bias, x), *jnp.split(shared_kv, 2, -1)]
        elif arch.keys_as_values:
            query, key = self.projections(x, arch.qkv_bias, query=width, key=kv_width)
            qkv = [query, key, key]
        else:
            qkv = self.projections(x, arch.qkv_bias, query=width, key=kv_width, value=kv_width)
        if arch.shared_kv == "write" and key_norm:  # the blocks that read these keys lack the norm's weight
            by_head = qkv[1].reshape(*x.shape[:-1], arch.kv_heads, arch.head_dim)
            qkv[1], key_norm = key_norm(by_head).reshape(qkv[1].shape), None
        written = jnp.concatenate(qkv[1:], -1) if arch.shared_kv == "write" else None
        norms = query_norm, key_norm, value_norm
        if arch.attention_sinks:
            sinks = self.param("sinks", nn.initializers.zeros, (arch.heads,))
            metadata = metadata.with_sinks(sinks.astype(jnp.float32))
        y, kv = attention.self_attention(
            qkv, metadata, prompt_kv, cache=cache, arch=arch, kernel=self.kernel, norms=norms
        )
        if arch.gated_attention:
            y *= jax.nn.sigmoid(self.dense("gate", width, arch.qkv_bias, x))
        return self.dense("out", arch.width, arch.out_bias, y), kv, written


class DeltaNet(Layer):
    """Gated DeltaNet, which replaces attention and keeps a recurrent state instead of a KV cache."""

    @nn.compact
    def __call__(
        self, x: jax.Array, metadata: AttentionMetadata, prompt_state: State | None, cache: State | None
    ) -> tuple[jax.Array, State]:
        arch, sizes = self.arch, self.arch.recurrence
        assert sizes is not None
        heads, (key_width, _, width) = sizes.value_heads, sizes.widths
        rate, bias = (self.param(name, nn.initializers.zeros, (heads,)) for name in ("log_rate", "step_bias"))
        step, write = (self.dense(name, heads, False, x).astype(jnp.float32) for name in ("step", "write"))
        qkv = jnp.concatenate(self.projections(x, False, query=key_width, key=key_width, value=width), -1)
        inputs = [qkv, -jnp.exp(rate) * jax.nn.softplus(step + bias), jax.nn.sigmoid(write)]
        taps = Weight((sum(sizes.widths), 1, sizes.convolution), name="convolution")()[:, 0].T
        activation = ACTIVATIONS[arch.activation]
        mix = functools.partial(recurrent.mix, cache=cache, sizes=sizes, activation=activation, taps=taps)
        y, state = attention.prompt_first(mix, inputs, metadata, prompt_state)
        y = jax.lax.collapse(Norm("rms", arch.norm_eps, name="norm")(y), 3)
        y *= jax.nn.silu(self.dense("gate", width, False, x))
        return self.dense("out", arch.width, False, y), state


class EncoderKeyValues(Layer):
    """Projects the encoder's output to the keys and values of one block's cross-attention."""

    @nn.compact
    def __call__(self, x: jax.Array, metadata: AttentionMetadata) -> KeyValues:
        arch = self.arch
        kv = (self.dense(name, arch.kv_heads * arch.head_dim, arch.qkv_bias, x) for name in ("key", "value"))
        return KeyValues(*(attention.split_heads(y, metadata, arch) for y in kv))


class CrossAttention(Layer):
    @nn.compact
    def __call__(self, x: jax.Array, metadata: AttentionMetadata, encoder_kv: KeyValues) -> jax.Array:
        arch = self.arch
        query = self.dense("query", arch.heads * arch.head_dim, arch.qkv_bias, x)
        y = attention.cross_attention(query, encoder_kv, metadata, arch, self.kernel)
        return self.dense("out", arch.width, arch.out_bias, y)


class MLP(Layer):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        arch, activation = self.arch, ACTIVATIONS[self.arch.activation]
        names = ("up", "gate") if arch.gated_mlp else ("up",)
        wide = self.projections(x, arch.mlp_bias, **dict.fromkeys(names, arch.mlp_width))
        # Recomputing the activation function in the backward pass is cheaper than storing its intermediates.
        y = jax.checkpoint((lambda up, gate: up * activation(gate)) if arch.gated_mlp else activation)(*wide)
        return self.dense("down", arch.width, arch.mlp_bias, constrain(y, ROWS, None, None, "tensor"))


class LayerInput(Layer):
    """Gates a block's own embedding of each token by the hidden state, and widens it to the model's width."""

    @nn.compact
    def __call__(self, x: jax.Array, layer_input: jax.Array) -> jax.Array:
        gate = ACTIVATIONS[self.arch.activation](self.dense("gate", self.arch.layer_inputs, False, x))
        return self.dense("out", self.arch.width, False, gate * layer_input)


class ExpertLayer(nn.Module):
    """Holds the parameters of one linear layer of every expert. Its weight may be quantised."""

    shape: tuple[int, int, int]
    bias: bool
    lora_scale: float

    @nn.compact
    def __call__(self) -> Projection:
        weight, params = cast(jax.Array, _weight(self, NORMAL, self.shape)), self.variables["params"]
        lora = (self.lora_scale * params["lora_a"], params["lora_b"]) if "lora_a" in params else None
        bias = self.param("bias", nn.initializers.zeros, self.shape[:2]) if self.bias else None
        return Projection(weight, lora, bias)


class MixtureOfExperts(Layer):
    """A mixture-of-experts layer, which replaces the MLP. Also returns the router's choices."""

    @nn.compact
    def __call__(self, x: jax.Array, router_input: jax.Array) -> tuple[jax.Array, Choices]:
        arch, sizes = self.arch, self.arch.experts
        assert sizes is not None
        router = Weight((sizes.count, arch.width), name="router")()
        if sizes.scaled_router:
            router_input = norm_of(arch, "router_norm")(router_input) * arch.width**-0.5
        scores = float32_linear(router_input.reshape(-1, arch.width), router)
        if sizes.bias:
            scores += self.param("router_bias", nn.initializers.zeros, (sizes.count,))
        scores = scores.reshape(*x.shape[:-1], sizes.count)
        all_probs = jax.nn.softmax(constrain(scores, ROWS))
        probs, chosen = jax.lax.top_k(all_probs, sizes.per_token)
        probs = probs / probs.sum(-1, keepdims=True) if sizes.renormalize else probs
        if sizes.scaled_router:
            probs *= jnp.asarray(self.param("scales", nn.initializers.ones, (sizes.count,)))[chosen]
        wide, narrow = (sizes.count, sizes.width, arch.width), (sizes.count, arch.width, sizes.width)
        shapes = {"up": wide, "gate": wide, "down": narrow}
        layers = [ExpertLayer(shapes[name], sizes.bias, self.lora_scale, name=name)() for name in shapes]

        def gating(up: jax.Array, gate: jax.Array) -> jax.Array:
            if not (clamped := sizes.clamped):
                return up * ACTIVATIONS[arch.activation](gate)
            up, gate = jnp.clip(up, -clamped.limit, clamped.limit), jnp.minimum(gate, clamped.limit)
            return (up + 1) * gate * jax.nn.sigmoid(clamped.slope * gate)

        def experts(
            x: jax.Array, chosen: jax.Array, probs: jax.Array, others: list, *matrices: jax.Array
        ) -> jax.Array:
            layers = [Projection(matrix, *rest) for matrix, rest in zip(matrices, others, strict=True)]
            return apply_experts(gating, x, chosen, probs, layers)

        inputs = x, chosen, probs, [layer[1:] for layer in layers]
        y = with_dequantized(experts, inputs, tuple(layer.weight for layer in layers))
        return y, Choices(chosen, all_probs)


class Bottleneck(nn.Module):
    """An adapter: x + W_widen relu(W_narrow LayerNorm(x)), without biases in the matrices."""

    arch: Architecture
    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = Norm("layer", self.arch.norm_eps, name="norm")(x)
        y = jax.nn.relu(Dense(self.width, bias=False, init_std=x.shape[-1] ** -0.5, name="narrow")(y))
        return x + Dense(x.shape[-1], bias=False, init_std=0.0, name="widen")(y)


class Block(Layer):
    """A transformer block. `prompt_kv` is the prompt's KV cache, and `cache` is the responses'.

    Returns the output, the keys and values (or recurrent state), the router's choices if there are experts,
    and the keys and values for `Carried` if later blocks share them.
    """

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        metadata: AttentionMetadata,
        carried: Carried,
        prompt_kv: LayerCache = None,
        cache: LayerCache = None,
    ) -> tuple[jax.Array, LayerCache, Choices | None, jax.Array | None]:
        arch, block_input = self.arch, x

        def pre_norm(name: str, x: jax.Array) -> jax.Array:
            skipped = arch.post_norm or (name == "attention" and not arch.attention_norm)
            return x if skipped else norm_of(arch, f"{name}_norm")(x)

        def add_residual(name: str, x: jax.Array, y: jax.Array) -> jax.Array:
            x += norm_of(arch, f"{name}_output_norm")(y) if arch.output_norms else y
            return constrain(norm_of(arch, f"{name}_norm")(x) if arch.post_norm else x, ROWS)

        inputs = pre_norm("attention", x), metadata, None if arch.encoder else prompt_kv, cache
        state: LayerCache
        if arch.recurrence:
            (y, state), written = self.sublayer(DeltaNet, "recurrence")(*inputs), None
        else:
            y, state, written = self.sublayer(Attention, "attention")(*inputs, carried.kv)
        x = add_residual("attention", x, y)
        if arch.encoder:
            y = self.sublayer(CrossAttention, "cross_attention")(pre_norm("cross", x), metadata, prompt_kv)
            x = add_residual("cross", x, y)
        residual = block_input if arch.parallel_residual else x
        y, chosen = self.feed_forward(pre_norm("mlp", residual), residual)
        x = add_residual("mlp", x, y)
        if carried.layer_input is not None:
            y = self.sublayer(LayerInput, "layer_input")(x, carried.layer_input)
            x = add_residual("layer_input", x, y)
        if arch.output_scale:
            x *= jax.lax.stop_gradient(self.param("output_scale", nn.initializers.ones, (1,))).astype(x.dtype)
        if self.has_variable("params", "adapter"):
            width = self.variables["params"]["adapter"]["narrow"]["weight"].shape[0]
            x = constrain(Bottleneck(arch, width, name="adapter")(x), ROWS)
        return x, state, chosen, written

    def feed_forward(self, x: jax.Array, residual: jax.Array) -> tuple[jax.Array, Choices | None]:
        """Runs the MLP, the experts, or both. x is `residual` after the MLP's norm."""
        arch, mlp = self.arch, self.sublayer(MLP, "mlp")
        if not arch.experts:
            return mlp(x), None
        experts = self.sublayer(MixtureOfExperts, "experts")
        if arch.experts.shared == "normalized":
            y, chosen = experts(norm_of(arch, "experts_norm")(residual), residual)
            shared = norm_of(arch, "shared_output_norm")(mlp(x))
            return shared + norm_of(arch, "experts_output_norm")(y), chosen
        y, chosen = experts(x, x)
        if arch.experts.shared == "gated":
            y += mlp(x) * jax.nn.sigmoid(self.dense("shared_gate", 1, False, x))
        return y, chosen


def standardized(x: jax.Array, head: Mapping[str, Params]) -> jax.Array:
    """Returns x in float32, standardised by the frozen `mean` and `std` in `head["input"]`, if present."""
    x, moments = x.astype(jnp.float32), jax.lax.stop_gradient(head.get("input"))
    return (x - moments["mean"]) / moments["std"] if moments else x


class HeadLayer(nn.Module):
    """The value, reward or classification head. Maps [..., D] to [..., outputs] in float32.

    Output weights are initialised with variance 1 / (D + 1) (Stiennon et al. 2020).
    """

    head: Head

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        head, width = self.head, self.head.width or x.shape[-1]
        x = standardized(x, self.variables.get("params", {}))
        if head.activation:
            x = ACTIVATIONS[head.activation](Dense(width, head.layer_bias, name="pool")(x))
        if head.norm_eps:
            x = Norm("layer", head.norm_eps, bias=False, name="norm")(x)
        return Dense(head.outputs, head.bias, init_std=(width + 1) ** -0.5, name="score")(x)
