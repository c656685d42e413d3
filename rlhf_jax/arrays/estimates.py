"""Validation metrics with standard errors, including for the change between two evaluations.

Each metric stores `shares`: every row's first-order contribution to the metric's error (the delta method).
The shares sum to 0, and their variance gives the standard error, whether the metric is a mean, a ratio, a
perplexity or a correlation.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Estimate(NamedTuple):
    value: float
    shares: np.ndarray  # each data row's contribution to the estimation error; NaN for rows left out
    rows: np.ndarray | None = None  # the metric's value on each data row, if it is defined per row

    @property
    def stderr(self) -> float:
        known = self.shares[~np.isnan(self.shares)]
        return math.sqrt(known @ known * len(known) / (len(known) - 1)) if len(known) > 1 else math.nan

    def exp(self) -> "Estimate":
        value = math.exp(min(self.value, 700))
        return Estimate(value, self.shares * value)

    def minus(self, other: "Estimate") -> "Estimate":
        """Returns the paired difference, self - other, of two estimates over the same rows."""
        shares = np.nan_to_num(self.shares) - np.nan_to_num(other.shares)
        neither = np.isnan(self.shares) & np.isnan(other.shares)
        return Estimate(self.value - other.value, np.where(neither, np.nan, shares))

    def clustered(self, labels: np.ndarray) -> "Estimate":
        """Returns the estimate with a clustered standard error: rows with the same label form one cluster.

        If all rows have the same label, the estimate is returned unchanged.
        """
        distinct, ids = np.unique(labels, return_inverse=True)
        if len(distinct) == 1:
            return self
        known = np.bincount(ids, ~np.isnan(self.shares)) > 0
        return Estimate(self.value, np.where(known, np.bincount(ids, np.nan_to_num(self.shares)), np.nan))


Estimates = dict[str, Estimate]


def nan_mean(values: ArrayLike) -> float:
    """Returns the mean, ignoring NaNs, which mark entries that do not apply."""
    values = np.asarray(values, np.float64)
    values = values[~np.isnan(values)]
    with np.errstate(invalid="ignore"):
        return float(values.mean()) if values.size else math.nan


def ratio(sums: ArrayLike, counts: ArrayLike) -> Estimate:
    """Estimates sum(sums) / sum(counts), such as a per-token loss. Rows whose count is 0 are left out."""
    sums, counts = np.asarray(sums, np.float64), np.asarray(counts, np.float64)
    live = counts > 0
    with np.errstate(invalid="ignore", divide="ignore"):
        value = sums[live].sum() / counts.sum()
        shares = np.where(live, (sums - value * counts) / counts.sum(), np.nan)
        return Estimate(float(value), shares, sums / counts)


def mean(values: Any) -> Estimate:
    """Estimates the mean of [N] values, or of the row means of [N, G]. NaN entries are left out."""
    values = np.asarray(values, np.float64).reshape(len(values), -1)
    known = (~np.isnan(values)).sum(-1)
    return ratio(np.nansum(values, -1) / np.maximum(known, 1), known > 0)


def correlation(x: ArrayLike, y: ArrayLike) -> Estimate:
    """Estimates Pearson's correlation over all entries of two [N, G] arrays; NaN if either is constant."""
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        x, y = (x - x.mean()) / x.std(), (y - y.mean()) / y.std()
    r = (x * y).mean()
    return Estimate(float(r), (x * y - r * (x**2 + y**2) / 2).sum(-1) / x.size)


def reportable(estimates: Estimates, labels: np.ndarray) -> Estimates:
    """Drops NaN estimates, and clusters the others' standard errors by the data rows' `labels`."""
    return {name: x.clustered(labels) for name, x in estimates.items() if not np.isnan(x.value)}


def figures(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    """Flattens estimates to {"reward": ..., "reward_stderr": ..., ...}."""
    flat: dict[str, float] = {}
    for name, estimate in estimates.items():
        flat[name] = estimate.value
        if not np.isnan(estimate.shares).all():  # a metric with no per-row values has no standard error
            flat[f"{name}_stderr"] = estimate.stderr
    return flat
