"""Compiles a run's programs on background threads, side by side and ahead of their first call.

Only XLA's work moves to those threads. Tracing stays on the calling thread, because it runs the user's code
and reads JAX's mesh and config, which are thread-local.
"""

import contextlib
import ctypes
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent import futures
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, Sharding

from rlhf_jax.parallel import sharding
from rlhf_jax.status import status

T = TypeVar("T")
PyTree = Any  # a tree of arrays or of their shapes
Handler = Callable[..., PyTree]  # called as `handler(phase, jitted, *args, **keywords)`
_PROGRAMS = {"load": "the initial state", "send": "a copy", "sample": "the sampler", "update": "the update"}
_WAITING = "/rlhf_jax/compile_wait_duration"
_EVENTS = (
    "/jax/core/compile/jaxpr_to_mlir_module_duration",
    "/jax/core/compile/backend_compile_duration",  # includes loading a program from the cache
    _WAITING,
)

_threads = futures.ThreadPoolExecutor(thread_name_prefix="compile")
_unfinished: set[futures.Future] = set()


@dataclass
class _Compilation:
    future: futures.Future | None  # None once a call has waited for it
    # For each array argument, its sharding if it was compiled from a `ShapeDtypeStruct`, or else None.
    shardings: list[Sharding | None]


class Compiler:
    """Runs jitted functions, and compiles each in the background when it first gets new argument shapes."""

    def __init__(self) -> None:
        self._compilations: dict[Hashable, _Compilation] = {}
        self._handler: Handler = self._run

    def call(self, phase: str, jitted: jax.stages.Wrapped, *args: PyTree, **keywords: PyTree) -> PyTree:
        return self._handler(phase, jitted, *args, **keywords)

    @contextlib.contextmanager
    def dry_run(self, handler: Handler | None = None) -> Iterator[None]:
        """Within this context, calls accept shapes in place of arrays, run nothing, and return shapes.

        By default, each call starts a compilation, which a later call with real arrays uses.
        """
        self._handler = handler or self._start
        try:
            yield
        finally:
            self._handler = self._run

    def _start(self, phase: str, jitted: jax.stages.Wrapped, *args: PyTree, **keywords: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten((args, keywords))
        with _compiling(phase):
            traced = with_stack_room(jitted.trace, *args, **keywords)
            if (key := _key(jitted, leaves, structure)) not in self._compilations:
                shardings = [x.sharding if isinstance(x, jax.ShapeDtypeStruct) else None for x in leaves]
                future = _threads.submit(_compile, with_stack_room(traced.lower))
                _unfinished.add(future)
                future.add_done_callback(_unfinished.discard)
                self._compilations[key] = _Compilation(future, shardings)
        return jax.tree.map(sharded_by_rows, traced.out_info)

    def _run(self, phase: str, jitted: jax.stages.Wrapped, *args: PyTree, **keywords: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten((args, keywords))
        if jax.config.values["jax_disable_jit"] or any(isinstance(x, jax.core.Tracer) for x in leaves):
            return jitted(*args, **keywords)
        if (key := _key(jitted, leaves, structure)) not in self._compilations:
            self._start(phase, jitted, *args, **keywords)
        compilation = self._compilations[key]
        if compilation.future:
            started = time.perf_counter()
            with _compiling(phase):
                futures.wait([compilation.future])
            jax.monitoring.record_event_duration_secs(_WAITING, time.perf_counter() - started)
            compilation.future = None
        # JAX finds the compiled program in its in-memory cache if the shardings are those that it was
        # compiled for. If compiling failed, JAX tries again, and raises the error here.
        args, keywords = jax.tree.unflatten(structure, map(_resharded, leaves, compilation.shardings))
        return jitted(*args, **keywords)


def with_stack_room(fn: Callable[..., T], /, *args: object, **keywords: object) -> T:
    """Calls `fn` with room for deep recursion, which makes JAX trace and lower faster.

    CPython keeps frames in blocks of 16 KB, and maps or unmaps one whenever the stack crosses a block's end.
    This function's frame is declared just over 256 KB, so it gets a block of 512 KB whose rest `fn` can use.
    """
    return fn(*args, **keywords)


with_stack_room.__code__ = with_stack_room.__code__.replace(co_stacksize=2**15)


def _key(jitted: jax.stages.Wrapped, leaves: list, structure: Hashable) -> tuple:
    shapes = tuple(getattr(x, "shape", x if callable(x) else None) for x in leaves)
    return jitted, structure, shapes, jax.sharding.get_mesh()


def _compiling(phase: str) -> contextlib.AbstractContextManager:
    return status(f"Compiling {_PROGRAMS.get(phase, 'the forward pass')}")


def _compile(lowered: jax.stages.Lowered) -> None:
    started = time.perf_counter()
    lowered.compile()
    if time.perf_counter() - started > 1:
        return_free_memory()


def sharded_by_rows(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Gives a program's output the sharding with which the next program will receive it.

    XLA's own choice is known only after compiling, and waiting for it would compile one program at a time.
    """
    if x.sharding or (mesh := jax.sharding.get_mesh()).empty:
        return x
    return x.update(sharding=NamedSharding(mesh, sharding.fit(x.shape, [sharding.ROWS])))


def _resharded(x: PyTree, wanted: Sharding | None) -> PyTree:
    return x if wanted is None or getattr(x, "sharding", None) == wanted else jax.device_put(x, wanted)


def is_compiling() -> bool:
    """Returns True while a program compiles in the background. Python would wait for it at exit."""
    return bool(_unfinished)


@contextlib.contextmanager
def compile_times() -> Iterator[list[float]]:
    """Yields a list of the seconds that this thread spends on each compilation, or on waiting for one."""
    seconds: list[float] = []
    thread = threading.get_ident()

    def on_event(event: str, duration_secs: float, **_: object) -> None:
        if event in _EVENTS and threading.get_ident() == thread:
            seconds.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(on_event)
    try:
        yield seconds
    finally:
        jax.monitoring.unregister_event_duration_listener(on_event)


def return_free_memory() -> None:
    """Returns freed heap memory to the OS. glibc would keep about 0.5 GB after compiling a deep model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
