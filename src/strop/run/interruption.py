"""Run a coroutine from plain code, so that Ctrl-C and SIGTERM cancel it and let it clean up."""

import asyncio
import logging
import signal
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_interruptibly(coroutine: Coroutine[Any, Any, T]) -> T:
    """Once it has cleaned up, Ctrl-C raises `KeyboardInterrupt`, and SIGTERM `SystemExit(143)`."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        if not received:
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
