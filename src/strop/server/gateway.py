"""The server behind `chat.base_url()`: a URL for each rollout, with OpenAI's and Anthropic's APIs to its chat."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache

from fastapi import FastAPI, Request, Response
from starlette.types import Message, Receive, Scope, Send

from strop.chat.chat import Chat, OutOfTurns, failures_of, take_turn, template_variables
from strop.chat.template import Template, Variables
from strop.core.errors import NoGrammars, PromptTooLong, RewardError, RolloutError, RunError, UsageError, describe
from strop.core.sampler import SamplingParams
from strop.ipc.listener import Listener
from strop.server.anthropic_messages import MessagesRequest, create_message
from strop.server.errors import ERROR_HANDLERS, ApiError
from strop.server.generation import Prompts, answer_chat, model_list
from strop.server.guard import RequestGuard
from strop.server.images import decode_ahead
from strop.server.openai_responses import ResponsesRequest, create_response
from strop.server.requests import ChatRequest
from strop.server.responses import Json, OutputStream, RequestOutput
from strop.server.schemas import TokenCount
from strop.server.settings import ServerSettings
from strop.server.translation import ChatEndpoint, ConversationStore

STORED_MIB = 16  # of conversations, for each rollout

_GONE = "No rollout has this URL. It is valid only inside its `async with chat.base_url()` block."


class Gateway:
    """One loopback server for all of a run's rollouts. The secret in each URL's path acts as its API key."""

    def __init__(self, model: str, template: Template, context_tokens: int) -> None:
        self._episodes: dict[str, _Episode] = {}
        app = FastAPI(openapi_url=None, exception_handlers=ERROR_HANDLERS)
        prompts = cache(lambda: Prompts(template, context_tokens))  # this reads the whole vocabulary

        def endpoint(secret: str, request: Request) -> ChatEndpoint:
            episode = self._episode(secret)

            async def start(body: ChatRequest) -> list[OutputStream]:
                params = body.params(0)
                await decode_ahead(body.history, template)
                request.state.reached_chat = True
                return [episode.reply(body, params) for _ in range(body.n)]

            return ChatEndpoint(model, template, start, episode.store)

        @app.post("/{secret}/v1/chat/completions")
        async def complete(secret: str, body: ChatRequest, request: Request) -> Response:
            return await answer_chat(body, await endpoint(secret, request).start(body), model, template)

        @app.post("/{secret}/v1/responses")
        async def response(secret: str, body: ResponsesRequest, request: Request) -> Response:
            self._episode(secret).uses_responses = True
            return await create_response(body, endpoint(secret, request))

        # Anthropic's SDK adds /v1 to its base URL, and a rollout's URL already ends with it.
        @app.post("/{secret}/v1/messages")
        @app.post("/{secret}/v1/v1/messages")
        async def message(secret: str, body: MessagesRequest, request: Request) -> Response:
            return await create_message(body, endpoint(secret, request))

        @app.post("/{secret}/v1/messages/count_tokens")
        @app.post("/{secret}/v1/v1/messages/count_tokens")
        async def count_tokens(secret: str, body: MessagesRequest) -> TokenCount:
            episode = self._episode(secret)
            chat = body.chat(body.conversation(episode.store))
            chat.chat_template_kwargs = {**episode.task_variables, **chat.variables}
            return await prompts().count(chat)

        @app.get("/{secret}/v1/models")
        async def models(secret: str) -> Json:
            self._episode(secret)
            return model_list(model, context_tokens)

        settings = ServerSettings(port=0).for_images() if template.takes_images else ServerSettings(port=0)
        self._stored_mib = max(STORED_MIB, settings.max_body_mib)
        self._app = RequestGuard(app, settings, configurable=False)
        self._listener = Listener(self._serve, settings.bind())

    @asynccontextmanager
    async def host(self, chat: Chat) -> AsyncIterator[str]:
        """Serve the chat within the block. An error that the agent saw only as an HTTP status is raised here."""
        secret = secrets.token_hex(16)
        episode = self._episodes[secret] = _Episode(chat, self._stored_mib)
        try:
            async with episode.failures.watch(), episode.block:
                try:
                    yield f"{self._listener.url}/{secret}/v1"
                finally:
                    del self._episodes[secret]
                    episode.close()
        except Exception as error:
            if isinstance(error, RunError):
                raise
            if episode.error:
                raise episode.error from None
            if episode.uses_responses and episode.cut_off and not isinstance(error, RewardError):
                # Clients raise on an "incomplete" response. As an error, rambling would never get a low reward.
                raise PromptTooLong("The agent gave up after a reply reached the token limit.") from error
            raise
        if episode.error and (episode.failure or not chat.trace.nodes):
            raise episode.error

    async def close(self) -> None:
        await self._listener.close()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The ASGI app. A request that is refused before it reaches the chat is recorded as a failure of that chat."""
        secret, _, route = scope["path"].removeprefix("/").partition("/")
        episode, state = self._episodes.get(secret), scope.setdefault("state", {})
        if episode is None or scope["method"] != "POST":  # a failed GET is only a client probing for routes
            await self._app(scope, receive, send)
            return
        failures_before, status = episode.failures.total, 0

        async def send_and_record(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            elif 400 <= status < 500 and "reached_chat" not in state:
                reason = json.loads(message["body"])["error"]["message"]
                refusal = RolloutError(f"The rollout's URL refused POST /{route:.80} with status {status}: {reason}")
                episode.failures.add(refusal, failures_before)
            await send(message)

        await self._app(scope, receive, send_and_record)

    def _episode(self, secret: str) -> "_Episode":
        if secret not in self._episodes:
            raise ApiError(404, _GONE)
        return self._episodes[secret]


class _Episode:
    """One served chat.

    `failure` is a sampler error, which cancels the `base_url()` block at once. `failures` are refused requests, which
    the agent may retry.
    """

    def __init__(self, chat: Chat, stored_mib: float) -> None:
        self.block = asyncio.timeout(None)
        self.failure: Exception | None = None
        self.failures = failures_of(chat)
        self.store = ConversationStore(stored_mib)
        self.uses_responses = False
        self.cut_off = False  # whether the latest reply reached the token limit
        self._chat = chat
        self._closed = False
        self._sampling: set[asyncio.Task[RequestOutput]] = set()

    @property
    def error(self) -> Exception | None:
        error = self.failure or self.failures.error
        return (
            RolloutError(f"The rollout's URL refused a request: {error}")
            if type(error) in (UsageError, NoGrammars)
            else error
        )

    @property
    def task_variables(self) -> Variables:
        return template_variables(self._chat.trace.task)

    async def reply(self, body: ChatRequest, params: SamplingParams) -> OutputStream:
        if self._closed:
            raise ApiError(404, _GONE)
        task = asyncio.create_task(self._complete(body, params))
        self._sampling.add(task)
        task.add_done_callback(self._sampling.discard)
        try:
            yield await task
        except asyncio.CancelledError:
            if self._closed:
                raise ApiError(404, _GONE) from None
            raise

    def close(self) -> None:
        """Cancel the requests in flight, because a trace must not change once it is scored."""
        self._closed = True
        for task in self._sampling:
            task.cancel()

    async def _complete(self, body: ChatRequest, params: SamplingParams) -> RequestOutput:
        try:
            turn = await take_turn(
                self._chat,
                body.history,
                body.offered_tools,
                params,
                body.variables,
                parsing=body.parsing,
                continue_final=body.continue_final_message,
            )
        except (UsageError, PromptTooLong, OutOfTurns):
            raise
        except Exception as error:
            if self.failure is None:
                unexpected = RolloutError(f"A request to the rollout's URL raised {describe(error)}.")
                self.failure = error if isinstance(error, RunError | RolloutError) else unexpected
                self.block.reschedule(0)
            raise ApiError(500, str(self.failure)) from error
        self.cut_off = turn.completion.finish_reason == "length"
        return RequestOutput(
            turn.context.whole.token_ids, turn.completion, turn.context.prefix_length, reply=turn.reply
        )
