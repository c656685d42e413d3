"""Decodes a question's answer from the reader's logits over all of its windows."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlhf_jax.tasks.rewriting.heads import WORDS, Logits
from rlhf_jax.tasks.rewriting.metrics import words
from rlhf_jax.tasks.rewriting.windows import ReaderSettings, Window

_SHORT = {*"one two three four five six seven eight nine ten eleven twelve true false".split()}  # noqa: SIM905


class Candidate(NamedTuple):
    score: float
    text: str


def answer(
    passage: str, windows: Sequence[Window], logits: Sequence[Logits], settings: ReaderSettings
) -> str | None:
    """Returns the best answer, or None for "no answer". `logits` has one unbatched entry per window."""
    if logits[0].words is not None:
        return _with_words(passage, windows, logits, settings)
    spans = candidates(passage, windows, logits, settings, _homes(windows))
    null = min(x.start[0] + x.end[0] for x in logits)
    return None if not spans or (settings.abstain and null > spans[0].score) else spans[0].text


def candidates(
    passage: str,
    windows: Sequence[Window],
    logits: Sequence[Logits],
    settings: ReaderSettings,
    homes: np.ndarray | None = None,
) -> list[Candidate]:
    """Returns candidate spans, best first. With `homes`, token i may start one only in window `homes[i]`."""
    spans = []
    for number, (window, output) in enumerate(zip(windows, logits, strict=True)):
        starts, ends = (np.argsort(-x, kind="stable")[: settings.n_best] - window.at for x in output[:2])
        starts, ends = (x[(x >= 0) & (x < len(window.offsets))] for x in (starts, ends))
        starts = starts if homes is None else starts[homes[window.first + starts] == number]
        for start, end in itertools.product(starts, ends):
            if 0 <= end - start < settings.max_answer_length:
                score = float(output.start[window.at + start] + output.end[window.at + end])
                text = passage[window.offsets[start, 0] : window.offsets[end, 1]]
                spans.append(Candidate(score, text.strip()))
    return sorted(spans, key=lambda x: -x.score)


def _homes(windows: Sequence[Window]) -> np.ndarray:
    """Returns, for each passage token, the index of the window in which it has the most context."""
    count = windows[-1].first + len(windows[-1].offsets)
    homes, best = np.zeros(count, int), np.full(count, -1.0)
    for number, window in enumerate(windows):
        before = np.arange(len(window.offsets))
        context, tokens = np.minimum(before, before[::-1]) + 0.01 * len(before), window.first + before
        homes[tokens[context > best[tokens]]] = number
        best[tokens] = np.maximum(best[tokens], context)
    return homes


def _with_words(
    passage: str, windows: Sequence[Window], logits: Sequence[Logits], settings: ReaderSettings
) -> str | None:
    """Decodes a CoQA answer. "yes" and "no" take their maximum over windows, and "unknown" its minimum."""
    doubled = 2 * np.array([x.words for x in logits])
    fixed = [*map(Candidate, [*doubled.max(0)[:2], doubled[:, 2].min()], WORDS)]
    ranked = [*candidates(passage, windows, logits, settings), *(fixed if settings.abstain else fixed[:2])]
    ranked = sorted(ranked, key=lambda x: -x.score)[: settings.n_best]
    if len(ranked[0].text) < 2 and ranked[0].text.isascii():  # one Chinese character is a whole word
        return next((x.text for x in ranked if " ".join(words(x.text)) in _SHORT), None)
    return None if ranked[0] is fixed[2] else ranked[0].text
