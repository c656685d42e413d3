"""Compiles every phase of `configs/ppo_tldr.py:pythia_1b` from abstract shapes, and counts its memory.

    python experiments/pythia_1b_memory.py

It needs no weights, download or accelerator. The figures are those that `--mode=check` would print.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax import load_config, sharding
from rlhf_jax.algorithms import ppo
from rlhf_jax.build import memory
from rlhf_jax.build.recipe import Recipe
from rlhf_jax.logprobs import k1
from rlhf_jax.models import tiny
from rlhf_jax.rewards.neural import last_logits
from rlhf_jax.sequences import Sequences
from rlhf_jax.session import session
from rlhf_jax.training.update import make_update

PYTHIA_1B = {
    "model_type": "gpt_neox",
    "vocab_size": 50304,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 8,
    "max_position_embeddings": 2048,
    "rotary_pct": 0.25,
    "tie_word_embeddings": False,
    "num_labels": 1,
}
REWARD_LENGTH = 768  # a group of one shares its whole text, which is padded to the next bucket of lengths


def plan(devices: int, *, compiled: bool = True) -> dict[str, memory.Phase]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(PYTHIA_1B))
        tiny.tokenizer().save_pretrained(folder)
        names = dict.fromkeys(["model.name", "reward.classifier.name"], folder)
        config = load_config("configs/ppo_tldr.py:pythia_1b", mesh={"data": 1, "fsdp": devices}, **names)
        with session(config):
            recipe = Recipe(config, {"train": ["x" * config.data.max_prompt_length]})  # a token a letter
            if compiled:
                compile_phases(recipe)
            return memory.estimate(recipe)


def compile_phases(recipe: Recipe) -> None:
    config, c, key, rollouts = recipe.config, recipe.config.train, jax.random.key(0), recipe.rollouts
    prompt, response = config.data.max_prompt_length, config.generation.max_new_tokens
    (state, frozen, [reward_params]), reward = memory.abstract_weights(recipe), recipe.rewards[0].fn

    def rows(*shape: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((c.batch_size, *shape), dtype)

    def compiled(fn: Any, *args: Any) -> Any:
        """The abstract results, with the shardings that the compiler gave them."""
        return fn.lower(*args).compile().out_info

    prompts = rows(prompt), rows(prompt, dtype=bool)
    sampled = compiled(rollouts.sample, frozen, state.trained, *prompts, rows(), key)
    batch = compiled(rollouts.measure, frozen, state.trained, sampled)[0]
    nothing = rows(1, 0, dtype=bool)
    texts = Sequences(rows(REWARD_LENGTH), rows(REWARD_LENGTH, dtype=bool), rows(1, 0), nothing, nothing)
    compiled(last_logits, reward.model, reward_params, texts, reward.rows)
    batch = batch.replace(
        scores=rows(1, dtype=jnp.float32), token_scores=rows(1, response, dtype=jnp.float32)
    )
    estimate = jax.jit(lambda batch: ppo.estimate(batch, ppo.Settings(**config.ppo), k1, config.kl.coef)[0])
    update = make_update(recipe.method, recipe.optimizer, c.microbatch_size)
    update = jax.jit(update, donate_argnums=0, out_shardings=(sharding.tree_shardings(state), None))
    compiled(update, state, frozen, compiled(estimate, batch), key)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print("| Devices | Phase | State | Cache | Activations | Total |\n|---|---|---|---|---|---|")
    for count in (8, 1):
        for name, phase in plan(count).items():
            print(f"| {count} | {name} |", *(f"{size / 1e9:.1f} |" for size in (*phase, phase.total)))
