"""A whole training run: set up, create or restore the state, evaluate, train, evaluate again and export."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from rlhf_jax import report
from rlhf_jax.arrays.batch import Metrics
from rlhf_jax.config.checks import check
from rlhf_jax.core.algorithm import Term
from rlhf_jax.core.loop import Callbacks
from rlhf_jax.core.update import State
from rlhf_jax.credentials import without_credentials
from rlhf_jax.data.images import with_thumbnails
from rlhf_jax.flax_module import FlaxModule
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts
from rlhf_jax.policy import Policy
from rlhf_jax.report.symptoms import SymptomMonitor, blew_up, data_notes
from rlhf_jax.rewards.verdicts import Verdicts
from rlhf_jax.run import workdirs
from rlhf_jax.run.arguments import Data, Function, Functions, Location, run_arguments, with_arguments
from rlhf_jax.run.assessment import Assessment
from rlhf_jax.run.branches import Parent
from rlhf_jax.run.export import Export
from rlhf_jax.run.inputs import sampling_settings
from rlhf_jax.run.prepare import Run, prepare
from rlhf_jax.run.session import Stop, exit_if_terminated, note_terminated, session
from rlhf_jax.run.start import RunRecord, start
from rlhf_jax.sampling.sampler import with_tokens
from rlhf_jax.workdir import artifacts, folders
from rlhf_jax.workdir.checkpoints import Checkpoints
from rlhf_jax.workdir.folders import Workdir
from rlhf_jax.workdir.logs import Display, Logs, read_lines, require_wandb, tensorboard, weights_and_biases

REPORT_EVERY = 120  # minimum seconds between rewrites of `report.html`, as each reads all the logs
OnStep = Callable[[Metrics, list[dict]], None]

log = logging.getLogger("rlhf_jax")


@dataclass(frozen=True)
class Result:
    workdir: Path
    summary: dict[str, Any]  # the contents of `summary.json`
    state: State = field(repr=False)  # the training state after the last step
    # The trained policy, with the same weights as the export; None if a reward model was trained.
    policy: Policy | None = field(repr=False)
    stopped: str | None  # "SIGINT", "SIGTERM" or "time limit" if the run has yet to finish

    @property
    def params(self) -> Any:
        """The trained parameter tree of the user's Flax module, or None if the run trained no such module."""
        if not (self.policy and (module := self.policy.networks.settings.module)):
            return None
        return module.users_tree(self.policy.trained["policy"])


def train(
    config: ConfigDict,
    workdir: Location = None,
    *,
    model: FlaxModule | None = None,
    train_data: Data = None,
    validation_data: Data = None,
    test_data: Data = None,
    rewards: Functions = None,
    loss_terms: Mapping[str, Term | Function] | None = None,
    advantage_estimator: Function = None,
    kl_estimator: Function = None,
    optimizer: optax.GradientTransformation | Function = None,
    metrics: Functions = None,
    experience_maker: Function = None,
    on_step: OnStep | None = None,
    start_from: Location = None,
    tools: Functions = None,
    environment_factory: Function | Mapping[str, Callable] = None,
) -> Result:
    """Trains, or resumes the checkpoint in `workdir`. Most keywords replace a field of the config.

    Args:
        config: A config from `load_config`, which is not modified.
        workdir: A folder or a bucket's address; by default a new folder under `runs/`.
        model: A Flax module from `from_flax`, to train in place of `model.name`.
        train_data, validation_data, test_data: A path, a list of dicts or of bare prompts, a dict of
            columns, a DataFrame, a `datasets.Dataset`, or a `Mixture` of those.
        rewards: A function with TRL's calling convention, or a list of them, weighted by `reward.weights`.
        loss_terms: `{name: Term | function | None}`, to add, replace or remove terms.
        advantage_estimator: In PPO, `(rewards, values, mask) -> (advantages, returns)`; otherwise
            `rewards -> advantages`, one for each response.
        kl_estimator: `(logprobs, ref_logprobs) -> KL per token`, for the KL penalty.
        optimizer: An Optax optimizer, which replaces gradient clipping, AdamW and the schedule.
        metrics: Functions like rewards, which are called only in validation and are only reported.
        experience_maker: Takes the algorithm's `ExperienceMaker`, and returns the one to use.
        on_step: Called after each step with the `(metrics, samples)` that are logged.
        start_from: `WORKDIR` or `WORKDIR@STEP`. This run is a branch that continues from that checkpoint.
        tools: Functions that the model may call, with type hints and Google-style docstrings.
        environment_factory: Makes an environment with TRL's interface, or is a dict of such functions.
    """
    path = folders.as_path(workdir) if workdir else None
    exit_if_terminated(path)
    config, splits = with_arguments(config, run_arguments(locals()))
    parent = None if start_from is None else Parent.parse(start_from)
    workdirs.restore_defaults(config, path, parent and parent.workdir)
    workdirs.restore_keep_checkpoints(config, path)
    check(config)  # report config mistakes before spending time on training a `run:RECIPE` model

    try:
        workdirs.resolve_stages(config, train_stage)
    except StageStopped as stage:
        result = stage.result
    else:
        with session(config) as display:
            run = prepare(config, splits)
            if config.note:
                display.say(without_credentials(config.note), "bold")
            if config.log.wandb_project:
                require_wandb()
            path = path or folders.as_path(hosts.on_main(lambda: workdirs.new(config.task)))
            with folders.opened(path) as opened, Verdicts(path / "verdicts"):
                result = _train(run, opened, display, on_step, parent)
    if result.stopped == "SIGTERM":
        note_terminated(path)
    return result


