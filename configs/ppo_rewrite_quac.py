"""PPO on a question rewriter for QuAC, with a frozen reader's F1 as the reward. See `docs/tasks.md`.

python -m rlhf_jax.main --config=configs/ppo_rewrite_quac.py[:variant]

(none)   laptop size: adapters on the result of `sft_rewrite.py`, on the built-in conversations
full     the settings of Ishii et al. (2022); it needs data.train, model.name and reader.name. Not yet run
tiny     random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes
from rlhf_jax.tasks.rewriting.rewriter import TOKENS, TYPE_MARKERS


def laptop() -> ConfigDict:
    c = base_config()
    c.algorithm = "ppo"
    c.task = "rewriting"
    c.note = recipes.laptop_note()

    c.model.name = "run:configs/sft_rewrite.py"
    c.model.trained_blocks = 3
    c.model.adapter_width = 64
    c.critic.zero_head = True

    c.data.train = "builtin:conversations_quac/train"
    c.data.validation = "builtin:conversations_quac/validation"
    c.data.max_prompt_length = 56

    c.generation.max_new_tokens = 24
    c.generation.responses_per_prompt = 4

    c.reward.functions = ("reader",)
    # This reader was trained on single questions, and never to abstain.
    c.reader.name = "distilbert/distilbert-base-cased-distilled-squad"
    c.reader.use_history = False
    c.reader.abstain = False
    c.reader.batch_size = 2
    c.score.center_groups = True
    c.kl.coef = 0.05

    c.ppo.epochs = 1
    c.ppo.minibatches = 2
    c.ppo.lam = 1.0

    c.optimizer.learning_rate = 5e-4
    c.optimizer.eps = 1e-5
    c.train.steps = 30
    c.train.batch_size = 8
    c.train.checkpoint_every = 10

    c.evaluation.temperature = 0.0
    c.evaluation.responses_per_prompt = 1
    return c


def full() -> ConfigDict:
    c = base_config()
    c.algorithm = "ppo"
    c.task = "rewriting"

    c.data.train = None  # give QuAC's file: the hub's copy is a script, which `datasets` no longer runs
    c.data.max_prompt_length = 150

    c.generation.max_new_tokens = 50
    c.generation.min_new_tokens = 3
    c.generation.repetition_penalty = 1.1
    c.generation.beams = 5

    c.reward.functions = ("reader",)
    c.reader.advance = 128
    c.kl.coef = 0.2
    c.kl.controller = "horizon"
    c.kl.target = 6.0
    c.kl.horizon = 10_000

    c.ppo.epochs = 1
    c.ppo.value_coef = 0.5
    c.mixer.length = 3
    c.mixer.min_length = 1
    c.mixer.shrink_by = 1
    c.mixer.shrink_every = 12_000
    c.mixer.column = "question"

    c.optimizer.learning_rate = 1e-7
    c.optimizer.schedule = "constant"
    c.optimizer.eps = 1e-8
    c.train.epochs = 6.0
    c.train.batch_size = 8
    c.train.checkpoint_every = 0
    c.train.keep_checkpoints = 3

    c.evaluation.every_epochs = 1.0
    c.evaluation.best_metric = "em_plus_f1"
    c.evaluation.patience = 3
    c.evaluation.responses_per_prompt = 1
    return c


def tiny() -> ConfigDict:
    c = recipes.smoke_test(laptop(), "tiny-random:gpt2")
    c.model.added_tokens = TOKENS
    c.model.type_markers = TYPE_MARKERS
    c.model.trained_blocks = None
    c.model.adapter_width = 8
    c.generation.max_new_tokens = 8
    c.generation.responses_per_prompt = 2
    c.reader.name = "tiny-random:bert"
    c.mixer.length = 3
    c.mixer.min_length = 1
    c.mixer.shrink_every = 6
    c.mixer.column = "question"
    c.train.batch_size = 4
    c.evaluation.every = 5
    c.evaluation.best_metric = "em_plus_f1"
    c.evaluation.max_rows = 16
    return c


get_config = recipes.variants(__file__, laptop, full, tiny)
