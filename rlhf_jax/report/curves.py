"""Builds a group's curve for one metric: the mean over its seeds, with the standard error."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.report.charts import Line
from rlhf_jax.report.runs import Run

AXES = {"step": "step", "tokens": "response tokens", "time": "seconds, without compilation", "kl": "KL"}
MAX_POINTS = 400  # per line; longer lines are downsampled by averaging neighbouring steps
MAX_DOTS = 40  # the limit when x is the KL, which is not monotonic and so is drawn as dots

Series = dict[int, tuple[float, float]]  # x and y, by step


def series(run: Run, x: str, y: str) -> Series:
    """Returns the (x, y) point of each step, omitting steps where either is missing or not finite."""
    if x in ("tokens", "time"):
        spent = [_tokens(run, row) if x == "tokens" else _seconds(row) for row in run.metrics]
        xs = np.cumsum(spent).tolist()
    else:
        xs = [number(row.get(x)) for row in run.metrics]
    points = {row["step"]: (at, number(row.get(y))) for at, row in zip(xs, run.metrics, strict=True)}
    return {step: point for step, point in points.items() if not math.isnan(sum(point))}


def lines(label: str, color: int, seeds: Sequence[Series], branches: Sequence[int], x: str) -> list[Line]:
    """Returns the mean over the steps that all seeds share, plus separate lines where runs go on longer.

    A mean thus always covers every seed. `branches` are the steps at which the runs left their parents.
    """
    shared, joined = sorted(set.intersection(*map(set, seeds))), x != "kl"

    def line(runs: Sequence[Series], steps: Sequence[int], style: str, *, marked: bool = False) -> Line:
        points = np.array([[run[step] for run in runs] for step in steps]).reshape(len(steps), len(runs), 2)
        points = _thinned(points, MAX_POINTS if joined else MAX_DOTS)
        errors = points[..., 1].std(1, ddof=1) / len(runs) ** 0.5 if len(runs) > 1 and steps else None
        return Line(label, color, points.mean(1), errors, style, joined, marked)

    segments, start = [], 0
    for end in [*branches, math.inf]:
        earlier = [step for step in shared if step <= start][-1:] if joined else []  # connects the segments
        if span := [step for step in shared if start < step <= end]:
            style = "" if end == math.inf else "parent"
            segments.append(line(seeds, earlier + span, style, marked=end == span[-1]))
        start = span[-1] if span else start
    for run in seeds:
        if rest := [step for step in run if step > start]:
            segments.append(line([run], shared[-1:] * joined + rest, "alone"))
    return segments


def number(value: object) -> float:
    """Returns `value` if it is a finite number, and NaN otherwise."""
    return value if isinstance(value, int | float) and math.isfinite(value) else math.nan


def _thinned(points: np.ndarray, limit: int) -> np.ndarray:
    """Downsamples to `limit` points by averaging. Keeps both endpoints, so that segments still meet."""
    if len(points) <= limit:
        return points
    return np.array([points[0], *(x.mean(0) for x in np.array_split(points[1:-1], limit - 2)), points[-1]])


def _tokens(run: Run, row: Mapping[str, Any]) -> float:
    """Returns a step's number of response tokens. Steps before a branch use the parent run's batch size."""
    config = next((x["config"] for x in run.parents if row["step"] <= x["step"]), run.config)
    if "time/sample" in row:
        responses = config["generation"]["responses_per_prompt"]
    elif algorithm := ALGORITHMS.get(config["algorithm"]):
        responses = 2 if algorithm.data == "pairs" else 1
    else:  # a user-defined algorithm, whose responses per row are not recorded
        return math.nan
    return config["train"]["batch_size"] * responses * number(row.get("length"))


def _seconds(row: Mapping[str, Any]) -> float:
    """Returns a step's duration without compilation, which only the first run of a sweep pays for."""
    return max(number(row.get("time/step")) - (row.get("time/compile") or 0), 0)
