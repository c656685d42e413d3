"""The task of continuing film reviews. Each row's `text` is split into a `prompt` and a `completion`."""

import bisect
import re
from collections.abc import Callable

from rlhf_jax.data.encoding import Dropped
from rlhf_jax.data.layouts import Row
from rlhf_jax.tasks.task import Task


def opening(row: Row, count_tokens: Callable[[str], int], limit: int) -> tuple[Row, bool]:
    """Makes the prompt from the text's first words: as many as fit in `limit` tokens, but at most half."""

    def fitting(words: list[str]) -> int:
        counts = range(2, min(len(words) // 2, limit) + 1)
        return 1 + bisect.bisect_right(counts, limit, key=lambda n: count_tokens(" ".join(words[:n])))

    return _split(row, fitting), False


def first_half(row: Row, count_tokens: Callable[[str], int], limit: int) -> tuple[Row, bool]:
    """Uses the first half of the text's words as the prompt, as RL4LMs does.

    Reward functions receive that whole half, even if the policy's prompt is truncated.
    """
    return _split(row, lambda words: len(words) // 2), False


def _split(row: Row, prompt_words: Callable[[list[str]], int]) -> Row:
    text = row.get("text")
    if not isinstance(text, str) or row.get("prompt") not in (None, text):
        return row
    words = re.sub(r"<br\s*/?>", " ", text).split()
    if len(words) < 2:
        raise Dropped("its text has fewer than two words")
    cut = prompt_words(words)
    return row | {"prompt": " ".join(words[:cut]), "completion": " " + " ".join(words[cut:])}


TASK, HALVES = Task(opening), Task(first_half)
