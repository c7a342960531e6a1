"""The trainer that the settings describe."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from strop.algorithms.objective import Objective
from strop.core.batch import Learner
from strop.model.device import choose_device, compute_dtype
from strop.model.files import load_model, locate
from strop.model.model import Model
from strop.run.settings import Config
from strop.trainer.optimizer import Optimizer, learning_rate
from strop.trainer.trainer import Trainer


@asynccontextmanager
async def open_learner(config: Config) -> AsyncIterator[tuple[Learner, Model | None]]:
    """The trainer, and its model if that is in this process."""
    trainer = build_trainer(config)
    yield trainer, trainer.model


def build_trainer(config: Config) -> Trainer:
    device = choose_device(config.device)
    dtype = compute_dtype(device, config.dtype)
    logging.getLogger("strop").info("The trainer runs on %s in %s.", device, str(dtype).removeprefix("torch."))
    model = load_model(locate(config.model), device)
    objective = Objective(config.objective, config.rollout.max_tokens, config.rollout.temperature)
    rates = partial(learning_rate, config.optimizer, steps=config.steps)
    return Trainer(model, Optimizer(model, dtype, config.optimizer), objective.loss, rates, config.trainer)
