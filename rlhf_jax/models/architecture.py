"""What a transformer is made of. Fields name mechanisms, so no layer asks which family it is in."""

from dataclasses import dataclass
from typing import Any, Literal

Params = dict[str, Any]  # nested plain dicts of arrays; matrices are [out, in]


@dataclass(frozen=True)
class Head:
    """A small network on the final hidden state: class logits, a reward, a value or span logits."""

    outputs: int = 1
    bias: bool = True
    activation: str | None = None  # if set, a D x D layer with this activation comes first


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
    activation: str = "gelu"

    position_offset: int = 0  # rows at the start of the position table that no token uses
    token_types: int = 0  # rows of the type table; with none, types are looked up among the words (GPT-2)

    lm_head: Literal["tied", "untied"] | None = None
    head: Head | None = None
