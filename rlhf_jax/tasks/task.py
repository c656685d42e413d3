"""The `Task` record: a prompt format, metrics to report, and optional encoder, rewards and evaluator."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jax.typing import DTypeLike

from rlhf_jax.core.algorithm import Evaluator
from rlhf_jax.data.datasets import Datasets
from rlhf_jax.data.encoding import Encoder, Prepare
from rlhf_jax.data.layouts import Row
from rlhf_jax.evaluation.samples import Answers, SampleEvaluator
from rlhf_jax.rewards.scoring import Reward

Settings = Any  # an instance of a task's `settings` class, or None if it has none


@dataclass(frozen=True)
class Task:
    prepare: Prepare
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # called as rewards are
    baselines: Mapping[str, Answers] = field(default_factory=dict)  # simple rules to compare the model with
    reads_plain_text: bool = True  # false if pretraining data is also formatted by this task
    settings: type | None = None  # a dataclass with one field for each config section that the task uses
    # Returns the task's encoder, given the default one, the entries of `reward.functions`, and the settings.
    encoder: Callable[[Encoder, Sequence, Settings], Encoder] = lambda plain, rewards, settings: plain
    # The task's own rewards by name, each as a function that builds it from the settings and the dtype.
    rewards: Mapping[str, Callable[[Settings, DTypeLike], Callable]] = field(default_factory=dict)
    evaluator: Callable[[SampleEvaluator, Sequence[Reward], Datasets, Settings], Evaluator] = (
        lambda samples, rewards, data, settings: samples.evaluator
    )
    # Given `reward.functions`, returns the names of the config fields that the task's rewards use.
    reads: Callable[[Sequence], tuple[str, ...]] = lambda rewards: ()


def shipped_rows(name: str, split: str) -> list[Row]:
    lines = (Path(__file__).parent / "data" / name / f"{split}.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines]
