"""RLHF in JAX, on Hugging Face checkpoints.

Public names are imported on first use, so `from rlhf_jax import losses` imports neither Transformers
nor Orbax.
"""

import importlib
from typing import Any

_MODULES = ("advantages", "config", "extend", "functional", "logprobs", "losses", "report", "settings")
_HOMES = {
    "Algorithm": "core.algorithm",
    "ClassifierReward": "rewards.classifier",
    "DefaultExperienceMaker": "algorithms.coati_experience",
    "DivergenceError": "errors",
    "EmbeddingReward": "rewards.embedding",
    "Experience": "arrays.batch",
    "ExperienceMaker": "core.customize",
    "Feedback": "episodes.environments",
    "JudgeReward": "rewards.judge",
    "Mixture": "data.mixture",
    "Policy": "policy",
    "ReplayBuffer": "algorithms.coati_experience",
    "Term": "core.algorithm",
    "UpdateSettings": "core.algorithm",
    "UserError": "errors",
    "check": "run.modes",
    "evaluate": "run.modes",
    "from_flax": "flax_module",
    "lm_eval": "run.benchmarks",
    "load_config": "config",
    "plan": "run.modes",
    "prompt_mean": "arrays.batch",
    "response_mean": "arrays.batch",
    "token_mean": "arrays.batch",
    "train": "run.train",
}
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"rlhf_jax.{_HOMES[name]}"), name)
    if name in _MODULES:
        return importlib.import_module(f"rlhf_jax.{name}")
    raise AttributeError(f"module 'rlhf_jax' has no attribute {name!r}")
