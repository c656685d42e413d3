"""ILQL learns to continue film reviews positively. `docs/results.md` has the measured scores.

python -m rlhf_jax.main --config=configs/ilql_sentiment.py[:variant]

(none)   laptop size: ILQL's heads on a frozen DistilGPT2, on the built-in reviews
full     trlX's settings: GPT-2 on IMDB, with each review's label as its return. Not yet run
tiny     random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes


def laptop() -> ConfigDict:
    c = base_config()
    c.algorithm = "ilql"
    c.task = "sentiment"
    c.note = recipes.laptop_note()

    c.model.name = "distilbert/distilgpt2"
    c.model.trained_blocks = 0  # only the heads train, so ilql.beta alone sets the KL

    c.data.train = "builtin:reviews/train"
    c.data.validation = "builtin:reviews/validation"
    c.data.max_prompt_length = 8
    c.data.max_completion_length = 12

    c.generation.max_new_tokens = 12
    c.generation.min_new_tokens = 12

    # A review's return is the classifier's score of the part that is trained on.
    c.reward.functions = ("classifier",)
    c.reward.classifier.name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    c.reward.classifier.label = "positive"

    c.ilql.gamma = 1.0
    c.ilql.lam = 1.0
    c.ilql.cql_coef = 0.0
    c.ilql.cloning_coef = 0.0
    c.ilql.q_heads = 1
    c.ilql.head_width = 32
    c.ilql.standardize = True
    c.ilql.tied = True
    c.ilql.sync_rate = 0.5
    c.ilql.beta = 12.0

    c.optimizer.learning_rate = 0.0
    c.optimizer.critic_learning_rate = 1e-3
    c.optimizer.final_fraction = 0.25
    c.optimizer.b2 = 0.999
    c.optimizer.eps = 1e-5
    c.train.steps = 200
    c.train.batch_size = 32
    c.train.checkpoint_every = 100

    c.evaluation.before = False
    c.evaluation.max_rows = 256
    c.evaluation.distinct = True
    c.evaluation.betas = (0.0, 8.0)
    return c


def full() -> ConfigDict:
    c = base_config()
    c.algorithm = "ilql"
    c.task = "sentiment"

    c.model.name = "openai-community/gpt2"

    c.data.train = "hub:stanfordnlp/imdb:train"
    c.data.validation = "hub:stanfordnlp/imdb:test"
    c.data.columns = ("reward=label",)
    c.data.max_prompt_length = 16
    c.data.max_completion_length = 48

    c.generation.max_new_tokens = 48
    c.generation.min_new_tokens = 48
    c.generation.top_k = 20

    c.reward.functions = ("classifier",)
    c.reward.classifier.name = "lvwerra/distilbert-imdb"
    c.reward.classifier.label = "1"
    c.reward.classifier.truncate = True  # half of a long review is more than the classifier reads

    c.ilql.sync_rate = 0.001
    c.ilql.sync_every = 5

    c.optimizer.learning_rate = 5e-5
    c.optimizer.schedule = "constant"
    c.optimizer.weight_decay = 1e-6
    c.optimizer.b2 = 0.95
    c.optimizer.eps = 1e-8
    c.optimizer.max_grad_norm = None
    c.train.steps = 1000
    c.train.batch_size = 128
    c.train.checkpoint_every = 200

    c.evaluation.perplexity = True
    c.evaluation.distinct = True
    c.evaluation.betas = (0.0,)
    return c


def tiny() -> ConfigDict:
    c = base_config()
    c.algorithm = "ilql"
    c.task = "sentiment"
    c.note = "This is a smoke test on random weights: its scores mean nothing."

    c.model.name = "tiny-random:gpt2"
    c.model.trained_blocks = 1

    c.data.train = "builtin:reviews/train"
    c.data.validation = "builtin:reviews/validation"
    c.data.max_prompt_length = 16
    c.data.max_completion_length = 6

    c.generation.max_new_tokens = 6
    c.generation.min_new_tokens = 6
    c.generation.top_k = 20

    c.reward.functions = ("classifier",)
    c.reward.classifier.name = "tiny-random:bert"

    c.optimizer.learning_rate = 3e-4
    c.optimizer.final_fraction = 0.25
    c.optimizer.b2 = 0.999
    c.optimizer.eps = 1e-5
    c.train.steps = 10
    c.train.batch_size = 8
    c.train.checkpoint_every = 5

    c.evaluation.max_rows = 16
    c.evaluation.perplexity = True
    c.evaluation.distinct = True
    c.evaluation.betas = (0.0,)
    return c


get_config = recipes.variants(__file__, laptop, full, tiny)
