"""Watch a run's processes. The first one to fail ends the run, and the error names it."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from strop.core.errors import RunError, StropError
from strop.ipc.peer import Liveness
from strop.launch.launcher import POLL_SECONDS, Process
from strop.launch.settings import LaunchSettings

Heartbeat = dict[str, Any]


class Supervisor:
    def __init__(self, processes: Sequence[Process], settings: LaunchSettings) -> None:
        self._processes = processes
        self._settings = settings
        self._liveness = {process: Liveness(process.name, settings.freeze_seconds) for process in processes}
        self._heartbeat: Heartbeat | None = None
        self._quiet_polls = 0  # since the last heartbeat

    async def watch(self) -> NoReturn:
        """For a run whose orchestrator is in this process: raise the first failure."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            for process in self._processes:
                self._check(process)

    async def follow(self, orchestrator: Process, show: Callable[[Heartbeat], None]) -> Heartbeat:
        """Wait for the orchestrator to finish, and return its last heartbeat. If the run ends early, let it save."""
        try:
            while not self._finished(orchestrator):
                if not (self._heartbeat and self._heartbeat["last"]):  # after the training, the others may exit
                    for process in self._processes:
                        if process is not orchestrator:
                            self._check(process)
                if self._heartbeat:
                    show(self._heartbeat)
                await asyncio.sleep(POLL_SECONDS)
        except (Exception, asyncio.CancelledError) as cause:
            await self._let_save(orchestrator, cause)
            raise
        if not (heartbeat := orchestrator.status.heartbeat):
            raise orchestrator.failure()
        return heartbeat

    async def _let_save(self, orchestrator: Process, cause: BaseException) -> None:
        needed = [orchestrator, *(process for process in self._processes if process.role.kind == "trainer")]

        def can_save() -> bool:
            return _is_training(orchestrator) and all(each.exit_code is None and not each.killed for each in needed)

        if not can_save():
            return
        if isinstance(cause, Exception):  # a large model takes a while to save, and the user should not wait to hear
            logging.getLogger("strop").warning("%s", cause)
        orchestrator.terminate(quietly=False)
        with suppress(StropError, TimeoutError):
            async with asyncio.timeout(self._settings.startup_seconds):
                while can_save():
                    self._finished(orchestrator)
                    await asyncio.sleep(POLL_SECONDS)

    def _finished(self, orchestrator: Process) -> bool:
        previous, self._heartbeat = self._heartbeat, orchestrator.status.heartbeat
        self._quiet_polls = self._quiet_polls + 1 if previous == self._heartbeat else 0
        self._check(orchestrator, silent=_is_training(orchestrator) and self._quiet_polls > 0)
        seconds = self._settings.startup_seconds
        # Five more seconds let the orchestrator report its own timeout, which names the role that it waited for.
        if not _is_training(orchestrator) and self._quiet_polls * POLL_SECONDS > seconds + 5:
            awaited = "end" if self._heartbeat else "come up"
            raise RunError(f"The orchestrator did not {awaited} in {seconds:g} seconds (launch.startup_seconds).")
        return orchestrator.exit_code == 0

    def _check(self, process: Process, *, silent: bool = False) -> None:
        code = process.exit_code
        if code is not None and (code != 0 or process.role.kind == "inference"):
            raise process.failure()
        try:
            self._liveness[process].record(not (silent or process.stopped), POLL_SECONDS)
        except RunError:
            process.kill()
            raise


def _is_training(orchestrator: Process) -> bool:
    heartbeat = orchestrator.status.heartbeat
    return heartbeat is not None and not heartbeat["last"]
