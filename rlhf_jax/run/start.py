"""Loads a run's weights, and creates its training state or restores it from a checkpoint."""

import contextlib
import logging
from dataclasses import dataclass
from typing import NamedTuple

import jax

from rlhf_jax.config import record
from rlhf_jax.config.record import Record
from rlhf_jax.config.trust import remember_trust
from rlhf_jax.config.user_code import UserCode
from rlhf_jax.core.update import Best, State, initial_state, optimized
from rlhf_jax.data.templates import PLAIN_TEMPLATE
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.rewards.neural import ModelReward
from rlhf_jax.run import workdirs
from rlhf_jax.run.branches import Branch, Parent, pending
from rlhf_jax.run.precompile import precompile
from rlhf_jax.run.prepare import Run
from rlhf_jax.tools.dry_run import state_shapes
from rlhf_jax.workdir import artifacts, checkpoints
from rlhf_jax.workdir.folders import Workdir
from rlhf_jax.workdir.logs import Display, write_json

# Prefixes of the fields that affect which microbatch size fits in memory.
_SIZING = ("data.max_", "generation.", "train.batch_size", "train.microbatch_size", "model.", "mesh.")

log = logging.getLogger("rlhf_jax")


@dataclass
class RunRecord:
    """The `config.json` of the run in progress."""

    contents: Record
    code: UserCode
    workdir: Workdir

    def write(self) -> None:
        write_json(self.workdir.files / "config.json", self.contents)

    def drop_changing_values(self) -> None:
        """Drops the fingerprints of values in the user's code that change during training, such as counters.

        A resumed run would otherwise mistake them for edits to the code.
        """
        stored, current = self.contents["captured"], self.code.fingerprints()
        unchanged = {name: value for name, value in stored.items() if current.get(name) == value}
        if unchanged != stored:
            self.contents["captured"] = unchanged
            with contextlib.suppress(OSError):  # if the disk is full, saving the next checkpoint reports it
                self.write()


class Start(NamedTuple):
    run: Run  # with the microbatch size of the run that it resumes
    frozen: Params
    initial: Params  # the trainable weights before any training
    state: State
    record: RunRecord
    has_result: bool  # True if this run had already finished, in which case `start` wrote nothing


