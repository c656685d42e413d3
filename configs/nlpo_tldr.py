"""NLPO on TL;DR with a T5 model. `docs/nlpo.md` describes the method.

python -m rlhf_jax.main --config=configs/nlpo_tldr.py[:variant]

(none)   laptop size
full     T5 base on `trl-lib/tldr`, with RL4LMs' settings for summarising, but ROUGE-L as the reward.
         Not yet run
tiny     random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes


def laptop(variant: str = "t5") -> ConfigDict:
    c = recipes.sibling(__file__, "ppo_tldr.py", variant)
    c.note = recipes.laptop_note("nlpo_tldr.py:full")
    c.algorithm = "nlpo"
    c.nlpo.update(mask_type="learned_top_p", top_mask=0.9, refresh_every=5)
    return c


def full() -> ConfigDict:
    c = base_config()
    c.algorithm = "nlpo"
    c.task = "tldr"
    c.model.name = "google-t5/t5-base"
    c.critic.trunk = "separate"
    c.data.update(train="hub:trl-lib/tldr:train", validation="hub:trl-lib/tldr:validation")
    c.data.max_prompt_length = 512
    c.generation.update(max_new_tokens=53, top_k=100)
    c.reward.functions = ("rougeL",)
    c.kl.update(coef=0.001, controller="fixed_gain", target=0.2)
    c.nlpo.update(mask_type="learned_top_p", top_mask=0.9, refresh_every=20)

    # RL4LMs counts in tokens: 5,120 per rollout and 64 per minibatch.
    c.train.update(steps=100, batch_size=96, checkpoint_every=10)
    c.ppo.update(epochs=5, minibatches=48, gamma=0.99, value_clip=None, value_coef=1.0)
    c.optimizer.update(
        learning_rate=2e-6, schedule="constant", weight_decay=1e-6, eps=1e-8, max_grad_norm=0.5
    )
    return c


def tiny() -> ConfigDict:
    return recipes.smoke_test(laptop("tiny"), "tiny-random:t5")


get_config = recipes.variants(__file__, laptop, full, tiny)
