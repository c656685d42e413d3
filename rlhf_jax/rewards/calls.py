"""Calls a user's reward function, awaits it if it is async, and warns if it is slow."""

import asyncio
import contextlib
import functools
import inspect
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from rlhf_jax.parallel import hosts

SLOW = 30.0  # seconds
NOT_IN_TRL = ("continuations", "_transcripts")  # passed only to functions that declare them by name
_longest: dict[str, float] = {}  # each function's longest call so far
log = logging.getLogger("rlhf_jax")


def invoke(fn: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """Calls `fn` with the keywords that it accepts."""
    parameters = inspect.signature(fn).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    keywords = {k: x for k, x in keywords.items() if k in parameters or (takes_any and k not in NOT_IN_TRL)}
    with hosts.local_mesh():  # each host scores its own rows, so a reward model is loaded on each
        result = fn(**keywords)
    return resolved(result)


@contextlib.contextmanager
def watched(name: str, where: str) -> Iterator[None]:
    """Warns once a call has run for both `SLOW` seconds and three times the longest earlier call."""
    started, seconds = time.monotonic(), max(SLOW, 3 * _longest.get(name, 0))
    message = f"Reward `{name}` has not returned after {seconds:.0f} s, on the batch that starts at {where}."
    timer = threading.Timer(seconds, log.warning, [message], {"extra": {"kind": message}})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
    _longest[name] = max(time.monotonic() - started, _longest.get(name, 0))


def resolved(result: Any, timeout: float | None = None) -> Any:
    """Returns `result`, awaiting it first if it is a coroutine."""
    if not inspect.iscoroutine(result):
        return result
    future = asyncio.run_coroutine_threadsafe(result, _event_loop())
    try:
        return future.result(timeout)
    finally:
        future.cancel()  # after Ctrl-C or the timeout


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the process-wide event loop, as semaphores and HTTP clients bind to the first loop they use.

    The loop runs on a separate thread, because a notebook's main thread already runs one.
    """
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # the caller gets it through the future
                loop.run_forever()

    threading.Thread(target=serve, name="rewards", daemon=True).start()
    return loop
