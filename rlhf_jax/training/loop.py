"""The training loop: collect, update, log, save. A step depends only on the state, seed and step number."""

import functools
import itertools
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from rlhf_jax import functional
from rlhf_jax.data.datasets import Batch, Examples, batch_indices
from rlhf_jax.errors import DivergenceError, UserError
from rlhf_jax.evaluation.selection import Selection
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.rl.method import Method, Metrics, State, merged
from rlhf_jax.settings import POSITIVE, setting
from rlhf_jax.training import timing
from rlhf_jax.training.optimizer import AdamW
from rlhf_jax.training.outputs import Outputs
from rlhf_jax.training.stopping import Stop
from rlhf_jax.training.update import GAP, Schedule, jit_update
from rlhf_jax.workdir.logs import mean

# No trained weight comes near this. An update as large leaves nothing of the model.
MAX_WEIGHT = 1e6
MAX_UNSCORED_STEPS = 8  # a run stops if no response of its first so many steps gets a reward

log = logging.getLogger("rlhf_jax")


class Step(NamedTuple):
    state: State
    metrics: Metrics
    samples: list[dict]  # this host's
    diagnosis: str | None  # the cause, if an update was not finite


@dataclass(frozen=True)
class TrainSettings:
    steps: int | None = setting(None, POSITIVE, free=True)  # may only increase on resume
    epochs: float | None = setting(1.0, POSITIVE, free=True)
    batch_size: int = setting(8, POSITIVE)
    microbatch_size: int | None = setting(None, POSITIVE, free=True)
    rollout_microbatch_size: int | None = setting(None, POSITIVE, free=True)
    logits_chunk: int = setting(functional.LOGITS_CHUNK, POSITIVE, free=True)
    pack_tokens: bool = setting(True, free=True)
    checkpoint_every: int = setting(50, free=True)
    keep_checkpoints: int = setting(2, POSITIVE, free=True)
    time_limit: float | None = setting(None, POSITIVE, free=True)
    max_bad_updates: int = setting(8, POSITIVE, free=True)
    loss_terms: Any = ()
    experience_maker: Any = None

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise UserError(
                f"train.steps is {self.steps} and train.epochs is {self.epochs}. Give the run's length in "
                "one of them, and set the other to None."
            )


