"""Loads a run's weights, and makes its first state or restores the one to resume or to branch from."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from rlhf_jax.arrays import hosts, sharding
from rlhf_jax.arrays.coefficients import Jitted
from rlhf_jax.commands import branches, workdirs
from rlhf_jax.commands.branches import Branch, Parent
from rlhf_jax.commands.prepare import Run
from rlhf_jax.config import captured, record
from rlhf_jax.data.tokens import PLAIN_TEMPLATE
from rlhf_jax.errors import UserError
from rlhf_jax.models import kernels
from rlhf_jax.models.architecture import Params
from rlhf_jax.rewards.neural import ModelReward
from rlhf_jax.rl import State
from rlhf_jax.training.update import init_state
from rlhf_jax.workdir import checkpoints
from rlhf_jax.workdir.display import Display
from rlhf_jax.workdir.folders import Workdir
from rlhf_jax.workdir.logs import write_json

_SIZING = ("data.max_", "generation.", "train.batch_size", "train.microbatch_size", "model.", "mesh.")


class Start(NamedTuple):
    frozen: Params
    untrained: Params  # the overlays before any training
    state: State
    record: dict  # as in `config.json`


def start(run: Run, workdir: Workdir, display: Display, parent: Parent | None = None) -> Start:
    config, steps = run.config, run.loop.steps
    fingerprints = {name: examples.fingerprint() for name, examples in run.data.by_field.items()}
    step = hosts.by_leader(lambda: checkpoints.latest_step(workdir.checkpoints))
    known = step is not None or (workdir.path / "config.json").exists()
    earlier, branch = record.read(workdir.path) if known else {}, None
    # Each is checked before the weights load, as far as that can tell, and again after.
    if parent := branches.pending(parent, workdir.path, earlier, step):
        branch, step = Branch(parent, config, run.loop, run.data.given), None
        branch.check({})
        if branch.record["plain_chat_template"]:
            run.networks.source.tokenizer.chat_template = PLAIN_TEMPLATE
    elif step is not None:
        so_far = record.make(config, steps, fingerprints, run.data.given)
        _refuse_changes(workdir, earlier, so_far, config, complete=False)
    earlier = branch.record if branch else {} if step is None else earlier
    hosts.by_leader(lambda: workdirs.protect_export(workdir.path))
    for line in run.data.describe():
        display.say(line)

    frozen, trained, bases = run.networks.load(config.seed)
    fingerprints |= bases
    for reward in run.rollouts.rewards if run.rollouts else ():
        if isinstance(reward.fn, ModelReward):
            fingerprints[f"reward.{reward.name}"] = reward.fn.fingerprint()
    if any(other != fingerprints for other in hosts.gather(fingerprints)):
        raise UserError(
            "The hosts have different data or weights under the same names. Give each the same files."
        )
    current = _record(run, fingerprints, earlier, branch)
    run.memory.warn_if_too_large()
    _introduce(run, workdir, trained, current, display)

    make_state = functools.partial(init_state, run.loop.method, run.optimizer.transformation())
    if branch:
        branch.check(fingerprints)
        state = branch.state(jax.eval_shape(make_state, trained), fingerprints)
        display.say(branch.describe() + _new_schedule(run, earlier["steps"]))
    elif step is None:
        if initialize := run.loop.method.initialize:
            trained = initialize(frozen, trained)
        layout = sharding.tree_shardings(jax.eval_shape(make_state, trained))
        state = Jitted(make_state, run.loop.method.coefficients, out_shardings=layout)(trained)
        trained = state.trained  # rather than a second copy
    else:
        _refuse_changes(workdir, earlier, current, config, complete=True)
        state = checkpoints.restore(workdir.checkpoints, step, jax.eval_shape(make_state, trained))
        before, finished = earlier.get("captured", current["captured"]), run.loop.finished(state)
        failed = earlier.get("failed", False)
        _refuse(workdir, captured.differences(before, current["captured"], finished=finished, failed=failed))
        display.say(_resuming(run, state, earlier["steps"]))
    with hosts.together():
        write_json(workdir.files / "config.json", current)
        workdir.publish()
    if branch:
        branch.copy_into(workdir, state)
    return Start(frozen, trained, state, current)


def _record(run: Run, fingerprints: dict[str, str], earlier: dict, branch: Branch | None) -> dict:
    """`earlier` is the record of the checkpoint that the run goes on from, if there is one."""
    config = run.config
    current = record.make(config, run.loop.steps, fingerprints, run.data.given)
    current["plain_chat_template"] = run.networks.source.tokenizer.chat_template == PLAIN_TEMPLATE
    current["captured"] = captured.values(config)
    # The same size gives the same rounding. A branch with longer rows may need a smaller one.
    size = earlier.get("devices") == current["devices"] and earlier.get("microbatch_size")
    if branch and any(name.startswith(_SIZING) for name in branch.changes):
        size = None
    current["microbatch_size"] = config.train.microbatch_size or size or run.memory.sizes.update
    parents = branch.lineage if branch else earlier.get("parents")
    return current | ({"parents": parents} if parents else {})


def forget_state(config: ConfigDict, current: dict, workdir: Workdir) -> None:
    """A captured value that changes as the run goes, such as a counter, is no setting. Its record goes."""
    now = captured.values(config)
    if (kept := {k: x for k, x in current["captured"].items() if now.get(k) == x}) != current["captured"]:
        current["captured"] = kept
        with contextlib.suppress(OSError):  # a full disk is for the checkpoint to report
            write_json(workdir.files / "config.json", current)


@contextlib.contextmanager
def noting_failure(current: dict, workdir: Workdir) -> Iterator[None]:
    """After an error in the user's code, its values may change, as that may be how it was mended."""
    try:
        yield
    except UserError as error:
        if not isinstance(error.__cause__, OSError):
            current["failed"] = True
            with contextlib.suppress(OSError):
                write_json(workdir.files / "config.json", current)
        raise


