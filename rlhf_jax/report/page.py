"""Renders the HTML report. The page has no JavaScript, and all text that comes from a run is escaped.

The charts are drawn directly as SVG. The report is rewritten when checkpoints are saved, and Matplotlib
would add seconds each time.
"""

import collections
import functools
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.config import record
from rlhf_jax.errors import UserError
from rlhf_jax.report.curves import AGAINST_K, IDLE, OTHER, PHASES, TRAINING, VALIDATION, Curves, curves
from rlhf_jax.report.runs import Group, Run, Workdirs, baseline_of, differing, grouped, number
from rlhf_jax.report.symptoms import SymptomMonitor, data_notes
from rlhf_jax.report.tables import records
from rlhf_jax.rewards.scoring import episode_of
from rlhf_jax.rewards.text import plain
from rlhf_jax.workdir.logs import estimate, figure, metric_names, printable, read_lines, write_atomically

SHOWN = 4  # the number of samples shown for a training step
LEFT, RIGHT, TOP, BOTTOM = 48, 332, 8, 172  # the plot area's edges in a 344 x 208 image
AXES = {"step": "step", "tokens": "response tokens", "time": "seconds, without compilation", "kl": "KL"}
PART_LABELS = {"before": "before training", "after": "after training"}
MAX_POINTS = 400  # a line with more points is downsampled by averaging neighbouring steps
MAX_DOTS = 40  # the most dots drawn per run in a scatter plot with the KL on its x axis

Series = dict[int, tuple[float, float]]  # the (x, y) point of each step


class Line(NamedTuple):
    label: str
    color: int
    points: np.ndarray  # [N, 2], the x and y of each point
    errors: np.ndarray | None = None  # [N], the standard error, which is drawn as a band
    # The line style: "parent" for steps inherited from an earlier run, "alone" for steps that only some seeds
    # reached, and "" otherwise.
    style: str = ""
    joined: bool = True  # if False, the points are drawn as dots
    marked: bool = False  # True if a new run was started from a checkpoint at this line's last point


class Chart(NamedTuple):
    title: str
    hint: str
    x_label: str
    lines: list[Line]  # in image coordinates
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    legend: bool  # False if the page's legend, of the groups of runs, explains the lines


class Texts(NamedTuple):
    """The warnings and samples that the page shows for one run."""

    name: str
    warnings: list[str]
    compared: list[tuple[dict, dict]]  # for each validation prompt, its samples before and after training
    rollouts: dict[int, list[dict]]  # a few samples from the first and last logged steps, by step

    @classmethod
    def read(cls, run: Run) -> "Texts":
        by_step = itertools.groupby(read_lines(run.folder / "samples.jsonl"), lambda x: x.get("step", 0))
        steps = [(step, list(itertools.islice(rows, SHOWN))) for step, rows in by_step]
        monitor = SymptomMonitor(run.config["generation"])
        warnings = [*data_notes(run.summary), *(text for row in run.metrics for text in monitor.see(row))]
        ends = 0, run.summary.get("result", {}).get("step")
        before, after = (read_lines(run.folder / f"predictions/validation-{n}/samples.jsonl") for n in ends)
        return cls(run.name, warnings, list(zip(before, after, strict=False)), dict(steps[:1] + steps[-1:]))


def write(
    workdirs: Workdirs,
    output: str | os.PathLike = "report.html",
    *,
    x: str = "step",
    baseline: str | os.PathLike | None = None,
    part: str = "after",
) -> Path:
    """Writes a self-contained HTML page. Runs that differ only by seed are drawn as a mean with a band.

    Args:
        workdirs: A workdir, a folder of workdirs, a list of those, or a dict of labels to any of these.
        output: The file to write.
        x: What to plot against: "step", "tokens", "time" or "kl".
        baseline, part: As for `table`.
    """
    if x not in AXES:
        raise UserError(f"x is {x!r}. Choose one of: {', '.join(AXES)}.")
    groups = grouped(workdirs)
    base = baseline_of(groups, baseline)
    runs = [run for group in groups for run in group.runs]
    texts = [Texts.read(run) for run in runs if run.record]
    fields, diff = _configs(groups)
    warnings = [warning for run in texts for warning in run.warnings]
    parts = [part, "before"] if len(runs) == 1 else [part]
    sections = _sections(groups, x, part)
    page = _renderer()(
        groups=groups,
        runs=runs,
        texts=texts,
        warned={warning: [run.name for run in texts if warning in run.warnings] for warning in warnings},
        charts=list(itertools.chain(*sections.values())),
        sections=sections,
        unplotted=[run.name for run in runs if run.metrics and not series(run, x, "step")],
        axis=AXES[x],
        part=part,
        baseline=base,
        records={(row["label"], row["metric"]): row for row in records(groups, base, part)},
        metrics=metric_names(run.results(p) for run in runs for p in parts),
        trivial=_baselines(groups),
        fields=fields,
        diff=diff,
    )
    write_atomically(path := Path(output).expanduser(), [page])
    return path


