"""Gemma 2 and the text model of Gemma 3."""

import dataclasses

from rlhf_jax.hf.families import rope
from rlhf_jax.hf.families.llama import LLAMA, llama
from rlhf_jax.hf.family import Config, Use, layer_types, require
from rlhf_jax.models.architecture import Architecture

# Published configs omit the values that equal Transformers' defaults.
_DEFAULTS: Config = {
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256},
    **{"sliding_window": 4096, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True},
}
_GEMMA2 = {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0}
_GEMMA3 = {"vocab_size": 262208, "max_position_embeddings": 131072}


def _gemma(config: Config, use: Use, period: int) -> Architecture:
    """Builds what Gemma 2 and 3 have in common. By default, every `period`th layer has full attention."""
    require(config, use_bidirectional_attention=False)
    config = {**_DEFAULTS, **config}
    base = dataclasses.replace(
        llama(config, use),
        norm_offset=1.0,
        output_norms=True,
        activation=config["hidden_activation"] or _DEFAULTS["hidden_activation"],
        query_scale=config["query_pre_attn_scalar"] ** -0.5,
        embed_scale=config["hidden_size"] ** 0.5,
        logit_cap=config.get("final_logit_softcapping"),
    )
    sliding = layer_types(config, ((i + 1) % period > 0 for i in range(base.layers)))
    return base.varying(window=[config["sliding_window"] if x else None for x in sliding])


def gemma2(config: Config, use: Use) -> Architecture:
    config = {**_GEMMA2, **config}
    return dataclasses.replace(_gemma(config, use, 2), attention_cap=config["attn_logit_softcapping"])


def gemma3(config: Config, use: Use) -> Architecture:
    config = {**_GEMMA3, **config}
    unscaled = {**config, "rope_parameters": None, "rope_scaling": None}
    base = dataclasses.replace(_gemma(unscaled, use, config.get("sliding_window_pattern", 6)), qk_norm=True)
    full, local = (rope.rotary(x, base.head_dim) for x in _gemma3_rope(config))
    return base.varying(positions=[local if x.window else full for x in base.blocks])


def _gemma3_rope(config: Config) -> tuple[Config, Config]:
    """Returns the RoPE parameters of the full-attention layers and of the sliding-window layers."""
    theta, local_theta = config.get("rope_theta", 1e6), config.get("rope_local_base_freq", 1e4)
    full = rope.of_layer_type(config, "full_attention", theta, config.get("rope_scaling"))
    return full, rope.of_layer_type(config, "sliding_attention", local_theta, None)


def _gemma3_spellings(config: Config) -> Config:
    full, local = _gemma3_rope({**_GEMMA3, **config})
    thetas = {"rope_theta": full["rope_theta"], "rope_local_base_freq": local["rope_theta"]}
    return {**thetas, "rope_scaling": rope.scaling(full)}


GEMMA2 = dataclasses.replace(
    LLAMA,
    architecture=gemma2,
    title="Gemma2",
    trunk={
        **LLAMA.trunk,
        "layers.{i}.post_attention_layernorm": "block_{i}/attention_output_norm",
        "layers.{i}.pre_feedforward_layernorm": "block_{i}/mlp_norm",
        "layers.{i}.post_feedforward_layernorm": "block_{i}/mlp_output_norm",
    },
    tiny={**LLAMA.tiny, "sliding_window": 8, "query_pre_attn_scalar": 8},
)
GEMMA3 = dataclasses.replace(
    GEMMA2,
    architecture=gemma3,
    title="Gemma3Text",
    tiny={**GEMMA2.tiny, "sliding_window_pattern": 2},
    spellings=_gemma3_spellings,
    wrapper="gemma3",
)