@dataclass(frozen=True)
class Loop:
    method: Method
    optimizer: AdamW
    data: Examples
    settings: TrainSettings
    selection: Selection
    seed: int

    @property
    def steps(self) -> int:
        return self.optimizer.steps

    def finished(self, state: State) -> bool:
        return int(state.step) == self.steps or self.selection.exhausted(state.best)

    def run(
        self,
        frozen: Params,
        state: State,
        microbatch_size: int,
        outputs: Outputs,
        stop: Stop,
        validate: Callable[[State], dict[str, float]],
    ) -> State:
        """Trains until it has finished or is asked to stop, and saves. `state` is donated."""
        update = jit_update(self.method, self.optimizer, state, microbatch_size)
        layout, every = sharding.tree_shardings(state), self.settings.checkpoint_every
        train_step = functools.partial(self._step, update, Schedule.of(self.method, microbatch_size), layout)
        with ThreadPoolExecutor(1) as reader, timing.tracing(outputs.trace) as before_step:
            upcoming = reader.submit(self._rows, int(state.step))
            unscored_steps = 0
            for count in itertools.count(1):
                if self.finished(state):
                    break
                before_step(count)
                rows, upcoming = upcoming.result(), reader.submit(self._rows, int(state.step) + 1)
                with timing.costs() as costs:
                    state, metrics, samples, diagnosis = train_step(frozen, state, rows)
                step, figures = int(state.step), {}
                diverged = self._divergence(step, int(state.bad_updates), metrics, diagnosis)
                if self.selection.due(step, self.steps) and not diverged:
                    figures = validate(state)
                    best = self.selection.update(state.best, step, figures)
                    state = state.replace(best=jax.device_put(best, layout.best))
                outputs.log(step, metrics | costs, samples, figures)
                if diverged:
                    raise DivergenceError(diverged)
                unscored_steps += metrics.get("unscored") == 1
                if unscored_steps == step == min(self.steps, MAX_UNSCORED_STEPS):
                    raise UserError(
                        f"Every reward returned None for every response of the first {step} step(s), so "
                        "nothing was learnt. Return a number for the responses that a reward applies to."
                    )
                if diagnosis:
                    log.warning(f"Step {step} skipped an update that was not finite. {diagnosis}")
                stopping = stop.reason  # read once, so that a run never stops without having saved
                due = every and step % every == 0
                if stopping or due or self.finished(state) or int(state.best.step) == step:
                    outputs.save(state)
                if stopping:
                    break
        return state

    def _rows(self, step: int) -> Batch:
        indices = batch_indices(len(self.data), self.settings.batch_size, self.seed, step)
        return self.data.batch(hosts.local_slice(indices))

    def _step(
        self, update: Callable, schedule: Schedule, layout: State, frozen: Params, state: State, rows: Batch
    ) -> Step:
        started, step = time.perf_counter(), int(state.step) + 1
        collect_key, update_key = jax.random.split(jax.random.fold_in(jax.random.key(self.seed), step))
        batch, carry, collected, samples = self.method.collect(frozen, state, rows, collect_key)
        metrics = _means(hosts.all_gather(jax.device_get(collected)))

        collected_at = time.perf_counter()
        mixed = self.method.mix.draw(step - 1) if self.method.mix else None
        batch = schedule.packed(batch, update_key) if self.settings.pack_tokens else batch
        state = state.replace(carry=jax.device_put(carry, layout.carry))
        state, updates = update(state, frozen, batch, update_key, mixed)
        updates = hosts.fetch(updates)
        found = _summarize(updates)
        for name in self.method.terms.keys() & found.keys() & metrics.keys():  # such as `value` at coef 0
            found[f"loss/{name}"] = found.pop(name)
        if self.optimizer.custom is None:
            found["learning_rate"] = self.optimizer.rate(step - 1)
        metrics = merged({"step": step}, metrics, found)
        del metrics["step"]
        metrics["time/update"] = time.perf_counter() - collected_at
        metrics["time/step"] = time.perf_counter() - started
        diagnosis = _diagnosis(batch, updates) if metrics["non_finite_updates"] else None
        return Step(state, metrics, samples, diagnosis)

    def _divergence(self, step: int, in_a_row: int, metrics: Metrics, cause: str | None) -> str | None:
        """Why the run cannot go on, if it cannot."""
        if metrics["updates"] and not metrics["update_norm"] < MAX_WEIGHT:
            return (
                f"The run diverged at step {step}: an update had a norm above {MAX_WEIGHT:g}. Lower the "
                "learning rate. It reached no checkpoint, and nothing was exported."
            )
        never_finite = step == self.steps and in_a_row >= step * self.method.epochs * self.method.minibatches
        if cause and (never_finite or in_a_row >= self.settings.max_bad_updates):
            return (
                f"The run diverged at step {step}: {in_a_row} updates in a row were not finite "
                f"(train.max_bad_updates). {cause} None of them reached the weights or a checkpoint."
            )
        return None


def _means(by_host: list[Metrics]) -> dict[str, float]:
    names = dict.fromkeys(name for found in by_host for name in found)
    return {name: mean(np.concatenate([np.ravel(x.get(name, ())) for x in by_host])) for name in names}


def _summarize(updates: Metrics) -> dict[str, float]:
    """Means over the minibatches that ran and were finite."""
    applied, non_finite = int(updates["applied"].sum()), int(updates["non_finite"].sum())
    counts = {"updates": applied, "non_finite_updates": non_finite}
    good = updates["ran"] & ~updates["non_finite"]
    first = {GAP: float(updates[GAP][0])} if GAP in updates else {}  # later minibatches use updated weights
    return (
        {name: mean(x[good]) for name, x in updates.items() if x.dtype != bool}
        | first
        | counts
        | _largest(updates)
    )


def _largest(updates: Metrics) -> dict[str, float]:
    """A mean leaves out what is not finite, which would hide an update that overflowed."""
    return {} if np.isfinite(updates["update_norm"][updates["applied"]]).all() else {"update_norm": np.inf}


def _diagnosis(batch: object, updates: Metrics) -> str:
    leaves = jax.tree.leaves_with_path(hosts.fetch(batch))
    if inputs := [sharding.path_name(path) for path, x in leaves if not np.isfinite(x).all()]:
        return f"The batch held non-finite {', '.join(inputs)}: check the estimators and the weights' range."
    outputs = [name for name, x in updates.items() if not np.isfinite(x).all()]
    if terms := [name for name in outputs if name.startswith("loss/")]:
        return f"The batch was finite, but not {', '.join(terms)}: check it, or lower the learning rate."
    if "grad_norm" in outputs:
        return "The loss was finite, but not its gradient: look for a log or a root of 0 in a term."
    return "The gradient was finite, but not the optimizer's update: check its settings."
