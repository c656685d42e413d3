"""The files that a run writes for people and scripts: JSON and JSON Lines."""

import contextlib
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlhf_jax.workdir.folders import AnyPath
from rlhf_jax.workdir.trackers import Write

PUBLISH_EVERY = 60  # seconds

log = logging.getLogger("rlhf_jax")


def to_json(value: object, indent: int | None = None) -> str:
    """Serialises `value` as strict JSON, writing NaN and infinities as null."""

    def clean(x: Any) -> Any:
        if hasattr(x, "tolist"):
            x = x.tolist()
        if isinstance(x, Mapping):
            return {str(name): clean(item) for name, item in x.items()}
        if isinstance(x, list | tuple):
            return [clean(item) for item in x]
        return None if isinstance(x, float) and not math.isfinite(x) else x

    return json.dumps(clean(value), indent=indent, default=str)


def write_atomically(path: Path, lines: Iterable[str]) -> None:
    draft = path.with_name(f".{path.name}.partial")
    with draft.open("w", encoding="utf-8") as file:
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def write_json(path: Path, value: object) -> None:
    write_atomically(path, [to_json(value, indent=2), "\n"])


def mean(values: ArrayLike) -> float:
    """Returns the mean, ignoring NaNs, which mark entries that do not apply."""
    values = np.asarray(values, np.float64)
    values = values[~np.isnan(values)]
    with np.errstate(invalid="ignore"):
        return float(values.mean()) if values.size else math.nan


def read_lines(path: AnyPath) -> Iterator[dict[str, Any]]:
    """Yields the objects of a JSON Lines file, if it exists. A last line truncated by a crash is skipped."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict):
                yield row
            elif line.strip() and (line.endswith(b"\n") or number == 1):
                log.warning(f"{path}, line {number} is not one JSON object, and is left out.")


class Logs(contextlib.AbstractContextManager["Logs"]):
    """Appends to `metrics.jsonl` and `samples.jsonl` from the step after `start`, and feeds the trackers.

    Writing happens on a background thread while the next step runs. That thread calls `publish` periodically.
    """

    def __init__(
        self, folder: Path, start: int, trackers: Sequence[Write], publish: Callable[[], None]
    ) -> None:
        self._metrics, self._samples = folder / "metrics.jsonl", folder / "samples.jsonl"
        for path in (self._metrics, self._samples):
            _forget_after(path, start)
        self._trackers, self._publish, self._published = trackers, publish, time.monotonic()
        self._thread = ThreadPoolExecutor(1)
        self._pending = self._thread.submit(lambda: None)

    def write(self, step: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]]) -> None:
        self._pending.result()
        self._pending = self._thread.submit(self._write, step, metrics, samples)

    def flush(self) -> None:
        """Finishes pending writes and uploads. Call before saving, so no checkpoint is ahead of the logs."""
        self._pending.result()
        self._publish()

    def _write(self, step: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]]) -> None:
        for path, rows in ((self._metrics, [metrics]), (self._samples, samples)):
            with path.open("a", encoding="utf-8") as file:
                file.writelines(to_json({"step": step, **row}) + "\n" for row in rows)
        for write in self._trackers:
            write(step, metrics, samples)
        if time.monotonic() > self._published + PUBLISH_EVERY:
            with contextlib.suppress(OSError):  # the upload before the next checkpoint tries again
                self._publish()
            self._published = time.monotonic()

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self._pending.result()


def _forget_after(path: Path, step: int) -> None:
    """Drops the steps that will run again, and a last line that a crash truncated."""
    with path.open("a+b") as file:
        file.seek(0)
        size = 0
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                pass  # keep lines that this library did not write
            size += len(line)
        file.truncate(size)
