"""Finds and makes workdirs, and reads the weights that one stands for."""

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

from rlhf_jax.arrays import sharding
from rlhf_jax.config import record
from rlhf_jax.config.earlier import as_it_began
from rlhf_jax.config.fields import algorithm_of
from rlhf_jax.config.loading import split_variant
from rlhf_jax.data.tokens import PLAIN_TEMPLATE
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Params
from rlhf_jax.rl import Networks
from rlhf_jax.workdir import checkpoints
from rlhf_jax.workdir.display import Display
from rlhf_jax.workdir.folders import holds_run

log = logging.getLogger("rlhf_jax")


def default(spec: str | None, config: ConfigDict) -> Path:
    """The same command finds its run again, and one with other settings or data starts its own."""
    file, variant = split_variant(spec) if spec else (algorithm_of(config.algorithm).name, "")
    own = Path("runs") / f"{'_'.join(filter(None, [Path(file).stem, variant]))}-{record.identity(config)}"
    for path in () if _has_checkpoint(own) else _siblings(own):  # it may have begun with older defaults
        with contextlib.suppress(UserError):
            if path.name.endswith(record.identity(as_it_began(config, record.read(path)))):
                return path
    return own


def continued(config: ConfigDict, *workdirs: Any) -> ConfigDict:
    """`config`, with the defaults that the first of these runs to have a checkpoint began with."""
    for workdir in filter(None, workdirs):
        if holds_run(workdir) and _has_checkpoint(workdir):
            return as_it_began(config, record.read(workdir))
    return config


def new(name: str) -> Path:
    """Code is recorded by name only, so in a notebook a shared default would resume another experiment."""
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


def result(workdir: Path) -> dict[str, Any]:
    """The `step` and `offset` of a finished run's result; empty if it has not finished."""
    try:
        return json.loads((workdir / "summary.json").read_bytes())["result"]
    except (OSError, ValueError, KeyError):
        return {}


def protect_export(workdir: Path) -> None:
    """An export whose checkpoints were deleted is all that is left of its run."""
    if (workdir / "export").exists() and (workdir / "config.json").exists() and not _has_checkpoint(workdir):
        raise UserError(
            f"{workdir} holds an export but no checkpoint, and that export would be replaced. Move it away, "
            "or choose another --workdir."
        )


def weights(
    config: ConfigDict, networks: Networks, workdir: Path, display: Display, step: int | None = None
) -> tuple[Params, Params, int]:
    """The bases as loaded, the overlays of `step`, else of the best or newest checkpoint, and their step."""
    folder = workdir / "checkpoints"
    if step is None and not _has_checkpoint(workdir):
        say = log.warning if config.log.quiet else display.say  # the path may be mistyped
        say(f"{workdir} holds no checkpoint, so this is {config.model.name} untrained.")
        bases = networks.bases()
        return bases, sharding.create(networks.initial, bases, jax.random.key(config.seed)), 0
    chosen, step = step is not None, checkpoints.kept_step(workdir, step)
    earlier = record.read(workdir)

    def refuse_changes(fingerprints: Mapping[str, str]) -> None:
        if found := record.network_differences(earlier, config, fingerprints):
            raise UserError(
                f"The checkpoint in {workdir} belongs to other networks: {'; '.join(found)}. Give the "
                f"model and critic fields that it was trained with, as {workdir / 'config.json'} has them."
            )

    refuse_changes({})
    if earlier["plain_chat_template"]:
        networks.sources["base"].tokenizer.chat_template = PLAIN_TEMPLATE
    best = 0 if chosen else checkpoints.best_step(folder, step)
    which = "chosen" if chosen else "best" if best else "newest"
    display.say(f"Using the {which} checkpoint in {workdir}, of step {best or step}")
    bases = networks.bases()
    refuse_changes(networks.fingerprints(bases))
    shapes = jax.eval_shape(networks.initial, bases, jax.random.key(0))
    return bases, checkpoints.weights(folder, best or step, shapes, networks.carried), best or step


def _siblings(own: Path) -> list[Path]:
    """The runs of the same recipe."""
    pattern = f"{glob.escape(own.name.rpartition('-')[0])}-??????"
    return [path for path in sorted(own.parent.glob(pattern)) if _has_checkpoint(path)]


def _has_checkpoint(workdir: Path) -> bool:
    return checkpoints.latest_step(workdir / "checkpoints") is not None


def _same_model(earlier: Mapping, config: ConfigDict, resolve: Callable[[ConfigDict], ConfigDict]) -> bool:
    config = resolve(as_it_began(config, earlier))
    named = earlier["config"]["model"]["name"] == config.model.name
    return named and not record.network_differences(earlier, config, {})
