"""Turns SIGINT, SIGTERM and a time limit into a request to stop at the next safe point."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from rlhf_jax.parallel import hosts

_terminated: list[str] = []  # the workdir of a run that SIGTERM stopped


def exit_if_terminated(workdir: Any) -> None:
    """After SIGTERM, a sweep must not start its next run. Asking for the stopped one again resumes it."""
    if _terminated and _terminated.pop() != str(workdir):
        raise SystemExit(128 + signal.SIGTERM)


def note_terminated(workdir: Any) -> None:
    _terminated[:] = [str(workdir)]


@contextlib.contextmanager
def safe_interrupts(*, may_exit: bool = False) -> Iterator[None]:
    """Keeps Ctrl-C from raising during a compilation, which would free the program under XLA's thread.

    If the process `may_exit`, it does so at once, as after a kill. Otherwise the interrupt waits for XLA.
    """
    retries: list[threading.Timer] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        while retries:
            retries.pop().cancel()
        if not (frame and frame.f_code.co_name.startswith("backend_compile")):
            raise KeyboardInterrupt
        if may_exit:
            with contextlib.suppress(OSError, RuntimeError):
                print(
                    "\x1b[?25h" if sys.stdout.isatty() else "", end="", flush=True
                )  # shows the cursor again
            os._exit(128 + number)
        retries.append(threading.Timer(0.05, signal.raise_signal, [number]))
        retries[-1].start()

    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with contextlib.ExitStack() as stack:
        if is_default and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
        yield
        if retries:  # the compilation was the last thing to do
            interrupt(signal.SIGINT, None)


class Stop:
    """Inside the `with` block the first signal only sets `reason`; a second one acts as usual.

    Reading `signal` or `reason` is a collective operation, so that all hosts stop at the same step.
    """

    def __init__(self, time_limit: float | None = None) -> None:
        self._deadline = None if time_limit is None else time.monotonic() + time_limit
        self._signal: str | None = None
        self._previous: dict[int, Any] = {}

    @property
    def signal(self) -> str | None:
        return next(filter(None, hosts.all_gather(self._signal)), None)

    @property
    def reason(self) -> str | None:
        """The signal's name, "time limit", or None."""
        late = self._deadline is not None and time.monotonic() >= self._deadline
        return self.signal or ("time limit" if any(hosts.all_gather(late)) else None)

    def __enter__(self) -> "Stop":
        if threading.current_thread() is threading.main_thread():  # only it may handle signals
            self._previous = {x: signal.signal(x, self._note) for x in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: Any) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: Any) -> None:
        self._signal = signal.Signals(number).name
        self.__exit__()
        with contextlib.suppress(OSError):  # unbuffered, as the signal may have interrupted a print
            os.write(
                2, f"\n{self._signal}: stopping once this step is saved. Repeat it to stop now.\n".encode()
            )
