"""BERT, RoBERTa, DistilBERT and ModernBERT: encoders, used as reward models and extractive QA readers."""

import dataclasses

from rlhf_jax.hf import family
from rlhf_jax.hf.family import QKV, TINY, Config, Family, Stored, Use, require
from rlhf_jax.models.architecture import Architecture, Head, Learned


def _bert_head(config: Config, use: Use, activation: str) -> Head | None:
    return {"classifier": Head(family.label_count(config), activation=activation), "qa": Head(2)}.get(use)


def bert(config: Config, use: Use) -> Architecture:
    require(config, position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    return dataclasses.replace(
        family.base_architecture(config),
        causal=False,
        norm_eps=config.get("layer_norm_eps", 1e-12),
        post_norm=True,
        activation=config.get("hidden_act", "gelu"),
        token_types=config.get("type_vocab_size", 2),
        head=_bert_head(config, use, "tanh"),
    )


def roberta(config: Config, use: Use) -> Architecture:
    offset = config.get("pad_token_id", 1) + 1
    usable = config["max_position_embeddings"] - offset
    return dataclasses.replace(bert(config, use), positions=Learned(offset), max_positions=usable)


def distilbert(config: Config, use: Use) -> Architecture:
    as_bert = {
        "hidden_size": config["dim"],
        "num_attention_heads": config["n_heads"],
        "num_hidden_layers": config["n_layers"],
        "intermediate_size": config["hidden_dim"],
        "hidden_act": config.get("activation", "gelu"),
        "type_vocab_size": 0,
    }
    return dataclasses.replace(bert({**config, **as_bert}, use), head=_bert_head(config, use, "relu"))


_EMBEDDINGS = {
    "embeddings.word_embeddings": "embed/tokens",
    "embeddings.position_embeddings": "embed/positions",
    "embeddings.token_type_embeddings": "embed/types",
    "embeddings.LayerNorm": "embed/norm",
}
_TRUNK = _EMBEDDINGS | {
    "encoder.layer.{i}.attention.self.query": "block_{i}/attention/query",
    "encoder.layer.{i}.attention.self.key": "block_{i}/attention/key",
    "encoder.layer.{i}.attention.self.value": "block_{i}/attention/value",
    "encoder.layer.{i}.attention.output.dense": "block_{i}/attention/out",
    "encoder.layer.{i}.attention.output.LayerNorm": "block_{i}/attention_norm",
    "encoder.layer.{i}.intermediate.dense": "block_{i}/mlp/up",
    "encoder.layer.{i}.output.dense": "block_{i}/mlp/down",
    "encoder.layer.{i}.output.LayerNorm": "block_{i}/mlp_norm",
}
_QA = {"qa_outputs": "head/score"}

BERT = Family(
    bert,
    title="Bert",
    prefix="bert.",
    trunk=_TRUNK,
    heads={"classifier": {"bert.pooler.dense": "head/pool", "classifier": "head/score"}, "qa": _QA},
    tiny={**TINY, "max_position_embeddings": 512},
    unused=r"embeddings\.(position|token_type)_ids$|pooler\.|^(cls|lm_head)\.|^vocab_",
    renames={r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"},
)
ROBERTA = dataclasses.replace(
    BERT,
    architecture=roberta,
    title="Roberta",
    prefix="roberta.",
    heads={"classifier": {"classifier.dense": "head/pool", "classifier.out_proj": "head/score"}, "qa": _QA},
)
DISTILBERT = dataclasses.replace(
    BERT,
    architecture=distilbert,
    title="DistilBert",
    prefix="distilbert.",
    trunk=_EMBEDDINGS
    | {
        "transformer.layer.{i}.attention.q_lin": "block_{i}/attention/query",
        "transformer.layer.{i}.attention.k_lin": "block_{i}/attention/key",
        "transformer.layer.{i}.attention.v_lin": "block_{i}/attention/value",
        "transformer.layer.{i}.attention.out_lin": "block_{i}/attention/out",
        "transformer.layer.{i}.sa_layer_norm": "block_{i}/attention_norm",
        "transformer.layer.{i}.ffn.lin1": "block_{i}/mlp/up",
        "transformer.layer.{i}.ffn.lin2": "block_{i}/mlp/down",
        "transformer.layer.{i}.output_layer_norm": "block_{i}/mlp_norm",
    },
    heads={"classifier": {"pre_classifier": "head/pool", "classifier": "head/score"}, "qa": _QA},
    tiny={"dim": 32, "n_heads": 4, "n_layers": 2, "hidden_dim": 64, "max_position_embeddings": 512},
)


def _sliding_layers(config: Config) -> list[bool]:
    every = config.get("global_attn_every_n_layers", 3)
    return family.layer_types(config, (i % every > 0 for i in range(config["num_hidden_layers"])))


def _modernbert_rope(config: Config) -> tuple[Config, Config]:
    """Returns the RoPE parameters of the global-attention layers and of the local-attention layers."""
    theta, scaling = config.get("global_rope_theta", 16e4), config.get("rope_scaling")
    full = family.rope_of_layer_type(config, "full_attention", theta, scaling)
    local_theta = config.get("local_rope_theta", 1e4) or theta
    return full, family.rope_of_layer_type(config, "sliding_attention", local_theta, scaling)


def _modernbert_spellings(config: Config) -> Config:
    (full, local), sliding = _modernbert_rope(config), _sliding_layers(config)
    return {
        "global_rope_theta": full["rope_theta"],
        "local_rope_theta": local["rope_theta"],
        "global_attn_every_n_layers": [*sliding, False].index(False, 1),
    }


def modernbert(config: Config, use: Use) -> Architecture:
    require(config, norm_bias=False)
    base, eps = family.base_architecture(config), config.get("norm_eps", 1e-5)
    sliding = _sliding_layers(config)
    full, local = (family.rotary(x, base.head_dim) for x in _modernbert_rope(config))
    activation, bias = config.get("classifier_activation", "gelu"), config.get("classifier_bias", False)
    head = Head(family.label_count(config), activation=activation, layer_bias=bias, norm_eps=eps)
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
    modernbert,
    title="ModernBert",
    prefix="model.",
    trunk={
        "embeddings.tok_embeddings": "embed/tokens",
        "embeddings.norm": "embed/norm",
        "layers.{i}.attn_norm": "block_{i}/attention_norm",
        "layers.{i}.attn.Wqkv": Stored(QKV),
        "layers.{i}.attn.Wo": "block_{i}/attention/out",
        "layers.{i}.mlp_norm": "block_{i}/mlp_norm",
        "layers.{i}.mlp.Wi": Stored(("block_{i}/mlp/gate", "block_{i}/mlp/up")),
        "layers.{i}.mlp.Wo": "block_{i}/mlp/down",
        "final_norm": "final_norm",
    },
    heads={"classifier": {"head.dense": "head/pool", "head.norm": "head/norm", "classifier": "head/score"}},
    tiny={**TINY, "max_position_embeddings": 512, "local_attention": 8, "pad_token_id": 0},
    unused=r"^decoder\.",
    spellings=_modernbert_spellings,
)
