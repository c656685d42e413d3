"""The `ppo` workload of `docs/results.md`. It measures speed, and learns nothing of use.

python -m rlhf_jax.main --config=configs/bench_ppo.py[:variant]

(none)   DistilGPT2 as policy, reference, critic and reward model; 16 prompts of 64 to 192 tokens, each with
         one response of 32
groups   4 prompts with 4 responses each
reward   makes the reward model, which is DistilGPT2 with a new head. The others run this first
tiny     random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes


def single() -> ConfigDict:
    c = base_config()
    c.algorithm = "ppo"

    c.model.name = "distilbert/distilgpt2"
    c.critic.trunk = "separate"
    c.critic.from_reward = True

    c.data.train = "builtin:filler_64_192/train"
    c.data.validation = "builtin:filler_64_192/validation"

    c.generation.max_new_tokens = 32
    c.generation.min_new_tokens = 32

    c.reward.functions = ("classifier",)
    c.reward.classifier.name = "run:configs/bench_ppo.py:reward"

    c.ppo.epochs = 2
    c.ppo.minibatches = 2

    c.optimizer.learning_rate = 3e-6
    c.optimizer.eps = 1e-5
    c.train.steps = 6
    c.train.batch_size = 16

    c.evaluation.before = False
    return c


def groups() -> ConfigDict:
    c = single()
    c.generation.responses_per_prompt = 4
    c.train.batch_size = 4
    return c


def reward() -> ConfigDict:
    c = base_config()
    c.algorithm = "reward_model"
    c.task = "tldr"

    c.model.name = "distilbert/distilgpt2"
    c.model.trained_blocks = 0

    c.data.train = "builtin:tldr_pairs/train"
    c.data.max_prompt_length = 64
    c.data.max_completion_length = 16

    c.reward_model.normalize_rows = 0

    c.optimizer.learning_rate = 3e-6
    c.optimizer.eps = 1e-5
    c.train.steps = 1
    c.train.batch_size = 2

    c.evaluation.before = False
    c.evaluation.max_rows = 2
    return c


def tiny() -> ConfigDict:
    c = single()
    c.note = "This is a smoke test on random weights: its times mean nothing."
    c.model.name = "tiny-random:gpt2"
    c.data.max_prompt_length = 32
    c.generation.max_new_tokens = 8
    c.generation.min_new_tokens = 8
    c.reward.classifier.name = "tiny-random:gpt2"
    c.reward.classifier.truncate = True  # at one token per byte, the prompts are too long for it
    c.train.steps = 10
    c.evaluation.before = True
    return c


get_config = recipes.variants(__file__, single, groups, reward, tiny)
