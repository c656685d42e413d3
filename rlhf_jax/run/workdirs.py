"""Finds workdirs and earlier stages, and loads their weights."""

import contextlib
import glob
import itertools
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from rlhf_jax.config import load_config, record
from rlhf_jax.config.fields import algorithm_of, complete, field_objects, flatten, override, settings_for
from rlhf_jax.config.recipes import split_variant
from rlhf_jax.config.user_code import UserCode
from rlhf_jax.data.templates import PLAIN_TEMPLATE
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Params
from rlhf_jax.networks import Networks
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.workdir import artifacts, checkpoints
from rlhf_jax.workdir.folders import AnyPath, holds_run
from rlhf_jax.workdir.logs import Display

log = logging.getLogger("rlhf_jax")


def default(spec: str | None, config: ConfigDict) -> Path:
    """The same command finds its run again, and one with other settings or data starts its own."""
    file, variant = split_variant(spec) if spec else (algorithm_of(config.algorithm).name, "")
    own = Path("runs") / f"{'_'.join(filter(None, [Path(file).stem, variant]))}-{record.identity(config)}"
    for path in () if _has_checkpoint(own) else _siblings(own):  # it may have begun with older defaults
        with contextlib.suppress(UserError):
            as_it_began = record.restore_defaults(complete(config), record.read(path))
            if path.name.endswith(record.identity(as_it_began)):
                return path
    return own


def continued(config: ConfigDict, *workdirs: Any) -> ConfigDict:
    """Gives `config`, in place, the defaults that the first of these runs to have a checkpoint began with."""
    for workdir in filter(None, workdirs):
        if holds_run(workdir) and _has_checkpoint(workdir):
            return record.restore_defaults(config, record.read(workdir))
    return config


def new(name: str) -> Path:
    """A new folder for each call, as the names of rows and functions in Python do not tell runs apart."""
    return next(path for n in itertools.count(1) if not (path := Path("runs") / f"{name}-{n}").exists())


def trained_like(own: Path, config: ConfigDict, resolve: Callable[[ConfigDict], ConfigDict]) -> Path:
    """This recipe's run, if there is one, for a mode whose settings may differ from training's.

    `resolve` names the exports of a config's stages.
    """
    if _has_checkpoint(own):
        return own
    runs = [path for path in _siblings(own) if _same_model(record.read(path), config, resolve)]
    if len(runs) > 1:
        raise UserError(f"Several runs fit: {', '.join(map(str, runs))}. Choose one with --workdir.")
    return runs[0] if runs else own


