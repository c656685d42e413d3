"""PPO on a question rewriter, with a frozen reader's F1 as the reward. See `docs/rewriting.md`.

python -m rlhf_jax.main --config=configs/ppo_rewrite_coqa.py[:variant]

(none)     laptop size: adapters on the result of `sft_rewrite.py`, on the built-in conversations
pronouns   the same on a set where only a resolved pronoun lets the reader answer
full       the settings of Ishii et al. (2022); it needs model.name and reader.name. Not yet run
tiny       random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes
from rlhf_jax.tasks.rewriting.rewriter import TOKENS, TYPE_MARKERS


def laptop() -> ConfigDict:
    c = _rewarded_by_reader()
    c.note = recipes.laptop_note()
    c.model.update(name="run:configs/sft_rewrite.py", adapter_width=64, trained_blocks=3)
    c.critic.zero_head = True
    c.data.update(train="builtin:conversations/train", validation="builtin:conversations/validation")
    c.data.max_prompt_length = 56
    # This reader was trained on single questions, and never to abstain.
    c.reader.update(name="distilbert/distilbert-base-cased-distilled-squad", use_history=False, abstain=False)
    c.reader.batch_size = 2

    c.generation.update(max_new_tokens=24, responses_per_prompt=4)
    c.score.center_groups = True
    c.evaluation.temperature = 0.0
    c.kl.coef = 0.05
    c.ppo.update(epochs=1, minibatches=2, lam=1.0)
    c.optimizer.update(learning_rate=5e-4, eps=1e-5)
    c.train.update(steps=30, batch_size=8, checkpoint_every=10)
    return c


def pronouns() -> ConfigDict:
    c = laptop()
    c.data.update(train="builtin:pronouns/train", validation="builtin:pronouns/validation")
    c.generation.max_new_tokens = 12
    return c


def full() -> ConfigDict:
    c = _rewarded_by_reader()
    c.data.train = "hub:stanfordnlp/coqa:train"  # test on the official file, which has all the references
    c.data.max_prompt_length = 150
    c.generation.update(max_new_tokens=50, min_new_tokens=3, beams=5, repetition_penalty=1.1)
    c.mixer.update(length=3, min_length=1, shrink_by=1, shrink_every=12_000, column="question")
    c.kl.update(coef=0.2, controller="horizon", target=6.0, horizon=10_000)
    c.ppo.update(epochs=1, value_coef=0.5)
    c.optimizer.update(learning_rate=1e-7, schedule="constant", eps=1e-8)
    c.train.update(epochs=6.0, batch_size=16, checkpoint_every=0, keep_checkpoints=3)
    c.evaluation.update(every_epochs=1.0, best_metric="em_plus_f1", patience=3)
    return c


def tiny() -> ConfigDict:
    c = recipes.smoke_test(laptop(), "tiny-random:gpt2")
    c.model.update(added_tokens=TOKENS, type_markers=TYPE_MARKERS)
    c.model.update(adapter_width=8, trained_blocks=None)
    c.reader.name = "tiny-random:bert"
    c.generation.update(max_new_tokens=8, responses_per_prompt=2)
    c.mixer.update(length=3, min_length=1, shrink_every=6, column="question")
    c.evaluation.update(max_rows=16, every=5, best_metric="em_plus_f1")
    c.train.batch_size = 4
    return c


def _rewarded_by_reader() -> ConfigDict:
    c = base_config()
    c.task = "rewriting"
    c.reward.functions = ("reader",)
    c.evaluation.responses_per_prompt = 1
    return c


get_config = recipes.variants(__file__, laptop, pronouns, full, tiny)
