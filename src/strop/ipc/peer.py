"""The HTTP client for another role of the run. No call waits for ever."""

import asyncio
import logging
import random
import socket
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NoReturn, Protocol

import httpx

from strop.core.errors import PromptTooLong, RunError, UsageError
from strop.ipc.keys import bearer

DEATH_SECONDS = 4.0  # how long a peer may refuse connections before it counts as dead
POLL_SECONDS = 0.5
ATTEMPTS = 3
# A firewall may forget a quiet connection and tell neither end, while new ones to /health still succeed.
KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, option), value)
    for option, value in {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}.items()
    if hasattr(socket, option)
]

_losses: ContextVar[asyncio.Queue[BaseException] | None] = ContextVar("losses", default=None)


@asynccontextmanager
async def any_peer_lost() -> AsyncIterator[Callable[[], Coroutine[Any, Any, NoReturn]]]:
    """Yield a function that raises when any peer that was connected within the block dies or freezes."""
    losses: asyncio.Queue[BaseException] = asyncio.Queue()

    async def lost() -> NoReturn:
        raise await losses.get()

    outer = _losses.set(losses)
    try:
        yield lost
    finally:
        _losses.reset(outer)


class Timeouts(Protocol):
    """The part of the `[launch]` table that says how long a role may take to come up, and may stay silent."""

    @property
    def startup_seconds(self) -> float: ...

    @property
    def freeze_seconds(self) -> float: ...


class Liveness:
    """How long another process has been failing our checks on it.

    Failed checks are counted instead of timed, so that a pause of this process (Ctrl-Z) is not blamed on the other.
    """

    def __init__(self, name: str, freeze_seconds: float) -> None:
        self._name, self._limit, self._silent_seconds = name, freeze_seconds, 0.0

    def record(self, answered: bool, seconds: float) -> None:
        """Note one check, which stands for `seconds`. Raises once the process counts as frozen."""
        self._silent_seconds = 0 if answered else self._silent_seconds + seconds
        if self._silent_seconds >= self._limit:
            raise RunError(
                f"{self._name} has not answered for {self._limit:g} seconds (launch.freeze_seconds). "
                "Run again to resume."
            )


class ConnectionLost(RunError):
    """A request broke off, though the peer may live. Whether it took effect is unknown."""


class Peer:
    """Another role's HTTP server. Calls have no deadline, but fail when the peer stops answering `/health`."""

    def __init__(self, role: str, url: str, api_key: str | None, timeouts: Timeouts) -> None:
        self.name = f"The {role} at {url}"
        self.url = url
        self._startup_seconds, self._freeze_seconds = timeouts.startup_seconds, timeouts.freeze_seconds
        self._watcher: asyncio.Task[NoReturn] | None = None
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=16, keepalive_expiry=2)
        self._client = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": bearer(api_key)} if api_key else {},
            timeout=None,
            transport=httpx.AsyncHTTPTransport(limits=limits, socket_options=KEEPALIVE),
            trust_env=False,  # a proxy for the internet must not come between roles
        )

    async def connect(self) -> None:
        """Wait for the peer, which may start later than we do, and watch it from then on."""
        start = noticed = time.monotonic()
        startup_seconds = self._startup_seconds
        while await self.health() != "up":
            if time.monotonic() - start > startup_seconds:
                raise RunError(f"{self.name} did not come up in {startup_seconds:g} seconds (launch.startup_seconds).")
            if time.monotonic() - noticed > 30:
                logging.getLogger("strop").info("%s is not up yet.", self.name)
                noticed = time.monotonic()
            await asyncio.sleep(POLL_SECONDS / 5)
        self._watcher = asyncio.create_task(self._watch())
        self._watcher.add_done_callback(_report)

    async def lost(self) -> NoReturn:
        """Wait until the peer dies or freezes, and raise the `RunError` that says which."""
        assert self._watcher is not None
        await asyncio.shield(self._watcher)

    async def request(self, method: str, path: str, *, attempts: int = 1, **options: Any) -> httpx.Response:
        """The response, whatever its status. Give more `attempts` only to a request that is safe to repeat."""
        assert self._watcher is not None
        for attempt in range(1, attempts + 1):
            call = asyncio.create_task(self._client.request(method, path, **options))
            try:
                await asyncio.wait([call, self._watcher], return_when=asyncio.FIRST_COMPLETED)
                response = call.result() if call.done() else self._watcher.result()
            except httpx.TransportError as error:
                if await self.health() != "up":  # if the peer has died, the watcher's error is the clearer one
                    await asyncio.wait([self._watcher], timeout=DEATH_SECONDS + 2 * POLL_SECONDS)
                if self._watcher.done():
                    await self.lost()
                if attempt == attempts:
                    raise ConnectionLost(f"{self.name} dropped the connection during {path} ({error!r}).") from error
            else:
                break
            finally:
                call.cancel()
        if response.status_code in (401, 403):
            raise UsageError(f"{self.name} refused our key. Give every role the same STROP_API_KEY.")
        return response

    async def close(self) -> None:
        while self._watcher and self._watcher.cancel():  # the HTTP library can swallow one cancellation
            await asyncio.wait([self._watcher], timeout=POLL_SECONDS)
        await self._client.aclose()

    async def _watch(self) -> NoReturn:
        refused, liveness = 0.0, Liveness(self.name, self._freeze_seconds)
        while True:
            await asyncio.sleep(POLL_SECONDS)
            asked, health = time.monotonic(), await self.health()
            # Count a slow check towards the limit, so that a peer that froze and died is blamed before its dependants.
            waited = 0 if health == "up" else min(time.monotonic() - asked, DEATH_SECONDS / 2)
            refused = refused + POLL_SECONDS + waited if health == "refused" else waited
            if refused >= DEATH_SECONDS:
                raise RunError(f"{self.name} has died, or cannot be reached. Run again to resume.")
            liveness.record(health == "up", POLL_SECONDS + (health == "silent") * self._patience)

    @property
    def _patience(self) -> float:
        return min(5.0, self._freeze_seconds / 2)

    async def health(self) -> Literal["up", "refused", "silent"]:
        try:
            return "up" if (await self._client.get("/health", timeout=self._patience)).is_success else "refused"
        except httpx.TimeoutException:
            return "silent"
        except httpx.TransportError:
            return "refused"


