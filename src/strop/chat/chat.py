"""`Chat`, the conversation that an environment has with the model. A back end samples its replies."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol, SupportsFloat

from strop.chat.formats import ToolSchemas
from strop.chat.grammar import tools_without_grammar
from strop.chat.prefill import join_prefills
from strop.chat.reply import DEFAULT_PARSING, ParseOptions, Reply
from strop.chat.template import Variables
from strop.chat.turn import Context, Turn
from strop.core.errors import NoGrammars, PromptTooLong, RewardError, RolloutError, UsageError
from strop.core.message import Message, Prompt, as_messages, with_data_urls
from strop.core.sampler import SamplingParams, derive_seed
from strop.core.task import Task, label_of
from strop.core.trace import Trace, mark_out_of_turns

MAX_FAILURES = 16  # consecutive failed requests, after which a rollout that keeps retrying is cancelled

Messages = Sequence[Mapping[str, Any]]
# Serves a chat over HTTP while the context is open, and yields its base URL.
Host = Callable[["Chat"], AbstractAsyncContextManager[str]]


class OutOfTurns(RolloutError):
    """The episode has used all its turns. It ends as truncated, and is scored."""


class NoBaseUrl(RolloutError):
    """The environment called `chat.base_url()`, which needs the token back end."""

    kind = "no_base_url"


class Tools(Protocol):
    @property
    def schemas(self) -> ToolSchemas: ...

    async def answer(self, message: Message, trace: Trace, with_images: bool) -> list[Message]:
        """Run the tool calls in an assistant message, and return one tool message for each."""


@dataclass(frozen=True)
class TurnRequest:
    """What a back end needs to sample one reply. `number` counts a chat's turns from 0."""

    number: int
    history: Messages
    prefill: Message | None
    tools: ToolSchemas
    params: SamplingParams
    variables: Variables
    parsing: ParseOptions
    call_seed: int
    must_call: Sequence[str] = ()
    """For a sampler without grammars: tools, one of which the reply is prefilled to call."""


class ChatBackend(Protocol):
    """`TokenBackend` or `TextBackend`. Each chat has its own."""

    has_token_ids: bool
    takes_images: bool

    def split_rendered(self, message: Message) -> tuple[Message, str] | None:
        """If the message's text is already chat-templated, split it into the prompt and the assistant prefill."""

    def build_context(self, task: Task, request: TurnRequest) -> Context:
        """Build the model's input. A request that fails here does not use up a turn."""

    async def sample(self, request: TurnRequest, context: Context) -> Turn: ...

    def record(self, trace: Trace, turn: Turn) -> None:
        """Add the reply to the trace, along with any earlier messages that are not yet in the trace."""


