"""Trains the CoQA reader. `docs/rewriting.md` describes it.

python -m rlhf_jax.main --config=configs/reader_coqa.py[:variant]

(none)   laptop size: the top blocks of a SQuAD-tuned DistilBERT, on the built-in conversations
full     RoBERTa on CoQA, with the settings of Ishii et al. (2022). Not yet run
tiny     random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes


def laptop() -> ConfigDict:
    c = _reader("distilbert/distilbert-base-cased-distilled-squad")
    c.note = recipes.laptop_note()
    c.model.trained_blocks = 2
    c.data.update(train="builtin:conversations/train", validation="builtin:conversations/validation")
    c.reader.batch_size = 2
    c.optimizer.update(learning_rate=2e-4, eps=1e-5)
    c.train.update(steps=30, batch_size=8, microbatch_size=4)
    return c


def full() -> ConfigDict:
    c = _reader("FacebookAI/roberta-base")
    c.data.train = "hub:stanfordnlp/coqa:train"  # test on the official file, which has all the references
    c.reader.batch_size = 32
    c.optimizer.update(learning_rate=3e-5, weight_decay=0.01, eps=1e-8, warmup_steps=1000)
    c.train.update(epochs=10.0, batch_size=120, checkpoint_every=500)
    c.evaluation.update(every_epochs=1.0, best_metric="f1")
    return c


def tiny() -> ConfigDict:
    c = recipes.smoke_test(laptop(), "tiny-random:bert")
    c.model.trained_blocks = None
    c.evaluation.max_rows = 16
    c.optimizer.learning_rate = 3e-3
    return c


def _reader(name: str) -> ConfigDict:
    c = base_config()
    c.update(algorithm="reader", task="rewriting")
    c.model.name = name
    c.reader.heads = "coqa"
    return c


get_config = recipes.variants(__file__, laptop, full, tiny)
