"""The GRPO workloads of `docs/results.md`. They measure speed, and learn nothing of use.

python -m rlhf_jax.main --config=configs/bench_grpo.py[:variant]

(none)   SmolLM2-135M; 2 prompts of 192 tokens, each with 8 responses of 32
long     2 word problems, each with 8 responses that end by themselves or at 384 tokens
tiny     random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes


def smollm2() -> ConfigDict:
    c = base_config()
    c.algorithm = "grpo"

    c.model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"

    c.data.train = "builtin:filler_192/train"
    c.data.validation = "builtin:filler_192/validation"

    c.generation.max_new_tokens = 32
    c.generation.min_new_tokens = 32
    c.generation.responses_per_prompt = 8

    c.reward.functions = ("rlhf_jax.tasks.filler:even_length",)
    c.kl.coef = 0.04
    c.kl.importance_weighted = False

    c.optimizer.learning_rate = 3e-6
    c.optimizer.eps = 1e-5
    c.train.steps = 6
    c.train.batch_size = 2

    c.evaluation.before = False
    return c


def long() -> ConfigDict:
    c = smollm2()
    c.task = "gsm8k"
    c.data.train = "builtin:word_problems/train"
    c.data.validation = "builtin:word_problems/validation"
    c.generation.max_new_tokens = 384
    c.generation.min_new_tokens = 0
    c.kl.coef = 0.0
    c.optimizer.learning_rate = 1e-8  # so that the response lengths do not drift
    return c


def tiny() -> ConfigDict:
    c = smollm2()
    c.note = "This is a smoke test on random weights: its times mean nothing."
    c.model.name = "tiny-random:llama"
    c.data.max_prompt_length = 32
    c.generation.max_new_tokens = 8
    c.generation.min_new_tokens = 8
    c.train.steps = 10
    c.evaluation.before = True
    return c


get_config = recipes.variants(__file__, smollm2, long, tiny)
