"""NLPO learns to continue film reviews positively. `docs/results.md` has the measured scores.

python -m rlhf_jax.main --config=configs/nlpo_sentiment.py[:variant]

(none)   laptop size: DistilGPT2 on the built-in reviews, scored by an SST-2 classifier
full     RL4LMs' IMDB settings (Ramamurthy et al. 2023). Not yet run
tiny     random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes


def laptop() -> ConfigDict:
    c = base_config()
    c.algorithm = "nlpo"
    c.task = "sentiment"
    c.note = recipes.laptop_note()

    c.model.name = "distilbert/distilgpt2"
    c.model.trained_blocks = 2
    c.critic.zero_head = True

    c.data.train = "builtin:reviews/train"
    c.data.validation = "builtin:reviews/validation"
    c.data.max_prompt_length = 8

    c.generation.max_new_tokens = 12
    c.generation.min_new_tokens = 12

    c.reward.functions = ("classifier",)
    c.reward.classifier.name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    c.reward.classifier.label = "positive"
    c.kl.coef = 0.04

    c.ppo.epochs = 1
    c.ppo.minibatches = 2
    c.ppo.lam = 1.0
    c.nlpo.mask_type = "learned_top_p"
    c.nlpo.top_mask = 0.9
    c.nlpo.refresh_every = 5

    c.optimizer.learning_rate = 3e-4
    c.optimizer.final_fraction = 0.25
    c.optimizer.eps = 1e-5
    c.train.steps = 40
    c.train.batch_size = 32
    c.train.checkpoint_every = 20

    c.evaluation.max_rows = 256
    c.evaluation.perplexity = True
    c.evaluation.distinct = True
    return c


def full() -> ConfigDict:
    c = base_config()
    c.algorithm = "nlpo"
    c.task = "sentiment_halves"

    c.model.name = "lvwerra/gpt2-imdb"
    c.critic.trunk = "separate"

    c.data.train = "hub:stanfordnlp/imdb:train"
    c.data.validation = "hub:stanfordnlp/imdb:test"
    c.data.max_prompt_length = 64

    c.generation.max_new_tokens = 48
    c.generation.min_new_tokens = 48
    c.generation.top_k = 50

    c.reward.functions = ("classifier",)
    c.reward.classifier.name = "lvwerra/distilbert-imdb"
    c.reward.classifier.label = "1"
    c.reward.classifier.truncate = True  # half of a long review is more than the classifier reads
    c.kl.coef = 0.1
    c.kl.controller = "fixed_gain"
    c.kl.target = 0.1

    c.ppo.epochs = 5
    c.ppo.minibatches = 27
    c.ppo.value_clip = None
    c.ppo.value_coef = 1.0  # RL4LMs' weight is 0.5, but its value loss has no factor of a half
    c.ppo.gamma = 0.99
    c.nlpo.mask_type = "learned_top_p"
    c.nlpo.top_mask = 0.9
    c.nlpo.refresh_every = 5

    c.optimizer.learning_rate = 1e-6
    c.optimizer.schedule = "constant"
    c.optimizer.weight_decay = 1e-6
    c.optimizer.eps = 1e-8
    c.optimizer.max_grad_norm = 0.5
    c.train.steps = 50
    # RL4LMs counts in tokens: 1,280 per rollout and 64 per minibatch, or about 27 responses and 1.
    c.train.batch_size = 27
    c.train.checkpoint_every = 10

    c.evaluation.perplexity = True
    c.evaluation.distinct = True
    return c


def tiny() -> ConfigDict:
    c = recipes.smoke_test(laptop(), "tiny-random:gpt2")
    c.model.trained_blocks = 1
    c.data.max_prompt_length = 16
    c.generation.max_new_tokens = 6
    c.generation.min_new_tokens = 6
    c.reward.classifier.name = "tiny-random:bert"
    c.reward.classifier.label = None
    c.train.batch_size = 8
    c.evaluation.max_rows = 16
    return c


get_config = recipes.variants(__file__, laptop, full, tiny)
