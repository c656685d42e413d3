"""Finds workdirs, and reads what a report needs from them."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from rlhf_jax.config import record
from rlhf_jax.errors import UserError
from rlhf_jax.workdir.folders import AnyPath, as_path, is_remote
from rlhf_jax.workdir.logs import read_lines

Folders = str | os.PathLike | Iterable[str | os.PathLike]
PARTS = ("after", "before", "change", "test", "evaluation")
MAX_DEPTH = 5  # how many levels below a sweep's folder to search for workdirs


class Run(NamedTuple):
    name: str
    folder: Any
    record: dict[str, Any]  # the saved config and provenance; empty if the folder has none
    metrics: list[dict[str, Any]]
    summary: dict[str, Any]  # `summary.json`, and `evaluation.json` under "evaluation"
    evaluated: int | None  # the step of `evaluation.json`, if nothing was trained here

    @classmethod
    def read(cls, name: str, folder: Any) -> "Run":
        saved = record.read(folder) if (folder / "config.json").exists() else _evaluation_record(folder)
        metrics = [row for row in read_lines(folder / "metrics.jsonl") if "step" in row]
        summary, evaluated = _read_json(folder / "summary.json"), None
        if evaluation := _read_json(folder / "evaluation.json"):
            figures = {k: x for k, x in evaluation.items() if k != "step" and isinstance(x, int | float)}
            if not (summary or metrics):
                summary = {"after": figures} | {
                    k: x for k, x in evaluation.items() if k in ("test", "baselines")
                }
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
        """The runs that this one branched from, oldest first."""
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


def names(folders: Iterable[AnyPath]) -> dict[AnyPath, str]:
    """Names each folder by the shortest path suffix that tells the folders apart."""
    parts = {x: x.parts or x.resolve().parts for x in folders}
    size = 1
    while len({x[-size:] for x in parts.values()}) < len(set(parts.values())):
        size += 1
    return {folder: os.path.join(*x[-size:]) for folder, x in parts.items()}


def _search(folder: AnyPath, depth: int) -> Iterator[AnyPath]:
    if (config := folder / "config.json").exists():
        if (folder / "metrics.jsonl").exists() or b'"fingerprints"' in config.read_bytes():
            yield folder  # a run, and not a model, which also has a config.json
    elif (folder / "evaluation.json").exists():
        yield folder
    elif depth and folder.is_dir():
        for child in sorted(x for x in folder.iterdir() if not x.name.startswith(".")):
            yield from _search(child, depth - 1)


def _evaluation_record(folder: AnyPath) -> dict[str, Any]:
    """Returns the settings of the folder's latest evaluation. Version 0.1.0 did not record them."""
    history = list((folder / "evaluations").iterdir()) if (folder / "evaluations").is_dir() else []
    numbered = {int(n): x for x in history if (n := x.name.partition("-")[0]).isdecimal()}
    kept = {n: x for n, x in numbered.items() if (x / "evaluation.json").exists()}
    return _read_json((kept[max(kept)] if kept else folder) / "settings.json")


def _read_json(path: AnyPath) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:  # the run has not written it yet
        return {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Fix or delete it.") from None
