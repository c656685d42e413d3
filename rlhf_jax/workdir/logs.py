"""Logs a run to JSON files, TensorBoard, Weights & Biases, and the terminal or notebook.

Each tracker (TensorBoard or Weights & Biases) is a context manager that yields
`write(step, metrics, samples)`. Text from data and models is always shown as plain text, never interpreted as
markup.
"""

import contextlib
import datetime
import importlib.util
import json
import logging
import math
import os
import re
import statistics
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from rlhf_jax.credentials import redact
from rlhf_jax.errors import UserError
from rlhf_jax.rewards.text import plain
from rlhf_jax.workdir.folders import AnyPath

PUBLISH_EVERY = 60  # seconds between uploads of the logs to a bucket
STATUS_DELAY = 1.0  # seconds that an activity must last before it is shown
HEADLINE = ("reward", "kl", "loss", "accuracy")
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

Sample = Mapping[str, Any]  # a prompt with its completion and reward
Tracker = Callable[[int, Mapping[str, float], Sequence[Sample]], None]

log = logging.getLogger("rlhf_jax")


def to_json(value: object, indent: int | None = None) -> str:
    """Serialises `value` as strict JSON, writing NaN and infinities as null."""

    def clean(x: object) -> object:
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
    """Appends each step after `start` to `metrics.jsonl` and `samples.jsonl`, and sends it to the `trackers`.

    Writing happens on a background thread while the next step runs. That thread also calls `publish`
    periodically, to upload the files.
    """

    def __init__(
        self, folder: Path, start: int, trackers: Sequence[Tracker], publish: Callable[[], None]
    ) -> None:
        self._metrics, self._samples = folder / "metrics.jsonl", folder / "samples.jsonl"
        for path in (self._metrics, self._samples):
            _forget_after(path, start)
        self._trackers, self._publish, self._published = trackers, publish, time.monotonic()
        self._thread = ThreadPoolExecutor(1)
        self._pending = self._thread.submit(lambda: None)

    def write(self, step: int, metrics: Mapping[str, float], samples: Sequence[Sample]) -> None:
        self._pending.result()
        self._pending = self._thread.submit(self._write, step, metrics, samples)

    def flush(self) -> None:
        """Finishes pending writes and uploads, so that the logs do not lag behind the next checkpoint."""
        self._pending.result()
        self._publish()

    def _write(self, step: int, metrics: Mapping[str, float], samples: Sequence[Sample]) -> None:
        for path, rows in ((self._metrics, [metrics]), (self._samples, samples)):
            with path.open("a", encoding="utf-8") as file:
                file.writelines(to_json({"step": step, **row}) + "\n" for row in rows)
        for write in self._trackers:
            write(step, metrics, samples)
        if time.monotonic() > self._published + PUBLISH_EVERY:
            with contextlib.suppress(OSError):  # a failed upload is retried before the next checkpoint
                self._publish()
            self._published = time.monotonic()

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self._pending.result()


def _forget_after(path: Path, step: int) -> None:
    """Truncates a log after `step`, since a resumed run repeats later steps. Drops a partial last line."""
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


@contextlib.contextmanager
def tensorboard(folder: Path, start: int) -> Iterator[Tracker]:
    from tensorboardX import SummaryWriter

    def write(step: int, metrics: Mapping[str, float], _: object) -> None:
        for name, value in metrics.items():
            if math.isfinite(value):
                writer.add_scalar(name, value, step)

    with SummaryWriter(str(folder / "tensorboard"), purge_step=start + 1, flush_secs=10) as writer:
        yield write


def require_wandb() -> None:
    spec = importlib.util.find_spec("wandb")
    if spec is None or spec.origin is None:  # a `wandb/` log folder looks like a namespace package
        raise UserError("log.wandb_project is set, but wandb is not installed. Run `pip install wandb`.")


