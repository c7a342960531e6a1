"""vLLM's processes, which never outlive ours."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from subprocess import DEVNULL, PIPE

from strop.core.errors import UsageError
from strop.inference.vllm.command import Command

GRACE_SECONDS = 3
# Leads vLLM's process group, and ends the group when its input closes, as that does even if we are killed.
WARDEN = f"trap '' TERM; read _; kill -TERM 0; sleep {GRACE_SECONDS}; kill -KILL 0"
STDERR = 2


@asynccontextmanager
async def running(command: Command) -> AsyncIterator[asyncio.subprocess.Process]:
    """The server's first process. It and all that it started have ended when the block has."""
    warden = await asyncio.create_subprocess_exec("/bin/sh", "-c", WARDEN, stdin=PIPE, process_group=0)
    try:
        try:
            server = await asyncio.create_subprocess_exec(
                *command.arguments, env=command.environment, stdin=DEVNULL, stdout=STDERR, process_group=warden.pid
            )
        except OSError as error:
            raise UsageError(f"Cannot run {command.arguments[0]}: {error}. Check inference.vllm.executable.") from None
        try:
            yield server
        finally:
            with suppress(ProcessLookupError, TimeoutError):
                server.terminate()
                await asyncio.wait_for(server.wait(), GRACE_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(warden.pid, signal.SIGKILL)
        await warden.communicate()
