"""The set-up that all modes share: the device mesh, compilation cache, terminal output and signals."""

import contextlib
import gc
import logging
import math
import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

import jax
from jax.experimental.compilation_cache import compilation_cache
from ml_collections import ConfigDict

from rlhf_jax import hooks
from rlhf_jax.config import record
from rlhf_jax.config.checks import check, without_effect
from rlhf_jax.config.fields import field_objects
from rlhf_jax.credentials import redact
from rlhf_jax.data.cache import cache_folder
from rlhf_jax.errors import UserError
from rlhf_jax.models.matmul import precision
from rlhf_jax.parallel import hosts, sharding, transfer
from rlhf_jax.parallel.compiler import is_compiling, return_free_memory
from rlhf_jax.parallel.determinism import deterministic_ops
from rlhf_jax.status import reporting_to
from rlhf_jax.tools.memory import Memory
from rlhf_jax.workdir.folders import AnyPath, is_remote
from rlhf_jax.workdir.logs import Display

_SHOW_CURSOR = "\x1b[?25h"  # the terminal code that restores the cursor, which the progress bar hides

log = logging.getLogger("rlhf_jax")


@contextlib.contextmanager
def session(config: ConfigDict, *, training: bool = True, runs_code: bool = True) -> Iterator[Display]:
    """Checks the config, sets the device mesh, and yields a `Display`.

    Adds advice to out-of-memory errors. `runs_code` says that the user's functions will be called. The config
    must then hold their real credentials, not the `[hidden]` that `config.json` saves.
    """
    if runs_code:
        record.require_credentials(config)
    check(config, training=training)
    _check_hosts(config, training)
    gc.collect()  # frees an earlier run's weights, which JAX may hold in reference cycles
    display = Display(quiet=config.log.quiet or not hosts.is_main())
    try:
        with (
            use_mesh(config, training=training),
            precision(config.model.matmul_precision),
            deterministic_ops(config.train.deterministic),
            display.showing_warnings(),
        ):
            _set_up_compilation_cache()
            for message in without_effect(config) if training else ():
                log.warning(message, extra={"kind": message})
            with hooks.importing_once(), safe_interrupts(), reporting_to(display.status):
                yield display
        return_free_memory()
    except Exception as error:
        if isinstance(error, UserError):
            error.args = (redact(str(error)),)
        if not (match := re.search(r"Out of memory.*|RESOURCE_EXHAUSTED.*(?i:memory|allocat).*", str(error))):
            raise
        raise UserError(
            f"The device ran out of memory ({match[0][:200]}). {_ways_to_save_memory(config)}"
        ) from error


def use_mesh(config: ConfigDict, *, training: bool = False) -> jax.set_mesh:
    """Makes the config's mesh current. Within a `session`, it lasts until the session ends.

    It leaves out any devices that are the sampler's own, in training or if the mesh suits only the others.
    """
    count = config.rollout.devices
    if not (training and count):
        try:
            return jax.set_mesh(sharding.make_mesh(**config.mesh))
        except UserError:
            if not 0 < count < jax.device_count():
                raise
    devices, _ = transfer.split_devices(jax.devices(), count, jax.process_count())
    shape = transfer.training_shape(jax.device_count(), count, jax.process_count(), config.mesh)
    return jax.set_mesh(sharding.mesh_of(devices[: math.prod(shape)], shape))


def sets_mesh(config: ConfigDict) -> bool:
    """Returns True if the user or a recipe has set any field of the mesh."""
    return any(field.is_set for field in field_objects(config.mesh).values())


def shard_if_needed(config: ConfigDict, memory: Memory, *, trains: bool) -> bool:
    """Changes the default mesh, and returns True, if a copy of the weights on every device would not fit.

    The new default shards the weights over all devices. `config.json` saves it like any other default, so the
    run keeps it when it resumes or exports.
    """
    replicates = sharding.axis_size("data") > 1 and not sets_mesh(config)
    if not (replicates and memory.overflows(trains=trains)):
        return False
    field_objects(config.mesh)["fsdp"].recorded = (None,)
    return True


def _set_up_compilation_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
    # By default JAX caches only programs that are slow to compile. Cache the many small ones too.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache")  # the cache is optional
    if jax.process_count() > 1:
        _cache_only_if_shared()


