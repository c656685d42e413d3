"""What a task adds to the library: a prompt format, metrics to report, and perhaps built-in data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rlhf_jax.data.prompts import Prepare, Row
from rlhf_jax.errors import UserError


def as_given(row: Row, count_tokens: Callable[[str], int], limit: int) -> tuple[Row, bool]:
    if row.get("prompt") is None:
        raise UserError(f"the row has no `prompt`; its columns are {list(row)}.")
    return row, False


@dataclass(frozen=True)
class Task:
    prepare: Prepare = as_given
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # called as rewards are
