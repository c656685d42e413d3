"""PPO on TL;DR. `docs/tldr.md` has the measured times and scores.

python -m rlhf_jax.main --config=configs/ppo_tldr.py[:variant]

(none)      laptop size: Flan-T5 small, after a short `sft_tldr.py:t5`, learns summaries that stay on topic,
            end, and use their own words
hacking     reward hacking: DistilGPT2, rewarded only for an embedding near the post's, learns to quote it
t5          `hacking` with Flan-T5 small
lora        `hacking` with LoRA
pythia_1b   the full "N+" recipe (Huang et al. 2024), for accelerators. Not yet run
tiny        random weights and no download, as a smoke test
rlhf        the policy from `sft_tldr.py:t5`, and the reward from `reward_tldr.py:encoder`. Those train first
            if they have not run here. `rlhf_full` and `rlhf_tiny` use the `full` and `tiny` variants, and
            start the critic from the reward model
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes


def laptop() -> ConfigDict:
    c = t5()
    c.model.name = "run:configs/sft_tldr.py:t5"
    c.generation.max_new_tokens = 32
    c.reward.functions = ("embedding", "rlhf_jax.tasks.tldr:abstractive")
    c.score.missing_eos_penalty = 0.3
    c.kl.coef = 0.01
    c.optimizer.learning_rate = 8e-4
    c.train.update(steps=48, checkpoint_every=20)
    return c


def hacking() -> ConfigDict:
    c = base_config()
    c.task = "tldr"
    c.note = recipes.laptop_note("ppo_tldr.py:pythia_1b")

    c.model.name = "distilbert/distilgpt2"
    c.model.trained_blocks = 2
    c.critic.zero_head = True  # a random head's values would drown scores that differ by 0.1
    c.data.train = "builtin:tldr/train"
    c.data.validation = "builtin:tldr/validation"
    c.data.max_prompt_length = 96

    c.generation.max_new_tokens = 24
    c.generation.temperature = 0.7
    c.generation.responses_per_prompt = 4
    c.reward.functions = ("embedding",)
    c.reward.embedding.update(column="shown_text", truncate=True)
    c.score.center_groups = True
    c.kl.coef = 0.02

    c.ppo.epochs = 1
    c.ppo.minibatches = 2
    c.ppo.lam = 1.0
    c.optimizer.update(learning_rate=2e-4, eps=1e-5)
    c.optimizer.final_fraction = 0.25
    c.train.steps = 30
    c.train.batch_size = 8
    c.train.checkpoint_every = 10
    return c


def t5() -> ConfigDict:
    c = hacking()
    c.model.name = "google/flan-t5-small"
    c.model.trained_blocks = 4
    c.data.max_prompt_length = 128
    c.optimizer.learning_rate = 5e-4
    return c


def lora() -> ConfigDict:
    c = hacking()
    c.model.trained_blocks = 3
    c.model.lora_rank = 8
    c.optimizer.learning_rate = 2e-3
    return c


def pythia_1b() -> ConfigDict:
    c = recipes.for_accelerators(base_config())
    c.task = "tldr"
    c.model.name = "cleanrl/EleutherAI_pythia-1b-deduped__sft__tldr"
    c.reward.functions = ("classifier",)
    c.reward.classifier.name = "cleanrl/EleutherAI_pythia-1b-deduped__reward__tldr"
    c.reward.classifier.add_eos = True
    c.critic.trunk = "separate"
    c.critic.from_reward = True
    c.data.train = "hub:trl-lib/tldr:train"
    c.data.validation = "hub:trl-lib/tldr:validation"
    c.data.max_prompt_length = 512

    c.generation.max_new_tokens = 53
    c.generation.temperature = 0.7
    c.evaluation.temperature = 0.01
    c.score.missing_eos_score = -1.0
    c.kl.coef = 0.05
    c.ppo.extra_slot = True
    c.optimizer.update(learning_rate=3e-6, eps=1e-5)
    c.optimizer.max_grad_norm = None
    c.train.batch_size = 512
    c.train.steps = 1_000_000 // 512
    return c


def tiny() -> ConfigDict:
    c = recipes.smoke_test(hacking(), "tiny-random:gpt2")
    c.model.trained_blocks = 1
    c.reward.embedding.name = "tiny-random:bert"
    c.data.max_prompt_length = 128
    c.generation.max_new_tokens = 8
    return c


def rlhf() -> ConfigDict:
    c = laptop()
    c.note = recipes.laptop_note("ppo_tldr.py:rlhf_full")
    c.reward.functions = ("classifier",)
    c.reward.classifier.name = "run:configs/reward_tldr.py:encoder"
    c.data.max_prompt_length = 96  # as in the reward model's training
    c.generation.max_new_tokens = 48
    c.evaluation.update(responses_per_prompt=1, win_rate=True)
    c.score.missing_eos_penalty = 1.5  # more than a longer summary can gain
    c.kl.coef = 0.04
    c.optimizer.learning_rate = 5e-4
    c.train.steps = 24
    return c


def rlhf_full() -> ConfigDict:
    return _from_stages(pythia_1b(), ":full")


def rlhf_tiny() -> ConfigDict:
    return _from_stages(tiny(), ":tiny")


def _from_stages(c: ConfigDict, variant: str) -> ConfigDict:
    c.model.name = f"run:configs/sft_tldr.py{variant}"
    c.reward.functions = ("classifier",)
    c.reward.classifier.name = f"run:configs/reward_tldr.py{variant}"
    c.critic.update(trunk="separate", from_reward=True, zero_head=False)
    c.score.center_groups = False  # a critic copied from the reward model already gives a per-prompt baseline
    c.evaluation.win_rate = True
    return c


get_config = recipes.variants(
    __file__, laptop, hacking, t5, lora, pythia_1b, tiny, rlhf, rlhf_full, rlhf_tiny
)
