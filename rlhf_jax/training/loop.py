"""The one loop: collect, update, log, save. A step depends only on the state, the seed and its number."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
import optax

from rlhf_jax import sharding
from rlhf_jax.data.examples import Examples, batch_indices
from rlhf_jax.errors import DivergenceError, UserError
from rlhf_jax.method import Method, Metrics, State
from rlhf_jax.models.architecture import Params
from rlhf_jax.training.checkpoints import Checkpoints
from rlhf_jax.training.display import Display
from rlhf_jax.training.logs import Logs, mean
from rlhf_jax.training.selection import Selection
from rlhf_jax.training.stopping import Stop
from rlhf_jax.training.update import Plan, make_update

log = logging.getLogger("rlhf_jax")


@dataclass(frozen=True)
class Loop:
    method: Method
    optimizer: optax.GradientTransformation
    data: Examples
    seed: int
    steps: int
    batch_size: int
    microbatch_size: int
    checkpoint_every: int
    samples_every: int
    max_bad_updates: int
    selection: Selection
    pack: bool = True
    learning_rate: Callable[[int], float] | None = None  # for the log

    def finished(self, state: State) -> bool:
        return int(state.step) == self.steps or self.selection.exhausted(state.best)

    def run(
        self,
        frozen: Params,
        state: State,
        checkpoints: Checkpoints,
        logs: Logs,
        display: Display,
        stop: Stop,
        validate: Callable[[State], dict[str, float]],
    ) -> State:
        """Trains until it has finished or is asked to stop, and saves. `state` is donated."""
        layout = sharding.tree_shardings(state)
        update = make_update(
            self.method, self.optimizer, self.microbatch_size, bounded=bool(self.learning_rate)
        )
        update = jax.jit(update, donate_argnums=0, out_shardings=(layout, None))
        stopping = None
        with display.progress(int(state.step), self.steps) as advance:
            while not stopping and not self.finished(state):
                state, metrics, samples, trouble = self._step(update, layout, frozen, state)
                step = int(state.step)
                advance(step, metrics)
                if self.selection.due(step, self.steps):
                    figures = validate(state)
                    best = self.selection.update(state.best, step, figures)
                    state = state.replace(best=jax.device_put(best, layout.best))
                    metrics |= {f"validation/{name}": value for name, value in figures.items()}
                    display.validation(step, figures, self.selection.metric)

                show = self.samples_every and (step % self.samples_every == 0 or step in (1, self.steps))
                logs.write(step, metrics, samples if show else [])
                if show and samples:
                    display.samples(step, samples[:: max(len(samples) // 3, 1)][:3])
                if trouble:
                    self._report_non_finite(step, int(state.bad_updates), trouble)
                stopping = stop.reason  # read once, so that a run never stops without having saved
                due = self.checkpoint_every and step % self.checkpoint_every == 0
                if stopping or due or self.finished(state) or int(state.best.step) == step:
                    checkpoints.save(state)
        return state

    def _step(
        self, update: Callable, layout: State, frozen: Params, state: State
    ) -> tuple[State, Metrics, list, str | None]:
        """The new state, its metrics and samples, and the cause if an update was not finite."""
        started, step = time.perf_counter(), int(state.step) + 1
        collect_key, update_key = jax.random.split(jax.random.fold_in(jax.random.key(self.seed), step))
        rows = self.data.batch(batch_indices(len(self.data), self.batch_size, self.seed, step - 1))
        batch, carry, collected, samples = self.method.collect(frozen, state, rows, collect_key)
        metrics = {name: mean(values) for name, values in jax.device_get(collected).items()}

        collected_at = time.perf_counter()
        mixed = self.method.mix.draw(step - 1) if self.method.mix else None
        state = state.replace(carry=jax.device_put(carry, layout.carry))
        if self.pack:
            batch = Plan.of(self.method, self.microbatch_size).packed(batch, update_key)
        state, updates = update(state, frozen, batch, update_key, mixed)
        updates = jax.device_get(updates)
        if taken := sorted(metrics.keys() & updates.keys()):
            raise UserError(f"A loss term logs `{taken[0]}`, a name that is taken. Rename it.")
        metrics |= _summarize(updates)
        if self.learning_rate:
            metrics["learning_rate"] = self.learning_rate(step - 1)
        metrics |= {
            "time/update": time.perf_counter() - collected_at,
            "time/step": time.perf_counter() - started,
        }
        return state, metrics, samples, _diagnosis(batch, updates) if metrics["non_finite_updates"] else None

    def _report_non_finite(self, step: int, in_a_row: int, cause: str) -> None:
        if in_a_row >= self.max_bad_updates:
            raise DivergenceError(
                f"Stopped at step {step}: {in_a_row} updates in a row were not finite "
                f"(train.max_bad_updates). {cause} None of them reached the weights or a checkpoint."
            )
        log.warning(f"Step {step} skipped an update that was not finite. {cause}")


def _summarize(updates: Metrics) -> dict[str, float]:
    """Means over the minibatches that ran and were finite."""
    counts = {
        "updates": int(updates["applied"].sum()),
        "non_finite_updates": int(updates["non_finite"].sum()),
    }
    good = updates["ran"] & ~updates["non_finite"]
    return {name: mean(x[good]) for name, x in updates.items() if x.dtype != bool} | counts


def _diagnosis(batch: object, updates: Metrics) -> str:
    inputs = [
        sharding.path_name(path) for path, x in jax.tree.leaves_with_path(batch) if not np.isfinite(x).all()
    ]
    outputs = [name for name, x in updates.items() if not np.isfinite(x).all()]
    if inputs:
        cause = f"The batch held non-finite {', '.join(inputs)}: check the estimators and the weights' range."
    elif terms := [name for name in outputs if name.startswith("loss/")]:
        cause = f"The batch was finite, but not {', '.join(terms)}: check it, or lower the learning rate."
    elif "grad_norm" in outputs:
        cause = "The loss was finite, but not its gradient: look for a log or a root of 0 in a term."
    else:
        cause = "The gradient was finite, but not the optimizer's update: check its settings."
    return cause
