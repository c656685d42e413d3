"""Extracts the settings that affect a run's result, and labels runs by the ones that differ."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from flax.traverse_util import flatten_dict

from rlhf_jax.config import record
from rlhf_jax.config.fields import settings_for
from rlhf_jax.report.runs import Run

Settings = dict[str, Any]  # by dotted name
BRANCH = "branch.step"
LENGTH = ("train.steps", "train.epochs")  # may change on resume, yet affect the result
MAX_NAMED = 3  # if more settings differ, a label names only those needed to tell runs apart


def settings_of(runs: Sequence[Run]) -> list[Settings]:
    """Returns each run's settings, without the seed. Data and models are compared by fingerprint."""
    declared, defaults = settings_for(), record.defaults()  # avoids importing a user-defined algorithm
    free = {name for name, x in declared.items() if x.free and name not in LENGTH} | {"seed"}
    locations = {name for name, x in declared.items() if x.location}
    contents: dict[str, dict[str, str]] = {}  # by field and fingerprint

    def fields(config: Mapping[str, Any]) -> Settings:
        flat = defaults | flatten_dict(config, sep=".")  # fields added after the run get their defaults
        return {name: record.unplaced(x) for name, x in flat.items() if name not in free}

    def content(field: str, fingerprint: str, location: str | None) -> str:
        """Returns the first name seen for this fingerprint, plus its hash if the name is ambiguous."""
        seen = contents.setdefault(field, {})
        ambiguous = not location or location in seen.values()
        return seen.setdefault(
            fingerprint, f"{location or ''}#{fingerprint[:8]}" if ambiguous else str(location)
        )

    def settings(run: Run) -> Settings:
        configured, fingerprints = fields(run.config), run.record.get("fingerprints", {})
        hashed = locations if "model.name" in fingerprints else ()  # an evaluation hashes only its data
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
    """Returns the names of settings that differ, most informative first. Ignores runs without a record."""
    recorded = [x for x in settings if x]
    names = dict.fromkeys(name for x in recorded for name in x)
    varied = [name for name in names if len({repr(x.get(name, ...)) for x in recorded}) > 1]
    return sorted(
        varied, key=lambda x: (x != "algorithm", not x.startswith("user."), x.startswith("parent."))
    )


def labels(settings: Sequence[Settings]) -> list[str]:
    """Returns a label per run, such as `kl.coef=0.1, user.bonus=2`, or an empty one if nothing differs."""
    names = differing(settings)
    direct = [name for name in names if not name.startswith("parent.")]
    always = direct if len(direct) <= MAX_NAMED else [BRANCH]

    def label(mine: Settings) -> str:
        rivals, parts = [x for x in settings if x], []
        for name in names:
            alike = [x for x in rivals if repr(x.get(name, ...)) == repr(mine.get(name, ...))]
            if name in mine and (name in always or len(alike) < len(rivals)):
                parts.append(f"from step {mine[name]}" if name == BRANCH else f"{name}={text(mine[name])}")
            rivals = alike
        return ", ".join(parts)

    return list(map(label, settings))


def text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