def _train(
    run: Run, workdir: Workdir, display: Display, on_step: OnStep | None, parent: Parent | None
) -> Result:
    stop = Stop(run.config.train.time_limit)
    run, frozen, initial, state, record, has_result = start(run, workdir, display, parent)
    if has_result:
        del initial
        return _stored_result(run, workdir, display, frozen, state, record)

    assessment = Assessment(run, workdir, display, stop, frozen, state)
    with stop, contextlib.ExitStack() as cleanup:
        cleanup.callback(record.drop_changing_values)
        if run.config.evaluation.before:
            assessment.before(initial)
        del initial  # frees the untrained weights, which a resumed run holds in addition to `state`
        if not stop.signal:
            callbacks = _Callbacks(run, workdir, display, record, assessment, stop, on_step)
            with callbacks.opened(int(state.step)):
                state = run.loop.run(frozen, state, callbacks)
        trained = assessment.after(state) if run.loop.finished(state) and not stop.signal else state.trained

    summary, policy = assessment.summary, _policy(run, frozen, trained, record)
    if stop.signal or not assessment.complete:
        reason, step = stop.reason, int(state.step)
        display.say(f"Stopped by {reason} after step {step} of {run.loop.steps}. Run it again to resume.")
        return Result(workdir.path, summary, state, policy, reason)

    Export(run.config, run.networks, workdir, display, run).write(frozen, trained, summary["result"]["step"])
    _write_report(workdir)
    _show_results(run, workdir, display, int(state.step), summary)
    return Result(workdir.path, summary, state, policy, None)


def _stored_result(
    run: Run, workdir: Workdir, display: Display, frozen: Params, state: State, record: RunRecord
) -> Result:
    """Returns the result of a run that has already finished, and writes its export or report if missing."""
    summary = workdirs.read_summary(workdir.files)
    step, offset = summary["result"]["step"], summary["result"]["offset"]
    trained = run.networks.shifted(workdirs.weights_at(workdir, step, state), offset)
    if not hosts.on_main(lambda: artifacts.export_is_current(workdir.path)):
        Export(run.config, run.networks, workdir, display, run).write(frozen, trained, step)
    elif run.config.export.dtype != record.contents["config"]["export"]["dtype"]:
        log.warning(f"The export is unchanged. For one in {run.config.export.dtype}, add --mode=export.")
    if not (workdir.path / "report.html").exists():
        _write_report(workdir)
    _show_results(run, workdir, display, int(state.step), summary)
    return Result(workdir.path, summary, state, _policy(run, frozen, trained, record), None)


