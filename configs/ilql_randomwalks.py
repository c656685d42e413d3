"""ILQL finds shortest paths in a graph from random walks through it. `docs/results.md` has the scores.

python -m rlhf_jax.main --config=configs/ilql_randomwalks.py[:variant]

(none)   trlX's graph and model: GPT-2 with two layers, from random weights. It needs no download
tiny     a few steps of a smaller model, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes


def laptop() -> ConfigDict:
    c = base_config()
    c.algorithm = "ilql"
    c.task = "randomwalks"

    c.model.name = "tiny-random:gpt2,n_embd=144,n_head=12,n_positions=16,vocab_size=21"

    c.data.train = "builtin:randomwalks/train"
    c.data.validation = "builtin:randomwalks/validation"

    c.generation.max_new_tokens = 9
    c.generation.top_k = 10

    c.ilql.tau = 0.8
    c.ilql.gamma = 0.9  # path lengths are small next to a failure's -100, so discounting favours short paths
    c.ilql.sync_rate = 0.1
    c.ilql.beta = 100.0
    c.ilql.forbidden = "rlhf_jax.tasks.randomwalks:forbidden"

    c.optimizer.learning_rate = 1e-3
    c.optimizer.schedule = "cosine"
    c.optimizer.final_fraction = 0.1
    c.optimizer.weight_decay = 1e-6
    c.optimizer.b2 = 0.95
    c.optimizer.eps = 1e-5
    c.train.steps = 500
    c.train.batch_size = 100
    c.train.microbatch_size = 100
    c.train.checkpoint_every = 250

    c.evaluation.betas = (0.0, 1.0)
    c.evaluation.responses_per_prompt = 16
    return c


def tiny() -> ConfigDict:
    c = laptop()
    c.note = "This is a smoke test: its scores mean nothing."
    c.model.name = "tiny-random:gpt2,vocab_size=21"
    c.train.steps = 10
    c.train.batch_size = 16
    c.train.checkpoint_every = 5
    c.evaluation.responses_per_prompt = 2
    return c


get_config = recipes.variants(__file__, laptop, tiny)
