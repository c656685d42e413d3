"""What trivial rules score on the same rows. A result means little unless it beats them."""

import collections
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jax.typing import ArrayLike

from rlhf_jax.arrays import estimates
from rlhf_jax.arrays.estimates import Estimates, reportable
from rlhf_jax.data.examples import Examples
from rlhf_jax.data.layouts import Row
from rlhf_jax.losses.preferences import wins
from rlhf_jax.rewards.lengths import can_score
from rlhf_jax.rl.rollouts import Rollouts

Answers = Callable[[Sequence[Row]], Sequence[str | None]]  # a completion for each row, where it has one
SIMILAR = 0.1  # the sides of a pair are of similar length if they differ by at most this share of the longer
ROWS_PER_CALL = 64


def accuracies(scores: np.ndarray, lengths: np.ndarray, scale: ArrayLike = 0.0) -> Estimates:
    """How often the chosen side wins, in all pairs and where length tells little.

    `scores` and `lengths` are [N, 2], and `scale` is as in `wins`.
    """
    right, lengths = np.asarray(wins(*scores.T, scale=scale)), np.asarray(lengths)
    similar = np.ptp(lengths, axis=1) <= SIMILAR * lengths.max(1)
    return {
        "accuracy": estimates.mean(right),
        "accuracy_similar_length": estimates.ratio(right * similar, similar),
    }


def longer_side(pairs: Examples) -> dict[str, Estimates]:
    lengths = np.array([list(map(len, pairs[i].responses)) for i in range(len(pairs))])
    return {"longer side": reportable(accuracies(lengths, lengths), pairs.index["topic"])}


def fixed_answers(rules: Mapping[str, Answers], rollouts: Rollouts, data: Examples) -> dict[str, Estimates]:
    """The rewards and metrics of each rule's answers, as if the policy had written them."""
    rows = [dict.fromkeys(data.summary.filled) | data[i].row for i in range(len(data) * bool(rules))]
    where, found = [data[i].where for i in range(len(rows))], {}
    for name, rule in rules.items():
        texts = rule(rows)
        columns: dict[str, np.ndarray] = collections.defaultdict(lambda: np.full(len(rows), np.nan))
        models = [*rollouts.rewards, *rollouts.metrics]
        known = [i for i, x in enumerate(texts) if x is not None and can_score(models, rows[i], x, where[i])]
        for start in range(0, len(known), ROWS_PER_CALL):
            part = known[start : start + ROWS_PER_CALL]
            given = rollouts.given(
                [rows[i] for i in part], [where[i] for i in part], [str(texts[i]) for i in part]
            )
            parts = rollouts.score(given, given.width, 0)[1] | rollouts.validation_scores(given, 0).parts
            for metric, values in parts.items():
                columns[metric][part] = values
        means = {metric: estimates.mean(x) for metric, x in columns.items()}
        found[name] = reportable(means, data.index["topic"])
    return {name: x for name, x in found.items() if x}
