"""Keeps the texts that a reward model scores within its length limit."""

import heapq
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

from rlhf_jax.data.datasets import Examples
from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.rewards.scoring import Reward
from rlhf_jax.rewards.text import plain

CHECKED_ROWS = 256  # how many of each split's longest rows are tokenised before training
log = logging.getLogger("rlhf_jax")


@runtime_checkable
class LimitedReward(Protocol):
    """A reward whose model reads a limited number of tokens."""

    source: Pretrained

    def context(self, row: Row) -> str:
        """Returns the text of a row that the model reads besides the response."""

    def length_problem(self, row: Row, response_length: int) -> str | None:
        """Returns why a response of `response_length` reward-model tokens would not fit, or None."""


def check_lengths(
    rewards: Sequence[Reward], splits: Mapping[str, Examples], policy: Pretrained, max_new_tokens: int
) -> None:
    """Refuses a run in which a response of `max_new_tokens` would not fit into a reward model."""
    for reward in rewards:
        if not isinstance(model := reward.fn, LimitedReward):
            continue
        for split, examples in splits.items():
            if reward.validation_only and split == "train":
                continue
            longest = _longest_rows(model, examples)
            texts = [plain(row["prompt"]) for row, _ in longest]
            # The two tokenizers may differ, so estimate the ratio of their token counts from the prompts.
            ratio = _count(model.source, texts) / max(_count(policy, texts), 1)
            response_length = math.ceil(max_new_tokens * max(ratio, 1))
            for row, where in longest:
                if problem := model.length_problem(row, response_length):
                    raise UserError(
                        f"{where}: `{reward.name}` could not score a response of generation.max_new_tokens "
                        f"= {max_new_tokens} tokens. {problem}"
                    )


def can_score(rewards: Sequence[Reward], row: Row, text: str, where: str) -> bool:
    """True if a dataset text, which `max_new_tokens` does not bound, fits into every reward model."""
    for reward in rewards:
        if isinstance(model := reward.fn, LimitedReward) and model.length_problem(
            row, _count(model.source, [text])
        ):
            log.warning(
                f"{where} (the first such row): its reference or baseline text is too long for "
                f"`{reward.name}`, so it is left out of that comparison.",
                extra={"kind": f"too long for {reward.name}"},
            )
            return False
    return True


def _longest_rows(model: LimitedReward, examples: Examples) -> list[tuple[Row, str]]:
    rows = ((x.row, x.where) for x in map(examples.__getitem__, range(len(examples))))
    return heapq.nlargest(CHECKED_ROWS, rows, key=lambda x: len(model.context(x[0]).encode(errors="replace")))


def _count(source: Pretrained, texts: list[str]) -> int:
    return sum(len(source.encode_continuation(text)) for text in texts)
