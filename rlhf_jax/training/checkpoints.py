"""Asynchronous Orbax checkpoints. A save becomes visible by an atomic rename, so a kill loses only itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from rlhf_jax import sharding
from rlhf_jax.errors import UserError
from rlhf_jax.method import Best, State


def latest_step(folder: Path) -> int | None:
    """The newest finished checkpoint; an unfinished one still has a suffix to its name."""
    return max((int(path.name) for path in folder.glob("*") if path.name.isdecimal()), default=None)


def best_step(folder: Path, latest: int) -> int:
    """The step that the checkpoint `latest` holds to be the best; 0 if its run selects none."""
    return int(restore(folder, latest, {"best": jax.eval_shape(Best.none)})["best"].step)


class Checkpoints:
    """Keeps the newest few, and the best."""

    def __init__(self, folder: Path, keep: int) -> None:
        import orbax.checkpoint as ocp

        self._args, self._keep, self._best = ocp.args, keep, 0
        options = ocp.CheckpointManagerOptions(preservation_policy=self, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def save(self, state: State) -> None:
        """Returns once the state is on the host, and writes it in the background."""
        step, self._best = int(state.step), int(state.best.step)
        if step != self._manager.latest_step():
            self._manager.save(step, args=self._args.StandardSave(state), force=True)

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Orbax asks this at each save, and deletes the others once the save has finished."""
        kept = {self._best, *sorted(info.step for info in checkpoints)[-self._keep :]}
        return [info.step in kept for info in checkpoints]

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *_: Any) -> None:
        self._manager.wait_until_finished()
        self._manager.close()


def restore(folder: Path, step: int, like: Any) -> Any:
    """The parts of a checkpoint that the tree `like` has, placed on the current mesh. It writes nothing."""
    import orbax.checkpoint as ocp

    target = jax.tree.map(
        lambda x, place: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place),
        like,
        sharding.tree_shardings(like),
    )
    how = ocp.checkpoint_utils.construct_restore_args(target)
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            request = ocp.args.PyTreeRestore(
                target, restore_args=how, partial_restore=not isinstance(like, State)
            )
            return checkpointer.restore(folder.resolve() / str(step) / "default", args=request)
    except Exception as error:  # Orbax and TensorStore raise many kinds, a bare Exception among them
        raise UserError(
            f"The checkpoint {folder / str(step)} cannot be read ({str(error).splitlines()[0][:300]}). "
            "If it is damaged, move it away to use the one before."
        ) from error
