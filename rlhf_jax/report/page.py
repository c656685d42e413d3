"""Renders the HTML report. The page has no JavaScript, and all text that comes from a run is escaped."""

import functools
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.config import record
from rlhf_jax.errors import UserError
from rlhf_jax.evaluation.summary import data_notes
from rlhf_jax.report.charts import Chart, Line, chart, outline
from rlhf_jax.report.curves import AXES, lines, number, series
from rlhf_jax.report.groups import Group, Workdirs, baseline_of, grouped
from rlhf_jax.report.labels import differing
from rlhf_jax.report.runs import Run
from rlhf_jax.report.tables import estimate, records
from rlhf_jax.rewards.scoring import episode_of
from rlhf_jax.rewards.text import plain
from rlhf_jax.training.symptoms import SymptomMonitor
from rlhf_jax.workdir.display import figure, metric_names, printable
from rlhf_jax.workdir.logs import read_lines, write_atomically

if TYPE_CHECKING:
    from jinja2 import Template

# Each entry is (metric, fixed x axis or None, title, hint on how to read the chart).
CHARTS = (
    ("reward", None, "Reward", "Before any penalty. It should rise."),
    ("kl", None, "KL", "KL from the reference model, in nats per response."),
    ("reward", "kl", "Reward against KL", "Further up and to the left is better."),
    ("entropy", None, "Entropy", "In nats per token. Near 0, the policy no longer explores."),
    ("clip_fraction", None, "Clip fraction", "Above about 0.3, the updates are too large."),
    ("explained_variance", None, "Explained variance", "Of the critic: 1 is perfect, 0 is useless."),
    ("length", None, "Length", "Tokens per response."),
    ("turns", None, "Turns", "The model's, per episode."),
    ("tool_calls", None, "Tool calls", "Per episode."),
    ("tool_failures", None, "Tool failures", "Calls per episode that were malformed or gave an error."),
    ("loss", None, "Loss", "It should fall in offline training. Online, the target keeps moving."),
    ("accuracy", None, "Accuracy", "On the training pairs."),
    ("validation/reward", None, "Validation reward", "On held-out prompts."),
    ("validation/loss", None, "Validation loss", "On held-out rows."),
    ("validation/score_gap", None, "Validation gap", "Good replies' implicit reward less bad ones'."),
    ("validation/teacher_kl", None, "Validation KL to the teacher", "In nats per token."),
    ("router_load", None, "Router load", "The busiest expert's tokens over the average. 1 is even."),
)
PHASES = ("sample", "score", "update")
SHOWN = 4  # the number of samples shown for a training step


class Texts(NamedTuple):
    name: str
    warnings: list[str]
    compared: list[tuple[dict, dict]]  # a validation prompt's sample before training, and after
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
    runs, base = [run for group in groups for run in group.runs], baseline_of(groups, baseline)
    texts, (fields, diff) = [Texts.read(run) for run in runs if run.record], _configs(groups)
    page = _template().render(
        groups=groups,
        runs=runs,
        texts=texts,
        warned={
            text: [t.name for t in texts if text in t.warnings] for run in texts for text in run.warnings
        },
        charts=list(filter(None, _charts(groups, x, part))),
        unplotted=[run.name for run in runs if run.metrics and not series(run, x, "step")],
        axis=AXES[x],
        part=part,
        baseline=base,
        records={(row["label"], row["metric"]): row for row in records(groups, base, part)},
        metrics=metric_names(run.results(p) for run in runs for p in [part, *["before"] * (len(runs) == 1)]),
        trivial=_baselines(groups),
        fields=fields,
        diff=diff,
    )
    write_atomically(path := Path(output).expanduser(), [page])
    return path


