"""One role as a child process: its log, and how it ended."""

import logging
import os
import signal
import subprocess
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import psutil

from strop.core.errors import RunError, StropError, UsageError
from strop.run.launch.heartbeat import Beat, split_beat
from strop.run.launch.roles import Role

log = logging.getLogger("strop")

LINE_CHARACTERS = 2**16  # a longer line is shown in parts
ERROR_LINES = 100


class Child:
    """It leads a process group, so that Ctrl-C reaches only the launcher, which stops the roles in order."""

    def __init__(self, role: Role, environment: Mapping[str, str]) -> None:
        self.role = role
        self.beat: Beat | None = None
        self.beats = 0
        self._last_line = ""
        self._error: list[str] = []  # the lines from the last "Error: " on, which may be its dying words
        self._process = subprocess.Popen(
            role.command(),
            env={**environment, **role.environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,  # not a session, which Linux would schedule as if `nice` had not been given
            encoding="utf-8",
            errors="replace",
        )
        self._shown = True
        self._killed = False
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    @property
    def ended(self) -> bool:
        return self._killed or self.exit_code is not None

    @property
    def training(self) -> bool:
        return self.beat is not None and not self.beat.last

    def stopped(self) -> bool:
        """As by SIGSTOP."""
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    def drain(self) -> None:
        """Read what it wrote before it ended."""
        self.kill()  # its children hold the pipe open
        self._reader.join(1)

    def failure(self) -> StropError:
        """Why it ended, in its own words if it had any."""
        self.drain()
        code, name = self._process.wait(), f"The {self.role.name}"
        if code in (1, 2) and self._error:
            message, self._error = "\n".join(self._error).removeprefix("Error: "), []
            if code == 2:
                return UsageError(message)
            return RunError(message if self.role.kind == "orchestrator" else f"{name} failed: {message}")
        if code == -signal.SIGKILL:
            return RunError(f"{name} was killed (SIGKILL), perhaps for lack of memory. Run again to resume.")
        if code < 0:
            return RunError(f"{name} was ended by signal {-code} ({signal.strsignal(-code)}). Run again to resume.")
        last = f" Its last line was: {self._last_line:.500}" if self._last_line else ""
        return RunError(f"{name} ended with exit code {code}.{last}")

    def terminate(self, *, quietly: bool) -> None:
        self._shown = not quietly
        self._process.terminate()

    def kill(self) -> None:
        self._killed = True
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self, grace_seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        self.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)

    def show_held_lines(self) -> None:
        """An "Error: " that its writer has outlived was only part of the log."""
        held, self._error = self._error, []
        for line in held:
            self._show(line)

    @property
    def holds_lines(self) -> bool:
        return bool(self._error)

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for raw in iter(partial(output.readline, LINE_CHARACTERS), ""):
                line, beat = split_beat(raw.removesuffix("\n"))
                if beat:
                    self.beat, self.beats = beat, self.beats + 1
                if not line.strip():
                    continue
                self._last_line = line
                if line.startswith("Error: ") or len(self._error) >= ERROR_LINES:
                    self.show_held_lines()
                if line.startswith("Error: ") or self._error:
                    self._error.append(line)
                else:
                    self._show(line)

    def _show(self, line: str) -> None:
        if self._shown:
            source = "" if self.role.kind == "orchestrator" else f"[{self.role.name}] "
            level = logging.WARNING if line.startswith("Warning: ") else logging.INFO
            log.log(level, "%s%s", source, line.removeprefix("Warning: "))
