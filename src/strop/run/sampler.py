"""The sampler that the settings describe."""

import copy
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from transformers import PreTrainedTokenizerBase

from strop.core.sampler import Sampler
from strop.inference.engine import Engine
from strop.model.device import choose_device, compute_dtype
from strop.model.files import load_model, locate
from strop.model.model import Model
from strop.run.settings import Config


@asynccontextmanager
async def open_sampler(
    config: Config, tokenizer: PreTrainedTokenizerBase, trained: Model | None = None
) -> AsyncIterator[Sampler]:
    """`trained` is the model of a trainer in this process."""
    if trained is None:
        device = choose_device(config.device)
        model = load_model(locate(config.model), device, compute_dtype(device, config.dtype))
    else:
        # Without staleness nothing is sampled while the weights change, so one copy of them serves both.
        model = copy.deepcopy(trained) if config.rollout.max_staleness else trained
    yield Engine(model, tokenizer, config.inference)