@dataclass
class _Callbacks(Callbacks):
    """Sends each step's results to the terminal, the logs, the user's `on_step` and the checkpoints."""

    run: Run
    workdir: Workdir
    display: Display
    record: RunRecord
    assessment: Assessment
    stop: Stop
    on_step: OnStep | None

    @contextlib.contextmanager
    def opened(self, first_step: int) -> Iterator[None]:
        """Opens the logs, checkpoints and progress bar at `first_step`. On exit, writes the report."""
        config, workdir, record = self.run.config, self.workdir, self.record.contents
        self._first_step, keep = first_step, config.train.keep_checkpoints
        with contextlib.ExitStack() as stack:
            stack.callback(_write_report, workdir)
            checkpoints = Checkpoints(workdir.checkpoints, keep, record["kept_steps"])
            self._checkpoints = stack.enter_context(checkpoints)
            with hosts.synchronized_errors():
                trackers = [tensorboard(workdir.files, first_step)] if config.log.tensorboard else []
                if project := config.log.wandb_project:
                    name = workdir.path.name
                    trackers.append(weights_and_biases(workdir.files, project, name, record["config"]))
                writers = [stack.enter_context(tracker) for tracker in trackers if hosts.is_main()]
                self._logs = stack.enter_context(Logs(workdir.files, first_step, writers, workdir.publish))
            self._monitor = SymptomMonitor(config.generation)
            # On resume, replay the logged metrics, as some warnings compare a metric with its first values.
            for metrics in read_lines(workdir.files / "metrics.jsonl"):
                if "step" in metrics:
                    self._monitor.see(metrics)
            self._advance_bar = stack.enter_context(self.display.progress(first_step, self.run.loop.steps))
            self._trace = stack.enter_context(contextlib.ExitStack())
            yield

    def validate(self, state: State) -> dict[str, float]:
        return self.assessment.during(state)

    def log(self, step: int, metrics: Metrics, samples: list[dict], validation: dict[str, float]) -> None:
        """Logs one step. `samples` are this host's only. `validation` is empty if no validation ran."""
        self._profile(step)
        self._advance_bar(step, metrics)
        if validation:
            self.display.validation(step, validation, self.run.loop.selection.metric)
        metrics = metrics | {f"validation/{name}": value for name, value in validation.items()}
        if samples := self._samples_to_log(step, samples):
            self.display.samples(step, samples[:: max(len(samples) // 3, 1)][:3])
        if hosts.is_main():
            for warning in self._monitor.see({"step": step} | metrics):
                log.warning(warning, extra={"kind": warning})
        with hosts.synchronized_errors():
            self._checkpoints.check()
            self._logs.write(step, metrics, samples)
            if self.on_step and hosts.is_main():
                self.on_step({"step": step} | metrics, samples)

    def save(self, state: State) -> None:
        with hosts.synchronized_errors():
            self._logs.flush()
        self._checkpoints.save(state)
        self.record.drop_changing_values()
        _write_report(self.workdir, unless_newer_than=REPORT_EVERY)

    def should_stop(self) -> bool:
        return bool(self.stop.reason)

    def _samples_to_log(self, step: int, samples: list[dict]) -> list[dict]:
        """Gathers all hosts' samples at the first and last steps, and every `log.samples_every` steps."""
        every, tokenizer = self.run.config.log.samples_every, self.run.networks.source.tokenizer
        is_due = every and (step % every == 0 or step in (1, self.run.loop.steps))
        shown = [with_thumbnails(with_tokens(sample, tokenizer)) for sample in samples] if is_due else []
        return list(itertools.chain.from_iterable(hosts.all_gather(shown)))

    def _profile(self, step: int) -> None:
        """Profiles three steps if `log.profile` is set. The run's first step compiles, so it is skipped."""
        if self.run.config.log.profile and hosts.is_main() and step == self._first_step + 1:
            self._trace.enter_context(jax.profiler.trace(self.workdir.files / "profile"))
        if step == self._first_step + 4:
            self._trace.close()


class StageStopped(Exception):
    """A signal or the time limit stopped a prerequisite `run:RECIPE` run, so the main run cannot start."""

    def __init__(self, result: Result) -> None:
        self.result = result


def train_stage(stage: ConfigDict, workdir: Path) -> None:
    """Trains a prerequisite run, whose exported model another config names as `run:RECIPE`."""
    display = Display(quiet=stage.log.quiet or not hosts.is_main())
    display.say(f"This run starts from an earlier stage, which trains first, in {workdir}")
    if (result := train(stage, workdir)).stopped:
        raise StageStopped(result)


def _policy(run: Run, frozen: Params, trained: Params, record: RunRecord) -> Policy | None:
    if not run.algorithm.generates:
        return None
    has_reference = run.networks.keeps_initial_weights or run.config.reference.name or "reference" in trained
    return Policy(
        run.networks,
        frozen,
        trained,
        sampling_settings(run.config),
        seed=run.config.seed,
        mesh=jax.sharding.get_mesh(),
        layout=run.trainer.sampler.layout,
        unloaded_reference=None if has_reference else record.contents["fingerprints"]["model.name"],
    )


def _show_results(
    run: Run, workdir: Workdir, display: Display, last_step: int, summary: dict[str, Any]
) -> None:
    if metric := run.loop.selection.metric:
        early = f"Patience ran out at step {last_step}. " if last_step < run.loop.steps else ""
        display.say(f"{early}The result is step {summary['result']['step']}, the best by {metric}.")
    before, after = (summary.get(section, {}).get("loss") for section in ("before", "after"))
    if before is not None and after is not None and blew_up(before, after):
        log.warning(
            f"The validation loss has risen from {before:.3g} to {after:.3g}. Lower the learning rate."
        )
    display.results({name: section for name, section in summary.items() if name not in ("result", "data")})
    for note in data_notes(summary):
        display.say(note, "yellow")
    display.say(f"Results are in {workdir.path}. Open report.html there for curves and samples.")


def _write_report(workdir: Workdir, unless_newer_than: float = 0) -> None:
    """Writes `report.html`, unless it is less than `unless_newer_than` seconds old.

    The report can be rebuilt from the logs, so a full disk or a missing Jinja package is ignored here.
    """
    page = workdir.files / "report.html"
    with contextlib.suppress(OSError, ModuleNotFoundError):
        is_recent = page.exists() and 0 <= time.time() - page.stat().st_mtime < unless_newer_than
        if hosts.is_main() and not is_recent:
            report.write({workdir.path.name: workdir.files}, page)
