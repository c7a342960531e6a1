"""A client for any OpenAI-compatible server. It needs no tokenizer and no torch."""

import asyncio
import itertools
import json
import logging
import os
import random
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from email.utils import parsedate_to_datetime
from enum import IntEnum
from functools import cache
from typing import Any, Self
from urllib.parse import urlsplit

import httpx

from strop.chat.formats import ToolSchemas
from strop.chat.prefill import is_rendered
from strop.chat.reply import split_reasoning
from strop.chat.template import REASONING_KEYS, Variables, reasoning_field
from strop.chat.text_backend import Prefill, Response
from strop.core.errors import PromptTooLong, RolloutError, RunError, UsageError, nearest
from strop.core.images import without_base64
from strop.core.message import Message, image_parts, text_naming_images
from strop.core.sampler import SamplingParams
from strop.core.task import jsonable
from strop.inference.settings import InferenceSettings
from strop.ipc.keys import bearer
from strop.model.hub import split_revision

log = logging.getLogger("strop")

CONNECT_SECONDS = 10
FIRST_BACKOFF_SECONDS = 0.5
LONGEST_BACKOFF_SECONDS = 30
LONGEST_RETRY_AFTER_SECONDS = 600
ATTEMPTS = 6
RATE_LIMITED_ATTEMPTS = 20
MAX_BODY_BYTES = 64 * 2**20

_TOO_LONG = re.compile(
    r"context[ _](length|window|size|limit)|maximum model length|max_model_len|prompt is too long"
    r"|`max_new_tokens` must be <=",
    re.IGNORECASE,
)
# The numbers in such an error, as OpenAI, vLLM and SGLang word it. vLLM's "at least N input tokens" is not a count.
_CONTEXT_TOKENS = re.compile(r"maximum context length (?:is|of) (\d{1,9}) tokens")
_PROMPT_TOKENS = re.compile(
    r"(?:\(|has |contains |: )(\d{1,9}) (?:in the messages|input tokens|tokens from the input messages)"
)
_FLAGGED = re.compile(r"flagged|moderation|guardrail|content.?(policy|filter)|request blocked", re.IGNORECASE)
_ABOUT_IMAGES = re.compile(r"image|multi.?modal|vision", re.IGNORECASE)
# Keys that a strict server may refuse, each with its other name, or None if it can be dropped.
_SUBSTITUTES = {"max_tokens": "max_completion_tokens", "seed": None, "include_stop_str_in_output": None, "stop": None}


class EndpointError(RolloutError):
    """The server failed one request."""

    kind = "endpoint"


class Misconfigured(UsageError, RunError):
    """A wrong setting, which would fail every request. As a `RunError`, it ends the run from inside a rollout."""


class ToolImages(IntEnum):
    """The layouts for a tool's images, in the order that they are tried. OpenAI takes images only from the user."""

    IN_RESULT = 0
    IN_USER_MESSAGE = 1
    NAMED = 2


@dataclass(frozen=True)
class _Answer:
    """The HTTP response to one request. If there was none, `status` is 0 and the body says why."""

    status: int
    body: bytes
    retry_after: float | None = None
    unreachable: bool = False

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    @property
    def too_long(self) -> bool:
        return self.status in (400, 413, 422) and bool(_TOO_LONG.search(self.text))


@dataclass
class _Server:
    url: str
    key: str = field(repr=False)
    models: list[str] = field(default_factory=list)
    retry_at: float = 0.0

    def describe(self, answer: _Answer) -> str:
        """Describe a response for an error message: shortened, and without the API key, which some servers echo."""
        key = re.escape(self.key)
        pattern = key if len(self.key) >= 8 else rf"(?<!\w){key}(?!\w)"  # a placeholder such as "x" is in many words
        text = " ".join(without_base64(re.sub(pattern, "[key]", answer.text) if key else answer.text)[:300].split())
        return f"{self.url} answered {answer.status}: {text}" if answer.status else f"{self.url} gave no answer: {text}"


