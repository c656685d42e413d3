"""RLHF in JAX, on Hugging Face checkpoints.

Names load on first use, so `from rlhf_jax import losses` imports neither Transformers nor Orbax.
"""

import importlib
from typing import Any

__all__ = [
    "DefaultExperienceMaker",
    "DivergenceError",
    "Experience",
    "ExperienceMaker",
    "Policy",
    "ReplayBuffer",
    "Term",
    "UserError",
    "advantages",
    "load_config",
    "logprobs",
    "losses",
    "report",
    "train",
]

_HOMES = {
    "DefaultExperienceMaker": "makers",
    "DivergenceError": "errors",
    "Experience": "experience",
    "ExperienceMaker": "makers",
    "Policy": "policy",
    "ReplayBuffer": "replay",
    "Term": "method",
    "UserError": "errors",
    "load_config": "config",
    "train": "run",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"rlhf_jax.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"rlhf_jax.{name}")
    raise AttributeError(f"module 'rlhf_jax' has no attribute {name!r}")
