"""Asynchronous Orbax checkpoints. Each appears only once complete, so a crash cannot leave a partial one."""

import contextlib
import functools
import gc
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from rlhf_jax.core.loss_scaling import LossScale
from rlhf_jax.core.roles import TARGET
from rlhf_jax.core.update import Best, State, optimized
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.status import status
from rlhf_jax.workdir.folders import UNWRITABLE, AnyPath, as_epath, is_remote, unwritable

StateParts = Any  # a `State`, or a dict with some of its fields
T = TypeVar("T")


def steps(folder: AnyPath) -> list[int]:
    """Lists the steps of finished checkpoints.

    An unfinished checkpoint's folder has a temporary suffix or, in a bucket, lacks Orbax's commit file.
    """
    if is_remote(folder):
        import orbax.checkpoint as ocp

        return sorted(ocp.utils.checkpoint_steps(folder)) if folder.exists() else []
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def latest_step(folder: AnyPath) -> int | None:
    return max(steps(folder), default=None)


def kept_step(workdir: AnyPath, step: int | None) -> int:
    """Returns `step`, or the newest step if it is None. Raises if the run has no such checkpoint."""
    if not (kept := steps(workdir / "checkpoints")):
        raise UserError(f"{workdir} holds no checkpoint.")
    if step is not None and step not in kept:
        raise UserError(
            f"{workdir} has no checkpoint of step {step}. {describe(workdir / 'checkpoints')} "
            "train.checkpoint_every and train.keep_checkpoints set which ones a run keeps."
        )
    return kept[-1] if step is None else step


def describe(folder: AnyPath) -> str:
    return f"The steps that exist are: {', '.join(map(str, steps(folder)))}."


def best_step(folder: AnyPath, latest: int) -> int:
    """Returns the step with the best validation score up to checkpoint `latest`, or 0 if there is none."""
    return int(restore(folder, latest, {"best": jax.eval_shape(Best.none)})["best"].step)


class Checkpoints:
    """A context manager that saves checkpoints and deletes old ones.

    It keeps the newest `keep` checkpoints, the best one, and the steps in `protected`. An old checkpoint is
    deleted only after the newest has been read back successfully, and never if the user has added a file to
    its folder.
    """

    def __init__(self, folder: AnyPath, keep: int, protected: Collection[int] = ()) -> None:
        self._folder, self._keep, self._protected = folder, keep, protected
        self._unverified: int | None = None
        self._stack = contextlib.ExitStack()

    def save(self, state: State) -> None:
        """Copies the state to the host and returns, while the checkpoint is written in the background."""
        import orbax.checkpoint as ocp

        with self._named_errors():
            self._settle()
            if (step := int(state.step)) != self._manager.latest_step():
                self._manager.save(step, args=ocp.args.StandardSave(_fields(state)), force=True)
                self._unverified = step

    def check(self) -> None:
        """Raises if the background save has failed, so that the failure is noticed before the next save."""
        with self._named_errors():
            self._manager.check_for_errors()

    def _settle(self) -> None:
        """Waits for the last save, checks that it is readable, and deletes surplus old checkpoints."""
        step, self._unverified = self._unverified, None
        self._manager.wait_until_finished()
        if step is None:
            return
        kept = {best_step(self._folder, step), *self._protected}
        for old in sorted(self._manager.all_steps())[: -self._keep]:
            if old not in kept and not hosts.on_main(functools.partial(self._has_additions, old, step)):
                self._manager.delete(old)

    def _has_additions(self, old: int, newest: int) -> bool:
        """Whether the user has added files to checkpoint `old`, judging by files that `newest` lacks."""

        def names(step: int) -> set[str]:
            folder = self._folder / str(step)
            parts = [x for x in (folder, folder / "default") if x.exists()]
            return {x.name for part in parts for x in part.iterdir() if not x.name.startswith("ocdbt.")}

        return bool(names(old) - names(newest))

    def __enter__(self) -> "Checkpoints":
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(cleanup_tmp_directories=True)
        with self._named_errors():
            self._manager = ocp.CheckpointManager(_absolute(self._folder), options=options)
        self._stack.enter_context(_quietly())
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # After an error, skip verifying the last checkpoint, which needs hosts that may have exited.
        if failure and jax.process_count() > 1:
            self._unverified = None
        with self._stack, self._named_errors(), contextlib.closing(self._manager):
            self._settle()

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many types, including plain Exception
            cause = _cause(error)
            if cause in map(os.strerror, UNWRITABLE):
                raise unwritable(self._folder, cause) from error
            message = f"Saving to {self._folder} failed ({cause}). The earlier checkpoints are intact."
            raise UserError(message) from error


def _fields(state: State) -> dict[str, object]:
    """Returns the state as a checkpoint holds it. The optional fields are left out if they are None."""
    return {name: x for name, x in vars(state).items() if x is not None}


def restore(folder: AnyPath, step: int, like: StateParts) -> StateParts:
    """Loads the parts of a checkpoint that match the tree `like` onto the current mesh."""
    stored = _stored_shapes(folder, step)
    load = _restore_old_nlpo if any(name.startswith("carry/ppo/") for name in stored) else _restore
    if not isinstance(like, State):
        return load(folder, step, like, partial=True)
    # With model.dtype="auto", a run may move between cards that need float16 and cards that do not.
    stored_scale = jax.eval_shape(LossScale.initial) if "loss_scale/scale" in stored else None
    history = jax.ShapeDtypeStruct(stored["history"], np.uint32) if "history" in stored else None
    copies: dict[int, Params] = {}
    for _, index, network, *_ in (name.split("/") for name in stored if name.startswith("in_flight/")):
        copies.setdefault(int(index), {})[network] = like.trained[network]
    in_flight = tuple(copies[index] for index in sorted(copies))
    as_stored = like.replace(loss_scale=stored_scale, history=history, in_flight=in_flight or None)
    state = State(**load(folder, step, _fields(as_stored), partial=False))
    loss_scale = like.loss_scale and (state.loss_scale or sharding.create(LossScale.initial))
    return state.replace(loss_scale=loss_scale)


