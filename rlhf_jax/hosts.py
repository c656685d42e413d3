"""Several processes in one run. With one process, nothing here does anything.

Python objects and NumPy arrays with a row for each prompt hold only this host's rows. JAX arrays hold those
of all hosts. `spread` and `own` go between the two. Every host must call these functions in the same order.
"""

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from rlhf_jax import sharding
from rlhf_jax.errors import UserError

T = TypeVar("T")
PATIENCE = 60  # seconds that a process which has ended waits for the others


def in_cluster(environment: Mapping[str, str]) -> bool:
    """Whether Slurm or a TPU pod started this process as one of several."""
    tasks = environment.get("SLURM_STEP_NUM_TASKS", "")  # unset in a batch script outside `srun`
    workers = environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES", "")
    slices = environment.get("MEGASCALE_NUM_SLICES", "")
    return "," in workers or any(count.isdecimal() and int(count) > 1 for count in (tasks, slices))


def connect(coordinator: str | None = None, count: int | None = None, index: int | None = None) -> None:
    """Joins the other processes, before JAX first looks at its devices.

    `coordinator` is HOST:PORT, or "auto" to have JAX find it. "none" stays alone, as None does
    outside a cluster.
    """
    if jax.distributed.is_initialized():
        return
    explicit = coordinator not in (None, "auto", "none")
    if (count is not None, index is not None) != (explicit, explicit):
        raise UserError("--coordinator=HOST:PORT, --processes and --process_id go together.")
    if count is not None and index is not None and not 0 <= index < count:
        raise UserError(f"--process_id is {index}, but must be from 0 to --processes - 1 = {count - 1}.")
    if explicit and not str(coordinator).rpartition(":")[2].isdecimal():
        raise UserError(f"--coordinator is {coordinator!r}. Give HOST:PORT, or `auto`.")
    try:
        if explicit:
            local = str(coordinator).startswith(("127.", "localhost:"))  # then nothing outside may connect
            jax.distributed.initialize(
                coordinator,
                count,
                index,
                cluster_detection_method="deactivate",
                coordinator_bind_address=coordinator if local else None,
                shutdown_timeout_seconds=PATIENCE,
            )
        elif coordinator == "auto" or (coordinator is None and in_cluster(os.environ)):
            jax.distributed.initialize(
                local_device_ids=_own_gpus(os.environ), shutdown_timeout_seconds=PATIENCE
            )
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"The processes could not be joined ({str(error).splitlines()[0]}). Give "
            "--coordinator=HOST:PORT, --processes and --process_id, or --coordinator=none to run alone."
        ) from None


def _own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Under Slurm JAX gives each task one GPU, which would leave the others idle if a node has one task."""
    tasks, nodes, gpus = map(
        environment.get, ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES", "CUDA_VISIBLE_DEVICES")
    )
    return list(range(gpus.count(",") + 1)) if gpus and tasks and tasks == nodes else None


def leads() -> bool:
    """Whether this is the one host that prints and writes files."""
    return jax.process_index() == 0


def share(rows: Sequence[T]) -> Sequence[T]:
    """This host's part of a batch whose size is a multiple of the number of hosts."""
    size = len(rows) // jax.process_count()
    return rows[size * jax.process_index() :][:size]


def gather(value: T) -> list[T]:
    """Every host's value, in their order."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(data.size)).max())
    room = max(1 << longest.bit_length(), 1024)  # few sizes, as each is compiled
    padded = multihost_utils.process_allgather(np.pad(data, (0, room - data.size)))
    return [pickle.loads(row.tobytes()) for row in padded]  # a pickle marks its own end


def spread(tree: T) -> T:
    """From this host's rows to those of all hosts."""
    if jax.process_count() == 1:
        return tree
    return jax.tree.map(lambda *parts: np.concatenate(parts), *gather(jax.device_get(tree)))


def fetch(tree: Any) -> Any:
    """Whole arrays on every host."""

    def whole(x: Any) -> Any:
        apart = isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated)
        return multihost_utils.process_allgather(x, tiled=True) if apart else x

    return jax.device_get(jax.tree.map(whole, tree))


def own(tree: Any) -> Any:
    """From the rows of all hosts to this one's, as NumPy arrays."""
    return jax.tree.map(share, fetch(tree))


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Around work that may fail on one host alone. Then it fails on all, and none waits for ever."""
    try:
        yield
    except Exception as error:
        gather(f"On host {jax.process_index()}: {error}")
        raise
    if failures := [message for message in gather("") if message]:
        raise UserError(failures[0])


def by_leader(fn: Callable[[], T]) -> T:
    """Runs `fn` on one host, and gives all of them its result."""
    with together():
        result: Any = fn() if leads() else None
    return gather(result)[0]


def alone() -> contextlib.AbstractContextManager:
    """Inside, JAX computes on this host's devices only, so that each host may do other work."""
    if jax.process_count() == 1:
        return contextlib.nullcontext()
    return jax.set_mesh(sharding.mesh_of(jax.local_devices()))
