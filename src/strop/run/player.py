"""The player that the settings describe."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from strop.chat.template import Template
from strop.core.sampler import Sampler
from strop.orchestrator.player import Player
from strop.run.settings import Config


@asynccontextmanager
async def playing(config: Config, sampler: Sampler, template: Template) -> AsyncIterator[Player]:
    yield Player(sampler, template, config.rollout.sampling(), config.rollout.timeout_seconds)
