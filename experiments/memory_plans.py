"""The memory a device of full-size PPO, computed from shapes. It needs no weights, download or accelerator.

python experiments/memory_plans.py                      the table in `docs/scaling.md`
python experiments/memory_plans.py --compile 6.9B 64    compiles each phase on 64 simulated devices
"""

import argparse
import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax import load_config, sharding
from rlhf_jax.algorithms import ppo
from rlhf_jax.build.memory import Memory
from rlhf_jax.build.recipe import Recipe
from rlhf_jax.logprobs import k1
from rlhf_jax.models import tiny
from rlhf_jax.rewards.neural import last_logits
from rlhf_jax.sequences import Sequences
from rlhf_jax.session import session

# Width, layers, heads and vocabulary of two Pythia models.
SHAPES = {"1B": (2048, 16, 8, 50304), "6.9B": (4096, 32, 32, 50432)}
MACHINES = {"One v5e": (1, 16e9), "v5e-8": (8, 16e9), "Eight H100s": (8, 80e9)}
TUNINGS = {"All": {}, "LoRA": {"model.lora_rank": 16, "train.rollout_microbatch_size": 8}}
REWARD_LENGTH = 768  # a group of one shares its whole text, which is padded to the next bucket of lengths


def recipe_of(size: str, folder: str, **fields: Any) -> Recipe:
    width, layers, heads, vocabulary = SHAPES[size]
    config = {
        "model_type": "gpt_neox",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": 2048,
        "rotary_pct": 0.25,
        "tie_word_embeddings": False,
        "num_labels": 1,
    }
    (Path(folder) / "config.json").write_text(json.dumps(config))
    tiny.tokenizer().save_pretrained(folder)
    fields |= dict.fromkeys(["model.name", "reward.classifier.name"], folder)
    config = load_config("configs/ppo_tldr.py:pythia_1b", **fields)
    return Recipe(config, {"train": ["x" * config.data.max_prompt_length]})  # a token a letter


def table(folder: str) -> None:
    print(f"| Model | Trained | Machine | State | Peak | Microbatch |\n{'|---' * 6}|")
    for size, tuning, machine in ((a, b, c) for a in SHAPES for b in TUNINGS for c in MACHINES):
        devices, capacity = MACHINES[machine]
        with sharding.imagined((1, devices, 1)):
            memory = Memory(recipe_of(size, folder, **TUNINGS[tuning]), fused=True)
            microbatch = memory.largest_microbatch(capacity)
            phases = memory.phases(microbatch or 1).values()
        state, peak = (max(getattr(x, name) for x in phases) for name in ("state", "total"))
        fits = microbatch if microbatch and peak < capacity else "does not fit"
        print(f"| {size} | {tuning} | {machine} | {state / 1e9:.1f} | {peak / 1e9:.1f} | {fits} |")


def compile_phases(recipe: Recipe) -> None:
    """Prints each phase's bytes of arguments on a device, and the most elements in any array there."""
    config, c, key, rollouts = recipe.config, recipe.config.train, jax.random.key(0), recipe.rollouts
    prompt, response, memory = config.data.max_prompt_length, config.generation.max_new_tokens, Memory(recipe)
    [(reward, judge)] = memory.judges
    state, frozen, judge = sharding.abstract((memory.state, memory.frozen, judge))

    def rows(*shape: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((c.batch_size, *shape), dtype)

    def compiled(name: str, fn: Any, *args: Any) -> Any:
        """The abstract results, with the shardings that the compiler gave them."""
        program = fn.lower(*args).compile()
        shapes = set(re.findall(r"\b(?:bf16|f32)\[([\d,]+)\]", program.as_text()))
        largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
        arguments = program.memory_analysis().argument_size_in_bytes
        print(json.dumps({"phase": name, "argument_bytes": arguments, "largest_array": largest}), flush=True)
        return program.out_info

    print(json.dumps({"phase": "plan", **memory.roles}))
    start = Sequences.unanswered(rows(prompt), rows(prompt, dtype=bool), 1)
    sampled = compiled("sample", rollouts.sample, frozen, state.trained, start, rows(), key)
    batch = compiled("measure", rollouts.measure, frozen, state.trained, sampled)[0]
    texts = Sequences.unanswered(rows(REWARD_LENGTH), rows(REWARD_LENGTH, dtype=bool), 1)
    compiled("reward", last_logits, reward.model, judge, texts, reward.rows)
    batch = batch.replace(
        scores=rows(1, dtype=jnp.float32), token_scores=rows(1, response, dtype=jnp.float32)
    )
    estimate = jax.jit(lambda batch: ppo.estimate(batch, ppo.Settings(**config.ppo), k1, config.kl.coef)[0])
    batch = compiled("estimate", estimate, batch)
    compiled("update", recipe.loop.compiled_update(state, c.microbatch_size), state, frozen, batch, key)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--compile", nargs=2, metavar=("SIZE", "DEVICES"))
    wanted = parser.parse_args().compile
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(wanted[1]) if wanted else 1)
    with tempfile.TemporaryDirectory() as scratch:
        if wanted:
            with session((recipe := recipe_of(wanted[0], scratch)).config):
                compile_phases(recipe)
        else:
            table(scratch)
