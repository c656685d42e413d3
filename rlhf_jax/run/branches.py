"""A branch is a new run that goes on from another run's checkpoint, with other settings."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from rlhf_jax.config import record
from rlhf_jax.config.recipes import config_of, recorded
from rlhf_jax.core.loop import Loop
from rlhf_jax.core.update import Best, State
from rlhf_jax.errors import UserError
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.workdir import checkpoints
from rlhf_jax.workdir.folders import Workdir, as_path, holds_run, is_remote
from rlhf_jax.workdir.logs import read_lines, to_json, write_atomically, write_json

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
