"""Leave nothing of a run behind, even if its launcher is killed.

Every process of the run inherits a mark in its environment, by which it is found even when it is stopped, has left
its process group, or has lost its parent. A small process watches the launcher, and clears up if that cannot.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

POLL_SECONDS = 0.05
DYING_SECONDS = 10  # a process that waits for a device or a network disk cannot be killed until that answers


@contextmanager
def guarded(scratch: Path) -> Iterator[dict[str, str]]:
    """Variables for children's environments. The block ends with them and their descendants, and `scratch`, gone."""
    mark = f"STROP_RUN_{secrets.token_hex(8)}"  # in the name, so that a run within a run has both marks
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), mark, str(scratch)]
    guardian = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        yield {mark: "1", "SPT_NOENV": "1"}  # or setproctitle, which vLLM uses, writes over the environment
    finally:
        _clear_up(mark, scratch)
        guardian.kill()
        guardian.wait()


def _clear_up(mark: str, scratch: Path) -> None:
    deadline = time.monotonic() + DYING_SECONDS
    while (found := _marked(mark)) and time.monotonic() < deadline:
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(POLL_SECONDS)
    shutil.rmtree(scratch, ignore_errors=True)


def _marked(mark: str) -> set[psutil.Process]:
    """With their descendants, which may have been given an empty environment."""
    found: set[psutil.Process] = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if mark in (process := psutil.Process(pid)).environ():
                found.update([process, *process.children(recursive=True)])
    return found


def _watch(launcher: int, mark: str, scratch: Path) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    while os.getppid() == launcher:
        time.sleep(POLL_SECONDS)
    _clear_up(mark, scratch)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
