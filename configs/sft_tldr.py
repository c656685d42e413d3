"""Supervised fine-tuning on TL;DR. `docs/tldr.md` describes the task.

python -m rlhf_jax.main --config=configs/sft_tldr.py[:variant]

(none)   laptop size: DistilGPT2 on the built-in posts
t5       Flan-T5 small on the same posts, from which `ppo_tldr.py` starts
full     Pythia-1B on `trl-lib/tldr` (Huang et al. 2024), for accelerators. Not yet run
tiny     random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes


def laptop() -> ConfigDict:
    c = base_config()
    c.note = recipes.laptop_note("sft_tldr.py:full")
    c.algorithm = "sft"
    c.task = "tldr"
    c.model.name = "distilbert/distilgpt2"
    c.model.trained_blocks = 2
    c.data.train = "builtin:tldr/train"
    c.data.validation = "builtin:tldr/validation"
    c.data.max_prompt_length = 96

    c.optimizer.update(learning_rate=3e-4, eps=1e-5)
    c.train.steps = 30
    c.train.batch_size = 8
    return c


def t5() -> ConfigDict:
    c = laptop()
    c.model.update(name="google/flan-t5-small", trained_blocks=None)
    c.data.max_prompt_length = 128
    c.evaluation.before = False
    c.train.update(steps=None, epochs=1.0)  # more would memorise the references that PPO is rewarded for
    return c


def full() -> ConfigDict:
    c = recipes.for_accelerators(base_config())
    c.algorithm = "sft"
    c.task = "tldr"
    c.model.name = "EleutherAI/pythia-1b-deduped"
    c.data.train = "hub:trl-lib/tldr:train"
    c.data.validation = "hub:trl-lib/tldr:validation"
    c.data.update(max_prompt_length=512, max_completion_length=128)
    c.evaluation.max_rows = 4096

    c.optimizer.update(learning_rate=3e-6, eps=1e-5)
    c.optimizer.schedule = "cosine"
    c.train.epochs = 1.0
    c.train.batch_size = 128
    c.train.checkpoint_every = 200
    return c


def tiny() -> ConfigDict:
    c = recipes.smoke_test(laptop(), "tiny-random:gpt2")
    c.model.trained_blocks = 1
    c.data.max_prompt_length = 128
    c.evaluation.max_rows = 32
    c.optimizer.learning_rate = 3e-3
    return c


get_config = recipes.variants(__file__, laptop, t5, full, tiny)