def summary(workdir: AnyPath) -> dict[str, Any]:
    """What `summary.json` holds; empty if it is missing or damaged."""
    try:
        return dict(json.loads((workdir / "summary.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def result(workdir: AnyPath) -> dict[str, Any]:
    """The `step` and `offset` of a finished run's result; empty if it has not finished."""
    return summary(workdir).get("result", {})


def keep_checkpoints(config: ConfigDict, workdir: AnyPath | None) -> None:
    """Raises `train.keep_checkpoints` to the number that the run in `workdir` was told to keep.

    Only a value from a flag or from Python may be lower, and not one from a recipe.
    """
    if field_objects(config)["train.keep_checkpoints"].is_override:
        return
    if workdir and holds_run(workdir) and _has_checkpoint(workdir):
        recorded = record.read(workdir)["config"]["train"]["keep_checkpoints"]
        config.train.keep_checkpoints = max(config.train.keep_checkpoints, recorded)


def protect_files(workdir: AnyPath, config: ConfigDict) -> None:
    """Refuses to train where that would replace the user's files, or what is left of a finished run."""
    if (workdir / "config.json").exists():
        record.read(workdir)  # says what is wrong with it
    artifacts.refuse_users_files(workdir)
    protect_export(workdir, config)
    if result(workdir) and not _has_checkpoint(workdir):
        raise UserError(
            f"{workdir} holds the results of a finished run, but no checkpoint. Choose another --workdir."
        )


def protect_export(workdir: AnyPath, config: ConfigDict) -> None:
    artifacts.refuse_users_file(workdir / artifacts.LEDGER)
    if not _has_checkpoint(workdir):
        artifacts.refuse_users_export(workdir)
    locations = [name for name, setting in settings_for(config.algorithm).items() if setting.location]
    inputs = {name: config[name] for name in locations if isinstance(config[name], str)}
    artifacts.refuse_inputs_in_export(workdir, inputs)


def refuse_mistyped(workdir: AnyPath) -> None:
    """A workdir that the user names for a trained model must have one, or be a folder for results alone."""
    advice = "To use model.name as it is, leave out the workdir."
    if not (holds_run(workdir) or workdir.exists()):
        raise UserError(f"{workdir} does not exist, so it holds no checkpoint. {advice}")
    if _has_checkpoint(workdir):
        return
    if holds_run(workdir):
        raise UserError(f"{workdir} holds no checkpoint. {advice}")
    if runs := [x for x in workdir.iterdir() if holds_run(x) and _has_checkpoint(x)]:
        raise UserError(f"{workdir} holds no checkpoint, but {runs[0]} does. {advice}")


def weights(
    config: ConfigDict, networks: Networks, workdir: Path | None, display: Display, step: int | None = None
) -> tuple[Params, Params, int]:
    """The bases as loaded, the overlays of `step`, else of the best or newest checkpoint, and their step."""
    if workdir is None or (step is None and not _has_checkpoint(workdir)):
        if workdir is not None:
            say = log.warning if config.log.quiet else display.say
            say(f"{workdir} holds no checkpoint, so this is {config.model.name} untrained.")
        bases = networks.bases()
        return bases, sharding.create(networks.initial, bases, jax.random.key(config.seed)), 0
    chosen, step = step is not None, checkpoints.kept_step(workdir, step)
    earlier, folder = record.read(workdir), workdir / "checkpoints"

    def refuse_changes(fingerprints: Mapping[str, str]) -> None:
        if found := record.network_differences(earlier, config, fingerprints):
            raise UserError(
                f"The checkpoint in {workdir} belongs to other networks: {'; '.join(found)}. Give the "
                f"model and critic fields that it was trained with, as {workdir / 'config.json'} has them."
            )

    refuse_changes({})
    if earlier["plain_chat_template"]:
        networks.sources["base"].use_default_chat_template(PLAIN_TEMPLATE)
    best = 0 if chosen else checkpoints.best_step(folder, step)
    if best <= max(earlier.get("code_changes", ()), default=0):  # it was chosen by other code
        best = 0
    which = "chosen" if chosen else "best" if best else "newest"
    display.say(f"Using the {which} checkpoint in {workdir}, of step {best or step}")
    bases = networks.bases()
    refuse_changes(networks.fingerprints(bases))
    shapes = jax.eval_shape(networks.initial, bases, jax.random.key(0))
    return bases, checkpoints.weights(folder, best or step, shapes), best or step


def _siblings(own: Path) -> list[Path]:
    """The runs of the same recipe."""
    pattern = f"{glob.escape(own.name.rpartition('-')[0])}-??????"
    return [path for path in sorted(own.parent.glob(pattern)) if _has_checkpoint(path)]


def _has_checkpoint(workdir: Path) -> bool:
    return checkpoints.latest_step(workdir / "checkpoints") is not None


def _same_model(earlier: Mapping, config: ConfigDict, resolve: Callable[[ConfigDict], ConfigDict]) -> bool:
    config = resolve(record.restore_defaults(complete(config), earlier))
    named = earlier["config"]["model"]["name"] == config.model.name
    return named and not record.network_differences(earlier, config, {})


PREFIX = "run:"
MAX_DEPTH = 8
Missing = Callable[[ConfigDict, str, ConfigDict, Path], Any]  # (config, field, stage, its workdir) -> a name


def resolve_stages(config: ConfigDict, train: Callable[[ConfigDict, Path], None] | None = None) -> ConfigDict:
    """Names the exports, in place. `train(config, workdir)` runs a stage that has none yet."""

    def trained(config: ConfigDict, field: str, stage: ConfigDict, workdir: Path) -> Path:
        name, spec = config[field], config[field].removeprefix(PREFIX)
        if train is None:
            raise UserError(f"{field} is {name}, which has not finished here. Run --config={spec} first.")
        if jax.process_count() > 1 and not hosts.is_shared(workdir.parent):
            raise UserError(
                f"{field} is {name}, which would train in {workdir.parent}, but the hosts do not share that "
                f"folder. Run --config={spec} first, and give each host its export as {field}."
            )
        train(stage, workdir)
        return workdir / "export"

    return _replaced(config, trained)


def with_stand_ins(config: ConfigDict, *, tell: bool = False) -> ConfigDict:
    """Like `resolve_stages`, but the model that an untrained stage starts from stands in for its export."""

    def start(config: ConfigDict, field: str, stage: ConfigDict, workdir: Path) -> str:
        Display(quiet=not tell or config.log.quiet).say(
            f"{config[field].removeprefix(PREFIX)} has not been trained here, so {stage.model.name} stands "
            "in for it."
        )
        if field == "model.name":
            config.model.added_tokens += stage.model.added_tokens
        return stage.model.name

    return _replaced(config, start)


def _replaced(config: ConfigDict, missing: Missing, depth: int = 0) -> ConfigDict:
    for field in [name for name, x in settings_for(config.algorithm).items() if x.location]:
        if not (name := config[field] or "").startswith(PREFIX):
            continue
        if depth == MAX_DEPTH:
            raise UserError(
                f"{field} is {name}, and stages nest beyond {MAX_DEPTH} there. Does one name itself?"
            )
        spec = name.removeprefix(PREFIX)
        stage = load_config(spec, mesh=config.mesh, log={"quiet": config.log.quiet})
        workdir = default(spec, stage)
        if _finished(stage := continued(stage, workdir), workdir):
            override(config, {field: workdir / "export"})
        else:
            override(config, {field: missing(config, field, _replaced(stage, missing, depth + 1), workdir)})
    return config


def _finished(stage: ConfigDict, workdir: Path) -> bool:
    """A shortened trial run has the same workdir, and is extended. A result of other code is not reused."""
    if not (result(workdir) and artifacts.export_is_current(workdir)):
        return False
    ran = record.read(workdir)
    if UserCode(flatten(stage)).changes_since(ran):
        return False
    if stage.train.epochs:
        return (ran["config"]["train"]["epochs"] or 0) >= stage.train.epochs
    return ran["steps"] >= stage.train.steps