def _baselines(groups: Sequence[Group]) -> dict[str, dict[str, float]]:
    """Returns the scores of trivial baselines for each group of runs, or only once if all are equal."""
    by_group: dict[str, dict] = {
        x.label: next(filter(None, (run.summary.get("baselines") for run in x.runs)), {}) for x in groups
    }
    if all(x == by_group[groups[0].label] for x in by_group.values()):
        return by_group[groups[0].label]
    return {f"{name} ({label})": x for label, baselines in by_group.items() for name, x in baselines.items()}


def _configs(groups: Sequence[Group]) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Returns two tables of config values, with a column for each group of runs.

    The first has all fields. The second has the `user.*` fields and those that differ between groups, or, if
    there is only one group, that differ from the defaults.
    """

    def row(name: str, sources: Sequence[Sequence[Mapping[str, Any]]]) -> list[str]:
        texts = ([json.dumps(x[name], ensure_ascii=False) for x in group if name in x] for group in sources)
        return [", ".join(dict.fromkeys(x)) for x in texts]

    configs = [[flatten_dict(run.config, sep=".") for run in group.runs] for group in groups]
    names = dict.fromkeys(name for group in configs for config in group for name in config)
    fields = {name: row(name, configs) for name in names}
    diff = {name: x for name, x in fields.items() if name.startswith("user.")}
    if len(groups) == 1:
        # Only built-in algorithms' defaults are looked up, so that a report never imports the user's code.
        algorithm = groups[0].runs[0].config.get("algorithm")
        defaults = [[record.defaults(algorithm if algorithm in ALGORITHMS else "ppo") | {"algorithm": "ppo"}]]
        return fields, diff | {name: x for name, x in fields.items() if x != row(name, defaults)}
    settings = [[group.settings] for group in groups]
    return fields, diff | {name: row(name, settings) for name in differing([x.settings for x in groups])}


def _sections(groups: Sequence[Group], x: str, part: str) -> dict[str, list[Chart]]:
    """Returns the charts by the title of their section. Charts without a point are left out."""
    runs = [run for group in groups for run in group.runs]
    ends = [_as_logged(run.results(end)) for run in runs for end in ("before", "after")]
    charts: dict[str, list[Chart | None]] = {TRAINING: [], VALIDATION: [*_against_k(groups, part)], OTHER: []}
    for wanted in curves(metric_names([*(row for run in runs for row in run.metrics), *ends])):
        if (axis := wanted.axis or x) not in wanted.metrics.values() and wanted.axis != x:
            charts[wanted.section] += _curve_charts(wanted, groups, axis)
    if len(runs) > 1:
        dots = [_outcomes(group, color, part) for color, group in enumerate(groups)]
        hint = "Each dot is a run's held-out reward against its KL, or against best-of-n's bound on the KL."
        charts[VALIDATION].append(chart("Result per run", hint, "KL", dots))
    steady = [group._replace(runs=list(map(_steady, group.runs))) for group in groups]
    hint = "Times are in seconds. Steps that compiled a program are left out."
    for times in Curves("Time by phase", hint, PHASES), Curves("Idle time by phase", hint, IDLE):
        charts[TRAINING] += _curve_charts(times, steady, "step")
    return {title: list(filter(None, drawn)) for title, drawn in charts.items()}


def _curve_charts(wanted: Curves, groups: Sequence[Group], axis: str) -> Iterator[Chart | None]:
    """Yields a chart with a line for each metric, or a chart for each metric with a line for each group."""

    def drawn(title: str, of: Sequence[tuple[str, Group, str]]) -> Chart | None:
        plotted = []
        for color, (label, group, y) in enumerate(of):
            branches = sorted({parent["step"] for run in group.runs for parent in run.parents})
            plotted += lines(label, color, [series(run, axis, y) for run in group.runs], branches, axis)
        return chart(title, wanted.hint, AXES[axis], plotted, legend=len(groups) == 1 and len(of) > 1)

    if len(groups) == 1:
        yield drawn(wanted.title, [(label or "overall", groups[0], y) for label, y in wanted.metrics.items()])
    for label, y in wanted.metrics.items() if len(groups) > 1 else ():
        yield drawn(f"{wanted.title}: {label}" if label else wanted.title, [(g.label, g, y) for g in groups])


def _against_k(groups: Sequence[Group], part: str) -> Iterator[Chart | None]:
    """Yields the charts of pass@k and maj@k against k, for all validation rows and for each named set."""
    times = [part, "before"] if part in ("after", "evaluation") else [part]
    rows = [(when, row) for when in times for row in records(groups, groups[0], when) if row["seeds"]]
    colors = {group.label: i for i, group in enumerate(groups)}
    points: dict[tuple, dict[tuple, list]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for when, row in rows:
        if match := re.fullmatch(r"(.+/)?(pass|maj)@([1-9][0-9]*)", row["metric"]):
            error = row["stderr" if row["seeds"] > 1 else "prompt_stderr"] or 0
            points[match[2], match[1]][row["label"], when].append((int(match[3]), row["mean"], error))
    for (kind, prefix), by_line in sorted(points.items(), key=lambda item: item[0][0] != "pass"):
        plotted = []
        for (label, when), unsorted in by_line.items():
            values = np.array(sorted(unsorted))
            text = label if len(groups) > 1 else PART_LABELS.get(when, when)
            plotted.append(Line(text, colors[label], values[:, :2], values[:, 2], style=f"by-k {when}"))
        title, hint = AGAINST_K[kind]
        title += f": {prefix[:-1]}" if prefix else ""
        yield chart(title, hint, "k", plotted, legend=len(groups) == 1)


def _as_logged(results: Mapping[str, Any]) -> dict[str, Any]:
    return {f"validation/{name}": value for name, value in results.items()}


def _outcomes(group: Group, color: int, part: str) -> Line:
    results = [run.results(part) for run in group.runs]
    points = np.array([[number(x.get("kl", x.get("kl_bound"))), number(x.get("reward"))] for x in results])
    return Line(group.label, color, points[np.isfinite(points).all(1)], style="result", joined=False)


def _steady(run: Run) -> Run:
    return run._replace(metrics=[row for row in run.metrics if not row.get("time/compile")] or run.metrics)


def _shaded(sample: Mapping[str, Any]) -> list[tuple[str, float, float, bool]]:
    """Returns each token's text, KL and advantage, and whether the model generated it."""
    tokens = sample.get("tokens") or [sample["completion"]]
    columns = [sample.get(name) or [0] * len(tokens) for name in ("token_kl", "token_advantage")]
    columns.append(episode_of(sample).get("trained") or [True] * len(tokens))
    return [
        (text, float(kl or 0) * generated, float(advantage or 0) * generated, generated)
        for text, kl, advantage, generated in zip(tokens, *columns, strict=False)
    ]


