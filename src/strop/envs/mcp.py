"""The tools of an MCP server, through the official client.

All connections live on one event loop in a background thread, because a server is first contacted while its environment
loads, which is before a run's loop starts, and because a shared connection outlives the rollout that opened it.
"""

import asyncio
import math
import os
import shlex
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from strop.core.errors import RolloutError, UsageError, describe, nearest
from strop.core.functions import import_extra
from strop.core.system import usable_cores
from strop.envs.tool_results import MCPResult
from strop.envs.tools import RemoteTool, ToolError

if TYPE_CHECKING:
    from mcp import Client

T = TypeVar("T")

START_SECONDS = 300  # npx and the like download the server first
HEALTH_SECONDS = 60
MAX_TOOL_PAGES = 100

_rollout_connections: ContextVar[Mapping["MCPServer", "_Connection"]] = ContextVar("mcp")


class MCPServer:
    """An MCP server whose tools the model may call: `Env(tools=[MCPServer(...)])`. Needs the extra `mcp`.

    Args:
        server: The command that starts it, as a string or a list, or its Streamable HTTP URL.
        shared: Use one process or HTTP session for all rollouts. By default each rollout has its own.
        tools: The names of the tools to offer the model. By default all.
        env: Environment variables for the command, which inherits only a few, such as PATH and HOME.
        headers: HTTP headers for the URL, such as Authorization.
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        shared: bool = False,
        tools: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        import_extra("mcp.client.client", "mcp")
        if isinstance(tools, str):
            raise UsageError(f"tools is {tools!r:.80}. Give a list of names, as in tools=[{tools!r:.80}].")
        if isinstance(server, str) and server.startswith(("http://", "https://")):
            url = urlsplit(server)  # messages leave out the user name and the query, which may be credentials
            name, transport = url.netloc.rpartition("@")[2] + url.path, partial(_http, server, headers)
        elif isinstance(server, Sequence) and (
            command := shlex.split(server) if isinstance(server, str) else [str(word) for word in server]
        ):
            name, transport = " ".join(command[:2]), partial(_stdio, command, env)
        else:
            raise UsageError(f"MCPServer was given {server!r:.80}. Give the server's command or its URL.")
        self._connect = partial(_Connection, f'The MCP server "{name}"', transport)
        self._shared: _Connection | None = None
        connection = self._connect()
        try:
            self._tools = _offered(connection, tools)
            if shared:
                self._share(connection)
        finally:
            if not self._shared:
                connection.close()

    async def call(self, name: str, arguments: Mapping[str, Any] | None = None) -> str:
        """Call a tool on the current rollout's server, from a rollout function or an async reward. Returns its text."""
        return (await self._result(name, arguments)).text

    async def _result(self, name: str, arguments: Mapping[str, Any] | None) -> MCPResult:
        if (connection := _rollout_connections.get({}).get(self)) is None:
            raise RolloutError("MCPServer.call works only while a rollout runs, and with the server in Env(tools=).")
        result = await asyncio.wrap_future(connection.submit(partial(_call, name, dict(arguments or {}))))
        if result.get("is_error"):
            raise ToolError(MCPResult(result).text)
        return MCPResult(result)

    def _share(self, connection: "_Connection") -> None:
        self._shared = connection
        weakref.finalize(self, connection.close)

    def _for_rollout(self, stack: ExitStack) -> "_Connection":
        if self._shared is None:
            stack.callback((connection := self._connect()).close)
            return connection
        if self._shared.failure:
            self._share(self._connect())
        return self._shared


def with_server_tools(tools: Iterable[Callable[..., Any] | MCPServer]) -> list[Callable[..., Any] | RemoteTool]:
    """Replace each server by its tools."""
    offered: list[Callable[..., Any] | RemoteTool] = []
    for each in tools:
        if isinstance(each, MCPServer):
            offered += [
                RemoteTool(tool.name, tool.description or "", tool.input_schema, partial(each._result, tool.name))
                for tool in each._tools
            ]
        else:
            offered.append(each)
    return offered


@asynccontextmanager
async def connected(servers: Sequence[MCPServer]) -> AsyncIterator[None]:
    """Give one rollout its servers. It fails unless they answer both before and after it.

    The first check keeps start-up out of a tool's time limit. The second catches a server that hung, which the model
    saw only as a slow tool, or that died after its last call.
    """
    with ExitStack() as stack:
        connections = {server: server._for_rollout(stack) for server in servers}
        _rollout_connections.set(connections)  # each rollout is a task, with a context of its own
        for connection in connections.values():
            await connection.check()
        yield
        for connection in connections.values():
            await connection.check()