def _report(watcher: asyncio.Task[NoReturn]) -> None:
    if not watcher.cancelled() and (error := watcher.exception()) and (losses := _losses.get()):
        losses.put_nowait(error)


class ServerClient(Peer):
    """An inference server, ours or vLLM's. Each task under a `deadline` may take `startup_seconds`."""

    async def open(self) -> list[dict[str, Any]]:
        """Wait for the server, and return the cards of its models."""
        await self.connect()
        async with self.deadline("describe its model"):
            return await self.cards()

    async def cards(self) -> list[dict[str, Any]]:
        with self.reading("/v1/models"):
            return [dict(card) for card in (await self.call("GET", "/v1/models"))["data"]]

    async def tokenize(self, model: str, text: str) -> list[int]:
        body = {"model": model, "prompt": text, "add_special_tokens": False}
        async with self.deadline("tokenize a text"):
            with self.reading("/tokenize"):
                return (await self.call("POST", "/tokenize", json=body))["tokens"]

    async def call(self, method: str, path: str, *, attempts: int = ATTEMPTS, hint: str = "", **options: Any) -> Any:
        """The JSON or the text of a successful answer. A busy server is asked again, until the caller's deadline."""
        delay = 0.05
        while (response := await self.request(method, path, attempts=attempts, **options)).status_code == 429:
            await asyncio.sleep(random.uniform(delay / 2, delay))
            delay = min(2 * delay, 2.0)
        if response.is_success:
            try:
                return response.json()
            except ValueError:
                return response.text
        try:
            reason = str(response.json()["error"]["message"])
        except (ValueError, LookupError, TypeError):
            reason = response.text
        message = f"{self.name} answered {path} with status {response.status_code}: {reason:.500}\n{hint}".strip()
        if "This model's maximum context length is" in reason:
            raise PromptTooLong(message)
        raise UsageError(message) if response.is_client_error else RunError(message)

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise RunError(f"{self.name} did not answer {path} as strop and vLLM do ({error!r}).") from error

    @asynccontextmanager
    async def deadline(self, task: str) -> AsyncIterator[None]:
        """vLLM goes on answering `/health` when its engine is stuck, so the peer's watch is not enough."""
        try:
            async with asyncio.timeout(self._startup_seconds):
                yield
        except TimeoutError:
            raise RunError(
                f"{self.name} did not {task} in {self._startup_seconds:g} seconds (launch.startup_seconds)."
            ) from None


def root_url(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")