@contextlib.contextmanager
def weights_and_biases(
    folder: Path, project: str, name: str, config: Mapping[str, object]
) -> Iterator[Tracker]:
    """Logs to one wandb run per workdir, even across resumes."""
    import wandb

    if not (file := folder / "wandb_id").exists():
        file.write_text(uuid.uuid4().hex)
    # By default wandb also uploads the command line, the script and the terminal's text, which may hold keys.
    private = wandb.Settings(x_disable_meta=True, save_code=False, disable_git=True, console="off")
    try:
        run = wandb.init(
            project=project, name=name, id=file.read_text(), dir=folder, resume="allow", settings=private
        )
    except wandb.Error as error:
        hint = "Log in, or set WANDB_MODE=offline."
        raise UserError(f"Weights & Biases did not start: {error} {hint}") from None

    def write(step: int, metrics: Mapping[str, float], samples: Sequence[Sample]) -> None:
        rows = [[step, plain(x["prompt"]), x["completion"], x.get("reward")] for x in samples]
        table = {"samples": wandb.Table(["step", "prompt", "completion", "reward"], rows)} if rows else {}
        run.log({"step": step, **metrics, **table})

    with run:
        run.config.update(dict(config), allow_val_change=True)
        # Metrics are plotted against a `step` metric, because wandb's built-in step cannot go back when a run
        # resumes from an earlier checkpoint.
        run.define_metric("*", step_metric="step")
        yield write


