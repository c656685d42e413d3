"""The config's `reward` section, and the rewards and metrics that it names."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from ml_collections import ConfigDict

from rlhf_jax.arrays.coefficients import UserValues
from rlhf_jax.errors import UserError
from rlhf_jax.hooks import function, name_of
from rlhf_jax.rewards.neural import ClassifierReward, EmbeddingReward
from rlhf_jax.rewards.scoring import MAIN_KEYWORDS, RESERVED, Reward, missing_keywords
from rlhf_jax.rewards.text import ROUGE_KINDS, Rouge
from rlhf_jax.settings import setting

SAMPLE_METRICS = ("reward", "score", "kl", "kl_k3", "entropy", "length", "finished", "loss", "perplexity")

log = logging.getLogger("rlhf_jax")


@dataclass(frozen=True)
class EmbeddingSettings:
    name: str = setting("sentence-transformers/all-MiniLM-L6-v2", location=True)
    column: str = "prompt"
    truncate: bool = setting(False, free=True)  # free to change on resume: it only avoids an error


@dataclass(frozen=True)
class ClassifierSettings:
    name: str | None = setting(None, location=True)
    label: str | None = None
    output: str | None = setting(None, ("logit", "probability"))
    with_prompt: bool = True
    add_eos: bool = False
    truncate: bool = setting(False, free=True)


@dataclass(frozen=True)
class RougeSettings:
    column: str = "completion"


@dataclass(frozen=True)
class RewardSettings:
    functions: tuple = ()
    weights: tuple[float, ...] = ()
    embedding: EmbeddingSettings = EmbeddingSettings()
    classifier: ClassifierSettings = ClassifierSettings()
    rouge: RougeSettings = RougeSettings()

    def __post_init__(self) -> None:
        if self.weights and len(self.weights) != len(self.functions):
            raise UserError(
                f"reward.weights has {len(self.weights)} entries for {len(self.functions)} functions."
            )
        if not all(type(w) in (int, float) and math.isfinite(w) for w in self.weights):
            raise UserError(f"reward.weights is {self.weights}, but must hold finite numbers.")
        if "classifier" in self.functions and not self.classifier.name:
            raise UserError(
                "reward.functions has 'classifier', so reward.classifier.name must name a classifier."
            )
        if self.classifier.name and "classifier" not in self.functions:
            raise UserError(
                "reward.classifier.name is not used. Add 'classifier' to reward.functions, or unset it."
            )


def make_rewards(config: ConfigDict, of_task: Mapping[str, Callable[[], Any]]) -> list[Reward]:
    c, dtype = config.reward, jnp.dtype(config.model.dtype)
    options: dict = {"dtype": dtype, "attention": "plain" if config.model.attention == "plain" else "auto"}
    builtin: dict[str, Callable[[], Any]] = {
        **of_task,
        "embedding": lambda: EmbeddingReward(**c.embedding, **options),
        "classifier": lambda: ClassifierReward(**c.classifier, **options, pack=config.train.pack_tokens),
    }
    builtin |= {kind: lambda kind=kind: Rouge(kind, c.rouge.column) for kind in ROUGE_KINDS}  # type: ignore[misc]
    names = [name_of(spec) for spec in c.functions]
    names = [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]
    entries = zip(names, c.functions, c.weights or [1.0] * len(names), strict=True)
    user = UserValues(config.user.to_dict())
    return [Reward(name, function(spec, "reward.functions", builtin), w, user) for name, spec, w in entries]


def make_metrics(config: ConfigDict, of_task: Mapping[str, Callable]) -> list[Reward]:
    """Returns the task's metrics and the user's validation-only ones. Both are called like rewards."""
    user = UserValues(config.user.to_dict())
    metrics = {name: Reward(name, fn, user=user) for name, fn in of_task.items()}
    for spec in config.evaluation.metrics:
        if (name := name_of(spec)) in (*metrics, *SAMPLE_METRICS):
            raise UserError(f"evaluation.metrics has `{name}`, a name that is taken. Rename the function.")
        metrics[name] = Reward(name, function(spec, "evaluation.metrics"), user=user, validation_only=True)
    return list(metrics.values())


def check_columns(config: ConfigDict, rewards: list[Reward], split: str, filled: Mapping[str, int]) -> None:
    """Rejects data that lacks a column the rewards need. `filled` counts the values in each column."""
    extra_keywords = ["user"] * bool(config.user.to_dict()) + ["environments"] * (
        config.environment.factory is not None
    )
    if taken := [name for name in filled if name in (*RESERVED, *extra_keywords)]:
        raise UserError(
            f"data.{split} has a column `{taken[0]}`, a name that rewards are called with. "
            "Rename it in data.columns."
        )
    for reward in rewards:
        if isinstance(reward.fn, EmbeddingReward | Rouge) and not filled.get(reward.fn.column):
            field = f"reward.{'rouge' if isinstance(reward.fn, Rouge) else 'embedding'}.column"
            raise UserError(f"{field} is {reward.fn.column!r}, but data.{split} has no values in it.")
        if missing := missing_keywords(reward.fn, [*filled, *extra_keywords]):
            raise UserError(
                f"Reward `{reward.name}` needs `{missing[0]}`, which is no column of data.{split}. It can "
                f"take {', '.join(MAIN_KEYWORDS)}, {', '.join(name for name in filled if name != 'prompt')}."
            )
    if config.evaluation.win_rate and split != "train" and not filled.get("completion"):
        log.warning(f"There is no win rate, as data.{split} has no `completion` to compare with.")
