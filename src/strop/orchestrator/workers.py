"""Environment workers: processes that run and score groups of rollouts for the orchestrator.

Sampling stays with the orchestrator, so that it alone routes requests and checks the servers' weight versions.
Thousands of rollouts may be waiting for a reply at once, so the two talk by RPC over one connection, and not by HTTP.
"""

import asyncio
import copy
import socket
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

from pydantic import TypeAdapter

from strop.core.errors import RolloutError, RunError, UsageError
from strop.core.images import ImageSpan
from strop.core.records import rollout_record, trace_from
from strop.core.sampler import Completion, Sampler, SamplingParams, Weights, routing_from_text, routing_to_text
from strop.core.task import Task, label_of
from strop.core.trace import Group, Trace, mark_out_of_turns, reward_seconds, truncation_of
from strop.envs.env import Env
from strop.ipc.addresses import host_and_port, listen
from strop.ipc.keys import bearer, is_authorized
from strop.ipc.rpc import Connection, over_socket
from strop.orchestrator.rollouts import RolloutRunner

RETRY_SECONDS = 0.2
GREETING_SECONDS = 10
_PARAMS, _COMPLETION = TypeAdapter(SamplingParams), TypeAdapter(Completion)
_SPANS = TypeAdapter(tuple[ImageSpan, ...])


@dataclass(frozen=True, kw_only=True)
class Dispatcher(RolloutRunner):
    """The orchestrator's end. A group goes to the worker that has the fewest under way."""

    workers: Mapping[str, Connection]
    patience_seconds: float
    service: "_SamplerService"
    _indices: dict[str, dict[int, int]] = field(default_factory=dict)

    async def group(self, name: str, env: Env, task: Task, size: int, seed: int) -> Group:
        async with self.admission.group(self.sampler, size) as sampler:
            with self.service.serving(sampler) as number:
                return await self._dispatch(name, env, task, size=size, seed=seed, number=number)

    async def _dispatch(self, name: str, env: Env, task: Task, **group: int) -> Group:
        # A task may hold any object, so only its index is sent, and its id to check that by.
        if name not in self._indices:
            self._indices[name] = {id(each): index for index, each in enumerate(_all_tasks(env))}
        which = {"name": name, "index": self._indices[name][id(task)], "task_id": task.id}
        sampling = {"params": _PARAMS.dump_python(self.params), "context_tokens": self.sampler.context_tokens}
        worker = min(self.workers, key=lambda worker: self.workers[worker].pending)
        try:
            async with asyncio.timeout(self.patience_seconds):
                call = self.workers[worker].call("group", **which, **sampling, **group)
                records = await asyncio.wrap_future(call)
        except TimeoutError:
            raise RunError(
                f"{worker} has not finished {label_of(task)} in {self.patience_seconds:g} seconds "
                "(rollout.timeout_seconds and launch.startup_seconds). The environment may be blocking its event loop."
            ) from None
        return Group(name, [_received(record, task) for record in records])


class _SamplerService:
    """Answers the workers' requests, each with the sampler of the group whose number it gives."""

    def __init__(self) -> None:
        self._samplers: dict[int, Sampler] = {}
        self._numbers = count()

    @contextmanager
    def serving(self, sampler: Sampler) -> Iterator[int]:
        self._samplers[number := next(self._numbers)] = sampler
        try:
            yield number
        finally:
            del self._samplers[number]

    async def sample(self, number: int, prompt_ids: list[int], params: dict[str, Any]) -> Any:
        if number not in self._samplers:
            raise RolloutError("The rollout's group has already ended.")
        completion = await self._samplers[number].sample(prompt_ids, _PARAMS.validate_python(params))
        plain = _COMPLETION.dump_python(replace(completion, kept=list(map(list, completion.kept)), routing=None))
        return plain, routing_to_text(completion.routing)


@asynccontextmanager
async def dispatching(
    runner: RolloutRunner, urls: Sequence[str], key: str, startup_seconds: float
) -> AsyncIterator[Dispatcher]:
    """A runner whose groups run on the workers at `urls`. They exit when the block ends."""
    workers, service = {}, _SamplerService()
    with ExitStack() as stack:
        for number, url in enumerate(urls, 1):
            name = f"The environment worker {number} on {host_and_port(url)[0]}"
            try:
                connected = await asyncio.wait_for(_connect(url, key), startup_seconds)
            except TimeoutError:
                raise RunError(
                    f"{name} did not come up in {startup_seconds:g} seconds (launch.startup_seconds)."
                ) from None
            lost = partial(str, f"{name} has died, or cannot be reached. Run again to resume.")
            workers[name] = over_socket(connected, why_closed=lost, service=service, loop=asyncio.get_running_loop())
            stack.callback(workers[name].close)
        patience = runner.timeout_seconds + startup_seconds
        yield Dispatcher(**vars(runner), workers=workers, patience_seconds=patience, service=service)


