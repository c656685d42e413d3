"""As a model's name, `run:configs/NAME.py[:variant]` is the export of that recipe's own run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from rlhf_jax.config import load_config, record
from rlhf_jax.config.fields import flatten, override, settings_for
from rlhf_jax.config.user_code import UserCode
from rlhf_jax.errors import UserError
from rlhf_jax.parallel import hosts
from rlhf_jax.run import workdirs
from rlhf_jax.workdir import artifacts
from rlhf_jax.workdir.logs import Display

PREFIX = "run:"
MAX_DEPTH = 8
Missing = Callable[[ConfigDict, str, ConfigDict, Path], Any]  # (config, field, stage, its workdir) -> a name


def resolved(config: ConfigDict, train: Callable[[ConfigDict, Path], None] | None = None) -> ConfigDict:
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
    """Like `resolved`, but the model that an untrained stage starts from stands in for its export."""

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
        workdir = workdirs.default(spec, stage)
        if _finished(stage := workdirs.continued(stage, workdir), workdir):
            override(config, {field: workdir / "export"})
        else:
            override(config, {field: missing(config, field, _replaced(stage, missing, depth + 1), workdir)})
    return config


def _finished(stage: ConfigDict, workdir: Path) -> bool:
    """A shortened trial run has the same workdir, and is extended. A result of other code is not reused."""
    if not (workdirs.result(workdir) and artifacts.export_is_current(workdir)):
        return False
    ran = record.read(workdir)
    if UserCode(flatten(stage)).changes_since(ran):
        return False
    if stage.train.epochs:
        return (ran["config"]["train"]["epochs"] or 0) >= stage.train.epochs
    return ran["steps"] >= stage.train.steps
