"""NLPO on TL;DR with a T5 model. `docs/algorithms.md` describes the method.

python -m rlhf_jax.main --config=configs/nlpo_tldr.py[:variant]

(none)   laptop size: Flan-T5 small on the built-in posts, with the reward of `ppo_tldr.py:hacking`
full     T5 base on `trl-lib/tldr`, with RL4LMs' settings for summarising, but ROUGE-L as the reward.
         Not yet run
tiny     random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes


def laptop() -> ConfigDict:
    c = base_config()
    c.algorithm = "nlpo"
    c.task = "tldr"
    c.note = recipes.laptop_note("nlpo_tldr.py:full")

    c.model.name = "google/flan-t5-small"
    c.model.trained_blocks = 4
    c.critic.zero_head = True  # a random head's values would drown scores that differ by 0.1

    c.data.train = "builtin:tldr/train"
    c.data.validation = "builtin:tldr/validation"
    c.data.max_prompt_length = 128

    c.generation.max_new_tokens = 24
    c.generation.temperature = 0.7
    c.generation.responses_per_prompt = 4

    c.reward.functions = ("embedding",)
    c.reward.embedding.column = "shown_text"
    c.reward.embedding.truncate = True
    c.score.center_groups = True
    c.kl.coef = 0.02

    c.ppo.epochs = 1
    c.ppo.minibatches = 2
    c.ppo.lam = 1.0
    c.nlpo.mask_type = "learned_top_p"
    c.nlpo.top_mask = 0.9
    c.nlpo.refresh_every = 5

    c.optimizer.learning_rate = 5e-4
    c.optimizer.final_fraction = 0.25
    c.optimizer.eps = 1e-5
    c.train.steps = 30
    c.train.batch_size = 8
    c.train.checkpoint_every = 10
    return c


def full() -> ConfigDict:
    c = base_config()
    c.algorithm = "nlpo"
    c.task = "tldr"

    c.model.name = "google-t5/t5-base"
    c.critic.trunk = "separate"

    c.data.train = "hub:trl-lib/tldr:train"
    c.data.validation = "hub:trl-lib/tldr:validation"
    c.data.max_prompt_length = 512

    c.generation.max_new_tokens = 53
    c.generation.top_k = 100

    c.reward.functions = ("rougeL",)
    c.kl.coef = 0.001
    c.kl.controller = "fixed_gain"
    c.kl.target = 0.2

    c.ppo.epochs = 5
    c.ppo.minibatches = 48
    c.ppo.value_clip = None
    c.ppo.value_coef = 1.0
    c.ppo.gamma = 0.99
    c.nlpo.mask_type = "learned_top_p"
    c.nlpo.top_mask = 0.9
    c.nlpo.refresh_every = 20

    c.optimizer.learning_rate = 2e-6
    c.optimizer.schedule = "constant"
    c.optimizer.weight_decay = 1e-6
    c.optimizer.eps = 1e-8
    c.optimizer.max_grad_norm = 0.5
    c.train.steps = 100
    # RL4LMs counts in tokens: 5,120 per rollout and 64 per minibatch.
    c.train.batch_size = 96
    c.train.checkpoint_every = 10
    return c


def tiny() -> ConfigDict:
    c = recipes.smoke_test(laptop(), "tiny-random:t5")
    c.model.trained_blocks = 1
    c.generation.max_new_tokens = 8
    c.reward.embedding.name = "tiny-random:bert"
    c.optimizer.learning_rate = 2e-4
    return c


get_config = recipes.variants(__file__, laptop, full, tiny)
