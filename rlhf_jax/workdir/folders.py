"""Opens a workdir, a run's output folder.

It is locked against other runs, and only host 0 writes to it. Orbax writes checkpoints directly to the
workdir. All other files are first written locally: a bucket does not support appending, so its files are kept
in a scratch folder and uploaded whole. Hosts other than 0 write to a scratch folder that is discarded, so the
code that writes files need not check which host it is on.
"""

import contextlib
import errno
import fnmatch
import glob
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from etils import epath

from rlhf_jax.errors import UserError
from rlhf_jax.parallel import hosts

AnyPath: TypeAlias = Path | epath.Path  # epath.Path for a workdir in a bucket

# The files that a run reads when it resumes.
RELOADED = (
    *("config.json", "summary.json", "before.npz", "metrics.jsonl", "samples.jsonl", "wandb_id"),
    "predictions/*/samples.jsonl",
)
# An exported model or adapter loads only if its folder has one of these files.
CONFIGS = ("config.json", "adapter_config.json")
# In a bucket, this folder holds a full copy of the new export while `export/` is being replaced.
SPARE = "export.new"
UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)
# The workdirs that this process has locked. The OS lock alone would not stop the same process from opening a
# workdir twice.
_locked: set[Path] = set()


def as_path(name: str | os.PathLike) -> Any:
    """Returns a workdir's local or bucket path. Raises for an unsupported URL or a folder inside a run."""
    if re.match(r"(?!gs:)\w+://", os.fspath(name)):
        raise UserError(
            f"{name} cannot be a workdir, as checkpoints can be saved only to a folder or a gs:// bucket. "
            "Use a folder, which may be a mounted bucket, and copy it there afterwards."
        )
    path = as_epath(name) if is_remote(name) else Path(name).expanduser()
    for part in (path, *list(path.parents)[:2]):
        if part.name in ("checkpoints", "export") and (part.parent / "config.json").exists():
            raise UserError(
                f"{path} is a part of the run in {part.parent}. Give that folder as --workdir. To choose a "
                "checkpoint, add --step=N, or give --from=WORKDIR@N."
            )
    return path


def holds_run(path: AnyPath) -> bool:
    """Returns True if `path` has a run's `config.json`.

    This is the first function to touch a workdir, so it also reports if a bucket needs a missing package.
    """
    try:
        return (path / "config.json").exists()
    except ImportError as error:
        raise UserError(f"The workdir {path} needs another package ({error}).") from None
    except (OSError, NotImplementedError):
        return False


class _LiteralPath(type(epath.Path())):  # type: ignore[misc]
    """An `epath.Path` whose `glob` does not read `[`, `*` and `?` in the folder's own path as a pattern."""

    def glob(self, pattern: str) -> Iterator[epath.Path]:
        matches = [self]
        for part in pattern.split("/"):
            children = (x for parent in matches if parent.is_dir() for x in parent.iterdir())
            matches = [x for x in children if fnmatch.fnmatchcase(x.name, part)]
        return iter(matches)


def as_epath(name: str | os.PathLike) -> epath.Path:
    """Returns an `epath.Path` that Orbax can search, even if its name has characters such as `[`."""
    return _LiteralPath(name) if glob.has_magic(os.fspath(name)) else epath.Path(name)


def is_remote(name: str | os.PathLike) -> bool:
    return "://" in os.fspath(name)


