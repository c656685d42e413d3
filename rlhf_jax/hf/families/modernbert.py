"""ModernBERT, an encoder with rotary positions and local attention, as a reward model."""

import dataclasses

from rlhf_jax.hf.families import rope
from rlhf_jax.hf.family import (
    TINY,
    Config,
    Family,
    Stored,
    Use,
    base_architecture,
    label_count,
    layer_types,
    require,
)
from rlhf_jax.models.architecture import Architecture, Head


def _sliding(config: Config) -> list[bool]:
    every = config.get("global_attn_every_n_layers", 3)
    return layer_types(config, (i % every > 0 for i in range(config["num_hidden_layers"])))


def _rope(config: Config) -> tuple[Config, Config]:
    """Returns the RoPE parameters of the global-attention layers and of the local-attention layers."""
    theta, scaling = config.get("global_rope_theta", 16e4), config.get("rope_scaling")
    full = rope.of_layer_type(config, "full_attention", theta, scaling)
    local_theta = config.get("local_rope_theta", 1e4) or theta
    return full, rope.of_layer_type(config, "sliding_attention", local_theta, scaling)


def _spellings(config: Config) -> Config:
    (full, local), sliding = _rope(config), _sliding(config)
    return {
        "global_rope_theta": full["rope_theta"],
        "local_rope_theta": local["rope_theta"],
        "global_attn_every_n_layers": [*sliding, False].index(False, 1),
    }


def architecture(config: Config, use: Use) -> Architecture:
    require(config, norm_bias=False)
    base, eps = base_architecture(config), config.get("norm_eps", 1e-5)
    sliding = _sliding(config)
    full, local = (rope.rotary(x, base.head_dim) for x in _rope(config))
    activation, bias = config.get("classifier_activation", "gelu"), config.get("classifier_bias", False)
    head = Head(label_count(config), activation=activation, layer_bias=bias, norm_eps=eps)
    return dataclasses.replace(
        base,
        causal=False,
        norm_eps=eps,
        norm_bias=False,
        embed_norm=True,
        activation=config.get("hidden_activation", "gelu"),
        gated_mlp=True,
        qkv_bias=config.get("attention_bias", False),
        out_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
        positions=full,
        head=head if use == "classifier" else None,
        mean_pooling=config.get("classifier_pooling") == "mean",
    ).varying(
        window=[config.get("local_attention", 128) // 2 + 1 if x else None for x in sliding],
        positions=[local if x else full for x in sliding],
        attention_norm=[i > 0 for i in range(base.layers)],
    )


MODERNBERT = Family(
    architecture,
    title="ModernBert",
    prefix="model.",
    trunk={
        "embeddings.tok_embeddings": "embed/tokens",
        "embeddings.norm": "embed/norm",
        "layers.{i}.attn_norm": "block_{i}/attention_norm",
        "layers.{i}.attn.Wqkv": Stored(
            tuple(f"block_{{i}}/attention/{x}" for x in ("query", "key", "value"))
        ),
        "layers.{i}.attn.Wo": "block_{i}/attention/out",
        "layers.{i}.mlp_norm": "block_{i}/mlp_norm",
        "layers.{i}.mlp.Wi": Stored(("block_{i}/mlp/gate", "block_{i}/mlp/up")),
        "layers.{i}.mlp.Wo": "block_{i}/mlp/down",
        "final_norm": "final_norm",
    },
    heads={"classifier": {"head.dense": "head/pool", "head.norm": "head/norm", "classifier": "head/score"}},
    tiny={**TINY, "max_position_embeddings": 512, "local_attention": 8, "pad_token_id": 0},
    unused=r"^decoder\.",
    spellings=_spellings,
)
