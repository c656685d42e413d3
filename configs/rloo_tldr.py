"""RLOO on TL;DR, with the model, data and reward of `ppo_tldr.py`. `docs/tldr.md` has the measured scores.

python -m rlhf_jax.main --config=configs/rloo_tldr.py[:variant]

(none)   laptop size
full     Pythia-1B on `trl-lib/tldr` with the published reward model, for accelerators
tiny     random weights and no download, as a smoke test
"""

from pathlib import Path

from ml_collections import ConfigDict

from rlhf_jax import UserError, load_config
from rlhf_jax.config import base_config

PPO_VARIANTS = {"": "", "full": "pythia_1b", "tiny": "tiny"}


def get_config(variant: str = "") -> ConfigDict:
    if variant not in PPO_VARIANTS:
        raise UserError(f"configs/rloo_tldr.py has no variant {variant!r}. It has: full, tiny.")
    c, defaults = (
        load_config(f"{Path(__file__).with_name('ppo_tldr.py')}:{PPO_VARIANTS[variant]}"),
        base_config(),
    )
    c.algorithm = "rloo"
    c.ppo, c.critic = defaults.ppo, defaults.critic
    c.score.center_groups = False  # the baseline does that
    if variant == "full":
        c.generation.responses_per_prompt = 2
        c.train.batch_size = 256
    else:
        c.rloo.minibatches = 2
    if not variant:
        c.note = "This is the laptop-size recipe. The full one is --config=configs/rloo_tldr.py:full."
    return c
