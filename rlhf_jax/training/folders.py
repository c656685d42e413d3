"""An open workdir: locked against a second run, and written by one host.

Orbax writes the checkpoints straight to it. All other files are written as local ones. For a bucket, where
nothing can be appended to, they lie in a scratch folder and are uploaded whole. The other hosts get a scratch
folder too, which is thrown away, so that no writer needs to ask which host it is on.
"""

import contextlib
import errno
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etils import epath

from rlhf_jax import hosts
from rlhf_jax.errors import UserError

# What a run reads again when it resumes.
READ_BACK = (
    "config.json",
    "summary.json",
    "before.npz",
    "*.jsonl",
    "wandb_id",
    "predictions/*/samples.jsonl",
)
UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)
_locked: set[Path] = set()  # the system's lock does not hold against its own process


def as_path(name: str | os.PathLike) -> Any:
    return epath.Path(name) if is_remote(name) else Path(name).expanduser()


def is_remote(name: str | os.PathLike) -> bool:
    return "://" in os.fspath(name)


@dataclass
class Workdir:
    path: Any  # a `Path`, or an `epath.Path` in a bucket
    files: Path  # where this process reads and writes all but the checkpoints
    _sent: dict[Path, tuple[int, int]] = field(default_factory=dict)

    @property
    def checkpoints(self) -> Any:
        return self.path / "checkpoints"

    def naming(self, say: Callable[[str], None]) -> Callable[[str], None]:
        """`say`, for messages that name a file, with the place where that will end up."""
        return lambda text: say(text.replace(str(self.files), str(self.path)))

    def download(self) -> None:
        for source in (found for pattern in READ_BACK for found in self.path.glob(pattern)):
            copy = self.files / source.relative_to(self.path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(source.read_bytes())
        self._sent = self._stamps()

    def publish(self) -> None:
        """Uploads what has changed. A new export replaces the whole of an old one."""
        if not (is_remote(self.path) and hosts.leads()):
            return
        stamps = self._stamps()
        changed = [name for name, stamp in stamps.items() if self._sent.get(name) != stamp]
        for top in {name.parts[0] for name in changed if name.parts[0].startswith("export")}:
            if (self.path / top).exists():
                epath.Path(self.path / top).rmtree()
        for name in changed:
            (target := self.path / name.as_posix()).parent.mkdir(parents=True, exist_ok=True)
            epath.Path(self.files / name).copy(target, overwrite=True)
        self._sent = stamps

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        """Of all but drafts, and wandb's own files, which it sends itself."""
        names = (path.relative_to(self.files) for path in self.files.rglob("*") if path.is_file())
        kept = (
            name
            for name in names
            if name.parts[0] != "wandb" and not any(x.startswith(".") for x in name.parts)
        )
        stats = {name: (self.files / name).stat() for name in kept}
        return {name: (stat.st_mtime_ns, stat.st_size) for name, stat in stats.items()}


@contextlib.contextmanager
def opened(path: Any, *, exclusive: bool = True) -> Iterator[Workdir]:
    """Makes the workdir if need be. A failure to write there becomes one message."""
    with contextlib.ExitStack() as stack:

        def claim() -> None:
            _make(path)
            if not is_remote(path):
                tempfile.TemporaryFile(dir=path).close()
                if exclusive:
                    stack.enter_context(_lock(path))

        stack.enter_context(_named_errors(path))
        hosts.by_leader(claim)
        workdir = Workdir(path, path)
        with hosts.together():
            if not is_remote(path) and not path.exists():
                raise UserError(
                    f"The workdir {path} is not shared by all hosts. Choose one that is, or a bucket."
                )
            if is_remote(path) or not hosts.leads():
                workdir.files = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlhf_jax-")))
                workdir.download()
        stack.callback(workdir.publish)
        yield workdir


def _make(path: Any) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except ImportError as error:
        raise UserError(
            f"The workdir {path} needs another package ({error}). For gs://, that is gcsfs."
        ) from None
    except (OSError, NotImplementedError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"The workdir {path} cannot be made: {cause}. Choose another --workdir.") from None


@contextlib.contextmanager
def _named_errors(path: Any) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        failed = Path(error.filename if isinstance(error.filename, str) else path).resolve()
        if error.errno not in UNWRITABLE or not failed.is_relative_to(Path(path).resolve()):
            raise
        raise unwritable(path, error.strerror) from None


def unwritable(path: Any, cause: str | None) -> UserError:
    return UserError(
        f"{path} cannot be written: {cause}. The checkpoints that it holds are whole. Make room or allow "
        "writing, or copy it to another --workdir, and run again."
    )


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """The system releases this lock when its process ends, however it ends, and no child inherits it."""
    taken = UserError(f"Another run is using {path}. Let it end or stop it, or choose another --workdir.")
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
