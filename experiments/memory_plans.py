"""Plans full-size runs for the table in `docs/results.md`. It needs no weights, download or accelerator.

python experiments/memory_plans.py                              all rows; the GPU rows need `jax[cuda12]`
python experiments/memory_plans.py ppo Pythia-1B LoRA v5e:8     one row
"""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from rlhf_jax import load_config
from rlhf_jax.hf import tiny
from rlhf_jax.run.modes import plan

RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    "grpo": ("configs/grpo_gsm8k.py:full", {}),
    "grpo_8k": ("configs/grpo_gsm8k.py:full", {"generation.max_new_tokens": 8192}),
    "grpo_gemma": ("configs/grpo_gsm8k.py:gemma", {}),
    "reward": ("configs/reward_tldr.py:full", {}),
    "ppo": ("configs/ppo_tldr.py:pythia_1b", {}),
}
FIELDS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
MODELS = {
    "Pythia-1B": ("gpt_neox", 50304, 2048, 8192, 16, 8, 8, False),
    "Qwen2.5-1.5B": ("qwen2", 151936, 1536, 8960, 28, 12, 2, True),
    "Pythia-6.9B": ("gpt_neox", 50432, 4096, 16384, 32, 32, 32, False),
    "Qwen2.5-7B": ("qwen2", 152064, 3584, 18944, 28, 28, 4, False),
    "Llama-3.1-8B": ("llama", 128256, 4096, 14336, 32, 32, 8, False),
    "Gemma-2-2B": ("gemma2", 256000, 2304, 9216, 26, 8, 4, True),
    "Gemma-2-9B": ("gemma2", 256000, 3584, 14336, 42, 16, 8, True),
    "Gemma-3-1B": ("gemma3_text", 262144, 1152, 6912, 26, 4, 1, True),
    "Gemma-3-4B": ("gemma3_text", 262208, 2560, 10240, 34, 8, 4, True),
    "SmolLM3-3B": ("smollm3", 128256, 2048, 11008, 36, 16, 4, True),
    "Qwen3.5-0.8B": ("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, True),
    "Qwen3.5-4B": ("qwen3_5_text", 248320, 2560, 9216, 32, 16, 4, True),
    "Qwen3-30B-A3B": ("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, False),
    "ModernBERT-base": ("modernbert", 50368, 768, 1152, 22, 12, 12, True),
}
LINEAR = {
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
MORE_FIELDS = {
    "Gemma-3-1B": {"sliding_window": 512},
    "Gemma-3-4B": {"sliding_window": 1024},
    "Qwen3.5-0.8B": LINEAR | {"linear_num_value_heads": 16},
    "Qwen3.5-4B": LINEAR | {"linear_num_value_heads": 32},
    "Qwen3-30B-A3B": {
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}
TUNINGS = {"all": {}, "LoRA": {"model.lora_rank": 16}}
TUNINGS["LoRA,tensor=2"] = TUNINGS["LoRA"] | {"mesh.tensor": 2}
CASES = [
    ("grpo", "Qwen2.5-1.5B", "all", "h100:1"),
    ("grpo", "Qwen2.5-1.5B", "all", "h100:8"),
    ("grpo_8k", "Qwen2.5-1.5B", "all", "h100:1"),
    ("ppo", "Pythia-1B", "all", "h100:8"),
    ("grpo", "Llama-3.1-8B", "all", "h100:8"),
    ("grpo", "Qwen2.5-7B", "LoRA", "l4:1"),
    ("grpo", "Qwen3-30B-A3B", "LoRA", "h100:8"),
    ("ppo", "Pythia-1B", "all", "v5e:8"),
    ("ppo", "Pythia-1B", "LoRA", "v5e:1"),
    ("ppo", "Pythia-6.9B", "LoRA", "v5e:8"),
    ("grpo_gemma", "Gemma-3-1B", "LoRA", "v5e:1"),
    ("grpo_gemma", "Gemma-3-1B", "LoRA", "v5e:8"),
]
PHASES = ("load", "sample", "measure", "reward", "update", "export")


def config_of(method: str, model: str, tuning: str, folder: str, layers: int | None = None) -> Any:
    """The recipe, on a `folder` that is given the model's shape and no weights."""
    shape = dict(zip(FIELDS, MODELS[model], strict=True))
    shape |= {"max_position_embeddings": 32768, "rotary_pct": 0.25, "num_labels": 1} | MORE_FIELDS.get(
        model, {}
    )
    shape["num_hidden_layers"] = layers or shape["num_hidden_layers"]
    (Path(folder) / "config.json").write_text(json.dumps(shape))
    tiny.tokenizer().save_pretrained(folder)
    names = ["model.name"] + ["reward.classifier.name"] * (method == "ppo")
    recipe, fields = RECIPES[method]
    return load_config(recipe, **fields, **dict.fromkeys(names, folder), **TUNINGS[tuning])


def plan_of(method: str, model: str, tuning: str, target: str, layers: int | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        plan(config_of(method, model, tuning, folder, layers), folder, target=target)
        return json.loads((Path(folder) / "plan.json").read_text())


def row(case: tuple[str, ...], found: dict[str, Any]) -> str:
    def gigabytes(phase: dict[str, Any]) -> str:
        sizes = (phase[name] for name in ("peak_bytes", "estimated_bytes") if phase.get(name))
        return " / ".join(f"{size / 1e9:.1f}" for size in sizes)

    cells = [case[0].upper(), *case[1:], *(gigabytes(found["phases"].get(name, {})) for name in PHASES)]
    if decode := found["decode"]:
        cells += [str(decode["rows"]), str(decode["kernels"]), f"{decode['collective_bytes']:,}"]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", nargs="*", help="METHOD MODEL TUNING TARGET")
    parser.add_argument("--layers", type=int, help="fewer than the model has, which compiles sooner")
    args = parser.parse_args()
    for case in [tuple(args.case)] if args.case else CASES:
        print(row(case, plan_of(*case, layers=args.layers)), flush=True)
