"""Makes a run's first state, or restores the one to resume or branch from."""

import contextlib
import functools
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from rlhf_jax.config import record
from rlhf_jax.config.fields import flatten
from rlhf_jax.config.recipes import config_of, recorded
from rlhf_jax.config.user_code import UserCode
from rlhf_jax.core.loop import Loop
from rlhf_jax.core.update import Best, State, initial_state
from rlhf_jax.data.templates import PLAIN_TEMPLATE
from rlhf_jax.errors import UserError
from rlhf_jax.models import attention
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.rewards.neural import ModelReward
from rlhf_jax.run import workdirs
from rlhf_jax.run.prepare import Run
from rlhf_jax.workdir import artifacts, checkpoints
from rlhf_jax.workdir.folders import Workdir, as_path, holds_run, is_remote
from rlhf_jax.workdir.logs import Display, read_lines, to_json, write_atomically, write_json

# The fields that decide whether one validation is better than another.
_SELECTION = (
    *("evaluation.best_metric", "evaluation.lower_is_better", "evaluation.temperature", "evaluation.beams"),
    *("evaluation.best_of", "reward.", "generation.", "user."),
)


class Parent(NamedTuple):
    workdir: Any
    step: int | None  # None is the newest checkpoint

    @classmethod
    def parse(cls, spec: str | os.PathLike) -> "Parent":
        """`WORKDIR` or `WORKDIR@STEP`. A run's own name may have an @ too."""
        name, at, step = os.fspath(spec).rpartition("@")
        if not at or holds_run(as_path(spec)) or "/" in step.rstrip("/"):
            return cls(as_path(spec), None)
        if not step.isdecimal():
            raise UserError(f"{spec} is no run, and {step!r} is no step. Give WORKDIR or WORKDIR@STEP.")
        return cls(as_path(name), int(step))

    @property
    def address(self) -> str:
        return str(self.workdir if is_remote(self.workdir) else self.workdir.resolve())

    @property
    def name(self) -> str:
        return Path(self.address).name

    def is_in(self, earlier: dict[str, Any]) -> bool:
        """Whether the record `earlier` is of a branch from here. The two may have been moved together."""
        last = earlier.get("parents", [None])[-1]
        if not (last and self.step in (None, last["step"]) and self.name == Path(last["workdir"]).name):
            return False
        return self.address == last["workdir"] or not holds_run(as_path(last["workdir"]))

    def config(self, workdir: Any = None, algorithm: Any = None, trust_code: bool = False) -> ConfigDict:
        """As it was when the branch in `workdir` began, if it has: the parent may be changed or gone."""
        if workdir and holds_run(workdir) and self.is_in(earlier := record.read(workdir)):
            return config_of(earlier["parents"][-1], workdir, algorithm, trust_code)
        return recorded(self.workdir, algorithm, trust_code)

    def kept(self) -> "Parent":
        """The same with a step, which has a checkpoint."""
        step = hosts.on_main(lambda: checkpoints.kept_step(self.workdir, self.step))
        return self._replace(step=step)


def pending(given: Parent | None, workdir: Any, earlier: dict[str, Any], latest: int | None) -> Parent | None:
    """The parent to start from, or None if `workdir`, whose record is `earlier`, has its own checkpoint."""
    last = earlier.get("parents", [None])[-1]
    began = last and Parent(as_path(last["workdir"]), last["step"])
    if given and given.address == Parent(workdir, None).address:
        raise UserError(f"A branch needs a --workdir of its own, and {workdir} is the run that it is from.")
    if given and latest is not None and not given.is_in(earlier):
        raise UserError(
            f"{workdir} holds another run than that branch. Choose another --workdir, or leave out --from."
        )
    if began and latest is not None and latest < last["step"]:  # killed while it was being made
        return Parent((given or began).workdir, began.step).kept()
    return (given or began).kept() if latest is None and (given or began) else None


