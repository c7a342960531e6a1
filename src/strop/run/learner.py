"""The trainer that the settings describe."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import torch

from strop.algorithms.objective import Objective
from strop.core.batch import Learner
from strop.core.errors import RunError, UsageError
from strop.core.sampler import Weights
from strop.model.device import choose_device, compute, compute_dtype, rank_device
from strop.model.files import load_model, locate, read_parameters
from strop.model.model import Model
from strop.run.settings import Config
from strop.run.trainer.terms import api_key, shared_settings
from strop.trainer.optimizer import Optimizer, learning_rate
from strop.trainer.publisher import Publisher
from strop.trainer.remote import RemoteTrainer
from strop.trainer.trainer import Trainer
from strop.transport.peer import Peer
from strop.transport.storage import fetched


@asynccontextmanager
async def open_learner(config: Config) -> AsyncIterator[tuple[Learner, Model | None]]:
    """The trainer, and its model if that is in this process."""
    weights_dir = config.launch.weights_dir or f"{str(config.output_dir).rstrip('/')}/weights"
    embedded = config.inference.backend == "embedded"
    if config.trainer.url:
        async with _remote(config, config.trainer.url, weights_dir) as remote:
            yield remote, None
        return
    if config.trainer.processes > 1:
        raise UsageError("trainer.processes needs the trainer as a role: start `strop trainer`, and set trainer.url.")
    publisher = None if embedded else Publisher(weights_dir)
    trainer = build_trainer(config, publisher=publisher)
    try:
        yield trainer, trainer.model
    finally:
        if publisher:
            await publisher.close()


def build_trainer(config: Config, local_rank: int | None = None, publisher: Publisher | None = None) -> Trainer:
    """With a `local_rank`, this process is one of the ranks that torch's launcher started, and holds a shard."""
    device = choose_device(config.device) if local_rank is None else rank_device(config.device, local_rank)
    dtype = compute_dtype(device, config.dtype)
    logging.getLogger("strop").info("The trainer runs on %s in %s.", device.type, str(dtype).removeprefix("torch."))
    if local_rank is None:
        model = load_model(locate(config.model), device)
    else:
        from strop.trainer import sharding  # FSDP takes a second to import

        sharding.join(device, config.launch.startup_seconds)
        model = load_model(locate(config.model), device, shard=partial(sharding.shard, device=device, dtype=dtype))
    objective = Objective(config.objective, config.rollout.max_tokens, config.rollout.temperature)
    rates = partial(learning_rate, config.optimizer, steps=config.steps)
    return Trainer(model, Optimizer(model, dtype, config.optimizer), objective.loss, rates, config.trainer, publisher)


@asynccontextmanager
async def _remote(config: Config, url: str, weights_dir: str) -> AsyncIterator[RemoteTrainer]:
    peer = Peer("trainer", url, api_key(config), config.launch.freeze_seconds)
    kind = _ForEmbeddedSampler if config.inference.backend == "embedded" else RemoteTrainer
    trainer = kind(peer, shared_settings(config), weights_dir)
    try:
        await peer.connect(config.launch.startup_seconds)
        yield trainer
        with suppress(RunError):  # the run is complete, whether or not the reply comes before the trainer exits
            await trainer.finish()
    finally:
        await peer.close()


class _ForEmbeddedSampler(RemoteTrainer):
    """A sampler in this process takes tensors, so they are read from the trainer's folder."""

    async def weights(self) -> Weights:
        def read(location: str) -> dict[str, torch.Tensor]:
            with fetched(location) as folder:
                return read_parameters(folder)

        weights = await super().weights()
        return Weights(weights.version, await compute(partial(read, str(weights.folder))), weights.folder)
