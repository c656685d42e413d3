"""The decoder-only families. Mistral, Qwen, SmolLM, gpt-oss and Gemma reuse the names of Llama's weights."""

import dataclasses

from rlhf_jax.hf import family
from rlhf_jax.hf.family import QKV, TINY, Config, Family, Stored, Use, expert_rows, require
from rlhf_jax.models.architecture import Architecture, ClampedGate, Experts, Recurrence, Rotary


def llama(config: Config, use: Use) -> Architecture:
    require(family.rope_parameters(config), partial_rotary_factor=1.0)
    base = family.base_architecture(config)
    head_dim = config.get("head_dim") or base.head_dim
    return dataclasses.replace(
        base,
        kv_heads=config.get("num_key_value_heads") or base.heads,
        head_dim=head_dim,
        max_positions=family.context_length(config),
        norm="rms",
        norm_eps=config.get("rms_norm_eps", 1e-6),
        activation=config.get("hidden_act", "silu"),
        gated_mlp=True,
        qkv_bias=config.get("attention_bias", False),
        out_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
        positions=family.rotary(family.rope_parameters(config), head_dim),
        lm_head=family.lm_head(use, tied=config.get("tie_word_embeddings", False)),
        head=family.score_head(config, use),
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
        window=[window if x else None for x in family.layer_types(config, (not x for x in rotates))],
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
    spellings=lambda config: family.rope_spellings(family.rope_parameters(config)),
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


def _expert_count(config: Config) -> int:
    # Transformers 5 saves this setting as `num_local_experts`.
    return config.get("num_local_experts") or config["num_experts"]


def qwen3_moe(config: Config, use: Use) -> Architecture:
    require(config, use_sliding_window=False)
    base = dataclasses.replace(llama(config, use), qk_norm=True)
    sizes = config["num_experts_per_tok"], config["moe_intermediate_size"]
    experts = Experts(_expert_count(config), *sizes, config.get("norm_topk_prob", False))
    dense, every = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step", 1)
    by_layer = [None if i in dense or (i + 1) % every else experts for i in range(base.layers)]
    return base.varying(experts=by_layer)


_QWEN_EXPERTS = {"layers.{i}.mlp.gate": "block_{i}/experts/router", **expert_rows("layers.{i}.mlp.experts")}
_TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN3_MOE = dataclasses.replace(
    LLAMA,
    architecture=qwen3_moe,
    title="Qwen3Moe",
    trunk={**LLAMA.trunk, **_QWEN_EXPERTS},
    tiny={**LLAMA.tiny, **_TINY_EXPERTS},
    balance_coef=0.001,
    separate_experts=True,
    spellings=lambda config: {**LLAMA.spellings(config), "num_experts": _expert_count(config)},
)


_LINEAR_SIZES = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")


def qwen3_5(config: Config, use: Use) -> Architecture:
    """Builds the architecture of a dense Qwen3.5 text model, in which most layers are recurrent."""
    # For text, Qwen's multimodal RoPE equals ordinary RoPE, because a text token has the same position on the
    # time, height and width axes.
    unscaled = {**config, "rope_parameters": None, "rope_scaling": None, "partial_rotary_factor": None}
    base = llama({"head_dim": 256, **unscaled}, use)
    every = config.get("full_attention_interval", 4)
    rotary = family.rotary(family.rope_parameters(config, partial_rotary_factor=0.25), base.head_dim)
    base = dataclasses.replace(
        base,
        norm_offset=1.0,
        qk_norm=True,
        gated_attention=True,
        positions=rotary,
        max_positions=family.context_length(config),
    )
    recurrence = Recurrence(*(config[f"linear_{name}"] for name in _LINEAR_SIZES))
    linear = family.layer_types(config, ((i + 1) % every > 0 for i in range(base.layers)), "linear_attention")
    return base.varying(recurrence=[recurrence if x else None for x in linear])


_THEIRS, _OURS = "layers.{i}.linear_attn.", "block_{i}/recurrence/"
QWEN3_5 = dataclasses.replace(
    LLAMA,
    architecture=qwen3_5,
    title="Qwen3_5Text",
    overflows_float16=True,
    trunk={
        **LLAMA.trunk,
        "layers.{i}.self_attn.q_proj": Stored(
            ("block_{i}/attention/query", "block_{i}/attention/gate"), interleaved=True
        ),
        _THEIRS + "in_proj_qkv": Stored(tuple(_OURS + name for name in ("query", "key", "value"))),
        _THEIRS + "in_proj_z": _OURS + "gate",
        _THEIRS + "in_proj_a": _OURS + "step",
        _THEIRS + "in_proj_b": _OURS + "write",
        _THEIRS + "conv1d": _OURS + "convolution",
        _THEIRS + "A_log": Stored((_OURS + "log_rate",), bare=True),
        _THEIRS + "dt_bias": Stored((_OURS + "step_bias",), bare=True),
        _THEIRS + "norm": _OURS + "norm",
        _THEIRS + "out_proj": _OURS + "out",
    },
    tiny={
        **LLAMA.tiny,
        **{f"linear_{name}": size for name, size in zip(_LINEAR_SIZES, (2, 4, 8, 8, 4), strict=True)},
        "full_attention_interval": 2,
    },
    unused=r"^mtp\.",  # a head for speculative decoding
    spellings=lambda config: {},
    wrapper="qwen3_5",
    unwrapped_lm=True,
)


def qwen3_5_moe(config: Config, use: Use) -> Architecture:
    base = qwen3_5({**config, "intermediate_size": config["shared_expert_intermediate_size"]}, use)
    sizes = config["num_experts"], config["num_experts_per_tok"], config["moe_intermediate_size"]
    return dataclasses.replace(base, experts=Experts(*sizes, renormalize=True, shared="gated"), head=None)


QWEN3_5_MOE = dataclasses.replace(
    QWEN3_5,
    architecture=qwen3_5_moe,
    title="Qwen3_5MoeText",
    trunk={
        **{name.replace(".mlp.", ".mlp.shared_expert."): row for name, row in QWEN3_5.trunk.items()},
        **_QWEN_EXPERTS,
        "layers.{i}.mlp.shared_expert_gate": "block_{i}/shared_gate",
    },
    heads={"lm": LLAMA.heads["lm"]},
    tiny={**QWEN3_5.tiny, **_TINY_EXPERTS, "shared_expert_intermediate_size": 16},
    wrapper="qwen3_5_moe",
    balance_coef=0.001,
    separate_experts=True,
)


_GPT_OSS_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
    "rope_theta": 150000.0,
}
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _with_gpt_oss_defaults(config: Config) -> Config:
    return {**_GPT_OSS_DEFAULTS, **config, "rope_parameters": config.get("rope_parameters") or _GPT_OSS_ROPE}