class Worker:
    """A worker's end. A copy of it is each group's `Sampler`, and asks the orchestrator for each reply."""

    # Both come with each group.
    context_tokens = 0
    _number = 0

    def __init__(self, envs: Mapping[str, Env]) -> None:
        self._envs, self._tasks = envs, {name: _all_tasks(env) for name, env in envs.items()}

    async def serve(self, runner: RolloutRunner, url: str, key: str) -> None:
        """Work for the first caller that has the key, until it leaves."""
        self._runner, connected = runner, await _accept(url, key)
        self._connection = over_socket(connected, service=self, loop=asyncio.get_running_loop())
        try:
            await asyncio.wrap_future(self._connection.closed)
        finally:
            self._connection.close()

    async def group(
        self,
        name: str,
        index: int,
        task_id: str,
        params: dict[str, Any],
        context_tokens: int,
        size: int,
        seed: int,
        number: int,
    ) -> list[dict[str, Any]]:
        if index >= len(tasks := self._tasks.get(name, ())) or tasks[index].id != task_id:
            raise UsageError(
                f'The environment "{name}" has other tasks in a worker than in the orchestrator. With '
                "launch.env_workers, it must give the same ones each time that it is loaded: seed what is random in it."
            )
        self.context_tokens = context_tokens
        sampler = copy.copy(self)
        sampler._number = number
        runner = replace(self._runner, sampler=sampler, params=_PARAMS.validate_python(params))
        group = await runner.group(name, self._envs[name], tasks[index], size, seed)
        return list(map(_sent, group.traces))

    async def sample(self, prompt_ids: Sequence[int], params: SamplingParams) -> Completion:
        call = self._connection.call(
            "sample", number=self._number, prompt_ids=list(map(int, prompt_ids)), params=_PARAMS.dump_python(params)
        )
        plain, routing = await asyncio.wrap_future(call)
        return replace(_COMPLETION.validate_python(plain), routing=routing_from_text(routing))

    async def update(self, weights: Weights) -> None:
        raise AssertionError("Only the orchestrator updates the sampler.")


def _sent(trace: Trace) -> dict[str, Any]:
    """A trace without its task, and with the parts that a run needs but does not store."""
    draws = [
        (node._kept, routing_to_text(node._routing), node._allowed, _SPANS.dump_python(tuple(node._images)))
        for node in trace.nodes
    ]
    return rollout_record(trace) | {"seconds": reward_seconds(trace), "draws": draws, "limit": truncation_of(trace)}


def _received(record: Mapping[str, Any], task: Task) -> Trace:
    trace = trace_from({"format": 1, "task": {"prompt": ""}, **record})
    trace.task = task
    trace.nodes = [
        replace(
            node,
            _kept=kept,
            _routing=routing_from_text(routing),
            _allowed=allowed,
            _images=_SPANS.validate_python(images),
        )
        for node, (kept, routing, allowed, images) in zip(trace.nodes, record["draws"], strict=True)
    ]
    reward_seconds(trace).update(record["seconds"])
    if record["limit"] == "turns":
        mark_out_of_turns(trace)
    return trace


def _all_tasks(env: Env) -> Sequence[Task]:
    return [*env.tasks, *env.eval_tasks]


async def _connect(url: str, key: str) -> socket.socket:
    """A worker listens once it has loaded the environments. It reads our key, and then answers with an empty line."""
    while True:
        with suppress(OSError):
            reader, writer = await asyncio.open_connection(*host_and_port(url))
            writer.write(f"{bearer(key)}\n".encode())
            with closing(writer):
                if await reader.read(1):
                    return writer.get_extra_info("socket").dup()
        await asyncio.sleep(RETRY_SECONDS)


async def _accept(url: str, key: str) -> socket.socket:
    accepted: asyncio.Queue[socket.socket] = asyncio.Queue()

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, ValueError):
            if is_authorized((await asyncio.wait_for(reader.readline(), GREETING_SECONDS)).decode("latin-1"), key):
                writer.write(b"\n")
                accepted.put_nowait(writer.get_extra_info("socket").dup())

    server = await asyncio.start_server(greet, sock=listen(*host_and_port(url)))
    try:
        return await accepted.get()
    finally:
        server.close()
