"""Loads a run's weights, and makes its first state or restores the one to resume or to branch from."""

import contextlib
import functools
import logging
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from rlhf_jax.config import record
from rlhf_jax.config.fields import flatten
from rlhf_jax.config.user_code import UserCode
from rlhf_jax.core.update import Best, State, initial_state
from rlhf_jax.data.templates import PLAIN_TEMPLATE
from rlhf_jax.errors import UserError
from rlhf_jax.models import attention
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.rewards.neural import ModelReward
from rlhf_jax.run import branches, workdirs
from rlhf_jax.run.branches import Branch, Parent
from rlhf_jax.run.prepare import Run
from rlhf_jax.workdir import artifacts, checkpoints
from rlhf_jax.workdir.folders import Workdir
from rlhf_jax.workdir.logs import Display, write_json

_SIZING = ("data.max_", "generation.", "train.batch_size", "train.microbatch_size", "model.", "mesh.")

log = logging.getLogger("rlhf_jax")


class Start(NamedTuple):
    frozen: Params
    untrained: Params  # the overlays before any training
    state: State
    record: dict  # as in `config.json`
    code: UserCode
    finished: bool  # whether the workdir already has this run's result, so that nothing is to be written


def start(run: Run, workdir: Workdir, display: Display, parent: Parent | None = None) -> Start:
    config, steps = run.config, run.loop.steps
    code = UserCode(flatten(config))
    code_now = code.fingerprints()  # first, as it learns the credentials that the record has to hide
    fingerprints = {name: examples.fingerprint() for name, examples in run.data.by_field.items()}
    step = hosts.on_main(lambda: checkpoints.latest_step(workdir.checkpoints))
    hosts.on_main(lambda: workdirs.protect_files(workdir.path, config))
    known = (workdir.path / "config.json").exists()
    earlier, branch = record.read(workdir.path) if known else {}, None
    # Each is checked before the weights load, as far as that can tell, and again after.
    if parent := branches.pending(parent, workdir.path, earlier, step):
        branch, step = Branch(parent, config, run.loop, run.data.given), None
        branch.check({})
        if branch.record["plain_chat_template"]:
            run.networks.source.use_default_chat_template(PLAIN_TEMPLATE)
    elif step is not None:
        so_far = record.make(config, steps, fingerprints, run.data.given)
        _refuse_changes(workdir, earlier, so_far, config, complete=False)
    earlier = branch.record if branch else {} if step is None else earlier
    changed = code.changes_since(earlier)
    for line in run.data.describe():
        display.say(line)

    frozen, trained, bases = run.networks.load(config.seed)
    fingerprints |= bases
    for reward in run.trainer.rewards.functions:
        if isinstance(reward.fn, ModelReward):
            fingerprints[f"reward.{reward.name}"] = reward.fn.fingerprint()
    if any(other != fingerprints for other in hosts.all_gather(fingerprints)):
        raise UserError(
            "The hosts have different data or weights under the same names. Give each the same files."
        )
    current = _record(run, fingerprints, earlier, branch) | {"captured": code_now}
    first = branch.step if branch else step or 0
    changes = [x for x in earlier.get("code_changes", ()) if x <= first] + [first] * bool(changed)
    current |= {"code_changes": changes} if changes else {}
    current["kept_steps"] = [] if branch else earlier.get("kept_steps", [])
    run.memory.warn_if_too_large()
    _introduce(run, workdir, trained, current, display)

    make_state = functools.partial(initial_state, run.trainer)
    if branch:
        branch.check(fingerprints)
        state = branch.state(jax.eval_shape(make_state, trained), fingerprints, max(changes, default=0))
        display.say(branch.describe() + _new_schedule(run, earlier["steps"]))
    elif step is None:
        if initialize := run.algorithm.initialize:
            trained = initialize(run.trainer, frozen, trained)
        layout = sharding.tree_shardings(jax.eval_shape(make_state, trained))
        state = run.trainer.jit(initial_state, "load", out_shardings=layout)(trained)
        trained = state.trained  # rather than a second copy
    else:
        _refuse_changes(workdir, earlier, current, config, complete=True)
        state = checkpoints.restore(workdir.checkpoints, step, jax.eval_shape(make_state, trained))
        if run.loop.finished(state) and _has_result(run, workdir):
            more = "" if run.loop.selection.exhausted(state.best) else "; to continue, raise train.steps"
            if changed:
                raise UserError(
                    f"{workdir.path} holds the finished run of other code: {_listed(changed)}. To train with "
                    f"the new code, choose another --workdir or move this one away{more}."
                )
            display.say(f"This run has finished. To start afresh, choose another --workdir{more}.")
            code.trust(record.read_as_written(workdir.path))
            return Start(frozen, trained, state, earlier, code, finished=True)
        if 0 < int(state.best.step) <= max(changes, default=0):
            # It can no longer be compared, but it may still be the better model, so it is not deleted.
            current["kept_steps"] = sorted({*current["kept_steps"], int(state.best.step)})
            state = state.replace(best=sharding.create(Best.none))
        display.say(f"Resuming after step {step} of {steps}.{_new_schedule(run, earlier['steps'])}")
    if changed:
        log.warning(
            f"Your code differs from that of the first {first} step(s): {_listed(changed)}. `before` is "
            "measured again, and the best checkpoint is chosen among later steps."
        )
    code.trust(current)
    hosts.on_main(lambda: artifacts.outdate_export(workdir.path))
    with hosts.synchronized_errors():
        if changed and not branch:  # before the record, which no longer shows that these figures are stale
            write_json(workdir.files / "summary.json", {})
        write_json(workdir.files / "config.json", current)
        workdir.publish()
    if branch:
        branch.copy_into(workdir, state)
    return Start(frozen, trained, state, current, code, finished=False)


