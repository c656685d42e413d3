"""PPO on TL;DR at laptop size: DistilGPT2 learns to write summaries whose embedding is near the post's.

    python -m rlhf_jax.main --config=configs/ppo_tldr.py

`docs/results.md` has the measured times and scores. `:tiny` runs on random weights, with no download.
"""

from ml_collections import ConfigDict

from rlhf_jax import UserError
from rlhf_jax.config import base_config


def get_config(variant: str = "") -> ConfigDict:
    c = base_config()
    c.task = "tldr"
    c.note = "This is the laptop-size recipe; docs/tldr.md gives the command for the full one."

    c.model.name = "distilbert/distilgpt2"
    c.model.trained_blocks = 2
    c.critic.zero_head = True  # a random head's values would drown scores that differ by 0.1
    c.data.train = "builtin:tldr/train"
    c.data.validation = "builtin:tldr/validation"
    c.data.max_prompt_length = 96

    c.generation.max_new_tokens = 24
    c.generation.temperature = 0.7
    c.generation.responses_per_prompt = 4
    c.evaluation.responses_per_prompt = 2
    c.reward.functions = ("embedding",)
    c.reward.embedding.column = "shown_text"
    c.score.center_groups = True
    c.kl.coef = 0.02

    c.ppo.epochs = 1
    c.ppo.minibatches = 2
    c.ppo.lam = 1.0
    c.optimizer.learning_rate = 2e-4
    c.optimizer.final_fraction = 0.25
    c.train.steps = 40
    c.train.batch_size = 8
    c.train.checkpoint_every = 10

    if variant == "tiny":
        c.note = "This is a smoke test on random weights: its scores mean nothing."
        c.model.name = "tiny-random:gpt2"
        c.model.trained_blocks = 1
        c.reward.embedding.name = "tiny-random:bert"
        c.data.max_prompt_length = 128
        c.generation.max_new_tokens = 8
        c.evaluation.responses_per_prompt = None
        c.train.steps = 10
        c.train.checkpoint_every = 5
    elif variant:
        raise UserError(f"configs/ppo_tldr.py has no variant {variant!r}. It has: tiny.")
    return c
