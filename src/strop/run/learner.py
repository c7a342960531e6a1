"""The trainer that the settings describe."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from strop.core.batch import Learner
from strop.core.errors import RunError, UsageError
from strop.model.model import Model
from strop.run.building import build_trainer
from strop.run.checkpoints import Checkpoint
from strop.run.directory import RunDirectory
from strop.run.sampler import broadcasts
from strop.run.settings import Config
from strop.run.trainer.terms import api_key, shared_settings
from strop.trainer.publisher import Publisher
from strop.trainer.remote import RemoteTrainer
from strop.transport.peer import Peer


@asynccontextmanager
async def open_learner(config: Config) -> AsyncIterator[tuple[Learner, Model | None]]:
    """The trainer, and its model if that is in this process."""
    weights_dir = config.launch.weights_dir or f"{str(config.output_dir).rstrip('/')}/weights"
    kept = 2 + (config.rollout.max_staleness if config.lora.rank else 0)
    if config.trainer.url:
        async with _remote(config, config.trainer.url, None if broadcasts(config) else weights_dir, kept) as remote:
            yield remote, None
        return
    if config.trainer.processes > 1:
        raise UsageError("trainer.processes needs the trainer as a role: start `strop trainer`, and set trainer.url.")
    publisher = None if config.inference.backend == "embedded" or broadcasts(config) else Publisher(weights_dir, kept)
    trainer = build_trainer(config, publisher=publisher)
    try:
        yield trainer, trainer.model
    finally:
        await trainer.close()


async def start_from(checkpoint: Checkpoint | None, trainer: Learner, directory: RunDirectory) -> None:
    """Put the trainer at the checkpoint, or at the start. Only then is what the run logged after that dropped."""
    if checkpoint:
        logging.getLogger("strop").info("Resuming from step %d.", checkpoint.step)
        await trainer.start(str(checkpoint.folder), checkpoint.step)
    else:
        await trainer.start(None, 0)
    directory.rewind(checkpoint.step if checkpoint else -1)


@asynccontextmanager
async def _remote(config: Config, url: str, weights_dir: str | None, kept: int) -> AsyncIterator[RemoteTrainer]:
    peer = Peer("trainer", url, api_key(config), config.launch.freeze_seconds)
    trainer = RemoteTrainer(peer, shared_settings(config), weights_dir, kept)
    try:
        await peer.connect(config.launch.startup_seconds)
        yield trainer
        with suppress(RunError):  # the run is complete, whether or not the reply comes before the trainer exits
            await trainer.finish()
    finally:
        await peer.close()
