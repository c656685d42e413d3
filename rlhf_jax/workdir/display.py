"""What a run shows in the terminal or notebook. Text from data and models is always shown as plain text."""

import contextlib
import datetime
import logging
import math
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from rlhf_jax.credentials import redact
from rlhf_jax.rewards.text import plain

HEADLINE = ("reward", "kl", "loss", "accuracy")
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Escapes control characters and direction overrides, which could rewrite the screen."""
    return _CONTROL.sub(lambda m: ascii(m[0])[1:-1], text)


class Display(logging.Handler):
    def __init__(self, *, quiet: bool = False) -> None:
        super().__init__(logging.WARNING)
        self.console = Console(quiet=quiet, highlight=False, markup=False, emoji=False)
        self._warned: set[str] = set()

    def say(self, text: str, style: str = "") -> None:
        self.console.print(self._text(text, style), soft_wrap=True)

    def emit(self, record: logging.LogRecord) -> None:
        """Shows each kind of warning once, since most would repeat at every step."""
        if (kind := getattr(record, "kind", f"{record.pathname}:{record.lineno}")) not in self._warned:
            self._warned.add(kind)
            self.say(f"Warning: {record.getMessage()}", "yellow")

    @contextlib.contextmanager
    def showing_warnings(self) -> Iterator[None]:
        """Sends warnings to the console, or to the root logger when quiet. Both would show them twice."""
        logger = logging.getLogger("rlhf_jax")
        propagated = logger.propagate

        def without_credentials(record: logging.LogRecord) -> bool:
            record.msg, record.args = redact(record.getMessage()), ()
            return True

        logger.addFilter(without_credentials)
        if not self.console.quiet:
            logger.addHandler(self)
            logger.propagate = False
        try:
            yield
        finally:
            logger.removeFilter(without_credentials)
            logger.removeHandler(self)
            logger.propagate = propagated

    @contextlib.contextmanager
    def progress(self, start: int, steps: int) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
        """Yields `advance(step, metrics)`, which updates a bar (terminal, notebook) or prints a line."""
        live = self.console.is_terminal or self.console.is_jupyter
        columns = BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        seconds: list[float] = []
        with Progress(*columns, console=self.console, disable=not live, refresh_per_second=2) as bar:
            task = bar.add_task("compiling the first step", total=steps, completed=start)

            def advance(step: int, metrics: Mapping[str, float]) -> None:
                seconds.append(metrics["time/step"])
                line = "  ".join(f"{name} {metrics[name]:z.3f}" for name in HEADLINE if name in metrics)
                if recent := seconds[1:][-9:]:  # skip the first step, which includes compilation
                    left = round(statistics.median(recent) * (steps - step))
                    line += f"  {datetime.timedelta(seconds=left)} left"
                bar.update(task, completed=step, description=line)
                if not live:
                    self.say(f"step {step}/{steps}  {line}")

            yield advance

    def samples(self, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        rows = []
        for sample in samples:
            # For a chat, show only the last message, which is the one being answered.
            prompt = sample["prompt"] if isinstance(sample["prompt"], str) else plain(sample["prompt"][-1:])
            prompt = " ".join(prompt.split())
            prompt = prompt if len(prompt) <= 160 else f"{prompt[:110]} ... {prompt[-45:]}"
            rows.append([prompt, sample["completion"].replace("\n", "\\n"), figure(sample, "reward")])
        self.table(f"Samples at step {step}", ["prompt", "completion", "reward"], rows)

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
                names = metric_names(columns.values())
                self.table(
                    title, ["", *columns], [[k, *(figure(x, k) for x in columns.values())] for k in names]
                )

    def table(self, title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        table = Table(*header, title=title, box=box.SIMPLE, min_width=len(title))
        for row in rows:
            table.add_row(*map(self._text, row))
        self.console.print(table)

    def _text(self, text: str, style: str = "") -> Text:
        """Escapes control characters and those the terminal cannot encode, so no sample can crash a run."""
        encoding = self.console.encoding
        return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style)


def metric_names(results: Iterable[Iterable[str]]) -> list[str]:
    """Returns the distinct metric names in order, without the standard errors."""
    return list(dict.fromkeys(name for names in results for name in names if not name.endswith("_stderr")))


def figure(metrics: Mapping[str, Any], name: str) -> str:
    value, error = (math.nan if x is None else x for x in (metrics.get(name), metrics.get(f"{name}_stderr")))
    return "-" if math.isnan(value) else f"{value:z.3f}" + ("" if math.isnan(error) else f" +/- {error:.3f}")
