"""Runs a user's reward function: awaits it if it is async, and names it if it is slow."""

import asyncio
import contextlib
import functools
import inspect
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from rlhf_jax.arrays import hosts

SLOW = 30.0  # seconds
NOT_IN_TRL = ("continuations", "_transcripts")  # only a function that names them gets these
_longest: dict[str, float] = {}  # each function's longest call so far
log = logging.getLogger("rlhf_jax")


def invoke(fn: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """Calls `fn` with those of the keywords that it takes."""
    parameters = inspect.signature(fn).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    keywords = {k: x for k, x in keywords.items() if k in parameters or (takes_any and k not in NOT_IN_TRL)}
    with hosts.alone():  # each host scores its own rows, so a reward model is loaded on each
        result = fn(**keywords)
    return resolved(result)


@contextlib.contextmanager
def watched(name: str, where: str) -> Iterator[None]:
    """Warns once a call has taken `SLOW` seconds, and three times as long as any earlier one."""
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
    """What a function returned, awaited if the function is async."""
    if not inspect.iscoroutine(result):
        return result
    future = asyncio.run_coroutine_threadsafe(result, _event_loop())
    try:
        return future.result(timeout)
    finally:
        future.cancel()  # after Ctrl-C or the timeout


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, as a semaphore or an HTTP client is tied to the first loop that it meets.

    It has its own thread, because a notebook's thread already runs a loop.
    """
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # the caller gets it through the future
                loop.run_forever()

    threading.Thread(target=serve, name="rewards", daemon=True).start()
    return loop
