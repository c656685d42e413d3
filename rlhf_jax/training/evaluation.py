"""Means with standard errors over a data set."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from rlhf_jax.data.prompts import Batch, Prompts
from rlhf_jax.training.logs import mean


def batches(data: Prompts, size: int) -> Iterator[tuple[Batch, int]]:
    """Batches of one shape, in order, each with its count of real rows. The last row fills up the last."""
    for start in range(0, len(data), size):
        yield (
            data.batch(min(i, len(data) - 1) for i in range(start, start + size)),
            min(size, len(data) - start),
        )


def evaluate(
    measure: Callable[[Batch], Mapping[str, np.ndarray]],
    data: Prompts,
    size: int,
    interrupted: Callable[[], object],
) -> dict[str, float] | None:
    """Averages [B, G] metrics over every row once; None if interrupted.

    Responses to one prompt are not independent, so the standard error is over the prompts' own means.
    """
    rows: dict[str, list[float]] = {}
    for batch, real in batches(data, size):
        if interrupted():
            return None
        for name, values in measure(batch).items():
            rows.setdefault(name, []).extend(map(mean, values[:real]))
    results: dict[str, float] = {}
    for name, means in rows.items():
        if known := [x for x in means if not math.isnan(x)]:
            error = np.std(known, ddof=1) / math.sqrt(len(known)) if len(known) > 1 else math.nan
            results |= {name: mean(known), f"{name}_stderr": float(error)}
    return results
