"""Scores trivial baselines on the evaluation rows. A result means little unless it beats them."""

import collections
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jax.typing import ArrayLike

from rlhf_jax.arrays import estimates
from rlhf_jax.arrays.estimates import Estimates, reportable
from rlhf_jax.core.trainer import Trainer
from rlhf_jax.data.datasets import Examples
from rlhf_jax.data.layouts import Row
from rlhf_jax.evaluation.samples import as_completions
from rlhf_jax.losses import wins
from rlhf_jax.rewards.neural import can_score

Answers = Callable[[Sequence[Row]], Sequence[str | None]]  # rows -> a completion or None for each
SIMILAR = 0.1  # two responses have similar lengths if they differ by at most this fraction of the longer
ROWS_PER_CALL = 64


def accuracies(scores: np.ndarray, lengths: np.ndarray, scale: ArrayLike = 0.0) -> Estimates:
    """Returns how often the chosen response scores higher, in all pairs and in those of similar length.

    `scores` and `lengths` are [N, 2], and `scale` is as in `wins`.
    """
    correct, lengths = np.asarray(wins(*scores.T, scale=scale)), np.asarray(lengths)
    similar = np.ptp(lengths, axis=1) <= SIMILAR * lengths.max(1)
    return {
        "accuracy": estimates.mean(correct),
        "accuracy_similar_length": estimates.ratio(correct * similar, similar),
    }


def longer_side(pairs: Examples) -> dict[str, Estimates]:
    lengths = np.array([list(map(len, pairs[i].responses)) for i in range(len(pairs))])
    return {"longer side": reportable(accuracies(lengths, lengths), pairs.index["topic"])}


def fixed_answers(rules: Mapping[str, Answers], trainer: Trainer, data: Examples) -> dict[str, Estimates]:
    """Returns the rewards and metrics of each rule's answers, scored as if the policy had generated them."""
    rows = [dict.fromkeys(data.summary.filled) | data[i].row for i in range(len(data) * bool(rules))]
    where, by_rule = [data[i].where for i in range(len(rows))], {}
    for name, rule in rules.items():
        texts = rule(rows)
        columns: dict[str, np.ndarray] = collections.defaultdict(lambda: np.full(len(rows), np.nan))
        models = [*trainer.rewards.functions, *trainer.rewards.metrics]
        scorable = [
            i for i, x in enumerate(texts) if x is not None and can_score(models, rows[i], x, where[i])
        ]
        for start in range(0, len(scorable), ROWS_PER_CALL):
            chunk = scorable[start : start + ROWS_PER_CALL]
            batch = as_completions(
                trainer, [rows[i] for i in chunk], [where[i] for i in chunk], [str(texts[i]) for i in chunk]
            )
            _, scores = trainer.rewards(batch, batch.width, 0)
            scores |= trainer.rewards.validation_scores(batch, 0).parts
            for metric, values in scores.items():
                columns[metric][chunk] = values
        means = {metric: estimates.mean(x) for metric, x in columns.items()}
        by_rule[name] = reportable(means, data.index["topic"])
    return {name: x for name, x in by_rule.items() if x}
