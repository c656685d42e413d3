"""Where a step's results go: the terminal, the logs, a notebook's callback and the checkpoints."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from rlhf_jax.arrays.batch import Metrics
from rlhf_jax.core.update import State
from rlhf_jax.parallel import hosts
from rlhf_jax.report.symptoms import SymptomMonitor
from rlhf_jax.sampling.sampler import with_tokens
from rlhf_jax.workdir.checkpoints import Checkpoints
from rlhf_jax.workdir.logs import Display, Logs

log = logging.getLogger("rlhf_jax")


@dataclass(frozen=True)
class Outputs:
    checkpoints: Checkpoints
    logs: Logs
    display: Display
    advance: Callable[[int, Metrics], None]  # moves the progress bar
    monitor: SymptomMonitor
    tokenizer: Any
    shows_samples: Callable[[int], bool]  # whether to show samples at a given step
    best_metric: str | None
    on_step: Callable[[Metrics, list[dict]], None] | None
    on_save: Callable[[], None]
    validate: Callable[[State], dict[str, float]]
    should_stop: Callable[[], bool]
    after_step: Callable[[int], None]

    def log(self, step: int, metrics: Metrics, samples: list[dict], validation: dict[str, float]) -> None:
        """`samples` are this host's. `validation` is empty at most steps."""
        self.after_step(step)
        self.advance(step, metrics)
        if validation:
            self.display.validation(step, validation, self.best_metric)
        metrics = metrics | {f"validation/{name}": value for name, value in validation.items()}
        shown = [with_tokens(x, self.tokenizer) for x in samples] if self.shows_samples(step) else []
        shown = [sample for part in hosts.all_gather(shown) for sample in part]
        if shown:
            self.display.samples(step, shown[:: max(len(shown) // 3, 1)][:3])
        for warning in self.monitor.see({"step": step} | metrics) if hosts.is_main() else ():
            log.warning(warning, extra={"kind": warning})
        with hosts.synchronized_errors():
            self.checkpoints.check()
            self.logs.write(step, metrics, shown)
            if self.on_step and hosts.is_main():
                self.on_step({"step": step} | metrics, shown)

    def save(self, state: State) -> None:
        with hosts.synchronized_errors():
            self.logs.flush()
        self.checkpoints.save(state)
        self.on_save()


@contextlib.contextmanager
def profiling(folder: Path | None, first: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call after each step. It traces three steps, after the first one has compiled."""
    with contextlib.ExitStack() as trace:

        def after_step(step: int) -> None:
            if folder and hosts.is_main() and step == first + 1:
                trace.enter_context(jax.profiler.trace(folder))
            if step == first + 4:
                trace.close()

        yield after_step
