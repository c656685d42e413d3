"""Runs a policy over a whole data set."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from rlhf_jax.data.prompts import Batch, Prompts
from rlhf_jax.models.architecture import Params
from rlhf_jax.rollout import Rollouts
from rlhf_jax.training.logs import mean


@dataclass(frozen=True)
class Evaluator:
    """A row's key depends on the seed and its number alone, so two evaluations differ only by the weights."""

    rollouts: Rollouts
    batch_size: int
    seed: int

    def metrics(
        self,
        frozen: Params,
        trained: Params,
        data: Prompts,
        step: int,
        interrupted: Callable[[], object] = bool,
    ) -> dict[str, float] | None:
        """Means over every row once, with standard errors; None if interrupted.

        Responses to one prompt are not independent, so the standard error is over the prompts' own means.
        """
        rows: dict[str, list[float]] = {}
        for batch, real in self._batches(data):
            if interrupted():
                return None
            for name, values in self.rollouts(
                frozen, trained, batch, batch.indices, self._key, step
            ).responses.items():
                rows.setdefault(name, []).extend(map(mean, values[:real]))
        results: dict[str, float] = {}
        for name, means in rows.items():
            if known := [x for x in means if not math.isnan(x)]:
                error = np.std(known, ddof=1) / math.sqrt(len(known)) if len(known) > 1 else math.nan
                results |= {name: mean(known), f"{name}_stderr": float(error)}
        return results

    def generations(self, frozen: Params, trained: Params, data: Prompts) -> Iterator[list[dict[str, Any]]]:
        """For each row in order, the responses that `metrics` would score."""
        group = self.rollouts.group
        for batch, real in self._batches(data):
            sampled = self.rollouts.sample(
                frozen, trained, batch.tokens, batch.mask, batch.indices, self._key
            )
            said = self.rollouts.completions(batch, sampled)
            for start in range(0, real * group, group):
                yield [
                    {
                        "prompt": said.rows[i]["prompt"],
                        "completion": said.texts[i],
                        "completion_ids": said.ids[i],
                    }
                    for i in range(start, start + group)
                ]

    @property
    def _key(self) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.seed), 0)  # training's steps count from 1

    def _batches(self, data: Prompts) -> Iterator[tuple[Batch, int]]:
        """Batches of one shape, in order, each with its count of real rows. The last row is the filler."""
        size, count = self.batch_size, len(data)
        for start in range(0, count, size):
            yield data.batch(min(i, count - 1) for i in range(start, start + size)), min(size, count - start)
