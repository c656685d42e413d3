"""Notes about data that is read but not used as its author may expect. Each is logged once, as a warning."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar

log = logging.getLogger("rlhf_jax")


@functools.cache
def _warn_once(text: str) -> None:
    log.warning(f"In a prompt: {text}")


_listener: ContextVar[Callable[[str], object]] = ContextVar("notes", default=_warn_once)


class Misreading(str):
    """A note that a row would probably be trained wrongly. In a data set, it becomes an error."""


def note(text: str) -> None:
    """Reports a note. Rows with the same cause should use the same `text`, so that it is logged once."""
    _listener.get()(text)


@contextlib.contextmanager
def sent_to(listener: Callable[[str], object]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
