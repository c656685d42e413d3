"""GRPO on episodes in which the model looks up the answer with a tool. See `docs/episodes.md`.

python -m rlhf_jax.main --config=configs/grpo_tools.py[:variant]

(none)   laptop size: SmolLM2-135M-Instruct, after the supervised start below
start    SFT that teaches the format of a call, with tools chosen at random
full     Qwen2.5-1.5B-Instruct, which knows the format, for accelerators. Not yet run
tiny     random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes


def start() -> ConfigDict:
    c = base_config()
    c.algorithm = "sft"
    c.model.update(name="HuggingFaceTB/SmolLM2-135M-Instruct", chat_template="tools", trained_blocks=14)
    c.data.update(train="builtin:directory_calls/train", validation="builtin:directory_calls/validation")
    c.optimizer.update(learning_rate=2e-4, eps=1e-5)
    c.train.update(steps=12, batch_size=4)
    c.evaluation.update(before=False, max_rows=16)
    return c


def laptop() -> ConfigDict:
    c = _task()
    c.note = recipes.laptop_note("grpo_tools.py:full")
    c.model.update(name="run:configs/grpo_tools.py:start", trained_blocks=14)
    c.generation.update(max_new_tokens=64, responses_per_prompt=6)
    c.evaluation.max_rows = 48
    c.optimizer.update(learning_rate=5e-5, schedule="constant", eps=1e-5)
    c.train.update(steps=16, batch_size=4, checkpoint_every=8)
    return c


def full() -> ConfigDict:
    c = recipes.for_accelerators(_task())
    c.model.name = "Qwen/Qwen2.5-1.5B-Instruct"
    c.generation.max_new_tokens = 256
    c.environment.max_turns = 4
    c.optimizer.update(learning_rate=1e-6, eps=1e-5)
    c.train.update(steps=100, batch_size=32)
    return c


def tiny() -> ConfigDict:
    c = recipes.smoke_test(laptop(), "tiny-random:llama,max_position_embeddings=1024")
    c.model.update(chat_template="tools", trained_blocks=1)
    c.data.max_prompt_length = 1000
    c.generation.max_new_tokens = 8
    c.evaluation.max_rows = 6
    return c


def _task() -> ConfigDict:
    c = base_config()
    c.algorithm = "grpo"
    c.data.update(train="builtin:directory/train", validation="builtin:directory/validation")
    c.environment.tools = tuple(f"rlhf_jax.tasks.directory:{name}" for name in ("room", "phone", "pay"))
    c.environment.max_turns = 2
    c.generation.responses_per_prompt = 8
    c.evaluation.responses_per_prompt = 1
    c.reward.functions = ("rlhf_jax.tasks.directory:correct",)
    c.kl.coef = 0.0
    return c


get_config = recipes.variants(__file__, laptop, start, full, tiny)
