"""`openenv`: an OpenEnv server's environment. Each rollout is one session on its WebSocket.

The `openenv` package is not used, because it needs version 1 of `mcp` and so cannot be installed beside version 2.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import httpx
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from strop.chat.chat import Chat, take_turn, takes_images
from strop.core.concurrency import in_daemon_thread
from strop.core.errors import RolloutError, UsageError, describe, nearest
from strop.core.functions import import_extra
from strop.core.message import Message
from strop.core.task import Task
from strop.core.trace import Trace
from strop.data.splits import GeneratedCount
from strop.envs.env import Env, turns
from strop.envs.text import visible_text
from strop.envs.tool_results import MCPResult
from strop.envs.tools import RemoteTool, Toolbox, ToolError
from strop.rewards.reward import Reward

MAX_MESSAGE_BYTES = 100 * 2**20  # as in OpenEnv's client
MAX_OBSERVATION_CHARS = 100_000
RETRY_SECONDS = 0.05


def load(
    url: str,
    system_prompt: str | None = None,
    options: dict[str, Any] | None = None,
    fields: list[str] | None = None,
    count: GeneratedCount = 2000,
    eval_count: GeneratedCount = 256,
    seed: NonNegativeInt = 0,
    max_turns: PositiveInt = 50,
    timeout_seconds: PositiveFloat = 60,
) -> Env:
    """The environment on a running OpenEnv server. Needs the extra `openenv`.

    Args:
        url: The server's address, such as http://127.0.0.1:8000.
        system_prompt: Comes before the first observation, and should explain the task.
        options: Arguments for the environment's reset, besides the seed.
        fields: The fields of an observation that the model sees. By default all but metadata.
        count: Training episodes, each with a seed of its own.
        eval_count: Evaluation episodes, with other seeds.
        seed: The first of those seeds, which are consecutive.
        max_turns: Replies after which an unfinished episode ends, with the rewards that it has earned.
        timeout_seconds: The time that the server may take for one reset or step.
    """
    import_extra("websockets.asyncio.client", "openenv")
    if not url.startswith(("http://", "https://")):
        raise UsageError(f'The OpenEnv url is "{url}". It must start with http:// or https://.')
    if "seed" in (options or {}):
        raise UsageError("Each OpenEnv episode has a seed of its own. Set the option seed, and not options.seed.")
    server = _Server(url.rstrip("/"), options or {}, fields, timeout_seconds)
    try:  # in a thread, because this one may already run an event loop
        actions = in_daemon_thread(lambda: asyncio.run(server.actions(seed))).result()
    except RolloutError as error:
        raise UsageError(str(error)) from None

    async def rollout(task: Task, chat: Chat) -> None:
        async with server.session(task.info["seed"]) as session:
            opening = [Message(role="system", content=system_prompt)] if system_prompt else []
            opening.append(Message(role="user", content=server.text_of(session.first) or "Begin."))
            if isinstance(actions, str):
                await _reply_with_text(chat, session, opening, actions)
            else:
                await _call_tools(chat, session, opening, actions)
            chat.trace.info["done"] = session.done

    tasks = [Task(f"OpenEnv episode {each}", info={"seed": each}) for each in range(seed, seed + eval_count + count)]
    rewards = [Reward(turns), Reward(done, weight=0)]
    return Env(tasks[eval_count:], eval_tasks=tasks[:eval_count], rollout=rollout, rewards=rewards, max_turns=max_turns)


def done(trace: Trace) -> float:
    return float(trace.info.get("done") is True)


async def _reply_with_text(chat: Chat, session: "_Session", messages: list[Message], key: str) -> None:
    while not session.done:
        reply = await chat.say(messages)
        try:
            text = session.server.text_of(await session.step(chat, {key: visible_text(reply.content)}))
        except ToolError as error:
            text = f"Error: {error}"
        messages = [Message(role="user", content=text or "Go on.")]


@dataclass(frozen=True)
class _Action:
    """An action that the model takes by calling a tool. `is_mcp` if the environment itself defines that tool."""

    name: str
    description: str
    input_schema: Mapping[str, Any]
    is_mcp: bool


async def _call_tools(chat: Chat, session: "_Session", messages: list[Message], actions: Sequence[_Action]) -> None:
    async def call(action: _Action, arguments: dict[str, Any]) -> str | MCPResult:
        if not action.is_mcp:
            return session.server.text_of(await session.step(chat, arguments))
        seen = await session.step(chat, {"type": "call_tool", "tool_name": action.name, "arguments": arguments})
        if error := seen.get("error"):
            if error["error_type"] == "transport_error":
                raise session.server.error(f"could not reach its tool: {error['message']}")
            raise ToolError(error["message"])
        result = seen.get("result")
        is_mcp_result = isinstance(result, dict) and isinstance(result.get("content"), list)
        return MCPResult(result) if is_mcp_result else _as_text(result)  # type: ignore[arg-type]

    tools = [RemoteTool(each.name, each.description, each.input_schema, partial(call, each)) for each in actions]
    toolbox = Toolbox(tools, None, MAX_OBSERVATION_CHARS)
    # Unlike `chat.say`, this runs the last turn's calls, which may earn rewards, and stops as soon as the episode does.
    while not session.done:
        turn = await take_turn(chat, messages, toolbox.schemas)
        if not (reply := turn.reply.message).tool_calls or turn.completion.finish_reason == "length":
            return
        messages = [*messages, reply, *await toolbox.answer(reply, chat.trace, takes_images(chat))]


class _Full(RolloutError):
    """The server has no free session."""


@dataclass
class _Server:
    url: str
    options: Mapping[str, Any]
    fields: Sequence[str] | None
    timeout_seconds: float
    _queues: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = field(default_factory=WeakKeyDictionary)
    _was_full: bool = False

    @property
    def is_local(self) -> bool:
        return urlsplit(self.url).hostname in ("localhost", "127.0.0.1", "::1")

    def error(self, what: str, kind: type[RolloutError] = RolloutError) -> RolloutError:
        return kind(f"The OpenEnv server at {self.url} {what.rstrip('.'):.1000}.")

    async def actions(self, seed: int) -> str | list[_Action]:
        """The name of the action's one text field if it has one, and otherwise the tools to offer."""
        try:
            response = httpx.get(f"{self.url}/schema", timeout=self.timeout_seconds, trust_env=not self.is_local)
            schemas = response.raise_for_status().json()
            action, observed = schemas["action"], schemas["observation"].get("properties", {})
        except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
            raise self.error(f"gave no schema. Check that it is running. {describe(error)}") from None
        properties = {name: value for name, value in action.get("properties", {}).items() if name != "metadata"}
        try:
            async with asyncio.timeout(2 * self.timeout_seconds), self.session(seed) as session:
                known = {*observed, *session.first}
                for name in self.fields or ():
                    if name not in known:
                        raise self.error(f'has no field "{name}" in its observations. {nearest(name, known)}')
                if not properties or {"tool_name", "arguments"} <= properties.keys():
                    with suppress(ToolError):  # it is not an MCP environment after all
                        listed = await session.request("step", {"type": "list_tools"})
                        if tools := listed["observation"].get("tools"):
                            return [_Action(t["name"], t["description"], t["input_schema"], True) for t in tools]
        except TimeoutError:
            raise self.error("has no free session. Raise its max_concurrent_envs, or stop its other clients") from None
        if [schema.get("type") == "string" and "enum" not in schema for schema in properties.values()] == [True]:
            return next(iter(properties))
        parameters = {"type": "object", "properties": properties}
        parameters |= {key: action[key] for key in ("required", "$defs") if key in action}
        return [_Action("step", action.get("description") or "Take an action.", parameters, False)]

    @asynccontextmanager
    async def session(self, seed: int) -> AsyncIterator["_Session"]:
        """A new episode. While the server is full, rollouts queue, and only the first keeps asking."""
        try:
            session = await self._open(seed)
        except _Full:
            if not self._was_full:
                self._was_full = True
                logging.getLogger("strop").warning(
                    "The OpenEnv server at %s is full, so rollouts wait. Raise its max_concurrent_envs.", self.url
                )
            async with self._queues.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
                while True:
                    with suppress(_Full):
                        session = await self._open(seed)
                        break
                    await asyncio.sleep(RETRY_SECONDS)
        try:
            yield session
        finally:
            await session.close()

    async def _open(self, seed: int) -> "_Session":
        from websockets.asyncio.client import connect
        from websockets.exceptions import WebSocketException

        try:
            socket = await connect(
                f"ws{self.url.removeprefix('http')}/ws",
                open_timeout=self.timeout_seconds,
                close_timeout=1,
                max_size=MAX_MESSAGE_BYTES,
                ping_interval=None,  # every request has its own deadline
                proxy=None if self.is_local else True,
            )
        except (OSError, WebSocketException) as error:
            raise self.error(f"cannot be reached: {describe(error)}") from None
        session = _Session(self, socket)
        try:
            await session.reset(seed)
        except BaseException:
            await session.close()
            raise
        return session

    def text_of(self, observation: Mapping[str, Any]) -> str:
        """A single field is shown as it is, and several as JSON. Metadata may give the answer away."""
        names = self.fields or [name for name in observation if name != "metadata"]
        shown = {name: observation[name] for name in names if observation.get(name) not in (None, "", [], {})}
        return _as_text(next(iter(shown.values())) if len(names) == 1 else shown) if shown else ""


