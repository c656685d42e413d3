"""Lets any part of the library tell the user what it is waiting for, without knowing about the terminal."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

Reporter = Callable[[str], contextlib.AbstractContextManager]
_reporter: ContextVar[Reporter] = ContextVar("reporter", default=contextlib.nullcontext)


def status(activity: str) -> contextlib.AbstractContextManager:
    """Returns a context for work that may be slow. `activity` names it, as in "Loading the weights"."""
    return _reporter.get()(activity)


@contextlib.contextmanager
def reporting_to(reporter: Reporter) -> Iterator[None]:
    """Within this context, `status(activity)` is `reporter(activity)`."""
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)
