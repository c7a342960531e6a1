"""End a coroutine from outside, by a signal or by a failure elsewhere, and let it clean up."""

import asyncio
import logging
import signal
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from types import FrameType
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")
SIGNALS = (signal.SIGINT, signal.SIGTERM)

Alarm = Callable[[], Coroutine[Any, Any, NoReturn]]
"""Waits until something goes wrong, and raises that."""


def run_interruptibly(coroutine: Coroutine[Any, Any, T], *, announce: bool = True) -> T:
    """Once it has cleaned up, Ctrl-C raises `KeyboardInterrupt`, and SIGTERM `SystemExit(143)`."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        if not received:
            if announce:
                loop.call_soon_threadsafe(logging.getLogger("strop").info, "Stopping. Run the same command to resume.")
            loop.call_soon_threadsafe(task.cancel)
        elif number == signal.SIGINT:  # a second Ctrl-C does not wait; a repeated SIGTERM is no such wish
            raise KeyboardInterrupt
        received.append(number)

    async def wait() -> T:
        return await task

    def run() -> T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(wait())

    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, stop) for number in SIGNALS if on_main_thread}
    try:
        if asyncio._get_running_loop() is None:
            return run()
        with ThreadPoolExecutor(1) as thread:  # a notebook's own loop has this thread
            return thread.submit(run).result()
    except asyncio.CancelledError:
        if not received:
            raise
        raise (KeyboardInterrupt() if received[0] == signal.SIGINT else SystemExit(128 + received[0])) from None
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@asynccontextmanager
async def ended_by(alarm: Alarm) -> AsyncIterator[None]:
    """When `alarm` raises, cancel the block, and raise that error in place of the cancellation."""
    task = asyncio.current_task()
    assert task is not None
    causes: list[Exception] = []

    async def watch() -> None:
        try:
            await alarm()
        except Exception as error:
            causes.append(error)
            task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    except asyncio.CancelledError:
        if not causes or task.cancelling() > 1:  # whoever else has cancelled it knows better why
            raise
        raise causes[0] from None
    finally:
        watcher.cancel()
        if causes:
            task.uncancel()


async def never() -> NoReturn:
    """The alarm of what cannot fail."""
    await asyncio.Future()
    raise AssertionError
