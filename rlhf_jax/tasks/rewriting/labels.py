"""The reader's training targets for each window."""

import string
from collections import Counter
from collections.abc import Sequence

import numpy as np

from rlhf_jax.data.layouts import Row
from rlhf_jax.rewards.text import SEGMENT
from rlhf_jax.tasks.rewriting.heads import WORDS
from rlhf_jax.tasks.rewriting.metrics import words
from rlhf_jax.tasks.rewriting.turns import NO_ANSWER
from rlhf_jax.tasks.rewriting.windows import Window

NAMES = ("start", "end", "word", "rationale_start", "rationale_stop")


def best_span(passage: str, answer: str, near: int = 0) -> list[int] | None:
    """Returns the character span with the best word F1 against `answer`; on a tie, the closest to `near`."""
    wanted = Counter(words(answer))
    segments = [(x, w) for x in SEGMENT.finditer(passage) for w in words(x[0])]
    hits = [i for i, (_, word) in enumerate(segments) if word in wanted]
    best, span = (0.0, 0), None
    for index, first in enumerate(hits):
        unmatched = wanted.copy()
        for last in hits[index:]:
            length = last - first + 1 + wanted.total()
            if 2 * wanted.total() / length < best[0]:  # even a match of every word could not beat the best
                break
            unmatched -= Counter([segments[last][1]])
            rank = 2 * (wanted.total() - unmatched.total()) / length, -abs(segments[first][0].start() - near)
            if rank > best:
                best, span = rank, (segments[first][0].start(), segments[last][0].end())
    if span is None:
        return None
    text = passage[span[0] : span[1]]
    return [span[1] - len(text.lstrip(string.punctuation)), span[0] + len(text.rstrip(string.punctuation))]


def labels(turn: Row, windows: Sequence[Window], kind: str) -> np.ndarray:
    """Returns the targets, with a row for each window and a column for each of NAMES.

    `word` is -1 if the answer is a span. Otherwise it indexes WORDS, and `start` and `end` are 0.
    """
    answer, span, rationale = " ".join(words(turn["answers"][0])), turn["span"], turn["rationale"]
    if turn["style"] == "coqa" and answer != NO_ANSWER["coqa"]:
        span = best_span(turn["passage"], turn["answers"][0], rationale[0] if rationale else 0) or rationale
    rows = []
    for window in windows:
        evidence = window.tokens_of(rationale or span or [0, 0])
        tokens = window.tokens_of(span or [0, 0])
        if kind == "coqa" and turn["style"] == "coqa" and answer in WORDS[:2]:
            target = [0, 0, WORDS.index(answer)]
        elif span and len(tokens) and _contains(window, turn["passage"], span):
            target = [tokens[0], tokens[-1], -1]
        else:
            target = [0, 0, WORDS.index("unknown")]
        rows.append([*target, *((evidence[0], evidence[-1] + 1) if len(evidence) else (0, 0))])
    return np.array(rows, np.int32)


def _contains(window: Window, passage: str, span: list[int]) -> bool:
    """Whether the window contains the whole span, ignoring white space."""
    return not (passage[span[0] : window.offsets[0, 0]] + passage[window.offsets[-1, 1] : span[1]]).strip()
