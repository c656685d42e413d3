"""Builds a run's rewards and metrics from their settings, and checks that they can score its data."""

import functools
import heapq
import inspect
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from rlhf_jax.data.datasets import Datasets, Examples
from rlhf_jax.data.encoding import Example
from rlhf_jax.errors import UserError
from rlhf_jax.hooks import function, name_of
from rlhf_jax.rewards.answers import math_reward
from rlhf_jax.rewards.classifier import ClassifierReward
from rlhf_jax.rewards.embedding import EmbeddingReward
from rlhf_jax.rewards.gym import gym_reward
from rlhf_jax.rewards.neural import ExpectedLengths, ModelReward, count_tokens
from rlhf_jax.rewards.scoring import MAIN_KEYWORDS, RESERVED, Reward
from rlhf_jax.rewards.text import ROUGE_KINDS, Rouge, plain
from rlhf_jax.sampling.rules import GenerationSettings
from rlhf_jax.settings import FINITE, setting

SAMPLE_METRICS = ("reward", "score", "kl", "kl_k3", "entropy", "length", "finished", "loss", "perplexity")
# This many of the longest rows in each split are checked against a reward model's length limit, and as many
# ordinary rows show which lengths it should expect.
CHECKED_ROWS = 256

log = logging.getLogger("rlhf_jax")


@dataclass(frozen=True)
class EmbeddingSettings:
    name: str = setting("sentence-transformers/all-MiniLM-L6-v2", location=True)
    column: str = "prompt"
    # `truncate` may change on a resume, because it affects only texts that would otherwise raise an error.
    truncate: bool = setting(False, free=True)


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
    solved_by: str | None = None
    solved_at: float | None = setting(None, FINITE)
    embedding: EmbeddingSettings = EmbeddingSettings()
    classifier: ClassifierSettings = ClassifierSettings()
    rouge: RougeSettings = RougeSettings()

    def __post_init__(self) -> None:
        weights, functions = self.weights, self.functions
        if weights and len(weights) != len(functions):
            raise UserError(f"reward.weights has {len(weights)} entries for {len(functions)} functions.")
        if not all(type(weight) in (int, float) and math.isfinite(weight) for weight in weights):
            raise UserError(f"reward.weights is {weights}, but must hold finite numbers.")
        if "classifier" in functions and not self.classifier.name:
            raise UserError(
                "reward.functions has 'classifier', so reward.classifier.name must name a classifier."
            )
        if self.classifier.name and "classifier" not in functions:
            raise UserError(
                "reward.classifier.name is not used. Add 'classifier' to reward.functions, or unset it."
            )


def make_rewards(
    settings: RewardSettings,
    task_rewards: Mapping[str, Callable[[], Callable]],
    user: Mapping[str, Any],
    *,
    dtype: DTypeLike,
    attention: str,
    quantize: str | None = None,
) -> list[Reward]:
    """Builds the reward functions. Reward models take `dtype`, `attention` and `quantize` from the policy."""
    attention = "plain" if attention == "plain" else "auto"
    options: dict = {"dtype": dtype, "attention": attention, "quantize": quantize}
    builtin: dict[str, Callable[[], Callable]] = {
        **task_rewards,
        **{kind: functools.partial(Rouge, kind, settings.rouge.column) for kind in ROUGE_KINDS},
        "math": lambda: math_reward,
        "reasoning_gym": lambda: gym_reward,
        "embedding": lambda: EmbeddingReward(**vars(settings.embedding), **options),
        "classifier": lambda: ClassifierReward(**vars(settings.classifier), **options),
    }
    names = [name_of(spec) for spec in settings.functions]
    rewards = []
    for i, spec in enumerate(settings.functions):
        name = names[i] if names.count(names[i]) == 1 else f"{names[i]}_{i}"
        weight = settings.weights[i] if settings.weights else 1.0
        rewards.append(Reward(name, function(spec, "reward.functions", builtin), weight, user))
    return rewards


