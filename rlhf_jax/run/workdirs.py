"""Finds workdirs, protects their files, loads their checkpoints, and resolves a run's earlier stages.

A stage is a prerequisite run. A config refers to its exported model as `run:configs/NAME.py[:variant]`.
"""

import contextlib
import glob
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from rlhf_jax.config import load_config, record
from rlhf_jax.config.fields import complete, field_objects, override
from rlhf_jax.config.recipes import split_variant
from rlhf_jax.config.record import Record
from rlhf_jax.config.sections import algorithm_of, settings_for
from rlhf_jax.config.user_code import UserCode
from rlhf_jax.core.update import State
from rlhf_jax.data.templates import PLAIN_TEMPLATE
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Params
from rlhf_jax.networks import Networks
from rlhf_jax.networks.settings import GIVE_MODULE
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.run.session import sets_mesh
from rlhf_jax.workdir import artifacts, checkpoints
from rlhf_jax.workdir.folders import AnyPath, Workdir, holds_run
from rlhf_jax.workdir.logs import Display

STAGE_PREFIX = "run:"
MAX_STAGE_DEPTH = 8

log = logging.getLogger("rlhf_jax")


# Choosing a workdir


def default(recipe: str | None, config: ConfigDict) -> Path:
    """Returns a run's default workdir, named after its recipe and settings so that a rerun finds it."""
    file, variant = split_variant(recipe) if recipe else (algorithm_of(config.algorithm).name, "")
    name = "_".join(filter(None, [Path(file).stem, variant]))
    workdir = Path("runs") / f"{name}-{record.identity(config)}"
    if _has_checkpoint(workdir):
        return workdir
    for other in _runs_of_same_recipe(workdir):  # older defaults give a run a different folder name
        with contextlib.suppress(UserError):
            as_it_began = record.restore_defaults(complete(config), record.read(other))
            if other.name.endswith(record.identity(as_it_began)):
                return other
    return workdir


def new(name: str) -> Path:
    """Returns an unused folder under `runs/`, for a call to `train` that gives no workdir."""
    return next(path for n in itertools.count(1) if not (path := Path("runs") / f"{name}-{n}").exists())


def trained_like(workdir: Path, config: ConfigDict) -> Path:
    """Finds the trained run to evaluate or export when the user gives no `--workdir`.

    This is the default `workdir` if it has a checkpoint, or else a run of the same recipe and model. The
    search is needed because overriding an evaluation setting changes the default workdir's name.
    """

    def has_same_model(other: Path) -> bool:
        earlier = record.read(other)
        resolved = with_stand_ins(record.restore_defaults(complete(config), earlier))
        same_name = earlier["config"]["model"]["name"] == resolved.model.name
        return same_name and not record.network_differences(earlier, resolved, {})

    if _has_checkpoint(workdir):
        return workdir
    runs = list(filter(has_same_model, _runs_of_same_recipe(workdir)))
    if len(runs) > 1:
        raise UserError(f"Several runs fit: {', '.join(map(str, runs))}. Choose one with --workdir.")
    return runs[0] if runs else workdir


def _runs_of_same_recipe(workdir: Path) -> list[Path]:
    pattern = f"{glob.escape(workdir.name.rpartition('-')[0])}-??????"
    return [path for path in sorted(workdir.parent.glob(pattern)) if _has_checkpoint(path)]


def _has_checkpoint(workdir: AnyPath) -> bool:
    return checkpoints.latest_step(workdir / "checkpoints") is not None


def _is_resumable(workdir: AnyPath) -> bool:
    return holds_run(workdir) and _has_checkpoint(workdir)


# Reading a workdir


def restore_defaults(config: ConfigDict, *workdirs: AnyPath | None) -> ConfigDict:
    """Restores into `config` the defaults that a run began with, from the first resumable workdir."""
    for workdir in workdirs:
        if workdir and _is_resumable(workdir):
            earlier = record.read(workdir)
            if (model := earlier["config"]["model"]).get("module") and config.model.module is None:
                raise UserError(f"{workdir} is a run of the Flax module {model['name']}. {GIVE_MODULE}")
            return record.restore_defaults(config, earlier)
    return config


