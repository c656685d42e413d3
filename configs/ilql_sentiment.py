"""ILQL on the task of `ppo_sentiment.py`. `docs/sentiment.md` has scores on real data.

python -m rlhf_jax.main --config=configs/ilql_sentiment.py[:variant]

(none)   laptop size
full     trlX's settings: GPT-2 on IMDB, with each review's label as its return. Not yet run
tiny     random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes


def laptop() -> ConfigDict:
    """A review's return is the classifier's score of the part that is trained on."""
    c = _from_ppo("")
    # Only the heads train, so all of the KL comes from the guidance, and beta sets it.
    c.model.trained_blocks = 0
    c.optimizer.update(learning_rate=0.0, critic_learning_rate=1e-3)
    c.ilql.update(cloning_coef=0.0, cql_coef=0.0, gamma=1.0, sync_rate=0.5, beta=12.0)
    c.ilql.update(q_heads=1, head_width=32, standardize=True, tied=True, lam=1.0)
    c.generation.top_k = 0
    c.train.update(steps=200, checkpoint_every=100)
    c.evaluation.update(before=False, perplexity=False, betas=(0.0, 8.0))
    return c


def full() -> ConfigDict:
    c = _from_ppo("full")
    c.task = "sentiment"
    c.model.name = "openai-community/gpt2"
    c.data.update(columns=("reward=label",), max_prompt_length=16, max_completion_length=48)
    c.ilql.update(sync_rate=0.001, sync_every=5)
    c.optimizer.update(learning_rate=5e-5, b2=0.95, max_grad_norm=None)
    c.train.update(steps=1000, batch_size=128, checkpoint_every=200)
    return c


def tiny() -> ConfigDict:
    return _from_ppo("tiny")


def _from_ppo(variant: str) -> ConfigDict:
    c, defaults = recipes.sibling(__file__, "ppo_sentiment.py", variant), base_config()
    c.algorithm = "ilql"
    c.ppo, c.critic, c.kl = defaults.ppo, defaults.critic, defaults.kl
    c.data.max_completion_length = c.generation.max_new_tokens
    c.generation.top_k = 20
    c.optimizer.b2 = 0.999
    c.evaluation.betas = (0.0,)
    return c


get_config = recipes.variants(__file__, laptop, full, tiny)