def _cache_only_if_shared() -> None:
    """Disables the compilation cache unless all hosts share it.

    XLA divides GPU autotuning among the hosts. If only one host found a program in its cache, that host would
    skip its part of the autotuning, and the others would wait for it forever.
    """

    def enable(on: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", on)
        compilation_cache.reset_cache()  # JAX does not read the changed flag until its cache is reset

    folder = jax.config.values["jax_compilation_cache_dir"]
    wanted = bool(folder) and jax.config.values["jax_enable_compilation_cache"]
    enable(False)  # the `all_gather` below is compiled too, and must not use the cache
    folders = hosts.all_gather(folder if wanted else "")
    remote = any(map(is_remote, folders))
    if all(folders) and (len(set(folders)) == 1 if remote else hosts.is_shared(Path(folder))):
        enable(True)
    elif wanted and hosts.is_main():
        log.warning(
            f"Compiled programs are not cached, as the hosts do not all share and use {folder}. "
            "Set JAX_COMPILATION_CACHE_DIR to a shared folder or a bucket."
        )


def _ways_to_save_memory(config: ConfigDict) -> str:
    train = config.train
    is_untried = {
        "model.remat": not config.model.remat,
        "model.dtype = 'auto'": config.model.dtype == "float32",
        "mesh.fsdp = None": config.mesh.fsdp == 1 and jax.device_count() > 1,
        "model.lora_rank": not (config.model.lora_rank or config.model.adapter_width),
        "model.quantize": not config.model.quantize,
    }
    if config.model.module is not None:  # the fields of `model` do not apply to a Flax module
        is_untried = {name: x for name, x in is_untried.items() if not name.startswith("model.")}
    others = ", ".join(name for name, untried in is_untried.items() if untried)
    return (
        f"Lower train.microbatch_size (now {train.microbatch_size or 'chosen; see config.json'}), "
        f"train.rollout_microbatch_size ({train.rollout_microbatch_size or 'chosen'}) or train.logits_chunk "
        f"({train.logits_chunk}), which change no result{f', or set {others}' if others else ''}. "
        "--mode=plan shows the chosen sizes, and what uses the memory."
    )


def _check_hosts(config: ConfigDict, training: bool) -> None:
    if (count := jax.process_count()) == 1:
        return
    if config.train.experience_maker is not None:
        raise UserError(
            f"An experience maker of your own runs on one host only. To run alone, {hosts.HOW_TO_RUN_ALONE}."
        )
    for name in ["train.batch_size"] + (["pretraining.batch_size"] if config.pretraining.data else []):
        if training and config[name] % count:
            raise UserError(f"{name} is {config[name]}, but must be a multiple of the {count} hosts.")


# Handling Ctrl-C and SIGTERM

_terminated: list[str] = []  # the previous run's workdir, if SIGTERM stopped that run


def exit_if_terminated(workdir: AnyPath | None) -> None:
    """Exits if SIGTERM stopped the previous run in this process, so that a script looping over runs ends.

    There is no exit if `workdir` is that run's own, as the caller is then resuming it on purpose.
    """
    if _terminated and _terminated.pop() != str(workdir):
        raise SystemExit(128 + signal.SIGTERM)


def note_terminated(workdir: AnyPath | None) -> None:
    _terminated[:] = [str(workdir)]


def exit_if_compiling(status: int) -> None:
    """Ends the process at once if Python would otherwise wait for a background compilation to finish."""
    # After an error, several hosts exit in the usual way, so that each has time to print its message.
    if is_compiling() and (status > 128 or jax.process_count() == 1):
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        os._exit(status)


@contextlib.contextmanager
def safe_interrupts(*, may_exit: bool = False) -> Iterator[None]:
    """Makes Ctrl-C safe during XLA compilation.

    Raising KeyboardInterrupt there would free memory that XLA's thread still uses. With `may_exit`, the
    process instead exits at once, as if killed. Otherwise the interrupt is delayed until compilation ends.
    """
    retries: list[threading.Timer] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        while retries:
            retries.pop().cancel()
        if not (frame and frame.f_code.co_name.startswith("backend_compile")):
            raise KeyboardInterrupt
        if may_exit:
            with contextlib.suppress(OSError, RuntimeError):
                print(_SHOW_CURSOR if sys.stdout.isatty() else "", end="", flush=True)
            os._exit(128 + number)
        retries.append(threading.Timer(0.05, signal.raise_signal, [number]))
        retries[-1].start()

    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with contextlib.ExitStack() as stack:
        if is_default and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
        yield
        if retries:  # the `with` block ended before a delayed Ctrl-C was delivered
            interrupt(signal.SIGINT, None)


class Stop:
    """Turns SIGINT, SIGTERM and the time limit into a request to stop at the next safe point.

    Inside the `with` block, the first signal only sets `reason`, and a second one has its usual effect.
    Reading `signal` or `reason` is a collective operation, so that all hosts stop at the same step.
    """

    def __init__(self, time_limit: float | None = None) -> None:
        self._deadline = None if time_limit is None else time.monotonic() + time_limit
        self._signal: str | None = None
        # Each signal's original handler, to restore on exit.
        self._previous: dict[int, Callable | int | None] = {}

    @property
    def signal(self) -> str | None:
        return next(filter(None, hosts.all_gather(self._signal)), None)

    @property
    def reason(self) -> str | None:
        """Why the run should stop: "SIGINT", "SIGTERM", "time limit", or None if it should continue."""
        late = self._deadline is not None and time.monotonic() >= self._deadline
        return self.signal or ("time limit" if any(hosts.all_gather(late)) else None)

    def __enter__(self) -> "Stop":
        # Python lets only the main thread set signal handlers.
        if threading.current_thread() is threading.main_thread():
            self._previous = {x: signal.signal(x, self._handle) for x in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        self._signal = signal.Signals(number).name
        self.__exit__()
        message = f"\n{self._signal}: stopping once this step is saved. Repeat it to stop now.\n"
        with contextlib.suppress(OSError):
            os.write(2, message.encode())  # unbuffered, as the signal may have interrupted a print