def restore_keep_checkpoints(config: ConfigDict, workdir: AnyPath | None) -> None:
    """On resume, keeps `train.keep_checkpoints` at least as high as before, unless the user overrides it."""
    if not field_objects(config)["train.keep_checkpoints"].is_override and workdir and _is_resumable(workdir):
        recorded = record.read(workdir)["config"]["train"]["keep_checkpoints"]
        config.train.keep_checkpoints = max(config.train.keep_checkpoints, recorded)


def read_summary(workdir: AnyPath) -> dict[str, Any]:
    """Returns the contents of `summary.json`, or an empty dict if the file is missing or damaged."""
    try:
        return dict(json.loads((workdir / "summary.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def read_result(workdir: AnyPath) -> dict[str, Any]:
    """Returns {"step": exported step, "offset": reward model's bias}, or {} if the run is unfinished."""
    return read_summary(workdir).get("result", {})


def last_code_change(run: Record) -> int:
    """Returns the last step trained before the user last edited their code, or 0 if they never did."""
    return max(run.get("code_changes", ()), default=0)


def weights_at(workdir: Workdir, step: int, state: State) -> Params:
    """Returns the trained weights at `step`, from `state` if it is at that step, or else a checkpoint."""
    if step == int(state.step):
        return state.trained
    return checkpoints.weights(workdir.checkpoints, step, state.trained)


def load_weights(
    config: ConfigDict,
    networks: Networks,
    workdir: Path | None,
    display: Display,
    step: int | None = None,
    *,
    needs_critic: bool = True,
) -> tuple[Params, Params, int]:
    """Returns the frozen weights, the trained weights and their step, for the modes that do not train.

    Without a `step`, it loads the best checkpoint, or else the newest, or else the untrained model as step 0.
    """
    if workdir is None or (step is None and not _has_checkpoint(workdir)):
        if workdir is not None:
            say = log.warning if config.log.quiet else display.say
            say(f"{workdir} holds no checkpoint, so this is {config.model.name} untrained.")
        bases = networks.bases()
        trained = sharding.create(networks.initial, bases, jax.random.key(config.seed))
        return networks.frozen(bases), trained, 0

    which, step = "newest" if step is None else "chosen", checkpoints.kept_step(workdir, step)
    earlier, folder = record.read(workdir), workdir / "checkpoints"

    def refuse_changes(fingerprints: Mapping[str, str]) -> None:
        if reasons := record.network_differences(earlier, config, fingerprints):
            raise UserError(
                f"The checkpoint in {workdir} belongs to other networks: {'; '.join(reasons)}. Give the "
                f"model and critic fields that it was trained with, as {workdir / 'config.json'} has them."
            )

    refuse_changes({})
    if earlier["plain_chat_template"]:
        networks.source.use_default_chat_template(PLAIN_TEMPLATE)
    if which == "newest" and (best := checkpoints.best_step(folder, step)) > last_code_change(earlier):
        which, step = "best", best
    display.say(f"Using the {which} checkpoint in {workdir}, of step {step}")
    bases = networks.bases()
    refuse_changes(networks.fingerprints(bases))
    trained = checkpoints.weights(folder, step, jax.eval_shape(networks.initial, bases, jax.random.key(0)))
    for role, weights in trained.items():
        if checkpoints.is_incomplete(weights) and (needs_critic or role != "critic"):
            raise UserError(
                f"The checkpoint in {workdir} has no {role}, which these settings need. Use the algorithm "
                f"that trained it, {earlier['config']['algorithm']!r}, or give its export as model.name."
            )
    return networks.frozen(bases), trained, step


# Protecting a workdir's files from being overwritten


def protect_files(workdir: AnyPath, config: ConfigDict) -> None:
    """Raises if training here would overwrite the user's files or the results of a finished run."""
    if (workdir / "config.json").exists():
        record.read(workdir)  # raises if this `config.json` was not written by a run
    artifacts.refuse_users_files(workdir)
    protect_export(workdir, config)
    if read_result(workdir) and not _has_checkpoint(workdir):
        raise UserError(
            f"{workdir} holds the results of a finished run, but no checkpoint. Choose another --workdir."
        )


def protect_export(workdir: AnyPath, config: ConfigDict) -> None:
    """Raises if an export here would overwrite the user's model or one of the run's inputs."""
    artifacts.refuse_users_file(workdir / artifacts.LEDGER)
    if not _has_checkpoint(workdir):
        artifacts.refuse_users_export(workdir)
    artifacts.refuse_inputs_in_export(workdir, _locations(config))


def refuse_mistyped(workdir: AnyPath) -> None:
    """Raises unless `workdir` has a checkpoint, or is an existing folder with no run in it."""
    advice = "To use model.name as it is, leave out the workdir."
    if not (holds_run(workdir) or workdir.exists()):
        raise UserError(f"{workdir} does not exist, so it holds no checkpoint. {advice}")
    if _has_checkpoint(workdir):
        return
    if holds_run(workdir):
        raise UserError(f"{workdir} holds no checkpoint. {advice}")
    if runs := list(filter(_is_resumable, workdir.iterdir())):
        raise UserError(f"{workdir} holds no checkpoint, but {runs[0]} does. {advice}")


def _locations(config: ConfigDict) -> dict[str, str]:
    """Returns the fields that name a model or a data set, with their values."""
    fields = [name for name, setting in settings_for(config.algorithm).items() if setting.location]
    return {name: config[name] for name in fields if isinstance(config[name], str)}


# Stages: prerequisite runs, whose exports a config names as `run:RECIPE`


def resolve_stages(
    config: ConfigDict, train: Callable[[ConfigDict, Path], None] | None = None, *, depth: int = 0
) -> ConfigDict:
    """Replaces each `run:RECIPE` model name in the config, in place, by the path of that recipe's export.

    If the recipe's run has not finished, `train` is called to finish it. `depth` counts enclosing stages.
    """
    for field, recipe, stage, workdir in _stages(config, depth):
        if not all(hosts.all_gather(_is_finished(stage, workdir))):
            resolve_stages(stage, train, depth=depth + 1)
            needs, advice = f"{field} is {config[field]}", f"Run --config={recipe} first"
            if train is None:
                raise UserError(f"{needs}, which has not finished here. {advice}.")
            if jax.process_count() > 1 and not hosts.is_shared(workdir.parent):
                raise UserError(
                    f"{needs}, which would train in {workdir.parent}, but the hosts do not share that "
                    f"folder. {advice}, and give each host its export as {field}."
                )
            train(stage, workdir)
        override(config, {field: workdir / "export"})
    return config


def with_stand_ins(config: ConfigDict, *, announce: bool = False, depth: int = 0) -> ConfigDict:
    """Replaces each `run:RECIPE` model name by that run's export, or its initial model if unfinished."""
    for field, recipe, stage, workdir in _stages(config, depth):
        if _is_finished(stage, workdir):
            override(config, {field: workdir / "export"})
            continue
        with_stand_ins(stage, announce=announce, depth=depth + 1)
        if announce and not config.log.quiet:
            Display().say(f"{recipe} has not been trained here, so {stage.model.name} stands in for it.")
        if field == "model.name":
            config.model.added_tokens += stage.model.added_tokens
        override(config, {field: stage.model.name})
    return config


def _stages(config: ConfigDict, depth: int) -> Iterator[tuple[str, str, ConfigDict, Path]]:
    """Yields each field that names a stage, with the stage's recipe, config and workdir."""
    for field, name in _locations(config).items():
        if not name.startswith(STAGE_PREFIX):
            continue
        if depth == MAX_STAGE_DEPTH:
            raise UserError(
                f"{field} is {name}, and stages nest beyond {MAX_STAGE_DEPTH} there. Does one name itself?"
            )
        recipe, mesh = name.removeprefix(STAGE_PREFIX), config.mesh if sets_mesh(config) else {}
        stage = load_config(recipe, mesh=mesh, log={"quiet": config.log.quiet})
        workdir = default(recipe, stage)
        yield field, recipe, restore_defaults(stage, workdir), workdir


def _is_finished(stage: ConfigDict, workdir: Path) -> bool:
    """Whether `workdir` has an export trained for as long as config `stage` asks, with unchanged code."""
    if not (read_result(workdir) and artifacts.export_is_current(workdir)):
        return False
    earlier = record.read(workdir)
    if UserCode(stage).changes_since(earlier):
        return False
    if stage.train.epochs:
        return (earlier["config"]["train"]["epochs"] or 0) >= stage.train.epochs
    return earlier["steps"] >= stage.train.steps
