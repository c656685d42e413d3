"""Starts a "branch": a new run that continues from a checkpoint of an earlier "parent" run."""

import os
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from rlhf_jax.config import record
from rlhf_jax.config.recipes import config_of, recorded
from rlhf_jax.config.record import Record
from rlhf_jax.core.update import Best, State
from rlhf_jax.errors import UserError
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.run import workdirs
from rlhf_jax.run.prepare import Run
from rlhf_jax.workdir import checkpoints
from rlhf_jax.workdir.folders import AnyPath, Workdir, as_path, holds_run, is_remote
from rlhf_jax.workdir.logs import read_lines, to_json, write_atomically, write_json

# Prefixes of the config fields that affect which checkpoint counts as the best.
_SELECTION = (
    *("evaluation.best_metric", "evaluation.lower_is_better", "evaluation.temperature", "evaluation.beams"),
    *("evaluation.best_of", "evaluation.pass_at", "reward.", "generation.", "user."),
)


class Parent(NamedTuple):
    """A checkpoint of an earlier run, from which a new run starts."""

    workdir: AnyPath
    step: int | None  # None means the newest checkpoint

    @classmethod
    def parse(cls, spec: str | os.PathLike) -> "Parent":
        """Parses `WORKDIR` or `WORKDIR@STEP`. The workdir's name may itself contain an @."""
        name, at, step = os.fspath(spec).rpartition("@")
        if not at or holds_run(as_path(spec)) or "/" in step.rstrip("/"):
            return cls(as_path(spec), None)
        if not step.isdecimal():
            raise UserError(f"{spec} is no run, and {step!r} is no step. Give WORKDIR or WORKDIR@STEP.")
        return cls(as_path(name), int(step))

    @classmethod
    def of_record(cls, branch: Record) -> "Parent | None":
        """Reads from a run's `config.json` which checkpoint it started from. None if it started afresh."""
        parents = branch.get("parents")
        return cls(as_path(parents[-1]["workdir"]), parents[-1]["step"]) if parents else None

    @property
    def address(self) -> str:
        return str(self.workdir if is_remote(self.workdir) else self.workdir.resolve())

    def is_parent_of(self, branch: Record) -> bool:
        """Whether the run whose `config.json` is `branch` started from this checkpoint.

        The match still holds if the checkpoint's workdir has moved.
        """
        named = Parent.of_record(branch)
        if not (named and self.step in (None, named.step) and Path(self.address).name == named.workdir.name):
            return False
        return self.address == str(named.workdir) or not holds_run(named.workdir)

    def config(self, workdir: AnyPath | None, algorithm: str | None, trust_code: bool) -> ConfigDict:
        """Returns the config of the parent run, whose checkpoint a new run starts from.

        If the new run has already begun in `workdir`, the copy of that config saved there is used.
        """
        if workdir and holds_run(workdir) and self.is_parent_of(branch := record.read(workdir)):
            return config_of(branch["parents"][-1], workdir, algorithm, trust_code)
        return recorded(self.workdir, algorithm, trust_code)

    def resolved(self) -> "Parent":
        """Replaces a step of None by the newest checkpoint's. Raises if the step has no checkpoint."""
        return self._replace(step=hosts.on_main(lambda: checkpoints.kept_step(self.workdir, self.step)))

    def branch_workdir(self, config: ConfigDict) -> Path:
        """Returns the default workdir for a new run that starts from this checkpoint.

        The name stays the same if the earlier run later saves newer checkpoints.
        """
        origin = "branch" if self.step is None else f"from-{self.step}"
        return Path("runs") / f"{Path(self.address).name}-{origin}-{record.identity(config)}"


def pending(given: Parent | None, workdir: AnyPath, earlier: Record, latest: int | None) -> Parent | None:
    """Returns the other run's checkpoint that still has to be copied into `workdir`, or else None.

    `given` is the checkpoint named by `--from`. `earlier` is the `config.json` already in `workdir`, or
    empty. `latest` is the step of the newest checkpoint in `workdir`, or None.
    """
    named = Parent.of_record(earlier)
    if given and given.address == Parent(workdir, None).address:
        raise UserError(f"A branch needs a --workdir of its own, and {workdir} is the run that it is from.")
    if latest is None:
        parent = given or named
        return parent and parent.resolved()
    if given and not given.is_parent_of(earlier):
        raise UserError(
            f"{workdir} holds another run than that branch. Choose another --workdir, or leave out --from."
        )
    # If this run was killed while copying its parent run's checkpoints, they must be copied again.
    if named and latest < (named.step or 0):
        return Parent((given or named).workdir, named.step).resolved()
    return None


