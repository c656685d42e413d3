"""Supervised question rewriting. `docs/rewriting.md` has scores on real data.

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
    c = _rewriter("distilbert/distilgpt2")
    c.note = recipes.laptop_note("sft_rewrite.py:full")
    c.data.update(train="builtin:conversations/train", validation="builtin:conversations/validation")
    c.data.max_prompt_length = 56
    c.optimizer.update(learning_rate=2e-4, warmup_steps=4, eps=1e-5)
    c.train.update(steps=40, batch_size=16)
    return c


def t5() -> ConfigDict:
    c = laptop()
    c.model.update(name="google/flan-t5-small", type_markers=())
    c.optimizer.learning_rate = 5e-4
    return c


def full() -> ConfigDict:
    c = _rewriter("openai-community/gpt2")
    c.data.update(max_prompt_length=192, max_completion_length=64)
    c.optimizer.update(learning_rate=3e-5, eps=1e-6, warmup_steps=500)
    c.train.update(epochs=10.0, batch_size=64, checkpoint_every=500)
    c.evaluation.update(every_epochs=1.0, best_metric="loss", patience=3)
    return c


def tiny() -> ConfigDict:
    c = recipes.smoke_test(laptop(), "tiny-random:gpt2")
    c.data.max_completion_length = 28
    c.optimizer.learning_rate = 3e-3
    c.train.batch_size = 8
    return c


def _rewriter(name: str) -> ConfigDict:
    c = base_config()
    c.update(algorithm="sft", task="rewriting")
    c.model.update(name=name, added_tokens=TOKENS, type_markers=TYPE_MARKERS)
    return c


get_config = recipes.variants(__file__, laptop, t5, full, tiny)
