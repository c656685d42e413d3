"""A whole training run, from a config to a workdir."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from rlhf_jax import sharding
from rlhf_jax.build import datasets, recipe
from rlhf_jax.config import record
from rlhf_jax.config.checks import check
from rlhf_jax.config.loading import complete, override
from rlhf_jax.errors import UserError
from rlhf_jax.method import State
from rlhf_jax.policy import Policy
from rlhf_jax.rewards.neural import ModelReward
from rlhf_jax.training import checkpoints
from rlhf_jax.training.display import Display
from rlhf_jax.training.logs import Logs, write_json
from rlhf_jax.training.stopping import Stop
from rlhf_jax.training.update import init_state


@dataclass(frozen=True)
class Result:
    workdir: Path
    summary: dict[str, Any]  # as in `summary.json`
    state: State = field(repr=False)
    policy: Policy = field(repr=False)
    stopped: str | None  # "SIGINT", "SIGTERM" or "time limit" if the run has yet to finish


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
) -> Result:
    """Trains, or resumes the checkpoint in `workdir`. Each keyword stands in for a field of the config.

    Args:
        config: As `load_config` returns it. It is not changed.
        workdir: By default a new folder under `runs/`.
        train_data, validation_data, test_data: A path, or rows: dicts of columns, or bare prompts.
        rewards: A function with TRL's calling convention, or a list of them, weighted by `reward.weights`.
        loss_terms: `{name: Term | function | None}`, to add, replace or remove terms.
        advantage_estimator: In PPO, `(rewards, values, mask) -> (advantages, returns)`; else
            `rewards -> advantages`, one for each response.
        kl_estimator: `(logprobs, ref_logprobs) -> KL a token`, for the reward's penalty.
        optimizer: An Optax optimizer, in place of clipping, AdamW and the schedule.
    """
    config = complete(config)
    hooks = {
        "reward.functions": rewards,
        "train.loss_terms": loss_terms,
        f"{config.algorithm}.advantage_estimator": advantage_estimator,
        "kl.estimator": kl_estimator,
        "optimizer.custom": optimizer,
    }
    config = override(config, {name: hook for name, hook in hooks.items() if hook is not None})
    rows = {"train": train_data, "validation": validation_data, "test": test_data}
    with session(config) as display:
        return _train(config, Path(workdir or _new_workdir(config.task)).expanduser(), rows, display)


def _new_workdir(name: str) -> Path:
    """Code is recorded by name only, so in a notebook a shared default would resume another experiment."""
    return next(path for n in itertools.count(1) if not (path := Path("runs") / f"{name}-{n}").exists())


@contextlib.contextmanager
def session(config: ConfigDict, *, training: bool = True) -> Iterator[Display]:
    """Checks the config, then sets the mesh and the compilation cache up."""
    check(config, training=training)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "rlhf_jax" / "xla"
        jax.config.update("jax_compilation_cache_dir", str(cache))
    display = Display(quiet=config.log.quiet)
    with jax.set_mesh(sharding.make_mesh(**config.mesh)), display.showing_warnings():
        yield display


def _train(config: ConfigDict, workdir: Path, rows: dict[str, Any], display: Display) -> Result:
    stop = Stop(config.train.time_limit)
    if config.note:
        display.say(config.note, "bold")

    # All that can be refused without weights.
    networks = recipe.networks(config)
    data = datasets.datasets(config, networks.sources["base"], rows)
    steps = recipe.total_steps(config, data["train"])
    rollouts = recipe.rollouts(config, networks, data["train"].width, steps)
    loop = recipe.loop(config, recipe.method(config, rollouts), data["train"])
    fingerprints = {f"data.{split}": prompts.fingerprint() for split, prompts in data.items()}
    start = checkpoints.latest_step(workdir / "checkpoints")
    earlier = record.read(workdir) if start is not None or (workdir / "config.json").exists() else None
    if start is not None and earlier:
        _refuse_changes(workdir, earlier, record.make(config, steps, fingerprints), complete=False)
    make_workdir(workdir)
    for split, prompts in data.items():
        display.say(datasets.describe(split, prompts, config.data.max_prompt_length))

    frozen, trained, bases = networks.load(config.seed)
    fingerprints |= bases
    for reward in rollouts.rewards:
        if isinstance(reward.fn, ModelReward):
            fingerprints[f"reward.{reward.name}"] = reward.fn.fingerprint()
    current = record.make(config, steps, fingerprints)
    size = sum(x.size for x in jax.tree.leaves(trained))
    display.say(f"Training {size:,} weights of {config.model.name} on {_devices(current)}, in {workdir}")
    make_state, summary = functools.partial(init_state, loop.method, loop.optimizer), {}
    if start is not None and earlier:
        _refuse_changes(workdir, earlier, current, complete=True)
        state = checkpoints.restore(workdir / "checkpoints", start, jax.eval_shape(make_state, trained))
        summary = _earlier_summary(workdir, keep_results=start == steps)
        display.say(_resuming(config, start, earlier["steps"], steps))
    else:
        state = sharding.create(make_state, trained)
    write_json(workdir / "config.json", current)
    write_json(workdir / "summary.json", summary)

    evaluator = recipe.evaluator(config, rollouts)

    def report(name: str, split: str, trained: Any, step: int) -> None:
        if name in summary or split not in data or stop.signal:
            return
        display.say(f"Evaluating on data.{split}" + ("" if name == "test" else f" {name} training"))
        if (
            results := evaluator.metrics(frozen, trained, data[split], step, lambda: stop.signal)
        ) is not None:
            summary[name] = results
            write_json(workdir / "summary.json", summary)

    with stop:
        report("before", "validation", trained, 0)
        del trained
        with (
            checkpoints.Checkpoints(workdir / "checkpoints", config.train.keep_checkpoints) as saver,
            Logs(workdir, start or 0, tensorboard=config.log.tensorboard) as logs,
        ):
            if not stop.signal:
                state = loop.run(frozen, state, saver, logs, display, stop)
        if int(state.step) == steps:
            report("after", "validation", state.trained, steps)
            report("test", "test", state.trained, steps)
    settings = recipe.generation_settings(config)
    policy = Policy(networks, frozen, state.trained, settings, seed=config.seed, mesh=jax.sharding.get_mesh())
    if "after" not in summary or ("test" in data and "test" not in summary):
        display.say(
            f"Stopped by {stop.reason} after step {int(state.step)} of {steps}. Run it again to resume."
        )
        return Result(workdir, summary, state, policy, stop.reason)
    # Frozen weights that were rounded for computing are exported as they came.
    bases = frozen if config.model.dtype == "float32" else networks.bases()
    networks.export(bases, state.trained, workdir / "export", display.say, dtype=config.export.dtype)
    display.results("Mean +/- standard error", summary)
    display.say(f"Results are in {workdir}")
    return Result(workdir, summary, state, policy, None)


def make_workdir(workdir: Path) -> None:
    try:
        workdir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"The workdir {workdir} cannot be made: {error.strerror}. Choose another --workdir."
        ) from None


def _refuse_changes(workdir: Path, earlier: dict, current: dict, *, complete: bool) -> None:
    if found := record.differences(earlier, current, complete=complete):
        raise UserError(
            f"{workdir} holds a checkpoint of another run: {'; '.join(found)}. "
            "Undo that to resume it, or choose another --workdir."
        )


def _earlier_summary(workdir: Path, *, keep_results: bool) -> dict[str, Any]:
    try:
        summary = json.loads((workdir / "summary.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return {}  # it is measured again
    return {name: part for name, part in summary.items() if name == "before" or keep_results}


def _resuming(config: ConfigDict, start: int, planned: int, steps: int) -> str:
    if start == steps:
        return (
            "This run has finished. To start afresh, choose another --workdir; to go on, raise train.steps."
        )
    line = f"Resuming after step {start} of {steps}."
    if steps > planned and config.optimizer.schedule != "constant" and config.optimizer.custom is None:
        line += (
            f" The {config.optimizer.schedule} schedule now spans {steps} steps instead of {planned}, so the "
            "learning rate jumps to where that longer schedule stands."
        )
    return line


def _devices(current: dict[str, Any]) -> str:
    return f"{len(current['devices'])} x {current['devices'][0]}"
