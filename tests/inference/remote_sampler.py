"""A remote sampler whose weights the test supplies, as folders, in place of a trainer."""

from contextlib import asynccontextmanager

from strop.commands.build import open_sampler
from strop.commands.config import Config
from strop.commands.launching import topology_of
from strop.core.settings import validate


class IdleTrainer:
    async def send_weights(self, method, action, **arguments):
        pass


@asynccontextmanager
async def remote_sampler(settings, tokenizer, processor=None):
    config = validate(Config, settings)
    async with open_sampler(config, topology_of(config), tokenizer, IdleTrainer(), processor) as (sampler, _):
        yield sampler
