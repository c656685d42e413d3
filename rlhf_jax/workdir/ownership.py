"""Checks, before anything is written, that a run will not overwrite the user's files of the same names."""

import json
import os
import re
from collections.abc import Iterator, Mapping

from rlhf_jax.errors import UserError
from rlhf_jax.workdir import exports
from rlhf_jax.workdir.folders import SPARE, AnyPath, is_remote

# Training overwrites these. It only adds files to `evaluations/`, `tensorboard/`, `wandb/` and `profile/`.
_REWRITTEN = ("metrics.jsonl", "samples.jsonl", "summary.json", "before.npz", "report.html", SPARE)
_REWRITTEN_IN = {"predictions": r"(validation|test)-\d+", "checkpoints": r"\d+(\.orbax.*)?"}
# The JSON keys that identify a file as this library's. `selftest.json` is `{}` while the self-test runs.
_KEYS = {
    "config.json": {"format", "config", "fingerprints"},
    exports.LEDGER: {"exports"},
    "evaluation.json": {"step"},
    "generations.jsonl": {"row", "completion_ids"},
    "plan.json": {"phases"},
    "selftest.json": {"checks", "machine"},
}


def is_absent_or_ours(path: AnyPath) -> bool:
    """Returns True if the file is absent, or has the JSON keys that this library writes under that name."""
    try:
        if not path.exists():
            return True
        with path.open("rb") as file:
            contents = json.loads(file.readline() if path.suffix == ".jsonl" else file.read())
    except (OSError, ValueError):
        return False
    return contents == {} or (isinstance(contents, dict) and _KEYS[path.name] <= contents.keys())


def refuse_users_file(path: AnyPath) -> None:
    if not is_absent_or_ours(path):
        _refuse(path.parent, [path.name])


def refuse_users_files(workdir: AnyPath) -> None:
    """Raises if the folder has files that a run would overwrite and that no run wrote."""
    taken = [name for name in ("config.json", exports.LEDGER) if not is_absent_or_ours(workdir / name)]
    if taken or not (workdir / "config.json").exists():
        _refuse(workdir, [*taken, *_taken_names(workdir)])


def refuse_users_export(workdir: AnyPath) -> None:
    """Raises if a workdir with no checkpoint has an export, which may be a model's only copy."""
    is_untrained = "export" in exports.ledger(workdir) and not (workdir / "config.json").exists()
    for folder in (workdir / f"export{suffix}" for suffix in exports.SUFFIXES):
        if folder.exists() and not is_untrained and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(
                f"{workdir} holds an export but no checkpoint, and {folder} would be replaced. Move it away, "
                "or choose another --workdir."
            )


def refuse_inputs_in_export(workdir: AnyPath, inputs: Mapping[str, str]) -> None:
    """Raises if the export would overwrite a model needed to resume. `inputs` maps fields to models."""
    written = (
        [] if is_remote(workdir) else [os.path.realpath(workdir / f"export{x}") for x in exports.SUFFIXES]
    )
    for field, name in inputs.items():
        if os.path.realpath(os.path.expanduser(name)) in written:
            raise UserError(f"{field} is {name}, which this run would replace. Choose another --workdir.")


def _taken_names(workdir: AnyPath) -> Iterator[str]:
    yield from (name for name in _REWRITTEN if (workdir / name).exists())
    for name, pattern in _REWRITTEN_IN.items():
        if (folder := workdir / name).is_dir():
            yield from (f"{name}/{x.name}" for x in folder.iterdir() if re.fullmatch(pattern, x.name))
        elif folder.exists():
            yield name


def _refuse(workdir: AnyPath, names: list[str]) -> None:
    if names:
        raise UserError(
            f"{workdir} already holds {', '.join(names)}, which this run did not write and would replace. "
            "Choose another --workdir, or move that away."
        )
