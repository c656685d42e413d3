"""Finds and reads workdirs, groups the runs that differ only by seed, and labels each group."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict

from rlhf_jax.config import record
from rlhf_jax.config.sections import settings_for
from rlhf_jax.errors import UserError
from rlhf_jax.workdir.folders import AnyPath, as_path, is_remote
from rlhf_jax.workdir.logs import read_lines

Folders = str | os.PathLike | Iterable[str | os.PathLike]
Workdirs = Folders | Mapping[str, Folders]
Settings = dict[str, Any]  # config values by dotted name, such as "kl.coef"

PARTS = ("after", "before", "change", "test", "evaluation")
MAX_DEPTH = 5  # how many levels below a sweep's folder to search for workdirs
BRANCH = "branch.step"
# The fields that set a run's length. Runs that differ in these are not grouped automatically.
LENGTH = ("train.steps", "train.epochs")
# If runs differ in more than this many settings, labels list only enough settings to tell the runs apart.
MAX_NAMED = 3
# Matches the hash that stands for a piece of the user's code, or for data that has no path.
_FINGERPRINT = re.compile(r"<[^<>]+ [0-9a-f]{8}>|(<rows>)?#[0-9a-f]{8}")


class Run(NamedTuple):
    name: str
    folder: AnyPath
    record: dict[str, Any]  # the contents of `config.json`; empty if the folder has no saved config
    metrics: list[dict[str, Any]]
    # The contents of `summary.json`, plus `evaluation.json` under the key "evaluation".
    summary: dict[str, Any]
    evaluated: int | None  # the step that was evaluated, if the folder holds an evaluation but no training

    @classmethod
    def read(cls, name: str, folder: AnyPath) -> "Run":
        saved = record.read(folder) if (folder / "config.json").exists() else _evaluation_record(folder)
        metrics = [row for row in read_lines(folder / "metrics.jsonl") if "step" in row]
        if not any("router_load" in row for row in metrics):  # without experts, 0 and None are the same run
            for run in (saved, *saved.get("parents", ())):
                model = run.get("config", {}).get("model", {})
                if model.get("router_aux_loss_coef") == 0:
                    model["router_aux_loss_coef"] = None
        summary, evaluated = _read_json(folder / "summary.json"), None
        if evaluation := _read_json(folder / "evaluation.json"):
            figures = {k: x for k, x in evaluation.items() if k != "step" and isinstance(x, int | float)}
            if not (summary or metrics):
                summary = {name: evaluation[name] for name in ("test", "baselines") if name in evaluation}
                summary["after"] = figures
                evaluated = evaluation.get("step", 0)
            summary["evaluation"] = figures
        return cls(name, folder, saved, metrics, summary, evaluated)

    @property
    def config(self) -> dict[str, Any]:
        return self.record.get("config", {})

    @property
    def seed(self) -> int | None:
        return self.config.get("seed")

    @property
    def parents(self) -> list[dict[str, Any]]:
        """The earlier runs whose checkpoints this run continues from, oldest first."""
        return self.record.get("parents", [])

    @property
    def last_step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    def results(self, part: str) -> Mapping[str, Any]:
        if part not in PARTS:
            raise UserError(f"part is {part!r}. Choose one of: {', '.join(PARTS)}.")
        return self.summary.get("after" if part == "evaluation" and part not in self.summary else part, {})


def find(folders: Folders) -> list[AnyPath]:
    """Returns every workdir at or below these folders, without duplicates."""
    workdirs: dict[str, AnyPath] = {}
    for root in map(as_path, [folders] if isinstance(folders, str | os.PathLike) else folders):
        below = [root] if (root / "config.json").exists() else list(_search(root, MAX_DEPTH))
        if not below:
            raise UserError(f"{root} is not a workdir, as it has no config.json, and holds none.")
        workdirs |= {identity(path): path for path in below}
    return list(workdirs.values())


def identity(folder: AnyPath) -> str:
    """Returns a canonical string that is the same for every spelling of a folder's path."""
    return str(folder if is_remote(folder) else folder.resolve())


