"""RLOO on TL;DR, with the model, data and reward of `ppo_tldr.py`. `docs/tldr.md` has the measured scores.

python -m rlhf_jax.main --config=configs/rloo_tldr.py[:variant]

(none)   laptop size
full     Pythia-1B on `trl-lib/tldr` with the published reward model, for accelerators. Not yet run
tiny     random weights and no download, as a smoke test
"""

from pathlib import Path

from ml_collections import ConfigDict

from rlhf_jax import load_config
from rlhf_jax.config import base_config, variant_of


def get_config(variant: str = "") -> ConfigDict:
    return variant_of(
        "configs/rloo_tldr.py", {"": laptop, "full": full, "tiny": lambda: _from_ppo("tiny")}, variant
    )


def laptop() -> ConfigDict:
    c = _from_ppo("")
    c.note = "This is the laptop-size recipe. The full one is --config=configs/rloo_tldr.py:full."
    return c


def full() -> ConfigDict:
    c = _from_ppo("pythia_1b")
    c.generation.responses_per_prompt = 2
    c.train.batch_size = 256
    return c


def _from_ppo(variant: str) -> ConfigDict:
    c, defaults = load_config(f"{Path(__file__).with_name('ppo_tldr.py')}:{variant}"), base_config()
    c.rloo.minibatches = c.ppo.minibatches
    c.algorithm = "rloo"
    c.ppo, c.critic = defaults.ppo, defaults.critic
    c.score.center_groups = False  # the baseline does that
    return c
