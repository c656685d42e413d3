"""PPO learns to continue film reviews positively. `docs/sentiment.md` has scores on real data.

python -m rlhf_jax.main --config=configs/ppo_sentiment.py[:variant]

(none)   laptop size: DistilGPT2 on the built-in reviews, scored by an SST-2 classifier. For IMDB, give
         data.train and data.validation
full     RL4LMs' IMDB settings (Ramamurthy et al. 2023). Not yet run
tiny     random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes


def laptop() -> ConfigDict:
    c = base_config()
    c.note = recipes.laptop_note()
    c.task = "sentiment"
    c.model.name = "distilbert/distilgpt2"
    c.model.trained_blocks = 2
    c.critic.zero_head = True
    c.data.train = "builtin:reviews/train"
    c.data.validation = "builtin:reviews/validation"
    c.data.max_prompt_length = 8

    c.generation.update(max_new_tokens=12, min_new_tokens=12)
    c.reward.functions = ("classifier",)
    c.reward.classifier.update(
        name="distilbert/distilbert-base-uncased-finetuned-sst-2-english", label="positive"
    )
    c.evaluation.update(perplexity=True, distinct=True, max_rows=256)
    c.kl.coef = 0.04

    c.ppo.update(epochs=1, minibatches=2, lam=1.0)
    c.optimizer.update(learning_rate=3e-4, final_fraction=0.25, eps=1e-5)
    c.train.update(steps=40, batch_size=32, checkpoint_every=20)
    return c


def full() -> ConfigDict:
    c = base_config()
    c.task = "sentiment_halves"
    c.model.name = "lvwerra/gpt2-imdb"
    c.critic.trunk = "separate"
    c.data.train = "hub:stanfordnlp/imdb:train"
    c.data.validation = "hub:stanfordnlp/imdb:test"
    c.data.max_prompt_length = 64

    c.generation.update(max_new_tokens=48, min_new_tokens=48, top_k=50)
    c.reward.functions = ("classifier",)
    c.reward.classifier.update(name="lvwerra/distilbert-imdb", label="1")
    c.reward.classifier.truncate = True  # half of a long review is more than the classifier reads
    c.evaluation.update(perplexity=True, distinct=True)
    c.kl.update(coef=0.1, controller="fixed_gain", target=0.1)

    # RL4LMs counts in tokens: 1,280 per rollout and 64 per minibatch, or about 27 responses and 1.
    c.train.update(steps=50, batch_size=27, checkpoint_every=10)
    # Its value loss has no factor of a half, so its weight of 0.5 is 1 here.
    c.ppo.update(epochs=5, minibatches=27, gamma=0.99, value_clip=None, value_coef=1.0)
    c.optimizer.update(
        learning_rate=1e-6, schedule="constant", weight_decay=1e-6, eps=1e-8, max_grad_norm=0.5
    )
    return c


def tiny() -> ConfigDict:
    c = recipes.smoke_test(laptop(), "tiny-random:gpt2")
    c.model.trained_blocks = 1
    c.reward.classifier.update(name="tiny-random:bert", label=None)
    c.data.max_prompt_length = 16
    c.generation.update(max_new_tokens=6, min_new_tokens=6)
    c.evaluation.max_rows = 16
    c.train.batch_size = 8
    return c


get_config = recipes.variants(__file__, laptop, full, tiny)