class Endpoint:
    """Round-robin over servers with the same model. A request has no timeout other than its caller's.

    `attempts` replaces the usual limits on retrying. `names` are those of the URL's and the key's settings, for errors.
    """

    def __init__(
        self,
        settings: InferenceSettings,
        model: str,
        attempts: int | None = None,
        names: tuple[str, str] = ("inference.urls", "inference.api_key"),
    ) -> None:
        self.model = model
        self._attempts, (self._url_name, self._key_name) = attempts, names
        self._servers = [_Server(url, _key_for(url, settings.api_key)) for url in map(_base_url, settings.urls)]
        self._rotation = itertools.cycle(self._servers)
        self._renamed: dict[str, str | None] = {}
        self._format = ChatFormat()
        self._tool_images, self._tool_images_accepted = ToolImages.IN_RESULT, False
        self._warn_once = cache(log.warning)
        self._client = httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS), limits=httpx.Limits(max_connections=None)
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._client.aclose()

    async def connect(self, *, model_chosen: bool) -> None:
        """Fail early for a dead URL or a wrong key. If the user chose no model, use the only one that is served."""
        for server in self._servers:
            try:
                answer = await asyncio.wait_for(self._send(server, "models"), CONNECT_SECONDS)
            except TimeoutError:
                answer = _Answer(0, f"nothing came in {CONNECT_SECONDS} seconds".encode())
            if not answer.status:
                advice = f"Check {self._url_name}, and that the server is running."
                raise Misconfigured(f"{server.describe(answer)}. {advice}")
            if answer.status == 401:
                raise self._wrong_key(server, answer)
            server.models = read_models(answer.body)
            self._format.reports_stops |= '"max_model_len"' in answer.text  # vLLM, SGLang and strop
            if not model_chosen and len(server.models) == 1:
                self.model, model_chosen = server.models[0], True
            name, revision = split_revision(self.model)
            if revision and self.model not in server.models and name in server.models:
                log.warning('%s serves "%s", and does not say if that is the revision %s.', server.url, name, revision)
                self.model = name
            if server.models and self.model not in server.models:
                if not model_chosen:
                    raise Misconfigured(
                        f"{server.url} has several models. Set model. {nearest('', server.models):.500}"
                    )
                log.warning('%s does not list the model "%s".', server.url, self.model)  # it may be an alias

    async def respond(
        self,
        messages: Sequence[Message],
        tools: ToolSchemas,
        params: SamplingParams,
        variables: Variables | None = None,
    ) -> Response:
        """Sample one reply, retrying transient errors. A server's Retry-After applies to every rollout."""
        wanted = self._format.request_body(self.model, messages, tools, params, variables or {})
        if messages and is_rendered(messages[0].content):
            self._warn_once(
                "A prompt seems to be rendered by a chat template already, and the endpoint will wrap it again. "
                "Give it as plain messages, or evaluate a local model."
            )
        has_tool_images = bool(image_parts(message for message in messages if message.role == "tool"))
        for attempt in itertools.count(1):
            server = next(self._rotation)
            while (wait := server.retry_at - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            body = {name: value for key, value in wanted.items() if (name := self._renamed.get(key, key))}
            body["messages"] = _with_tool_images(wanted["messages"], layout := self._tool_images)
            answer = await self._send(server, "chat/completions", body)
            if has_tool_images and self._adapt_tool_images(server, answer, layout):
                continue
            if answer.status == 200:
                with suppress(ValueError):  # a proxy may send an error with status 200
                    response = self._format.read_response(answer.body, messages, params)
                    if "stop" in body and not self._format.reports_stops:
                        self._warn_once(
                            "The endpoint does not say whether a string of rollout.stop ended a reply. A closing tag "
                            "is put back if the reply left its opening tag unclosed; any other string is left out."
                        )
                    return response
            elif _fit_max_tokens(answer, wanted) if answer.too_long else self._adapt(answer, body):
                continue
            self._raise_if_final(server, answer, attempt)
            if answer.retry_after is not None:
                server.retry_at = max(server.retry_at, time.monotonic() + answer.retry_after)
            if not answer.retry_after:
                backoff = min(FIRST_BACKOFF_SECONDS * 2 ** (attempt - 1), LONGEST_BACKOFF_SECONDS)
                await asyncio.sleep(backoff * random.uniform(0.5, 1))
        raise AssertionError("the attempts end only by a return or an error")

    async def _send(self, server: _Server, path: str, body: dict[str, Any] | None = None) -> _Answer:
        """Redirects are not followed, so the key goes nowhere else."""
        headers = {"Content-Type": "application/json"}
        if server.key:
            headers["Authorization"] = bearer(server.key)
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body, default=jsonable))
        received = bytearray()
        try:
            async with self._client.stream(method, f"{server.url}/{path}", content=content, headers=headers) as reply:
                async for chunk in reply.aiter_bytes():
                    received += chunk
                    if len(received) > MAX_BODY_BYTES:
                        return _Answer(reply.status_code, f"over {MAX_BODY_BYTES >> 20} MiB".encode())
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = str(error).rstrip(".") or type(error).__name__
            return _Answer(0, cause.encode(), unreachable=isinstance(error, httpx.ConnectError | httpx.ConnectTimeout))
        return _Answer(reply.status_code, bytes(received), _seconds(reply.headers.get("Retry-After", "")))

    def _adapt(self, answer: _Answer, body: dict[str, Any]) -> bool:
        """If the server rejected a key that can be renamed or dropped, do that from now on and return True."""
        if answer.status not in (400, 422):
            return False
        for key, name in _SUBSTITUTES.items():
            if key in body and re.search(rf"\b{name or key}\b", answer.text):
                self._renamed[key] = name
                return True
        return False

    def _adapt_tool_images(self, server: _Server, answer: _Answer, tried: ToolImages) -> bool:
        """If the server refuses tools' images in this layout, use the next layout from now on and return True."""
        self._tool_images_accepted |= answer.status == 200 and tried == self._tool_images
        refused = answer.status in (400, 404, 422, 500) and not answer.too_long and _ABOUT_IMAGES.search(answer.text)
        if not refused or tried == ToolImages.NAMED or (self._tool_images_accepted and tried == self._tool_images):
            return False
        if tried == self._tool_images:
            self._tool_images = ToolImages(tried + 1)
            if self._tool_images == ToolImages.NAMED:
                log.warning('The images in tool results are replaced by "[image]", because %s', server.describe(answer))
        return True

    def _raise_if_final(self, server: _Server, answer: _Answer, attempt: int) -> None:
        status, summary = answer.status, server.describe(answer)
        if status == 403 and _FLAGGED.search(answer.text):  # OpenRouter's moderation, for this input alone
            raise EndpointError(summary)
        if status in (401, 403):
            raise self._wrong_key(server, answer)
        if answer.too_long:
            raise PromptTooLong(summary)
        unlisted = bool(server.models) and self.model not in server.models
        if status in (404, 405) or 300 <= status < 400 or (status == 400 and unlisted):
            hint = nearest(self.model, server.models) if unlisted else "The URL usually ends in /v1."
            raise Misconfigured(f'{summary}\nCheck {self._url_name}, and model = "{self.model}". {hint:.500}')
        no_quota = status == 402 or "insufficient_quota" in answer.text
        if no_quota or (answer.retry_after or 0) > LONGEST_RETRY_AFTER_SECONDS:
            raise RunError(f"{summary}\nIt takes no more requests for now. Run the same command later to resume.")
        if 400 <= status < 500 and status not in (408, 409, 429):
            raise EndpointError(summary)
        if attempt >= (self._attempts or (RATE_LIMITED_ATTEMPTS if status == 429 else ATTEMPTS)):
            if answer.unreachable:
                raise RunError(f"{summary}. Once it is back, run the same command to resume.")
            raise EndpointError(f"After {attempt} attempts, {summary}")

    def _wrong_key(self, server: _Server, answer: _Answer) -> Misconfigured:
        problem = "It did not accept the key" if server.key else "It was sent no key"
        advice = f"Set {self._key_name}, or OPENAI_API_KEY with OPENAI_BASE_URL={server.url}."
        return Misconfigured(f"{server.describe(answer)}\n{problem}. {advice}")