class Chat:
    """One rollout's conversation with the model. Every message is recorded in `trace`."""

    def __init__(self, task: Task, backend: ChatBackend, params: SamplingParams, host: Host | None = None) -> None:
        self.trace = Trace(task, max_tokens=params.max_tokens)
        self._backend, self._params, self._host = backend, params, host
        self._tools: Tools | None = None
        self._max_turns: int | None = None
        self._turns_used = 0
        self._failures = Failures()
        self._abandoned = False
        self._prefills: set[str] = set()
        self._messages: list[Message] = []  # caches `trace.messages`, which walks up the tree

    async def say(self, prompt: Prompt) -> Message:
        """Add a user's text, or a list of messages, to the conversation and return the assistant's reply.

        With tools, each tool call is run and answered, and the first reply without a call is returned.
        If the last message is the assistant's, it is a prefill: the model continues it, and the reply includes it.
        """
        try:
            messages = [*self._messages, *map(with_data_urls, as_messages(prompt))]
        except UsageError as error:
            await self._fail(error, self._failures.total)
        while True:
            turn = await take_turn(self, messages, self._tools.schemas if self._tools else None)
            message = turn.reply.message
            if not self._tools or not message.tool_calls or turn.completion.finish_reason == "length":
                return message
            if self._has_turns:  # do not run tools whose results the model will never read
                messages += [message, *await self._tools.answer(message, self.trace, takes_images(self))]

    async def complete(self, messages: Messages, tools: ToolSchemas | None = None) -> Reply:
        """Sample one reply to a whole history, without running any tool. Calls may run concurrently.

        The model's earlier replies keep their sampled token ids, and the trace forks where the history differs.
        """
        try:
            messages = list(map(with_data_urls, messages)) if isinstance(messages, list | tuple) else messages
        except UsageError as error:
            await self._fail(error, self._failures.total)
        return (await take_turn(self, messages, tools)).reply

    def base_url(self) -> AbstractAsyncContextManager[str]:
        """`async with chat.base_url() as url:` gives this rollout its own OpenAI-compatible API, on loopback.

        Each request calls `complete`. The run's event loop serves the API, so a client must not block that loop.
        """
        if not self._backend.has_token_ids:
            raise NoBaseUrl("chat.base_url() needs a model that strop runs itself. It does not work with an endpoint.")
        if self._host is None:
            raise UsageError("chat.base_url() works only in a rollout that strop runs, as in strop rl or strop eval.")
        return self._host(self)

    def reward(self, value: SupportsFloat) -> None:
        """Reward the latest reply. These values are summed into the episode's reward, and logged as `turns`."""
        if not self.trace.nodes:
            raise UsageError("chat.reward() rewards the latest reply, and there is none yet. Call chat.say() first.")
        if not isinstance(value, SupportsFloat) or not math.isfinite(value):
            raise RewardError(f"chat.reward() was given {value!r:.80}. It needs a finite number.")
        latest = len(self.trace.nodes) - 1
        self.trace.turn_rewards[latest] = self.trace.turn_rewards.get(latest, 0.0) + float(value)

    async def _run(self, request: TurnRequest) -> Turn:
        context = self._backend.build_context(self.trace.task, request)
        history = context.whole.messages
        self._turns_used += 1
        try:
            turn = await self._backend.sample(request, context)
        except NoGrammars as error:
            must_call = tools_without_grammar(request.params.structure, error)
            request = replace(request, params=replace(request.params, structure=None), must_call=must_call)
            turn = await self._backend.sample(request, self._backend.build_context(self.trace.task, request))
        # Nothing below awaits, so concurrent calls record their turns one at a time.
        self._backend.record(self.trace, turn)
        self._messages = [*history, turn.reply.message]
        self.trace.truncated |= turn.completion.finish_reason == "length"
        return turn

    async def _fail(self, error: Exception, failures_before: int, prompt_size: int = 0) -> NoReturn:
        out_of_context = isinstance(error, PromptTooLong) and bool(self.trace.nodes)
        self.trace.truncated |= out_of_context
        if isinstance(error, OutOfTurns):
            mark_out_of_turns(self.trace)
        await asyncio.sleep(0)  # otherwise a retry loop would block the event loop
        self._failures.add(error, failures_before, prompt_size)
        raise error

    def _mark_rendered(self, messages: Messages) -> Messages:
        """Mark the task's prompt if its text is already chat-templated, so its special tokens are kept.

        In any other message, text that looks like a special token is encoded as plain text.
        """
        messages = messages if isinstance(messages, list) else as_messages(messages)
        for index, message in enumerate(as_messages(messages[:2])):
            if (found := self._backend.split_rendered(message)) and self._in_task(message):
                if index:
                    raise UsageError(
                        "The task's prompt is already rendered by the chat template, so no message can come before "
                        "it. Leave out the system prompt, or give the prompt as plain messages."
                    )
                prompt, prefill = found
                if not prefill:
                    return [prompt, *messages[1:]]
                self._prefills.add(prefill)
                return [prompt, Message(role="assistant", content=prefill), *messages[1:]]
        return messages

    def _split_prefill(self, messages: Messages, continue_final: bool | None) -> tuple[Messages, Message | None]:
        """Split off the last message if it is a prefill, which the model is to continue."""
        if self._prefills:
            messages = join_prefills(messages, self._prefills)
        if len(messages) < 2 or (last := as_messages(messages[-1:])[0]).role != "assistant" or last.tool_calls:
            return messages, None
        if continue_final is None:  # the model's own latest reply is not a prefill
            continue_final = messages != self._messages
        if not (continue_final or last.content in self._prefills or self._in_task(last)):
            return messages, None
        self._prefills.add(last.content)
        return messages[:-1], last

    def _in_task(self, message: Message) -> bool:
        prompt = as_messages(self.trace.task.prompt)
        return any((own.role, own.content) == (message.role, message.content) for own in prompt)

    @property
    def _has_turns(self) -> bool:
        return self._max_turns is None or self._turns_used < self._max_turns

    def _turn_params(self, requested: SamplingParams | None) -> SamplingParams:
        params = self._params
        if params.seed is not None:
            params = replace(params, seed=derive_seed(params.seed, self._turns_used))
        if requested is None:
            return params
        return replace(
            params,
            max_tokens=min(params.max_tokens, requested.max_tokens),
            stop=params.stop + requested.stop,
            stop_token_ids=params.stop_token_ids + requested.stop_token_ids,
            top_logprobs=requested.top_logprobs,
            structure=requested.structure,
        )


