"""A whole training run, from a config to a workdir."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from rlhf_jax import report
from rlhf_jax.arrays.batch import Metrics
from rlhf_jax.config.checks import check
from rlhf_jax.core.update import State
from rlhf_jax.credentials import without_credentials
from rlhf_jax.models.architecture import Params
from rlhf_jax.networks import Destination
from rlhf_jax.parallel import hosts
from rlhf_jax.policy import Policy
from rlhf_jax.report.symptoms import SymptomMonitor, blew_up, data_notes
from rlhf_jax.run import workdirs
from rlhf_jax.run.assessment import Assessment, weights_at
from rlhf_jax.run.export import evaluate_rounded, provenance_of
from rlhf_jax.run.prepare import Run, prepare, sampling_settings, with_arguments
from rlhf_jax.run.session import Stop, exit_if_terminated, note_terminated, session
from rlhf_jax.run.start import Parent, Start, forget_state, start
from rlhf_jax.sampling.sampler import with_tokens
from rlhf_jax.workdir import artifacts, checkpoints, folders
from rlhf_jax.workdir.checkpoints import Checkpoints
from rlhf_jax.workdir.folders import Workdir
from rlhf_jax.workdir.logs import Display, Logs, read_lines, require_wandb, tensorboard, weights_and_biases

REPORT_EVERY = 120  # seconds at least, while training: writing it reads all the logs

log = logging.getLogger("rlhf_jax")


@dataclass(frozen=True)
class Result:
    workdir: Path
    summary: dict[str, Any]  # as in `summary.json`
    state: State = field(repr=False)  # after the last step
    policy: Policy | None = field(repr=False)  # with the weights that were exported; None for a reward model
    stopped: str | None  # "SIGINT", "SIGTERM" or "time limit" if the run has yet to finish


class StageStopped(Exception):
    pass


def train(
    config: ConfigDict,
    workdir: str | os.PathLike | None = None,
    *,
    train_data: Any = None,
    validation_data: Any = None,
    test_data: Any = None,
    rewards: Any = None,
    loss_terms: Any = None,
    advantage_estimator: Any = None,
    kl_estimator: Any = None,
    optimizer: Any = None,
    metrics: Any = None,
    experience_maker: Any = None,
    on_step: Any = None,
    start_from: str | os.PathLike | None = None,
    tools: Any = None,
    environment_factory: Any = None,
) -> Result:
    """Trains, or resumes the checkpoint in `workdir`. Most keywords stand in for a field of the config.

    Args:
        config: As `load_config` returns it. It is not changed.
        workdir: A folder or a bucket's address; by default a new folder under `runs/`.
        train_data, validation_data, test_data: A path, a list of dicts or of bare prompts, a dict of
            columns, a DataFrame or a `datasets.Dataset`.
        rewards: A function with TRL's calling convention, or a list of them, weighted by `reward.weights`.
        loss_terms: `{name: Term | function | None}`, to add, replace or remove terms.
        advantage_estimator: In PPO, `(rewards, values, mask) -> (advantages, returns)`; else
            `rewards -> advantages`, one for each response.
        kl_estimator: `(logprobs, ref_logprobs) -> KL per token`, for the reward's penalty.
        optimizer: An Optax optimizer, in place of clipping, AdamW and the schedule.
        metrics: Functions like rewards, which are only reported, and only called in validation.
        experience_maker: `(the method's own ExperienceMaker) -> the one to use`.
        on_step: Called after each step with `(metrics, samples)`, as the logs get them.
        start_from: `WORKDIR` or `WORKDIR@STEP`, whose checkpoint this run goes on from as a branch.
        tools: Functions that the model may call, with type hints and Google-style docstrings.
        environment_factory: Makes an environment with TRL's contract, or is a dict of such functions.
    """
    exit_if_terminated(workdir and folders.as_path(workdir))
    arguments = {
        "train_data": train_data,
        "validation_data": validation_data,
        "test_data": test_data,
        "rewards": rewards,
        "loss_terms": loss_terms,
        "advantage_estimator": advantage_estimator,
        "kl_estimator": kl_estimator,
        "optimizer": optimizer,
        "metrics": metrics,
        "experience_maker": experience_maker,
        "tools": tools,
        "environment_factory": environment_factory,
    }
    config, splits = with_arguments(config, arguments)
    parent = None if start_from is None else Parent.parse(start_from)
    config = workdirs.continued(config, workdir and folders.as_path(workdir), parent and parent.workdir)
    workdirs.keep_checkpoints(config, workdir and folders.as_path(workdir))
    check(config)  # before an earlier stage trains

    try:
        config = workdirs.resolve_stages(config, train_stage)
    except StageStopped as stopped:
        return _noted(stopped.args[0], workdir)
    with session(config) as display:
        run = prepare(config, splits)
        if config.note:
            display.say(without_credentials(config.note), "bold")
        if config.log.wandb_project:
            require_wandb()
        path = folders.as_path(workdir or hosts.on_main(lambda: workdirs.new(config.task)))
        with folders.opened(path) as opened:
            return _noted(_train(run, opened, display, on_step, parent), path)


def train_stage(stage: ConfigDict, folder: Path) -> None:
    Display(quiet=stage.log.quiet or not hosts.is_main()).say(
        f"This run starts from an earlier stage, which trains first, in {folder}"
    )
    if (result := train(stage, folder)).stopped:
        raise StageStopped(result)


def _noted(result: Result, workdir: Any) -> Result:
    if result.stopped == "SIGTERM":
        note_terminated(workdir and folders.as_path(workdir))
    return result


def _train(run: Run, workdir: Workdir, display: Display, on_step: Any, parent: Parent | None) -> Result:
    config, loop = run.config, run.loop
    stop = Stop(config.train.time_limit)
    begun = start(run, workdir, display, parent)
    if begun.finished:
        return _finished(run, workdir, display, begun)
    frozen, untrained, state, record, code, _ = begun
    run.trainer.sizes = run.trainer.sizes._replace(update=record["microbatch_size"])  # as when the run began
    del begun  # which would keep the untrained weights in memory
    forget = functools.partial(forget_state, code, record, workdir)
    assessment = Assessment(run, workdir, display, stop, frozen, state)
    with stop, contextlib.ExitStack() as stack:
        stack.callback(forget)
        assessment.before(untrained)
        del untrained
        if not stop.signal:
            try:
                with _outputs(
                    run, workdir, display, int(state.step), record, on_step, forget, stop, assessment
                ) as outputs:
                    state = loop.run(frozen, state, outputs)
            finally:
                _write_report(workdir)
        finished = loop.finished(state) and not stop.signal
        trained = assessment.after(state) if finished else state.trained

    policy = _policy(run, frozen, trained)
    if stop.signal or not assessment.complete:
        reason, done = stop.reason, int(state.step)
        display.say(f"Stopped by {reason} after step {done} of {loop.steps}. Run it again to resume.")
        return Result(workdir.path, assessment.parts, state, policy, reason)

    _export(run, workdir, display, frozen, trained, assessment.parts)
    _write_report(workdir)
    _conclude(run, workdir, display, int(state.step), assessment.parts)
    return Result(workdir.path, assessment.parts, state, policy, None)


def _finished(run: Run, workdir: Workdir, display: Display, begun: Start) -> Result:
    """Returns the stored result. It writes only an export or a report that is missing."""
    summary, state = workdirs.summary(workdir.files), begun.state
    step, offset = summary["result"]["step"], summary["result"]["offset"]
    trained = run.networks.shifted(weights_at(step, run, workdir, state), offset)
    if not hosts.on_main(lambda: artifacts.export_is_current(workdir.path)):
        _export(run, workdir, display, begun.frozen, trained, summary)
    elif run.config.export.dtype != begun.record["config"]["export"]["dtype"]:
        log.warning(f"The export is unchanged. For one in {run.config.export.dtype}, add --mode=export.")
    if not (workdir.path / "report.html").exists():
        _write_report(workdir)
    _conclude(run, workdir, display, int(state.step), summary)
    return Result(workdir.path, summary, state, _policy(run, begun.frozen, trained), None)


def _policy(run: Run, frozen: Params, trained: Params) -> Policy | None:
    if not run.algorithm.generates:
        return None
    where = {"mesh": jax.sharding.get_mesh(), "layout": run.trainer.sampler.layout}
    return Policy(run.networks, frozen, trained, sampling_settings(run.config), seed=run.config.seed, **where)  # type: ignore[arg-type]


def _export(
    run: Run, workdir: Workdir, display: Display, frozen: Params, trained: Params, summary: dict
) -> None:
    step = summary["result"]["step"]
    rounded = evaluate_rounded(run, run.evaluators, frozen, trained, step, display)
    rounded = rounded and rounded | {"before": summary.get("before", {})}
    bases = run.networks.unrounded(frozen)
    provenance = provenance_of(run.networks, run.config, workdir.files, step, rounded)

    def export(folder: Path, say: Callable[[str], None]) -> None:
        run.networks.export(
            run.networks, bases, trained, Destination(folder, run.config.export.dtype, say, provenance)
        )

    artifacts.write_export(workdir, "export", export, display.say)


def _conclude(run: Run, workdir: Workdir, display: Display, last: int, summary: dict[str, Any]) -> None:
    if metric := run.loop.selection.metric:
        early = f"Patience ran out at step {last}. " if last < run.loop.steps else ""
        display.say(f"{early}The result is step {summary['result']['step']}, the best by {metric}.")
    first, final = (summary.get(part, {}).get("loss") for part in ("before", "after"))
    if first is not None and final is not None and blew_up(first, final):
        log.warning(
            f"The validation loss has risen from {first:.3g} to {final:.3g}. Lower the learning rate."
        )
    display.results({k: v for k, v in summary.items() if k not in ("result", "data")})
    for text in data_notes(summary):
        display.say(text, "yellow")
    display.say(f"Results are in {workdir.path}. Open report.html there for curves and samples.")


@contextlib.contextmanager
def _outputs(
    run: Run,
    workdir: Workdir,
    display: Display,
    first: int,
    record: dict,
    on_step: Any,
    forget: Callable[[], None],
    stop: Stop,
    assessment: Assessment,
) -> Iterator["Outputs"]:
    config, c, steps = run.config, run.config.log, run.loop.steps

    def on_save() -> None:
        forget()
        _write_report(workdir, unless_newer_than=REPORT_EVERY)

    with contextlib.ExitStack() as stack:
        saver = checkpoints.Checkpoints(
            workdir.checkpoints, config.train.keep_checkpoints, record["kept_steps"]
        )
        stack.enter_context(saver)
        with hosts.synchronized_errors():
            wanted = [tensorboard(workdir.files, first)] if c.tensorboard else []
            if c.wandb_project:
                names = c.wandb_project, workdir.path.name
                wanted.append(weights_and_biases(workdir.files, *names, record["config"]))
            writers = [stack.enter_context(tracker) for tracker in wanted if hosts.is_main()]
            logs = stack.enter_context(Logs(workdir.files, first, writers, workdir.publish))
        monitor = SymptomMonitor(config.generation)
        for earlier in read_lines(workdir.files / "metrics.jsonl"):
            if "step" in earlier:
                monitor.see(earlier)
        yield Outputs(
            saver,
            logs,
            display,
            stack.enter_context(display.progress(first, steps)),
            monitor,
            run.networks.source.tokenizer,
            lambda step: bool(c.samples_every) and (step % c.samples_every == 0 or step in (1, steps)),
            config.evaluation.best_metric,
            on_step,
            on_save=on_save,
            validate=assessment.during,
            should_stop=lambda: bool(stop.reason),
            after_step=stack.enter_context(
                profiling(workdir.files / "profile" if c.profile else None, first)
            ),
        )


def _write_report(workdir: Workdir, unless_newer_than: float = 0) -> None:
    """It can be made again from the logs, so a full disk is left for the next checkpoint to report."""
    page = workdir.files / "report.html"
    with contextlib.suppress(OSError, ModuleNotFoundError):  # the self-test runs without Jinja
        fresh = page.exists() and 0 <= time.time() - page.stat().st_mtime < unless_newer_than
        if hosts.is_main() and not fresh:
            report.write({workdir.path.name: workdir.files}, page)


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
