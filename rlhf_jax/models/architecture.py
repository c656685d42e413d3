"""What a transformer is made of. Fields name mechanisms, so no layer asks which family it is in."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Literal

from rlhf_jax.errors import UserError

Params = dict[str, Any]  # nested plain dicts of arrays; matrices are [out, in]


@dataclass(frozen=True)
class Head:
    """A small network on the final hidden state: class logits, a reward, a value or span logits."""

    outputs: int = 1
    bias: bool = True
    activation: str | None = None  # if set, a layer with this activation comes first
    width: int | None = None  # of that layer; D if unset
    layer_bias: bool = True
    norm_eps: float | None = None  # if set, a LayerNorm without a bias follows that layer


@dataclass(frozen=True)
class Learned:
    """A table of position vectors, added to the token embeddings."""

    offset: int = 0  # rows at the start of the table that no token uses


@dataclass(frozen=True)
class Rotary:
    """Rotates features i and i + n of queries and keys by position x frequency i, for n frequencies."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0  # of the rotated features


@dataclass(frozen=True)
class Relative:
    """A learned score for each head and bucket of distances, shared by all layers (Raffel et al. 2020)."""

    buckets: int
    max_distance: int


@dataclass(frozen=True)
class Recurrence:
    """Gated DeltaNet (Yang et al. 2025), which keeps a matrix per value head in place of keys and values."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: int  # the tokens that it spans

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the query, key and value."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim


@dataclass(frozen=True)
class Experts:
    """Gated MLPs, of which a softmax router chooses some for each token."""

    count: int
    per_token: int
    width: int
    renormalize: bool  # the chosen experts' weights sum to 1


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    max_positions: int | None
    causal: bool = True

    norm: Literal["layer", "rms"] = "layer"
    norm_eps: float = 1e-5
    post_norm: bool = False  # norms follow the embeddings and each residual sum, and there is no final one
    norm_bias: bool = True  # of a LayerNorm
    norm_offset: float = 0.0  # added to a norm's weight
    output_norms: bool = False  # a sublayer's output is normalised too, before the residual sum
    embed_norm: bool = False
    attention_norm: bool = True
    activation: str = "gelu"
    gated_mlp: bool = False  # down(activation(gate(x)) * up(x))
    parallel_residual: bool = False  # attention and MLP both read the block's input

    qkv_bias: bool = True
    out_bias: bool = True
    mlp_bias: bool = True
    qk_norm: bool = False  # each head's query and key are normalised
    scale_attention: bool = True  # by 1 / sqrt(head_dim)
    query_scale: float | None = None  # in place of that
    attention_cap: float | None = None  # a score s becomes cap x tanh(s / cap)
    gated_attention: bool = False  # its result is multiplied by sigmoid(gate(x))
    window: int | None = None  # a token sees those at a smaller distance than this

    recurrence: Recurrence | None = None  # in place of attention
    experts: Experts | None = None  # in place of the MLP
    by_layer: tuple[tuple[str, tuple[Any, ...]], ...] = ()  # (field, its value in each block); see `varying`

    positions: Learned | Rotary | Relative = Learned()
    token_types: int | Literal["words"] = 0  # rows of the type table; "words": use the token table; 0: none
    type_markers: tuple[tuple[int, int], ...] = ()  # (token, type): from that token on, tokens have that type
    embed_scale: float = 1.0

    # With an encoder, the prompt goes there, blocks attend to its output, and slot 0 reads `start_token`.
    encoder: "Architecture | None" = None
    start_token: int | None = None

    lm_head: Literal["tied", "untied"] | None = None
    logit_scale: float = 1.0
    logit_bias: bool = False
    logit_cap: float | None = None
    head: Head | None = None
    mean_pooling: bool = False  # an encoder's head reads the mean state of a text, and not the first

    def varying(self, **values: Sequence[Any]) -> "Architecture":
        """The same with a value of these fields for each block."""
        for name, found in values.items():
            if len(found) != self.layers:
                raise UserError(f"config.json gives {name} for {len(found)} layers, but has {self.layers}.")
        same = {name: x[0] for name, x in values.items() if len(set(x)) == 1}
        others = tuple((name, tuple(x)) for name, x in values.items() if name not in same)
        return replace(self, **same, by_layer=self.by_layer + others)

    @functools.cached_property
    def blocks(self) -> tuple["Architecture", ...]:
        """Each block's own settings."""
        own = ({name: values[i] for name, values in self.by_layer} for i in range(self.layers))
        return tuple(replace(self, by_layer=(), **x) for x in own)

    def with_vocabulary(self, size: int) -> "Architecture":
        return replace(self, vocab_size=size, encoder=self.encoder and self.encoder.with_vocabulary(size))


def signature(value: Any) -> Any:
    """An architecture as plain values. Defaults are left out, so that a field added later changes nothing."""
    if is_dataclass(value):
        return {f.name: signature(x) for f in fields(value) if (x := getattr(value, f.name)) != f.default}
    if isinstance(value, tuple):
        return [signature(x) for x in value]
    return f"{value:.4g}" if isinstance(value, float) else value