def _introduce(run: Run, workdir: Workdir, trained: Params, current: dict, display: Display) -> None:
    c, devices = run.config.model, current["devices"]
    size, model = sum(x.size for x in jax.tree.leaves(trained)), run.networks.model
    display.say(f"Training {size:,} weights of {c.name} on {len(devices)} x {devices[0]}, in {workdir.path}")
    kernel, reason = kernels.choose(c.attention, model.arch, model.dtype)
    display.say(
        f"Computing in {c.dtype}, in microbatches of up to {current['microbatch_size']} per device, "
        f"with {kernel} attention" + (f" ({reason})" if reason else "")
    )


def _refuse_changes(
    workdir: Workdir, earlier: dict, current: dict, config: ConfigDict, *, complete: bool
) -> None:
    _refuse(workdir, record.differences(earlier, current, config, complete=complete))


def _refuse(workdir: Workdir, found: list[str]) -> None:
    if found:
        raise UserError(
            f"{workdir.path} holds a checkpoint of another run: {'; '.join(found)}. "
            f"To resume it as it was, run `rlhf-jax --workdir={workdir.path}`. To go on from it with the "
            f"changes, give --from={workdir.path} (start_from= in Python) and choose another --workdir."
        )


def _resuming(run: Run, state: State, planned: int) -> str:
    if run.loop.finished(state):
        more = "" if run.loop.selection.exhausted(state.best) else "; to continue, raise train.steps"
        return f"This run has finished. To start afresh, choose another --workdir{more}."
    line = f"Resuming after step {int(state.step)} of {run.loop.steps}."
    return f"{line} Changes to your own code are not detected.{_new_schedule(run, planned)}"


def _new_schedule(run: Run, planned: int) -> str:
    c, steps = run.loop.optimizer, run.loop.steps
    if steps == planned or c.schedule == "constant" or c.custom is not None:
        return ""
    return (
        f" The {c.schedule} schedule now spans {steps} steps instead of {planned}, so the learning rate "
        "jumps to where that schedule stands."
    )