def start(run: Run, workdir: Workdir, display: Display, parent: Parent | None) -> Start:
    """Loads the weights, creates or restores the training state, and writes `config.json`.

    An existing checkpoint's compatibility is checked twice. The first check is before the models load, so
    that most mistakes show at once. The second adds the fingerprints of the loaded weights.
    """
    code = UserCode(run.config)
    # Fingerprint the user's code first: this finds its credentials, which `config.json` must hide.
    code_fingerprints = code.fingerprints()
    fingerprints = {name: examples.fingerprint() for name, examples in run.data.by_field.items()}
    step, earlier, branch = _find_checkpoint(run, workdir, parent, fingerprints)
    code_edits = code.changes_since(earlier)
    display.say("\n".join(run.data.describe()))

    run = run.with_microbatch_size(_microbatch_size(run, earlier, branch))
    may_have_stopped_early = not branch and run.loop.selection.patience and _has_result(run, workdir)
    if step < run.loop.steps and not may_have_stopped_early:
        validates = run.loop.selection.every or (run.config.evaluation.before and not step)
        precompile(run, validates=bool(validates))
    frozen, initial, fingerprints = _load_weights(run, fingerprints)
    current = record.make(run.config, run.loop.steps, fingerprints, run.data.given)
    current["plain_chat_template"] = run.networks.source.tokenizer.chat_template == PLAIN_TEMPLATE
    current["microbatch_size"] = run.trainer.sizes.update
    if parents := branch.lineage if branch else earlier.get("parents"):
        current["parents"] = parents
    current["captured"] = code_fingerprints
    edit_steps = [x for x in earlier.get("code_changes", ()) if x <= step] + ([step] if code_edits else [])
    if edit_steps:
        current["code_changes"] = edit_steps
    current["kept_steps"] = [] if branch else earlier.get("kept_steps", [])
    run.memory.warn_if_too_large()
    _introduce(run, workdir, display, initial, current)

    if branch:
        branch.check(fingerprints)
        state = branch.restore(state_shapes(run.trainer, initial), current)
        display.say(branch.describe() + _schedule_notice(run, earlier))
    elif earlier:
        # A data set or reward model that the run had, and no longer has, is a change too.
        removed = dict.fromkeys(earlier["fingerprints"], "none")
        _refuse_changes(run, workdir, earlier, removed | fingerprints)
        state = checkpoints.restore(workdir.checkpoints, step, state_shapes(run.trainer, initial))
        if run.loop.finished(state) and _has_result(run, workdir):
            _announce_finished(run, workdir, display, state, code_edits)
            remember_trust(record.read_as_written(workdir.path), run.config)
            return Start(run, frozen, initial, state, RunRecord(earlier, code, workdir), has_result=True)
        if 0 < int(state.best.step) <= workdirs.last_code_change(current):
            # The best validation score was measured before the user edited their code, so it is discarded.
            # The checkpoint that had this score is protected from deletion.
            current["kept_steps"] = sorted({*current["kept_steps"], int(state.best.step)})
            state = state.replace(best=sharding.create(Best.none))
        display.say(f"Resuming after step {step} of {run.loop.steps}.{_schedule_notice(run, earlier)}")
    else:
        state = _first_state(run, frozen, initial)
        # `state` has its own copy of the initial weights, so drop the other copy to free its memory.
        initial = state.trained

    if code_edits:
        log.warning(
            f"Your code differs from that of the first {step} step(s): {_listed(code_edits)}. `before` is "
            "measured again, and the best checkpoint is chosen among later steps."
        )
    remember_trust(current, run.config)
    run_record = RunRecord(current, code, workdir)
    hosts.on_main(lambda: artifacts.outdate_export(workdir.path))
    with hosts.synchronized_errors():
        # Clear the results of the user's old code before saving the new code's fingerprint in `config.json`.
        # Otherwise, a crash between the two writes would make the old results look current.
        if code_edits and not branch:
            write_json(workdir.files / "summary.json", {})
        run_record.write()
        workdir.publish()
    if branch:
        branch.copy_into(workdir, state)
    return Start(run, frozen, initial, state, run_record, has_result=False)


def _find_checkpoint(
    run: Run, workdir: Workdir, parent: Parent | None, data_fingerprints: dict[str, str]
) -> tuple[int, Record, Branch | None]:
    """Returns the step to continue from, the `config.json` of the run that saved it, and a `Branch` or None.

    There is a `Branch` if the checkpoint belongs to another run. A new run gets `(0, {}, None)`.
    """
    step = hosts.on_main(lambda: checkpoints.latest_step(workdir.checkpoints))
    hosts.on_main(lambda: workdirs.protect_files(workdir.path, run.config))
    earlier = record.read(workdir.path) if (workdir.path / "config.json").exists() else {}
    if parent := pending(parent, workdir.path, earlier, step):
        branch = Branch(parent, run)
        branch.check({})
        if branch.record["plain_chat_template"]:
            run.networks.source.use_default_chat_template(PLAIN_TEMPLATE)
        return branch.step, branch.record, branch
    if step is None:
        return 0, {}, None
    _refuse_changes(run, workdir, earlier, data_fingerprints)
    return step, earlier, None


def _load_weights(run: Run, data_fingerprints: dict[str, str]) -> tuple[Params, Params, dict[str, str]]:
    """Returns the frozen weights, the initial trainable weights, and fingerprints of the data and models."""
    frozen, initial, model_fingerprints = run.networks.load(run.config.seed)
    fingerprints = data_fingerprints | model_fingerprints
    if run.trainer.images and (tower := run.networks.source.tower_fingerprint):
        fingerprints["the vision tower"] = tower
    for reward in run.trainer.rewards.functions:
        if isinstance(reward.fn, ModelReward):
            fingerprints[f"reward.{reward.name}"] = reward.fn.fingerprint()
    if any(other != fingerprints for other in hosts.all_gather(fingerprints)):
        raise UserError(
            "The hosts have different data or weights under the same names. Give each the same files."
        )
    return frozen, initial, fingerprints


