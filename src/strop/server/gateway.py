"""A base URL for each rollout that asks for one, behind which its chat answers."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Response

from strop.chat.chat import Chat, OutOfTurns, take_turn
from strop.chat.template import Template
from strop.core.errors import PromptTooLong, RolloutError, RunError, UsageError, describe
from strop.server.chat import answer_chat, model_list
from strop.server.drafts import Draft, Source
from strop.server.errors import ApiError, handle_errors
from strop.server.guard import Guard
from strop.server.listener import Listener, bind
from strop.server.requests import ChatRequest
from strop.server.responses import Json
from strop.server.settings import ServerSettings

MAX_REFUSALS = 16  # in a row; an agent that still asks after that many will not stop by itself

_GONE = "No rollout has this URL. It is valid only inside its `async with chat.base_url()` block."


class Gateway:
    """One server on loopback for all of a run's rollouts. The secret in a URL's path stands in for an API key."""

    def __init__(self, model: str, template: Template, context_tokens: int) -> None:
        self._episodes: dict[str, _Episode] = {}
        app = FastAPI(openapi_url=None)
        handle_errors(app)

        @app.post("/{secret}/v1/chat/completions")
        async def complete(secret: str, body: ChatRequest) -> Response:
            episode = self._episode(secret)
            return await answer_chat(body, [episode.reply(body) for _ in range(body.n)], model, template)

        @app.get("/{secret}/v1/models")
        async def models(secret: str) -> Json:
            self._episode(secret)
            return model_list(model, context_tokens)

        settings = ServerSettings(port=0)
        self._listener = Listener(Guard(app, settings), bind(settings))

    @asynccontextmanager
    async def host(self, chat: Chat) -> AsyncIterator[str]:
        """Errors that the agent sees only as a status are raised here, where the rollout sees them."""
        secret = secrets.token_hex(16)
        episode = self._episodes[secret] = _Episode(chat)
        try:
            async with episode.block:
                try:
                    yield f"{self._listener.url}/{secret}/v1"
                finally:
                    del self._episodes[secret]
                    episode.close()
        except Exception as error:
            if isinstance(error, RunError) or not (cause := episode.failure or episode.refusal):
                raise
            raise cause from error
        if cause := episode.failure or (None if chat.trace.nodes else episode.refusal):
            raise cause

    async def close(self) -> None:
        await self._listener.close()

    def _episode(self, secret: str) -> "_Episode":
        if secret not in self._episodes:
            raise ApiError(404, _GONE)
        return self._episodes[secret]


class _Episode:
    """A `failure` cancels the block at once. After a `refusal` the agent may still finish, or shorten its history."""

    def __init__(self, chat: Chat) -> None:
        self.block = asyncio.timeout(None)
        self.failure: Exception | None = None
        self.refusal: Exception | None = None
        self._chat = chat
        self._refusals = 0
        self._closed = False
        self._sampling: set[asyncio.Task[Draft]] = set()

    async def reply(self, body: ChatRequest) -> Source:
        if self._closed:
            raise ApiError(404, _GONE)
        task = asyncio.create_task(self._complete(body))
        self._sampling.add(task)
        task.add_done_callback(self._sampling.discard)
        try:
            yield await task
        except asyncio.CancelledError:
            if self._closed:
                raise ApiError(404, _GONE) from None
            raise

    def close(self) -> None:
        """Drop the requests in flight: a trace must not change once it is scored."""
        self._closed = True
        for task in self._sampling:
            task.cancel()

    async def _complete(self, body: ChatRequest) -> Draft:
        self.refusal = None
        try:
            turn = await take_turn(
                self._chat,
                body.history,
                body.offered_tools,
                body.params(0),
                body.variables,
                must_call=body.must_call,
                reading=body.reading,
            )
        except (UsageError, ApiError):
            raise
        except (PromptTooLong, OutOfTurns) as error:
            self.refusal, self._refusals = error, self._refusals + 1
            if self._refusals > MAX_REFUSALS:
                self._fail(error)
            raise
        except Exception as error:
            typed = isinstance(error, RunError | RolloutError)
            self._fail(error if typed else RolloutError(f"A request to the rollout's URL raised {describe(error)}."))
            raise ApiError(500, str(self.failure)) from error
        self._refusals = 0
        return Draft(turn.context.whole.token_ids, turn.completion, turn.context.opening)

    def _fail(self, error: Exception) -> None:
        if self.failure is None:
            self.failure = error
            self.block.reschedule(0)