def printable(text: str, encoding: str = "utf-8") -> str:
    """Escapes control characters, text-direction overrides, and whatever `encoding` cannot represent."""
    text = _CONTROL.sub(lambda m: ascii(m[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


class Display(logging.Handler):
    """Shows a run's messages, warnings, progress bar and tables in the terminal or notebook."""

    def __init__(self, *, quiet: bool = False) -> None:
        super().__init__(logging.WARNING)
        self.console = Console(quiet=quiet, highlight=False, markup=False, emoji=False)
        self._warned: set[str] = set()
        self._activities: set[str] = set()  # those that have been printed
        self._bar: Progress | None = None  # the progress bar, while a terminal or notebook shows one

    def say(self, text: str, style: str = "") -> None:
        self.console.print(Text(printable(text, self.console.encoding), style), soft_wrap=True)

    @contextlib.contextmanager
    def status(self, activity: str) -> Iterator[None]:
        """Shows `activity` if the `with` block is slow: beside the progress bar, or else once, as a line."""

        def show() -> None:
            if bar := self._bar:
                [task] = bar.tasks
                cleanup.callback(bar.update, task.id, description=task.description)
                bar.update(task.id, description=f"{activity}...", refresh=True)
            elif activity not in self._activities:
                self._activities.add(activity)
                self.say(f"{activity}...", "dim")

        timer = threading.Timer(STATUS_DELAY, show)
        with contextlib.ExitStack() as cleanup:
            timer.start()
            try:
                yield
            finally:
                timer.cancel()
                timer.join()

    def emit(self, record: logging.LogRecord) -> None:
        """Shows each kind of warning once, since most would repeat at every step."""
        if (kind := getattr(record, "kind", f"{record.pathname}:{record.lineno}")) not in self._warned:
            self._warned.add(kind)
            self.say(f"Warning: {record.getMessage()}", "yellow")

    @contextlib.contextmanager
    def showing_warnings(self) -> Iterator[None]:
        """Within this context, the library's warnings have credentials hidden and are printed on the console.

        In quiet mode they go to the `logging` module's handlers instead.
        """
        propagated = log.propagate

        def without_credentials(record: logging.LogRecord) -> bool:
            record.msg, record.args = redact(record.getMessage()), ()
            return True

        log.addFilter(without_credentials)
        if not self.console.quiet:
            log.addHandler(self)
            log.propagate = False
        try:
            yield
        finally:
            log.removeFilter(without_credentials)
            log.removeHandler(self)
            log.propagate = propagated

    @contextlib.contextmanager
    def progress(self, start: int, steps: int) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
        """Yields `advance(step, metrics)`, which updates a bar (terminal, notebook) or prints a line."""
        live = self.console.is_terminal or self.console.is_jupyter
        columns = BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        seconds: list[float] = []
        with Progress(*columns, console=self.console, disable=not live, refresh_per_second=2) as bar:
            task = bar.add_task("", total=steps, completed=start)

            def advance(step: int, metrics: Mapping[str, float]) -> None:
                seconds.append(metrics["time/step"])
                line = "  ".join(f"{name} {metrics[name]:z.3f}" for name in HEADLINE if name in metrics)
                if recent := seconds[1:][-9:]:  # skip the first step, which includes compilation
                    left = round(statistics.median(recent) * (steps - step))
                    line += f"  {datetime.timedelta(seconds=left)} left"
                bar.update(task, completed=step, description=line)
                if not live:
                    self.say(f"step {step}/{steps}  {line}")

            self._bar = bar if live else None
            try:
                yield advance
            finally:
                self._bar = None

    def samples(self, step: int, samples: Sequence[Sample]) -> None:
        rows = []
        for sample in samples:
            # For a chat, show only the last message, which is the one being answered.
            prompt = sample["prompt"] if isinstance(sample["prompt"], str) else plain(sample["prompt"][-1:])
            prompt = " ".join(prompt.split())
            prompt = prompt if len(prompt) <= 160 else f"{prompt[:110]} ... {prompt[-45:]}"
            rows.append([prompt, sample["completion"].replace("\n", "\\n"), figure(sample, "reward")])
        self.table(f"Samples at step {step}", ["prompt", "completion", "reward"], rows)

    def image(self, title: str, pixels: np.ndarray) -> None:
        """Shows the title of an RGB image [height, width, 3] and, if the console has colours, the image."""
        self.say(title, "bold")
        if self.console.color_system and self.console.encoding.startswith("utf"):
            colors = [[f"rgb({r},{g},{b})" for r, g, b in row] for row in pixels.tolist()]
            for upper, lower in zip(colors[::2], colors[1::2], strict=False):  # a half block is two pixels
                cells = (("\u2580", f"{a} on {b}") for a, b in zip(upper, lower, strict=True))
                self.console.print(Text.assemble(*cells))

    def validation(self, step: int, figures: Mapping[str, float], chosen: str | None) -> None:
        names = [name for name in dict.fromkeys((chosen, *HEADLINE)) if name and name in figures]
        line = "  ".join(f"{name} {figure(figures, name)}" for name in names)
        self.say(f"validation at step {step}:  {line}")

    def results(self, parts: Mapping[str, Mapping[str, Any]]) -> None:
        """Prints a table of results such as {"before": ..., "after": ...}, and another of any "baselines"."""
        main = {name: x for name, x in parts.items() if name != "baselines"}
        tables = {"Mean +/- standard error": main, "Trivial baselines, on validation": parts.get("baselines")}
        for title, columns in tables.items():
            if columns:
                figures = columns.values()
                rows = [[name, *(figure(x, name) for x in figures)] for name in metric_names(figures)]
                self.table(title, ["", *columns], rows)

    def table(self, title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        table = Table(*header, title=title, box=box.SIMPLE, min_width=len(title))
        table.columns[0].overflow = "fold"  # long metric names may differ only at their ends
        for row in rows:
            table.add_row(*(Text(printable(cell, self.console.encoding)) for cell in row))
        self.console.print(table)


def metric_names(results: Iterable[Iterable[str]]) -> list[str]:
    """Returns the distinct metric names in order, leaving out the names of standard errors."""
    return list(dict.fromkeys(name for names in results for name in names if not name.endswith("_stderr")))


def figure(metrics: Mapping[str, float | None], name: str) -> str:
    return estimate(metrics.get(name), metrics.get(f"{name}_stderr"))


def estimate(value: float | None, error: float | None) -> str:
    """Formats a number with its standard error, or as a dash if it is missing."""
    if value is None or math.isnan(value):
        return "-"
    return f"{value:z.3f}" + ("" if error is None or math.isnan(error) else f" +/- {error:.3f}")