class Branch:
    """Checks a new run against its parent, and gives it its first state."""

    def __init__(self, parent: Parent, config: ConfigDict, loop: Loop, data: dict[str, str]) -> None:
        assert parent.step is not None
        self._parent, self._config, self._loop = parent, config, loop
        self.step, self.record = parent.step, record.read(parent.workdir)
        self._folder = parent.workdir / "checkpoints"
        self.changes = record.changes(self.record, record.make(config, loop.steps, {}, data), config)

    @property
    def lineage(self) -> list[dict[str, Any]]:
        """For the record: the runs that this one comes from, oldest first."""
        own = {"workdir": self._parent.address, "step": self.step}
        own |= {name: self.record[name] for name in ("config", "set", "directory") if name in self.record}
        return [*(x for x in self.record.get("parents", ()) if x["step"] < self.step), own]

    def check(self, fingerprints: dict[str, str]) -> None:
        found = [self.changes["algorithm"]] if "algorithm" in self.changes else []
        found = found or record.network_differences(self.record, self._config, fingerprints)
        if "reference.name" in fingerprints and "reference.name" not in self.changes:
            found += record.other_contents(self.record["fingerprints"], fingerprints, ["reference.name"])
        if (self.record["config"]["optimizer"]["custom"] is None) != (self._config.optimizer.custom is None):
            found.append(self.changes["optimizer.custom"])
        if self._loop.steps <= self.step:
            found.append(f"it would have only {self._loop.steps} steps in all, so raise train.steps")
        self._refuse(found)

    def state(self, like: State, fingerprints: dict[str, str], code_changed_at: int) -> State:
        """The parent's, without what the new settings or a change in the user's code replace."""
        stored = checkpoints.shapes(self._folder, self.step)
        wanted = {sharding.path_name(path): x.shape for path, x in jax.tree.leaves_with_path(like)}
        if other := sorted(name for name in stored | wanted if stored.get(name) != wanted.get(name)):
            what = "optimizer" if other[0].startswith("opt_state") else "method"
            self._refuse([f"the {what} keeps another state (the first difference is {other[0]})"])
        state = checkpoints.restore(self._folder, self.step, like)
        if "kl.coef" in self.changes or self._config.kl.controller == "fixed":
            state = state.replace(carry=jax.tree.map_with_path(self._with_kl_coef, state.carry))
        same_rows = self.record["fingerprints"].get("data.validation") == fingerprints["data.validation"]
        comparable = same_rows and not any(name.startswith(_SELECTION) for name in self.changes)
        best, kept = int(state.best.step), hosts.on_main(lambda: checkpoints.steps(self._folder))
        if not (comparable and best > code_changed_at and best in kept):
            state = state.replace(best=sharding.create(Best.none))
        if self._loop.finished(state):
            self._refuse(["its patience had run out, so raise evaluation.patience"])
        return state

    def copy_into(self, workdir: Workdir, state: State) -> None:
        """The logs so far, and the checkpoints, so that the branch no longer needs its parent."""
        with hosts.synchronized_errors():
            for name in ("metrics.jsonl", "samples.jsonl"):
                rows = (x for x in read_lines(self._parent.workdir / name) if x.get("step", 0) <= self.step)
                write_atomically(workdir.files / name, (to_json(row) + "\n" for row in rows))
            write_json(workdir.files / "summary.json", {})  # an earlier attempt here may have left its own
            workdir.publish()
        with checkpoints.Checkpoints(workdir.checkpoints, self._config.train.keep_checkpoints) as saver:
            if 0 < (best := int(state.best.step)) < self.step:
                saver.save(checkpoints.restore(self._folder, best, state))
            saver.save(state)

    def describe(self) -> str:
        shown = [text for name, text in self.changes.items() if not name.startswith(("log.", "note"))]
        changed = "; ".join(shown) or "no setting has changed"
        return f"Branching from step {self.step} of {self._parent.workdir}: {changed}."

    def _with_kl_coef(self, path: Any, leaf: jax.Array) -> jax.Array:
        return leaf * 0 + self._config.kl.coef if sharding.path_name(path).endswith("kl_coef") else leaf

    def _refuse(self, found: list[str]) -> None:
        if found:
            raise UserError(
                f"This run cannot go on from step {self.step} of {self._parent.workdir}: {'; '.join(found)}. "
                f"{checkpoints.describe(self._folder)} To start afresh from its weights, give its export "
                "as model.name."
            )


def default_workdir(parent: Parent, config: ConfigDict) -> Path:
    """The same command finds its branch again, even if the parent has a newer checkpoint by then."""
    origin = "branch" if parent.step is None else f"from-{parent.step}"
    return Path("runs") / f"{parent.name}-{origin}-{record.identity(config)}"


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
    if parent := pending(parent, workdir.path, earlier, step):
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
