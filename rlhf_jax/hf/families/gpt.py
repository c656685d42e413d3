"""GPT-2 and DistilGPT2, and GPT-NeoX and Pythia."""

import dataclasses

from rlhf_jax.hf.families import rope
from rlhf_jax.hf.family import (
    QKV,
    TINY,
    Config,
    Family,
    Stored,
    Use,
    base_architecture,
    lm_head,
    require,
    score_head,
)
from rlhf_jax.models.architecture import Architecture


def gpt2(config: Config, use: Use) -> Architecture:
    require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    width, heads = config["n_embd"], config["n_head"]
    return Architecture(
        vocab_size=config["vocab_size"],
        width=width,
        layers=config["n_layer"],
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        mlp_width=config.get("n_inner") or 4 * width,
        max_positions=config["n_positions"],
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        activation=config.get("activation_function", "gelu_new"),
        token_types="words",
        lm_head=lm_head(use, tied=config.get("tie_word_embeddings", True)),
        head=score_head(config, use),
    )


GPT2 = Family(
    gpt2,
    title="GPT2",
    prefix="transformer.",
    trunk={
        "wte": "embed/tokens",
        "wpe": "embed/positions",
        "h.{i}.ln_1": "block_{i}/attention_norm",
        "h.{i}.attn.c_attn": Stored(QKV, transposed=True),
        "h.{i}.attn.c_proj": Stored(("block_{i}/attention/out",), transposed=True),
        "h.{i}.ln_2": "block_{i}/mlp_norm",
        "h.{i}.mlp.c_fc": Stored(("block_{i}/mlp/up",), transposed=True),
        "h.{i}.mlp.c_proj": Stored(("block_{i}/mlp/down",), transposed=True),
        "ln_f": "final_norm",
    },
    heads={"lm": {"lm_head": "lm_head"}, "classifier": {"score": "head/score"}},
    tiny={"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 512},
    lm_class="LMHeadModel",
    unused=r"\.attn\.(masked_)?bias$",
)


def _neox_rope(config: Config) -> Config:
    theta, share = config.get("rotary_emb_base", 10000.0), config.get("rotary_pct", 0.25)
    return rope.parameters(config, rope_theta=theta, partial_rotary_factor=share)


def _neox_spellings(config: Config) -> Config:
    rope_params = _neox_rope(config)
    older = {"rotary_emb_base": rope_params["rope_theta"], "rotary_pct": rope_params["partial_rotary_factor"]}
    return {**rope.both_spellings(rope_params), **older}


def gpt_neox(config: Config, use: Use) -> Architecture:
    base = base_architecture(config)
    return dataclasses.replace(
        base,
        norm_eps=config.get("layer_norm_eps", 1e-5),
        activation=config.get("hidden_act", "gelu"),
        parallel_residual=config.get("use_parallel_residual", True),
        qkv_bias=config.get("attention_bias", True),
        out_bias=config.get("attention_bias", True),
        positions=rope.rotary(_neox_rope(config), base.head_dim),
        lm_head=lm_head(use, tied=config.get("tie_word_embeddings", False)),
        head=score_head(config, use),
    )


GPT_NEOX = Family(
    gpt_neox,
    title="GPTNeoX",
    prefix="gpt_neox.",
    trunk={
        "embed_in": "embed/tokens",
        "layers.{i}.input_layernorm": "block_{i}/attention_norm",
        "layers.{i}.attention.query_key_value": Stored(QKV, interleaved=True),
        "layers.{i}.attention.dense": "block_{i}/attention/out",
        "layers.{i}.post_attention_layernorm": "block_{i}/mlp_norm",
        "layers.{i}.mlp.dense_h_to_4h": "block_{i}/mlp/up",
        "layers.{i}.mlp.dense_4h_to_h": "block_{i}/mlp/down",
        "final_layer_norm": "final_norm",
    },
    heads={"lm": {"embed_out": "lm_head"}, "classifier": {"score": "head/score"}},
    tiny={**TINY, "max_position_embeddings": 1024},
    unused=r"\.attention\.(masked_)?bias$|\.inv_freq$",
    renames={r"^lm_head\.": "embed_out."},
    spellings=_neox_spellings,
)
