"""The encoder-decoder families: BART, T5 and Flan-T5."""

import dataclasses

from rlhf_jax.hf.family import Config, Family, Rows, Stored, Use, base_architecture, lm_head, require
from rlhf_jax.models.architecture import Architecture, Learned, Relative


def bart(config: Config, use: Use) -> Architecture:
    require(config, tie_word_embeddings=True, is_encoder_decoder=True)

    def stack(name: str) -> Architecture:
        sizes = f"{name}_attention_heads", f"{name}_layers", f"{name}_ffn_dim"
        return dataclasses.replace(
            base_architecture(config, ("d_model", *sizes, "max_position_embeddings")),
            causal=name == "decoder",
            post_norm=True,
            activation=config.get("activation_function", "gelu"),
            positions=Learned(offset=2),
            embed_scale=config["d_model"] ** 0.5 if config.get("scale_embedding") else 1.0,
        )

    return dataclasses.replace(
        stack("decoder"),
        encoder=stack("encoder"),
        start_token=config.get("decoder_start_token_id", 2),
        lm_head=lm_head(use, tied=True),
        logit_bias=True,
    )


def _bart_rows(theirs: str, ours: str) -> dict[str, str]:
    layer, block = theirs + ".layers.{i}", ours + "block_{i}"
    return {
        f"{theirs}.embed_positions": f"{ours}embed/positions",
        f"{theirs}.layernorm_embedding": f"{ours}embed/norm",
        f"{layer}.self_attn.q_proj": f"{block}/attention/query",
        f"{layer}.self_attn.k_proj": f"{block}/attention/key",
        f"{layer}.self_attn.v_proj": f"{block}/attention/value",
        f"{layer}.self_attn.out_proj": f"{block}/attention/out",
        f"{layer}.self_attn_layer_norm": f"{block}/attention_norm",
        f"{layer}.fc1": f"{block}/mlp/up",
        f"{layer}.fc2": f"{block}/mlp/down",
        f"{layer}.final_layer_norm": f"{block}/mlp_norm",
    }


BART = Family(
    bart,
    title="Bart",
    prefix="model.",
    trunk={
        "shared": "embed/tokens",
        **_bart_rows("encoder", "encoder/"),
        **_bart_rows("decoder", ""),
        "decoder.layers.{i}.encoder_attn.q_proj": "block_{i}/cross_attention/query",
        "decoder.layers.{i}.encoder_attn.k_proj": "block_{i}/memory/key",
        "decoder.layers.{i}.encoder_attn.v_proj": "block_{i}/memory/value",
        "decoder.layers.{i}.encoder_attn.out_proj": "block_{i}/cross_attention/out",
        "decoder.layers.{i}.encoder_attn_layer_norm": "block_{i}/cross_norm",
    },
    heads={"lm": {"final_logits_bias": Stored(("lm_head/bias",), buffer=True)}},
    tiny={
        "d_model": 32,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
        "max_position_embeddings": 1024,
        "forced_eos_token_id": None,
    },
    lm_class="ForConditionalGeneration",
    unused=r"coder\.version$",
    token_copies=("model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight", "lm_head.weight"),
)


def t5(config: Config, use: Use) -> Architecture:
    kind = config.get("feed_forward_proj", "relu")
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    buckets = config.get("relative_attention_num_buckets", 32)
    encoder = Architecture(
        vocab_size=config["vocab_size"],
        width=config["d_model"],
        layers=config["num_layers"],
        heads=config["num_heads"],
        kv_heads=config["num_heads"],
        head_dim=config["d_kv"],
        mlp_width=config["d_ff"],
        max_positions=None,
        causal=False,
        norm="rms",
        norm_eps=config.get("layer_norm_epsilon", 1e-6),
        activation=config.get("dense_act_fn", activation),
        gated_mlp=config.get("is_gated_act", kind.startswith("gated-")),
        qkv_bias=False,
        out_bias=False,
        mlp_bias=False,
        scale_attention=False,
        positions=Relative(buckets, config.get("relative_attention_max_distance", 128)),
    )
    # Transformers 5 saves `tie_word_embeddings = true` for every T5. Only `scale_decoder_outputs = false`
    # shows that the embeddings are untied.
    tied = config.get("tie_word_embeddings", True)
    scaled = config.get("scale_decoder_outputs", tied)
    start = config.get("decoder_start_token_id")
    return dataclasses.replace(
        encoder,
        layers=config.get("num_decoder_layers") or encoder.layers,
        causal=True,
        encoder=encoder,
        start_token=config.get("pad_token_id", 0) if start is None else start,
        lm_head=lm_head(use, tied=tied and scaled),
        logit_scale=encoder.width**-0.5 if scaled else 1.0,
    )


def _t5_rows(theirs: str, ours: str, mlp: int) -> Rows:
    layer, block = theirs + ".block.{i}.layer", ours + "block_{i}"
    up = (f"{block}/mlp/up",)
    return {
        f"{theirs}.block.0.layer.0.SelfAttention.relative_attention_bias": f"{ours}embed/relative",
        f"{layer}.0.layer_norm": f"{block}/attention_norm",
        f"{layer}.0.SelfAttention.q": f"{block}/attention/query",
        f"{layer}.0.SelfAttention.k": f"{block}/attention/key",
        f"{layer}.0.SelfAttention.v": f"{block}/attention/value",
        f"{layer}.0.SelfAttention.o": f"{block}/attention/out",
        f"{layer}.{mlp}.layer_norm": f"{block}/mlp_norm",
        f"{layer}.{mlp}.DenseReluDense.wi_0": f"{block}/mlp/gate",
        f"{layer}.{mlp}.DenseReluDense.wi_1": Stored(up, only_if=lambda arch: arch.gated_mlp),
        f"{layer}.{mlp}.DenseReluDense.wi": Stored(up, only_if=lambda arch: not arch.gated_mlp),
        f"{layer}.{mlp}.DenseReluDense.wo": f"{block}/mlp/down",
        f"{theirs}.final_layer_norm": f"{ours}final_norm",
    }


T5 = Family(
    t5,
    title="T5",
    overflows_float16=True,
    prefix="",
    trunk={
        "shared": "embed/tokens",
        **_t5_rows("encoder", "encoder/", mlp=1),
        **_t5_rows("decoder", "", mlp=2),
        "decoder.block.{i}.layer.1.layer_norm": "block_{i}/cross_norm",
        "decoder.block.{i}.layer.1.EncDecAttention.q": "block_{i}/cross_attention/query",
        "decoder.block.{i}.layer.1.EncDecAttention.k": "block_{i}/memory/key",
        "decoder.block.{i}.layer.1.EncDecAttention.v": "block_{i}/memory/value",
        "decoder.block.{i}.layer.1.EncDecAttention.o": "block_{i}/cross_attention/out",
    },
    heads={"lm": {"lm_head": "lm_head"}},
    tiny={
        "d_model": 32,
        "num_heads": 4,
        "d_kv": 8,
        "num_layers": 2,
        "d_ff": 64,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
    },
    lm_class="ForConditionalGeneration",
    unused=r"EncDecAttention\.relative_attention_bias",
    token_copies=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
    spellings=lambda config: {"tie_word_embeddings": t5(config, "lm").lm_head == "tied"},
)
