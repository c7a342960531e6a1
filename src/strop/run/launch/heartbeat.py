"""The orchestrator serves no `/health`. It shows its launcher that it lives by lines among its output."""

import asyncio
import json
import os
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from strop.run.settings import Config

VARIABLE = "STROP_HEARTBEAT"  # set by a launcher that reads the lines
PREFIX = "\x1estrop "
BEAT_SECONDS = 0.25
STDOUT = 1


class Beat(NamedTuple):
    output_dir: str
    step: int
    last: bool


@asynccontextmanager
async def beating(config: Config, step: Callable[[], int]) -> AsyncIterator[None]:
    """Beat from a thread, since a save may block the event loop, but not once it has been blocked for too long."""
    if not os.environ.pop(VARIABLE, None):
        yield
        return
    loop, ended = asyncio.get_running_loop(), threading.Event()
    patience_seconds = max(config.rollout.timeout_seconds, config.launch.startup_seconds)
    unanswered = 0

    def answer() -> None:
        nonlocal unanswered
        unanswered = 0

    def send(last: bool) -> None:
        with suppress(BrokenPipeError):
            os.write(STDOUT, f"{PREFIX}{json.dumps(Beat(str(config.output_dir), step(), last))}\n".encode())

    def beat() -> None:
        nonlocal unanswered
        while not ended.wait(BEAT_SECONDS):
            if unanswered * BEAT_SECONDS < patience_seconds:
                unanswered += 1
                loop.call_soon_threadsafe(answer)
                send(last=False)

    thread = threading.Thread(target=beat, daemon=True)
    send(last=False)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        send(last=True)


def split_beat(line: str) -> tuple[str, Beat | None]:
    """A line's own text, and the beat that ends it, if one does."""
    text, found, rest = line.rpartition(PREFIX)
    with suppress(ValueError, TypeError):
        if found:
            return text, Beat(*json.loads(rest))
    return line, None
