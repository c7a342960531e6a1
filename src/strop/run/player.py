"""The player that the settings describe."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from strop.chat.chat import Chat
from strop.chat.template import Template
from strop.core.sampler import Sampler
from strop.orchestrator.player import Player
from strop.run.launch.settings import LaunchedWorkers
from strop.run.settings import Config
from strop.run.workers.dispatcher import dispatching


@asynccontextmanager
async def playing(config: Config, sampler: Sampler, template: Template) -> AsyncIterator[Player]:
    gateway = None

    @asynccontextmanager
    async def host(chat: Chat) -> AsyncIterator[str]:
        from strop.server.gateway import Gateway  # most runs never ask for a URL, and need no web framework

        nonlocal gateway
        if gateway is None:
            gateway = Gateway(config.model, template, sampler.context_tokens)
            stack.push_async_callback(gateway.close)
        async with gateway.host(chat) as url:
            yield url

    async with AsyncExitStack() as stack:
        player = Player(sampler, template, config.rollout.sampling(), config.rollout.timeout_seconds, host)
        if isinstance(config.launch, LaunchedWorkers):
            player = await stack.enter_async_context(dispatching(config.launch, str(config.server.key), player))
        yield player
