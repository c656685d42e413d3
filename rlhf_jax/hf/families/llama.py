"""Llama and SmolLM2, and the families that keep Llama's weight names: Mistral, Qwen2, Qwen3 and SmolLM3."""

import dataclasses

from rlhf_jax.hf.families import rope
from rlhf_jax.hf.family import (
    TINY,
    Config,
    Family,
    Use,
    base_architecture,
    layer_types,
    lm_head,
    require,
    score_head,
)
from rlhf_jax.models.architecture import Architecture, Rotary


def llama(config: Config, use: Use) -> Architecture:
    require(rope.parameters(config), partial_rotary_factor=1.0)
    base = base_architecture(config)
    head_dim = config.get("head_dim") or base.head_dim
    return dataclasses.replace(
        base,
        kv_heads=config.get("num_key_value_heads") or base.heads,
        head_dim=head_dim,
        max_positions=rope.max_positions(config),
        norm="rms",
        norm_eps=config.get("rms_norm_eps", 1e-6),
        activation=config.get("hidden_act", "silu"),
        gated_mlp=True,
        qkv_bias=config.get("attention_bias", False),
        out_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
        positions=rope.rotary(rope.parameters(config), head_dim),
        lm_head=lm_head(use, tied=config.get("tie_word_embeddings", False)),
        head=score_head(config, use),
    )


def mistral(config: Config, use: Use) -> Architecture:
    require(config, layer_types=None)
    return dataclasses.replace(llama(config, use), window=config.get("sliding_window", 4096))


def qwen2(config: Config, use: Use) -> Architecture:
    require(config, use_sliding_window=False, layer_types=["full_attention"] * config["num_hidden_layers"])
    return dataclasses.replace(llama(config, use), qkv_bias=True, out_bias=False)


def qwen3(config: Config, use: Use) -> Architecture:
    require(config, use_sliding_window=False, layer_types=["full_attention"] * config["num_hidden_layers"])
    return dataclasses.replace(llama({"head_dim": 128, **config}, use), qk_norm=True)


def smollm3(config: Config, use: Use) -> Architecture:
    base = llama(_SMOLLM3_DEFAULTS | dict(config), use)
    every = config.get("no_rope_layer_interval", 4)
    rotates = config.get("no_rope_layers") or [(i + 1) % every for i in range(base.layers)]
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    return base.varying(
        positions=[base.positions if x else Rotary(()) for x in rotates],
        window=[window if x else None for x in layer_types(config, (not x for x in rotates))],
    )


_SMOLLM3_DEFAULTS = {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}
LLAMA = Family(
    llama,
    title="Llama",
    prefix="model.",
    trunk={
        "embed_tokens": "embed/tokens",
        "layers.{i}.input_layernorm": "block_{i}/attention_norm",
        "layers.{i}.self_attn.q_proj": "block_{i}/attention/query",
        "layers.{i}.self_attn.k_proj": "block_{i}/attention/key",
        "layers.{i}.self_attn.v_proj": "block_{i}/attention/value",
        "layers.{i}.self_attn.o_proj": "block_{i}/attention/out",
        "layers.{i}.self_attn.q_norm": "block_{i}/attention/query_norm",
        "layers.{i}.self_attn.k_norm": "block_{i}/attention/key_norm",
        "layers.{i}.post_attention_layernorm": "block_{i}/mlp_norm",
        "layers.{i}.mlp.gate_proj": "block_{i}/mlp/gate",
        "layers.{i}.mlp.up_proj": "block_{i}/mlp/up",
        "layers.{i}.mlp.down_proj": "block_{i}/mlp/down",
        "norm": "final_norm",
    },
    heads={"lm": {"lm_head": "lm_head"}, "classifier": {"score": "head/score"}},
    tiny={**TINY, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 1024},
    unused=r"\.inv_freq$",
    spellings=lambda config: rope.both_spellings(rope.parameters(config)),
)
_TINY_MISTRAL = {**LLAMA.tiny, "sliding_window": 8}
MISTRAL = dataclasses.replace(LLAMA, architecture=mistral, title="Mistral", tiny=_TINY_MISTRAL)
QWEN2 = dataclasses.replace(LLAMA, architecture=qwen2, title="Qwen2")
QWEN3 = dataclasses.replace(LLAMA, architecture=qwen3, title="Qwen3")
SMOLLM3 = dataclasses.replace(
    LLAMA,
    architecture=smollm3,
    title="SmolLM3",
    tiny={**LLAMA.tiny, "no_rope_layer_interval": 2, "pad_token_id": 0},
    spellings=lambda config: LLAMA.spellings(_SMOLLM3_DEFAULTS | dict(config)),
)