# These are functions instead of methods, to keep them out of the public interface of `Chat`.


async def take_turn(
    chat: Chat,
    messages: Messages,
    tools: ToolSchemas | None = None,
    params: SamplingParams | None = None,
    variables: Variables | None = None,
    *,
    parsing: ParseOptions = DEFAULT_PARSING,
    continue_final: bool | None = None,
) -> Turn:
    """Like `chat.complete`, but takes every option of an HTTP request, and returns the token ids too.

    `params` can end the reply sooner and ask for `top_logprobs`. It cannot change the sampling distribution or the
    seed, because the trainer must be able to compute the same log-probabilities.
    Its `structure` is the exception, because the sampler reports what that allowed. The start of a forced call may be
    prefilled, and a prefill is not trained on.
    Images must be data URLs.
    With `continue_final` false, a final assistant message is a prefill only if it comes from the task.
    """
    if chat._abandoned:
        await asyncio.sleep(math.inf)
    failures_before, number = chat._failures.total, chat._turns_used
    try:
        if not chat._has_turns:
            raise OutOfTurns(f"The episode has used its {chat._max_turns} turns.")
        history, prefill = chat._split_prefill(chat._mark_rendered(messages), continue_final)
        params, call_seed = chat._turn_params(params), derive_seed(chat._params.seed, number, "calls")
        turn = await chat._run(
            TurnRequest(number, history, prefill, tools or (), params, variables or {}, parsing, call_seed)
        )
    except Exception as error:
        await chat._fail(error, failures_before, len(repr(messages)) if isinstance(error, PromptTooLong) else 0)
    chat._failures.succeeded(failures_before)
    return turn


def configure_chat(chat: Chat, tools: Tools | None, max_turns: int | None) -> None:
    """Give a chat its environment's tools and turn limit, at the start of the rollout."""
    chat._tools, chat._max_turns = tools, max_turns


def abandon(chat: Chat) -> None:
    """Call this when the rollout is over. If user code is still running, its next request hangs for ever."""
    chat._abandoned = True


def takes_images(chat: Chat) -> bool:
    return chat._backend.takes_images


def failures_of(chat: Chat) -> "Failures":
    return chat._failures


def template_variables(task: Task) -> Variables:
    """A task's own chat template variables, which take precedence over `rollout.chat_template_kwargs`."""
    variables = task.info.get("chat_template_kwargs") if isinstance(task.info, Mapping) else None
    if not isinstance(variables, Mapping | None):
        raise UsageError(f"{label_of(task)}: chat_template_kwargs is {variables!r:.60}. It must be a dict.")
    return variables or {}


class Failures:
    """Tracks a chat's failed requests since its last reply, so the rollout fails even if user code catches them.

    `error` is the first failure. If that was only a turn or context limit, a later failure replaces it.
    """

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.total = 0
        self._in_a_row = 0
        self._last_size = math.inf
        self._timeout: asyncio.Timeout | None = None

    @property
    def at_limit(self) -> bool:
        """Whether the episode only ran out of turns or context, so that it can still be scored."""
        return isinstance(self.error, PromptTooLong | OutOfTurns)

    def add(self, error: Exception, total_before: int, size: int = 0) -> None:
        """Record a failure.

        `total_before` is the value that `total` had when the request started. `size` is the prompt's length if the
        prompt was too long, and otherwise 0.
        """
        if self.error is None or self.at_limit:
            self.error = error
        # Do not count this towards MAX_FAILURES if another request failed while it ran, or if its prompt is shorter
        # than that of the last failure.
        self._in_a_row += total_before == self.total and size >= self._last_size
        self.total, self._last_size = self.total + 1, size
        if self._in_a_row >= MAX_FAILURES and self._timeout and not self._timeout.expired():
            self._timeout.reschedule(0)

    def succeeded(self, total_before: int) -> None:
        """A successful request clears the error, unless another request failed while it was running."""
        self._in_a_row = 0
        if total_before == self.total:
            self.error = None

    @asynccontextmanager
    async def watch(self) -> AsyncIterator[None]:
        """Cancel the block if its requests keep failing. At its end, raise any error that no success has cleared."""
        if self._timeout is not None:
            yield
        else:
            try:
                async with asyncio.timeout(None) as self._timeout:
                    yield
            except TimeoutError:
                if self.error and self._timeout and self._timeout.expired():
                    raise self.error from None
                raise
            finally:
                self._timeout = None
        if self.error and not self.at_limit:
            raise self.error
