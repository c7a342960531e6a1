"""Create a task's sandboxes from what the task requests and what the user's settings allow."""

import asyncio
import os
import re
import threading
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from strop.core.errors import UsageError
from strop.core.lru import LruCache
from strop.core.settings import validate
from strop.envs.harbor.task import HarborTask, TaskImage
from strop.sandbox.archive import make_archive
from strop.sandbox.engines import create_sandbox, warn_once
from strop.sandbox.protocol import ROOT_USERS, Sandbox, SandboxError, SandboxSpec
from strop.sandbox.settings import SandboxSettings

MAX_CACHE_BYTES = 2**30
TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


class SandboxFactory:
    def __init__(self, settings: SandboxSettings, host_variables: Collection[str]) -> None:
        self.settings = settings
        self.archives = ArchiveCache()
        self._host_variables = host_variables

    @asynccontextmanager
    async def open(self, task: HarborTask, image: TaskImage) -> AsyncIterator[Sandbox]:
        try:
            box = await create_sandbox(self.limits(image), self.spec(task, image))
        except UsageError as error:  # one task that does not build must not end a run on thousands
            raise SandboxError(str(error)) from None
        async with box.running():
            if self.settings.engine == "bubblewrap" and box.config.user not in ROOT_USERS:
                warn_once(
                    f"An image sets USER {box.config.user}, but bubblewrap runs every command as root. "
                    'Set sandbox.engine to "docker" or "podman".'
                )
            if image.folder == task.image.folder and image.folder.is_dir() and not image.dockerfile:
                await box.put(".", await self.archives.of(image.folder))
            yield box

    def limits(self, image: TaskImage) -> SandboxSettings:
        """The task's limits, unless the user set them. A task can only lower the disk limit: files may be in RAM."""
        config, settings = image.config, self.settings
        asked = {
            "memory_mb": config.memory_mb or config.memory or settings.memory_mb,
            "disk_mb": min(config.storage_mb or config.storage or settings.disk_mb, settings.disk_mb),
        }
        return validate(SandboxSettings, asked | settings.model_dump(exclude_unset=True))

    def spec(self, task: HarborTask, image: TaskImage) -> SandboxSpec:
        return SandboxSpec(
            image=image.config.docker_image,
            dockerfile=image.dockerfile,
            workdir=image.config.workdir,
            env=self.expand_env(image.config.env),
            network=self.settings.allow_network and network_modes(task, image) == {"public"},
        )

    def expand_env(self, env: Mapping[str, str]) -> dict[str, str]:
        """Expand `${NAME}` and `${NAME:-default}` from the host, for the variables in `host_variables`."""
        return {key: self._value(text) for key, text in env.items()}

    def _value(self, text: str) -> str:
        if not (found := TEMPLATE.fullmatch(text)):
            return text
        name, default = found.groups()
        if name not in self._host_variables and default is None:
            raise UsageError(
                f'It reads the variable {name} of this machine. To allow that, set host_variables = ["{name}"].'
            )
        if (value := os.environ.get(name, default) if name in self._host_variables else default) is None:
            raise UsageError(f"It reads the variable {name} of this machine, which is not set.")
        return value


def network_modes(task: HarborTask, image: TaskImage) -> set[str]:
    """The network modes of the phases that use this image. A sandbox cannot change its mode after it starts."""
    phases = [step.agent for step in task.steps if image is task.image]
    phases += [step.verifier for step in task.steps if (step.verifier_image or task.image) is image]
    return {phase.network_mode or image.config.network for phase in phases}


class ArchiveCache:
    """An LRU cache of task folders' archives, bounded in bytes. The newest archive is always kept."""

    def __init__(self, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self._kept: LruCache[Path, bytes] = LruCache(max_bytes, len)
        self._lock = threading.Lock()  # held while packing, so that a group's rollouts all wait for the first

    async def of(self, folder: Path) -> bytes:
        try:
            return await asyncio.to_thread(self._archive, folder)
        except UsageError as error:
            raise SandboxError(str(error)) from None

    def _archive(self, folder: Path) -> bytes:
        with self._lock:
            if (archive := self._kept.get(folder)) is None:
                self._kept.put(folder, archive := make_archive(folder))
            return archive
