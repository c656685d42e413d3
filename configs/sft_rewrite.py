"""Supervised question rewriting. `docs/results.md` has the measured scores.

python -m rlhf_jax.main --config=configs/sft_rewrite.py[:variant]

(none)   laptop size: DistilGPT2 on the built-in conversations. For CANARD or QReCC, give data.train
t5       the same with Flan-T5 small
full     GPT-2 with the settings of Ishii et al. (2022); it needs data.train. Not yet run
tiny     random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes
from rlhf_jax.tasks.rewriting.rewriter import TOKENS, TYPE_MARKERS


def laptop() -> ConfigDict:
    c = base_config()
    c.algorithm = "sft"
    c.task = "rewriting"
    c.note = recipes.laptop_note("sft_rewrite.py:full")

    c.model.name = "distilbert/distilgpt2"
    c.model.added_tokens = TOKENS
    c.model.type_markers = TYPE_MARKERS

    c.data.train = "builtin:conversations/train"
    c.data.validation = "builtin:conversations/validation"
    c.data.max_prompt_length = 56

    c.optimizer.learning_rate = 2e-4
    c.optimizer.warmup_steps = 4
    c.optimizer.eps = 1e-5
    c.train.steps = 40
    c.train.batch_size = 16
    return c


def t5() -> ConfigDict:
    c = laptop()
    c.model.name = "google/flan-t5-small"
    c.model.type_markers = ()
    c.optimizer.learning_rate = 5e-4
    return c


def full() -> ConfigDict:
    c = base_config()
    c.algorithm = "sft"
    c.task = "rewriting"

    c.model.name = "openai-community/gpt2"
    c.model.added_tokens = TOKENS
    c.model.type_markers = TYPE_MARKERS

    c.data.max_prompt_length = 192
    c.data.max_completion_length = 64

    c.optimizer.learning_rate = 3e-5
    c.optimizer.warmup_steps = 500
    c.optimizer.eps = 1e-6
    c.train.epochs = 10.0
    c.train.batch_size = 64
    c.train.checkpoint_every = 500

    c.evaluation.every_epochs = 1.0
    c.evaluation.best_metric = "loss"
    c.evaluation.patience = 3
    return c


def tiny() -> ConfigDict:
    c = recipes.smoke_test(laptop(), "tiny-random:gpt2")
    c.data.max_completion_length = 28
    c.optimizer.learning_rate = 3e-3
    c.train.batch_size = 8
    return c


get_config = recipes.variants(__file__, laptop, t5, full, tiny)