def _baselines(groups: Sequence[Group]) -> dict[str, dict[str, float]]:
    """Returns the trivial baselines' scores: once if all groups agree, and otherwise per group."""
    by_group: dict[str, dict] = {
        x.label: next(filter(None, (run.summary.get("baselines") for run in x.runs)), {}) for x in groups
    }
    if all(x == by_group[groups[0].label] for x in by_group.values()):
        return by_group[groups[0].label]
    return {f"{name} ({label})": x for label, baselines in by_group.items() for name, x in baselines.items()}


def _configs(groups: Sequence[Group]) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Returns two tables of config values by group: all fields, and the `user.*` and differing fields.

    A single group is compared with the defaults, and several groups with each other.
    """

    def row(name: str, sources: Sequence[Sequence[Mapping[str, Any]]]) -> list[str]:
        texts = ([json.dumps(x[name], ensure_ascii=False) for x in group if name in x] for group in sources)
        return [", ".join(dict.fromkeys(x)) for x in texts]

    configs = [[flatten_dict(run.config, sep=".") for run in group.runs] for group in groups]
    names = dict.fromkeys(name for group in configs for config in group for name in config)
    fields = {name: row(name, configs) for name in names}
    diff = {name: x for name, x in fields.items() if name.startswith("user.")}
    if len(groups) == 1:
        algorithm = groups[0].runs[0].config.get("algorithm")  # a user-defined one is not imported
        defaults = [[record.defaults(algorithm if algorithm in ALGORITHMS else "ppo") | {"algorithm": "ppo"}]]
        return fields, diff | {name: x for name, x in fields.items() if x != row(name, defaults)}
    settings = [[group.settings] for group in groups]
    return fields, diff | {name: row(name, settings) for name in differing([x.settings for x in groups])}


def _charts(groups: Sequence[Group], x: str, part: str) -> Iterator[Chart | None]:
    def curves(of: Sequence[tuple[str, Sequence[Run], str]], axis: str) -> list[Line]:
        plotted = []
        for color, (label, runs, y) in enumerate(of):
            branches = sorted({parent["step"] for run in runs for parent in run.parents})
            plotted += lines(label, color, [series(run, axis, y) for run in runs], branches, axis)
        return plotted

    for y, fixed_axis, title, hint in CHARTS:
        if (axis := fixed_axis or x) != y and fixed_axis != x:
            yield chart(title, hint, AXES[axis], curves([(g.label, g.runs, y) for g in groups], axis))
    if sum(len(group.runs) for group in groups) > 1:
        dots = [
            Line(g.label, i, _outcomes(g, part), style="result", joined=False) for i, g in enumerate(groups)
        ]
        yield chart(
            "Result per run", "Held-out reward against KL, or best-of-n's bound on the KL.", "KL", dots
        )
    hint, steady = "Seconds, in steps without compilation.", [list(map(_steady, g.runs)) for g in groups]
    if len(groups) == 1:
        yield chart(
            "Time by phase", hint, "step", curves([(p, steady[0], f"time/{p}") for p in PHASES], "step")
        )
    for phase in PHASES if len(groups) > 1 else ():
        timed = [(g.label, runs, f"time/{phase}") for g, runs in zip(groups, steady, strict=True)]
        yield chart(f"Time to {phase}", hint, "step", curves(timed, "step"))


def _outcomes(group: Group, part: str) -> np.ndarray:
    results = [run.results(part) for run in group.runs]
    points = np.array([[number(x.get("kl", x.get("kl_bound"))), number(x.get("reward"))] for x in results])
    return points[np.isfinite(points).all(1)]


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


def _visible(value: object) -> object:
    """Escapes control characters, direction overrides and lone surrogates."""
    if type(value) is not str:
        return value
    return printable(value).encode("utf-8", "backslashreplace").decode()


@functools.cache
def _template() -> "Template":
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_visible, trim_blocks=True)
    environment.globals |= {"figure": figure, "plain": plain, "shaded": _shaded, "tint": _tint}
    environment.globals |= {"estimate": estimate, "outline": outline, "metric_names": metric_names}
    return environment.get_template("page.html")