def _tint(value: float) -> str:
    """Returns a CSS colour: orange above 0 and blue below, saturating at a magnitude of 3."""
    return f"rgb({'230 120 0' if value > 0 else '0 114 210'} / {min(abs(value) / 3, 1) ** 0.7 * 0.65:.2f})"


@functools.cache
def _renderer() -> Callable[..., str]:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    # Escape control characters in every rendered string, except in Jinja's `Markup`, which is already HTML.
    environment.finalize = lambda value: printable(value) if type(value) is str else value
    environment.globals |= {"figure": figure, "plain": plain, "shaded": _shaded, "tint": _tint}
    environment.globals |= {"estimate": estimate, "outline": outline, "metric_names": metric_names}
    return environment.get_template("page.html").render


def series(run: Run, x: str, y: str) -> Series:
    """Returns the (x, y) point of each step, omitting steps where either is missing or not finite.

    A validation metric's points include the evaluations before and after training.
    """
    if x in ("tokens", "time"):
        spent = [_tokens(run, row) if x == "tokens" else _seconds(row) for row in run.metrics]
        xs = np.cumsum(spent).tolist()
    else:
        xs = [number(row.get(x)) for row in run.metrics]
    points = {row["step"]: (at, number(row.get(y))) for at, row in zip(xs, run.metrics, strict=True)}
    if y.startswith("validation/") and points:
        before, after = (number(_as_logged(run.results(end)).get(y)) for end in ("before", "after"))
        points = {0: (0, before)} | points
        if (last := run.summary.get("result", {}).get("step")) in points and math.isnan(points[last][1]):
            points[last] = points[last][0], after
    return {step: point for step, point in points.items() if not math.isnan(sum(point))}


