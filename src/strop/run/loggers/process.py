"""Run each logger in a process of its own, so that a library that fails or hangs cannot harm the run."""

import json
import logging
import secrets
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from strop.core.errors import RunError
from strop.core.images import without_base64
from strop.core.message import as_messages, text_naming_images
from strop.core.trace import Group
from strop.ipc.process import FINDS_STROP, RpcChild, python
from strop.ipc.rpc import over_stdio
from strop.run.settings import LogSettings
from strop.run.warnings import Row
from strop.storage.files import write_text
from strop.storage.paths import Location

log = logging.getLogger("strop")

WANDB_FORMAT = 1
MAX_WAITING = 1000  # calls that a logger has not yet handled
MAX_CELL_CHARACTERS = 20_000
CLOSE_SECONDS = 60
STOP_SECONDS = 10  # when the run is stopped or fails
ORPHAN_SECONDS = 120  # to upload what was logged, when the run is killed
WORKER = python("strop.run.loggers.process")


class LoggerProcess:
    """The run's end. No call but `close` waits, none raises, and a failure gives one warning."""

    def __init__(self, logger: str, **options: Any) -> None:
        self._name, self._failed, self._failing = logger, False, threading.Lock()
        self._child = RpcChild("It", WORKER, env=FINDS_STROP, grace_seconds=ORPHAN_SECONDS, stderr=subprocess.DEVNULL)
        self.send("open", logger=logger, **options)

    def send(self, method: str, **arguments: Any) -> None:
        if self._child.connection.pending >= MAX_WAITING:
            self._fail("It has fallen too far behind.")
        if not self._failed:
            self._last_call = self._child.call("handle", method=method, arguments=arguments)
            self._last_call.add_done_callback(self._answered)

    def close(self, deadline: float) -> None:
        """Let the logger finish, until `deadline` on the monotonic clock."""
        self.send("close")
        self._child.connection.close()
        try:
            if wait([self._child.connection.closed], 1).not_done and not self._failed:
                log.info("Waiting for the %s logger to finish.", self._name)
                wait([self._child.connection.closed], max(0, deadline - time.monotonic()))
        finally:
            if not self._child.connection.closed.done():
                self._fail("It did not finish in time.")
            elif self._last_call.exception():  # its callback runs on another thread, and may not have run yet
                self._answered(self._last_call)
            self._child.close(0)

    def _answered(self, answer: Future[str | None]) -> None:
        if error := answer.exception():
            self._fail(f"{' '.join(str(error).split()):.500}")
        elif note := answer.result():
            log.info("%s", note)

    def _fail(self, cause: str) -> None:
        with self._failing:
            if not self._failed:
                self._failed = True
                log.warning("The %s logger has stopped, which does not affect the run. %s", self._name, cause)


class _Service:
    """The logger's end."""

    logger: Any = None

    def handle(self, method: str, arguments: dict[str, Any]) -> str | None:
        if method == "open":
            self.logger = import_module(f"strop.run.loggers.{arguments.pop('logger')}").Logger(**arguments)
            return self.logger.location_note
        logger, self.logger = self.logger, None if method == "close" else self.logger
        return getattr(logger, method)(**arguments)


@contextmanager
def open_loggers(
    settings: LogSettings, config: Mapping[str, Any], directory: Location, earlier: Sequence[Row]
) -> Iterator[list[LoggerProcess]]:
    """`config` holds the run's stored settings, and `earlier` the metrics of the run that is being resumed."""
    # Both libraries write to local files only.
    folder = directory if isinstance(directory, Path) else Path("runs", "logs", directory.name)
    loggers = []
    for name in (name for name in ("tensorboard", "wandb") if getattr(settings, name)):
        if find_spec(name) is None:
            log.warning("log.%s is ignored, because it needs an extra: pip install 'strop[%s]'", name, name)
            continue
        try:
            options: dict[str, Any] = {"folder": str(folder.absolute()), "earlier": earlier}
            if name == "wandb":
                options["run_id"] = _wandb_id(directory / "wandb.json")
                options |= {"name": directory.name, "project": settings.wandb_project, "settings": config}
            loggers.append(LoggerProcess(name, **options))
        except (OSError, RunError) as error:
            log.warning("The %s logger could not start, and the run goes on without it. %s", name, error)
    seconds = STOP_SECONDS
    try:
        yield loggers
        seconds = CLOSE_SECONDS
    finally:
        deadline = time.monotonic() + seconds
        for logger in loggers:
            logger.close(deadline)


def _wandb_id(file: Location) -> str:
    """The W&B run id, which a resumed run keeps."""
    if not file.exists():
        write_text(file, json.dumps({"format": WANDB_FORMAT, "id": secrets.token_hex(8)}))
    try:
        return json.loads(file.read_text())["id"]
    except (ValueError, KeyError, TypeError):
        raise RunError(f"{file} was not written by strop. Move it elsewhere.") from None


def sample_rows(groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    """Every group's first rollout, then every group's second, so that a few rows cover many tasks."""
    for index in range(max((len(group.traces) for group in groups), default=0)):
        for group in groups:
            for trace in group.traces[index : index + 1]:
                yield {
                    "env": group.env,
                    "prompt": _cell("\n\n".join(map(text_naming_images, as_messages(trace.task.prompt)))),
                    "reply": _cell(trace.reply),
                    "answer": _cell("" if trace.task.answer is None else str(trace.task.answer)),
                    "reward": trace.reward,
                    "error": _cell(trace.error.message if trace.error else ""),
                }


def _cell(text: str) -> str:
    return without_base64(text)[:MAX_CELL_CHARACTERS].encode(errors="replace").decode()


if __name__ == "__main__":
    over_stdio(service=(service := _Service())).serve()
    if service.logger:  # the run was killed
        service.logger.close()
