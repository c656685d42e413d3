"""Groups runs that differ only by seed."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rlhf_jax.errors import UserError
from rlhf_jax.report.labels import Settings, differing, labels, settings_of
from rlhf_jax.report.runs import Folders, Run, find, identity, names
from rlhf_jax.workdir.folders import as_path

Workdirs = Folders | Mapping[str, Folders]


class Group(NamedTuple):
    label: str
    runs: list[Run]  # no two have the same seed
    settings: Settings  # the settings that all the runs share
    warnings: list[str]


def grouped(workdirs: Workdirs) -> list[Group]:
    """Groups runs in the order given: by key if `workdirs` is a dict, and otherwise by their settings."""
    named = isinstance(workdirs, Mapping)
    sources = workdirs.items() if isinstance(workdirs, Mapping) else [("", workdirs)]
    folders = [(str(label), folder) for label, x in sources for folder in find(x)]
    if not folders:
        raise UserError("A report needs at least one workdir.")
    short, keys = names(folder for _, folder in folders), [label for label, _ in folders]
    runs = [Run.read(key if named and keys.count(key) == 1 else short[x], x) for key, x in folders]
    members: dict[str, list[tuple[Run, Settings]]] = {}
    for label, run, settings in zip(keys, runs, settings_of(runs), strict=True):
        key = label if named else repr(sorted(settings.items()) or run.folder)
        members.setdefault(key, []).append((run, settings))
    titles = list(members) if named else labels([x[0][1] for x in members.values()])
    groups = [group for x in zip(titles, members.values(), strict=True) for group in _by_seed(*x)]
    taken = [group.label for group in groups]
    return [
        x._replace(label=f"{x.label} ({x.runs[0].name})") if x.label in taken[:i] else x
        for i, x in enumerate(groups)
    ]


def baseline_of(groups: Sequence[Group], baseline: str | os.PathLike | None) -> Group:
    """Returns the group with this label or workdir, or by default the first that is not a branch."""
    if baseline is None:
        return min(groups, key=lambda x: bool(x.runs[0].parents))
    matches = [x for x in groups if baseline == x.label]
    if not matches:
        folder = identity(as_path(baseline))
        matches = [
            x for x in groups if any(folder == identity(r.folder) or baseline == r.name for r in x.runs)
        ]
    if not matches:
        choices = ", ".join(repr(x.label) for x in groups)
        raise UserError(f"baseline is {str(baseline)!r}. Choose one of the workdirs, or one of: {choices}.")
    return matches[0]


def _by_seed(label: str, members: Sequence[tuple[Run, Settings]]) -> list[Group]:
    """Returns one group of runs with distinct seeds, plus a group for each run that repeats a seed."""
    first: dict[int, Run] = {}
    kept, repeats = [], []
    for run, settings in members:
        if run.seed is None or (twin := first.setdefault(run.seed, run)) is run:
            kept.append((run, settings))
        else:
            warning = f"It has the same seed as {twin.name}, so it is shown apart and not as a further seed."
            repeats.append(Group(f"{label} ({run.name})" if label else run.name, [run], settings, [warning]))
    runs, mixed = [run for run, _ in kept], differing([settings for _, settings in kept])
    warnings = [f"Its runs differ by more than their seed: {', '.join(mixed)}."] if mixed else []
    if len(runs) > 1 and any(run.seed is None for run in runs):
        warnings.append("Runs without a recorded seed are taken to be independent, and are not paired.")
    if len({run.last_step for run in runs}) > 1:
        ends = ", ".join(f"{run.name} at {run.last_step}" for run in runs)
        warnings.append(f"Its runs end at different steps: {ends}.")
    label = label or (runs[0].name if len(runs) == 1 else f"{runs[0].name} and other seeds")
    return [Group(label, runs, {k: x for k, x in kept[0][1].items() if k not in mixed}, warnings), *repeats]
