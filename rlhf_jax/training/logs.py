"""The files that a run writes for people and scripts: JSON, JSON Lines and TensorBoard events."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a NaN or an infinity is null."""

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


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, [to_json(value, indent=2), "\n"])


def mean(values: Any) -> float:
    """The mean of the entries that are not NaN, which marks "does not apply"."""
    values = np.asarray(values, np.float64)
    values = values[~np.isnan(values)]
    with np.errstate(invalid="ignore"):
        return float(values.mean()) if values.size else math.nan


class Logs:
    """Appends to `metrics.jsonl`, `samples.jsonl` and `tensorboard/`, from the step after `start`."""

    def __init__(self, workdir: Path, start: int, *, tensorboard: bool) -> None:
        self._metrics, self._samples = workdir / "metrics.jsonl", workdir / "samples.jsonl"
        for path in (self._metrics, self._samples):
            _forget_after(path, start)
        self._writer = None
        if tensorboard:
            from tensorboardX import SummaryWriter

            self._writer = SummaryWriter(str(workdir / "tensorboard"), purge_step=start + 1, flush_secs=10)

    def write(self, step: int, metrics: Mapping[str, float], samples: Iterable[Mapping[str, Any]]) -> None:
        for path, rows in ((self._metrics, [metrics]), (self._samples, samples)):
            with path.open("a", encoding="utf-8") as file:
                file.writelines(to_json({"step": step, **row}) + "\n" for row in rows)
        if self._writer:
            for name, value in metrics.items():
                if math.isfinite(value):
                    self._writer.add_scalar(name, value, step)

    def __enter__(self) -> "Logs":
        return self

    def __exit__(self, *_: Any) -> None:
        if self._writer:
            self._writer.close()


def _forget_after(path: Path, step: int) -> None:
    """Drops the steps that will run again, and a last line that a kill cut short."""
    with path.open("a+b") as file:
        file.seek(0)
        size = 0
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                pass  # not a line of ours, so not ours to drop
            size += len(line)
        file.truncate(size)
