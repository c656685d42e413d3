"""BERT, RoBERTa and DistilBERT: bidirectional encoders, used as reward models and extractive QA readers."""

import dataclasses

from rlhf_jax.hf.family import TINY, Config, Family, Use, base_architecture, label_count, require
from rlhf_jax.models.architecture import Architecture, Head, Learned


def _head(config: Config, use: Use, activation: str) -> Head | None:
    return {"classifier": Head(label_count(config), activation=activation), "qa": Head(2)}.get(use)


def bert(config: Config, use: Use) -> Architecture:
    require(config, position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    return dataclasses.replace(
        base_architecture(config),
        causal=False,
        norm_eps=config.get("layer_norm_eps", 1e-12),
        post_norm=True,
        activation=config.get("hidden_act", "gelu"),
        token_types=config.get("type_vocab_size", 2),
        head=_head(config, use, "tanh"),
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
    return dataclasses.replace(bert({**config, **as_bert}, use), head=_head(config, use, "relu"))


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
