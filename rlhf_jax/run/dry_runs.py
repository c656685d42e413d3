"""`rlhf_jax.check` and `rlhf_jax.plan`, which look at a run without training it."""

import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from rlhf_jax.run import stages, workdirs
from rlhf_jax.run.arguments import with_arguments
from rlhf_jax.run.branches import Parent
from rlhf_jax.run.check import check as show_run
from rlhf_jax.run.plan import plan as plan_memory
from rlhf_jax.workdir.artifacts import refuse_users_file
from rlhf_jax.workdir.folders import AnyPath, as_path, holds_run

Location = str | os.PathLike | None


def check(
    config: ConfigDict,
    workdir: Location = None,
    step: int | None = None,
    *,
    start_from: Location = None,
    **arguments: object,
) -> None:
    """Prints what the model would see, what the run needs, and a few scored samples. It writes nothing.

    It takes the arguments of `train`. It uses the weights of checkpoint `step`, or of the best or newest one,
    in `workdir`. Without a checkpoint it uses those that the run would start from.
    """
    path, parent = _locations(workdir, start_from)
    config, splits = _as_in_training(config, arguments, path, parent)
    if parent and not (path and holds_run(path)):
        path, step = parent.workdir, parent.kept().step
    show_run(config, path, step, splits)


def plan(
    config: ConfigDict,
    workdir: Location = None,
    *,
    target: str | None = None,
    devices: int | None = None,
    processes: int | None = None,
    start_from: Location = None,
    **arguments: object,
) -> dict[str, Any]:
    """Prints the memory that each phase needs per device, and returns what `plan.json` holds.

    It takes the arguments of `train`, and writes that file only if it is given a `workdir`.

    Args:
        target: The accelerators to plan for, such as "h100:8". By default it is this machine's devices.
        devices, processes: How many devices and hosts to plan for.
    """
    path, parent = _locations(workdir, start_from)
    if path:
        refuse_users_file(path / "plan.json")
    config, splits = _as_in_training(config, arguments, path, parent)
    return plan_memory(config, devices, processes, target=target, workdir=path, splits=splits)


def _locations(workdir: Location, start_from: Location) -> tuple[Any, Parent | None]:
    return workdir and as_path(workdir), None if start_from is None else Parent.parse(start_from)


def _as_in_training(
    config: ConfigDict, arguments: Mapping[str, object], workdir: AnyPath | None, parent: Parent | None
) -> tuple[ConfigDict, dict[str, object]]:
    """No step runs, so `on_step` is accepted and never called."""
    config, splits = with_arguments(config, {k: x for k, x in arguments.items() if k != "on_step"})
    config = workdirs.continued(config, workdir, parent and parent.workdir)
    return stages.with_stand_ins(config, tell=True), splits