class _Session:
    """One episode. It never reconnects, because a new connection would be a new episode."""

    def __init__(self, server: _Server, socket: Any) -> None:
        self.server, self._socket = server, socket
        self.first: Mapping[str, Any] = {}
        self.done = False
        self._in_order = asyncio.Lock()  # the calls of one reply

    async def reset(self, seed: int) -> None:
        try:
            result = await self.request("reset", {**self.server.options, "seed": seed})
        except ToolError as error:
            raise self.server.error(f"refused to reset: {error}") from None
        self.first, self.done = result["observation"], bool(result.get("done"))

    async def step(self, chat: Chat, action: Mapping[str, Any]) -> Mapping[str, Any]:
        """Take the action, give its reward to the latest reply, and return the observation."""
        async with self._in_order:
            if self.done:
                raise ToolError("the episode is over")
            result = await self.request("step", action)
            self.done = bool(result.get("done"))
            if result.get("reward") is not None:
                chat.reward(result["reward"])
            return result["observation"]

    async def request(self, kind: str, data: Mapping[str, Any]) -> Mapping[str, Any]:
        """Raises `ToolError` if the server finds `data` invalid, and `RolloutError` for any other failure."""
        from websockets.exceptions import ConnectionClosed

        try:
            async with asyncio.timeout(self.server.timeout_seconds):
                with suppress(ConnectionClosed):  # a full server says so and closes, before it reads anything
                    await self._socket.send(json.dumps({"type": kind, "data": data}))
                reply = json.loads(await self._socket.recv())
            result = reply["data"]
            if reply["type"] != "error":
                return {**result, "observation": dict(result["observation"])}
            code, message = result.get("code"), result["message"]
        except TimeoutError:
            raise self.server.error(f"took over {self.server.timeout_seconds:g} seconds to {kind}") from None
        except ConnectionClosed:
            raise self.server.error("has died or closed the connection") from None
        except (ValueError, KeyError, TypeError) as error:
            raise self.server.error(f"sent a reply that cannot be read: {describe(error)}") from None
        if code == "VALIDATION_ERROR":
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in result.get("errors", ()))
            raise ToolError("; ".join(problems) or message)
        raise self.server.error(f"failed to {kind}: {message}", _Full if code == "CAPACITY_REACHED" else RolloutError)

    async def close(self) -> None:
        await self._socket.close()


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