class Branch:
    """Starts a new run from another run's checkpoint: checks compatibility, and restores the state."""

    def __init__(self, parent: Parent, run: Run) -> None:
        assert parent.step is not None
        self._parent, self._config, self._loop = parent, run.config, run.loop
        self._checkpoints = parent.workdir / "checkpoints"
        self.step = parent.step
        self.record = record.read(parent.workdir)
        self.changes = record.changes(self.record, run.config, run.data.given)

    @property
    def lineage(self) -> list[Record]:
        """The earlier runs that this run continues from, oldest first, in the form saved in `config.json`."""
        parent = {"workdir": self._parent.address, "step": self.step}
        parent |= {name: self.record[name] for name in ("config", "set", "directory") if name in self.record}
        return [*(x for x in self.record.get("parents", ()) if x["step"] < self.step), parent]

    def check(self, fingerprints: dict[str, str]) -> None:
        """Raises if this run's settings are incompatible with the checkpoint that it starts from."""
        if "algorithm" in self.changes:
            reasons = [self.changes["algorithm"]]
        else:
            reasons = record.network_differences(self.record, self._config, fingerprints)
        if "reference.name" not in self.changes:
            reasons += record.other_contents(self.record, fingerprints, "reference.name")
        if (self.record["config"]["optimizer"]["custom"] is None) != (self._config.optimizer.custom is None):
            reasons.append(self.changes["optimizer.custom"])
        if self._loop.steps <= self.step:
            reasons.append(f"it would have only {self._loop.steps} steps in all, so raise train.steps")
        if reasons:
            raise self._error("; ".join(reasons))

    def restore(self, shapes: State, current: Record) -> State:
        """Restores the training state from the checkpoint that this run starts from.

        The KL coefficient, the best validation score and the prompts' history are reset if this run changes
        their settings.
        """
        stored = checkpoints.shapes(self._checkpoints, self.step)
        needed = {sharding.path_name(path): x.shape for path, x in jax.tree.leaves_with_path(shapes)}
        optional = "loss_scale/", "history", "in_flight/"
        names = (name for name in stored | needed if not name.startswith(optional))
        if different := sorted(name for name in names if stored.get(name) != needed.get(name)):
            owner = "optimizer" if different[0].startswith("opt_state") else "method"
            raise self._error(f"the {owner} keeps another state (the first difference is {different[0]})")
        state = checkpoints.restore(self._checkpoints, self.step, shapes)
        if not self._config.rollout.lag:
            state = state.replace(in_flight=None)
        if "kl.coef" in self.changes or self._config.kl.controller == "fixed":
            state = state.replace(carry=jax.tree.map_with_path(self._with_kl_coef, state.carry))
        if not self._inherits_best(int(state.best.step), current):
            state = state.replace(best=sharding.create(Best.none))
        if shapes.history is None or state.history is None or not self._has_same("data.train", current):
            empty = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes.history)
            state = state.replace(history=sharding.place(empty))
        if self._loop.finished(state):
            raise self._error("its patience had run out, so raise evaluation.patience")
        return state

    def copy_into(self, workdir: Workdir, state: State) -> None:
        """Copies the parent run's logs and checkpoints into `workdir`, to make it self-contained."""
        with hosts.synchronized_errors():
            for name in ("metrics.jsonl", "samples.jsonl"):
                rows = (x for x in read_lines(self._parent.workdir / name) if x.get("step", 0) <= self.step)
                write_atomically(workdir.files / name, (to_json(row) + "\n" for row in rows))
            # Clears any summary left by an earlier attempt at this run.
            write_json(workdir.files / "summary.json", {})
            workdir.publish()
        with checkpoints.Checkpoints(workdir.checkpoints, self._config.train.keep_checkpoints) as saver:
            if 0 < (best := int(state.best.step)) < self.step:
                saver.save(checkpoints.restore(self._checkpoints, best, state))
            saver.save(state)

    def describe(self) -> str:
        changes = [text for name, text in self.changes.items() if not name.startswith(("log.", "note"))]
        listed = "; ".join(changes) or "no setting has changed"
        return f"Branching from step {self.step} of {self._parent.workdir}: {listed}."

    def _inherits_best(self, best: int, current: Record) -> bool:
        """Whether the parent run's best checkpoint exists and has a score comparable with this run's."""
        exists = best in hosts.on_main(lambda: checkpoints.steps(self._checkpoints))
        same_rows = self._has_same("data.validation", current)
        same_settings = not any(name.startswith(_SELECTION) for name in self.changes)
        return exists and same_rows and same_settings and best > workdirs.last_code_change(current)

    def _has_same(self, data: str, current: Record) -> bool:
        return self.record["fingerprints"].get(data) == current["fingerprints"][data]

    def _with_kl_coef(self, path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        return leaf * 0 + self._config.kl.coef if sharding.path_name(path).endswith("kl_coef") else leaf

    def _error(self, reason: str) -> UserError:
        return UserError(
            f"This run cannot go on from step {self.step} of {self._parent.workdir}: {reason}. "
            f"{checkpoints.describe(self._checkpoints)} To start afresh from its weights, give its export "
            "as model.name."
        )
