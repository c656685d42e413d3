"""Keeps the results of each `evaluate` or `generate` call in a new numbered folder under `evaluations/`."""

import contextlib
import itertools
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlhf_jax.parallel import hosts
from rlhf_jax.workdir.folders import AnyPath, Workdir, mend_glob
from rlhf_jax.workdir.logs import to_json
from rlhf_jax.workdir.ownership import is_absent_or_ours

log = logging.getLogger("rlhf_jax")


@contextlib.contextmanager
def draft(workdir: Workdir) -> Iterator[Path]:
    """Yields a temporary folder for results. These modes take no lock, so several may run at once."""
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=workdir.files) as folder:
        yield Path(folder)


def add(workdir: Workdir, source: Path, names: Sequence[str], step: int, settings: dict[str, Any]) -> AnyPath:
    """Copies the files and folders `names` from `source` to a new numbered folder, which it returns.

    The results are also moved to the top of the workdir. A file there is replaced only if `evaluations/` has
    a copy of it; any other file is treated as the user's and kept.
    """
    root = workdir.path / "evaluations"

    def is_copy(name: str) -> bool:
        contents = (workdir.path / name).read_bytes()
        return any(kept.read_bytes() == contents for kept in root.glob(f"*/{name}"))

    def claim() -> str:
        mend_glob()
        root.mkdir(exist_ok=True)
        latest = workdir.path / names[0]
        if not any(root.glob(f"*/{names[0]}")) and is_absent_or_ours(latest):
            _copy(workdir.path, names, root / "0-earlier")  # version 0.1.0 kept only the latest
        present = set(_files(workdir.path, names))
        users_files = {name for name in present if not is_copy(name)}
        numbers = [int(n) for x in root.iterdir() if (n := x.name.partition("-")[0]).isdecimal()]
        for number in itertools.count(max(numbers, default=0) + 1):
            with contextlib.suppress(FileExistsError):
                (folder := root / f"{number}-step-{step}").mkdir()
                break
        _copy(source, names, folder)
        (folder / "settings.json").write_text(to_json(settings, indent=2) + "\n")
        new = set(_files(source, names))
        for name in present - new - users_files:
            (workdir.path / name).unlink(missing_ok=True)
        for name in new - users_files:
            (workdir.files / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).replace(workdir.files / name)
        for name in sorted(new & users_files):
            log.warning(f"{workdir.path / name} is yours, so it stays. The new one is {folder / name}.")
        return folder.name

    return root / hosts.on_main(claim)


def _copy(source: AnyPath, names: Sequence[str], folder: AnyPath) -> None:
    for name in _files(source, names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes((source / name).read_bytes())


def _files(root: AnyPath, names: Sequence[str]) -> Iterator[str]:
    for name in names:
        if (root / name).is_dir():
            yield from (f"{name}/{x.name}" for x in (root / name).iterdir() if not x.is_dir())
        elif (root / name).exists():
            yield name
