"""Unbiased estimates of pass@k (Chen et al. 2021), and of maj@k, the accuracy of a majority vote.

Both are exact means over all the ways to choose k of the n responses that were sampled for a prompt.
"""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import regex

from rlhf_jax.arrays.batch import Metrics
from rlhf_jax.rewards.answers import ANSWER_TAG, BOX

MAX_SAMPLES = 1024  # with more responses to a prompt, the number of subsets overflows a float
# Where a response states its final answer, in order of preference.
_ANSWER_PATTERNS = (
    ANSWER_TAG,
    BOX,
    r"(?i)(?:\banswer(?: is\b|:)|####(?= *-?\d))[:*\s]*(.+)",
    r"[\p{L}=][^\p{L}=\d\n]*?(-?\d+(?:[.,/]\d+)*)[^\d\n]*\Z",  # a number in the last words, as in "so 7 eggs"
    r"(?m)^(.+)\Z",
)


def answer_of(sample: Mapping[str, Any]) -> str | None:
    """Returns the answer that a response votes for, or None if it abstains.

    This is what a reward logged as `vote`, or else the final answer in the text. It never depends on the
    score, so answers that are read badly cannot make the vote look better than a real one could be.
    """
    if "vote" in sample:
        return None if sample["vote"] is None else str(sample["vote"])
    for pattern in _ANSWER_PATTERNS:
        if answers := regex.findall(pattern, sample["completion"].strip()):
            return " ".join(answers[-1].casefold().split()).strip(" *$").rstrip(" *$.") or None
    return None


def pass_and_vote(solved: np.ndarray, answers: np.ndarray, ks: Sequence[int]) -> Metrics:
    """Returns each prompt's pass@k and maj@k, [B], from its responses' results and answers, [B, G].

    Responses whose result is NaN are left out. A prompt that has fewer than k others gets NaN.
    """
    metrics = {f"{name}@{k}": np.full(len(solved), np.nan) for name in ("pass", "maj") for k in sorted(ks)}
    for i, scored in enumerate(~np.isnan(solved)):
        n, wrong = int(scored.sum()), int((solved[i] == 0).sum())
        votes = _vote_accuracy(solved[i, scored], answers[i, scored])
        for k in (k for k in ks if k <= n):
            metrics[f"pass@{k}"][i] = 1 - math.comb(wrong, k) / math.comb(n, k)
            metrics[f"maj@{k}"][i] = votes[k]
    return metrics


def _vote_accuracy(solved: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Returns, for k from 0 to n, the chance that a response with the commonest of k answers is solved."""
    n, counts = len(solved), Counter(x for x in answers if x is not None)
    accuracy = np.zeros(n + 1)
    for answer, count in counts.items():
        if share_solved := solved[answers == answer].mean():
            rivals = tuple(sorted(x for other, x in counts.items() if other != answer))
            accuracy += share_solved * _chance_of_winning(count, rivals, n)
    return accuracy


@functools.lru_cache(maxsize=1024)
def _chance_of_winning(count: int, rivals: tuple[int, ...], n: int) -> np.ndarray:
    """Returns, for k from 0 to n, the chance that an answer which `count` responses give wins a vote among k.

    `rivals` has the counts of the other answers. A tie is broken at random.
    """

    def subsets(size: int) -> np.ndarray:
        return np.array([math.comb(size, k) for k in range(n + 1)], np.float64)

    wins = np.zeros(n + 1)
    for votes in range(1, count + 1):
        threats = [x for x in rivals if x >= votes]
        # `ways[t, k]` counts the subsets of size k in which the answer has `votes` votes, t rivals have as
        # many, and none has more. It starts with the responses that cannot matter, and adds each rival's.
        ways = np.zeros((len(threats) + 1, n + 1))
        ways[0] = float(math.comb(count, votes)) * np.roll(subsets(n - count - sum(threats)), votes)
        for rival in threats:
            behind = sum(float(math.comb(rival, k)) * np.roll(ways, k, 1) for k in range(votes))
            ways = behind + float(math.comb(rival, votes)) * np.roll(ways, (1, votes), (0, 1))
        wins += 1 / np.arange(1, len(ways) + 1) @ ways
    return wins / subsets(n)
