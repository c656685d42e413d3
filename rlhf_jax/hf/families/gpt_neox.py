"""GPT-NeoX and Pythia."""

import dataclasses

from rlhf_jax.hf.families import rope
from rlhf_jax.hf.family import TINY, Config, Family, Stored, Use, base_architecture, lm_head, score_head
from rlhf_jax.models.architecture import Architecture


def _rope(config: Config) -> Config:
    theta, share = config.get("rotary_emb_base", 10000.0), config.get("rotary_pct", 0.25)
    return rope.parameters(config, rope_theta=theta, partial_rotary_factor=share)


def _spellings(config: Config) -> Config:
    rope_params = _rope(config)
    older = {"rotary_emb_base": rope_params["rope_theta"], "rotary_pct": rope_params["partial_rotary_factor"]}
    return {**rope.both_spellings(rope_params), **older}


def architecture(config: Config, use: Use) -> Architecture:
    base = base_architecture(config)
    return dataclasses.replace(
        base,
        norm_eps=config.get("layer_norm_eps", 1e-5),
        activation=config.get("hidden_act", "gelu"),
        parallel_residual=config.get("use_parallel_residual", True),
        qkv_bias=config.get("attention_bias", True),
        out_bias=config.get("attention_bias", True),
        positions=rope.rotary(_rope(config), base.head_dim),
        lm_head=lm_head(use, tied=config.get("tie_word_embeddings", False)),
        head=score_head(config, use),
    )


_QKV = tuple(f"block_{{i}}/attention/{name}" for name in ("query", "key", "value"))

GPT_NEOX = Family(
    architecture,
    title="GPTNeoX",
    prefix="gpt_neox.",
    trunk={
        "embed_in": "embed/tokens",
        "layers.{i}.input_layernorm": "block_{i}/attention_norm",
        "layers.{i}.attention.query_key_value": Stored(_QKV, interleaved=True),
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
    spellings=_spellings,
)