def short_names(folders: Iterable[AnyPath]) -> dict[AnyPath, str]:
    """Names each folder by the shortest path suffix that tells the folders apart."""
    parts = {x: x.parts or x.resolve().parts for x in folders}
    size = 1
    while len({x[-size:] for x in parts.values()}) < len(set(parts.values())):
        size += 1
    return {folder: os.path.join(*x[-size:]) for folder, x in parts.items()}


def _search(folder: AnyPath, depth: int) -> Iterator[AnyPath]:
    if (config := folder / "config.json").exists():
        if (folder / "metrics.jsonl").exists() or b'"fingerprints"' in config.read_bytes():
            yield folder  # a training run, as opposed to a model folder, which also has a config.json
    elif (folder / "evaluation.json").exists():
        yield folder
    elif depth and folder.is_dir():
        for child in sorted(x for x in folder.iterdir() if not x.name.startswith(".")):
            yield from _search(child, depth - 1)


def _evaluation_record(folder: AnyPath) -> dict[str, Any]:
    """Returns the settings saved with the folder's latest evaluation, or {} if none were saved."""
    history = list((folder / "evaluations").iterdir()) if (folder / "evaluations").is_dir() else []
    numbered = {int(n): x for x in history if (n := x.name.partition("-")[0]).isdecimal()}
    kept = {n: x for n, x in numbered.items() if (x / "evaluation.json").exists()}
    return _read_json((kept[max(kept)] if kept else folder) / "settings.json")


