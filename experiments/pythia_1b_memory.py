"""Compiles every phase of `configs/ppo_tldr.py:pythia_1b` from abstract shapes, and counts its memory.

    python experiments/pythia_1b_memory.py

It needs no weights, download or accelerator. State and cache are exact. Activations come from the formulas
below, because the CPU compiler's temporaries are no guide to an accelerator's.
"""

import json
import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlhf_jax import load_config, sharding
from rlhf_jax.algorithms import ppo
from rlhf_jax.build import recipe
from rlhf_jax.logprobs import k1
from rlhf_jax.models import tiny
from rlhf_jax.rewards.neural import last_logits
from rlhf_jax.run import session
from rlhf_jax.sequences import Sequences
from rlhf_jax.training.optimizer import AdamW
from rlhf_jax.training.update import init_state, make_update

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


class Phase(NamedTuple):
    """Bytes on one device."""

    state: int  # trained weights, optimizer, reference and reward model, which stay through every phase
    cache: int
    activations: int

    @property
    def total(self) -> int:
        return sum(self)


def placed(tree: Any) -> Any:
    shardings = sharding.tree_shardings(tree)
    return jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), tree, shardings)


def device_bytes(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def compile_phase(fn: Any, *args: Any) -> Any:
    """Compiles, and returns the abstract results with the shardings that the compiler gave them."""
    return fn.lower(*args).compile().out_info


def plan(devices: int) -> dict[str, Phase]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(PYTHIA_1B))
        tiny.tokenizer().save_pretrained(folder)
        names = dict.fromkeys(["model.name", "critic.name", "reward.classifier.name"], folder)
        config = load_config("configs/ppo_tldr.py:pythia_1b", mesh={"data": 1, "fsdp": devices}, **names)
        with session(config):
            return _plan(config, devices)


def _plan(config: Any, devices: int) -> dict[str, Phase]:
    c, key = config.train, jax.random.key(0)
    prompt, response = config.data.max_prompt_length, config.generation.max_new_tokens
    networks = recipe.networks(config)
    rollouts = recipe.rollouts(config, networks, prompt, c.steps)
    method, reward = recipe.method(config, rollouts), rollouts.rewards[0].fn
    optimizer = AdamW(
        c.steps, **{k: v for k, v in config.optimizer.items() if k != "custom"}
    ).transformation()

    trained = jax.eval_shape(networks.initial, networks.shapes(), key)
    frozen = placed(jax.eval_shape(networks.frozen, networks.shapes(), trained))
    state = placed(jax.eval_shape(lambda trained: init_state(method, optimizer, trained), trained))
    reward_params = placed(jax.eval_shape(reward.model.cast, reward.source.shapes()))

    def rows(*shape: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((c.batch_size, *shape), dtype)

    prompts = rows(prompt), rows(prompt, dtype=bool)
    sampled = compile_phase(rollouts.sample, frozen, state.trained, *prompts, rows(), key)
    batch = compile_phase(rollouts.measure, frozen, state.trained, sampled)[0]
    nothing = rows(1, 0, dtype=bool)
    texts = Sequences(rows(REWARD_LENGTH), rows(REWARD_LENGTH, dtype=bool), rows(1, 0), nothing, nothing)
    compile_phase(last_logits, reward.model, reward_params, texts, reward.rows)
    batch = batch.replace(
        scores=rows(1, dtype=jnp.float32), token_scores=rows(1, response, dtype=jnp.float32)
    )
    estimate = jax.jit(lambda batch: ppo.estimate(batch, ppo.Settings(**config.ppo), k1, config.kl.coef)[0])
    batch = compile_phase(estimate, batch)
    layout = sharding.tree_shardings(state), None
    update = jax.jit(
        make_update(method, optimizer, c.microbatch_size), donate_argnums=0, out_shardings=layout
    )
    compile_phase(update, state, frozen, batch, key)

    policy = networks.roles["policy"].model
    arch, width, length = policy.arch, policy.dtype.itemsize, prompt + response
    rollout_rows = min(c.rollout_microbatch_size, c.batch_size // devices)
    one_chunk = (jax.ShapeDtypeStruct((rollout_rows * devices, prompt), dtype) for dtype in (jnp.int32, bool))
    cache, _ = jax.eval_shape(lambda w, *x: policy.prefill(w, *x, 1, response), frozen["base"], *one_chunk)
    cache_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)) // devices

    def block(rows: int, length: int) -> int:
        """A block makes ten arrays of the model's width, two of the MLP's, and float32 attention."""
        return rows * length * ((10 * arch.width + 2 * arch.mlp_width) * width + 2 * arch.heads * length * 4)

    def logits(rows: int) -> int:
        """The logits, the softmax and its gradient, for one chunk."""
        return 3 * min(rows * response, c.logits_chunk) * arch.vocab_size * 4

    # At worst a whole network in the compute type is gathered onto each device, or cast there, at once.
    network = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(frozen["base"]))
    # With remat, policy and critic each keep every block's input; one block is live, with its gradients.
    backward = 2 * arch.layers * c.microbatch_size * length * arch.width * width
    backward += 2 * block(c.microbatch_size, length) + logits(c.microbatch_size)
    gradients = 2 * device_bytes(state.trained)  # the running sum, and a microbatch's or Adam's change
    resident = device_bytes((state, frozen, reward_params))
    return {
        "sample": Phase(resident, cache_bytes, network + block(rollout_rows, prompt)),
        "measure": Phase(resident, 0, 3 * network + block(rollout_rows, length) + logits(rollout_rows)),
        "reward": Phase(resident, 0, network + block(reward.rows, REWARD_LENGTH)),
        "advantages": Phase(resident, 0, 4 * device_bytes(batch)),
        "update": Phase(resident, 0, 2 * network + gradients + backward),
    }


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print("| Devices | Phase | State | Cache | Activations | Total |\n|---|---|---|---|---|---|")
    for count in (8, 1):
        for name, phase in plan(count).items():
            print(f"| {count} | {name} |", *(f"{size / 1e9:.1f} |" for size in (*phase, phase.total)))