def make_metrics(
    functions: Sequence[str | Callable], task_metrics: Mapping[str, Callable], user: Mapping[str, Any]
) -> list[Reward]:
    """Returns the task's metrics and the user's `functions`. The latter are computed only in validation."""
    metrics = {name: Reward(name, fn, user=user) for name, fn in task_metrics.items()}
    for spec in functions:
        if (name := name_of(spec)) in (*metrics, *SAMPLE_METRICS):
            raise UserError(f"evaluation.metrics has `{name}`, a name that is taken. Rename the function.")
        metrics[name] = Reward(name, function(spec, "evaluation.metrics"), user=user, validation_only=True)
    return list(metrics.values())


def check_columns(
    rewards: Sequence[Reward], split: str, filled: Mapping[str, int], *, has_environment: bool, win_rate: bool
) -> None:
    """Rejects data that lacks a column that the reward functions need.

    `filled` maps each column's name to the number of rows that have a value in it.
    """
    optional = {"user": any(reward.user for reward in rewards), "environments": has_environment}
    keywords = {*RESERVED, *(name for name, is_passed in optional.items() if is_passed)}
    if taken := [name for name in filled if name in keywords]:
        raise UserError(
            f"data.{split} has a column `{taken[0]}`, a name that rewards are called with. "
            "Rename it in data.columns."
        )
    columns = [name for name in filled if name != "prompt"]
    for reward in rewards:
        if isinstance(reward.fn, EmbeddingReward | Rouge) and not filled.get(reward.fn.column):
            field = f"reward.{'rouge' if isinstance(reward.fn, Rouge) else 'embedding'}.column"
            raise UserError(f"{field} is {reward.fn.column!r}, but data.{split} has no values in it.")
        for name, parameter in inspect.signature(reward.fn).parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if parameter.default is parameter.empty and not is_variadic and name not in (*keywords, *columns):
                raise UserError(
                    f"Reward `{reward.name}` needs `{name}`, which is no column of data.{split}. It can "
                    f"take {', '.join(MAIN_KEYWORDS)}, {', '.join(columns)}."
                )
    if win_rate and split != "train" and not filled.get("completion"):
        log.warning(f"There is no win rate, as data.{split} has no `completion` to compare with.")


def prepare_models(
    rewards: Sequence[Reward], data: Datasets, generation: GenerationSettings, prompts: int, *, check: bool
) -> None:
    """Tells each reward model which lengths to expect, in steps of `prompts` prompts on each host.

    With `check`, refuses a run in which a response of `max_new_tokens` would not fit into a reward model.
    """
    for reward in rewards:
        if not isinstance(model := reward.fn, ModelReward):
            continue
        splits = [x for name, x in data.splits.items() if not (reward.validation_only and name == "train")]
        longest = [example for examples in splits for example in _longest_examples(model, examples)]
        # The policy's and the reward model's tokenizers may differ, so use the prompts to estimate how many
        # reward-model tokens correspond to one policy token.
        texts = [plain(example.row["prompt"]) for example in longest]
        ratio = count_tokens(model.source, texts) / max(count_tokens(data.encoder.model, texts), 1)
        response = math.ceil(generation.max_new_tokens * max(ratio, 1))
        for example in longest if check else ():
            if problem := model.length_problem(example.row, response):
                raise UserError(
                    f"{example.where}: `{reward.name}` could not score a response of "
                    f"generation.max_new_tokens = {generation.max_new_tokens} tokens. {problem}"
                )

        contexts = np.array(data.encoder.longest[:1])
        if splits:
            sample = splits[0].evenly_spaced(CHECKED_ROWS)
            contexts = np.array([model.context_length(splits[0][i].row) for i in sample])
        longest_context = max([contexts.max(), *(model.context_length(x.row) for x in longest)])
        shortest = response * max(generation.min_new_tokens / generation.max_new_tokens, 1 / 4)
        shape = len(contexts), generation.responses_per_prompt
        responses = np.random.RandomState(0).randint(int(shortest), response + 1, shape)
        # Unusual text takes more tokens than the estimate, and special tokens may follow it.
        model.expect(ExpectedLengths(contexts, responses, int(longest_context), 2 * response + 8, prompts))


def _longest_examples(model: ModelReward, examples: Examples) -> list[Example]:
    return heapq.nlargest(
        CHECKED_ROWS,
        (examples[i] for i in range(len(examples))),
        key=lambda example: len(model.context(example.row).encode(errors="replace")),
    )
