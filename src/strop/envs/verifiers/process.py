"""The worker process, as strop sees it: requests go in, and futures come out."""

import itertools
import json
import os
import signal
import subprocess
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from strop.core.errors import RunError
from strop.core.task import jsonable
from strop.envs.verifiers.strop_worker.service import TEARDOWN_SECONDS

# The folder goes last on the path, so that no file of ours hides one of the user's modules.
START = "import sys; sys.path.append(sys.argv.pop()); from strop_worker.service import main; main()"
QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OPENAI_AGENTS_DISABLE_TRACING": "1"}


class Worker:
    """It belongs to no event loop, because an environment is loaded before a run's loop starts and may outlive it."""

    def __init__(self, python: str, label: str) -> None:
        self._process = subprocess.Popen(
            [python, "-u", "-c", START, str(Path(__file__).parent)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_variables(python),
            start_new_session=True,  # so that whatever it starts can be ended with it
        )
        self._label = f'The worker of the verifiers environment "{label}" (process {self._process.pid})'
        self._numbers = itertools.count()
        self._outbox: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        self._waiting: dict[int, Future[Any]] = {}
        self._death: str | None = None
        for job in (self._write, self._read, self._watch):
            threading.Thread(target=job, daemon=True).start()

    def ask(self, **request: Any) -> Future[Any]:
        """The reply, or a `RunError` if the worker dies first. To cancel the future cancels the work."""
        number = next(self._numbers)

        def forget(future: Future[Any]) -> None:
            del self._waiting[number]
            if future.cancelled():
                self._outbox.put({"cancel": number})

        future = self._waiting[number] = Future()
        future.add_done_callback(forget)
        self._outbox.put({"id": number, **request})
        if self._death:
            self._fail_all()
        return future

    def kill(self, reason: str) -> RunError:
        """End it at once, and return the error that everyone who waits for it gets."""
        self._death = self._death or f"{self._label} {reason}"
        self._process.kill()
        return RunError(self._death)

    def close(self) -> None:
        """Let the environment tear down what it has set up, then end it."""
        self._outbox.put(None)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(TEARDOWN_SECONDS)
        self._process.kill()

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            while request := self._outbox.get():
                pipe.write(json.dumps(request, default=jsonable).encode() + b"\n")
                pipe.flush()

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            for line in pipe:
                # A line may be cut off by the worker's death or printed as Python starts, and a future be cancelled.
                with suppress(ValueError, TypeError, KeyError, InvalidStateError):
                    reply = json.loads(line)
                    self._waiting[reply["id"]].set_result(reply["result"])

    def _watch(self) -> None:
        # Not by the end of its output, which a child that it forked can hold open.
        status = self._process.wait()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        self._death = self._death or f"{self._label} {how}. Whatever it printed is on standard error."
        self._fail_all()

    def _fail_all(self) -> None:
        for future in list(self._waiting.values()):
            with suppress(InvalidStateError):
                future.set_exception(RunError(self._death))


def _variables(python: str) -> dict[str, str]:
    """Ours, as if the interpreter's virtual environment were active, without telemetry or a proxy before loopback."""
    direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1,localhost"]))
    path = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)])
    return {"VF_LOG_LEVEL": "WARNING", **os.environ, **QUIET, "no_proxy": direct, "NO_PROXY": direct, "PATH": path}
