"""Worker processes for code that can hang, crash, leak or allocate without bound."""

import hashlib
import io
import marshal
import sys
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, Future, wait
from dataclasses import dataclass
from queue import LifoQueue
from types import CodeType, ModuleType
from typing import Any, ClassVar

import cloudpickle
import pebble

from strop.core.cores import usable_cores
from strop.core.errors import describe
from strop.rewards import worker
from strop.rewards.worker import JobFailed as JobFailed

START_SECONDS = 60  # for a worker to start, or to import what a function needs


class JobTimeout(JobFailed):
    """A job overran, and its worker was killed."""


@dataclass(frozen=True)
class Packed:
    """A function that is ready to travel. Each worker is sent its `code` once, and then only its `key`."""

    key: bytes
    code: bytes


def pack(function: Callable[..., Any] | str) -> Packed:
    """Pack a function with all that it refers to, or the name of one that only workers import: "module:name"."""
    if not isinstance(function, str):
        for name, module in list(sys.modules.items()):
            # An environment file was run, not imported. A worker could not find it, and should not run it again.
            was_run = type(module) is ModuleType and module.__spec__ is None and "__file__" in vars(module)
            if was_run and module.__name__ == name:
                cloudpickle.register_pickle_by_value(module)
    code = _pickled(function)
    return Packed(hashlib.blake2b(code, digest_size=16).digest(), code)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]  # cloudpickle has no annotations
    """Keeps the file name of code, which cloudpickle drops and an error message needs."""

    dispatch_table: ClassVar[Mapping[type, Any]] = ChainMap(
        {CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))}, cloudpickle.Pickler.dispatch_table
    )


def _pickled(value: Any) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()
    except Exception as error:
        raise JobFailed(
            f"cannot be sent to a worker process ({describe(error)}). "
            "Make locks, connections and open files inside the function"
        ) from error


class Pool:
    """Runs jobs from any thread. A process starts only when a job finds the others busy."""

    def __init__(self, workers: int, *, memory_bytes: int = 2 << 30, jobs_per_worker: int = 2000) -> None:
        self._slots = [_Slot(memory_bytes, jobs_per_worker) for _ in range(workers)]
        self._idle: LifoQueue[_Slot] = LifoQueue()
        for slot in self._slots:
            self._idle.put(slot)
        self._threads = pebble.ThreadPool(workers)
        self._scheduling = threading.Lock()

    def submit(self, function: Packed, *args: Any, timeout_seconds: float) -> Future[Any]:
        """The result, or `JobFailed`. Time in the queue, or spent on starting a worker, does not count."""
        arguments = _pickled(args)
        with self._scheduling:
            return self._threads.schedule(self._run, (function, arguments, timeout_seconds))

    def close(self) -> None:
        """Finish the jobs and end the workers. Without this call, they end when this process does."""
        self._threads.close()
        self._threads.join()
        for slot in self._slots:
            slot.stop()

    def _run(self, function: Packed, arguments: bytes, timeout_seconds: float) -> Any:
        slot = self._idle.get()
        try:
            return slot.run(function, arguments, timeout_seconds)
        finally:
            self._idle.put(slot)


class _Slot:
    """One worker, in a pebble pool of its own.

    The workers of one pebble pool share a locked pipe, and the death of an idle one fails the whole pool.
    Apart, a death costs at most the job that was running.
    """

    def __init__(self, memory_bytes: int, jobs: int) -> None:
        self._memory_bytes = memory_bytes
        self._jobs = jobs
        self._process: pebble.ProcessPool | None = None

    def run(self, function: Packed, arguments: bytes, timeout_seconds: float) -> Any:
        for _ in range(4):  # a new worker needs the function, and may retire or die before it gets the job
            try:
                try:
                    return self._ask(timeout_seconds, worker.call, function.key, arguments)
                except worker.NotLoaded:
                    self._ask(START_SECONDS, worker.load, function.key, function.code, sys.path)
            except BrokenExecutor:
                self.stop()
        raise JobFailed("could not be run, because its worker processes keep dying")

    def stop(self) -> None:
        if self._process is not None:
            self._process.stop()
            self._process.join()
            self._process = None

    def _ask(self, seconds: float, function: Callable[..., Any], *args: Any) -> Any:
        if self._process is None:
            context = worker.WorkerContext()
            self._process = pebble.ProcessPool(1, self._jobs, worker.confine, (self._memory_bytes,), context)
        try:
            job = self._process.schedule(function, args, timeout=seconds)
        except RuntimeError as error:
            raise BrokenExecutor from error
        deadline = time.monotonic() + START_SECONDS + seconds
        while not wait([job], timeout=1).done:  # pebble forgets a job that it is given just as it breaks
            if not self._process.active or time.monotonic() > deadline:
                raise BrokenExecutor
        try:
            return job.result()
        except TimeoutError:
            if function is worker.load:
                raise JobFailed(f"took over {seconds:g} seconds to load in a worker process") from None
            raise JobTimeout(f"took over {seconds:g} seconds, and was stopped") from None
        except pebble.ProcessExpired as death:
            how = f"signal {-death.exitcode}" if death.exitcode < 0 else f"exit code {death.exitcode}"
            raise JobFailed(f"lost its worker process {death.pid}, which ended with {how}") from None


POOL = Pool(workers=min(max(usable_cores(), 2), 8))
"""The pool that the grader and users' rewards share. It starts nothing before its first job."""
