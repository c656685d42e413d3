"""Tabulates the results of groups of runs as records, CSV or Markdown."""

import csv
import io
import json
import logging
import math
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf_jax.errors import UserError
from rlhf_jax.report.runs import Group, Workdirs, baseline_of, differing, grouped, number
from rlhf_jax.workdir.logs import estimate, metric_names, printable, write_atomically

Record = dict[str, Any]

log = logging.getLogger("rlhf_jax")


def table(
    workdirs: Workdirs,
    *,
    metrics: str | Iterable[str] | None = None,
    baseline: str | os.PathLike | None = None,
    part: str = "after",
) -> list[Record]:
    """Returns one dict for each group of runs and each metric, ready to pass to `pandas.DataFrame`.

    Args:
        workdirs: As for `write`.
        metrics: The names of the metrics to keep; by default all.
        baseline: The label or a workdir of the group to compare the others with. By default the first group
            that was not started from another run's checkpoint.
        part: Which results to use: "after", "before", "change" or "test" from `summary.json`, or
            "evaluation" for `evaluation.json`. A run without that file then uses "after".
    """
    groups = grouped(workdirs)
    for group in groups:
        for warning in group.warnings:
            log.warning(printable(f"{group.label}: {warning}"))
    rows = records(groups, baseline_of(groups, baseline), part)
    if metrics is None:
        return rows
    names, known = [metrics] if isinstance(metrics, str) else list(metrics), _distinct(rows, "metric")
    if missing := [name for name in names if name not in known]:
        raise UserError(
            f"No run has {', '.join(missing)} in {part!r}. They have: {', '.join(known) or 'none'}."
        )
    by_key = {(row["label"], row["metric"]): row for row in rows}
    return [by_key[group.label, name] for group in groups for name in names]


def records(groups: Sequence[Group], baseline: Group, part: str) -> list[Record]:
    names = metric_names(run.results(part) for group in groups for run in group.runs)
    varied, rows = differing([group.settings for group in groups]), []
    for group in groups:
        settings = {name: group.settings.get(name) for name in varied}
        settings |= {k: json.dumps(x, ensure_ascii=False) for k, x in settings.items() if isinstance(x, list)}
        rows += [_statistics(group, baseline, part, name) | settings for name in names]
    return rows


def _statistics(group: Group, baseline: Group, part: str, metric: str) -> Record:
    def measured(of: Group, name: str) -> list[tuple[int | None, float]]:
        by_seed = [(run.seed, number(run.results(part).get(name))) for run in of.runs]
        return [(seed, x) for seed, x in by_seed if not math.isnan(x)]

    results = measured(group, metric)
    base = {} if group is baseline else dict(measured(baseline, metric))
    values = [x for _, x in results]
    gaps = [x - base[seed] for seed, x in results if seed is not None and seed in base]
    return {
        "label": group.label,
        "metric": metric,
        "mean": _mean(values),
        "stderr": _stderr(values),
        "min": min(values, default=None),
        "max": max(values, default=None),
        "seeds": len(values),
        "runs": len(group.runs),
        "prompt_stderr": _mean([x for _, x in measured(group, f"{metric}_stderr")]),
        "baseline": baseline.label,
        "difference": _mean(gaps),
        "difference_stderr": _stderr(gaps),
        "pairs": len(gaps),
    }


def write_csv(records: Sequence[Mapping[str, Any]], output: str | os.PathLike) -> Path:
    """Writes the records from `table`. Text that a spreadsheet would run as a formula gets a leading `'`."""

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        value = printable(value)
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value

    columns, file = list(dict.fromkeys(name for x in records for name in x)), io.StringIO()
    rows: list[list] = [columns, *([x.get(name) for name in columns] for x in records)]
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(map(cell, x) for x in rows)
    write_atomically(path := Path(output).expanduser(), [file.getvalue()])
    return path


def markdown(records: Sequence[Mapping[str, Any]]) -> str:
    """Formats the output of `table` as Markdown, with one row per group of runs.

    The last columns compare the first metric with the baseline's, pairing runs that have the same seed.
    """
    if not records:
        return ""
    metrics, cells = _distinct(records, "metric"), {(x["label"], x["metric"]): x for x in records}
    header = ["Runs", "seeds", *metrics, f"{metrics[0]} minus {records[0]['baseline']}", "pairs"]
    rows = [header, ["---"] * len(header)]
    for label in _distinct(records, "label"):
        group = [cells.get((label, name), {}) for name in metrics]
        means = [estimate(x.get("mean"), x.get("stderr")) for x in group]
        gap = estimate(group[0].get("difference"), group[0].get("difference_stderr"))
        rows.append([label, group[0].get("seeds", 0), *means, gap, group[0].get("pairs", 0)])
    escapes = str.maketrans({x: f"\\{x}" for x in "\\|<[`*"} | {"\n": " "})
    return "\n".join(f"| {' | '.join(printable(str(x)).translate(escapes) for x in row)} |" for row in rows)


def _distinct(records: Iterable[Mapping[str, Any]], column: str) -> list[str]:
    return list(dict.fromkeys(x[column] for x in records))


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _stderr(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