def lines(label: str, color: int, seeds: Sequence[Series], branches: Sequence[int], x: str) -> list[Line]:
    """Returns the mean curve over runs with different seeds, plus a line for each run that lasted longer.

    The mean covers only the steps that all the runs reached. `branches` are the steps at which the runs took
    over from an earlier run's checkpoint, and the curve is split there.
    """
    shared, joined = sorted(set.intersection(*map(set, seeds))), x != "kl"

    def line(runs: Sequence[Series], steps: Sequence[int], style: str, *, marked: bool = False) -> Line:
        points = np.array([[run[step] for run in runs] for step in steps]).reshape(len(steps), len(runs), 2)
        points = _thinned(points, MAX_POINTS if joined else MAX_DOTS)
        errors = points[..., 1].std(1, ddof=1) / len(runs) ** 0.5 if len(runs) > 1 and steps else None
        return Line(label, color, points.mean(1), errors, style, joined, marked)

    segments, start = [], 0
    for end in [*branches, math.inf]:
        # Each curve segment starts at the previous segment's last step, so that the line has no gap.
        earlier = [step for step in shared if step <= start][-1:] if joined else []
        if span := [step for step in shared if start < step <= end]:
            style = "" if end == math.inf else "parent"
            segments.append(line(seeds, earlier + span, style, marked=end == span[-1]))
        start = span[-1] if span else start
    for run in seeds:
        if rest := [step for step in run if step > start]:
            segments.append(line([run], shared[-1:] * joined + rest, "alone"))
    return segments


def _thinned(points: np.ndarray, limit: int) -> np.ndarray:
    """Downsamples a curve to `limit` points by averaging. Keeps both endpoints, so adjoining curves meet."""
    if len(points) <= limit:
        return points
    return np.array([points[0], *(x.mean(0) for x in np.array_split(points[1:-1], limit - 2)), points[-1]])


def _tokens(run: Run, row: Mapping[str, Any]) -> float:
    """Returns the number of response tokens in a training step, using the config in force at that step."""
    config = next((x["config"] for x in run.parents if row["step"] <= x["step"]), run.config)
    if "time/sample" in row:
        responses = config["generation"]["responses_per_prompt"]
    elif algorithm := ALGORITHMS.get(config["algorithm"]):
        responses = 2 if algorithm.data == "pairs" else 1
    else:  # for a user-defined offline algorithm, the number of responses per data row is unknown
        return math.nan
    return config["train"]["batch_size"] * responses * number(row.get("length"))


def _seconds(row: Mapping[str, Any]) -> float:
    """Returns a step's duration minus compilation time, so that runs with a warm cache are comparable."""
    return max(number(row.get("time/step")) - (row.get("time/compile") or 0), 0)


def chart(title: str, hint: str, x_label: str, lines: Sequence[Line], legend: bool = False) -> Chart | None:
    """Scales the lines to image coordinates and adds ticks. Returns None if no line has a point."""
    if not (lines := [line for line in lines if len(line.points)]):
        return None
    xs, ys = np.concatenate([line.points for line in lines]).T
    errors = np.concatenate([np.zeros(len(x.points)) if x.errors is None else x.errors for x in lines])
    xs = np.unique(xs) if x_label == "k" else ticks(xs, whole=x_label == "step")
    ys = ticks(np.concatenate([ys - errors, ys + errors]))

    def placed(values: np.ndarray, axis: int) -> np.ndarray:
        marks, ends = ((xs, (LEFT, RIGHT)), (ys, (BOTTOM, TOP)))[axis]
        scale = np.log if x_label == "k" and axis == 0 else np.asarray
        return np.interp(scale(values), scale(marks[[0, -1]]), ends).round(1)

    def labelled(marks: np.ndarray, axis: int) -> list[tuple[float, str]]:
        return [(at, _short(x)) for at, x in zip(placed(marks, axis), marks, strict=True)]

    def drawn(line: Line) -> Line:
        errors = None if line.errors is None else (line.errors * (BOTTOM - TOP) / (ys[-1] - ys[0])).round(1)
        points = np.stack([placed(line.points[:, axis], axis) for axis in (0, 1)], 1)
        return line._replace(points=points, errors=errors)

    return Chart(title, hint, x_label, list(map(drawn, lines)), labelled(xs, 0), labelled(ys, 1), legend)


def outline(line: Line) -> np.ndarray:
    """Returns the polygon of a line's error band: along the top edge, then back along the bottom."""
    offsets = np.outer(np.asarray(line.errors), [0, 1])
    return np.concatenate([line.points - offsets, (line.points + offsets)[::-1]]).round(1)


def _short(x: float) -> str:
    unit, suffix = (1e6, "M") if 1e6 <= abs(x) < 1e12 else (1e3, "k") if 1e3 <= abs(x) < 1e6 else (1, "")
    return f"{x / unit:.6g}{suffix}"


def ticks(values: np.ndarray, *, whole: bool = False) -> np.ndarray:
    """Returns a few round tick positions that span the values."""
    low, high = float(values.min()), float(values.max())
    rough = max(high - low, 1e-3 * max(abs(low), abs(high)), 4 * whole) / 4 or 0.25
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(n * power for n in (1, 2, 5, 10) if n * power >= rough * (1 - 1e-9))
    first = math.floor(low / step)
    return np.arange(first, max(math.ceil(high / step), first + 1) + 1) * step
