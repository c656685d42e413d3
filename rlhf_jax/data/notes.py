"""Notes on data that is read but not used as its author may expect. Each becomes one warning."""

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
    """A note on a row that would most likely be trained wrongly. Such a row is refused in a data set."""


def note(text: str) -> None:
    """`text` should be the same for every row with the same cause."""
    _listener.get()(text)


@contextlib.contextmanager
def sent_to(listener: Callable[[str], object]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