class _Connection:
    """One server process or HTTP session. It starts at once, and any thread may use it."""

    def __init__(self, label: str, transport: Callable[[AsyncExitStack], Any]) -> None:
        self.label = label
        self.failure = ""
        self._client: Client | None = None
        self._settled = asyncio.Event()  # it has started or failed
        self._scope: Any = None
        self._closed = False
        self._loop, starting = _background(os.getpid())
        self._holder = asyncio.run_coroutine_threadsafe(self._hold(transport, starting), self._loop)

    def submit(self, request: Callable[["Client"], Awaitable[T]]) -> Future[T]:
        """Run a request once the server has started. Any failure is a `RolloutError`."""
        return asyncio.run_coroutine_threadsafe(self._run(request), self._loop)

    async def check(self) -> None:
        await asyncio.wrap_future(self.submit(self._probe))

    def close(self) -> None:
        self._closed = True
        self._loop.call_soon_threadsafe(lambda: self._scope and self._scope.cancel())

    async def _hold(self, transport: Callable[[AsyncExitStack], Any], starting: asyncio.Semaphore) -> None:
        """The client must be entered and left in one task. Only anyio's cancellation lets it stop its process."""
        import anyio
        from mcp import Client

        try:
            with anyio.CancelScope() as self._scope:
                async with AsyncExitStack() as stack:
                    async with starting:
                        if self._closed:
                            return
                        self._scope.deadline = anyio.current_time() + START_SECONDS
                        self._client = await stack.enter_async_context(Client(transport(stack), cache=None))
                        self._scope.deadline = math.inf
                    self._settled.set()
                    await anyio.sleep_forever()
            if not self._closed:
                self._fail(f"did not start within {START_SECONDS} seconds")
        except Exception as error:
            self._fail(f"{'failed' if self._client else 'could not be started or reached'}: {_cause(error)}")
        finally:
            self._fail("was closed")
            self._settled.set()

    async def _run(self, request: Callable[["Client"], Awaitable[T]]) -> T:
        await self._settled.wait()
        if self.failure or not self._client:
            raise RolloutError(self.failure)
        try:
            return await request(self._client)
        except Exception as error:
            from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

            if isinstance(error, ConnectionClosedError | SessionNotFoundError):
                self._fail(f"has died or closed the connection: {_cause(error)}")
            raise RolloutError(self.failure or f"{self.label} failed: {_cause(error)}.") from None

    async def _probe(self, client: "Client") -> None:
        try:
            await asyncio.wait_for(client.list_tools(), HEALTH_SECONDS)  # newer versions of MCP have no ping
        except TimeoutError:
            self._fail(f"gave no answer for {HEALTH_SECONDS} seconds")
            raise

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or f"{self.label} {reason}."
        self.close()


@cache
def _background(pid: int) -> tuple[asyncio.AbstractEventLoop, asyncio.Semaphore]:
    """This process's loop for connections, and a limit on how many servers start at once."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="mcp", daemon=True).start()
    return loop, asyncio.Semaphore(2 * usable_cores())


def _stdio(command: Sequence[str], env: Mapping[str, str] | None, stack: AsyncExitStack) -> Any:
    from mcp import StdioServerParameters, stdio_client

    from strop.ipc.process import dies_with_parent

    server = StdioServerParameters(
        command=command[0], args=list(command[1:]), env={**(env or {}), **dies_with_parent()}
    )
    return stdio_client(server, errlog=None)  # type: ignore[arg-type]  # inherit it: a notebook's sys.stderr is no file


def _http(url: str, headers: Mapping[str, str] | None, stack: AsyncExitStack) -> Any:
    import httpx2
    from mcp.client.streamable_http import streamable_http_client

    client = httpx2.AsyncClient(headers=headers, timeout=None)  # every request has a deadline of strop's
    stack.push_async_callback(client.aclose)
    return streamable_http_client(url, http_client=client, keep_open_on_network_error=True)


def _offered(connection: _Connection, names: Sequence[str] | None) -> list[Any]:
    try:
        tools = {tool.name: tool for tool in connection.submit(_list_tools).result()}
    except RolloutError as error:
        raise UsageError(str(error)) from None
    if not tools:
        raise UsageError(f"{connection.label} has no tools.")
    for name in names or ():
        if name not in tools:
            raise UsageError(f'{connection.label} has no tool "{name}". {nearest(name, tools)}')
    return [tools[name] for name in (tools if names is None else names)]


async def _list_tools(client: "Client") -> list[Any]:
    tools, cursor = [], None
    for _ in range(MAX_TOOL_PAGES):
        page = await asyncio.wait_for(client.list_tools(cursor=cursor), HEALTH_SECONDS)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError(f"its list of tools has over {MAX_TOOL_PAGES} pages")


async def _call(name: str, arguments: dict[str, Any], client: "Client") -> dict[str, Any]:
    from mcp import MCPError
    from mcp.types import INVALID_PARAMS

    try:
        return (await client.call_tool(name, arguments)).model_dump()
    except MCPError as error:
        if error.code != INVALID_PARAMS:  # the only protocol error that is the caller's fault
            raise
        return {"is_error": True, "content": [{"text": error.message}]}


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return describe(error).rstrip(".")
