"""Loads the reward models of "The N+ Implementation Details of RLHF with PPO" (Huang et al. 2024).

The trunk's config is nested under `base_config`, its weights are under `lm_backbone`, and the reward is
`scalar_head(hidden) - config.bias`. The model is loaded as a sequence classifier with one label and a bias.
"""

import re
from collections.abc import Mapping

import numpy as np

from rlhf_jax.hf.family import Config, labels
from rlhf_jax.hf.storage import Lazy


def classifier_config(config: Config) -> Config:
    return {**config["base_config"], **labels({}, 1)}


def classifier_tensors(stored: Mapping[str, Lazy], config: Config) -> dict[str, Lazy]:
    tensors = {name.removeprefix("lm_backbone."): x for name, x in stored.items()}
    tensors = {re.sub(r"^scalar_head\.", "score.", name): x for name, x in tensors.items()}
    if "score.bias" in tensors:
        tensors["score.bias"] = Lazy.of(tensors["score.bias"].read() - np.float32(config.get("bias", 0.0)))
    return tensors
