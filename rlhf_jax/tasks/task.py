"""What a task adds to the library: a prompt format, metrics to report, and perhaps built-in data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rlhf_jax.data.encoding import Prepare


@dataclass(frozen=True)
class Task:
    prepare: Prepare
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # called as rewards are
