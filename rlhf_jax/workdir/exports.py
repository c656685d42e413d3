"""Installs an export in a workdir, replacing only the files that an earlier export wrote there.

`written.json`, the ledger, has the hash of each such file. Any added or edited file is treated as the user's.
"""

import hashlib
import itertools
import json
import logging
import re
import shutil
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NotRequired, TypedDict

from rlhf_jax.parallel import hosts
from rlhf_jax.workdir.folders import CONFIGS, AnyPath, Workdir, is_remote
from rlhf_jax.workdir.logs import to_json, write_json

LEDGER = "written.json"
SUFFIXES = ("", "_adapter", "_critic")  # of the folders that make up one export
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")

Say = Callable[[str], None]
log = logging.getLogger("rlhf_jax")


class Entry(TypedDict):
    current: bool  # False while the export is being replaced, and once training has continued past it
    files: dict[str, str]  # path inside the workdir -> hash
    previous: NotRequired[dict[str, str]]  # the same, for the export that is being replaced


def ledger(workdir: AnyPath) -> dict[str, Entry]:
    """Returns the ledger entry of each export, keyed by folder name. Versions up to 0.2.0 wrote no ledger."""
    try:
        return dict(json.loads((workdir / LEDGER).read_bytes())["exports"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def is_current(workdir: AnyPath) -> bool:
    """Returns True if `export/` is complete and was written after the last training step."""
    entry = ledger(workdir).get("export")
    return (workdir / "export" / "config.json").exists() and (entry is None or entry["current"])


def outdate(workdir: AnyPath) -> None:
    """Marks the export as stale, so that a run killed just before its next export writes it on resume."""
    if (workdir / "export").exists():
        entry = ledger(workdir).get("export") or Entry(current=False, files={})
        entry["current"] = False
        _note(workdir, "export", entry)


def write(workdir: Workdir, name: str, export: Callable[[Path, Say], None], say: Say) -> None:
    """Calls `export(folder, say)` on a draft folder, and then moves its files to the folder `name`."""
    draft = workdir.files / ".export-draft"
    shutil.rmtree(draft, ignore_errors=True)  # a killed run may have left one
    try:
        draft.mkdir()
        export(draft / name, lambda text: say(text.replace(str(draft), str(workdir.path))))
        hosts.on_main(lambda: _install(workdir, draft, name))
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _install(workdir: Workdir, draft: Path, name: str) -> None:
    root, entry = workdir.path, ledger(workdir.path).get(name) or Entry(current=False, files={})
    new = {x.relative_to(draft).as_posix(): _hash(x) for x in draft.rglob("*") if x.is_file()}
    folders = [name + suffix for suffix in SUFFIXES if (root / (name + suffix)).is_dir()]
    weights = [
        f"{x}/{file.name}" for x in folders for file in (root / x).iterdir() if _WEIGHTS.fullmatch(file.name)
    ]
    # The ledger may come from someone else, so only its entries inside the export folders are trusted.
    recorded = [x for x in entry["files"] | entry.get("previous", {}) if _is_inside(x, folders)]
    present = {x: _hash(root / x) for x in {*new, *recorded, *weights} if (root / x).exists()}
    replaceable = {
        file: hashed
        for file, hashed in present.items()
        if hashed in (new.get(file), entry["files"].get(file), entry.get("previous", {}).get(file))
    }
    in_the_way = sorted(x for x in present if x not in replaceable and (x in new or x in weights))

    targets = {file: file for file in new}
    if set(in_the_way) & set(weights):  # a different model's weights must not be mixed with the new files
        _set_aside(root, in_the_way)
    else:
        for file in in_the_way:
            names = (f"{file}.new{n or ''}" for n in itertools.count())
            targets[file] = next(x for x in names if x in replaceable or not (root / x).exists())
            log.warning(
                f"{root / file} is yours, so it stays, although it may describe earlier weights. This "
                f"export's version is {root / targets[file]}.",
                extra={"kind": file},
            )

    files = {targets[file]: hashed for file, hashed in new.items()}
    _note(root, name, Entry(current=False, files=files, previous=replaceable))
    # A folder loads only if it has a config, so configs are deleted before the move and moved in last.
    for file in replaceable:
        if file not in files or (_is_config(file) and not is_remote(root)):
            (root / file).unlink()
    for file in sorted(new, key=lambda file: (_is_config(file), file.startswith(f"{name}/"))):
        (target := workdir.files / targets[file]).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(draft / file, target)  # the folder may be a link to another disk
    workdir.publish()
    _note(root, name, Entry(current=True, files=files))


def _set_aside(root: AnyPath, files: list[str]) -> None:
    folder = next(x for n in itertools.count(1) if not (x := root / f"replaced-{n}").exists())
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).rename(folder / file)
    log.warning(
        f"The earlier export was edited, or written by an earlier version, so it is kept in {folder}."
    )


def _note(root: AnyPath, name: str, entry: Entry) -> None:
    contents = {"exports": ledger(root) | {name: entry}}
    if is_remote(root):
        (root / LEDGER).write_text(to_json(contents, indent=2))
    else:
        write_json(Path(root / LEDGER), contents)


def _is_inside(file: str, folders: list[str]) -> bool:
    return file.partition("/")[0] in folders and ".." not in PurePosixPath(file).parts


def _is_config(file: str) -> bool:
    return PurePosixPath(file).name in CONFIGS


def _hash(path: AnyPath) -> str:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**24):
            hashed.update(block)
    return hashed.hexdigest()
