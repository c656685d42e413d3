"""A whole training run, from a config to a workdir."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from rlhf_jax import sharding, stages, workdirs
from rlhf_jax.build import recipe_for
from rlhf_jax.build.recipe import Recipe
from rlhf_jax.config import record
from rlhf_jax.config.checks import check, section
from rlhf_jax.config.loading import complete, override, without_stock_validation
from rlhf_jax.data import cache
from rlhf_jax.data.tokens import PLAIN_TEMPLATE
from rlhf_jax.errors import UserError
from rlhf_jax.estimates import Estimates, figures
from rlhf_jax.method import State
from rlhf_jax.models.architecture import Params
from rlhf_jax.policy import Policy
from rlhf_jax.reward_networks import shifted
from rlhf_jax.rewards.neural import ModelReward
from rlhf_jax.training import checkpoints
from rlhf_jax.training.display import Display
from rlhf_jax.training.evaluation import evaluate
from rlhf_jax.training.logs import Logs, write_json
from rlhf_jax.training.stopping import Stop
from rlhf_jax.training.summary import Summary
from rlhf_jax.training.update import init_state


@dataclass(frozen=True)
class Result:
    workdir: Path
    summary: dict[str, Any]  # as in `summary.json`
    state: State = field(repr=False)  # after the last step
    policy: Policy | None = field(repr=False)  # with the weights that were exported; None for a reward model
    stopped: str | None  # "SIGINT", "SIGTERM" or "time limit" if the run has yet to finish


class _StageStopped(Exception):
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
) -> Result:
    """Trains, or resumes the checkpoint in `workdir`. Each keyword stands in for a field of the config.

    Args:
        config: As `load_config` returns it. It is not changed.
        workdir: By default a new folder under `runs/`.
        train_data, validation_data, test_data: A path, a list of dicts or of bare prompts, a dict of
            columns, a DataFrame or a `datasets.Dataset`.
        rewards: A function with TRL's calling convention, or a list of them, weighted by `reward.weights`.
        loss_terms: `{name: Term | function | None}`, to add, replace or remove terms.
        advantage_estimator: In PPO, `(rewards, values, mask) -> (advantages, returns)`; else
            `rewards -> advantages`, one for each response.
        kl_estimator: `(logprobs, ref_logprobs) -> KL a token`, for the reward's penalty.
        optimizer: An Optax optimizer, in place of clipping, AdamW and the schedule.
        metrics: Functions like rewards, which are only reported.
        experience_maker: `(the method's own ExperienceMaker) -> the one to use`.
    """
    config = complete(config)
    if advantage_estimator and "advantage_estimator" not in config.get(section(config), ()):
        raise UserError(f"The algorithm {config.algorithm!r} takes no advantage estimator.")
    hooks = {
        "reward.functions": rewards,
        "train.loss_terms": loss_terms,
        f"{section(config)}.advantage_estimator": advantage_estimator,
        "kl.estimator": kl_estimator,
        "optimizer.custom": optimizer,
        "evaluation.metrics": metrics,
        "train.experience_maker": experience_maker,
    }
    override(config, {name: hook for name, hook in hooks.items() if hook is not None})
    if train_data is not None:
        without_stock_validation(config, train_data)
    check(config)

    def train_stage(stage: ConfigDict, folder: Path) -> None:
        Display(quiet=config.log.quiet).say(
            f"This run starts from an earlier stage, which trains first, in {folder}"
        )
        if (result := train(stage, folder)).stopped:
            raise _StageStopped(result)

    try:
        config = stages.resolved(config, train_stage)
    except _StageStopped as stopped:
        return stopped.args[0]
    with session(config) as display:
        recipe = recipe_for(config, {"train": train_data, "validation": validation_data, "test": test_data})
        return _train(recipe, Path(workdir or workdirs.new(config.task)).expanduser(), display)


@contextlib.contextmanager
def session(config: ConfigDict, *, training: bool = True) -> Iterator[Display]:
    """Checks the config, then sets the mesh and the compilation cache up."""
    check(config, training=training)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache.folder() / "xla"))
    display = Display(quiet=config.log.quiet)
    with jax.set_mesh(sharding.make_mesh(**config.mesh)), display.showing_warnings():
        yield display


def _train(recipe: Recipe, workdir: Path, display: Display) -> Result:
    config, folder = recipe.config, workdir / "checkpoints"
    stop = Stop(config.train.time_limit)
    if config.note:
        display.say(config.note, "bold")
    loop, probes, _ = recipe.loop, recipe.probes, recipe.references  # all that can be refused without weights
    frozen, trained, state = _start(recipe, workdir, display)
    start, networks = int(state.step), recipe.networks
    results = ("after", "change", "result", "test") if loop.finished(state) else ()
    summary = Summary(workdir, ("before", *results) if start else ())
    validated: dict[int, Estimates] = {}

    def measured(split: str, trained: Params, step: int, interrupted: Any = bool) -> Estimates | None:
        predictions = workdir / "predictions" / f"{split}-{step}"
        return evaluate(probes, frozen, trained, recipe.data[split], step, interrupted, predictions)

    def validate(state: State) -> dict[str, float]:
        step = int(state.step)
        validated[step] = measured("validation", state.trained, step) or {}
        return figures(validated[step])

    def report(
        name: str, split: str, trained: Params, step: int, known: Estimates | None = None, **notes: Any
    ) -> None:
        if name in summary.parts or split not in recipe.data or stop.signal:
            return
        display.say(f"Evaluating on data.{split}" + ("" if name == "test" else f" {name} training"))
        if found := known or measured(split, trained, step, lambda: stop.signal):
            summary.add(name, found, **notes)

    with stop:
        if config.evaluation.before:
            report("before", "validation", trained, 0)
        with (
            checkpoints.Checkpoints(folder, config.train.keep_checkpoints) as saver,
            Logs(workdir, start, tensorboard=config.log.tensorboard) as logs,
        ):
            del trained
            if not stop.signal:
                if "before" in summary.parts:
                    loop.selection.check(summary.parts["before"])
                state = loop.run(frozen, state, saver, logs, display, stop, validate)
        step, trained = int(state.best.step or state.step), state.trained
        if loop.finished(state) and not stop.signal:
            if step != int(state.step):
                trained = checkpoints.restore(folder, step, {"trained": trained})["trained"]
            result = summary.parts.get("result") or {"step": step, "offset": recipe.offset(frozen, trained)}
            trained = shifted(trained, result["offset"])
            known = validated.get(step) if result["offset"] is None else None
            report("after", "validation", trained, step, known, result=result)
            report("test", "test", trained, step)

    policy = None
    if "policy" in networks.roles:
        policy = Policy(
            networks, frozen, trained, recipe.generation, seed=config.seed, mesh=jax.sharding.get_mesh()
        )
    if "after" not in summary.parts or ("test" in recipe.data and "test" not in summary.parts) or stop.signal:
        display.say(
            f"Stopped by {stop.reason} after step {int(state.step)} of {loop.steps}. Run it again to resume."
        )
        return Result(workdir, summary.parts, state, policy, stop.reason)
    # Frozen weights that were rounded for computing are exported as they came.
    bases = frozen if config.model.dtype == "float32" else networks.bases()
    networks.export(bases, trained, workdir / "export", display.say, dtype=config.export.dtype)
    if loop.selection.metric:
        early = f"Patience ran out at step {int(state.step)}. " * (int(state.step) < loop.steps)
        display.say(f"{early}The result is step {step}, the best by {loop.selection.metric}.")
    display.results("Mean +/- standard error", {k: v for k, v in summary.parts.items() if k != "result"})
    display.say(f"Results are in {workdir}")
    return Result(workdir, summary.parts, state, policy, None)


def _start(recipe: Recipe, workdir: Path, display: Display) -> tuple[Params, Params, State]:
    """The frozen weights, the overlays before any training, and the state to go on from."""
    config, steps = recipe.config, recipe.steps
    fingerprints = {f"data.{split}": examples.fingerprint() for split, examples in recipe.data.items()}
    if recipe.references:
        fingerprints["reward_model.references"] = recipe.references.fingerprint()
    if recipe.pretraining:
        fingerprints["pretraining.data"] = recipe.pretraining.fingerprint()
    start = checkpoints.latest_step(workdir / "checkpoints")
    earlier = record.read(workdir) if start is not None or (workdir / "config.json").exists() else None
    if start is not None and earlier:
        _refuse_changes(workdir, earlier, record.make(config, steps, fingerprints), complete=False)
    workdirs.protect_export(workdir)
    workdirs.make(workdir / "checkpoints" if workdir.exists() else workdir)
    for line in recipe.describe_data():
        display.say(line)

    frozen, trained, bases = recipe.networks.load(config.seed)
    fingerprints |= bases
    for reward in recipe.rewards:
        if isinstance(reward.fn, ModelReward):
            fingerprints[f"reward.{reward.name}"] = reward.fn.fingerprint()
    current = record.make(config, steps, fingerprints)
    current["plain_chat_template"] = recipe.source.tokenizer.chat_template == PLAIN_TEMPLATE
    size, devices = sum(x.size for x in jax.tree.leaves(trained)), current["devices"]
    display.say(
        f"Training {size:,} weights of {config.model.name} on {len(devices)} x {devices[0]}, in {workdir}"
    )
    make_state = functools.partial(init_state, recipe.method, recipe.optimizer)
    if start is not None and earlier:
        _refuse_changes(workdir, earlier, current, complete=True)
        state = checkpoints.restore(workdir / "checkpoints", start, jax.eval_shape(make_state, trained))
        display.say(_resuming(recipe, state, earlier["steps"]))
    else:
        state = sharding.create(make_state, trained)
    write_json(workdir / "config.json", current)
    return frozen, trained, state


def _refuse_changes(workdir: Path, earlier: dict, current: dict, *, complete: bool) -> None:
    if found := record.differences(earlier, current, complete=complete):
        raise UserError(
            f"{workdir} holds a checkpoint of another run: {'; '.join(found)}. "
            "Undo that to resume it, or choose another --workdir."
        )


def _resuming(recipe: Recipe, state: State, planned: int) -> str:
    c, steps = recipe.config.optimizer, recipe.steps
    if recipe.loop.finished(state):
        more = "" if recipe.loop.selection.exhausted(state.best) else "; to go on, raise train.steps"
        return f"This run has finished. To start afresh, choose another --workdir{more}."
    line = f"Resuming after step {int(state.step)} of {steps}. Your own functions are compared by name only."
    if steps > planned and c.schedule != "constant" and c.custom is None:
        line += (
            f" The {c.schedule} schedule now spans {steps} steps instead of {planned}, so the "
            "learning rate jumps to where that longer schedule stands."
        )
    return line