def _record(run: Run, fingerprints: dict[str, str], earlier: dict, branch: Branch | None) -> dict:
    """`earlier` is the record of the checkpoint that the run goes on from, if there is one."""
    config = run.config
    current = record.make(config, run.loop.steps, fingerprints, run.data.given)
    current["plain_chat_template"] = run.networks.source.tokenizer.chat_template == PLAIN_TEMPLATE
    # The same size gives the same rounding. A branch with longer rows may need a smaller one.
    size = earlier.get("devices") == current["devices"] and earlier.get("microbatch_size")
    if branch and any(name.startswith(_SIZING) for name in branch.changes):
        size = None
    current["microbatch_size"] = config.train.microbatch_size or size or run.memory.sizes.update
    parents = branch.lineage if branch else earlier.get("parents")
    return current | ({"parents": parents} if parents else {})


def forget_state(code: UserCode, current: dict, workdir: Workdir) -> None:
    """Removes from the record each captured value that changes as the run goes, such as a counter."""
    now = code.fingerprints()
    if (kept := {k: x for k, x in current["captured"].items() if now.get(k) == x}) != current["captured"]:
        current["captured"] = kept
        with contextlib.suppress(OSError):  # a full disk is for the checkpoint to report
            write_json(workdir.files / "config.json", current)


def _has_result(run: Run, workdir: Workdir) -> bool:
    needed = {"result", "after", *({"test"} & run.data.splits.keys())}
    return needed <= hosts.on_main(lambda: workdirs.summary(workdir.path)).keys()


def _listed(changes: list[str]) -> str:
    return "; ".join(changes[:3]) + (f"; and {len(changes) - 3} more" if len(changes) > 3 else "")


def _introduce(run: Run, workdir: Workdir, trained: Params, current: dict, display: Display) -> None:
    c, devices = run.config.model, current["devices"]
    size, model = sum(x.size for x in jax.tree.leaves(trained)), run.networks.model
    display.say(f"Training {size:,} weights of {c.name} on {len(devices)} x {devices[0]}, in {workdir.path}")
    kernel, reason = attention.choose(c.attention, model.arch, model.dtype)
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


def _new_schedule(run: Run, planned: int) -> str:
    c, steps = run.trainer.optimizer, run.loop.steps
    if steps == planned or c.schedule == "constant" or c.custom is not None:
        return ""
    return (
        f" The {c.schedule} schedule now spans {steps} steps instead of {planned}, so the learning rate "
        "jumps to where that schedule stands."
    )
