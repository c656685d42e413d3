"""Rewards and metrics that need only text."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlhf_jax.errors import UserError

ROUGE_KINDS = ("rouge1", "rouge2", "rougeL")


def plain(text: str | Sequence[Mapping[str, str]]) -> str:
    """A string, or the contents of a list of messages."""
    return text if isinstance(text, str) else "\n".join(str(message.get("content") or "") for message in text)


def said(completion: str | Sequence[Mapping[str, str]]) -> str:
    """What the model itself wrote: an episode's tool results and user messages earn no reward."""
    if isinstance(completion, str):
        return completion
    return plain([message for message in completion if message.get("role") not in ("tool", "user")])


def column(columns: Mapping[str, Any], name: str) -> list:
    """A data column among a reward function's keywords."""
    key = "prompts" if name == "prompt" else name
    if key not in columns:
        raise UserError(f"the data has no column {name!r}")
    return columns[key]


@dataclass(frozen=True)
class Rouge:
    """The ROUGE F-measure, with Porter stemming, against a column; None where a row has no reference."""

    kind: str = "rouge1"
    column: str = "completion"

    def __call__(self, completions: list, **columns: Any) -> list[float | None]:
        scorer = _scorer(self.kind)
        if self.column == "completion":  # a task reports ROUGE wherever there are references
            columns.setdefault(self.column, [None] * len(completions))
        return [
            None if reference is None else scorer.score(plain(reference), said(text))[self.kind].fmeasure
            for text, reference in zip(completions, column(columns, self.column), strict=True)
        ]


@functools.cache
def _scorer(kind: str) -> Any:
    from rouge_score import rouge_scorer, tokenizers

    # Given no tokenizer, the scorer logs through absl, which installs a handler on the root logger.
    return rouge_scorer.RougeScorer([kind], tokenizer=tokenizers.DefaultTokenizer(use_stemmer=True))
