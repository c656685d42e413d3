"""Defines `Task`: a prompt format and metrics, optionally with custom tokenising, rewards and evaluation."""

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

Settings = Any  # an instance of the dataclass `Task.settings`, or None if the task has no settings


@dataclass(frozen=True)
class Task:
    prepare: Prepare
    # Functions that are called like reward functions, but whose values are only reported.
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    # Named functions that answer prompts by a simple rule. Evaluation compares the model with their answers.
    baselines: Mapping[str, Answers] = field(default_factory=dict)
    # If true, pretraining data is read as plain text. If false, this task formats it like its other data.
    reads_plain_text: bool = True
    settings: type | None = None  # a dataclass with one field for each config section that the task uses
    # Builds the task's encoder, which turns data rows into tokenised examples. The arguments are the default
    # encoder, the entries of `reward.functions`, and the task's settings.
    encoder: Callable[[Encoder, Sequence, Settings], Encoder] = lambda plain, rewards, settings: plain
    # Maps the name of each reward that the task provides to a function `(settings, dtype)` that builds it.
    rewards: Mapping[str, Callable[[Settings, DTypeLike], Callable]] = field(default_factory=dict)
    evaluator: Callable[[SampleEvaluator, Sequence[Reward], Datasets, Settings], Evaluator] = (
        lambda samples, rewards, data, settings: samples.evaluator
    )
    # Given `reward.functions`, returns the names of the config fields that the task's rewards use.
    reads: Callable[[Sequence], tuple[str, ...]] = lambda rewards: ()


def shipped_rows(name: str, split: str) -> list[Row]:
    lines = (Path(__file__).parent / "data" / name / f"{split}.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines]