def _read_json(path: AnyPath) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:  # the run has not written this file yet
        return {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Fix or delete it.") from None


class Group(NamedTuple):
    label: str
    runs: list[Run]  # each run has a different seed
    settings: Settings  # the settings that all the runs share
    warnings: list[str]


def grouped(workdirs: Workdirs) -> list[Group]:
    """Groups runs in the order given: by key if `workdirs` is a dict, and otherwise by their settings."""
    named = isinstance(workdirs, Mapping)
    sources = workdirs.items() if isinstance(workdirs, Mapping) else [("", workdirs)]
    folders = [(str(label), folder) for label, x in sources for folder in find(x)]
    if not folders:
        raise UserError("A report needs at least one workdir.")
    short = short_names(folder for _, folder in folders)
    keys = [label for label, _ in folders]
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
    """Returns the group of runs to compare the others with, given its label or one of its workdirs.

    The default is the first group that was not started from another run's checkpoint.
    """
    if baseline is None:
        return min(groups, key=lambda x: bool(x.runs[0].parents))
    for group in groups:
        if group.label == baseline:
            return group
    folder = identity(as_path(baseline))
    for group in groups:
        if any(identity(run.folder) == folder or run.name == baseline for run in group.runs):
            return group
    choices = ", ".join(repr(group.label) for group in groups)
    raise UserError(f"baseline is {str(baseline)!r}. Choose one of the workdirs, or one of: {choices}.")


def _by_seed(label: str, members: Sequence[tuple[Run, Settings]]) -> list[Group]:
    """Groups runs for averaging over seeds. A run that repeats a seed gets a group of its own."""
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


def settings_of(runs: Sequence[Run]) -> list[Settings]:
    """Returns each run's settings, without the seed. Data and models are compared by fingerprint."""
    # Use the default algorithm's field declarations, as looking up a custom algorithm imports user code.
    declared, defaults = settings_for(), record.defaults()
    free = {name for name, x in declared.items() if x.free and name not in LENGTH} | {"seed"}
    locations = {name for name, x in declared.items() if x.location}
    contents: dict[str, dict[str, str]] = {}  # display names, by config field and then by fingerprint

    def fields(config: Mapping[str, Any]) -> Settings:
        # Fields that did not exist when the run began get their defaults.
        flat = defaults | flatten_dict(config, sep=".")
        return {name: record.unplaced(x) for name, x in flat.items() if name not in free}

    def content(field: str, fingerprint: str, location: str | None) -> str:
        """Returns a display name for a data set or model: the first path at which its contents were seen.

        The fingerprint is appended if the same path has also held other contents.
        """
        seen = contents.setdefault(field, {})
        ambiguous = not location or location in seen.values()
        name = f"{location or ''}#{fingerprint[:8]}" if ambiguous else str(location)
        return seen.setdefault(fingerprint, name)

    def settings(run: Run) -> Settings:
        configured, fingerprints = fields(run.config), run.record.get("fingerprints", {})
        # An evaluation-only run has no model fingerprint, so compare its models and data by path.
        hashed = locations if "model.name" in fingerprints else ()
        resolved = configured | {name: defaults[name] for name in hashed}
        resolved["train.steps"] = run.record.get("steps", configured["train.steps"])
        for name, fingerprint in fingerprints.items():
            field = f"{name}.name" if f"{name}.name" in locations else name
            resolved[field] = content(field, fingerprint, configured.get(field))
        resolved |= run.record.get("captured", {})
        if run.evaluated is not None:
            resolved["evaluated.step"] = run.evaluated
        for depth, parent in enumerate(reversed(run.parents)):
            prefix, earlier = "parent." * depth, fields(parent["config"])
            resolved[prefix + BRANCH] = parent["step"]
            changed = [x for x in earlier | configured if earlier.get(x) != configured.get(x)]
            resolved |= {f"{prefix}parent.{x}": earlier.get(x) for x in changed}
        return resolved

    return [settings(run) if run.record else {} for run in runs]


def differing(settings: Sequence[Settings]) -> list[str]:
    """Returns the names of the settings that differ between runs, most informative first.

    Runs that have no saved config are ignored.
    """
    recorded = [x for x in settings if x]
    names = dict.fromkeys(name for x in recorded for name in x)
    varied = [name for name in names if len({repr(x.get(name, ...)) for x in recorded}) > 1]
    return sorted(
        varied, key=lambda x: (x != "algorithm", not x.startswith("user."), x.startswith("parent."))
    )


def labels(settings: Sequence[Settings]) -> list[str]:
    """Returns a label per run, such as `kl.coef=0.1, user.bonus=2`, or an empty one if nothing differs."""
    names = differing(settings)
    # The fingerprints of a field's functions are named only if the field itself does not tell runs apart.
    direct = [name for name in names if not name.startswith(("parent.", *(f"{x}." for x in names)))]
    always = direct if len(direct) <= MAX_NAMED else [BRANCH]

    def phrase(name: str, current: Settings) -> str:
        value = current[name]
        if name == BRANCH:
            return f"from step {value}"
        if isinstance(value, str) and _FINGERPRINT.fullmatch(value):
            version = list(dict.fromkeys(x[name] for x in settings if name in x)).index(value) + 1
            owner = re.sub(r"(?<=\.\d)\..*", "", name)  # such as "reward.functions.0", the function itself
            return f"{_plain(current.get(owner, owner)) if owner != name else name} version {version}"
        return f"{name}={_plain(value)}"

    def label(current: Settings) -> str:
        rivals, parts = [x for x in settings if x], []
        for name in names:
            alike = [x for x in rivals if repr(x.get(name, ...)) == repr(current.get(name, ...))]
            if name in current and (name in always or len(alike) < len(rivals)):
                parts.append(phrase(name, current))
            rivals = alike
        return ", ".join(dict.fromkeys(parts))

    return list(map(label, settings))


def _plain(value: object) -> str:
    """Formats a setting for a label. Lists of names get no quotes, and Python objects no angle brackets."""
    if isinstance(value, list) and value and all(isinstance(x, str) for x in value):
        return " + ".join(map(_plain, value))
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return re.sub(r"^<([\w ]+)>$", r"\1", text)


def number(value: object) -> float:
    """Returns `value` if it is a finite number, and NaN otherwise."""
    return value if isinstance(value, int | float) and math.isfinite(value) else math.nan
