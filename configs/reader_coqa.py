"""Trains an extractive reader for CoQA. `docs/tasks.md` describes it.

python -m rlhf_jax.main --config=configs/reader_coqa.py[:variant]

(none)   laptop size: the top blocks of a SQuAD-tuned DistilBERT, on the built-in conversations
full     RoBERTa on CoQA, with the settings of Ishii et al. (2022). Not yet run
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

    c.data.train = "builtin:conversations/train"
    c.data.validation = "builtin:conversations/validation"

    c.reader.heads = "coqa"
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

    c.data.train = "hub:stanfordnlp/coqa:train"  # test on the official file, which has all the references

    c.reader.heads = "coqa"
    c.reader.batch_size = 32

    c.optimizer.learning_rate = 3e-5
    c.optimizer.warmup_steps = 1000
    c.optimizer.weight_decay = 0.01
    c.optimizer.eps = 1e-8
    c.train.epochs = 10.0
    c.train.batch_size = 120
    c.train.checkpoint_every = 500

    c.evaluation.every_epochs = 1.0
    c.evaluation.best_metric = "f1"
    return c


def tiny() -> ConfigDict:
    c = recipes.smoke_test(laptop(), "tiny-random:bert")
    c.model.trained_blocks = None
    c.optimizer.learning_rate = 3e-3
    c.evaluation.max_rows = 16
    return c


get_config = recipes.variants(__file__, laptop, full, tiny)
