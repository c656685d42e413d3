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
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # called like rewards
    baselines: Mapping[str, Answers] = field(default_factory=dict)  # trivial answering rules to compare with
    reads_plain_text: bool = True  # whether the pretraining mix is plain text
    settings: type | None = None  # a dataclass with one field for each section of settings that it uses
    # Takes the default encoder, and the entries of `reward.functions` that will score the rows.
    encoder: Callable[[Encoder, Sequence, Settings], Encoder] = lambda plain, rewards, settings: plain
    # Builds each of the task's named rewards, in the policy's dtype.
    rewards: Mapping[str, Callable[[Settings, DTypeLike], Callable]] = field(default_factory=dict)
    evaluator: Callable[[SampleEvaluator, Sequence[Reward], Datasets, Settings], Evaluator] = (
        lambda samples, rewards, data, settings: samples.evaluator
    )
    # Given `reward.functions`, names the settings that the task's rewards read.
    reads: Callable[[Sequence], tuple[str, ...]] = lambda rewards: ()


def shipped_rows(name: str, split: str) -> list[Row]:
    lines = (Path(__file__).parent / "data" / name / f"{split}.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines]
