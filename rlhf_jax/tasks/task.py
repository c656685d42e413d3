"""The `Task` record: a prompt format, metrics to report, and optional encoder, rewards and evaluator."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf_jax.data.encoding import Encoder, Prepare
from rlhf_jax.data.layouts import Row
from rlhf_jax.evaluation.baselines import Answers
from rlhf_jax.evaluation.samples import SampleEvaluator
from rlhf_jax.rl.algorithm import Setup
from rlhf_jax.rl.method import Evaluator


@dataclass(frozen=True)
class Task:
    prepare: Prepare
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # called like rewards
    reads_plain_text: bool = True  # whether the pretraining mix is plain text
    # (default encoder, config, whether rewards will score these rows) -> the encoder to use
    encoder: Callable[[Encoder, Any, bool], Encoder] = lambda plain, config, scored: plain
    rewards: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)  # config -> reward function
    evaluator: Callable[[SampleEvaluator, Setup], Evaluator] = lambda samples, setup: samples.evaluator
    reads: Callable[[Any], tuple[str, ...]] = lambda config: ()  # task-specific config fields
    baselines: Mapping[str, Answers] = field(default_factory=dict)  # trivial answering rules to compare with


def shipped_rows(name: str, split: str) -> list[Row]:
    lines = (Path(__file__).parent / "data" / name / f"{split}.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines]
