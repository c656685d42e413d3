"""RLHF in JAX, on Hugging Face checkpoints.

Names load on first use, so `from rlhf_jax import losses` imports neither Transformers nor Orbax.
"""

import importlib
from typing import Any

__all__ = [
    "ClassifierReward",
    "DefaultExperienceMaker",
    "DivergenceError",
    "EmbeddingReward",
    "Experience",
    "ExperienceMaker",
    "Policy",
    "ReplayBuffer",
    "Term",
    "UserError",
    "advantages",
    "config",
    "load_config",
    "logprobs",
    "losses",
    "prompt_mean",
    "report",
    "response_mean",
    "token_mean",
    "train",
]

_HOMES = {
    "ClassifierReward": "rewards.neural",
    "DefaultExperienceMaker": "makers",
    "DivergenceError": "errors",
    "EmbeddingReward": "rewards.neural",
    "Experience": "experience",
    "ExperienceMaker": "makers",
    "Policy": "policy",
    "ReplayBuffer": "replay",
    "Term": "method",
    "UserError": "errors",
    "load_config": "config",
    "prompt_mean": "method",
    "response_mean": "method",
    "token_mean": "method",
    "train": "run",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"rlhf_jax.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"rlhf_jax.{name}")
    raise AttributeError(f"module 'rlhf_jax' has no attribute {name!r}")
