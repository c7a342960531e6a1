"""What `/v1/responses` and `/v1/messages` share: each becomes a chat request, whose reply is sent in parts."""

import json
from collections import OrderedDict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from pydantic import Field, ValidationError

from strop.chat.template import Template
from strop.server.detokenize import unsent_reply
from strop.server.errors import ApiError
from strop.server.requests import (
    UNLIMITED,
    UNSUPPORTED,
    ChatRequest,
    SamplingFields,
    content_of,
    text_part,
    without_nulls,
)
from strop.server.responses import Delta, EventStream, Json, OutputStream, RequestOutput, merge_streams


class ConversationStore:
    """The conversations that a request can continue by id. Beyond `max_mib`, the least recently used are dropped."""

    def __init__(self, max_mib: float) -> None:
        self._max_mib, self._bytes = max_mib, 0
        self._stored: OrderedDict[str, str] = OrderedDict()  # as JSON, whose size is known

    def get(self, key: str, status: int, param: str, code: str) -> Json:
        """The other arguments are those of the API's own error for an unknown id."""
        if key not in self._stored:
            kept = f"Only the most recent {self._max_mib:g} MiB of stored conversations are kept"
            raise ApiError(status, f"{param}: {key!r:.80} was not found. {kept}. Send the whole history.", param, code)
        self._stored.move_to_end(key)
        return json.loads(self._stored[key])

    def put(self, key: str, conversation: Json) -> None:
        self._stored[key] = text = json.dumps(conversation)
        self._bytes += len(key) + len(text)
        while self._bytes > self._max_mib * 2**20:
            self._bytes -= sum(map(len, self._stored.popitem(last=False)))


@dataclass(frozen=True)
class ChatEndpoint:
    """The chat path of `strop inference`, or that of one rollout. `start` samples and parses a request's replies."""

    model: str
    template: Template
    start: Callable[[ChatRequest], Awaitable[list[OutputStream]]]
    store: ConversationStore


class TranslatedRequest(SamplingFields):
    """The sampling fields of chat completions work here too, but there is one reply and no log-probabilities."""

    unsupported: ClassVar = UNSUPPORTED | {"n": 1, "logprobs": None, "top_logprobs": 0, "response_format": None}

    model: str = ""
    """Any name is accepted. The response names the served model."""
    stream: bool = False
    max_tokens: int = Field(UNLIMITED, ge=1)
    chat_template_kwargs: dict[str, Any] = Field({})
    """Variables for the chat template, such as `enable_thinking`."""

    def chat_with(self, **fields: Any) -> ChatRequest:
        shared = self.model_dump(include=set(TranslatedRequest.model_fields), exclude_unset=True)
        try:
            return ChatRequest.model_validate(shared | without_nulls(fields))
        except ValidationError as error:
            raise RequestValidationError([{**each, "loc": ("body", *each["loc"])} for each in error.errors()]) from None


def function(name: str, **fields: Any) -> Json:
    """A tool, a tool choice or a tool call, in the form that chat completions take."""
    return {"type": "function", "function": {"name": name, **fields}}


def joined(messages: Iterable[Json], roles: tuple[str, ...]) -> list[Json]:
    """Join neighbouring messages that have the same one of these roles, such as the parts of one reply."""
    groups: list[list[Json]] = []
    for message in messages:
        if groups and message["role"] in roles and groups[-1][0]["role"] == message["role"]:
            groups[-1].append(message)
        else:
            groups.append([message])
    return [_join(group) if len(group) > 1 else group[0] for group in groups]


def _join(group: list[Json]) -> Json:
    role = group[0]["role"]
    contents = (message.get("content", "") for message in group)
    parts = [part for each in contents for part in ([text_part(each)] if isinstance(each, str) else each)]
    if role != "assistant":
        return {"role": role, "content": content_of(parts)}
    fields = {"content": content_of(parts, ""), "reasoning": "".join(message.get("reasoning", "") for message in group)}
    calls = [call for message in group for call in message.get("tool_calls", ())]
    return {"role": role} | {key: value for key, value in {**fields, "tool_calls": calls}.items() if value}


@dataclass
class Part:
    """A reply's reasoning, its text, or one of its tool calls, whose `text` is the arguments."""

    kind: Literal["reasoning", "text", "call"]
    text: str = ""
    name: str = ""
    call_id: str = ""


class Writer(Protocol):
    """Writes one reply as an API's events. After `end`, `result` is the body of the response without streaming."""

    result: Json

    def begin(self, output: RequestOutput) -> Iterator[Json]: ...

    def open(self, part: Part) -> Iterator[Json]: ...

    def extend(self, part: Part, text: str) -> Iterator[Json]: ...

    def close(self, part: Part) -> Iterator[Json]: ...

    def end(self, output: RequestOutput) -> Iterator[Json]: ...

    def error(self, error: ApiError) -> Json: ...


async def answer(chat: ChatRequest, endpoint: ChatEndpoint, writer: Writer) -> Response:
    events = _events(chat, await endpoint.start(chat), endpoint.template, writer)
    if chat.stream:
        return EventStream(events, writer.error)
    async for _ in events:
        pass
    return Response(json.dumps(writer.result), media_type="application/json")


async def _events(
    chat: ChatRequest, streams: list[OutputStream], template: Template, writer: Writer
) -> AsyncGenerator[Json, None]:
    delta, parts = Delta(), list[Part]()

    def write(output: RequestOutput) -> Iterator[Json]:
        if delta.first:
            yield from writer.begin(output)
        reasoning, text, calls = unsent_reply(output, delta, template, chat)
        added = [part for part in (Part("reasoning", reasoning), Part("text", text)) if part.text]
        added += [Part("call", call["function"]["arguments"], call["function"]["name"], call["id"]) for call in calls]
        for part in added:
            if parts and parts[-1].kind == part.kind != "call":
                parts[-1].text += part.text
            else:
                yield from writer.close(parts[-1]) if parts else ()
                parts.append(part)
                yield from writer.open(part)
            yield from writer.extend(parts[-1], part.text)
        if delta.finished:
            yield from writer.close(parts[-1]) if parts else ()
            yield from writer.end(output)

    async with aclosing(merge_streams(streams)) as updates:
        async for updated in updates:
            if updated[0].aborted:  # neither API has a stop reason for this, and both SDKs retry status 409
                raise ApiError(409, "The reply was aborted, because the server was paused. Send the request again.")
            if delta.advance(updated[0]):
                for event in write(updated[0]):
                    yield event
