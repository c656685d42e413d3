"""Trains an extractive reader for QuAC. `docs/results.md` has the measured scores.

python -m rlhf_jax.main --config=configs/reader_quac.py[:variant]

(none)   laptop size: the top blocks of a SQuAD-tuned DistilBERT, on the built-in conversations
full     RoBERTa on QuAC, with the settings of Ishii et al. (2022); it needs data.train. Not yet run
tiny     random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes


def laptop() -> ConfigDict:
    c = base_config()
    c.algorithm = "reader"
    c.task = "rewriting"
    c.note = recipes.laptop_note()

    c.model.name = "distilbert/distilbert-base-cased-distilled-squad"
    c.model.trained_blocks = 2

    c.data.train = "builtin:conversations_quac/train"
    c.data.validation = "builtin:conversations_quac/validation"

    c.reader.heads = "quac"
    c.reader.window = 384
    # Half of the windows hold no answer, so a short run would mainly teach the reader to abstain.
    c.reader.abstain = False
    c.reader.batch_size = 2

    c.optimizer.learning_rate = 2e-4
    c.optimizer.eps = 1e-5
    c.train.steps = 30
    c.train.batch_size = 8
    c.train.microbatch_size = 4
    return c


def full() -> ConfigDict:
    c = base_config()
    c.algorithm = "reader"
    c.task = "rewriting"

    c.model.name = "FacebookAI/roberta-base"

    c.data.train = None  # give QuAC's file: the hub's copy is a script, which `datasets` no longer runs

    c.reader.heads = "quac"
    c.reader.advance = 128
    c.reader.batch_size = 32

    c.optimizer.learning_rate = 3e-5
    c.optimizer.weight_decay = 0.01
    c.optimizer.eps = 1e-8
    c.train.epochs = 10.0
    c.train.batch_size = 120
    c.train.checkpoint_every = 500

    c.evaluation.every_epochs = 1.0
    c.evaluation.best_metric = "f1"
    return c


def tiny() -> ConfigDict:
    c = base_config()
    c.algorithm = "reader"
    c.task = "rewriting"
    c.note = "This is a smoke test on random weights: its scores mean nothing."

    c.model.name = "tiny-random:bert"

    c.data.train = "builtin:conversations_quac/train"
    c.data.validation = "builtin:conversations_quac/validation"

    c.reader.heads = "quac"
    c.reader.batch_size = 2

    c.optimizer.learning_rate = 3e-3
    c.optimizer.eps = 1e-5
    c.train.steps = 10
    c.train.batch_size = 8
    c.train.microbatch_size = 4
    c.train.checkpoint_every = 5

    c.evaluation.max_rows = 16
    return c


get_config = recipes.variants(__file__, laptop, full, tiny)