def _with_tool_images(messages: Sequence[Message], layout: ToolImages) -> Sequence[Message]:
    if layout == ToolImages.IN_RESULT:
        return messages
    sent: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        images = image_parts(run) if are_results else []
        sent += [Message(each, content=text_naming_images(each)) for each in run] if images else run
        if images and layout == ToolImages.IN_USER_MESSAGE:  # nothing may come between the results of one turn
            sent.append(Message(role="user", content=images))
    return sent


def _fit_max_tokens(answer: _Answer, body: dict[str, Any]) -> bool:
    """After a context-length error, lower the body's `max_tokens` to what fits. Returns False if nothing fits."""
    context, prompt = _CONTEXT_TOKENS.search(answer.text), _PROMPT_TOKENS.search(answer.text)
    room = int(context[1]) - int(prompt[1]) if context and prompt else None
    if "max_tokens" not in body or (room is not None and room < 1):
        return False
    if room is not None and room < body["max_tokens"]:
        body["max_tokens"] = room
    else:
        del body["max_tokens"]  # without it, a server samples until its context is full
    return True


def _base_url(url: str) -> str:
    url = url.rstrip("/").removesuffix("/chat/completions")
    return url if urlsplit(url).path else f"{url}/v1"


def _key_for(url: str, given: str | None) -> str:
    """Choose the API key. OPENAI_API_KEY is sent only to OPENAI_BASE_URL, or to OpenAI if that is unset."""
    meant_for = _base_url(os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1")
    key = (os.environ.get("OPENAI_API_KEY", "") if given is None and url == meant_for else given or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError("The API key has a line break or another character that HTTP cannot carry. Copy it again.")
    return key


def _seconds(retry_after: str) -> float | None:
    """Parse a Retry-After header, which holds a number of seconds or a date."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None


_DEFAULTS = SamplingParams(max_tokens=1)
_ABORTED = ("error", "abort", "content_filter", "insufficient_system_resource")
_STOP_KEYS = ("stop_reason", "matched_stop")  # where vLLM and SGLang name the string that stopped a reply


class ChatFormat:
    """Writes requests and parses responses of OpenAI's chat API, and learns the server's conventions as it goes.

    `reasoning_key` is the server's field for reasoning. `reports_stops` is whether it returns or names a stop string.
    """

    def __init__(self) -> None:
        self.reasoning_key: str | None = None
        self.reports_stops = False

    def request_body(
        self, model: str, messages: Sequence[Message], tools: ToolSchemas, params: SamplingParams, variables: Variables
    ) -> dict[str, Any]:
        """Only options that were set are sent, because strict servers reject keys that they do not know."""
        optional = {key: getattr(params, key) for key in ("top_p", "top_k", "min_p", "stop")}
        uses_tools = bool(tools) or any(message.tool_calls for message in messages)
        if _prefill(messages):
            optional |= {"continue_final_message": True, "add_generation_prompt": False}
        else:  # an empty prefill is not sent
            messages = [message for message in messages if not isinstance(message, Prefill)]
        return {
            "model": model,
            "messages": [self._outgoing(message, uses_tools) for message in messages],
            "max_tokens": params.max_tokens,
            "temperature": params.temperature,
            **({} if params.seed is None else {"seed": params.seed % 2**31}),
            **({"tools": list(tools)} if tools else {}),
            **({"chat_template_kwargs": dict(variables)} if variables else {}),
            **({"include_stop_str_in_output": True} if params.stop else {}),
            **{key: value for key, value in optional.items() if value != getattr(_DEFAULTS, key, None)},
        }

    def read_response(self, body: bytes, messages: Sequence[Message], params: SamplingParams) -> Response:
        """Parse the first choice. Raises `ValueError` if the body is not a usable chat completion."""
        try:
            parsed = json.loads(body)
            choice = parsed["choices"][0]
            message = Message(choice["message"])
            if choice.get("finish_reason") in _ABORTED:
                raise ValueError("the server aborted the reply")
            keys = (key for key in REASONING_KEYS if isinstance(message.get(key), str))
            self.reasoning_key = self.reasoning_key or next(keys, None)
            prefill, cut_off = _prefill(messages), choice.get("finish_reason") == "length"
            response = Response(
                _text(prefill, message, cut_off),
                [_call(call, f"call_{len(messages)}_{index}") for index, call in enumerate(message.tool_calls)],
                tokens=min(int((parsed.get("usage") or {}).get("completion_tokens") or 0), params.max_tokens),
                cut_off=cut_off,
            )
            return self._with_stop_string(response, len(prefill), choice, params.stop)
        except (LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
            raise ValueError("it is not a chat completion") from error

    def _outgoing(self, message: Message, uses_tools: bool) -> Message:
        """Remove the reasoning from a past reply. With tools it goes in its own field, which DeepSeek requires."""
        if message.role != "assistant" or isinstance(message, Prefill):
            return message
        reasoning, content = split_reasoning(message.content)
        sent = Message(message) if reasoning is None else Message(message, content=content)
        if uses_tools and self.reasoning_key:
            sent.setdefault(self.reasoning_key, reasoning or "")
        return sent

    def _with_stop_string(
        self, response: Response, start: int, choice: dict[str, Any], stops: Sequence[str]
    ) -> Response:
        """End the response with its stop string, as a local model's reply does. OpenAI's API omits that string."""
        text = response.text
        self.reports_stops |= any(key in choice for key in _STOP_KEYS)
        if ends := [place + len(stop) for stop in stops if (place := text.find(stop, start)) >= 0]:
            self.reports_stops = True
            if min(ends) == len(text):
                return replace(response, cut_off=False)
            # The server ignored the stop string, so the token count up to it can only be estimated.
            return Response(text[: min(ends)], tokens=-(-response.tokens * (min(ends) - start) // (len(text) - start)))
        if choice.get("finish_reason") != "stop":
            return response
        missing = [choice[key] for key in _STOP_KEYS if choice.get(key) in stops]
        if not self.reports_stops:  # if a tag is left open, its closing tag almost certainly stopped the reply
            missing = [stop for stop in stops if re.fullmatch(r"</\w+>", stop) and stop.replace("/", "") in text]
        return replace(response, text=text + missing[0]) if missing else response


def _prefill(messages: Sequence[Message]) -> str:
    return messages[-1].content if messages and isinstance(messages[-1], Prefill) else ""


def _text(prefill: str, message: Message, cut_off: bool) -> str:
    """The whole reply, with any reasoning as `<think>…</think>`."""
    reasoning, content = reasoning_field(message), message.content
    closing = "" if cut_off and not content else "</think>"
    if not reasoning:
        return prefill + content
    if not prefill:
        return f"<think>{reasoning}{closing}{content}"
    if split_reasoning(prefill)[0] is not None and "</think>" not in prefill:
        return f"{prefill}{reasoning}{closing}{content}"
    return prefill + reasoning + content  # vLLM's parsers may mistake the rest of an answer for reasoning


def read_models(body: bytes) -> list[str]:
    """The model names in a /models response, or [] if the server has no such list."""
    try:
        return [str(model["id"]) for model in json.loads(body)["data"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []


def _call(call: dict[str, Any], default_id: str) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or "{}"
    function = {
        "name": str(call["function"].get("name") or ""),
        "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
    }
    return {**call, "id": call.get("id") or default_id, "type": "function", "function": function}