def gpt_oss(config: Config, use: Use) -> Architecture:
    config = _with_gpt_oss_defaults(config)
    sizes = _expert_count(config), config["num_experts_per_tok"], config["intermediate_size"]
    clamped = ClampedGate(config["swiglu_limit"], config["swiglu_alpha"])
    experts = Experts(*sizes, renormalize=True, bias=True, clamped=clamped)
    base = dataclasses.replace(llama(config, use), attention_sinks=True, experts=experts)
    sliding = family.layer_types(config, (i % 2 == 0 for i in range(base.layers)))
    return base.varying(window=[config["sliding_window"] if x else None for x in sliding])


GPT_OSS = dataclasses.replace(
    LLAMA,
    architecture=gpt_oss,
    title="GptOss",
    overflows_float16=True,
    trunk={
        **LLAMA.trunk,
        "layers.{i}.self_attn.sinks": Stored(("block_{i}/attention/sinks",), bare=True),
        "layers.{i}.mlp.router": "block_{i}/experts/router",
        "layers.{i}.mlp.router.bias": Stored(("block_{i}/experts/router_bias",), bare=True),
        **expert_rows("layers.{i}.mlp.experts", transposed=True, interleaved=True),
    },
    tiny={**LLAMA.tiny, "sliding_window": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    spellings=lambda config: LLAMA.spellings(_with_gpt_oss_defaults(config)),
    balance_coef=0.001,
)


# Gemma's published configs omit the values that equal Transformers' defaults.
_GEMMA_DEFAULTS: Config = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_GEMMA2_DEFAULTS = {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0}
_GEMMA3_DEFAULTS = {"vocab_size": 262208, "max_position_embeddings": 131072}


def _gemma(config: Config, use: Use, period: int) -> Architecture:
    """Builds a Gemma 2 or 3 architecture. By default, one layer in every `period` has full attention."""
    require(config, use_bidirectional_attention=False)
    config = {**_GEMMA_DEFAULTS, **config}
    base = dataclasses.replace(
        llama(config, use),
        norm_offset=1.0,
        output_norms=True,
        activation=config["hidden_activation"] or _GEMMA_DEFAULTS["hidden_activation"],
        query_scale=config["query_pre_attn_scalar"] ** -0.5,
        embed_scale=config["hidden_size"] ** 0.5,
        logit_cap=config.get("final_logit_softcapping"),
    )
    sliding = family.layer_types(config, ((i + 1) % period > 0 for i in range(base.layers)))
    return base.varying(window=[config["sliding_window"] if x else None for x in sliding])


def gemma2(config: Config, use: Use) -> Architecture:
    config = {**_GEMMA2_DEFAULTS, **config}
    return dataclasses.replace(_gemma(config, use, 2), attention_cap=config["attn_logit_softcapping"])


def gemma3(config: Config, use: Use) -> Architecture:
    config = {**_GEMMA3_DEFAULTS, **config}
    unscaled = {**config, "rope_parameters": None, "rope_scaling": None}
    base = dataclasses.replace(_gemma(unscaled, use, config.get("sliding_window_pattern", 6)), qk_norm=True)
    full, local = (family.rotary(x, base.head_dim) for x in _gemma3_rope(config))
    return base.varying(positions=[local if x.window else full for x in base.blocks])


def _gemma3_rope(config: Config) -> tuple[Config, Config]:
    """Returns the RoPE parameters of the full-attention layers and of the sliding-window layers."""
    theta, local_theta = config.get("rope_theta", 1e6), config.get("rope_local_base_freq", 1e4)
    full = family.rope_of_layer_type(config, "full_attention", theta, config.get("rope_scaling"))
    return full, family.rope_of_layer_type(config, "sliding_attention", local_theta, None)


def _gemma3_spellings(config: Config) -> Config:
    full, local = _gemma3_rope({**_GEMMA3_DEFAULTS, **config})
    thetas = {"rope_theta": full["rope_theta"], "rope_local_base_freq": local["rope_theta"]}
    return {**thetas, "rope_scaling": family.rope_scaling(full)}


GEMMA2 = dataclasses.replace(
    LLAMA,
    architecture=gemma2,
    title="Gemma2",
    overflows_float16=True,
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


# The GPT-2 and GPT-NeoX (Pythia) families


def gpt2(config: Config, use: Use) -> Architecture:
    require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    config = {**config, "n_inner": config.get("n_inner") or 4 * config["n_embd"]}
    return dataclasses.replace(
        family.base_architecture(config, ("n_embd", "n_head", "n_layer", "n_inner", "n_positions")),
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        activation=config.get("activation_function", "gelu_new"),
        token_types="words",
        lm_head=family.lm_head(use, tied=config.get("tie_word_embeddings", True)),
        head=family.score_head(config, use),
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
    return family.rope_parameters(config, rope_theta=theta, partial_rotary_factor=share)


def _neox_spellings(config: Config) -> Config:
    rope_params = _neox_rope(config)
    older = {"rotary_emb_base": rope_params["rope_theta"], "rotary_pct": rope_params["partial_rotary_factor"]}
    return {**family.rope_spellings(rope_params), **older}


def gpt_neox(config: Config, use: Use) -> Architecture:
    base = family.base_architecture(config)
    return dataclasses.replace(
        base,
        norm_eps=config.get("layer_norm_eps", 1e-5),
        activation=config.get("hidden_act", "gelu"),
        parallel_residual=config.get("use_parallel_residual", True),
        qkv_bias=config.get("attention_bias", True),
        out_bias=config.get("attention_bias", True),
        positions=family.rotary(_neox_rope(config), base.head_dim),
        lm_head=family.lm_head(use, tied=config.get("tie_word_embeddings", False)),
        head=family.score_head(config, use),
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
