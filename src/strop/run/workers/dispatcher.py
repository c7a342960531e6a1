"""The orchestrator's side: hand groups to the workers, and sample for them.

Sampling stays with the orchestrator, so that it alone routes requests and checks the servers' versions.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from strop.core.errors import RunError
from strop.core.sampler import Sampler
from strop.core.task import Task, label_of
from strop.core.trace import Group
from strop.envs.env import Env
from strop.orchestrator.player import Player
from strop.run.launch.settings import LaunchedWorkers
from strop.run.workers.channel import LINE_BYTES, Channel, token
from strop.run.workers.wire import COMPLETION, PARAMS, all_tasks, unpack_trace

RETRY_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class Dispatcher(Player):
    """A player whose groups go to the worker with the fewest under way."""

    workers: list[Channel]
    patience_seconds: float
    _under_way: Counter[Channel] = field(default_factory=Counter)
    _places: dict[str, dict[int, int]] = field(default_factory=dict)

    async def group(self, name: str, env: Env, task: Task, size: int, seed: int) -> Group:
        if name not in self._places:
            self._places[name] = {id(each): index for index, each in enumerate(all_tasks(env))}
        which = {"name": name, "index": self._places[name][id(task)], "task_id": task.id}
        worker = min(self.workers, key=self._under_way.__getitem__)
        self._under_way[worker] += 1
        try:
            async with asyncio.timeout(self.patience_seconds):
                traces = await worker.call(**which, size=size, seed=seed, params=PARAMS.dump_python(self.params))
        except TimeoutError:
            raise RunError(
                f"{worker.name} has not finished {label_of(task)} in {self.patience_seconds:g} seconds "
                "(rollout.timeout_seconds and launch.startup_seconds). The environment may be blocking its event loop."
            ) from None
        finally:
            self._under_way[worker] -= 1
        return Group(name, [unpack_trace(trace, task) for trace in traces])


@asynccontextmanager
async def dispatching(launch: LaunchedWorkers, key: str, player: Player) -> AsyncIterator[Dispatcher]:
    """The workers exit when the block ends."""
    workers = []
    async with AsyncExitStack() as stack:
        for number, (host, port) in enumerate(launch.env_worker_addresses, 1):
            name = f"The environment worker {number} on {host}"
            reader, writer = await _connect(name, str(host), int(port), launch.startup_seconds)
            writer.write(token(key) + player.sampler.context_tokens.to_bytes(8))
            workers.append(Channel(name, (reader, writer), partial(_sample, player.sampler)))
            stack.push_async_callback(workers[-1].close)
        patience = player.timeout_seconds + launch.startup_seconds
        yield Dispatcher(**vars(player), workers=workers, patience_seconds=patience)


async def _connect(
    name: str, host: str, port: int, seconds: float
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """A worker listens once it has loaded the environments."""
    try:
        async with asyncio.timeout(seconds):
            while True:
                try:
                    return await asyncio.open_connection(host, port, limit=LINE_BYTES)
                except OSError:
                    await asyncio.sleep(RETRY_SECONDS)
    except TimeoutError:
        raise RunError(f"{name} did not come up in {seconds:g} seconds (launch.startup_seconds).") from None


async def _sample(sampler: Sampler, prompt_ids: list[int], params: dict[str, Any]) -> Any:
    return COMPLETION.dump_python(await sampler.sample(prompt_ids, PARAMS.validate_python(params)))
