"""ILQL finds shortest paths in a graph from random walks through it. `docs/ilql.md` has the measured scores.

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
    c.data.update(train="builtin:randomwalks/train", validation="builtin:randomwalks/validation")

    c.ilql.update(tau=0.8, sync_rate=0.1, beta=100.0, forbidden="rlhf_jax.tasks.randomwalks:forbidden")
    c.ilql.gamma = 0.9  # path lengths are small next to a failure's -100, so discounting favours short paths
    c.generation.update(max_new_tokens=9, top_k=10)
    c.evaluation.update(responses_per_prompt=16, betas=(0.0, 1.0))
    c.optimizer.update(learning_rate=1e-3, schedule="cosine", final_fraction=0.1, b2=0.95, weight_decay=1e-6)
    c.optimizer.eps = 1e-5
    c.train.update(steps=500, batch_size=100, microbatch_size=100, checkpoint_every=250)
    return c


def tiny() -> ConfigDict:
    c = laptop()
    c.note = "This is a smoke test: its scores mean nothing."
    c.model.name = "tiny-random:gpt2,vocab_size=21"
    c.evaluation.responses_per_prompt = 2
    c.train.update(steps=10, batch_size=16, checkpoint_every=5)
    return c


get_config = recipes.variants(__file__, laptop, tiny)
