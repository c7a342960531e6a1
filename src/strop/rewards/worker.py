"""A worker process: how it starts, what limits it, and what runs inside it."""

import fcntl
import multiprocessing
import os
import pickle
import pkgutil
import resource
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any

from strop.core.errors import StropError, describe

_starting = threading.Lock()
_functions: dict[bytes, Callable[..., Any]] = {}


class JobFailed(StropError):
    """A job gave no result. The message continues a sentence whose subject is the job."""


class NotLoaded(Exception):
    """This worker has not been sent the function yet."""


class WorkerProcess(SpawnProcess):
    """A fresh interpreter, never a fork: the parent holds torch, threads and their locks."""

    def start(self) -> None:
        # A spawned process runs its parent's script again, unless that script's module is called __main__.
        main = sys.modules["__main__"]
        with _starting:
            spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
            try:
                super().start()
            finally:
                main.__spec__ = spec

    def terminate(self) -> None:
        """Kill it and whatever it started. Code that is stuck would not heed a politer signal."""
        self.kill()
        self._kill_group()

    def join(self, timeout: float | None = None) -> None:
        """A worker never ends by itself, and a process that multiprocessing started joins its children to exit."""
        self.terminate()
        super().join(timeout)

    def is_alive(self) -> bool:
        if not (alive := super().is_alive()):
            self._kill_group()  # a worker that crashed or retired may have left children
        return alive

    def _kill_group(self) -> None:
        if self.pid is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)


class WorkerContext(SpawnContext):
    Process = WorkerProcess


def confine(memory_bytes: int) -> None:
    """Run first in each worker."""
    os.setsid()
    os.dup2(2, 1)  # what a reward prints must not mix with a command's results
    for library in ("OMP", "OPENBLAS", "MKL"):
        os.environ[f"{library}_NUM_THREADS"] = "1"
    with suppress(ValueError, OSError):  # a lower limit is in force already, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    _die_with_parent()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "linux":
        # The kernel sends the signal when the parent's end of this pipe closes. A watching thread would
        # never get to run while a regular expression or a huge power holds the interpreter's lock.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        parent.join()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def load(key: bytes, code: bytes, path: list[str]) -> None:
    sys.path += [folder for folder in path if folder not in sys.path]
    try:
        function = pickle.loads(code)
        _functions[key] = pkgutil.resolve_name(function) if isinstance(function, str) else function
    except BaseException as error:
        raise JobFailed(f"could not be loaded in a worker process: {describe(error)}") from None


def call(key: bytes, arguments: bytes) -> Any:
    if key not in _functions:
        raise NotLoaded
    try:
        return _functions[key](*pickle.loads(arguments))
    except JobFailed:
        raise
    except BaseException as error:  # as text, since the parent may be unable to rebuild the exception
        raise JobFailed(f"raised {describe(error)}") from None