def _microbatch_size(run: Run, earlier: Record, branch: Branch | None) -> int:
    """Returns the update's microbatch size. A resumed run keeps its size, to reproduce its results exactly.

    A branch keeps the size too, unless it changes a setting that affects memory.
    """
    is_resized = branch and any(name.startswith(_SIZING) for name in branch.changes)
    keeps_size = earlier.get("devices") == record.devices() and not is_resized
    earlier_size = earlier.get("microbatch_size") if keeps_size else None
    return run.config.train.microbatch_size or earlier_size or run.memory.sizes.update


def _first_state(run: Run, frozen: Params, initial: Params) -> State:
    if run.algorithm.initialize:
        initial = run.algorithm.initialize(run.trainer, frozen, initial)
    shardings = sharding.tree_shardings(state_shapes(run.trainer, initial))
    return run.trainer.jit(initial_state, "load", out_shardings=shardings)(initial)


def _introduce(run: Run, workdir: Workdir, display: Display, initial: Params, current: Record) -> None:
    settings, devices = run.networks.settings, current["devices"]
    size = sum(x.size for x in jax.tree.leaves(optimized(initial)))
    where = f"on {len(devices)} x {devices[0]}"
    if count := run.trainer.options.devices:
        where += f", with {count} more that sample"
    display.say(f"Training {size:,} weights of {settings.name} {where}, in {workdir.path}")
    precision = f"{run.networks.model.dtype}{run.networks.describe_quantization()}"
    display.say(
        f"Computing in {precision}, in microbatches of up to {current['microbatch_size']} per device, "
        f"with {run.networks.describe_attention()}"
    )


def _refuse_changes(run: Run, workdir: Workdir, earlier: Record, fingerprints: dict[str, str]) -> None:
    if reasons := record.differences(earlier, run.config, fingerprints, run.loop.steps):
        raise UserError(
            f"{workdir.path} holds a checkpoint of another run: {'; '.join(reasons)}. "
            f"To resume it as it was, run `rlhf-jax --workdir={workdir.path}`. To go on from it with the "
            f"changes, give --from={workdir.path} (start_from= in Python) and choose another --workdir."
        )


def _has_result(run: Run, workdir: Workdir) -> bool:
    needed = {"result", "after", "test"} if "test" in run.data.splits else {"result", "after"}
    return needed <= hosts.on_main(lambda: workdirs.read_summary(workdir.path)).keys()


def _announce_finished(
    run: Run, workdir: Workdir, display: Display, state: State, code_edits: list[str]
) -> None:
    """Tells the user that the run had already finished. Raises if their code has been edited since then."""
    advice = "" if run.loop.selection.exhausted(state.best) else "; to continue, raise train.steps"
    if code_edits:
        raise UserError(
            f"{workdir.path} holds the finished run of other code: {_listed(code_edits)}. To train with "
            f"the new code, choose another --workdir or move this one away{advice}."
        )
    display.say(f"This run has finished. To start afresh, choose another --workdir{advice}.")


def _listed(changes: list[str]) -> str:
    return "; ".join(changes[:3]) + (f"; and {len(changes) - 3} more" if len(changes) > 3 else "")


def _schedule_notice(run: Run, earlier: Record) -> str:
    optimizer, steps, earlier_steps = run.trainer.optimizer, run.loop.steps, earlier["steps"]
    if steps == earlier_steps or optimizer.schedule == "constant" or optimizer.custom is not None:
        return ""
    return (
        f" The {optimizer.schedule} schedule now spans {steps} steps instead of {earlier_steps}, so the "
        "learning rate jumps to the new schedule's value."
    )
