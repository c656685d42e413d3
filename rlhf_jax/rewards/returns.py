"""The returns of an offline data set, standardised once over its training rows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from rlhf_jax import hosts
from rlhf_jax.data.examples import Batch, Examples
from rlhf_jax.errors import UserError
from rlhf_jax.generation.respond import continuations, text_of
from rlhf_jax.generation.rules import Sampling
from rlhf_jax.rewards.scoring import Completions, Reward, TrainerState, score

ROWS_A_CALL = 256


def moments(returns: np.ndarray) -> tuple[float, float]:
    """The mean, and the std dividing by n - 1. Without a spread that is 1, so that all returns become 0."""
    return returns.mean(), returns.std(ddof=1) if np.ptp(returns) else 1.0


@dataclass
class Returns:
    """A row's return is its `reward`, else the reward functions' score of its tokens, else its `label`."""

    train: Callable[[], Examples]
    rewards: Sequence[Reward]
    tokenizer: Any
    sampling: Sampling  # whose stop tokens are no part of a text
    _scored: dict[tuple[str, int], float] = field(default_factory=dict)

    def __call__(self, rows: Batch) -> np.ndarray:
        mean, spread = self._moments
        with hosts.together():
            return ((self.raw(rows) - mean) / spread).astype(np.float32)

    @functools.cached_property
    def _moments(self) -> tuple[float, float]:
        train = self.train()
        mine = np.array_split(np.arange(len(train)), jax.process_count())[jax.process_index()]
        parts = (mine[start : start + ROWS_A_CALL] for start in range(0, len(mine), ROWS_A_CALL))
        with hosts.together():
            found = [self.raw(train.batch(part)) for part in parts]
        return moments(np.concatenate([part for theirs in hosts.gather(found) for part in theirs]))

    def raw(self, batch: Batch) -> np.ndarray:
        """Before standardising. A bare prompt gets 0."""
        tokens, mask = np.asarray(batch.sequences.response), np.asarray(batch.sequences.response_mask)
        ids = [row[live].tolist() for row, live in zip(tokens[:, 0], mask[:, 0], strict=True)]
        keys = [(where, hash(tuple(said))) for where, said in zip(batch.where, ids, strict=True)]
        given = [row.get("reward") if said else 0.0 for row, said in zip(batch.rows, ids, strict=True)]
        if not self.rewards:
            given = [row.get("label") if x is None else x for x, row in zip(given, batch.rows, strict=True)]
        elif new := [i for i, x in enumerate(given) if x is None and keys[i] not in self._scored]:
            chosen = [ids[i] for i in new]
            texts = [text_of(row, self.tokenizer, self.sampling) for row in chosen]
            joined = continuations(texts, chosen, self.tokenizer)
            said = Completions(
                [batch.rows[i] for i in new], [batch.where[i] for i in new], texts, chosen, joined
            )
            totals = score(self.rewards, said, tokens.shape[-1], TrainerState()).total
            self._scored |= {keys[i]: float(total) for i, total in zip(new, totals, strict=True)}
        found = [self._scored.get(key) if x is None else x for x, key in zip(given, keys, strict=True)]
        for where, x in zip(batch.where, found, strict=True):
            if not isinstance(x, int | float | np.number | np.bool_) or not np.isfinite(x):
                raise UserError(
                    f"{where}: ILQL needs a return, but the row's is {x!r:.40}. Give a finite number as "
                    "`reward` or `label`, or set reward.functions."
                )
        return np.array(found, np.float64)