def _restore_old_nlpo(folder: AnyPath, step: int, like: Params, partial: bool) -> Params:
    """Versions up to 0.2 stored NLPO's lagged copy of the policy in `State.carry`, not in `State.trained`."""
    parts = dict(like)
    carry = {"ppo": parts.pop("carry")} if "carry" in parts else {}
    if TARGET in parts.get("trained", ()):
        carry["lagged"], parts["trained"] = parts["trained"][TARGET], optimized(parts["trained"])
    parts = _restore(folder, step, parts | ({"carry": carry} if carry else {}), partial=True)
    carry = parts.pop("carry", {})
    if "lagged" in carry:
        parts["trained"][TARGET] = carry["lagged"]
    return parts if partial else parts | {"carry": carry["ppo"]}


def _restore(folder: AnyPath, step: int, like: Params, partial: bool) -> Params:
    import orbax.checkpoint as ocp

    target = sharding.abstract(like)
    how = ocp.checkpoint_utils.construct_restore_args(target)
    request = ocp.args.PyTreeRestore(target, restore_args=how, partial_restore=partial)
    with status("Reading a checkpoint"):
        return _read(folder, step, lambda checkpointer, path: checkpointer.restore(path, args=request))


def shapes(folder: AnyPath, step: int) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each array in a checkpoint, keyed by its path in the restored training state."""
    return {
        name.replace("carry/ppo/", "carry/").replace("carry/lagged/", f"trained/{TARGET}/"): shape
        for name, shape in _stored_shapes(folder, step).items()
    }


def _stored_shapes(folder: AnyPath, step: int) -> dict[str, tuple[int, ...]]:
    metadata = _read(folder, step, lambda checkpointer, path: checkpointer.metadata(path).item_metadata)
    if metadata is None:
        raise _unreadable(folder, step, "its index is missing or damaged")
    return {sharding.path_name(path): tuple(x.shape) for path, x in jax.tree.leaves_with_path(metadata.tree)}


def _read(folder: AnyPath, step: int, read: Callable[[Any, AnyPath], T]) -> T:
    """Returns `read(checkpointer, path)`, and raises a UserError if the checkpoint cannot be read."""
    import orbax.checkpoint as ocp

    with _quietly():
        try:
            path = _absolute(folder) / str(step) / "default"
            if not is_remote(path):
                hosts.on_main(functools.partial(_restore_index, path))
            with ocp.PyTreeCheckpointer() as checkpointer:
                return read(checkpointer, path)
        except Exception as error:
            cause = _cause(error)
        gc.collect()  # the other failed reads log errors when freed, so free them while logs are muted
    raise _unreadable(folder, step, cause)


def _unreadable(folder: AnyPath, step: int, cause: str) -> UserError:
    return UserError(
        f"The checkpoint {folder / str(step)} cannot be read ({cause}). "
        "If it is damaged, move it away to use the previous one."
    )


def weights(folder: AnyPath, step: int, like: Params) -> Params:
    """Loads a checkpoint's trained weights. `like` gives their tree structure and shapes."""
    trained = restore(folder, step, {"trained": like})["trained"]
    if is_incomplete(trained.get(TARGET, {})):
        raise UserError(
            f"The checkpoint {folder / str(step)} has no lagged copy of the policy, which these settings "
            "sample with. Give the algorithm and the settings that it was trained with."
        )
    return trained


def is_incomplete(restored: Params) -> bool:
    """Returns True if some restored arrays were missing from the checkpoint.

    Orbax returns a `ShapeDtypeStruct` in place of each missing array.
    """
    return any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(restored))


def _restore_index(path: AnyPath) -> None:
    """Rebuilds a missing OCDBT manifest. Old versions wrote none if the checkpoint's path contained `[`."""
    import tensorstore as ts

    parts = sorted(path.glob("ocdbt.process_*"))
    if not parts or (path / "manifest.ocdbt").exists():
        return

    context = ts.Context()  # TensorStore can merge stores only if they share a context

    def store(folder: AnyPath) -> ts.KvStore:
        spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}
        return ts.KvStore.open(spec, context=context).result()

    with ts.Transaction(atomic=True) as transaction:
        merged = store(path).with_transaction(transaction)
        for part in parts:
            store(part).experimental_copy_range_to(merged).result()


def _absolute(folder: AnyPath) -> AnyPath:
    # `resolve` would turn a bucket's URL into a local path.
    return as_epath(folder if is_remote(folder) else folder.resolve())


def _cause(error: BaseException) -> str:
    """Returns a short message for an error's root cause. Extracts any OS error from TensorStore's text."""
    while error.__cause__:
        error = error.__cause__
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    if code := re.search(r"os_error_code='(\d+)'|OS error (\d+)", text):
        return os.strerror(int(code[1] or code[2]))
    return re.split(r"\n| \[[a-z]", text)[0].rpartition('": ')[2][:200]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Mutes the tracebacks that Orbax logs for each array after a failure. The error is still raised."""

    def hide(_: logging.LogRecord) -> bool:
        return False

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("absl", "asyncio")):
            logger.addFilter(hide)
            stack.callback(logger.removeFilter, hide)
        yield
