"""A time limit for a plain function that runs in this process, where asyncio cannot interrupt it."""

import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

from strop.core.threads import in_daemon_thread

T = TypeVar("T")


class Overran(BaseException):
    """Not an `Exception`, so that the function's own `except Exception` does not swallow it."""


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """The function's result, or `Overran`."""
    if threading.current_thread() is threading.main_thread():
        return _with_alarm(seconds, function)
    # Signals reach only the main thread. Elsewhere, a function that hangs is left behind in a thread.
    call = in_daemon_thread(function)
    if not wait([call], seconds).done:
        raise Overran
    return call.result()


def _with_alarm(seconds: float, function: Callable[[], T]) -> T:
    def ring(*_: object) -> None:
        raise Overran

    start = time.monotonic()
    handler = signal.signal(signal.SIGALRM, ring)
    remaining, interval = signal.setitimer(signal.ITIMER_REAL, seconds, 1)  # again and again, past a bare except
    try:
        return function()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
        if remaining:  # the program had an alarm of its own
            signal.setitimer(signal.ITIMER_REAL, max(remaining - (time.monotonic() - start), 0.001), interval)
