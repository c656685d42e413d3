"""Qwen3 with a mixture of experts."""

import dataclasses

from rlhf_jax.hf.families.llama import LLAMA, llama
from rlhf_jax.hf.family import Config, Use, require
from rlhf_jax.models.architecture import Architecture, Experts


def _expert_count(config: Config) -> int:
    return config.get("num_local_experts") or config["num_experts"]  # Transformers 5 saves the first name


def architecture(config: Config, use: Use) -> Architecture:
    require(config, use_sliding_window=False)
    base = dataclasses.replace(llama(config, use), qk_norm=True)
    sizes = config["num_experts_per_tok"], config["moe_intermediate_size"]
    experts = Experts(_expert_count(config), *sizes, config.get("norm_topk_prob", False))
    dense, every = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step", 1)
    return base.varying(
        experts=[None if i in dense or (i + 1) % every else experts for i in range(base.layers)]
    )


QWEN3_MOE = dataclasses.replace(
    LLAMA,
    architecture=architecture,
    title="Qwen3Moe",
    trunk={
        **LLAMA.trunk,
        "layers.{i}.mlp.gate": "block_{i}/experts/router",
        **{f"layers.{{i}}.mlp.experts.{x}_proj": f"block_{{i}}/experts/{x}" for x in ("gate", "up", "down")},
    },
    tiny={**LLAMA.tiny, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    spellings=lambda config: {**LLAMA.spellings(config), "num_experts": _expert_count(config)},
)