@dataclass
class Workdir:
    path: AnyPath
    files: Path  # the local folder where this process reads and writes everything except checkpoints
    _sent: dict[Path, tuple[int, int]] = field(default_factory=dict)  # each file's mtime and size at upload

    @property
    def checkpoints(self) -> AnyPath:
        return self.path / "checkpoints"

    def download(self) -> None:
        """Copies the files that a resumed run reads into the local scratch folder."""
        for source in (match for pattern in RELOADED for match in self.path.glob(pattern)):
            copy = self.files / source.relative_to(self.path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(source.read_bytes())
        self._sent = self._stamps()

    def publish(self) -> None:
        """Uploads changed files if the workdir is in a bucket. An export's files are replaced together."""
        if not (is_remote(self.path) and hosts.is_main()):
            return
        stamps = self._stamps()
        changed = [name for name, stamp in stamps.items() if self._sent.get(name) != stamp]
        exported = [name for name in stamps if name.parts[0].startswith("export")]
        self._upload((name for name in changed if name not in exported), self.path)
        if set(exported) & set(changed):
            self._replace_export(exported)
        self._sent = stamps

    def _replace_export(self, names: list[Path]) -> None:
        """Replaces the export in a bucket, where a folder cannot be renamed atomically.

        The new export is first uploaded to `export.new`, so that a complete export exists at all times.
        Config files are deleted first and uploaded last, so that a partial export never loads. The policy's
        config is uploaded last of all, so its presence shows that the critic and adapter are complete too.
        """
        names = sorted(names, key=lambda name: (name.name in CONFIGS, name.parts[0] == "export"))

        def delete(root: AnyPath) -> None:
            for name in reversed(names):
                (root / name.as_posix()).unlink(missing_ok=True)

        spare = self.path / SPARE
        for root in [spare, self.path] if _holds_export(self.path) else [self.path]:
            delete(root)
            self._upload(names, root)
        delete(spare)
        if spare.exists():
            epath.Path(spare).rmtree()

    def _upload(self, names: Iterable[Path], root: AnyPath) -> None:
        for name in names:
            (target := root / name.as_posix()).parent.mkdir(parents=True, exist_ok=True)
            epath.Path(self.files / name).copy(target, overwrite=True)

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        """Returns each file's mtime and size. Skips hidden files, and `wandb/`, which wandb uploads."""
        stamps = {}
        for path in filter(Path.is_file, self.files.rglob("*")):
            name = path.relative_to(self.files)
            if name.parts[0] != "wandb" and not any(x.startswith(".") for x in name.parts):
                stat = path.stat()
                stamps[name] = (stat.st_mtime_ns, stat.st_size)
        return stamps


def _holds_export(root: AnyPath) -> bool:
    """Returns True if the export's `config.json` exists and parses. An interrupted upload can truncate it."""
    config = root / "export" / "config.json"
    try:
        return config.exists() and bool(json.loads(config.read_bytes()))
    except ValueError:
        return False


@contextlib.contextmanager
def opened(path: AnyPath, *, exclusive: bool = True) -> Iterator[Workdir]:
    """Creates the workdir if needed. A failure to write there is raised as a `UserError`."""
    with contextlib.ExitStack() as stack:

        def claim() -> None:
            _make(path)
            if not is_remote(path):
                tempfile.TemporaryFile(dir=path).close()
                if exclusive:
                    stack.enter_context(_lock(path))

        stack.enter_context(_named_errors(path))
        hosts.on_main(claim)
        workdir = Workdir(path, path)
        with hosts.synchronized_errors():
            if not is_remote(path) and not path.exists():
                raise UserError(
                    f"The workdir {path} is not shared by all hosts. Use one that is, or a bucket."
                )
            if is_remote(path) or not hosts.is_main():
                workdir.files = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlhf_jax-")))
                workdir.download()
        try:
            yield workdir
        except BaseException:
            workdir.publish()  # do not wait for the other hosts, which may not have hit this error
            raise
        # All hosts wait for the upload, because once any host exits, JAX soon terminates the rest.
        hosts.on_main(workdir.publish)


def _make(path: AnyPath) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except ImportError as error:
        raise UserError(f"The workdir {path} needs another package ({error}).") from None
    except (OSError, NotImplementedError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"The workdir {path} cannot be made: {cause}. Choose another --workdir.") from None


@contextlib.contextmanager
def _named_errors(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        failed = Path(error.filename if isinstance(error.filename, str) else path).resolve()
        if error.errno not in UNWRITABLE or not failed.is_relative_to(Path(path).resolve()):
            raise
        raise unwritable(path, error.strerror) from None


def unwritable(path: AnyPath, cause: str | None) -> UserError:
    return UserError(
        f"{path} cannot be written: {cause}. Its checkpoints are intact. Free some space, fix the "
        "permissions or copy it to another --workdir, and run again."
    )


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """Locks the workdir. The OS releases the lock even after a crash; child processes do not inherit it."""
    taken = UserError(f"Another run is using {path}. Wait for it, stop it, or choose another --workdir.")
    if (key := path.resolve()) in _locked:
        raise taken
    with (path / ".lock").open("a") as file:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise taken from None
            except OSError:
                pass  # some mounted drives have no locks
        _locked.add(key)
        try:
            yield
        finally:
            _locked.remove(key)
